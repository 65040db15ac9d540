"""Compiling a staged function: which variables are packed or donated, and XLA's side of it.

Nothing here refers to a variable, so a fresh model of the same shapes shares the executable.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax

from statevar import _jax
from statevar.core.convert import is_key
from statevar.transforms import pack_math

# Measured on CPU; docs/performance.md gives the reasons.
DONATE_FROM_BYTES = 1 << 17
PACK_UP_TO_BYTES = 1 << 12
PACK_FROM_COUNT = 48
PACK_LENGTH = 16
FEWEST_OF_ONE_FORMULA = 8

_MOST_SHARED = 128


class Port(NamedTuple):
    """One array that goes in or out of the executable, for one variable or a pack of them."""

    form: Literal["plain", "owned", "key", "pack"]
    #: The positions of its variables among the jaxpr's inputs, or () if it is only written.
    #: A pack that is only read has None for the rows that are not needed.
    inputs: tuple[int | None, ...]
    #: The same among the jaxpr's outputs, or () if it is only read.
    outputs: tuple[int, ...]
    dtype: Any
    sharding: Any


class State(NamedTuple):
    """One variable as the jaxpr sees it."""

    input: int | None
    output: int | None
    aval: _jax.Aval
    keeps_type: bool
    sharding: Any


def choose_ports(
    jaxpr: _jax.Jaxpr, states: Sequence[State], donate: bool, pack: bool
) -> list[tuple[Port, list[int]]]:
    """The ports, each with its variables' positions in `states`; the written ones come first.

    The choice follows from the jaxpr alone, so that a resumed run rounds as the original did.
    """
    chosen: list[tuple[Any, list[int]]] = []
    small: dict[_jax.Aval, list[int]] = {}
    for i, state in enumerate(states):
        is_updated = state.input is not None and state.output is not None and state.keeps_type
        size = state.aval.size * state.aval.dtype.itemsize
        fits_pack = pack and 0 < size <= PACK_UP_TO_BYTES and pack_math.can_stack(state.aval)
        if is_key(state.aval.dtype):
            chosen.append(("key", [i]))
        elif is_updated and fits_pack and state.sharding is None:
            small.setdefault(state.aval, []).append(i)
        else:
            is_large = is_updated and donate and size >= DONATE_FROM_BYTES
            chosen.append(("owned" if is_large else "plain", [i]))
    worthwhile = sum(len(group) for group in small.values() if len(group) > 1) >= PACK_FROM_COUNT
    length = PACK_LENGTH if worthwhile else 1
    for group in _by_formula(jaxpr, states, small.values()) if worthwhile else small.values():
        packs = [group[start : start + length] for start in range(0, len(group), length)]
        chosen += [("pack" if len(members) > 1 else "plain", members) for members in packs]

    def port(form: Any, members: list[State]) -> Port:
        inputs = tuple(state.input for state in members if state.input is not None)
        outputs = tuple(state.output for state in members if state.output is not None)
        return Port(form, inputs, outputs, members[0].aval.dtype, members[0].sharding)

    ports = [(port(form, [states[i] for i in members]), members) for form, members in chosen]
    return sorted(ports, key=lambda pair: not pair[0].outputs)


def _by_formula(
    jaxpr: _jax.Jaxpr, states: Sequence[State], groups: Iterable[list[int]]
) -> Iterator[list[int]]:
    """Split the groups so that `pack_math` can update whole packs."""
    outputs = {i: state.output for i, state in enumerate(states) if state.output is not None}
    kinships = pack_math.kinships(jaxpr, list(outputs.values()))
    for group in groups:
        families = collections.defaultdict(list)
        for i in sorted(group, key=lambda i: kinships[outputs[i]].leader):
            families[kinships[outputs[i]].formula].append(i)
        yield from (kin for kin in families.values() if len(kin) >= FEWEST_OF_ONE_FORMULA)
        yield sorted(
            i for kin in families.values() if len(kin) < FEWEST_OF_ONE_FORMULA for i in kin
        )


@dataclasses.dataclass(frozen=True)
class Signature:
    """The executable takes the constants, the ports that are read, and then the arguments.

    JAX too puts constants first. XLA's schedule follows the order, and another was 10% slower.
    """

    ports: tuple[Port, ...]
    constant_inputs: tuple[int, ...]
    in_shardings: tuple[Any, ...]
    out_shardings: tuple[Any, ...]
    donated_arguments: tuple[int, ...]
    jit_options: tuple[tuple[str, Any], ...]


class StaleConfig(Exception):
    """JAX wants to trace again, so its configuration may not be the one we traced under."""


class _Permission(threading.local):
    #: Set by a caller that has just compared JAX's configuration with the trace's.
    to_trace = False


permission = _Permission()

_shared: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_shared_lock = threading.Lock()


def shared_executable(jaxpr: _jax.Jaxpr, signature: Signature, name: str, key: Hashable) -> Any:
    """A jitted function for `jaxpr`; the same one as before if `key` was seen recently."""
    if key is None:
        return _jitted(jaxpr, signature, name)
    with _shared_lock:
        executable = _shared.pop((key, signature), None) or _jitted(jaxpr, signature, name)
        _shared[key, signature] = executable
        if len(_shared) > _MOST_SHARED:
            _shared.popitem(last=False)
    return executable


def _jitted(jaxpr: _jax.Jaxpr, signature: Signature, name: str) -> Any:
    read = [port for port in signature.ports if port.inputs]
    written = [port for port in signature.ports if port.outputs]
    first = len(signature.constant_inputs)
    fixed = first + len(read)

    def step(*arrays: Any) -> tuple[Any, ...]:
        if not permission.to_trace:
            raise StaleConfig
        closure: dict[int | None, Any] = dict(zip(signature.constant_inputs, arrays, strict=False))
        packs: dict[Any, Any] = {}
        for port, array in zip(read, arrays[first:], strict=False):
            closure.update(zip(port.inputs, _unloaded(port, array), strict=True))
            if port.form == "pack" and port.outputs:
                packs[port.inputs] = array
        closure.pop(None, None)  # the rows of a pack that are not needed
        inputs = [*(closure[i] for i in range(len(closure))), *arrays[fixed:]]
        stacked = [port.outputs for port in written if port.form == "pack"]
        results = pack_math.evaluate(jaxpr, inputs, packs, stacked)
        returned = range(sum(len(port.outputs) for port in written), len(jaxpr.outvars))
        return *(_loaded(port, results) for port in written), *(results[i] for i in returned)

    step.__name__ = step.__qualname__ = name
    options: dict[str, Any] = {
        key: dict(v) if key == "compiler_options" else v for key, v in signature.jit_options
    }
    if any(sharding is not None for sharding in signature.in_shardings):
        options["in_shardings"] = (None,) * fixed + signature.in_shardings
    out_shardings = (*(port.sharding for port in written), *signature.out_shardings)
    if any(sharding is not None for sharding in out_shardings):
        options["out_shardings"] = out_shardings
    donated = [i for i, port in enumerate(read, first) if port.form == "owned"]
    donated += [fixed + i for i in signature.donated_arguments]
    return jax.jit(step, donate_argnums=donated, **options)


def _unloaded(port: Port, array: Any) -> Sequence[Any]:
    if port.form == "pack":
        # Otherwise each row's users become a kernel of their own, and compiling takes far longer.
        return jax.lax.optimization_barrier(pack_math.unstack(array))
    return [jax.random.wrap_key_data(array, dtype=port.dtype) if port.form == "key" else array]


def _loaded(port: Port, results: dict[Any, Any]) -> Any:
    value = results[port.outputs if port.form == "pack" else port.outputs[0]]
    return jax.random.key_data(value) if port.form == "key" else value
