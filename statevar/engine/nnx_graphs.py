"""Unwrapped NNX objects among the arguments and results of a transform.

NNX lets an object change only in the trace that made it. So the function gets copies, made around
the traced arrays. What it does to them comes back with its result, and is done to the originals.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from statevar._util import trees
from statevar._util.trees import PyTree, Stateful, Structure, TreeDef
from statevar.engine.nnx_records import (
    Outline,
    Record,
    blank,
    fill,
    holds_one_array,
    is_nnx,
    nnx_classes,
    record_of,
)
from statevar.errors import TraceError


class Copies:
    """The copies that a function was given, and how they were then.

    Attributes:
        spent: The ids of arrays that are donated, so that their originals need new ones.
    """

    def __init__(self, structure: NnxStructure, nodes: list[Any]) -> None:
        self.nodes, self._plans = nodes, structure.plans
        self.numbers = {id(node): number for number, node in enumerate(nodes)}
        self.before = list(map(record_of, nodes))
        self.spent: Collection[int] = ()
        self._repeated = structure.repeated

    def is_unchanged(self, number: int, now: Record) -> bool:
        before = self.before[number]
        is_spent = any(id(leaf) in self.spent for leaf in before.leaves)
        has_same_leaves = all(map(operator.is_, now.leaves, before.leaves))
        return has_same_leaves and not is_spent and now.differs_only_in_leaves(before)

    def refuse_writes_to_repeated(self) -> None:
        """Of an object that was taken apart twice, each copy would miss the other's changes."""
        for number in self._repeated:
            if not self.is_unchanged(number, record_of(node := self.nodes[number])):
                what = f"a write to {self.name_of(node)}"
                raise cannot_keep(what, "a call that treats it as two, since it is passed twice")

    def written(self, where: str, but: PyTree = None) -> dict[int, Any]:
        """The new arrays by the number of their leaf, for a transform that can keep nothing else.

        The copies in `but` are left out, since they are results, which carry their own changes.
        """
        self.refuse_writes_to_repeated()
        left_out = set(map(id, flatten(but).nodes))
        found = {}
        for node, before, plan in zip(self.nodes, self.before, self._plans, strict=True):
            if id(node) in left_out:
                continue
            now = record_of(node)
            if not now.differs_only_in_leaves(before):
                raise cannot_keep(f"a change to the attributes of {self.name_of(node)}", where)
            for place, old, new in zip(plan.places, before.leaves, now.leaves, strict=True):
                if new is not old:
                    found[place] = new
        return found

    def name_of_leaf(self, place: int) -> str:
        (number,) = (i for i, plan in enumerate(self._plans) if place in plan.places)
        return self.name_of(self.nodes[number])

    def name_of(self, node: Any) -> str:
        for holder in self.nodes:
            for name, value in getattr(holder, "__dict__", {}).items():
                if value is node:
                    return f"{type(holder).__name__}.{name}"
        return f"the {type(node).__name__}"


def cannot_keep(what: str, where: str) -> TraceError:
    return TraceError(
        f"Cannot keep {what}, which is an unwrapped NNX object, in {where}. Make the change "
        "outside, or wrap the model with sv.from_nnx, and keep what changes in its variables."
    )


class _Plan(NamedTuple):
    """How to make one NNX object."""

    outline: Outline
    settings: Sequence[Any]
    #: The numbers of its leaves, and of the objects that it holds.
    places: range
    children: tuple[int, ...]
    #: If it is the copy of an argument: the number of that, and whether it is still the same.
    original: int | None = None
    is_unchanged: bool = False
    #: Whether that is a variable, in which nothing but its one array has changed.
    is_assignment: bool = False


