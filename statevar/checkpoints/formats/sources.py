"""`open_source`: one way in to every kind of file that statevar reads."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from statevar.checkpoints.formats import orbax_steps, orbax_trees, unsupported
from statevar.checkpoints.formats.entries import DamagedError, Entry, Source
from statevar.checkpoints.formats.in_memory import MsgpackSource
from statevar.checkpoints.formats.native import CheckpointSource
from statevar.checkpoints.formats.npz import NpzSource
from statevar.checkpoints.formats.orbax_trees import OrbaxSource
from statevar.checkpoints.formats.safetensors_io import SafetensorsSource
from statevar.checkpoints.routes.interface import MARK
from statevar.checkpoints.stores.failures import explained
from statevar.checkpoints.stores.files import is_file, names_in, read_part, version_of
from statevar.checkpoints.stores.locations import (
    MANAGER_ITEM,
    MANIFEST,
    ORBAX_METADATA,
    STEP_METADATA,
    UNFINISHED,
    PathLike,
    holds_checkpoint,
    list_steps,
    locate,
    locate_link,
    refuse_dangling,
    surviving,
)
from statevar.errors import CheckpointError

__all__ = ["DamagedError", "Entry", "Source", "list_steps", "open_source", "while_unchanged"]

T = TypeVar("T")

_KINDS = "statevar reads its own and Orbax's checkpoints, .safetensors, .npz and Flax's msgpack"
_WEIGHT_SUFFIXES = ".safetensors.index.json", ".safetensors", ".msgpack", ".bin"
_MOST_TRIES = 20
_REPLACED_WHOLE = ".safetensors", ".index.json", ORBAX_METADATA
_FRACTIONAL_STEP = re.compile(r"checkpoint_\d+\.\d+")


def open_source(path: PathLike) -> Source:
    """Open a checkpoint, the latest step of a run, or another tool's file. No array is read."""
    found = surviving(locate(path))
    with explained(f"read {found}"):
        if found.is_dir():
            return _open_folder(found)
        if not found.is_file():
            raise CheckpointError(f"There is no checkpoint at {found}: the path does not exist.")
        # In a download cache an index is a link, and its files lie beside that, not its target.
        return _open_file(locate_link(path))


def while_unchanged(read: Callable[[], T], *paths: PathLike) -> T:
    """`read()`, tried again if a writer has meanwhile replaced or pruned what it read."""
    for _ in range(_MOST_TRIES):
        stamps, versions = [*map(_stamp, paths)], [*map(_file_versions, paths)]
        try:
            result = read()
        except CheckpointError as error:
            if ([*map(_stamp, paths)], [*map(_file_versions, paths)]) == (stamps, versions):
                raise
            last = str(error)
            continue
        # Our checkpoints notice that by their checksums, but other files would be read as a mix.
        if [*map(_file_versions, paths)] == versions:
            return result
        last = "its files were replaced."
    raise CheckpointError(
        f"{paths[0]} was changed by its writer during each of {_MOST_TRIES} tries to read it. Have "
        f"the writer keep more steps. The last try said: {last}"
    )


def _file_versions(path: PathLike) -> list[object]:
    """Of the files that other tools' formats read at this path."""
    found = surviving(locate(path))
    with contextlib.suppress(OSError):
        if found.is_file() and not found.name.endswith(".index.json"):
            return [version_of(found)]
        folder = found.parent if found.is_file() else found
        if not (folder / MANIFEST).is_file():
            files = [child for child in folder.iterdir() if child.name.endswith(_REPLACED_WHOLE)]
            return [version_of(file) for file in sorted(files)]
    return []


def _stamp(path: PathLike) -> object:
    """It changes with the checkpoint or the run's steps. A manifest starts with its checksum."""
    found = surviving(locate(path))
    steps = list_steps(found)
    with contextlib.suppress(OSError):
        return list(steps), read_part((steps[max(steps)] if steps else found) / MANIFEST, 0, 24)
    return list(steps)


def _open_file(file: Path) -> Source:
    if file.name == MANIFEST:
        return CheckpointSource(file.parent)
    start = read_part(file, 0, 32)
    if start[4:9] == b"\0\0\0\0{":  # the end of the header's length, and its start
        return SafetensorsSource(file)
    unsupported.refuse_known_format(file, start)
    if start.startswith(b"PK") or file.suffix == ".npz":
        return NpzSource(file)
    if file.name.endswith((".safetensors", ".index.json")):
        return SafetensorsSource(file)
    if orbax_trees.starts_as_msgpack(start):
        return MsgpackSource(file)
    raise CheckpointError(f"{file} is not a checkpoint: {_KINDS}, and never unpickles.")


def _open_folder(folder: Path) -> Source:
    if folder.name == MANAGER_ITEM and is_file(folder.parent / MANIFEST):
        return CheckpointSource(folder.parent)
    if is_file(folder / MANIFEST) or _lost_its_manifest(folder):
        return CheckpointSource(folder)
    if steps := list_steps(folder):
        return _open_latest(steps)
    if steps := orbax_steps.steps_of(folder):
        if fractional := sorted(filter(_FRACTIONAL_STEP.fullmatch, names_in(folder))):
            raise CheckpointError(
                f"{folder} has a step that is no integer, {fractional[0]}. Give the path of the "
                "one that you mean."
            )
        return _open_latest(steps)
    if is_file(folder / STEP_METADATA) and orbax_steps.is_unfinished(folder, names_in(folder)):
        raise CheckpointError(
            f"{folder} is unfinished: Orbax has not committed it. Use an earlier step."
        )
    if orbax_trees.holds_tree(folder) and not is_file(folder / UNFINISHED):
        return OrbaxSource(folder)
    if holds_checkpoint(folder):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} and {ORBAX_METADATA} are missing.")
    children = sorted(folder.iterdir())
    trees = [child.name for child in children if orbax_trees.holds_tree(child)]
    is_step = is_file(folder / STEP_METADATA) or orbax_steps.STEP_NAME.fullmatch(folder.name)
    if trees and is_step:
        return OrbaxSource(folder)
    for suffix in (*_WEIGHT_SUFFIXES, *unsupported.SUFFIXES):
        files = [child for child in children if child.name.endswith(suffix)]
        if len(files) == 1:
            _refuse_rival_of_index(files[0])
            return _open_file(files[0])
    inside = f" Did you mean one of {trees[:5]} inside it?" if trees else ""
    raise CheckpointError(f"There is no checkpoint in {folder}: {_KINDS}.{inside}")


def _refuse_rival_of_index(index: Path) -> None:
    """A model that is saved whole beside its download leaves the old index in place."""
    whole = index.parent / index.name.removesuffix(".index.json")
    if (
        whole != index
        and whole.is_file()
        and json.dumps(whole.name).encode() not in index.read_bytes()
    ):
        raise CheckpointError(
            f"{index.parent} holds two models, {whole.name} and {index.name}. Give the path of "
            "the one that you mean."
        )


def _open_latest(steps: dict[int, Path]) -> Source:
    latest = steps[max(steps)]
    refuse_dangling(latest)
    source = _open_file(latest) if latest.is_file() else _open_folder(latest)
    source.step = max(steps)
    return source


def _lost_its_manifest(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, ValueError):
        is_ours = MARK in (orbax_trees.settings_of(folder).get("custom_metadata") or ())
        return is_ours and not (folder / UNFINISHED).is_file()
    return False
