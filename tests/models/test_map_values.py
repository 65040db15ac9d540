import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import statevar as sv
from tests.models.layers import FIRST, SECOND, Dense, Ours, X, by_hand, kernels


def halved(a):
    return a.astype(jnp.bfloat16)


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_mixed_precision(make, wrap, no_leaks):
    model = make()

    def loss():
        output = sv.map_values(halved, model, only=sv.TrainVar)(halved(X))
        assert output.dtype == jnp.bfloat16
        return output.sum()

    grads = wrap(sv.grad(loss, wrt=model))()
    expected = jax.grad(lambda ws: by_hand(halved(X), *map(halved, ws)).sum())([FIRST, SECOND])
    assert {grad.dtype for grad in grads.values()} == {np.dtype("float32")}
    assert_allclose(list(grads.values()), expected, atol=0.03)


def test_the_rest_is_shared_so_statistics_and_streams_go_on():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, reference = sv.from_nnx(build()), build()
    step = sv.jit(lambda: sv.map_values(lambda a: a + 0, model, only=nnx.Param)(X))
    for _ in range(3):
        assert_allclose(step(), reference(X), rtol=1e-5)
    assert_allclose(model.layers[0].mean, reference.layers[0].mean[...], rtol=1e-5)
    model.eval(), reference.eval()
    assert_allclose(step(), reference(X), rtol=1e-5)


class Linked(sv.Module):
    def __init__(self):
        self.layer = Dense(FIRST)
        self.layer.parent, self.tied = self, self.layer.kernel
        self.row = sv.VariableView(self.tied, 0)
        self.calls = [lambda x: self.layer(x), self.layer.__call__, sv.remat(self.layer)]
        self.calls.append(functools.partial(Dense.__call__, self.layer))
        self.gain, self.log = 1.0, []


def test_ties_views_and_closures_follow_the_copy():
    model = Linked()
    twin = sv.map_values(lambda a: 2 * a, model, only=sv.TrainVar)
    assert twin.tied is twin.layer.kernel and twin.layer.parent is twin
    assert twin.layer.calls is model.layer.calls and twin.log is not model.log
    assert_allclose(twin.row, 2 * FIRST[0])
    assert_allclose([call(X) for call in twin.calls], [2 * X @ FIRST] * 4)
    assert_allclose(model.tied, FIRST)


def test_a_trace_depends_on_what_it_reads_of_the_copy_and_on_no_more():
    model, traces = Linked(), []

    @sv.jit
    def read():
        traces.append(None)
        return sv.map_values(jnp.negative, model).gain

    whole = sv.jit(lambda: sv.map_values(jnp.negative, model.layer))
    assert read() == whole().parent.gain == 1
    model.log.append(0.5)
    assert read() == 1 and len(traces) == 1
    model.gain = 2.0
    assert read() == whole().parent.gain == 2


def test_averaging_with_others(make):
    model = make()
    average = sv.map_values(lambda a, b: a + b / 2, model, model, only=sv.TrainVar)
    assert_allclose(average(X), by_hand(X, 1.5 * FIRST, 1.5 * SECOND), rtol=1e-5)
    with pytest.raises(sv.StateError, match="no variable at"):
        sv.map_values(jnp.add, model, sv.Module())


def test_stacking_and_picking(make):
    members = [make(), sv.map_values(lambda a: 2 * a, make())]
    ensemble = sv.stack_modules(members)
    expected = [by_hand(X), by_hand(X, 2 * FIRST, 2 * SECOND)]
    assert_allclose(sv.vmap(lambda member: member(X))(ensemble), expected, rtol=1e-5)
    assert_allclose(sv.map_values(lambda a: a[1], ensemble)(X), expected[1], rtol=1e-5)
    assert_allclose(kernels(members[0])[0], FIRST)


def test_stacking_gives_what_vmap_makes():
    shared = sv.RandomState(0)

    def member(seed):
        model = Linked()
        model.shared, model.own = shared, sv.RandomState(seed)
        model.hidden = sv.Variable((1, 2), batch_axis=0, axis_names=["unit"])
        model.optimizer = sv.Optimizer(model.layer, optax.adam, learning_rate=0.1)
        return model

    ours, theirs = sv.stack_modules([member(0), member(1)]), sv.vmap(member)(jnp.arange(2))
    assert ours.shared is theirs.shared is shared and (ours.own == theirs.own).all()
    assert repr(sv.variables(ours)) == repr(sv.variables(theirs))
    one = sv.map_values(lambda a: a[1], ours, only=sv.Not("shared"))
    assert (one.hidden.batch_axis, one.hidden.axis_names) == (0, ("batch", "unit"))
    one.optimizer.update({"kernel": jnp.ones((2, 2))})
    assert_allclose(one.tied, FIRST - 0.1, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda m: setattr(m, "gain", 2.0), "gain"),
        (lambda m: m.layer.eval(), "the root"),
        (lambda m: m.log.append(np.ones(2)), "log"),
        (lambda m: setattr(m.layer, "calls", sv.Variable(3)), "layer.calls"),
    ],
)
def test_members_that_differ_are_refused(change, place):
    change(other := Linked())
    with pytest.raises(sv.StateError, match=f"differ at '{place}'"):
        sv.stack_modules([Linked(), other])


class Logarithmic(sv.TrainVar):
    @property
    def value(self):
        return jnp.exp(sv.TrainVar.value.fget(self))

    @value.setter
    def value(self, value):
        sv.TrainVar.value.fset(self, jnp.log(value))


def test_the_function_gets_and_gives_values():
    target = [sv.TrainVar(2.0, transform=sv.positive()), Logarithmic(0.0), sv.Variable({"a": 3.0})]
    bounded, computed, structured = sv.map_values(lambda a: 2 * a, target)
    assert_allclose([bounded.value, computed.value, structured["a"]], [4, 2, 6], rtol=1e-6)
    assert bounded.transform == sv.positive()
    stacked = sv.stack_modules([target, [bounded, computed, structured]])
    assert_allclose(
        [stacked[0].value, stacked[1].value, stacked[2]["a"]], [[2, 4], [1, 2], [3, 6]], 1e-6
    )


def test_an_abstract_model_and_a_long_chain():
    assert sv.map_values(halved, sv.eval_shape(Ours)).first.kernel.dtype == jnp.bfloat16
    head = None
    for _ in range(1500):
        link = sv.Module()
        link.next, head = head, link
    assert len(sv.modules(sv.map_values(halved, head))) == 1500


def test_an_error_names_the_variable():
    with pytest.raises(IndexError) as caught:
        sv.map_values(lambda a: a[0], Ours())
    assert "'first.calls'" in caught.value.__notes__[-1]


def test_a_step_along_a_gradient(make):
    model = make()
    grads = sv.grad(lambda: model(X).sum(), wrt=model)()
    moved = sv.map_values(lambda w, grad: w - 0.5 * grad, model, grads, only=sv.TrainVar)
    assert_allclose(kernels(moved), np.array([FIRST, SECOND]) - 0.5 * np.array([*grads.values()]))
    with pytest.raises(sv.StateError, match="raw one"):
        sv.map_values(jnp.add, {"w": sv.TrainVar(1.0, transform=sv.positive())}, {"w": 1.0})


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_casting_a_value_near_its_bound(wrap):
    share = sv.TrainVar(0.999, transform=sv.interval(0, 1))
    grad = wrap(sv.grad(lambda: sv.map_values(halved, share).raw.astype(float), wrt=share))()
    assert_allclose(grad, 1, rtol=0.02)
