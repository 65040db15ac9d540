"""`sv.constrained`, and the warning for numbers that are taken as raw ones."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import statevar as sv

Y = np.array([0.3, -0.2, 0.5, 0.1])


class Gaussian(sv.Module):
    def __init__(self, noise=1.0):
        self.mean = sv.TrainVar(0.25)
        self.noise = sv.TrainVar(noise, transform=sv.positive())

    def loss(self):
        return by_hand({"mean": self.mean.value, "noise": self.noise.value})


def by_hand(values):
    return ((Y - values["mean"]) ** 2 / (2 * values["noise"] ** 2) + jnp.log(values["noise"])).sum()


VALUES = {"mean": jnp.float32(0.25), "noise": jnp.float32(0.4)}


def close(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=1e-6), dict(ours), theirs)


@pytest.mark.parametrize("name", ["grad", "jacfwd", "jacrev", "hessian"])
@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_derivatives_are_by_the_values(name, wrap):
    model = Gaussian(0.4)
    raw = model.noise.raw.value
    ours = wrap(getattr(sv, name)(model.loss, wrt=sv.constrained(model)))()
    close(ours, getattr(jax, name)(by_hand)(VALUES))
    assert model.noise.raw.value == raw


def test_jvp_and_vjp_are_by_the_values():
    model, expected = Gaussian(0.4), jax.grad(by_hand)(VALUES)
    own = sv.constrained(model)
    _, slope = sv.jvp(lambda _: model.loss(), (own,), ({"mean": 0.0, "noise": 1.0},))
    assert_allclose(slope, expected["noise"], rtol=1e-5)
    close(sv.vjp(lambda _: model.loss(), own)[1](1.0)[0], expected)


def test_a_target_may_be_marked_in_part():
    a, b = Gaussian(0.4), Gaussian(0.4)
    own, raw = sv.grad(lambda: a.loss() + b.loss(), wrt=[sv.constrained(a), b])()
    close(own, jax.grad(by_hand)(VALUES))
    assert_allclose(raw["noise"], own["noise"] * (1 - np.exp(-0.4)), rtol=1e-5)
    with pytest.raises(sv.StateError, match="inside and outside"):
        sv.grad(a.loss, wrt=[sv.constrained(a), a.noise])()


def within(model, target, values):
    with sv.temporarily(target, values):
        return model.noise.value


def through_pure(model, target, values):
    return sv.pure(lambda: model.noise.value, target)({"mean": 0.0, **values})[1]


def after(assign):
    return lambda model, target, values: (assign(target, values), model.noise.value)[1]


GIVING = {
    "assign": after(lambda t, values: sv.variables(t).assign({"mean": 0.0, **values})),
    "restore": after(lambda t, values: sv.restore({"mean": np.float32(0), **values}, t)),
    "temporarily": within,
    "pure": through_pure,
}


@pytest.mark.parametrize("give", GIVING.values(), ids=GIVING)
def test_given_numbers_are_values_for_a_marked_target_and_else_raw_with_one_warning(give):
    model, values = Gaussian(), {"noise": np.array(0.1, np.float32)}
    assert_allclose(give(model, sv.constrained(model), values), 0.1, rtol=1e-5)
    with pytest.warns(sv.StateWarning, match=r"sv\.constrained") as caught:
        assert_allclose(give(model, model, values), np.logaddexp(0, 0.1), rtol=1e-5)
        give(model, model, values)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_typed_number_warns_even_in_a_mapping_that_was_handed_out():
    stack = sv.variables(Gaussian())
    with pytest.warns(sv.StateWarning, match=r"sv\.constrained"):
        stack.assign(stack.dict_data() | {"noise": 0.1})


def test_round_trips_are_quiet(tmp_path):
    model, other = Gaussian(0.4), Gaussian()
    data = sv.variables(model).dict_data()
    sv.variables(Gaussian()).assign(jax.device_get(data))
    sv.variables(model).assign(jax.tree.map(lambda x: x + 0, data))
    sv.variables(Gaussian()).assign(jax.jit(sv.pure(model.loss, model))(data)[0])
    sv.save(tmp_path / "saved", sv.constrained(model))
    for target in (other, sv.constrained(other)):
        other.noise = 1.0
        sv.restore(tmp_path / "saved", target)
        assert other.noise.raw.value == model.noise.raw.value
    sv.restore(sv.load_arrays(tmp_path / "saved"), Gaussian())


def test_as_function_and_the_values_that_are_handed_out(tmp_path):
    model = Gaussian(0.4)
    own = sv.constrained(model)
    function, start = sv.as_function(model.loss, own)
    close(start, VALUES)
    close(own.dict_data(), VALUES)
    close(jax.grad(function)(start), jax.grad(by_hand)(VALUES))
    function.assign({"mean": 0.0, "noise": 2.0})
    sv.save_safetensors(tmp_path / "w.safetensors", own)
    close(safetensors.numpy.load_file(tmp_path / "w.safetensors"), {"mean": 0.0, "noise": 2.0})
    for target in (Gaussian(), sv.constrained(Gaussian())):
        sv.restore(tmp_path / "w.safetensors", target)
        close(sv.constrained(target).dict_data(), {"mean": 0.0, "noise": 2.0})


def test_a_value_outside_the_bounds_changes_nothing():
    model = Gaussian(0.4)
    with pytest.raises(sv.StateError, match="noise"):
        sv.constrained(model).assign({"mean": 7.0, "noise": -1.0})
    close(sv.constrained(model).dict_data(), VALUES)


def test_an_optimizer_takes_the_same_steps_with_either_kind_of_gradient():
    a, b, c = Gaussian(), Gaussian(), Gaussian()
    sv.Optimizer(a, optax.sgd(0.1)).update(sv.grad(a.loss, wrt=a)())
    own = sv.constrained(b)
    sv.Optimizer(own, optax.sgd(0.1)).update(sv.grad(b.loss, wrt=own)())
    sv.Optimizer(sv.constrained(c), optax.sgd(0.1)).minimize(c.loss)
    assert a.noise < 0.9
    assert_allclose([b.noise, c.noise], [a.noise, a.noise], rtol=1e-5)


def test_functions_that_deal_in_no_numbers_see_the_model_itself(tmp_path):
    model = Gaussian(0.4)
    own = sv.constrained(model)
    assert sv.modules(own) == sv.modules(model)
    assert str(sv.summary(own)) == str(sv.summary(model))
    assert str(sv.stats(own)) == str(sv.stats(model))
    close(pickle.loads(pickle.dumps(own)).dict_data(), VALUES)
    stacked = sv.stack_modules([own, sv.constrained(Gaussian(2.0))])
    assert_allclose(sv.constrained(stacked).dict_data()["noise"], [0.4, 2.0], rtol=1e-5)
    sv.freeze(own)
    assert not model.noise.trainable
    with pytest.raises(AttributeError, match=r"\.target"):
        own.loss()


@pytest.mark.parametrize("select", [lambda target: target, sv.variables])
def test_a_model_file_keeps_the_mark(select, tmp_path):
    own = select(sv.constrained(Gaussian()))
    optimizer = sv.Optimizer(own, optax.sgd, learning_rate=0.1)
    sv.save_model(tmp_path / "optimizer", optimizer)
    loaded = sv.load_model(tmp_path / "optimizer")
    for each in (optimizer, loaded):
        each.update(VALUES)
    close(loaded.target.dict_data(), dict(own.dict_data()))
    sv.save_model(tmp_path / "model", own)
    close(sv.load_model(tmp_path / "model").dict_data(), dict(own.dict_data()))


@pytest.mark.parametrize("value", [1e-2, 1e-7, 1e-12])
def test_derivatives_stay_exact_near_a_bound(value):
    v = sv.TrainVar(value, transform=sv.positive())
    curvature = sv.jit(sv.hessian(lambda: v * v / 2 + v, wrt=sv.constrained(v)))()
    assert_allclose(curvature, 1, rtol=1e-6)
    function, _ = sv.as_function(lambda: (v + 1) ** 2, sv.constrained(v))
    assert jax.grad(function)(0.0) == 2
    assert jnp.isnan(jax.jit(function)(-1.0))


def test_arrays_that_were_handed_out_in_the_other_terms_warn(tmp_path):
    model = Gaussian()
    own, raw = sv.constrained(model), sv.variables(model)
    sv.save(tmp_path / "saved", own)
    with pytest.warns(sv.StateWarning, match="is a raw one"):
        sv.restore(sv.load_arrays(tmp_path / "saved"), own)
    model.noise = 1.0
    with pytest.warns(sv.StateWarning, match="is a raw one"):
        own.assign(raw.dict_data())
    with pytest.warns(sv.StateWarning, match="taken as its raw"):
        raw.assign(own.dict_data())


def test_a_compiled_function_notices_that_its_stack_is_now_marked():
    model = Gaussian(0.4)
    chosen = sv.variables(model)
    slope = sv.jit(lambda: sv.grad(model.loss, wrt=chosen)())
    slope()
    chosen = sv.variables(sv.constrained(model))
    close(slope(), jax.grad(by_hand)(VALUES))
