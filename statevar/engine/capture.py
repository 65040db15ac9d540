"""The one engine: run a function once, and learn which variables it reads and writes.

`TraceFrame` is enough for transforms that run the function at each call (`grad`, `vmap`). `stage`
adds a jaxpr, for those that need the function as a pure one (`jit`, loops, branches, `remat`).
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from statevar import _jax
from statevar._jax.jaxprs import with_tracers_lifted
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, Layout
from statevar.cells.frames import current_trace, peek
from statevar.cells.placing import fetched
from statevar.engine.blueprint import Blueprint, TakenApart, take_apart
from statevar.engine.changes import ModeChange, UndoingFrame
from statevar.engine.nnx_graphs import Copies
from statevar.errors import TraceError
from statevar.graph.callables import Function, function_name
from statevar.guards import is_compared_array

caching = contextvars.ContextVar("caching", default=True)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Within this, every transform runs the Python body of its function."""
    token = caching.set(False)
    try:
        yield
    finally:
        caching.reset(token)


class TraceFrame(UndoingFrame):
    """The frame of a function that runs under a JAX trace of its own.

    Attributes:
        copies: What the function got in place of unwrapped NNX objects, if all that it does to
            them is to come back with its result.
    """

    has_own_trace = True
    copies: Copies | None = None

    def take_apart(self, result: PyTree) -> TakenApart:
        """The function's result and what it changed. This may assign variables."""
        return take_apart(result, self.opened, self.copies, self.accept_additions(result))

    def __exit__(self, *exc_info: object) -> None:
        self.copies = None
        super().__exit__(*exc_info)

    def substitute(self, cell: Cell, value: jax.Array, layout: Layout | None = None) -> None:
        """Give `cell` another value here, without that counting as a write."""
        layout = peek(cell, self.parent).layout if layout is None else layout
        self.bindings[cell] = Binding(value, jax.typeof(value), layout)


class StagingFrame(TraceFrame):
    """Gives each variable a slot: a tracer of a throwaway trace just outside the function's.

    JAX wants a function's inputs before it runs, but we only learn of a variable when it is
    touched. A tracer of an outer trace may turn up at any time, though. The function's own trace
    lists it among its constants, where identity finds it, and it is made an input afterwards.

    Attributes:
        types: The type and layout of every outer variable that was looked at, if only for that.
        overwritten: Those with a batch axis that were assigned before anything looked at them.
            The trace does not depend on the length that this axis had.
        in_place: Where each `TrainVar` was first changed by an operator, for a gradient around it.
        has_slots_in_rules: Whether a derivative rule has closed over a slot.
    """

    runs_at_each_call = False
    has_slots_in_rules = False

    def __init__(self, commits: bool = True, may_add: bool = False) -> None:
        super().__init__()
        self.commits, self.may_add = commits, may_add
        self.slot_trace: _jax.Trace = None
        self.slots: dict[Cell, jax.Array] = {}
        self.types: dict[Cell, tuple[_jax.Aval, Layout]] = {}
        self.overwritten: set[Cell] = set()
        self.in_place: dict[Cell, str] = {}

    def observe_in_place(self, cell: Cell, site: str) -> None:
        if not self.is_local(cell.born, cell.home):
            self.in_place.setdefault(cell, site)

    def bind(self, cell: Cell, writing: bool) -> Binding:
        is_first_touch = cell not in self.types
        binding = super().bind(cell, writing)
        if writing and is_first_touch and binding.layout.batch_axis is not None:
            self.overwritten.add(cell)
        elif not writing and not binding.written:
            self.overwritten.discard(cell)
        return binding

    def outer_binding(self, cell: Cell, writing: bool) -> Binding:
        if not self.commits:  # no value will be fetched, so it cannot be a stale one
            return peek(cell, self.parent)
        return super().outer_binding(cell, writing)

    def admit(self, cell: Cell, outer: Binding) -> Binding:
        if outer.aval is None:
            outer.value.array(cell)  # raises, saying what the variable holds instead
        self.types[cell] = outer.aval, outer.layout
        return self.slot_binding(cell, outer)

    def slot_binding(self, cell: Cell, outer: Binding) -> Binding:
        """Loops and `shard_map` override this, to give the function one part of a variable."""
        return Binding(self.new_slot(cell, outer.aval), outer.aval, outer.layout)

    def new_slot(self, cell: Cell, aval: _jax.Aval) -> jax.Array:
        try:
            self.slots[cell] = _jax.new_slot(self.slot_trace, aval)
        except NotImplementedError:  # JAX tried to evaluate the slot
            raise TraceError(
                f"The value of {cell} is not known while tracing. Read it outside "
                "jax.ensure_compile_time_eval(). A cached_property that computes from a variable "
                "must become a plain property."
            ) from None
        return self.slots[cell]

    def peek(self, cell: Cell) -> Binding | None:
        binding = self.bindings.get(cell)
        if binding is None and not self.is_local(cell.born, cell.home) and cell not in self.types:
            outer = peek(cell, self.parent)
            self.types[cell] = outer.aval, outer.layout
        if binding is not None and not binding.written:
            self.overwritten.discard(cell)
        return binding

    def writes(self) -> dict[Cell, jax.Array]:
        """A variable that ends with the value it came in with does not count."""
        written = super().writes().items()
        return {cell: value for cell, value in written if value is not self.slots.get(cell)}


