"""Searching plain containers for variables and modules, in a time that long logs do not add to."""

from __future__ import annotations

import itertools
from typing import Any

from statevar._util.trees import Stateful, is_stateful
from statevar.state.walk import NODES, is_container

#: A container of up to this many items is searched in full, every time.
_SHORT = 64
#: Of a longer one, this many of the items that were searched before are searched again.
_OVERLAP = 16
_NUMBERS = frozenset({bool, int, float})
_SCALARS = _NUMBERS | {str, type(None)}


def is_plain_container(value: object) -> bool:
    """Whether `value` is a list, tuple or dict that does not announce its changes."""
    return is_container(value) and not is_stateful(value)


class MemberSearch:
    """Remembers the long containers in which it found nothing, and then looks only at their ends.

    Attributes:
        searched: By id, each of those with its length. It is held so that the id stays its own.
    """

    def __init__(self, earlier: MemberSearch | None = None) -> None:
        """What `earlier` knew is used, but kept only of the containers that are met again."""
        self._earlier = {} if earlier is None else earlier.searched
        self.searched: dict[int, tuple[Any, int]] = {}

    def holds_members(self, container: Any) -> bool:
        """Whether there is a variable or a module anywhere in a plain container."""
        items = container.values() if isinstance(container, dict) else container
        if len(container) <= _SHORT and _SCALARS.issuperset(map(type, items)):
            return False  # the usual case, such as a list of sizes
        known = self.searched.get(id(container))
        if known is not None and known[1] <= len(container):  # the usual log, of numbers
            newest = itertools.islice(reversed(items), len(container) - known[1] + _OVERLAP)
            if _NUMBERS.issuperset(map(type, newest)):
                self.searched[id(container)] = container, len(container)
                return False
        pending, seen, long_ones = [container], {id(container)}, []
        while pending:
            container = pending.pop()
            items = container.values() if isinstance(container, dict) else container
            if len(container) > _SHORT:
                items = self._newest(container, items)
            # Most items are numbers or arrays, and asking once for each type keeps the loop in C.
            kinds = set(map(type, items))
            # With None in it, it is no log but has places that layers may be put into.
            if len(container) > _SHORT and type(None) not in kinds:
                long_ones.append(container)
            for kind in kinds:
                if issubclass(kind, Stateful):
                    return True
                if issubclass(kind, NODES):
                    nested = {id(x): x for x in items if type(x) is kind and id(x) not in seen}
                    seen.update(nested)
                    pending += nested.values()
        for container in long_ones:
            self.searched[id(container)] = container, len(container)
        return False

    def _newest(self, container: Any, items: Any) -> Any:
        known = self.searched.get(id(container)) or self._earlier.get(id(container))
        if known is None or known[1] > len(container):
            return items
        return list(itertools.islice(reversed(items), len(container) - known[1] + _OVERLAP))
