"""What both routes offer, and the few facts about Orbax's files that both need."""

from __future__ import annotations

import abc
import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorstore as ts

from statevar.checkpoints.host_arrays import HostArray
from statevar.checkpoints.regions import Region
from statevar.checkpoints.stores.locations import INDEX, MANAGER_ITEM, ORBAX_METADATA, SUCCESS
from statevar.checkpoints.stores.store import Site

#: Put in Orbax's metadata, so that a checkpoint that lost its manifest is not taken for Orbax's.
MARK = "statevar"
#: Orbax stores typed keys as `uint32`, and notes their implementation in this file.
KEY_NOTES = "array_metadatas/process_0"
#: The files by which Orbax knows a checkpoint. They must lie at the top of its folder.
TOP_FILES = (INDEX, ORBAX_METADATA, KEY_NOTES, SUCCESS)
SUCCESS_TEXT = b"Committed by statevar.\n"

#: Files up to this size get a checksum of their own. Larger ones hold arrays, which have theirs.
SMALL_FILE_BYTES = 64 << 10

#: By name, each file's size and, if it is small, its checksum.
Files: TypeAlias = dict[str, tuple[int, int | None]]

#: Is given the number and the contents of each chunk that is read, and raises if they are wrong.
Check: TypeAlias = Callable[[int, np.ndarray], None]


class StoredArray(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]


class Reader(abc.ABC):
    """The arrays of one checkpoint. Reading involves no other process."""

    @abc.abstractmethod
    def find(self, name: str) -> StoredArray:
        """What is known of an array without reading it."""

    @abc.abstractmethod
    def read(
        self, array: StoredArray, regions: Sequence[Region], check: Check | None = None
    ) -> list[np.ndarray]:
        """Each region, in memory of its own. All chunks that they touch are checked."""


class Writer(abc.ABC):
    """One process's side of writing arrays into a draft.

    With `for_manager`, the arrays go into the subfolder in which Orbax's `CheckpointManager` looks
    for them, and the folder itself gets a second index that refers to them there.
    """

    def __init__(self, site: Site, for_manager: bool) -> None:
        self.site = site
        #: The folder with the arrays, as the start of its files' names.
        self.home = f"{MANAGER_ITEM}/" if for_manager else ""

    @abc.abstractmethod
    def write(self, arrays: Mapping[str, HostArray], report: Callable[[int], object]) -> Files:
        """Store this process's parts, and `report` bytes as they go. `finish` gets the result."""

    @abc.abstractmethod
    def finish(
        self, arrays: Mapping[str, HostArray], written: Files
    ) -> tuple[Files, dict[str, tuple[int, ...]]]:
        """In one process, join what all wrote. Gives all files, and each array's chunk shape."""


def described(data: bytes) -> tuple[int, int | None]:
    return len(data), zlib.crc32(data) if len(data) <= SMALL_FILE_BYTES else None


def top_file(attempt: str | None, name: str) -> str:
    """Where one of `TOP_FILES` is. An attempt has its own, and copies that to the top."""
    return f"{attempt}/top.{name}" if attempt else name


@functools.cache
def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype itself if Orbax can hold it. The others have one byte an element."""
    spec = {"driver": "zarr", "kvstore": "memory://", "dtype": dtype.name}
    try:
        ts.open(spec, shape=[1], create=True).result()
    except ValueError:
        return np.dtype(np.uint8)
    return dtype


def side_files(arrays: Mapping[str, HostArray], chunks: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that Orbax's checkpointers add around the arrays."""
    rows = []
    for name, array in arrays.items():
        if array.key_impl is not None:
            shapes = {"write_shape": array.parts[0].data.shape, "chunk_shape": chunks[name]}
            row = {
                "param_name": name,
                **shapes,
                "ext_metadata": {"random_key_impl": array.key_impl},
            }
            rows.append({"array_metadata": row})
    if not rows:
        return {SUCCESS: SUCCESS_TEXT}
    return {KEY_NOTES: json.dumps({"array_metadatas": rows}).encode(), SUCCESS: SUCCESS_TEXT}
