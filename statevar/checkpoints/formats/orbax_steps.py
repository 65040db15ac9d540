"""Finding the finished steps in the folder of a run that Orbax or Flax wrote."""

from __future__ import annotations

import json
import re
from pathlib import Path

from statevar.checkpoints.formats.orbax_trees import holds_tree, is_msgpack
from statevar.checkpoints.stores.files import contents, is_file, is_local
from statevar.checkpoints.stores.locations import STEP_METADATA, SUCCESS, UNFINISHED

STEP_NAME = re.compile("(?:checkpoint_|step_)?[0-9]+")


def steps_of(run: Path) -> dict[int, Path]:
    """The finished steps of a run, as Orbax's `CheckpointManager` and Flax name them."""
    found = sorted(
        (int(name.rpartition("_")[2]), name, inside)
        for name, inside in contents(run, STEP_NAME).items()
    )
    steps, has_commit_files = {}, False
    for number, name, inside in found:
        step = run / name
        if not inside:
            is_step = name.startswith("checkpoint_") and is_msgpack(step)
        elif is_unfinished(step, inside):
            is_step = False
        elif SUCCESS in inside:
            is_step = has_commit_files = _has_arrays(step, inside)
        else:  # older releases of Orbax wrote no such file, where they could rename a folder
            was_renamed = is_local(step) or STEP_METADATA in inside
            is_step = was_renamed and not has_commit_files and _has_arrays(step, inside)
        if is_step:
            steps[number] = step
    return steps


def _has_arrays(step: Path, inside: set[str]) -> bool:
    return holds_tree(step) or any(holds_tree(step / item) for item in inside)


def is_unfinished(step: Path, inside: set[str]) -> bool:
    """Whether the step itself shows that its writer has not committed it."""
    if UNFINISHED in inside or any(".orbax-checkpoint-tmp" in name for name in inside):
        return True
    if SUCCESS in inside or STEP_METADATA not in inside:
        return False
    if any(is_file(step / item / SUCCESS) for item in inside):  # items get theirs first
        return True
    try:
        about = json.loads((step / STEP_METADATA).read_bytes())
    except ValueError:  # it is being written
        return True
    return about.get("commit_timestamp_nsecs", 1) is None
