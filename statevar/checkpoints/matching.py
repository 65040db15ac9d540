"""Pairing what a file holds with a target's variables, before any variable is touched."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

import jax.numpy as jnp

from statevar import _jax
from statevar._util.dtypes import is_key, key_data_shape
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.rearranged import RaggedRowsError, Rearranged, index_positions
from statevar.checkpoints.renaming import Convert, Rename, near, target_paths
from statevar.errors import CheckpointError
from statevar.graph.filters import Filter, glob_matches, matches, matching
from statevar.graph.paths import Graph
from statevar.state.stored import cells_by_path, meaning_of, variable_of
from statevar.state.variable import Variable

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `sv.restore`."""

    only: Filter | None = None
    rename: Rename | None = None
    strict: bool = True
    cast: bool = False
    convert: Convert | None = None
    skip_mismatched: bool = False
    restack: bool = False

    def changes_values(self) -> bool:
        """Whether a save after this restore may lack some stored values, or lay them out anew."""
        return bool(self.only or self.cast or self.convert or self.restack or callable(self.rename))


@dataclasses.dataclass
class Match:
    """A cell and the entries that lead to it: several if it is tied and they are not."""

    cell: Cell
    entries: list[Entry]
    #: Whether a bare array is the value of a constrained variable, and not its raw one.
    is_in_own_terms: bool = False

    @property
    def wanted(self) -> _jax.Aval:
        return access.type_of(self.cell)

    def wrong_shapes(self) -> list[Entry]:
        return [e for e in self._entries() if not self._shape_fits(e)]

    def wrong_dtypes(self, cast: bool) -> list[Entry]:
        return [e for e in self._entries() if not _dtype_fits(e, self.wanted.dtype, cast)]

    def wrong_meanings(self) -> list[Entry]:
        return [e for e in self._entries() if not self._meaning_fits(e)]

    def is_value(self, entry: Entry) -> bool:
        """Whether the entry has the value of a constrained variable, where most have the raw one.

        So it is if the variable had no transform when it was saved.
        """
        variable = variable_of(self.cell)
        if not variable._form.constrains(self.wanted):
            return False
        if not entry.kinds:
            return self.is_in_own_terms
        settings = variable._form.settings(variable._cells.index(self.cell))
        return entry.meaning == settings and not entry.is_raw

    def _meaning_fits(self, entry: Entry) -> bool:
        """Other tools' files and bare arrays do not say, and are taken to suit the variable."""
        wanted = meaning_of(self.cell)
        if not entry.kinds:
            return not entry.meaning or f"{wanted},".startswith(f"{entry.meaning},")
        return entry.meaning == wanted or self.is_value(entry)

    def shape_for(self, entry: Entry) -> tuple[int, ...]:
        """The shape that the entry should have. A transform may change it."""
        form = variable_of(self.cell)._form
        return (form.presented_type(self.wanted) if self.is_value(entry) else self.wanted).shape

    def _shape_fits(self, entry: Entry) -> bool:
        stored, shape = entry.shape, self.shape_for(entry)
        free = access.typed(self.cell).layout.batch_axis
        fixed_axes = (axis for axis in range(len(shape)) if axis != free)
        return len(stored) == len(shape) and all(stored[axis] == shape[axis] for axis in fixed_axes)

    def _entries(self) -> list[Entry]:
        return [as_keys(entry, self.wanted.dtype) for entry in self.entries]


@dataclasses.dataclass
class Plan:
    """What a restore would do. All paths are the target's.

    Attributes:
        source: Where the entries of the matches are read from.
        missing: The variables that no entry leads to.
        unexpected: For each entry that leads to no variable, its path after renaming.
        unused_extras: Those of `Source.extras` that lead to no variable.
        mismatched: The variables that are left out for their shape.
    """

    source: Source
    matches: dict[str, Match]
    missing: dict[str, Cell]
    unexpected: dict[str, str]
    unused_extras: list[str]
    mismatched: list[str]


