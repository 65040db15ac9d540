"""Host memory for stored arrays, and boxes within them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

#: A box in an array: one slice for each axis, with both bounds given.
Region: TypeAlias = tuple[slice, ...]

# JAX on a CPU adopts memory with no copy if it starts at a multiple of this.
_ALIGNMENT = 64


def view(array: np.ndarray, region: Sequence[slice]) -> np.ndarray:
    return array[tuple(region)] if region else array  # an empty index would give a scalar


def cut(array: np.ndarray, regions: Sequence[Region]) -> list[np.ndarray]:
    """Regions of an array that nobody else holds. Parts are copied, so that it can be freed."""
    parts = [view(array, region) for region in regions]
    return [part if part.shape == array.shape else part.copy() for part in parts]


def full_region(shape: Sequence[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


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


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array in C order, with no copy if it already lies that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
