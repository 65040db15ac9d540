"""Other libraries are given a model, and agree with the same problem written purely."""

from contextlib import nullcontext

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import statevar as sv

T = jnp.linspace(0, 1, 5)
Y = 2 * jnp.exp(-1.5 * T)


class Decay(sv.Module):
    def __init__(self):
        self.rate, self.size, self.drive = sv.TrainVar(1.0), sv.TrainVar(1.0), 0.0
        self.t, self.y = sv.Parameter(T), sv.Parameter(Y)

    def __call__(self, t, y, args):
        return self.drive - self.rate * y

    def residuals(self):
        return self.size * jnp.exp(-self.rate * self.t) - self.y

    def loss(self):
        return (self.residuals() ** 2).sum()


def residuals(params, y=Y):
    return params["size"] * jnp.exp(-params["rate"] * T) - y


def solved(field, args=None):
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.1, 1.0, args, max_steps=16).ys[0]


def test_diffrax():
    model = Decay()
    ours = sv.jit(sv.value_and_grad(lambda: solved(model), wrt=model.rate))
    theirs = jax.jit(jax.value_and_grad(lambda k, drive: solved(lambda t, y, _: drive - k * y)))
    for model.drive, model.rate in [(0.0, 1.0), (0.0, 2.0), (3.0, 2.0)]:
        assert_allclose(ours(), theirs(model.rate.value, model.drive), rtol=1e-5)


def test_diffrax_outside_jit():
    model = Decay()
    assert_allclose(solved(lambda t, y, k: -k * y, model.rate), 0.9**10, rtol=1e-5)
    with pytest.raises(Exception, match=r"Put sv\.jit around|not compatible"):
        solved(model)


def test_optimistix_finds_a_root():
    model = Decay()

    def root():
        solver = optimistix.Newton(1e-6, 1e-6)
        return optimistix.root_find(lambda y, _: y * y - model.rate, solver, 1.0).value

    f = sv.jit(sv.value_and_grad(root, wrt=model.rate))
    for model.rate in (4.0, 9.0):
        assert_allclose(f(), [model.rate**0.5, 0.5 / model.rate**0.5], rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_optimistix_fits(wrap):
    model, solver = Decay(), optimistix.LevenbergMarquardt(1e-6, 1e-6)
    f, start = sv.as_function(lambda _: model.residuals(), model)
    fit = wrap(lambda: f.assign(optimistix.least_squares(f, solver, start).value))
    for size in (2, 4):
        is_baked_in = size == 4 and wrap is not sv.jit
        with pytest.warns(sv.StateWarning, match="empties") if is_baked_in else nullcontext():
            model.y = Y * size / 2
        fit()
        assert_allclose([model.size, model.rate], [size, 1.5], rtol=1e-4)


def chain(log_density, start):
    nuts = blackjax.nuts(log_density, 0.1, jnp.ones(2), max_num_doublings=3)

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position["rate"]

    return jax.lax.scan(step, nuts.init(start), jax.random.split(jax.random.key(0), 5))[1]


def test_blackjax():
    model = Decay()
    f, start = sv.as_function(lambda: -model.loss(), model)
    expected = jax.jit(lambda: chain(lambda params: -(residuals(params) ** 2).sum(), start))()
    assert len(set(expected.tolist())) > 1
    assert_allclose(chain(f, start), expected, rtol=1e-4)


def test_scipy():
    def by_hand(x):
        return (residuals({"rate": x[0], "size": x[1]}) ** 2).sum()

    def minimum(f, start):
        return scipy.optimize.minimize(
            sv.jit(jax.value_and_grad(f)), start, jac=True, method="L-BFGS-B"
        ).x

    model = Decay()
    f, start = sv.as_function(model.loss, model, flat=True)
    f.assign(minimum(f, start))
    assert_allclose([model.rate, model.size], minimum(by_hand, np.ones(2)), rtol=1e-4)
    assert_allclose([model.rate, model.size], [1.5, 2], rtol=1e-3)


class Driven(sv.Module):
    def __init__(self):
        self.rate, self.drive = sv.TrainVar(1.0), sv.Parameter(0.1)

    def __call__(self, t, y):
        return self.drive - self.rate * y


def backsolved(field, args):
    term, adjoint = diffrax.ODETerm(field), diffrax.BacksolveAdjoint()
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.1, 1.0, args, adjoint=adjoint).ys[
        0
    ]


def steady_state(field, args):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Euler(),
        *(0.0, jnp.inf, 0.5, 1.0, args),
        event=diffrax.Event(diffrax.steady_state_event(1e-6, 1e-6, jnp.linalg.norm)),
        adjoint=diffrax.ImplicitAdjoint(),
    ).ys[0]


@pytest.mark.parametrize("solve", [backsolved, steady_state])
def test_adjoints_through_as_function_follow_the_parameters(solve):
    model = Driven()

    def loss():
        f, params = sv.as_function(model, model)
        return solve(lambda t, y, params: f(params, t, y), params) ** 2

    def by_hand(rate, drive):
        return solve(lambda t, y, args: args[1] - args[0] * y, (rate, drive)) ** 2

    ours, theirs = sv.jit(sv.grad(loss, wrt=model)), jax.jit(jax.grad(by_hand))
    for model.rate, model.drive in [(1.0, 0.1), (1.5, 2.0)]:
        assert_allclose(ours()["rate"], theirs(model.rate.value, model.drive.value), rtol=1e-4)


def test_an_adjoint_that_reads_variables_names_as_function():
    model = Driven()
    for field, args in [(lambda t, y, m: m(t, y), model), (lambda t, y, k: -k * y, model.rate)]:
        with pytest.raises(sv.TraceError, match=r"sv\.as_function"):
            sv.jit(sv.grad(lambda: backsolved(field, args), wrt=model))()  # noqa: B023


def test_an_attribute_that_plain_jax_has_traced_does_not_go_stale_in_silence():
    model = sv.Module()
    model.rate = 1.0
    jax.jit(lambda y: model.rate * y)(1.0)
    model.rate = 2.0  # that function is gone, so nothing is stale
    kept = jax.jit(lambda y: model.rate * y)
    kept(1.0)
    model.rate, model.other = 2.0, 0.0
    with pytest.warns(sv.StateWarning, match=r"Module\.rate has changed.*sv\.jit"):
        model.rate = 3.0


@pytest.mark.parametrize("inner", [sv.jit, jax.jit])
def test_it_does_not_go_stale_under_two_transforms_either(inner):
    model = sv.Module()
    model.rate = 1.0
    kept = inner(lambda y: model.rate * y)
    if inner is sv.jit:
        kept(1.0)
        kept = jax.jit(kept)
    jax.lax.map(lambda y: kept(y), jnp.float32([1]))
    kept(1.0)
    with pytest.warns(sv.StateWarning, match="rate has changed"):
        model.rate = 2.0
