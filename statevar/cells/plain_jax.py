"""The one policy for state that is used under a plain JAX transform, such as `lax.scan`.

No write may cross such a transform, since nothing would carry the new value out of it. A read may
always cross `jax.grad` and `jax.vmap`, which run their function at every call. Any other transform
may trace its function once, and bake what that read into a cache. Then it depends on the reader:

| The read is made                       | Result                                                 |
|----------------------------------------|--------------------------------------------------------|
| inside `sv.jit` or another staging     | allowed, since JAX's caches there have a key of ours   |
| by a `VariableStack` that is joined    | allowed, with a warning if the value is then used      |
| through `as_function`                  | baked in; the next change empties JAX's caches         |
| of a variable made under an outer trace| the same; it lives for one trace, so seldom changes    |
| by `export`, or in a line search       | allowed, since that trace is never used again          |
| by a signal handler                    | allowed, since it is no part of the traced function    |
| in any other way                       | refused                                                |

A module's attributes are plain Python, so reading them is never refused. If one changes after JAX
has traced it, `as_function` empties JAX's caches, and any other way of reading it gives a warning
if the traced function is still there to be called.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from statevar import _jax
from statevar._util.signals import in_handler
from statevar._util.user_code import is_users, warn
from statevar.cells.watch_state import MEMBERS, HasWatchState, VariableState, WatchState
from statevar.errors import TraceError


class IfCached(enum.Enum):
    """What becomes of a read that JAX would keep in a cache which we do not control."""

    REFUSE = enum.auto()
    #: Give a binding that warns if its value is used.
    MARK_STALE = enum.auto()
    #: Allow it, at the price of emptying JAX's caches when the variable changes.
    BAKE_IN = enum.auto()
    ALLOW = enum.auto()


def cached_read(
    variable: VariableState, wanted: IfCached, *, is_staged: bool, is_from_frame: bool
) -> IfCached:
    """Decide about a read that JAX may cache, and raise if it is refused.

    Args:
        variable: What is read.
        wanted: What the reader asks for.
        is_staged: Whether the read is made while we stage a function.
        is_from_frame: Whether the value is a frame's. No change of that would be noticed.
    """
    if is_staged:
        _jax.spoil_caches(by_value=True)
        return IfCached.ALLOW
    if wanted is IfCached.MARK_STALE:
        return wanted
    if not is_from_frame and (wanted is IfCached.BAKE_IN or variable.home is not None):
        return IfCached.BAKE_IN
    if wanted is IfCached.ALLOW or in_handler():
        return IfCached.ALLOW
    raise TraceError(
        f"Reading {variable} here would let JAX freeze its value into cached code (jax.jit, "
        "lax.scan, lax.cond, jax.checkpoint, a solver or sampler...). Put sv.jit around the "
        "outermost such call, as in sv.jit(lambda: solve(model))(). If the code assigns variables "
        "too, and for eval_shape, make_jaxpr and export, use statevar's own transform. Or "
        "read its .value before that call, as a custom derivative rule or a scan inside "
        "sv.sample_priors needs. For a solver's adjoint, use sv.as_function inside sv.jit."
    )


def refuse_write(subject: object, is_stream: bool) -> NoReturn:
    by_hand = "return the value and assign it outside"
    if is_stream:
        by_hand = "draw a key outside and pass it in"
    raise TraceError(
        f"Writing {subject} inside a plain JAX transform would leak a tracer into it. Use "
        "statevar's transform (sv.jit, sv.grad, sv.scan, sv.for_loop for lax.map, sv.remat for "
        f"jax.checkpoint...), {by_hand}, or carry the state with sv.pure or a VariableStack."
    )


class OpenToJax:
    """Kept by a function or a stack through which plain JAX may trace a model.

    Attributes:
        may_clear: Whether a change to what was traced empties JAX's caches, in place of a warning.
    """

    def __init__(self, may_clear: bool = False) -> None:
        self.may_clear, self.has_warned = may_clear, False


#: The cells whose value is baked in.
baked_cells: weakref.WeakSet[Any] = weakref.WeakSet()


def bake_in_attribute(owner: HasWatchState, what: str, way_in: OpenToJax) -> None:
    # For `pure` and stacks, a change of members is refused where the values are passed in.
    if what != MEMBERS or way_in.may_clear:
        owner._watch_state.baked_in[what] = weakref.ref(way_in)


def note_traced_attribute(owner: HasWatchState, name: str, is_staged: bool) -> None:
    """Plain JAX is tracing a function that reads the attribute, and will cache what that gives."""
    state = owner._watch_state
    if state.home is not None:
        return
    state.traced_by = state.traced_by or {}
    known = [ref for ref in state.traced_by.get(name, ()) if ref() is not None]
    # Under a staging of ours, JAX's caches have our key. So there only the outermost counts.
    for depth, function in enumerate(_jax.traced_functions()[: 1 if is_staged else None]):
        if not depth or is_users(getattr(function, "__module__", None) or "jax"):
            with contextlib.suppress(TypeError):  # it takes no weak references
                known += [] if weakref.ref(function) in known else [weakref.ref(function)]
    state.traced_by[name] = known


def _is_any_in_use(functions: Sequence[weakref.ref[Any]]) -> bool:
    if any(function() is not None for function in functions):
        gc.collect()  # a function that was traced once, and dropped, may be in a cycle
    return any(function() is not None for function in functions)


def before_new_value(cell: Any) -> None:
    """The cell is about to have another value."""
    if not cell.is_baked_in:
        return
    # A trace that is under way will be cached yet, with what it has read of the others.
    forgotten = [cell] if _jax.is_staging() else list(baked_cells)
    for each in forgotten:
        each.is_baked_in = False
        baked_cells.discard(each)
    _empty_caches(cell.state, cell)


def after_new_attribute(owner: HasWatchState, what: str) -> None:
    """An attribute, or `MEMBERS`, has changed for good."""
    ref = owner._watch_state.baked_in.pop(what, None)
    way_in = None if ref is None else ref()
    subject, traced_by = f"{type(owner).__name__}.{what}", owner._watch_state.traced_by or {}
    functions = traced_by.pop(what, ())
    if way_in is None:
        if _is_any_in_use(functions):
            warn(
                f"{subject} has changed, but jax.jit, a solver or other JAX code has traced a "
                "function that read it, and may go on using the old value. Put sv.jit around that "
                "call, as in sv.jit(lambda: solve(model))(). To change the value without compiling "
                "again, also hold it in an sv.Parameter."
            )
    elif way_in.may_clear:
        _empty_caches(owner._watch_state, subject)
    elif not way_in.has_warned:
        way_in.has_warned = True
        warn(
            f"{subject} has changed, but plain JAX has traced a function that read it through "
            "sv.pure or a VariableStack, and will go on using the old value. Use sv.jit in place "
            "of jax.jit, or call sv.pure again after the change."
        )


def _empty_caches(state: WatchState, subject: object) -> None:
    """JAX cannot forget just one trace."""
    jax.clear_caches()
    if not state.has_emptied_caches:
        state.has_emptied_caches = True
        warn(
            f"Plain JAX has compiled a function with the old value of {subject}, so each change of "
            "it empties all of JAX's caches, and everything is compiled again. Put sv.jit around "
            "the call of JAX or the solver, as in sv.jit(lambda: solve(f, params)), or pass the "
            "value to the function as an argument."
        )
