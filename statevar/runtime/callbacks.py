"""A callback runs outside the compiled step, which has its own copy of each variable meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import jax

from statevar._util.user_code import warn
from statevar.cells.cell import Cell
from statevar.errors import TraceError
from statevar.runtime.buffers import KeyData, Owned, PackRow

_FIX = "Return the value from jax.experimental.io_callback, and assign it in the step."


@contextlib.contextmanager
def watching_callbacks(reads: Collection[Cell], writes: Collection[Cell]) -> Iterator[None]:
    """Around a step: wait for its callbacks, and object if they assigned a variable of its own."""
    before = {cell: _contents(cell) for cell in (*writes, *reads)}
    yield
    jax.effects_barrier()
    for cell, contents in before.items():
        if _contents(cell) is contents:
            continue
        problem = f"A callback or another thread assigned {cell} while a compiled step that"
        if cell in writes:
            raise TraceError(
                f"{problem} assigns it too was running. One would undo the other, so the step's "
                f"writes were dropped. {_FIX}"
            )
        warn(f"{problem} reads it was running. The step went on with the old value. {_FIX}")


def _contents(cell: Cell) -> object:
    """It stays the same object when the variable is only read."""
    value = cell.value
    return value.array if isinstance(value, Owned | KeyData | PackRow) else value
