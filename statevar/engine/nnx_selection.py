"""Derivatives of a function that has unwrapped NNX objects among its arguments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from statevar._util import trees
from statevar._util.trees import PyTree, is_stateful
from statevar.engine.capture import TraceFrame
from statevar.engine.nnx_graphs import Copies, NnxStructure, flatten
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
        # As in JAX, a weight that is passed twice has a derivative for each place.
        apart = _share_weights(roots, others)
        own = flatten(roots, apart=apart)
        self._chosen = [
            place
            for place, leaf in enumerate(own.leaves)
            if allow_int or is_stateful(leaf) or is_inexact(jax.typeof(leaf))
        ]
        self._lent, self._own = flatten([*roots, *others], apart=apart), own
        self._count = len(roots)
        with_places = _with_places(tree)
        super().__init__((with_places, [own.leaves[place] for place in self._chosen]), fixed)
        self.nnx_objects = self._lent.nodes
        self.structured = functools.partial(
            _gradient, self.structured, own.structure, len(own.leaves), self._chosen
        )

    def install(self, frame: TraceFrame, tracers: Sequence[jax.Array]) -> tuple[PyTree, PyTree]:
        (tree, chosen), fixed = super().install(frame, tracers)
        structure: Any = self._lent.structure
        leaves = list(self._lent.leaves)
        for place, leaf in zip(self._chosen, chosen, strict=True):
            leaves[place] = leaf
        roots, nodes = structure.make(leaves)
        frame.copies = Copies(structure, nodes)
        of_fixed = iter(roots[self._count :])
        return _filled(tree, roots), _replaced(fixed, lambda _: next(of_fixed))

    def flattened(self, given: PyTree, subject: str) -> list[jax.Array]:
        """Tangents have the pytree structure of their NNX objects."""
        found: dict[int, object] = {}
        numbered = self._own.structure.unflatten(range(len(self._own.leaves)))
        jax.tree.map(found.__setitem__, numbered, _nnx_objects(given))
        chosen = [found[place] for place in self._chosen]
        return super().flattened((_with_places(given), chosen), subject)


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


def _share_weights(roots: list[Any], others: list[Any]) -> bool:
    """Whether a differentiated object has a weight that another argument has too."""
    _, structure, nodes = flatten([*roots, *others], apart=True)
    if not isinstance(structure, NnxStructure) or not structure.repeated:
        return False
    differentiated = set(map(id, flatten(roots).nodes))
    shared = [nodes[number] for number in structure.repeated if id(nodes[number]) in differentiated]
    leaves = flatten(shared).leaves
    return any(not is_stateful(leaf) and is_inexact(jax.typeof(leaf)) for leaf in leaves)


def _with_places(tree: PyTree) -> PyTree:
    numbers = itertools.count()
    return _replaced(tree, lambda _: _Place(next(numbers)))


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
