"""Paths as people give them, and the names of the steps in a run's folder."""

from __future__ import annotations

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, cast

from statevar.checkpoints.stores.objects import ObjectPath
from statevar.errors import CheckpointError

PathLike: TypeAlias = "str | os.PathLike[str]"

MANIFEST = "statevar.json"
ORBAX_METADATA = "_METADATA"
INDEX = "manifest.ocdbt"
SUCCESS = "commit_success.txt"
#: The files by which Orbax knows a checkpoint. They must lie at the top of its folder.
TOP_FILES = (INDEX, ORBAX_METADATA, SUCCESS)
#: In an object store, marks a folder with no manifest as one that is half removed or half copied.
UNFINISHED = "statevar.unfinished"

WORK_SUFFIX = ".statevar-work"

STEP_NAME = re.compile(rf"\.?step_([0-9]+)(?:{WORK_SUFFIX})?")


def locate(path: PathLike) -> Path:
    """An absolute path with no links in it or, for a URL, an `ObjectPath`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument must be a path, but got {type(path).__name__}.")
    if isinstance(path, ObjectPath) and is_url(path):
        return cast("Path", path)
    text = os.fsdecode(path)
    if not text:
        raise CheckpointError("The path is empty. For the current folder, write '.'.")
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://").removeprefix("localhost"))
    elif is_url(text):
        remote: Any = ObjectPath.of_url(text)
        return remote
    try:
        local = Path(text).expanduser().resolve()
    except (ValueError, RuntimeError) as error:  # a null byte, an unknown user, a loop of links
        raise CheckpointError(f"Cannot use the path {text!r}: {error}") from error
    if re.search(r"[\ud800-\udfff]|\.__lock(/|$)", str(local)):  # TensorStore cannot open these
        raise CheckpointError(
            f"Cannot use the path {str(local)!r}: names must be UTF-8 and not end in '.__lock'."
        )
    if "\\" in local.as_posix():  # TensorStore would turn it into a slash, and use another folder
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
    found: dict[int, Path] = {}
    with explained(f"list {run}"):
        for name, inside in contents(run, STEP_NAME).items():
            digits = re.sub("[^0-9]", "", name)
            step, folder = int(digits), run / f"step_{digits}"
            if name != folder.name:  # a work folder, which may hold the step for a moment
                folder = surviving(folder)
                inside = _names_in(folder)
            # A link to a disk that is not mounted is a step, though not one that can be read.
            is_step = _is_checkpoint(inside) or is_dangling(folder)
            if is_step and step_name(found.setdefault(step, folder)) != step_name(folder):
                names = " and ".join(map(step_name, (found[step], folder)))
                raise CheckpointError(f"{run} has step {step} twice, as {names}. Remove one.")
    return dict(sorted(found.items()))


def step_name(folder: Path) -> str:
    """A step's name, even while it lies in its work folder."""
    return folder.parent.name[1:].removesuffix(WORK_SUFFIX) if folder.name == "old" else folder.name


def contents(folder: Path, wanted: re.Pattern[str]) -> dict[str, set[str]]:
    """By the name of each wanted thing in a folder, the names in it. A bucket is asked once."""
    if not isinstance(folder, ObjectPath):
        names = filter(wanted.fullmatch, sorted(_names_in(folder)))
        return {name: _names_in(folder / name) for name in names}
    found: dict[str, set[str]] = {}
    for name, *inner in (file.split("/") for file in folder.files()):
        if wanted.fullmatch(name):
            found.setdefault(name, set()).update(inner[:1])
    return found


def _names_in(folder: Path) -> set[str]:
    try:
        return {child.name for child in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def is_dangling(path: Path) -> bool:
    return isinstance(path, Path) and path.is_symlink() and not path.exists()


def refuse_dangling(step: Path) -> None:
    if is_dangling(step):
        raise CheckpointError(
            f"The step {step} is a link to {step.readlink()}, which does not exist. Mount that, or "
            "remove the link to go on from an earlier step."
        )


def holds_checkpoint(folder: Path) -> bool:
    return _is_checkpoint(_names_in(folder))


def _is_checkpoint(names: set[str]) -> bool:
    is_marked = not names.isdisjoint({ORBAX_METADATA, INDEX, "ocdbt.process_0"})
    return MANIFEST in names or (is_marked and UNFINISHED not in names)


def file_names(folder: Path) -> list[str]:
    """Every file below `folder`, by its relative path. A link to a folder counts as a file."""
    if isinstance(folder, ObjectPath):
        return folder.files()
    names = []
    for child in folder.iterdir():
        if child.is_dir() and not child.is_symlink():
            names += [f"{child.name}/{name}" for name in file_names(child)]
        else:
            names.append(child.name)
    return sorted(names)


def already_exists(path: object) -> CheckpointError:
    return CheckpointError(
        f"{path} already exists. Pass overwrite=True to replace it, or pick a new path."
    )


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failure of the file system into a `CheckpointError`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action}: {error}") from error
