"""Reading a checkpoint that statevar wrote, with every byte checked."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from statevar.checkpoints import routes
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.manifest import Place
from statevar.checkpoints.regions import Region, aligned_array, checksum, full_region, view
from statevar.checkpoints.stores.failures import explained
from statevar.errors import CheckpointError


class CheckpointSource(Source):
    format = "statevar"
    has_checksums = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._manifest = found = manifest.read(path)
        self.entries, self.metadata = found.entries, found.notes.metadata
        self.metrics, self.step = found.notes.metrics, found.notes.step
        # With the files as large as the manifest says, it cannot claim more than they hold.
        if problems := manifest.size_problems(found.files, path):
            raise self.damaged(problems)
        self._reader: routes.Reader | None = None
        self._last_pack: tuple[str | None, np.ndarray] = None, np.empty(0)
        self._lock = threading.RLock()

    def _arrays(self) -> routes.Reader:
        """Made at the first read, so that listing a checkpoint does not import Orbax."""
        with self._lock:
            if self._reader is None:
                self._reader = routes.reader_for(self.path, attempt=self._manifest.attempt)
            return self._reader

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        entry, place = self.entries[path], self._manifest.places[path]
        with self.reading(f"'{path}'"):
            if place.chunk is not None:
                return self._read_chunks(entry, place, regions)
            data = self._read_packed(entry, place)
            return [view(data, region).copy() for region in regions]

    def _read_packed(self, entry: Entry, place: Place) -> np.ndarray:
        if place.array is None or place.offset is None:
            return aligned_array(entry.data_shape, entry.data_dtype)
        with self._lock:
            if self._last_pack[0] != place.array:
                self._last_pack = place.array, self._read_pack(place.array)
            data = self._last_pack[1][place.offset : place.offset + entry.nbytes]
        _check(data, place.crc32[0])
        return data.view(entry.data_dtype).reshape(entry.data_shape)

    def _read_pack(self, name: str) -> np.ndarray:
        bundle = self._arrays().find(name)
        (length,) = bundle.shape
        if length > max(
            sum(size for size, _ in self._manifest.files.values()), manifest.INLINE_BYTES
        ):
            raise ValueError("its bundle claims more bytes than are stored")
        return self._arrays().read(bundle, [full_region(bundle.shape)])[0]

    def _read_chunks(
        self, entry: Entry, place: Place, regions: Sequence[Region]
    ) -> list[np.ndarray]:
        array = self._arrays().find(str(place.array))
        found = array.shape, array.chunk, array.dtype.itemsize
        if found != (entry.data_shape, place.chunk, entry.data_dtype.itemsize):
            raise ValueError("its shape or dtype differs from the manifest's")
        parts = self._arrays().read(array, regions, lambda n, data: _check(data, place.crc32[n]))
        return [part.view(entry.data_dtype) for part in parts]

    def file_problems(self) -> list[str]:
        with explained(f"read {self.path}"):
            return manifest.size_problems(self._manifest.files, self.path) or [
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
        return super().damaged(list(dict.fromkeys([*problems, *self.file_problems()])))


def _check(data: np.ndarray, crc32: int) -> None:
    if checksum(data) != crc32:
        raise ValueError("it does not match its checksum")
