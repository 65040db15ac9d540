"""Arrays in host memory, so that saving and restoring need no second copy on the devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from statevar._util.dtypes import is_key, plain_numbers
from statevar.checkpoints.regions import (
    Region,
    aligned_array,
    bounded,
    corners,
    full_region,
    gathered,
    overlap,
    shape_of,
)

T = TypeVar("T")

#: Below this size, neither the alignment of a copy nor JAX's keeping one is worth a thought.
_TINY_BYTES = 4096


class Part(NamedTuple):
    region: Region
    data: np.ndarray
    #: Whether this process is the one to store it, of all that hold it.
    is_ours: bool


@dataclasses.dataclass(eq=False)
class HostArray:
    """What this process holds of an array. Typed keys are here as their `uint32` data.

    Attributes:
        parts: Each shard once.
        is_global: Whether other processes hold parts or copies of it.
        writers: If it is split, the device whose process stores each shard, in C order.
        key_impl: The name of their implementation, if these are typed keys.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: list[Part]
    is_global: bool = False
    writers: tuple[Any, ...] = ()
    key_impl: str | None = None

    @staticmethod
    def of(value: jax.Array | np.ndarray, *, copy: bool = False) -> HostArray:
        if isinstance(value, np.ndarray):
            part = Part(full_region(value.shape), value, jax.process_index() == 0)
            return HostArray(value.shape, value.dtype, [part])
        return Transfer(value).finish(copy)

    @property
    def is_split(self) -> bool:
        return self.parts[0].data.shape != self.shape

    @property
    def is_spread(self) -> bool:
        """Whether it takes more processes than the first to store it."""
        return any(device.process_index for device in self.writers)

    @property
    def own_bytes(self) -> int:
        return sum(part.data.nbytes for part in self.own_parts())

    def own_parts(self) -> list[Part]:
        return [part for part in self.parts if part.is_ours]

    def block(self, region: Region) -> np.ndarray:
        """A region that this process's parts cover. It is a view if one part has all of it."""
        for part in self.parts:
            inside = overlap(part.data, part.region, region)
            if inside.shape == shape_of(region):
                return inside
        return gathered(region, [(part.region, part.data) for part in self.parts])

    def joined(self) -> np.ndarray:
        """The whole array, if this process holds all its parts."""
        return self.block(full_region(self.shape)) if self.is_split else self.parts[0].data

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


class Transfer:
    """An array on its way to the host. Those of a whole model can be under way together."""

    def __init__(self, value: jax.Array) -> None:
        self._key_impl = str(jax.random.key_impl(value)) if is_key(value.dtype) else None
        self._array = array = plain_numbers(value)
        self._writers: dict[Any, Any] = {}
        if array.is_fully_replicated:
            self._shards = [(full_region(array.shape), _started(array))]
            return
        indices: dict[Any, Any] = dict(array.sharding.devices_indices_map(array.shape))
        for device in sorted(indices, key=lambda device: device.process_index):
            self._writers.setdefault(corners(bounded(indices[device], array.shape)), device)
        shards = {corners(bounded(s.index, array.shape)): s for s in array.addressable_shards}
        self._shards = [(bounded(s.index, array.shape), _started(s.data)) for s in shards.values()]

    def finish(self, copy: bool) -> HostArray:
        """Without `copy`, the parts of an array on the CPU keep its buffers alive."""
        array, parts = self._array, []
        for region, shard in self._shards:
            rank = self._writers[corners(region)].process_index if self._writers else 0
            parts.append(Part(region, _on_host(shard, copy), rank == jax.process_index()))
        writers = tuple(self._writers[place] for place in sorted(self._writers))
        is_global = not array.is_fully_addressable
        return HostArray(array.shape, array.dtype, parts, is_global, writers, self._key_impl)


def _started(array: jax.Array) -> jax.Array:
    """The array on one of its devices, with its transfer begun."""
    if array.nbytes > _TINY_BYTES:
        # JAX keeps a host copy for as long as the array object lives, so use one of our own.
        shard = array.addressable_data(0)
        array = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    array.copy_to_host_async()
    return array


def _on_host(array: jax.Array, copy: bool) -> np.ndarray:
    data = np.asarray(array)
    if not copy:
        return data
    if data.nbytes <= _TINY_BYTES:
        return data.copy()
    if data.ctypes.data != array.unsafe_buffer_pointer():  # JAX had to copy it already
        return data
    private = aligned_array(data.shape, data.dtype)
    private[...] = data
    return private


def as_dtype(data: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, dtype=dtype) if is_key(dtype) else data


def batches(items: Iterable[T], size_of: Callable[[T], int], most_bytes: int) -> list[list[T]]:
    """The items in order, in groups of up to `most_bytes`. A larger item is alone in its group."""
    groups: list[list[T]] = []
    room = -1
    for item in items:
        if size_of(item) > room:
            groups.append([])
            room = most_bytes
        groups[-1].append(item)
        room -= size_of(item)
    return groups
