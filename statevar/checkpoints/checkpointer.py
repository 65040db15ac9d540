"""`Checkpointer`: the numbered checkpoints of a training run."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from statevar._util.user_code import warn
from statevar.checkpoints import routes
from statevar.checkpoints.background import Job
from statevar.checkpoints.formats import manifest, orbax_steps
from statevar.checkpoints.formats.entries import DamagedError
from statevar.checkpoints.formats.manifest import Notes
from statevar.checkpoints.formats.sources import while_unchanged
from statevar.checkpoints.matching import Options
from statevar.checkpoints.preemption import Preemption
from statevar.checkpoints.pruning import History, MissedMetrics
from statevar.checkpoints.renaming import Convert, Rename
from statevar.checkpoints.save_restore import restore_with
from statevar.checkpoints.snapshot import Snapshot, between_steps
from statevar.checkpoints.stores import store_for
from statevar.checkpoints.stores.failures import already_exists, explained
from statevar.checkpoints.stores.folders import clear_work_folders
from statevar.checkpoints.stores.locations import (
    MANIFEST,
    PathLike,
    linked_steps,
    list_steps,
    locate,
    refuse_dangling,
    step_folder,
    step_name,
)
from statevar.checkpoints.team import Team
from statevar.checkpoints.writer import Save
from statevar.errors import CheckpointError
from statevar.graph.filters import Filter
from statevar.graph.paths import Graph, Target


class Checkpointer:
    """Saves a target in the background at steps of a run, and brings back the latest.

    Under `jax.distributed`, every process must make the same calls to `save` and `restore`.

    Pruning leaves, beside the latest `keep` steps: the best one under each `best` that the run has
    had, the newest with no NaN in its `TrainVar`s, any that a link in the run's folder leads to,
    any that cannot be read, and those of an earlier run that was not resumed with `restore`.

    Args:
        directory: The run's folder. Step 100 is the checkpoint `step_100` in it.
        target: A variable, a module, or any list, tuple or dict of them.
        keep: How many of the latest steps to keep. None keeps all.
        every: `save` acts on the steps that are multiples of this.
        best: A metric and its direction, such as `("loss", "min")` or `("accuracy", "max")`.
            The best step is kept beside the latest ones.
        preemption: True, or a list of signals in place of SIGTERM. After such a signal, or the
            notice of `jax.distributed`, the next `save` stores its step in all processes and waits.
        keep_every: Steps that are multiples of this are never pruned.
        pack: Whether to store small arrays together, which is much faster. With False, Orbax's
            `CheckpointManager` with `step_prefix="step"` restores each variable by its path.

    Attributes:
        metadata: The metadata of the step that was last restored.
        preempted: Whether a step has been stored for that reason, so that the program should end.

    Examples:
        >>> w = sv.TrainVar(0.0)
        >>> with sv.Checkpointer("run", w, keep=2, every=10) as checkpointer:
        ...     done = checkpointer.restore() or 0
        ...     for step in range(done + 1, 31):
        ...         w += 1
        ...         started = checkpointer.save(step)
        >>> checkpointer.steps
        [20, 30]
    """

    preempted = False

    def _add_defaults(self) -> None:
        """The attributes that older pickles lack."""
        self._pack = True
        self._keep_every: int | None = None
        self._preemption: Preemption | None = None
        self._history, self._missed = History(), MissedMetrics()
        #: The last of the steps that were there when this run began without resuming from them.
        self._earlier_run: int | None = None

    def __init__(
        self,
        directory: PathLike,
        target: Target,
        *,
        keep: int | None = None,
        every: int = 1,
        best: tuple[str, str] | None = None,
        preemption: bool | Sequence[int] = False,
        keep_every: int | None = None,
        pack: bool = True,
    ) -> None:
        is_pair = isinstance(best, tuple | list) and len(best) == 2 and isinstance(best[0], str)
        if best is not None and not (is_pair and best[1] in ("min", "max")):
            raise ValueError(f"best must be (metric, 'min') or (metric, 'max'), but got {best!r}.")
        self._keep = None if keep is None else _count("keep", keep, 1)
        self._every, self._best = _count("every", every, 1), best
        self._add_defaults()
        if keep_every is not None:
            self._keep_every = _count("keep_every", keep_every, 1)
        self._pack = pack
        self.directory, self._target = locate(directory), target
        self.metadata: Any = None
        self._job: Job | None = None
        #: The step that was last saved or restored, which is the only one that may be replaced.
        self._current: int | None = None
        #: Whether the restore of that step left out or converted some of what it holds.
        self._is_partial = False
        #: The steps that lay beyond the one restored.
        self._superseded: list[int] = []
        #: Warnings from the background thread, each with whether it is yet to be given.
        self._notices: dict[str, bool] = {}
        Graph(target)  # a wrong target fails now, not at the first save
        if not self.directory.is_dir() and self.directory.is_file():
            raise CheckpointError(f"{self.directory} is a file. A Checkpointer needs a folder.")
        if (self.directory / MANIFEST).is_file():
            raise CheckpointError(
                f"{self.directory} is one checkpoint. Give a Checkpointer the run's folder, "
                "or read this one with sv.restore."
            )
        clear_work_folders(self.directory)
        routes.prepare(self.directory)
        if preemption is not False:
            self._preemption = Preemption(preemption)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._add_defaults()
        vars(self).update(state)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_history", "_missed")}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.wait()
        finally:
            if self._preemption is not None:
                self._preemption.close()
        is_unheeded = self._preemption is not None and self._preemption.was_signalled
        if is_unheeded and not self.preempted and exc_info[0] is None:
            warn(
                "A preemption signal came after the last call of save, so no step was stored for "
                "it, and the program goes on. It may be ended soon."
            )
        if self._missed.first is not None and exc_info[0] is None and not self.preempted:
            self._warn_of_missed_metrics()

    def __repr__(self) -> str:
        return f"Checkpointer({str(self.directory)!r}, keep={self._keep}, every={self._every})"

    @property
    def steps(self) -> list[int]:
        """The stored steps in order, once the save in flight has finished."""
        self.wait()
        return list(list_steps(self.directory))

    @property
    def best_step(self) -> int | None:
        """The stored step with the best metric (the earliest of equals), or None without one."""
        self.wait()
        history = History()
        history.update(list_steps(self.directory))
        return history.best(self._best)

    def wait(self) -> None:
        """Wait for the save in flight, and raise `CheckpointError` if it failed."""
        job = self._job
        if job is not None:
            job.wait()
            if self._job is job:  # or a signal handler has started another meanwhile
                self._job = None
        for notice, is_new in self._notices.items():
            self._notices[notice] = False
            if is_new:
                warn(notice)

    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        metadata: Any = None,
        force: bool = False,
    ) -> bool:
        """Start to store the target's values as they are now. An earlier save is awaited first.

        Args:
            step: Later than all stored steps, or the one last saved or restored, to replace it.
            metrics: Numbers by name. Only a step that has the one that `best` names can be best.
            metadata: JSON data to keep with the values.
            force: Save even if `step` is no multiple of `every`.

        Returns:
            Whether this step is being saved.

        Raises:
            CheckpointError: If the step is not past the latest, or the previous save failed.
                Replacing a step keeps its metrics and metadata unless you give new ones. It is
                refused after a restore with `only`, `cast`, `convert`, a `rename` function or
                unexpected paths, since stored values would be lost.
        """
        step = _count("step", step, 0)
        is_due = force or step % self._every == 0
        is_last = self._preemption is not None and self._preemption.is_announced()
        if not (is_due or is_last):
            if self._job is not None and self._job.done.is_set():
                self.wait()
            has_metric = self._best and isinstance(metrics, Mapping) and self._best[0] in metrics
            if has_metric and self._missed.will_never_be_saved(step, self._every):
                self._warn_of_missed_metrics()
            return False
        with between_steps("save"):
            self.wait()
            self._start(
                step, Notes(manifest.plain_data(metadata, "metadata"), self._numbers(metrics))
            )
        if is_last and self._preemption is not None:
            self.wait()
            self.preempted, self._preemption.was_signalled = True, False
        return True

    def _warn_of_missed_metrics(self) -> None:
        first = self._missed.first
        self._missed.settle()
        if self.best_step is None:
            warn(
                f"No step can be best under best={self._best}: that metric came only at steps "
                f"that every={self._every} does not save, such as {first}. Pass force=True with "
                f"the metrics, or evaluate at multiples of {self._every}."
            )

    def _start(self, step: int, notes: Notes) -> None:
        team = Team()
        replaced, stored = team.lead(lambda: self._check_order(step))
        if stored and self._current is None and self._earlier_run is None:
            if self._keep is not None:
                warn(
                    f"{self.directory} already has steps up to {stored[-1]}, and this Checkpointer "
                    "has not resumed from them, so they will never be pruned. To go on from them, "
                    "call restore() first. For a new run, use a new folder."
                )
            self._earlier_run = stored[-1]
        if notes.metrics:
            self._missed.settle()
        notes.step, notes.earlier_run = step, self._earlier_run
        notes.best = [] if self._best is None else [(self._best[0], self._best[1])]
        save = Save(
            self.directory / replaced if replaced else step_folder(self.directory, step),
            Snapshot(self._target, copy=True),
            overwrite=replaced is not None,
            pack=self._pack,
            notes=notes,
            for_manager=not self._pack,
            team=team,
        )
        self._job = Job(f"save of step {step}", lambda: self._write(save, step))

    def restore(
        self,
        step: int | None = None,
        *,
        only: Filter | None = None,
        rename: Rename | None = None,
        strict: bool = True,
        cast: bool = False,
        convert: Convert | None = None,
        skip_mismatched: bool = False,
        restack: bool = False,
    ) -> int | None:
        """Assign a step's values to the target.

        If later steps exist, the next save moves them to `set_aside/1`, `set_aside/2` and so on in
        the run's folder, where they are never pruned.

        Args:
            step: By default the latest. Damaged ones are then passed over with a warning.
            only: A filter for the variables to restore.
            rename: From stored path prefixes to the target's, as in `sv.restore`.
            strict: Whether missing and unexpected paths are errors.
            cast: Whether to convert stored values to the variables' dtypes.
            convert: `convert(path, array)` returns the array to assign.
            skip_mismatched: Whether to leave a variable of another shape as it is.
            restack: Whether separate layers may fill stacked ones, and the reverse.

        Returns:
            The step, or None if the run has none yet.

        Raises:
            CheckpointError: If no step is good, or the values do not fit. No variable has changed.
        """
        options = Options(only, rename, strict, cast, convert, skip_mismatched, restack)
        with between_steps("restore"):
            self.wait()
            if jax.process_count() > 1:  # each would judge for itself whether to try again
                return self._restore(step, options)
            return while_unchanged(lambda: self._restore(step, options), self.directory)

    def _restore(self, step: int | None, options: Options) -> int | None:
        listed = Team().lead(
            lambda: [(n, str(folder)) for n, folder in list_steps(self.directory).items()]
        )
        stored = dict(listed)
        if step is not None and _count("step", step, 0) not in stored:
            raise CheckpointError(
                f"{self.directory} has no step {step}. Its steps are {list(stored)}."
            )
        damage: list[str] = []
        for candidate in reversed(stored) if step is None else [operator.index(step)]:
            refuse_dangling(Path(stored[candidate]))
            try:
                report = restore_with(options, stored[candidate], self._target)
            except DamagedError as error:
                if step is not None:
                    raise
                damage.append(str(error))
                continue
            self.metadata, self._current = report.metadata, candidate
            left_out = report.unexpected + report.mismatched
            self._is_partial = options.changes_values() or bool(left_out)
            self._history, self._earlier_run = History(), None
            self._superseded = [later for later in stored if later > candidate]
            if damage:
                warn("\n".join([f"Restored step {candidate}, the newest good one.", *damage]))
            return candidate
        if damage:
            raise CheckpointError("\n".join([f"No step of {self.directory} is whole.", *damage]))
        if orbax_steps.steps_of(self.directory):
            warn(
                f"Nothing was restored: the steps in {self.directory} are Orbax's, not a "
                "Checkpointer's. To go on from the latest of them, call sv.restore on the folder."
            )
        return None

    def _numbers(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        numbers = manifest.plain_data({} if metrics is None else metrics, "metrics")
        if not isinstance(numbers, dict) or not all(
            isinstance(number, int | float) for number in numbers.values()
        ):
            raise CheckpointError(f"metrics must map names to single numbers, but got {metrics}.")
        if numbers and self._best is not None and self._best[0] not in numbers:
            raise CheckpointError(
                f"The metrics {list(numbers)} lack '{self._best[0]}', which best= names. "
                "Add it, or pass no metrics for a step that was not evaluated."
            )
        return {name: float(number) for name, number in numbers.items()}

    def _check_order(self, step: int) -> tuple[str | None, list[int]]:
        """The folder that `step` replaces, if any, and the run's steps. It must not precede one."""
        folders = list_steps(self.directory)
        stored = [number for number in folders if number not in self._superseded]
        if not stored or step > stored[-1]:
            return None, stored
        if step == stored[-1] == self._current:
            if self._is_partial:
                raise CheckpointError(
                    f"Cannot replace step {step}: it was restored in part or converted, so stored "
                    "values would be lost. Save under a later step, or to a new folder."
                )
            return step_name(folders[step]), stored
        raise CheckpointError(
            f"Cannot save step {step}: {self.directory} already has step {stored[-1]}. To go on "
            "from a stored step, call restore() and count from what it returns. For a new run, "
            "use a new folder."
        )

    def _write(self, save: Save, step: int) -> None:
        save.notes.has_nan = any(save.team.gather(save.snapshot.has_nan_weights))
        save.team.lead(lambda: self._inherit(save))
        # Later steps stay until the new one is ready to commit, unless one is in its way.
        if step in self._superseded:
            save.team.lead(self._set_aside)
        try:
            save.run(show_progress=False, before_commit=self._set_aside)
        except CheckpointError as error:
            if str(already_exists(save.path)) not in str(error):
                raise
            raise CheckpointError(
                f"{save.path} already exists: it holds other files, or another program has just "
                "saved this step. Move it away, and give each program a run's folder of its own."
            ) from None
        self._current, self._superseded, self._is_partial = step, [], False
        self._history.notes[step] = save.notes
        save.team.lead(lambda: self._prune(step))

    def _inherit(self, save: Save) -> None:
        """Add to a step's notes what would be lost with the steps that it replaces or outlives."""
        notes, criteria = save.notes, set(save.notes.best or ())
        earlier_runs = [notes.earlier_run]
        if save.overwrite:  # the final, forced save of a loop must not cost a step its notes
            with contextlib.suppress(DamagedError):
                old = manifest.read(save.path).notes
                notes.metrics = old.metrics | notes.metrics
                notes.metadata = old.metadata if notes.metadata is None else notes.metadata
                criteria.update(old.best or ())
                earlier_runs.append(old.earlier_run)
        if self._keep is not None:
            stored = list_steps(self.directory)
            self._history.update(stored)
            criteria.update(self._history.criteria(self._keep))
            earlier_runs.append(self._history.earlier_run(stored.keys() - self._superseded))
        notes.best = sorted(criteria)
        notes.earlier_run = max((step for step in earlier_runs if step is not None), default=None)

    def _set_aside(self) -> None:
        """Move the steps beyond the one restored to a new folder in `set_aside`."""
        if not self._superseded:
            return
        stored = list_steps(self.directory)
        homes = (self.directory / "set_aside" / str(number) for number in itertools.count(1))
        home = next(home for home in homes if not home.exists())
        for step in reversed(self._superseded):  # so that a crash leaves the start of one history
            if step in stored:
                store_for(stored[step]).move(stored[step], home / step_name(stored[step]))
        self._superseded = []

    def _prune(self, latest: int) -> None:
        """A failure here is a warning, since the step itself is stored."""
        try:
            with explained(f"list {self.directory}"):
                self._remove_dispensable(latest)
        except CheckpointError as error:
            self._notices.setdefault(f"No step was pruned. {error}", True)

    def _remove_dispensable(self, latest: int) -> None:
        store = store_for(step_folder(self.directory, latest))
        store.clear_debris(self.directory, latest, manifest.check_ours)
        if self._keep is None:
            return
        stored = list_steps(self.directory)
        self._history.update(stored)
        failures, linked = dict(self._history.unreadable), linked_steps(self.directory, stored)
        for step in self._history.dispensable(self._keep, self._keep_every):
            try:
                if step not in linked:
                    store.remove(self.directory / step_name(stored[step]), manifest.check_ours)
            except CheckpointError as error:
                failures[step] = error
        for step in failures.keys() & list(stored)[: -self._keep]:
            self._notices.setdefault(f"Step {step} was not pruned. {failures[step]}", True)


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if (count := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, but got {count}.")
    return count
