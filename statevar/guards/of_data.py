"""What a trace may have read of arrays, containers, modules and other objects."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from statevar._util.attributes import MISSING, attribute, attributes, class_attribute
from statevar._util.settings_key import is_same_setting
from statevar._util.user_code import is_users, users_bases
from statevar.cells.watch_state import HasWatchState, Watched
from statevar.guards import places
from statevar.guards.bytecode import ADDING, Use
from statevar.guards.expectations import (
    CONTAINERS,
    Contents,
    Items,
    has_identity,
    is_compared_array,
    is_value,
    items_of,
)
from statevar.guards.of_code import (
    follow_callable,
    follow_class,
    look_through,
    passed_on,
    read_class_member,
    uses_as_self,
)
from statevar.guards.places import Guard
from statevar.guards.survey import ESCAPED, UNUSED, Found, Survey
from statevar.state.module import Module
from statevar.state.variable import Variable

_ARRAY_TYPE = frozenset({"dtype", "ndim", "shape", "size"})


def look_into(survey: Survey, found: Found, use: Use) -> None:
    """Guard the parts of an object that `use` names."""
    value = found.value
    if isinstance(value, type):
        follow_class(survey, found, use)
    elif isinstance(value, Module):
        _follow_module(survey, found, use)
    elif isinstance(value, np.ndarray | bytearray):
        _follow_array(survey, found, use)
    elif isinstance(value, types.ModuleType) and not is_users(value.__name__):
        return
    elif not isinstance(value, jax.Array | types.CodeType):
        if isinstance(value, CONTAINERS) and not isinstance(value, Watched):
            _follow_container(survey, found, use)
        elif callable(value) or hasattr(type(value), "__get__"):
            follow_callable(survey, found, use)
        elif isinstance(value, Variable) and value._form.transform is not None:
            look_through(survey, value._form.transform, ESCAPED)
        _follow_object(survey, found, use)


def _follow_array(survey: Survey, found: Found, use: Use) -> None:
    if not is_compared_array(found.value):
        return
    if use.escapes or use.items or not _ARRAY_TYPE.issuperset(use.attributes):
        survey.expect(found, Contents, use, is_polled=True)
    else:  # a buffer that the host fills at every step may be asked for its shape alone
        survey.read(found, places.COMPUTED_ATTRIBUTE, "shape", ESCAPED)
        survey.read(found, places.COMPUTED_ATTRIBUTE, "dtype", ESCAPED)


def _follow_container(survey: Survey, found: Found, use: Use) -> None:
    container = found.value
    is_dict = isinstance(container, dict)
    step = places.DICT_ITEM if is_dict else places.ITEM
    # A tuple only changes by being replaced, which the guard that led here may be told of.
    is_announced = isinstance(found.place, Guard) and not found.place.is_polled
    is_polled = not (is_announced and isinstance(container, tuple | frozenset))

    is_whole = use.escapes
    for name, of_attribute in use.attributes.items():
        if is_dict and name in container and not hasattr(type(container), name):
            survey.read(found, step, name, of_attribute)  # a dict whose items are attributes too
        elif name not in ADDING and name not in attributes(container):
            is_whole = True
    if use.is_measured:
        survey.read(found, places.LENGTH, None, Use(escapes=True, is_changed=use.is_changed))
    if is_whole:
        follow_items(survey, found, use, is_polled)
    for key, of_item in use.items.items():
        survey.read(found, step, key, of_item, is_polled=is_polled)


def follow_items(survey: Survey, found: Found, use: Use, is_polled: bool) -> None:
    """Guard all that a container holds."""
    container = found.value
    survey.expect(found, Items, use, is_polled)
    for item in items_of(container):
        if not is_value(item) and has_identity(item):
            survey.follow(survey.root(item, f"an item of {found.place}"), passed_on(use))
    if isinstance(container, Watched):
        return
    for position, (key, item) in enumerate(_keyed(container)):
        if is_value(item) or has_identity(item):
            continue
        if isinstance(container, set | frozenset):
            step = places.NTH_ITEM
        elif not is_value(key):  # holding the key could keep a model alive
            step, key = places.NTH_VALUE, position
        else:
            step = places.DICT_ITEM if isinstance(container, dict) else places.ITEM
        survey.read(found, step, key, passed_on(use), is_polled=is_polled)


def _keyed(container: Any) -> Iterable[tuple[Any, Any]]:
    return dict.items(container) if isinstance(container, dict) else enumerate(container)


def _follow_module(survey: Survey, found: Found, use: Use) -> None:
    """A module reports which attributes are read, but not for code that has yet to run."""
    module = found.value
    module._watch_state.watched.add("__class__")
    survey.read(found, places.CLASS, None, passed_on(use), is_polled=False)
    for name in survey.uses.assumed_names:
        if attribute(module, name) is not MISSING and not name.startswith("__"):
            read_module_attribute(survey, module, name, survey.uses.by_name[name])


def read_module_attribute(survey: Survey, module: HasWatchState, name: str, use: Use) -> None:
    """Of a module, or one that a variable announces, such as `trainable`."""
    found, cls = survey.root(module), type(module)
    module._watch_state.watched.add(name)
    if name == "__dict__":
        survey.read(found, places.ATTRIBUTES, None, use)
        return
    inherited = class_attribute(cls, name)
    is_own = name in object.__getattribute__(module, "__dict__")
    is_stored = is_own and not hasattr(type(inherited), "__get__")
    step = places.STORED_ATTRIBUTE if is_stored else places.MODULE_ATTRIBUTE
    survey.read(found, step, name, use, is_polled=name in cls._unannounced)
    # A class announces nothing. One guard there serves all its instances.
    if (not is_own or inherited is not MISSING) and users_bases(cls):
        read_class_member(survey, cls, name, UNUSED)


def _follow_object(survey: Survey, found: Found, use: Use) -> None:
    obj = found.value
    cls = type(obj)
    is_of_users_class = bool(users_bases(cls))
    if is_of_users_class:
        survey.read(found, places.CLASS, None, passed_on(use) if use.escapes else UNUSED)
        for of_self in uses_as_self(survey, cls):
            survey.follow(found, of_self)
    for name, of_attribute in use.attributes.items():
        _read_attribute(survey, found, name, of_attribute)
    if _is_library_mapping(obj):
        _follow_mapping(survey, found, use)
    if not use.escapes:
        return

    own, unknown = attributes(obj), survey.uses.of_unknown
    is_pytree = not isinstance(obj, (Variable, *CONTAINERS)) and jax.tree_util.is_tree_node(cls)
    is_reflected = unknown.is_reflected and (is_of_users_class or not callable(obj))
    if use.is_reflected or is_pytree or (is_reflected and not isinstance(obj, types.ModuleType)):
        _read_all_attributes(survey, found)
    if not is_of_users_class:  # a library computes with these, as SciPy does with a sparse matrix
        for name in (name for name, value in own.items() if is_compared_array(value)):
            survey.read(found, places.OWN_ATTRIBUTE, name, ESCAPED)
    has_keys = _is_library_mapping(obj) and hasattr(cls, "__getattr__")
    if own or is_of_users_class or has_keys or unknown.has_optional():
        for name, of_attribute in unknown.attributes.items():
            has_it = name in own or (is_of_users_class and hasattr(cls, name))
            could_gain_it = of_attribute.is_optional and not callable(obj) and cls.__dictoffset__
            if has_it or could_gain_it or (has_keys and name in obj):
                _read_attribute(survey, found, name, of_attribute)


def _read_attribute(survey: Survey, found: Found, name: str, use: Use) -> None:
    obj = found.value
    cls, inherited = type(obj), class_attribute(type(obj), name)
    bases = users_bases(cls)
    if name == "__class__":
        survey.read(found, places.CLASS, None, use)
    elif name == "__dict__":
        survey.read(found, places.ATTRIBUTES, None, use)
    elif isinstance(inherited, types.MemberDescriptorType):  # a slot
        if not isinstance(obj, types.FunctionType):
            survey.read(found, places.COMPUTED_ATTRIBUTE, name, use)
    elif name in attributes(obj):
        survey.read(found, places.OWN_ATTRIBUTE, name, use)
    elif inherited is MISSING and not _is_defined_by(bases, "__getattr__"):
        _read_if_stable(survey, found, places.COMPUTED_ATTRIBUTE, name, use)
    elif inherited is MISSING or _is_defined_by(bases, name):
        if cls.__dictoffset__:  # the object may come to have one of its own
            survey.read(found, places.OWN_ATTRIBUTE, name, use)
        read_class_member(survey, cls, name, use)
    elif not hasattr(type(inherited), "__get__"):
        survey.read(found, places.COMPUTED_ATTRIBUTE, name, use)
    elif not isinstance(obj, (Variable, Watched, *CONTAINERS)):
        # A library's method has the object, and may read any attribute that the user gave it.
        survey.follow(found, ESCAPED)
        if bases:
            _read_all_attributes(survey, found)


def _is_defined_by(bases: list[type], name: str) -> bool:
    return any(name in vars(base) for base in bases)


def _read_all_attributes(survey: Survey, found: Found) -> None:
    obj = found.value
    is_open = users_bases(type(obj)) or type(obj).__name__.endswith("Namespace")
    if is_open and type(obj).__dictoffset__ and not isinstance(obj, Variable):
        survey.read(found, places.ATTRIBUTES, None, ESCAPED)  # this sees new ones, too
    is_pytree = jax.tree_util.is_tree_node(type(obj)) and not isinstance(obj, Variable)
    for name in attributes(obj):
        if is_open or is_pytree or not name.startswith("_"):
            _read_attribute(survey, found, name, ESCAPED)


def _is_library_mapping(obj: object) -> bool:
    """Such as the configs of ml_collections and OmegaConf, Abseil's flags, and a `ChainMap`."""
    cls = type(obj)
    if isinstance(obj, dict) or _is_defined_by(users_bases(cls), "__getitem__"):
        return False
    has_items = hasattr(cls, "__getitem__") and hasattr(cls, "__contains__")
    return isinstance(obj, Mapping) or (has_items and hasattr(cls, "__getattr__"))


def _follow_mapping(survey: Survey, found: Found, use: Use) -> None:
    for key, of_item in use.items.items():
        _read_if_stable(survey, found, places.ITEM, key, of_item)
    if use.escapes and hasattr(type(found.value), "keys"):
        survey.read(found, places.LENGTH, None, ESCAPED)
        for key in list(found.value.keys()):
            if not is_value(key) or not _read_if_stable(survey, found, places.ITEM, key, ESCAPED):
                break


def _read_if_stable(survey: Survey, found: Found, step: places.Step, key: Any, use: Use) -> bool:
    """A library may compute a value, or load it from a file. A guard on that would never hold."""
    first, second = step.take(found.value, key), step.take(found.value, key)
    is_stable = is_same_setting(first, second)
    if is_stable:
        survey.read(found, step, key, use)
    return is_stable
