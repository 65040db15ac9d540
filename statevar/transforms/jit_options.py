"""Translating `jit`'s options from the user's arguments to the arrays among them."""

from __future__ import annotations

from typing import Any

import jax

from statevar.transforms.arguments import Split, Static, as_tuple
from statevar.transforms.wrapper import parameter_names


def positions_and_names(
    fn: Any, options: dict[str, Any], kind: str
) -> tuple[frozenset[int], frozenset[str]]:
    """Positions and names, so that an argument is recognised however it is passed."""
    positions = set(as_tuple(options.get(f"{kind}_argnums")))
    names = set(as_tuple(options.get(f"{kind}_argnames")))
    if not positions and not names:
        return frozenset(), frozenset()
    # JAX's own checks, for names and positions that the function does not have.
    given: dict[str, Any] = {f"{kind}_argnums": tuple(positions), f"{kind}_argnames": tuple(names)}
    jax.jit(fn, **given)
    known = parameter_names(fn)
    names |= {known[i] for i in positions if 0 <= i < len(known)}
    return frozenset(positions | {known.index(n) for n in names if n in known}), frozenset(names)


def donated_arrays(split: Split, positions: frozenset[int], names: frozenset[str]) -> Any:
    args, keywords = split.tree.unflatten(range(len(split.leaves)))
    chosen = [arg for i, arg in enumerate(args) if i in positions or i - len(args) in positions]
    chosen += [keyword for keyword in keywords if not names.isdisjoint(keyword)]
    leaves = set(jax.tree.leaves(chosen))
    return tuple(i for i, place in enumerate(split.places) if place in leaves)


def argument_shardings(split: Split, given: Any) -> list[Any]:
    """As in JAX, `in_shardings` has no entries for static arguments."""
    if given is None:
        return [None] * len(split.arrays)
    args, _ = split.tree.unflatten(range(len(split.leaves)))
    if isinstance(given, tuple | list):
        is_static = [isinstance(a, int) and type(split.leaves[a]) is Static for a in args]
        entries = iter(given)
        if len(given) == is_static.count(False):
            given = tuple(None if static else next(entries) for static in is_static)
    shardings = split.spread((given, None), "in_shardings")
    return [shardings[place] for place in split.places]


def as_placed(array: Any, sharding: Any) -> Any:
    """With explicit mesh axes, the sharding that an argument is given is part of its type."""
    if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def passed_on(options: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    passed: dict[str, Any] = {
        key: options[key] for key in ("keep_unused", "inline") if key in options
    }
    if options.get("compiler_options"):
        passed["compiler_options"] = tuple(options["compiler_options"].items())
    return tuple(passed.items())
