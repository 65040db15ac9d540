"""What `vmap`, `scan` and `shard_map` share: splitting variables along an axis, and results."""

from __future__ import annotations

from collections.abc import Iterable

import jax

from statevar.core import access
from statevar.core.cell import Cell
from statevar.core.containers import VarDict, VarList
from statevar.core.stack import VariableStack
from statevar.core.structure import PyTree, map_in_order
from statevar.core.user_code import warn
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.errors import ShapeError, StateError, TraceError
from statevar.graph.filters import variables
from statevar.graph.module import Module
from statevar.graph.paths import Target


def splittable_cells(target: Target) -> list[Cell]:
    """The cells of `target`, but for single random streams, which lanes and steps draw from."""
    for leaf in jax.tree.leaves(target, is_leaf=lambda x: isinstance(x, Variable | Module)):
        if isinstance(leaf, VariableView):
            raise StateError(
                f"Cannot map over a view of {leaf._cell}. Map over its origin, or pass its .value."
            )
    return [cell for cell in cells_of(target) if access.typed(cell).aval.ndim or not cell.is_stream]


def cells_of(target: Target) -> list[Cell]:
    return [part for variable in variables(target).values() for part in variable._cell.parts]


def checked_axis(cell: Cell, axis: int) -> int:
    """`axis` counted from the front, if the variable has it."""
    shape = access.typed(cell).aval.shape
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"Cannot map {cell} of shape {shape} over axis {axis}. To share a module between "
            "lanes or steps, close over it or give it None in in_axes, and leave it out of "
            "mapped=."
        )
    return axis % len(shape)


def common_length(lengths: list[tuple[object, int]], transform: str) -> int:
    """The one length of everything that is mapped, given as (what it is, its length)."""
    if not lengths:
        option = "axis_size" if transform == "vmap" else "length"
        raise ValueError(f"sv.{transform} has nothing to map over, and no {option} was given.")
    first, length = lengths[0]
    for other, other_length in lengths:
        if other_length != length:
            raise ShapeError(
                f"sv.{transform} needs one length along the mapped axes, but {first} has "
                f"{length} and {other} has {other_length}."
            )
    return length


def refuse_loose_arrays(problems: Iterable[str]) -> None:
    """Only variables with a path are sliced again later, so nothing else may be stacked."""
    for problem in problems:
        raise TraceError(f"Cannot stack the returned module: {problem}")


def warn_of_unstacked_modules(returned: list[object], carried: list[Cell]) -> None:
    """A returned variable is recorded at each step, so one would expect the same of a module."""
    for module in returned:
        held = cells_of(module) if isinstance(module, Module) else ()
        for cell in set(held).intersection(carried):
            warn(
                f"The loop's body returns a {type(module).__name__}, which comes back as itself "
                f"and so has only the last value of {cell}. For the value at each step, return "
                "that variable, or pass record=."
            )
            return


def values_of_outer(result: PyTree, since: int) -> PyTree:
    """`result` with outer variables replaced by their values, which differ by lane or step."""

    def value(leaf: object) -> PyTree:
        if isinstance(leaf, Variable):
            return leaf.value if leaf._cell.born < since else leaf
        if isinstance(leaf, VarList | VarDict | VariableStack):
            members = leaf.values() if isinstance(leaf, dict) else leaf
            if any(member._cell.born < since for member in members):
                values = [member.value for member in members]
                return dict(zip(leaf, values, strict=True)) if isinstance(leaf, dict) else values
        return leaf

    return map_in_order(value, result, (Variable, VarList, VarDict, VariableStack))
