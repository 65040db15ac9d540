"""`open_source`: one way in to every kind of file that statevar reads."""

from __future__ import annotations

import contextlib
from pathlib import Path

from statevar.checkpoints.formats import orbax_io
from statevar.checkpoints.formats.entries import DamagedError, Entry, Source
from statevar.checkpoints.formats.native import CheckpointSource
from statevar.checkpoints.formats.npz import NpzSource
from statevar.checkpoints.formats.orbax_trees import OrbaxSource
from statevar.checkpoints.formats.safetensors_io import SafetensorsSource
from statevar.checkpoints.stores.locations import (
    MANIFEST,
    ORBAX_METADATA,
    PathLike,
    explained,
    holds_checkpoint,
    list_steps,
    locate,
    orbax_steps,
    surviving,
)
from statevar.errors import CheckpointError

__all__ = ["DamagedError", "Entry", "Source", "list_steps", "open_source"]

_KINDS = "statevar reads its own and Orbax's checkpoints, .safetensors and .npz"


def open_source(path: PathLike) -> Source:
    """Open a checkpoint, the latest step of a run, or another tool's file. No array is read."""
    found = surviving(locate(path))
    with explained(f"read {found}"):
        if found.is_dir():
            return _open_folder(found)
        if not found.exists():
            raise CheckpointError(f"There is no checkpoint at {found}: the path does not exist.")
        # In a download cache an index is a link, and its files lie beside that, not its target.
        given = Path(path).expanduser()
        return _open_file(locate(given.parent) / given.name if given.is_symlink() else found)


def _open_file(file: Path) -> Source:
    if file.name == MANIFEST:
        return CheckpointSource(file.parent)
    with file.open("rb") as stream:
        start = stream.read(9)
    if file.suffix == ".safetensors" or file.name.endswith(".index.json") or start[8:] == b"{":
        return SafetensorsSource(file)
    if file.suffix == ".npz" or start.startswith(b"PK"):
        return NpzSource(file)
    raise CheckpointError(f"{file} is not a checkpoint: {_KINDS}, and never unpickles.")


def _open_folder(folder: Path) -> Source:
    if (folder / MANIFEST).exists() or _lost_its_manifest(folder):
        return CheckpointSource(folder)
    if (folder / ORBAX_METADATA).exists():
        return OrbaxSource(folder, {"": folder})
    if holds_checkpoint(folder):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} and {ORBAX_METADATA} are missing.")
    if steps := list_steps(folder) or orbax_steps(folder):
        return _open_latest(steps)
    children = sorted(folder.iterdir())
    trees = {c.name: c for c in children if c.is_dir() and (c / ORBAX_METADATA).exists()}
    if trees and (folder / "_CHECKPOINT_METADATA").exists():
        return OrbaxSource(folder, trees if len(trees) > 1 else {"": trees.popitem()[1]})
    for suffix in (".safetensors.index.json", ".safetensors"):
        files = [child for child in children if child.name.endswith(suffix)]
        if len(files) == 1:
            return SafetensorsSource(files[0])
    inside = f" Did you mean one of {sorted(trees)[:5]} inside it?" if trees else ""
    raise CheckpointError(f"There is no checkpoint in {folder}: {_KINDS}.{inside}")


def _open_latest(steps: dict[int, Path]) -> Source:
    source = _open_folder(steps[max(steps)])
    source.step = max(steps)
    return source


def _lost_its_manifest(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return orbax_io.MARK in (orbax_io.settings(folder).get("custom_metadata") or ())
    return False
