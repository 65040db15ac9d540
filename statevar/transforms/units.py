"""The units of derivatives. JAX gives each the unit of its input, whatever that of the output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar._util import trees
from statevar._util.quantities import is_traced_quantity, magnitude, one_in_unit_of
from statevar._util.trees import PyTree, is_stateful


def units_of(output: PyTree) -> list[Any]:
    """For each array in `output`, in JAX's order, a quantity of 1 in its unit, or None."""
    nodes = jax.tree.leaves(output, is_traced_quantity)
    return [one_in_unit_of(node) if is_traced_quantity(node) else None for node in nodes]


def without_units(tree: PyTree) -> PyTree:
    return trees.map_leaves(magnitude, tree, is_traced_quantity, keep_unchanged=True)


def in_physical_units(derivative: PyTree, unit: Any) -> PyTree:
    """`derivative` in the output's `unit` over each input's. Of a bare output it stays as it is."""
    if unit is None:
        return derivative

    def entry(node: Any) -> Any:
        if is_traced_quantity(node):  # of a second derivative, it holds the other input's
            ratio = unit / one_in_unit_of(node)
            # Where units cancel, a bare number would get its input's unit in the next derivative.
            ratio = ratio if is_traced_quantity(ratio) else type(unit)(ratio)
            return in_physical_units(magnitude(node), ratio)
        is_inexact = jnp.issubdtype(node.dtype, jnp.inexact)
        return _with_unit(node, unit) if is_inexact else node

    return trees.map_leaves(entry, derivative, is_traced_quantity)


def _with_unit(array: jax.Array, unit: Any) -> Any:
    """Where units cancel, as in V / mV, a library may have left a factor in their place."""
    return jax.tree.map(lambda factor: array * jnp.asarray(factor, array.dtype), unit)


def in_first_unit(arrays: Sequence[jax.Array], units: Sequence[Any]) -> list[jax.Array]:
    """The arrays, converted so that they can be added. Other dimensions are an error."""
    if all(unit is None for unit in units):
        return list(arrays)
    ones = [1.0 if unit is None else unit for unit in units]
    try:
        factors = [magnitude(0 * ones[0] + one) for one in ones]
    except Exception as error:  # each library has its own
        error.add_note("This derivative adds up the outputs. For a derivative of each, use jacrev.")
        raise
    return list(map(_with_unit, map(jnp.asarray, arrays), factors))


def in_units_of(primals: PyTree, tangents: PyTree) -> PyTree:
    """The tangents of quantities, converted. Another dimension is an error."""

    def is_leaf(node: object) -> bool:
        return is_stateful(node) or is_traced_quantity(node)

    def converted(primal: Any, tangent: Any) -> Any:
        return 0 * one_in_unit_of(primal) + tangent if is_traced_quantity(primal) else tangent

    has_units = any(map(is_traced_quantity, jax.tree.leaves(primals, is_leaf)))
    return jax.tree.map(converted, primals, tangents, is_leaf=is_leaf) if has_units else tangents


def as_weights(cotangent: PyTree, units: Sequence[Any]) -> PyTree:
    """The bare weight of each output in a sum. JAX has it given in the unit of that output."""
    if all(unit is None for unit in units):
        return cotangent
    tree: Any
    given, tree = jax.tree.flatten(cotangent, is_traced_quantity)
    if len(given) != len(units):
        return cotangent  # JAX says what structure it needs
    weights = [
        magnitude(0 * unit + weight) if is_traced_quantity(weight) else weight
        for weight, unit in zip(given, units, strict=True)
    ]
    return tree.unflatten(in_first_unit(weights, units))
