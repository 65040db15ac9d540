"""Pointing out state that no path leads to. It would silently go untrained and unsaved."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar._util.attributes import attributes, class_attribute
from statevar._util.trees import is_stateful
from statevar._util.user_code import is_users, users_bases, warn
from statevar.graph.callables import held_by
from statevar.graph.foreign import advice_for, foreign_state
from statevar.state.module import Module
from statevar.state.variable import TrainVar, Variable
from statevar.state.view import VariableView
from statevar.state.walk import NODES, is_container, walk

_PLAIN_MAPPINGS = types.MappingProxyType, collections.UserDict, collections.ChainMap

_is_expected = contextvars.ContextVar("expecting_hidden_state", default=False)


@contextlib.contextmanager
def expecting_hidden_state() -> Iterator[None]:
    """For a caller that deals with such state itself."""
    token = _is_expected.set(True)
    try:
        yield
    finally:
        _is_expected.reset(token)


def warn_if_it_hides_state(obj: object, reached: Container[int]) -> None:
    """`obj` is held by a target but has no paths. `reached` has the ids of all that has one."""
    is_numbers = isinstance(obj, jax.Array | np.ndarray) and obj.dtype != object
    if is_numbers or _is_expected.get():
        return
    name = type(obj).__name__
    if isinstance(obj, _class_named("flax.nnx", "Module")):
        warn(f"The Flax layer {name} is not trained or saved. Wrap it with sv.from_nnx.")
        return
    if _has_equinox_weights(obj):
        warn(
            f"The arrays of the Equinox layer {name} are not trained or saved. Hold them in a list "
            "of sv.TrainVars, and put the layer together from their values at each call. If they "
            "are meant as constants, close over the layer."
        )
        return
    if (box := next(foreign_state(obj), None)) is not None:
        where = "" if box is obj else f" in a {name}"
        warn(f"The {type(box).__name__}{where} is not trained or saved. {advice_for(box)}")
        return
    for holder, member in _state_inside(obj, reached):
        if isinstance(holder, types.FunctionType):
            warn(
                f"The function {holder.__qualname__} uses weights that the model has no path to, "
                f"such as {member._subject}, so they are not trained or saved. Put their layer in "
                "an attribute too."
            )
        elif held_by(obj):
            warn(
                f"A {type(member).__name__} inside a wrapper such as sv.remat(layer) has no path, "
                "so it is not trained or saved. Put it in an attribute too, as in "
                "`self.layer = layer; self.call = sv.remat(layer)`."
            )
        else:
            warn(
                f"A {type(member).__name__} inside a {name} has no path, so it is not trained "
                "or saved. Hold it in an sv.Module, or in a list, tuple or dict."
            )
        return


def warn_of_state_on_classes(modules: Iterable[Module], reached: Container[int]) -> None:
    """Paths lead through the attributes of instances only."""
    lacking: dict[type, set[str]] = {}
    for module in modules:
        if type(module) not in lacking:
            lacking[type(module)] = set(_weights_of_class(type(module), reached))
        for name in lacking[type(module)]:
            if name not in attributes(module) and not _is_expected.get():
                return warn(
                    f"{type(module).__name__}.{name} is an attribute of the class, so it has no "
                    "path, and is not trained or saved. Set it in __init__."
                )


def _weights_of_class(cls: type, reached: Container[int]) -> Iterator[str]:
    """A counter or a random stream may well be meant for all instances, and for no checkpoint."""
    for base in users_bases(cls):
        for name, member in list(vars(base).items()):
            if issubclass(type(member), NODES) and class_attribute(cls, name) is member:
                weights = (v.node for v in walk(member) if isinstance(v.node, TrainVar))
                if any(id(weight) not in reached for weight in weights):
                    yield name


def _class_named(module: str, name: str) -> Any:
    """For `isinstance`. A library that was never imported has no instances."""
    return getattr(sys.modules.get(module), name, ())


def _has_equinox_weights(obj: object) -> bool:
    """Solvers and their states are Equinox modules too, but only layers can be called."""
    base = _class_named("equinox", "Module")
    if not isinstance(obj, base):
        return False
    parts = jax.tree.leaves(obj, lambda part: isinstance(part, base) and callable(part))
    leaves = jax.tree.leaves(list(filter(callable, parts)), is_stateful)
    return any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves)


def _state_inside(root: object, reached: Container[int]) -> Iterator[tuple[object, Any]]:
    """The state with no path that an object holds or calls, each piece with its holder."""
    pending: list[Any] = [root]
    while pending:
        obj = pending.pop()
        if isinstance(obj, types.FunctionType):
            found = _stray_weights(obj, reached)
        else:
            found = _plainly_held(obj)
            pending += [] if isinstance(obj, NODES) else reversed(held_by(obj))
        for member in found:
            if _is_state(member) and id(member) not in reached:
                yield obj, member


def _is_state(obj: object) -> bool:
    return isinstance(obj, Variable | Module) and not isinstance(obj, VariableView)


def _plainly_held(obj: Any) -> Iterator[object]:
    if isinstance(obj, NODES):
        yield obj
    elif isinstance(obj, set | frozenset | collections.deque | collections.UserList):
        yield from obj
    elif isinstance(obj, np.ndarray):
        yield from obj.flat if obj.dtype == object else ()
    elif isinstance(obj, _PLAIN_MAPPINGS) or type(obj).__name__ == "FrozenDict":
        yield from obj.values()  # other mappings may load their values from a file
    elif not isinstance(obj, type | types.ModuleType):
        yield from (value for name, value in attributes(obj).items() if name[:1] != "_")
        if jax.tree_util.is_tree_node(type(obj)):
            yield from jax.tree.leaves(obj, is_stateful)


def _used_by(function: types.FunctionType) -> list[object]:
    if not is_users(function.__module__):
        return []
    # A named function may well use another model that is a global. A lambda stands in for a layer.
    names = function.__code__.co_names if function.__name__ == "<lambda>" else ()
    return [*held_by(function), *map(function.__globals__.get, names)]


def _stray_weights(function: types.FunctionType, reached: Container[int]) -> Iterator[object]:
    """Functions often refer to a part of another model, or to the model that they are part of."""
    for used, _, _ in walk(_used_by(function), is_container):
        if not _is_state(used) or id(used) in reached:
            continue
        below = [visit.node for visit in walk(used)]
        has_owner = any(ref() is not None for ref, _ in used._watch_state.owners)
        is_relative = any(isinstance(node, Module) and id(node) in reached for node in below)
        if not has_owner and not is_relative:
            yield from (node for node in below if isinstance(node, TrainVar))
