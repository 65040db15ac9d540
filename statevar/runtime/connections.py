"""Tying an executable's ports to variables, and keeping each value as its port needs it."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.dtypes import plain_numbers
from statevar.cells import plain_jax
from statevar.cells.cell import Cell, buffer_lock
from statevar.cells.convert import Placeholder
from statevar.cells.placing import destination
from statevar.engine.capture import Staged
from statevar.runtime.buffers import (
    FirstKey,
    KeyData,
    Owned,
    Pack,
    PackRow,
    Restacked,
    plain_array,
)
from statevar.runtime.ports import Access, Carrier, Port, choose_ports
from statevar.runtime.settings import settings

#: Where packing has been measured to pay. `benchmarks/device.py` measures it on others.
PACKING_PLATFORMS = ("cpu",)


class Address(NamedTuple):
    """Where an array is: `getattr(holder, name)`. This way, C code can fetch and store all."""

    holder: object
    name: str = "array"


class Connection(NamedTuple):
    port: Port
    #: One cell for each of the port's rows.
    cells: list[Cell]
    #: The `members` of a pack that serves this port as it is.
    members: tuple[weakref.ref[Cell], ...]

    def prepare(self) -> Address:
        """Put the values into the port's carrier, and say where its array is from now on."""
        port, cells, members = self
        if port.outputs:
            for cell in cells:
                plain_jax.before_new_value(cell)
        if port.carrier is Carrier.PACK:
            pack = Pack.holding(cells[0])
            if pack is not None and pack.members == members:
                return Address(pack)
            # A function that only reads must not take the variables out of another step's packs.
            return Address(Pack(cells) if port.outputs else Restacked(cells))

        (cell,) = cells
        value = cell.value
        if isinstance(value, Placeholder) and not port.inputs:  # it needs no value to be written
            is_key = port.carrier is Carrier.KEY_DATA
            return Address(FirstKey(cell, port.dtype)) if is_key else Address(cell, "value")
        if port.carrier is Carrier.KEY_DATA:
            if not isinstance(value, KeyData):
                cell.replace(KeyData(plain_numbers(plain_array(cell)), port.dtype))
        elif port.is_donated:
            if not isinstance(value, Owned):
                cell.replace(Owned(plain_array(cell)))
        elif port.outputs or not isinstance(value, Owned | PackRow):
            # A function that only reads leaves those two holders in place, for the step.
            cell.replace(plain_array(cell))
            return Address(cell, "value")
        return Address(cell.value)


def connect(staged: Staged, may_tune: bool) -> list[Connection]:
    """A connection for each port. Without `may_tune`, nothing is donated or packed."""
    uses = _uses(staged)
    cells = list(uses)
    may_donate = may_tune and settings.donation
    may_pack = may_tune and settings.packing and jax.default_backend() in PACKING_PLATFORMS
    connections = []
    for port, group in choose_ports(staged.jaxpr, list(uses.values()), may_donate, may_pack):
        members = [cells[i] for i in group]
        connections.append(Connection(port, members, tuple(map(weakref.ref, members))))
    # How state rounds must not depend on what ran before, so only evaluation adapts to that.
    writes_floats = any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in staged.write_avals)
    if may_pack and not writes_floats:
        with buffer_lock:
            return _reading_through_packs(connections)
    return connections


def _reading_through_packs(connections: list[Connection]) -> list[Connection]:
    """Take the variables that another step keeps packed as those packs."""
    kept = []
    readers: dict[Pack, list[Connection]] = collections.defaultdict(list)
    for connection in connections:
        pack = None if connection.port.outputs else Pack.holding(connection.cells[0])
        if pack is None:
            kept.append(connection)
        else:
            readers[pack].append(connection)
    for pack, found in readers.items():
        # A row that is not needed has no input. If the pack comes apart, any cell can fill it.
        inputs: list[int | None] = [None] * len(pack.members)
        cells = found[0].cells * len(pack.members)
        for port, (cell,), _ in found:
            row = cell.value.position
            inputs[row], cells[row] = port.inputs[0], cell
        port = Port(Carrier.PACK, tuple(inputs), (), pack.array.dtype, None)
        kept.append(Connection(port, cells, pack.members))
    return kept


def _uses(staged: Staged) -> dict[Cell, Access]:
    inputs = {item: i for i, item in enumerate(staged.closure) if isinstance(item, Cell)}
    outputs = {cell: i for i, cell in enumerate(staged.writes)}
    input_vars, uses = staged.jaxpr.invars, {}
    # In the function's order. That of birth differs in a loaded model, and rounding would follow.
    for cell in outputs | inputs:
        old: Any = input_vars[inputs[cell]].aval if cell in inputs else None
        new: Any = staged.write_avals[outputs[cell]] if cell in outputs else None
        if new is not None and cell.is_offloaded:  # it is sent there as the step ends
            new = new.update(memory_space=cell.aval.memory_space)
        is_updated = old is not None and new is not None and _type_of(new) == _type_of(old)
        aval = old if is_updated or new is None else new
        place = destination(cell.layout.sharding, cell.layout.order)
        uses[cell] = Access(inputs.get(cell), outputs.get(cell), aval, is_updated, place)
    return uses


def _type_of(aval: _jax.Aval) -> Hashable:
    """An aval without its mesh, which an unsplit result takes on from the other inputs."""
    split = tuple((i, axes) for i, axes in enumerate(aval.sharding.spec) if axes is not None)
    return aval.shape, aval.dtype, aval.memory_space, split
