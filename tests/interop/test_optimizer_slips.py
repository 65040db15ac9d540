"""Optimizers that would not do what their users take them to do."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import statevar as sv

IN_JIT = pytest.mark.parametrize("inside", [lambda f: f, sv.jit], ids=["eager", "in jit"])


class Net(sv.Module):
    def __init__(self):
        self.w = sv.TrainVar(jnp.ones(2))

    def __call__(self):
        return (self.w**2).sum()


@IN_JIT
def test_a_loss_that_uses_none_of_the_variables_warns(inside):
    old, model = Net(), Net()
    optimizer, compiled = sv.Optimizer(old, optax.sgd(0.1)), sv.jit(old)
    with pytest.warns(
        sv.StateWarning, match="uses none of this optimizer's variables, such as 'w'"
    ):
        inside(lambda: optimizer.minimize(model))()
    for loss in (compiled, compiled, lambda: sv.cond(True, old, model), lambda: 0 * old()):
        inside(lambda loss=loss: optimizer.minimize(loss))()
    w = sv.TrainVar(1.0)
    sv.Optimizer(w, optax.sgd(0.1)).minimize(lambda: w)


@IN_JIT
@pytest.mark.parametrize("target", [lambda m: m, sv.variables], ids=["module", "its variables"])
def test_an_update_of_a_model_that_is_lost_warns(inside, target):
    model = Net()
    optimizer = sv.Optimizer(target(model), optax.sgd(0.1))
    inside(lambda m: optimizer.update(sv.grad(Net.__call__)(m)))(model)
    model = Net()
    with pytest.warns(sv.StateWarning, match="nothing else holds"):
        inside(lambda m: optimizer.update(sv.grad(Net.__call__)(m)))(model)


@IN_JIT
def test_a_master_copy_does_not_warn(inside):
    def train(optimizer, working):
        inside(lambda: optimizer.update(sv.grad(Net.__call__)(working())))()

    model = Net()
    train(sv.Optimizer(copy.deepcopy(model), optax.sgd(0.1)), lambda: model)
    held = sv.Optimizer(model, optax.sgd(0.1))
    train(held, Net)
    alone = sv.Optimizer(Net(), optax.sgd(0.1))
    train(alone, lambda: sv.map_values(lambda x: x, alone.target))


@pytest.mark.parametrize(
    "tx", [optax.adam, optax.inject_hyperparams(optax.sgd)], ids=["adam", "injected"]
)
def test_assigning_the_step_says_how_to_move_a_schedule(tx):
    schedule, w = optax.linear_schedule(1.0, 0.0, 10), sv.TrainVar(0.0)
    optimizer = sv.Optimizer(w, tx(schedule))
    for assign in (optimizer.step.update, lambda n: setattr(optimizer, "step", jnp.int32(n))):
        with pytest.warns(sv.StateWarning, match="does not move the schedule") as caught:
            assign(5)
    exec(str(caught[0].message).rpartition(": ")[2], {"optimizer": optimizer, "step": 7})
    optimizer.step.value = 7
    optimizer.minimize(lambda: 1.0 * w)
    assert float(w) == pytest.approx(-float(schedule(7)), rel=1e-4)
    sv.restore(sv.variables(optimizer).dict_data(), optimizer)


def test_with_no_schedule_the_step_is_only_a_count():
    optimizer = pickle.loads(pickle.dumps(sv.Optimizer(Net(), optax.adam, learning_rate=0.1)))
    optimizer.step.value = 5
    assert optimizer.step == 5


def test_a_sweep_of_learning_rates():
    def sweep(make):
        def with_weight(rate):
            w = sv.TrainVar(1.0)
            return w, make(w, rate)

        w, optimizer = sv.vmap(with_weight)(jnp.array([0.125, 0.25]))
        sv.vmap(lambda w, each: each.minimize(lambda: w**2))(w, optimizer)
        return w.value.tolist()

    for make in (
        lambda w, rate: sv.Optimizer(w, optax.sgd(rate)),
        lambda w, rate: sv.Optimizer(w, optax.sgd, learning_rate=rate),
    ):
        with pytest.raises(sv.TraceError, match=r"factory.*sv\.Parameter\(rate\)"):
            sweep(make)
    fixed = sweep(lambda w, rate: sv.Optimizer(w, optax.sgd, learning_rate=sv.Parameter(rate)))
    assert fixed == [0.75, 0.5]


def test_an_optimizer_made_under_jit_keeps_its_traced_rate():
    w = sv.TrainVar(1.0)
    sv.jit(lambda rate: sv.Optimizer(w, optax.sgd(rate)))(0.25).minimize(lambda: w**2)
    assert w.value == 0.5


def test_the_line_that_the_error_gives_carries_the_moments_over():
    model = Net()
    model.head, model.gone = sv.TrainVar(jnp.ones(2)), sv.TrainVar(1.0)
    old = sv.Optimizer(model, optax.adam(0.1))
    old.minimize(lambda: model() + model.head.sum())
    model.head, model.extra = sv.TrainVar(jnp.ones(3)), sv.TrainVar(1.0)
    del model.gone
    with pytest.raises(sv.StateError, match="carry the moments") as refusal:
        old.minimize(model)
    new = sv.Optimizer(model, optax.adam(0.1))
    exec(str(refusal.value).rpartition(": ")[2], {"sv": sv, "old": old, "new": new})
    moments = new.state[0]["mu"]
    assert moments["w"].value.tolist() == pytest.approx([0.2, 0.2]) and not moments["head"].any()


def test_a_value_comes_out_of_a_backward_rule_as_the_error_says():
    w, seen = sv.TrainVar(2.0), sv.Variable(0.0)
    tap = jax.custom_vjp(lambda x, slot: x)
    tap.defvjp(lambda x, slot: (x, None), lambda _, g: (seen.update(g) or g, g))
    with pytest.raises(sv.TraceError, match=r"Cannot assign.*gradient of that"):
        sv.grad(lambda: tap(w.value, seen.value) ** 2, wrt=w)()
    tap.defvjp(lambda x, slot: (x, None), lambda _, g: (g, g))
    assert sv.grad(lambda: tap(w.value, seen.value) ** 2, wrt=[w, seen])() == [4, 4]


def test_nested_dicts_keep_their_keys_and_serve_a_line_search():
    target = {"layers": [{"0": sv.TrainVar(1.0)}], "w": sv.TrainVar({"w": jnp.ones(2)})}
    target["layers"][0]["0"].scale = sv.TrainVar(2.0)
    flat = copy.deepcopy(target)
    optimizers = sv.Optimizer(target, optax.lbfgs(), nested=True), sv.Optimizer(flat, optax.lbfgs())
    for optimizer, each in zip(optimizers, (target, flat), strict=True):
        arrays = lambda each=each: jax.tree.leaves(sv.variables(each).dict_data())  # noqa: E731
        sv.jit(optimizer.minimize, static_argnums=0)(
            lambda f=arrays: sum((x**4).sum() for x in f())
        )
    seen = jax.tree.map(jnp.shape, optimizers[0].optax_state[0].params)
    assert seen == {"layers": {0: {"0": (), "0.scale": ()}}, "w": {"w": (2,)}}
    assert sv.variables(optimizers[0]).keys() == sv.variables(optimizers[1]).keys()
    assert target["w"]["w"].tolist() == pytest.approx(flat["w"]["w"].tolist())
