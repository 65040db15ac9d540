"""How modules and containers tell cached traces what was read, and what has changed."""

from __future__ import annotations

import weakref
from typing import Any

from statevar import _jax
from statevar.core.cell import birth_trace, epochs, next_serial
from statevar.core.frames import current_frame, current_trace, in_derivative_rule, open_frames
from statevar.errors import TraceError

#: Observed in place of an attribute's name: which variables and modules the owner holds.
MEMBERS = "<members>"


class Life:
    """The bookkeeping of one module or container. It is never copied or stored."""

    __slots__ = ("born", "home", "links", "read_by_rules", "watched")

    def __init__(self) -> None:
        self.born = next_serial()
        self.home = birth_trace()
        self.links: tuple[tuple[weakref.ref[Any], str], ...] = ()
        self.watched: set[str] = set()
        self.read_by_rules: set[str] = set()


def note_read(owner: Any, what: str) -> None:
    frame = current_frame()
    # With no frame, any trace may be that of a rule in a compiled function of ours.
    by_rule = current_trace() is not _jax.EAGER if frame is None else in_derivative_rule(frame)
    if by_rule and owner._life.home is None:
        # JAX caches a rule's trace beyond the reach of our guards.
        owner._life.read_by_rules.add(what)
    for frame in open_frames():
        frame.observe(owner, what)


def note_change(owner: Any, *whats: str) -> None:
    life = owner._life
    if not life.read_by_rules.isdisjoint(whats):
        epochs.traces = epochs.structure = next_serial()
    elif not life.watched.isdisjoint(whats):
        epochs.structure = next_serial()


def may_change(owner: Any) -> bool:
    trace, home = current_trace(), owner._life.home
    return trace is _jax.EAGER or (home is not None and home() is trace)


def changed_in_trace(subject: str) -> TraceError:
    return TraceError(
        f"Cannot change {subject} inside a transform: the function is traced, so the change would "
        "not be repeated at each call or step. Make the change outside, or keep the value in an "
        "sv.Variable and assign that."
    )


def link(member: Any, owner: Any, name: str) -> None:
    """Remember that `owner` holds the cell or `Life` given, for messages and for ties."""
    kept = [(ref, n) for ref, n in member.links if ref() is not None and ref() is not owner]
    # A variable that thousands of modules share needs no link to each of them.
    member.links = (*kept[:4], *kept[4:][-3:], (weakref.ref(owner), name))
