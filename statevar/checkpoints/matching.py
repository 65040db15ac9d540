"""Pairing what a file holds with a target's variables, before any variable is touched."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import jax.numpy as jnp

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.rearranged import Rearranged, index_positions
from statevar.checkpoints.renaming import Convert, Rename, near, target_paths
from statevar.core.cell import Cell
from statevar.core.dtypes import is_key, key_data_shape
from statevar.core.stored import array_variables, meaning_of, path_of_part, whole_of
from statevar.core.variable import Variable
from statevar.errors import CheckpointError
from statevar.graph.filters import Filter, glob_matches, matches, matching
from statevar.graph.paths import Graph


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


@dataclasses.dataclass
class Match:
    """A variable and the entries that lead to it: several if it is tied and they are not."""

    variable: Variable
    entries: list[Entry]

    def wrong_shapes(self) -> list[Entry]:
        return [e for e in self._entries() if not _shape_fits(e.shape, self.variable)]

    def wrong_dtypes(self, cast: bool) -> list[Entry]:
        return [e for e in self._entries() if not _dtype_fits(e, self.variable.dtype, cast)]

    def wrong_meanings(self) -> list[Entry]:
        return [e for e in self._entries() if not _meaning_fits(e, self.variable)]

    def _entries(self) -> list[Entry]:
        return [as_keys(entry, self.variable.dtype) for entry in self.entries]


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
    missing: dict[str, Variable]
    unexpected: dict[str, str]
    unused_extras: list[str]
    mismatched: list[str]


def plan(source: Source, graph: Graph, options: Options) -> Plan:
    """No array is read, unless `convert` must see it."""
    wanted, cells = _wanted(graph, options.only), _Cells(graph)
    names = target_paths(source, options.rename)
    view = Rearranged(source, options.convert)
    path_of = {variable._cell: path for path, variable in wanted.items()}
    found: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
    used: set[str] = set()

    def lead(entries: list[str], cell: Cell, make: Any) -> None:
        used.update(entries)
        if cell in path_of and entries[0] not in found[path_of[cell]]:
            found[path_of[cell]][entries[0]] = make(path_of[cell])

    for stored, paths in names.items():
        for cell in filter(None, map(cells.at, paths)):
            lead([stored], cell, lambda path, stored=stored: view.whole(stored, path))
    if options.restack:
        left = {stored: paths for stored, paths in names.items() if stored not in used}
        for cell, rows in _stacks(left, cells).items():
            lead(rows, cell, lambda path, rows=rows: view.stacked(rows, path))
        for stored, (path, *_) in left.items():
            for index, cell in enumerate(cells.rows_of(path, source.entries[stored])):
                lead([stored], cell, lambda p, s=stored, i=index: view.row(s, i, p))

    pairs = {p: Match(v, list(found[p].values())) for p, v in wanted.items() if found.get(p)}
    missing = {path: variable for path, variable in wanted.items() if path not in pairs}
    result = Plan(view, pairs, missing, {}, [], [])
    for stored, paths in names.items():
        if paths and stored not in used and _selects(options.only, source.entries[stored], paths):
            if stored in source.extras:
                result.unused_extras.append(stored)
            else:
                result.unexpected[stored] = paths[0]
    if options.skip_mismatched:
        _leave_out_wrong_shapes(result)
    return result


def _wanted(graph: Graph, only: Filter | None) -> dict[str, Variable]:
    if only is None:
        return array_variables(graph.variables)
    wanted = matching(graph, [only])
    if not wanted:
        hint = near(only, graph.variables) if isinstance(only, str) else ""
        raise CheckpointError(
            f"only={only!r} selects no variable of the target{hint}. A glob must match the whole "
            "path, as 'encoder.*' does."
        )
    return array_variables(wanted)


class _Cells:
    """The arrays of a target, under all their paths."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parts: dict[str, Cell] = {}
        for variable in graph.variables.values():
            if variable._cell.form:
                for path in graph.paths_of(variable):
                    self._parts |= {path_of_part(path, p): p for p in variable._cell.parts}

    def at(self, path: str) -> Cell | None:
        if path in self._parts:
            return self._parts[path]
        variable = self._graph.find(path)
        return None if variable is None or variable._cell.form else variable._cell

    def rows_of(self, path: str, stacked: Entry) -> list[Cell]:
        """For `layers.w`, the arrays `layers.0.w` and so on, if there is one for each row."""
        parts = path.split(".")
        for position in range(len(parts) + 1):
            rows: list[Cell] = []
            while cell := self.at(".".join([*parts[:position], str(len(rows)), *parts[position:]])):
                rows.append(cell)
            if rows and stacked.shape[:1] == (len(rows),):
                return rows
        return []


def _stacks(names: dict[str, list[str]], cells: _Cells) -> dict[Cell, list[str]]:
    """For a target's `layers.w`, the entries `layers.0.w` and so on, if none is left out."""
    groups: dict[tuple[str, int], dict[int, str]] = collections.defaultdict(dict)
    for stored, paths in names.items():
        for path in paths:
            for position, index, rest in index_positions(path):
                groups[rest, position][index] = stored
    stacks: dict[Cell, list[str]] = {}
    for (path, _), rows in groups.items():
        cell = cells.at(path)
        if cell is None or sorted(rows) != list(range(len(rows))):
            continue
        if cell in stacks and stacks[cell] != [rows[i] for i in range(len(rows))]:
            raise CheckpointError(
                f"restack=True could fill '{path}' with the rows from '{stacks[cell][0]}' on, or "
                f"with those from '{rows[0]}' on. Give a rename function that leaves one way."
            )
        stacks[cell] = [rows[i] for i in range(len(rows))]
    return stacks


def _leave_out_wrong_shapes(found: Plan) -> None:
    """All arrays of a structured variable stay as they are if one does."""
    wholes = {id(whole_of(m.variable)) for m in found.matches.values() if m.wrong_shapes()}
    for path, match in list(found.matches.items()):
        if id(whole_of(match.variable)) in wholes:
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


def is_constrained_value(entry: Entry, variable: Variable) -> bool:
    """Whether a plain variable was saved, and has been given a transform since."""
    form = whole_of(variable)._cell.form
    was_plain = bool(entry.kinds) and not entry.meaning and not entry.is_raw
    return was_plain and form is not None and form.structure is None


def _meaning_fits(entry: Entry, variable: Variable) -> bool:
    """Other tools' files and bare arrays do not say, and are taken to have what is stored."""
    wanted = meaning_of(variable)
    if not entry.kinds:
        return not entry.meaning or f"{wanted},".startswith(f"{entry.meaning},")
    return entry.meaning == wanted or is_constrained_value(entry, variable)


def _shape_fits(stored: tuple[int, ...], variable: Variable) -> bool:
    shape, free = variable.shape, variable.batch_axis
    fixed_axes = (axis for axis in range(len(shape)) if axis != free)
    return len(stored) == len(shape) and all(stored[axis] == shape[axis] for axis in fixed_axes)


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
