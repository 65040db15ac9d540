"""Checkpoints at URLs. Object stores cannot rename a folder, so the manifest is the commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from statevar.checkpoints.formats import manifest
from statevar.checkpoints.stores.locations import MANIFEST, UNFINISHED, is_unfinished
from statevar.errors import CheckpointError


@contextlib.contextmanager
def creating(folder: Any) -> Iterator[Any]:
    """Yield `folder`, emptied of what an unfinished save left. The block ends with the manifest."""
    if is_unfinished(folder):
        _delete(folder)
    if folder.exists() and any(True for _ in folder.iterdir()):
        raise CheckpointError(
            f"{folder} already exists, and at a URL it cannot be replaced in one step. "
            "Save under a new name."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNFINISHED).write_text("")
    yield folder
    (folder / UNFINISHED).unlink()


def clear_debris(run: Any) -> None:
    for child in run.iterdir() if run.exists() else ():
        if is_unfinished(child):
            _delete(child)


def remove(folder: Any) -> None:
    manifest.check_ours(folder)
    (folder / UNFINISHED).write_text("")
    (folder / MANIFEST).unlink()
    _delete(folder)


def _delete(folder: Any) -> None:
    for child in folder.iterdir():
        if child.is_dir():
            child.rmtree()
        elif child.name != UNFINISHED:
            child.unlink()
    folder.rmtree()
