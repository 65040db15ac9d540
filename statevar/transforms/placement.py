"""`shard`: placing variables on a mesh, by specs or by the names of their axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, get_mesh

from statevar._jax import is_staging
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Cell, Stored, buffer_lock
from statevar.cells.convert import Placeholder
from statevar.cells.frames import binding_of, current_trace
from statevar.cells.placing import DEVICE_MEMORY, placed
from statevar.cells.watch import changed_in_trace
from statevar.errors import ShapeError, StateError
from statevar.graph.filters import Filter, matching
from statevar.graph.paths import Graph, Target
from statevar.state.stored import cells_by_path
from statevar.state.variable import Variable
from statevar.transforms.wrapper import api_boundary

T = TypeVar("T", bound=Target)

#: One entry of a partition spec or of the rules: a mesh axis, several, or None.
Entry: TypeAlias = Hashable | Sequence[Hashable]
Specs: TypeAlias = Mapping[Filter, PartitionSpec] | Callable[[str, Variable], PartitionSpec | None]


def mesh_axes(entry: Entry) -> tuple[Hashable, ...]:
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


class _Place(NamedTuple):
    """Where an array is to go. None stands for what the call leaves open."""

    spec: PartitionSpec | None
    memory_kind: str | None


@api_boundary
def shard(
    target: T,
    mesh: Mesh,
    rules: Mapping[str, Entry] | None = None,
    *,
    specs: Specs | None = None,
    memory_kind: str | None = None,
) -> T:
    """Place the variables of `target` on `mesh`, where assignments, steps and restores keep them.

    An optimizer's state moves with its parameter. To place it apart, as ZeRO-1 does, give the
    optimizer itself to `shard`. It then keeps that spec or memory when its parameter moves.

    Under `jit` or `eval_shape` this places a model that is made there, which then never exists
    whole on one device.

    Args:
        target: A variable, a module or a container of them.
        mesh: A mesh with automatic or explicit axes.
        rules: For each name in the variables' `axis_names` a mesh axis, a tuple of them, or None.
            Other axes are replicated. Without rules, a name that is an axis of the mesh means that.
        specs: A dict from filters, as in `variables`, to `PartitionSpec`s, of which the first
            match counts. Or a function `(path, variable)` that returns one or None. The variables
            that get no spec go by their `axis_names`.
        memory_kind: `"pinned_host"` keeps the variables in host memory, from where a step fetches
            them as it uses them. `"device"` brings them back, and None leaves each where it is.
            Given with no rules and no specs, it changes only the memory of what is on this mesh.

    Returns:
        `target`.

    Raises:
        ShapeError: If a spec or a rule does not suit a variable or the mesh. Nothing is moved.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        >>> w = sv.TrainVar((64, 64), axis_names=("input", "hidden"))
        >>> tuple(sv.shard(w, mesh, {"hidden": "devices"}).sharding.spec)
        (None, 'devices')
        >>> tuple(sv.shard(w, mesh, specs={sv.TrainVar: jax.P("devices")}).sharding.spec)
        ('devices',)
    """
    _check_options(mesh, rules, memory_kind)
    if isinstance(mesh, AbstractMesh) and not is_staging() and get_mesh().abstract_mesh == mesh:
        mesh = get_mesh()
    graph = Graph(target)
    paths = {cell: path for path, cell in cells_by_path(graph.variables).items()}
    given, named = _given_specs(graph, specs), None if rules is None else dict(rules)
    moves_only_memory = rules is None and specs is None and memory_kind is not None
    places = {}
    for cell, path in paths.items():
        spec, leader = given.get(cell), _leader_of(cell)
        if spec is None and moves_only_memory and _is_on(mesh, cell):
            spec = None if leader is not None else _spec_of(cell)
        elif spec is None and (leader is None or (leader not in paths and named is not None)):
            spec = _spec_by_names(path, cell, mesh, named)
        places[cell] = _Place(spec, memory_kind)
    plan = _with_followers(places, paths, mesh)
    _check_rules(named or {}, list(paths), mesh)

    # Every value is moved before any is stored, so a failure changes nothing.
    values = {cell: _moved(cell, sharding) for cell, sharding in plan.items()}
    with buffer_lock:
        for cell, value in values.items():
            cell.relayout(cell.layout._replace(sharding=plan[cell]))
            cell.store(value)
        for cell, (spec, kind) in places.items():
            leader = _leader_of(cell)
            if leader is not None and spec is not None:
                cell.has_own_spec = cell in given or leader not in places
            if leader is not None and kind is not None:
                cell.has_own_memory = leader not in places
    return target


def _check_options(mesh: object, rules: object, memory_kind: str | None) -> None:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"sv.shard needs a mesh from jax.make_mesh, but got {type(mesh).__name__}.")
    entries = rules.values() if isinstance(rules, Mapping) else [rules]
    if any(isinstance(entry, PartitionSpec) for entry in entries):
        raise TypeError(
            "rules maps the names of axes to mesh axes. For a PartitionSpec, write "
            "specs={filter: spec}, where '*' is the filter for all variables."
        )
    if memory_kind is not None and isinstance(mesh, Mesh):
        kinds = [memory.kind for memory in mesh.local_devices[0].addressable_memories()]
        if memory_kind not in kinds:
            raise ValueError(f"memory_kind must be one of {kinds}, but got {memory_kind!r}.")


def _given_specs(graph: Graph, specs: Specs | None) -> dict[Cell, PartitionSpec]:
    by_path: dict[str, Any] = {}
    if isinstance(specs, Mapping):
        for given, spec in specs.items():
            if not (selected := matching(graph, [given])):
                some = list(graph.variables)[:3]
                warn(f"The filter {given!r} in specs selects nothing. Paths look like {some}.")
            by_path = dict.fromkeys(selected, spec) | by_path
    elif callable(specs):
        by_path = {path: specs(path, variable) for path, variable in graph.variables.items()}
    elif specs is not None:
        raise TypeError(
            "specs must be a dict from filters to PartitionSpecs, as in {'*': jax.P('data')}, or a "
            f"function (path, variable), but got {specs!r}."
        )
    found = {}
    for path, spec in by_path.items():
        if isinstance(spec, PartitionSpec):
            found.update(dict.fromkeys(graph.variables[path]._cells, spec))
        elif spec is not None:
            raise TypeError(f"The spec for {path!r} must be a jax.P(...) or None, not {spec!r}.")
    return found


def _spec_by_names(
    path: str, cell: Cell, mesh: Mesh, rules: Mapping[str, Entry] | None
) -> PartitionSpec:
    rules = {axis: axis for axis in mesh.axis_names} if rules is None else rules
    names = access.typed(cell).layout.axis_names or ()
    entries = [() if name is None else mesh_axes(rules.get(name)) for name in names]
    spec = jax.P(*[axes[0] if len(axes) == 1 else axes or None for axes in entries])
    check_spec(f"{path!r}, with the axis_names {names},", access.type_of(cell).shape, spec, mesh)
    return spec


def _check_rules(rules: Mapping[str, Entry], cells: list[Cell], mesh: Mesh) -> None:
    used = {name for cell in cells for name in access.typed(cell).layout.axis_names or () if name}
    for name, entry in rules.items():
        check_axes(f"by the rule for {name!r}", mesh_axes(entry), mesh)
    if idle := [name for name in rules if name not in used]:
        warn(
            f"The rules for {idle} match nothing, since no variable has such an axis. Their "
            f"axis_names are {sorted(used)}. To place variables by path or class, pass specs=."
        )


def _with_followers(
    places: dict[Cell, _Place], paths: dict[Cell, str], mesh: Mesh
) -> dict[Cell, jax.NamedSharding]:
    """The sharding of each cell that moves. What is left open goes by the cell's parameter."""
    plan: dict[Cell, jax.NamedSharding] = {}
    followers = (ref() for cell in places for ref in cell.followers)
    for cell in sorted({**places, **dict.fromkeys(filter(None, followers))}, key=_is_follower):
        spec, kind = places.get(cell, (None, None))
        leader, shape = _leader_of(cell), access.type_of(cell).shape
        is_alike = leader is not None and access.type_of(leader).shape == shape
        if spec is None and cell.has_own_spec and _fits(shape, _spec_of(cell), mesh):
            spec = _spec_of(cell)
        elif spec is None and is_alike and leader in plan:
            spec = plan[leader].spec
        elif spec is None and is_alike and leader is not None and _is_on(mesh, leader):
            spec = _spec_of(leader)
        elif spec is None:
            spec = _spec_by_names(paths[cell], cell, mesh, None) if is_alike else jax.P()
        if kind is None:
            follows = is_alike and leader in plan and not cell.has_own_memory
            kind = plan[leader].memory_kind if follows and leader else memory_of(cell)
        check_spec(repr(paths[cell]) if cell in paths else str(cell), shape, spec, mesh)
        plan[cell] = jax.NamedSharding(
            mesh, spec, memory_kind=None if kind == DEVICE_MEMORY else kind
        )
    return plan


