"""Writing and reading arrays with Orbax. No other module has it do either."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import glob
import math
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from statevar.checkpoints.host_arrays import HostArray, batches
from statevar.checkpoints.regions import (
    Region,
    adoptable,
    bounded,
    chunk_count,
    chunks_in,
    full_region,
    gathered,
    overlap,
    shape_of,
)
from statevar.checkpoints.routes.absl_logs import logging_untouched
from statevar.checkpoints.routes.direct_writer import index_subfolder
from statevar.checkpoints.routes.interface import (
    MARK,
    SMALL_FILE_BYTES,
    Check,
    Files,
    Reader,
    StoredArray,
    Writer,
    described,
    side_files,
    stored_dtype,
)
from statevar.checkpoints.stores.files import file_names
from statevar.checkpoints.stores.locations import ORBAX_METADATA, STEP_METADATA

T = TypeVar("T")

CHUNK_BYTES = 8 << 20
#: A chunk that is not in one piece must be copied to be written, which is worth it only above this.
_UNCUT_BYTES = 64 << 20
_BATCH_BYTES = 64 << 20
#: Each chunk that is being read takes a buffer, which the allocator then keeps.
_READS_AT_ONCE = 8
_LEAST_CHUNK_BYTES = 1 << 20


@functools.cache
def orbax() -> Any:
    """The module `orbax.checkpoint`, which takes a second to import."""
    with logging_untouched():
        import orbax.checkpoint

    return orbax.checkpoint


def _path(folder: Path) -> Any:
    from etils import epath  # Orbax's own type of path

    return epath.Path(folder)


def _in_own_thread(work: Callable[[], T], interrupted: threading.Event | None = None) -> T:
    """Orbax replaces the event loop of the thread that calls it, and a notebook's is running."""

    def run() -> T:
        # The caller's `jax.enable_x64` does not reach this thread, and nothing may be narrowed.
        with jax.enable_x64(True):
            return work()

    with logging_untouched(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        finally:
            if interrupted is not None:
                interrupted.set()


def _awaited(coroutine: Callable[[], Coroutine[Any, Any, T]]) -> T:
    def run() -> T:
        # `asyncio.run` goes through a global set of tasks, which other threads may be changing.
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(coroutine())

    return _in_own_thread(run)


class OrbaxWriter(Writer):
    def write(self, arrays: Mapping[str, HostArray], report: Callable[[int], object]) -> Files:
        ocp, interrupted = orbax(), threading.Event()
        folder = self.site.folder() / self.home
        folder.mkdir(exist_ok=True)
        args = ocp.args.PyTreeSave(
            dict(arrays),
            save_args={name: ocp.SaveArgs(**_chunking(array)) for name, array in arrays.items()},
            ocdbt_target_data_file_size=0,  # or it would cut chunks further to fit its files
            custom_metadata={MARK: 1},
        )
        _in_own_thread(
            lambda: _tree_handler(report, interrupted).save(_path(folder), args=args), interrupted
        )
        return {}

    def finish(
        self, arrays: Mapping[str, HostArray], written: Files
    ) -> tuple[Files, dict[str, tuple[int, ...]]]:
        top = self.site.folder()
        folder = top / self.home
        with _without_wildcards(folder) as alias:
            _in_own_thread(lambda: _tree_handler().finalize(_path(alias)))
        chunks = {found.name: found.chunk for found in OrbaxReader(folder).find_all(list(arrays))}
        if self.home:
            index_subfolder(top, self.home)
            (top / ORBAX_METADATA).write_bytes((folder / ORBAX_METADATA).read_bytes())
        for name, data in side_files(arrays, chunks).items():
            for file in {top / name, folder / name}:
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(data)
        # The folder of an `OrbaxItem` may have this file, which Orbax goes on to change.
        names = [name for name in file_names(top) if name != STEP_METADATA]
        return {name: _described_file(top / name) for name in names}, chunks


def _described_file(file: Path) -> tuple[int, int | None]:
    size = file.stat().st_size
    return described(file.read_bytes()) if size <= SMALL_FILE_BYTES else (size, None)


@contextlib.contextmanager
def _without_wildcards(folder: Path) -> Iterator[Path]:
    """Orbax's `finalize` reads the path as a glob pattern, would find nothing, and carry on."""
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "checkpoint").symlink_to(folder)
        yield Path(scratch, "checkpoint")


