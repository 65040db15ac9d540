"""`vmap` over arrays, over variables with a batch axis, and over stacked modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.trees import PyTree, is_stateful
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, Stored
from statevar.cells.convert import Placeholder
from statevar.cells.placing import fetched
from statevar.engine.arguments import Split, entry_for_each_leaf, mark_static
from statevar.engine.blueprint import take_apart
from statevar.engine.capture import TraceFrame, commit
from statevar.engine.lanes import (
    checked_axes,
    common_length,
    refuse_loose_arrays,
    splittable_variables,
    splitting,
    values_of_outer,
)
from statevar.engine.nnx_graphs import cannot_keep
from statevar.engine.recordings import Recording
from statevar.errors import ShapeError, StateError, TraceError
from statevar.graph.callables import Function, Recipe, is_method
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.state.random import fork
from statevar.state.variable import Variable
from statevar.transforms.wrapper import P, R, Transformed


# fmt: off
@overload
def vmap(
    fun: Callable[P, R], in_axes: PyTree = ..., out_axes: PyTree = ...,
    axis_name: Hashable | None = ..., axis_size: int | None = ...,
    spmd_axis_name: Hashable | None = ..., sum_match: bool = ..., *, mapped: Target | None = ...,
) -> Callable[P, R]: ...
@overload
def vmap(
    fun: None = None, in_axes: PyTree = ..., out_axes: PyTree = ...,
    axis_name: Hashable | None = ..., axis_size: int | None = ...,
    spmd_axis_name: Hashable | None = ..., sum_match: bool = ..., *, mapped: Target | None = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
# fmt: on
def vmap(
    fun: Function | None = None,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    sum_match: bool = False,
    *,
    mapped: Target | None = None,
) -> Function:
    """Vectorise a function that reads and writes variables over a batch of examples.

    Variables that are not mapped are shared, and a write to one must be the same for all examples.
    A shared `RandomState` gives each example its own stream. A module that is made inside and
    returned comes back stacked.

    Args:
        fun: The function. Leave it out to get a decorator.
        in_axes: As in `jax.vmap`. A module or variable among the arguments is one leaf, and all its
            variables are mapped over exactly the axis given. Of a method, `self` is argument 0.
        out_axes: Where the batch axis goes in each result.
        axis_name: A name for the batch axis, for collectives such as `lax.pmean`.
        axis_size: The number of examples, which is needed if nothing is mapped.
        spmd_axis_name: As in `jax.vmap`.
        sum_match: As in `jax.vmap`: an output with None in `out_axes` is summed over the examples.
            Writes to variables are never summed.
        mapped: Further variables to map, such as those that `fun` closes over. They are mapped over
            their batch axis, or over axis 0 if none of them has one.

    Returns:
        The function for a whole batch.

    Raises:
        TraceError: When the result is called, if examples write different values to a shared
            variable.
        ShapeError: If a variable cannot be mapped over the axis given.

    Examples:
        >>> hidden = sv.Variable((3,))
        >>> def step(x):
        ...     hidden.value += x
        >>> sv.vmap(step, mapped=hidden)(jnp.array([1.0, 2.0, 3.0]))
        >>> print(hidden.value)
        [1. 2. 3.]
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    if not sum_match:  # model files store the options, and earlier releases lack this one
        del options["sum_match"]
    if fun is None:
        return functools.partial(vmap, **options)
    has_self = is_method(fun)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def run(*args: object, **kwargs: object) -> PyTree:
        split = Split(mark_static(args, kwargs, is_method=has_self), apart=True)
        # As in JAX, keyword arguments are mapped over axis 0.
        leaf_axes = entry_for_each_leaf((in_axes, 0), split.structure, "in_axes")
        with splitting(_mapped_variables(mapped, split.leaves, leaf_axes)) as cell_axes:
            return _Call(fun, split, leaf_axes, cell_axes, out_axes).run(
                axis_size,
                mapped,
                axis_name=axis_name,
                spmd_axis_name=spmd_axis_name,
                sum_match=sum_match,
            )

    return Transformed(Recipe(vmap, fun, options), run)


