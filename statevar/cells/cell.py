"""Where a variable keeps its arrays: one in each `Cell`. Most variables have just one.

Cached traces refer to cells and never to variables, so that they keep no model alive.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import Sharding

from statevar import _jax
from statevar._util.signals import exhaust
from statevar.cells import plain_jax
from statevar.cells.placing import axis_order, is_offloaded, sharding_to_keep
from statevar.cells.watch_state import VariableState, epochs, next_serial

BATCH_AXIS = "batch"

#: Held while buffers that a compiled step may donate are looked at.
buffer_lock = threading.RLock()

#: An array, a tracer, or a `Holder` that stands for one.
Stored: TypeAlias = Any


class Layout(NamedTuple):
    """What is known about a variable's axes."""

    batch_axis: int | None = None
    axis_names: tuple[str | None, ...] | None = None
    sharding: Sharding | None = None
    #: The order in which devices store the axes, from major to minor, if it is not the usual one.
    order: tuple[int, ...] | None = None

    def unplaced(self) -> Layout:
        return Layout(self.batch_axis, self.axis_names)

    def without_axis(self, axis: int) -> Layout:
        """The layout of one lane or row."""
        batch, names, sharding, _ = self
        if batch == axis:
            batch = None
        elif batch is not None and batch > axis:
            batch -= 1
        if names is not None:
            names = names[:axis] + names[axis + 1 :]
        return Layout(batch, names, _spliced(sharding, axis, axis + 1, ()))

    def with_axis(self, axis: int) -> Layout:
        """The layout of a stack of these."""
        batch, names, sharding, _ = self
        if batch is not None and batch >= axis:
            batch += 1
        if names is not None:
            names = (*names[:axis], None, *names[axis:])
        return Layout(batch, names, _spliced(sharding, axis, axis, (None,)))


def _spliced(
    sharding: Sharding | None, start: int, stop: int, entries: tuple[None, ...]
) -> Sharding | None:
    """`sharding` after `spec[start:stop] = entries`."""
    if not isinstance(sharding, jax.NamedSharding):
        return None
    spec = tuple(sharding.spec)
    return sharding.update(spec=jax.P(*spec[:start], *entries, *spec[stop:]))


class Holder:
    """Stands in a cell for a value that is not a plain array which anyone may keep."""

    __slots__ = ()

    def share(self, cell: Cell) -> Stored:
        """The value as an array that stays valid. Called with `buffer_lock` held."""
        raise NotImplementedError

    def look(self, cell: Cell) -> Stored:
        """The same, for a caller that has done with the array before it lets go of the lock."""
        return self.share(cell)

    def adopt(self, value: Stored) -> bool:
        """Take an assigned value if it suits, which spares steps from preparing all cells again."""
        return False

    def release(self) -> None:
        """The cell takes another value. This may be said twice."""


class Binding:
    """A variable's value as one frame sees it.

    Attributes:
        aval: The value's type. It is None for a pytree leaf that is no array.
        stale: Whether plain JAX would freeze this value into compiled code.
        written: Whether the value was assigned in this frame.
    """

    __slots__ = ("aval", "layout", "stale", "value", "written")

    def __init__(self, value: Stored, aval: _jax.Aval, layout: Layout, stale: bool = False) -> None:
        self.value = value
        self.aval = aval
        self.layout = layout
        self.stale = stale
        self.written = False

    def shared(self) -> Stored:
        """The array, or a `Placeholder` if there is none."""
        return self.value

    def check_write(self, cell: Cell, value: Stored) -> None:
        """Raise if this binding cannot take `value`."""

    def store(self, value: Stored) -> None:
        self.value = value
        self.aval = value.aval
        self.stale = False
        self.written = True


