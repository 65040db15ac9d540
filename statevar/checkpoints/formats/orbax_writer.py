"""Making the files of an Orbax checkpoint: Zarr arrays in an OCDBT database, and a list of them.

Orbax's own writer takes only folders and `gs://`, wants its arrays on devices, and stops working
once Python starts to exit. So TensorStore, which Orbax uses too, builds the database in memory. It
refers to the arrays there and copies none. The files are then handed out one at a time.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorstore as ts

from statevar.checkpoints.formats import chunks
from statevar.checkpoints.formats.orbax_io import MARK, in_memory
from statevar.checkpoints.host_arrays import HostArray
from statevar.checkpoints.stores.locations import INDEX, ORBAX_METADATA, SUCCESS

CHUNK_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 1 << 20
_FILE_BYTES = 16 << 20
#: Orbax's own settings.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000}

#: A name below the checkpoint's folder, and the contents.
File: TypeAlias = tuple[str, bytes]


class Checksums(NamedTuple):
    chunk: tuple[int, ...]
    #: For each chunk that this process wrote, its number and its checksum.
    found: list[tuple[int, int]]


class Database:
    """What one process stores. Its files go into the folder `prefix`.

    Attributes:
        checksums: By the name of each array.
    """

    def __init__(self, prefix: str, arrays: Mapping[str, HostArray]) -> None:
        self._memory = ts.Context()
        options = {"btree_node_data_prefix": "index/", "version_tree_node_data_prefix": "index/"}
        database = _open(self._memory, prefix, target_data_file_size=_FILE_BYTES, **options)
        with ts.Transaction(atomic=True) as transaction:
            store = database.with_transaction(transaction)
            self.checksums = {name: _add(store, name, array) for name, array in arrays.items()}

    def files(self) -> Iterator[File]:
        return _files(self._memory)


def is_index(name: str) -> bool:
    """Whether `joined` needs this file of a `Database`."""
    return name.endswith(INDEX) or "/index/" in name


def joined(prefix: str, indexes: Mapping[str, bytes], names: list[str]) -> Iterator[File]:
    """The files that make one checkpoint of all databases. Its index's nodes go in `prefix`."""
    memory = ts.Context()
    for name, data in indexes.items():
        in_memory(memory)[name] = data
    whole = _open(memory, "", btree_node_data_prefix=f"{prefix}d/")
    with ts.Transaction(atomic=True) as transaction:
        for name in (name for name in indexes if name.endswith(INDEX)):
            part = _open(memory, name.removesuffix(INDEX))
            part.experimental_copy_range_to(whole.with_transaction(transaction)).result()
    yield from (file for file in _files(memory) if file[0] not in indexes)
    yield ORBAX_METADATA, _metadata(names)
    yield SUCCESS, b"Committed by statevar.\n"


def _open(memory: Any, prefix: str, **options: Any) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": "memory", "path": prefix}, "config": _CONFIG}
    return ts.KvStore.open(spec | options, context=memory).result()


def _files(memory: Any) -> Iterator[File]:
    store = in_memory(memory)
    for key in sorted(store.list().result()):
        yield key.decode(), store[key]


def _add(store: Any, name: str, array: HostArray) -> Checksums:
    chunk = _chunk_shape(array)
    dtype = array.dtype if _can_store(array.dtype) else np.dtype(np.uint8)
    metadata = {"chunks": chunk, "compressor": None}
    spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
    zarr = ts.open(
        spec,
        kvstore=store / f"{name}/",
        shape=array.shape,
        dtype=dtype,
        create=True,
        transaction=store.transaction,
    ).result()
    checksums = []
    for region, data, is_ours in array.parts:
        for number, box in chunks.chunks_in(region, array.shape, chunk) if is_ours else ():
            block = chunks.overlap(data, region, box)
            zarr[box].write(block.view(dtype), can_reference_source_data_indefinitely=True).result()
            checksums.append((number, chunks.checksum(block)))
    return Checksums(chunk, checksums)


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


def _can_store(dtype: np.dtype[Any]) -> bool:
    """Whether Orbax takes this dtype. The others have one byte an element."""
    return dtype.kind in "biuc" or dtype.name in (
        *("float16", "float32", "float64", "bfloat16", "int4"),
        *("float8_e4m3fn", "float8_e5m2"),
    )


def _metadata(names: list[str]) -> bytes:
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
