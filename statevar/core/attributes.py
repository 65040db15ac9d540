"""The attributes that users put on modules and variables, in `__dict__` or in slots."""

from __future__ import annotations

import copyreg
from collections.abc import Mapping
from typing import Any

_INTERNAL_SLOTS = frozenset({"_cell", "_life", "_origin", "_index", "_made_for", "_ready"})


def attributes(obj: Any) -> dict[str, Any]:
    """A copy of an object's own attributes. Reading them this way is not watched."""
    found = dict(object.__getattribute__(obj, "__dict__"))
    for name in copyreg._slotnames(type(obj)):  # type: ignore[attr-defined]
        if name not in _INTERNAL_SLOTS:
            try:
                found[name] = object.__getattribute__(obj, name)
            except AttributeError:
                continue
    return found


def set_attributes(obj: Any, values: Mapping[str, Any]) -> None:
    """Fill a new object's attributes without running any `__setattr__` of its class."""
    for name, value in values.items():
        object.__setattr__(obj, name, value)


class StaticAttributes:
    """A variable's attributes as pytree metadata, which JAX must be able to hash and compare."""

    __slots__ = ("values",)

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __hash__(self) -> int:
        return hash(frozenset(self.values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticAttributes) and _same(self.values, other.values)

    def __repr__(self) -> str:
        return repr(self.values)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__jax_array__") or hasattr(a, "__array__"):
        return False
    try:
        return (a == b) is True
    except (TypeError, ValueError):  # an object that compares arrays inside it
        return False
