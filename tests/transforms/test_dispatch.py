"""However a step came to be warm, JAX dispatches it in C++, as it does a hand-written one."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import statevar as sv

_scales = itertools.count(2)


def goes_through_python(call):
    called = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(before)
    return "cache_miss" in called


def test_the_probe_tells_a_cold_call_from_a_warm_one():
    by_hand, x = jax.jit(lambda x: x + 1), jnp.ones(8)
    assert goes_through_python(lambda: by_hand(x))
    assert not goes_through_python(lambda: by_hand(x))


class Accumulator(sv.Module):
    def __init__(self, count):
        self.totals = sv.var_list(sv.Variable(8) for _ in range(count))
        self.scale = next(_scales)  # so that no two share an executable

    @sv.jit
    def step(self, x):
        for total in self.totals:
            total += x * self.scale


def committed(x):
    return jax.device_put(x, jax.devices()[0])


def sharded(x):
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    return jax.device_put(x, NamedSharding(mesh, P("data")))


#: Enough variables to be passed as they are, donated, and packed.
counts = pytest.mark.parametrize("count", [1, 16, 50])


def check_warm(model, *batches):
    expected = np.asarray(model.totals[0].value)
    for x in batches * 3:
        model.step(x)
    for x in batches:
        assert not goes_through_python(lambda x=x: model.step(x))
    np.testing.assert_array_equal(model.totals[0], expected + 4 * len(batches) * model.scale)


@counts
@pytest.mark.parametrize("place", [jnp.asarray, np.asarray, committed, sharded])
def test_wherever_the_batch_is(count, place):
    check_warm(Accumulator(count), place(np.ones(8, np.float32)))


@counts
def test_after_lowering(count):
    model, x = Accumulator(count), jnp.ones(8)
    model.step.lower(x)
    check_warm(model, x)


@counts
def test_after_assigning_a_committed_array(count):
    model, x = Accumulator(count), jnp.ones(8)
    model.step(x)
    model.totals[0].value = committed(x)
    check_warm(model, x)


def test_batches_in_two_places_take_turns_without_compiling(compilations):
    model, batches = Accumulator(1), (jnp.ones(8), committed(jnp.ones(8)))
    check_warm(model, *batches)
    assert "jit(step)" in compilations
    compilations.clear()
    check_warm(model, *batches)
    assert "jit(step)" not in compilations