def _leader_of(cell: Cell) -> Cell | None:
    return None if cell.leader is None else cell.leader()


def _is_follower(cell: Cell) -> bool:
    return _leader_of(cell) is not None


def _is_on(mesh: Mesh, cell: Cell) -> bool:
    own = getattr(_sharding_of(cell), "mesh", None)
    return own == mesh or (isinstance(own, AbstractMesh) and own == mesh.abstract_mesh)


def _sharding_of(cell: Cell) -> Any:
    """In a trace, the type of an array shows how it is split over explicit axes."""
    is_typed = cell.layout.sharding is None and cell.aval is not None
    return cell.aval.sharding if is_typed else cell.layout.sharding


def _spec_of(cell: Cell) -> PartitionSpec:
    spec = getattr(_sharding_of(cell), "spec", jax.P())
    return spec if cell.layout.sharding is not None or any(spec) else jax.P()


def memory_of(cell: Cell) -> str:
    return getattr(cell.layout.sharding, "memory_kind", None) or DEVICE_MEMORY


def is_split_alike(cell: Cell, other: Cell) -> bool:
    def split_axes(each: Cell) -> dict[int, tuple[Hashable, ...]]:
        return {i: mesh_axes(entry) for i, entry in enumerate(_spec_of(each)) if entry}

    return split_axes(cell) == (split_axes(other) if cell.aval.shape == other.aval.shape else {})


