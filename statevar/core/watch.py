"""How modules and containers tell cached traces what was read, and what has changed."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, ClassVar

from statevar import _jax
from statevar.core.cell import Cell, Owner, birth_trace, epochs, next_serial
from statevar.core.frames import current_frame, current_trace, in_derivative_rule, open_frames
from statevar.errors import TraceError

#: Observed in place of an attribute's name: which variables and modules the owner holds.
MEMBERS = "<members>"

# A variable that thousands of modules share needs no note of each. The first ones give its path
# in messages, and the last ones show whether an assignment would tie it.
_OLDEST_OWNERS, _NEWEST_OWNERS = 4, 3


class WatchState:
    """The bookkeeping of one module or container. It is never copied or stored.

    Attributes:
        born: When it was made, as a serial.
        home: The trace that it was made under, or None.
        owners: The modules that it was put on.
        watched: What any trace has read of it. A change to anything else concerns no cache.
        read_by_rules: What was read where JAX may have cached the result without us.
    """

    __slots__ = ("born", "home", "owners", "read_by_rules", "watched")

    def __init__(self) -> None:
        self.born = next_serial()
        self.home = birth_trace()
        self.owners: tuple[Owner, ...] = ()
        self.watched: set[str] = set()
        self.read_by_rules: set[str] = set()


class Watched:
    """The base of modules, `VarList` and `VarDict`: objects that announce reads and changes."""

    __slots__ = ()

    #: Attributes that refer to variables which are not this object's own, so have no path here.
    _unwalked: ClassVar[frozenset[str]] = frozenset()

    if TYPE_CHECKING:  # each subclass has the slot, since `list` and `dict` allow none in a base

        @property
        def _watch_state(self) -> WatchState: ...


def note_read(owner: Watched, what: str) -> None:
    """Tell every open frame that its function depends on an attribute, or on `MEMBERS`."""
    frame = current_frame()
    # With no frame, any trace may be that of a rule in a compiled function of ours.
    by_rule = current_trace() is not _jax.EAGER if frame is None else in_derivative_rule(frame)
    if by_rule and owner._watch_state.home is None:
        # JAX caches a rule's trace beyond the reach of our guards.
        owner._watch_state.read_by_rules.add(what)
    for frame in open_frames():
        frame.observe(owner, what)


def note_change(owner: Watched, *whats: str) -> None:
    """Make warm calls check their guards again, if any trace has read what changed."""
    state = owner._watch_state
    if not state.read_by_rules.isdisjoint(whats):
        epochs.traces = epochs.structure = next_serial()
    elif not state.watched.isdisjoint(whats):
        epochs.structure = next_serial()


def may_change(owner: Watched) -> bool:
    """Whether a change would happen once for each call: outside traces, or in the owner's own."""
    trace, home = current_trace(), owner._watch_state.home
    return trace is _jax.EAGER or (home is not None and home() is trace)


def changed_in_trace(subject: str) -> TraceError:
    return TraceError(
        f"Cannot change {subject} inside a transform: the function is traced, so the change would "
        "not be repeated at each call or step. Make the change outside, or keep the value in an "
        "sv.Variable and assign that."
    )


def note_owner(member: Cell | WatchState, owner: Watched, name: str) -> None:
    """Remember that `owner` holds a variable or module under `name`, for messages and for ties."""
    others = [known for known in member.owners if known.is_other_than(owner)]
    oldest, rest = others[:_OLDEST_OWNERS], others[_OLDEST_OWNERS:]
    member.owners = (*oldest, *rest[-_NEWEST_OWNERS:], Owner(weakref.ref(owner), name))
