"""When a value that a trace read counts as unchanged.

An expectation must keep no model alive, and any list or object might hold one. So only plain
values are held. Other objects are known by weak reference or, where Python allows none, by their
type and by guards on what was read of them.
"""

from __future__ import annotations

import collections
import enum
import reprlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from statevar import _jax
from statevar._util.attributes import MISSING
from statevar._util.settings_key import is_bound_method, is_same_setting
from statevar._util.trees import is_stateful
from statevar._util.user_code import users_bases
from statevar.state.containers import VarDict, VarList

#: NumPy arrays up to this size are compared by content at every call, and larger ones by identity.
MOST_COMPARED_BYTES = 64 << 10

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_VALUES = (int, float, complex, str, bytes, range, type(None), type(...), enum.Enum, np.generic)

#: Makes a weak reference whose death ends the trace, since the object's id may then be reused.
Refer = Callable[[object], Callable[[], Any]]


def is_value(obj: object) -> bool:
    """Whether `obj` can neither change nor hold a model."""
    if type(obj) in (tuple, frozenset):
        return all(map(is_value, obj))  # type: ignore[call-overload]
    if isinstance(obj, slice):
        return is_value((obj.start, obj.stop, obj.step))
    return obj is MISSING or isinstance(obj, (*_VALUES, np.dtype))


def has_identity(obj: object) -> bool:
    """Whether `obj` is known by a weak reference, so that guards on its parts can start from it."""
    is_plain_container = isinstance(obj, CONTAINERS) and not isinstance(obj, VarList | VarDict)
    if is_plain_container or is_bound_method(obj) or is_compared_array(obj):
        return False
    # A tracer that the function stored, in a log say, dies when the next trace stores another.
    return type(obj).__weakrefoffset__ != 0 and not isinstance(obj, _jax.Tracer)


def is_compared_array(obj: object) -> bool:
    if isinstance(obj, np.ndarray):
        return obj.nbytes <= MOST_COMPARED_BYTES
    return isinstance(obj, bytearray) and len(obj) <= MOST_COMPARED_BYTES


def items_of(container: Any) -> list[Any]:
    """A dict's keys and then its values, or any other container's items. It is no watched read."""
    if isinstance(container, dict):
        # Only an `OrderedDict` keeps an order apart from that of the dict below it.
        base: Any = (
            collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        )
        return [*base.keys(container), *base.values(container)]
    return [*(list.__iter__(container) if isinstance(container, list) else container)]


class Expectation:
    """`shortcut` is Python source about `{value}` and `{constant}` that implies `holds`."""

    shortcut = "False"
    constant: object = None

    def holds(self, value: Any) -> bool:
        raise NotImplementedError

    def change(self, value: Any) -> str:
        """What to say after the name of a value for which this does not hold."""
        return "was replaced"

    def renewed(self, value: Any, refer: Refer) -> Expectation:
        """What to expect from now on, after a trace has changed the value."""
        return self


class Equal(Expectation):
    shortcut = "{value} is {constant}"

    def __init__(self, value: object) -> None:
        self.constant = value

    def holds(self, value: Any) -> bool:
        return is_same_setting(value, self.constant)

    def change(self, value: Any) -> str:
        if self.constant is MISSING or value is MISSING:
            return "was set" if self.constant is MISSING else "was removed"
        if not is_value(value):
            return "was replaced"
        return f"changed from {reprlib.repr(self.constant)} to {reprlib.repr(value)}"

    def renewed(self, value: Any, refer: Refer) -> Expectation:
        return Equal(value) if is_value(value) else self


class Same(Expectation):
    shortcut = "{value} is {constant}()"
    constant: Callable[[], Any]

    def __init__(self, obj: object, refer: Refer) -> None:
        self.constant = refer(obj)

    def holds(self, value: Any) -> bool:
        return value is self.constant()


class OfType(Expectation):
    shortcut = "type({value}) is {constant}()"
    constant: Callable[[], Any]

    def __init__(self, obj: object, refer: Refer) -> None:
        self.constant = refer(type(obj))

    def holds(self, value: Any) -> bool:
        return type(value) is self.constant()


class AtAddress(OfType):
    """For an object with attributes that allows no weak reference, such as a `SimpleNamespace`."""

    def __init__(self, obj: object, refer: Refer) -> None:
        super().__init__(obj, refer)
        self._address = id(obj)
        self.shortcut = f"id({{value}}) == {self._address} and {OfType.shortcut}"

    def holds(self, value: Any) -> bool:
        return id(value) == self._address and super().holds(value)


class Contents(Expectation):
    """A small NumPy array or `bytearray`."""

    def __init__(self, array: object, refer: Refer) -> None:
        self._seen = self._described(array)

    @staticmethod
    def _described(array: Any) -> tuple[object, ...]:
        if type(array) is np.ndarray:
            return array.shape, array.dtype, array.tobytes()
        plain = np.asarray(array)
        return (
            type(array),
            plain.shape,
            plain.dtype,
            plain.tobytes(),
            np.ma.getmask(array).tobytes(),
        )

    def holds(self, value: Any) -> bool:
        return is_compared_array(value) and self._described(value) == self._seen

    def change(self, value: Any) -> str:
        return "has other contents"

    def renewed(self, value: Any, refer: Refer) -> Expectation:
        return Contents(value, refer) if is_compared_array(value) else self


class Items(Expectation):
    """All that a container holds. An item that has no identity has guards of its own as well."""

    def __init__(self, container: object, refer: Refer) -> None:
        items = items_of(container)
        self._each = [expectation_for(item, refer) for item in items]
        self.constant = [*map(id, items)]
        self.has_members = any(map(is_stateful, items))
        if type(container) in (list, tuple, dict) and not items:
            self.shortcut = "not {value}"
        elif type(container) in (list, tuple):
            self.shortcut = "[*map(id, {value})] == {constant}"
        elif isinstance(container, dict) and _iterates_as_dict(type(container)):
            self.shortcut = "[*map(id, {value}), *map(id, {value}.values())] == {constant}"

    def holds(self, value: Any) -> bool:
        if not isinstance(value, CONTAINERS):
            return False
        items = items_of(value)
        if [*map(id, items)] == self.constant:
            return True
        pairs = zip(self._each, items, strict=False)
        return len(items) == len(self._each) and all(each.holds(item) for each, item in pairs)

    def change(self, value: Any) -> str:
        if isinstance(value, dict) and 2 * len(value) == len(self._each):
            for (key, item), each in zip(dict.items(value), self._each[len(value) :], strict=True):
                if not each.holds(item):
                    return f"has an item {reprlib.repr(key)} that {each.change(item)}"
        return "has other items"

    def renewed(self, value: Any, refer: Refer) -> Expectation:
        return Items(value, refer) if isinstance(value, CONTAINERS) else self


def _iterates_as_dict(cls: type[dict[Any, Any]]) -> bool:
    return cls.__iter__ is dict.__iter__ and cls.values is dict.values


def expectation_for(obj: object, refer: Refer) -> Expectation:
    """That a place still holds `obj`, leaving aside what is in `obj`."""
    if is_value(obj):
        return Equal(obj)
    if has_identity(obj):
        return Same(obj, refer)
    if (
        isinstance(obj, (*CONTAINERS, _jax.Tracer))
        or is_bound_method(obj)
        or is_compared_array(obj)
    ):
        return OfType(obj, refer)
    if isinstance(obj, types.SimpleNamespace) or users_bases(type(obj)):
        return AtAddress(obj, refer)
    return Equal(obj)  # its insides are a library's, so holding it is the only way to know it
