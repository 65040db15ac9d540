"""Programs that seem to say one thing and do another get the right answer, or a message."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import io_callback
from numpy.testing import assert_allclose

import statevar as sv


def residual(x):
    x += jnp.tanh(x)
    return x + 0


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit, sv.remat])
def test_an_operator_that_overwrites_a_differentiated_weight(wrap):
    w = sv.TrainVar(1.0)
    forward = wrap(lambda: residual(w))
    forward()  # so that a cached trace is used below
    with pytest.warns(sv.StateWarning, match=r"operator at .*test_surprises.py:\d+ overwrites"):
        sv.grad(forward, wrt=w)()


def test_deliberate_writes_under_a_gradient():
    m, other = sv.Module(), sv.TrainVar(1.0)
    m.w, m.list = sv.TrainVar(1.0), [sv.TrainVar(1.0)]

    def loss():
        m.w.value += 1
        m.w += 1
        m.list[0] *= 2
        return m.w * m.list[0] + residual(other)

    assert sv.grad(loss, wrt=m)() == {"list.0": 6, "w": 2}


def test_one_model_as_a_differentiated_and_a_fixed_argument():
    m = sv.Module()
    m.inner = sv.Module()
    m.inner.w = sv.TrainVar(3.0)

    def loss(online, target):
        return online.inner.w * target.inner.w

    with pytest.warns(sv.StateWarning, match="same Module"):
        sv.grad(loss)(m, m)
    with pytest.warns(sv.StateWarning, match="same Module"):
        sv.grad(loss)(m, target=m)
    assert sv.grad(loss)(m, copy.deepcopy(m)) == {"inner.w": 3}
    assert sv.grad(loss, wrt=m)(m, m) == {"inner.w": 6}
    assert sv.grad(lambda part, whole: loss(whole, whole))(m.inner, m) == {"w": 6}


def test_complex_parameters():
    z = sv.TrainVar(1 + 1j)
    optimizer, gradient = sv.Optimizer(z, optax.sgd(0.25)), sv.grad(lambda: abs(z) ** 2, wrt=z)
    optimizer.update(gradient(), conjugate=True)
    assert_allclose(z.value, 0.5 + 0.5j, rtol=1e-6)
    optimizer.update(gradient().conj(), conjugate=False)
    assert_allclose(z.value, 0.25 + 0.25j, rtol=1e-6)
    with pytest.warns(sv.StateWarning, match="conjugate=True"):
        optimizer.update(gradient())


def test_a_loop_that_returns_the_module_which_it_changes():
    m = sv.Module()
    m.v = sv.Variable(0.0)

    def step(_):
        m.v += 1
        return m

    assert_allclose(sv.for_loop(lambda x: sv.variables(step(x)), length=3)["v"], [1, 2, 3])
    with pytest.warns(sv.StateWarning, match="only the last value of Variable 'v'"):
        sv.for_loop(step, length=3)


def test_update_of_a_stack_copies_no_values():
    online, target = {"w": sv.TrainVar(1.0)}, {"w": sv.TrainVar(0.0)}
    with pytest.warns(sv.StateWarning, match="stack.assign"):
        sv.variables(target).update(sv.variables(online))
    sv.variables(target).update(target, more=online["w"])
    sv.variables(target).assign(sv.variables(online))
    assert target["w"].value == 1


CALLBACKS = [jax.debug.callback, lambda f: io_callback(f, None, ordered=True)]


@pytest.mark.parametrize("call_back", CALLBACKS)
def test_a_write_in_a_callback(call_back):
    count, rate, log = sv.Variable(0.0), sv.Parameter(1.0), sv.Variable(0.0)

    def run(written):
        @sv.jit
        def step():
            count.value += rate
            call_back(lambda: written.update(written + 10))

        step()

    run(log)
    assert (count.value, log.value) == (1, 10)
    with pytest.warns(sv.StateWarning, match="went on with the old value"):
        run(rate)
    with pytest.raises(sv.TraceError, match="One would undo the other"):
        run(count)


class Mode(sv.Module):
    def __call__(self):
        return self.training


def test_nnx_view_sets_the_mode():
    exported = nnx.List([sv.to_nnx(Mode())])
    assert nnx.view(exported, deterministic=True)[0]() is False
    assert nnx.view(exported, use_running_average=True)[0]() is False
    assert exported[0]() is True
    with pytest.raises(sv.StateError, match="one mode"):
        nnx.view(exported, deterministic=True, use_running_average=False)


class Millivolts(np.ndarray):
    unit = "mV"


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (np.ones(2).view(Millivolts), "the unit mV"),
        ([np.ones(()).view(Millivolts)] * 2, "the unit mV"),
        (np.ma.array([1.0, 999.0], mask=[0, 1]), "masked entries"),
        ([1.0, np.ma.masked], "masked entries"),
    ],
)
def test_units_and_masks_are_not_stripped(value, problem):
    with pytest.raises(sv.DTypeError, match=problem):
        sv.Variable(value)
    with pytest.raises(sv.DTypeError, match=problem):
        sv.Variable((2,)).value = value


def test_a_masked_array_with_nothing_masked_is_its_data():
    assert_allclose(sv.Variable(np.ma.array([1.0, 2.0])).value, [1, 2])


@pytest.mark.parametrize("module", [np, jnp])
def test_floats_and_ints_are_not_stacked_in_silence(module):
    with pytest.warns(sv.StateWarning, match="stacked into one"):
        sv.Variable((module.zeros(1), module.array([16777217])))
    assert sv.Variable((module.zeros(1), module.ones(1))).shape == (2, 1)
