"""Deciding which steps of a run may go. A step stays unless that is certain."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from statevar._util.user_code import warn
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.formats.entries import DamagedError
from statevar.checkpoints.formats.manifest import Notes
from statevar.errors import CheckpointError

#: A metric's name, and "min" or "max".
Criterion: TypeAlias = tuple[str, str]


class History:
    """What the manifests of a run's steps say. Each is read once.

    Attributes:
        notes: Of the steps that could be read.
        unreadable: The error of each of the others, at the last try.
    """

    def __init__(self) -> None:
        self.notes: dict[int, Notes] = {}
        self.unreadable: dict[int, CheckpointError] = {}

    def update(self, steps: Mapping[int, Path]) -> None:
        known, self.notes, self.unreadable = self.notes, {}, {}
        for step, folder in steps.items():
            try:
                self.notes[step] = known.get(step) or manifest.read(folder).notes
            except CheckpointError as error:
                self.unreadable[step] = error

    def failed_requests(self) -> list[int]:
        """The steps that may be whole, though they could not be read."""
        return [s for s, error in self.unreadable.items() if not isinstance(error, DamagedError)]

    def best(self, criterion: Criterion | None) -> int | None:
        """With none, it warns if the run has a best step by another criterion."""
        if criterion is not None and (failed := self.failed_requests()):
            raise self.unreadable[failed[0]]
        found = None if criterion is None else best_step(self.notes, criterion)
        stored = {each for notes in self.notes.values() for each in notes.best or ()} - {criterion}
        others = sorted(each for each in stored if best_step(self.notes, each) is not None)
        if found is None and others:
            warn(
                f"best_step is None, since this Checkpointer has best={criterion}, and "
                f"restore(None) gives the latest step. The run was saved with best={others[0]}, "
                "so pass that."
            )
        return found

    def criteria(self, keep: int) -> set[Criterion]:
        """Each `best=` that the run has had."""
        found = {criterion for notes in self.notes.values() for criterion in notes.best or ()}
        # Older steps do not say. But one that has outlived `keep` others, and leads them in some
        # metric, was probably kept for that.
        older = {step: notes for step, notes in self.notes.items() if notes.best is None}
        for step in list(older)[:-keep]:
            for metric in older[step].metrics:
                ways = [(metric, "min"), (metric, "max")]
                found.update(way for way in ways if best_step(older, way) == step)
        return found

    def earlier_run(self, steps: Iterable[int]) -> int | None:
        """The last step of an earlier run in the same folder, as these steps have it."""
        found = [self.notes[step].earlier_run for step in steps if step in self.notes]
        return max((step for step in found if step is not None), default=None)

    def dispensable(self, keep: int, keep_every: int | None) -> list[int]:
        """The steps that nothing asks for."""
        steps = sorted([*self.notes, *self.unreadable])
        kept = {*steps[-keep:], *self._possibly_last_good(), *self.unreadable}
        best = {best_step(self.notes, criterion) for criterion in self.criteria(keep)}
        if keep_every is not None:
            kept.update(step for step in steps if step % keep_every == 0)
        # A manifest that could not be read may have a reason to keep any step before it.
        for last in (self.earlier_run(steps), max(self.failed_requests(), default=None)):
            if last is not None:
                kept.update(step for step in steps if step <= last)
        return [step for step in steps if step not in kept and step not in best]

    def _possibly_last_good(self) -> list[int]:
        """The newest step with no NaN in its weights, and any later ones that do not say."""
        steps = []
        for step, notes in reversed(self.notes.items()):
            if not notes.has_nan:
                steps.append(step)
            if notes.has_nan is False:
                break
        return steps


def best_step(steps: Mapping[int, Notes], criterion: Criterion) -> int | None:
    """The earliest of equals. A NaN is never best."""
    metric, direction = criterion
    scores = {}
    for step, notes in steps.items():
        score = notes.metrics.get(metric, math.nan)
        if not math.isnan(score):
            scores[step] = score if direction == "min" else -score
    return min(scores, key=scores.__getitem__, default=None)


class MissedMetrics:
    """Notices that the metric of `best=` comes only at steps that are not saved.

    Attributes:
        first: The first such step, until a saved step has the metric or the user has been told.
    """

    def __init__(self) -> None:
        self.first: int | None = None
        self._is_settled, self._count, self._period = False, 0, 0

    def settle(self) -> None:
        self.first, self._is_settled = None, True

    def will_never_be_saved(self, step: int, every: int) -> bool:
        """Note one more such step. From the third on, their rhythm is taken to last."""
        if self._is_settled:
            return False
        if self.first is None:
            self.first = step
        self._count, self._period = self._count + 1, math.gcd(self._period, step - self.first)
        return self._count >= 3 and self.first % math.gcd(self._period, every) != 0
