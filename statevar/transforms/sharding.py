"""`shard_map`: running a function on each device's part of its variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Set
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, Layout, Stored
from statevar.cells.frames import peek
from statevar.engine.arguments import Split, entry_for_each_leaf, mark_static
from statevar.engine.capture import Staged, StagingFrame, commit, stage
from statevar.engine.changes import change_modes
from statevar.engine.lanes import refuse_loose_arrays, values_of_outer
from statevar.engine.nnx_graphs import cannot_keep
from statevar.engine.recordings import refuse_recordings
from statevar.errors import TraceError
from statevar.graph.callables import Function, Recipe, is_method
from statevar.state.random import fork
from statevar.state.variable import Variable
from statevar.transforms.jit import cached_when_eager
from statevar.transforms.placement import check_axes, mesh_axes, shard
from statevar.transforms.wrapper import Transformed, keeps_signature

__all__ = ["shard", "shard_map"]  # version 1 pickles look for `shard` here


@keeps_signature
def shard_map(
    f: Function | None = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: PyTree,
    out_specs: PyTree,
    axis_names: Set[Hashable] = frozenset(),
) -> Function:
    """As `jax.shard_map`. Variables enter as they are sharded, so their specs are not given.

    A write to a variable must be the same on the devices that it is replicated over. A replicated
    `RandomState` gives each device its own stream.

    Args:
        f: The function. Leave it out to get a decorator.
        mesh: By default, that of `jax.set_mesh`.
        in_specs: As in `jax.shard_map`, but required. A module or variable is one leaf, whose spec
            is ignored.
        out_specs: As in `jax.shard_map`.
        axis_names: The mesh axes to map over. By default, all.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
        >>> seen = sv.shard(sv.Variable(0.0), mesh)
        >>> @sv.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=None)
        ... def count(rows):
        ...     seen.value += jax.lax.psum(rows.sum(), "data")
        >>> count(jnp.ones(64))
        >>> print(seen.value)
        64.0
    """
    options = {name: value for name, value in locals().items() if name != "f"}
    if f is None:
        return functools.partial(shard_map, **options)
    has_self = is_method(f)
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @functools.wraps(f, updated=())
    def mapped(*args: object) -> PyTree:
        split = Split(mark_static(args, {}, is_method=has_self)[0], apart=True).check()
        leaf_specs = entry_for_each_leaf(in_specs, split.structure, "in_specs")
        specs = [leaf_specs[place] or jax.P() for place in split.places]
        frame = _DeviceFrame(mesh or jax.sharding.get_abstract_mesh(), axis_names)
        on_devices = functools.partial(jax.shard_map, mesh=mesh, axis_names=axis_names)
        found: list[Any] = []
        #: For each array that is written to an unwrapped NNX object, the spec that it came with.
        nnx_specs: dict[int, jax.P] = {}

        def call(*arrays: jax.Array) -> PyTree:
            given, copies = split.lend(arrays)
            result = values_of_outer(f(*given), frame.opened)
            if copies is None:
                return result
            written = copies.written("a shard_map", but=result)
            for place, value in written.items():
                split_over = {
                    axis for entry in leaf_specs[place] or () for axis in mesh_axes(entry)
                }
                if _jax.varying_axes(jax.typeof(value)) - split_over:
                    what = f"a different value from each device in {copies.name_of_leaf(place)}"
                    raise cannot_keep(what, "a shard_map whose devices share it")
                nnx_specs[place] = leaf_specs[place] or jax.P()
            return result, written

        # The body's types only exist inside a shard_map, so one is opened just to stage it.
        def discover(arrays: list[jax.Array]) -> None:
            found.extend(stage(call, arrays, frame))

        jax.make_jaxpr(on_devices(discover, in_specs=(specs,), out_specs=None))(split.arrays)
        staged, _outer = found
        refuse_recordings(staged.writes, "a shard_map")
        blueprint = staged.blueprint
        refuse_loose_arrays(blueprint.loose.values())

        all_specs = (out_specs, nnx_specs) if split.nnx_objects else out_specs
        result_specs = entry_for_each_leaf(all_specs, blueprint.structure, "out_specs")
        read_specs = [frame.specs[cell] for cell in staged.reads]
        write_specs = [frame.specs[cell] for cell in staged.writes]
        state, outputs = on_devices(
            functools.partial(_on_one_device, staged, frame),
            in_specs=(read_specs, specs),
            out_specs=(write_specs, [result_specs[leaf] for leaf in blueprint.leaf_of]),
        )([access.read(cell) for cell in staged.reads], split.arrays)
        commit(dict(zip(staged.writes, state, strict=True)))
        change_modes(staged.mode_changes)
        if not split.nnx_objects:
            return blueprint.build(outputs)
        result, written = blueprint.build(outputs)
        split.write_back(written)
        return result

    return Transformed(Recipe(shard_map, f, options), cached_when_eager(mapped))


def _on_one_device(
    staged: Staged, frame: _DeviceFrame, values: list[jax.Array], arrays: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    local = dict(zip(staged.reads, values, strict=True))
    #: What each replicated stream will hold if the devices draw from it.
    advanced: dict[Cell, jax.Array] = {}
    for cell in staged.reads:
        if cell in frame.streams:
            advanced[cell], local[cell] = fork(local[cell], jax.lax.axis_index(frame.axes))
    writes, outputs = staged(local, arrays)
    for cell, value in writes.items():
        if cell in frame.streams and _jax.varying_axes(jax.typeof(value)):
            if cell not in advanced:  # it was seeded, and differently on each device
                _refuse_per_device(cell, frame.axes)
            writes[cell] = advanced[cell]
    return list(writes.values()), outputs


def _refuse_per_device(cell: Cell, axes: tuple[Hashable, ...]) -> NoReturn:
    raise TraceError(
        f"Cannot write a different value on each device to {cell}, which is replicated over the "
        f"mesh axes {axes}. Reduce the value first, as with lax.pmean(x, axis), or shard the "
        "variable over those axes with sv.shard."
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

    __slots__ = ("split_over",)
    split_over: frozenset[Hashable]

    def check_write(self, cell: Cell, value: Stored) -> None:
        extra = _jax.varying_axes(value.aval) - self.split_over
        if extra:
            _refuse_per_device(cell, tuple(sorted(extra, key=str)))


class _DeviceFrame(StagingFrame):
    """Gives the function one device's block of each variable.

    Attributes:
        axes: The mesh axes that are mapped over.
        specs: How each variable that was touched is split over those.
        streams: The random streams that are replicated.
    """

    def __init__(self, mesh: Mesh | AbstractMesh, axis_names: Set[Hashable]) -> None:
        super().__init__()
        self._mesh = mesh
        self._is_nested = bool(jax.sharding.get_abstract_mesh().manual_axes)
        self.axes = tuple(axis for axis in mesh.axis_names if axis in (axis_names or [axis]))
        self.specs: dict[Cell, jax.P] = {}
        self.streams: set[Cell] = set()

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
            check_axes(f"the sharding of {cell}", mesh_axes(entry), self._mesh)
            entries.append(tuple(axis for axis in mesh_axes(entry) if axis in self.axes))
            shape[i] //= math.prod(self._mesh.shape[axis] for axis in entries[i])
            if shape[i] != outer.aval.shape[i]:
                _refuse_split_transform(cell, outer.aval, i)
        self.specs[cell] = jax.P(*[entry or None for entry in entries])
        split_over: tuple[Hashable, ...] = sum(entries, ())
        if cell.is_stream and not split_over:
            self.streams.add(cell)
            split_over = self.axes
        with _jax.under_trace(self.slot_trace):
            example = jax.lax.pcast(jnp.zeros(shape, outer.aval.dtype), split_over, to="varying")
        aval, layout = jax.typeof(example), Layout(outer.layout.batch_axis, outer.layout.axis_names)
        # Explicit axes that are not mapped over stay part of the type.
        unmapped = [
            tuple(axis for axis in mesh_axes(entry) if axis not in self.axes) or None
            for entry in outer.aval.sharding.spec
        ]
        aval = aval.update(sharding=aval.sharding.update(spec=jax.P(*unmapped)))
        block = _Block(self.new_slot(cell, aval), aval, layout)
        block.split_over = frozenset(split_over)
        return block
