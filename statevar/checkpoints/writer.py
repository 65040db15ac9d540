"""Writing a snapshot as a checkpoint."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from statevar.checkpoints.formats import chunks, manifest, orbax_writer
from statevar.checkpoints.formats.entries import Entry, brief
from statevar.checkpoints.formats.manifest import Manifest, Place, top_file
from statevar.checkpoints.formats.regions import raw_bytes
from statevar.checkpoints.host_arrays import HostArray
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.stores import atomic, attempts
from statevar.checkpoints.stores.locations import MANIFEST, TOP_FILES, is_url, locate
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.checkpoints.team import Team
from statevar.errors import CheckpointError

# Each array costs about a millisecond whatever its size, so small ones are joined into packs.
_SMALL_BYTES = 256 << 10
_PACK_BYTES = 4 << 20
# Packs are copies, so their total is bounded.
_MOST_PACKED_BYTES = 256 << 20
_UPLOADS_AT_ONCE = 8

#: By name, each file's size and checksum.
Files: TypeAlias = dict[str, tuple[int, int | None]]


@dataclasses.dataclass
class Save:
    """One save. It is made in the caller's thread, and may run in another."""

    path: Path
    snapshot: Snapshot
    overwrite: bool = False
    pack: bool = True
    metadata: Any = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    step: int | None = None
    team: Team = dataclasses.field(default_factory=Team)

    def run(self, show_progress: bool, before_commit: Callable[[], None] = lambda: None) -> None:
        self._attempt: attempts.Attempt | None = None
        with self._failures_explained(), contextlib.ExitStack() as staging:
            entries, team = self.snapshot.entries(), self.team
            self._check_agreement(entries)
            where, attempt = team.lead(lambda: self._stage(staging))
            folder: Any = locate(where)
            if attempt and not is_url(folder):
                folder = ObjectPath.of_folder(folder)
            places, arrays = self._lay_out(entries)
            parts = team.gather(lambda: self._write(folder, attempt, arrays, show_progress))

            def commit() -> None:
                files = {name: row for part in parts for name, row in part["files"].items()}
                files |= _join(folder, attempt, files, list(arrays))
                _add_checksums(places, [part["checksums"] for part in parts])
                notes = self.metadata, self.metrics, self.step, attempt
                text = manifest.encode(
                    Manifest(entries, places, dict(sorted(files.items())), *notes)
                )
                manifest.check_readable(text)
                before_commit()
                if self._attempt is None:
                    (folder / MANIFEST).write_bytes(text)
                else:
                    self._attempt.commit(text, lambda: _publish(folder))
                staging.close()

            team.lead(commit)

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"Cannot write {self.path}: {brief(error)}") from error

    def _stage(self, staging: contextlib.ExitStack) -> tuple[str, str | None]:
        """The folder to write to, and the attempt's subfolder if it is the final one."""
        options: dict[str, Any] = {"overwrite": self.overwrite, "check_ours": manifest.check_ours}
        if (folder := atomic.without_swapping(self.path)) is not None:
            self._attempt = staging.enter_context(attempts.attempting(folder / MANIFEST, **options))
            if not is_url(folder):  # so that the other processes can look for it
                self.path.mkdir(parents=True, exist_ok=True)
            return str(folder), self._attempt.name
        new = staging.enter_context(atomic.replacing(self.path, **options))
        new.mkdir()
        return str(new), None

    def _check_agreement(self, entries: dict[str, Entry]) -> None:
        """Only process 0 writes an array that is on no shared mesh, so all must hold the same."""
        if self.team.size == 1:
            return

        def fingerprints() -> dict[str, str]:
            prints = {}
            for path, array in self.snapshot.arrays.items():
                digest = hashlib.sha256(repr(entries[path]).encode())
                if not array.is_global:
                    digest.update(raw_bytes(array.joined()).data)
                prints[path] = digest.hexdigest()[:16]
            return prints

        first, *others = self.team.gather(fingerprints)
        differing: set[str] = set()
        for other in others:
            differing.update(path for path, _ in first.items() ^ other.items())
        if differing:
            raise CheckpointError(
                f"Cannot save: the processes hold different values for {sorted(differing)}, and "
                "only one could be stored. Make each a global array, with sv.shard or "
                "jax.make_array_from_process_local_data, or give it one value in all processes."
            )

    def _lay_out(self, entries: dict[str, Entry]) -> tuple[dict[str, Place], dict[str, HostArray]]:
        """Each entry's place, and the arrays to store by name."""
        places, arrays = {}, {}
        packs: list[list[np.ndarray]] = []
        offset, room = 0, _MOST_PACKED_BYTES if self.pack else 0
        for path, array in self.snapshot.arrays.items():
            size = entries[path].nbytes
            if size == 0:
                places[path] = Place()
            elif size <= min(_SMALL_BYTES, room) and not array.is_split:
                if not packs or offset + size > _PACK_BYTES:
                    packs.append([])
                    offset = 0
                data = raw_bytes(array.joined())
                packs[-1].append(data)
                places[path] = Place(
                    f"%pack{len(packs) - 1}", offset, None, (chunks.checksum(data),)
                )
                offset, room = offset + size, room - size
            else:
                name = _array_name(path)
                places[path], arrays[name] = Place(name), array
        for number, pack in enumerate(packs):
            arrays[f"%pack{number}"] = HostArray.of(np.concatenate(pack))
        return places, arrays or {
            "%nothing": HostArray.of(np.zeros(1, np.uint8))
        }  # Orbax needs one

    def _write(
        self, folder: Any, attempt: str | None, arrays: dict[str, HostArray], show_progress: bool
    ) -> dict[str, Any]:
        """Store this process's parts, and say what the manifest needs to know of them."""
        rank = self.team.rank
        if not is_url(folder) and not Path(folder).is_dir():
            raise CheckpointError(
                f"Process {rank} cannot see {folder}, which process 0 made. "
                "Save to a file system that all processes share."
            )
        total = sum(part.data.nbytes for a in arrays.values() for part in a.parts if part.is_ours)
        with bytes_bar(f"Saving {self.path.name}", total, show_progress) as bar:
            database = orbax_writer.Database(f"{_prefix(attempt)}ocdbt.process_{rank}/", arrays)
            files = _store(folder, database.files(), bar.update)
        return {"files": files, "checksums": database.checksums}


