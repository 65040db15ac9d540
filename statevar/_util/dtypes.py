"""Dtypes by name, and typed random keys as the plain numbers in which they are stored."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax

#: Every dtype that JAX has, such as `bfloat16`, by its name.
DTYPES: dict[str, np.dtype[Any]] = {
    scalar.dtype.name: scalar.dtype
    for scalar in vars(jnp).values()
    if type(scalar) is type(jnp.float32)
}


@functools.cache
def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


class KeyType(NamedTuple):
    dtype: Any
    #: The shape of the `uint32` data behind one key.
    data_shape: tuple[int, ...]


@functools.cache
def key_type(impl: str) -> KeyType:
    key = jax.eval_shape(lambda: jax.random.key(0, impl=impl))
    return KeyType(key.dtype, key_data_shape(key.dtype))


def key_impl_of(dtype_name: str) -> str | None:
    """For the name of a dtype such as `key<fry>`, that of JAX's implementation of those keys."""
    if not dtype_name.startswith("key<"):
        return None
    impls = _jax.key_implementations()
    return next((impl for impl in impls if str(key_type(impl).dtype) == dtype_name), None)


def key_data_shape(dtype: Any) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


def plain_numbers(array: jax.Array) -> jax.Array:
    """The array itself or, for typed keys, their `uint32` data."""
    return jax.random.key_data(array) if is_key(array.dtype) else array


def on_device(data: np.ndarray, dtype_name: str) -> jax.Array:
    """The array whose `plain_numbers` these are."""
    array = jax.device_put(data)
    if impl := key_impl_of(dtype_name):
        return jax.random.wrap_key_data(array, impl=impl)
    return array
