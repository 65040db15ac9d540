"""The only module that uses Orbax, and TensorStore, in whose format Orbax keeps arrays."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import logging
import math
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from statevar.checkpoints.stores.locations import ORBAX_METADATA, is_url

#: Put in Orbax's metadata, so that a checkpoint that lost its manifest is not taken for Orbax's.
MARK = "statevar"

CHUNK_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 1 << 20

_log_lock = threading.Lock()


@contextlib.contextmanager
def _logging_untouched() -> Iterator[None]:
    """Orbax logs through absl, which calls `logging.basicConfig` if the root has no handler."""
    stand_in = logging.NullHandler()
    with _log_lock:
        handlers = logging.root.handlers
        if all(isinstance(handler, _StandIn) for handler in handlers):
            stand_in = _StandIn()
            logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


class _StandIn(logging.NullHandler):
    """The first of these passes records on to where they would go with no handler at all."""

    def handle(self, record: logging.LogRecord) -> bool:
        fallback = logging.lastResort
        if fallback and logging.root.handlers[:1] == [self] and record.levelno >= fallback.level:
            fallback.handle(record)
        return True


@functools.cache
def orbax() -> Any:
    with _logging_untouched():
        import orbax.checkpoint

    return orbax.checkpoint


def _call(work: Callable[[], Any], tick: Callable[[], None] | None = None) -> Any:
    """Run `work` in a thread of its own, since Orbax replaces the event loop of the one it uses."""
    with _logging_untouched(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while tick and concurrent.futures.wait([future], timeout=0.25).not_done:
            tick()
        return future.result()


def _handler() -> Any:
    ocp = orbax()
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
        # Each shard is written whole by one process, which can therefore checksum it.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False)),
    )
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)


def write(folder: Path, arrays: dict[str, Any], tick: Callable[[], None] | None) -> None:
    """Write this process's shards, and from process 0 the NumPy arrays. `finalize` joins them."""
    from etils import epath

    ocp = orbax()
    options = {name: ocp.SaveArgs(chunk_byte_size=_chunk_bytes(a)) for name, a in arrays.items()}
    args = ocp.args.PyTreeSave(arrays, save_args=options, custom_metadata={MARK: 1})

    def work() -> None:
        for future in asyncio.run(_handler().async_save(epath.Path(folder), args=args)):
            future.result()

    _call(work, tick)


def finalize(folder: Path) -> None:
    from etils import epath

    with contextlib.ExitStack() as cleanup:
        alias = folder
        # Orbax reads the path as a glob pattern here, finds nothing, and carries on.
        if not is_url(folder) and any(mark in str(folder) for mark in "[*?"):
            alias = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
            alias.symlink_to(folder)
        _call(lambda: _handler().finalize(epath.Path(alias)))
    (folder / "commit_success.txt").write_text("Committed by statevar.\n")  # Orbax looks for it


def _chunk_bytes(array: Any) -> int | None:
    """A chunk size that Orbax can meet without cutting the array into crumbs.

    Orbax shrinks the longest axis, sharded ones first, to its next divisor until the chunk is
    small enough. An axis of prime length drops to 1, so stop before such a step.
    """
    shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
    chunk, size = list(shape), math.prod(shape) * array.dtype.itemsize
    while size > CHUNK_BYTES:
        sharded = [i for i, n in enumerate(shape) if n != array.shape[i] and chunk[i] > 1]
        axis = max(sharded or range(len(chunk)), key=chunk.__getitem__)
        length, smaller = chunk[axis], _next_divisor(shape[axis], chunk[axis])
        if size // length * smaller < _LEAST_CHUNK_BYTES:
            break
        chunk[axis], size = smaller, size // length * smaller
    return size if size >= _LEAST_CHUNK_BYTES else None


def _next_divisor(number: int, below: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return max(d for d in (*small, *(number // d for d in small)) if d < below)


@functools.cache
def can_store(dtype: np.dtype[Any]) -> bool:
    """Whether Orbax takes this dtype. The others have one byte an element."""
    return dtype.kind in "biuc" or dtype.name in (
        *("float16", "float32", "float64", "bfloat16", "int4"),
        *("float8_e4m3fn", "float8_e5m2"),
    )


def leaf_metadata(folder: Path) -> Any:
    """The tree of a checkpoint that Orbax wrote, with a description for each leaf."""
    from etils import epath

    ocp = orbax()
    return _call(lambda: ocp.PyTreeCheckpointHandler().metadata(epath.Path(folder)).tree)


def settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / ORBAX_METADATA).read_bytes())


def read_into(array: np.ndarray, store: Any) -> Any:
    """Start to fill `array`, and return the future."""
    return ts.array(array.view(store.dtype.numpy_dtype), copy=False, write=True).write(store).commit


class Stores:
    """Opens the arrays of one checkpoint, for reads of single chunks that need no other process."""

    def __init__(self, folder: Path, zarr3: bool = False, ocdbt: bool = True) -> None:
        base = f"{folder}/" if is_url(folder) else {"driver": "file", "path": f"{folder}/"}
        self._root = ts.KvStore.Spec({"driver": "ocdbt", "base": base} if ocdbt else base)
        self._driver = "zarr3" if zarr3 else "zarr"
        # The cache is for the index of the arrays, which each `open` would otherwise read again.
        self._context = ts.Context({"cache_pool#index": {"total_bytes_limit": 16 << 20}})
        if ocdbt:
            self._root = ts.KvStore.Spec(self._root.to_json() | {"cache_pool": "cache_pool#index"})

    def open(self, name: str) -> Any:
        spec = {"driver": self._driver, "kvstore": (self._root / f"{name}/").to_json()}
        spec["fill_missing_data_reads"] = False  # a lost chunk must not read as zeros
        return ts.open(spec, open=True, read=True, context=self._context).result()