class _Call:
    """One call. JAX maps the lane's index, the mapped variables and then the mapped arguments."""

    def __init__(
        self,
        fun: Function,
        split: Split,
        leaf_axes: list[int | None],
        cell_axes: dict[Cell, int],
        out_axes: PyTree,
    ) -> None:
        self._fun, self._split, self._out_axes = fun, split, out_axes
        self._leaf_axes = leaf_axes
        self._frame = _LaneFrame()
        #: The axis of each cell that is mapped, and of each such array by its number.
        self._cell_axes = cell_axes
        self._array_axes: dict[int, int] = {}
        for number, place in enumerate(split.places):
            if (axis := leaf_axes[place]) is not None:
                self._array_axes[number] = axis

    def run(self, axis_size: int | None, mapped: Target | None, **options: Any) -> PyTree:
        inputs = [access.read(cell) for cell in self._cell_axes]
        inputs += [self._split.arrays[number] for number in self._array_axes]
        axes = [*self._cell_axes.values(), *self._array_axes.values()]
        names = [*self._cell_axes, *["an argument"] * len(self._array_axes)]
        lengths = list(zip(names, map(_length, inputs, axes), strict=True))
        if axis_size is not None:
            lengths.append(("axis_size", axis_size))
        indices = _lane_indices(
            common_length(lengths, "vmap", [*self._split.leaves, mapped]), inputs, axes
        )

        # Which results there are is only known inside, too late to give JAX an axis for each. So
        # they come back in two lists, one stacked along axis 0 and one shared.
        stacked, shared = jax.vmap(self._lane, (0, axes), (0, None), **options)(indices, inputs)
        results = []
        for each, same, axis in zip(stacked, shared, self._result_axes, strict=True):
            results.append(same if axis is None else jnp.moveaxis(each, 0, axis) if axis else each)
        count = len(self._written)
        commit(dict(zip(self._written, results, strict=False)))
        self._split.write_back(dict(zip(self._nnx_written, results[count:], strict=False)))
        count += len(self._nnx_written)
        return self._blueprint.build(results[count:], self._result_axes[count:])

    def _lane(self, index: jax.Array, inputs: list[jax.Array]) -> tuple[PyTree, PyTree]:
        arrays = list(self._split.arrays)
        for number, array in zip(self._array_axes, inputs[len(self._cell_axes) :], strict=True):
            arrays[number] = array
        with self._frame as frame:
            frame.lane = index
            for (cell, axis), value in zip(self._cell_axes.items(), inputs, strict=False):
                frame.substitute(cell, value, access.typed(cell).layout.without_axis(axis))
            (args, kwargs), copies = self._split.lend(arrays)
            result = values_of_outer(self._fun(*args, **kwargs), frame.opened)
            nnx_writes = {} if copies is None else copies.written("a vmap", but=result)
            for place, value in nnx_writes.items():
                is_shared = self._leaf_axes[place] is None
                if copies and is_shared and _jax.differs_by_lane(value, frame.trace):
                    what = f"a different value for each example in {copies.name_of_leaf(place)}"
                    raise cannot_keep(what, "a vmap whose examples share it")
            outputs, self._blueprint, self._outer = take_apart(result, frame.opened)
            writes, loose = frame.writes(), self._blueprint.loose
            differing = [i for i in loose if _jax.differs_by_lane(outputs[i], frame.trace)]
            refuse_loose_arrays(loose[i] for i in differing)

        self._written, self._nnx_written = list(writes), list(nnx_writes)
        self._result_axes = [
            cell.stack_lanes() if isinstance(cell, Recording) else self._cell_axes.get(cell)
            for cell in writes
        ]
        self._result_axes += [self._leaf_axes[place] for place in nnx_writes]
        leaf_axes = entry_for_each_leaf(self._out_axes, self._blueprint.structure, "out_axes")
        for number, leaf in enumerate(self._blueprint.leaf_of):
            self._result_axes.append(None if number in loose else leaf_axes[leaf])
        results = *writes.values(), *nnx_writes.values(), *outputs
        pairs = list(zip(results, self._result_axes, strict=True))
        stacked = [None if axis is None else array for array, axis in pairs]
        shared = [array if axis is None else None for array, axis in pairs]
        return stacked, shared


def _lane_indices(length: int, arrays: list[jax.Array], axes: list[int]) -> Any:
    """With explicit mesh axes, JAX wants every mapped input sharded alike along the lanes."""
    for array, axis in zip(arrays, axes, strict=True):
        if isinstance(array, jax.Array):
            sharding = jax.typeof(array).sharding
            if sharding.spec[axis] is not None:
                on_mesh: Any = sharding if isinstance(array, _jax.Tracer) else array.sharding
                spec = on_mesh.update(spec=jax.P(sharding.spec[axis]))
                return jax.sharding.reshard(jnp.arange(length, dtype=np.uint32), spec)
    return (jnp if jax.export.is_symbolic_dim(length) else np).arange(length, dtype=np.uint32)


