"""Writing a snapshot as a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from statevar.checkpoints import routes
from statevar.checkpoints.background import in_threads, is_exiting
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.formats.entries import Entry
from statevar.checkpoints.formats.manifest import Manifest, Notes, Place
from statevar.checkpoints.host_arrays import HostArray
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.regions import Region, checksum, chunks_in, raw_bytes
from statevar.checkpoints.routes.interface import Files, Writer
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.stores import store_for
from statevar.checkpoints.stores.failures import brief
from statevar.checkpoints.stores.locations import MANIFEST, SUCCESS
from statevar.checkpoints.stores.store import Draft, Site
from statevar.checkpoints.team import Team
from statevar.errors import CheckpointError

# Each array costs about a millisecond whatever its size, so small ones are joined into bundles.
_SMALL_BYTES = 256 << 10
_BUNDLE_BYTES = 4 << 20
# Packs are copies, so their total is bounded.
_MOST_BUNDLED_BYTES = 256 << 20
_BUNDLE = "%pack"
_CHECKSUM_THREADS = 4


@dataclasses.dataclass
class Save:
    """One save. It is made in the caller's thread, and may run in another.

    Attributes:
        for_manager: Whether this is a step that Orbax's `CheckpointManager` is to read too.
        is_item: Whether `path` is the folder of an item, which Orbax has made and will commit.
    """

    path: Path
    snapshot: Snapshot
    overwrite: bool = False
    pack: bool = True
    notes: Notes = dataclasses.field(default_factory=Notes)
    for_manager: bool = False
    is_item: bool = False
    team: Team = dataclasses.field(default_factory=Team)

    def run(self, show_progress: bool, before_commit: Callable[[], None] = lambda: None) -> None:
        with self._failures_explained():
            entries = self.snapshot.entries()
            self._check_agreement(entries)
            places, arrays = self._lay_out(entries)
            contents = Manifest(entries, places, {}, self.notes)
            try:
                self._try(contents, arrays, show_progress, before_commit)
            except _OvertakenByExit:
                self._try(contents, arrays, show_progress, before_commit)

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"Cannot write {self.path}: {brief(error)}") from error

    def _try(
        self,
        contents: Manifest,
        arrays: dict[str, HostArray],
        show_progress: bool,
        before_commit: Callable[[], None],
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            site = Site(*self.team.lead(lambda: self._open_draft(cleanup)))
            uses_orbax = all(self.team.gather(lambda: self._can_use_orbax(site)))
            writer = routes.writer_for(site, self.for_manager, uses_orbax)
            try:
                files, chunks = self._write(writer, arrays, show_progress)
            except Exception:
                if uses_orbax and any(self.team.gather(is_exiting)):
                    raise _OvertakenByExit from None
                raise
            checksums = self.team.gather(lambda: _checksums(arrays, chunks))

            def commit() -> None:
                places = _with_checksums(contents.places, chunks, checksums)
                text = manifest.encode(
                    Manifest(contents.entries, places, files, self.notes, site.attempt)
                )
                manifest.check_readable(text, site.folder())
                before_commit()
                self._draft.commit(text, lambda: manifest.publish(site.folder()))
                cleanup.close()

            self.team.lead(commit)

    def _open_draft(self, cleanup: contextlib.ExitStack) -> Site:
        if self.is_item:
            self._draft = Draft(Site(str(self.path)), MANIFEST)
        else:
            store = store_for(self.path)
            draft = store.draft(self.path, MANIFEST, self.overwrite, manifest.check_ours)
            self._draft = cleanup.enter_context(draft)
        return self._draft.site

    def _can_use_orbax(self, site: Site) -> bool:
        if not site.is_visible():
            raise CheckpointError(
                f"Process {self.team.rank} cannot see {site.location}, which process 0 made. "
                "Save to a file system that all processes share."
            )
        return routes.orbax_can_use(site.folder())

    def _write(
        self, writer: Writer, arrays: dict[str, HostArray], show_progress: bool
    ) -> tuple[Files, dict[str, tuple[int, ...]]]:
        """Store the arrays. Gives all files, and each array's chunk shape."""
        total = sum(array.own_bytes for array in arrays.values())
        with bytes_bar(f"Saving {self.path.name}", total, show_progress) as bar:
            by_process = self.team.gather(lambda: writer.write(arrays, bar.update))
        written = {name: row for files in by_process for name, row in files.items()}
        files, chunks = self.team.lead(lambda: writer.finish(arrays, written))
        if self.is_item:
            del files[SUCCESS]  # Orbax writes it again when it commits
        return dict(sorted(files.items())), chunks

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
        bundles: list[list[np.ndarray]] = []
        offset, room = 0, _MOST_BUNDLED_BYTES if self.pack else 0
        for path, array in self.snapshot.arrays.items():
            size = entries[path].nbytes
            if size == 0:
                places[path] = Place()
            elif size <= min(_SMALL_BYTES, room) and not array.is_split:
                if not bundles or offset + size > _BUNDLE_BYTES:
                    bundles.append([])
                    offset = 0
                data = raw_bytes(array.joined())
                bundles[-1].append(data)
                places[path] = Place(
                    f"{_BUNDLE}{len(bundles) - 1}", offset, None, (checksum(data),)
                )
                offset, room = offset + size, room - size
            else:
                name = _array_name(path)
                places[path], arrays[name] = Place(name), array
        for number, bundle in enumerate(bundles):
            arrays[f"{_BUNDLE}{number}"] = HostArray.of(np.concatenate(bundle))
        if not arrays:  # Orbax needs one
            arrays["%nothing"] = HostArray.of(np.zeros(1, np.uint8))
        return places, arrays


class _OvertakenByExit(Exception):
    """Python began to exit while Orbax was writing, and refused it new threads."""


def _checksums(
    arrays: dict[str, HostArray], chunks: dict[str, tuple[int, ...]]
) -> list[tuple[str, int, int]]:
    """The array's name, the number and the checksum of each chunk that this process stores."""
    boxes: dict[tuple[str, int], Region] = {}
    for name, array in arrays.items():
        if not name.startswith(_BUNDLE):  # there each variable has a checksum of its own
            for part in array.own_parts():
                for number, box in chunks_in(part.region, array.shape, chunks[name]):
                    boxes[name, number] = box

    def row(key: tuple[str, int]) -> tuple[str, int, int]:
        return *key, checksum(arrays[key[0]].block(boxes[key]))

    return list(in_threads(row, list(boxes), _CHECKSUM_THREADS))


def _with_checksums(
    places: dict[str, Place],
    chunks: dict[str, tuple[int, ...]],
    by_process: list[list[tuple[str, int, int]]],
) -> dict[str, Place]:
    crc32s: dict[str, list[int]] = {}
    for name, _, crc32 in sorted(itertools.chain(*by_process)):
        crc32s.setdefault(name, []).append(crc32)
    result = dict(places)
    for path, place in places.items():
        if place.array in crc32s:
            result[path] = Place(
                place.array, None, tuple(chunks[place.array]), tuple(crc32s[place.array])
            )
    return result


def _array_name(path: str) -> str:
    """The path itself, with those characters escaped that Orbax would read as part of a path."""
    return re.sub(r"[%/\\\x00-\x1f\ud800-\udfff]|^[.~]", lambda c: f"%{ord(c[0]):02X};", path)
