"""Numbers with a unit. No library of units is a dependency, so they are known by their form."""

from __future__ import annotations

import inspect
from typing import Any

import jax
import numpy as np

from statevar._util.trees import Stateful


def unit_of(value: object) -> Any:
    """None for what is no quantity. Astropy, Pint, unyt, brainunit and unxt use these names."""
    if isinstance(value, Stateful) or not hasattr(type(value), "__array__"):
        return None
    for name in ("unit", "units"):
        # A table's `__getattr__` would give a column of that name.
        if inspect.getattr_static(value, name, None) is not None:
            return getattr(value, name)
    return None


def is_quantity(value: object) -> bool:
    return unit_of(value) is not None


def unit_name(value: object) -> str:
    """Empty if there is no unit, or one that means nothing."""
    unit = unit_of(value)
    return "" if unit is None or str(unit) in ("1", "dimensionless") else str(unit)


def is_traced_quantity(value: object) -> bool:
    """Whether it is a quantity that JAX can look into, as those of brainunit and unxt are."""
    return jax.tree_util.is_tree_node(type(value)) and is_quantity(value)


def magnitude(value: Any) -> Any:
    """What a quantity holds. Anything else is returned as it is."""
    if not is_traced_quantity(value):
        return value
    return jax.tree.leaves(value, lambda node: node is not value)[0]


def one_in_unit_of(quantity: Any) -> Any:
    """Arithmetic on this gives other units, the same way in every library."""
    one = np.ones((), jax.numpy.result_type(float))  # unxt does not compute with Python's floats
    return jax.tree.map(lambda _: one, quantity, is_leaf=lambda node: node is not quantity)
