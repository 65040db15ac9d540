"""Comparable records of what a trace read from modules and containers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from statevar.core.attributes import MISSING, attributes
from statevar.core.settings_key import identity_key
from statevar.core.watch import MEMBERS, Watched
from statevar.graph.module import Module, attribute
from statevar.graph.walk import NODES, Visit, contents, is_container, is_stateful, walk


class Observation(NamedTuple):
    owner: Watched
    #: The name of an attribute, or `MEMBERS`.
    what: str
    #: What `record` gave when the trace read it.
    seen: Hashable


def record(owner: Watched, what: str, held: list[object]) -> Hashable:
    """Equal for as long as a trace would read the same. Objects named by id are added to `held`."""
    if not isinstance(owner, Module):
        return identity_key(tuple(contents(owner)), held)
    if what != MEMBERS:
        return identity_key(attribute(owner, what), held)
    # Only where variables and modules are counts, so that a log may grow beside them.
    places: dict[tuple[Any, ...], Hashable] = {}
    first_places: dict[int, tuple[Any, ...]] = {}
    for visit in _below(owner):
        node, keys = visit.node, visit.keys()
        if is_stateful(node):
            places[keys] = identity_key(node, held)
        elif first_places.setdefault(id(node), keys) != keys and holds_members(node):
            places[keys] = first_places[id(node)]  # a walk enters a shared list only once
    return frozenset(places.items())


def _is_plain(value: object) -> bool:
    return is_container(value) and not is_stateful(value)


def _below(module: Module) -> list[Visit]:
    return list(walk(module, enters=lambda node: node is module or _is_plain(node)))[1:]


def holds_members(value: object) -> bool:
    """Whether `value` is or contains a variable or a module."""
    return any(is_stateful(visit.node) for visit in walk(value, enters=_is_plain))


def plain_containers(owner: Watched, what: str) -> list[tuple[tuple[Any, ...], Any]]:
    """The plain containers behind an observation, each with the attribute and keys to reach it."""
    if not isinstance(owner, Module):
        return []
    root = dict(contents(owner)) if what == MEMBERS else {what: attribute(owner, what)}

    def enters(node: object) -> bool:
        return _is_plain(node) and (what != MEMBERS or holds_members(node))

    found: dict[int, tuple[tuple[Any, ...], Any]] = {}
    for visit in walk(root, lambda node: node is root or enters(node), kinds=(*NODES, set)):
        node = visit.node
        is_plain = node is not root and (_is_plain(node) or isinstance(node, set))
        if is_plain and _may_change(visit):
            found.setdefault(id(node), (visit.keys(), node))
    return list(found.values())


def _may_change(visit: Visit) -> bool:
    """A tuple cannot, but one in a list can be replaced by another at the same address."""
    while visit.parent is not None:
        if not isinstance(visit.node, tuple):
            return True
        visit = visit.parent
    return False


def is_class_setting(owner: Watched, name: str) -> bool:
    """Whether `name` is data that a module takes from its class."""
    if not isinstance(owner, Module) or name in ("training", "__dict__", MEMBERS):
        return False
    value = attribute(owner, name)
    is_data = value is not MISSING and not hasattr(type(value), "__get__")
    return is_data and name not in attributes(owner)


def items_in(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def content_ids(container: Any) -> list[int]:
    if isinstance(container, dict):
        return [*map(id, container), *map(id, container.values())]
    return [*map(id, container)]
