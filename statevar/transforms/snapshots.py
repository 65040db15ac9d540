"""Comparable records of the Python state that a trace depended on."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from statevar.core.attributes import attributes
from statevar.core.containers import VarDict, VarList
from statevar.core.watch import MEMBERS
from statevar.graph.blueprint import STATEFUL, is_bound_method
from statevar.graph.module import MISSING, Module, attribute, own_attributes

#: Containers that can change without telling anyone.
PLAIN = (list, dict, set)

_BY_VALUE = frozenset({type(None), bool, int, str, bytes, range, type(...)})


def observed(owner: Any, what: str) -> Any:
    """The live state behind an observation. Looking at it this way is not itself observed."""
    if isinstance(owner, VarList):
        return tuple(list.__iter__(owner))
    if isinstance(owner, VarDict):
        return tuple(dict.items(owner))
    return own_attributes(owner) if what == MEMBERS else attribute(owner, what)


def record(owner: Any, what: str, held: list[Any]) -> Any:
    if what == MEMBERS and isinstance(owner, Module):
        return _members(observed(owner, what), held, ())
    return snapshot(observed(owner, what), held)


def snapshot(value: Any, held: list[Any], trail: tuple[int, ...] = ()) -> Any:
    """Equal for values that trace alike. Objects named by their id are added to `held`."""
    kind = type(value)
    if kind in _BY_VALUE or isinstance(value, enum.Enum | np.dtype):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # tells -0.0 from 0.0, and equates NaNs
    if is_bound_method(value):
        return kind, snapshot((value.__func__, value.__self__), held, trail)
    if kind is slice:
        return kind, snapshot((value.start, value.stop, value.step), held, trail)
    if isinstance(value, (*PLAIN, tuple, frozenset)) and not isinstance(value, STATEFUL):
        if id(value) in trail:
            return trail.index(id(value))
        trail = (*trail, id(value))
        if isinstance(value, dict):
            return kind, tuple(snapshot(item, held, trail) for item in value.items())
        return kind, tuple(snapshot(item, held, trail) for item in value)
    held.append(value)
    return id(value)


def _members(value: Any, held: list[Any], trail: tuple[int, ...]) -> Any:
    """As `snapshot`, for where variables and modules are; None if there are none."""
    if isinstance(value, STATEFUL):
        return snapshot(value, held)
    if not isinstance(value, list | tuple | dict) or id(value) in trail:
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = ((key, _members(item, held, (*trail, id(value)))) for key, item in items)
    return frozenset(pair for pair in found if pair[1] is not None) or None


def holds_members(value: Any) -> bool:
    return _members(value, [], ()) is not None


def plain_containers(owner: Any, what: str) -> list[tuple[tuple[Any, ...], Any]]:
    """The plain containers behind an observation, outermost first, with the keys to reach each."""
    if not isinstance(owner, Module):
        return []
    state = observed(owner, what)
    roots = state.items() if what == MEMBERS else [(what, state)]
    found, seen = [], set()
    pending: list[Any] = [((name,), value, False) for name, value in roots]
    for keys, value, in_plain in pending:
        is_container = isinstance(value, (*PLAIN, tuple)) and not isinstance(value, STATEFUL)
        if not is_container or id(value) in seen:
            continue
        seen.add(id(value))
        # A tuple cannot change, but one in a list can be replaced by another at the same address.
        if not isinstance(value, tuple) or in_plain:
            found.append((keys, value))
        in_plain = in_plain or not isinstance(value, tuple)
        if not isinstance(value, set) and (what != MEMBERS or holds_members(value)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [
                ((*keys, k), v, in_plain) for k, v in items if isinstance(v, (*PLAIN, tuple))
            ]
    return found


def is_class_setting(owner: Any, name: str) -> bool:
    """Whether `name` is data that a module takes from its class."""
    if not isinstance(owner, Module) or name in ("training", "__dict__", MEMBERS):
        return False
    value = attribute(owner, name)
    is_data = value is not MISSING and not hasattr(type(value), "__get__")
    return is_data and name not in attribute(owner, "__dict__") and name not in attributes(owner)


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def content_ids(container: Any) -> list[int]:
    if isinstance(container, dict):
        return [*map(id, container), *map(id, container.values())]
    return [*map(id, container)]
