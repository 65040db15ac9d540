"""Seeing the calls of layers while a model is traced, and leaving their marks in the jaxpr.

Each call runs in a name scope of its own, and what it returns passes through a named identity.
Both survive any nesting of transforms, so the jaxpr alone says which calls there were.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from statevar.core.variable import Variable
from statevar.engine.arguments import Args, Kwargs
from statevar.graph import trees
from statevar.graph.callables import Function
from statevar.graph.module import Module
from statevar.graph.trees import PyTree
from statevar.graph.walk import is_stateful
from statevar.interop import flax_base
from statevar.reports.dataflow.layers import Layer, Structure
from statevar.transforms.wrapper import Transformed

#: Starts the name of a call's scope, and of its marks. The call's number follows.
TAG = "statevar_call_"

_recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("rec", default=None)


@dataclasses.dataclass
class TracedCall:
    """One run of a layer's Python code. JAX may drop it, or use it more than once."""

    layer: Layer
    method: str
    #: The result with a shape for each array, as the caller got it.
    output_shape: Any = None
    #: The size of each marked array, which is larger in the jaxpr under `vmap`.
    sizes: list[int] = dataclasses.field(default_factory=list)


class Recorder:
    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.calls: list[TracedCall] = []
        self.running: list[Layer] = []
        self._thread = threading.get_ident()
        self._cleanup = contextlib.ExitStack()

    def intercept(self, module: object, method: str, run: Callable[[], PyTree]) -> PyTree:
        known = self.structure.modules.get(id(module))
        return run() if known is None else self.record(known[1], method, run)

    def _observe_flax(
        self, inner: flax_base.InnerLayer, call: Function, args: Args, kwargs: Kwargs
    ) -> PyTree:
        known = self.structure.modules.get(id(inner.module))
        run = functools.partial(call, *args, **kwargs)
        if known is None or self._thread != threading.get_ident():
            return run()
        layer = known[1].at(inner.path)
        layer.type = inner.type_name
        if inner.path:
            # Linen's `jit` shares one trace between layers that differ only in name, and the second
            # would pass for the first. JAX's caches go by this metadata, so a new value parts them.
            self._cleanup.enter_context(set_xla_metadata(statevar_call=len(self.calls)))
        return self.record(layer, "__call__", run)

    def record(self, layer: Layer, method: str, run: Callable[[], PyTree]) -> PyTree:
        if self.running and self.running[-1] is layer:  # a helper method, or `super()`
            return run()
        call, tag = TracedCall(layer, method), f"{TAG}{len(self.calls)}"
        self.calls.append(call)
        self.running.append(layer)

        def marked(leaf: object) -> object:
            if not isinstance(leaf, jax.Array):
                return leaf
            call.sizes.append(leaf.size)
            return checkpoint_name(leaf, tag)

        try:
            with jax.named_scope(tag):
                result = mapped(marked, run())
                if not call.sizes:
                    checkpoint_name(False, tag)
        finally:
            self.running.pop()
        call.output_shape = _shapes(result)
        return result

    @contextlib.contextmanager
    def active(self, classes: Iterable[type]) -> Iterator[None]:
        """Within this, calls of the public methods of `classes` in this thread are intercepted."""
        with self._cleanup as stack:
            stack.enter_context(set_xla_metadata(statevar_call=-1))  # the last to be undone
            stack.callback(_recorder.reset, _recorder.set(self))
            stack.callback(flax_base.observer.reset, flax_base.observer.set(self._observe_flax))
            bases = itertools.chain.from_iterable(cls.__mro__ for cls in classes)
            for cls in filter(_is_users, set(bases)):
                for name, value in list(vars(cls).items()):
                    is_method = inspect.isfunction(value) or isinstance(value, _METHOD_TYPES)
                    if is_method and (name == "__call__" or not name.startswith("_")):
                        stack.enter_context(_tapped(cls, name))
            yield


def _is_users(cls: type) -> bool:
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return cls not in Module.__mro__ and (issubclass(cls, Module) or not is_standard)


def mapped(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """What holds no array stays the very object that the model gave or was given."""
    return trees.map_leaves(function, tree, is_stateful, keep_unchanged=True)


def _shapes(result: PyTree) -> PyTree:
    """A shape for an array, a list or dict of them for a container, and None without arrays."""
    if isinstance(result, jax.Array | Variable):
        return tuple(result.shape)
    if isinstance(result, dict):
        by_key = {key: _shapes(item) for key, item in result.items()}
        return {key: shape for key, shape in by_key.items() if shape is not None} or None
    items = result
    if not isinstance(result, tuple | list):
        items = [x for x in jax.tree.leaves(result, is_leaf=is_stateful) if x is not result]
    return [shape for shape in map(_shapes, items) if shape is not None] or None


class _Tap:
    """Stands in for a method while any thread records. Other threads get the method itself."""

    def __init__(self, name: str, method: Any) -> None:
        self.name, self.method, self.users = name, method, 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound, recorder = self.method.__get__(instance, owner), _recorder.get()
        if recorder is None or recorder._thread != threading.get_ident():
            return bound

        @functools.wraps(self.method, updated=())
        def tapped(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(self.method.__get__(None, owner), *args, **kwargs)
            now = _recorder.get()  # the model may have kept this function
            return now.intercept(args[0], self.name, run) if now and args else run()

        return tapped.__get__(instance, owner)


_METHOD_TYPES = (Transformed, _Tap, type(jax.jit(lambda: None)))
_tap_lock = threading.Lock()


@contextlib.contextmanager
def _tapped(cls: type, name: str) -> Iterator[None]:
    with _tap_lock:
        tap: Any = vars(cls)[name]
        if not isinstance(tap, _Tap):
            tap = _Tap(name, tap)
            type.__setattr__(cls, name, tap)
        tap.users += 1
    try:
        yield
    finally:
        with _tap_lock:
            tap.users -= 1
            if not tap.users and tap is vars(cls).get(name, cls):
                type.__setattr__(cls, name, tap.method)
