"""The cost of a checked assignment, beside the peers' writes."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
from contenders import PEERS, Cells
from timing import per_call

import statevar as sv

WRITES = 100


def _writer(cell, value):
    def write():
        for _ in range(WRITES):
            cell.value = value

    return write


def _nnx_writer(start, value):
    from flax import nnx

    cell = nnx.Variable(start)

    def write():
        for _ in range(WRITES):
            cell.set_value(value)

    return write


def _with_peers(start, value, **options):
    writers = {"statevar": _writer(sv.Variable(start, **options), value)}
    for name, peer in PEERS.items():
        if issubclass(peer, Cells):
            writers[name] = _writer(peer.library()[0](start), value)
    return writers | ({"Flax NNX": _nnx_writer(start, value)} if "nnx.jit" in PEERS else {})


def _statevar_only():
    x = jnp.ones(8)
    batched, sizes = sv.Variable((2, 8), batch_axis=0), [jnp.ones((3, 8)), jnp.ones((2, 8))]
    plain, view = sv.Variable(8), sv.VariableView(sv.Variable(16), slice(0, 8))

    def resize():
        for i in range(WRITES):
            batched.value = sizes[i % 2]

    def fail():
        for _ in range(WRITES):
            with contextlib.suppress(sv.ShapeError):
                plain.value = sizes[0]

    def in_stack():
        with sv.VariableStack():
            _writer(plain, x)()

    return {
        "batch axis, same size": _writer(sv.Variable((2, 8), batch_axis=0), sizes[1]),
        "batch axis, resized": resize,
        "through a view": _writer(view, x),
        "NumPy input": _writer(sv.Variable(8), np.ones(8)),
        "Python scalar": _writer(sv.Variable(()), 1.0),
        "in a VariableStack": in_stack,
        "traced": functools.partial(sv.eval_shape, lambda x: _writer(plain, x)(), x),
        "refused": fail,
    }


def run():
    """Rows of (case, {contender: seconds per write}, target)."""
    cases = {}
    for size, dtype in [(8, "float32"), (1 << 20, "float32"), (8, "bfloat16"), (8, "int32")]:
        cases[f"{dtype}[{size}]"] = _with_peers(jnp.zeros(size, dtype), jnp.ones(size, dtype))
    cases |= {name: {"statevar": write} for name, write in _statevar_only().items()}
    for case, writers in cases.items():
        times = per_call(writers, 0.01)
        yield f"write: {case}", {name: seconds / WRITES for name, seconds in times.items()}, 0.25
