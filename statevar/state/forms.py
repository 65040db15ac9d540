"""How a variable presents the arrays that it stores. Most have the form `PLAIN`: one bare array.

Three things are told apart. The *arrays* are what cells hold. The *stored* value is those arrays in
their pytree, and is what gradients, stacks and checkpoints deal in. The *value* is the stored one
after the transform.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.attributes import attributes
from statevar._util.quantities import is_quantity, unit_name, unit_of
from statevar._util.settings_key import equality_key
from statevar._util.trees import PyTree, Structure, TreeDef, flatten
from statevar.errors import DTypeError, ShapeError
from statevar.state.arraylike import ArrayLike, unwrap
from statevar.state.constraints import (
    Bijector,
    Stacked,
    constrained,
    fingerprint,
    has_variables,
    treats_rows_alike,
)


def is_structured(value: object) -> bool:
    """Whether a variable would keep `value` as a pytree, and not convert it to one array."""
    if isinstance(value, list | tuple | ArrayLike) or value is None:
        return False
    if not jax.tree_util.is_tree_node(type(value)):
        return False
    converts = hasattr(type(value), "__jax_array__") or hasattr(type(value), "__array__")
    return not converts or bool(unit_name(value)) or len(jax.tree.leaves(value)) > 1


def is_array_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_array_data, value))
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Form:
    """It never changes, and holds no array of the variable's.

    Attributes:
        structure: That of the value, or None if the value is one array.
        transform: Applies to each inexact array, if there is one.
    """

    def __init__(self, structure: Structure | None, transform: Bijector | None) -> None:
        self.structure, self.transform = structure, transform
        self.is_plain = structure is None and transform is None
        self._types: dict[Hashable, ArrayType | None] = {}
        self._presented_types: dict[Hashable, ArrayType] = {}
        self._splits: dict[Hashable, bool] = {}

    @classmethod
    def of(cls, value: PyTree, transform: Bijector | None) -> Form:
        structure = flatten(value)[1] if is_structured(value) else None
        return PLAIN if structure is None and transform is None else cls(structure, transform)

    @classmethod
    def from_skeleton(cls, skeleton: PyTree, transform: Bijector | None) -> Form:
        return cls(None if skeleton is None else flatten(skeleton)[1], transform)

    def with_transform(self, transform: Bijector | None) -> Form:
        return self if transform is self.transform else Form(self.structure, transform)

    @functools.cached_property
    def unconstrained(self) -> Form:
        """The form whose value is what this one stores."""
        return PLAIN if self.structure is None else Form(self.structure, None)

    def skeleton(self) -> PyTree:
        """The pytree with numbers for leaves. Unlike JAX's structure, files can hold that."""
        if self.structure is None:
            return None
        return self.structure.unflatten(map(float, range(self.structure.tree.num_leaves)))

    @functools.cached_property
    def is_quantity(self) -> bool:
        return is_quantity(self.skeleton())

    @functools.cached_property
    def labels(self) -> list[str]:
        """The path of each array below the variable's. A lone array has none of its own."""
        return [""] if self.structure is None else list(_labels(self.skeleton()))

    @functools.cached_property
    def fields(self) -> list[str]:
        """The attributes under which the value has its parts, if it is a record and no dict."""
        skeleton = self.skeleton()
        if isinstance(skeleton, dict) or is_quantity(skeleton):
            return []
        return [name for name, _ in _children(skeleton) or () if hasattr(skeleton, name)]

    def with_field(self, value: PyTree, name: str, new: PyTree) -> PyTree:
        """`value` with another part under one of its `fields`."""
        names = [key for key, _ in _children(self.skeleton()) or ()]
        top: TreeDef
        children, top = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        children[names.index(name)] = new
        return top.unflatten(children)

    @functools.cached_property
    def units(self) -> list[str]:
        """The name of each array's unit, which is empty if it has none."""
        if self.structure is None:
            return [""]
        nodes = jax.tree.leaves(self.skeleton(), is_quantity)
        return [unit_name(node) for node in nodes for _ in jax.tree.leaves(node)]

    def settings(self, position: int) -> str:
        """The unit and other fixed data that go with one of the arrays."""
        return "" if self.structure is None else ", ".join(_settings(self.skeleton(), position))

    def meaning(self, position: int, aval: _jax.Aval) -> str:
        """What two variables must agree in, for an array of one to suit the other."""
        settings = [self.settings(position)]
        if self.transform is not None:
            settings.append(f"raw {fingerprint(self.transform, aval)}")
        return ", ".join(filter(None, settings))

    def stored(self, arrays: Sequence[Any]) -> PyTree:
        return arrays[0] if self.structure is None else self.structure.unflatten(arrays)

    def value(self, arrays: Sequence[jax.Array]) -> PyTree:
        return self.stored([self.presented(array) for array in arrays])

    def presented(self, array: jax.Array) -> jax.Array:
        """One of the arrays, after the transform."""
        return constrained(self.transform, array) if self.constrains(array) else array

    def constrains(self, array: Any) -> bool:
        """Whether the transform applies to an array of this type."""
        return self.transform is not None and is_inexact(array)

    def presented_type(self, aval: _jax.Aval) -> ArrayType:
        """The type of one of the arrays, after the transform."""
        key = ArrayType(aval.shape, aval.dtype)
        if self.transform is None or has_variables(self.transform):
            return key
        if key not in self._presented_types:
            found = jax.eval_shape(self.presented, jax.ShapeDtypeStruct(*key))
            self._presented_types[key] = ArrayType(found.shape, found.dtype)
        return self._presented_types[key]

    def splits_along(self, aval: _jax.Aval, axis: int) -> bool:
        """Whether a slice of one of the arrays stands for that slice of it in the value."""
        if not self.constrains(aval):
            return True
        key = aval.shape, aval.dtype, axis
        if key not in self._splits:
            self._splits[key] = treats_rows_alike(self.transform, aval, axis)
        return self._splits[key]

    def for_stack(self, avals: Sequence[_jax.Aval], axis: int, subject: object) -> Form:
        """The form for arrays of these types, which are those of several variables stacked."""
        if all(self.splits_along(aval, axis % aval.ndim) for aval in avals):
            return self
        first, *others = filter(self.constrains, avals)
        if any(other.ndim != first.ndim for other in others):
            raise ShapeError(
                f"Cannot stack {subject}, since its arrays differ in rank, and its transform would "
                "mix the members. Give each array a variable of its own."
            )
        return Form(self.structure, Stacked.of(self.transform, first, axis % first.ndim))

    def leaves(self, value: PyTree, subject: object) -> list[Any]:
        """The leaves of a value that must have this structure, in these units."""
        if self.structure is None:
            return [value]
        value = unwrap(value)
        try:
            return self._leaves(value, subject)
        except DTypeError:
            raise
        except ValueError:
            raise DTypeError(
                f"The value for {subject} must have the structure {self.structure.tree}, but has "
                f"{flatten(value)[1].tree}. Keys, units and a sparse matrix's settings are part of "
                "a variable's type."
            ) from None

    def _leaves(self, value: PyTree, subject: object) -> list[Any]:
        structure: Any = self.structure
        if not any(self.units):
            return structure.tree.flatten_up_to(value)
        around: TreeDef
        wanted, around = jax.tree.flatten(self.skeleton(), is_quantity)
        pairs = zip(around.flatten_up_to(value), wanted, strict=True)
        converted = [_in_unit(unwrap(node), unit_of(like), subject) for node, like in pairs]
        return structure.tree.flatten_up_to(around.unflatten(converted))

    def value_type(self, avals: Sequence[_jax.Aval]) -> ArrayType | None:
        """The shape and dtype of the value, or None if it has none, as a dict."""
        if self.is_plain:
            return ArrayType(avals[0].shape, avals[0].dtype)
        types = tuple(ArrayType(aval.shape, aval.dtype) for aval in avals)

        def note(*arrays: jax.Array) -> None:
            value = self.value(arrays)
            is_array_like = hasattr(value, "shape") and hasattr(value, "dtype")
            found = ArrayType(tuple(value.shape), value.dtype) if is_array_like else None
            self._types[types] = found

        if types not in self._types and has_variables(self.transform):
            note(*(jnp.zeros(*like) for like in types))
        elif types not in self._types:
            jax.eval_shape(note, *(jax.ShapeDtypeStruct(*like) for like in types))
        return self._types[types]

    def __hash__(self) -> int:
        return hash(type(self.transform))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._key() == other._key()

    def _key(self) -> object:
        return self.structure and self.structure.tree, equality_key(self.transform)


