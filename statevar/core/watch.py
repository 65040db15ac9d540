"""How modules and containers tell cached traces what was read, and what has changed."""

from __future__ import annotations

import enum
import weakref
from typing import TYPE_CHECKING, Any, ClassVar

import jax

from statevar import _jax
from statevar.core.cell import Cell, Owner, birth_trace, epochs, next_serial
from statevar.core.frames import current_frame, current_trace, under_plain_jax
from statevar.core.user_code import warn
from statevar.errors import TraceError

#: Observed in place of an attribute's name: which variables and modules the owner holds.
MEMBERS = "<members>"

# A variable that thousands of modules share needs no note of each. The first ones give its path
# in messages, and the last ones show whether an assignment would tie it.
_OLDEST_OWNERS, _NEWEST_OWNERS = 4, 3


class Reading(enum.IntEnum):
    """How much of an attribute a function may depend on, from least to most."""

    #: It was assigned, and what that does depends on what was there.
    REPLACED = enum.auto()
    #: The user's code took it by name, so that code shows which parts it uses.
    BY_NAME = enum.auto()
    WHOLE = enum.auto()


class OpenToJax:
    """Kept by a function or a stack through which plain JAX may trace a model.

    Attributes:
        may_clear: Whether a change to what was traced empties JAX's caches, in place of a warning.
    """

    def __init__(self, may_clear: bool = False) -> None:
        self.may_clear, self.has_warned = may_clear, False


class WatchState:
    """The bookkeeping of one module or container. It is never copied or stored.

    Attributes:
        born: When it was made, as a serial.
        home: The trace that it was made under, or None.
        owners: The modules that it was put on.
        watched: What any trace has read of it. A change to anything else concerns no cache.
        frozen: What plain JAX has traced, and so holds in a cache that we cannot reach.
        members_changed: When a variable, module or container was last put on it or taken off.
        logs: The latest search of its containers, which knows the long ones that hold no member.
        original: For a copy that `map_values` made during a call, the module that it is a copy of.
        variable_places: By attribute, where its plain containers were last seen to hold variables.
    """

    __slots__ = (
        "born",
        "frozen",
        "home",
        "logs",
        "members_changed",
        "original",
        "owners",
        "variable_places",
        "watched",
    )

    def __init__(self) -> None:
        self.born = self.members_changed = next_serial()
        self.home = birth_trace()
        self.owners: tuple[Owner, ...] = ()
        self.watched: set[str] = set()
        self.frozen: dict[str, weakref.ref[OpenToJax]] = {}
        self.logs: Any = None
        self.original: weakref.ref[Watched] | None = None
        self.variable_places: dict[str, list[tuple[Any, ...]]] = {}


class Watched:
    """The base of modules, `VarList` and `VarDict`: objects that announce reads and changes."""

    __slots__ = ()

    #: Attributes that refer to variables which are not this object's own, so have no path here.
    _unwalked: ClassVar[frozenset[str]] = frozenset()
    #: Attributes that can change with no announcement, so that each warm call must look at them.
    _unannounced: ClassVar[frozenset[str]] = frozenset()

    if TYPE_CHECKING:  # each subclass has the slot, since `list` and `dict` allow none in a base

        @property
        def _watch_state(self) -> WatchState: ...


def note_read(owner: Watched, what: str, reading: Reading = Reading.WHOLE) -> None:
    """Tell the open frames that their functions depend on an attribute, or on `MEMBERS`."""
    frame = current_frame()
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
    way_in = frame.open_to_jax
    # For `pure` and stacks, a change of members is refused where the values are passed in.
    if way_in and (what != MEMBERS or way_in.may_clear) and _jax.is_staging(frame.trace):
        owner._watch_state.frozen[what] = weakref.ref(way_in)


def note_change(owner: Watched, *whats: str) -> None:
    """Make warm calls check their guards again, if any trace has read what changed."""
    state = owner._watch_state
    if MEMBERS in whats:
        state.members_changed = next_serial()
    if not state.watched.isdisjoint(whats):
        epochs.structure = next_serial()
    _jax.renew_caches()


def thaw_or_warn(owner: Watched, name: str) -> None:
    """The attribute, or `MEMBERS`, has changed for good."""
    ref = owner._watch_state.frozen.pop(name, None)
    way_in = None if ref is None else ref()
    if way_in is not None and way_in.may_clear:
        jax.clear_caches()
    elif way_in is not None and not way_in.has_warned:
        way_in.has_warned = True
        warn(
            f"{type(owner).__name__}.{name} has changed, but plain JAX has traced a function that "
            "read it through sv.pure or a VariableStack, and will go on using the old value. Use "
            "sv.jit in place of jax.jit, or call sv.pure again after the change."
        )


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
