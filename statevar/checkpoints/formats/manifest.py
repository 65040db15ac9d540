"""`statevar.json`: what a checkpoint holds, where, and with which checksums.

docs/reference/checkpoint-format.md specifies it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from statevar.checkpoints.formats.entries import DamagedError, Entry
from statevar.checkpoints.regions import chunk_count
from statevar.checkpoints.routes.interface import TOP_FILES, Files, top_file
from statevar.checkpoints.stores import drafts
from statevar.checkpoints.stores.failures import explained
from statevar.checkpoints.stores.files import file_names, has_bytes, is_file, sizes_of
from statevar.checkpoints.stores.locations import MANAGER_ITEM, MANIFEST, UNFINISHED
from statevar.errors import CheckpointError

FORMAT = "statevar-checkpoint"
VERSION = 1

#: The index of the arrays is compressed, and itself holds each chunk or bundle of up to this size.
INLINE_BYTES = 1024

#: This has room for over a million variables.
_MOST_BYTES = 256 << 20

_FIELDS = ("path", "shape", "dtype", "kinds", "aliases", "key_shape", "is_raw", "meaning")


class Place(NamedTuple):
    """Where an entry's bytes are: from `offset` in a bundle, or in chunks of its own array."""

    array: str | None = None
    offset: int | None = None
    chunk: tuple[int, ...] | None = None
    crc32: tuple[int, ...] = ()


@dataclasses.dataclass
class Notes:
    """What a checkpoint says beside its variables. All but `metadata` are from a `Checkpointer`."""

    metadata: Any = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    step: int | None = None
    #: Each `best=` that the run has had. It is None in steps from before this was recorded.
    best: list[tuple[str, str]] | None = None
    #: The steps up to this one are those of a run that this one did not resume.
    earlier_run: int | None = None
    #: Whether any `TrainVar` has a NaN, if that is known.
    has_nan: bool | None = None


@dataclasses.dataclass
class Manifest:
    entries: dict[str, Entry]
    places: dict[str, Place]
    files: Files
    notes: Notes
    #: In an object store, the subfolder that has all the files.
    attempt: str | None = None


def encode(manifest: Manifest) -> bytes:
    rows = []
    for path, entry in manifest.entries.items():
        fields = {name: getattr(entry, name) for name in _FIELDS} | manifest.places[path]._asdict()
        # What is empty is left out, but a scalar has a shape, and an offset may be zero.
        given = {k: v for k, v in fields.items() if v or k == "shape" or (k, v) == ("offset", 0)}
        rows.append(json.dumps(given))
    notes = manifest.notes
    head = {"format": FORMAT, "version": VERSION, "step": notes.step}
    head |= {"metrics": notes.metrics, "metadata": notes.metadata, "files": manifest.files}
    optional = {
        "attempt": manifest.attempt,
        "best": notes.best,
        "earlier_run": notes.earlier_run,
        "has_nan": notes.has_nan,
    }
    head |= {name: value for name, value in optional.items() if value is not None}
    lines = [f'"{name}": {json.dumps(value)},\n' for name, value in head.items()]
    body = ("".join(lines) + '"variables": [\n' + ",\n".join(rows) + "\n]}\n").encode()
    text = _first_line(body) + b"\n" + body
    if len(text) > _MOST_BYTES:
        raise CheckpointError(
            f"The manifest would be over {_MOST_BYTES >> 20} MiB, and so would not be read. Keep "
            "large data in variables, not in metadata."
        )
    return text


def _first_line(body: bytes) -> bytes:
    return b'{"crc32": %d,' % zlib.crc32(body)


def read(folder: Path) -> Manifest:
    file = folder / MANIFEST
    with explained(f"read {file}"):
        if not is_file(file):
            raise DamagedError(f"The checkpoint {folder} is damaged: {MANIFEST} is missing.")
        if has_bytes(file, _MOST_BYTES + 1):
            raise DamagedError(
                f"The manifest {file} is damaged: it is over {_MOST_BYTES >> 20} MiB."
            )
        return _parse(file.read_bytes(), file)


def check_readable(text: bytes, folder: Path) -> None:
    """Raise unless a reader would accept this manifest. A save must not commit it otherwise."""
    try:
        problems = size_problems(_parse(text, "that was to be written").files, folder)
    except DamagedError as error:
        problems = [f"{error} This is a fault in statevar; please report it"]
    if problems:
        raise CheckpointError(
            f"Nothing was saved, since it could not have been restored: {'; '.join(problems)}."
        )


def size_problems(files: Files, folder: Path) -> list[str]:
    """A bucket tells no sizes, but there reading finds a file that is cut."""
    found, problems = sizes_of(folder, files), []
    for name, (size, _) in files.items():
        if name not in found:
            problems.append(f"the file {name} is missing")
        elif found[name] not in (size, None):
            problems.append(f"the file {name} has {found[name]} bytes instead of {size}")
    return problems


def _parse(text: bytes, file: object) -> Manifest:
    first, _, body = text.partition(b"\n")
    is_intact = first == _first_line(body)
    try:
        data = json.loads(text)
        _require(data["format"] == FORMAT, "it is not a checkpoint's manifest")
        if data["version"] > VERSION:
            raise (CheckpointError if is_intact else DamagedError)(
                f"{file} has format version {data['version']}, which is newer than this statevar "
                f"reads ({VERSION}). Upgrade statevar."
                + ("" if is_intact else " It may also be damaged: its checksum does not match.")
            )
        _require(is_intact, "its checksum does not match")
        return _decode(data)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise DamagedError(f"The manifest {file} is damaged: {reason}.") from None


