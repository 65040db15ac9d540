"""Giving operations the paths of the modules that ran them, as JAX's name scopes.

While a function is traced, Python reports each call of a method. A module does not know its own
path, so that is put together from the attributes through which the function reached it.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import types
import weakref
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


class _Link(NamedTuple):
    """From one object to another. Both are held weakly, or JAX would report leaked tracers."""

    source: weakref.ref[Any]
    target: weakref.ref[Any]
    way: str = ""


def _link_from(obj: object, links: dict[int, _Link]) -> _Link | None:
    link = links.get(id(obj))
    return link if link is not None and link.source() is obj else None


class Scopes:
    """What is known in one trace, and in those inside it."""

    def __init__(self) -> None:
        #: By the id of a module, to the one that it was first taken from.
        self._parents: dict[int, _Link] = {}
        self._searched: set[tuple[int, int]] = set()
        #: By the id of an NNX object that was made for a call, to the module that it stands for.
        self._stand_ins: dict[int, _Link] = {}
        self._calls: list[_Call] = []

    def note_attribute(self, module: object, name: str, value: object) -> None:
        key = id(module), id(value)
        if isinstance(value, Watched) or (is_container(value) and key not in self._searched):
            self._searched.add(key)
            for visit in walk(value, enters=is_container):
                child = visit.node
                if isinstance(child, Watched) and _link_from(child, self._parents) is None:
                    way = ".".join(map(str, (name, *visit.keys())))
                    self._parents[id(child)] = _Link(weakref.ref(child), weakref.ref(module), way)

    def note_stand_in(self, node: object, module: object) -> None:
        self._stand_ins[id(node)] = _Link(weakref.ref(node), weakref.ref(module))

    def enter(self, frame: types.FrameType) -> bool:
        """A function starts. Returns whether it is a module's method, which has to be left."""
        code = frame.f_code
        if not code.co_argcount or code.co_flags & _RESUMABLE or code.co_varnames[0] != "self":
            return False
        module = frame.f_locals.get("self")
        if (link := _link_from(module, self._stand_ins)) is not None:
            module = link.target()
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
        while id(module) not in ends and (link := _link_from(module, self._parents)):
            ends.add(id(module))  # an attribute that holds a parent makes a circle
            module = link.target()
            ways.insert(0, link.way)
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
