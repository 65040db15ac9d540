"""Mapping over pytrees with dicts kept in their order. `jax.tree.map` sorts their keys."""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from statevar.core.structure import PyTree

IsLeaf: TypeAlias = Callable[[Any], bool]

#: The kinds of dict that JAX looks into. To it, any other subclass is a leaf.
DICTS = (dict, collections.OrderedDict, collections.defaultdict)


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
    shape: Any
    pairs, shape = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if pairs and not pairs[0][0]:
        return None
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
    function: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf, *, keep_unchanged: bool = False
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
