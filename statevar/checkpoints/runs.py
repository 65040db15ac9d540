"""Moving and deleting the steps of a run, in whichever way its store allows."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from statevar.checkpoints.formats import manifest
from statevar.checkpoints.stores import atomic, attempts, drafts
from statevar.checkpoints.stores.locations import (
    MANIFEST,
    STEP_NAME,
    UNFINISHED,
    contents,
    explained,
)
from statevar.errors import CheckpointError

_SET_ASIDE = "set_aside"


def remove(folder: Path) -> None:
    with explained(f"remove {folder}"):
        if (in_store := atomic.without_swapping(folder)) is None:
            atomic.remove(folder, manifest.check_ours)
        else:
            manifest.check_ours(folder)
            attempts.remove(in_store / MANIFEST)


def set_aside(run: Path, folders: list[Path]) -> None:
    """Move these steps, given oldest first, to a new folder in `set_aside`."""
    homes = (run / _SET_ASIDE / str(number) for number in itertools.count(1))
    home = next(home for home in homes if not home.exists())
    with explained(f"move the later steps to {home}"):
        for folder in reversed(folders):  # so that a crash leaves the start of one history
            if (in_store := atomic.without_swapping(folder)) is None:
                home.mkdir(parents=True, exist_ok=True)
                folder.rename(home / folder.name)
                for changed in (home, home.parent, run):
                    atomic.sync(changed)
            else:
                to = in_store.parent / _SET_ASIDE / home.name / folder.name
                attempts.move(in_store / MANIFEST, to)


def clear_debris(run: Path, before: int) -> None:
    """Delete what killed writers left of earlier steps. In a folder, each save does that itself."""
    for name, inside in contents(run, STEP_NAME).items():
        attempts_only = all(map(drafts.PATTERN.fullmatch, inside))
        is_debris = attempts_only or (UNFINISHED in inside and MANIFEST not in inside)
        is_earlier = name.startswith("step_") and int(name.removeprefix("step_")) < before
        if (
            inside
            and is_debris
            and is_earlier
            and (in_store := atomic.without_swapping(run / name))
        ):
            with contextlib.suppress(CheckpointError):
                if attempts_only:
                    attempts.clear_debris(in_store, manifest.check_ours)
                else:
                    attempts.remove(in_store / MANIFEST)
