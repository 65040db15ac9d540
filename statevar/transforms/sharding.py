"""Placing variables on a mesh, and running a function on each device's part of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar.core import access
from statevar.core.cell import Binding, Cell, Layout, buffer_lock
from statevar.core.convert import Placeholder, placed
from statevar.core.frames import binding_of, current_trace
from statevar.core.random import fork
from statevar.core.watch import changed_in_trace
from statevar.errors import ShapeError, StateError, TraceError
from statevar.graph.filters import variables
from statevar.transforms.arguments import Split, mark_static, spread
from statevar.transforms.capture import StagingFrame, commit, stage
from statevar.transforms.jit import Jitted
from statevar.transforms.lanes import refuse_loose_arrays, values_of_outer
from statevar.transforms.wrapper import (
    api_boundary,
    is_method,
    keeps_signature,
    transformed,
)

T = TypeVar("T")


def _axes(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a partition spec or of the rules."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


@api_boundary
def shard(target: T, mesh: jax.sharding.Mesh, rules: Mapping[str, Any] | None = None) -> T:
    """Place the variables of `target` on `mesh` by their `axis_names`, and return `target`.

    Optimizer state moves with its parameter. Under `jit` or `eval_shape` it places a model that is
    made there, which then never exists whole on one device.

    Args:
        target: A variable, a module or a container of them.
        mesh: A mesh with automatic or explicit axes.
        rules: For each axis name a mesh axis, a tuple of them, or None. Other axes are replicated.
    """
    rules = dict(rules or {})
    plan: dict[Cell, Any] = {}
    for path, variable in variables(target).items():
        names = variable.axis_names or ()
        plan[variable._cell] = _sharding(path, variable.shape, names, mesh, rules)
    for name, entry in rules.items():
        _check_axes(f"the rule for {name!r}", _axes(entry), mesh)
    for cell, sharding in list(plan.items()):
        for follower in (ref() for ref in cell.followers):
            if follower is not None and follower.shape == cell.aval.shape:
                plan[follower._cell] = sharding
            elif follower is not None:
                plan.setdefault(follower._cell, jax.NamedSharding(mesh, jax.P()))
    values = {cell: _moved(cell, sharding) for cell, sharding in plan.items()}
    with buffer_lock:
        for cell, value in values.items():
            cell.relayout(cell.layout._replace(sharding=plan[cell]))
            cell.store(value)
    return target


def _check_axes(subject: str, axes: tuple[Any, ...], mesh: Any) -> None:
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ShapeError(
                f"Cannot shard by {subject}: the mesh has no axis {axis!r}, only {mesh.axis_names}."
            )
    if len(set(axes)) < len(axes):
        raise ShapeError(f"Cannot shard by {subject}: a mesh axis is used twice in {axes}.")


def _sharding(path: str, shape: Any, names: Any, mesh: Any, rules: dict[str, Any]) -> Any:
    entries = [_axes(rules.get(name)) for name in names]
    _check_axes(f"the axis_names {names} of {path!r}", sum(entries, ()), mesh)
    for name, length, axes in zip(names, shape, entries, strict=False):
        count = math.prod(mesh.shape[axis] for axis in axes)
        if length % count:
            raise ShapeError(
                f"Cannot shard {path!r} of shape {shape}: the length {length} of its axis {name!r} "
                f"does not divide over the {count} devices of {axes}. Pad it, or change the rule."
            )
    spec = [axes[0] if len(axes) == 1 else axes or None for axes in entries]
    return jax.NamedSharding(mesh, jax.P(*spec))


def _moved(cell: Cell, sharding: Any) -> Any:
    home = _jax.EAGER if cell.home is None else cell.home()
    if current_trace() is not home:
        raise changed_in_trace(f"the sharding of {cell}")
    if binding_of(cell, True) is not cell:
        raise StateError(f"Cannot shard {cell} inside a VariableStack, which would undo it.")
    value = cell.shared()
    if isinstance(value, Placeholder) and isinstance(value.leaf, jax.ShapeDtypeStruct):
        like = jax.ShapeDtypeStruct(cell.aval.shape, cell.aval.dtype, sharding=sharding)
        return Placeholder(like, value.reason)
    return placed(access.read(cell), sharding)


@keeps_signature
def shard_map(f: Any = None, *, mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """As `jax.shard_map`. Variables enter as they are sharded, so their specs are not given.

    A write to a variable must be the same on the devices that it is replicated over. A replicated
    `RandomState` gives each device its own stream.
    """
    options = {name: value for name, value in locals().items() if name != "f"}
    has_self = is_method(f)

    @functools.wraps(f, updated=())
    def mapped(*args: Any) -> Any:
        split = Split(mark_static(args, {}, is_method=has_self)[0]).check()
        by_leaf = split.spread(
            tuple(in_specs) if isinstance(in_specs, list) else in_specs, "in_specs"
        )
        specs = [by_leaf[place] or jax.P() for place in split.places]
        frame = _DeviceFrame(mesh)
        found: list[Any] = []

        def call(*arrays: Any) -> Any:
            return values_of_outer(f(*split.join(arrays)), frame.opened)

        # The body's types only exist inside a shard_map, so one is opened just to stage it.
        def discover(arrays: list[Any]) -> None:
            found.extend(stage(call, arrays, frame))

        jax.make_jaxpr(jax.shard_map(discover, mesh=mesh, in_specs=(specs,), out_specs=None))(
            split.arrays
        )
        staged, _outer = found
        refuse_loose_arrays(staged.blueprint.loose.values())
        values = [access.read(cell) for cell in staged.reads]

        def body(values: list[Any], arrays: list[Any]) -> Any:
            local, advanced = dict(zip(staged.reads, values, strict=True)), {}
            for cell in frame.streams.intersection(local):
                advanced[cell], local[cell] = fork(local[cell], jax.lax.axis_index(mesh.axis_names))
            writes, outputs = staged(local, arrays)
            for cell, value in writes.items():
                if cell in frame.streams and _jax.varying_axes(jax.typeof(value)):
                    writes[cell] = advanced[cell] if cell in advanced else _per_device(cell, mesh)
            return list(writes.values()), outputs

        by_leaf = spread(out_specs, staged.blueprint.tree, "out_specs")
        state, outputs = jax.shard_map(
            body,
            mesh=mesh,
            in_specs=([frame.specs[cell] for cell in staged.reads], specs),
            out_specs=(
                [frame.specs[cell] for cell in staged.writes],
                [by_leaf[leaf] for leaf in staged.blueprint.owners],
            ),
        )(values, split.arrays)
        commit(dict(zip(staged.writes, state, strict=True)))
        return staged.blueprint.build(outputs)

    cached = f and Jitted(mapped, {})
    return transformed(
        shard_map, f, lambda *a: (mapped if _jax.is_staging() else cached)(*a), **options
    )


def _per_device(cell: Cell, axes: Any) -> Any:
    raise TraceError(
        f"Cannot write a different value on each device to {cell}, which is replicated over the "
        f"mesh axes {axes}. Reduce the value first, as with lax.pmean(x, axis), or shard the "
        "variable over those axes with sv.shard."
    )


class _Block(Binding):
    """One device's part of a variable."""

    __slots__ = ("split_over",)
    split_over: frozenset[Any]

    def vet(self, cell: Cell, value: Any) -> None:
        extra = _jax.varying_axes(value.aval) - self.split_over
        if extra:
            _per_device(cell, tuple(sorted(extra, key=str)))


