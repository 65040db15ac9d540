"""Changing the names and the layout of arrays on their way between a file and a target."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from statevar.checkpoints.formats.entries import Source
from statevar.errors import CheckpointError
from statevar.graph.paths import join

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]

Convert: TypeAlias = Callable[[str, Any], Any]


def target_paths(source: Source, rename: Rename | None) -> dict[str, list[str]]:
    """For each entry, its paths in the target's terms."""
    stored = {path: [path, *entry.aliases] for path, entry in source.entries.items()}
    if rename is None:
        return stored
    every_path = [path for paths in stored.values() for path in paths]
    if isinstance(rename, Mapping):
        table, rename = rename, by_prefix(rename)
        _refuse_unused(table, every_path)
    elif not callable(rename):
        raise TypeError(f"rename must be a dict of prefixes or a function, but got {rename!r}.")
    elif all(rename(path) == path for path in every_path):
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


def _refuse_unused(rename: Mapping[str, str], stored: list[str]) -> None:
    known = prefixes_of(stored)
    olds = [old.removesuffix(".") for old in rename]
    unused = [f"'{old}'{near(old, known)}" for old in olds if old not in known]
    if unused:
        raise CheckpointError(
            f"rename matches no stored path with {', '.join(unused)}. It maps stored prefixes, "
            f"which end at a dot, to the target's. Stored paths look like {stored[:3]}."
        )


def by_prefix(rename: Mapping[str, str]) -> Callable[[str], str]:
    """The function that replaces the longest of these prefixes that a path has."""
    if not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise TypeError(f"rename must map strings to strings, but got {dict(rename)}.")
    table = {old.removesuffix("."): new.removesuffix(".") for old, new in rename.items()}

    def renamed(path: str) -> str:
        old = next((prefix for prefix in prefixes(path) if prefix in table), None)
        if old is None:
            return path
        rest = path[len(old) + bool(old) :]
        return join(table[old], rest) if rest else table[old]

    return renamed


def prefixes(path: str) -> list[str]:
    """Longest first, from the path itself to the empty one."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def prefixes_of(paths: Iterable[str]) -> set[str]:
    return {prefix for path in paths for prefix in prefixes(path)}


def near(name: str, options: Iterable[str]) -> str:
    """A suggestion to put after a name that is none of the options."""
    options = list(options)
    nested = [o for o in options if o.endswith(f".{name}") or name.endswith(f".{o}")]
    close = nested or difflib.get_close_matches(name, options, n=1)
    return f" (did you mean '{close[0]}'?)" if close else ""


def converted(convert: Convert, path: str, array: np.ndarray) -> Any:
    try:
        result = convert(path, array)
    except Exception as error:
        error.add_note(f"convert was given '{path}', of the shape {array.shape}.")
        raise
    if result is None:
        raise TypeError(f"convert gave None for '{path}'. It must return every array.")
    return result
