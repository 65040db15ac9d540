"""The `statevar` command: look into checkpoints with no model code."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import statevar
from statevar.checkpoints.formats.sources import (
    DamagedError,
    list_steps,
    open_source,
    while_unchanged,
)
from statevar.errors import CheckpointError, StateError
from statevar.graph.paths import natural_order
from statevar.reports.differences import compare
from statevar.reports.render.spreadsheets import check_worksheet_name, json_text
from statevar.reports.render.tables import Table, natural_bytes, print_escaped, printable
from statevar.reports.statistics import describe_entry, stats

OK, FOUND, FAILED = 0, 1, 2

_PATH_HELP = "a checkpoint (statevar's or Orbax's), a run's folder, or another file of weights"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        status = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.traceback:
            raise
        is_explained = isinstance(error, StateError | OSError | ValueError)
        _complain(str(error) if is_explained else f"{type(error).__name__}: {error}")
        return FAILED
    return status


def _complain(message: str) -> None:
    print(f"statevar: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def _say(line: str) -> None:
    print_escaped(printable(line))


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _show(options: argparse.Namespace) -> int:
    source = while_unchanged(lambda: open_source(options.path), options.path)
    entries = [source.entries[path] for path in sorted(source.entries, key=natural_order)]
    rows: list[Any] = [
        describe_entry(e) | {"shape": e.shape, "aliases": e.aliases} for e in entries
    ]
    count, nbytes = (sum(row[name] or 0 for row in rows) for name in ("count", "bytes"))
    about: dict[str, Any] = {
        "path": str(source.path),
        "format": source.format,
        "steps": list(list_steps(options.path)),
        "step": source.step,
        "metrics": source.metrics,
        "metadata": source.metadata,
    }
    about |= {"unread": source.unread} if source.unread else {}
    if options.json:
        print(json_text(about | {"variables": rows, "count": count, "bytes": nbytes}))
        return OK
    for name, value in (about | {"steps": ", ".join(map(str, about["steps"]))}).items():
        if value or value == 0:
            _say(f"{name + ':':<10}{value}")
    print()
    ties = [f"{e.path} is also {', '.join(e.aliases)}" for e in entries if e.aliases and e.kinds]
    totals = f"{_some(len(rows), 'variable')}, {_some(count, 'value')}, {natural_bytes(nbytes)}"
    Table.of(("name", "kind", "size", "dtype", "count", "bytes"), rows, totals, *ties).show()
    return OK


def _stats(options: argparse.Namespace) -> int:
    suffix = None if options.output is None else Path(options.output).suffix.lower()
    if suffix not in (None, ".xlsx", ".csv"):
        raise ValueError(f"-o needs a name that ends in .xlsx or .csv, but got {options.output}.")
    if options.worksheet is not None and suffix != ".xlsx":
        raise ValueError("--worksheet names the sheet of a workbook. Add -o FILE.xlsx.")
    worksheet = "sheet" if options.worksheet is None else options.worksheet
    check_worksheet_name(worksheet)
    found = stats(options.path, *([tuple(options.only)] if options.only else []))
    if options.only and not found.rows:
        raise ValueError(f"No variable matches {' or '.join(options.only)}. See `statevar show`.")
    if suffix == ".xlsx":
        found.to_xlsx(options.output, worksheet)
    elif suffix == ".csv":
        found.to_csv(options.output)
    if options.json:
        print(json_text(found.rows))
    elif suffix:
        _say(f"Wrote {_some(len(found.rows), 'row')} to {options.output}")
    else:
        found.table().show()
    return OK


def _diff(options: argparse.Namespace) -> int:
    paths = options.a, options.b
    found = while_unchanged(lambda: compare(*map(open_source, paths)), *paths)
    differs = found.added or found.removed or found.changed
    if options.json:
        print(json_text(vars(found)))
    elif differs:
        found.table().show()
    else:
        _say(f"No differences in {_some(len(found.unchanged), 'variable')}")
    return FOUND if differs else OK


def _verify(options: argparse.Namespace) -> int:
    results: list[dict[str, Any]] = []
    while not results:  # every step may have been pruned before its turn
        steps = list_steps(options.path)
        results = [] if steps else [_verified(options.path)]
        for step, folder in steps.items():
            try:
                result = _verified(folder)
            except CheckpointError:
                if step in list_steps(options.path):
                    raise
            else:
                results += [result] if result["ok"] or step in list_steps(options.path) else []
    is_sound = all(result["ok"] for result in results)
    if options.json:
        print(json_text({"ok": is_sound, "checkpoints": results}))
    for result in () if options.json else results:
        if result["ok"]:
            how = "checksums match" if result["checksums"] else "readable; it has no checksums"
            _say(f"ok       {result['path']}: {_some(result['variables'], 'variable')}, {how}")
            if "unread" in result:
                _say(f"         not read, since they are no arrays: {', '.join(result['unread'])}")
        else:
            _say(f"DAMAGED  {result['path']}")
            for problem in result["problems"]:
                _say(f"         {problem}")
    return OK if is_sound else FOUND


def _verified(path: Any) -> dict[str, Any]:
    result: dict[str, Any] = {"path": str(path), "variables": None, "checksums": None}
    problems: list[str] = []

    def verify() -> None:
        problems.clear()
        source = open_source(path)
        result.update(variables=len(source.entries), checksums=source.has_checksums)
        result.update({"unread": source.unread} if source.unread else {})
        problems.extend(source.verify())
        if problems:
            raise DamagedError(problems[0])

    try:
        while_unchanged(verify, path)
    except DamagedError as error:
        problems = problems or [str(error)]
    return result | {"ok": not problems, "problems": problems}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message}. See `{self.prog} --help`.")
        raise SystemExit(FAILED)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="statevar",
        description="Look into checkpoints, with no model code.",
        epilog="Exit status: 0 if all is well, 1 if diff finds a difference or verify finds "
        "damage, 2 on an error.",
    )
    parser.add_argument("--version", action="version", version=f"statevar {statevar.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., int], summary: str, details: str, *paths: str) -> Any:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        sub = commands.add_parser(run.__name__[1:], help=summary, description=description)
        for path in paths:
            sub.add_argument(path, metavar=path.upper(), help=_PATH_HELP)
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        sub.set_defaults(run=run)
        return sub

    latest = "A run's folder means its latest step."
    command(_show, "list the steps and variables", f"No array is read. {latest}", "path")
    sub = command(
        _stats,
        "give the statistics of each variable",
        f"NaNs and infinities are counted, and left out of the other columns. {latest}",
        "path",
    )
    sub.add_argument("-o", "--output", metavar="FILE", help="write a .xlsx or .csv file")
    sub.add_argument("--worksheet", metavar="NAME", help="the workbook's sheet (default: sheet)")
    sub.add_argument(
        "--only", metavar="GLOB", action="append", help="only paths that match; may be repeated"
    )
    command(
        _diff,
        "say what was added, removed and changed from A to B, and by how much",
        f"{latest} The exit status is 0 if they are the same, 1 if they differ, 2 on an error.",
        "a",
        "b",
    )
    command(
        _verify,
        "read everything and check the checksums",
        "Every step of a run is checked. The exit status is 0 if all is sound, 1 if anything is "
        "damaged, 2 on an error.",
        "path",
    )
    return parser
