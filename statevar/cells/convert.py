"""Turning what users give into arrays, and the checks that an assignment makes."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from statevar import _jax
from statevar._util.dtypes import is_key
from statevar._util.quantities import unit_name
from statevar._util.user_code import warn
from statevar.cells.cell import Cell, Holder
from statevar.errors import DTypeError, ShapeError, StateError

#: A Python number of one kind may be assigned to a variable of that kind or a later one.
_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_NUMBERS = frozenset({bool, int, float, complex})
_INTEGER = _KINDS.index(jnp.integer)


class Placeholder(Holder):
    """What a variable holds in place of an array.

    Attributes:
        leaf: A `jax.ShapeDtypeStruct` for an abstract variable. Or whatever a pytree of variables
            was rebuilt around, such as the strings that `jax.tree.map(str, variables)` gives.
        reason: Why the value was lost, if the variable once had one.
    """

    __slots__ = ("aval", "leaf", "reason", "sharding")

    def __init__(self, leaf: Any, reason: str | None = None) -> None:
        self.leaf = leaf
        self.reason = reason
        self.aval: _jax.Aval | None = None
        self.sharding: Sharding | None = None
        if isinstance(leaf, jax.ShapeDtypeStruct):
            self.sharding = leaf.sharding
            self.aval = jax.typeof(leaf).update(weak_type=False)
        elif is_numeric(leaf):
            self.aval = _jax.array_aval(np.shape(leaf), jax.dtypes.result_type(leaf))

    def share(self, cell: Cell) -> Placeholder:
        return self

    def array(self, subject: object) -> jax.Array:
        """The leaf as an array, or an error that says what the variable holds instead."""
        if is_numeric(self.leaf):
            return to_array(self.leaf, subject)
        if self.reason is not None:
            raise StateError(f"Cannot read {subject}: {self.reason}. Assign or restore it first.")
        if self.aval is not None:
            raise StateError(
                f"Cannot read {subject}: it is abstract, with a shape and dtype but no value. "
                "Assign it, or fill it with sv.restore, first."
            )
        raise StateError(
            f"Cannot use {subject} as an array: it was rebuilt as a pytree around {self.leaf!r}. "
            "Get that leaf with jax.tree.leaves."
        )


def is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return _kind(value.dtype) is not None
    return isinstance(value, jax.Array | int | float | complex)


def type_name(aval: _jax.Aval) -> str:
    """Such as `float32[2, 3]`."""
    return f"{aval.dtype}[{', '.join(map(str, aval.shape))}]"


@functools.cache
def _kind(dtype: Any) -> int | None:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def _unwrapped(value: Any, subject: object) -> tuple[Any, bool]:
    """`value` as a JAX or NumPy array, and whether its dtype may adapt to a variable's."""
    if not isinstance(value, jax.Array):
        refuse_lost_meaning(value, subject)
        value = value.__jax_array__() if hasattr(value, "__jax_array__") else value
    if isinstance(value, jax.Array):
        return value, value.aval.weak_type
    adapts = False
    if isinstance(value, list | tuple):
        leaves = jax.tree.leaves(value, is_leaf=lambda item: not isinstance(item, list | tuple))
        arrays = [leaf for leaf in leaves if type(leaf) not in _NUMBERS]
        for leaf in arrays:
            refuse_lost_meaning(leaf, subject)
        _check_mixed_kinds(arrays, subject)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)):
            return _unwrapped(jnp.asarray(jax.tree.map(jnp.asarray, value)), subject)
        adapts = not any(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    elif not isinstance(value, np.generic):
        adapts = isinstance(value, int | float | complex) or _jax.is_weak(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"The value for {subject} is not rectangular: {error}") from None
    if _kind(array.dtype) is None:
        if isinstance(value, int):
            raise DTypeError(f"{value} is too large for {subject}. Use a float.")
        raise DTypeError(
            f"The value for {subject} must be an array or a number, "
            f"but got {type(value).__name__} ({array.dtype})."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False), adapts


def refuse_lost_meaning(value: object, subject: object) -> None:
    """Conversion to an array would keep the numbers, and silently drop what they stand for."""
    if type(value) in _NUMBERS or type(value) is np.ndarray:
        return
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DTypeError(
            f"The value for {subject} has masked entries, and a variable has no mask. "
            "Use .filled(number), and keep the mask in a variable of its own."
        )
    unit = unit_name(value)
    if unit:
        raise DTypeError(
            f"The value for {subject} has the unit {unit}, which would be dropped. "
            "Give the bare numbers, in the unit that your model uses. To keep units, make the "
            "variable from a quantity of brainunit or unxt."
        )


def _check_mixed_kinds(arrays: list[Any], subject: object) -> None:
    """A tuple such as `(voltages, counts)` looks like a pair, but is stacked into one array."""
    typed = [array for array in arrays if isinstance(array, jax.Array | np.ndarray) and array.ndim]
    is_inexact = {bool(jnp.issubdtype(array.dtype, jnp.inexact)) for array in typed}
    if len(is_inexact) > 1:
        dtypes = " and ".join(sorted({str(array.dtype) for array in typed}))
        warn(
            f"The arrays given for {subject} are stacked into one, though they are {dtypes}, so "
            "large integers are rounded. Give each a variable of its own. If one array is meant, "
            "stack them yourself."
        )


def _cast(array: Any, dtype: Any, subject: object) -> jax.Array:
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.aval.weak_type:
        return array
    is_other_integer = _kind(array.dtype) == _kind(dtype) == _INTEGER and array.dtype != dtype
    if is_other_integer and array.size and not isinstance(array, _jax.Tracer):
        limits = jnp.iinfo(dtype)
        for extreme in int(np.min(array)), int(np.max(array)):
            if not limits.min <= extreme <= limits.max:
                raise DTypeError(
                    f"{extreme} does not fit {np.dtype(dtype)}, the dtype for {subject}. "
                    "Use a wider dtype (64-bit ones need jax_enable_x64)."
                )
    if isinstance(array, jax.Array):
        return jax.lax.convert_element_type(array, dtype)
    # A private copy, because JAX may alias NumPy memory that the user goes on to change.
    return jax.device_put(np.array(array, dtype))


def to_array(value: Any, subject: object, dtype: Any = None) -> jax.Array:
    """A strongly typed array of `value`, in `dtype` or in the dtype that JAX gives it."""
    array, _ = _unwrapped(value, subject)
    if dtype is None and isinstance(array, jax.Array):
        return _cast(array, array.dtype, subject)
    dtype = array.dtype if dtype is None else dtype
    return _cast(array, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True), subject)


