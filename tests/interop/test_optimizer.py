import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import statevar as sv

START = {"b": jnp.array([0.5]), "layers.0": jnp.array([1.0, -2.0])}


class Model(sv.Module):
    def __init__(self):
        self.b, self.layers = sv.TrainVar(START["b"]), [sv.TrainVar(START["layers.0"])]
        self.tied, self.setting = [[self.layers[0]]], sv.Parameter(1.0)

    def loss(self):
        return ((self.layers[0] * self.tied[0][0] - self.b) ** 2).sum()


def loss_by_hand(params):
    return ((params["layers.0"] ** 2 - params["b"]) ** 2).sum()


TRANSFORMATIONS = {
    "sgd": optax.sgd(0.01),
    "masked adamw": optax.adamw(0.1, mask={"b": False, "layers.0": True}),
    "accumulated": optax.MultiSteps(optax.adam(0.1), 2),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "adafactor": optax.adafactor(0.1),
    "plateau": optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau(patience=1)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_matches_optax(name):
    model, tx = Model(), optax.with_extra_args_support(TRANSFORMATIONS[name])
    optimizer = sv.Optimizer(model, TRANSFORMATIONS[name])

    @sv.jit
    def step():
        value, grads = sv.value_and_grad(model.loss, wrt=model)()
        optimizer.update(grads, value=value)

    @jax.jit
    def by_hand(params, state):
        value, grads = jax.value_and_grad(loss_by_hand)(params)
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for _ in range(4):
        step()
        params, state = by_hand(params, state)
    for path, variable in sv.variables(model, sv.TrainVar).items():
        assert_allclose(variable, params[path], rtol=1e-5)
    assert optimizer.step == 4


def test_its_paths_cover_only_its_state():
    optimizer = sv.Optimizer(Model(), optax.sgd, learning_rate=0.1, momentum=0.9)
    assert list(sv.variables(optimizer)) == ["state.0.trace.b", "state.0.trace.layers.0", "step"]


def test_any_target_trains_each_variable_once():
    w, fixed = sv.TrainVar(1.0), sv.Variable(1.0)
    for target in (w, [w, w, fixed], sv.var_dict(w=w)):
        sv.Optimizer(target, optax.sgd(0.25)).update(sv.grad(lambda: w * fixed, wrt=target)())
    assert (w, fixed) == (0.25, 1)


def test_bad_updates_change_nothing():
    model = Model()
    optimizer, grads = sv.Optimizer(model, optax.adam(0.1)), sv.grad(model.loss, wrt=model)()
    with pytest.raises(sv.MathError, match=r"missing \['layers.0'\]"):
        optimizer.update({"b": grads["b"]})
    with pytest.raises(sv.ShapeError, match=r"gradient of 'layers.0'"):
        optimizer.update(grads | {"layers.0": jnp.ones(1)})
    model.b = sv.TrainVar(1)
    with pytest.raises(sv.StateError, match=r"replaced \(\['b'\]\)"):
        optimizer.update(grads)
    assert optimizer.step == 0 and model.layers[0].tolist() == [1, -2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_the_copied_model(duplicate):
    model = Model()
    model.optimizer = sv.Optimizer(model, optax.sgd, learning_rate=1.0, momentum=0.5)
    twin = duplicate(model)
    twin.optimizer.update(jax.tree.map(jnp.ones_like, START))
    assert (model.b, twin.b) == (0.5, -0.5)


def test_an_abstract_model_gives_abstract_state():
    optimizer = sv.Optimizer(sv.eval_shape(Model), optax.adam(0.1))
    moment = sv.variables(optimizer)["state.0.mu.layers.0"]
    assert moment.shape == (2,)
    with pytest.raises(sv.StateError, match="abstract"):
        moment.value  # noqa: B018


def test_settings_and_state_can_be_changed_between_steps():
    def moved(optimizer, change):
        step = sv.jit(lambda: optimizer.update(jnp.float32(1)))
        w.value = 0
        step(), step(), change(optimizer), step()
        return -w.item()

    w, rate = sv.TrainVar(0.0), sv.Parameter(1.0)
    assert moved(sv.Optimizer(w, optax.sgd, learning_rate=rate), lambda _: rate.update(5)) == 7
    plain = sv.Optimizer(w, optax.sgd, learning_rate=1.0)
    assert moved(plain, lambda o: o.settings.update(learning_rate=5.0)) == 7
    injected = sv.Optimizer(w, optax.inject_hyperparams(optax.sgd)(1.0))
    assert moved(injected, lambda o: o.state["hyperparams"].update(learning_rate=5.0)) == 7


def test_an_ensemble_sweeps_a_setting():
    def make(rate):
        w = sv.TrainVar((2,))
        return w, sv.Optimizer(w, optax.sgd, learning_rate=sv.Parameter(rate))

    w, optimizer = sv.vmap(make)(jnp.array([1.0, 10.0]))
    sv.vmap(lambda w, optimizer: optimizer.update(jnp.ones(2)))(w, optimizer)
    assert w.tolist() == [[-1, -1], [-10, -10]]
    assert list(sv.variables(optimizer)) == ["settings.learning_rate", "step"]
