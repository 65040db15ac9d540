"""`shard_map`: running a function on each device's part of its variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from statevar import _jax
from statevar._jax import jaxprs
from statevar._util.attributes import MISSING
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.engine.arguments import Split, entry_for_each_leaf, mark_static
from statevar.engine.capture import Staged, commit, stage
from statevar.engine.changes import change_modes
from statevar.engine.lanes import refuse_loose_arrays, values_of_outer
from statevar.engine.nnx_graphs import cannot_keep
from statevar.engine.recordings import refuse_recordings
from statevar.errors import ShapeError, TraceError
from statevar.graph.callables import Function, Recipe, is_method
from statevar.state.random import fork
from statevar.transforms.device_frame import Axes, DeviceFrame, refuse_per_device
from statevar.transforms.jit import cached_when_eager
from statevar.transforms.placement import check_axes, check_spec, mesh_axes, shard
from statevar.transforms.wrapper import P, R, Transformed

__all__ = ["shard", "shard_map"]  # version 1 pickles look for `shard` here


# fmt: off
@overload
def shard_map(
    f: Callable[P, R], *, mesh: Mesh | AbstractMesh | None = ..., in_specs: PyTree = ...,
    out_specs: PyTree, axis_names: Set[Hashable] = ..., check_vma: bool = ...,
    rng_axes: Hashable | Iterable[Hashable] | None = ...,
) -> Callable[P, R]: ...
@overload
def shard_map(
    f: None = None, *, mesh: Mesh | AbstractMesh | None = ..., in_specs: PyTree = ...,
    out_specs: PyTree, axis_names: Set[Hashable] = ..., check_vma: bool = ...,
    rng_axes: Hashable | Iterable[Hashable] | None = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
# fmt: on
def shard_map(
    f: Function | None = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: PyTree = MISSING,
    out_specs: PyTree,
    axis_names: Set[Hashable] = frozenset(),
    check_vma: bool = True,
    rng_axes: Hashable | Iterable[Hashable] | None = None,
) -> Function:
    """As `jax.shard_map`. Variables enter as they are sharded, so their specs are not given.

    A write to a variable must be the same on the devices that it is replicated over. A replicated
    `RandomState` gives each device its own stream.

    Args:
        f: The function. Leave it out to get a decorator.
        mesh: By default, that of `jax.set_mesh`.
        in_specs: As in `jax.shard_map`. A module or variable is one leaf, whose spec is ignored. It
            may be left out if the mapped axes are explicit ones, or if no argument is an array.
        out_specs: As in `jax.shard_map`.
        axis_names: The mesh axes to map over. By default, all.
        check_vma: As in `jax.shard_map`. With False, writing a replicated variable is an error.
        rng_axes: The mesh axes along which devices draw different numbers. By default, all. Leave
            out an axis over which the activations are replicated, as after a `psum` over it.

    Returns:
        The function for whole arrays.

    Raises:
        ShapeError: When it is called, if a spec does not suit its argument or result.
        TraceError: If devices would write different values to a variable that they share.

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
    if in_specs is MISSING:  # it would not survive a pickle
        del options["in_specs"]
    if f is None:
        return functools.partial(shard_map, **options)
    has_self = is_method(f)
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @functools.wraps(f, updated=())
    def mapped(*args: object) -> PyTree:
        split = Split(mark_static(args, {}, is_method=has_self)[0], apart=True).check()
        return _Call(f, split, mesh, axis_names, check_vma, rng_axes).run(in_specs, out_specs)

    return Transformed(Recipe(shard_map, f, options), cached_when_eager(mapped))


