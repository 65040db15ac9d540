"""Saving and restoring the values of a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from statevar._compat import pickled_as
from statevar._util.user_code import warn
from statevar.checkpoints import loading, matching
from statevar.checkpoints.formats.entries import Source
from statevar.checkpoints.formats.in_memory import from_mapping
from statevar.checkpoints.formats.manifest import Notes, plain_data
from statevar.checkpoints.formats.sources import open_source, while_unchanged
from statevar.checkpoints.misfits import refuse_misfits
from statevar.checkpoints.progress import bytes_bar
from statevar.checkpoints.renaming import Convert, Rename
from statevar.checkpoints.snapshot import Snapshot, between_steps
from statevar.checkpoints.stores.locations import PathLike, locate
from statevar.checkpoints.team import Team
from statevar.checkpoints.writer import Save
from statevar.errors import CheckpointError
from statevar.graph.dropped import warn_of_dropped_members
from statevar.graph.filters import Filter, tests_of, warn_of_idle_filters
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Graph, Target
from statevar.state.forms import unit_and_rawness
from statevar.state.stored import variable_of
from statevar.state.terms import (
    has_transform,
    note_raw_arrays,
    warn_if_made_by_hand,
    warn_if_raw,
)
from statevar.state.variable import Variable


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
        mismatched: The paths of the variables that `skip_mismatched=True` left as they were.
    """

    restored: list[str]
    missing: list[str]
    unexpected: list[str]
    metadata: Any
    step: int | None
    mismatched: list[str] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"mismatched": []} | state)  # older pickles lack it

    def __repr__(self) -> str:
        mismatched = f"mismatched={self.mismatched}, " if self.mismatched else ""
        return (
            f"RestoreReport({len(self.restored)} restored, missing={self.missing}, "
            f"unexpected={self.unexpected}, {mismatched}metadata={self.metadata!r})"
        )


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

    Values come back bit for bit, in every JAX dtype. A tied variable is stored once, and answers to
    each of its paths. Only variables are stored: a plain array that is listed in the target is an
    error, any other object there gives a warning, and an array that is a module's attribute is
    taken for a constant. Arrays and tuples in `metadata` come back as lists.

    A path may be relative, start with `~`, be a link, or be an `s3://` or `gs://` URL. Its names
    must be UTF-8 with no backslash, and may not end in `.__lock`.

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
    with between_steps("save"):
        notes = Notes(plain_data(metadata, "metadata"))
        Save(folder, Snapshot(target), overwrite, pack, notes).run(show_progress=True)


def restore(
    path: PathLike | Mapping[str, Any] | None = None,
    target: Target | None = None,
    *,
    only: Filter | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    convert: Convert | None = None,
    source: PathLike | Mapping[str, Any] | None = None,
    skip_mismatched: bool = False,
    restack: bool = False,
) -> RestoreReport:
    """Assign stored values to the variables of `target`, all of them or none.

    Each variable keeps its sharding. Under `jax.distributed`, every process must call this.

    An error lists up to 40 paths of each kind that do not fit. With `only`, a stored path that the
    target lacks is unexpected if a glob or class in the filter covers it. In `rename`, a prefix
    ends at a dot, `""` adds or strips one, and a prefix or function that changes nothing is an
    error. With `cast`, a value outside the new dtype's range is an error, and 64-bit integers that
    fit need no cast. If two stored arrays lead to one variable, they must be equal.

    Args:
        path: A checkpoint, a run's folder (its latest step), an Orbax checkpoint, a `.safetensors`
            file or index, an `.npz` file or Flax's msgpack. Or a mapping from paths to arrays.
        target: A variable, a module, or any list, tuple or dict of them. It may be abstract.
            With `sv.constrained(target)`, bare arrays are the values of constrained variables.
        only: A filter on the target's variables. Whatever it does not select is ignored.
        rename: Maps stored path prefixes to the target's; the longest that fits is used. Or a
            function from a stored path to the target's, or to None to ignore that entry.
        strict: Whether missing and unexpected paths are errors. Wrong shapes remain errors.
        cast: Whether to convert stored values to the variables' dtypes.
        convert: `convert(path, array)` gets each stored array under the target's path, and returns
            the one to assign.
        source: Another name for `path`.
        skip_mismatched: Whether to leave a variable of another shape as it is, and list it in the
            report's `mismatched`. That is an error otherwise.
        restack: Whether the stored `layers.0.w`, `layers.1.w` and so on may fill the rows of the
            target's `layers.w`, and the reverse. `rename` comes first, and `convert` gets one
            layer's array at a time.

    Returns:
        A report with the paths that were `restored`, `missing`, `unexpected` and `mismatched`, and
        the checkpoint's `metadata` and `step`.

    Raises:
        CheckpointError: If the checkpoint is damaged or does not fit. No variable has changed.

    Examples:
        >>> sv.save("checkpoint", {"old": sv.TrainVar(1.0)})
        >>> w = sv.TrainVar(0.0)
        >>> report = sv.restore("checkpoint", {"new": w}, rename={"old": "new"})
        >>> print(report.restored, w.value)
        ['new'] 1.0
    """
    given = source if path is None else path
    if given is None or target is None or (path is not None and source is not None):
        raise TypeError("sv.restore needs one path or mapping, and then the target.")
    options = matching.Options(only, rename, strict, cast, convert, skip_mismatched, restack)
    return restore_with(options, given, target)


