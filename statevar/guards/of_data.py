"""What a trace may have read of arrays, containers and other objects, beyond what notes name."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from statevar._util.attributes import attributes, class_attribute, slot_names
from statevar._util.user_code import users_bases
from statevar.cells.watch_state import HasWatchState
from statevar.guards import operands, places
from statevar.guards.expectations import (
    Items,
    expectation_for_items,
    has_identity,
    is_a,
    is_compared_array,
    is_record,
    is_value,
    items_of,
)
from statevar.guards.notebook import Action, Extent, key_of
from statevar.guards.places import Guard
from statevar.guards.snapshots import Snapshot
from statevar.guards.survey import Found, Survey
from statevar.state.stack import VariableStack

#: A library's collection of more items than this is not gone through at each call.
_MOST_COPIED = 1000


def follow_items(survey: Survey, found: Found, extent: Extent) -> None:
    """Guard all that a list, tuple, dict or set holds."""
    container = found.value
    # A tuple only changes by being replaced, which the guard that led here may be told of.
    is_told = isinstance(found.place, Guard) and not found.place.is_polled
    is_polled = not (
        is_a(container, HasWatchState) or (is_told and is_a(container, (tuple, frozenset)))
    )
    guard = survey.guard_contents(found, expectation_for_items, is_polled=is_polled)
    if not isinstance(guard.expected, Items):  # it holds only data, which that guard covers
        return
    if is_a(container, VariableStack):  # another with the same members may be in other terms
        survey.guard(found, places.COMPUTED_ATTRIBUTE, "_keys_in_own_terms", Extent.PASSED)
    of_items = extent & ~Extent.ITEMS
    for item in items_of(container):
        if not is_value(item) and has_identity(item):
            survey.reach(survey.root(item, f"an item of {found.place}"), of_items)
    if is_a(container, HasWatchState):
        return
    pairs = list(dict.items(container)) if is_a(container, dict) else enumerate(items_of(container))
    for position, (key, item) in enumerate(pairs):
        if is_value(item) or has_identity(item):
            continue
        step = places.DICT_ITEM if is_a(container, dict) else places.ITEM
        if is_a(container, (set, frozenset)):
            step = places.NTH_ITEM
        elif not is_value(key):  # holding the key could keep a model alive
            step, key = places.NTH_VALUE, position
        survey.guard(found, step, key, of_items, is_polled=is_polled)


def follow_object(survey: Survey, found: Found, extent: Extent, opened: set[str]) -> None:
    """Guard what a library may have read of an object that it was given.

    `opened` has the libraries whose collections were passed on. We look at how such a one stores
    its items, since to ask for each would run the library's code for keys that were never read.
    """
    obj, cls = found.value, type(found.value)
    package = str(cls.__module__).partition(".")[0]
    if _is_librarys_collection(obj):
        is_iterated = Extent.ITEMS in survey.notebook.about(obj).extent or not cls.__dictoffset__
        if is_iterated and _guard_copy(survey, found, extent):
            return
        opened.add(package)
    if not extent & Extent.PASSED or id(obj) in survey.in_snapshots:
        return
    is_reflected = extent if is_record(obj) else survey.notebook.about(obj).extent
    if Extent.REFLECTED in is_reflected or package in opened or jax.tree_util.is_tree_node(cls):
        of_parts = extent & ~Extent.ITEMS
        if jax.tree_util.is_tree_node(cls) and _guard_snapshot(survey, found, of_parts):
            return
        if cls.__dictoffset__:
            survey.guard(found, places.ATTRIBUTES, extent=of_parts)
        for name in slot_names(cls):
            survey.guard(found, places.SLOT, name, of_parts)
    elif not users_bases(cls):  # a library computes with these, as SciPy does with a sparse matrix
        for name, value in attributes(obj).items():
            if is_compared_array(value) or is_a(value, jax.Array):
                guard_attribute(survey, found, name, Extent.PASSED)


def _guard_snapshot(survey: Survey, found: Found, extent: Extent) -> bool:
    """Returns whether the object allows one."""
    snapshot = Snapshot.of(found.value)
    if snapshot is not None:
        survey.guard_contents(found, lambda *_: snapshot)
        survey.in_snapshots.update(map(id, snapshot.parts))
        for other in snapshot.others:
            survey.reach(survey.root(other), extent)
    return snapshot is not None


def guard_attribute(survey: Survey, found: Found, name: str, extent: Extent) -> None:
    """Guard what the user's code would read if it took this attribute."""
    obj = found.value
    for note in operands.attribute(operands.Operand(obj), name).notes:
        if note.action is Action.READ and note.holder is not None:
            holder = found if note.holder == key_of(obj) else survey.root(type(obj))
            survey.guard(holder, note.step, note.key, extent)


def _is_librarys_collection(obj: Any) -> bool:
    """Such as the configs of ml_collections and OmegaConf, Abseil's flags, and a `ChainMap`."""
    cls = type(obj)
    if operands.users_code(class_attribute(cls, "__getitem__")) or hasattr(cls, "__array__"):
        return False
    is_config = all(hasattr(cls, name) for name in ("__getitem__", "__contains__", "__getattr__"))
    is_collection = issubclass(cls, Mapping | Sequence | types.MappingProxyType) or is_config
    return is_collection and not jax.tree_util.is_tree_node(cls)


def _guard_copy(survey: Survey, found: Found, extent: Extent) -> bool:
    """The user's code went through all of the collection, so we may. Returns whether that works."""
    length = places.LENGTH.take(found.value, None)
    if type(length) is not int or length > _MOST_COPIED:
        return False
    step = places.AS_DICT if hasattr(type(found.value), "keys") else places.AS_LIST
    is_stable = operands.is_stable(step.take(found.value, None), step.take(found.value, None))
    if is_stable:
        survey.guard(found, step, extent=extent | Extent.PASSED)
    return is_stable
