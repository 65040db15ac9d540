"""Frames hold the values that variables have inside a stack or a transform.

A variable never holds a tracer of a trace that it outlives: reads and writes go to the innermost
open frame, which fetches what it lacks from the frames around it. Closing a frame drops its
values, and a transform then commits the ones that were written.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple, Self

from statevar import _jax
from statevar._util.signals import handler_codes, in_handler, running_handler
from statevar.cells import plain_jax
from statevar.cells.cell import Binding, Cell, Stored
from statevar.cells.plain_jax import IfCached, OpenToJax
from statevar.cells.watch_state import HasWatchState, Reading, next_serial
from statevar.errors import TraceError

innermost: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)


def _who_runs(handlers: frozenset[int]) -> tuple[object, ...]:
    """The thread, the task, and the one of these signal handlers that has interrupted them."""
    task = None
    asyncio = sys.modules.get("asyncio")  # slow to import, and with no import there is no task
    if asyncio is not None and asyncio._get_running_loop() is not None:
        task = asyncio.current_task()
    return threading.get_ident(), task, running_handler(handlers) if handlers else None


def current_frame() -> Frame | None:
    frame = innermost.get()
    # Other code may have inherited the context of the code that opened the frame.
    if frame is None or frame.opener != _who_runs(frame.handlers):
        return None
    return frame


def open_frames() -> Iterator[Frame]:
    """From the innermost outward."""
    frame = current_frame()
    while frame is not None:
        yield frame
        frame = frame.parent


def note_in_place(cell: Cell, site: str) -> None:
    for frame in open_frames():
        frame.observe_in_place(cell, site)


def current_trace() -> _jax.Trace:
    """While JAX runs a primitive it has no current trace, and a callback there is eager code."""
    return _jax.current_trace() or _jax.EAGER


class Frame:
    """Made where a transform is called, and entered where the user's function runs.

    Attributes:
        parent: The frame around it.
        outer_trace: The JAX trace where it was made.
        trace: The JAX trace where it was entered.
        is_staged: Whether it or a frame around it is staging, so that we control JAX's caches.
        opened: When it was made, as a serial. A cell that was born later was made inside.
        handlers: The code of the signal handlers to which it is closed, as it is to other threads.
    """

    #: Whether the frame has a JAX trace of its own. Variables made under it are then its locals.
    has_own_trace = False
    #: Whether its writes are committed when it closes.
    commits = True
    #: Whether a user opened it, as a `VariableStack`.
    is_stack = False
    #: Whether the function may set attributes of older modules, since the frame puts them back.
    undoes_changes = False
    #: Whether it may add variables and modules to them for good, as a lazy layer does.
    may_add = False
    #: False if the function is traced, and that trace is run in its place.
    runs_at_each_call = True
    #: Set if plain JAX may trace a model through this frame.
    open_to_jax: OpenToJax | None = None
    #: For a derivative, what each `as_function` has read within it, by the function and the cell.
    remembered: dict[tuple[object, Cell], Binding | None] | None = None

    def __init__(self) -> None:
        _jax.check_assumptions()
        self.parent = current_frame()
        self.outer_trace = current_trace()
        self.is_under_plain_jax = under_plain_jax()
        self.is_staged: bool = not self.runs_at_each_call or bool(
            self.parent and self.parent.is_staged
        )
        self.trace: _jax.Trace = None
        self.opened = next_serial()
        self.opener: tuple[object, ...] | None = None
        self.handlers: frozenset[int] = frozenset()
        self.bindings: dict[Cell, Binding] = {}

    def __enter__(self) -> Self:
        self.trace = current_trace()
        self._previous = innermost.get()
        if not self.is_stack:
            self.handlers = handler_codes()
        elif self.parent is not None:  # a stack in eager code is open to handlers
            self.handlers = self.parent.handlers
        self.opener = _who_runs(self.handlers)
        self._until_exit = contextlib.ExitStack()
        innermost.set(self)
        _jax.forget_values()
        if plain_jax.baked_cells:  # a variable may have another value in here than JAX has
            self._until_exit.enter_context(_jax.other_caches())
        return self

    def __exit__(self, *exc_info: object) -> None:
        innermost.set(self._previous)
        _jax.forget_values()
        # The frame may outlive its trace, and JAX would report what it holds as leaked.
        self.opener = self.trace = self.outer_trace = self.parent = self._previous = None
        self.bindings = {}
        self._until_exit.close()

    def takes(self, cell: Cell) -> bool:
        """Whether reads and writes of `cell` stop at this frame."""
        return True

    def bind(self, cell: Cell, writing: bool) -> Binding:
        """This frame's binding of `cell`, made at the first touch."""
        binding = self.bindings.get(cell)
        will_commit = writing and self.commits
        if binding is None or (will_commit and not binding.written):
            # Going outward first makes a write that cannot be committed fail at its own line.
            outer = self.outer_binding(cell, will_commit)
            if binding is None:
                binding = self.bindings[cell] = self.admit(cell, outer)
        return binding

    def outer_binding(self, cell: Cell, writing: bool) -> Binding:
        return resolve(cell, writing, self.parent, self.outer_trace)

    def admit(self, cell: Cell, outer: Binding) -> Binding:
        """The binding that `cell` starts with here, given the one that it has outside."""
        return Binding(outer.shared(), outer.aval, outer.layout, outer.stale)

    def bind_unread(self, cell: Cell) -> None:
        """Bind a cell that is about to be assigned here, without fetching its old value."""
        outer = peek(cell, self.parent)
        self.bindings[cell] = Binding(None, outer.aval, outer.layout)

    def peek(self, cell: Cell) -> Binding | None:
        """The binding that decides the cell's type here, or None to ask further out."""
        return self.bindings.get(cell)

    def observe(self, owner: HasWatchState, what: str, reading: Reading) -> None:
        """The function read part of a module or container."""

    def observe_in_place(self, cell: Cell, site: str) -> None:
        """The function ran `name += ...` on a `TrainVar`, perhaps taking it for an array."""

    def before_assignment(self, owner: HasWatchState, name: str) -> None:
        """The function is about to set or delete an attribute. Only with `undoes_changes`."""

    def before_change(self, container: HasWatchState) -> None:
        """The function is about to change a `VarList` or a `VarDict`. Only with `may_add`."""

    def has_set(self, owner: HasWatchState, what: str) -> bool:
        return False

    def writes(self) -> dict[Cell, Stored]:
        return {cell: binding.value for cell, binding in self.bindings.items() if binding.written}


