"""`shard`: placing variables on a mesh by the names of their axes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

from statevar.cells import access
from statevar.cells.cell import Cell, Stored, buffer_lock
from statevar.cells.convert import Placeholder, placed
from statevar.cells.frames import binding_of, current_trace
from statevar.cells.watch import changed_in_trace
from statevar.errors import ShapeError, StateError
from statevar.graph.filters import variables
from statevar.state.stored import cells_by_path
from statevar.transforms.wrapper import api_boundary

T = TypeVar("T")

#: One entry of a partition spec or of the rules: a mesh axis, several, or None.
Entry: TypeAlias = Hashable | Sequence[Hashable]


def mesh_axes(entry: Entry) -> tuple[Hashable, ...]:
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


@api_boundary
def shard(target: T, mesh: Mesh, rules: Mapping[str, Entry] | None = None) -> T:
    """Place the variables of `target` on `mesh` by their `axis_names`, and return `target`.

    Optimizer state moves with its parameter. Under `jit` or `eval_shape` it places a model that is
    made there, which then never exists whole on one device.

    Args:
        target: A variable, a module or a container of them.
        mesh: A mesh with automatic or explicit axes.
        rules: For each axis name a mesh axis, a tuple of them, or None. Other axes are replicated.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        >>> w = sv.TrainVar((4, 64), axis_names=("input", "hidden"))
        >>> tuple(sv.shard(w, mesh, {"hidden": "devices"}).sharding.spec)
        (None, 'devices')
    """
    rules = dict(rules or {})
    plan: dict[Cell, jax.NamedSharding] = {}
    for path, cell in cells_by_path(variables(target)).items():
        binding = access.typed(cell)
        names = binding.layout.axis_names or ()
        plan[cell] = _sharding(path, binding.aval.shape, names, mesh, rules)
    for name, entry in rules.items():
        check_axes(f"the rule for {name!r}", mesh_axes(entry), mesh)
    for cell, sharding in list(plan.items()):
        for follower in (ref() for ref in cell.followers):
            if follower is not None and follower.aval.shape == cell.aval.shape:
                plan[follower] = sharding
            elif follower is not None:
                plan.setdefault(follower, jax.NamedSharding(mesh, jax.P()))
    # Every value is moved before any is stored, so a failure changes nothing.
    values = {cell: _moved(cell, sharding) for cell, sharding in plan.items()}
    with buffer_lock:
        for cell, value in values.items():
            cell.relayout(cell.layout._replace(sharding=plan[cell]))
            cell.store(value)
    return target


def check_axes(subject: str, axes: tuple[Hashable, ...], mesh: Mesh | AbstractMesh) -> None:
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ShapeError(
                f"Cannot shard by {subject}: the mesh has no axis {axis!r}, only {mesh.axis_names}."
            )
    if len(set(axes)) < len(axes):
        raise ShapeError(f"Cannot shard by {subject}: a mesh axis is used twice in {axes}.")


def _sharding(
    path: str,
    shape: Sequence[int],
    names: Sequence[str | None],
    mesh: Mesh,
    rules: dict[str, Entry],
) -> jax.NamedSharding:
    entries = [() if name is None else mesh_axes(rules.get(name)) for name in names]
    check_axes(f"the axis_names {names} of {path!r}", sum(entries, ()), mesh)
    for name, length, axes in zip(names, shape, entries, strict=False):
        count = math.prod(mesh.shape[axis] for axis in axes)
        if length % count:
            raise ShapeError(
                f"Cannot shard {path!r} of shape {shape}: the length {length} of its axis {name!r} "
                f"does not divide over the {count} devices of {axes}. Pad it, or change the rule."
            )
    spec = [axes[0] if len(axes) == 1 else axes or None for axes in entries]
    return jax.NamedSharding(mesh, jax.P(*spec))


def _moved(cell: Cell, sharding: jax.NamedSharding) -> Stored:
    if current_trace() is not cell.state.home_trace():
        raise changed_in_trace(f"the sharding of {cell}")
    if binding_of(cell, writing=True) is not cell:
        raise StateError(f"Cannot shard {cell} inside a VariableStack, which would undo it.")
    value = cell.shared()
    if isinstance(value, Placeholder) and isinstance(value.leaf, jax.ShapeDtypeStruct):
        like = jax.ShapeDtypeStruct(cell.aval.shape, cell.aval.dtype, sharding=sharding)
        return Placeholder(like, value.reason)
    return placed(access.read(cell), sharding)