class _Call:
    """One call. The body is staged to find its variables, and is then run on their blocks."""

    def __init__(
        self,
        f: Function,
        split: Split,
        mesh: Mesh | AbstractMesh | None,
        axis_names: Set[Hashable],
        check_vma: bool,
        rng_axes: Any,
    ) -> None:
        self._f, self._split = f, split
        self._mesh = mesh or jax.sharding.get_abstract_mesh()
        if self._mesh.empty:
            raise ValueError(
                "sv.shard_map needs a mesh. Pass mesh=, or call it under jax.set_mesh."
            )
        check_axes("over axis_names", tuple(axis_names), self._mesh)
        axes = tuple(axis for axis in self._mesh.axis_names if axis in (axis_names or [axis]))
        self._frame = DeviceFrame(self._mesh, axes, _rng_axes(rng_axes, axes), check_vma)
        self._on_devices = functools.partial(
            jax.shard_map, mesh=mesh, axis_names=axis_names, check_vma=check_vma
        )
        #: By the number of its leaf, the spec of each array among the arguments.
        self._in_specs: dict[int, jax.P] = {}
        #: The same for those that are written, in unwrapped NNX objects.
        self._nnx_specs: dict[int, jax.P] = {}

    def run(self, in_specs: PyTree, out_specs: PyTree) -> PyTree:
        split, frame = self._split, self._frame
        self._in_specs = self._specs_of_arguments(in_specs)
        specs, found = list(self._in_specs.values()), []

        # The body's types only exist inside a shard_map, so one is opened just to stage it.
        def discover(arrays: list[jax.Array]) -> None:
            found.append(stage(self._body, arrays, frame))

        jax.make_jaxpr(self._on_devices(discover, in_specs=(specs,), out_specs=None))(split.arrays)
        ((staged, _outer),) = found
        refuse_recordings(staged.writes, "a shard_map")
        refuse_loose_arrays(staged.blueprint.loose.values())

        read_specs = [frame.specs[cell] for cell in staged.reads]
        write_specs = [frame.specs[cell] for cell in staged.writes]
        state, outputs = self._on_devices(
            functools.partial(_on_one_device, staged, frame),
            in_specs=(read_specs, specs),
            out_specs=(write_specs, self._specs_of_results(out_specs, staged)),
        )([access.read(cell) for cell in staged.reads], split.arrays)
        commit(dict(zip(staged.writes, state, strict=True)))
        change_modes(staged.mode_changes)
        if not split.nnx_objects:
            return staged.blueprint.build(outputs)
        result, written = staged.blueprint.build(outputs)
        split.write_back(written)
        return result

    def _body(self, *arrays: jax.Array) -> PyTree:
        frame = self._frame
        given, copies = self._split.lend(arrays)
        result = values_of_outer(self._f(*given), frame.opened)
        if copies is None:
            return result
        written = copies.written("a shard_map", but=result)
        for place, value in written.items():
            spec = self._nnx_specs[place] = self._in_specs[place]
            varying = _jax.varying_axes(jax.typeof(value)) if frame.check_vma else set(frame.axes)
            if varying - _axes_in(spec):
                what = f"a different value from each device in {copies.name_of_leaf(place)}"
                raise cannot_keep(what, "a shard_map whose devices share it")
        return result, written

    def _specs_of_arguments(self, in_specs: PyTree) -> dict[int, jax.P]:
        split = self._split
        if in_specs is MISSING:
            return dict(zip(split.places, map(self._spec_in_type, split.arrays), strict=True))
        entries = entry_for_each_leaf(in_specs, split.structure, "in_specs")
        specs = {place: self._checked(entries[place], "in_specs") for place in split.places}
        for spec, array in zip(specs.values(), split.arrays, strict=True):
            check_spec("an argument", np.shape(array), spec, self._mesh)  # type: ignore[arg-type]
        return specs

    def _spec_in_type(self, array: object) -> jax.P:
        axes = self._frame.axes
        if automatic := [axis for axis in axes if axis not in self._mesh.explicit_axes]:
            raise TypeError(
                f"sv.shard_map needs in_specs for its arrays, since the mesh axis {automatic[0]!r} "
                "is not an explicit one, so their types do not say how they are split."
            )
        entries = map(mesh_axes, jax.typeof(array).sharding.spec)
        return jax.P(*[tuple(axis for axis in entry if axis in axes) or None for entry in entries])

    def _specs_of_results(self, out_specs: PyTree, staged: Staged) -> list[jax.P]:
        """JAX's own errors would describe the flat lists that it is given here."""
        given = (out_specs, self._nnx_specs) if self._split.nnx_objects else out_specs
        entries = entry_for_each_leaf(given, staged.blueprint.structure, "out_specs")
        specs = []
        for leaf, aval in zip(staged.blueprint.leaf_of, staged.out_avals, strict=True):
            spec, result = self._checked(entries[leaf], "out_specs"), f"result {leaf}"
            if len(spec) > aval.ndim:
                raise ShapeError(
                    f"out_specs has {spec} for {result}, whose shape {aval.shape} has too few "
                    "axes. Give it an axis for the devices, as with x[None]."
                )
            if varying := (_jax.varying_axes(aval) & set(self._frame.axes)) - _axes_in(spec):
                raise ShapeError(
                    f"out_specs has {spec} for {result}, so it must be the same on all devices "
                    f"along {self._frame.in_order(varying)}, but it may differ. Name those axes in "
                    "out_specs, or reduce it, as with lax.psum. If you know that it is the same, "
                    f"pass check_vma=False.{self._frame.advice_on_draws(varying)}"
                )
            specs.append(spec)
        return specs

    def _checked(self, spec: object, option: str) -> jax.P:
        if spec is None:
            return jax.P()
        if not isinstance(spec, jax.P):
            raise TypeError(f"{option} must be made of jax.P(...), but has {spec!r}.")
        check_axes(f"by {spec} in {option}", sum(map(mesh_axes, spec), ()), self._mesh)
        if unmapped := _axes_in(spec) - set(self._frame.axes):
            raise ShapeError(
                f"{option} has {spec}, but {min(unmapped, key=str)!r} is not among axis_names."
            )
        return spec


