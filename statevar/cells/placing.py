"""Keeping an array where its variable lives: on which devices, in which memory, in which order."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental import layout as jax_layout
from jax.sharding import Sharding

from statevar import _jax
from statevar._util.dtypes import is_key

DEVICE_MEMORY = "device"


def is_offloaded(sharding: Sharding | None) -> bool:
    return sharding is not None and sharding.memory_kind not in (None, DEVICE_MEMORY)


def sharding_to_keep(value: Any) -> Sharding | None:
    """A concrete value's sharding, or None if it is on one device, as arrays are by default."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        return sharding if isinstance(sharding.mesh, jax.sharding.Mesh) else None
    if sharding is None or sharding.num_devices > 1 or is_offloaded(sharding):
        return sharding
    return None if axis_order(value) is None else sharding


def axis_order(value: Any) -> tuple[int, ...] | None:
    """The order in which a device stores the axes, if it was given another than the usual one."""
    if not _jax.is_committed(value) or value.ndim < 2 or is_key(value.dtype):
        return None
    order = getattr(value.format.layout, "major_to_minor", None)
    return None if order is None or list(order) == sorted(order) else tuple(order)


def destination(sharding: Sharding | None, order: tuple[int, ...] | None) -> Any:
    """What `jax.device_put` and `out_shardings` take for both."""
    if sharding is None or order is None:
        return sharding
    return jax_layout.Format(jax_layout.Layout(order), sharding)


def copy_in_order(value: jax.Array, order: tuple[int, ...]) -> jax.Array:
    """A copy on the same devices, whose axes are stored in `order`.

    JAX 0.10.2 scrambles an array in an unusual order if it copies or moves it in any other way.
    """
    with jax.disable_jit(False):  # JAX changes the order by a compiled function
        return jax.device_put(value, destination(value.sharding, order), may_alias=False)


def placed(
    value: jax.Array, sharding: Sharding | None, order: tuple[int, ...] | None = None
) -> jax.Array:
    """`value` laid out as these say.

    In a trace it is only split. Its memory and order are left to the step that stores it, since JAX
    cannot differentiate a move to the host.
    """
    if sharding is None:
        return value
    if not isinstance(value, _jax.Tracer) and _jax.current_trace() is _jax.EAGER:
        if value.sharding != sharding:
            if axis_order(value) is not None and not _jax.is_on_host(value):
                value = copy_in_order(value, tuple(range(value.ndim)))
            value = jax.device_put(value, sharding)
        if order is not None and axis_order(value) != order:
            value = copy_in_order(value, order)
        return value
    value = fetched(value)
    if not isinstance(sharding, jax.NamedSharding) and sharding.num_devices == 1:
        return value
    if is_offloaded(sharding):
        sharding = sharding.with_memory_kind(DEVICE_MEMORY)
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        return jax.device_put(value, sharding)
    return jax.lax.with_sharding_constraint(value, sharding)


def sent_home(value: jax.Array, sharding: Any) -> jax.Array:
    """A value that leaves a trace, in the memory where its variable lives."""
    sharding = getattr(sharding, "sharding", sharding)  # it may be a `destination`
    is_moved = is_offloaded(sharding) and not _jax.is_on_host(value)
    return jax.device_put(value, jax.memory.Space.Host) if is_moved else value


def fetched(value: jax.Array) -> jax.Array:
    """`value` in the memory of its devices. JAX does not compute with an array on the host."""
    return jax.device_put(value, jax.memory.Space.Device) if _jax.is_on_host(value) else value
