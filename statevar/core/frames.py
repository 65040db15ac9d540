"""Frames hold the values that variables have inside a stack or a transform.

A variable never holds a tracer of a trace that it outlives: reads and writes go to the innermost
open frame, which fetches what it lacks from the frames around it. Closing a frame drops its
values, and a transform then commits the ones that were written.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn, Self

from statevar import _jax
from statevar.core.cell import Binding, Cell, Stored, frozen_cells, next_serial
from statevar.core.signals import OutsideTransforms, in_handler
from statevar.errors import TraceError

if TYPE_CHECKING:
    from statevar.core.watch import OpenToJax, Reading, Watched

innermost: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)


def _thread_and_task() -> tuple[int, object]:
    asyncio = sys.modules.get("asyncio")  # slow to import, and with no import there is no task
    if asyncio is None or asyncio._get_running_loop() is None:
        return threading.get_ident(), None
    return threading.get_ident(), asyncio.current_task()


def current_frame() -> Frame | None:
    frame = innermost.get()
    # A task or thread may have inherited the context of the one that opened the frame.
    if frame is None or frame.opener != _thread_and_task():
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
    """

    #: Whether the frame has a JAX trace of its own. Variables made under it are then its locals.
    has_own_trace = False
    #: Whether its writes are committed when it closes.
    commits = True
    #: Whether a user opened it, as a `VariableStack`.
    is_stack = False
    #: Whether the function may set attributes of older modules, since the frame puts them back.
    undoes_changes = False
    #: False if the function is traced, and that trace is run in its place.
    runs_at_each_call = True
    #: Set if plain JAX may trace a model through this frame.
    open_to_jax: OpenToJax | None = None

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
        self.opener: tuple[int, object] | None = None
        self.bindings: dict[Cell, Binding] = {}

    def __enter__(self) -> Self:
        self.trace = current_trace()
        self.opener = _thread_and_task()
        self._previous = current_frame()
        self._until_exit = contextlib.ExitStack()
        if not self.is_stack and (self._previous is None or self._previous.is_stack):
            self._until_exit.enter_context(OutsideTransforms())
        innermost.set(self)
        _jax.forget_values()
        if frozen_cells:  # a variable may have another value in here than the one that JAX has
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

    def peek(self, cell: Cell) -> Binding | None:
        """The binding that decides the cell's type here, or None to ask further out."""
        return self.bindings.get(cell)

    def observe(self, owner: Watched, what: str, reading: Reading) -> None:
        """The function read part of a module or container."""

    def observe_in_place(self, cell: Cell, site: str) -> None:
        """The function ran `name += ...` on a `TrainVar`, perhaps taking it for an array."""

    def before_assignment(self, owner: Watched, name: str) -> None:
        """The function is about to set or delete an attribute. Only with `undoes_changes`."""

    def has_set(self, owner: Watched, what: str) -> bool:
        return False

    def writes(self) -> dict[Cell, Stored]:
        return {cell: binding.value for cell, binding in self.bindings.items() if binding.written}


class RuleBarrier(Frame):
    """Open while JAX differentiates. What runs directly under it is a derivative rule.

    The user's function runs in a frame of its own, whose parent is the frame around this one. A
    `custom_vjp`'s backward rule runs after that has closed, so it meets the barrier.
    """

    def takes(self, cell: Cell) -> bool:
        return cell.born < self.opened

    def bind(self, cell: Cell, writing: bool) -> Binding:
        return _out_of_reach(cell, writing)


class IfCached(enum.Enum):
    """What becomes of a read that JAX would keep in a cache which we do not control."""

    REFUSE = enum.auto()
    #: Give a binding that warns if its value is used.
    MARK_STALE = enum.auto()
    #: Allow it, at the price of emptying JAX's caches when the variable changes.
    FREEZE = enum.auto()
    #: Allow it, since the function that JAX is tracing is never used again.
    ALLOW = enum.auto()


def resolve(
    cell: Cell,
    writing: bool,
    frame: Frame | None,
    trace: _jax.Trace,
    if_cached: IfCached = IfCached.REFUSE,
) -> Binding:
    """The binding that code running in `frame` under `trace` reads or writes.

    The value lives in the nearest frame, or else in the cell itself. Any JAX trace between there
    and `trace` is a plain JAX transform, of which statevar knows nothing. No write may cross one.
    A read may cross those that run their function at every call, and while we stage, any other too.
    """
    while frame is not None and not frame.takes(cell):
        frame = frame.parent
    home, is_staged = cell.home_trace(), frame is not None and frame.is_staged

    crosses_cache = False
    for level in _jax.enclosing_traces(trace):
        if level is home or (frame is not None and level is frame.trace):
            break
        crosses_cache = crosses_cache or _jax.freezes_constants(level)
    else:
        return _out_of_reach(cell, writing)

    if frame is not None and level is not frame.trace:
        if cell.born < frame.opened:  # JAX has left the frame's trace, to run a rule or callback
            return _out_of_reach(cell, writing)
        frame = None  # the variable was made further in, under a plain JAX transform
    if level is not trace and writing:
        _refuse_write(cell)
    if frame is not None and level is home and frame.has_own_trace:
        frame = None  # the variable is a local of its function

    is_stale = False
    if crosses_cache and is_staged:
        _jax.spoil_caches(by_value=True)
    elif crosses_cache and if_cached is IfCached.MARK_STALE:
        is_stale = True
    elif crosses_cache and frame is None and (if_cached is IfCached.FREEZE or cell.home):
        cell.freeze()  # a variable with a home lives for one trace only, so is seldom changed
    elif crosses_cache and if_cached is not IfCached.ALLOW and not in_handler():
        _refuse_read(cell)

    binding = cell if frame is None else frame.bind(cell, writing)
    if is_stale:
        return Binding(binding.shared(), binding.aval, binding.layout, stale=True)
    return binding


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


def _refuse_write(cell: Cell) -> NoReturn:
    by_hand = (
        "draw a key outside and pass it in"
        if cell.is_stream
        else "return the value and assign it outside"
    )
    raise TraceError(
        f"Writing {cell} inside a plain JAX transform would leak a tracer into it. Use statevar's "
        "transform (sv.jit, sv.grad, sv.scan, sv.for_loop for lax.map, sv.remat for "
        f"jax.checkpoint...), {by_hand}, or carry the state with sv.pure or a VariableStack."
    )


def _refuse_read(cell: Cell) -> NoReturn:
    raise TraceError(
        f"Reading {cell} here would let JAX freeze its value into cached code (jax.jit, lax.scan, "
        "lax.cond, jax.checkpoint, a solver or sampler...). Put sv.jit around the outermost such "
        "call, as in sv.jit(lambda: solve(model))(). If the code assigns variables too, and for "
        "eval_shape, make_jaxpr and export, use statevar's own transform. For a custom derivative "
        "rule, read .value first and pass that as an argument."
    )


def _out_of_reach(cell: Cell, writing: bool) -> Binding:
    """No chain of traces leads from here to the variable. Only a callback's read is allowed."""
    if cell.home is None:
        if not writing and _jax.in_callback():
            return cell
    elif not any(_is_under(frame.outer_trace, cell.home()) for frame in open_frames()):
        raise TraceError(
            f"Cannot use {cell}: it was made inside a trace that has finished, or that this "
            "code does not run under. Return it from the transformed function, or make it outside."
        )
    raise TraceError(
        f"Cannot touch {cell} in a custom derivative rule, a callback or other code that JAX runs "
        "outside the function's trace. Read its value first and pass that as an argument."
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
        if _jax.freezes_constants(level):
            break
    return True
