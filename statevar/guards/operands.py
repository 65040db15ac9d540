"""What reading an attribute or an item comes to: its value, and the notes that would guard it.

None of the user's code is run to find a value. A library's is run only for the very attribute or
key that the user's code is about to read.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import threading
import types
import typing
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from statevar._util.attributes import MISSING, attributes, class_attribute, own_dict
from statevar._util.settings_key import is_same_setting
from statevar._util.user_code import is_numerical_library, is_users, users_bases
from statevar.cells.watch_state import HasWatchState, Watched
from statevar.guards import places
from statevar.guards.expectations import (
    CONTAINERS,
    SCALARS,
    is_a,
    is_array,
    is_plain,
    is_proxy,
    is_value,
)
from statevar.guards.instructions import only_looks_up
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note, key_of
from statevar.guards.places import Step

#: Calling one of these adds to a container, and reads nothing of it.
ADDING = frozenset({"add", "append", "appendleft", "extend"})
_CHANGING = frozenset(
    {"clear", "discard", "insert", "pop", "popitem", "popleft", "remove", "update"}
)
_ARRAY_TYPE = frozenset({"dtype", "ndim", "shape", "size"})
#: Descriptors that give what is stored in the object: slots, and the fields of a named tuple.
_FIELDS = ("member_descriptor", "_tuplegetter")


@dataclasses.dataclass(slots=True, eq=False)
class Operand:
    """A value on Python's stack.

    Attributes:
        notes: What was read to get it. That counts only once the value is put to some use.
        source: The one among them that gave the value itself.
        getter: The user's code that will return the value.
        fetch: Gives the value, once the current instruction has run.
    """

    value: Any = UNKNOWN
    notes: tuple[Note, ...] = ()
    source: Note | None = None
    getter: types.CodeType | None = None
    fetch: Callable[[], Any] | None = None

    def settle(self, value: Any) -> None:
        self.value = UNKNOWN if value is MISSING else value
        if self.source is not None:
            self.source.value_id = None if value is MISSING else id(value)
            if value is MISSING or type(value) in SCALARS:
                self.source.value = value


def read(before: Operand, obj: object, step: Step, key: Hashable = None) -> Operand:
    """A step from `obj` that is safe to take. It is taken after the instruction, which may fill in
    a `defaultdict` or a `cached_property`."""
    note = Note(Action.READ, key_of(obj), step, key)
    fetch = functools.partial(step.take, obj, key)
    return Operand(UNKNOWN, (*before.notes, note), note, fetch=fetch)


def uses(obj: Any, extent: Extent, wrapped: set[int]) -> list[Note]:
    """The notes for handing `obj` to code that we do not follow."""
    if obj is UNKNOWN or type(obj) in SCALARS or (is_array(obj) and not is_a(obj, np.ndarray)):
        return []
    if type(obj) in (types.MethodType, types.BuiltinMethodType):
        return _uses_of_method(obj, extent, wrapped)
    notes = [Note(Action.USED, key_of(obj), extent=extent)]
    if wrapped and extent & Extent.PASSED:
        # The survey will not come to an object that was made in the trace, and so not to these.
        for part in _parts(obj):
            if id(part) in wrapped:
                notes += uses(part, extent, wrapped - {id(part)})
    return notes


def _parts(obj: Any) -> list[object]:
    if type(obj) in (tuple, dict):  # as `*args` and `**kwargs` are, which are never long
        return [] if len(obj) > 64 else list(obj.values() if type(obj) is dict else obj)
    return [] if is_a(obj, (type, types.ModuleType)) else list(attributes(obj).values())


def _uses_of_method(method: Any, extent: Extent, wrapped: set[int]) -> list[Note]:
    obj, function = method.__self__, getattr(method, "__func__", None)
    name = getattr(method, "__name__", None)
    if is_a(obj, types.ModuleType):  # a function written in C
        return []
    if function is not None and is_users(getattr(function, "__module__", None)):
        notes = uses(function, extent, wrapped)
        is_followed = type(function) is types.FunctionType and not hasattr(function, "__wrapped__")
        if is_followed and not extent & Extent.ASSUMED:
            return notes
        return notes + uses(obj, extent & Extent.ASSUMED | Extent.PASSED, wrapped)
    changes = [Note(Action.CHANGED, key_of(obj))] if name in ADDING | _CHANGING else []
    if is_a(obj, CONTAINERS) and name in ADDING:
        return changes
    extent = _extent_for_library(obj) | extent & Extent.ASSUMED
    if name in ("items", "keys", "values"):
        extent |= Extent.ITEMS
    return changes + uses(obj, extent, wrapped)


def _extent_for_library(obj: object) -> Extent:
    """A library's method may read any attribute that the user's subclass gave the object."""
    return Extent.PASSED | Extent.REFLECTED if users_bases(type(obj)) else Extent.PASSED


def has_library_base(cls: type) -> bool:
    """Whether a class inherits methods that we do not follow, and that do not announce reads."""
    harmless = object, abc.ABC, typing.Generic
    own = users_bases(cls)
    is_ours = issubclass(cls, (HasWatchState, type))
    return not is_ours and any(base not in own and base not in harmless for base in cls.__mro__)


def _left_to_library(holder: Operand) -> Operand:
    extent = _extent_for_library(holder.value)
    return Operand(UNKNOWN, (*holder.notes, *uses(holder.value, extent, set())))


def is_stable(first: object, second: object) -> bool:
    return first is second or (not is_proxy(first) and is_same_setting(first, second))


def _through_library(holder: Operand, step: Step, key: Hashable) -> Operand:
    """A library may compute a value, or load it from a file. A guard on that would never hold."""
    first, second = step.take(holder.value, key), step.take(holder.value, key)
    if not is_stable(first, second):
        return _left_to_library(holder)
    note = Note(Action.READ, key_of(holder.value), step, key)
    result = Operand(UNKNOWN, (*holder.notes, note), note)
    if first is second or is_value(first) or type(first) is types.MethodType:
        result.settle(first)
    else:  # the code gets another copy than we did
        note.extent = Extent.PASSED
    return result


def unknown_attribute(holder: Operand, name: str, value: object = UNKNOWN) -> Operand:
    """It could be that of any object that was passed on. `value` is MISSING if it may not exist."""
    step = places.OWN_ATTRIBUTE if value is MISSING else places.COMPUTED_ATTRIBUTE
    return Operand(UNKNOWN, (*holder.notes, Note(Action.READ, None, step, name, value)))


def attribute(holder: Operand, name: str) -> Operand:
    obj = holder.value
    if obj is UNKNOWN:
        return unknown_attribute(holder, name)
    if is_array(obj):
        if name not in _ARRAY_TYPE:
            return _left_to_library(holder)
        if is_a(obj, np.ndarray):  # a buffer that the host fills may be asked for its shape alone
            return read(holder, obj, places.COMPUTED_ATTRIBUTE, name)
        return Operand(getattr(obj, name), holder.notes)
    if type(obj) in SCALARS:
        return Operand(getattr(obj, name, UNKNOWN), holder.notes)
    if is_a(obj, type):
        if name == "__dict__":
            return _left_to_library(
                Operand(obj, (*holder.notes, *uses(obj, Extent.REFLECTED, set())))
            )
        if class_attribute(obj, name) is MISSING and users_bases(type(obj)):
            return _class_member(holder, type(obj), name, obj)  # the user's metaclass may have it
        return _class_member(holder, obj, name, None)
    if is_proxy(obj) or is_a(obj, threading.local):
        return _through_library(holder, places.COMPUTED_ATTRIBUTE, name)
    result = _attribute_of_instance(holder, name)
    own_way = class_attribute(type(obj), "__getattribute__")
    if type(own_way) is types.FunctionType and own_way.__module__ != "statevar.state.module":
        for note in result.notes[len(holder.notes) :]:
            note.extent |= Extent.PASSED
        return unknown_attribute(Operand(UNKNOWN, result.notes), name)
    return result


def _attribute_of_instance(holder: Operand, name: str) -> Operand:
    obj, cls = holder.value, type(holder.value)
    if name in ("__class__", "__dict__"):
        return read(holder, obj, places.CLASS if name == "__class__" else places.ATTRIBUTES)
    inherited = class_attribute(cls, name)
    own = own_dict(obj)
    is_stateful, is_descriptor = is_a(obj, HasWatchState), hasattr(type(inherited), "__get__")
    if type(inherited).__name__ in _FIELDS:
        return read(holder, obj, places.SLOT, name)

    is_users_class = bool(users_bases(cls))
    step = places.module_step(obj, name) if is_a(obj, Watched) else places.OWN_ATTRIBUTE
    if name in own and not hasattr(type(inherited), "__set__"):
        return read(holder, obj, step, name)
    if isinstance(inherited, functools.cached_property):
        return read(_left_to_library(holder) if not is_users_class else holder, obj, step, name)
    if cls.__dictoffset__ and (is_users_class or not is_descriptor):
        absence = read(holder, obj, step, name)  # it may come to have its own
        absence.settle(own.get(name, MISSING))
        holder = Operand(obj, absence.notes)

    if inherited is MISSING:
        return _missing_attribute(holder, name)
    if not is_descriptor or callable(inherited) or is_a(inherited, (classmethod, staticmethod)):
        return _class_member(holder, cls, name, obj)
    getter = inherited.fget if is_a(inherited, property) else type(inherited).__get__
    notes = _class_member(holder, cls, name, obj).notes
    if code := users_code(getter):
        return Operand(UNKNOWN, notes, getter=code)
    holder = Operand(obj, notes)
    if is_stateful:  # it announces what it reads
        return unknown_attribute(holder, name)
    if _is_plain_getter(getter) and only_looks_up(getter.__code__):
        return _through_library(holder, places.COMPUTED_ATTRIBUTE, name)
    return _left_to_library(holder)


def _missing_attribute(holder: Operand, name: str) -> Operand:
    obj, cls = holder.value, type(holder.value)
    fallback = class_attribute(cls, "__getattr__")
    holder = Operand(obj, _class_member(holder, cls, name, obj).notes)
    if code := users_code(fallback):
        return Operand(UNKNOWN, holder.notes, getter=code)
    if fallback is MISSING or is_a(obj, HasWatchState):
        return unknown_attribute(holder, name, MISSING)
    if is_a(obj, dict) and type(fallback) is not types.FunctionType:  # `__getattr__ = dict.get`
        return read(holder, obj, places.DICT_ITEM, name)
    if _is_plain_getter(fallback):
        return _through_library(holder, places.COMPUTED_ATTRIBUTE, name)
    return _left_to_library(holder)


def _class_member(holder: Operand, cls: type, name: str, instance: object) -> Operand:
    member, note = class_attribute(cls, name), None
    if users_bases(cls):
        note = Note(Action.READ, key_of(cls), places.class_step(member), name)
    result = Operand(UNKNOWN, holder.notes if note is None else (*holder.notes, note), note)
    if not hasattr(type(member), "__get__"):
        result.settle(member)
    elif is_a(member, (classmethod, staticmethod, types.MethodDescriptorType)):
        result.value = member.__get__(instance, cls)
    elif callable(member):
        result.value = member if instance is None else types.MethodType(member, instance)
    return result


def users_code(function: Any) -> types.CodeType | None:
    if type(function) is types.FunctionType and is_users(function.__globals__.get("__name__")):
        return function.__code__
    return None


def _is_plain_getter(function: Any) -> bool:
    """Whether we may run it. One of JAX or Flax could add an operation to the trace."""
    return type(function) is types.FunctionType and not is_numerical_library(function.__module__)


def by_method(holder: Operand, method: str, step: Step, key: Any = None) -> Operand | None:
    """What `holder[key]`, `len(holder)` and their like give. None if all of it may be read."""
    obj = holder.value
    if obj is UNKNOWN or type(obj) in SCALARS or is_a(obj, HasWatchState):
        return None
    function = class_attribute(type(obj), method)
    if code := users_code(function):
        return Operand(UNKNOWN, holder.notes, getter=code)
    if key is UNKNOWN or not is_value(key) or type(key) is slice:
        return None
    if is_a(obj, CONTAINERS) and type(function) is not types.FunctionType:
        if step is places.CONTAINS and not is_a(obj, (dict, set, frozenset)):
            return None  # to ask again would take as long as to compare all items
        is_dict_item = step is places.ITEM and is_a(obj, dict)
        return read(holder, obj, places.DICT_ITEM if is_dict_item else step, key)
    if is_a(obj, np.ndarray) and step is places.LENGTH:
        return read(holder, obj, step)
    is_in_c = function is not MISSING and type(function) is not types.FunctionType
    if not is_array(obj) and (is_in_c or _is_plain_getter(function)):
        return _through_library(holder, step, key)
    return None


def asked(operand: Operand, question: str) -> Operand:
    """The operand, of which the code wants only the answer to `is_none` or `truth`."""
    source = operand.source
    if source is None or not (type(operand.value) in SCALARS or question == "is_none"):
        return operand
    answer = Note(Action.READ, source.holder, places.asking(source.step, question), source.key)
    answer.time = source.time
    return Operand(UNKNOWN, (*(note for note in operand.notes if note is not source), answer))


def stores_plainly(obj: object, name: str) -> bool:
    """Whether assigning the attribute does nothing but to store the value."""
    cls = type(obj)
    if obj is UNKNOWN or is_proxy(obj) or is_plain(obj):
        return False
    inherited = class_attribute(cls, name)
    has_setter = hasattr(type(inherited), "__set__") and type(inherited).__name__ not in _FIELDS
    return not has_setter and type(class_attribute(cls, "__setattr__")) is not types.FunctionType
