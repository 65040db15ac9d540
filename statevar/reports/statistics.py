"""`stats`: a row of statistics for each variable of a live model or of a file."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar import _jax
from statevar._compat import pickled_as
from statevar._util.dtypes import is_key, key_impl_of, key_type
from statevar.cells import access
from statevar.cells.cell import Cell, Layout
from statevar.cells.convert import Placeholder
from statevar.checkpoints.formats.sources import Entry, Source, open_source, while_unchanged
from statevar.checkpoints.stores.folders import replace_file
from statevar.errors import StateError, TraceError
from statevar.graph.filters import (
    Filter,
    ask,
    check_filters,
    glob_matches,
    matches,
    select,
    warn_of_idle_filters,
)
from statevar.graph.paths import Graph, Target, natural_order
from statevar.reports.measures import MEASURES, measure
from statevar.reports.render import spreadsheets
from statevar.reports.render.tables import Report, Table, natural_bytes, size_text
from statevar.state.forms import PLAIN, unit_and_rawness
from statevar.state.random import RandomState
from statevar.state.stored import (
    cells_by_path,
    is_computed_from,
    is_empty,
    variable_of,
)
from statevar.state.variable import Parameter, TrainVar, Variable

Column = Callable[[str, np.ndarray], Any]

#: The columns that need no value read.
DESCRIPTION = ("name", "kind", "size", "dtype", "rank", "count", "bytes", "bytes_natural")
COLUMNS = (*DESCRIPTION, *MEASURES)


@pickled_as("statistics")
@dataclasses.dataclass(repr=False)
class Statistics(Report):
    """What `stats` found. It prints as a table.

    Attributes:
        columns: The keys of each row, in order.
        rows: A dict of plain Python values for each variable.
    """

    columns: tuple[str, ...]
    rows: list[dict[str, Any]]

    def to_xlsx(self, path: str | os.PathLike[str], worksheet: str = "sheet") -> None:
        """Write a workbook with a frozen header, a filter and data bars.

        NaN and complex values are text there, since Excel has no such numbers.

        Args:
            path: The file to write or replace.
            worksheet: The name of its sheet.
        """
        data = spreadsheets.workbook_bytes(self.columns, self.rows, worksheet)
        replace_file(path, data)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write UTF-8 CSV. Text that starts with `=`, `+`, `-` or `@` gets a leading apostrophe.

        Args:
            path: The file to write or replace.
        """
        replace_file(path, spreadsheets.csv_bytes(self.columns, self.rows))

    def table(self) -> Table:
        return Table.of(self.columns, self.rows)


def stats(
    target_or_path: Target | os.PathLike[str],
    *filters: Filter,
    columns: Mapping[str, Column] | Sequence[str | Column] | None = None,
) -> Statistics:
    """Statistics of each variable. NaNs and infinities are counted, and left out of the rest.

    The standard columns are `name`, `kind` (the variable's class), `size` (the shape as text),
    `dtype`, `rank`, `count`, `bytes`, `bytes_natural`, `mean_dense` (the mean absolute value),
    `mean`, `std`, `min`, `max`, `zeros` (as a fraction), `nans` and `infs`.

    Sums are in 64 bits, `std` divides by the count, and bools count as 0 and 1. Of complex values,
    `min` and `max` are magnitudes. Keys, empty arrays and abstract variables have None for their
    statistics. No array is read unless a column needs it. In a file, a class matches by its name,
    and a predicate gets an abstract variable.

    Args:
        target_or_path: A variable, a module or a container of them, or the path of anything that
            `restore` reads. A run's folder means its latest step. Files are read an array at a
            time, with no model code.
        *filters: As in `variables`.
        columns: A dict from a heading to `function(name, array)` adds columns. A list of standard
            headings and such functions gives those columns alone, after `name`.

    Returns:
        A report that prints as a table. It has the `rows` as dicts, and the methods `to_xlsx` and
        `to_csv`.

    Raises:
        CheckpointError: If the file is missing or damaged.

    Examples:
        >>> w = sv.TrainVar(jnp.array([0.0, 2.0, 4.0]))
        >>> sv.stats({"w": w}, columns=["mean", "max"]).rows
        [{'name': 'w', 'mean': 2.0, 'max': 4.0}]
    """
    check_filters(filters)
    names, functions = _chosen_columns(columns)

    def rows_of(items: Iterable[_Item]) -> list[dict[str, Any]]:
        return [_row(item, names, functions) for item in items]

    if isinstance(target_or_path, str | os.PathLike):
        path = target_or_path
        rows = while_unchanged(lambda: rows_of(_stored(open_source(path), filters)), path)
    else:
        rows = rows_of(_live(target_or_path, filters))
    return Statistics(names, [{name: row.get(name) for name in names} for row in rows])


class _Item(NamedTuple):
    description: dict[str, Any]
    #: None if there are no numbers to read.
    read: Callable[[], np.ndarray] | None


def _row(item: _Item, names: Sequence[str], functions: Mapping[str, Column]) -> dict[str, Any]:
    row, name = item.description, item.description["name"]
    wants_measures = not set(names).isdisjoint(MEASURES)
    if item.read is None or not (wants_measures or functions):
        return row
    array = item.read().view()
    array.flags.writeable = False
    if wants_measures:
        row |= measure(array)
    for heading, function in functions.items():
        try:
            value = function(name, array)
        except Exception as error:
            error.add_note(f"In the column {heading!r}, for {name!r} ({array.dtype}{array.shape}).")
            raise
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
        row[heading] = value.tolist() if is_array else value
    return row


