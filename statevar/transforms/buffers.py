"""The forms in which compiled steps keep values between calls, unseen by users."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar.core.cell import Cell, Holder
from statevar.core.convert import Placeholder
from statevar.transforms.pack_math import unstack


class Owned(Holder):
    """An array that nobody else has seen, so that a step may donate it."""

    __slots__ = ("array",)

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def share(self, cell: Cell) -> Any:
        cell.replace(self.array)
        return self.array


class KeyData(Holder):
    """A typed key as its raw bits, which JAX dispatches several times faster."""

    __slots__ = ("array", "dtype")

    def __init__(self, array: Any, dtype: Any) -> None:
        self.array, self.dtype = array, dtype

    def share(self, cell: Cell) -> Any:
        with _jax.outside_traces():
            return jax.random.wrap_key_data(self.array, dtype=self.dtype)


_stack = jax.jit(lambda *rows: jnp.stack(rows))
_unstack = jax.jit(unstack)


class Pack:
    """Small variables of one type, stacked so that they are dispatched as one array."""

    __slots__ = ("_rows", "array", "intact", "members")

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.array = _stack(*map(plain_array, cells))
        self._rows: tuple[Any, Sequence[jax.Array]] = None, ()
        self.members = tuple(map(weakref.ref, cells))
        #: False once a member has taken a value of its own.
        self.intact = False
        for i, cell in enumerate(cells):
            cell.replace(Row(self, i))
        self.intact = True

    @staticmethod
    def holding(cell: Cell) -> Pack | None:
        value = cell.value
        return value.pack if isinstance(value, Row) and value.pack.intact else None

    def rows(self) -> Sequence[jax.Array]:
        source, rows = self._rows
        if source is not self.array:
            with _jax.outside_traces():
                rows = _unstack(self.array)
            self._rows = self.array, rows
        return rows


class Row(Holder):
    __slots__ = ("pack", "position")

    def __init__(self, pack: Pack, position: int) -> None:
        self.pack, self.position = pack, position

    @property
    def array(self) -> jax.Array:
        source, rows = self.pack._rows
        return (rows if source is self.pack.array else self.pack.rows())[self.position]

    def share(self, cell: Cell) -> Any:
        return self.array

    def release(self) -> None:
        self.pack.intact = False


class Mirror:
    """A stack of values for a reader that was compiled for a pack which has since come apart."""

    __slots__ = ("_cells", "_rows", "_stacked")

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._rows: list[Any] = [None]
        self._stacked: Any = None

    @property
    def array(self) -> jax.Array:
        rows = [*map(plain_array, self._cells)]
        if not all(map(operator.is_, rows, self._rows)):
            self._rows, self._stacked = rows, _stack(*rows)
        return self._stacked


def plain_array(cell: Cell) -> jax.Array:
    value = cell.shared()
    return value.array(cell) if isinstance(value, Placeholder) else value


def private_copy(array: jax.Array) -> jax.Array:
    if array.is_fully_addressable:
        return jax.device_put(array, may_alias=False)
    return jnp.copy(array)
