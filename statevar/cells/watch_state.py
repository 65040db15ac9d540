"""The bookkeeping that every variable, module and container has. It is never copied or stored."""

from __future__ import annotations

import enum
import itertools
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from statevar import _jax
from statevar._util.trees import Stateful

#: Orders the births of variables and modules against the opening of frames.
next_serial = itertools.count().__next__

#: Stands in place of an attribute's name for which variables and modules the owner holds.
MEMBERS = "<members>"

# A variable that thousands of modules share needs no note of each. The first ones give its path
# in messages, and the last ones show whether an assignment would tie it.
_OLDEST_OWNERS, _NEWEST_OWNERS = 4, 3

_NONE_YET: frozenset[int] = frozenset()


class _Epochs:
    """Stamps that let a warm call skip its checks. Each takes a new serial on a change."""

    __slots__ = ("holders", "structure", "traces")

    def __init__(self) -> None:
        self.structure = -1  # a watched attribute, a container or a variable's type
        self.holders = -1  # which cells keep their value in which `Holder`
        self.traces = -1  # something that invalidates every cached trace


epochs = _Epochs()


class Owner(NamedTuple):
    """A module or container that something was put on, and the name that it has there."""

    ref: weakref.ref[Any]
    name: str

    def is_other_than(self, obj: object) -> bool:
        """False once the owner has been collected, too."""
        owner = self.ref()
        return owner is not None and owner is not obj


class WatchState:
    """What cached traces and messages need to know about one variable, module or container.

    Attributes:
        born: When it was made, as a serial.
        home: The trace that it was made under, or None. It is weak, or JAX would report a leak.
        owners: The modules and containers that it was put on.
        watched: What any trace has read of it. A change to anything else concerns no cache.
        baked_in: The attributes that plain JAX has traced, and so holds in a cache that we cannot
            reach. Each has the `OpenToJax` through which it was read.
        traced_by: Those that it has read with no way in of ours, and the functions that it traced.
        has_emptied_caches: Whether a change to it has made us empty JAX's caches.
        members_changed: When a variable, module or container was last put on it or taken off.
        is_target_known: For an optimizer, whether the user has taken its model from it.
        logs: The latest search of its containers, which knows the long ones that hold no member.
        original: For a copy that `map_values` made during a call, the module that it is a copy of.
        variable_places: By attribute, where its plain containers were last seen to hold variables.
    """

    __slots__ = (
        "baked_in",
        "born",
        "has_emptied_caches",
        "home",
        "is_target_known",
        "logs",
        "members_changed",
        "original",
        "owners",
        "traced_by",
        "variable_places",
        "watched",
    )

    def __init__(self) -> None:
        self.born = self.members_changed = next_serial()
        trace = _jax.current_trace()
        self.home = None if trace is _jax.EAGER or trace is None else weakref.ref(trace)
        self.owners: tuple[Owner, ...] = ()
        self.watched: set[str] = set()
        self.baked_in: dict[str, weakref.ref[Any]] = {}
        self.traced_by: dict[str, list[weakref.ref[Any]]] | None = None
        self.has_emptied_caches = self.is_target_known = False
        self.logs: Any = None
        self.original: weakref.ref[Watched] | None = None
        self.variable_places: dict[str, list[tuple[Any, ...]]] = {}

    def home_trace(self) -> _jax.Trace:
        """The trace under which the object may be changed."""
        return _jax.EAGER if self.home is None else self.home()

    def note_owner(self, owner: Watched, name: str) -> None:
        """Remember that `owner` holds the object under `name`, for messages and for ties."""
        others = [known for known in self.owners if known.is_other_than(owner)]
        oldest, rest = others[:_OLDEST_OWNERS], others[_OLDEST_OWNERS:]
        self.owners = (*oldest, *rest[-_NEWEST_OWNERS:], Owner(weakref.ref(owner), name))


class VariableState(WatchState):
    """A variable's watch state, which its cells share. As text, it names the variable.

    Attributes:
        variable: It is weak, since cached traces hold cells and must keep no model alive.
        site: The file and line that made the variable.
        is_rebuilt: Whether it was made as a pytree, as by `jax.lax.stop_gradient(variable)`.
        has_warned_of_memory: Whether an array in another kind of memory was assigned to it.
        is_in_class_body: Whether it was made there, as the default of a dataclass's field is.
        raw_mappings: Hashes of the keys of the mappings in which its raw value was handed out.
        has_warned_of_raw: Whether it was given a raw value that may have been meant as its value.
    """

    __slots__ = (
        "has_warned_of_memory",
        "has_warned_of_raw",
        "is_in_class_body",
        "is_rebuilt",
        "raw_mappings",
        "site",
        "variable",
    )

    def __init__(self, variable: Any, site: str | None) -> None:
        _jax.check_assumptions()
        super().__init__()
        self.variable, self.site, self.is_rebuilt = weakref.ref(variable), site, False
        self.is_in_class_body = self.has_warned_of_memory = self.has_warned_of_raw = False
        self.raw_mappings = _NONE_YET

    def __str__(self) -> str:
        variable = self.variable()
        kind = "variable" if variable is None else type(variable).__name__
        path = _known_path(self.owners)
        name = f"{kind} '{path}'" if path else f"the {kind}"
        return f"{name} (made at {self.site})" if self.site else name


def _known_path(owners: tuple[Owner, ...]) -> str:
    """The path up through the modules that were last seen holding a variable."""
    names: list[str] = []
    passed: dict[int, object] = {}
    while True:
        living = ((owner, name) for ref, name in owners if (owner := ref()) is not None)
        owner, name = next(living, (None, ""))
        if owner is None or id(owner) in passed:
            return ".".join(reversed(names))
        passed[id(owner)] = owner
        names.append(name)
        owners = owner._watch_state.owners


class HasWatchState(Stateful):
    """The base of variables, and of all that is `Watched`."""

    __slots__ = ()

    if TYPE_CHECKING:  # each subclass has the slot, since `list` and `dict` allow none in a base

        @property
        def _watch_state(self) -> WatchState: ...


class Watched(HasWatchState):
    """The base of modules, `VarList` and `VarDict`, which announce every read and change."""

    __slots__ = ()

    #: Attributes that refer to variables which are not this object's own, so have no path here.
    _unwalked: ClassVar[frozenset[str]] = frozenset()


class Reading(enum.IntEnum):
    """How much of an attribute a function may depend on, from least to most."""

    #: It was assigned, and what that does depends on what was there.
    REPLACED = enum.auto()
    #: The user's code took it by name, so that code shows which parts it uses.
    BY_NAME = enum.auto()
    WHOLE = enum.auto()


class Observation(NamedTuple):
    """A read that an object announced while a function was traced."""

    owner: HasWatchState
    #: The name of an attribute, or `MEMBERS`.
    what: str
    reading: Reading
    #: What the attribute held then. Another thread may replace it before the trace ends.
    value: object
