"""The frame of a function that plain JAX is to call: `pure`, `as_function` and `export`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from statevar.cells.cell import Binding, Cell
from statevar.cells.frames import resolve
from statevar.cells.plain_jax import IfCached, OpenToJax
from statevar.engine.changes import UndoingFrame
from statevar.engine.recordings import Recording


class IsolatingFrame(UndoingFrame):
    """Nothing that is assigned within it gets out, but for what `capture` records."""

    commits = False

    def __init__(
        self,
        given: Iterable[Cell] = (),
        *,
        check_other: Callable[[Cell, bool], None] | None = None,
        if_cached: IfCached = IfCached.ALLOW,
        open_to_jax: OpenToJax | None = None,
    ) -> None:
        """Make the frame.

        Args:
            given: The cells that the caller assigns first. Their old values are never read.
            check_other: Is told of any other cell that is touched, and whether that is a write.
                It may raise.
            if_cached: What becomes of a read of one of those if plain JAX would cache it.
            open_to_jax: None if no cache of JAX's can meet the function again.
        """
        super().__init__()
        self._given, self._check_other = set(given), check_other
        self._if_cached, self.open_to_jax = if_cached, open_to_jax
        for cell in self._given:
            self.bind_unread(cell)

    def takes(self, cell: Cell) -> bool:
        return cell.born < self.opened and not isinstance(cell, Recording)

    def bind(self, cell: Cell, writing: bool) -> Binding:
        if self._check_other is not None and cell not in self._given:
            self._check_other(cell, writing)
        return super().bind(cell, writing)

    def outer_binding(self, cell: Cell, writing: bool) -> Binding:
        return resolve(cell, False, self.parent, self.outer_trace, self._if_cached)
