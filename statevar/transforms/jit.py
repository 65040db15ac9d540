"""`jit`: the cache of traces, and the warm path that goes straight to an executable."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import numpy as np

from statevar import _jax
from statevar._jax import EAGER, current_trace
from statevar.core.access import all_or_nothing
from statevar.core.cell import epochs
from statevar.core.frames import current_frame, innermost
from statevar.graph.blueprint import is_stateful
from statevar.transforms.arguments import ById, Split, mark_static
from statevar.transforms.cached_trace import CachedTrace
from statevar.transforms.capture import caching
from statevar.transforms.executable import StaleConfig
from statevar.transforms.jit_options import positions_and_names
from statevar.transforms.wrapper import (
    Transformed,
    api_boundary,
    hide_frames,
    is_method,
)

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

#: How many configurations of a model are kept for one signature, and how many signatures.
_MOST_CONFIGURATIONS = 16
_MOST_SIGNATURES = 512

_open_frame = innermost.get
_array_types: set[type] = set()  # learnt from calls, since making an array would start a backend
_SCALARS = frozenset({bool, int, float, complex})


class Jitted(Transformed, Generic[P, R]):
    """A function compiled by `jit`."""

    def __init__(self, fn: Callable[P, R], options: dict[str, Any]) -> None:
        super().__init__((jit, fn, options))
        self._static = positions_and_names(fn, options, "static")
        positions_and_names(fn, options, "donate")  # refuses unknown ones now
        self._has_static = any(self._static)
        self._is_method = is_method(fn)
        self._traces: dict[Hashable, tuple[CachedTrace, ...]] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            key: Hashable = ()
            arrays: Sequence[Any] = ()
            if args or kwargs:
                key, arrays = self._signature(args, kwargs, [])
            if _open_frame() is None and current_trace() is EAGER:
                traces = self._traces.get(key)
                if traces:
                    trace = traces[0]
                    guards, program = trace.guards, trace.program
                    is_current = guards.checked_at == epochs.structure and not guards.unannounced
                    if program is not None and (is_current or guards.hold_outside_frames()):
                        try:
                            outputs = program.run(arrays)
                            return None if trace.returns_none else trace.build(outputs)  # type: ignore[return-value]
                        except StaleConfig:
                            pass
            return self._call_cold(args, kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    def _signature(self, args: Any, kwargs: Any, held: list[Any]) -> tuple[Hashable, list[Any]]:
        """The cache key and the arrays of a call. Most calls need no pytree flattened."""
        if not kwargs and not (self._has_static and args):
            key: list[Any] = []
            arrays = []
            for arg in args:
                kind = type(arg)
                if kind in _array_types:
                    key.append(arg.aval)
                    arrays.append(arg)
                elif kind is np.ndarray:
                    key.append((arg.shape, arg.dtype))
                    arrays.append(arg)
                elif kind in _SCALARS:
                    key.append(kind)
                    arrays.append(arg)
                elif is_stateful(arg):
                    key.append(id(arg))
                    held.append(arg)
                elif isinstance(arg, jax.Array):
                    _array_types.add(kind)
                    return self._signature(args, kwargs, held)
                else:
                    break
            else:
                return tuple(key), arrays
        split = self._split(args, kwargs)
        return split.key(held), split.arrays

    def _split(self, args: Any, kwargs: Any) -> Split:
        if self._has_static or self._is_method:
            args, kwargs = mark_static(args, kwargs, *self._static, self._is_method)
        # JAX sorts keywords, but the function may depend on their order.
        return Split((args, [{name: value} for name, value in kwargs.items()]))

    def _call_cold(self, args: Any, kwargs: Any) -> Any:
        if _jax.jit_is_disabled():
            with all_or_nothing():
                return self.recipe[1](*args, **kwargs)
        trace, arrays, _alive = self._trace_for(args, kwargs)
        is_eager = current_frame() is None and current_trace() is EAGER
        if is_eager and trace.is_reusable:
            return trace.build(trace.compiled().run_first(arrays))
        return trace.build(trace.call_through_frames(arrays))

    def _trace_for(self, args: Any, kwargs: Any) -> tuple[CachedTrace, list[Any], Any]:
        held: list[Any] = []
        key, arrays = self._signature(args, kwargs, held)
        config, frame = _jax.config_token(), current_frame()
        known = self._traces.get(key, ()) if caching.get() else ()
        for trace in known:
            guards = trace.guards
            if trace.config is config and (
                guards.hold_outside_frames() if frame is None else guards.hold(frame)
            ):
                guards.replay()
                break
        else:
            split, evict = (
                self._split(args, kwargs),
                functools.partial(_evict, weakref.ref(self), key),
            )
            trace = CachedTrace(self.recipe, split.check(), held, evict)
        if trace.is_reusable and caching.get():
            others = [old for old in self._traces.pop(key, ()) if old is not trace]
            self._traces[key] = (trace, *others)[:_MOST_CONFIGURATIONS]
            if len(self._traces) > _MOST_SIGNATURES:
                self._traces.pop(next(iter(self._traces.copy())), None)
        return trace, arrays, held

    @api_boundary
    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments, to inspect. Variables are among its inputs."""
        trace, arrays, _ = self._trace_for(args, kwargs)
        return trace.compiled().lower(arrays)

    def clear_cache(self) -> None:
        """Forget every trace, so that the next call sees Python state that is not watched."""
        self._traces = {}

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __get__(self, instance: None, owner: Any = None) -> Self: ...
        @overload
        def __get__(
            self: Jitted[Concatenate[Any, Q], R], instance: object, owner: Any = None
        ) -> Jitted[Q, R]: ...

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _BoundJitted(self, instance)


