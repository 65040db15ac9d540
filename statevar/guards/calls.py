"""The functions of which we know what they read, such as `len` and `dict.get`."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dataclasses
import functools
import io
import logging
import operator
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from statevar._util.attributes import MISSING, class_attribute
from statevar._util.user_code import is_numerical_library
from statevar.guards import operands, places
from statevar.guards.expectations import SCALARS, is_a, is_value
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note, key_of
from statevar.guards.operands import Operand

_LOGGING = frozenset({"debug", "info", "warning", "error", "critical", "exception", "log", "vlog"})
#: Stands for the getter of a call of a class, whose result `__init__` gets as `self`.
CONSTRUCTOR = compile("", "<constructor>", "exec")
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


def simple_result(function: Any, arguments: Sequence[Operand]) -> object:
    """Of a pure function. A key is often made with one, as in `str(i)` and `word.lower()`."""
    values = [argument.value for argument in arguments]
    most = 0 if type(getattr(function, "__self__", None)) is str else 1  # more may be keywords
    if len(values) == most and SCALARS.issuperset(map(type, values)):
        with contextlib.suppress(Exception):  # the user's code is about to raise the same
            result = function(*values)
            return result if type(result) in SCALARS else UNKNOWN
    return UNKNOWN


def only_shows(function: Any, arguments: Sequence[Operand]) -> bool:
    """Whether it prints or logs its arguments, which so cannot change any result."""
    if type(function) not in (types.FunctionType, types.MethodType):
        is_kept = any(is_a(argument.value, io.StringIO) for argument in arguments)
        return (function is print and not is_kept) or function is warnings.warn
    is_logger = "log" in str(getattr(function, "__module__", "")).lower()
    is_librarys = not operands.users_code(getattr(function, "__func__", function))
    return is_logger and is_librarys and getattr(function, "__name__", None) in _LOGGING


def only_adds(function: Any) -> bool:
    return type(function) is types.BuiltinMethodType and function.__name__ in operands.ADDING


def reflection(function: Any, arguments: Sequence[Operand]) -> list[Note]:
    """Notes on the attributes that a call takes from objects which we do not know."""
    values = [argument.value for argument in arguments]
    is_on_unknown = bool(values) and values[0] is UNKNOWN and _lists_attributes(function)
    has_name = function is getattr and len(values) > 1 and type(values[1]) is str
    names = []
    # As in `vars(configs.pop())` and `map(vars, configs)`.
    if (is_on_unknown and not has_name) or any(map(_lists_attributes, values)):
        names.append("__dict__")
    paths = values if function is operator.attrgetter else []
    for getter in (value for value in values if type(value) is operator.attrgetter):
        paths = [*paths, *getter.__reduce__()[1]]
    for path in paths:
        names += path.split(".") if type(path) is str else ["__dict__"]
    return [Note(Action.READ, None, places.COMPUTED_ATTRIBUTE, name) for name in names]


def _lists_attributes(function: object) -> bool:
    return any(
        function is known for known in (getattr, vars, dataclasses.asdict, dataclasses.astuple)
    )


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
        return _with_others(operands.read(holder, holder.value, places.CONTENT), values)
    if name in ("get", "setdefault") and values and is_a(holder.value, dict):
        result = operands.by_method(holder, name, places.ITEM, values[0])
        if result is not None and name == "setdefault":
            result.notes += (Note(Action.CHANGED, key_of(holder.value)),)
        return None if result is None or result.getter else _with_others(result, values[1:])
    if (
        name == "get"
        and values
        and class_attribute(type(holder.value), "__getitem__") is not MISSING
    ):
        result = operands.by_method(holder, name, places.ITEM_OR_DEFAULT, values[0])
        return None if result is None or result.getter else _with_others(result, values[1:])
    return None


def _result_of_builtin(name: str, first: Operand, others: list[Any]) -> Operand | None:
    if name == "len":
        return operands.by_method(first, "__len__", places.LENGTH)
    if name in ("callable", "id", "isinstance", "issubclass"):
        return _with_others(Operand(UNKNOWN, first.notes), [x for x in others if type(x) is tuple])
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
            else _with_others(result, others[1:])
        )
    return None


def _with_others(result: Operand, others: list[Any]) -> Operand:
    """The call depends on all of these other arguments."""
    for other in others:
        result.notes += tuple(operands.uses(other, Extent.PASSED, set()))
    return result


def _is_getter(function: Any, arguments: list[Any]) -> bool:
    """Whether calling it again gives the same object at no cost, until that is replaced."""
    if type(function) is _CACHED_FUNCTION and all(map(is_value, arguments)):
        return not arguments or function.cache_parameters()["maxsize"] is None
    return type(function) is weakref.ref
