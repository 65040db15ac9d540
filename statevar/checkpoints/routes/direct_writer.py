"""Writing Orbax's format with TensorStore: Zarr arrays in an OCDBT database, and a list of them.

The database is built in memory, where it refers to the arrays and copies none. Its files are then
stored one by one, so that their names and sizes are known even in a bucket, which tells no sizes.
"""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import tensorstore as ts

from statevar.checkpoints.host_arrays import HostArray
from statevar.checkpoints.regions import chunks_in, overlap
from statevar.checkpoints.routes.direct_reader import in_memory
from statevar.checkpoints.routes.interface import (
    MARK,
    TOP_FILES,
    Files,
    Writer,
    described,
    side_files,
    stored_dtype,
    top_file,
)
from statevar.checkpoints.stores.locations import INDEX, ORBAX_METADATA
from statevar.checkpoints.stores.objects import ObjectPath

CHUNK_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 1 << 20
_FILE_BYTES = 16 << 20
_UPLOADS_AT_ONCE = 8
#: Orbax's own settings.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000}

#: A name below the checkpoint's folder, and the contents.
File: TypeAlias = tuple[str, bytes]


class DirectWriter(Writer):
    @property
    def _attempt_prefix(self) -> str:
        return f"{self.site.attempt}/" if self.site.attempt else ""

    def write(self, arrays: Mapping[str, HostArray], report: Callable[[int], object]) -> Files:
        memory = ts.Context()
        database = _open(
            memory,
            f"{self.home}{self._attempt_prefix}ocdbt.process_{jax.process_index()}/",
            target_data_file_size=_FILE_BYTES,
            btree_node_data_prefix="index/",
            version_tree_node_data_prefix="index/",
        )
        with ts.Transaction(atomic=True) as transaction:
            for name, array in arrays.items():
                _add(database.with_transaction(transaction), name, array)
        return self._store(_files(memory), report)

    def finish(
        self, arrays: Mapping[str, HostArray], written: Files
    ) -> tuple[Files, dict[str, tuple[int, ...]]]:
        folder = self.site.folder()
        names = [name for name in written if name.endswith(INDEX) or "/index/" in name]
        indexes = {name: (folder / name).read_bytes() for name in names}
        chunks = {name: _chunk_shape(array) for name, array in arrays.items()}
        beside = {ORBAX_METADATA: _metadata(arrays), **side_files(arrays, chunks)}
        files = []
        for home in {self.home, ""}:
            for name, data in (self._joined(home, indexes) | beside).items():
                own_name = top_file(self.site.attempt, name) if name in TOP_FILES else name
                files.append((home + own_name, data))
        return written | self._store(files), chunks

    def _joined(self, home: str, indexes: Mapping[str, bytes]) -> dict[str, bytes]:
        """The files of one index of all processes' databases, by their names below `home`."""
        memory = ts.Context()
        for name, data in indexes.items():
            in_memory(memory)[name] = data
        whole = _open(memory, home, btree_node_data_prefix=f"{self._attempt_prefix}d/")
        parts = [name.removesuffix(INDEX) for name in indexes if name.endswith(INDEX)]
        _copy_entries([_open(memory, part) for part in parts], whole)
        return {name[len(home) :]: data for name, data in _files(memory) if name not in indexes}

    def _store(self, files: Iterable[File], report: Callable[[int], object] = int) -> Files:
        folder, stored = ObjectPath.of(self.site.folder()), {}
        uploads: collections.deque[tuple[Any, int]] = collections.deque()
        try:
            for name, data in files:
                stored[name] = described(data)
                uploads.append(((folder / name).start_write(data), len(data)))
                if len(uploads) >= _UPLOADS_AT_ONCE:
                    folder.wait(*uploads.popleft())
                report(len(data))
            while uploads:
                folder.wait(*uploads.popleft())
        finally:
            for upload in uploads:  # after a failure, or they would land after the clearing up
                if not folder.is_done_in_time(*upload):
                    break
        return stored


def index_subfolder(folder: Path, home: str) -> None:
    """Give a local folder an index of the arrays of the checkpoint in its subfolder `home`."""
    context = ts.Context()
    inner, outer = (_open(context, f"{folder}/{path}", driver="file") for path in (home, ""))
    _copy_entries([inner], outer)


def _copy_entries(databases: list[Any], to: Any) -> None:
    """The new entries refer to the data where it is."""
    with ts.Transaction(atomic=True) as transaction:
        for database in databases:
            database.experimental_copy_range_to(to.with_transaction(transaction)).result()


def _open(context: Any, path: str, driver: str = "memory", **options: Any) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": driver, "path": path}, "config": _CONFIG}
    return ts.KvStore.open(spec | options, context=context).result()


def _files(memory: Any) -> Iterator[File]:
    store = in_memory(memory)
    for key in sorted(store.list().result()):
        yield key.decode(), store[key]


def _add(database: Any, name: str, array: HostArray) -> None:
    chunk, dtype = _chunk_shape(array), stored_dtype(array.dtype)
    metadata = {"chunks": chunk, "compressor": None}
    spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
    zarr = ts.open(
        spec,
        kvstore=database / f"{name}/",
        shape=array.shape,
        dtype=dtype,
        create=True,
        transaction=database.transaction,
    ).result()
    for region, data, _ in array.own_parts():
        for _, box in chunks_in(region, array.shape, chunk):
            block = overlap(data, region, box).view(dtype)
            zarr[box].write(block, can_reference_source_data_indefinitely=True).result()


def _chunk_shape(array: HostArray) -> tuple[int, ...]:
    """Within one shard, and cut along the first axes, so that a chunk lies together in memory."""
    shard = array.parts[0].data.shape
    chunk = list(shard)
    for axis, length in enumerate(shard):
        row_bytes = math.prod(chunk[axis + 1 :]) * array.dtype.itemsize
        count = -(-length // max(CHUNK_BYTES // row_bytes, 1))
        count = max(min(count, length * row_bytes // _LEAST_CHUNK_BYTES), 1)
        if length != array.shape[axis]:  # chunks must then end where the shard does
            count = next(n for n in range(count, length + 1) if length % n == 0)
            if length // count * row_bytes < _LEAST_CHUNK_BYTES:
                break
        chunk[axis] = -(-length // count)
        if row_bytes <= CHUNK_BYTES:
            break
    return tuple(chunk)


def _metadata(names: Iterable[str]) -> bytes:
    """Orbax's description of a flat dict of NumPy arrays."""
    leaf = {"value_type": "np.ndarray", "skip_deserialize": False}
    dict_key = 2
    tree = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": dict_key}],
            "value_metadata": leaf,
        }
        for name in sorted(names)
    }
    settings = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": tree, **settings, "custom_metadata": {MARK: 1}}).encode()
