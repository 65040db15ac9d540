"""Pytrees whose dicts keep their order. JAX's own functions sort the keys."""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

#: Nested lists, tuples, dicts and registered classes, with anything as leaves.
PyTree: TypeAlias = Any
KeyOrder: TypeAlias = tuple[Hashable, ...]
TreeDef: TypeAlias = Any
IsLeaf: TypeAlias = Callable[[Any], bool]

#: The kinds of dict that JAX looks into. To it, any other subclass is a leaf.
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
#: Those whose keys it sorts.
_SORTED = frozenset({dict, collections.defaultdict})


class Stateful:
    """The base of what transforms pass by reference: variables, modules and their containers."""

    __slots__ = ()


def is_stateful(value: object) -> bool:
    return isinstance(value, Stateful)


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
    value: PyTree, leaf_types: tuple[type, ...] = (Stateful,)
) -> tuple[list[Any], Structure]:
    """The leaves and the structure. By default, a module or variable is one leaf."""
    key_orders = []

    def is_leaf(node: Any) -> bool:
        if type(node) in _SORTED and len(node) > 1:
            key_orders.append(tuple(node))
        return isinstance(node, leaf_types)

    leaves, tree = jax.tree_util.tree_flatten(value, is_leaf)
    return leaves, Structure(tree, tuple(key_orders))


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


class Branches(NamedTuple):
    """One level of a pytree."""

    #: JAX's key for each child, which `jax.tree_util.keystr` turns into text.
    keys: Sequence[Any]
    children: Sequence[PyTree]
    #: Makes the same kind of node around other children.
    rebuild: Callable[[Iterable[PyTree]], PyTree]


def branches(node: PyTree) -> Branches | None:
    """The top level of `node`, or None if it is a leaf."""
    if type(node) in DICTS:
        keys = list(map(jax.tree_util.DictKey, node))
        return Branches(keys, list(node.values()), functools.partial(_with_values, node))
    if not jax.tree_util.is_tree_node(type(node)):
        return None
    shape: Any
    pairs, shape = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return Branches([key for (key,), _ in pairs], [child for _, child in pairs], shape.unflatten)


def _with_values(mapping: dict[Any, Any], values: Iterable[PyTree]) -> dict[Any, Any]:
    twin = copy.copy(mapping)
    twin.update(zip(mapping, values, strict=True))
    return twin


def with_children(node: PyTree, children: Iterable[PyTree]) -> PyTree:
    """A node of the same kind as `node`, around other children."""
    level = branches(node)
    return node if level is None else level.rebuild(children)


def map_leaves(
    function: Callable[[Any], Any],
    tree: PyTree,
    is_leaf: IsLeaf = is_stateful,
    *,
    keep_unchanged: bool = False,
) -> PyTree:
    """`tree` with `function(leaf)` for each leaf, taken in the order that Python iterates them.

    Args:
        function: What to apply.
        tree: Any pytree.
        is_leaf: Which nodes not to look into.
        keep_unchanged: Whether a part in which no leaf changed stays itself, and is not copied.
    """
    level = None if is_leaf(tree) else branches(tree)
    if level is None:
        return function(tree)
    new = [map_leaves(function, x, is_leaf, keep_unchanged=keep_unchanged) for x in level.children]
    if keep_unchanged and all(map(operator.is_, new, level.children)):
        return tree
    return level.rebuild(new)


def leaves_with_keys(tree: PyTree, is_leaf: IsLeaf) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves in the order in which `map_leaves` takes them, each with the keys to it."""
    pending: list[tuple[tuple[Any, ...], PyTree]] = [((), tree)]
    while pending:
        keys, node = pending.pop()
        level = None if is_leaf(node) else branches(node)
        if level is None:
            yield keys, node
        else:
            below = zip(level.keys, level.children, strict=True)
            pending += reversed([((*keys, key), child) for key, child in below])


def leaves(tree: PyTree, is_leaf: IsLeaf) -> list[Any]:
    return [leaf for _, leaf in leaves_with_keys(tree, is_leaf)]
