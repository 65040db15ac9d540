"""Reading and writing `.safetensors` files."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from statevar.checkpoints.formats.entries import DamagedError, Entry, Source
from statevar.checkpoints.regions import Region, aligned_array, cut, raw_bytes
from statevar.checkpoints.stores.files import has_bytes, read_into, read_part
from statevar.errors import CheckpointError

#: The key in the file's metadata under which statevar notes checksums, ties and kinds of variable.
_NOTES = "statevar"
_NOTES_VERSION = 1
#: Each block of an array has a checksum, so that a reader of some rows need not fetch them all.
_BLOCK_BYTES = 8 << 20
_IF_EDITED = f"If the file was changed on purpose, drop the key '{_NOTES}' from its metadata"
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_READABLE_DTYPES = _DTYPES | {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class SafetensorsSource(Source):
    """One file, or the files that an index lists.

    The library's NumPy reader knows neither float8 nor URLs, so the header is read here.
    """

    format = "safetensors"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._starts: dict[str, tuple[Path, int]] = {}
        self._crc32s: dict[str, list[int]] = {}
        self.is_ours = False
        if path.suffix != ".json":
            self._add(path)
        else:
            self._add_listed(path)
        self.has_checksums = bool(self.entries) and self._crc32s.keys() == self.entries.keys()

    def _add_listed(self, path: Path) -> None:
        with self.reading("the index"):
            homes = json.loads(path.read_bytes())["weight_map"]
            for name in sorted(set(homes.values())):
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise ValueError(f"it points to {name}, outside its folder")
                self._add(path.parent / name, {key for key in homes if homes[key] == name})

    def _add(self, file: Path, listed: set[str] | None = None) -> None:
        with self.reading(f"the file {file.name}"):
            length = int.from_bytes(read_part(file, 0, 8), "little")
            if length > _MOST_HEADER_BYTES or not has_bytes(file, 8 + length):
                raise ValueError("it is truncated, or no safetensors file")
            header = json.loads(read_part(file, 8, length))
            metadata = header.pop("__metadata__", None) or {}
            self.is_ours = _NOTES in metadata
            notes = self._notes(metadata.pop(_NOTES, None))
            self.metadata = self.metadata if self.is_ours else metadata or self.metadata
            # `safetensors.torch.save_model` stores a tied weight once, and its other names here.
            aliases = collections.defaultdict(list)
            for alias in sorted(metadata.keys() - header.keys() - {"format"}):
                aliases[metadata[alias]].append(alias)
            ends = {}
            for name in header if listed is None else sorted(listed):
                if name not in header:
                    raise ValueError(f"it lacks '{name}'")
                start, ends[name] = header[name]["data_offsets"]
                entry = _entry(name, header[name], notes.get(name, {"aliases": aliases[name]}))
                fits = 0 <= start <= ends[name] and min(entry.data_shape, default=0) >= 0
                if not fits or (entry.is_numeric and entry.nbytes != ends[name] - start):
                    raise ValueError(f"it is truncated, or claims a wrong size for '{name}'")
                self.entries[name], self._starts[name] = entry, (file, 8 + length + start)
                if "crc32" in notes.get(name, ()):
                    self._expect_checksums(entry, notes[name], header[name])
            lost = [name for name in notes.keys() - header.keys() if "crc32" in notes[name]]
            if lost and header.keys() - notes.keys():
                raise ValueError(f"its names are not those that statevar wrote. {_IF_EDITED}")
            last = max(ends, key=ends.__getitem__, default=None)
            if last is not None and not has_bytes(file, 8 + length + ends[last]):
                raise ValueError(f"it is truncated, or claims a wrong size for '{last}'")

    def _notes(self, text: str | None) -> dict[str, Any]:
        if text is None:
            return {}
        notes = json.loads(text)
        if notes["version"] > _NOTES_VERSION:
            raise CheckpointError(f"{self.path} is from a newer statevar. Upgrade statevar.")
        if "crc32" in notes and notes["crc32"] != _checksum_of_notes(notes["variables"]):
            raise ValueError("statevar's notes in it do not match their checksum")
        return notes["variables"]

    def _expect_checksums(self, entry: Entry, note: dict[str, Any], fields: dict[str, Any]) -> None:
        dtype = _READABLE_DTYPES.get(fields["dtype"])
        is_as_written = dtype == ("uint32" if entry.is_key else note["dtype"])
        if not is_as_written or list(entry.shape) != note["shape"]:
            raise ValueError(f"'{entry.path}' has another shape or dtype than it had. {_IF_EDITED}")
        self._crc32s[entry.path] = note["crc32"]

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        entry, arrays = self.entries[path], []
        with self.reading(f"'{path}'"):
            # Whole rows lie together, so only those that a region touches are read.
            for rows, group in itertools.groupby(regions, key=lambda region: region[:1]):
                if rows:
                    block = self._read_rows(entry, rows[0])
                    arrays += cut(block, [(slice(0, len(block)), *region[1:]) for region in group])
                else:
                    arrays += [self._read_rows(entry, slice(0, 1)).reshape(()) for _ in group]
        return arrays

    def _read_rows(self, entry: Entry, rows: slice) -> np.ndarray:
        file, offset = self._starts[entry.path]
        row_shape = entry.data_shape[1:]
        array = aligned_array((rows.stop - rows.start, *row_shape), entry.data_dtype)
        start = rows.start * math.prod(row_shape) * array.itemsize
        data, stop = raw_bytes(array).data, start + array.nbytes
        if data:
            read_into(data, file, offset + start)
        if data and entry.path in self._crc32s:
            for first in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
                end = min(first + _BLOCK_BYTES, entry.nbytes)
                # The first and the last block may reach beyond these rows.
                crc32 = zlib.crc32(_between(file, offset + first, offset + start))
                crc32 = zlib.crc32(data[max(first - start, 0) : end - start], crc32)
                crc32 = zlib.crc32(_between(file, offset + stop, offset + end), crc32)
                if crc32 != self._crc32s[entry.path][first // _BLOCK_BYTES]:
                    raise ValueError(f"it does not match its checksum. {_IF_EDITED}")
        return array


def _between(file: Path, start: int, stop: int) -> bytes:
    return read_part(file, start, stop - start) if start < stop else b""


def _checksum_of_notes(variables: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(variables).encode())


def _entry(name: str, fields: dict[str, Any], note: dict[str, Any]) -> Entry:
    dtype = _READABLE_DTYPES.get(fields["dtype"], fields["dtype"])
    kinds, aliases = tuple(note.get("kinds", ())), tuple(note.get("aliases", ()))
    entry = Entry(name, tuple(map(int, fields["shape"])), dtype, kinds, aliases)
    entry = dataclasses.replace(entry, meaning=str(note.get("meaning", "")))
    if rank := len(note.get("key_shape", ())):
        shape, key_shape = entry.shape[:-rank], entry.shape[-rank:]
        return dataclasses.replace(entry, shape=shape, key_shape=key_shape, dtype=note["dtype"])
    return entry


def writer(entries: dict[str, Entry], arrays: dict[str, np.ndarray]) -> Callable[[Path], None]:
    """The function that writes these to a new local file."""
    unfit = [f"'{p}' ({e.dtype})" for p, e in entries.items() if not _fits(e)]
    if unfit:
        raise CheckpointError(f"safetensors cannot hold {', '.join(unfit)}. Use sv.save.")
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    variables = {name: _note(entry, arrays[name]) for name, entry in entries.items()}
    notes = {"version": _NOTES_VERSION, "variables": variables}
    metadata = {alias: name for name, entry in entries.items() for alias in entry.aliases}
    metadata[_NOTES] = json.dumps(notes | {"crc32": _checksum_of_notes(variables)})
    metadata["format"] = "pt"  # Transformers wants one, and with this converts nothing

    def write(file: Path) -> None:
        file.touch()
        mode = file.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, file, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        file.chmod(mode)  # the library makes the file private, whatever the umask

    return write


def _note(entry: Entry, array: np.ndarray) -> dict[str, Any]:
    fields = ("kinds", "aliases", "key_shape", "dtype", "meaning")
    note = {field: getattr(entry, field) for field in fields if getattr(entry, field)}
    data = raw_bytes(array).data
    blocks = (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))
    return note | {"shape": entry.shape, "crc32": [*map(zlib.crc32, blocks)]}


def _fits(entry: Entry) -> bool:
    return (entry.is_key or entry.dtype in _DTYPES.values()) and entry.path != "__metadata__"


def check_ours(path: Path) -> None:
    try:
        is_ours = path.is_file() and SafetensorsSource(path).is_ours
    except DamagedError:
        is_ours = False
    if not is_ours:
        raise CheckpointError(
            f"{path} is not a safetensors file that statevar wrote, and statevar deletes only "
            "what it wrote. Move it away, or pick another path."
        )
