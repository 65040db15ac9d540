"""`vmap` over arrays, over variables with a batch axis, and over stacked modules."""

from __future__ import annotations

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
from statevar.transforms.arguments import Split, mark_static, spread
from statevar.transforms.capture import TraceFrame, commit, read_all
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
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        leaf_axes = split.spread((prefix, 0), "in_axes")
        axes = _mapped_cells(mapped, split.leaves, leaf_axes)
        moving = {i: leaf_axes[p] for i, p in enumerate(split.places) if leaf_axes[p] is not None}
        values = read_all(list(axes))
        lengths: list[tuple[object, int]] = [] if axis_size is None else [("axis_size", axis_size)]
        lengths += [(cell, values[cell].shape[axis]) for cell, axis in axes.items()]
        lengths += [("an argument", _length(split.arrays[i], axis)) for i, axis in moving.items()]
        frame = _LaneFrame()
        found: dict[str, Any] = {}

        def lane(index: Any, state: list[Any], arrays: list[Any]) -> Any:
            with frame:
                frame.lane = index
                for (cell, axis), value in zip(axes.items(), state, strict=True):
                    frame.substitute(cell, value, access.typed(cell).layout.without_axis(axis))
                given = dict(zip(moving, arrays, strict=True))
                args, kwargs = split.join([given.get(i, a) for i, a in enumerate(split.arrays)])
                result = values_of_outer(fun(*args, **kwargs), frame.opened)
                outputs, blueprint, found["outer"] = take_apart(result, frame.opened)
                writes, loose = frame.writes(), blueprint.loose
                refuse_loose_arrays(
                    name
                    for i, name in loose.items()
                    if _jax.differs_by_lane(outputs[i], frame.trace)
                )
            by_leaf = spread(out_axes, blueprint.tree, "out_axes")
            found["axes"] = [axes.get(c) for c in writes] + [
                None if i in loose else by_leaf[leaf] for i, leaf in enumerate(blueprint.owners)
            ]
            found["blueprint"], found["writes"] = blueprint, list(writes)
            flat = [*writes.values(), *outputs]
            # Which outputs there are is only known now, too late to give each its `out_axes`.
            stacked = [None if a is None else x for x, a in zip(flat, found["axes"], strict=True)]
            return stacked, [
                x if a is None else None for x, a in zip(flat, found["axes"], strict=True)
            ]

        stacked, shared = jax.vmap(
            lane,
            in_axes=(0, list(axes.values()), list(moving.values())),
            out_axes=(0, None),
            axis_name=axis_name,
            spmd_axis_name=spmd_axis_name,
        )(
            _lane_indices(
                common_length(lengths, "vmap"),
                [*values.values(), *split.arrays],
                [*axes.values(), *(moving.get(i) for i in range(len(split.arrays)))],
            ),
            list(values.values()),
            [split.arrays[i] for i in moving],
        )
        flat = [
            same if axis is None else each if axis == 0 else jnp.moveaxis(each, 0, axis)
            for each, same, axis in zip(stacked, shared, found["axes"], strict=True)
        ]
        count = len(found["writes"])
        commit(dict(zip(found["writes"], flat, strict=False)))
        return found["blueprint"].build(flat[count:], found["axes"][count:])

    return transformed(vmap, fun, run, **options)


def _lane_indices(length: int, arrays: list[Any], axes: list[int | None]) -> Any:
    """With explicit mesh axes, JAX wants every mapped input sharded alike along the lanes."""
    for array, axis in zip(arrays, axes, strict=True):
        if axis is not None and isinstance(array, jax.Array):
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
    given: dict[int, Any] = {}
    for leaf, axis in zip(leaves, leaf_axes, strict=True):
        if is_stateful(leaf):
            if (given.setdefault(id(leaf), axis) is None) != (axis is None):
                raise StateError(f"{leaf!r} is passed twice, both mapped and not. Pass a clone.")
            wanted += [(cell, axis) for cell in splittable_cells(leaf)] if axis is not None else []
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
