"""Knowing a signal handler when it runs, and making handlers wait.

Python runs a handler in the main thread between any two bytecodes, ours and JAX's included. It has
no way to hold signals back: a mask covers one thread, and XLA has many. So during a save or
restore, and in a step that runs Python while its buffers are donated, the handlers are swapped.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import collections
import ctypes
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, ClassVar, TypeAlias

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


if sys.platform == "win32":
    _set_python_handler = _signal.signal
else:
    _sigaction = ctypes.PyDLL(None).sigaction
    #: Room for a `struct sigaction` of any system. Its fields are never looked at.
    _Action = ctypes.c_char * 256

    def _set_python_handler(number: int, handler: Handler) -> None:
        """`signal.signal` alone would also remove a native handler, such as faulthandler's."""
        native = _Action()
        _sigaction(number, None, native)
        try:
            _signal.signal(number, handler)
        finally:
            _sigaction(number, native, None)


class Postponed:
    """The handlers of signals that come within this block run at its end. Ctrl-C still works.

    While it is open, it stands in for the handlers. One that is left behind just calls them.
    """

    __slots__ = ("_is_open", "_received", "_replaced")

    #: Whether Python's own handler of Ctrl-C stays. All that it does is to raise.
    allows_interrupts = True

    def __enter__(self) -> None:
        self._is_open = True
        self._replaced: dict[int, Handler] = {}
        self._received: set[int] = set()
        try:
            for number, handler in _handlers():
                if handler is not _signal.default_int_handler or not self.allows_interrupts:
                    self._replaced[number] = handler
                    _set_python_handler(number, self)
        except BaseException:  # from a handler that was not swapped yet
            self.__exit__()
            raise

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self._received.add(number)
        else:
            self._replaced[number](number, frame)

    def __exit__(self, *exc_info: object) -> None:
        self._is_open = False
        try:
            for number, handler in self._replaced.items():
                if _signal.getsignal(number) is self:  # or the block has installed one of its own
                    _set_python_handler(number, handler)
        finally:
            if self._received:
                self._deliver()

    def _deliver(self) -> None:
        number = self._received.pop()
        try:
            self._replaced[number](number, sys._getframe())
        finally:
            if self._received:
                self._deliver()


class Uninterrupted(Postponed):
    """For a short block, in which even Ctrl-C must wait."""

    __slots__ = ()
    allows_interrupts = False


def calls_python(function: Callable[..., Any], *arguments: object) -> tuple[Any, bool]:
    """The result of a call, and whether it may have run Python code, and so a handler."""
    if sys.getprofile() is not None:
        return function(*arguments), True
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        result = function(*arguments)
    finally:
        sys.setprofile(None)
    return result, "call" in events


#: Runs an iterator to its end in C. Python handles signals between bytecodes, so never in there.
exhaust = collections.deque[Any](maxlen=0).extend

if sys.version_info >= (3, 12):
    #: The same, for an iterator that makes new objects.
    exhaust_at_once = exhaust
else:

    def exhaust_at_once(iterator: Iterable[object], /) -> None:
        """Here any allocation may start the garbage collector, whose callbacks are Python code."""
        if not gc.isenabled():
            return exhaust(iterator)
        try:
            gc.disable()
            exhaust(iterator)
        finally:
            gc.enable()


def handler_codes() -> frozenset[int]:
    """The id of the code with which each of this thread's handlers starts."""
    codes = (_first_code(handler) for _, handler in _handlers())
    return frozenset(id(code) for code in codes if code is not None)


def _first_code(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def running_handler(codes: frozenset[int] | None) -> FrameType | None:
    """The call of the signal handler that is running, if one is.

    Only a handler is given the frame that it was called from, and has it as an argument. Looking
    at arguments is slow, so `codes` says which functions to look at. None means all.
    """
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if (codes is None or id(frame.f_code) in codes) and _is_given(frame, caller):
            return frame
        frame = caller
    return None


def in_handler() -> bool:
    """Whether this is a signal handler, even one that has uninstalled itself. It is slow."""
    return bool(_handlers()) and running_handler(None) is not None


def _is_given(frame: FrameType, obj: object) -> bool:
    arguments = inspect.getargvalues(frame)
    given = [arguments.locals.get(name) for name in arguments.args]
    rest = arguments.locals.get(arguments.varargs or "")
    return any(x is obj for x in (*given, *(rest if isinstance(rest, tuple) else ())))