def _length(array: jax.Array, axis: int) -> int:
    shape = np.shape(array)
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"Cannot map an argument of shape {shape} over axis {axis}. Give it None in in_axes, "
            "and pass it by position: keywords are always mapped."
        )
    return shape[axis]


def _mapped_variables(
    mapped: Target | None, leaves: list[object], leaf_axes: list[int | None]
) -> dict[Variable, list[int]]:
    """For each variable that `mapped=` or `in_axes` maps, the axis of each of its arrays."""
    axes = {} if mapped is None else _batch_axes(mapped)
    by_argument: list[tuple[Variable, int]] = []
    shared_targets = []
    for leaf, axis in zip(leaves, leaf_axes, strict=True):
        if is_stateful(leaf) and axis is None:
            shared_targets.append(leaf)
        elif is_stateful(leaf) and axis is not None:
            by_argument += [(variable, axis) for variable in splittable_variables(leaf)]

    if only_by_argument := {variable for variable, _ in by_argument} - axes.keys():
        for variable in variables(shared_targets).values():
            if variable in only_by_argument:
                raise StateError(
                    f"in_axes both maps and shares {variable._subject}. Pass its .value to map a "
                    "copy, or name it in mapped= to map it everywhere."
                )
    for variable, axis in by_argument:
        counted = checked_axes(variable, axis)
        if axes.setdefault(variable, counted) != counted:
            raise StateError(
                f"Cannot map {variable._subject} over both axis {axes[variable][0]} and axis "
                f"{axis}."
            )
    return axes


def _batch_axes(mapped: Target) -> dict[Variable, list[int]]:
    members = splittable_variables(mapped)
    having = [variable for variable in members if variable.batch_axis is not None]
    lacking = [variable for variable in members if variable.batch_axis is None]
    if having and lacking:
        raise StateError(
            f"mapped= mixes variables with a batch axis, such as {having[0]._subject}, and "
            f"without, such as {lacking[0]._subject}. Select one kind, as in "
            "sv.variables(model, lambda path, v: v.batch_axis is not None)."
        )
    axes = {variable: checked_axes(variable, 0) for variable in lacking}
    for variable in having:
        _, cells = variable._in_effect()
        axes[variable] = [access.typed(cell).layout.batch_axis or 0 for cell in cells]
    return axes


class _Shared(Binding):
    """A variable of which all lanes see the same value."""

    __slots__ = ("trace",)
    trace: _jax.Trace

    def check_write(self, cell: Cell, value: Stored) -> None:
        if _jax.differs_by_lane(value, self.trace):
            raise TraceError(
                f"Cannot write a different value for each example of a vmap to {cell}, which they "
                "all share. Give it an axis for the examples and pass it as mapped=, or reduce the "
                "value first, as with lax.pmean(x, axis_name)."
            )


class _LaneFrame(TraceFrame):
    """Mapped variables are substituted before the function runs, so any other is shared."""

    def __init__(self) -> None:
        super().__init__()
        self.lane: Any = None
        self._mesh = jax.sharding.get_abstract_mesh()
        #: What each unmapped random stream will hold if the lanes draw from it.
        self._advanced: dict[Cell, jax.Array] = {}

    def admit(self, cell: Cell, outer: Binding) -> Binding:
        if isinstance(cell, Recording):
            return super().admit(cell, outer)
        value = outer.shared()
        if cell.is_stream and not isinstance(value, Placeholder):
            # The first draw may come from a deeper trace, such as that of a `shard_map`.
            with _jax.under_trace(self.trace), jax.sharding.use_abstract_mesh(self._mesh):
                self._advanced[cell], own = fork(fetched(value), self.lane)
            return Binding(own, jax.typeof(own), outer.layout, outer.stale)
        binding = _Shared(value, outer.aval, outer.layout, outer.stale)
        binding.trace = self.trace
        return binding

    def writes(self) -> dict[Cell, Stored]:
        writes = super().writes()
        for cell, advanced in self._advanced.items():
            # A stream that every lane seeded alike keeps that seed.
            if _jax.differs_by_lane(writes.get(cell), self.trace):
                writes[cell] = advanced
        return writes

    def __exit__(self, *exc_info: object) -> None:
        self.lane, self._advanced = None, {}
        super().__exit__(*exc_info)
