"""Numbers with a unit. No library of units is a dependency, so they are known by their form."""

from __future__ import annotations

import inspect
from typing import Any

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
