"""What a trace may have read of functions, classes and other callables."""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import types
from collections.abc import Iterator
from typing import Any

import jax

from statevar import _jax
from statevar._util.attributes import MISSING, MethodStandIn, attributes, class_attribute
from statevar._util.settings_key import is_bound_method
from statevar._util.trees import is_stateful
from statevar._util.user_code import is_users, users_bases
from statevar.graph.callables import HasRecipe, held_by
from statevar.guards.bytecode import ADDING, Use
from statevar.guards.expectations import CONTAINERS, has_identity, is_value, items_of
from statevar.guards.places import (
    CLASS_DESCRIPTOR,
    COMPUTED_ATTRIBUTE,
    closure_variable,
    part,
)
from statevar.guards.running import Ran
from statevar.guards.survey import ASSUMED, ESCAPED, UNUSED, Found, Survey

#: How far into a library's objects the user's own are looked for.
_DEEPEST_LOOK = 8
#: Taking one of these from its class runs no code of the user's.
_HARMLESS_DESCRIPTORS = types.FunctionType, staticmethod, classmethod, property, HasRecipe


def passed_on(use: Use) -> Use:
    """The use of what an object holds, when the object is called or handed to other code."""
    return ASSUMED if use is ASSUMED else ESCAPED


def follow_callable(survey: Survey, found: Found, use: Use) -> None:
    """Go on to what a function, method, partial or library's callable was made from."""
    fn = found.value
    if is_bound_method(fn):
        survey.read(found, part("__func__"), None, passed_on(use))
        survey.read(found, part("__self__"), None, use_as_self(survey, fn.__func__))
    elif isinstance(fn, types.BuiltinMethodType):  # as after `look_up = table.get`
        if isinstance(fn.__self__, CONTAINERS) and fn.__name__ not in ADDING:
            survey.read(found, part("__self__"), None, ESCAPED)
    elif isinstance(fn, functools.partial):
        look_through(survey, fn.func, passed_on(use))
        survey.read(found, part("args"), None, passed_on(use), is_polled=False)
        if fn.keywords:
            survey.read(found, part("keywords"), None, passed_on(use))
    elif isinstance(fn, HasRecipe):
        look_through(survey, fn.recipe.fn, passed_on(use))
        for name in fn.recipe.options.keys() & ("wrt", "mapped", "target"):
            # The transform searches these at each call, so a list among them may grow.
            survey.read(found, part(f"_recipe.options[{name!r}]"), None, ESCAPED, is_polled=False)
    elif _is_users_function(fn):
        _follow_function(survey, found, use)
    elif not users_bases(type(fn)):
        for held in _inside(fn):
            look_through(survey, held, passed_on(use))
    for rule in _jax.derivative_rules(fn):
        look_through(survey, rule, ASSUMED)


def _is_users_function(obj: object) -> bool:
    return isinstance(obj, types.FunctionType) and is_users(obj.__globals__.get("__name__"))


def _follow_function(survey: Survey, found: Found, use: Use) -> None:
    function, run = found.value, survey.uses.run
    code = function.__code__
    if use is ASSUMED or not run.is_complete:
        run.assume(code, function.__globals__)
    ran = survey.uses.ran(function)
    if ran is None:
        return
    survey.entered[id(code)] = function
    survey.read(found, part("__code__"), None, UNUSED)  # a notebook's autoreload replaces it
    variables = survey.uses.of_variables(ran)
    for index, name in enumerate(code.co_freevars):
        if name in variables:
            survey.read(found, closure_variable(index), name, variables[name])
    if not is_value(function.__defaults__):
        survey.read(found, part("__defaults__"), None, passed_on(use))
    if not all(map(is_value, (function.__kwdefaults__ or {}).values())):
        survey.read(found, part("__kwdefaults__"), None, passed_on(use))


def use_as_self(survey: Survey, function: object) -> Use:
    """What a function does with the object that it is bound to."""
    function = _undecorated(function)
    if not _is_users_function(function):
        return ESCAPED
    ran = survey.uses.ran(function)
    return UNUSED if ran is None else survey.uses.of_self(ran) or ESCAPED


def _undecorated(member: Any) -> object:
    """The user's function behind a property, a transform or a library's decorator."""
    for _ in range(_DEEPEST_LOOK):
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        elif isinstance(member, HasRecipe):
            member = member.recipe.fn
        elif isinstance(member, MethodStandIn):
            member = member.method
        elif callable(member) and not _is_users_function(member):
            member = inspect.getattr_static(member, "__wrapped__", None)
    return member


