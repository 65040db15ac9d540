"""Reading Orbax's format with TensorStore, one chunk after another."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from statevar.checkpoints.regions import Region, aligned_array, chunks_in, overlap, shape_of, view
from statevar.checkpoints.routes.interface import Check, Reader, StoredArray
from statevar.checkpoints.stores.locations import INDEX
from statevar.checkpoints.stores.objects import ObjectPath, shared_context

_READ_AHEAD = 2
_INDEX_CACHE_BYTES = 16 << 20


class DirectReader(Reader):
    def __init__(self, folder: Path, index: str | None, is_zarr3: bool) -> None:
        """`index` is the file that lists the arrays. Without one, each is a folder."""
        self._folder, self._index = ObjectPath.of(folder), index
        self._driver = "zarr3" if is_zarr3 else "zarr"
        self._root: Any = None
        self._opened: dict[str, Any] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> StoredArray:
        with self._lock:
            if self._root is None:
                self._root = self._open_root()
        # A lost chunk must not read as zeros.
        spec = {"driver": self._driver, "fill_missing_data_reads": False}
        opening = ts.open(spec, kvstore=self._root / f"{name}/", open=True, read=True)
        store = self._opened[name] = self._folder.require_answer(opening).result()
        chunk = tuple(store.chunk_layout.read_chunk.shape or ())
        return StoredArray(name, tuple(store.shape), np.dtype(store.dtype.numpy_dtype), chunk)

    def _open_root(self) -> Any:
        if self._index is None:
            return self._folder.below
        # Read once, so that all arrays are those of one save, and cost no further request for it.
        own = {
            "memory_key_value_store": {},
            "cache_pool#index": {"total_bytes_limit": _INDEX_CACHE_BYTES},
        }
        context = ts.Context(own, parent=shared_context())
        in_memory(context)[INDEX] = (self._folder / self._index).read_bytes()
        spec = {
            "driver": "ocdbt",
            "base": self._folder.spec_below(),
            "manifest": {"driver": "memory"},
            "cache_pool": "cache_pool#index",
        }
        return ts.KvStore.open(spec, context=context).result()

    def read(
        self, array: StoredArray, regions: Sequence[Region], check: Check | None = None
    ) -> list[np.ndarray]:
        store = self._opened[array.name]
        outputs = [aligned_array(shape_of(region), array.dtype) for region in regions]
        boxes: dict[int, Region] = {}
        users = collections.defaultdict(list)
        for region, output in zip(regions, outputs, strict=True):
            for number, box in chunks_in(region, array.shape, array.chunk):
                boxes[number] = box
                users[number].append((region, output))
        # Buffers are used again, since the allocator would hold on to many freed ones.
        largest = tuple(map(min, array.chunk, array.shape))
        buffers = itertools.cycle(np.empty(largest, array.dtype) for _ in range(_READ_AHEAD + 1))

        def start(number: int, box: Region) -> tuple[int, np.ndarray, Any]:
            data = view(next(buffers), [slice(0, length) for length in shape_of(box)])
            return number, data, ts.array(data, copy=False, write=True).write(store[box]).commit

        started = itertools.starmap(start, boxes.items())
        pending = collections.deque(itertools.islice(started, _READ_AHEAD))
        while pending:
            number, data, future = pending.popleft()
            self._folder.require_answer(future, data.nbytes).result()
            pending.extend(itertools.islice(started, 1))
            if check is not None:
                check(number, data)
            for region, output in users[number]:
                overlap(output, region, boxes[number])[...] = overlap(data, boxes[number], region)
        return outputs


def in_memory(context: Any) -> Any:
    """The store that the driver `memory` stands for in this `ts.Context`."""
    return ts.KvStore.open({"driver": "memory"}, context=context).result()
