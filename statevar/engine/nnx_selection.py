"""Derivatives of a function that has unwrapped NNX objects among its arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from statevar._util import trees
from statevar._util.trees import PyTree, is_stateful
from statevar.engine.capture import TraceFrame
from statevar.engine.nnx_graphs import Copies, flatten
from statevar.engine.nnx_records import is_nnx, nnx_classes
from statevar.engine.selection import Selection
from statevar.state.forms import is_inexact


def select(tree: PyTree, fixed: PyTree, allow_int: bool) -> Selection:
    """The selection of what is in `tree`, for a function that is also given `fixed`."""
    if nnx_classes() and _nnx_objects((tree, fixed)):
        return NnxSelection(tree, fixed, allow_int)
    return Selection(tree, fixed)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands for an NNX object, and has no leaves."""

    number: int


class NnxSelection(Selection):
    """The gradient of an NNX object is one of its class, with None for its keys and counters."""

    def __init__(self, tree: PyTree, fixed: PyTree, allow_int: bool) -> None:
        roots, others = _nnx_objects(tree), _nnx_objects(fixed)
        own = flatten(roots)
        self._chosen = [
            place
            for place, leaf in enumerate(own.leaves)
            if allow_int or is_stateful(leaf) or is_inexact(jax.typeof(leaf))
        ]
        if _shares_weights(own.nodes, others):
            others = []  # as in JAX, the gradient must not flow through a fixed argument
        self._lent = flatten([*roots, *others])
        self._places = {id(root): _Place(number) for number, root in enumerate([*roots, *others])}
        self._lends_fixed = bool(others)
        self._own = own
        with_places = _replaced(tree, lambda root: self._places[id(root)])
        super().__init__((with_places, [own.leaves[place] for place in self._chosen]), fixed)
        self.nnx_objects = self._lent.nodes
        self.structured = functools.partial(
            _gradient, self.structured, own.structure, len(own.leaves), self._chosen
        )
        self._given = tree

    def install(self, frame: TraceFrame, tracers: Sequence[jax.Array]) -> tuple[PyTree, PyTree]:
        (tree, chosen), fixed = super().install(frame, tracers)
        structure: Any = self._lent.structure
        leaves = list(self._lent.leaves)
        for place, leaf in zip(self._chosen, chosen, strict=True):
            leaves[place] = leaf
        roots, nodes = structure.make(leaves)
        frame.copies = Copies(structure, nodes)
        if self._lends_fixed:
            fixed = _replaced(fixed, lambda root: roots[self._places[id(root)].number])
        return _filled(tree, roots), fixed

    def flattened(self, given: PyTree, subject: str) -> list[jax.Array]:
        """Tangents have the pytree structure of their NNX objects."""
        found: dict[int, object] = {}
        numbered = self._own.structure.unflatten(range(len(self._own.leaves)))
        jax.tree.map(found.__setitem__, numbered, _nnx_objects(given))
        places = iter([self._places[id(root)] for root in _nnx_objects(self._given)])
        with_places = _replaced(given, lambda _: next(places))
        return super().flattened((with_places, [found[place] for place in self._chosen]), subject)


def _gradient(
    structured: Callable[[Sequence[object]], PyTree],
    structure: Any,
    count: int,
    chosen: list[int],
    results: Sequence[object],
) -> PyTree:
    tree, of_chosen = structured(results)
    by_place = dict(zip(chosen, of_chosen, strict=True))
    return _filled(tree, structure.unflatten(map(by_place.get, range(count))))


def _shares_weights(differentiated: Sequence[Any], others: list[Any]) -> bool:
    ids = set(map(id, differentiated))
    shared = [node for node in flatten(others).nodes if id(node) in ids]
    leaves = flatten(shared).leaves
    return any(not is_stateful(leaf) and is_inexact(jax.typeof(leaf)) for leaf in leaves)


def _is_opaque(node: object) -> bool:
    return is_nnx(node) or is_stateful(node) or isinstance(node, _Place)


def _nnx_objects(tree: PyTree) -> list[Any]:
    return list(filter(is_nnx, trees.leaves(tree, _is_opaque)))


def _replaced(tree: PyTree, replace: Callable[[Any], object]) -> PyTree:
    def leaf(item: object) -> object:
        return replace(item) if is_nnx(item) else item

    return trees.map_leaves(leaf, tree, _is_opaque, keep_unchanged=True)


def _filled(tree: PyTree, roots: list[Any]) -> PyTree:
    def leaf(item: object) -> object:
        return roots[item.number] if isinstance(item, _Place) else item

    return trees.map_leaves(leaf, tree, _is_opaque, keep_unchanged=True)
