"""Translating `jit`'s options from the user's arguments to the arrays among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import Sharding

from statevar._util.trees import PyTree
from statevar.engine.arguments import Split, Static, as_tuple, entry_for_each_leaf
from statevar.engine.blueprint import Blueprint
from statevar.graph.callables import Function, Recipe, parameter_names


class Chosen(NamedTuple):
    """Some arguments by position and by name, so that each is recognised however it is passed."""

    positions: frozenset[int]
    names: frozenset[str]


def chosen_arguments(
    fn: Function, options: dict[str, Any], kind: Literal["static", "donate"]
) -> Chosen:
    positions: set[int] = set(as_tuple(options.get(f"{kind}_argnums")))
    names: set[str] = set(as_tuple(options.get(f"{kind}_argnames")))
    if positions or names:
        # JAX's own checks, for names and positions that the function does not have.
        given: dict[str, Any] = {f"{kind}_argnums": [*positions], f"{kind}_argnames": [*names]}
        jax.jit(fn, **given)
        for position, name in enumerate(parameter_names(fn)):
            if position in positions or name in names:
                positions.add(position)
                names.add(name)
    return Chosen(frozenset(positions), frozenset(names))


@dataclasses.dataclass(frozen=True)
class JitOptions:
    """The user's options for one trace. Shardings and positions are those of its arrays."""

    in_shardings: tuple[Sharding | None, ...]
    out_shardings: tuple[Sharding | None, ...]
    donated: tuple[int, ...]
    #: The options that JAX takes as they are. They are part of a cache key, hence the tuples.
    flags: tuple[tuple[str, bool], ...]
    compiler_options: tuple[tuple[str, object], ...]

    @staticmethod
    def of(recipe: Recipe, split: Split, result: Blueprint) -> JitOptions:
        options = recipe.options
        given = entry_for_each_leaf(options.get("out_shardings"), result.structure, "out_shardings")
        return JitOptions(
            tuple(argument_shardings(split, options.get("in_shardings"))),
            tuple(given[leaf] if leaf < len(given) else None for leaf in result.leaf_of),
            donated_arrays(recipe, split),
            tuple((name, options[name]) for name in ("keep_unused", "inline") if name in options),
            tuple((options.get("compiler_options") or {}).items()),
        )

    def shardings(self, leading_inputs: int, of_state: Sequence[Sharding | None]) -> dict[str, Any]:
        """The keywords for a `jax.jit` that takes other inputs first, and gives state first."""
        by_option = {
            "in_shardings": (None,) * leading_inputs + self.in_shardings,
            "out_shardings": (*of_state, *self.out_shardings),
        }
        return {name: given for name, given in by_option.items() if any(given)}

    def for_compiling(self) -> dict[str, Any]:
        return {**dict(self.flags), "compiler_options": dict(self.compiler_options) or None}


def donated_arrays(recipe: Recipe, split: Split) -> tuple[int, ...]:
    chosen = chosen_arguments(recipe.fn, recipe.options, "donate")
    # With each leaf replaced by its number, the structure says which argument a leaf is part of.
    args, keywords = split.tree.unflatten(range(len(split.leaves)))
    donated = [keyword for keyword in keywords if not chosen.names.isdisjoint(keyword)]
    for i, arg in enumerate(args):
        if i in chosen.positions or i - len(args) in chosen.positions:
            donated.append(arg)
    leaves = set(jax.tree.leaves(donated))
    return tuple(i for i, place in enumerate(split.places) if place in leaves)


def argument_shardings(split: Split, given: PyTree) -> list[Sharding | None]:
    """As in JAX, `in_shardings` has no entries for static arguments."""
    if given is None:
        return [None] * len(split.arrays)
    args, _ = split.tree.unflatten(range(len(split.leaves)))
    if isinstance(given, tuple | list):
        is_static = [isinstance(arg, int) and type(split.leaves[arg]) is Static for arg in args]
        if len(given) == is_static.count(False):
            entries = iter(given)
            given = tuple(None if static else next(entries) for static in is_static)
    shardings = entry_for_each_leaf((given, None), split.structure, "in_shardings")
    return [shardings[place] for place in split.places]


def as_placed(array: object, sharding: Sharding | None) -> object:
    """With explicit mesh axes, the sharding that an argument is given is part of its type."""
    if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
