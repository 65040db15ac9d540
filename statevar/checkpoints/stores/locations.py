"""Paths as people give them, and the names of the steps in a run's folder."""

from __future__ import annotations

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from statevar.errors import CheckpointError

PathLike: TypeAlias = "str | os.PathLike[str]"

MANIFEST = "statevar.json"
ORBAX_METADATA = "_METADATA"
#: At a URL, marks a folder as statevar's from before the first write until after the last.
UNFINISHED = "statevar.unfinished"

WORK_SUFFIX = ".statevar-work"

_STEP_NAME = re.compile(rf"\.?step_([0-9]+)(?:{WORK_SUFFIX})?")


def locate(path: PathLike) -> Path:
    """An absolute path with no links in it or, for a URL, an `etils.epath.Path`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument must be a path, but got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise CheckpointError("The path is empty. For the current folder, write '.'.")
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://").removeprefix("localhost"))
    elif is_url(text):
        from etils import epath

        remote: Any = epath.Path(text)
        return remote
    try:
        local = Path(text).expanduser().resolve()
    except (ValueError, RuntimeError) as error:  # a null byte, an unknown user, a loop of links
        raise CheckpointError(f"Cannot use the path {text!r}: {error}") from error
    if re.search(r"[\ud800-\udfff]|\.__lock(/|$)", str(local)):  # TensorStore cannot open these
        raise CheckpointError(
            f"Cannot use the path {str(local)!r}: names must be UTF-8 and not end in '.__lock'."
        )
    if "\\" in str(local):  # TensorStore would turn it into a slash, and use another folder
        raise CheckpointError(f"The path {local} has a backslash in it. Separate folders with '/'.")
    return local


def is_url(path: PathLike) -> bool:
    return re.match("[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)) is not None


def work_folder(path: Path) -> Path:
    """Where `atomic` prepares the new contents of `path`."""
    return path.parent / f".{path.name}{WORK_SUFFIX}"


def surviving(path: Path) -> Path:
    """`path`, or where its contents are if a writer is, or died, between its two renames."""
    old = work_folder(path) / "old"
    return old if not is_url(path) and not os.path.exists(path) and os.path.exists(old) else path


def step_folder(run: Path, step: int) -> Path:
    return run / f"step_{step}"


def list_steps(run: PathLike) -> dict[int, Path]:
    """The checkpoints in a `Checkpointer`'s folder by step, oldest first, damaged ones too."""
    run = locate(run)
    with explained(f"list {run}"):
        names = [child.name for child in run.iterdir()] if run.is_dir() else []
        numbers = {int(match[1]) for name in names if (match := _STEP_NAME.fullmatch(name))}
        found = {step: surviving(step_folder(run, step)) for step in sorted(numbers)}
        return {step: folder for step, folder in found.items() if holds_checkpoint(folder)}


def orbax_steps(run: Path) -> dict[int, Path]:
    """The steps of a run as Orbax's `CheckpointManager` and Flax name them."""
    return {
        int(match[1]): child
        for child in sorted(run.iterdir())
        if (match := re.fullmatch("(?:checkpoint_|step_)?([0-9]+)", child.name))
        and any((child / name).exists() for name in (ORBAX_METADATA, "_CHECKPOINT_METADATA"))
        and not is_unfinished(child)
    }


def holds_checkpoint(folder: Path) -> bool:
    marks = (MANIFEST, ORBAX_METADATA, "ocdbt.process_0", "manifest.ocdbt")
    is_marked = folder.is_dir() and any((folder / name).exists() for name in marks)
    return is_marked and not is_unfinished(folder)


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of every file below `folder`, by its relative path."""
    sizes: dict[str, int] = {}
    is_local = isinstance(folder, Path)
    for child in folder.iterdir():
        if child.is_dir() and not (is_local and child.is_symlink()):
            sizes |= {f"{child.name}/{name}": size for name, size in file_sizes(child).items()}
        else:
            sizes[child.name] = child.lstat().st_size if is_local else child.stat().length  # type: ignore[attr-defined]
    return sizes


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failure of the file system into a `CheckpointError`."""
    try:
        yield
    except (OSError, ImportError) as error:  # a URL's file system may need a package
        raise CheckpointError(f"Cannot {action}: {error}") from error
