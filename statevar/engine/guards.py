"""Whether a cached trace still describes the model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from statevar.core.cell import Cell, epochs
from statevar.core.frames import Frame, peek
from statevar.core.watch import MEMBERS, note_read
from statevar.engine.observations import (
    Observation,
    content_ids,
    holds_members,
    is_class_setting,
    items_in,
    plain_containers,
    record,
)
from statevar.graph.module import attribute
from statevar.graph.walk import NODES


def keep_alive_or_watch(
    objects: Iterable[Any], on_death: Callable[[Any], None] | None
) -> list[Any]:
    """References that keep ids meaningful: weak where possible, so that models can be dropped."""
    references = []
    for obj in {id(obj): obj for obj in objects}.values():
        try:
            references.append(weakref.ref(obj, on_death))
        except TypeError:
            references.append(obj)
    return references


class _PolledContainer(NamedTuple):
    """A plain container or a class attribute. These announce no change, so every call looks."""

    owner: Callable[[], Any]
    name: str
    #: The way from the attribute to the container, or None for the attribute's own value.
    keys: tuple[Any, ...] | None
    #: The ids of the contents, or None for a log, of which only the end is looked at.
    ids: list[int] | None
    references: list[Any]


class Guards:
    """The attributes, containers and variable types that one trace saw."""

    def __init__(self, observations: list[Observation], types: dict[Cell, Any]) -> None:
        self._observations: list[tuple[Any, str, Hashable]] = [
            (weakref.ref(owner), what, seen) for owner, what, seen in observations
        ]
        self._types = types
        self._traces = epochs.traces
        #: The structure epoch at which everything was last seen to hold, outside any frame.
        self.checked_at: int | None = None
        self.polled: list[_PolledContainer] = []

    def hold_outside_frames(self) -> bool:
        epoch = epochs.structure
        if self.checked_at == epoch and self._polled_hold():
            return True
        self.checked_at = None
        if not self.hold(None):
            return False
        self._index_polled()
        self.checked_at = epoch
        return True

    def hold(self, frame: Frame | None) -> bool:
        if self._traces != epochs.traces:
            return False
        for cell, seen in self._types.items():
            binding = peek(cell, frame)
            if (binding.aval, binding.layout) != seen:
                return False
        for ref, what, seen in self._observations:
            owner = ref()
            if owner is None or record(owner, what, []) != seen:
                return False
        return True

    def replay(self) -> None:
        """Tell the enclosing traces that they depend on all of this too."""
        for ref, what, _ in self._observations:
            note_read(ref(), what)

    def _index_polled(self) -> None:
        me = weakref.ref(self)

        def on_death(_: Any) -> None:  # the dead object's id may now be given to another
            if (guards := me()) is not None:
                guards.checked_at = None

        indexed: dict[Any, _PolledContainer] = {}
        for ref, what, _ in self._observations:
            owner = ref()
            found = plain_containers(owner, what)
            if is_class_setting(owner, what) and not found:
                found = [((what,), (attribute(owner, what),))]
            for (name, *keys), container in found:
                # A log that was only searched for variables may be long, and grow at each step.
                is_log = what == MEMBERS and not holds_members(container)
                items = [] if is_log else items_in(container)
                # Nested containers are checked by their own contents, and may hold the model.
                leaves = (item for item in items if type(item) not in (list, tuple, dict))
                indexed[id(owner), name, *keys, is_log] = _PolledContainer(
                    ref,
                    name,
                    None if not keys and isinstance(container, tuple) else tuple(keys),
                    None if is_log else [*map(id, items)],
                    keep_alive_or_watch(leaves, on_death),
                )
        self.polled = list(indexed.values())

    def _polled_hold(self) -> bool:
        try:
            for ref, name, keys, ids, _ in self.polled:
                container = attribute(ref(), name)
                for key in keys or ():
                    container = container[key]
                if ids is None:
                    if not isinstance(container, set) and _log_gained_members(container):
                        return False
                elif content_ids((container,) if keys is None else container) != ids:
                    return False
        except (LookupError, TypeError, AttributeError):
            return False
        return True


_LOG_TAIL = 16


def _log_gained_members(log: Any) -> bool:
    newest = reversed(log.values() if isinstance(log, dict) else log)
    return any(
        isinstance(item, NODES) and holds_members(item)
        for _, item in zip(range(_LOG_TAIL), newest, strict=False)
    )