def _decode(data: dict[str, Any]) -> Manifest:
    files = {name: (*_counts([size]), crc) for name, (size, crc) in data["files"].items()}
    manifest = Manifest({}, {}, files, _decode_notes(data))  # type: ignore[arg-type]
    if "attempt" in data:
        manifest.attempt = data["attempt"]
        _require(bool(drafts.PATTERN.fullmatch(data["attempt"])), "it names an impossible folder")
    room = sum(size for size, _ in manifest.files.values())
    for row in data["variables"]:
        path, dtype, meaning = _texts([row["path"], row["dtype"], row.get("meaning", "")])
        names = _texts(row.get("kinds", [])), _texts(row.get("aliases", []))
        key_shape, is_raw = _counts(row.get("key_shape", [])), row.get("is_raw") is True
        entry = Entry(path, _counts(row["shape"]), dtype, *names, key_shape, is_raw, meaning)
        room -= _least_stored_bytes(row, entry)
        _require(room >= 0, f"it claims {entry.nbytes} bytes for '{path}', more than is stored")
        _require(path not in manifest.entries, f"it lists '{path}' twice")
        manifest.entries[path] = entry
        manifest.places[path] = _decode_place(row, entry) if entry.nbytes else Place()
    return manifest


def _decode_notes(data: dict[str, Any]) -> Notes:
    notes = Notes(data["metadata"], {name: float(x) for name, x in data["metrics"].items()})
    if data["step"] is not None:
        (notes.step,) = _counts([data["step"]])
    if "best" in data:
        notes.best = [(metric, direction) for metric, direction in map(_texts, data["best"])]
    if "earlier_run" in data:
        (notes.earlier_run,) = _counts([data["earlier_run"]])
    if "has_nan" in data:
        notes.has_nan = bool(data["has_nan"])
    return notes


def _least_stored_bytes(row: dict[str, Any], entry: Entry) -> int:
    """Tiny chunks of zeros take next to no room. Their checksums still bound what they claim."""
    chunk = _counts(row.get("chunk", [])) or entry.data_shape
    is_inline = math.prod(chunk) * entry.data_dtype.itemsize <= INLINE_BYTES
    return 0 if is_inline else entry.nbytes


def _decode_place(row: dict[str, Any], entry: Entry) -> Place:
    (array,), crc32 = _texts([row["array"]]), _counts(row["crc32"])
    if "offset" in row:
        place, count = Place(array, _counts([row["offset"]])[0], None, crc32), 1
    else:
        chunk = _counts(row.get("chunk", []))
        _require(all(chunk), f"'{entry.path}' has empty chunks")
        place, count = Place(array, None, chunk, crc32), chunk_count(entry.data_shape, chunk)
    _require(len(crc32) == count, f"'{entry.path}' has the wrong number of checksums")
    return place


def _counts(values: list[Any]) -> tuple[int, ...]:
    if not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError(f"it has the impossible size {str(values)[:80]}")
    return tuple(values)


def _texts(values: list[Any]) -> tuple[str, ...]:
    _require(all(type(text) is str for text in values), "a name is not a string")
    return tuple(values)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_ours(folder: Path) -> str | None:
    """Raise unless `folder` is a checkpoint, all of it written by statevar. Gives its attempt."""
    advice = "statevar deletes only what it wrote: move that away, or pick another path."
    if not is_file(folder / MANIFEST):
        raise CheckpointError(f"{folder} is not a statevar checkpoint. {advice}")
    try:
        found = read(folder)
    except DamagedError as error:
        raise CheckpointError(f"{error} So it is unknown who wrote its files. {advice}") from None
    known = {*found.files, MANIFEST, UNFINISHED, *_published_files(found.attempt)}
    foreign = [
        name for name in file_names(folder) if name not in known and not drafts.attempt_of(name)
    ]
    if foreign:
        raise CheckpointError(f"{folder} also holds {', '.join(foreign[:5])}. {advice}")
    return found.attempt


def _published_files(attempt: str | None) -> dict[str, str]:
    """The names under which Orbax looks for files, each with the name of an attempt's own."""
    homes = "", f"{MANAGER_ITEM}/"
    return {home + name: home + top_file(attempt, name) for home in homes for name in TOP_FILES}


def publish(folder: Any) -> list[str]:
    """Let Orbax read the attempt that is committed, which may be another writer's by now."""
    published, names = None, {}
    while (found := read(folder)).attempt != published:
        files = _published_files(found.attempt).items()
        names = {name: own for name, own in files if own in found.files}
        with contextlib.suppress(FileNotFoundError):  # it has been replaced in turn
            for name, own in names.items():
                (folder / name).write_bytes((folder / own).read_bytes())
        published = found.attempt
    return list(names)


def plain_data(value: Any, where: str) -> Any:
    """A copy of the user's `value` as JSON data. What would not come back equal is refused."""
    has_no_python_type = isinstance(value, np.longdouble | np.clongdouble)
    if hasattr(value, "shape") and hasattr(value, "tolist") and not has_no_python_type:
        return plain_data(np.asarray(value).tolist(), where)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(item, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain_data(item, f"{where}[{key!r}]") for key, item in value.items()}
    found = "has keys that are not strings" if isinstance(value, Mapping) else f"is {value!r}"
    raise CheckpointError(
        f"Cannot store {where}: it {found}. Use numbers, strings, None, lists, and dicts with "
        "string keys."
    )