def _tree_handler(
    report: Callable[[int], object] = int, interrupted: threading.Event | None = None
) -> Any:
    """Orbax's handler of trees, for a dict of `HostArray`s."""
    handlers = orbax().type_handlers
    # Each shard is written whole by one process, which can therefore checksum it.
    for_shards = handlers.ArrayHandler(use_replica_parallel=False, enable_write_sharding_file=False)
    registry = handlers.create_type_handler_registry(
        (HostArray, _host_array_handler()(for_shards, report, interrupted)),
        (jax.Array, for_shards),
    )
    return orbax().PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)


@functools.cache
def _host_array_handler() -> type:
    class HostArrayHandler(orbax().type_handlers.NumpyHandler):  # type: ignore[misc]
        """Gives Orbax's own handlers a few arrays at a time.

        That bounds the memory of their copies, and leaves moments for progress and for Ctrl-C.
        """

        def __init__(self, for_shards: Any, report: Any, interrupted: threading.Event) -> None:
            super().__init__(deepcopy_host_arrays=False)
            self._for_shards, self._report, self._interrupted = for_shards, report, interrupted

        async def serialize(self, values: Any, infos: Any, args: Any) -> list[Any]:
            rows = [row for row in zip(values, infos, args, strict=True) if row[0].own_parts()]
            for batch in batches(rows, lambda row: row[0].own_bytes, _BATCH_BYTES):
                if self._interrupted.is_set():
                    raise InterruptedError
                await self._write(super(), [row for row in batch if not row[0].is_spread])
                await self._write(self._for_shards, [row for row in batch if row[0].is_spread])
                self._report(sum(row[0].own_bytes for row in batch))
            return []

        async def _write(self, handler: Any, rows: list[Any]) -> None:
            if rows:
                arrays, infos, args = zip(*rows, strict=True)
                for future in await handler.serialize([*map(_for_orbax, arrays)], infos, args):
                    future.result()

    return HostArrayHandler


