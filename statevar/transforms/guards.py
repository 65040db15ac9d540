"""Whether a cached trace still describes the model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from statevar.core.cell import Cell, epochs
from statevar.core.frames import Frame, peek
from statevar.core.watch import MEMBERS, note_read
from statevar.graph.module import NODES, attribute
from statevar.transforms.snapshots import content_ids, holds_members, plain_containers, record

Observation = tuple[Any, str, Hashable]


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


class Guards:
    """The attributes, containers and variable types that one trace saw."""

    def __init__(self, observations: list[Observation], types: dict[Cell, Any]) -> None:
        self._observations = [
            (weakref.ref(owner), what, seen) for owner, what, seen in observations
        ]
        self._types = types
        self._traces = epochs.traces
        #: The structure epoch at which everything was last seen to hold, outside any frame.
        self.checked_at: int | None = None
        #: Plain containers announce no change, so every call looks at these.
        self.containers: list[tuple[Any, str, tuple[Any, ...], list[int] | None, Any]] = []

    def hold_outside_frames(self) -> bool:
        epoch = epochs.structure
        if self.checked_at == epoch and self._containers_unchanged():
            return True
        self.checked_at = None
        if not self.hold(None):
            return False
        self._index_containers()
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

    def _index_containers(self) -> None:
        indexed: dict[tuple[int, bool], Any] = {}
        for ref, what, _ in self._observations:
            for (name, *keys), container in plain_containers(ref(), what):
                # A log that was only searched for variables may be long, and grow at each step.
                is_log = what == MEMBERS and not holds_members(container)
                ids = None if is_log else content_ids(container)
                items = [*container, *container.values()] if type(container) is dict else container
                atoms = () if is_log else (i for i in items if not isinstance(i, NODES))
                alive = keep_alive_or_watch(atoms, None)
                indexed[id(ref()), name, tuple(keys), is_log] = ref, name, tuple(keys), ids, alive  # type: ignore[index]
        self.containers = list(indexed.values())

    def _containers_unchanged(self) -> bool:
        try:
            for ref, name, keys, ids, _ in self.containers:
                container = attribute(ref(), name)
                for key in keys:
                    container = container[key]
                if ids is not None:
                    if content_ids(container) != ids:
                        return False
                elif not isinstance(container, set) and _log_gained_members(container):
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
