"""What a transformed function may do to modules that are older than the call.

The function may be traced once and run many times, so a change of its own would not be repeated.
Whatever it changed is therefore put back when its frame closes. A change of mode, by `train` or
`eval`, is then made again after each call. Any other that the function left behind is an error.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from statevar import _jax
from statevar._util.attributes import MISSING, attribute, attributes, set_attributes
from statevar._util.settings_key import is_same_setting
from statevar._util.user_code import user_frame
from statevar.cells.frames import Frame
from statevar.cells.watch import changed_in_trace, is_setting_mode, note_change, setting_mode
from statevar.cells.watch_state import MEMBERS, HasWatchState, Observation, Reading, Watched
from statevar.errors import TraceError
from statevar.guards import is_value, items_of
from statevar.state.logs import is_plain_container
from statevar.state.module import Module
from statevar.state.special_attributes import set_trainable
from statevar.state.variable import Variable
from statevar.state.walk import NODES, walk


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

    def put_back(self) -> None:
        if self.own is not MISSING:
            set_attributes(self.owner, {self.name: self.own})
        elif self.name in attributes(self.owner):
            object.__delattr__(self.owner, self.name)
        note_change(self.owner, self.name)

    def as_mode_change(self) -> ModeChange | None:
        now = attribute(self.owner, self.name)
        is_traced = any(isinstance(leaf, _jax.Tracer) for leaf in jax.tree.leaves(now))
        if not self.is_mode or is_traced or now is MISSING:
            return None
        return ModeChange(weakref.ref(self.owner), self.name, now, self.was_read)


class _Original(NamedTuple):
    """A plain list, dict or set on a module, with a copy from when the function first read it."""

    description: str
    container: Any
    before: Any

    def has_changed(self) -> bool:
        if isinstance(self.container, set):  # a copy may have another order
            return self.container != self.before
        return [*map(id, items_of(self.container))] != [*map(id, items_of(self.before))]

    def put_back(self) -> None:
        container = self.container
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(self.before)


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
            self._copy_containers(value, f"{type(owner).__name__}.{what}")

    def _copy_containers(self, value: object, name: str) -> None:
        """They cannot refuse a change, so one is found and undone afterwards."""
        if not is_plain_container(value) and not isinstance(value, set):
            return
        for node, _, _ in walk(value, is_plain_container, kinds=(*NODES, set)):
            is_mutable = isinstance(node, list | dict | set) and not isinstance(node, Watched)
            if is_mutable and id(node) not in self._originals:
                description = f"the {type(node).__name__} in {name}"
                self._originals[id(node)] = _Original(description, node, copy.copy(node))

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

    def __exit__(self, *exc_info: object) -> None:
        outer_trace = self.outer_trace
        super().__exit__()
        refused = self._undo()
        if exc_info[0] is not None:
            return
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
            if assignment.has_changed():
                if (change := assignment.as_mode_change()) is not None:
                    self.mode_changes.append(change)
                else:
                    subject = f"{type(assignment.owner).__name__}.{assignment.name}"
                    refused = refused or changed_in_trace(f"{subject} (at {assignment.site})")
            assignment.put_back()
        for original in originals.values():
            if original.has_changed():
                original.put_back()
                refused = refused or changed_in_trace(original.description)
        return refused