def _for_orbax(array: HostArray) -> np.ndarray | jax.Array:
    """Orbax has process 0 write a NumPy array, and each process its own shards of a `jax.Array`."""
    dtype = stored_dtype(array.dtype)
    if not array.is_spread:
        return np.asarray(array.joined(), order="C").view(dtype)  # or Orbax would copy it twice
    shard_shape = array.parts[0].data.shape
    sharding = _one_device_per_tile(array.shape, shard_shape, array.writers)
    shards = []
    for device, index in sharding.addressable_devices_indices_map(array.shape).items():
        data = array.block(bounded(index or (), array.shape)).view(dtype)
        alone = jax.sharding.Mesh(np.array([device]), ("device",))
        on_host = jax.NamedSharding(alone, jax.P(), memory_kind=sharding.memory_kind)
        shards.append(jax.device_put(data, on_host))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _one_device_per_tile(
    shape: tuple[int, ...], tile: tuple[int, ...], devices: Sequence[Any]
) -> jax.NamedSharding:
    """A sharding in host memory that gives these devices a tile each, in C order."""
    grid = [length // step for length, step in zip(shape, tile, strict=True)]
    axes = tuple(f"axis_{number}" for number in range(len(shape)))
    mesh = jax.sharding.Mesh(np.array(devices).reshape(grid), axes)
    return jax.NamedSharding(mesh, jax.P(*axes), memory_kind="pinned_host")


def _chunking(array: HostArray) -> dict[str, Any]:
    """Options with which Orbax cuts a large array into chunks, but not into crumbs."""
    block = array.parts[0].data.shape if array.is_spread else array.shape
    size = math.prod(block) * array.dtype.itemsize
    if size <= CHUNK_BYTES:
        return {}
    if _LEAST_CHUNK_BYTES <= size // block[0] <= _UNCUT_BYTES:
        return {"shard_axes": (0,)}  # as for stacked layers; these chunks need no copy
    # Orbax shrinks the longest axis, sharded ones first, to its next divisor until the chunk is
    # small enough. An axis of prime length would drop to 1, so stop before such a step.
    chunk = list(block)
    while size > CHUNK_BYTES:
        sharded = [i for i, n in enumerate(block) if n != array.shape[i] and chunk[i] > 1]
        axis = max(sharded or range(len(chunk)), key=chunk.__getitem__)
        length, smaller = chunk[axis], _next_divisor(block[axis], chunk[axis])
        is_in_one_piece = math.prod(chunk[:axis]) == 1
        is_worth_it = is_in_one_piece or size > _UNCUT_BYTES
        if not is_worth_it or size // length * smaller < _LEAST_CHUNK_BYTES:
            break
        chunk[axis], size = smaller, size // length * smaller
    return {"chunk_byte_size": size}


def _next_divisor(number: int, below: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return max(d for d in (*small, *(number // d for d in small)) if d < below)


class OrbaxReader(Reader):
    def __init__(self, folder: Path, is_ocdbt: bool = True, is_zarr3: bool = False) -> None:
        self._handlers = orbax().type_handlers
        self._info = functools.partial(
            self._handlers.ParamInfo,
            parent_dir=_path(folder),
            is_ocdbt_checkpoint=is_ocdbt,
            use_zarr3=is_zarr3,
            ts_context=self._handlers.get_ts_context(file_io_concurrency_limit=_READS_AT_ONCE),
            raise_array_data_missing_error=True,  # a lost chunk must not read as zeros
        )

    def find(self, name: str) -> StoredArray:
        return self.find_all([name])[0]

    def find_all(self, names: list[str]) -> list[StoredArray]:
        infos = [self._info(name=name) for name in names]
        arrays = []
        for found in _awaited(lambda: self._handlers.NumpyHandler().metadata(infos)):
            chunk = tuple(found.storage.chunk_shape or ())
            arrays.append(StoredArray(found.name, tuple(found.shape), np.dtype(found.dtype), chunk))
        return arrays

    def read(
        self, array: StoredArray, regions: Sequence[Region], check: Check | None = None
    ) -> list[np.ndarray]:
        blocks = self._read_blocks(array, regions)
        if check is not None:
            for region, data in blocks:
                for number, box in chunks_in(region, array.shape, array.chunk):
                    check(number, overlap(data, region, box))
        parts = [gathered(region, blocks) for region in regions]
        # JAX copies a large one later, when the buffers of this read have been freed.
        return [adoptable(part) if part.nbytes <= _BATCH_BYTES else part for part in parts]

    def _read_blocks(
        self, array: StoredArray, regions: Sequence[Region]
    ) -> list[tuple[Region, np.ndarray]]:
        """Blocks of whole chunks that cover the regions. Only a whole chunk can be checked."""
        info, sharding = self._info(name=array.name), _sharding_to_read(array, regions)
        if sharding is None:
            (whole,) = _awaited(lambda: self._handlers.NumpyHandler().deserialize([info]))
            return [(full_region(array.shape), whole)]
        args = self._handlers.ArrayRestoreArgs(sharding=sharding)
        try:
            (tiles,) = _awaited(lambda: self._handlers.ArrayHandler().deserialize([info], [args]))
        except Exception as error:  # Orbax wraps TensorStore's error, whose code says what it means
            raise error.__cause__ or error from None
        return [
            (bounded(shard.index, array.shape), np.array(shard.data))
            for shard in tiles.addressable_shards
        ]


def _sharding_to_read(array: StoredArray, regions: Sequence[Region]) -> jax.NamedSharding | None:
    """One that gives this process the chunks of its regions, or None if it needs them all.

    Orbax reads part of an array only as the shards of a sharding. The regions are shards too, but
    may end within a chunk, so the array is tiled with the least shape that both divide.
    """
    if jax.process_count() == 1 or 0 in array.shape:
        return None
    tile = []
    for length, *steps in zip(array.shape, shape_of(regions[0]), array.chunk, strict=True):
        tile.append(length if length % math.lcm(*steps) else math.lcm(*steps))
    needed = {number for region in regions for number, _ in chunks_in(region, array.shape, tile)}
    count = chunk_count(array.shape, tile)
    if len(needed) == count:
        return None
    ours = iter(jax.local_devices())
    theirs = (device for device in jax.devices() if device.process_index != jax.process_index())
    devices = [next(ours if number in needed else theirs) for number in range(count)]
    return _one_device_per_tile(array.shape, tuple(tile), devices)
