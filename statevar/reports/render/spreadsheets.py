"""Records as a workbook, as CSV or as JSON. Text stays text, and numbers stay numbers."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import xlsxwriter

from statevar.reports.render.tables import cell_text

Records = Sequence[Mapping[str, Any]]

_BAR_COLOURS = {"bytes": "#638EC6", "mean_dense": "#63C384", "rank": "#FFB628"}
_NUMBER_FORMATS = {"count": "#,##0", "bytes": "#,##0", "zeros": "0.0%"}
_MOST_ROWS, _MOST_COLUMNS, _LONGEST_TEXT = 1_048_576, 16_384, 32_767


def workbook_bytes(names: Sequence[str], records: Records, worksheet: str) -> bytes:
    check_worksheet_name(worksheet)
    if len(records) >= _MOST_ROWS or len(names) > _MOST_COLUMNS:
        raise ValueError(f"A worksheet cannot hold {len(records):,} rows. Filter them, or use CSV.")
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as book:
        sheet, bold = book.add_worksheet(worksheet), book.add_format({"bold": True, "bottom": 1})
        for column, name in enumerate(names):
            values = [record[name] for record in records]
            style = book.add_format({"num_format": _NUMBER_FORMATS.get(name, "General")})
            _write_cell(sheet, 0, column, name, bold)
            for row, value in enumerate(values, start=1):
                _write_cell(sheet, row, column, value, style)
            longest = max(len(name) + 2, 10, *(len(cell_text(value)) for value in values))
            sheet.set_column(column, column, min(longest + 2, 80))
            if name in _BAR_COLOURS and records:
                bar = {"type": "data_bar", "bar_color": _BAR_COLOURS[name]}
                sheet.conditional_format(1, column, len(records), column, bar)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(records), len(names) - 1)
    return buffer.getvalue()


def check_worksheet_name(name: str) -> None:
    is_valid = isinstance(name, str) and re.fullmatch(r"(?!')[^][:*?/\\]{1,31}(?<!')", name)
    if not is_valid or not name.isprintable():
        raise ValueError(
            f"{name!r} cannot name a worksheet. Use 1 to 31 characters, none of [ ] : * ? / \\, "
            "and no apostrophe at either end."
        )


def _write_cell(sheet: Any, row: int, column: int, value: Any, style: Any) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float) and math.isfinite(value):
        sheet.write_number(row, column, value, style)
    elif value is not None:  # NaN too: an error value would switch off the column's data bars
        text = _as_text(value).encode(errors="backslashreplace").decode()[:_LONGEST_TEXT]
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter would copy this into the file as XML. Runs of rich text are escaped.
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text, style)


def _as_text(value: Any) -> str:
    return str(value).strip("()") if isinstance(value, complex) else str(value)


def csv_bytes(names: Sequence[str], records: Records) -> bytes:
    def field(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, complex):
            return f"({_as_text(value)})"
        # Quotes do not stop a spreadsheet from running a formula. An apostrophe does.
        return f"'{value}" if re.match(r"[\t\r]|\s*[-=+@]", str(value)) else str(value)

    buffer = io.StringIO()
    rows = [names, *([record[name] for name in names] for record in records)]
    csv.writer(buffer).writerows(map(field, row) for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def json_text(data: Any) -> str:
    """Strict JSON: what it has no number for (NaN, infinities, complex values) becomes a string."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(data), indent=2, default=_as_text, allow_nan=False)
