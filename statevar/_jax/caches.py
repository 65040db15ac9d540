"""JAX's caches of traces: when they would hit, and keeping them from hitting.

`jax.jit`, `lax.scan` and others cache a trace by function, with whatever Python state and
variables it read. If that happens while we stage a function, a later use would get the old trace.

So while we stage, a token of ours is part of the key of all those caches. It is kept from one
staging to the next, since `jax.numpy` would otherwise trace all its functions again, and is only
replaced once something that can change has been read under it. Eager code runs with no token, or
each of its primitives would be compiled again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax

_context = jax.make_user_context(default_value=None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.token = object()
        self.intercepting_token = object()
        self.is_spoiled = False
        #: Whether a variable was read, whose value holds only until the next write or frame.
        self.holds_values = False
        #: Holds the token in JAX's context. It is None outside our stagings.
        self.scope: contextlib.ExitStack | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def own_caches() -> Iterator[None]:
    """Within this, JAX's caches are keyed by this thread's token."""
    if _thread.scope is not None:
        yield
        return
    with contextlib.ExitStack() as scope:
        scope.callback(setattr, _thread, "scope", None)
        _thread.scope = scope.enter_context(contextlib.ExitStack())
        _thread.scope.enter_context(_context(_thread.token))
        yield


def other_caches() -> contextlib.AbstractContextManager[object]:
    """Within this, JAX uses nothing that eager code has cached."""
    return _context("in a frame") if _thread.scope is None else contextlib.nullcontext()


def spoil_caches(*, by_value: bool = False) -> None:
    """What JAX is tracing now depends on something that can change."""
    _thread.is_spoiled = True
    _thread.holds_values |= by_value


def forget_values() -> None:
    """Variables are about to have other values, so JAX must not reuse what read the old ones."""
    if _thread.holds_values:
        renew_caches()


def renew_caches() -> None:
    """From here on, JAX uses nothing that it cached under a spoiled token."""
    if _thread.holds_values and jax.config.jax_check_tracer_leaks:  # type: ignore[attr-defined]
        jax.clear_caches()  # nothing can reach the old entries, but their tracers count as leaked
    if _thread.is_spoiled:
        _thread.token = object()
        _thread.is_spoiled = _thread.holds_values = False
        if _thread.scope is not None:
            _thread.scope.close()
            _thread.scope.enter_context(_context(_thread.token))


_intercepting = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def caches_for_intercepting() -> Iterator[Callable[[], None]]:
    """Within this, no trace that was cached without interception can hide the call of a layer.

    It gives a function to call when JAX may cache a trace that does have such a call in it. Until
    then the token stays, since each new one makes JAX trace and keep its own functions again.
    """
    with contextlib.ExitStack() as scope:

        def renew() -> None:
            _thread.intercepting_token = object()
            scope.close()
            scope.enter_context(_intercepting(_thread.intercepting_token))

        scope.enter_context(_intercepting(_thread.intercepting_token))
        yield renew


@jax.tree_util.register_static
class _Config:
    pass


# JAX does not say which settings are in the key of its caches. So this asks one of those caches:
# the probe makes a new object whenever JAX finds that it has to trace it again.
_config_probe = jax.jit(lambda: _Config())


def current_config() -> object:
    """The same object for as long as JAX itself would reuse a trace (x64, mesh, precision...)."""
    with _context(None):
        return _config_probe.eval_shape()


def explains_cache_misses() -> bool:
    return bool(jax.config.jax_explain_cache_misses)  # type: ignore[attr-defined]


def reset_dispatch(jitted: jax.stages.Wrapped) -> None:
    """Let `jitted` use JAX's C++ dispatch again, after a call of it has raised.

    If the first call with some types raises, JAX sends all later ones through Python, which takes
    several times as long. The public `clear_cache` would drop what has been compiled too.
    """
    jitted._clear_cache()  # type: ignore[attr-defined]
