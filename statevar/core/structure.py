"""Flattening a pytree as JAX does, and building it again with each dict in its own order."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax

from statevar.core.arraylike import ArrayLike
from statevar.core.watch import Watched

#: Nested lists, tuples, dicts and registered classes, with anything as leaves.
PyTree: TypeAlias = Any
KeyOrder: TypeAlias = tuple[Hashable, ...]
TreeDef: TypeAlias = Any

#: The kinds of dict whose keys JAX sorts.
_SORTED = frozenset({dict, collections.defaultdict})


class Structure(NamedTuple):
    """Equal for two pytrees that differ only in their leaves.

    Attributes:
        tree: JAX's structure. Leaves are in its order, so options such as `in_axes` line up.
        key_orders: For each dict of several keys, in the order that JAX meets them, its keys.
    """

    tree: TreeDef
    key_orders: tuple[KeyOrder, ...]

    def is_sorted(self) -> bool:
        """Whether JAX itself would give the dicts in their order."""
        return all(list(keys) == sorted(keys) for keys in self.key_orders)  # type: ignore[type-var]

    def builder(self) -> Callable[[Iterable[object]], PyTree]:
        """`unflatten`, for a caller that will use it many times."""
        tree = self.tree if self.is_sorted() else _ordering(self.tree, iter(self.key_orders))
        return tree.unflatten

    def unflatten(self, leaves: Iterable[object]) -> PyTree:
        return self.builder()(leaves)


def flatten(
    value: PyTree, leaf_types: tuple[type, ...] = (ArrayLike, Watched)
) -> tuple[list[Any], Structure]:
    """The leaves and the structure. By default, a module or variable is one leaf."""
    key_orders = []

    def is_leaf(node: Any) -> bool:
        if type(node) in _SORTED and len(node) > 1:
            key_orders.append(tuple(node))
        return isinstance(node, leaf_types)

    leaves, tree = jax.tree_util.tree_flatten(value, is_leaf)
    return leaves, Structure(tree, tuple(key_orders))


def map_in_order(
    function: Callable[[Any], object], value: PyTree, leaf_types: tuple[type, ...]
) -> PyTree:
    """As `jax.tree.map`, with each dict left in its order."""
    leaves, structure = flatten(value, leaf_types)
    return structure.unflatten([function(leaf) for leaf in leaves])


def _ordering(tree: TreeDef, key_orders: Iterator[KeyOrder]) -> TreeDef:
    """`tree` with a `_Reordering` above each dict, so that JAX does all the building."""
    node = tree.node_data()
    if node is None:
        return tree
    children = tree.children()
    keys = next(key_orders) if node[0] in _SORTED and len(children) > 1 else None
    tree = _tree_of(node, [_ordering(child, key_orders) for child in children])
    return tree if keys is None else _tree_of((_Reordering, keys), [tree])


_tree_of = functools.partial(
    jax.tree_util.PyTreeDef.from_node_data_and_children, jax.tree_util.default_registry
)


class _Reordering:
    """A node that builds as its one child, a dict, with the keys in a given order."""

    @staticmethod
    def build(keys: KeyOrder, children: Iterable[Any]) -> PyTree:
        (mapping,) = children
        for key in keys:
            mapping[key] = mapping.pop(key)
        return mapping


# There are no instances, so nothing to flatten.
jax.tree_util.register_pytree_node(_Reordering, lambda _: ((), ()), _Reordering.build)
