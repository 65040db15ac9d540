"""The one engine: run a function once, and learn which variables it reads and writes.

`TraceFrame` is enough for transforms that run the function at each call (`grad`, `vmap`). `stage`
adds a jaxpr, for those that need the function as a pure one (`jit`, loops, branches, `remat`).
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from statevar import _jax
from statevar.core import access
from statevar.core.cell import Binding, Cell, Layout
from statevar.core.frames import Frame, current_trace, peek
from statevar.core.watch import MEMBERS, changed_in_trace
from statevar.errors import TraceError
from statevar.graph.blueprint import Blueprint, take_apart
from statevar.transforms.guards import Observation
from statevar.transforms.snapshots import content_ids, plain_containers, record

caching = contextvars.ContextVar("caching", default=True)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Within this, every transform runs the Python body of its function."""
    token = caching.set(False)
    try:
        yield
    finally:
        caching.reset(token)


class TraceFrame(Frame):
    """The frame of a function that runs under a JAX trace of its own."""

    traces = True

    def __init__(self) -> None:
        super().__init__()
        self.observations: dict[tuple[int, str], Observation] = {}
        #: The objects that the observations name by id.
        self.held: list[Any] = []
        self._originals: dict[int, tuple[str, Any, Any]] = {}

    def observe(self, owner: Any, what: str) -> None:
        life = owner._life
        is_local = life.born > self.opened and life.home is not None
        if is_local or (id(owner), what) in self.observations:
            return
        life.watched.add(what)
        self.observations[id(owner), what] = owner, what, record(owner, what, self.held)
        for (name, *_), container in plain_containers(owner, what) if what != MEMBERS else ():
            subject = f"the {type(container).__name__} in {type(owner).__name__}.{name}"
            self._originals.setdefault(id(container), (subject, container, copy.copy(container)))

    def __exit__(self, *exc_info: Any) -> None:
        super().__exit__()
        changed = self._undo_changes()
        if changed and exc_info[0] is None:
            raise changed_in_trace(changed)

    def _undo_changes(self) -> str | None:
        """Plain containers cannot refuse a change, so it is found and undone afterwards."""
        changed = None
        for subject, container, original in self._originals.values():
            if content_ids(container) != content_ids(original) and not (
                isinstance(container, set) and container == original
            ):
                changed = subject
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(original)
        self._originals = {}
        return changed

    def substitute(self, cell: Cell, value: Any, layout: Layout | None = None) -> None:
        """Give `cell` another value here, without that counting as a write."""
        layout = peek(cell, self.parent).layout if layout is None else layout
        self.bindings[cell] = Binding(value, value.aval, layout)


class StagingFrame(TraceFrame):
    """Gives each variable a slot: a tracer of a throwaway trace just outside the function's.

    The function's own trace then lists the slots among its constants, where identity finds them.
    """

    def __init__(self, commits: bool = True) -> None:
        super().__init__()
        self.commits = commits
        self.slot_trace: _jax.Trace = None
        self.slots: dict[Cell, Any] = {}
        #: The type and layout of every outer variable that was looked at, even if only for that.
        self.types: dict[Cell, tuple[_jax.Aval, Layout]] = {}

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
        return Binding(self.new_slot(cell, outer.aval), outer.aval, outer.layout)

    def new_slot(self, cell: Cell, aval: _jax.Aval) -> Any:
        try:
            self.slots[cell] = _jax.new_slot(self.slot_trace, aval)
        except NotImplementedError:  # JAX tried to evaluate the slot
            raise TraceError(
                f"The value of {cell} is not known while tracing. Read it outside "
                "jax.ensure_compile_time_eval(), or make it a plain attribute of a module."
            ) from None
        return self.slots[cell]

    def peek(self, cell: Cell) -> Binding | None:
        binding = self.bindings.get(cell)
        is_local = cell.born > self.opened and cell.home is not None
        if binding is None and not is_local and cell not in self.types:
            outer = peek(cell, self.parent)
            self.types[cell] = outer.aval, outer.layout
        return binding

    def writes(self) -> dict[Cell, Any]:
        return {c: value for c, value in super().writes().items() if value is not self.slots.get(c)}


