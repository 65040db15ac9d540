"""When a value that a trace read counts as unchanged.

An expectation must keep no model alive, and any list or object might hold one. So only plain
values are held. Other objects are known by weak reference or, where Python allows none, by their
type and by guards on what was read of them.
"""

from __future__ import annotations

import array
import collections
import enum
import hashlib
import itertools
import operator
import pickle
import reprlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from statevar import _jax
from statevar._util.attributes import MISSING, class_attribute
from statevar._util.settings_key import is_bound_method, is_same_setting
from statevar._util.trees import Stateful
from statevar._util.user_code import users_bases

#: NumPy arrays up to this size are compared by content at every call, and larger ones by identity.
MOST_COMPARED_BYTES = 64 << 10
#: Data of more items than this, to any depth, is compared as a whole.
_MOST_GUARDED_APART = 1000
_DEEPEST_DATA = 8

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
SCALARS = frozenset({bool, bytes, complex, float, int, str, type(None)})
_VALUES = (int, float, complex, str, bytes, range, type(None), type(...), enum.Enum, np.generic)

#: Makes a weak reference whose death ends the trace, since the object's id may then be reused.
Refer = Callable[[object], Callable[[], Any]]


def is_a(obj: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask the object for its class, and a proxy lies or raises."""
    return issubclass(type(obj), classes)


def is_proxy(obj: object) -> bool:
    if is_a(obj, Stateful):  # a variable states another class only to a library of units
        return False
    stated_class = class_attribute(type(obj), "__class__")
    return type(obj) in weakref.ProxyTypes or stated_class is not _USUAL_CLASS


_USUAL_CLASS = vars(object)["__class__"]


def is_value(obj: Any) -> bool:
    """Whether `obj` can neither change nor hold a model."""
    if type(obj) in SCALARS or obj is MISSING:
        return True
    if type(obj) in (tuple, frozenset):
        return SCALARS.issuperset(map(type, obj)) or all(map(is_value, obj))
    if type(obj) is slice:
        return is_value((obj.start, obj.stop, obj.step))
    return is_a(obj, (*_VALUES, np.dtype))


def is_plain(obj: object) -> bool:
    """Whether `obj` is a container that does not announce its changes."""
    return is_a(obj, CONTAINERS) and not is_a(obj, Stateful)


def is_record(obj: object) -> bool:
    """Whether the attributes of `obj` are the user's own, as those of a dataclass are."""
    return type(obj).__name__.endswith("Namespace") or bool(users_bases(type(obj)))


def is_array(obj: object) -> bool:
    return is_a(obj, (np.ndarray, _jax.Tracer, jax.Array))


def is_method(obj: object) -> bool:
    return callable(obj) and not is_proxy(obj) and is_bound_method(obj)


def has_identity(obj: object) -> bool:
    """Whether `obj` is known by a weak reference, so that guards on its parts can start from it."""
    if is_plain(obj) or is_method(obj) or is_compared_array(obj):
        return False
    # A tracer that the function stored, in a log say, dies when the next trace stores another.
    return type(obj).__weakrefoffset__ != 0 and not is_a(obj, _jax.Tracer)


def is_compared_array(obj: Any) -> bool:
    if is_a(obj, np.ndarray):
        return obj.nbytes <= MOST_COMPARED_BYTES
    return is_a(obj, (bytearray, array.array)) and memoryview(obj).nbytes <= MOST_COMPARED_BYTES


def is_same_or_equal(first: object, second: object) -> bool:
    return first is second or (
        is_value(first) and is_value(second) and is_same_setting(first, second)
    )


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
    """What a value must be like. This base accepts none.

    Attributes:
        shortcut: Python source about `{value}` and `{constant}` that implies `holds`.
        cost: About how many objects a check compares.
    """

    shortcut = "False"
    constant: object = None
    cost = 1

    def holds(self, value: Any) -> bool:
        return False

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
        return value is self.constant() and value is not None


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
    """A small array, of NumPy or of the standard library."""

    def __init__(self, array: object, refer: Refer) -> None:
        self._seen = self._described(array)
        self.cost = 10 + np.asarray(array).nbytes // 512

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


class _OfItems(Expectation):
    """All that a container holds."""

    def change(self, value: Any) -> str:
        return "has other items"

    def renewed(self, value: Any, refer: Refer) -> Expectation:
        return expectation_for_items(value, refer) if is_a(value, CONTAINERS) else self


class Values(_OfItems):
    """For a container of numbers, texts and the like. It is compared with a shallow copy."""

    constant: list[Any]

    def __init__(self, container: Any, items: list[Any]) -> None:
        self.constant, self.cost = items, len(items)
        listed = _source_for_items(container)
        if listed is not None and items:
            is_as_long = f"len({{value}}) == {len(container)}"
            self.shortcut = f"{is_as_long} and all(map(is_, {listed}, {{constant}}))"
        elif listed is not None:
            self.shortcut = "not {value}"

    def holds(self, value: Any) -> bool:
        items = items_of(value)
        if len(items) != len(self.constant):
            return False
        return all(map(operator.is_, items, self.constant)) or all(
            map(is_same_or_equal, items, self.constant)
        )

    def change(self, value: Any) -> str:
        return _changed_item(value, [Equal(item) for item in self.constant[:1000]])


class Digest(_OfItems):
    """For many small containers of data in one. Pickle goes through them in C, and none is kept."""

    def __init__(self, container: object, count: int) -> None:
        self._digest, self.cost = self._digest_of(container), count

    @staticmethod
    def _digest_of(container: object) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        pickler = _DataPickler(types.SimpleNamespace(write=digest.update))
        pickler.fast = True  # so that it remembers no object
        pickler.dump(container)
        return digest.digest()

    def holds(self, value: Any) -> bool:
        return self._digest_of(value) == self._digest


class _DataPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Pickle asks this of all but its own types. The stream is never loaded."""
        if obj is tuple:
            return NotImplemented
        if is_a(obj, CONTAINERS):
            return tuple, (id(type(obj)), items_of(obj))
        if is_compared_array(obj) or is_a(obj, np.generic):
            return tuple, (id(type(obj)), str(obj.dtype.char), obj.shape, obj.tobytes())
        return tuple, (repr(obj) if is_value(obj) else id(obj),)


class Items(_OfItems):
    """For any other container. An item that has no identity has guards of its own as well."""

    def __init__(self, container: object, items: list[Any], refer: Refer) -> None:
        self._each = [expectation_for(item, refer) for item in items]
        self.constant = [*map(id, items)]
        members = sum(is_a(item, Stateful) for item in items)
        self.has_members, self.cost = members > 0, len(items) - members
        if (listed := _source_for_items(container)) is not None:
            self.shortcut = f"[*map(id, {listed})] == {{constant}}"

    def holds(self, value: Any) -> bool:
        items = items_of(value)
        pairs = zip(self._each, items, strict=False)
        return len(items) == len(self._each) and all(each.holds(item) for each, item in pairs)

    def change(self, value: Any) -> str:
        return _changed_item(value, self._each)


def _changed_item(container: Any, each: list[Any]) -> str:
    if is_a(container, dict) and 2 * len(container) == len(each):
        for (key, item), old in zip(
            list(dict.items(container)), each[len(container) :], strict=False
        ):
            if not old.holds(item):
                return f"has an item {reprlib.repr(key)} that {old.change(item)}"
    return "has other items"


def _source_for_items(container: object) -> str | None:
    """Source that gives the same as `items_of`, sooner."""
    cls = type(container)
    if cls in (list, tuple):
        return "{value}"
    if issubclass(cls, dict) and cls.__iter__ is dict.__iter__ and cls.values is dict.values:
        return "[*{value}, *{value}.values()]"
    return None


def expectation_for(obj: object, refer: Refer) -> Expectation:
    """That a place still holds `obj`, leaving aside what is in `obj`."""
    if is_value(obj):
        return Equal(obj)
    if type(obj) is types.CodeType:  # it can hold no model, and this is quicker to check
        return Equal(obj)
    if has_identity(obj):
        return Same(obj, refer)
    if is_a(obj, (*CONTAINERS, _jax.Tracer)) or is_method(obj) or is_compared_array(obj):
        return OfType(obj, refer)
    if is_record(obj):
        return AtAddress(obj, refer)
    return Equal(obj)  # its insides are a library's, so holding it is the only way to know it


def expectation_for_items(container: object, refer: Refer) -> Expectation:
    items = items_of(container)
    if SCALARS.issuperset(map(type, items)) or all(map(is_value, items)):
        return Values(container, items)
    count = _count_if_data(items)
    return (
        Digest(container, count) if count > _MOST_GUARDED_APART else Items(container, items, refer)
    )


def _count_if_data(items: list[Any]) -> int:
    """How many objects there are to any depth. It is 0 unless all are values or small arrays."""
    count = 0
    for _ in range(_DEEPEST_DATA):
        count += len(items)
        others = [item for item in items if not is_value(item)]
        containers = {id(item): item for item in others if is_plain(item)}
        arrays = [item for item in others if not is_plain(item)]
        if not all(type(item) is np.ndarray and is_compared_array(item) for item in arrays):
            return 0
        count += sum(10 + item.nbytes // 64 for item in arrays)
        if not containers:
            return count
        items = [*itertools.chain.from_iterable(map(items_of, containers.values()))]
    return 0
