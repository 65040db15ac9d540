"""The guard of a search for variables, as `wrt=model` makes: the same ones, at the same paths.

Unlike a read of an attribute, a search does not depend on anything else that a module holds. So
settings may change, and logs may grow, with no new trace.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from statevar._util.trees import is_stateful
from statevar.guards.expectations import Refer
from statevar.state.logs import MemberSearch, is_plain_container
from statevar.state.module import Module
from statevar.state.walk import Visit, walk

Keys = tuple[Any, ...]

_get = object.__getattribute__


class _PolledContainer(NamedTuple):
    """A plain container. It cannot report changes, so each call looks at it."""

    #: The way to it from the module: an attribute, and then keys.
    name: str
    keys: Keys
    #: The ids of what it holds, or None if that includes no variable and no module.
    ids: list[int] | None
    #: The types of what it holds, if some of that could die unnoticed and leave its id to another.
    types: list[type] | None


class Members:
    """Where the variables and modules of one module are.

    Attributes:
        polled: The containers to look at even if the module has announced no change.
    """

    def __init__(self, module: Module, refer: Refer) -> None:
        self.module = refer(module)
        self._search = MemberSearch()
        self._surveyed_at: int | None = None
        self.polled: list[_PolledContainer] = []
        self._guarded: set[str] = set()
        found = self._survey(module)
        self._places = {keys: id(member) for keys, member in found.items()}
        for member in found.values():
            if is_stateful(member):
                refer(member)

    def leave_to_guard(self, name: str) -> None:
        """Another guard compares all that the container in this attribute holds."""
        self._guarded.add(name)
        self.polled = [container for container in self.polled if container.name != name]

    def current(self) -> list[object]:
        return [member for member in self._survey(self.module()).values() if is_stateful(member)]

    def holds(self) -> bool:
        module = self.module()
        if _get(module, "_watch_state").members_changed == self._surveyed_at and self.polled_hold():
            return True
        found = self._survey(module)
        if {keys: id(member) for keys, member in found.items()} == self._places:
            return True
        self._surveyed_at = None  # or the next call would take the new state for the traced one
        return False

    def polled_hold(self) -> bool:
        # Every warm call comes here, so the usual cases call no helper.
        module = self.module()
        try:
            for name, keys, ids, types in self.polled:
                container = _get(module, name)
                for key in keys:
                    container = container[key]
                is_dict = isinstance(container, dict)
                values = container.values() if is_dict else container
                if ids is None:
                    if container and self._search.holds_members(container):
                        return False
                    continue
                if ([*map(id, values), *container] if is_dict else [*map(id, values)]) != ids:
                    return False
                if types is not None and [*map(type, values)] != types:
                    return False
        except (LookupError, TypeError, AttributeError):
            return False
        return True

    def _survey(self, module: Module) -> dict[Keys, object]:
        """The members by their keys. It also notes which containers to poll from now on."""
        self._surveyed_at = _get(module, "_watch_state").members_changed
        self._search = search = MemberSearch(self._search)
        found: dict[Keys, object] = {}
        polled, entered = [], {id(module)}
        for visit in walk(module, enters=lambda node: id(node) in entered):
            node, keys = visit.node, visit.keys()
            if visit.parent is None:
                continue
            if is_stateful(node):
                found[keys] = node
                continue
            has_members = search.holds_members(node)
            if has_members and id(node) in entered:
                found[keys] = node  # a walk enters a shared list only once
            elif has_members:
                entered.add(id(node))
            if _may_change(visit, has_members):
                polled.append(_polled(keys, node, has_members))
        self.polled = [container for container in polled if container.name not in self._guarded]
        return found


def _may_change(visit: Visit, has_members: bool) -> bool:
    """A tuple cannot, but it may hold a list, or lie in one and be replaced at the same address."""
    if not has_members and any(map(is_plain_container, visit.node)):
        return True
    while visit.parent is not None:
        if not isinstance(visit.node, tuple):
            return True
        visit = visit.parent
    return False


def _polled(keys: Keys, container: Any, has_members: bool) -> _PolledContainer:
    if not has_members:
        return _PolledContainer(keys[0], keys[1:], None, None)
    types = None if all(map(is_stateful, _values(container))) else _types(container)
    return _PolledContainer(keys[0], keys[1:], _ids(container), types)


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _ids(container: Any) -> list[Any]:
    ids = [*map(id, _values(container))]
    return [*ids, *container] if isinstance(container, dict) else ids


def _types(container: Any) -> list[type]:
    return [*map(type, _values(container))]
