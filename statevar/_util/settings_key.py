"""The one rule for when two settings are the same, so that a trace made with one suits the other.

- Numbers and text go by type and value. `1`, `1.0` and `True` give different dtypes, and `0.0` and
  `-0.0` different results, so `==` is too lenient. It is too strict for NaN.
- Lists, tuples, dicts, sets and slices go by type and contents, in order.
- A bound method goes by its function and its object, since each attribute access makes a new one.
- For any other object the caller chooses: identity, or the object's own `==`.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from statevar._util.trees import Stateful

_BY_VALUE = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_END = object()


def is_bound_method(value: object) -> bool:
    """True of jitted methods too, which are of a type of their own."""
    is_partial = isinstance(value, functools.partial)
    return isinstance(value, types.MethodType) or (is_partial and hasattr(value, "__self__"))


def usual_parts(value: Any) -> Iterable[object] | None:
    if isinstance(value, Stateful):  # a `VarList` is passed by reference, whatever it holds
        return None
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return (value.__func__, value.__self__) if is_bound_method(value) else None


def settings_key(
    value: object,
    key_of_object: Callable[[Any], object],
    parts_of: Callable[[Any], Iterable[object] | None] = usual_parts,
) -> Hashable:
    """Equal for values that are the same setting. It is flat, however deeply they are nested."""
    if type(value) in _BY_VALUE:
        return type(value), value
    tokens: list[object] = []
    #: The depth of each container that is being listed, by its id.
    open_containers: dict[int, int] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        kind = type(item)
        if item is _END:
            open_containers.popitem()
            tokens.append(_END)
        elif kind in _BY_VALUE or isinstance(item, enum.Enum | np.dtype):
            tokens.append((kind, item))
        elif isinstance(item, float | complex | np.generic):
            tokens.append((kind, repr(item)))
        elif isinstance(item, set | frozenset):
            tokens.append((kind, frozenset(settings_key(x, key_of_object) for x in item)))
        elif id(item) in open_containers:
            tokens.append(("cycle", open_containers[id(item)]))
        elif (parts := parts_of(item)) is not None:
            open_containers[id(item)] = len(open_containers)
            tokens.append(kind)
            pending += [_END, *reversed([*parts])]
        else:
            tokens.append(key_of_object(item))
    return tuple(tokens)


def identity_key(value: object, held: list[object]) -> Hashable:
    """The key with objects by their id. They are added to `held`, since ids are used again."""

    def by_id(obj: object) -> int:
        held.append(obj)
        return id(obj)

    return settings_key(value, by_id)


def is_same_setting(a: object, b: object) -> bool:
    """The rule with objects by identity."""
    return a is b or settings_key(a, id) == settings_key(b, id)


def equality_key(value: object) -> Hashable:
    """The key with objects and methods by their `==`, and dicts in any order, as `==` has them."""

    def parts_of(item: Any) -> Iterable[object] | None:
        if isinstance(item, dict) and not isinstance(item, Stateful):
            return usual_parts({key: item[key] for key in sorted(item, key=repr)})
        return None if is_bound_method(item) else usual_parts(item)

    return settings_key(value, _ByEquality, parts_of)


class _ByEquality:
    """An object in a key that its own `==` decides about. Arrays have none that gives a bool."""

    __slots__ = ("obj",)

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return hash(type(self.obj))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByEquality) or type(other.obj) is not type(self.obj):
            return False
        if self.obj is other.obj:
            return True
        if hasattr(self.obj, "__jax_array__") or hasattr(self.obj, "__array__"):
            return False
        try:
            return (self.obj == other.obj) is True
        except (TypeError, ValueError):  # an object that compares arrays inside it
            return False
