"""Having Python report the instructions of the user's code while a function is traced.

Code that is only mentioned does not count. A callback runs on the host at every step, and may well
read a step counter. So may the message of an error that is never raised.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import gc
import inspect
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from statevar import _jax
from statevar._util.signals import handler_codes, running_handler
from statevar._util.user_code import is_users
from statevar.cells.frames import under_plain_jax
from statevar.guards import operands
from statevar.guards.expectations import SCALARS, is_a, is_array, is_plain
from statevar.guards.follower import Follower
from statevar.guards.instructions import inner_code, start_of
from statevar.guards.notebook import UNKNOWN, Extent, Notebook
from statevar.state.scopes import current_scopes, naming_scopes

#: To follow an instruction takes a few microseconds. A function that runs more than this many in
#: one trace, such as a loop that builds a large table, is assumed to run in full instead.
_MOST_INSTRUCTIONS = 250_000
#: Code that names one of these defines derivative rules, which JAX runs later or never.
_DEFINING_RULES = frozenset({"custom_gradient", "defjvp", "defjvps", "defvjp"})

_ASSUMED = Extent.PASSED | Extent.ASSUMED

_log = logging.getLogger("statevar")


@contextlib.contextmanager
def never_raising(what: object) -> Iterator[None]:
    """An object may raise when it is only looked at. That is no error of the user's code."""
    try:
        yield
    except Exception:
        _log.debug("Could not look into %s.", what, exc_info=True)


def assume(
    notebook: Notebook, code: types.CodeType, scope: dict[str, Any], closure: Mapping[str, Any]
) -> None:
    """Take all of `code` to run, with all that it defines."""
    notebook.assumed.add((id(code), id(scope)))
    notebook.add_code(code, scope)
    pending: list[list[types.CodeType]] = [[code]]
    while pending:
        current, *enclosing = nest = pending.pop()
        known = {
            name: closure[name] for name in closure if all(name in c.co_freevars for c in nest)
        }
        Follower(notebook, current, scope, known.copy, enclosing, is_assumed=True).assume_all()
        pending += [[inner, *nest] for inner in inner_code(current)]


