"""`jit`: the cache of traces, and the warm path that goes straight to an executable."""

from __future__ import annotations

import functools
import gc
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import jax
import numpy as np

from statevar import _jax
from statevar._jax import EAGER, current_trace
from statevar._util.trees import is_stateful
from statevar._util.user_code import warn
from statevar.cells.access import all_or_nothing
from statevar.cells.frames import Frame, current_frame, innermost
from statevar.cells.watch_state import epochs
from statevar.engine.arguments import Args, ById, Kwargs, Split, array_types, mark_static
from statevar.engine.capture import StagingFrame, caching
from statevar.errors import StateError
from statevar.graph.callables import Function, Recipe, is_method
from statevar.guards import Reason
from statevar.runtime.ahead_of_time import LoweredCall, Traced
from statevar.runtime.cached_trace import CachedTrace, call_with, stage_call
from statevar.runtime.executable import StaleConfig
from statevar.runtime.jit_options import chosen_arguments
from statevar.runtime.retraces import Retraces
from statevar.runtime.settings import settings
from statevar.transforms.wrapper import Transformed, api_boundary, hide_frames

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

#: How many configurations of a model are kept for one signature, and how many signatures.
_MOST_CONFIGURATIONS = 16
_MOST_SIGNATURES = 512

_open_frame = innermost.get
_SCALARS = frozenset({bool, int, float, complex})


