"""JAX's 32-bit copies of 64-bit NumPy arrays.

JAX narrows an array once. While anything holds that copy, JAX uses it for the array everywhere,
eager code included, even after the array was changed in place. So our traces must not hold it, and
must notice when one of JAX's own does.
"""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np

from statevar._jax.avals import is_weak
from statevar._jax.jaxprs import Jaxpr, bodies, constants


def detached(constant: object) -> object:
    """A constant on the same memory, which does not keep JAX's own object alive."""
    if isinstance(constant, np.ndarray) and not is_weak(constant):
        return np.asarray(constant).view(type(constant))
    return constant


def inner_constants(jaxpr: Jaxpr) -> Iterator[object]:
    """Those that stayed in the body of an equation, as the ones of a `jax.jit` do."""
    for equation in jaxpr.eqns:
        for body in bodies(equation):
            yield from constants(body)
            yield from inner_constants(body)


def has_stale_conversion(array: object) -> bool:
    """Whether JAX would now use other contents for `array` than it has."""
    if type(array) is not np.ndarray or array.dtype.kind not in "iufc" or not array.ndim:
        return False
    if not array.dtype.isnative or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return False
    (converted,) = map(np.asarray, jax.make_jaxpr(lambda: array)().consts)
    with np.errstate(all="ignore"):
        return converted.tobytes() != array.astype(converted.dtype).tobytes()