def restore_with(
    options: matching.Options, given: PathLike | Mapping[str, Any], target: Target
) -> RestoreReport:
    def read(opened: Source) -> tuple[RestoreReport, list[loading.Load]]:
        plan = _checked_plan(opened, target, options)
        if isinstance(given, Mapping):
            _warn_of_raw_values(given, opened, plan)
        loads = loading.read_all(plan.source, plan.matches)
        if team.rank == 0 and (problems := opened.file_problems()):
            raise opened.damaged(problems)
        found = list(plan.matches), list(plan.missing), list(plan.unexpected.values())
        return RestoreReport(*found, opened.metadata, opened.step, plan.mismatched), loads

    with between_steps("restore"):
        team = Team()
        if isinstance(given, Mapping):
            report, loads = team.each(lambda: read(from_mapping(given)))
        else:
            # One process picks a run's latest step, lest another see a newer one.
            chosen = given if team.size == 1 else team.lead(lambda: str(open_source(given).path))
            report, loads = team.each(
                lambda: while_unchanged(lambda: read(open_source(chosen)), chosen)
            )
        where = "the mapping" if isinstance(given, Mapping) else locate(given)
        if not report.restored and report.mismatched:
            warn(f"Nothing was restored: no array in {where} has the shape of its variable.")
        elif not report.restored and (report.missing or report.unexpected):
            warn(f"Nothing was restored: no path in {where} is one of the target's. Use rename=.")
        loading.assign_all(loads)
    return report


def _checked_plan(source: Source, target: Target, options: matching.Options) -> matching.Plan:
    graph = Graph(target)
    warn_of_dropped_members(target)
    plan = matching.plan(source, graph, options, in_own_terms(target, graph.variables.values()))
    if options.only is not None:
        warn_of_idle_filters([options.only], tests_of(graph))
    if options.strict:
        for path in plan.unused_extras:
            warn(f"{source.path} also holds the key '{path}', which the target lacks.")
    refuse_misfits(source, graph, options, plan)
    return plan


def _warn_of_raw_values(given: Mapping[str, Any], source: Any, plan: matching.Plan) -> None:
    raw: dict[Variable, list[Any]] = {}
    values: dict[Variable, list[Any]] = {}
    for match in plan.matches.values():
        entry, variable = match.entries[0], variable_of(match.cell)
        if has_transform(variable) and not entry.kinds:
            meant = values if match.is_in_own_terms else raw
            meant.setdefault(variable, []).append(source.given.get(entry.path))
    warn_if_raw(values)
    warn_if_made_by_hand(raw, given.keys())


def load_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """Every array of anything that `restore` reads, by path, with no model.

    A tied variable appears once. Typed keys come as their `uint32` data.

    Args:
        path: A checkpoint, a run's folder, or a file of another tool's.

    Returns:
        A dict from paths to NumPy arrays. Those of constrained variables are raw.

    Raises:
        CheckpointError: If it is missing, damaged or of an unknown format.

    Examples:
        >>> sv.save("checkpoint", {"w": sv.TrainVar((2,))})
        >>> sv.load_arrays("checkpoint")
        {'w': array([0., 0.], dtype=float32)}
    """
    return while_unchanged(lambda: _read_all(open_source(path)), path)


def _read_all(source: Source) -> dict[str, np.ndarray]:
    arrays = {}
    total = sum(entry.nbytes for entry in source.entries.values() if entry.is_numeric)
    with bytes_bar(f"Reading {source.path.name}", total) as bar:
        for name in source.entries:
            arrays[name] = source.read(name)
            bar.update(arrays[name].nbytes)
            if unit_and_rawness(source.entries[name].meaning)[1]:
                note_raw_arrays([arrays[name]])
    if problems := source.file_problems():
        raise source.damaged(problems)
    is_raw = {name: unit_and_rawness(entry.meaning)[1] for name, entry in source.entries.items()}
    note_raw_arrays(array for name, array in arrays.items() if is_raw[name])
    return arrays
