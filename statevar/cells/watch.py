"""How modules, containers and variables tell cached traces what was read, and what has changed."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from statevar import _jax
from statevar.cells import plain_jax
from statevar.cells.frames import Frame, current_frame, current_trace, open_frames, under_plain_jax
from statevar.cells.watch_state import MEMBERS, HasWatchState, Reading, epochs, next_serial
from statevar.errors import TraceError


def note_read(owner: HasWatchState, what: str, reading: Reading = Reading.WHOLE) -> None:
    """Tell the open frames that their functions depend on an attribute, or on `MEMBERS`."""
    frame = current_frame()
    if what != MEMBERS and _is_for_a_cache_of_jax(frame):
        plain_jax.note_traced_attribute(owner, what, frame is not None and frame.is_staged)
    if frame is None:
        return
    original = owner._watch_state.original
    if original is not None and (source := original()) is not None:
        note_read(source, what, reading)
    if under_plain_jax():
        _jax.spoil_caches()
    while True:
        if frame.has_set(owner, what):  # so the value does not come from further out
            return
        frame.observe(owner, what, reading)
        if frame.parent is None:
            break
        frame = frame.parent
    if frame.open_to_jax is not None and _jax.is_staging(frame.trace):
        plain_jax.bake_in_attribute(owner, what, frame.open_to_jax)


def _is_for_a_cache_of_jax(frame: Frame | None) -> bool:
    """Whether plain JAX is tracing here, or around our transforms, with no way in of ours."""
    if frame is None:
        return _jax.is_staging()
    is_staged = frame.is_staged
    while frame.parent is not None:
        frame = frame.parent
    if frame.open_to_jax is not None and _jax.is_staging(frame.trace):
        return False
    return _jax.is_staging(frame.outer_trace) if is_staged else _jax.is_staging()


def note_change(owner: HasWatchState, *whats: str) -> None:
    """Make warm calls check their guards again, if any trace has read what changed."""
    state = owner._watch_state
    if MEMBERS in whats:
        state.members_changed = next_serial()
    if not state.watched.isdisjoint(whats):
        epochs.structure = next_serial()
    _jax.renew_caches()


def may_change(owner: HasWatchState) -> bool:
    """Whether a change would happen once for each call: outside traces, or in the owner's own."""
    trace = current_trace()
    return trace is _jax.EAGER or owner._watch_state.home_trace() is trace


def undoing_frame() -> Frame | None:
    """The frame that would put an attribute back, unless plain JAX lies between it and here."""
    frame = next((frame for frame in open_frames() if frame.undoes_changes), None)
    return frame if frame is not None and frame.trace is current_trace() else None


def changed_in_trace(subject: str) -> TraceError:
    return TraceError(
        f"Cannot change {subject} inside a transform: the function is traced, so the change would "
        "not be repeated at each call or step. Make the change outside, or keep the value in an "
        "sv.Variable and assign that."
    )


def cannot_add(subject: str) -> TraceError:
    return TraceError(
        f"Cannot change {subject} here, which would add or replace a variable or a module. A loop, "
        "a branch, a vmap or a plain JAX transform cannot do that. If this is a lazy layer or a "
        "cache, call it once before, so that it has its variables. To reset one, assign its .value."
    )


_setting_mode = contextvars.ContextVar("setting_mode", default=False)
is_setting_mode = _setting_mode.get


@contextlib.contextmanager
def setting_mode() -> Iterator[None]:
    """The attributes that are set within this are part of a call of `train`, `eval` or `freeze`."""
    token = _setting_mode.set(True)
    try:
        yield
    finally:
        _setting_mode.reset(token)
