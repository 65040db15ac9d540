"""Abstract values, or avals: JAX's word for the shape, dtype and sharding of an array."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax.core
from jax.extend import core
from jax.typing import DTypeLike

Aval: TypeAlias = jax.core.ShapedArray

_HOST = jax.memory.Space.Host


def array_aval(shape: Sequence[int], dtype: DTypeLike) -> Aval:
    return jax.core.ShapedArray(tuple(shape), dtype)


def row_aval(aval: Aval) -> Aval:
    """The type of `x[0]`, as `lax.scan` hands it to its body."""
    return core.mapped_aval(aval.shape[0], 0, aval)  # type: ignore[return-value]


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    """The mesh axes along which a value under `shard_map` may differ."""
    return frozenset(aval.manual_axis_type.varying)


def is_weak(value: object) -> bool:
    """Whether `value` takes its dtype from what it is combined with, as a Python number does.

    JAX hands the literals of a trace back as NumPy arrays of a class of its own, so this is not
    only true of `jax.Array`s.
    """
    return bool(getattr(value, "weak_type", False))


def key_implementations() -> list[str]:
    """The names that `jax.random.key` takes as `impl`. Newer releases have more."""
    _, _, options = jax.config.meta["jax_default_prng_impl"]
    return options["enum_values"]


def at_least_zero(length: int) -> int:
    """`max(length, 0)`, for a symbolic length too."""
    return jax.core.max_dim(length, 0)


def is_on_host(value: Any) -> bool:
    """JAX leaves the memory out of the type of some arrays on a single device."""
    if value.aval.memory_space is _HOST:
        return True
    return is_committed(value) and value.sharding.memory_kind not in (None, "device")


def is_committed(value: object) -> bool:
    """Whether this is a concrete array that was put on its devices, and so stays there."""
    return not isinstance(value, jax.core.Tracer) and getattr(value, "_committed", False)


def placement(arrays: Sequence[Any]) -> list[object]:
    """Equal for arguments that lie on devices alike, so that JAX has one executable for both."""
    # The public `committed` is written in Python, and takes five times as long.
    return [x.sharding if getattr(x, "_committed", False) else None for x in arrays]