def _prefix(attempt: str | None) -> str:
    return f"{attempt}/" if attempt else ""


def _store(
    folder: Any, files: Iterable[orbax_writer.File], report: Callable[[int], object] = int
) -> Files:
    described = {}
    uploads: collections.deque[Any] = collections.deque()
    try:
        for name, data in files:
            described[name] = manifest.described(data)
            if isinstance(folder, ObjectPath):
                uploads.append((folder / name).start_write(data))
                if len(uploads) >= _UPLOADS_AT_ONCE:
                    folder.wait(uploads.popleft())
            else:
                _make_parents(folder, name)
                (folder / name).write_bytes(data)
            report(len(data))
    finally:
        for upload in uploads:  # even after a failure, or they would land after the clearing up
            upload.exception()
    for upload in uploads:
        folder.wait(upload)
    return described


def _make_parents(folder: Path, name: str) -> None:
    """Not `folder` itself. If that has gone, so have the files that were written before."""
    for parent in reversed(Path(name).parents[:-1]):
        (folder / parent).mkdir(exist_ok=True)


def _join(folder: Any, attempt: str | None, files: Files, names: list[str]) -> Files:
    indexes = {name: (folder / name).read_bytes() for name in filter(orbax_writer.is_index, files)}
    joined = orbax_writer.joined(_prefix(attempt), indexes, names)
    return _store(
        folder,
        ((top_file(attempt, name) if name in TOP_FILES else name, data) for name, data in joined),
    )


def _add_checksums(places: dict[str, Place], by_process: list[dict[str, Any]]) -> None:
    for path, place in places.items():
        if place.array is not None and place.offset is None:
            found: dict[int, int] = {}  # each process has summed its own chunks
            for checksums in by_process:
                chunk, numbered = checksums[place.array]
                found.update(numbered)
            crc32 = tuple(found[number] for number in range(len(found)))
            places[path] = place._replace(chunk=tuple(chunk), crc32=crc32)


def _publish(folder: Any) -> tuple[str, ...]:
    """Let Orbax read the attempt that is committed, which may be another writer's by now."""
    published = None
    while (attempt := manifest.read(folder).attempt) != published:
        with contextlib.suppress(FileNotFoundError):  # it has been replaced in turn
            for name in TOP_FILES:
                (folder / name).write_bytes((folder / top_file(attempt, name)).read_bytes())
        published = attempt
    return TOP_FILES


def _array_name(path: str) -> str:
    """The path itself, with those characters escaped that Orbax would read as part of a path."""
    return re.sub(r"[%/\\\x00-\x1f\ud800-\udfff]|^[.~]", lambda c: f"%{ord(c[0]):02X};", path)
