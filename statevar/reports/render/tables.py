"""Tables as text and as HTML. Whatever a cell holds is shown as it is, never as markup."""

from __future__ import annotations

import dataclasses
import html
import sys
from collections.abc import Collection, Sequence
from typing import Any

import humanize
import rich.cells
import rich.console
import rich.text

from statevar._compat import pickled_as


def printable(text: str) -> str:
    """`text` with escapes such as `\\x1b` for what a terminal would obey or XML would refuse."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_escaped(text: str) -> None:
    """`print`, with escapes for what the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def natural_bytes(count: int) -> str:
    return humanize.naturalsize(count, binary=True)


def size_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def cell_text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float | complex):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


@pickled_as("table")
@dataclasses.dataclass
class Table:
    """Rows of text under a header.

    Attributes:
        numeric: The columns that are aligned to the right.
        footer: Lines below the table.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[int] = ()
    footer: Sequence[str] = ()

    @classmethod
    def of(cls, names: Sequence[str], records: Sequence[Any], *footer: str) -> Table:
        """A table with a column for each of the `names`, which are keys of the records."""
        numeric = [
            i
            for i, name in enumerate(names)
            if not any(isinstance(record[name], str) for record in records)
        ]
        rows = [[cell_text(record[name]) for name in names] for record in records]
        return cls(names, rows, numeric, footer)

    def text(self, widths: Sequence[int] | None = None, styled: bool = False) -> str:
        """Cells that exceed their `widths` fold onto more lines. Nothing is cut off."""
        header, *rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        if widths is None:
            columns = zip(header, *rows, strict=True)
            widths = [max(map(rich.cells.cell_len, column)) + _GAP for column in columns]
            widths[-1] -= _GAP
        lines = [
            *(_BOLD.format(line) if styled else line for line in self._lines(header, widths)),
            "=" * sum(widths),
            *(line for row in rows for line in self._lines(row, widths)),
        ]
        if self.footer:
            lines += ["=" * sum(widths), *map(printable, self.footer)]
        return "\n".join(lines)

    def _lines(self, row: Sequence[str], widths: Sequence[int]) -> list[str]:
        rooms = [*(width - _GAP for width in widths[:-1]), widths[-1]]
        cells = [_folded(cell, room) for cell, room in zip(row, rooms, strict=True)]
        lines = []
        for n in range(max(map(len, cells))):
            parts = []
            for i, (cell, room) in enumerate(zip(cells, rooms, strict=True)):
                part = cell[n] if n < len(cell) else ""
                fill = " " * (room - rich.cells.cell_len(part))
                parts.append(fill + part if i in self.numeric else part + fill)
            lines.append((" " * _GAP).join(parts).rstrip())
        return lines

    def html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if i in self.numeric else "left"};'
                f'white-space:pre-wrap">{html.escape(printable(cell))}</{tag}>'
                for i, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(line("td", row) for row in self.rows)
        footer = "<br>".join(html.escape(printable(text)) for text in self.footer)
        head = line("th", self.header)
        return f"<table><thead>{head}</thead>\n<tbody>{body}</tbody></table>\n<p>{footer}</p>"

    def show(self, widths: Sequence[int] | None = None) -> None:
        """HTML in a notebook, a bold header on a terminal, and plain text anywhere else."""
        console = rich.console.Console()
        if console.is_jupyter and hasattr(sys.stdout, "parent_header"):  # and not redirected
            bundle = {"text/html": self.html(), "text/plain": self.text(widths)}
            sys.modules["IPython.display"].display(bundle, raw=True)
        else:
            styled = sys.stdout.isatty() and not console.no_color and not console.is_dumb_terminal
            print_escaped(self.text(widths, styled))


_GAP = 2
_BOLD = "\x1b[1m{}\x1b[0m"


def _folded(cell: str, room: int) -> list[str]:
    if rich.cells.cell_len(cell) <= room:
        return [cell]
    lines = rich.text.Text(cell).wrap(rich.console.Console(), room, overflow="fold")
    return [line.plain.rstrip() for line in lines]


class Report:
    """Something that shows itself as a table, in a terminal and in a notebook."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()
