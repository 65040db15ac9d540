"""Reading the arrays of a plan onto the devices where its variables live."""

from __future__ import annotations

import concurrent.futures
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.regions import Region, bounded, corners, full_region, raw_bytes
from statevar.checkpoints.matching import Match, as_keys
from statevar.checkpoints.progress import bytes_bar
from statevar.core import access
from statevar.core.frames import current_frame, peek
from statevar.core.variable import Variable, is_abstract
from statevar.errors import CheckpointError

_READERS = 4
# Small arrays are read and placed in batches, since a thread or a transfer for each costs more.
_BATCH_BYTES = 4 << 20


class _Load:
    """One variable's way from the file to its devices."""

    def __init__(self, path: str, match: Match) -> None:
        self.path, self.dtype = path, match.variable.dtype
        self.entries = [as_keys(entry, self.dtype) for entry in match.entries]
        self.entry, self.sharding = self.entries[0], _placement(match.variable)
        shape = self.entry.data_shape
        self.regions = [full_region(shape)]
        if self.sharding is not None:
            try:
                self.sharding.shard_shape(shape)
            except ValueError as error:
                raise CheckpointError(
                    f"The stored shape of '{path}', {self.entry.shape}, does not suit the "
                    f"variable's sharding: {error}"
                ) from None
            indices = self.sharding.addressable_devices_indices_map(shape).values()
            regions = (bounded(index, shape) for index in indices)
            self.regions = list({corners(region): region for region in regions}.values())

    def read(self, source: Source) -> list[np.ndarray]:
        """The parts of the value that this process's devices hold."""
        parts = self._read(source, self.entry)
        for other in self.entries[1:]:
            if other.shape != self.entry.shape or not all(
                np.array_equal(raw_bytes(a), raw_bytes(b))
                for a, b in zip(parts, self._read(source, other), strict=True)
            ):
                raise CheckpointError(
                    f"The stored '{self.entry.path}' and '{other.path}' differ, but both lead to "
                    f"the one variable '{self.path}'. Drop one with a rename function that returns "
                    "None for it. No variable was changed."
                )
        return parts

    def _read(self, source: Source, entry: Entry) -> list[np.ndarray]:
        parts = source.read_regions(entry.path, self.regions)
        return parts if entry.is_key else [_cast(part, self.dtype, self.path) for part in parts]

    def assemble(self, parts: list[np.ndarray]) -> jax.Array:
        shape = self.entry.data_shape
        found = {corners(region): part for region, part in zip(self.regions, parts, strict=True)}

        def part_at(index: Region | None) -> np.ndarray:
            return found[corners(bounded(index or (), shape))]

        return jax.make_array_from_callback(shape, self.sharding, part_at)


def load(source: Source, matches: dict[str, Match]) -> list[jax.Array]:
    """The new value of each variable, in order. No variable is touched."""
    loads = [_Load(path, match) for path, match in matches.items()]
    batches = list(_batches(loads))
    values: list[jax.Array] = []
    pool = concurrent.futures.ThreadPoolExecutor(_READERS)
    total = sum(one.entry.nbytes for one in loads)
    try:
        with bytes_bar(f"Restoring {source.path.name}", total) as bar:
            results = pool.map(lambda batch: [one.read(source) for one in batch], batches)
            for batch, parts in zip(batches, results, strict=True):
                values += _place(batch, parts)
                bar.update(sum(one.entry.nbytes for one in batch))
    finally:
        pool.shutdown(cancel_futures=True)
    return values


def _batches(loads: list[_Load]) -> Iterator[list[_Load]]:
    ends = itertools.accumulate(one.entry.nbytes for one in loads)
    for _, group in itertools.groupby(loads, lambda _: next(ends) // _BATCH_BYTES):
        yield list(group)


def _place(batch: list[_Load], parts: list[list[np.ndarray]]) -> Iterator[jax.Array]:
    rows = list(zip(batch, parts, strict=True))
    unplaced = iter(jax.device_put([part[0] for one, part in rows if one.sharding is None]))
    for one, part in rows:
        value = next(unplaced) if one.sharding is None else one.assemble(part)
        yield jax.random.wrap_key_data(value, dtype=one.dtype) if one.entry.is_key else value


def _placement(variable: Variable) -> Any:
    """The variable's sharding, or None if JAX is free to move it, as it must then remain."""
    sharding = variable._layout.sharding
    if sharding is not None:
        return sharding
    if is_abstract(variable):
        # `nnx.eval_shape` names the mesh of `jax.set_mesh` without its devices.
        planned = peek(variable._cell, current_frame()).value.sharding
        if not isinstance(planned, jax.NamedSharding):
            return None
        mesh = jax.sharding.get_mesh()
        fits = not mesh.empty and planned.mesh == mesh.abstract_mesh
        return jax.NamedSharding(mesh, planned.spec) if fits else None
    value = access.read(variable._cell)
    return value.sharding if value.committed else None


def _cast(array: np.ndarray, dtype: Any, path: str) -> np.ndarray:
    """Rounding is what a cast is for, but a value that leaves the dtype's range is an error."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        # ml_dtypes cannot convert between every pair of its types.
        wide = array.astype(np.float32) if array.dtype.kind == "V" else array
        result = wide.astype(dtype)
        if jnp.issubdtype(dtype, jnp.integer) and array.size:
            limits = jnp.iinfo(dtype)
            fits = limits.min - 1 < wide.min().item() and wide.max().item() < limits.max + 1
        else:
            is_finite = np.isfinite(wide)
            fits = dtype.kind == "b" or np.array_equal(is_finite, np.isfinite(result))
            if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):  # some of these clip
                fits = fits and not np.any(is_finite & (abs(wide) > float(jnp.finfo(dtype).max)))
    if not fits:
        raise CheckpointError(
            f"Cannot cast '{path}' from {array.dtype} to {dtype}: it has values outside that "
            "dtype's range. Give the variable a wider dtype. No variable was changed."
        )
    return result