def check_axes(subject: str, axes: tuple[Hashable, ...], mesh: Mesh | AbstractMesh) -> None:
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ShapeError(
                f"Cannot shard {subject}: the mesh has no axis {axis!r}, only {mesh.axis_names}."
            )
    if len(set(axes)) < len(axes):
        raise ShapeError(f"Cannot shard {subject}: a mesh axis is used twice in {axes}.")


def check_spec(
    subject: str, shape: Sequence[int], spec: PartitionSpec, mesh: Mesh | AbstractMesh
) -> None:
    """Raise unless an array of this shape can be split so."""
    subject = f"{subject} by {spec}"
    check_axes(subject, sum(map(mesh_axes, spec), ()), mesh)
    if len(spec) > len(shape):
        raise ShapeError(
            f"Cannot shard {subject}: its shape {shape} has too few axes. Give it a shorter spec."
        )
    for axis, (length, entry) in enumerate(zip(shape, spec, strict=False)):
        count = math.prod(mesh.shape[name] for name in mesh_axes(entry))
        if length % count:
            raise ShapeError(
                f"Cannot shard {subject}: axis {axis} of its shape {shape} does not divide over "
                f"the {count} devices of {entry!r}. Pad it, or split another axis."
            )


def _fits(shape: Sequence[int], spec: PartitionSpec, mesh: Mesh) -> bool:
    try:
        check_spec("", shape, spec, mesh)
    except ShapeError:
        return False
    return True


def _moved(cell: Cell, sharding: jax.NamedSharding) -> Stored:
    if current_trace() is not cell.state.home_trace():
        raise changed_in_trace(f"the sharding of {cell}")
    if binding_of(cell, writing=True) is not cell:
        raise StateError(f"Cannot shard {cell} inside a VariableStack, which would undo it.")
    value = cell.shared()
    if isinstance(value, Placeholder) and isinstance(value.leaf, jax.ShapeDtypeStruct):
        like = jax.ShapeDtypeStruct(cell.aval.shape, cell.aval.dtype, sharding=sharding)
        return Placeholder(like, value.reason)
    return placed(access.read_stored(cell), sharding, cell.layout.order)
