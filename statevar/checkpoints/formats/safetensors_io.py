"""Reading and writing `.safetensors` files."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.regions import Region, aligned_array, cut, raw_bytes
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.stores import atomic, attempts
from statevar.checkpoints.stores.objects import ObjectPath, has_bytes, read_part
from statevar.errors import CheckpointError

#: The key in the file's metadata under which statevar notes ties and the dtypes of typed keys.
_NOTES = "statevar"
_NOTES_VERSION = 1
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
        self.is_ours = False
        if path.suffix != ".json":
            self._add(path)
            return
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
            last = max(ends, key=ends.__getitem__, default=None)
            if last is not None and not has_bytes(file, 8 + length + ends[last]):
                raise ValueError(f"it is truncated, or claims a wrong size for '{last}'")

    def _notes(self, text: str | None) -> dict[str, Any]:
        if text is None:
            return {}
        notes = json.loads(text)
        if notes["version"] > _NOTES_VERSION:
            raise CheckpointError(f"{self.path} is from a newer statevar. Upgrade statevar.")
        return notes["variables"]

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        (file, start), entry = self._starts[path], self.entries[path]
        shape, dtype = entry.data_shape, entry.data_dtype
        arrays: list[np.ndarray] = []
        with self.reading(f"'{path}'"):
            for region in regions:
                # Whole rows lie together, so only those that the region touches are read.
                rows = region[0] if region else slice(0, 1)
                block = aligned_array((rows.stop - rows.start, *shape[1:]), dtype)
                _fill(block, file, start + rows.start * math.prod(shape[1:]) * dtype.itemsize)
                inner = (slice(0, len(block)), *region[1:])
                arrays += cut(block, [inner]) if region else [block.reshape(())]
        return arrays


def _fill(array: np.ndarray, file: Path, start: int) -> None:
    if isinstance(file, ObjectPath):
        raw_bytes(array).data[:] = file.read_bytes(start, start + array.nbytes)
        return
    with file.open("rb") as stream:
        stream.seek(start)
        if stream.readinto(raw_bytes(array).data) != array.nbytes:
            raise ValueError("the file is truncated")


def _entry(name: str, fields: dict[str, Any], note: dict[str, Any]) -> Entry:
    dtype = _READABLE_DTYPES.get(fields["dtype"], fields["dtype"])
    kinds, aliases = tuple(note.get("kinds", ())), tuple(note.get("aliases", ()))
    entry = Entry(name, tuple(map(int, fields["shape"])), dtype, kinds, aliases)
    entry = dataclasses.replace(entry, meaning=str(note.get("meaning", "")))
    if rank := len(note.get("key_shape", ())):
        shape, key_shape = entry.shape[:-rank], entry.shape[-rank:]
        return dataclasses.replace(entry, shape=shape, key_shape=key_shape, dtype=note["dtype"])
    return entry


def write(path: Path, snapshot: Snapshot, overwrite: bool) -> None:
    entries = snapshot.entries()
    unfit = [f"'{p}' ({e.dtype})" for p, e in entries.items() if not _fits(e)]
    if unfit:
        raise CheckpointError(f"safetensors cannot hold {', '.join(unfit)}. Use sv.save.")
    for name, array in snapshot.arrays.items():
        if array.is_global and array.is_split:
            raise CheckpointError(
                f"'{name}' is spread over several processes, and a safetensors file is written by "
                "one. Use sv.save, and convert that checkpoint in a single process."
            )
    fields = ("kinds", "aliases", "key_shape", "dtype", "meaning")
    notes = {}
    for name, entry in entries.items():
        notes[name] = {field: value for field in fields if (value := getattr(entry, field))}
    own = {_NOTES: json.dumps({"version": _NOTES_VERSION, "variables": notes})}
    metadata = {alias: name for name, entry in entries.items() for alias in entry.aliases}
    metadata |= own | {"format": "pt"}  # Transformers wants one, and with this converts nothing
    arrays = {name: np.asarray(a.joined(), order="C") for name, a in snapshot.arrays.items()}
    if (file := atomic.without_swapping(path)) is not None:
        attempts.write_file(file, safetensors.numpy.save(arrays, metadata), overwrite, _check_ours)
        return
    with atomic.replacing(path, overwrite=overwrite, check_ours=_check_ours) as new:
        new.touch()
        mode = new.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, new, metadata)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"Cannot write {path}: {error}") from error
        new.chmod(mode)  # the library makes the file private, whatever the umask


def _fits(entry: Entry) -> bool:
    return entry.data_dtype.name in _DTYPES.values() and entry.path != "__metadata__"


def _check_ours(path: Path) -> None:
    try:
        is_ours = path.is_file() and SafetensorsSource(path).is_ours
    except CheckpointError:
        is_ours = False
    if not is_ours:
        raise CheckpointError(
            f"{path} is not a safetensors file that statevar wrote, and statevar deletes only "
            "what it wrote. Move it away, or pick another path."
        )
