import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv
from tests.models.layers import FIRST, MAKERS, SECOND, Dense, Ours, X, by_hand, kernels


def test_modules():
    model = Ours()
    model.tied, model.flax = model.first, MAKERS["nnx"]()
    assert list(sv.modules(model)) == ["", "first", "flax", "flax.first", "flax.second", "second"]
    assert sv.modules(model, "tied") == {"first": model.first}
    assert list(sv.modules(model, (Dense, nnx.Linear), sv.Not("*second"))) == [
        "first",
        "flax.first",
    ]
    assert list(sv.modules(model, lambda path, module: module is model.flax)) == ["flax"]


def transformation():
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.5))


@pytest.mark.parametrize("how", ["module", "stack", "minimize"])
def test_an_earlier_optimizer_leaves_a_frozen_variable_alone(make, how):
    model = make()
    target = sv.variables(model, sv.TrainVar) if how == "stack" else model
    optimizer = sv.Optimizer(target, transformation())

    @sv.jit
    def step():
        if how == "minimize":
            return optimizer.minimize(lambda: model(X).sum())
        return optimizer.update(sv.grad(lambda: model(X).sum(), wrt=target)())

    sv.freeze(model, "*first.*")
    second, state = SECOND, transformation().init(SECOND)
    for _ in range(3):
        step()
        grad = jax.grad(lambda w: by_hand(X, FIRST, w).sum())(second)
        updates, state = transformation().update(grad, state, second)
        second += updates
    assert_array_equal(kernels(model)[0], FIRST)
    assert_allclose(kernels(model)[1], second, rtol=1e-5)
    sv.unfreeze(model)
    step(), step()
    trained = kernels(model)[0].value
    assert not np.array_equal(trained, FIRST)
    kernels(model)[0].trainable = False
    step()
    assert_array_equal(kernels(model)[0], trained)


def test_momentum_waits_while_its_variable_is_frozen():
    a, b = sv.TrainVar(0.0), sv.TrainVar(0.0)
    optimizer = sv.Optimizer([a, b], optax.sgd(1.0, momentum=0.5))
    for trainable in (True, False, False, True):
        a.trainable = trainable
        optimizer.update([1.0, 1.0])
    assert (a, b) == (-1 - 1.5, -1 - 1.5 - 1.75 - 1.875)


def test_lbfgs():
    a, b = sv.freeze(sv.TrainVar(1.0)), sv.TrainVar(0.0)
    optimizer = sv.Optimizer([a, b], optax.lbfgs())
    step = sv.jit(lambda: optimizer.minimize(lambda: (a + b - 5) ** 2 + a**2))
    for _ in range(4):
        step()
    assert_allclose([a, b], [1, 4], rtol=1e-5)


def test_a_tie_is_frozen_by_either_path():
    model = Ours()
    model.tied = model.first.kernel
    before = jax.tree.structure(model.tied)
    sv.freeze(model, "first.*")
    assert list(sv.grad(lambda: model(X).sum(), wrt=model)()) == ["second.kernel"]
    assert sv.summary(model).trainable_params == 4
    assert jax.tree.structure(sv.unfreeze(model.tied)) == before


def test_freezing_retraces_only_what_read_the_flag():
    model, other, traces = Ours(), Ours(), []
    forward = sv.jit(lambda: traces.append("forward") or model(X))
    backward = sv.jit(sv.grad(lambda: traces.append("backward") or other(X).sum(), wrt=other))
    for _ in range(2):
        forward(), backward()
        sv.freeze(model)
    assert traces == ["forward", "backward"]


def test_inside_a_transform():
    model = Ours()

    def of_second():
        sv.freeze(model.first)
        grads = sv.grad(lambda: model(X).sum(), wrt=model)()
        sv.unfreeze(model.first)
        return grads

    assert list(sv.jit(of_second)()) == ["second.kernel"] and model.first.kernel.trainable
    freezing = sv.jit(lambda: sv.freeze(model.second) and None)
    for _ in range(2):
        sv.unfreeze(model)
        freezing()
        assert not model.second.kernel.trainable


def test_plain_jax_that_has_traced_the_flag_gives_a_warning():
    model = Ours()
    pure = sv.pure(sv.grad(lambda: model(X).sum(), wrt=model), model)
    jax.jit(pure)(sv.variables(model).dict_data())
    with pytest.warns(sv.StateWarning, match="TrainVar.trainable has changed"):
        sv.freeze(model.first)


def test_mistakes():
    model = Ours()
    with pytest.raises(sv.StateError, match="select no TrainVar"):
        sv.freeze(model, "frist.*")
    with pytest.raises(sv.StateError, match="whole variables"):
        sv.freeze(sv.VariableView(model.first.kernel, 0))
    optimizer = sv.Optimizer(model, optax.sgd(0.1))
    with pytest.raises(sv.StateError, match=r"missing \['first.kernel'\]"):
        optimizer.update({"second.kernel": jnp.ones((2, 2))})
    with pytest.raises(sv.StateError, match="not frozen"):
        sv.grad(lambda: 0.0, wrt=sv.freeze(model))()