class Cell(Binding):
    """One array of a variable: its own binding, and its identity for frames and cached traces.

    Attributes:
        state: That of the variable. `born`, `home` and `variable` are copied from it, for speed.
        label: The array's path below that of the variable. It is empty if there is only one.
        tracked: Whether it joins a `VariableStack` when it is touched.
        is_stream: Whether it holds random keys, which each lane of a `vmap` needs its own of.
        is_baked_in: Whether plain JAX may have its value in a cached trace.
        followers: Cells, such as those of optimizer state, that go to devices along with this one.
        leader: The cell that this one follows.
        has_own_spec: Whether it was given a spec apart from that one's, and so keeps it.
        has_own_memory: The same for its kind of memory.
        is_offloaded: Whether it lives in host memory, so that a read has to fetch it.
        before_assignment: Is told of each value that the user assigns, if it is not None.
        fast_aval: The type that an eager write may store with no further work, if there is one.
    """

    __slots__ = (
        "__weakref__",
        "before_assignment",
        "born",
        "fast_aval",
        "followers",
        "has_own_memory",
        "has_own_spec",
        "home",
        "is_baked_in",
        "is_offloaded",
        "is_stream",
        "label",
        "leader",
        "state",
        "tracked",
        "variable",
    )

    def __init__(
        self, state: VariableState, value: Stored, layout: Layout, label: str = ""
    ) -> None:
        super().__init__(value, value.aval, layout)
        self.state, self.label = state, label
        self.born, self.home, self.variable = state.born, state.home, state.variable
        self.tracked = True
        self.is_stream = self.is_baked_in = self.has_own_spec = self.has_own_memory = False
        self.is_offloaded = is_offloaded(layout.sharding)
        self.leader: weakref.ref[Cell] | None = None
        self.followers: tuple[weakref.ref[Cell], ...] = ()
        self.before_assignment: Callable[[Stored], None] | None = None
        self.fast_aval: _jax.Aval | None = None
        self.adopt_type(value)

    def path_below(self, path: str) -> str:
        """The array's path, given that of its variable."""
        return f"{path}.{self.label}" if self.label else path

    def shared(self) -> Stored:
        value = self.value
        if isinstance(value, Holder):
            with buffer_lock:
                value = self.value  # a step in another thread may have replaced it meanwhile
                if isinstance(value, Holder):
                    value = value.share(self)
        return value

    def store(self, value: Stored) -> None:
        with buffer_lock:
            plain_jax.before_new_value(self)
            if not (isinstance(self.value, Holder) and self.value.adopt(value)):
                self.replace(value)
            self.adopt_type(value)

    def bake_in(self) -> None:
        """Plain JAX is putting the value into a cached trace, so no write may take a short cut."""
        self.is_baked_in, self.fast_aval = True, None
        plain_jax.baked_cells.add(self)
        epochs.holders = next_serial()  # compiled steps then look at their cells again

    def replace(self, value: Stored) -> None:
        """Swap between a plain array and a holder of the same type."""
        _dismiss(self.value, value)
        self.value = value

    def adopt_type(self, value: Stored) -> None:
        """Take the type and sharding of `value`, and tell cached traces if they are new."""
        aval, (_, _, sharding, order) = value.aval, self.layout
        if not isinstance(value, _jax.Tracer):
            found = sharding_to_keep(value)
            # An abstract value that names no devices leaves the planned sharding as it is.
            if not isinstance(value, Holder):
                sharding, order = found, None if found is None else axis_order(value)
            elif found is not None:
                sharding = found
        if aval != self.aval or (sharding, order) != self.layout[2:]:
            self.aval = aval
            self.relayout(self.layout._replace(sharding=sharding, order=order))
        is_simple = self.home is None and sharding is None and self.before_assignment is None
        self.fast_aval = aval if is_simple else None

    def relayout(self, layout: Layout) -> None:
        self.layout, self.is_offloaded = layout, is_offloaded(layout.sharding)
        self.fast_aval = None
        epochs.structure = next_serial()

    def __str__(self) -> str:
        return f"'{self.label}' in {self.state}" if self.label else str(self.state)


def _dismiss(old: Stored, new: Stored) -> None:
    if isinstance(old, Holder) or isinstance(new, Holder):
        epochs.holders = next_serial()
        if isinstance(old, Holder):
            old.release()


def store_together(values: Mapping[Cell, Stored]) -> None:
    """As `Cell.store`, but no thread or signal handler meets only some of the new values."""
    with buffer_lock:
        for cell in values:
            plain_jax.before_new_value(cell)
        before = {cell: cell.value for cell in values}
        try:
            exhaust(map(setattr, values, itertools.repeat("value"), values.values()))
            _settle(before)
        except BaseException:  # Ctrl-C, or whatever a handler raises
            _settle(before)
            raise


def _settle(before: Mapping[Cell, Stored]) -> None:
    """The rest of what `Cell.store` does, once the cells have their new values."""
    for cell, old in before.items():
        new = cell.value
        if new is old:
            continue
        cell.adopt_type(new)
        if isinstance(old, Holder) and old.adopt(new):
            cell.value = old
        else:
            _dismiss(old, new)
