"""Counting parameters, and saying what is special about a variable."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from statevar.core import access
from statevar.core.constraints import transform_name
from statevar.core.quantities import unit_name
from statevar.core.variable import TrainVar, Variable
from statevar.engine.selection import differentiated_cells
from statevar.graph.variable_attributes import is_frozen


class Amount(NamedTuple):
    values: int
    bytes: int


def amount(variables: Iterable[Variable], *, only_trained: bool = False) -> Amount:
    """What is stored. So a sparse matrix counts its entries and indices, and not its zeros."""
    avals = []
    for variable in variables:
        cells = variable._cell.parts
        if only_trained:
            is_trained = isinstance(variable, TrainVar) and not is_frozen(variable)
            cells = tuple(differentiated_cells(variable)) if is_trained else ()
        avals += [access.typed(cell).aval for cell in cells]
    return Amount(sum(a.size for a in avals), sum(a.size * a.dtype.itemsize for a in avals))


def traits(variable: Variable) -> list[str]:
    """Its structure, transform and prior."""
    found, form = [], variable._cell.form
    if form is not None and form.structure is not None:
        skeleton = form.skeleton()
        unit, labels = unit_name(skeleton), ", ".join(form.labels)
        found.append(
            f"in {unit}" if unit else f"{type(skeleton).__name__} of {labels or 'one array'}"
        )
    if form is not None and form.transform is not None:
        found.append(transform_name(form.transform))
    if hasattr(variable.prior, "log_prob"):
        found.append(f"prior {type(variable.prior).__name__}")
    return found