def _chosen_columns(columns: Any) -> tuple[tuple[str, ...], dict[str, Column]]:
    if columns is None or isinstance(columns, Mapping):
        chosen = [*((name, name) for name in COLUMNS), *(columns or {}).items()]
    elif isinstance(columns, list | tuple):
        given = ["name", *(column for column in columns if column != "name")]
        chosen = [(getattr(column, "__name__", column), column) for column in given]
    else:
        raise TypeError(f"columns must be a dict of functions or a list, but got {columns!r}.")
    names = tuple(name for name, _ in chosen)
    for name, column in chosen:
        if not isinstance(name, str) or not (callable(column) or column == name in COLUMNS):
            raise ValueError(
                f"{column!r} is no column. Give one of {', '.join(COLUMNS)}, or a dict from a "
                "heading to a function of (name, array)."
            )
        if names.count(name) > 1 or (callable(column) and name in COLUMNS):
            raise ValueError(f"The heading {name!r} is taken. Give columns={{'other': function}}.")
    return names, {name: column for name, column in chosen if callable(column)}


def _description(
    name: str, kind: str | None, shape: Sequence[int], dtype: str, nbytes: int | None
) -> dict[str, Any]:
    natural = None if nbytes is None else natural_bytes(nbytes)
    values = name, kind, size_text(shape), dtype, len(shape), math.prod(shape), nbytes, natural
    return dict(zip(DESCRIPTION, values, strict=True))


def describe_entry(entry: Entry) -> dict[str, Any]:
    nbytes = entry.nbytes if entry.is_numeric else None
    unit, is_constrained = unit_and_rawness(entry.meaning)
    kind = _kind(entry.kind, unit, is_raw=is_constrained or entry.is_raw)
    return _description(entry.path, kind, entry.shape, entry.dtype, nbytes)


def _live(target: Any, filters: Sequence[Filter]) -> Iterator[_Item]:
    """A structured variable has a row for each of its arrays."""
    for path, cell in cells_by_path(select(Graph(target), filters)).items():
        variable, stored = variable_of(cell), access.type_of(cell)
        form = variable._form
        kind = _kind(type(variable).__name__, form.units[variable._cells.index(cell)])
        like = variable if form.structure is None else stored  # a transform may change the shape
        nbytes = stored.size * stored.dtype.itemsize
        description = _description(path, kind, like.shape, str(like.dtype), nbytes)
        has_numbers = not is_key(stored.dtype) and not is_empty(cell)
        yield _Item(
            description, functools.partial(_on_host, variable, cell) if has_numbers else None
        )


def _kind(class_name: str | None, unit: str, is_raw: bool = False) -> str | None:
    words = [class_name, f"in {unit}" if unit else "", "(raw)" if is_raw else ""]
    return " ".join(filter(None, words)) or None


def _on_host(variable: Variable, cell: Cell) -> np.ndarray:
    value = (
        variable.value if is_computed_from(cell) else variable._form.presented(access.read(cell))
    )
    if isinstance(value, _jax.Tracer):
        raise TraceError(f"sv.stats needs the value of {cell}. Call it outside transforms.")
    if not value.is_fully_addressable and not value.is_fully_replicated:
        raise StateError(
            f"Parts of {cell} are on other hosts. Save a checkpoint, and pass its path."
        )
    # JAX keeps the host copy that it makes of an array for as long as that array lives.
    is_on_host = [device.platform for device in value.devices()] == ["cpu"]
    return np.asarray(value if is_on_host or not value.is_fully_addressable else value.copy())


def _stored(source: Source, filters: Sequence[Filter]) -> Iterator[_Item]:
    tests = {path: functools.partial(_test, entry) for path, entry in source.entries.items()}
    for path in sorted(source.entries, key=natural_order):
        entry = source.entries[path]
        if all(matches(given, tests[path]) for given in filters):
            has_numbers = entry.is_numeric and not entry.is_key
            read = functools.partial(source.read, path) if has_numbers else None
            yield _Item(describe_entry(entry), read)
    warn_of_idle_filters(filters, tests)


def _test(entry: Entry, given: Any) -> bool:
    paths = entry.path, *entry.aliases
    if isinstance(given, str):
        return glob_matches(given, paths)
    if not isinstance(given, type):
        return entry.is_numeric and any(ask(given, path, _stand_in(entry)) for path in paths)
    answer = entry.is_of_class(given)
    if answer is None:
        reason = (
            "it records only variables' classes" if entry.kinds else "statevar did not write it"
        )
        raise StateError(
            f"This file does not say whether '{entry.path}' is a {given.__name__}, since "
            f"{reason}. Filter by a glob on the path instead."
        )
    return answer


def _stand_in(entry: Entry) -> Variable:
    """An abstract variable for predicates, of the nearest class that statevar itself defines."""
    known = (c for c in (TrainVar, Parameter, RandomState) if c.__name__ in entry.kinds)
    dtype = entry.data_dtype
    if impl := key_impl_of(entry.dtype):
        dtype = key_type(impl).dtype
    with jax.enable_x64(True):
        value = Placeholder(jax.ShapeDtypeStruct(entry.shape, dtype))
    value.reason = "a filter on a file sees only its path, class, shape and dtype"
    return next(known, Variable)._from_arrays(PLAIN, [value], [Layout()], None)
