"""Where a model's variables lie, and how much memory they take there."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.sharding import Sharding

from statevar.cells import access
from statevar.cells.placing import is_offloaded
from statevar.reports.render.tables import natural_bytes
from statevar.state.stored import cells_by_path
from statevar.state.variable import Variable


class Placement(NamedTuple):
    #: A description of each array that has been placed.
    by_path: dict[str, str]
    #: The most on any one device, and the total in host memory.
    device_bytes: int
    host_bytes: int


def placement_of(variables: Mapping[str, Variable]) -> Placement:
    """No value is read, so the variables may be abstract."""
    by_path, unplaced, on_host = {}, 0, 0
    by_devices: collections.Counter[frozenset[object]] = collections.Counter()
    for path, cell in cells_by_path(variables).items():
        binding = access.typed(cell)
        shape, sharding = binding.aval.shape, binding.layout.sharding
        block = shape if sharding is None else sharding.shard_shape(shape)
        size = math.prod(block) * binding.aval.dtype.itemsize
        if sharding is None:
            unplaced += size
            continue
        where = "on each device"
        if is_offloaded(sharding):
            on_host += size * sharding.num_devices
            where = f"in {sharding.memory_kind} for each device"
        else:
            by_devices[frozenset(sharding.device_set)] += size
        by_path[path] = f"{_spec_text(sharding)}, {natural_bytes(size)} {where}"
    by_device: collections.Counter[object] = collections.Counter()
    for devices, size in by_devices.items():
        by_device.update(dict.fromkeys(devices, size))
    if by_device:
        by_device[jax.local_devices()[0]] += unplaced
    return Placement(by_path, max(by_device.values(), default=unplaced), on_host)


def _spec_text(sharding: Sharding) -> str:
    if sharding.is_fully_replicated:
        return "replicated" if sharding.num_devices > 1 else "whole"
    return f"P{tuple(sharding.spec)}" if isinstance(sharding, jax.NamedSharding) else "split"
