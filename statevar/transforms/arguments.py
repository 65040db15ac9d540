"""Splitting a call's arguments into arrays, which are traced, and the rest, which are not."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from statevar.core.convert import is_numeric
from statevar.graph.blueprint import STATEFUL, is_stateful
from statevar.transforms.snapshots import snapshot


class Static:
    """Marks a leaf that is handed to the function as it is."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class ById(Static):
    """A static leaf that only the same object matches."""

    __slots__ = ()


class Split:
    """A pytree as its arrays, and a way to put others in their places."""

    __slots__ = ("arrays", "leaves", "places", "tree")
    tree: Any

    def __init__(self, value: Any) -> None:
        self.leaves, self.tree = jax.tree_util.tree_flatten(value, is_stateful)
        self.places = [i for i, leaf in enumerate(self.leaves) if not isinstance(leaf, _FIXED)]
        self.arrays = [self.leaves[i] for i in self.places]

    def check(self, what: str = "argument") -> Split:
        for array in self.arrays:
            if not is_numeric(array) and not isinstance(array, jax.ShapeDtypeStruct | jax.Ref):
                raise TypeError(
                    f"Cannot trace the {what} {array!r:.60} of type {type(array).__name__}. Pass "
                    "arrays, variables and sv.Modules; close over anything else, or name it in "
                    "static_argnums or static_argnames."
                )
        return self

    def join(self, arrays: Sequence[Any]) -> Any:
        leaves = [leaf.value if isinstance(leaf, Static) else leaf for leaf in self.leaves]
        for place, array in zip(self.places, arrays, strict=True):
            leaves[place] = array
        return self.tree.unflatten(leaves)

    def key(self, held: list[Any]) -> Any:
        """Equal for calls that may share a trace. Objects named by id are added to `held`."""
        return self.tree, *[_leaf_key(leaf, held) for leaf in self.leaves]

    def spread(self, prefix: Any, name: str) -> list[Any]:
        """An entry for each leaf from a prefix of the tree, such as `in_axes`."""
        return spread(prefix, self.tree, name)


_FIXED = (*STATEFUL, Static)


def spread(prefix: Any, tree: Any, name: str) -> list[Any]:
    entries: list[Any] = []

    def repeat(entry: Any, subtree: Any) -> None:
        entries.extend([entry] * len(jax.tree.leaves(subtree)))

    try:
        shape = tree.unflatten([0] * tree.num_leaves)
        jax.tree.map(repeat, prefix, shape, is_leaf=lambda entry: entry is None)
    except ValueError as error:
        raise ValueError(
            f"{name}={prefix} does not match {tree}, in which a module is one leaf: {error}"
        ) from None
    return entries


def _leaf_key(leaf: Any, held: list[Any]) -> Any:
    if isinstance(leaf, STATEFUL):
        held.append(leaf)
        return id(leaf)
    if isinstance(leaf, ById):
        return ById, snapshot(leaf.value, held)
    if isinstance(leaf, Static):
        return Static, _static_key(leaf.value, held)
    if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return getattr(leaf, "aval", None) or type(leaf)


def _static_key(value: Any, held: list[Any]) -> Any:
    if isinstance(value, tuple):
        return type(value), *[_static_key(item, held) for item in value]
    if is_stateful(value) or type(value).__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        return snapshot(value, held)
    own: list[Any] = []
    seen = snapshot(value, own)
    if seen != id(value):  # a number, a string, a method or a container
        held += own
        return seen
    if dataclasses.is_dataclass(value) and type(value).__hash__ is not None:
        # Equality would not tell a field of 1 from one of 1.0.
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), value, *map(type, fields)
    try:
        hash(value)
    except TypeError:
        raise ValueError(
            f"A static argument must be hashable, but got {type(value).__name__}. "
            "Use a tuple or a frozen dataclass, or pass it as an ordinary argument."
        ) from None
    return type(value), value


def _opaque_self(value: Any) -> Any:
    """The `self` of a method of an ordinary class is passed by reference, like a module."""
    is_leaf = not is_stateful(value) and jax.tree_util.all_leaves([value])
    return ById(value) if is_leaf and not is_numeric(value) else value


def mark_static(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    positions: Collection[int] = (),
    names: Collection[str] = (),
    is_method: bool = False,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    marked = [
        Static(arg) if i in positions or i - len(args) in positions else arg
        for i, arg in enumerate(args)
    ]
    if is_method and args and marked[0] is args[0]:
        marked[0] = _opaque_self(args[0])
    return tuple(marked), {k: Static(v) if k in names else v for k, v in kwargs.items()}


def as_tuple(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return (given,) if isinstance(given, int | str) else tuple(given)
