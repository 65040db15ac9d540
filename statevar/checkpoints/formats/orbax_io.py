"""Opening the arrays of an Orbax checkpoint, ours included, with TensorStore."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from statevar.checkpoints.stores.locations import INDEX, ORBAX_METADATA
from statevar.checkpoints.stores.objects import ObjectPath

#: Put in Orbax's metadata, so that a checkpoint that lost its manifest is not taken for Orbax's.
MARK = "statevar"


def settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / ORBAX_METADATA).read_bytes())


def in_memory(context: Any) -> Any:
    """The store that the driver `memory` stands for in this `ts.Context`."""
    return ts.KvStore.open({"driver": "memory"}, context=context).result()


def read_into(array: np.ndarray, store: Any) -> Any:
    """Start to fill `array`, and return the future."""
    return ts.array(array.view(store.dtype.numpy_dtype), copy=False, write=True).write(store).commit


class Stores:
    """Opens the arrays of one checkpoint, for reads of single chunks that need no other process."""

    def __init__(self, folder: Path, zarr3: bool = False, index: str | None = INDEX) -> None:
        """`index` is the file that lists the arrays. Without one, each is a folder."""
        self._driver = "zarr3" if zarr3 else "zarr"
        self._folder, self._index = folder, index
        self._root: Any = None
        self._lock = threading.Lock()

    def _opened_root(self) -> Any:
        folder = self._folder
        if isinstance(folder, ObjectPath):
            base = folder.spec_below()
        else:
            base = {"driver": "file", "path": f"{folder.as_posix()}/"}
        if self._index is None:
            return ts.KvStore.open(base).result()
        # Read once, so that all arrays are those of one save, and cost no further request for it.
        context = ts.Context({"cache_pool#index": {"total_bytes_limit": 16 << 20}})
        in_memory(context)[INDEX] = (folder / self._index).read_bytes()
        spec = {"driver": "ocdbt", "base": base, "manifest": {"driver": "memory"}}
        return ts.KvStore.open(spec | {"cache_pool": "cache_pool#index"}, context=context).result()

    def open(self, name: str) -> Any:
        with self._lock:
            if self._root is None:
                self._root = self._opened_root()
        spec = {
            "driver": self._driver,
            "fill_missing_data_reads": False,
        }  # a lost chunk is no zeros
        return ts.open(spec, kvstore=self._root / f"{name}/", open=True, read=True).result()
