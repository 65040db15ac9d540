"""Writing a snapshot as a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from statevar.checkpoints.formats import chunks, manifest, orbax_io
from statevar.checkpoints.formats.entries import Entry, brief
from statevar.checkpoints.formats.manifest import Manifest, Place
from statevar.checkpoints.formats.regions import bounded, full_region, raw_bytes
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.stores import atomic, remote
from statevar.checkpoints.stores.locations import MANIFEST, file_sizes, is_url, locate
from statevar.checkpoints.team import Team
from statevar.errors import CheckpointError

# Orbax spends about 2 ms on an array of any size, so small ones are joined into packs.
_SMALL_BYTES = 256 << 10
_PACK_BYTES = 4 << 20
# Packs are copies, so their total is bounded.
_MOST_PACKED_BYTES = 256 << 20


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
        with self._failures_explained(), contextlib.ExitStack() as staging:
            entries, team = self.snapshot.entries(), self.team
            self._check_agreement(entries)
            folder = locate(team.lead(lambda: str(self._stage(staging))))
            places, arrays = self._lay_out(entries)
            team.gather(lambda: self._write(folder, arrays, show_progress))
            team.lead(lambda: orbax_io.finalize(folder))
            sums = team.gather(lambda: self._checksums(folder, places, arrays))

            def commit() -> None:
                for path, (chunk, _) in sums[0].items():
                    found: dict[int, int] = {}  # each process has summed its own chunks
                    for of_process in sums:
                        found.update(of_process[path][1])
                    crc32 = tuple(found[number] for number in range(len(found)))
                    places[path] = places[path]._replace(chunk=tuple(chunk), crc32=crc32)
                files = manifest.describe_files(folder)
                record = Manifest(entries, places, files, self.metadata, self.metrics, self.step)
                before_commit()
                (folder / MANIFEST).write_bytes(manifest.encode(record))
                staging.close()

            team.lead(commit)

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # Orbax and TensorStore report I/O errors in many types
            if donated := [path for path, a in self.snapshot.arrays.items() if a.is_deleted()]:
                raise CheckpointError(
                    f"Cannot write {self.path}: the array of '{donated[0]}' was donated or deleted "
                    "before it was stored. Call the Checkpointer's wait() before donating it."
                ) from error
            raise CheckpointError(f"Cannot write {self.path}: {brief(error)}") from error

    def _stage(self, staging: contextlib.ExitStack) -> Path:
        if is_url(self.path):
            return staging.enter_context(remote.creating(self.path))
        folder = staging.enter_context(
            atomic.replacing(self.path, overwrite=self.overwrite, check_ours=manifest.check_ours)
        )
        folder.mkdir()
        return folder

    def _check_agreement(self, entries: dict[str, Entry]) -> None:
        """Only process 0 writes an array that is on no shared mesh, so all must hold the same."""
        if self.team.size == 1:
            return

        def fingerprints() -> dict[str, str]:
            prints = {}
            for path, array in self.snapshot.arrays.items():
                digest = hashlib.sha256(repr(entries[path]).encode())
                if array.is_fully_addressable:
                    digest.update(raw_bytes(np.asarray(array)).data)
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

    def _lay_out(self, entries: dict[str, Entry]) -> tuple[dict[str, Place], dict[str, Any]]:
        """Each entry's place, and the arrays for Orbax by name."""
        places, arrays = {}, {}
        packs: list[list[np.ndarray]] = []
        offset, room = 0, _MOST_PACKED_BYTES if self.pack else 0
        for path, array in self.snapshot.arrays.items():
            size = entries[path].nbytes
            if size == 0:
                places[path] = Place()
            elif size <= min(_SMALL_BYTES, room) and array.is_fully_replicated:
                if not packs or offset + size > _PACK_BYTES:
                    packs.append([])
                    offset = 0
                data = raw_bytes(np.asarray(array))
                packs[-1].append(data)
                places[path] = Place(
                    f"%pack{len(packs) - 1}", offset, None, (chunks.checksum(data),)
                )
                offset, room = offset + size, room - size
            else:
                name = _array_name(path)
                places[path], arrays[name] = Place(name), _storable(array)
        arrays |= {f"%pack{number}": np.concatenate(pack) for number, pack in enumerate(packs)}
        return places, arrays or {"%nothing": np.zeros(1, np.uint8)}  # Orbax needs an array

    def _write(self, folder: Path, arrays: dict[str, Any], show_progress: bool) -> None:
        if not is_url(folder) and not folder.is_dir():
            raise CheckpointError(
                f"Process {self.team.rank} cannot see {folder}, which process 0 made. "
                "Save to a file system that all processes share."
            )
        total = sum(array.nbytes for array in arrays.values())
        with bytes_bar(f"Saving {self.path.name}", total, show_progress) as bar:

            def tick() -> None:
                with contextlib.suppress(OSError):  # files come and go while they are counted
                    bar.update(min(total, sum(file_sizes(folder).values())) - bar.n)

            orbax_io.write(folder, arrays, None if bar.disable else tick)

    def _checksums(
        self, folder: Path, places: dict[str, Place], arrays: dict[str, Any]
    ) -> dict[str, tuple[tuple[int, ...], list[tuple[int, int]]]]:
        """By path, the chunk shape that Orbax chose and the checksums of this process's chunks."""
        stores, found = orbax_io.Stores(folder), {}
        for path, place in places.items():
            if place.array is None or place.offset is not None:
                continue
            array, sums = arrays[place.array], []
            chunk = chunks.chunk_shape(stores.open(place.array))
            for region, data in self._own_shards(array):
                for number, box in chunks.chunks_in(region, array.shape, chunk):
                    sums.append((number, chunks.checksum(chunks.overlap(data, region, box))))
            found[path] = chunk, sums
        return found

    def _own_shards(self, array: Any) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        if isinstance(array, jax.Array):
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    yield bounded(shard.index, array.shape), np.asarray(shard.data)
        elif self.team.rank == 0:
            yield full_region(array.shape), array


def _array_name(path: str) -> str:
    """The path itself, with those characters escaped that Orbax would read as part of a path."""
    return re.sub(r"[%/\\\x00-\x1f\ud800-\udfff]|^[.~]", lambda c: f"%{ord(c[0]):02X};", path)


def _storable(array: Any) -> Any:
    """As NumPy if one device holds it all, so that it is stored free of this machine's devices."""
    as_bytes = not orbax_io.can_store(array.dtype)
    if array.is_fully_replicated:
        return np.asarray(array).view(np.uint8) if as_bytes else np.asarray(array)
    if not as_bytes:
        return array
    shards = [np.asarray(shard.data).view(np.uint8) for shard in array.addressable_shards]
    shards = jax.device_put(shards, [shard.data.sharding for shard in array.addressable_shards])
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, shards, dtype=np.uint8
    )
