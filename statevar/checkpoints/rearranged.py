"""A file's arrays as a target wants them: converted, stacked, or cut into rows."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.in_memory import MappingSource
from statevar.checkpoints.regions import Region, aligned_array, full_region, shape_of, view
from statevar.checkpoints.renaming import Convert, converted
from statevar.errors import CheckpointError

_Read: TypeAlias = Callable[[Sequence[Region]], list[np.ndarray]]


class RaggedRowsError(CheckpointError):
    """The layers that are to fill one stack differ in shape."""


def index_positions(path: str) -> Iterator[tuple[int, int, str]]:
    """For each part of a path that is a number: its position, the number, and the other parts."""
    parts = path.split(".")
    for position, part in enumerate(parts):
        if part.isascii() and part.isdigit() and part == str(int(part)):
            yield position, int(part), ".".join(parts[:position] + parts[position + 1 :])


class Rearranged(Source):
    """Its methods add an entry for a target's path. `convert` always sees one layer's array."""

    def __init__(self, source: Source, convert: Convert | None) -> None:
        super().__init__(source.path)
        self._source, self._convert = source, convert
        self._readers: dict[str, _Read] = {}
        self._converted = MappingSource(source.path)
        #: The stacks that are being cut into rows, as a chunk may hold many of them.
        self._stacks: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        return self._readers[path](regions)

    def whole(self, stored: str, path: str) -> Entry:
        entry = self._source.entries[stored]
        return self._add(entry, lambda regions: self._source.read_regions(stored, regions), path)

    def row(self, stored: str, index: int, path: str) -> Entry:
        def read(regions: Sequence[Region]) -> list[np.ndarray]:
            with self._lock:
                if stored not in self._stacks:
                    self._stacks[stored] = self._source.read(stored)
                stack = self._stacks[stored]
                if index == len(stack) - 1:
                    del self._stacks[stored]
            return [view(stack[index, ...], region).copy() for region in regions]

        entry = self._source.entries[stored]
        row = dataclasses.replace(entry, path=f"{stored}[{index}]", shape=entry.shape[1:])
        return self._add(row, read, path)

    def stacked(self, stored: list[str], path: str) -> Entry:
        rows = [self.whole(name, path) for name in stored]
        first = rows[0]
        for row in rows:
            if (row.shape, row.dtype, row.meaning) != (first.shape, first.dtype, first.meaning):
                error = CheckpointError if row.shape == first.shape else RaggedRowsError
                raise error(
                    f"restack=True cannot fill '{path}': {_type_of(first)}, but {_type_of(row)}. "
                    "Make them alike with convert=. No variable was changed."
                )

        def read(regions: Sequence[Region]) -> list[np.ndarray]:
            stacks = [aligned_array(shape_of(region), first.data_dtype) for region in regions]
            for index, row in enumerate(rows):
                users = [i for i, r in enumerate(regions) if r[0].start <= index < r[0].stop]
                if users:
                    parts = self.read_regions(row.path, [regions[i][1:] for i in users])
                    for i, part in zip(users, parts, strict=True):
                        stacks[i][index - regions[i][0].start] = part
            return stacks

        name = f"{stored[0]} to {stored[-1]}"
        stack = dataclasses.replace(first, path=name, shape=(len(rows), *first.shape))
        return self._register(stack, read)

    def _add(self, entry: Entry, read: _Read, path: str) -> Entry:
        if self._convert is None:
            return self._register(entry, read)
        (stored,) = read([full_region(entry.data_shape)])
        array = converted(self._convert, path, stored)
        if isinstance(array, np.ndarray) and not np.may_share_memory(array, stored):
            array = array.copy()  # `convert` may fill the same buffer again
        # One stored array may lead to several variables, each with a result of its own.
        name = f"{entry.path} (for {path})" if entry.path in self.entries else entry.path
        self._converted.add(name, array)
        new = self._converted.entries[name]
        if (new.shape, new.dtype) == (stored.shape, stored.dtype.name):
            new = dataclasses.replace(entry, path=name)
        else:  # what its numbers mean has not changed
            new = dataclasses.replace(
                new, kinds=entry.kinds, is_raw=entry.is_raw, meaning=entry.meaning
            )
        return self._register(new, lambda regions: self._converted.read_regions(name, regions))

    def _register(self, entry: Entry, read: _Read) -> Entry:
        self.entries[entry.path], self._readers[entry.path] = entry, read
        return entry


def _type_of(entry: Entry) -> str:
    return f"'{entry.path}' is {entry.dtype}{list(entry.shape)} {entry.meaning}".rstrip()
