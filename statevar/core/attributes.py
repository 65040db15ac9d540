"""The attributes that users put on their objects, in `__dict__` or in slots."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Hashable, Mapping
from typing import Any

from statevar.core.settings_key import equality_key

#: Stands for an attribute that does not exist, since None is an ordinary value.
MISSING: Any = object()

_INTERNAL_SLOTS = frozenset(
    {
        "_attribute_watcher",
        "_cell",
        "_index",
        "_made_for",
        "_origin",
        "_raw_view",
        "_ready",
        "_watch_state",
    }
)


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def attributes(obj: object, hidden: frozenset[str] = _INTERNAL_SLOTS) -> dict[str, Any]:
    """A copy of an object's own attributes. Reading them this way is not watched.

    Args:
        obj: Any object.
        hidden: The slots to leave out. By default, the bookkeeping of statevar's own classes.
    """
    cls = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if cls.__dictoffset__ else {}
    for name in slot_names(cls):
        if name not in hidden:
            with contextlib.suppress(AttributeError):  # the slot is empty
                found[name] = object.__getattribute__(obj, name)
    return found


def set_attributes(obj: object, values: Mapping[str, object]) -> None:
    """Fill a new object's attributes without running any `__setattr__` of its class."""
    for name, value in values.items():
        object.__setattr__(obj, name, value)


class MethodStandIn:
    """Takes the place of a method on its class for a while. Guards look through it."""

    method: Any


def class_attribute(cls: type, name: str) -> Any:
    """What the class or a base defines as `name`, or `MISSING`. No descriptor runs."""
    for base in cls.__mro__:
        if name in vars(base):
            member = vars(base)[name]
            return member.method if isinstance(member, MethodStandIn) else member
    return MISSING


class StaticAttributes:
    """A variable's attributes as pytree metadata, which JAX must be able to hash and compare."""

    __slots__ = ("values",)

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def _key(self) -> dict[str, Hashable]:
        # Two variables that were made alike must have the same structure, so copies count as equal.
        return {name: equality_key(value) for name, value in self.values.items()}

    def __hash__(self) -> int:
        return hash(frozenset(self.values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticAttributes) and self._key() == other._key()

    def __repr__(self) -> str:
        return repr(self.values)
