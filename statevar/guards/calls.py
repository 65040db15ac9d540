"""The functions of which we know what they read, such as `len` and `dict.get`."""

from __future__ import annotations

import builtins
import contextvars
import functools
import logging
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from statevar._util.attributes import MISSING, class_attribute
from statevar._util.user_code import is_numerical_library
from statevar.guards import operands, places
from statevar.guards.expectations import is_a, is_value
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note, key_of
from statevar.guards.operands import Operand

_LOGGING = frozenset({"debug", "info", "warning", "error", "critical", "exception", "log", "vlog"})
_CACHED_FUNCTION = type(functools.cache(len))
#: These have no effect, so what they are given counts only if their result is used.
_PURE = frozenset({"abs", "float", "format", "int", "repr", "round", "str"})
#: These may read any attribute of their arguments, and other built-in functions none.
_REFLECTING = frozenset({"dir", "format", "getattr", "hasattr", "repr", "str", "vars"})


def _builtin_name(function: Any) -> str | None:
    if type(function) not in (types.BuiltinFunctionType, type):
        return None
    if type(getattr(function, "__self__", None)) is str:
        return "format"  # any method of a text is like that
    name = function.__name__
    return name if vars(builtins).get(name) is function else None


def is_pure(function: Any) -> bool:
    return _builtin_name(function) in _PURE


def only_shows(function: Any) -> bool:
    """Whether it prints or logs its arguments, which so cannot change any result."""
    if type(function) not in (types.FunctionType, types.MethodType):
        return function is print or function is warnings.warn
    is_logger = "log" in str(getattr(function, "__module__", "")).lower()
    is_librarys = not operands.users_code(getattr(function, "__func__", function))
    return is_logger and is_librarys and getattr(function, "__name__", None) in _LOGGING


def only_adds(function: Any) -> bool:
    return type(function) is types.BuiltinMethodType and function.__name__ in operands.ADDING


def extent_of_arguments(function: Any) -> Extent:
    """What a function may read of the arguments that do not arrive in the user's code."""
    if name := _builtin_name(function):
        return Extent.PASSED | (Extent.REFLECTED if name in _REFLECTING else Extent.ITEMS)
    function = (
        getattr(function, "__func__", function) if type(function) is types.MethodType else function
    )
    owner = function if is_a(function, (type, types.FunctionType)) else type(function)
    only_keeps = owner.__module__ in ("contextlib", "functools", "itertools") or only_adds(function)
    if only_keeps or is_numerical_library(owner.__module__) or code_of(function):
        return Extent.PASSED
    return Extent.PASSED | Extent.REFLECTED


def code_of(function: Any) -> types.CodeType | None:
    """The user's code whose result is that of a call."""
    if type(function) is types.MethodType:
        function = function.__func__
    elif type(function) is functools.partial:
        function = function.func
    elif type(function) is not types.FunctionType:
        function = class_attribute(type(function), "__call__")
    return operands.users_code(function)


def known_result(
    callee: Operand, arguments: Sequence[Operand], *, is_running: bool
) -> Operand | None:
    """The result of a call that reads only a part of its arguments, with notes for that part."""
    function, values = callee.value, [argument.value for argument in arguments]
    notes = tuple(note for operand in (callee, *arguments) for note in operand.notes)
    if name := _builtin_name(function):
        return _result_of_builtin(name, Operand(values[0], notes), values[1:]) if values else None
    if is_running and function is functools.partial and values and code_of(values[0]):
        return Operand(UNKNOWN, notes)  # we follow the function when it is called
    if function is logging.getLogger and all(map(is_value, values)):
        return Operand(UNKNOWN, notes, fetch=functools.partial(function, *values))
    result: Operand | None
    if is_running and _is_getter(function, values):
        result = operands.read(Operand(function, notes), function, places.RESULT, tuple(values))
        result.getter = code_of(getattr(function, "__wrapped__", None))
        return result
    if type(function) not in (types.MethodType, types.BuiltinMethodType):
        return None
    holder, name = Operand(function.__self__, notes), getattr(function, "__name__", None)
    if type(holder.value) is contextvars.ContextVar and name == "get":
        return _with_default(operands.read(holder, holder.value, places.CONTENT), values)
    if name in ("get", "setdefault") and values and is_a(holder.value, dict):
        result = operands.by_method(holder, name, places.ITEM, values[0])
        if result is not None and name == "setdefault":
            result.notes += (Note(Action.CHANGED, key_of(holder.value)),)
        return None if result is None or result.getter else _with_default(result, values[1:])
    if (
        name == "get"
        and values
        and class_attribute(type(holder.value), "__getitem__") is not MISSING
    ):
        result = operands.by_method(holder, name, places.ITEM_OR_DEFAULT, values[0])
        return None if result is None or result.getter else _with_default(result, values[1:])
    return None


def _result_of_builtin(name: str, first: Operand, others: list[Any]) -> Operand | None:
    if name == "len":
        return operands.by_method(first, "__len__", places.LENGTH)
    if name in ("callable", "id", "isinstance", "issubclass", "super"):
        return Operand(UNKNOWN, first.notes)
    if name == "type" and not others and first.value is not UNKNOWN:
        return Operand(type(first.value), first.notes)
    if name == "vars" and not is_a(first.value, type):
        return operands.attribute(first, "__dict__")
    if name in ("getattr", "hasattr") and others and type(others[0]) is str:
        if first.value is UNKNOWN:
            result = operands.unknown_attribute(first, others[0], MISSING)
        else:
            result = operands.attribute(first, others[0])
        return (
            Operand(UNKNOWN, result.notes)
            if name == "hasattr"
            else _with_default(result, others[1:])
        )
    return None


def _with_default(result: Operand, defaults: list[Any]) -> Operand:
    """If the default is what the code gets, we do not follow it."""
    for default in defaults:
        result.notes += tuple(operands.uses(default, Extent.PASSED, set()))
    return result


def _is_getter(function: Any, arguments: list[Any]) -> bool:
    """Whether calling it again gives the same object at no cost, until that is replaced."""
    if type(function) is _CACHED_FUNCTION and all(map(is_value, arguments)):
        return not arguments or function.cache_parameters()["maxsize"] is None
    return type(function) is weakref.ref
