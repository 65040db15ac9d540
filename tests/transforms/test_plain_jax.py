"""Inside a staged transform, plain JAX may read variables, though it caches by function."""

import concurrent.futures
import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import statevar as sv


def scanned(f):
    def body(carry, _):
        return f(carry), None

    return lambda x: jax.lax.scan(body, x, length=1)[0]


#: Each makes a function that gives JAX the same function object at every call.
PLAIN = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "cond": lambda f: lambda x: jax.lax.cond(x > 0, f, f, x),
    "ours in theirs": lambda f: jax.jit(sv.jit(f)),
    "nested": lambda f: jax.jit(scanned(jax.checkpoint(f))),
}
STAGED = {
    "jit": sv.jit,
    "remat": sv.remat,
    "cond": lambda f: lambda: sv.cond(True, f, f),
    "for_loop": lambda f: lambda: sv.for_loop(lambda _: f(), length=1)[0],
    "checkify": lambda f: lambda: sv.checkify(f)()[1],
}


def around_a_write(v, read):
    def f():
        before = read(1.0)
        v.value += 1
        with sv.VariableStack():
            v.value = 10.0
            in_stack = read(1.0)
        return jnp.stack([before, in_stack, read(1.0), sv.grad(read, wrt=v)(1.0)])

    return f


@pytest.mark.parametrize("staged", STAGED)
@pytest.mark.parametrize("plain", PLAIN)
def test_values_are_current_and_gradients_flow(plain, staged):
    v = sv.TrainVar(2.0)
    f = STAGED[staged](around_a_write(v, PLAIN[plain](lambda x: x * v * v)))
    assert_allclose([f(), f()], [[4, 100, 9, 6], [9, 100, 16, 8]])


@pytest.mark.parametrize("plain", PLAIN)
def test_no_tracer_leaks(plain, no_leaks):
    v = sv.TrainVar(2.0)
    f = sv.jit(around_a_write(v, PLAIN[plain](lambda x: x * v * v)))
    assert_allclose([f(), f()], [[4, 100, 9, 6], [9, 100, 16, 8]])


def test_lanes_and_gradients_around_the_staged_function():
    v = sv.TrainVar(jnp.array([1.0, 2.0]))
    read = jax.jit(lambda: (v * v).sum())
    f = sv.jit(lambda: read())
    assert_allclose(sv.vmap(f, mapped=v, axis_size=2)(), [1, 4])
    assert_allclose(sv.grad(f, wrt=v)(), [2, 4])
    with pytest.raises(sv.TraceError, match="freeze"):
        read()


def test_threads_that_share_a_function():
    v = sv.Variable(1.0)
    read = scanned(lambda x: x * v)

    def work(i):
        def f():
            v.value = i
            return read(1.0)

        with sv.VariableStack():
            return [float(sv.jit(f)()) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[i] * 3 for i in range(4)]


def test_a_function_that_reads_no_variable_stays_in_the_cache():
    v, traces = sv.Variable(1.0), []
    double = jax.jit(lambda x: traces.append(1) or 2 * x)

    @sv.jit
    def f():
        for _ in range(3):
            v.value = double(v.value)

    f()
    assert (v.value, traces) == (8, [1])


def test_the_model_can_be_collected():
    read, model = jax.jit(lambda ref: ref().w * 2, static_argnums=0), sv.Module()
    model.w = sv.TrainVar(1.0)
    assert sv.jit(lambda m: read(weakref.ref(m)))(model) == 2
    ref, model = weakref.ref(model.w), None
    gc.collect()
    assert ref() is None


def test_a_variable_that_is_an_argument_of_plain_jax():
    @jax.jit
    def f(k):
        def body(_, y):
            return jax.lax.fori_loop(0, 2, lambda _, y: y * k, y)

        def power():
            return jax.lax.fori_loop(0, 1, body, 1.0)

        first = power()
        k.value += 1
        return first, power()

    with pytest.warns(sv.StateWarning, match="empties all of JAX's caches"):
        assert f(sv.Parameter(2.0)) == (4, 9)
