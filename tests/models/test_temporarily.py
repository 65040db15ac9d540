import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import statevar as sv
from tests.models.layers import FIRST, SECOND, Ours, X, by_hand, kernels


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit, sv.remat])
@pytest.mark.parametrize("form", [lambda m: m, sv.variables, lambda m: sv.variables(m).dict_data()])
def test_weights_are_swapped_and_metrics_are_kept(make, wrap, form):
    model, total, rng = make(), sv.Variable(0.0), sv.RandomState(0)
    other, forward = sv.map_values(lambda a: 2 * a, model), sv.jit(model)
    forward(X)

    def evaluate():
        with sv.temporarily(sv.variables(model, sv.TrainVar), form(other)):
            total.value += forward(X).sum()
            return rng.normal()

    evaluate = wrap(evaluate)
    assert evaluate() != evaluate()
    assert_allclose(total, 2 * by_hand(X, 2 * FIRST, 2 * SECOND).sum(), rtol=1e-5)
    assert_allclose(kernels(model), [FIRST, SECOND])


def test_writes_are_undone_after_an_error_too():
    model = Ours()
    with pytest.raises(KeyError), sv.temporarily(model, {"first.kernel": SECOND}):
        assert_allclose(model(X), by_hand(X, SECOND), rtol=1e-5)
        raise KeyError
    assert_allclose(kernels(model), [FIRST, SECOND])
    assert model.first.calls == 0


def test_maml(no_leaks):
    w = sv.TrainVar(jnp.array([1.0, -1.0]))

    def loss(goal, w=w):
        return ((w - goal) ** 4).sum()

    def after_adapting(goal):
        with sv.temporarily(w):
            w.value -= 0.01 * sv.grad(loss, wrt=w)(goal)
            return loss(goal)

    def plain(w):
        return sum(loss(goal, w - 0.01 * jax.grad(loss, 1)(goal, w)) for goal in X)

    grad = sv.jit(sv.grad(lambda: sv.vmap(after_adapting)(X).sum(), wrt=w))()
    assert_allclose(grad, jax.grad(plain)(w.value), rtol=1e-4)
    assert w.tolist() == [1, -1]


def test_under_plain_jax():
    w = sv.TrainVar(1.0, transform=sv.positive())

    def at(raw):
        with sv.temporarily(w.raw, raw):
            return w.value

    assert_allclose(jax.jit(jax.grad(at))(0.0), 0.5)


def test_values_that_do_not_fit_change_nothing():
    model = Ours()
    wrong = [{"frist.kernel": FIRST}, model.first, {"first.kernel": SECOND, "second.kernel": X}]
    for values in wrong:
        with pytest.raises(sv.StateError), sv.temporarily(model, values):
            pytest.fail("the block ran")
    assert_allclose(kernels(model), [FIRST, SECOND])


def test_a_constrained_variable_is_given_a_value():
    w = sv.TrainVar(5.0, transform=sv.positive())
    with sv.temporarily(w, 0.125):
        assert_allclose(w.value, 0.125, rtol=1e-5)
    with pytest.raises(sv.StateError, match="raw value"), sv.temporarily({"w": w}, {"w": 0.125}):
        pytest.fail("the block ran")