def plan(source: Source, graph: Graph, options: Options, own: Collection[Variable] = ()) -> Plan:
    """No array is read, unless `convert` must see it. `own` are in the model's own terms."""
    names = target_paths(source, options.rename)
    pairing = _Pairing(source, graph, options)
    pairing.pair_by_path(names)
    if options.restack:
        left = {stored: paths for stored, paths in names.items() if stored not in pairing.used}
        pairing.stack(left)
        pairing.unstack(left)

    result = Plan(pairing.view, {}, {}, {}, [], pairing.ragged)
    for path, cell in pairing.wanted.items():
        if pairing.found[path]:
            result.matches[path] = Match(
                cell, list(pairing.found[path].values()), variable_of(cell) in own
            )
        elif path not in pairing.ragged:
            result.missing[path] = cell
    for stored, paths in names.items():
        if not paths or stored in pairing.used:
            continue
        if _selects(options.only, source.entries[stored], paths):
            if stored in source.extras:
                result.unused_extras.append(stored)
            else:
                result.unexpected[stored] = paths[0]
    if options.skip_mismatched:
        _leave_out_wrong_shapes(result)
    return result


class _Pairing:
    """The entries that lead to each wanted variable. `names` are their paths after renaming."""

    def __init__(self, source: Source, graph: Graph, options: Options) -> None:
        self._source, self._options, self._cells = source, options, _Cells(graph)
        self.wanted = _wanted(graph, options.only)
        self._path_of = {cell: path for path, cell in self.wanted.items()}
        self.view = Rearranged(source, options.convert)
        #: Keyed by where each comes from, since a tie may lead one array here twice.
        self.found: dict[str, dict[object, Entry]] = collections.defaultdict(dict)
        self.used: set[str] = set()
        #: The variables whose stored layers differ in shape.
        self.ragged: list[str] = []

    def pair_by_path(self, names: dict[str, list[str]]) -> None:
        for stored, paths in names.items():
            for cell in filter(None, map(self._cells.at, paths)):
                self.used.add(stored)
                path = self._path_of.get(cell)
                if path is not None and stored not in self.found[path]:
                    self.found[path][stored] = self.view.whole(stored, path)

    def stack(self, names: dict[str, list[str]]) -> None:
        """Fill a target's `layers.w` from the entries `layers.0.w` and so on."""
        for cell, readings in _stored_layers(names, self._cells).items():
            path = self._path_of.get(cell)
            if path is None:
                self.used.update(*readings.values())
                continue
            rows = _only_reading(path, access.type_of(cell).shape, readings)
            self.used.update(rows)
            try:
                self.found[path][tuple(rows)] = self.view.stacked(rows, path)
            except RaggedRowsError:
                if not self._options.skip_mismatched:
                    raise
                self.ragged.append(path)

    def unstack(self, names: dict[str, list[str]]) -> None:
        """Fill a target's `layers.0.w` and so on from the entry `layers.w`."""
        for stored, paths in names.items():
            readings = self._cells.layers_at(paths[0]) if paths else {}
            if not readings:
                continue
            shape = self._source.entries[stored].shape
            if not any(cell in self._path_of for cells in readings.values() for cell in cells):
                self.used.add(stored)
                continue
            cells = _only_reading(stored, shape, readings)
            if shape[:1] == (len(cells),):
                self.used.add(stored)
                for index, path in enumerate(map(self._path_of.get, cells)):
                    if path is not None:
                        self.found[path][stored, index] = self.view.row(stored, index, path)
            elif self._options.strict:
                raise CheckpointError(
                    f"restack=True cannot cut '{stored}', of the shape {shape}, into the target's "
                    f"{len(cells)} layers: it must have a row for each. No variable was changed."
                )


def _wanted(graph: Graph, only: Filter | None) -> dict[str, Cell]:
    if only is None:
        return cells_by_path(graph.variables)
    wanted = matching(graph, [only])
    if not wanted:
        hint = near(only, graph.variables) if isinstance(only, str) else ""
        raise CheckpointError(
            f"only={only!r} selects no variable of the target{hint}. A glob must match the whole "
            "path, as 'encoder.*' does."
        )
    return cells_by_path(wanted)


