"""`vmap` over arrays, over variables with a batch axis, and over stacked modules."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar.core import access
from statevar.core.cell import Binding, Cell
from statevar.core.convert import Placeholder
from statevar.core.random import fork
from statevar.errors import ShapeError, StateError, TraceError
from statevar.graph.blueprint import is_stateful, take_apart
from statevar.graph.filters import variables
from statevar.transforms.arguments import Split, mark_static, spread
from statevar.transforms.capture import TraceFrame, commit
from statevar.transforms.lanes import (
    checked_axis,
    common_length,
    refuse_loose_arrays,
    splittable_cells,
    values_of_outer,
)
from statevar.transforms.wrapper import is_method, keeps_signature, transformed


@keeps_signature
def vmap(
    fun: Any = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    *,
    mapped: Any = None,
) -> Any:
    """Vectorise a function that reads and writes variables.

    Variables that are not mapped are shared, and a write to one must be the same in all lanes. An
    unmapped `RandomState` gives each lane its own stream. A module made inside comes back stacked.

    Args:
        fun: The function. Leave it out to get a decorator.
        in_axes: As in `jax.vmap`. A module or variable among the arguments is one leaf, and all
            its variables are mapped over exactly the axis given.
        out_axes: As in `jax.vmap`.
        axis_name: As in `jax.vmap`, for collectives.
        axis_size: As in `jax.vmap`.
        spmd_axis_name: As in `jax.vmap`.
        mapped: A target whose variables are mapped over their batch axis, or over axis 0 if none
            of them has one.
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    has_self = is_method(fun)

    def run(*args: Any, **kwargs: Any) -> Any:
        split = Split(mark_static(args, kwargs, is_method=has_self))
        call = _Call(fun, split, tuple(in_axes) if isinstance(in_axes, list) else in_axes, mapped)
        return call.run(out_axes, axis_size, axis_name=axis_name, spmd_axis_name=spmd_axis_name)

    return transformed(vmap, fun, run, **options)


class _Call:
    """One call. JAX maps the lane's index, the mapped variables and then the mapped arguments."""

    def __init__(self, fun: Any, split: Split, in_axes: Any, mapped: Any) -> None:
        self._fun, self._split, self._frame = fun, split, _LaneFrame()
        by_leaf = split.spread((in_axes, 0), "in_axes")
        self._cells = _mapped_cells(mapped, split.leaves, by_leaf)
        axes = (by_leaf[place] for place in split.places)
        self._arguments = {i: axis for i, axis in enumerate(axes) if axis is not None}

    def run(self, out_axes: Any, axis_size: int | None, **options: Any) -> Any:
        inputs = [*map(access.read, self._cells), *(self._split.arrays[i] for i in self._arguments)]
        axes = [*self._cells.values(), *self._arguments.values()]
        names = [*self._cells, *["an argument"] * len(self._arguments)]
        lengths = list(zip(names, map(_length, inputs, axes), strict=True))
        if axis_size is not None:
            lengths.append(("axis_size", axis_size))
        length = common_length(lengths, "vmap")
        # Which outputs there are is only known inside, too late to give JAX an axis for each.
        lanes = jax.vmap(functools.partial(self._lane, out_axes), (0, axes), (0, None), **options)
        stacked, shared = lanes(_lane_indices(length, inputs, axes), inputs)
        flat = [
            same if axis is None else each if axis == 0 else jnp.moveaxis(each, 0, axis)
            for each, same, axis in zip(stacked, shared, self._result_axes, strict=True)
        ]
        count = len(self._written)
        commit(dict(zip(self._written, flat, strict=False)))
        return self._blueprint.build(flat[count:], self._result_axes[count:])

    def _lane(self, out_axes: Any, index: Any, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        with self._frame as frame:
            frame.lane = index
            for (cell, axis), value in zip(self._cells.items(), inputs, strict=False):
                frame.substitute(cell, value, access.typed(cell).layout.without_axis(axis))
            own = dict(zip(self._arguments, inputs[len(self._cells) :], strict=True))
            args, kwargs = self._split.join(
                [own.get(i, a) for i, a in enumerate(self._split.arrays)]
            )
            result = values_of_outer(self._fun(*args, **kwargs), frame.opened)
            outputs, self._blueprint, self._outer = take_apart(result, frame.opened)
            writes, loose = frame.writes(), self._blueprint.loose
            refuse_loose_arrays(
                loose[i] for i in loose if _jax.differs_by_lane(outputs[i], frame.trace)
            )
        by_leaf = spread(out_axes, self._blueprint.tree, "out_axes")
        of_outputs = [
            None if i in loose else by_leaf[j] for i, j in enumerate(self._blueprint.owners)
        ]
        self._written = list(writes)
        self._result_axes: list[int | None] = [*map(self._cells.get, writes), *of_outputs]
        pairs = list(zip((*writes.values(), *outputs), self._result_axes, strict=True))
        return [None if a is None else x for x, a in pairs], [
            x if a is None else None for x, a in pairs
        ]


def _lane_indices(length: int, arrays: list[Any], axes: list[int]) -> Any:
    """With explicit mesh axes, JAX wants every mapped input sharded alike along the lanes."""
    for array, axis in zip(arrays, axes, strict=True):
        if isinstance(array, jax.Array):
            sharding = array.aval.sharding
            if sharding.spec[axis] is not None:
                on_mesh: Any = sharding if isinstance(array, _jax.Tracer) else array.sharding
                spec = on_mesh.update(spec=jax.P(sharding.spec[axis]))
                return jax.sharding.reshard(jnp.arange(length, dtype=np.uint32), spec)
    return np.arange(length, dtype=np.uint32)


def _length(array: Any, axis: int) -> int:
    shape = np.shape(array)
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"Cannot map an argument of shape {shape} over axis {axis}. Give it None in in_axes."
        )
    return shape[axis]


