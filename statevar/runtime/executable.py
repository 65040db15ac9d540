"""Turning a staged function and its ports into a `jax.jit`.

Nothing here refers to a variable, so a fresh model of the same shapes shares the executable.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from statevar import _jax
from statevar.cells.placing import sent_home
from statevar.runtime import pack_math
from statevar.runtime.jit_options import JitOptions
from statevar.runtime.ports import Carrier, Port

_MOST_SHARED = 128


@dataclasses.dataclass(frozen=True)
class Signature:
    """The executable takes the constants, the ports that are read, and then the arguments.

    JAX too puts constants first. XLA's schedule follows the order, and another was 10% slower.
    """

    ports: tuple[Port, ...]
    #: The positions of the constants among the jaxpr's inputs.
    constant_inputs: tuple[int, ...]
    options: JitOptions


class StaleConfig(Exception):
    """JAX wants to trace again, so its configuration may not be the one we traced under.

    Comparing configurations would cost a warm call more than all else that it does. JAX's dispatch
    compares them anyway, and this is how we learn that it found a difference.
    """


class _ThreadState(threading.local):
    retrace_allowed = False


_thread = _ThreadState()


@contextlib.contextmanager
def retrace_allowed() -> Iterator[None]:
    """For a caller that has just compared JAX's configuration with the trace's."""
    before, _thread.retrace_allowed = _thread.retrace_allowed, True
    try:
        yield
    finally:
        _thread.retrace_allowed = before


class Shared(NamedTuple):
    executable: jax.stages.Wrapped
    #: The one that it was first made for.
    jaxpr: _jax.Jaxpr


_shared: collections.OrderedDict[Hashable, Shared] = collections.OrderedDict()
_shared_lock = threading.RLock()


def shared_executable(jaxpr: _jax.Jaxpr, signature: Signature, name: str, key: Hashable) -> Shared:
    """A jitted function for `jaxpr`; the same one as before if `key` was seen recently."""
    if key is None:
        return Shared(_jitted(jaxpr, signature, name), jaxpr)
    with _shared_lock:
        # Taking it out and putting it back makes it the last to be dropped.
        known = _shared.pop((key, signature), None)
        shared = _shared[key, signature] = known or Shared(_jitted(jaxpr, signature, name), jaxpr)
        if len(_shared) > _MOST_SHARED:
            _shared.popitem(last=False)
    return shared


def _jitted(jaxpr: _jax.Jaxpr, signature: Signature, name: str) -> jax.stages.Wrapped:
    read = [port for port in signature.ports if port.inputs]
    written = [port for port in signature.ports if port.outputs]
    first_port = len(signature.constant_inputs)
    first_argument = first_port + len(read)

    def step(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        if not _thread.retrace_allowed:
            raise StaleConfig
        closure: dict[int | None, jax.Array] = {}
        closure.update(zip(signature.constant_inputs, arrays, strict=False))
        input_packs: dict[Any, jax.Array] = {}
        for port, array in zip(read, arrays[first_port:], strict=False):
            closure.update(zip(port.inputs, _values_in(port, array), strict=True))
            if port.carrier is Carrier.PACK and port.outputs:
                input_packs[port.inputs] = array
        closure.pop(None, None)  # the rows of a pack that are not needed
        inputs = [closure[i] for i in range(len(closure))] + list(arrays[first_argument:])

        output_packs = [port.outputs for port in written if port.carrier is Carrier.PACK]
        results = pack_math.evaluate(jaxpr, inputs, input_packs, output_packs)
        state = [_array_for(port, results) for port in written]
        first_output = sum(len(port.outputs) for port in written)
        outputs = [results[i] for i in range(first_output, len(jaxpr.outvars))]
        return *state, *outputs

    step.__name__ = step.__qualname__ = name
    options = signature.options
    donated = [i for i, port in enumerate(read, first_port) if port.is_donated]
    donated += [first_argument + i for i in options.donated]
    shardings = options.shardings(first_argument, [port.sharding for port in written])
    return jax.jit(step, donate_argnums=donated, **shardings, **options.for_compiling())


def _values_in(port: Port, array: jax.Array) -> Sequence[jax.Array]:
    if port.carrier is Carrier.PACK:
        # Otherwise each row's users become a kernel of their own, and compiling takes far longer.
        return jax.lax.optimization_barrier(pack_math.unstack(array))
    if port.carrier is Carrier.KEY_DATA:
        return [jax.random.wrap_key_data(array, dtype=port.dtype)]
    return [array]


def _array_for(port: Port, results: pack_math.Results) -> jax.Array:
    value = results[port.outputs if port.carrier is Carrier.PACK else port.outputs[0]]
    value = jax.random.key_data(value) if port.carrier is Carrier.KEY_DATA else value
    return sent_home(value, port.sharding)
