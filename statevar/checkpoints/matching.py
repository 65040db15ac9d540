"""Pairing what a file holds with a target's variables, before anything is read."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.in_memory import MappingSource
from statevar.core.cell import Cell
from statevar.core.dtypes import is_key, key_data_shape
from statevar.core.stored import array_variables, meaning_of, path_of_part, whole_of
from statevar.core.user_code import warn
from statevar.core.variable import Variable
from statevar.errors import CheckpointError
from statevar.graph.dropped import warn_of_dropped_members
from statevar.graph.filters import (
    Filter,
    glob_matches,
    matches,
    matching,
    tests_of,
    warn_of_idle_filters,
)
from statevar.graph.paths import Graph, Target, join

Rename: TypeAlias = "Mapping[str, str] | Callable[[str], str | None]"

Convert: TypeAlias = Callable[[str, Any], Any]

# Comparing names is slow, and after a few examples the pattern is plain.
_MOST_SUGGESTIONS = 20
_MOST_LISTED = 40


@dataclasses.dataclass
class Match:
    """A variable and the entries that lead to it: several if it is tied and they are not."""

    variable: Variable
    entries: list[Entry]


@dataclasses.dataclass
class Plan:
    matches: dict[str, Match]
    missing: list[str]
    unexpected: list[str]
    #: Where the entries of the matches are read from.
    source: Source


def plan(
    source: Source,
    target: Target,
    only: Filter | None,
    rename: Rename | None,
    strict: bool,
    cast: bool,
    convert: Convert | None = None,
) -> Plan:
    """What a restore would do. Raises one error that lists everything in its way."""
    graph = Graph(target)
    warn_of_dropped_members(target)
    wanted = graph.variables if only is None else matching(graph, [only])
    if only is not None and not wanted:
        hint = _near(only, graph.variables) if isinstance(only, str) else ""
        raise CheckpointError(
            f"only={only!r} selects no variable of the target{hint}. A glob must match the whole "
            "path, as 'encoder.*' does."
        )
    if only is not None:
        warn_of_idle_filters([only], tests_of(graph))
    wanted, parts = array_variables(wanted), _parts_by_path(graph)
    names = _renamed(source, rename)
    by_cell: dict[Cell, dict[str, Entry]] = {}
    unexpected = []
    for entry in source.entries.values():
        paths = names[entry.path]
        found = [cell for path in paths if (cell := parts.get(path) or _plain_cell(graph, path))]
        for cell in found:
            by_cell.setdefault(cell, {})[entry.path] = entry
        if paths and not found and (only is None or _selects(only, entry, paths)):
            if entry.path not in source.extras:
                unexpected.append(paths[0])
            elif strict:
                warn(f"{source.path} also holds the key '{entry.path}', which the target lacks.")
    pairs = {
        path: Match(variable, list(by_cell[variable._cell].values()))
        for path, variable in wanted.items()
        if variable._cell in by_cell
    }
    missing = [path for path in wanted if path not in pairs]
    if convert is not None:
        source, pairs = _converted(source, pairs, convert)
    result = Plan(pairs, missing, unexpected, source)
    _refuse_misfits(source, result, strict, cast)
    return result


def _parts_by_path(graph: Graph) -> dict[str, Cell]:
    """The arrays of constrained and structured variables, under all their paths."""
    parts: dict[str, Cell] = {}
    for variable in graph.variables.values():
        for path in graph.paths_of(variable) if variable._cell.form else ():
            parts |= {path_of_part(path, part): part for part in variable._cell.parts}
    return parts


def _plain_cell(graph: Graph, path: str) -> Cell | None:
    variable = graph.find(path)
    return None if variable is None or variable._cell.form else variable._cell


def _converted(
    source: Source, matches: dict[str, Match], convert: Convert
) -> tuple[Source, dict[str, Match]]:
    converted, found = MappingSource(source.path), {}
    for path, match in matches.items():
        entries = []
        for entry in match.entries:
            stored = source.read(entry.path)
            try:
                array = convert(path, stored)
            except Exception as error:
                error.add_note(f"convert was given '{path}', of the shape {stored.shape}.")
                raise
            if array is None:
                raise TypeError(f"convert gave None for '{path}'. It must return every array.")
            # One stored array may lead to several variables, each with a result of its own.
            name = f"{entry.path} (for {path})" if entry.path in converted.entries else entry.path
            is_reusable = isinstance(array, np.ndarray) and not np.may_share_memory(array, stored)
            converted.add(name, array.copy() if is_reusable else array)
            new = converted.entries[name]
            if (new.shape, new.dtype) == (stored.shape, stored.dtype.name):
                new = dataclasses.replace(entry, path=name)
            else:  # what its numbers mean has not changed
                known = {"kinds": entry.kinds, "is_raw": entry.is_raw, "meaning": entry.meaning}
                new = dataclasses.replace(new, **known)  # type: ignore[arg-type]
            converted.entries[name] = new
            entries.append(new)
        found[path] = Match(match.variable, entries)
    return converted, found


def _selects(given: Filter, entry: Entry, paths: list[str]) -> bool:
    """Whether a filter covers an entry with no variable, which a predicate cannot be asked."""

    def test(simple: object) -> bool | None:
        if isinstance(simple, type):
            return entry.is_of_class(simple)
        return glob_matches(simple, paths) if isinstance(simple, str) else None

    return bool(matches(given, test))


def _renamed(source: Source, rename: Rename | None) -> dict[str, list[str]]:
    """For each entry, its paths in the target's terms."""
    stored = {path: [path, *entry.aliases] for path, entry in source.entries.items()}
    if rename is None:
        return stored
    if isinstance(rename, Mapping):
        rename = _by_prefix(rename, [path for paths in stored.values() for path in paths])
    elif not callable(rename):
        raise TypeError(f"rename must be a dict of prefixes or a function, but got {rename!r}.")
    elif all(rename(path) == path for paths in stored.values() for path in paths):
        raise CheckpointError(
            f"The rename function changes no stored path. They look like {list(stored)[:3]}."
        )
    renamed = {}
    for path, paths in stored.items():
        new = [rename(old) for old in paths]
        if not all(name is None or isinstance(name, str) for name in new):
            raise TypeError(f"rename must return a string or None, but gave {new[0]!r}.")
        renamed[path] = [] if new[0] is None else [name for name in new if name is not None]
    return renamed


