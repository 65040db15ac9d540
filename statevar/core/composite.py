"""The cells of a constrained or structured variable: one that names it, and one for each array.

Frames, the engine and the runtime meet only the parts, which are cells like any other.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.cell import Cell, Layout, Stored
from statevar.core.constraints import at_once_if_known, inverse, unconstrained
from statevar.core.convert import Placeholder, checked, to_array
from statevar.core.forms import ArrayType, Form, is_inexact
from statevar.core.indexing import evaluated, with_item
from statevar.core.structure import PyTree
from statevar.core.user_code import changes_what_it_gets
from statevar.errors import DTypeError, ShapeError, StateError


class Part(Cell):
    """One array of a composite."""

    __slots__ = ("label",)
    label: str

    def __str__(self) -> str:
        variable = self.variable()
        whole = super().__str__() if variable is None else str(variable._cell)
        return f"'{self.label}' in {whole}" if self.label else whole


class NoShapeError(StateError, AttributeError):
    """Libraries ask with `hasattr` whether something is an array."""


class Composite(Cell):
    """It has no array of its own. So a variable's fast paths fail, with no check added to them."""

    __slots__ = ("form", "parts")
    form: Form
    parts: tuple[Part, ...]

    def __init__(
        self,
        variable: Any,
        form: Form,
        arrays: Sequence[Stored],
        layouts: Sequence[Layout],
        site: str | None,
    ) -> None:
        super().__init__(variable, Placeholder(None), Layout(), site)
        self.form = form
        pairs = zip(arrays, layouts, strict=True)
        self.parts = tuple(Part(variable, array, layout, site) for array, layout in pairs)
        for part, label in zip(self.parts, form.labels, strict=True):
            part.label = label

    def adopt_type(self, value: Stored) -> None:
        pass

    def read(self) -> PyTree:
        """The variable's value."""
        return self.form.value([access.read(part) for part in self.parts])

    def refuse_lost_change(self, reader: types.FrameType) -> None:
        """Each read builds a new pytree, so `v.value["a"] += 1` would change only that."""
        if self.form.structure and changes_what_it_gets(reader.f_code, reader.f_lasti):
            raise StateError(
                f"This would change a copy of the value of {self}, and the change would be lost. "
                "Index the variable once, as in v[key] = x or v[key, inner_key] = x, or assign its "
                "whole .value."
            )

    def write(self, value: PyTree) -> None:
        """Assign the variable's value, all of its arrays or none."""
        value, transform = unwrap(value), self.form.transform
        with at_once_if_known(value):
            arrays = self.form.leaves(value, self)
            for i, part in enumerate(self.parts):
                aval = access.typed(part).aval
                if transform is not None and is_inexact(aval):
                    array = checked(arrays[i], None, aval.dtype, None, part)
                    arrays[i] = unconstrained(transform, array, part)
        access.write_all(self.parts, arrays)

    def value_type(self, is_raw: bool = False) -> ArrayType | None:
        return self.form.value_type([access.typed(part).aval for part in self.parts], is_raw)

    def array_type(self, is_raw: bool = False) -> ArrayType:
        found = self.value_type(is_raw)
        if found is None:
            raise NoShapeError(
                f"There is no one shape or dtype to {self}, which holds several arrays. Ask those "
                "in its .value."
            )
        return found


def is_structured_cell(cell: Cell) -> bool:
    return cell.form is not None and cell.form.structure is not None


def first_arrays(form: Form, value: PyTree, dtype: Any, subject: str) -> list[Stored]:
    """What a new variable stores for `value`. A `dtype` is for the inexact leaves of a pytree."""
    if not form.labels or len(set(form.labels)) < len(form.labels):
        raise ShapeError(
            f"The value for {subject} needs at least one array, and a different path to each, but "
            f"has the paths {form.labels}."
        )
    with at_once_if_known(value):
        arrays = [_first_array(form, leaf, dtype, subject) for leaf in form.leaves(value, subject)]
    if form.transform is not None and not any(is_inexact(array.aval) for array in arrays):
        raise DTypeError(f"A transform needs floats, but {subject} is {arrays[0].aval.dtype}.")
    return arrays


def _first_array(form: Form, leaf: Any, dtype: Any, subject: str) -> Stored:
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    if form.structure is not None and not is_inexact(
        leaf if is_abstract else to_array(leaf, subject)
    ):
        dtype = None
    if is_abstract:
        leaf = leaf if dtype is None else leaf.update(dtype=dtype)
        if form.transform is not None and is_inexact(leaf):
            leaf = jax.eval_shape(lambda value: inverse(form.transform, value), leaf)
        return Placeholder(leaf)
    array = to_array(leaf, subject, dtype)
    if form.transform is None or not is_inexact(array):
        return array
    return to_array(unconstrained(form.transform, array, subject), subject, array.dtype)


def with_structured_item(cell: Cell, whole: PyTree, index: Any, item: Any) -> PyTree:
    """A structured value after `whole[index] = item`."""
    if isinstance(whole, dict):
        holder, key = place_in_dict(whole, index)
        holder[key] = item  # each read makes new dicts
        return whole
    pairs = zip(indexable_leaves(cell, whole), cell.form.leaves(item, cell), strict=True)
    return cell.form.stored([with_item(leaf, evaluated(index), new, cell) for leaf, new in pairs])


def place_in_dict(whole: Any, index: Any) -> tuple[Any, Any]:
    """The dict and the key that `index` means. A tuple of keys leads through nested dicts."""
    if not isinstance(index, tuple) or index in whole:
        return whole, index
    for key in index[:-1]:
        whole = whole[key]
    return whole, index[-1]


def indexable_leaves(cell: Cell, whole: PyTree) -> list[jax.Array]:
    leaves = jax.tree.leaves(whole)
    if any(jnp.shape(leaf) != getattr(whole, "shape", None) for leaf in leaves):
        raise ShapeError(
            f"Cannot index into {cell}, since its arrays do not have the shape of its value. "
            "Read and assign its whole .value."
        )
    return leaves