class _DeviceFrame(StagingFrame):
    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self.mesh = mesh
        self.specs: dict[Cell, Any] = {}
        self.streams: set[Cell] = set()

    def peek(self, cell: Cell) -> Binding | None:
        is_local = cell.born > self.opened and cell.home is not None
        return None if is_local else self.bind(cell, False)

    def slot_binding(self, cell: Cell, outer: Binding) -> Binding:
        sharding = outer.layout.sharding or outer.aval.sharding
        spec = self.specs[cell] = getattr(sharding, "spec", jax.P())
        entries = [_axes(entry) for entry in spec] + [()] * (outer.aval.ndim - len(spec))
        axes = sum(entries, ())
        _check_axes(f"the sharding of {cell}", axes, self.mesh)
        counts = [math.prod(self.mesh.shape[axis] for axis in entry) for entry in entries]
        shape = [length // count for length, count in zip(outer.aval.shape, counts, strict=True)]
        if cell.is_stream and not axes:
            self.streams.add(cell)
            axes = tuple(self.mesh.axis_names)
        with _jax.under_trace(self.slot_trace):
            aval = jax.typeof(jax.lax.pcast(jnp.zeros(shape, outer.aval.dtype), axes, to="varying"))
        layout = Layout(outer.layout.batch_axis, outer.layout.axis_names)
        block = _Block(self.new_slot(cell, aval), aval, layout)
        block.split_over = frozenset(axes)
        return block