def _by_prefix(rename: Mapping[str, str], stored: list[str]) -> Callable[[str], str]:
    if not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise TypeError(f"rename must map strings to strings, but got {dict(rename)}.")
    table = {old.removesuffix("."): new.removesuffix(".") for old, new in rename.items()}
    known = {prefix for path in stored for prefix in _prefixes(path)}
    unused = [f"'{old}'{_near(old, known)}" for old in table if old not in known]
    if unused:
        raise CheckpointError(
            f"rename matches no stored path with {', '.join(unused)}. It maps stored prefixes, "
            f"which end at a dot, to the target's. Stored paths look like {stored[:3]}."
        )

    def renamed(path: str) -> str:
        old = next((prefix for prefix in _prefixes(path) if prefix in table), None)
        if old is None:
            return path
        rest = path[len(old) + bool(old) :]
        return join(table[old], rest) if rest else table[old]

    return renamed


def _prefixes(path: str) -> list[str]:
    """Longest first, from the path itself to the empty one."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _near(name: str, options: Iterable[str]) -> str:
    options = list(options)
    nested = [o for o in options if o.endswith(f".{name}") or name.endswith(f".{o}")]
    close = nested or difflib.get_close_matches(name, options, n=1)
    return f" (did you mean '{close[0]}'?)" if close else ""


def _refuse_misfits(source: Source, found: Plan, strict: bool, cast: bool) -> None:
    missing = []
    for i, path in enumerate(found.missing if strict else ()):
        missing.append(path + _near(path, found.unexpected) if i < _MOST_SUGGESTIONS else path)
    shapes, dtypes, meanings = [], [], []
    for path, match in found.matches.items():
        variable = match.variable
        for entry in match.entries:
            entry = as_keys(entry, variable.dtype)
            if not _shape_fits(entry.shape, variable):
                shapes.append(f"{path}: stored {entry.shape}, target {variable.shape}")
            if not _dtype_fits(entry, variable.dtype, cast):
                dtypes.append(f"{path}: stored {entry.dtype}, target {variable.dtype}")
            if not _meaning_fits(entry, variable):
                stored, wanted = entry.meaning or "plain", meaning_of(variable) or "plain"
                meanings.append(f"{path}: stored {stored}; target {wanted}")
    sections = {
        "Missing from the checkpoint (see rename=, only= and strict=False)": missing,
        "Unexpected in the checkpoint (see rename=, only= and strict=False)": (
            found.unexpected if strict else []
        ),
        "Wrong shape (only a batch axis may differ; see convert= and only=)": shapes,
        "Wrong dtype (cast=True converts numbers, but not complex ones to real)": dtypes,
        "Another unit, transform or structure (convert sv.load_arrays, and restore that)": meanings,
    }
    lines = []
    for title, problems in sections.items():
        rest = [f"and {len(problems) - _MOST_LISTED:,} more"] * (len(problems) > _MOST_LISTED)
        lines += ["\n  ".join([f"{title}:", *problems[:_MOST_LISTED], *rest])] if problems else []
    if lines:
        head = f"{source.path} does not fit the target, so no variable was changed."
        raise CheckpointError("\n".join([head + _rename_advice(found), *lines]))


def _rename_advice(found: Plan) -> str:
    """The change of a prefix that pairs the most paths, if it pairs half of them."""
    if not found.missing or not found.unexpected:
        return ""
    missing, first = set(found.missing), found.unexpected[0]
    candidates = []
    for old in reversed(_prefixes(first)[1:]):
        rest = first[len(old) + bool(old) :]
        ending = (path for path in found.missing if f".{path}".endswith(f".{rest}"))
        candidates += [
            (old, path[: -len(rest)].removesuffix(".")) for path in itertools.islice(ending, 5)
        ]

    def count(candidate: tuple[str, str]) -> int:
        renamed = _by_prefix(dict([candidate]), [first])
        return sum(renamed(path) in missing for path in found.unexpected)

    best = max(candidates, key=count, default=None)
    if best is None or 2 * count(best) < min(len(missing), len(found.unexpected)):
        return ""
    return f" Did you mean rename={dict([best])}? That pairs {count(best):,} more of the paths."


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
