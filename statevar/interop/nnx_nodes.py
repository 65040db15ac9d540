"""Reading the NNX objects that a call is given, and lending it random streams."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from statevar.engine.arguments import Args, Kwargs
from statevar.graph.callables import Function, parameter_names
from statevar.interop.nested import leaves_of
from statevar.interop.nnx_observed import OBSERVED_AS
from statevar.state.random import RandomState

NODES = (nnx.Pytree, nnx.Variable)
_BOOKKEEPING = frozenset({*vars(nnx.Module()), OBSERVED_AS})


def is_node(value: object) -> bool:
    return isinstance(value, NODES)


def fields_of(node: object) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if name not in _BOOKKEEPING}


def reachable(pending: list[Any]) -> set[int]:
    """The ids of all that these lead to."""
    found = set()
    while pending:
        for leaf in leaves_of(pending.pop()):
            if id(leaf) not in found:
                found.add(id(leaf))
                pending += [fields_of(leaf)] if isinstance(leaf, nnx.Pytree) else []
    return found


def data_names(node: object) -> frozenset[str]:
    """The attributes that NNX treats as data, and not as static settings."""
    if not jax.tree_util.is_tree_node(type(node)):
        return frozenset()
    children, _ = jax.tree_util.flatten_one_level_with_keys(node)
    return frozenset(jax.tree_util.keystr((key,), simple=True) for key, _ in children)


def is_our_stream(value: object) -> bool:
    """The key of a wrapped `nnx.Rngs` is a `RandomState` too, but Flax advances a count instead."""
    return isinstance(value, RandomState) and not hasattr(value, "nnx_type")


@contextlib.contextmanager
def with_rngs(method: Function, args: Args, kwargs: Kwargs) -> Iterator[tuple[Args, Kwargs]]:
    """The arguments, with an `nnx.Rngs` for a `RandomState` that is given as `rngs`.

    The stream advances only if the layer draws, so a model in `eval` mode writes nothing.
    """
    name: Any = "rngs"
    by_place: dict[Any, Any] = dict(enumerate(args)) | kwargs
    if name not in kwargs and any(map(is_our_stream, args)) and inspect.isfunction(method):
        names = parameter_names(method)[1:]
        name = names.index(name) if name in names else name
    stream = by_place.get(name)
    if not isinstance(stream, RandomState) or not is_our_stream(stream):
        yield args, kwargs
        return
    kept, fresh = jax.random.split(stream.value)
    rngs = by_place[name] = nnx.Rngs(fresh)
    count = rngs.default.count.get_raw_value()
    yield tuple(by_place.pop(i) for i in range(len(args))), by_place
    if rngs.default.count.get_raw_value() is not count:
        stream.value = kept