def look_through(survey: Survey, start: object, use: Use) -> None:
    """Find the user's objects in one that cannot change, or whose changes are a library's own."""
    pending: list[tuple[Any, int]] = [(start, 0)]
    while pending:
        obj, depth = pending.pop()
        if is_value(obj) or (id(obj), id(use)) in survey.looked_through:
            continue
        survey.looked_through[id(obj), id(use)] = obj
        is_container = isinstance(obj, CONTAINERS) and not is_stateful(obj)
        if is_bound_method(obj):
            pending.append((obj.__func__, depth))
            look_through(survey, obj.__self__, use_as_self(survey, obj.__func__))
        elif is_container and depth < _DEEPEST_LOOK:
            pending += [(item, depth + 1) for item in (type(obj), *items_of(obj))]
        elif not is_container and _is_followed(obj, is_start=depth == 0):
            survey.follow(survey.root(obj), use)
        elif depth < _DEEPEST_LOOK:
            pending += [(held, depth + 1) for held in _inside(obj)]
            for rule in _jax.derivative_rules(obj):
                look_through(survey, rule, ASSUMED)


def _is_followed(obj: Any, is_start: bool) -> bool:
    """Whether `obj` is the user's to change."""
    if isinstance(obj, types.ModuleType):
        return is_users(obj.__name__)
    if isinstance(obj, types.FunctionType):
        return _is_users_function(obj)
    if isinstance(obj, type):
        return bool(users_bases(obj))
    is_ours = is_stateful(obj) or isinstance(obj, HasRecipe)
    is_partial = isinstance(obj, functools.partial) and has_identity(obj)
    is_record = type(obj).__name__.endswith("Namespace")
    if is_ours or is_record or users_bases(type(obj)):
        return True
    return is_start and (is_partial or not callable(obj)) and not isinstance(obj, jax.Array)


def _inside(obj: Any) -> list[Any]:
    """What a library's object may call. Others, such as a logger, lead everywhere."""
    if isinstance(obj, type | types.ModuleType | types.BuiltinFunctionType):
        return []
    if isinstance(obj, types.FunctionType):
        return held_by(obj)
    if callable(obj) or hasattr(type(obj), "__get__"):
        # Written in C, as `jax.jit` and `functools.cache` are, it shows its parts no other way.
        return gc.get_referents(obj)
    is_record = dataclasses.is_dataclass(obj) or jax.tree_util.is_tree_node(type(obj))
    return list(attributes(obj).values()) if is_record else []


def follow_class(survey: Survey, found: Found, use: Use) -> None:
    cls = found.value
    bases = users_bases(cls)
    if not bases:
        return
    for base in bases:
        for name in _members_that_ran(survey, base):
            read_class_member(survey, cls, name, ESCAPED)
            if class_attribute(cls, name) is not vars(base)[name]:  # it ran through `super()`
                read_class_member(survey, base, name, ESCAPED)
    for name, of_member in use.attributes.items():
        read_class_member(survey, cls, name, of_member)
    if not use.escapes:
        return
    # It may have been instantiated, or be the `type()` of an object.
    own_names = {name for base in bases for name in vars(base)}
    if class_attribute(cls, "__call__") is not MISSING:
        read_class_member(survey, cls, "__call__", passed_on(use))
    for of_instance in (survey.uses.of_unknown, *uses_as_self(survey, cls)):
        for name in of_instance.attributes.keys() & own_names:
            read_class_member(survey, cls, name, of_instance.attributes[name])
    for name in own_names:
        if name.startswith("__"):
            is_assumed = use is ASSUMED or not survey.uses.run.is_complete
            if is_assumed and _is_users_function(class_attribute(cls, name)):
                read_class_member(survey, cls, name, ASSUMED)
        elif use.is_reflected:
            read_class_member(survey, cls, name, ESCAPED)


def read_class_member(survey: Survey, cls: type, name: str, use: Use) -> None:
    member = class_attribute(cls, name)
    is_harmless = isinstance(member, _HARMLESS_DESCRIPTORS) or not hasattr(type(member), "__get__")
    step = COMPUTED_ATTRIBUTE if is_harmless else CLASS_DESCRIPTOR
    survey.read(survey.root(cls), step, name, use)


def _members_that_ran(survey: Survey, base: type) -> dict[str, Ran]:
    """A decorated method is known by its name, and a patched one by its code."""
    members = vars(base)
    defined = survey.uses.methods.get(base.__qualname__, ())
    found = {ran.code.co_name: ran for ran in defined if ran.code.co_name in members}
    for name, member in members.items():
        if (ran := survey.uses.ran(_undecorated(member))) is not None:
            found[name] = ran
    return found


def uses_as_self(survey: Survey, cls: type) -> Iterator[Use]:
    """What the methods that ran do with an instance of `cls`."""
    for base in users_bases(cls):
        for ran in survey.uses.methods.get(base.__qualname__, ()):
            yield survey.uses.of_self(ran) or UNUSED
        for member in vars(base).values():
            if survey.uses.ran(_undecorated(member)) is not None:
                yield use_as_self(survey, member)
            elif hasattr(type(member), "__get__") and users_bases(type(member)):
                yield ESCAPED  # to a descriptor that the user wrote
