"""Reading NumPy's `.npz` files. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.unsupported import other_zip_file
from statevar.checkpoints.regions import Region, cut
from statevar.checkpoints.stores.files import is_local
from statevar.errors import CheckpointError


class NpzSource(Source):
    format = "npz"
    has_checksums = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # A zip file is read from its end, and a bucket does not tell where that is.
        self._download = None if is_local(path) else path.read_bytes()
        with self._opened("its index") as archive:
            if others := [name for name in archive.namelist() if not name.endswith(".npy")]:
                raise other_zip_file(path, others)
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    is_old = npy.read_magic(file) == (1, 0)
                    read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                    shape, _, dtype = read(file)
                if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                    raise self.damaged([f"'{name}' claims the shape {shape}, more than is stored"])
                self.entries[name] = Entry(name, shape, dtype.name)

    @contextlib.contextmanager
    def _opened(self, what: str) -> Iterator[zipfile.ZipFile]:
        file = self.path if self._download is None else io.BytesIO(self._download)
        with self.reading(what), zipfile.ZipFile(file) as archive:
            yield archive

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        entry = self.entries[path]
        if not entry.is_numeric:
            raise CheckpointError(
                f"'{path}' in {self.path} holds {entry.dtype}, not numbers. statevar never "
                "unpickles, and .npz cannot hold dtypes such as bfloat16: use .safetensors."
            )
        with self._opened(f"'{path}'") as archive, archive.open(f"{path}.npy") as file:
            array = npy.read_array(file, allow_pickle=False)
            file.read(1)  # zipfile checks the checksum on reaching the end
        return cut(array.astype(entry.data_dtype, copy=False), regions)

    def _check(self, path: str) -> None:
        with self._opened(f"'{path}'") as archive, archive.open(f"{path}.npy") as file:
            while file.read(1 << 20):
                pass
