"""A variable of a quantity, in the functions of brainunit and unxt.

Both take any object that they do not know for a bare number, so they would read its unit as 1.
Nothing here is set up until such a variable is made, since it slows `isinstance` for all.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
import types
from typing import Any

from statevar._util.attributes import OwnAttribute
from statevar.errors import DTypeError

#: Passed on to the value.
_ATTRIBUTES = "dim in_unit magnitude mantissa to to_decimal uconvert unit ustrip"
_OPERATOR = re.compile("__[ir]?(add|sub|mul|matmul|truediv|floordiv|mod|divmod|[lg][te]|eq|ne)__")
_set_class = vars(object)["__class__"].__set__


def usual_class() -> Any:
    """A `__class__` for the body of a class. It costs next to nothing until it is needed."""
    return property(type, _set_class)


def introduce(base: type, quantity: object) -> None:
    """Make the library of `quantity` know the instances of `base`."""
    _add_attributes(base)
    if type(quantity).__module__.startswith("unxt"):
        _register_with_unxt(base)
    else:
        _answer_brainunit(base)


def holds_quantity(variable: Any) -> bool:
    # A subclass may be asked before it has a form.
    return hasattr(variable, "_form") and variable._form.is_quantity


class _OfQuantity(OwnAttribute):
    def default(self, variable: Any) -> Any:
        if not holds_quantity(variable):
            raise AttributeError(
                f"{type(variable).__name__!r} object has no attribute {self.name!r}"
            )
        return getattr(variable.value, self.name)


@functools.cache
def _add_attributes(base: type) -> None:
    for name in _ATTRIBUTES.split():
        if name not in vars(base):
            attribute = _OfQuantity()
            attribute.__set_name__(base, name)
            setattr(base, name, attribute)


@functools.cache
def _answer_brainunit(base: type) -> None:
    """`isinstance` asks for `__class__` before it says no. That is the only hook there is."""

    def class_of(variable: Any) -> type:
        asker = sys._getframe(1)
        library = _library_of(asker)
        if library not in ("brainunit", "saiunit") or not holds_quantity(variable):
            return type(variable)
        if asker.f_code.co_name.startswith("maybe_custom_array"):
            return sys.modules[library].CustomArray
        if _is_in_operator(asker):
            return type(variable)
        raise DTypeError(
            f"{library}'s {asker.f_code.co_name} would take {variable._subject} for a number with "
            "no unit. Give it the variable's .value."
        )

    vars(base)["__class__"].__init__(class_of, _set_class)  # a class's own cannot be replaced


def _library_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_in_operator(frame: types.FrameType) -> bool:
    """A quantity's operators take the variable's value, or leave the work to its own."""
    while frame.f_back is not None and _library_of(frame.f_back) == _library_of(frame):
        frame = frame.f_back
    is_operator = _OPERATOR.fullmatch(frame.f_code.co_name) is not None
    return is_operator and hasattr(frame.f_locals.get("self"), "mantissa")


@functools.cache
def _register_with_unxt(base: type) -> None:
    """These would take a variable for a bare number. The others refuse what they do not know."""
    unxt = sys.modules["unxt"]
    flag = importlib.import_module("unxt.quantity").AllowValue
    for function, signatures in (
        (unxt.unit_of, [(base,)]),
        (unxt.dimension_of, [(base,)]),
        (unxt.ustrip, [(base,), (object, base), (type[flag], object, base)]),  # type: ignore[valid-type]
        (unxt.uconvert, [(object, base)]),
    ):
        function.dispatch_multi(*signatures)(_for_variables(function))


def _for_variables(function: Any) -> Any:
    # It has no annotations, since unxt would take them for the types to dispatch on.
    return lambda *args: function(*args[:-1], args[-1].value)