def checked(
    value: Any, shape: tuple[int, ...] | None, dtype: Any, batch_axis: int | None, subject: object
) -> jax.Array:
    """`value` as an array that may be assigned. A `shape` of None leaves the shape unchecked."""
    array, adapts = _unwrapped(value, subject)
    if array.dtype != dtype and is_key(dtype) and not is_key(array.dtype):
        raise DTypeError(
            f"Cannot assign to {subject}: expected dtype {dtype}, but got {array.dtype}. Make a "
            "key with jax.random.key(seed) or jax.random.wrap_key_data(raw_key)."
        )
    if shape is not None and array.shape != shape:
        _check_shape(array.shape, shape, batch_axis, subject)
    given = array.dtype
    if not isinstance(array, jax.Array):
        given = jax.dtypes.canonicalize_dtype(given)
    if given != dtype and not (adapts and _may_adapt(array, dtype)):
        raise DTypeError(
            f"Cannot assign to {subject}: expected dtype {dtype}, but got {given}. Nothing is cast "
            "silently: use jnp.astype(value, dtype), or give the variable the right dtype."
        )
    return _cast(array, dtype, subject)


def _check_shape(
    given: tuple[int, ...], shape: tuple[int, ...], batch_axis: int | None, subject: object
) -> None:
    if len(given) != len(shape):
        fix = " Reshape the value." if math.prod(given) == math.prod(shape) else ""
        if len(given) < len(shape) and given == shape[len(shape) - len(given) :]:
            fix = " To fill a variable, write v[...] = x."
        raise ShapeError(
            f"Cannot assign to {subject}: expected shape {shape} (rank {len(shape)}), "
            f"but got {given} (rank {len(given)}).{fix}"
        )
    if any(given[axis] != shape[axis] for axis in range(len(shape)) if axis != batch_axis):
        free = "Only the length of a batch_axis may change, and it has none."
        if batch_axis is not None:
            free = f"Only the length of its batch axis ({batch_axis}) may change."
        raise ShapeError(
            f"Cannot assign to {subject}: expected shape {shape}, but got {given}. {free}"
        )


def _may_adapt(array: Any, dtype: Any) -> bool:
    given, wanted = _kind(array.dtype), _kind(dtype)
    if given is None or wanted is None or given > wanted:
        return False
    if given == wanted == _INTEGER and isinstance(array, _jax.Tracer):
        # Its value cannot be checked, so every value of its dtype has to fit.
        narrow, wide = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        return bool(wide.min <= narrow.min and narrow.max <= wide.max)
    return True
