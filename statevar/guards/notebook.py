"""What the user's code did to each object during one trace.

An object is known by its id alone. To hold it would keep tracers alive, which JAX reports as a
leak. A note on an object that has died does no harm, since the survey never comes to it.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import types
import weakref
from collections.abc import Container, Hashable, Iterable, MutableMapping
from typing import Any

from statevar._util.attributes import MISSING
from statevar.guards.places import ITSELF, Step

#: Stands for a value that we could not work out, such as the result of a library's function.
UNKNOWN: Any = object()


class Extent(enum.Flag):
    """What may have been read of an object, apart from what the notes name."""

    NOTHING = 0
    #: Which items it holds.
    ITEMS = enum.auto()
    #: It was passed to code that we do not follow, which may read all items, to any depth.
    PASSED = enum.auto()
    #: That code may read every attribute too, as `dataclasses.asdict` does.
    REFLECTED = enum.auto()
    #: Code that has not run may yet call it or its methods, as a derivative rule would.
    ASSUMED = enum.auto()


class Action(enum.Enum):
    READ = enum.auto()
    #: Read, and then only added to a list or thrown away.
    KEPT = enum.auto()
    #: Read, and then only printed or logged.
    SHOWN = enum.auto()
    WRITTEN = enum.auto()
    #: Given a value that was computed from its old one, as by `+=`.
    COUNTED = enum.auto()
    #: The holder itself was used, to some extent.
    USED = enum.auto()
    #: The holder was changed somewhere, as by `append`.
    CHANGED = enum.auto()


OWN_CHANGES = Action.WRITTEN, Action.COUNTED, Action.CHANGED


@dataclasses.dataclass(slots=True, eq=False)
class Note:
    """One thing that code did.

    Attributes:
        holder: What `key_of` gives for the object.
        value: What a read gave, if that was a number, a text or the like.
        value_id: The id of what a read gave, whatever that was.
        extent: For a read, what may have been read of its result. Otherwise, of the holder.
    """

    action: Action
    holder: Hashable
    step: Step = ITSELF
    key: Hashable = None
    value: Any = UNKNOWN
    extent: Extent = Extent.NOTHING
    value_id: int | None = None
    time: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def place(self) -> Hashable:
        """Equal for all notes about the same attribute or item of a holder."""
        return self.step.namespace, self.key


def key_of(obj: object) -> Hashable:
    return id(obj), id(type(obj))


class Facts:
    """The notes about one object. Of several that say the same, the first is kept."""

    def __init__(self) -> None:
        self.extent = Extent.NOTHING
        self.is_changed = False
        #: Whether it was changed in a way that names no place, as by `append` or `update`.
        self.is_changed_somewhere = False
        self.reads: dict[tuple[Step, Hashable], Note] = {}
        #: For code, a read of each value of its closure variables, by name and the value's id.
        #: All functions from one factory share their code, so a name may have had many values.
        self.closure_reads: dict[tuple[Hashable, int], Note] = {}
        self._first: dict[tuple[Action, Hashable], Note] = {}

    def add(self, note: Note, action: Action) -> None:
        if action is Action.USED:
            self.extent |= note.extent
            return
        self._first.setdefault((action, note.place), note)
        if action in (Action.READ, Action.KEPT):
            if note.step.namespace == "closure" and note.value_id is not None:
                self.closure_reads.setdefault((note.key, note.value_id), note)
            known = self.reads.setdefault((note.step, note.key), note)
            if known is not note:
                earlier = min(known, note, key=lambda one: one.time)
                earlier.extent = known.extent | note.extent
                self.reads[note.step, note.key] = earlier
        elif action is not Action.SHOWN:
            self.is_changed = True
            self.is_changed_somewhere |= note.step is ITSELF

    def first(self, action: Action, place: Hashable) -> Note | None:
        return self._first.get((action, place))

    def has_any(self, actions: Iterable[Action], place: Hashable) -> bool:
        return any((action, place) in self._first for action in actions)


_NO_FACTS = Facts()


class Notebook:
    """The notes of one trace. Each also goes to the notebook of the trace around it.

    Attributes:
        facts: By the key of an object. Those under None are about objects that are `UNKNOWN`.
        ran: The code that ran with its globals, by their ids. Equal code may stand in two files.
        assumed: The ids of the code and functions that we did not follow, and take to run in full.
        closures: The user's closures that it called or passed on, with the numbers, texts and the
            like that each held at the first such use.
        modules: The names of the user's Python modules that the code imported.
        exported: By id, the objects that it took from libraries' modules, such as `flags.FLAGS`.
        wrapped: The ids of the objects that it put into another, where a library could find them.
        is_complete: False if Python could not report what ran, because other tools use its hooks.
    """

    def __init__(self, outer: Notebook | None) -> None:
        self._outer: list[Notebook] = [] if outer is None else [outer, *outer._outer]
        self.facts: dict[Hashable, Facts] = collections.defaultdict(Facts)
        self.ran: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = {}
        self.assumed: set[Hashable] = set()
        self.closures: MutableMapping[types.FunctionType, dict[Hashable, object]] = (
            weakref.WeakKeyDictionary()
        )
        self._written: set[Hashable] = set()
        self.modules: set[str] = set() if outer is None else outer.modules
        self.exported: dict[int, object] = {} if outer is None else outer.exported
        self.wrapped: set[int] = set() if outer is None else outer.wrapped
        self.is_complete = True

    def add(self, notes: Iterable[Note], reads_are: Action = Action.READ) -> None:
        """`reads_are` says what became of the values that were read."""
        for note in notes:
            action = reads_are if note.action is Action.READ else note.action
            if action is not Action.USED or reads_are is not Action.SHOWN:
                for notebook in self, *self._outer:
                    notebook.facts[note.holder].add(note, action)
                    if action in OWN_CHANGES:
                        notebook._written.add(note.key)

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        for notebook in self, *self._outer:
            notebook.ran[id(code), id(scope)] = code, scope

    def add_closure(self, function: types.FunctionType, values: dict[Hashable, object]) -> None:
        for notebook in self, *self._outer:
            notebook.closures.setdefault(function, values)

    def about(self, obj: object) -> Facts:
        return self.facts.get(key_of(obj), _NO_FACTS)

    def knows(self, obj: object) -> bool:
        return key_of(obj) in self.facts

    def may_have_changed(self, facts: Facts, note: Note) -> bool:
        """Whether the traced code could have changed what it read, under this name or another."""
        return bool(facts.extent) or facts.is_changed or note.key in self._written

    def names_read_from_others(self, reached: Container[Hashable]) -> dict[str, bool]:
        """The attributes taken from all other objects, each with whether it may be missing."""
        names: dict[Any, bool] = {}
        for holder, facts in self.facts.items():
            if holder not in reached:
                for note in facts.reads.values():
                    if note.step.namespace == "attribute":
                        is_optional = holder is None and note.value is MISSING
                        names[note.key] = names.get(note.key, False) or is_optional
        return names

    def has_run(self, function: object) -> bool:
        if type(function) is not types.FunctionType:
            return False
        return (id(function.__code__), id(function.__globals__)) in self.ran
