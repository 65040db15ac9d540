"""Counting parameters, and saying what is special about a variable."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from statevar._util.quantities import unit_name
from statevar.cells import access
from statevar.engine.selection import differentiated_cells
from statevar.state.constraints import transform_name
from statevar.state.prior_checks import is_prior_function
from statevar.state.variable import TrainVar, Variable, is_frozen


class Amount(NamedTuple):
    values: int
    bytes: int


def amount(variables: Iterable[Variable], *, only_trained: bool = False) -> Amount:
    """What is stored. So a sparse matrix counts its entries and indices, and not its zeros."""
    avals = []
    for variable in variables:
        cells = variable._cells
        if only_trained:
            is_trained = isinstance(variable, TrainVar) and not is_frozen(variable)
            cells = tuple(differentiated_cells(variable)) if is_trained else ()
        avals += [access.type_of(cell) for cell in cells]
    return Amount(sum(a.size for a in avals), sum(a.size * a.dtype.itemsize for a in avals))


def traits(variable: Variable) -> list[str]:
    """Its structure, transform and prior."""
    found, form = [], variable._form
    if form.structure is not None:
        skeleton = form.skeleton()
        unit, labels = unit_name(skeleton), ", ".join(form.labels)
        found.append(
            f"in {unit}" if unit else f"{type(skeleton).__name__} of {labels or 'one array'}"
        )
    if form.transform is not None:
        found.append(transform_name(form.transform))
    if hasattr(variable.prior, "log_prob"):
        found.append(f"prior {type(variable.prior).__name__}")
    elif is_prior_function(variable.prior):
        found.append("prior from a function")
    return found
