"""What a variable stores, as against the value that it presents."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from statevar._util.attributes import class_attribute
from statevar._util.trees import PyTree
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.convert import Placeholder
from statevar.cells.frames import Frame, current_frame, peek
from statevar.errors import StateError
from statevar.state.terms import warn_if_raw
from statevar.state.variable import Variable


def cells_of(variables: Iterable[Variable]) -> list[Cell]:
    return [cell for variable in variables for cell in variable._cells]


def cells_by_path(variables: Mapping[str, Variable]) -> dict[str, Cell]:
    """Each stored array under its own path, for code that knows nothing but arrays."""
    found: dict[str, Cell] = {}
    for path, variable in variables.items():
        for cell in variable._cells:
            if found.setdefault(cell.path_below(path), cell) is not cell:
                raise StateError(
                    f"Two arrays have the path {cell.path_below(path)!r}. Rename {cell}."
                )
    return found


def variable_of(cell: Cell) -> Variable:
    """For a caller that keeps the variable alive."""
    variable: Any = cell.variable()
    return variable


def meaning_of(cell: Cell, *, is_raw: bool = True) -> str:
    """The array's unit, its transform and the like. It is empty for a plain variable."""
    variable = variable_of(cell)
    form = variable._form if is_raw else variable._form.unconstrained
    return form.meaning(variable._cells.index(cell), access.type_of(cell))


def write_stored(
    variables: Iterable[Variable],
    values: Iterable[PyTree],
    *,
    check: bool = True,
    subjects: Iterable[object] | None = None,
) -> None:
    """Assign what each variable stores, all or none. `subjects` name the variables in errors."""
    variables = list(variables)
    if subjects is None:
        subjects = [variable._subject for variable in variables]
    arrays, names = [], []
    for variable, value, subject in zip(variables, values, subjects, strict=True):
        arrays += variable._form.leaves(value, subject)
        names += [cell if cell.label else subject for cell in variable._cells]
    access.write_all(cells_of(variables), arrays, check=check, subjects=names)


def write_in_terms(
    given: Mapping[Variable, Any],
    in_own_terms: Collection[Variable],
    *,
    check: bool = True,
    subjects: Mapping[Variable, object] | None = None,
) -> None:
    """Assign all or none: the `.value` of those that are `in_own_terms`, and what others store."""
    raw = {v: as_stored(v, value) for v, value in given.items() if v not in in_own_terms}
    warn_if_raw({v: value for v, value in given.items() if v not in raw})
    names = None if subjects is None else [subjects[variable] for variable in raw]
    with contextlib.nullcontext() if len(raw) == len(given) else access.all_or_nothing():
        write_stored(raw, raw.values(), check=check, subjects=names)
        # These come last, since a transform may have variables of its own among the others.
        for variable, value in given.items():
            if variable not in raw:
                variable._write_value(value)


def as_stored(member: Variable, value: Any) -> Any:
    """What to store in `member` for an array, which is stored as it is, or for another variable."""
    if not isinstance(value, Variable):
        return value
    if type(value) is type(member) and value._form == member._form:
        return value._read_stored()
    return value.value if member._form.transform is None else stored_form(member, value.value)


def presents_another_value(variable: Variable) -> bool:
    """Whether a user's subclass computes `.value` from what the variable stores."""
    return class_attribute(type(variable), "value") is not Variable.value


def is_computed_from(cell: Cell) -> bool:
    """Whether a subclass computes `.value` from this one array, so that a file may have either."""
    variable = variable_of(cell)
    return variable._form.is_plain and presents_another_value(variable)


def stored_form(variable: Variable, value: jax.Array) -> jax.Array:
    """What the variable would store after `variable.value = value`. It does not change."""
    with Frame():
        try:
            variable.value = value
        except AttributeError:
            warn(
                f"The file has the .value of {variable._subject}, which its class computes from "
                "what it stores. There is no setter to undo that, so the value is stored as it is."
            )
            return value
        return variable._read_stored()


def assign_all(values: Mapping[Variable, Any]) -> None:
    """`variable.value = value` for all of them or none. A subclass's own setter runs."""
    if values:
        with access.all_or_nothing():
            for variable, value in values.items():
                variable.value = value


def is_abstract(variable: Variable) -> bool:
    """Whether the variable has no value to read."""
    return any(map(is_empty, variable._in_effect()[1]))


def is_empty(cell: Cell) -> bool:
    value = peek(cell, current_frame()).value
    if not isinstance(value, Placeholder):
        return False
    try:
        value.array(cell)
    except StateError:
        return True
    return False
