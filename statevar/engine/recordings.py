"""Carrying what `capture` sees out of the transforms that it was computed under.

Transforms already pass out what is written to older variables. So each array is written to a cell
that passes for one. `vmap` and loops stack it, where they would refuse or carry any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax

from statevar.cells.cell import Cell, Layout
from statevar.cells.convert import Placeholder
from statevar.cells.watch_state import VariableState, WatchState, next_serial
from statevar.errors import TraceError


class _Loop(NamedTuple):
    #: When it started, as a serial.
    started: int
    reverse: bool


class Recording(Cell):
    """One array of a layer's output. It holds a placeholder unless that gets all the way out."""

    __slots__ = ("_axes", "_made", "_path")

    def __init__(self, path: str, array: jax.Array, like: WatchState) -> None:
        """It counts as made when and where `like` was, and belongs to no variable."""
        empty = Placeholder(jax.ShapeDtypeStruct(array.shape, array.dtype))
        state = VariableState(Recording, None)
        state.born, state.home = like.born, like.home
        super().__init__(state, empty, Layout())
        self._path, self._made = path, next_serial()
        self.tracked = False
        #: The axes that it has gained, outermost first. None stands for the lanes of a `vmap`.
        self._axes: list[_Loop | None] = []

    def stack_lanes(self) -> int:
        """Note that it gains an axis for lanes, and say which."""
        self._axes.insert(0, None)
        return 0

    def stack_steps(self, started: int, reverse: bool) -> None:
        self._axes.insert(0, _Loop(started, reverse))

    def calls(self) -> Iterator[tuple[tuple[int, ...], tuple[int | slice, ...]]]:
        """For each step of the loops around it: a key that sorts by time, and an index."""
        lengths = zip(self._axes, self.aval.shape, strict=False)
        ranges: list[Iterable[int | slice]] = [
            [slice(None)] if loop is None else range(length) for loop, length in lengths
        ]
        for index in itertools.product(*ranges):
            when: list[int] = []
            for loop, step in zip(self._axes, index, strict=True):
                if loop is not None and isinstance(step, int):
                    when += loop.started, -step if loop.reverse else step
            yield (*when, self._made), index

    def __str__(self) -> str:
        return f"the output of {self._path!r}"


def refuse_recordings(writes: Iterable[Cell], where: str) -> None:
    for cell in writes:
        if isinstance(cell, Recording):
            raise TraceError(
                f"Cannot capture {cell}, which is computed in {where}. Use sv.capture inside that, "
                "or leave the layer out with a filter."
            )
