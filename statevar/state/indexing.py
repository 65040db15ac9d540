"""NumPy-style indices that may hold variables, and that fail when they are out of range."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells.convert import checked
from statevar.errors import OutOfRangeError, ShapeError
from statevar.state.arraylike import ArrayLike, unwrap
from statevar.state.forms import Form

Index = tuple[Any, ...]


def entries(index: Any) -> Index:
    return index if isinstance(index, tuple) else (index,)


def evaluated(index: Any) -> Index:
    """`index` as a tuple that JAX accepts: variables are read, and lists become arrays."""
    return tuple(_evaluated(entry) for entry in entries(index))


def _evaluated(entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(unwrap(entry.start), unwrap(entry.stop), unwrap(entry.step))
    if isinstance(entry, list | tuple | range):
        if any(isinstance(item, ArrayLike | _jax.Tracer) for item in entry):
            return jnp.asarray([unwrap(item) for item in entry])
        return np.asarray(entry, None if len(entry) else int)
    return unwrap(entry)


def indexed_shape(shape: tuple[int, ...], index: Index, subject: object) -> tuple[int, ...]:
    """The shape of `x[index]`. JAX clamps or drops what is out of range, so NumPy is asked."""
    try:
        return np.broadcast_to(False, shape)[tuple(map(_on_host, index))].shape
    except IndexError as error:
        raise OutOfRangeError(f"Cannot index {subject} of shape {shape}: {error}") from None


def _on_host(entry: Any) -> Any:
    if isinstance(entry, _jax.Tracer):
        return np.zeros(entry.shape, entry.dtype)
    return np.asarray(entry) if isinstance(entry, jax.Array) else entry


def with_item(array: jax.Array, index: Any, item: Any, subject: object) -> jax.Array:
    """`array` after `array[index] = item`."""
    index = evaluated(index)
    shape = indexed_shape(array.shape, index, subject)
    item = checked(item, None, array.dtype, None, subject)
    first: Any
    first, *others = index or (None,)
    is_traced_mask = not others and isinstance(first, _jax.Tracer) and first.dtype == bool
    if is_traced_mask and item.ndim < len(shape):
        # The number of selected items is unknown while tracing, but a fill does not need it.
        return jnp.where(first.reshape(first.shape + (1,) * (len(shape) - 1)), item, array)
    # As in NumPy, the item may have leading axes of length 1 that the selection lacks.
    extra = max(item.ndim - len(shape), 0)
    from_the_end = zip(item.shape[::-1], ((1,) * extra + shape)[::-1], strict=False)
    if any(length not in (1, wanted) for length, wanted in from_the_end):
        if is_traced_mask:
            fix = "Under a transform a mask can only fill; use jnp.where."
            raise ShapeError(f"Cannot assign shape {item.shape} to a mask of {subject}. {fix}")
        raise ShapeError(
            f"Cannot assign to part of {subject}: shape {item.shape} does not broadcast to {shape}."
        )
    return array.at[index].set(item.reshape(item.shape[extra:]))


def entry_of_axis(index: Index, ndim: int, axis: int) -> tuple[Index, int]:
    """`index` spelled out for every axis, and the position in it of the entry for `axis`."""
    missing = (slice(None),) * (ndim - sum(map(_axes_taken, index)))
    at = next((i for i, entry in enumerate(index) if entry is Ellipsis), len(index))
    # An ellipsis that stands for no axes stays, since it still separates array indices.
    index = (*index[:at], *(missing or index[at : at + 1]), *index[at + 1 :])
    ends = np.cumsum([_axes_taken(entry) for entry in index])
    return index, int(np.searchsorted(ends, axis, side="right"))


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1


def surviving_axis(shape: tuple[int, ...], index: Index, axis: int) -> int | None:
    """Where `axis` ends up in `x[index]`, if a slice keeps it."""
    index, at = entry_of_axis(index, len(shape), axis)
    if not isinstance(index[at], slice):
        return None
    index = (*index[:at], slice(None), *index[at + 1 :])
    # NumPy's rules for where array indices put their axes are intricate, so it is asked: with two
    # lengths of this axis, the results differ in one place.
    short, long = (indexed_shape((*shape[:axis], n, *shape[axis + 1 :]), index, "") for n in (0, 1))
    return next(i for i in range(len(short)) if short[i] != long[i])


def with_structured_item(
    form: Form, whole: PyTree, index: Any, item: Any, subject: object
) -> PyTree:
    """A structured value after `whole[index] = item`."""
    if isinstance(whole, dict):
        holder, key = place_in_dict(whole, index)
        holder[key] = item  # each read makes new dicts
        return whole
    pairs = zip(indexable_leaves(whole, subject), form.leaves(item, subject), strict=True)
    return form.stored([with_item(leaf, evaluated(index), new, subject) for leaf, new in pairs])


def place_in_dict(whole: Any, index: Any) -> tuple[Any, Any]:
    """The dict and the key that `index` means. A tuple of keys leads through nested dicts."""
    if not isinstance(index, tuple) or index in whole:
        return whole, index
    for key in index[:-1]:
        whole = whole[key]
    return whole, index[-1]


def indexable_leaves(whole: PyTree, subject: object) -> list[jax.Array]:
    leaves = jax.tree.leaves(whole)
    if any(jnp.shape(leaf) != getattr(whole, "shape", None) for leaf in leaves):
        raise ShapeError(
            f"Cannot index into {subject}, since its arrays do not have the shape of its value. "
            "Read and assign its whole .value."
        )
    return leaves
