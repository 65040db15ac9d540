"""What the body of a `shard_map` sees of variables: one device's block of each."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from statevar import _jax
from statevar.cells.cell import Binding, Cell, Stored
from statevar.cells.frames import peek
from statevar.engine.capture import StagingFrame
from statevar.errors import TraceError
from statevar.graph.flax_filters import is_random_stream
from statevar.state.variable import Variable
from statevar.transforms.placement import check_axes, mesh_axes

Axes = tuple[Hashable, ...]


def refuse_per_device(cell: Cell, axes: Axes, advice: str = "") -> NoReturn:
    raise TraceError(
        f"Cannot write a different value on each device to {cell}, which is replicated over the "
        f"mesh axes {axes}. Reduce the value first, as with lax.pmean(x, axis), or shard the "
        f"variable over those axes with sv.shard.{advice}"
    )


def _refuse_split_transform(cell: Cell, aval: _jax.Aval, axis: int) -> None:
    variable = cell.variable()
    if isinstance(variable, Variable) and not variable._form.splits_along(aval, axis):
        raise TraceError(
            f"Cannot give each device a part of {cell}, since its transform differs or couples the "
            f"elements along axis {axis}. Replicate the variable, or pass its .value as an "
            "argument."
        )


class _Block(Binding):
    """One device's part of a variable."""

    __slots__ = ("frame", "split_over")
    frame: DeviceFrame
    split_over: frozenset[Hashable]

    def check_write(self, cell: Cell, value: Stored) -> None:
        frame = self.frame
        if cell in frame.streams:  # it advances once, whichever devices draw
            return
        if extra := _jax.varying_axes(value.aval) - self.split_over:
            refuse_per_device(cell, frame.in_order(extra), frame.advice_on_draws(extra))
        shared = frame.in_order(set(frame.axes) - self.split_over)
        # A stream, and the count that NNX keeps beside one, advance alike on all devices.
        is_stream = cell.is_stream or is_random_stream(cell.variable())
        if shared and not frame.check_vma and not is_stream:
            raise TraceError(
                f"Cannot write {cell} with check_vma=False. It is replicated over the mesh axes "
                f"{shared}, and nothing would notice if the devices wrote different values. Return "
                "the value and assign it outside, or shard the variable over those axes."
            )


class DeviceFrame(StagingFrame):
    """Gives the function one device's block of each variable.

    Attributes:
        axes: The mesh axes that are mapped over.
        rng_axes: Those of them along which the devices draw different numbers.
        specs: How each variable that was touched is split over the mapped axes.
        streams: The random streams that are replicated.
    """

    def __init__(
        self, mesh: Mesh | AbstractMesh, axes: Axes, rng_axes: Axes, check_vma: bool
    ) -> None:
        super().__init__()
        self._mesh, self.axes, self.rng_axes, self.check_vma = mesh, axes, rng_axes, check_vma
        self._is_nested = bool(jax.sharding.get_abstract_mesh().manual_axes)
        self.specs: dict[Cell, jax.P] = {}
        self.streams: set[Cell] = set()

    def in_order(self, axes: Container[Hashable]) -> Axes:
        return tuple(axis for axis in self._mesh.axis_names if axis in axes)

    def advice_on_draws(self, varying: Container[Hashable]) -> str:
        """For a value that should be the same along these axes, and is not."""
        kept = tuple(axis for axis in self.rng_axes if axis not in varying)
        if not self.streams or kept == self.rng_axes:
            return ""
        return f" If random numbers make it differ, as in dropout, pass rng_axes={kept}."

    def peek(self, cell: Cell) -> Binding | None:
        """Even a variable's shape is that of its block."""
        has_no_block = self.is_local(cell.born, cell.home) or peek(cell, self.parent).aval is None
        return None if has_no_block else self.bind(cell, writing=False)

    def slot_binding(self, cell: Cell, outer: Binding) -> Binding:
        if self._is_nested:
            raise TraceError(
                f"Cannot touch {cell} in a shard_map within another, where its sharding is no "
                "longer known. Pass its .value as an argument, or map all axes in one shard_map."
            )
        sharding = outer.layout.sharding or outer.aval.sharding
        spec = sharding.spec if isinstance(sharding, jax.NamedSharding) else jax.P()
        shape, entries = list(outer.aval.shape), []
        for i, entry in enumerate(spec):
            check_axes(f"{cell} as it is placed", mesh_axes(entry), self._mesh)
            entries.append(tuple(axis for axis in mesh_axes(entry) if axis in self.axes))
            shape[i] //= math.prod(self._mesh.shape[axis] for axis in entries[i])
            if shape[i] != outer.aval.shape[i]:
                _refuse_split_transform(cell, outer.aval, i)
        self.specs[cell] = jax.P(*[entry or None for entry in entries])
        split_over: tuple[Hashable, ...] = sum(entries, ())
        if cell.is_stream and not split_over:
            self.streams.add(cell)
            split_over = self.rng_axes
        with _jax.under_trace(self.slot_trace):
            example = jax.lax.pcast(jnp.zeros(shape, outer.aval.dtype), split_over, to="varying")
        aval, layout = jax.typeof(example), outer.layout.unplaced()
        # Explicit axes that are not mapped over stay part of the type.
        unmapped = [
            tuple(axis for axis in mesh_axes(entry) if axis not in self.axes) or None
            for entry in outer.aval.sharding.spec
        ]
        aval = aval.update(sharding=aval.sharding.update(spec=jax.P(*unmapped)))
        block = _Block(self.new_slot(cell, aval), aval, layout)
        block.frame, block.split_over = self, frozenset(split_over)
        return block
