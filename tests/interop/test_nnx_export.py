"""`to_nnx`, against the same module trained by statevar."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import statevar as sv

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


class Net(sv.Module):
    def __init__(self):
        self.rng = sv.RandomState(0)
        self.weights = [sv.TrainVar(X[i : i + 3], axis_names=(None, "out")) for i in range(2)]
        self.tied = self.weights[0]
        self.mean = sv.Variable((3,))
        self.first_mean = sv.VariableView(self.mean, 0)
        self.norm = sv.from_nnx(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
        self.label = "a"

    def __call__(self, x):
        x = self.norm(jnp.tanh(x @ self.weights[0] @ self.weights[1]) @ self.tied)
        if self.training:
            self.mean.value = 0.9 * self.mean + 0.1 * x.max(0)
            x = x * self.rng.bernoulli(0.8, x.shape)
        return x - self.first_mean

    @sv.jit
    def reset(self):
        self.mean[...] = 1.0

    def relabel(self):
        self.label = "b"
        self.mean[...] = 5.0


def loss(model):
    return jnp.mean((model(X) - 1) ** 2)


def numbers(module):
    return sv.variables(module, lambda _, v: not isinstance(v, sv.RandomState)).dict_data()


def test_it_trains_under_nnx_and_its_values_come_back():
    model, reference, tx = Net(), Net(), optax.sgd(0.05, momentum=0.9)
    exported = sv.to_nnx(model)
    assert isinstance(exported, nnx.Module)
    optimizer, our_optimizer = (
        nnx.Optimizer(exported, tx, wrt=nnx.Param),
        sv.Optimizer(reference, tx),
    )
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(loss)(m)))
    our_step = sv.jit(lambda: our_optimizer.update(sv.grad(loss)(reference)))
    for _ in range(20):
        step(exported, optimizer)
        our_step()
    assert not model.mean.any()
    sv.variables(model).assign(sv.variables(sv.from_nnx(exported)))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), numbers(model), numbers(reference)
    )
    assert model.rng.value == reference.rng.value


def test_paths_kinds_and_names_are_kept():
    model = Net()
    exported = sv.to_nnx(model)
    for kinds in ((sv.Variable, nnx.Variable), (sv.TrainVar, nnx.Param)):
        paths = {".".join(path) for path, _ in nnx.to_flat_state(nnx.state(exported, kinds[1]))}
        assert paths == set(sv.variables(model, kinds[0]))
    assert exported.tied.get_metadata("out_sharding") == (None, "out")
    back = sv.from_nnx(exported)
    assert type(back) is Net and back.tied is back.weights[0]


def test_eval_and_other_methods():
    exported, reference = sv.to_nnx(Net()), Net().eval()
    exported.eval()
    nnx.jit(lambda m: m.reset())(exported)
    reference.reset()
    np.testing.assert_allclose(nnx.jit(lambda m: m(X))(exported), reference(X), atol=1e-5)
    exported.train()
    np.testing.assert_allclose(exported(X), reference.train()(X), atol=1e-5)


def test_a_changed_attribute_is_refused_and_nothing_is_kept():
    exported = sv.to_nnx(Net())
    with pytest.raises(sv.StateError, match="'label'"):
        exported.relabel()
    assert not exported.mean[...].any()


def test_a_closure_over_the_original_is_refused():
    model = Net()
    model.peek = lambda: model.mean.value
    with pytest.raises(sv.StateError, match="mean"):
        sv.to_nnx(model).peek()


def test_a_wrapped_module_goes_back_to_its_own_class():
    original = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    model = sv.from_nnx(original).eval()
    model.layers[0].bias[...] = 1.0
    back = sv.to_nnx(model)
    assert type(back) is nnx.Sequential
    np.testing.assert_allclose(nnx.jit(lambda m: m(X))(back), original.layers[0](X) + 1, atol=1e-6)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"sv\.Module"):
        sv.to_nnx(nnx.Dropout(0.5))


def test_it_comes_back_as_its_own_class_from_inside_an_nnx_model():
    exported = sv.to_nnx(Net())
    model = sv.from_nnx(nnx.Sequential(exported, exported))
    assert type(model.layers[0]) is Net and model.layers[0] is model.layers[1]
    assert list(sv.variables(model.layers[0])) == list(sv.variables(Net()))
    with pytest.raises(sv.StateError, match=r"tie at '1\.mean'"):
        sv.from_nnx((nnx.List([exported.mean]), exported))


def test_an_attribute_that_the_methods_would_not_see_is_refused():
    first, second = sv.to_nnx(Net()), sv.to_nnx(Net())
    first.label, second.norm.momentum = "b", 0.5
    with pytest.raises(sv.StateError, match="'label'"):
        first(X)
    with pytest.raises(sv.StateError, match=r"'norm\.momentum'"):
        sv.from_nnx(second)
