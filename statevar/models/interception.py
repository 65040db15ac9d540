"""Coming between a model and the calls of its layers, for `capture` and for reports.

No module changes. For a while, each class has a stand-in for its methods, which acts only in the
thread that asked. Layers that Flax runs are reported by their wrapper.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from statevar import _jax
from statevar._util.attributes import MethodStandIn
from statevar._util.trees import PyTree
from statevar.cells.frames import current_frame, current_trace, under_plain_jax
from statevar.engine.capture import uncached
from statevar.state.module import Module
from statevar.transforms.wrapper import Transformed

Run = Callable[[], PyTree]


class LayerCall(NamedTuple):
    #: The module that is called. For a layer inside a Linen module, the wrapper around it.
    module: Any
    method: str
    #: The class whose code runs. After `super()` it is another than in the call around it.
    owner: type
    #: For a layer inside a Linen module: its path below the wrapper, and the layer.
    path: str = ""
    linen_layer: Any = None


class Interceptor:
    """Subclasses say what happens at a call."""

    #: Whether Flax layers are to report what they `sow`.
    takes_sown = False

    def on_call(self, call: LayerCall, run: Run) -> PyTree:
        """Return `run()`, or what is to take its place."""
        raise NotImplementedError

    def on_sown(self, module: Module, path: str, value: PyTree) -> None:
        """A Flax layer has sown a value. `path` leads to it from `module`."""

    @contextlib.contextmanager
    def intercepting(self, modules: Iterable[Module]) -> Iterator[None]:
        """Within this, `on_call` gets this thread's calls of the modules' public methods."""
        self._thread = threading.get_ident()
        self._started_in = current_frame(), current_trace()
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncached())
            self._renew_caches = stack.enter_context(_jax.caches_for_intercepting())
            stack.callback(_active.reset, _active.set((*_active.get(), self)))
            stack.callback(vars(self).pop, "_started_in")  # JAX would report a leaked trace
            bases = {base for module in modules for base in type(module).__mro__}
            for cls in filter(_has_layer_code, bases):
                for name, value in list(vars(cls).items()):
                    is_method = inspect.isfunction(value) or isinstance(value, _METHOD_TYPES)
                    if is_method and (name == "__call__" or not name.startswith("_")):
                        stack.enter_context(_tapped(cls, name))
            yield

    def is_under_plain_jax(self) -> bool:
        frame, trace = self._started_in
        return current_trace() is not trace and (current_frame() is frame or under_plain_jax())


_active: contextvars.ContextVar[tuple[Interceptor, ...]] = contextvars.ContextVar(
    "interceptors", default=()
)


def interceptors() -> list[Interceptor]:
    """Those of this thread, outermost first. Another thread may have inherited the context."""
    return [one for one in _active.get() if one._thread == threading.get_ident()]


def intercepted(call: LayerCall, run: Run) -> PyTree:
    active = interceptors()
    if any(one.is_under_plain_jax() for one in active):
        active[-1]._renew_caches()
    for one in reversed(active):
        run = functools.partial(one.on_call, call, run)
    return run()


def known_as(module: Any, known: Container[int]) -> int | None:
    """The id among `known` of the module, or of the one that it is a copy of by `map_values`."""
    while isinstance(module, Module) and id(module) not in known:
        original = module._watch_state.original
        module = None if original is None else original()
    return id(module) if id(module) in known else None


def is_sowing_wanted() -> bool:
    return any(one.takes_sown for one in interceptors())


def report_sown(module: Module, path: str, value: PyTree) -> None:
    for one in interceptors():
        one.on_sown(module, path, value)


def _has_layer_code(cls: type) -> bool:
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return cls not in Module.__mro__ and (issubclass(cls, Module) or not is_standard)


class _Tap(MethodStandIn):
    """Stands in for a method while any thread intercepts. Other threads get the method itself."""

    def __init__(self, cls: type, name: str, method: Any) -> None:
        self.cls, self.name, self.method, self.users = cls, name, method, 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if not interceptors():
            return self.method.__get__(instance, owner)

        @functools.wraps(self.method, updated=())
        def tapped(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(self.method.__get__(None, owner), *args, **kwargs)
            return intercepted(LayerCall(args[0], self.name, self.cls), run) if args else run()

        return tapped.__get__(instance, owner)


_METHOD_TYPES = (Transformed, _Tap, type(jax.jit(lambda: None)))
_tap_lock = threading.Lock()


@contextlib.contextmanager
def _tapped(cls: type, name: str) -> Iterator[None]:
    with _tap_lock:
        tap: Any = vars(cls)[name]
        if not isinstance(tap, _Tap):
            tap = _Tap(cls, name, tap)
            type.__setattr__(cls, name, tap)
        tap.users += 1
    try:
        yield
    finally:
        with _tap_lock:
            tap.users -= 1
            if not tap.users and tap is vars(cls).get(name, cls):
                type.__setattr__(cls, name, tap.method)
