"""Reading the arguments of a new variable: its first value or shape, and its axes."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar._util.trees import PyTree
from statevar._util.user_code import is_ours, user_frame, warn
from statevar.cells.cell import BATCH_AXIS, Layout, Stored
from statevar.cells.convert import Placeholder, to_array
from statevar.errors import DTypeError, ShapeError
from statevar.state.constraints import at_once_if_known, inverse, unconstrained
from statevar.state.forms import Form, is_inexact


def zeros_if_shape(given: Any, dtype: Any, class_name: str, is_number_meant: bool) -> Any:
    """Ints stand for a shape. Anything else is returned as it is."""
    if _is_symbolic_shape(given):
        return jnp.zeros(given, dtype)
    if not _is_shape(given):
        return given
    shape = (given,) if isinstance(given, int) else tuple(map(int, given))
    as_value = f"np.array({given!r})"
    if any(length < 0 for length in shape):
        raise ShapeError(f"Ints are a shape, and {shape} is none. For a value, use {as_value}.")
    lone_int = isinstance(given, int) and (given == 0 or is_number_meant)
    if lone_int or isinstance(given, list):
        as_value += f" or {float(given)}" if isinstance(given, int) else ""
        warn(
            f"{class_name}({given!r}) makes zeros of shape {shape}. "
            f"Pass {as_value} for that value, or the tuple {shape} for that shape."
        )
    return jnp.zeros(shape, dtype)


def first_arrays(form: Form, value: PyTree, dtype: Any, subject: str) -> list[Stored]:
    """What a new variable stores for `value`. A `dtype` is for the inexact leaves of a pytree."""
    if form.is_plain:
        return [_first_array(form, value, dtype, subject)]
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
        if form.constrains(leaf):
            leaf = jax.eval_shape(lambda value: inverse(form.transform, value), leaf)
        return Placeholder(leaf)
    array = to_array(leaf, subject, dtype)
    if not form.constrains(array):
        return array
    return to_array(unconstrained(form.transform, array, subject), subject, array.dtype)


def layout_for(array: Stored, batch_axis: int | None, names: Sequence[str | None] | None) -> Layout:
    ndim = len(array.aval.shape)
    batch_axis = normalized_axis(batch_axis, ndim)
    return Layout(batch_axis, completed_names(names, ndim, batch_axis))


def constructing_frame(variable: object) -> types.FrameType:
    """The user's code that makes a variable. Messages name its line if there is no path."""
    frame, _ = user_frame()
    # The constructors of a user's subclass say nothing about which variable this is.
    is_subclass = not is_ours(type(variable))
    while is_subclass and frame.f_back and frame.f_locals.get("self") is variable:
        frame = frame.f_back
    return frame


def is_class_body(frame: types.FrameType) -> bool:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return (
        not is_function
        and frame.f_locals is not frame.f_globals
        and "__qualname__" in frame.f_locals
    )


def _is_shape(given: object) -> bool:
    if isinstance(given, tuple | list):
        ints = int | np.integer if isinstance(given, tuple) else int
        return all(isinstance(item, ints) and not isinstance(item, bool) for item in given)
    return isinstance(given, int) and not isinstance(given, bool)


def _is_symbolic_shape(given: object) -> bool:
    """Under `jax.export`, a length may be a symbol."""
    lengths = given if isinstance(given, tuple) else (given,)
    others = tuple(length for length in lengths if not jax.export.is_symbolic_dim(length))
    return len(others) < len(lengths) and _is_shape(others)


def normalized_axis(axis: int | None, ndim: int) -> int | None:
    if axis is None:
        return None
    if not -ndim <= operator.index(axis) < ndim:
        raise ShapeError(f"batch_axis={axis} is out of range for a value with {ndim} axes.")
    return operator.index(axis) % ndim


def completed_names(
    names: Sequence[str | None] | None, ndim: int, batch_axis: int | None
) -> tuple[str | None, ...] | None:
    if names is None:
        return None
    given = (names,) if isinstance(names, str) else tuple(names)
    if not all(name is None or isinstance(name, str) for name in given):
        raise TypeError(f"axis_names must be strings or None, but got {given}.")
    if batch_axis is not None and len(given) == ndim - 1:
        return (*given[:batch_axis], BATCH_AXIS, *given[batch_axis:])
    if len(given) != ndim:
        raise ShapeError(
            f"axis_names={given} does not fit a value with {ndim} axes. "
            "Give a name or None for each; only the batch axis may be left out."
        )
    return given
