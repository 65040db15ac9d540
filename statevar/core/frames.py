"""Frames hold the values that variables have inside a stack or a transform.

A variable never holds a tracer of a trace that it outlives: reads and writes go to the innermost
open frame, which fetches what it lacks from the frames around it. Closing a frame drops its
values, and a transform then commits the ones that were written.
"""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from statevar import _jax
from statevar.core.cell import Binding, Cell, next_serial
from statevar.errors import TraceError

innermost: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)


def _thread_and_task() -> tuple[int, Any]:
    asyncio = sys.modules.get("asyncio")
    in_loop = asyncio is not None and asyncio._get_running_loop() is not None
    return threading.get_ident(), asyncio.current_task() if asyncio and in_loop else None


def current_frame() -> Frame | None:
    frame = innermost.get()
    # A task or thread may have inherited the context of the one that opened the frame.
    if frame is None or frame.owner != _thread_and_task():
        return None
    return frame


def open_frames() -> Iterator[Frame]:
    frame = current_frame()
    while frame is not None:
        yield frame
        frame = frame.parent


def current_trace() -> _jax.Trace:
    return _jax.current_trace() or _jax.EAGER


class Frame:
    """Made where a transform is called, and entered where the user's function runs."""

    #: Whether the frame has a JAX trace of its own. Variables made under it are then its locals.
    traces = False
    #: Whether its writes are committed when it closes.
    commits = True
    #: Whether a user opened it, as a `VariableStack`.
    is_stack = False

    def __init__(self) -> None:
        self.parent = current_frame()
        self.outer_trace = current_trace()
        self.trace: _jax.Trace = None
        self.opened = next_serial()
        self.owner: tuple[int, Any] | None = None
        self.bindings: dict[Cell, Binding] = {}

    def __enter__(self) -> Self:
        self.trace = current_trace()
        self.owner = _thread_and_task()
        self._previous = current_frame()
        innermost.set(self)
        return self

    def __exit__(self, *exc_info: Any) -> None:
        innermost.set(self._previous)
        self.owner = self.trace = self.outer_trace = self.parent = self._previous = None
        self.bindings = {}

    def takes(self, cell: Cell) -> bool:
        """Whether reads and writes of `cell` stop at this frame."""
        return True

    def bind(self, cell: Cell, writing: bool) -> Binding:
        binding = self.bindings.get(cell)
        if binding is None or (writing and self.commits and not binding.written):
            # Going outward first makes a write that cannot be committed fail at its own line.
            outer = self.outer_binding(cell, writing and self.commits)
            if binding is None:
                binding = self.bindings[cell] = self.admit(cell, outer)
        return binding

    def outer_binding(self, cell: Cell, writing: bool) -> Binding:
        return resolve(cell, writing, self.parent, self.outer_trace)

    def admit(self, cell: Cell, outer: Binding) -> Binding:
        return Binding(outer.shared(), outer.aval, outer.layout, outer.stale)

    def peek(self, cell: Cell) -> Binding | None:
        """The binding that decides the cell's type here, or None to ask further out."""
        return self.bindings.get(cell)

    def observe(self, owner: Any, what: Any) -> None:
        """The function read part of a module or container."""

    def writes(self) -> dict[Cell, Any]:
        return {cell: b.value for cell, b in self.bindings.items() if b.written}


class RuleBarrier(Frame):
    """Open while JAX differentiates. What runs directly under it is a derivative rule."""

    def takes(self, cell: Cell) -> bool:
        return cell.born < self.opened

    def bind(self, cell: Cell, writing: bool) -> Binding:
        return _out_of_reach(cell, writing)


def resolve(
    cell: Cell, writing: bool, frame: Frame | None, trace: _jax.Trace, may_freeze: bool = False
) -> Binding:
    """The binding that code running in `frame` under `trace` reads or writes."""
    while frame is not None and not frame.takes(cell):
        frame = frame.parent
    home = _jax.EAGER if cell.home is None else cell.home()
    frozen = False
    for level in _jax.enclosing_traces(trace):
        at_frame = frame is not None and level is frame.trace
        if at_frame or level is home:
            break
        frozen = frozen or _jax.freezes_constants(level)
    else:
        return _out_of_reach(cell, writing)
    if frame is not None and not at_frame and cell.born < frame.opened:
        return _out_of_reach(cell, writing)
    if level is not trace and (writing or (frozen and not may_freeze)):
        _refuse_plain_jax(cell, writing)
    is_local = frame is None or not at_frame or (level is home and frame.traces)
    binding = cell if frame is None or is_local else frame.bind(cell, writing)
    if frozen:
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


def _refuse_plain_jax(cell: Cell, writing: bool) -> NoReturn:
    if writing:
        problem = f"Writing {cell} inside a plain JAX transform would leak a tracer into it."
    else:
        problem = (
            f"Reading {cell} here would let JAX freeze its value into cached code "
            "(jax.jit, lax.scan, lax.cond, jax.checkpoint, a custom derivative rule...)."
        )
    raise TraceError(
        f"{problem} Use statevar's transform of the same name (sv.jit, sv.grad, sv.scan...), "
        "pass the value as an argument, or carry the state with sv.pure or a VariableStack."
    )


def _out_of_reach(cell: Cell, writing: bool) -> Binding:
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


def in_derivative_rule(frame: Frame) -> bool:
    return isinstance(frame, RuleBarrier) or not _is_under(current_trace(), frame.trace)