def _mapped_cells(mapped: Any, leaves: list[Any], leaf_axes: list[Any]) -> dict[Cell, int]:
    wanted: list[tuple[Cell, int]] = []
    if mapped is not None:
        batch_axes = {c: access.typed(c).layout.batch_axis for c in splittable_cells(mapped)}
        having = [cell for cell, axis in batch_axes.items() if axis is not None]
        lacking = [cell for cell, axis in batch_axes.items() if axis is None]
        if having and lacking:
            raise StateError(
                f"mapped= mixes variables with a batch axis, such as {having[0]}, and without, "
                f"such as {lacking[0]}. Select one kind, as in "
                "sv.variables(model, lambda path, v: v.batch_axis is not None)."
            )
        wanted += [(cell, axis or 0) for cell, axis in batch_axes.items()]
    targets = [
        (leaf, axis) for leaf, axis in zip(leaves, leaf_axes, strict=True) if is_stateful(leaf)
    ]
    by_argument = [
        (c, axis) for leaf, axis in targets if axis is not None for c in splittable_cells(leaf)
    ]
    if contested := {cell for cell, _ in by_argument} - {cell for cell, _ in wanted}:
        for variable in variables([leaf for leaf, axis in targets if axis is None]).values():
            if variable._cell in contested:
                raise StateError(
                    f"in_axes both maps and shares {variable._cell}. Pass its .value to map a "
                    "copy, or name it in mapped= to map it everywhere."
                )
    wanted += by_argument
    axes: dict[Cell, int] = {}
    for cell, axis in wanted:
        if axes.setdefault(cell, checked_axis(cell, axis)) != checked_axis(cell, axis):
            raise StateError(f"Cannot map {cell} over both axis {axes[cell]} and axis {axis}.")
    return axes


class _Shared(Binding):
    """A variable of which all lanes see the same value."""

    __slots__ = ("trace",)
    trace: _jax.Trace

    def vet(self, cell: Cell, value: Any) -> None:
        if _jax.differs_by_lane(value, self.trace):
            raise TraceError(
                f"Cannot write a different value in each vmap lane to {cell}, which the lanes "
                "share. Give it an axis for the lanes and pass it as mapped=, or reduce the value "
                "first, as with lax.pmean(x, axis_name)."
            )


class _LaneFrame(TraceFrame):
    def __init__(self) -> None:
        super().__init__()
        self.lane: Any = None
        #: What each unmapped random stream will hold if the lanes draw from it.
        self.advanced: dict[Cell, Any] = {}

    def admit(self, cell: Cell, outer: Binding) -> Binding:
        value = outer.shared()
        if cell.is_stream and not isinstance(value, Placeholder):
            with _jax.under_trace(self.trace):  # the first draw may come from a deeper trace
                self.advanced[cell], own = fork(value, self.lane)
            return Binding(own, own.aval, outer.layout, outer.stale)
        binding = _Shared(value, outer.aval, outer.layout, outer.stale)
        binding.trace = self.trace
        return binding

    def writes(self) -> dict[Cell, Any]:
        writes = super().writes()
        drawn = (c for c in self.advanced if _jax.differs_by_lane(writes.get(c), self.trace))
        return writes | {cell: self.advanced[cell] for cell in drawn}

    def __exit__(self, *exc_info: Any) -> None:
        self.lane, self.advanced = None, {}
        super().__exit__(*exc_info)
