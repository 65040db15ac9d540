"""What was added, removed and changed between two files."""

from __future__ import annotations

import dataclasses
from typing import Any

from statevar.checkpoints.formats.sources import Entry, Source
from statevar.graph.paths import natural_order
from statevar.reports.measures import measure_change
from statevar.reports.render.tables import Report, Table, size_text
from statevar.reports.statistics import describe_entry

_AMOUNTS = ("differing", "max_abs", "mean_abs", "relative")


@dataclasses.dataclass(repr=False)
class Differences(Report):
    """Records of the arrays that differ, and the names of those that do not."""

    added: list[dict[str, Any]]
    removed: list[dict[str, Any]]
    changed: list[dict[str, Any]]
    unchanged: list[str]

    @property
    def totals(self) -> str:
        return ", ".join(f"{len(found):,} {what}" for what, found in vars(self).items())

    def table(self) -> Table:
        rows = []
        for change in ("added", "removed", "changed"):
            rows += [
                dict.fromkeys(_AMOUNTS) | row | {"change": change} for row in getattr(self, change)
            ]
        for row in rows:
            for name in ("kind", "size", "dtype"):
                if row[name] and row.get(f"old_{name}") not in (None, row[name]):
                    row[name] = f"{row[f'old_{name}']} -> {row[name]}"
        return Table.of(("change", "name", "kind", "size", "dtype", *_AMOUNTS), rows, self.totals)


def compare(old: Source, new: Source) -> Differences:
    """Compare by path, holding one array of each side at a time."""
    found = Differences([], [], [], [])
    for path in sorted(old.entries | new.entries, key=natural_order):
        if path not in old.entries:
            found.added.append(describe_entry(new.entries[path]))
        elif path not in new.entries:
            found.removed.append(describe_entry(old.entries[path]))
        else:
            a, b = old.entries[path], new.entries[path]
            amounts: dict[str, Any] = dict.fromkeys(_AMOUNTS)
            if _are_comparable(a, b):
                amounts = measure_change(old.read(path), new.read(path))
                if a.is_key:  # how far apart two keys are means nothing
                    amounts = dict.fromkeys(_AMOUNTS) | {"differing": amounts["differing"]}
            is_same_kind = _kind(a) == _kind(b) or None in (a.kind, b.kind)
            if amounts["differing"] == 0 and a.dtype == b.dtype and is_same_kind:
                found.unchanged.append(path)
            else:
                before = {
                    "kind": _kind(b),
                    "old_kind": _kind(a),
                    "old_size": size_text(a.shape),
                    "old_dtype": a.dtype,
                }
                found.changed.append(describe_entry(b) | before | amounts)
    return found


def _kind(entry: Entry) -> str | None:
    """The class, with any unit or transform."""
    return f"{entry.kind} ({entry.meaning})" if entry.meaning else entry.kind


def _are_comparable(a: Entry, b: Entry) -> bool:
    """Arrays that hold no numbers on both sides count, so that reading them says what is wrong."""
    return a.data_shape == b.data_shape and (a.is_key, a.is_numeric) == (b.is_key, b.is_numeric)
