"""What `vmap`, `scan` and `shard_map` share: splitting variables along an axis, and results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from statevar._util.trees import PyTree, is_stateful, map_leaves
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, Layout
from statevar.cells.frames import Frame
from statevar.engine.nnx_records import is_nnx
from statevar.errors import MismatchError, ShapeError, StateError, TraceError
from statevar.graph.filters import variables
from statevar.state.containers import VarDict, VarList
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.stored import cells_of
from statevar.state.variable import Variable
from statevar.state.view import VariableView


def splittable_variables(target: Any) -> list[Variable]:
    """Those of `target`, but for single random streams, which lanes and steps draw from."""
    for leaf in jax.tree.leaves(target, is_leaf=lambda x: isinstance(x, Variable | Module)):
        if isinstance(leaf, VariableView):
            raise StateError(
                f"Cannot map over a view of {leaf._subject}. Map over its origin, or pass its "
                ".value."
            )
    found = variables(target).values()
    return [variable for variable in found if not variable._is_stream or variable.ndim]


@contextlib.contextmanager
def splitting(axes: Mapping[Variable, list[int]]) -> Iterator[dict[Cell, int]]:
    """Give the cells to split, each with its axis, so that each lane gets its slice of the values.

    Usually those are the variables' own. But a slice of a raw array means nothing by itself if the
    bounds differ along the axis, or if a bijector couples the elements. Within this block such a
    variable keeps its value in cells of its own, and what is written to them is assigned at the
    end.
    """
    cell_axes: dict[Cell, int] = {}
    by_value: list[Variable] = []
    for variable, own_axes in axes.items():
        form, cells = variable._in_effect()
        _refuse_fixed_shape(variable, own_axes)
        if not all(map(form.splits_along, map(access.type_of, cells), own_axes)):
            by_value.append(variable)
            cells = variable._value_cells
        cell_axes.update(zip(cells, own_axes, strict=True))
    if not by_value:
        yield cell_axes
        return
    with _ValueFrame(by_value) as frame:
        yield cell_axes
        written = {cell.state for cell in frame.writes()}
        values = {v: v._read_value() for v in by_value if v._watch_state in written}
    with access.all_or_nothing():
        for variable, value in values.items():
            variable._write_value(value)


class _ValueFrame(Frame):
    """Holds the values of constrained variables in their `_value_cells`, and hides the raw ones."""

    commits = False

    def __init__(self, members: list[Variable]) -> None:
        super().__init__()
        self._raw_cells = set(cells_of(members))
        for variable in members:
            for raw, cell in zip(variable._cells, variable._value_cells, strict=True):
                value = variable._form.presented(access.read(raw))
                layout = Layout(access.typed(raw).layout.batch_axis)
                self.bindings[cell] = Binding(value, jax.typeof(value), layout)

    def takes(self, cell: Cell) -> bool:
        return cell in self.bindings or cell in self._raw_cells

    def bind(self, cell: Cell, writing: bool) -> Binding:
        self._refuse_raw(cell)
        return self.bindings[cell]

    def peek(self, cell: Cell) -> Binding | None:
        self._refuse_raw(cell)
        return self.bindings.get(cell)

    def _refuse_raw(self, cell: Cell) -> None:
        if cell in self._raw_cells:
            raise TraceError(
                f"Here {cell} has no raw value to differentiate, store or copy. It is mapped over "
                "an axis along which its transform differs or couples the elements, so only its "
                ".value can be used. Do this outside the vmap or loop."
            )


def _refuse_fixed_shape(variable: Variable, axes: list[int]) -> None:
    """A sparse matrix keeps its shape as a setting. Only those that were stacked have slices."""
    form, cells = variable._in_effect()
    if not hasattr(form.skeleton(), "todense"):
        return
    rows = []
    for aval, axis in zip(map(access.type_of, cells), axes, strict=True):
        rows.append(jax.ShapeDtypeStruct(aval.shape[:axis] + aval.shape[axis + 1 :], aval.dtype))
    try:
        jax.eval_shape(lambda *arrays: form.value(arrays).todense(), *rows)
    except Exception:  # JAX has several for arrays that do not suit the shape
        raise ShapeError(
            f"Cannot map {variable._subject} over an axis, since the arrays of a sparse matrix "
            "have no slice for each row. Close over it, or map its .value.todense()."
        ) from None


def checked_axes(variable: Variable, axis: int) -> list[int]:
    """For each array of the variable's value, `axis` counted from the front."""
    form, cells = variable._in_effect()
    shapes = [form.presented_type(access.type_of(cell)).shape for cell in cells]
    return [_from_the_front(variable, shape, axis) for shape in shapes]


def _from_the_front(variable: Variable, shape: tuple[int, ...], axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"Cannot map {variable._subject} of shape {shape} over axis {axis}. To share a module "
            "between examples or steps, close over it or give it None in in_axes, and leave it out "
            "of mapped=."
        )
    return axis % len(shape)


def common_length(lengths: list[tuple[object, int]], transform: str, given: list[object]) -> int:
    """The one length of everything that is mapped, given as (what it is, its length).

    `given` has the arguments. They are only for the message if there is no length.
    """
    if not lengths:
        option = "axis_size" if transform == "vmap" else "length"
        message = f"sv.{transform} has nothing to map over, and no {option} was given."
        members = variables([item for item in given if is_stateful(item)]).values()
        streams = [variable for variable in members if variable._is_stream]
        if streams:
            message += f" Lanes and steps draw from {streams[0]._subject}, which has no axis."
        raise MismatchError(message)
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
    problem = next(iter(problems), None)
    if problem is not None:
        raise TraceError(f"Cannot stack the returned module: {problem}")


def warn_of_unstacked_modules(returned: list[object], carried: list[Cell]) -> None:
    """A returned variable is recorded at each step, so one would expect the same of a module."""
    modules = [module for module in returned if isinstance(module, Module)]
    for module in modules:
        changed = set(cells_of(variables(module).values())).intersection(carried)
        if changed:
            warn(
                f"The loop's body returns a {type(module).__name__}, which comes back as itself "
                f"and so has only the last value of {changed.pop()}. For the value at each step, "
                "return that variable, or pass record=."
            )
            return


def values_of_outer(result: PyTree, since: int) -> PyTree:
    """`result` with outer variables replaced by their values, which differ by lane or step."""

    def value(leaf: object) -> PyTree:
        if isinstance(leaf, Variable):
            return leaf.value if leaf._watch_state.born < since else leaf
        if isinstance(leaf, VarList | VarDict | VariableStack):
            members = leaf.values() if isinstance(leaf, dict) else leaf
            if any(member._watch_state.born < since for member in members):
                values = [member.value for member in members]
                return dict(zip(leaf, values, strict=True)) if isinstance(leaf, dict) else values
        return leaf

    holders = Variable, VarList, VarDict, VariableStack
    return map_leaves(value, result, lambda node: isinstance(node, holders) or is_nnx(node))
