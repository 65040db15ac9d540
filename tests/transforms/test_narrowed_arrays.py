"""JAX keeps its 32-bit copy of a 64-bit NumPy array. A change made in place must still be seen."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import statevar as sv

#: The contents of the first are watched, and those of the second are not.
SIZES = [4, 20_000]
CALLS = {
    "jit": lambda f, x: sv.jit(f)(x),
    "nested": lambda f, x: sv.jit(sv.jit(sv.grad(lambda x: f(x).sum())))(x),
    "remat": lambda f, x: sv.remat(f)(x),
    "for_loop": lambda f, x: sv.for_loop(f, x[None]),
    "cond": lambda f, x: sv.cond(x[0] > 0, f, f, x),
    "eval_shape": sv.eval_shape,
}
PLAIN = {
    "jit": jax.jit,
    "fori_loop": lambda f: lambda x: jax.lax.fori_loop(0, 1, lambda _, x: f(x), x),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("call", CALLS)
def test_eager_code_sees_a_change_after_a_trace(call, size, fails):
    table = np.zeros(size)

    def add(x):
        x += table
        if fails:
            raise KeyError
        return x

    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        CALLS[call](add, jnp.ones(size))
    table[:] = 2
    assert_array_equal(jnp.asarray(table), table)


def test_a_cleared_function_sees_a_large_array_that_another_has_traced():
    table = np.ones(SIZES[1])
    cleared, other = sv.jit(lambda x: x * table), sv.jit(lambda x: x + table)
    cleared(1.0), other(1.0)
    table[:] = 2
    cleared.clear_cache()
    assert_array_equal(cleared(3.0), 3 * table)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("plain", PLAIN)
def test_a_change_is_seen_through_plain_jax(plain, size):
    model = sv.Module()
    model.table = np.ones(size)
    step = sv.jit(PLAIN[plain](lambda x: x + model.table))
    for _ in range(3):
        assert_array_equal(step(jnp.ones(size)), 1 + model.table)
        model.table *= 2


@pytest.mark.parametrize("plain", PLAIN)
def test_a_cleared_function_sees_a_large_array_through_plain_jax(plain):
    table = np.ones(SIZES[1])
    other = jax.jit(lambda x: x + table)
    step = sv.jit(PLAIN[plain](lambda x: x * table))
    other(1.0), step(jnp.ones(SIZES[1]))
    table[:] = 2
    step.clear_cache()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_array_equal(step(jnp.ones(SIZES[1])), table)
    assert ["caches were emptied" in str(warning.message) for warning in caught] == [True]


def test_it_warns_where_jax_cannot_be_made_to_forget():
    table = np.zeros(4)
    holder = jax.make_jaxpr(lambda x: x + table)(1.0)
    table[:] = 2
    with pytest.warns(sv.StateWarning, match="old contents"):
        sv.jit(lambda x: x * table)(1.0)
    del holder
    assert_array_equal(sv.jit(lambda x: x * table)(1.0), table)
