"""Reading the arrays of a plan, and putting them into its variables one after another."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar._util.signals import Uninterrupted
from statevar.cells import access
from statevar.cells.cell import Cell, buffer_lock
from statevar.cells.convert import Placeholder
from statevar.cells.frames import current_frame, peek
from statevar.checkpoints.background import in_threads
from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.host_arrays import HostArray, Part, as_dtype, batches
from statevar.checkpoints.matching import Match, as_keys
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.regions import bounded, corners, full_region, raw_bytes
from statevar.errors import CheckpointError
from statevar.state.stored import (
    is_computed_from,
    is_empty,
    stored_form,
    variable_of,
)

_READERS = 4
# Small arrays are read and placed in batches, since a thread or a transfer for each costs more.
_BATCH_BYTES = 4 << 20
_LEAST_BATCH_BYTES = 64 << 10


class Load:
    """One variable's way from the file to its devices."""

    def __init__(self, path: str, match: Match) -> None:
        self.path, self.cell, self.dtype = path, match.cell, match.wanted.dtype
        self.array: HostArray | None = None
        self.entries = [as_keys(entry, self.dtype) for entry in match.entries]
        self.entry, self.sharding = self.entries[0], _placement(match.cell)
        self.is_value = match.is_value(self.entry)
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

    def read(self, source: Source) -> None:
        """Fetch the parts of the value that this process's devices hold."""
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
        found = [Part(region, data, True) for region, data in zip(self.regions, parts, strict=True)]
        self.array = HostArray(self.entry.data_shape, parts[0].dtype, found)

    def _read(self, source: Source, entry: Entry) -> list[np.ndarray]:
        parts = source.read_regions(entry.path, self.regions)
        return parts if entry.is_key else [_cast(part, self.dtype, self.path) for part in parts]

    def to_store(self, value: jax.Array) -> jax.Array:
        """Safetensors files, and checkpoints with no `is_raw`, have what `.value` gave."""
        variable = variable_of(self.cell)
        is_presented = self.entry.kind == type(variable).__name__ and not self.entry.is_raw
        is_presented = is_presented and is_computed_from(self.cell)
        if self.is_value:
            return variable._raw_for(self.cell, value)
        return stored_form(variable, value) if is_presented else value


def read_all(source: Source, matches: dict[str, Match]) -> list[Load]:
    """Read and check every value. They stay in host memory, and no variable is touched."""
    loads = [Load(path, match) for path, match in matches.items()]

    def read(batch: list[Load]) -> int:
        for one in batch:
            one.read(source)
        return sum(one.entry.nbytes for one in batch)

    total = sum(one.entry.nbytes for one in loads)
    with bytes_bar(f"Restoring {Path(source.path).name}", total) as bar:
        for size in in_threads(read, _batches(loads, _BATCH_BYTES), _READERS):
            bar.update(size)
    return loads


def assign_all(loads: list[Load]) -> None:
    """Swap each new value for the old one, which waits on the host in case a later swap fails."""
    largest = max((one.entry.nbytes for one in loads), default=0)
    undoing: list[tuple[Load, HostArray | Placeholder]] = []
    with Uninterrupted(), buffer_lock:
        try:
            for are_values in (False, True):  # a transform may have variables among the others
                group = [one for one in loads if one.is_value == are_values]
                for batch in _batches(group, min(_BATCH_BYTES, max(largest, _LEAST_BATCH_BYTES))):
                    _swap(batch, undoing)
        except Exception:
            for one, old in undoing:
                value = old if isinstance(old, Placeholder) else old.placed(one.sharding, one.dtype)
                access.write_all([one.cell], [value], check=False)
            raise


def _swap(batch: list[Load], undoing: list[tuple[Load, HostArray | Placeholder]]) -> None:
    olds = [_old_value(one.cell) for one in batch]
    # Waiting lets a failure show now, and the old arrays go before the next new ones come.
    values = jax.block_until_ready(list(_placed(batch)))
    access.write_all([one.cell for one in batch], values)
    undoing += zip(batch, olds, strict=True)


def _old_value(cell: Cell) -> HostArray | Placeholder:
    if is_empty(cell):
        return peek(cell, current_frame()).value
    value = access.look(cell)
    try:
        return HostArray.of(value, copy=True)
    except RuntimeError:  # it was deleted, or is the result of a step that failed
        return Placeholder(jax.ShapeDtypeStruct(value.shape, value.dtype), "its array was lost")


def _batches(loads: list[Load], most_bytes: int) -> list[list[Load]]:
    return batches(loads, lambda one: one.entry.nbytes, most_bytes)


def _placed(batch: list[Load]) -> Iterator[jax.Array]:
    arrays: list[Any] = [one.array for one in batch]
    free = [
        array.joined() for one, array in zip(batch, arrays, strict=True) if one.sharding is None
    ]
    unplaced = iter(jax.device_put(free))
    for one, array in zip(batch, arrays, strict=True):
        one.array = None  # on an accelerator, this frees its host memory
        if one.sharding is None:
            yield one.to_store(as_dtype(next(unplaced), one.dtype))
        else:
            yield one.to_store(array.placed(one.sharding, one.dtype))


def _placement(cell: Cell) -> Any:
    """The variable's sharding, or None if JAX is free to move it, as it must then remain."""
    sharding = access.typed(cell).layout.sharding
    if sharding is not None:
        return sharding
    if is_empty(cell):
        # `nnx.eval_shape` names the mesh of `jax.set_mesh` without its devices.
        planned = peek(cell, current_frame()).value.sharding
        if not isinstance(planned, jax.NamedSharding):
            return planned
        mesh = jax.sharding.get_mesh()
        fits = not mesh.empty and planned.mesh == mesh.abstract_mesh
        return planned.update(mesh=mesh) if fits else None
    value = access.read_stored(cell)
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
