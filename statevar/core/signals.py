"""Keeping signal handlers from meeting half a step, or the inside of a trace.

Python runs a handler in the main thread between any two bytecodes, ours and JAX's included. It has
no way to hold signals back: a mask covers one thread, and XLA has many. So the handlers themselves
are swapped for a while.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextvars
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, TypeAlias

from statevar import _jax

Handler: TypeAlias = Callable[[int, FrameType | None], Any]

# The module `signal` wraps `_signal` in enums, and takes 20 times as long.
_NUMBERS = sorted(_signal.valid_signals())


class _Cache:
    #: What `getsignal` last gave for every signal, and those of them that are Python's to call.
    #: They are one pair, since a handler may come between two assignments.
    last: ClassVar[tuple[list[object], list[tuple[int, Handler]]]] = [], []


def _handlers() -> list[tuple[int, Handler]]:
    if threading.get_ident() != threading.main_thread().ident:
        return []
    found, (seen, handlers) = [*map(_signal.getsignal, _NUMBERS)], _Cache.last
    if found != seen:
        pairs = zip(_NUMBERS, found, strict=True)
        handlers = [(number, handler) for number, handler in pairs if callable(handler)]
        _Cache.last = found, handlers
    return handlers


class _Swap:
    """While it is open, it stands in for the handlers. One that is left behind just calls them."""

    __slots__ = ("_is_open", "_replaced")

    #: Whether Python's own handler of Ctrl-C stays. All that it does is to raise.
    allows_interrupts = True

    def __enter__(self) -> None:
        self._is_open = True
        self._replaced: dict[int, Handler] = {}
        try:
            for number, handler in _handlers():
                if handler is not _signal.default_int_handler or not self.allows_interrupts:
                    self._replaced[number] = handler
                    _signal.signal(number, self)
        except BaseException:  # from a handler that was not swapped yet
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._is_open = False
        for number, handler in self._replaced.items():
            if _signal.getsignal(number) is self:  # or the block has installed one of its own
                _signal.signal(number, handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self._receive(number, frame)
        else:
            self._replaced[number](number, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        raise NotImplementedError


class Postponed(_Swap):
    """The handlers of signals that come within this block run at its end. Ctrl-C still works."""

    __slots__ = ("_received",)

    def __init__(self) -> None:
        self._received: dict[int, FrameType | None] = {}

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._received[number] = frame

    def __exit__(self, *exc_info: object) -> None:
        try:
            super().__exit__()
        finally:
            if self._received:
                self._deliver()

    def _deliver(self) -> None:
        number = next(iter(self._received))
        frame = self._received.pop(number)
        try:
            self._replaced[number](number, frame)
        finally:
            if self._received:
                self._deliver()


class Uninterrupted(Postponed):
    """For a short block, in which even Ctrl-C must wait."""

    __slots__ = ()
    allows_interrupts = False


class OutsideTransforms(_Swap):
    """Handlers run at once, but as eager code, which sees the variables as before the call."""

    __slots__ = ()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        with _jax.outside_traces():
            contextvars.Context().run(self._replaced[number], number, frame)


def in_handler() -> bool:
    """Whether this is a signal handler. It searches the stack, so is slow.

    Only a handler is given the frame that it was called from, and has it as an argument.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and _handlers():
        if frame.f_back is not None and _is_given(frame, frame.f_back):
            return True
        frame = frame.f_back
    return False


def _is_given(frame: FrameType, obj: object) -> bool:
    arguments = inspect.getargvalues(frame)
    given = [arguments.locals.get(name) for name in arguments.args]
    rest = arguments.locals.get(arguments.varargs or "")
    return any(x is obj for x in (*given, *(rest if isinstance(rest, tuple) else ())))
