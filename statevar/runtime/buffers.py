"""The holders in which compiled steps keep values between calls, unseen by users.

Each has an attribute `array`, which a step reads its input from and stores its result to.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar.cells.cell import Cell, Holder
from statevar.cells.convert import Placeholder
from statevar.cells.placing import axis_order, copy_in_order, fetched
from statevar.cells.watch_state import next_serial
from statevar.runtime.pack_math import unstack


@dataclasses.dataclass(slots=True)
class _Loans:
    #: Changes whenever an array is lent.
    latest: int = 0
    #: True while a step is about to donate, so that a signal handler that reads must get a copy.
    are_copies: bool = False


loans = _Loans()


class Owned(Holder):
    """An array that a step may donate, unless it is lent: a reader may have it too."""

    __slots__ = ("array", "is_lent")

    def __init__(self, array: jax.Array) -> None:
        self.array = array
        self.lend()  # whoever assigned it may still have it

    def lend(self) -> None:
        """The next step must work on a copy."""
        self.is_lent = True
        loans.latest = next_serial()

    def share(self, cell: Cell) -> jax.Array:
        if loans.are_copies:
            return _private_copy(self.array)[0]
        self.lend()
        return self.array

    def look(self, cell: Cell) -> jax.Array:
        return self.array

    def adopt(self, value: Any) -> bool:
        is_alike = type(value) is type(self.array) and value.aval == self.array.aval
        if is_alike:
            self.lend()
            self.array = value
        return is_alike

    def release(self) -> None:
        self.is_lent = False
        self.array = None  # type: ignore[assignment]  # programs hold on to this until their next run


_is_lent = operator.attrgetter("is_lent")


def take_back(holders: Iterable[Owned]) -> None:
    """Give each an array that nobody else has, with room for only one more copy at a time."""
    under_way = None
    for holder in filter(_is_lent, holders):
        if under_way is not None:
            under_way.block_until_ready()
        copy, is_large = _private_copy(holder.array)
        holder.array, holder.is_lent = copy, False
        under_way = copy if is_large else None


class KeyData(Holder):
    """A typed key as its raw bits, which JAX dispatches several times faster."""

    __slots__ = ("array", "dtype")

    def __init__(self, array: jax.Array, dtype: Any) -> None:
        self.array, self.dtype = array, dtype

    def share(self, cell: Cell) -> jax.Array:
        with _jax.outside_traces():  # a read under a trace must still give a concrete key
            return jax.random.wrap_key_data(self.array, dtype=self.dtype)


_stack = jax.jit(lambda *rows: jnp.stack(rows))
_unstack = jax.jit(unstack)


class Pack:
    """Small variables of one type, stacked so that they are dispatched as one array.

    Making one moves the cells into it: each then holds a `PackRow`.

    Attributes:
        members: The cell of each row. A cell holds its pack, so these are weak.
        intact: False once a member has taken a value of its own.
    """

    __slots__ = ("_cut", "array", "intact", "members")

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.array = _stack(*map(plain_array, cells))
        #: The array that was last cut into rows, and those rows.
        self._cut: tuple[jax.Array | None, Sequence[jax.Array]] = None, ()
        self.members = tuple(map(weakref.ref, cells))
        self.intact = False  # an interrupt in the loop must not leave a pack that passes for whole
        for position, cell in enumerate(cells):
            cell.replace(PackRow(self, position))
        self.intact = True

    @staticmethod
    def holding(cell: Cell) -> Pack | None:
        value = cell.value
        return value.pack if isinstance(value, PackRow) and value.pack.intact else None

    def cut(self) -> Sequence[jax.Array]:
        """Cut out all rows in one call, since whoever reads one often reads the rest."""
        with _jax.outside_traces():
            rows = _unstack(self.array)
        self._cut = self.array, rows
        return rows


class PackRow(Holder):
    """The value of a variable that lives in a pack."""

    __slots__ = ("pack", "position")

    def __init__(self, pack: Pack, position: int) -> None:
        self.pack, self.position = pack, position

    @property
    def array(self) -> jax.Array:
        source, rows = self.pack._cut
        return (rows if source is self.pack.array else self.pack.cut())[self.position]

    def share(self, cell: Cell) -> jax.Array:
        return self.array

    def release(self) -> None:
        self.pack.intact = False


class Restacked:
    """A stack of values for a reader that was compiled for a pack which has since come apart."""

    __slots__ = ("_cells", "_rows", "_stacked")

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._rows: list[jax.Array | None] = [None]
        self._stacked: Any = None

    @property
    def array(self) -> jax.Array:
        rows: list[jax.Array | None] = [*map(plain_array, self._cells)]
        if not all(map(operator.is_, rows, self._rows)):
            self._rows, self._stacked = rows, _stack(*rows)
        return self._stacked


class FirstKey:
    """Where the first value of an abstract key goes. Until then the variable stays abstract."""

    def __init__(self, cell: Cell, dtype: Any) -> None:
        self._cell, self._dtype = cell, dtype

    def _store(self, bits: jax.Array) -> None:
        self._cell.replace(KeyData(bits, self._dtype))

    array = property(fset=_store)


def plain_array(cell: Cell) -> jax.Array:
    value = cell.shared()
    return value.array(cell) if isinstance(value, Placeholder) else value


_SMALL_BYTES = 1 << 16


#: A compiled copy is six times as quick as `device_put`, and repays compiling after this many.
_COPIES_WORTH_COMPILING = 300
_copies: collections.Counter[object] = collections.Counter()
_compiled_copy = jax.jit(jnp.copy)


def _private_copy(array: jax.Array) -> tuple[jax.Array, bool]:
    """A copy, and whether it is large. A weight that is logged at every step is copied as often."""
    aval = array.aval
    is_large = aval.size * aval.dtype.itemsize > _SMALL_BYTES
    if not is_large and _jax.placement([array]) == [None]:
        _copies[aval.shape, aval.dtype] += 1
        if _copies[aval.shape, aval.dtype] > _COPIES_WORTH_COMPILING:
            return _compiled_copy(array), False
    if _jax.is_on_host(array):  # XLA's CPU backend cannot copy a step's result within the host
        return jax.device_put(fetched(array), array.sharding), is_large
    if (order := axis_order(array)) is not None:
        return copy_in_order(array, order), is_large
    if not array.is_fully_addressable:
        return jnp.copy(array), is_large
    return jax.device_put(array, may_alias=False), is_large
