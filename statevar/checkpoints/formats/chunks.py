"""The grid of chunks in which a large array is stored, read and checksummed."""

from __future__ import annotations

import collections
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from statevar.checkpoints.formats import orbax_io
from statevar.checkpoints.formats.regions import Region, aligned_array, raw_bytes, view

_READ_AHEAD = 2


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(raw_bytes(array).data)


def chunk_count(shape: Sequence[int], chunk: Sequence[int]) -> int:
    return math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def chunks_in(
    region: Region, shape: Sequence[int], chunk: Sequence[int]
) -> Iterator[tuple[int, Region]]:
    """The chunks that `region` touches, each with its number in C order."""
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


def overlap(array: np.ndarray, region: Region, other: Region) -> np.ndarray:
    """The view of `array`, which covers `region`, that lies in `other` too."""
    index = [
        slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
        for a, b in zip(region, other, strict=True)
    ]
    return view(array, index)


def read_regions(
    store: Any,
    regions: Sequence[Region],
    dtype: np.dtype[Any],
    check: Callable[[int, np.ndarray], None] | None = None,
) -> list[np.ndarray]:
    """Read from a TensorStore each chunk that the regions touch, once, and no other."""
    outputs = [aligned_array([p.stop - p.start for p in region], dtype) for region in regions]
    boxes: dict[int, Region] = {}
    users = collections.defaultdict(list)
    for region, output in zip(regions, outputs, strict=True):
        for number, box in chunks_in(region, store.shape, chunk_shape(store)):
            boxes[number] = box
            users[number].append((region, output))
    # Buffers are used again, since the allocator would hold on to many freed ones.
    largest = tuple(map(min, chunk_shape(store), store.shape))
    buffers = itertools.cycle(np.empty(largest, dtype) for _ in range(_READ_AHEAD + 1))

    def start(number: int, box: Region) -> tuple[int, np.ndarray, Any]:
        data = view(next(buffers), [slice(0, part.stop - part.start) for part in box])
        return number, data, orbax_io.read_into(data, store[box])

    started = itertools.starmap(start, boxes.items())
    pending = collections.deque(itertools.islice(started, _READ_AHEAD))
    while pending:
        number, data, future = pending.popleft()
        future.result()
        pending.extend(itertools.islice(started, 1))
        if check is not None:
            check(number, data)
        for region, output in users[number]:
            overlap(output, region, boxes[number])[...] = overlap(data, boxes[number], region)
    return outputs


def chunk_shape(store: Any) -> tuple[int, ...]:
    return tuple(store.chunk_layout.read_chunk.shape or ())
