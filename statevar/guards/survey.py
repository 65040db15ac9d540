"""Going from a traced function to every object that it read, and making a guard for each step.

The notebook knows objects only by id. A guard needs the way to one, such as the global `cfg` and
then its attribute `optimizer`, so that it notices when either step leads somewhere else.

This happens once the trace has ended, so what the function itself changed counts for nothing.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from statevar._util.settings_key import is_same_setting
from statevar.cells.watch_state import HasWatchState
from statevar.guards import places
from statevar.guards.expectations import (
    Equal,
    Expectation,
    Refer,
    expectation_for,
    has_identity,
    is_a,
    is_method,
    is_value,
)
from statevar.guards.notebook import (
    OWN_CHANGES,
    UNKNOWN,
    Action,
    Extent,
    Facts,
    Note,
    Notebook,
    key_of,
)
from statevar.guards.places import Guard, Place, Root, Step
from statevar.state.module import Module

_LONGEST_NAME = 100
_ANNOUNCED_AS = {places.CLASS: "__class__", places.ATTRIBUTES: "__dict__"}


class Found(NamedTuple):
    """An object, and the way to it."""

    place: Place
    value: Any


class Survey:
    """The guards of one trace while they are being made.

    Attributes:
        refer: Makes a weak reference, given the object and where it was found.
        pending: The objects that have been reached, and are still to be looked into.
        counters: The numbers that the code counts up and computes with: `self.t += 1; x / self.t`.
    """

    def __init__(self, notebook: Notebook, refer: Callable[[object, Place | None], Any]) -> None:
        self.notebook, self.refer = notebook, refer
        self.guards: list[Guard] = []
        self.pending: collections.deque[tuple[Found, Extent]] = collections.deque()
        self.counters: list[Guard] = []
        #: By the key of an object, the one place from which the guards on its parts start.
        self.starts: dict[Hashable, Found] = {}
        #: The ids of the objects that a `Snapshot` of another covers.
        self.in_snapshots: set[int] = set()
        #: How much of the object at each place has been looked into, so that cycles end.
        self._extents: dict[Place, Extent] = {}
        self._made: dict[Hashable, tuple[Guard, Found]] = {}

    def root(self, obj: object, name: object = None) -> Found:
        """A start at an object. One that allows no weak reference is kept alive."""
        key = key_of(obj)
        if key not in self.starts:
            is_weak = has_identity(obj)
            held = self.refer(obj, name if isinstance(name, Guard) else None) if is_weak else obj
            self.starts[key] = Found(Root(held, is_weak, _name_of(obj, name)), obj)
        return self.starts[key]

    def reach(self, found: Found, extent: Extent = Extent.NOTHING) -> None:
        """Have an object looked into, unless that has been done to this extent."""
        if is_value(found.value):
            return
        known = self._extents.get(found.place)
        extent |= self.notebook.about(found.value).extent
        if known is None or extent not in known:
            self._extents[found.place] = extent = extent | (known or Extent.NOTHING)
            self.pending.append((found, extent))

    def guard(
        self,
        parent: Found,
        step: Step,
        key: Hashable = None,
        extent: Extent = Extent.NOTHING,
        *,
        is_polled: bool = True,
    ) -> Guard:
        """Guard one step from `parent`, and go on to the object that it leads to."""
        if is_a(parent.value, HasWatchState) and _is_announced(parent.value, step, key):
            parent.value._watch_state.watched.add(_ANNOUNCED_AS.get(step, key))
            is_polled = False
        name = parent.place, step, type(key), key
        if name not in self._made:
            guard = Guard(parent.place, step, key, is_polled)
            self.guards.append(guard)
            self._made[name] = guard, self._expect(guard, step.take(parent.value, key))
        guard, found = self._made[name]
        guard.is_polled |= is_polled
        if is_polled and self.notebook.about(parent.value).has_any(
            OWN_CHANGES, (step.namespace, key)
        ):
            guard.is_own = True
        self.reach(found, extent)
        return guard

    def guard_read(self, parent: Found, facts: Facts, note: Note) -> None:
        """Guard what a note says was read, unless the code had put the value there itself."""
        written = facts.first(Action.WRITTEN, note.place)
        # Many functions may share a closure's code, so `of_code` decides about those.
        if written is not None and written.time < note.time and note.step.namespace != "closure":
            return
        guard = self.guard(parent, note.step, note.key, note.extent)
        if not guard.is_polled:
            return
        # `append` and `update` do not say what they change.
        guard.is_own |= facts.has_any(OWN_CHANGES, note.place) or facts.is_changed_somewhere
        if isinstance(guard.expected, Equal) and note.value is not UNKNOWN:
            self._compare_with_first_read(guard, guard.expected.constant, facts, note)

    def _compare_with_first_read(self, guard: Guard, now: object, facts: Facts, note: Note) -> None:
        counted = facts.first(Action.COUNTED, note.place)
        if counted is not None:
            is_number = type(now) in (int, float) and now != counted.value
            if is_number and facts.first(Action.READ, note.place):
                self.counters.append(guard)
        elif not is_same_setting(now, note.value) and not self.notebook.may_have_changed(
            facts, note
        ):
            guard.expected = Equal(note.value)  # another thread has changed it since

    def guard_contents(
        self, found: Found, expect: Callable[[Any, Refer], Expectation], *, is_polled: bool = True
    ) -> Guard:
        """Guard all that an array or a container holds."""
        name = found.place, places.ITSELF
        if name not in self._made:
            guard = Guard(found.place, places.ITSELF, None, is_polled)
            guard.expected = expect(found.value, lambda obj: self.refer(obj, guard))
            guard.is_own = is_polled and self.notebook.about(found.value).is_changed
            self.guards.append(guard)
            self._made[name] = guard, found
        return self._made[name][0]

    def _expect(self, guard: Guard, value: object) -> Found:
        """Give a new guard its expectation. Returns where the guards on the value's parts start."""
        guard.expected = expectation_for(value, lambda obj: self.refer(obj, guard))
        if is_value(value) or is_method(value):
            return Found(guard, value)
        if has_identity(value):
            return self.root(value, guard)
        # A list is known only by its place. If it has two, they must go on leading to one list.
        first = self.starts.setdefault(key_of(value), Found(guard, value))
        if first.place is not guard:
            guard.expected = first.place
        return first


def _is_announced(owner: HasWatchState, step: Step, key: Any) -> bool:
    """Whether the owner tells us when this changes. A variable does so for `trainable` alone."""
    if step in _ANNOUNCED_AS or step.namespace == "attribute":
        return isinstance(owner, Module) or key == "trainable"
    return False


def _name_of(obj: Any, found_at: object) -> str:
    if is_a(obj, (type, types.FunctionType, types.ModuleType)):
        return obj.__name__
    if found_at is None or is_a(obj, HasWatchState):
        return type(obj).__name__
    return str(found_at)[-_LONGEST_NAME:]