class Jitted(Transformed, Generic[P, R]):
    """A function compiled by `jit`."""

    def __init__(
        self, fn: Callable[P, R], options: dict[str, Any], serves_many_functions: bool = False
    ) -> None:
        super().__init__(Recipe(jit, fn, options))
        self._static = chosen_arguments(fn, options, "static")
        chosen_arguments(fn, options, "donate")  # refuses unknown ones now
        self._has_static = any(self._static)
        self._is_method = is_method(fn)
        #: By the signature of a call, a trace for each configuration, the latest used first.
        self._traces: dict[Hashable, tuple[CachedTrace, ...]] = {}
        self._serves_many_functions = serves_many_functions
        self._retraces = Retraces(serves_many_functions)
        self._emptying_helps, self._has_emptied_caches = True, False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # The warm path. It is spelled out here, since each call of a helper would add 3% to it.
        try:
            key: Hashable = ()
            arrays: Sequence[object] = ()
            nnx_objects: Sequence[object] = ()
            if args or kwargs:
                key, arrays, nnx_objects = self._signature(args, kwargs, [])
            if _open_frame() is None and current_trace() is EAGER and not settings.verify:
                traces = self._traces.get(key)
                if traces:
                    trace = traces[0]
                    guards, program = trace.guards, trace.program
                    is_current = guards.checked_at == epochs.structure and guards.poll()
                    if program is not None and (is_current or guards.hold_outside_frames()):
                        try:
                            outputs = program.run(arrays)
                            if nnx_objects:
                                return trace.finish(outputs, nnx_objects)
                            return None if trace.returns_none else trace.build(outputs)  # type: ignore[return-value]
                        except StaleConfig:
                            pass
                    del traces, trace, guards, program  # an outdated trace must be free to go
            return self._call_cold(args, kwargs)
        except Exception as error:
            if _jax.is_nan_error(error):
                self._raise_at_its_line(args, kwargs)
            hide_frames(error)
            raise

    @api_boundary
    def _raise_at_its_line(self, args: Args, kwargs: Kwargs) -> None:
        """As `jax.jit` does under `jax.debug_nans`, run the function again without compiling."""
        split = self._split(args, kwargs)
        was_donated = any(
            isinstance(x, jax.Array) and not isinstance(x, _jax.Tracer) and x.is_deleted()
            for x in split.arrays
        )
        if _jax.is_staging() or _jax.jit_is_disabled() or was_donated:
            return
        try:
            # A loop shows the line in its body only if it runs in Python.
            with Frame(), jax.disable_jit(self._serves_many_functions):
                call_with(self.recipe.fn, split.join(split.arrays))
        except FloatingPointError as error:
            raise error from error.__cause__
        except StateError:  # not all that can be staged can run eagerly
            return

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True  # whatever its first parameter is called

    def _signature(
        self, args: Args, kwargs: Kwargs, held: list[object]
    ) -> tuple[Hashable, list[object], Sequence[object]]:
        """A call's cache key, arrays and NNX objects. Most calls need no pytree flattened."""
        if not kwargs and not (self._has_static and args):
            key: list[object] = []
            arrays: list[object] = []
            for arg in args:
                kind = type(arg)
                if kind in array_types:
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
                    array_types.add(kind)
                    return self._signature(args, kwargs, held)
                else:
                    break
            else:
                return tuple(key), arrays, ()
        split = self._split(args, kwargs)
        return split.key(held), split.arrays, split.nnx_objects

    def _split(self, args: Args, kwargs: Kwargs) -> Split:
        if self._has_static or self._is_method:
            args, kwargs = mark_static(args, kwargs, *self._static, self._is_method)
        # JAX sorts keywords, but the function may depend on their order.
        return Split((args, [{name: value} for name, value in kwargs.items()]))

    def _call_cold(self, args: Args, kwargs: Kwargs) -> Any:
        if _jax.jit_is_disabled():
            with all_or_nothing():
                return self.recipe.fn(*args, **kwargs)
        held: list[object] = []  # what the result needs stays alive until it is built
        trace, arrays, nnx_objects = self._trace_for(args, kwargs, held)
        is_eager = current_frame() is None and current_trace() is EAGER
        if is_eager and trace.is_reusable:
            return trace.finish(trace.call_as_program(arrays), nnx_objects)
        return trace.finish(trace.call_through_frames(arrays), nnx_objects)

    def _trace_for(
        self, args: Args, kwargs: Kwargs, held: list[object]
    ) -> tuple[CachedTrace, list[object], Sequence[object]]:
        """A trace that suits this call, cached or new, and the call's arrays and NNX objects."""
        key, arrays, nnx_objects = self._signature(args, kwargs, held)
        trace = self._cached(key) if caching.get() else None
        if trace is None:
            if caching.get():
                self._note_miss(key, args)
            trace = self._new_trace(key, self._split(args, kwargs).check(), held)
            self._retraces.note_cost(self._name_for(args), *trace.guards.cost())
            if (model := trace.staged.blueprint.changed_model(nnx_objects)) is not None:
                self._retraces.note_change(self._name_for(args), model)
        elif settings.verify:
            trace.verify(self.recipe, self._split(args, kwargs))
        if trace.is_lasting and caching.get():
            self._remember(key, trace)
        return trace, arrays, nnx_objects

    def _new_trace(self, key: Hashable, split: Split, held: list[object]) -> CachedTrace:
        evict = functools.partial(_evict, weakref.ref(self), key)
        trace = CachedTrace(self.recipe, split, held, evict)
        if (changed := trace.stale_array()) is None:
            return trace
        # JAX's 32-bit copy of an array lasts for as long as any trace has it. Try ours first.
        self._traces = {}
        for inner in trace.guards.jitted_functions():
            inner.clear_cache()
        del trace
        gc.collect()
        trace = CachedTrace(self.recipe, split, held, evict)
        if trace.stale_array() is None:
            return trace
        if self._emptying_helps:
            del trace
            jax.clear_caches()
            gc.collect()
            trace = CachedTrace(self.recipe, split, held, evict)
            self._emptying_helps = trace.stale_array() is None
        if not self._emptying_helps:
            warn(
                f"JAX goes on using the old contents of {changed}, a 64-bit NumPy array that was "
                "changed in place. Give it a 32-bit dtype, or rebind it to a copy after a change."
            )
        elif not self._has_emptied_caches:
            self._has_emptied_caches = True
            warn(
                f"Plain JAX had kept the old contents of {changed}, a 64-bit NumPy array that was "
                "changed in place, so all of JAX's caches were emptied. To avoid that, give it a "
                "32-bit dtype, or rebind it to a copy after a change."
            )
        return trace

    def _cached(self, key: Hashable) -> CachedTrace | None:
        config, frame = _jax.current_config(), current_frame()
        for trace in self._traces.get(key, ()):
            if trace.config is config and trace.guards.hold(frame):
                if frame is not None:
                    trace.guards.replay()
                return trace
        return None

    def _note_miss(self, key: Hashable, args: Args) -> None:
        reason, latest = None, next(iter(self._traces.get(key, ())), None)
        if latest is not None:
            reason = latest.guards.reason_against(current_frame())
            reason = reason or Reason("JAX's configuration changed, or its caches were cleared")
            if reason.wastes_memory:
                _evict(weakref.ref(self), key, latest, reason)
        self._retraces.note_miss(key, self._name_for(args), reason)

    def _name_for(self, args: Args) -> str:
        # The cache of a loop or branch takes the user's functions as its first argument.
        fn = args[0][-1].value if self._serves_many_functions else self.recipe.fn
        return getattr(fn, "__name__", type(fn).__name__)

    def _remember(self, key: Hashable, trace: CachedTrace) -> None:
        # A dict keeps the order of insertion, so its first key is the one used longest ago.
        others = [old for old in self._traces.pop(key, ()) if old is not trace]
        self._traces[key] = (trace, *others)[:_MOST_CONFIGURATIONS]
        if len(self._traces) > _MOST_SIGNATURES:
            oldest = next(iter(self._traces.copy()))  # another thread may be changing the dict
            self._traces.pop(oldest, None)

    @api_boundary
    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The traced program for these arguments or their types, as `jax.jit`'s `trace` gives.

        The variables are among the inputs and outputs of its `jaxpr`. No variable changes.
        """
        held: list[object] = []
        trace, arrays, _ = self._trace_for(args, kwargs, held)
        call = LoweredCall(self.recipe.fn, self._split, self._static, args, kwargs, held)
        return Traced(trace, arrays, call)

    @api_boundary
    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments or their types. Variables are among its inputs.

        What its `compile()` gives is called as this function is. It raises if the model changes.
        """
        return self.trace(*args, **kwargs).lower()

    @api_boundary
    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result, as `sv.eval_shape` gives them. Nothing is run."""
        split = self._split(args, kwargs).check()
        staged, _outer = stage_call(self.recipe, split, StagingFrame(commits=False, may_add=True))
        return staged.result_shapes(adds=True)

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

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self.__func__.trace(self.__self__, *args, **kwargs)._bound_to(self.__self__)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.eval_shape(self.__self__, *args, **kwargs)

    def clear_cache(self) -> None:
        self.__func__.clear_cache()

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


def _evict(
    owner: weakref.ref[Jitted[..., Any]],
    key: Hashable,
    trace: CachedTrace | None,
    reason: Reason | None,
) -> None:
    """Forget a trace once any object that it depended on has been collected."""
    jitted = owner()
    if jitted is not None and trace is not None:
        jitted._retraces.note_drop(key, reason)
        others = tuple(old for old in jitted._traces.pop(key, ()) if old is not trace)
        if others:
            jitted._traces[key] = others


class _Options(TypedDict, total=False):
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    in_shardings: Any
    out_shardings: Any
    keep_unused: bool
    inline: bool
    compiler_options: dict[str, Any] | None
    watch: bool | None


@overload
def jit(fun: Callable[P, R], /, **options: Unpack[_Options]) -> Jitted[P, R]: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fun: Function | None = None, /, **options: Unpack[_Options]) -> Any:
    """Compile a function that reads and writes variables.

    The function finds its variables through closures, `self` or its arguments, and modules and
    variables among the arguments are passed by reference. It is traced again when a global,
    attribute, container or shape that it looked at has changed. The last 16 such configurations are
    kept, and after 12 traces there is one `RetraceWarning`. The cache keeps no model alive.

    Args:
        fun: The function. Leave it out to get a decorator.
        **options: As in `jax.jit`: `static_argnums`, `static_argnames`, `donate_argnums`,
            `donate_argnames`, `in_shardings`, `out_shardings`, `keep_unused`, `inline` and
            `compiler_options`. They apply to arrays, while variables keep their own sharding. JAX's
            deprecated `device` and `backend` are not offered. With `watch=False`, only modules and
            variables are watched for changes, and everything else keeps its first value, as in
            `jax.jit`. A module's lists and dicts then count as part of it, unless they have more
            than 64 items and hold no variable.

    Returns:
        A function that is called as `fun` is. It also has the methods `trace`, `lower`,
        `eval_shape` and `clear_cache`.

    Raises:
        TraceError: When the result is called, if `fun` leaves a module changed in a way that a
            compiled function cannot repeat, such as by counting in a plain attribute.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> @sv.jit
        ... def add(x):
        ...     total.value += x
        >>> add(1.0)
        >>> add(2.0)
        >>> print(total.value)
        3.0
    """
    known = _Options.__annotations__.keys()
    if unknown := options.keys() - known:
        raise TypeError(f"sv.jit has no option {min(unknown)!r}. It takes {', '.join(known)}.")
    return functools.partial(jit, **options) if fun is None else Jitted(fun, dict(options))


def cached_when_eager(
    fn: Function, serves_many_functions: bool = False, **options: Any
) -> Function:
    """`fn`, which stages a user's function, made to do so only once for calls from eager code.

    While JAX is staging, `fn` becomes part of a larger program that has its own cache. With
    `jax.disable_jit()` it has to run at every call.
    """
    jitted = Jitted(fn, options, serves_many_functions)

    def call(*args: object, **kwargs: object) -> object:
        is_eager = not _jax.is_staging() and not _jax.jit_is_disabled()
        return (jitted if is_eager else fn)(*args, **kwargs)

    return call


def compiled_by_function(implementation: Function) -> Function:
    """Cache `implementation(functions, options, *operands)`, as `lax.scan` caches its bodies."""

    @functools.wraps(implementation)
    def unmarked(functions: Sequence[object], options: Hashable, *operands: object) -> object:
        bare = tuple(f.value if isinstance(f, ById) else f for f in functions)
        return implementation(bare, options, *operands)

    cached = cached_when_eager(unmarked, serves_many_functions=True, static_argnums=1)
    return lambda functions, *others: cached(tuple(map(ById, functions)), *others)