@dataclasses.dataclass(eq=False)
class Staged:
    """A function as a jaxpr from `(*closure, *arguments)` to `(*written values, *outputs)`."""

    jaxpr: _jax.Jaxpr
    #: The jaxpr's leading inputs: a cell for a variable that is read, or else a constant.
    closure: list[Any]
    writes: list[Cell]
    #: Every variable that was read or written, whether or not its value mattered.
    touched: list[Cell]
    blueprint: Blueprint

    def __post_init__(self) -> None:
        self.reads = [item for item in self.closure if isinstance(item, Cell)]
        avals = [var.aval for var in self.jaxpr.outvars]
        self.write_avals, self.out_avals = avals[: len(self.writes)], avals[len(self.writes) :]

    def __call__(
        self, values: Mapping[Cell, Any], arguments: Sequence[Any]
    ) -> tuple[dict[Cell, Any], list[Any]]:
        """The written values and the output arrays, given values for the cells that are read."""
        closure = [values[item] if isinstance(item, Cell) else item for item in self.closure]
        results = _jax.eval_jaxpr(self.jaxpr, *closure, *arguments)
        return dict(zip(self.writes, results, strict=False)), results[len(self.writes) :]

    def on_lists(self, values: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
        """The same on lists, which are pytrees, in the order of `reads` and `writes`."""
        writes, outputs = self(dict(zip(self.reads, values, strict=True)), arguments)
        return list(writes.values()), outputs


def stage(
    fn: Callable[..., Any], arguments: Sequence[Any], frame: StagingFrame | None = None
) -> tuple[Staged, list[Any]]:
    """Trace `fn(*arguments)`, which are arrays or their types. No variable changes.

    Also returns the outer modules and variables in the result, which `Staged` holds only weakly.
    """
    frame = frame or StagingFrame()
    found: dict[str, Any] = {}

    def body(*tracers: Any) -> list[Any]:
        with frame:
            arrays, found["blueprint"], found["outer"] = take_apart(fn(*tracers), frame.opened)
            writes = frame.writes()
            found["writes"], found["touched"] = list(writes), list(frame.bindings)
        return [*writes.values(), *arrays]

    name = getattr(fn, "__name__", "function")

    def with_slots() -> None:
        frame.slot_trace = current_trace()
        try:
            # JAX caches the slots for as long as the traced function lives, so it gets a new one.
            closed = jax.make_jaxpr(_named(body, name))(*arguments)
            cells = {id(slot): cell for cell, slot in frame.slots.items()}
            found["closure"] = [cells.get(id(const), const) for const in closed.consts]
            found["jaxpr"] = _jax.open_jaxpr(closed)
        finally:
            frame.slot_trace, frame.slots = None, {}

    jax.make_jaxpr(_named(with_slots, name))()
    outer = found.pop("outer")
    return Staged(**found), outer


def _named(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """JAX names the traced function in its errors."""

    def call(*args: Any) -> Any:
        return fn(*args)

    call.__name__ = call.__qualname__ = name
    return call


def read_all(cells: Sequence[Cell]) -> dict[Cell, Any]:
    return {cell: access.read(cell) for cell in cells}


def commit(writes: Mapping[Cell, Any]) -> None:
    """Store what a transform wrote. It was checked at the line that wrote it."""
    access.write_all(writes, writes.values(), check=False)


def with_type_of(value: Any, aval: _jax.Aval) -> Any:
    """`value` sharded as `aval` says, since JAX counts that as part of a carry's type."""
    own = jax.typeof(value)
    missing = _jax.varying_axes(aval) - _jax.varying_axes(own)
    if missing:
        value = jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying")
    if own.sharding.spec != aval.sharding.spec and aval.sharding.mesh.explicit_axes:
        value = jax.sharding.reshard(value, aval.sharding)
    return value
