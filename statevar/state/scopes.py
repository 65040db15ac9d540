"""Giving operations the paths of the modules that ran them, as JAX's name scopes.

While a function is traced, Python reports each call of a method. A module does not know its own
path, so that is put together from the attributes through which the function reached it.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from statevar.cells.watch_state import Watched
from statevar.state.walk import is_container, walk

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Call(NamedTuple):
    frame_id: int
    module: object
    scope: contextlib.ExitStack


class Scopes:
    """What is known in one trace, and in those inside it. It holds objects to keep their ids."""

    def __init__(self) -> None:
        #: By the id of a module: it, the module that it was first taken from, and the way there.
        self._parents: dict[int, tuple[object, object, str]] = {}
        self._searched: dict[int, object] = {}
        #: By the id of an NNX object that was made for a call: it, and the module it stands for.
        self._stand_ins: dict[int, tuple[object, object]] = {}
        self._calls: list[_Call] = []

    def note_attribute(self, module: object, name: str, value: object) -> None:
        is_candidate = isinstance(value, Watched) or is_container(value)
        if is_candidate and id(value) not in self._searched:
            self._searched[id(value)] = value
            for visit in walk(value, enters=is_container):
                if isinstance(visit.node, Watched):
                    way = ".".join(map(str, (name, *visit.keys())))
                    self._parents.setdefault(id(visit.node), (visit.node, module, way))

    def note_stand_in(self, node: object, module: object) -> None:
        self._stand_ins[id(node)] = node, module

    def enter(self, frame: types.FrameType) -> bool:
        """A function starts. Returns whether it is a module's method, which has to be left."""
        code = frame.f_code
        if not code.co_argcount or code.co_flags & _RESUMABLE or code.co_varnames[0] != "self":
            return False
        first = frame.f_locals.get("self")
        _, module = self._stand_ins.get(id(first), (None, first))
        if not issubclass(type(module), Watched):
            return False
        self._calls.append(_Call(id(frame), module, self._scope_of(module)))
        return True

    def leave(self, frame: types.FrameType) -> None:
        if self._calls and self._calls[-1].frame_id == id(frame):
            self._calls.pop().scope.close()

    def _scope_of(self, module: Any) -> contextlib.ExitStack:
        """Its path from the nearest module that is running, or from the outermost one known."""
        ends = {id(call.module) for call in self._calls}
        ways: list[str] = []
        while id(module) not in ends and id(module) in self._parents:
            ends.add(id(module))  # a link to a parent makes a circle
            _, module, way = self._parents[id(module)]
            ways.insert(0, way)
        scope = contextlib.ExitStack()
        if ways:
            scope.enter_context(jax.named_scope(".".join(ways)))
        return scope


_current: contextvars.ContextVar[Scopes | None] = contextvars.ContextVar("scopes", default=None)
current_scopes = _current.get


@contextlib.contextmanager
def naming_scopes() -> Iterator[None]:
    scopes = _current.get() or Scopes()
    token, depth = _current.set(scopes), len(scopes._calls)
    try:
        yield
    finally:
        while len(scopes._calls) > depth:  # a debugger has taken over Python's reports
            scopes._calls.pop().scope.close()
        _current.reset(token)


@contextlib.contextmanager
def scope_of(module: object) -> Iterator[None]:
    """For a call that Python does not report."""
    scopes = _current.get()
    with contextlib.nullcontext() if scopes is None else scopes._scope_of(module):
        yield
