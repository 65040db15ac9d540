"""Which transforms are running. JAX has one trace object for each, linked to the one around it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.core
import jax.experimental
from jax.extend import core, source_info_util

from statevar._jax.avals import Aval

#: A `jax.core.Trace`. Outside this folder, traces are only compared by identity.
Trace: TypeAlias = object
Tracer = jax.core.Tracer

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX_DIR = os.path.dirname(jax.__file__) + os.sep

# JAX's messages then point at the user's line, not at the operator of ours that it called.
source_info_util.register_exclusion(PACKAGE_DIR)

# Every read of a variable calls this, and a partial is faster than a function of ours.
current_trace: Callable[[], Trace] = functools.partial(core.find_top_trace, ())
under_trace = core.set_current_trace
outside_traces = jax.core.eval_context

with outside_traces():
    #: The trace that is current when no transform runs.
    EAGER: Trace = current_trace()

# These run the user's function at every call. Any other trace may record it once and cache it.
_UNCACHED_TRACES = frozenset({"BatchTrace", "JVPTrace", "LinearizeTrace"})


def enclosing_traces(trace: Trace) -> Iterator[Trace]:
    """`trace` and those it was started under. JAX cuts the chain for derivative rules."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def traces_around_shard_maps() -> Iterator[Trace]:
    """JAX cuts the chain for the body of a `shard_map` too. Its own functions know the rest."""
    file = inspect.unwrap(jax.shard_map).__code__.co_filename
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == file and frame.f_code.co_varnames[:1] == ("trace",):
            yield frame.f_locals["trace"]
        frame = frame.f_back


def may_be_cached(trace: Trace) -> bool:
    """Whether JAX may keep what a function closed over under `trace`, and use it again."""
    return trace is not EAGER and type(trace).__name__ not in _UNCACHED_TRACES


def traced_functions() -> list[Any]:
    """The functions by which JAX's caches will know the traces under way, the outermost first."""
    found: list[Any] = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        is_tracing = frame.f_code.co_name.startswith("trace_to_jaxpr")
        if is_tracing and frame.f_globals["__name__"].startswith("jax."):
            function: Any = frame.f_locals.get("fun")
            found.insert(0, function.f if type(function).__name__ == "WrappedFun" else function)
        frame = frame.f_back
    # A rule is traced late, for a staged function whose guards cover it.
    is_rule = found and "custom_derivatives" in str(getattr(found[0], "__module__", ""))
    return [] if is_rule else found


def is_staging(trace: Trace = None) -> bool:
    """Whether operations are being recorded rather than run, by default under the current trace."""
    return any(map(may_be_cached, enclosing_traces(trace or current_trace())))


@contextlib.contextmanager
def released_on_error() -> Iterator[None]:
    """JAX empties a trace only if it succeeds. One that fails would hold its constants for good."""
    try:
        yield
    except BaseException:
        current_trace().invalidate()  # type: ignore[attr-defined]
        raise


def jit_is_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def shows_all_frames() -> bool:
    """Whether the user has asked for tracebacks with nothing left out."""
    return bool(jax.config.jax_traceback_filtering == "off")  # type: ignore[attr-defined]


def differs_by_lane(value: object, vmap_trace: Trace) -> bool:
    """Whether `value` has an axis for the lanes of that `vmap`."""
    is_of_this_vmap = getattr(value, "_trace", None) is vmap_trace
    return is_of_this_vmap and getattr(value, "batch_dim", None) is not None


@functools.cache
def _callback_files() -> frozenset[str]:
    makers = jax.pure_callback, jax.experimental.io_callback, jax.debug.callback
    return frozenset(inspect.unwrap(maker).__code__.co_filename for maker in makers)


def in_callback() -> bool:
    """Whether JAX is running a host callback in this thread. It searches the stack, so is slow."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename in _callback_files():
            return True
        frame = frame.f_back
    return False


def is_listener(frame: types.FrameType) -> bool:
    """Whether `jax.monitoring` made this call, as it does whenever JAX has traced a function."""
    caller = frame.f_back
    return caller is not None and caller.f_globals is jax.monitoring.record_event.__globals__


def hands_arguments_on(code: types.CodeType) -> bool:
    """Whether code of JAX or statevar reads nothing of an object that it gives to a function.

    It would make a copy of a dict whose items it needs. But `jax.tree.map` shows the dict itself to
    `is_leaf`, and a function with derivative rules keeps it for those.
    """
    file = code.co_filename
    is_exception = file.endswith(("tree_util.py", "trees.py", "custom_derivatives.py"))
    return file.startswith((PACKAGE_DIR, JAX_DIR)) and not is_exception


# It has no implementation: the trace that holds it is thrown away before anything runs.
_slot = core.Primitive("statevar_slot")
_slot.def_abstract_eval(lambda *, aval: aval)


def new_slot(trace: Trace, aval: Aval) -> jax.Array:
    """A tracer of `trace` that stands for a value which is supplied later."""
    with under_trace(trace):
        return _slot.bind(aval=aval)


def derivative_rules(obj: object) -> list[object]:
    """The functions that JAX may call to differentiate `obj`, long after it has traced that."""
    if isinstance(obj, jax.custom_jvp):
        return [obj.jvp]
    if isinstance(obj, jax.custom_vjp):
        return [obj.fwd, obj.bwd]
    return []


def is_nan_error(error: Exception) -> bool:
    """Whether `jax.debug_nans` raised it. From a nested `jit`, JAX 0.10 lets its own class out."""
    is_internal = type(error).__name__ == "InternalFloatingPointError"
    return is_internal or isinstance(error, FloatingPointError)
