"""The attributes that users put on their objects, in `__dict__` or in slots."""

from __future__ import annotations

import contextlib
import copyreg
import types
from collections.abc import Hashable, Mapping
from typing import Any

from statevar._util.settings_key import equality_key


class _Missing:
    def __repr__(self) -> str:
        return "<not given>"


#: Stands for an attribute or an argument that does not exist, since None is an ordinary value.
MISSING: Any = _Missing()

_INTERNAL_SLOTS = frozenset(
    {
        *("_cell", "_cells", "_form", "_raw_view", "_ready", "_value_cells", "_watch_state"),
        *("_index", "_made_for", "_origin"),
    }
)


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def own_dict(obj: object) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def attributes(obj: object, hidden: frozenset[str] = _INTERNAL_SLOTS) -> dict[str, Any]:
    """A copy of an object's own attributes. Reading them this way is not watched.

    Args:
        obj: Any object.
        hidden: The slots to leave out. By default, the bookkeeping of statevar's own classes.
    """
    found = dict(own_dict(obj))
    for name in slot_names(type(obj)):
        if name not in hidden:
            with contextlib.suppress(AttributeError):  # the slot is empty
                found[name] = object.__getattribute__(obj, name)
    return found


class OwnAttribute:
    """An attribute to which we give a meaning, under a name that users may have taken already.

    So unless the meaning applies to an object, this acts as a plain entry of its `__dict__`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, obj: Any, owner: type | None = None) -> Any:
        if obj is None:
            return self
        own = vars(obj)
        return own[self.name] if self.name in own else self.default(obj)

    def default(self, obj: Any) -> Any:
        raise NotImplementedError

    def __set__(self, obj: Any, value: Any) -> None:
        vars(obj)[self.name] = value

    def __delete__(self, obj: Any) -> None:
        if self.name not in vars(obj):
            raise AttributeError(self.name)
        del vars(obj)[self.name]


def attribute(obj: object, name: str) -> Any:
    """What is stored under `name`, or `MISSING`. No property runs, and the read is not watched."""
    own = object.__getattribute__(obj, "__dict__")
    if name == "__dict__":
        return own
    if name in own:
        return own[name]
    inherited = class_attribute(type(obj), name)
    if isinstance(inherited, types.MemberDescriptorType):  # a slot
        return attributes(obj).get(name, MISSING)
    return inherited.default(obj) if isinstance(inherited, OwnAttribute) else inherited


def set_attributes(obj: object, values: Mapping[str, object]) -> None:
    """Store attributes as they are, without running any `__setattr__` of the class."""
    for name, value in values.items():
        if isinstance(getattr(type(obj), name, None), OwnAttribute):
            vars(obj)[name] = value
        else:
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
