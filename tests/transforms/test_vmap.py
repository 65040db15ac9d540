import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv

pytestmark = pytest.mark.usefixtures("no_leaks")

XS = jnp.arange(6.0).reshape(3, 2)


class Linear(sv.Module):
    def __init__(self, seed):
        self.rng = sv.RandomState(seed)
        self.w = sv.TrainVar(self.rng.normal((2,)), axis_names=("in",))

    def __call__(self, x):
        return x @ self.w


def test_per_example_gradients():
    model = Linear(0)
    grads = sv.vmap(sv.grad(lambda x: model(x) ** 2, wrt=model))(XS)
    assert_allclose(grads["w"], 2 * (XS @ model.w)[:, None] * XS, rtol=1e-6)


def test_per_example_state_with_shared_weights():
    gain = sv.TrainVar(2.0)
    hidden = sv.Variable(np.ones((2, 3)), batch_axis=1, axis_names=("unit",))

    def step(x):
        assert (hidden.shape, hidden.batch_axis, hidden.axis_names) == ((2,), None, ("unit",))
        hidden.value = hidden * gain + x
        return hidden

    assert_array_equal(sv.jit(sv.vmap(step, out_axes=-1, mapped=hidden))(XS), 2 + XS.T)
    assert_array_equal(hidden, 2 + XS.T)
    assert hidden.batch_axis == 1


def test_a_shared_write_happens_once_and_a_per_lane_one_is_refused():
    calls, mean = sv.Variable(0.0), sv.Variable(2)

    @sv.vmap(axis_name="lanes")
    def step(x):
        calls.value += 1
        mean.value = jax.lax.pmean(x, "lanes")

    step(XS)
    assert (calls, mean.tolist()) == (1, [2, 3])
    for write in (mean.update, lambda x: sv.cond(x[0] > 1, lambda: calls.update(5), lambda: None)):
        with pytest.raises(sv.TraceError, match=r"each example of a vmap.*test_vmap.*mapped="):
            sv.vmap(write)(XS)
    assert (calls, mean.tolist()) == (1, [2, 3])


def test_lanes_draw_from_split_keys_and_the_stream_advances():
    rng = sv.RandomState(0)
    draws = sv.vmap(lambda: sv.for_loop(lambda _: rng.uniform(), length=2), axis_size=3)()
    kept, fresh = jax.random.split(jax.random.key(0))
    lanes = [sv.RandomState(jax.random.fold_in(fresh, i)) for i in range(3)]
    assert_array_equal(draws, [[lane.uniform(), lane.uniform()] for lane in lanes])
    assert rng.value == kept
    nested = sv.vmap(sv.vmap(rng.uniform, axis_size=3), axis_size=3)()
    assert len(np.unique(nested)) == 9


def test_an_ensemble_is_made_trained_and_evaluated():
    def make(seed):
        model = Linear(seed)
        return model, sv.Optimizer(model, optax.adam(0.1))

    def train(model, optimizer):
        optimizer.update(sv.grad(lambda: (model(XS) ** 2).mean(), wrt=model)())

    models, optimizers = sv.vmap(make)(jnp.arange(3))
    assert (models.w.shape, models.w.axis_names) == ((3, 2), (None, "in"))
    step = sv.jit(sv.vmap(train))
    step(models, optimizers), step(models, optimizers)
    outputs = sv.vmap(Linear.__call__, in_axes=(0, None))(models, XS)
    for seed in range(3):
        model, optimizer = make(seed)
        train(model, optimizer), train(model, optimizer)
        assert_allclose(outputs[seed], model(XS), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit], ids=["plain", "jit"])
def test_plain_arrays_on_a_stacked_module_are_shared_or_refused(wrap):
    def make(seed, per_lane=False):
        model = Linear(seed)
        model.mask = jnp.array([1.0, 0.0]) * (seed if per_lane else 1)
        return model

    models = wrap(sv.vmap(make))(jnp.arange(3))
    assert_allclose(sv.vmap(lambda m: (m.w * m.mask).sum())(models), models.w[:, 0])
    for stack in (sv.vmap, lambda f: lambda seeds: sv.for_loop(f, seeds)):
        with pytest.raises(sv.TraceError, match=r"Linear\.mask.*sv\.Parameter"):
            wrap(stack(lambda seed: make(seed, per_lane=True)))(jnp.arange(3))


def test_loops_and_branches_differ_by_lane():
    steps = sv.Variable(3)

    def collatz(n):
        def advance(n):
            steps.value += 1
            return sv.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

        return sv.while_loop(lambda n: n > 1, advance, n)

    sv.vmap(collatz, mapped=steps)(jnp.array([1, 6, 7]))
    assert steps.tolist() == [0, 8, 16]


def test_axes_are_never_guessed():
    batched, plain = sv.Variable((3, 2), batch_axis=0), sv.Variable((2, 3))
    with pytest.raises(sv.StateError, match="mixes"):
        sv.vmap(lambda: 0, mapped=[batched, plain])()
    with pytest.raises(sv.ShapeError, match=r"has 2 and an argument has 3"):
        sv.vmap(lambda x: x, mapped=plain)(XS)
    with pytest.raises(sv.StateError, match="both axis 0 and axis 1"):
        sv.vmap(lambda a, b: 0, in_axes=(0, 1))(plain, plain)
    with pytest.raises(sv.StateError, match="both maps and shares"):
        sv.vmap(lambda a, b: 0, in_axes=(0, None))(plain, sv.var_list([plain]))
    sv.vmap(lambda v, x: v.update(x), in_axes=(1, 0))(plain, XS)
    assert_array_equal(plain, XS.T)


@pytest.mark.parametrize("stack", [lambda f, xs: sv.vmap(f)(xs), sv.for_loop])
def test_a_variable_with_no_path_is_not_stacked(stack):
    def make(x):
        module, gain = sv.Module(), sv.Parameter(x)
        module.scale = lambda y: gain * y
        return module

    with pytest.raises(sv.TraceError, match=r"no path leads to a Parameter in Module\.scale"):
        stack(make, jnp.arange(2.0))
    assert sv.jit(make)(3.0).scale(2) == 6


def test_sum_match_sums_outputs_as_in_jax_but_never_writes():
    gain, x = sv.Variable(2.0), jnp.arange(3.0)
    expected = jax.vmap(lambda x: 2.0 * x, out_axes=None, sum_match=True)(x)
    assert sv.vmap(lambda x: gain * x, out_axes=None, sum_match=True)(x) == expected
    with pytest.raises(sv.TraceError, match="each example of a vmap"):
        sv.vmap(gain.update, sum_match=True)(x)


def test_a_module_is_made_from_a_row_of_a_numpy_array():
    def make(rate):
        module = sv.Module()
        module.rate = sv.Parameter(rate)
        return module

    assert sv.vmap(make)(np.array([1.0, 2.0])).rate.value.tolist() == [1, 2]