class NnxStructure:
    """The structure of a pytree with NNX objects in it, as `Structure` is of any other.

    Attributes:
        outer: The structure in which each outermost NNX object is one leaf.
        roots: For each leaf of that, the number of its NNX object, or None.
        places: For each, the numbers of the leaves that are first reached through it.
        plans: By number. Those after the first `count` are no part of the pytree, but say what
            has become of the arguments.
        repeated: The numbers of the objects that were taken apart more than once.
        changes_attributes: Whether an argument has changed in more than its arrays.
    """

    def __init__(self, outer: Structure) -> None:
        self.outer, self.key_orders = outer, outer.key_orders
        self.roots: list[int | None] = []
        self.places: list[range] = []
        self.plans: list[_Plan] = []
        self.count = 0
        self.repeated: list[int] = []
        self.changes_attributes = False

    @functools.cached_property
    def tree(self) -> TreeDef:
        """JAX's structure, with a list of its leaves in the place of each NNX object."""
        pairs = zip(self.roots, self.places, strict=True)
        numbers = [places[0] if root is None else list(places) for root, places in pairs]
        return jax.tree.structure(self.outer.tree.unflatten(numbers))

    def layout(self) -> tuple[object, ...]:
        """All but the settings and the order of dicts, as something that can be hashed."""
        return *self.roots, *[(plan.outline, plan.children) for plan in self.plans]

    def settings(self) -> list[Any]:
        return [setting for plan in self.plans for setting in plan.settings]

    def is_sorted(self) -> bool:
        return self.outer.is_sorted()

    def builder(self) -> Callable[[Iterable[object]], PyTree]:
        return self.unflatten

    def unflatten(self, leaves: Iterable[object], originals: Sequence[Any] = ()) -> PyTree:
        """The pytree. Given the arguments' NNX objects, it changes those and uses no copies."""
        return self.make(list(leaves), originals)[0]

    def make(self, leaves: list[Any], originals: Sequence[Any] = ()) -> tuple[PyTree, list[Any]]:
        """The same, with all the NNX objects by number."""
        plans = self.plans if originals else self.plans[: self.count]
        nodes = []
        for plan in plans:
            is_new = plan.original is None or not originals
            nodes.append(blank(plan.outline) if is_new else originals[plan.original])  # type: ignore[index]
        for node, plan in zip(nodes, plans, strict=True):
            if originals and plan.is_assignment:  # most are, so this is a short cut
                node.set_raw_value(leaves[plan.places.start])
                continue
            if originals and plan.is_unchanged and not plan.places:
                continue
            own = leaves[plan.places.start : plan.places.stop]
            children = map(nodes.__getitem__, plan.children)
            if not (plan.is_unchanged and originals):
                fill(node, plan.outline, plan.settings, own, children)
            elif all(isinstance(leaf, jax.Array) for leaf in record_of(node).leaves):
                # It is returned, and `out_shardings` may have moved its arrays. If it belongs to
                # an outer trace, it keeps the equal ones that it has.
                with contextlib.suppress(sys.modules["flax.errors"].TraceContextError):
                    fill(node, plan.outline, plan.settings, own, children)
        pairs = zip(self.roots, self.places, strict=True)
        items = [leaves[places[0]] if root is None else nodes[root] for root, places in pairs]
        return self.outer.unflatten(items), nodes

    def keep_originals_of(self, others: Sequence[Any]) -> None:
        """Have an object be an argument only if it is the same one in all of these structures.

        A branch may choose between arguments, and a loop may swap them. The result is a new object.
        """
        for number, plan in enumerate(self.plans):
            alike = [other.plans[number] for other in others]
            if any(other.original != plan.original for other in alike):
                self.plans[number] = plan._replace(
                    original=None, is_unchanged=False, is_assignment=False
                )
            elif not all(other.is_unchanged for other in alike):
                self.plans[number] = plan._replace(is_unchanged=False)

    def as_its_own_result(self) -> NnxStructure:
        """What a function would give that returned these arguments untouched."""
        twin = copy.copy(self)
        twin.plans = [p._replace(original=i, is_unchanged=True) for i, p in enumerate(self.plans)]
        return twin

    def write_back(self, nodes: Sequence[Any], written: dict[int, Any]) -> None:
        """Give the objects that this is the structure of what `Copies.written` found."""
        for node, plan in zip(nodes, self.plans, strict=True):
            if any(place in written for place in plan.places):
                outline, settings, leaves, children = record_of(node)
                fill(node, outline, settings, [*map(written.get, plan.places, leaves)], children)


class Flattened(NamedTuple):
    leaves: list[Any]
    structure: Structure | NnxStructure
    #: The NNX objects by their number in the structure.
    nodes: Sequence[Any] = ()


def flatten(
    value: PyTree, copies: Copies | None = None, *, with_changes: bool = True, apart: bool = False
) -> Flattened:
    """As `trees.flatten`, but an NNX object is taken apart once, however often it is held.

    Args:
        value: Any pytree.
        copies: What the function that returned `value` was given.
        with_changes: Whether to add what has changed in the copies that are not part of `value`.
        apart: Whether to keep ties only within each outermost NNX object. As in JAX, two arguments
            may then be one object, and yet have other axes or tangents.
    """
    classes = nnx_classes()
    items, outer = trees.flatten(value, (Stateful, *classes))
    if not classes or not ((copies and with_changes) or any(map(is_nnx, items))):
        return Flattened(items, outer)
    search = _Search(NnxStructure(outer), copies)
    structure, leaves = search.structure, search.leaves
    for item in items:
        start = len(leaves)
        if apart:
            search.forget()
        if is_nnx(item):
            structure.roots.append(search.add(item, is_needed=True))
        else:
            structure.roots.append(None)
            leaves.append(item)
        structure.places.append(range(start, len(leaves)))
    structure.count = len(structure.plans)
    if apart:
        counts = collections.Counter(map(id, search.nodes))
        structure.repeated = [i for i, node in enumerate(search.nodes) if counts[id(node)] > 1]
    if copies is not None and with_changes:
        copies.refuse_writes_to_repeated()
        for node in copies.nodes:
            search.add(node, is_needed=False)
    return Flattened(leaves, structure, search.nodes)


class _Search:
    """Numbers NNX objects breadth first, and writes a plan for each."""

    def __init__(self, structure: NnxStructure, copies: Copies | None) -> None:
        self.structure, self._copies = structure, copies
        self.leaves: list[Any] = []
        self.nodes: list[Any] = []
        self._numbers: dict[int, int] = {}

    def add(self, root: Any, is_needed: bool) -> int:
        """Unless they are needed, the arrays of a copy that has not changed are left out."""
        number, plans = self._number(root), self.structure.plans
        while len(plans) < len(self.nodes):
            plans.append(self._plan(self.nodes[len(plans)], is_needed))
        return number

    def forget(self) -> None:
        """Take what is met from now on for new."""
        self._numbers = {}

    def _number(self, node: Any) -> int:
        number = self._numbers.setdefault(id(node), len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def _plan(self, node: Any, is_needed: bool) -> _Plan:
        record, start, copies = record_of(node), len(self.leaves), self._copies
        original, is_unchanged, is_assignment = None, False, False
        if copies is not None and (original := copies.numbers.get(id(node))) is not None:
            is_unchanged = copies.is_unchanged(original, record)
            if not record.differs_only_in_leaves(copies.before[original]):
                self.structure.changes_attributes = True
            elif not is_unchanged:
                is_assignment = holds_one_array(record.outline)
        if is_unchanged and not is_needed:
            return _Plan(record.outline, [], range(0), (), original, is_unchanged)
        self.leaves += record.leaves
        places = range(start, len(self.leaves))
        children = tuple(map(self._number, record.children)) if record.children else ()
        return _Plan(
            record.outline, record.settings, places, children, original, is_unchanged, is_assignment
        )
