"""Inputs that are given as bare shapes, such as `(1, 28, 28)` or `{"image": (1, 28, 28)}`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar._util import trees
from statevar._util.trees import is_stateful

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)

ADVICE = (
    "A tuple of ints was tried as the shape of floats, as that of integers, and as it is. For any "
    "other dtype, or a mix of them, pass jax.ShapeDtypeStruct(shape, dtype)."
)


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def readings(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Inputs]:
    """What the inputs may mean, the likeliest first. A model may also take a tuple of ints."""
    given = Inputs(tuple(args), dict(kwargs))
    leaves = trees.leaves(given, _is_leaf)
    if not any(map(_is_shape, leaves)):
        return [given]
    of_arrays = [_with_arrays(function, given, dtype) for dtype in (float, int)]
    has_arrays = any(isinstance(leaf, ARRAYS) for leaf in leaves)
    return [given, *of_arrays] if has_arrays else [*of_arrays, given]


def _with_arrays(function: Callable[..., Any], given: Inputs, dtype: type) -> Inputs:
    def as_array(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf, jax.numpy.result_type(dtype)) if _is_shape(leaf) else leaf

    args, kwargs = trees.map_leaves(as_array, given, _is_leaf)
    if len(args) == 1 and type(args[0]) is dict and _are_parameters(function, args[0] | kwargs):
        return Inputs((), args[0] | kwargs)
    return Inputs(args, kwargs)


def _is_shape(node: object) -> bool:
    return type(node) is tuple and bool(node) and all(type(item) is int for item in node)


def _is_leaf(node: object) -> bool:
    return is_stateful(node) or _is_shape(node)


def _are_parameters(function: Callable[..., Any], by_name: dict[Any, Any]) -> bool:
    try:
        inspect.signature(function).bind(**by_name)
    except (TypeError, ValueError):
        return False
    return True
