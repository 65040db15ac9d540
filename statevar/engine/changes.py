"""What a transformed function may do to modules that are older than the call.

The function may be traced once and run many times, so a change of its own would not be repeated.
Whatever it changed is therefore put back when its frame closes. A change of mode, by `train` or
`eval`, is then made again after each call. Some transforms also keep `additions`. Any other change
that the function left behind is an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from statevar import _jax
from statevar._util.attributes import MISSING, attribute, attributes, set_attributes
from statevar._util.settings_key import is_same_setting
from statevar._util.trees import is_stateful
from statevar._util.user_code import user_frame, warn
from statevar.cells.frames import Frame
from statevar.cells.watch import (
    cannot_add,
    changed_in_trace,
    is_setting_mode,
    note_change,
    setting_mode,
)
from statevar.cells.watch_state import MEMBERS, HasWatchState, Observation, Reading, Watched
from statevar.engine.additions import Additions, Change, compare, pass_values_on, stays_unseen
from statevar.errors import TraceError
from statevar.graph.foreign import advice_for, arrays_in, foreign_state
from statevar.guards import is_value, items_of
from statevar.state.logs import MemberSearch, is_plain_container
from statevar.state.module import Module
from statevar.state.special_attributes import set_trainable
from statevar.state.variable import Variable
from statevar.state.walk import NODES, contents, walk


class ModeChange(NamedTuple):
    """One attribute that `train`, `eval` or `freeze` left with another value."""

    owner: weakref.ref[HasWatchState]
    name: str
    value: object
    #: Whether the function read the old value, so that a second run of it would differ.
    was_read: bool


def change_modes(changes: Iterable[ModeChange]) -> None:
    with setting_mode():
        for ref, name, value, _ in changes:
            owner = ref()
            if isinstance(owner, Variable):
                set_trainable(owner, value)
            elif isinstance(owner, Module):
                # A subclass's own `__setattr__` has run already, and what it set is listed too.
                Module.__setattr__(owner, name, value)


def refuse_mode_changes(changes: Sequence[ModeChange], where: str) -> None:
    if changes:
        ref, name, _, _ = changes[0]
        raise TraceError(
            f"Cannot change {type(ref()).__name__}.{name} in {where}. Call train() or eval() "
            "before it, or put the mode back before the function returns."
        )


class _Assignment(NamedTuple):
    """The first that a function made to an attribute."""

    owner: HasWatchState
    name: str
    #: What the owner itself held, or `MISSING`, and what a read gave.
    own: object
    before: object
    was_read: bool
    is_mode: bool
    site: str

    def has_changed(self) -> bool:
        now = attribute(self.owner, self.name)
        # An equal list is another list, and could change apart from the one that guards look at.
        return now is not self.before and not (is_value(now) and is_same_setting(now, self.before))

    def states(self) -> tuple[object, object]:
        return self.before, attribute(self.owner, self.name)

    def as_change(self) -> Change:
        return Change(self.owner, self.name, attributes(self.owner).get(self.name, MISSING))

    @property
    def description(self) -> str:
        return f"{type(self.owner).__name__}.{self.name} (at {self.site})"

    def put_back(self) -> None:
        involves_members = _involves_members(self)
        if self.own is not MISSING:
            set_attributes(self.owner, {self.name: self.own})
        elif self.name in attributes(self.owner):
            object.__delattr__(self.owner, self.name)
        note_change(self.owner, self.name)
        if involves_members:
            self.owner._watch_state.variable_places.pop(self.name, None)
            note_change(self.owner, MEMBERS)

    def as_mode_change(self) -> ModeChange | None:
        now = attribute(self.owner, self.name)
        is_traced = any(isinstance(leaf, _jax.Tracer) for leaf in jax.tree.leaves(now, is_stateful))
        if not self.is_mode or is_traced or now is MISSING or _involves_members(self):
            return None
        return ModeChange(weakref.ref(self.owner), self.name, now, self.was_read)


class _Original(NamedTuple):
    """A list, dict or set on a module, with a plain copy from when the function first met it."""

    owner: HasWatchState
    name: str
    container: Any
    before: Any

    @property
    def description(self) -> str:
        kind = type(self.container).__name__
        if self.owner is self.container:
            return f"the members of a {kind}"
        return f"the {kind} in {type(self.owner).__name__}.{self.name}"

    def has_changed(self) -> bool:
        if isinstance(self.container, set):  # a copy may have another order
            return self.container != self.before
        return [*map(id, items_of(_plain(self.container)))] != [*map(id, items_of(self.before))]

    def states(self) -> tuple[object, object]:
        return self.before, _plain(self.container)

    def as_change(self) -> Change:
        return Change(self.owner, self.name, _plain(self.container), self.container)

    def put_back(self) -> None:
        container = self.container
        # The methods of a `VarList` or a `VarDict` would take this for a change of the function's.
        cls: Any = type(self.before if isinstance(container, Watched) else container)
        cls.clear(container)
        (cls.extend if isinstance(container, list) else cls.update)(container, self.before)
        if isinstance(container, Watched):
            note_change(container, MEMBERS)


class _Foreign(NamedTuple):
    """Another library's state, with its attributes from when the function first met it."""

    box: Any
    before: dict[str, Any]
    where: str

    def put_back(self) -> bool:
        """Returns whether it had been given a traced value."""
        olds = set(map(id, arrays_in(self.before)))
        new = (
            leaf for leaf in arrays_in(attributes(self.box, frozenset())) if id(leaf) not in olds
        )
        is_traced = any(isinstance(leaf, _jax.Tracer) for leaf in new)
        if is_traced:
            set_attributes(self.box, self.before)
        return is_traced


