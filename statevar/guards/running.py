"""Listing the lines of the user's code that run while a function is traced.

Code that is only mentioned does not count. A callback runs on the host at every step, and may well
read a step counter. So may the message of an error that is never raised.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from statevar import _jax
from statevar._util.signals import handler_codes, running_handler
from statevar._util.user_code import is_users
from statevar.cells.frames import under_plain_jax

#: Code that names one of these defines derivative rules.
_DEFINING_RULES = frozenset({"custom_gradient", "defjvp", "defjvps", "defvjp"})


def inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The functions, lambdas and comprehensions that are defined directly in `code`."""
    return (constant for constant in code.co_consts if isinstance(constant, types.CodeType))


class Ran(NamedTuple):
    code: types.CodeType
    scope: dict[str, Any]
    lines: set[int]
    #: Whether it has not been seen to run, but may: JAX traces a derivative rule later, or never.
    is_assumed: bool = False


class Run:
    """The code that ran, by its id and that of its globals. Equal code may stand in two files.

    Attributes:
        is_complete: False if Python could not report it, because other tools use its hooks.
    """

    def __init__(self) -> None:
        self.code: dict[tuple[int, int], Ran] = {}
        self.is_complete = True
        self.assumptions = 0
        self._handlers = handler_codes()
        self._started_in = self._handlers and running_handler(self._handlers)

    def is_interrupted(self) -> bool:
        """Whether a signal handler is running, whose code is no part of the traced function."""
        return bool(self._handlers) and running_handler(self._handlers) is not self._started_in

    def get(self, code: types.CodeType, scope: dict[str, Any]) -> Ran | None:
        return self.code.get((id(code), id(scope)))

    def add(self, code: types.CodeType, scope: dict[str, Any], lines: Iterable[int]) -> None:
        if self.get(code, scope) is None:
            self.code[id(code), id(scope)] = Ran(code, scope, {code.co_firstlineno})
        self.code[id(code), id(scope)].lines.update(lines)

    def assume(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Take all of `code` to run, with all that it defines."""
        known = self.get(code, scope)
        if known is None or not known.is_assumed:
            self.code[id(code), id(scope)] = Ran(code, scope, _all_lines(code), is_assumed=True)
            self.assumptions += 1
            for inner in inner_code(code):
                self.assume(inner, scope)

    def assume_rules_defined_inside(self) -> None:
        for code, scope, _, _ in list(self.code.values()):
            if not _DEFINING_RULES.isdisjoint(code.co_names):
                for inner in inner_code(code):
                    self.assume(inner, scope)


def _all_lines(code: types.CodeType) -> set[int]:
    return {line for _, _, line in code.co_lines() if line is not None}


#: One for each cached trace that is being made, outermost first.
_runs: contextvars.ContextVar[tuple[Run, ...]] = contextvars.ContextVar("runs", default=())


@contextlib.contextmanager
def listing_code() -> Iterator[Run]:
    run = Run()
    with _reporting(run):
        token = _runs.set((*_runs.get(), run))
        try:
            yield run
        finally:
            _runs.reset(token)


def note_code(code: types.CodeType, scope: dict[str, Any], lines: Iterable[int]) -> None:
    """The traces that are being made depend on this code."""
    for run in _runs.get():
        run.add(code, scope, lines)
    if _runs.get() and under_plain_jax():
        _jax.spoil_caches()


def _note_line(frame: types.FrameType) -> None:
    for run in _runs.get():
        run.add(frame.f_code, frame.f_globals, (frame.f_lineno,))


def _counts(frame: types.FrameType) -> bool:
    """The top level of a file runs only at the first import, and a listener only looks on."""
    if not is_users(frame.f_globals.get("__name__")):
        return False
    is_import = frame.f_code.co_name == "<module>" and frame.f_code.co_filename.endswith(".py")
    return not is_import and not _is_listener(frame)


def _is_listener(frame: types.FrameType) -> bool:
    """Whether JAX, the garbage collector or a signal made this call to report an event."""
    runs = _runs.get()
    if runs and runs[-1].is_interrupted():
        return True
    is_gc_callback = any(getattr(fn, "__code__", None) is frame.f_code for fn in gc.callbacks)
    return is_gc_callback or _jax.is_listener(frame)


if sys.version_info >= (3, 12):
    _monitoring, _events = sys.monitoring, sys.monitoring.events
    # The ids that Python has set aside for no kind of tool.
    _FREE_TOOLS = (4, 3)
    _lock = threading.RLock()
    _tool: int | None = None
    _listeners = 0
    #: By id, the code whose lines are being reported.
    _reported: dict[int, types.CodeType] = {}

    def _on_start(code: types.CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        if not is_users(frame.f_globals.get("__name__")):
            return _monitoring.DISABLE  # never report this code again, so JAX runs at full speed
        if _runs.get() and _tool is not None and _counts(frame):
            note_code(code, frame.f_globals, ())
            if id(code) not in _reported:
                _monitoring.set_local_events(_tool, code, _events.LINE)
                _reported[id(code)] = code
        return None

    def _on_line(code: types.CodeType, line: int) -> None:
        _note_line(sys._getframe(1))

    def _listen(change: int) -> bool:
        """Events are on for all threads while any of them traces."""
        global _tool, _listeners
        with _lock:
            if _tool is None:
                _tool = next((i for i in _FREE_TOOLS if _monitoring.get_tool(i) is None), None)
                if _tool is None:
                    return False
                _monitoring.use_tool_id(_tool, "statevar")
                _monitoring.register_callback(_tool, _events.PY_START, _on_start)
                _monitoring.register_callback(_tool, _events.LINE, _on_line)
            _listeners += change
            _monitoring.set_events(_tool, _events.PY_START if _listeners else 0)
            while _reported and not _listeners:
                _monitoring.set_local_events(_tool, _reported.popitem()[1], 0)
            return True

    @contextlib.contextmanager
    def _reporting(run: Run) -> Iterator[None]:
        run.is_complete = is_listening = _listen(+1)
        try:
            yield
        finally:
            if is_listening:
                _listen(-1)

else:

    def _on_call(frame: types.FrameType, event: str, argument: object) -> Any:
        if not _counts(frame):
            return None
        note_code(frame.f_code, frame.f_globals, ())
        return _on_line

    def _on_line(frame: types.FrameType, event: str, argument: object) -> Any:
        _note_line(frame)
        return _on_line

    def _on_profiled(frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call" and _counts(frame):
            note_code(frame.f_code, frame.f_globals, _all_lines(frame.f_code))

    @contextlib.contextmanager
    def _reporting(run: Run) -> Iterator[None]:
        # A debugger or coverage tool must keep its hook. The profiler's then gives whole functions.
        hook: Any = _on_call
        installed, install = sys.gettrace, sys.settrace
        if installed() not in (None, hook):
            hook, installed, install = _on_profiled, sys.getprofile, sys.setprofile  # type: ignore[assignment]
        is_first = installed() is None
        try:
            if is_first:
                install(hook)
            yield
        finally:
            run.is_complete = installed() is hook  # a `breakpoint()` inside takes it over
            if is_first and run.is_complete:
                install(None)
