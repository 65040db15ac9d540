"""Reading a checkpoint that statevar wrote, with every byte checked."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from statevar.checkpoints.formats import chunks, manifest, orbax_io
from statevar.checkpoints.formats.entries import Entry, Source, brief, is_no_damage
from statevar.checkpoints.formats.manifest import Place
from statevar.checkpoints.formats.regions import Region, aligned_array, view
from statevar.checkpoints.stores.locations import INDEX, explained
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.errors import CheckpointError


class CheckpointSource(Source):
    format = "statevar"
    has_checksums = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._manifest = found = manifest.read(path)
        self.entries, self.metadata = found.entries, found.metadata
        self.metrics, self.step = found.metrics, found.step
        self._stores = orbax_io.Stores(path, index=manifest.top_file(found.attempt, INDEX))
        self._last_pack: tuple[str | None, np.ndarray] = None, np.empty(0)
        self._pack_lock = threading.Lock()
        # With the files as large as the manifest says, it cannot claim more than they hold.
        if problems := self._size_problems():
            raise self.damaged(problems)

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        entry, place = self.entries[path], self._manifest.places[path]
        try:
            if place.chunk is not None:
                return self._read_chunks(entry, place, regions)
            data = self._read_packed(entry, place)
        except MemoryError as error:
            raise self.too_large(f"'{path}'") from error
        except (ValueError, OSError) as error:
            problem = f"'{path}' cannot be read: {brief(error)}"
            if is_no_damage(error):
                raise CheckpointError(f"In {self.path}, {problem}") from error
            raise self.damaged([problem, *self.file_problems()]) from None
        return [view(data, region).copy() for region in regions]

    def _read_packed(self, entry: Entry, place: Place) -> np.ndarray:
        if place.array is None or place.offset is None:
            return aligned_array(entry.data_shape, entry.data_dtype)
        with self._pack_lock:
            if self._last_pack[0] != place.array:
                store = self._stores.open(place.array)
                room = sum(size for size, _ in self._manifest.files.values())
                if store.size > max(room, manifest.INLINE_BYTES):
                    raise ValueError("its pack claims more bytes than are stored")
                self._last_pack = place.array, store.read().result()
            data = self._last_pack[1][place.offset : place.offset + entry.nbytes]
        _check(data, place.crc32[0])
        return data.view(entry.data_dtype).reshape(entry.data_shape)

    def _read_chunks(
        self, entry: Entry, place: Place, regions: Sequence[Region]
    ) -> list[np.ndarray]:
        store = self._stores.open(str(place.array))
        found = store.shape, chunks.chunk_shape(store), store.dtype.numpy_dtype.itemsize
        if found != (entry.data_shape, place.chunk, entry.data_dtype.itemsize):
            raise ValueError("its shape or dtype differs from the manifest's")
        return chunks.read_regions(
            store, regions, entry.data_dtype, lambda n, data: _check(data, place.crc32[n])
        )

    def _size_problems(self) -> list[str]:
        problems = []
        in_bucket = set(self.path.files()) if isinstance(self.path, ObjectPath) else None
        for name, (size, _) in self._manifest.files.items():
            if in_bucket is not None:  # it tells no sizes, but reading finds a file that is cut
                problems += [] if name in in_bucket else [f"the file {name} is missing"]
            elif not (self.path / name).is_file():
                problems.append(f"the file {name} is missing")
            elif (found := (self.path / name).stat().st_size) != size:
                problems.append(f"the file {name} has {found} bytes instead of {size}")
        return problems

    def file_problems(self) -> list[str]:
        with explained(f"read {self.path}"):
            return self._size_problems() or [
                f"the file {name} does not match its checksum"
                for name, (_, crc32) in self._manifest.files.items()
                if crc32 is not None and zlib.crc32((self.path / name).read_bytes()) != crc32
            ]

    def damaged(self, problems: list[str]) -> CheckpointError:
        with explained(f"read {self.path}"):
            if not self.path.exists() or manifest.read(self.path).files != self._manifest.files:
                return CheckpointError(
                    f"{self.path} was replaced or removed while it was being read. Try again."
                )
        return super().damaged(problems)


def _check(data: np.ndarray, crc32: int) -> None:
    if chunks.checksum(data) != crc32:
        raise ValueError("it does not match its checksum")