def _plain(container: Any) -> Any:
    """What a container holds now, read in a way that is not watched."""
    if isinstance(container, set):
        return set(container)
    pairs = contents(container)
    return dict(pairs) if isinstance(container, dict) else [item for _, item in pairs]


def _involves_members(change: _Assignment | _Original) -> bool:
    return MemberSearch().holds_members(change.states())


def _refusal(change: _Assignment | _Original, may_add: bool) -> TraceError:
    if not _involves_members(change):
        return changed_in_trace(change.description)
    if not may_add:
        return cannot_add(change.description)
    return TraceError(
        f"Cannot change {change.description} inside a transform: a function may add variables and "
        "modules, but not remove them, or replace them with other weights, shapes or settings. "
        "Assign the old variable's .value, or make this change before the call. For a cache of "
        "another size, `del` the attribute or call init_cache before the call."
    )


class UndoingFrame(Frame):
    """A frame that notes what its function reads of modules, and undoes what it does to them.

    Attributes:
        observations: By the id of the owner, and the name.
        mode_changes: Once the frame has closed, those that the function made.
    """

    undoes_changes = True

    def __init__(self) -> None:
        super().__init__()
        self.observations: dict[tuple[int, str], Observation] = {}
        self.mode_changes: list[ModeChange] = []
        self._assignments: dict[tuple[int, str], _Assignment] = {}
        self._originals: dict[int, _Original] = {}
        self._foreign: dict[int, _Foreign] = {}
        #: The ids of those that are put back like all others, but are no error.
        self._accepted: set[int] = set()

    def is_local(self, born: int, home: object) -> bool:
        """Whether what was born then, under that trace, was made by the function itself."""
        return born > self.opened and home is not None

    def observe(self, owner: HasWatchState, what: str, reading: Reading) -> None:
        state, known = owner._watch_state, self.observations.get((id(owner), what))
        if self.is_local(state.born, state.home) or (known and known.reading >= reading):
            return
        state.watched.add(what)
        value = known.value if known else MISSING if what == MEMBERS else attribute(owner, what)
        self.observations[id(owner), what] = Observation(owner, what, reading, value)
        if self.has_own_trace and known is None and what != MEMBERS:
            self._copy_containers(value, owner, what)
            for box in foreign_state(value):
                where = f"{type(owner).__name__}.{what}"
                self._foreign.setdefault(
                    id(box), _Foreign(box, attributes(box, frozenset()), where)
                )

    def _copy_containers(self, value: object, owner: HasWatchState, name: str) -> None:
        """They cannot refuse a change, so one is found and undone afterwards."""
        if not is_plain_container(value) and not isinstance(value, set):
            return
        for node, _, _ in walk(value, is_plain_container, kinds=(*NODES, set)):
            is_mutable = isinstance(node, list | dict | set) and not isinstance(node, Watched)
            if is_mutable and id(node) not in self._originals:
                self._originals[id(node)] = _Original(owner, name, node, _plain(node))

    def before_change(self, container: HasWatchState) -> None:
        original = _Original(container, "items", container, _plain(container))
        self._originals.setdefault(id(container), original)

    def has_set(self, owner: HasWatchState, what: str) -> bool:
        return (id(owner), what) in self._assignments

    def before_assignment(self, owner: HasWatchState, name: str) -> None:
        key, is_mode = (id(owner), name), name == "training" or is_setting_mode()
        if key not in self._assignments:
            was_read = (
                key in self.observations and self.observations[key].reading > Reading.REPLACED
            )
            own, caller = attributes(owner).get(name, MISSING), user_frame()[0]
            site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            first = _Assignment(owner, name, own, attribute(owner, name), was_read, is_mode, site)
            self._assignments[key] = first

    def accept_additions(self, result: object) -> Additions:
        """Decide what is kept. It is called once the function has returned, within the frame."""
        noted: list[_Assignment | _Original] = [*self._assignments.values()]
        noted += self._originals.values()
        changed = [change for change in noted if change.has_changed()] if self.may_add else []
        kept, renewed, has_more = [], [], False
        for change in changed:
            found = compare(*change.states(), self._has_made)
            if found is None:
                raise _refusal(change, self.may_add)
            has_more |= found.has_more
            renewed += found.renewed
            if found.renewed and not stays_unseen(found.renewed, change.owner, result):
                raise TraceError(
                    f"Cannot change {change.description} inside a transform that also returns the "
                    "variable or keeps the old one. The old one is reused for the new value, so "
                    "that the function need not be traced again. Return or keep its .value."
                )
            if found.renewed and not found.has_more:
                self._accepted.add(id(change))
            elif not (isinstance(change, _Assignment) and change.as_mode_change()):
                kept.append(change)
        pass_values_on(renewed)
        if not has_more:
            return Additions([], renewed)
        self._accepted.update(map(id, kept))
        themselves = [(each.container, each.container) for each in self._originals.values()]
        return Additions([change.as_change() for change in kept], renewed + themselves)

    def _has_made(self, obj: HasWatchState) -> bool:
        return self.is_local(obj._watch_state.born, obj._watch_state.home)

    def __exit__(self, *exc_info: object) -> None:
        outer_trace = self.outer_trace
        super().__exit__()
        refused = self._undo()
        foreign, self._foreign = self._foreign, {}
        assigned = [each for each in foreign.values() if each.put_back()]
        if exc_info[0] is not None:
            return
        if assigned:
            box, _, where = assigned[0]
            warn(
                f"The function assigns a {type(box).__name__} in {where}, but that change is lost, "
                f"and every call or step starts from the same value. {advice_for(box)}"
            )
        if refused is not None:
            raise refused
        if self.runs_at_each_call:
            with _jax.under_trace(outer_trace):
                change_modes(self.mode_changes)

    def _undo(self) -> TraceError | None:
        """Returns the error for a change that cannot be made again."""
        assignments, self._assignments = self._assignments, {}
        originals, self._originals = self._originals, {}
        refused = None
        for assignment in assignments.values():
            if assignment.has_changed() and id(assignment) not in self._accepted:
                if (change := assignment.as_mode_change()) is not None:
                    self.mode_changes.append(change)
                else:
                    refused = refused or _refusal(assignment, self.may_add)
            assignment.put_back()
        for original in originals.values():
            if original.has_changed():
                if id(original) not in self._accepted:
                    refused = refused or _refusal(original, self.may_add)
                original.put_back()
        self._accepted = set()
        return refused