def _axes_in(spec: jax.P) -> set[Hashable]:
    return {axis for entry in spec for axis in mesh_axes(entry)}


def _rng_axes(given: Any, mapped: Axes) -> Axes:
    if given is None:
        return mapped
    named = tuple(given) if isinstance(given, Set | list | tuple) else (given,)
    if unknown := [axis for axis in named if axis not in mapped]:
        raise ShapeError(f"rng_axes has {unknown[0]!r}, but the mapped mesh axes are {mapped}.")
    return tuple(axis for axis in mapped if axis in named)


def _on_one_device(
    staged: Staged, frame: DeviceFrame, values: list[jax.Array], arrays: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    local = dict(zip(staged.reads, values, strict=True))
    #: What each replicated stream will hold if the devices draw from it.
    advanced: dict[Cell, jax.Array] = {}
    for cell in staged.reads:
        if cell in frame.streams and frame.rng_axes:
            advanced[cell], local[cell] = fork(local[cell], jax.lax.axis_index(frame.rng_axes))
        elif cell in frame.streams:  # all draw from the stream itself, so its next keys are spent
            _, advanced[cell] = fork(local[cell], jax.numpy.int32(0))
    writes, outputs = staged(local, arrays)
    for cell in frame.streams & writes.keys():
        if frame.check_vma:
            may_differ = bool(_jax.varying_axes(jax.typeof(writes[cell])))
        else:
            sources = _sources_of_write(cell, staged)
            if cell not in sources.cells:
                raise TraceError(
                    f"Cannot seed {cell} with check_vma=False. Seed it before the call."
                )
            may_differ = bool(frame.rng_axes) or sources.has_branches
        if may_differ and cell not in advanced:  # each device gave it another seed
            refuse_per_device(cell, frame.axes)
        if may_differ:
            writes[cell] = advanced[cell]
    return list(writes.values()), outputs


class _Sources(NamedTuple):
    cells: set[Cell]
    #: Whether a branch or a loop lies on the way, which devices may take differently.
    has_branches: bool


def _sources_of_write(cell: Cell, staged: Staged) -> _Sources:
    jaxpr = staged.jaxpr
    live, needed = jaxprs.needed_for(jaxpr, [jaxpr.outvars[staged.writes.index(cell)]])
    inputs = zip(staged.closure, jaxpr.invars, strict=False)
    cells = {
        item for item, var in inputs if isinstance(item, Cell) and jaxprs.identity(var) in live
    }
    return _Sources(cells, any(map(_has_branches, needed)))


def _has_branches(equation: _jax.Equation) -> bool:
    inner = (each for body in jaxprs.bodies(equation) for each in body.eqns)
    return jaxprs.primitive_name(equation) in ("cond", "while") or any(map(_has_branches, inner))
