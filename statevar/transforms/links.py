"""Tying an executable's ports to variables, and keeping each value in the form its port needs."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statevar.core.cell import Cell, buffer_lock
from statevar.core.convert import Placeholder
from statevar.transforms.buffers import KeyData, Mirror, Owned, Pack, Row, plain_array, private_copy
from statevar.transforms.capture import Staged
from statevar.transforms.executable import Port, State, choose_ports
from statevar.transforms.settings import settings


class Link(NamedTuple):
    port: Port
    #: One cell for each of the port's rows.
    cells: list[Cell]
    #: What identifies the pack that serves this port as it is.
    members: tuple[Any, ...]

    def place(self) -> tuple[Any, str]:
        """The object and the attribute where the port's array is, from now on."""
        port, cells, members = self
        if port.form == "pack":
            pack = Pack.holding(cells[0])
            if pack is not None and pack.members == members:
                return pack, "array"
            return (Pack(cells) if port.outputs else Mirror(cells)), "array"
        (cell,) = cells
        value = cell.value
        if isinstance(value, Placeholder) and not port.inputs and port.form != "key":
            return cell, "value"
        if port.form == "key":
            if isinstance(value, Placeholder) and not port.inputs:
                return _FirstKey(cell, port.dtype), "array"
            if not isinstance(value, KeyData):
                cell.replace(KeyData(raw_array(port, cell), port.dtype))
        elif port.form == "owned":
            if not isinstance(value, Owned):
                cell.replace(Owned(private_copy(plain_array(cell))))
        elif port.outputs or not isinstance(value, Owned | Row):
            cell.replace(plain_array(cell))
            return cell, "value"
        return cell.value, "array"


def link_ports(staged: Staged, may_tune: bool) -> list[Link]:
    cells, states = _states(staged)
    may_pack = may_tune and settings.packing and jax.default_backend() == "cpu"
    links = []
    may_donate = may_tune and settings.donation
    for port, positions in choose_ports(staged.jaxpr, states, may_donate, may_pack):
        group = [cells[i] for i in positions]
        links.append(Link(port, group, tuple(map(weakref.ref, group))))
    # How state rounds must not depend on what ran before, so only evaluation adapts to that.
    if may_pack and not any(jnp.issubdtype(a.dtype, jnp.inexact) for a in staged.write_avals):
        with buffer_lock:
            return _reading_through_packs(links)
    return links


def _reading_through_packs(links: list[Link]) -> list[Link]:
    """Take the variables that another step keeps packed as those packs."""
    kept = []
    readers: dict[Pack, dict[int, tuple[int | None, Cell]]] = {}
    for link in links:
        cell = link.cells[0]
        pack = None if link.port.outputs else Pack.holding(cell)
        if pack is None:
            kept.append(link)
        else:
            readers.setdefault(pack, {})[cell.value.position] = link.port.inputs[0], cell
    for pack, found in readers.items():
        filler = None, next(iter(found.values()))[1]
        rows = [found.get(i, filler) for i in range(len(pack.members))]
        port = Port("pack", tuple(position for position, _ in rows), (), pack.array.dtype, None)
        kept.append(Link(port, [cell for _, cell in rows], pack.members))
    return kept


def _states(staged: Staged) -> tuple[list[Cell], list[State]]:
    inputs = {item: i for i, item in enumerate(staged.closure) if isinstance(item, Cell)}
    outputs = {cell: i for i, cell in enumerate(staged.writes)}
    # In the function's order. That of birth differs in a loaded model, and rounding would follow.
    cells, states = list(outputs | inputs), []
    for cell in cells:
        old: Any = staged.jaxpr.invars[inputs[cell]].aval if cell in inputs else None
        new = staged.write_avals[outputs[cell]] if cell in outputs else old
        keeps_type = old is not None and _type_of(new) == _type_of(old)
        aval = old if keeps_type else new
        states.append(
            State(inputs.get(cell), outputs.get(cell), aval, keeps_type, cell.layout.sharding)
        )
    return cells, states


def _type_of(aval: Any) -> tuple[Any, ...]:
    split = [(i, axes) for i, axes in enumerate(aval.sharding.spec) if axes is not None]
    return aval.shape, aval.dtype, aval.memory_space, split


class _FirstKey:
    """Where the first value of an abstract key goes. Until then the variable stays abstract."""

    def __init__(self, cell: Cell, dtype: Any) -> None:
        self.cell, self.dtype = cell, dtype

    array = property(None, lambda self, bits: self.cell.replace(KeyData(bits, self.dtype)))


def raw_array(port: Port, cell: Cell) -> jax.Array:
    array = plain_array(cell)
    return jax.random.key_data(array) if port.form == "key" else array
