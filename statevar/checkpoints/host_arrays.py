"""Arrays in host memory, so that saving and restoring need no second copy on the devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from statevar.checkpoints.formats.regions import (
    Region,
    aligned_array,
    bounded,
    corners,
    full_region,
    view,
)
from statevar.core.dtypes import is_key, plain_numbers


class Part(NamedTuple):
    region: Region
    data: np.ndarray
    #: Whether this process is the one to store it, of all that hold it.
    is_ours: bool


class HostArray(NamedTuple):
    """What this process holds of an array. Typed keys are here as their `uint32` data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Each shard once.
    parts: list[Part]
    #: Whether other processes hold parts or copies of it.
    is_global: bool = False

    @staticmethod
    def of(value: jax.Array | np.ndarray, *, copy: bool = False) -> HostArray:
        """Without `copy`, the parts of an array on the CPU keep its buffers alive."""
        if isinstance(value, np.ndarray):
            return HostArray(value.shape, value.dtype, [_whole(value)])
        array = plain_numbers(value)
        is_global = not array.is_fully_addressable
        if array.is_fully_replicated:
            return HostArray(array.shape, array.dtype, [_whole(_on_host(array, copy))], is_global)
        parts = {}
        for shard in sorted(array.addressable_shards, key=lambda shard: shard.replica_id):
            region = bounded(shard.index, array.shape)
            if corners(region) not in parts:
                data = _on_host(shard.data, copy)
                parts[corners(region)] = Part(region, data, shard.replica_id == 0)
        return HostArray(array.shape, array.dtype, list(parts.values()), is_global)

    @property
    def is_split(self) -> bool:
        return self.parts[0].data.shape != self.shape

    def joined(self) -> np.ndarray:
        """The whole array, if this process holds all its parts."""
        if not self.is_split:
            return self.parts[0].data
        whole = np.empty(self.shape, self.dtype)
        for region, data, _ in self.parts:
            view(whole, region)[...] = data
        return whole

    def placed(self, sharding: Any, dtype: Any) -> jax.Array:
        """On devices again. With None for `sharding`, JAX is free to move it."""
        found = {corners(region): data for region, data, _ in self.parts}

        def part_at(index: Region | None) -> np.ndarray:
            return found[corners(bounded(index or (), self.shape))]

        if sharding is None:
            array = jax.device_put(self.joined())
        else:
            array = jax.make_array_from_callback(self.shape, sharding, part_at)
        return as_dtype(array, dtype)


def as_dtype(data: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, dtype=dtype) if is_key(dtype) else data


def _whole(data: np.ndarray) -> Part:
    return Part(full_region(data.shape), data, jax.process_index() == 0)


def _on_host(array: jax.Array, copy: bool) -> np.ndarray:
    data = np.asarray(array)
    if not copy or data.flags.owndata:  # from any other device, it is a copy already
        return data
    private = aligned_array(data.shape, data.dtype) if data.nbytes > 4096 else np.empty_like(data)
    private[...] = data
    return private
