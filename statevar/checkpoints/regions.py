"""Host memory for stored arrays, boxes within them, and the grid of chunks that checksums cover."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

#: A box in an array: one slice for each axis, with both bounds given.
Region: TypeAlias = tuple[slice, ...]

# JAX on a CPU adopts memory with no copy if it starts at a multiple of this.
_ALIGNMENT = 64
_SLAB_BYTES = 1 << 20


def view(array: np.ndarray, region: Sequence[slice]) -> np.ndarray:
    return array[tuple(region)] if region else array  # an empty index would give a scalar


def cut(array: np.ndarray, regions: Sequence[Region]) -> list[np.ndarray]:
    """Regions of an array that nobody else holds. Parts are copied, so that it can be freed."""
    parts = [view(array, region) for region in regions]
    return [part if part.shape == array.shape else part.copy() for part in parts]


def full_region(shape: Sequence[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def bounded(index: Sequence[slice], shape: Sequence[int]) -> Region:
    """A shard's index as a region."""
    return tuple(slice(*part.indices(n)[:2]) for part, n in zip(index, shape, strict=True))


def corners(region: Region) -> tuple[tuple[int, int], ...]:
    """A hashable form of a region."""
    return tuple((part.start, part.stop) for part in region)


def aligned_array(shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> np.ndarray:
    """A new array that JAX can take as it is. Even zeros touch no page before they are used."""
    size = math.prod(shape) * dtype.itemsize
    memory = (np.zeros if zeroed else np.empty)(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def adoptable(array: np.ndarray) -> np.ndarray:
    """The array, or a copy of it that JAX can take as it is. Reading threads can make that."""
    if array.ctypes.data % _ALIGNMENT == 0 or jax.default_backend() != "cpu":
        return array
    copy = aligned_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array in C order, with no copy if it already lies that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(array: np.ndarray) -> int:
    """Of the bytes in C order. An array that lies otherwise is copied a few rows at a time."""
    if array.flags.c_contiguous:
        return zlib.crc32(raw_bytes(array).data)
    crc32, rows = 0, max(_SLAB_BYTES * len(array) // array.nbytes, 1)
    for start in range(0, len(array), rows):
        crc32 = zlib.crc32(raw_bytes(array[start : start + rows]).data, crc32)
    return crc32


def overlap(array: np.ndarray, region: Region, other: Region) -> np.ndarray:
    """The view of `array`, which covers `region`, that lies in `other` too."""
    index = []
    for ours, theirs in zip(region, other, strict=True):
        start = max(ours.start, theirs.start)
        stop = max(min(ours.stop, theirs.stop), start)
        index.append(slice(start - ours.start, stop - ours.start))
    return view(array, index)


def gathered(region: Region, blocks: Sequence[tuple[Region, np.ndarray]]) -> np.ndarray:
    """One region of an array, from blocks that cover it. A block that matches it is not copied."""
    for box, data in blocks:
        if box == region:
            return data
    result = aligned_array(shape_of(region), blocks[0][1].dtype)
    for box, data in blocks:
        overlap(result, region, box)[...] = overlap(data, box, region)
    return result


def chunk_count(shape: Sequence[int], chunk: Sequence[int]) -> int:
    return math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def chunks_in(
    region: Region, shape: Sequence[int], chunk: Sequence[int]
) -> Iterator[tuple[int, Region]]:
    """The chunks of a regular grid that `region` touches, each with its number in C order."""
    starts = [
        range(part.start - part.start % step, part.stop, step)
        for part, step in zip(region, chunk, strict=True)
    ]
    for corner in itertools.product(*starts):
        number, box = 0, []
        for start, length, step in zip(corner, shape, chunk, strict=True):
            number = number * -(-length // step) + start // step
            box.append(slice(start, min(start + step, length)))
        yield number, tuple(box)