class _Cells:
    """The arrays of a target, under all their paths."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        #: The arrays of structured variables, whose paths the graph does not know.
        self._labelled: dict[str, Cell] = {}
        for variable in graph.variables.values():
            if variable._form.structure is not None:
                for path in graph.paths_of(variable):
                    self._labelled |= {cell.path_below(path): cell for cell in variable._cells}

    def at(self, path: str) -> Cell | None:
        if path in self._labelled:
            return self._labelled[path]
        variable = self._graph.find(path)
        return None if variable is None or variable._cells[0].label else variable._cells[0]

    def layers_at(self, path: str) -> dict[str, list[Cell]]:
        """For `layers.w`, the arrays `layers.0.w` and so on, under the pattern `layers.*.w`."""
        parts, readings = path.split("."), {}
        for position in range(len(parts) + 1):
            rows: list[Cell] = []
            while cell := self.at(_with_part(parts, position, str(len(rows)))):
                rows.append(cell)
            if rows:
                readings[_with_part(parts, position, "*")] = rows
        return readings


def _with_part(parts: list[str], position: int, part: str) -> str:
    return ".".join([*parts[:position], part, *parts[position:]])


def _stored_layers(names: dict[str, list[str]], cells: _Cells) -> dict[Cell, dict[str, list[str]]]:
    """For a target's `layers.w`, the entries `layers.0.w` and so on, if none is left out."""
    groups: dict[tuple[str, int], dict[int, str]] = collections.defaultdict(dict)
    for stored, paths in names.items():
        for path in paths:
            for position, index, rest in index_positions(path):
                groups[rest, position][index] = stored
    readings: dict[Cell, dict[str, list[str]]] = collections.defaultdict(dict)
    for (path, position), rows in groups.items():
        cell = cells.at(path)
        if cell is not None and sorted(rows) == list(range(len(rows))):
            pattern = _with_part(path.split("."), position, "*")
            readings[cell][pattern] = [rows[i] for i in range(len(rows))]
    return readings


def _only_reading(path: str, shape: tuple[int, ...], readings: dict[str, list[T]]) -> list[T]:
    """The layers of the stack at `path`. In `grid.0.0`, either number could count them."""
    fitting = {tuple(rows): name for name, rows in readings.items() if shape[:1] == (len(rows),)}
    if len(fitting) > 1:
        patterns = " or ".join(f"'{pattern}'" for pattern in fitting.values())
        raise CheckpointError(
            f"restack=True cannot tell whether the rows of '{path}' are {patterns}. Give a rename "
            "function that leaves one way. No variable was changed."
        )
    return list(next(iter(fitting or readings.values())))


def _leave_out_wrong_shapes(found: Plan) -> None:
    """All arrays of a structured variable stay as they are if one does."""
    left_out = {match.cell.state for match in found.matches.values() if match.wrong_shapes()}
    for path, match in list(found.matches.items()):
        if match.cell.state in left_out:
            found.mismatched.append(path)
            del found.matches[path]


def _selects(given: Filter | None, entry: Entry, paths: list[str]) -> bool:
    """Whether a filter covers an entry with no variable, which a predicate cannot be asked."""

    def test(simple: object) -> bool | None:
        if isinstance(simple, type):
            return entry.is_of_class(simple)
        return glob_matches(simple, paths) if isinstance(simple, str) else None

    return given is None or bool(matches(given, test))


def as_keys(entry: Entry, dtype: Any) -> Entry:
    """Other tools store keys as their `uint32` data, which then suits a variable of typed keys."""
    if entry.dtype != "uint32" or entry.kinds or not is_key(dtype):
        return entry
    key_shape = key_data_shape(dtype)
    shape, tail = entry.shape[: -len(key_shape)], entry.shape[-len(key_shape) :]
    if tail != key_shape:
        return entry
    return dataclasses.replace(entry, shape=shape, key_shape=key_shape, dtype=str(dtype))


def _dtype_fits(entry: Entry, dtype: Any, cast: bool) -> bool:
    if not entry.is_numeric:
        return False
    if entry.is_key:
        return entry.dtype == str(dtype)
    stored = entry.data_dtype
    if stored == dtype:
        return True
    if is_key(dtype) or (stored.kind == "c" and dtype.kind != "c"):
        return False
    if stored.kind in "iu" and stored.itemsize == 8 and jnp.issubdtype(dtype, jnp.integer):
        return True  # other tools count in 64 bits; a value that does not fit is refused later
    kind = jnp.integer if stored.kind == "i" else jnp.inexact
    return cast or (entry.weak and jnp.issubdtype(dtype, kind))