class RuleBarrier(Frame):
    """Open while JAX differentiates. What runs directly under it is a derivative rule.

    The user's function runs in a frame of its own, whose parent is the frame around this one. A
    `custom_vjp`'s backward rule runs after that has closed, so it meets the barrier.
    """

    def __init__(self, remembered: dict[tuple[object, Cell], Binding | None]) -> None:
        super().__init__()
        self.remembered = remembered

    def takes(self, cell: Cell) -> bool:
        return cell.born < self.opened

    def bind(self, cell: Cell, writing: bool) -> Binding:
        return _out_of_reach(cell, writing)


class _Route(NamedTuple):
    """The way from the running code to where a value is kept."""

    #: The frame that has the value, or None if the cell itself has it.
    keeper: Frame | None
    #: The traces of the plain JAX transforms on the way, of which statevar knows nothing.
    crossed: list[_jax.Trace]


def resolve(
    cell: Cell,
    writing: bool,
    frame: Frame | None,
    trace: _jax.Trace,
    if_cached: IfCached = IfCached.REFUSE,
) -> Binding:
    """The binding that code running in `frame` under `trace` reads or writes.

    Args:
        cell: What is read or written.
        writing: Whether it is written.
        frame: The innermost frame to look in.
        trace: The JAX trace that the code runs under.
        if_cached: What the reader wants if plain JAX would cache the value. See `plain_jax`.
    """
    while frame is not None and not frame.takes(cell):
        frame = frame.parent
    route = _route_to(cell, frame, trace) or _route_out_of_shard_map(cell, frame, trace)
    if route is None:
        return _out_of_reach(cell, writing)
    keeper, crossed = route
    if crossed and writing:
        plain_jax.refuse_write(cell, cell.is_stream)

    verdict = IfCached.ALLOW
    if any(map(_jax.may_be_cached, crossed)):
        is_staged = frame is not None and frame.is_staged
        verdict = plain_jax.cached_read(
            cell.state, if_cached, is_staged=is_staged, is_from_frame=keeper is not None
        )
    if verdict is IfCached.BAKE_IN:
        cell.bake_in()
    binding = cell if keeper is None else keeper.bind(cell, writing)
    if verdict is IfCached.MARK_STALE:
        return Binding(binding.shared(), binding.aval, binding.layout, stale=True)
    return binding