PLAIN = Form(None, None)


def unit_and_rawness(meaning: str) -> tuple[str, bool]:
    """From what `Form.meaning` gave: the unit, if there is one, and whether the array is raw."""
    unit = re.search(r"(?:^|, )unit (.*?)(?:, raw |$)", meaning)
    is_raw = re.search(r"(^|, )raw ", meaning) is not None
    return "" if unit is None or unit[1] == "1" else unit[1], is_raw


def _in_unit(value: Any, unit: Any, subject: object) -> Any:
    if unit is None or (is_quantity(value) and str(unit_of(value)) == str(unit)):
        return value
    if not is_quantity(value):
        raise DTypeError(f"The value for {subject} has no unit. Give a quantity in {unit}.")
    try:
        return value.to(unit)
    except Exception as error:  # each library has its own
        raise DTypeError(
            f"The value for {subject} is in {unit_of(value)}, which does not convert to {unit}."
        ) from error


def _children(node: PyTree) -> list[tuple[str, PyTree]] | None:
    """A class that gives no keys, as JAX's sparse matrices, usually has attributes for them."""
    if not jax.tree_util.is_tree_node(type(node)):
        return None
    names = {id(value): name for name, value in attributes(node).items()}
    children = []
    for key, child in jax.tree_util.flatten_one_level_with_keys(node)[0]:
        name = jax.tree_util.keystr((key,), simple=True)
        is_numbered = isinstance(key, jax.tree_util.FlattenedIndexKey)
        children.append((names.get(id(child), name) if is_numbered else name, child))
    return children


def _labels(node: PyTree) -> Iterator[str]:
    children = _children(node)
    if children is None or (is_quantity(node) and len(jax.tree.leaves(node)) == 1):
        yield ""
        return
    for name, child in children:
        for label in _labels(child):
            yield f"{name}.{label}" if label else name


def _settings(node: PyTree, position: int) -> list[str]:
    """The units and other fixed data of the nodes above one leaf. Keys stand in its path."""
    if is_quantity(node):
        return [f"unit {unit_name(node) or 1}"]
    found = []
    tree: TreeDef = jax.tree.structure(node)
    if not isinstance(node, dict | list | tuple) and (data := tree.node_data()):
        cls, fixed = data
        found.append(re.sub(" at 0x[0-9a-f]+", "", f"{cls.__name__} {fixed or ''}".strip()))
    for _, child in _children(node) or ():
        count = len(jax.tree.leaves(child))
        if position < count:
            return found + _settings(child, position)
        position -= count
    return found
