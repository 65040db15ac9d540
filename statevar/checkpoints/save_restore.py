"""Saving and restoring the values of a target."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from statevar.checkpoints import loading, matching
from statevar.checkpoints.formats import safetensors_io
from statevar.checkpoints.formats.manifest import plain_data
from statevar.checkpoints.formats.sources import open_source
from statevar.checkpoints.matching import Rename
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.snapshot import Snapshot, refuse_traces
from statevar.checkpoints.stores.locations import PathLike, locate
from statevar.checkpoints.team import Team
from statevar.checkpoints.writer import Save
from statevar.core import access
from statevar.core.cell import buffer_lock
from statevar.core.user_code import warn
from statevar.core.variable import presents_another_value, stored_form
from statevar.errors import CheckpointError
from statevar.graph.filters import Filter
from statevar.graph.paths import Target
from statevar.pickles import pickled_as, public


@pickled_as("restore report")
@dataclasses.dataclass(frozen=True, repr=False)
class RestoreReport:
    """What `restore` did.

    Attributes:
        restored: The paths of the variables that were assigned.
        missing: The target's paths that the checkpoint lacks. Those variables kept their values.
        unexpected: The stored paths, after renaming, that the target lacks.
        metadata: What was given to `save`.
        step: The step, if the checkpoint is one of a run.
    """

    restored: list[str]
    missing: list[str]
    unexpected: list[str]
    metadata: Any
    step: int | None

    def __repr__(self) -> str:
        return (
            f"RestoreReport({len(self.restored)} restored, missing={self.missing}, "
            f"unexpected={self.unexpected}, metadata={self.metadata!r})"
        )


@public
def save(
    path: PathLike,
    target: Target,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    pack: bool = True,
) -> None:
    """Write the values of `target` to a folder. A crash leaves the old or the new one whole.

    Under `jax.distributed`, every process must call this.

    Args:
        path: The folder to make, with its parents.
        target: A variable, a module, or any list, tuple or dict of them.
        overwrite: Whether to replace a checkpoint at `path`. Nothing else is ever replaced.
        metadata: JSON data to keep with the values.
        pack: Whether to store small arrays together, which is much faster. With False, plain Orbax
            reads each variable by its path.

    Raises:
        CheckpointError: If it cannot be written. What was stored before is unharmed.

    Examples:
        >>> sv.save("checkpoint", {"w": sv.TrainVar(1.0)}, metadata={"epoch": 3})
        >>> list(sv.load_arrays("checkpoint"))
        ['w']
    """
    folder = locate(path)
    if folder.suffix in (".safetensors", ".npz"):
        raise CheckpointError(
            f"sv.save writes a folder, so the name {folder.name} would mislead. "
            "Drop the suffix, or use sv.save_safetensors."
        )
    Save(folder, Snapshot(target), overwrite, pack, plain_data(metadata, "metadata")).run(
        show_progress=True
    )


@public
def restore(
    path: PathLike,
    target: Target,
    *,
    only: Filter | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
) -> RestoreReport:
    """Assign stored values to the variables of `target`, all of them or none.

    Each variable keeps its sharding. Under `jax.distributed`, every process must call this.

    Args:
        path: A checkpoint, a run's folder (its latest step), an Orbax checkpoint, a `.safetensors`
            file or index, or an `.npz` file.
        target: A variable, a module, or any list, tuple or dict of them. It may be abstract.
        only: A filter on the target's variables. Whatever it does not select is ignored.
        rename: Maps stored path prefixes to the target's; the longest that fits is used. Or a
            function from a stored path to the target's, or to None to ignore that entry.
        strict: Whether missing and unexpected paths are errors. Wrong shapes always are.
        cast: Whether to convert stored values to the variables' dtypes.

    Raises:
        CheckpointError: If the checkpoint is damaged or does not fit. No variable has changed.

    Examples:
        >>> sv.save("checkpoint", {"old": sv.TrainVar(1.0)})
        >>> w = sv.TrainVar(0.0)
        >>> report = sv.restore("checkpoint", {"new": w}, rename={"old": "new"})
        >>> print(report.restored, w.value)
        ['new'] 1.0
    """
    refuse_traces("restore")
    team, given = Team(), locate(path)

    def read(path: PathLike) -> tuple[RestoreReport, matching.Plan, list[jax.Array]]:
        source = open_source(path)
        plan = matching.plan(source, target, only, rename, strict, cast)
        values = list(map(_to_store, plan.matches.values(), loading.load(source, plan.matches)))
        if team.rank == 0 and (problems := source.file_problems()):
            raise source.damaged(problems)
        found = list(plan.matches), plan.missing, plan.unexpected
        return RestoreReport(*found, source.metadata, source.step), plan, values

    # One process picks a run's latest step, lest another see a newer one.
    chosen = path if team.size == 1 else team.lead(lambda: str(open_source(path).path))
    report, plan, values = team.each(lambda: read(chosen))
    if not report.restored and (report.missing or report.unexpected):
        warn(f"Nothing was restored: no path in {given} is one of the target's. Use rename=.")
    with buffer_lock:
        access.write_all([match.variable._cell for match in plan.matches.values()], values)
    return report


def _to_store(match: matching.Match, value: jax.Array) -> jax.Array:
    """Safetensors files, and checkpoints with no `is_raw`, have what a subclass's `.value` gave."""
    variable, entry = match.variable, match.entries[0]
    is_presented = entry.kind == type(variable).__name__ and not entry.is_raw
    return (
        stored_form(variable, value) if is_presented and presents_another_value(variable) else value
    )


@public
def load_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """Every array of anything that `restore` reads, by path, with no model.

    A tied variable appears once. Typed keys come as their `uint32` data.

    Examples:
        >>> sv.save("checkpoint", {"w": sv.TrainVar((2,))})
        >>> sv.load_arrays("checkpoint")
        {'w': array([0., 0.], dtype=float32)}
    """
    source, arrays = open_source(path), {}
    total = sum(entry.nbytes for entry in source.entries.values() if entry.is_numeric)
    with bytes_bar(f"Reading {source.path.name}", total) as bar:
        for name in source.entries:
            arrays[name] = source.read(name)
            bar.update(arrays[name].nbytes)
    if problems := source.file_problems():
        raise source.damaged(problems)
    return arrays


@public
def save_safetensors(path: PathLike, target: Target, *, overwrite: bool = False) -> None:
    """Write the values of `target` to one `.safetensors` file, for other tools.

    A tied variable is stored once, and typed keys as their `uint32` data.

    Args:
        path: The file to make.
        target: A variable, a module, or any list, tuple or dict of them.
        overwrite: Whether to replace a file that this function wrote earlier.

    Examples:
        >>> import safetensors.numpy
        >>> sv.save_safetensors("model.safetensors", {"w": sv.TrainVar((2,))})
        >>> safetensors.numpy.load_file("model.safetensors")
        {'w': array([0., 0.], dtype=float32)}
    """
    safetensors_io.write(locate(path), Snapshot(target, is_raw=False), overwrite)
