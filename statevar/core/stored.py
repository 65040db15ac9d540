"""What a variable stores, as against the value that it presents."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from statevar.core import access
from statevar.core.attributes import class_attribute
from statevar.core.cell import Cell
from statevar.core.convert import Placeholder
from statevar.core.frames import Frame, current_frame, peek
from statevar.core.user_code import warn
from statevar.core.variable import Variable
from statevar.errors import StateError


def transform_of(variable: Variable) -> Any:
    """The transform that the variable was made with. A subclass may use the name for its own."""
    form = variable._cell.form
    return None if form is None else form.transform


def array_variables(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """By path, a plain variable for each stored array, for code that knows nothing but arrays."""
    found: dict[str, Variable] = {}
    for path, variable in variables.items():
        for part in variable._cell.parts:
            name = path_of_part(path, part)
            if name in found:
                raise StateError(f"Two arrays have the path {name!r}. Rename {part}.")
            found[name] = variable if part is variable._cell else _handle(part)
    return found


def path_of_part(path: str, part: object) -> str:
    label = getattr(part, "label", "")
    return f"{path}.{label}" if label else path


def _handle(part: Cell) -> Variable:
    handle = object.__new__(Variable)
    handle._cell, handle._ready = part, True
    return handle


def whole_of(array_variable: Variable) -> Any:
    """The user's variable that one of `array_variables` is, or is part of."""
    return array_variable._cell.variable()


def meaning_of(array_variable: Variable) -> str:
    """Its unit, its transform and the like. It is empty for a plain variable."""
    whole = whole_of(array_variable)._cell
    if whole.form is None:
        return ""
    return whole.form.meaning(whole.parts.index(array_variable._cell), array_variable.shape)


def as_stored(member: Variable, value: Any) -> Any:
    """What to store in `member` for an array, which is stored as it is, or for another variable."""
    if not isinstance(value, Variable):
        return value
    if type(value) is type(member) and value._cell.form == member._cell.form:
        return access.read(value._cell)
    return value.value if transform_of(member) is None else stored_form(member, value.value)


def presents_another_value(variable: Variable) -> bool:
    """Whether a user's subclass computes `.value` from what the variable stores."""
    return class_attribute(type(variable), "value") is not Variable.value


def stored_form(variable: Variable, value: jax.Array) -> jax.Array:
    """What the variable would store after `variable.value = value`. It does not change."""
    cell = variable._cell
    with Frame():
        try:
            variable.value = value
        except AttributeError:
            warn(
                f"The file has the .value of {cell}, which its class computes from what it "
                "stores. There is no setter to undo that, so the value is stored as it is."
            )
            return value
        return access.read(cell)


def assign_all(values: Mapping[Variable, Any]) -> None:
    """`variable.value = value` for all of them or none. A subclass's own setter runs."""
    if values:
        with access.all_or_nothing():
            for variable, value in values.items():
                variable.value = value


def is_abstract(variable: Variable) -> bool:
    """Whether the variable has no value to read."""
    return any(map(_is_empty, variable._cell.parts))


def _is_empty(cell: Cell) -> bool:
    value = peek(cell, current_frame()).value
    if not isinstance(value, Placeholder):
        return False
    try:
        value.array(cell)
    except StateError:
        return True
    return False
