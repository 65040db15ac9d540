"""Paths as people give them, and the names of the steps in a run's folder."""

from __future__ import annotations

import os
import re
import urllib.parse
from pathlib import Path
from typing import Any, TypeAlias, cast

from statevar.checkpoints.stores.failures import explained
from statevar.checkpoints.stores.files import contents, is_link, names_in
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.errors import CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]

MANIFEST = "statevar.json"
ORBAX_METADATA = "_METADATA"
INDEX = "manifest.ocdbt"
STEP_METADATA = "_CHECKPOINT_METADATA"
SUCCESS = "commit_success.txt"
#: The subfolder of a step in which Orbax's `CheckpointManager` looks for the arrays.
MANAGER_ITEM = "default"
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


def locate_link(file: PathLike) -> Path:
    """As `locate`, but a link to a file keeps its own name and folder."""
    if is_url(file) or not (given := Path(file).expanduser()).is_symlink():
        return surviving(locate(file))
    return locate(given.parent) / given.name


def is_url(path: PathLike) -> bool:
    return re.match("[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)) is not None


def work_folder(path: Path) -> Path:
    """Where a writer prepares the new contents of `path`."""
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
                inside = names_in(folder)
            # A link to a disk that is not mounted is a step, though not one that can be read.
            is_step = _is_checkpoint(inside) or is_dangling(folder)
            if is_step and step_name(found.setdefault(step, folder)) != step_name(folder):
                names = " and ".join(map(step_name, (found[step], folder)))
                raise CheckpointError(f"{run} has step {step} twice, as {names}. Remove one.")
    return dict(sorted(found.items()))


def step_name(folder: Path) -> str:
    """A step's name, even while it lies in its work folder."""
    return folder.parent.name[1:].removesuffix(WORK_SUFFIX) if folder.name == "old" else folder.name


def is_dangling(path: Path) -> bool:
    return is_link(path) and not path.exists()


def linked_steps(run: Path, steps: dict[int, Path]) -> set[int]:
    """The steps that another name in the run's folder leads to, or into."""
    linked = set()
    for link in filter(is_link, run.iterdir()):
        end = Path(os.path.realpath(link))
        for step, folder in steps.items():
            if folder != link and end.is_relative_to(os.path.realpath(folder)):
                linked.add(step)
    return linked


def refuse_dangling(step: Path) -> None:
    if is_dangling(step):
        raise CheckpointError(
            f"The step {step} is a link to {step.readlink()}, which does not exist. Mount that, or "
            "remove the link to go on from an earlier step."
        )


def holds_checkpoint(folder: Path) -> bool:
    return _is_checkpoint(names_in(folder))


def _is_checkpoint(names: set[str]) -> bool:
    is_marked = not names.isdisjoint({ORBAX_METADATA, INDEX, "ocdbt.process_0"})
    return MANIFEST in names or (is_marked and UNFINISHED not in names)