@dataclasses.dataclass(eq=False)
class Staged:
    """A function as a jaxpr from `(*closure, *arguments)` to `(*written values, *outputs)`.

    Attributes:
        closure: The jaxpr's leading inputs: a cell for a variable that is read, or a constant.
        writes: The variables whose new values are the jaxpr's leading outputs.
        touched: Every variable that was read or written, whether or not its value mattered.
        blueprint: Makes the function's result from the other outputs.
        mode_changes: What the function's calls of `train` and `eval` come to.
    """

    jaxpr: _jax.Jaxpr
    closure: list[Cell | jax.typing.ArrayLike]
    writes: list[Cell]
    touched: list[Cell]
    blueprint: Blueprint
    mode_changes: list[ModeChange]

    def __post_init__(self) -> None:
        self.reads = [item for item in self.closure if isinstance(item, Cell)]
        avals: list[Any] = [var.aval for var in self.jaxpr.outvars]
        self.write_avals: list[_jax.Aval] = avals[: len(self.writes)]
        self.out_avals: list[_jax.Aval] = avals[len(self.writes) :]

    def result_shapes(self, adds: bool = False) -> PyTree:
        """The function's result, with a `jax.ShapeDtypeStruct` for each array.

        With `adds`, the variables that it added are put on their modules, as abstract ones.
        """
        return self.blueprint.build([_struct(aval) for aval in self.out_avals], adds=adds)

    def closure_given(self, values: Mapping[Cell, jax.Array]) -> list[jax.typing.ArrayLike]:
        return [values[item] if isinstance(item, Cell) else item for item in self.closure]

    def separate(
        self, results: Sequence[jax.Array]
    ) -> tuple[dict[Cell, jax.Array], list[jax.Array]]:
        """The jaxpr's results as the written values and the output arrays."""
        return dict(zip(self.writes, results, strict=False)), list(results[len(self.writes) :])

    def __call__(
        self, values: Mapping[Cell, jax.Array], arguments: Sequence[object]
    ) -> tuple[dict[Cell, jax.Array], list[jax.Array]]:
        """The written values and the output arrays, given values for the cells that are read."""
        return self.separate(_jax.eval_jaxpr(self.jaxpr, *self.closure_given(values), *arguments))

    def on_lists(
        self, values: Sequence[jax.Array], arguments: Sequence[object]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The same on lists, which are pytrees, in the order of `reads` and `writes`."""
        writes, outputs = self(dict(zip(self.reads, values, strict=True)), arguments)
        return list(writes.values()), outputs


def _struct(aval: _jax.Aval) -> jax.ShapeDtypeStruct:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def stage(
    fn: Function, arguments: Sequence[object], frame: StagingFrame | None = None
) -> tuple[Staged, list[object]]:
    """Trace `fn(*arguments)`, which are arrays or their types. No variable changes.

    Also returns the outer modules and variables in the result, which `Staged` holds only weakly.
    """
    frame = frame or StagingFrame()
    name = function_name(fn)
    # Only arrays can be returned through JAX, so the two inner functions leave the rest here.
    found: dict[str, Any] = {}

    def body(*tracers: jax.Array) -> list[jax.Array]:
        with _jax.released_on_error(), frame:
            arrays, found["blueprint"], found["outer"] = frame.take_apart(fn(*tracers))
            writes = frame.writes()
            found["writes"], found["touched"] = list(writes), list(frame.bindings)
        return [*writes.values(), *arrays]

    def with_slots() -> None:
        frame.slot_trace = current_trace()
        try:
            # JAX caches the slots for as long as the traced function lives, so it gets a new one.
            closed = jax.make_jaxpr(named(body, name))(*arguments)
            cells = {id(slot): cell for cell, slot in frame.slots.items()}
            found["jaxpr"], consts = _jax.open_jaxpr(closed), _jax.constants(closed)
            if frame.has_slots_in_rules:
                found["jaxpr"], consts = with_tracers_lifted(closed)
            found["closure"] = [cells.get(id(const)) or _kept(const) for const in consts]
        finally:
            frame.slot_trace, frame.slots = None, {}

    with _jax.own_caches():
        jax.make_jaxpr(named(with_slots, name))()
    outer = found.pop("outer")
    return Staged(**found, mode_changes=frame.mode_changes), outer


def _kept(constant: object) -> object:
    """Guards compare a small NumPy array by content, so the trace must keep that content."""
    return copy.copy(constant) if is_compared_array(constant) else _jax.detached(constant)


def named(fn: Function, name: str) -> Function:
    """`fn` under the name that JAX should show for it in errors and profiles."""

    def call(*args: object, **kwargs: object) -> object:
        return fn(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call


def read_all(cells: Iterable[Cell]) -> dict[Cell, jax.Array]:
    """The values as a staged function takes them. It fetches those on the host for itself."""
    return {cell: access.read_stored(cell) for cell in cells}


def commit(writes: Mapping[Cell, jax.Array]) -> None:
    """Store what a transform wrote. It was checked at the line that wrote it."""
    access.write_all(writes, writes.values(), check=False)


def chosen_by(selector: jax.Array, values: Iterable[jax.Array]) -> list[jax.Array]:
    """In a `shard_map`, what a branch or a loop gives differs between devices if its test does.

    JAX's types do not say so, and a replicated variable would then drift apart unnoticed.
    """
    axes = _jax.varying_axes(jax.typeof(selector))
    return [_varying_along(axes, value) for value in values] if axes else list(values)


def _varying_along(axes: frozenset[Hashable], value: jax.Array) -> jax.Array:
    missing = axes - _jax.varying_axes(jax.typeof(value))
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying") if missing else value


def with_type_of(value: jax.Array, aval: _jax.Aval) -> jax.Array:
    """`value` sharded as `aval` says, since JAX counts that as part of a carry's type."""
    own = jax.typeof(value)
    value = _varying_along(_jax.varying_axes(aval), value)
    if own.sharding.spec != aval.sharding.spec and aval.sharding.mesh.explicit_axes:
        value = jax.sharding.reshard(value, aval.sharding)
    if own.memory_space != aval.memory_space:
        value = fetched(value)
    return value