def _route_to(cell: Cell, frame: Frame | None, trace: _jax.Trace) -> _Route | None:
    """Go outward through the traces, to the frame's or to the one that the variable was made under.

    Returns None if no chain of traces leads to the value.
    """
    home = cell.state.home_trace()
    crossed: list[_jax.Trace] = []
    for level in _jax.enclosing_traces(trace):
        if frame is not None and level is frame.trace:
            is_local = level is home and frame.has_own_trace  # the frame's function made it
            return _Route(None if is_local else frame, crossed)
        if level is home:
            # Either the variable was made inside the frame, under a plain JAX transform. Or JAX
            # has left the frame's trace, to run a derivative rule or a callback.
            has_left_frame = frame is not None and cell.born < frame.opened
            return None if has_left_frame else _Route(None, crossed)
        crossed.append(level)
    return None


def _route_out_of_shard_map(cell: Cell, frame: Frame | None, trace: _jax.Trace) -> _Route | None:
    for around in _jax.traces_around_shard_maps():
        if (route := _route_to(cell, frame, around)) is not None:
            return _Route(route.keeper, [*_jax.enclosing_traces(trace), *route.crossed])
    return None


def binding_of(cell: Cell, writing: bool) -> Binding:
    return resolve(cell, writing, current_frame(), current_trace())


def peek(cell: Cell, frame: Frame | None) -> Binding:
    """The binding that gives the cell's type in `frame`. This is no read, and joins no stack."""
    while frame is not None:
        binding = frame.peek(cell)
        if binding is not None:
            return binding
        frame = frame.parent
    return cell


_FOR_SOLVERS = (
    "pass its .value as an argument. For a solver's adjoint, write f, params = "
    "sv.as_function(model, model), give params as the solver's args, and call f(params, ...). If "
    "that is what you did, add the variable to the parameters: sv.as_function(model, "
    "sv.variables(model))."
)


def _out_of_reach(cell: Cell, writing: bool) -> Binding:
    """No chain of traces leads from here to the variable. A callback or a handler may read it."""
    if cell.home is None:
        if not writing and (_jax.in_callback() or in_handler()):
            return cell
    elif not any(_is_under(frame.outer_trace, cell.home()) for frame in open_frames()):
        raise TraceError(
            f"Cannot use {cell}: it was made inside a trace that has finished, or that this "
            "code does not run under. Return it from the transformed function, or make it outside."
            + (f" If it was in the arguments of JAX's code, {_FOR_SOLVERS}" * cell.state.is_rebuilt)
        )
    fix = f"Read it before, and {_FOR_SOLVERS}"
    if writing:
        fix = (
            "Assign it afterwards, from a result. To get a value out of a backward rule, give the "
            "function an extra argument, such as the variable's .value, return the value as the "
            "gradient of that, and differentiate with wrt= the variable too."
        )
    raise TraceError(
        f"Cannot {'assign' if writing else 'read'} {cell} in a custom derivative rule, a callback "
        f"or other code that JAX runs outside the function's trace. {fix}"
    )


def _is_under(trace: _jax.Trace, outer: _jax.Trace) -> bool:
    return any(level is outer for level in _jax.enclosing_traces(trace))


def under_plain_jax() -> bool:
    """Whether JAX is making a trace that it may cache, somewhere inside a frame of ours."""
    frame = current_frame()
    if frame is None or frame.is_under_plain_jax:
        return frame is not None
    for level in _jax.enclosing_traces(current_trace()):
        if level is frame.trace:
            return False
        if _jax.may_be_cached(level):
            break
    return True