# A plain bound method would not pass `self` to `lower`.
class _BoundJitted(functools.partial[Any]):
    __doc__ = property(lambda self: self.func.__doc__)  # type: ignore[assignment]
    __self__ = property(lambda self: self.args[0])
    __func__ = property(lambda self: self.func)
    __name__ = property(lambda self: self.func.__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.func, self.args[0]))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.lower(self.__self__, *args, **kwargs)

    def clear_cache(self) -> None:
        self.__func__.clear_cache()

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


def _evict(owner: weakref.ref[Jitted[..., Any]], key: Hashable, trace: CachedTrace | None) -> None:
    """Forget a trace once any object that it depended on has been collected."""
    jitted = owner()
    if jitted is not None and trace is not None:
        others = tuple(old for old in jitted._traces.pop(key, ()) if old is not trace)
        if others:
            jitted._traces[key] = others


_OPTIONS = {
    *("compiler_options", "inline", "keep_unused", "in_shardings", "out_shardings"),
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
}


@overload
def jit(fun: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fun: Any = None, /, **options: Any) -> Any:
    """Compile a function that reads and writes variables.

    Variables and modules among the arguments are passed by reference. The function is traced again
    when an attribute, container or shape that it looked at has changed.

    Args:
        fun: The function. Leave it out to get a decorator.
        **options: As in `jax.jit`: `static_argnums`, `static_argnames`, `donate_argnums`,
            `donate_argnames`, `in_shardings`, `out_shardings`, `keep_unused`, `inline` and
            `compiler_options`. They apply to arrays; variables keep their own sharding.
    """
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"sv.jit has no option {name!r}. It takes {', '.join(sorted(_OPTIONS))}.")
    return functools.partial(jit, **options) if fun is None else Jitted(fun, options)


def compiled_by_function(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """Cache `implementation(functions, options, *operands)`, as `lax.scan` caches its bodies."""
    jitted = Jitted(implementation, {"static_argnums": (1,)})

    def call(functions: tuple[Any, ...], options: tuple[Any, ...], *operands: Any) -> Any:
        if _jax.is_staging() or _jax.jit_is_disabled():
            return implementation(functions, options, *operands)
        return jitted(tuple(map(ById, functions)), options, *operands)

    return call