class _Run:
    """The calls of the user's code that are under way in one trace."""

    def __init__(self, notebook: Notebook) -> None:
        self.notebook = notebook
        #: By the id of the frame.
        self.followers: dict[int, Follower] = {}
        #: By the id of a function's code: how many instructions it has run, and what defined it.
        self._counts: collections.Counter[int] = collections.Counter()
        self._enclosing: dict[int, list[types.CodeType]] = {}
        #: By the id of code that has run too many, the offset at which a call of it starts.
        self._too_long: dict[int, int] = {}
        self._handlers = handler_codes()
        self._started_in = self._handlers and running_handler(self._handlers)

    def start(self, frame: types.FrameType) -> bool:
        """Returns whether the frame is to be followed."""
        code = frame.f_code
        if id(code) in self._too_long:  # this may come a million times, so it must be quick
            if frame.f_lasti <= self._too_long[id(code)]:  # and no generator that is resumed
                self._pass_variables(frame)
            return False
        # The top level of a file runs only at the first import, and a listener only looks on.
        is_import = code.co_name == "<module>" and code.co_filename.endswith(".py")
        if is_import or self._is_listener(frame):
            return False
        note_code(code, frame.f_globals)
        if not _DEFINING_RULES.isdisjoint(code.co_names):
            self._give_up(frame)
            return False
        enclosing = self._enclosing.get(id(code), [])
        for inner in inner_code(code):
            self._enclosing[id(inner)] = [code, *enclosing]
        follower = Follower(self.notebook, code, frame.f_globals, lambda: frame.f_locals, enclosing)
        self.followers[id(frame)] = follower
        self._safely(frame, self._receive_arguments, frame)
        return True

    def advance(self, frame: types.FrameType, offset: int) -> None:
        if (follower := self.followers.get(id(frame))) is not None:
            self._safely(frame, self._advance, frame, follower, offset)

    def stop(self, frame: types.FrameType) -> None:
        if (follower := self.followers.pop(id(frame), None)) is not None:
            self._safely(frame, follower.stop)

    def _advance(self, frame: types.FrameType, follower: Follower, offset: int) -> None:
        self._counts[id(follower.code)] += 1
        if self._counts[id(follower.code)] > _MOST_INSTRUCTIONS:
            return self._abandon(frame)
        instruction = follower.advance(offset)
        if follower.returned is not None:
            caller = self.followers.get(id(frame.f_back))
            self._hand_over_instance(follower, caller)
            if caller is None or not caller.take_result(follower.code, follower.returned):
                follower.use(follower.returned)
        if instruction is not None and instruction.leaves:
            self.stop(frame)

    def _hand_over_instance(self, follower: Follower, caller: Follower | None) -> None:
        instance = follower.new_instance
        is_taken = caller is not None and instance is not UNKNOWN and caller.take_instance(instance)
        if not is_taken or self.notebook.about(instance).extent:
            follower.use(operands.Operand(instance))

    def _abandon(self, frame: types.FrameType) -> None:
        """Stop following all calls of this frame's code, those that are under way included."""
        code = frame.f_code
        self._too_long[id(code)] = start_of(code)
        current: types.FrameType | None = frame
        while current is not None:
            if current.f_code is code and id(current) in self.followers:
                self.stop(current)
                self._give_up(current)
                _silence(current)
            current = current.f_back

    def _safely(self, frame: types.FrameType, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception:
            _log.debug("Could not follow %s.", frame.f_code.co_qualname, exc_info=True)
            self.followers.pop(id(frame), None)
            with never_raising(frame):
                self._give_up(frame)

    def _give_up(self, frame: types.FrameType) -> None:
        notebook, code = self.notebook, frame.f_code
        if (id(code), id(frame.f_globals)) not in notebook.assumed:
            assume(notebook, code, frame.f_globals, {})
        self._pass_variables(frame)

    def _pass_variables(self, frame: types.FrameType) -> None:
        for value in list(frame.f_locals.values()):
            if type(value) not in SCALARS:
                with never_raising(frame):
                    self.notebook.add(operands.uses(value, _ASSUMED, self.notebook.wrapped))

    def _receive_arguments(self, frame: types.FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        names, rest, keywords = inspect.getargs(code)
        packed = [*variables.get(rest, ()), *variables.get(keywords, {}).values()]  # type: ignore[arg-type]
        self.notebook.wrapped.update(id(obj) for obj in packed if type(obj) not in SCALARS)
        received = [*map(variables.get, names), *packed]
        if code.co_name == "__init__" and received:
            self.followers[id(frame)].new_instance = received[0]
        caller = frame.f_back
        while caller is not None and _jax.hands_arguments_on(caller.f_code):
            caller = caller.f_back
        is_generator = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if not is_generator and (follower := self.followers.get(id(caller))) is not None:
            for obj in received:
                if caller is frame.f_back or not _may_have_been_traced(obj, received):
                    follower.has_arrived(obj)

    def _is_listener(self, frame: types.FrameType) -> bool:
        """Whether JAX, the garbage collector or a signal made this call to report an event."""
        if self._handlers and running_handler(self._handlers) is not self._started_in:
            return True
        is_gc_callback = any(getattr(fn, "__code__", None) is frame.f_code for fn in gc.callbacks)
        return is_gc_callback or _jax.is_listener(frame)


def _may_have_been_traced(obj: Any, arguments: list[Any]) -> bool:
    """In `jax.grad(loss)(params, params)` one argument arrives as it is, and one as a copy."""
    if is_array(obj) or not is_plain(obj):
        return is_array(obj) or jax.tree_util.is_tree_node(type(obj))
    copies = (other for other in arguments if type(other) is type(obj) and other is not obj)
    return any(
        other.keys() == obj.keys() if is_a(obj, dict) else len(other) == len(obj)
        for other in copies
    )


#: That of the innermost cached trace that is being made.
_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


def current_notebook() -> Notebook | None:
    run = _run.get()
    return None if run is None else run.notebook


@contextlib.contextmanager
def taking_notes(is_watching: bool) -> Iterator[Notebook | None]:
    """Follow the user's code that runs within this. Without `is_watching`, follow none of it.

    Either way, the calls of modules become name scopes.
    """
    notebook = Notebook(current_notebook()) if is_watching else None
    token = _run.set(None if notebook is None else _Run(notebook))
    try:
        with naming_scopes(), _reporting(notebook or Notebook(None)):
            yield notebook
    finally:
        _run.reset(token)


def note_code(code: types.CodeType, scope: dict[str, Any]) -> None:
    """The traces that are being made depend on this code."""
    if (notebook := current_notebook()) is not None:
        notebook.add_code(code, scope)
        if under_plain_jax():
            _jax.spoil_caches()


def _is_call_of_nnx_layer(frame: types.FrameType) -> bool:
    is_of_nnx = str(frame.f_globals.get("__name__")).startswith("flax.nnx.")
    return is_of_nnx and frame.f_code.co_name == "__call__"


def _enter_scope(frame: types.FrameType) -> bool:
    return (scopes := current_scopes()) is not None and scopes.enter(frame)


def _leave_scope(frame: types.FrameType) -> None:
    if (scopes := current_scopes()) is not None:
        scopes.leave(frame)


if sys.version_info >= (3, 12):
    _monitoring, _events = sys.monitoring, sys.monitoring.events
    # The ids that Python has set aside for no kind of tool.
    _FREE_TOOLS = (4, 3)
    _lock = threading.RLock()
    _tool: int | None = None
    _listeners = 0
    #: By id, the code whose instructions or returns are being reported.
    _reported: dict[int, types.CodeType] = {}

    def _on_start(code: types.CodeType, offset: int) -> object:
        frame, run = sys._getframe(1), _run.get()
        is_followed = is_users(frame.f_globals.get("__name__"))
        if not is_followed and not _is_call_of_nnx_layer(frame):
            return _monitoring.DISABLE  # never report this code again, so JAX runs at full speed
        if _enter_scope(frame):
            _report(code, _events.PY_RETURN)
        if is_followed and run is not None and run.start(frame):
            _report(code, _events.INSTRUCTION)
        return None

    def _report(code: types.CodeType, event: int) -> None:
        if _tool is not None and not (events := _monitoring.get_local_events(_tool, code)) & event:
            _monitoring.set_local_events(_tool, code, events | event)
            _reported[id(code)] = code

    def _on_return(code: types.CodeType, offset: int, result: object) -> None:
        _leave_scope(sys._getframe(1))

    def _on_instruction(code: types.CodeType, offset: int) -> None:
        if (run := _run.get()) is not None:
            run.advance(sys._getframe(1), offset)

    def _on_unwind(code: types.CodeType, offset: int, error: BaseException) -> None:
        if (run := _run.get()) is not None:
            run.stop(sys._getframe(1))
        _leave_scope(sys._getframe(1))

    _CALLBACKS: dict[int, Callable[..., object]] = {
        _events.PY_START: _on_start,
        _events.PY_RESUME: _on_start,
        _events.PY_RETURN: _on_return,
        _events.PY_UNWIND: _on_unwind,
        _events.INSTRUCTION: _on_instruction,
    }

    def _silence(frame: types.FrameType) -> None:
        with _lock:  # another trace, in this thread or not, may still be following the code
            if _listeners == 1 and _tool is not None and id(frame.f_code) in _reported:
                events = _monitoring.get_local_events(_tool, frame.f_code)
                _monitoring.set_local_events(_tool, frame.f_code, events & ~_events.INSTRUCTION)

    def _listen(change: int) -> bool:
        """Events are on for all threads while any of them traces."""
        global _tool, _listeners
        with _lock:
            if _tool is None:
                _tool = next((i for i in _FREE_TOOLS if _monitoring.get_tool(i) is None), None)
                if _tool is None:
                    return False
                _monitoring.use_tool_id(_tool, "statevar")
                for event, callback in _CALLBACKS.items():
                    _monitoring.register_callback(_tool, event, callback)
            _listeners += change
            of_frames = _events.PY_START | _events.PY_RESUME | _events.PY_UNWIND
            _monitoring.set_events(_tool, of_frames if _listeners else 0)
            while _reported and not _listeners:
                _monitoring.set_local_events(_tool, _reported.popitem()[1], 0)
            return True

    @contextlib.contextmanager
    def _reporting(notebook: Notebook) -> Iterator[None]:
        notebook.is_complete = is_listening = _listen(+1)
        try:
            yield
        finally:
            if is_listening:
                _listen(-1)

else:

    def _silence(frame: types.FrameType) -> None:
        frame.f_trace_opcodes = False

    class _Hook:
        """Our trace function. It hands each event on to that of a debugger or coverage tool."""

        def __init__(self, other: Any, outermost: _Hook | None = None) -> None:
            self._other, self._outermost = other, outermost or self

        def __call__(self, frame: types.FrameType, event: str, argument: object) -> Any:
            other, run = self._other, _run.get()
            if other is not None and event != "opcode":
                other = other(frame, event, argument)
                if sys.gettrace() is self._outermost._other:  # coverage installs itself again
                    sys.settrace(self._outermost)
            if event == "call":
                is_followed = is_users(frame.f_globals.get("__name__"))
                has_scope = (is_followed or _is_call_of_nnx_layer(frame)) and _enter_scope(frame)
                is_followed = is_followed and run is not None and run.start(frame)
                if not is_followed and not has_scope:
                    return other
                frame.f_trace_opcodes, frame.f_trace_lines = is_followed, other is not None
            elif event == "opcode" and run is not None:
                run.advance(frame, frame.f_lasti)
            elif event == "return":
                if run is not None:
                    run.stop(frame)
                _leave_scope(frame)
            # Python copies `f_locals` back on our return, so it must have other threads' changes.
            frame.f_locals  # noqa: B018
            return _Hook(other, self) if event == "call" else self

    @contextlib.contextmanager
    def _reporting(notebook: Notebook) -> Iterator[None]:
        other = sys.gettrace()
        hook = other if isinstance(other, _Hook) else _Hook(other)
        sys.settrace(hook)
        try:
            yield
        finally:
            notebook.is_complete = sys.gettrace() is hook  # a `breakpoint()` inside takes it over
            if notebook.is_complete:
                sys.settrace(other)
