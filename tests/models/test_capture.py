import gc
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import statevar as sv
from tests.models.layers import FIRST, SECOND, Dense, Ours, X, by_hand, layer_class, wrapped

AROUND = {
    "plain": lambda f: f,
    "jit": sv.jit,
    "remat": sv.remat,
    "vmap": sv.vmap,
    "grad": lambda f: lambda x: sv.grad(lambda x: (x.sum(), f(x)), has_aux=True)(x)[1],
    "nested": lambda f: sv.jit(sv.vmap(sv.remat(f))),
}


@pytest.mark.parametrize("outer", ["plain", "jit", "vmap", "grad"])
@pytest.mark.parametrize("inner", ["plain", "nested", "grad"])
def test_under_and_around_transforms(make, outer, inner, no_leaks):
    model = make()
    x = np.stack([X, 2 * X])
    forward = AROUND[inner](model)
    forward(x), forward(x[0])  # a cached trace must hide no call
    captured = AROUND[outer](sv.capture(forward, model, layer_class(model)))
    for _ in range(2):
        output, seen = captured(x)
        assert list(seen) == ["first", "second"]
        assert_allclose(seen["first"], [x @ FIRST], rtol=1e-5)
        assert_allclose([output, *seen["second"]], [by_hand(x)] * 2, rtol=1e-5)


def test_edit_and_the_gradient_of_an_activation(make):
    model = make()

    def total(shift):
        output, seen = sv.capture(model, model, "first", edit=lambda path, y: y + shift)(X)
        return output.sum(), seen

    grad, seen = sv.jit(sv.grad(total, has_aux=True))(jnp.ones((3, 2)))
    assert_allclose(seen["first"][0], X @ FIRST + 1)
    assert_allclose(grad, jax.grad(lambda y: (jnp.tanh(y) @ SECOND).sum())(X @ FIRST + 1), 1e-4)
    assert_allclose(model(X), by_hand(X), rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_gives_the_calls_that_python_would(reverse):
    layer = Dense(FIRST)

    def step(x):
        sv.for_loop(lambda k: layer(x * k), jnp.array([1.0, 2.0]))
        return sv.vmap(layer)(jnp.stack([x, -x]))

    def run():
        layer(X[0])
        sv.for_loop(step, X, reverse=reverse, remat=True)
        layer(X[1])

    expected = [X[0]]
    for x in X[::-1] if reverse else X:
        expected += x, 2 * x, np.stack([x, -x])
    for wrap in (lambda f: f, sv.jit):
        _, seen = wrap(sv.capture(run, {"layer": layer}))()
        for actual, x in zip(seen["layer"], [*expected, X[1]], strict=True):
            assert_allclose(actual, x @ FIRST)


def test_calls_that_cannot_be_listed_are_refused():
    model = Ours()
    pure = sv.pure(model, model)
    runs = {
        "a branch": lambda: sv.cond(True, model, jnp.sin, X),
        "unknown length": lambda: sv.while_loop(lambda x: x.sum() > 1e9, model, X),
        "JAX's or Flax's own": lambda: jax.jit(pure)(sv.variables(model).dict_data(), X),
    }
    for text, run in runs.items():
        run()
        with pytest.raises(sv.TraceError, match=text):
            sv.capture(run, model, "first")()


class SowsNnx(nnx.Module):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "doubled", 2 * x)
        self.sow(nnx.Intermediate, "doubled", 4 * x)
        return x


class SowsLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "doubled", 2 * x)
        self.sow("intermediates", "doubled", 4 * x)
        return x * self.param("gain", nn.initializers.ones, ())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Flax's, of sow outside nnx.capture
@pytest.mark.parametrize("build", [lambda: sv.from_nnx(SowsNnx()), lambda: wrapped(SowsLinen())])
def test_what_flax_layers_sow(build):
    model = {"block": build()}
    paths = list(sv.variables(model))
    assert_allclose(sv.jit(model["block"])(X), X)
    for wrap in (lambda f: f, sv.jit, sv.vmap):
        _, seen = wrap(sv.capture(model["block"], model))(X)
        assert_allclose(seen["block.doubled"], [2 * X, 4 * X])
    assert list(sv.variables(model)) == paths


class Doubled(Dense):
    def __call__(self, x):
        return self.helper(super().__call__(x))

    def helper(self, x):
        return 2 * x


class Cell(sv.Module):
    def update(self, x):
        return x + 1


def test_what_counts_as_a_call():
    layer, cell = Doubled(FIRST), Cell()
    model = {"a": layer, "tied": layer, "cell": cell, "unused": Cell()}
    _, seen = sv.capture(lambda x: cell.update(layer(x)), model, ("tied", Cell))(X)
    assert list(seen) == ["a", "cell"]
    assert_allclose([*seen["a"], *seen["cell"]], [2 * X @ FIRST, 2 * X @ FIRST + 1])


def test_other_threads_are_not_disturbed(make):
    model, outputs = make(), []
    step = sv.jit(model)

    def other():
        outputs.extend([model(X), step(X)])

    def run(x):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return model(x)

    for _ in range(20):
        _, seen = sv.capture(run, model, "second", edit=lambda path, y: 0 * y)(X)
        assert len(seen["second"]) == 1
    assert_allclose(outputs, [by_hand(X)] * 40, rtol=1e-5)


def test_a_compiled_capture_sees_changes_and_compiles_once(compilations):
    model, factor = Ours(), 1.0
    captured = sv.jit(sv.capture(model, model, "first", edit=lambda path, y: factor * y))
    captured(X)
    compilations.clear()
    captured(X)
    assert not compilations
    factor = 2.0
    assert_allclose(captured(X)[1]["first"][0], 2 * X @ FIRST)


def test_summaries_keep_no_memory(make):
    model = make()

    def used_after(count):
        for _ in range(count):
            sv.summary(model, X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    used_after(3)
    tracemalloc.start()
    try:
        used = [used_after(5) for _ in range(6)]
    finally:
        tracemalloc.stop()
    # A leak shows in every round. A table that other tests filled is resized in one at most.
    assert np.median(np.diff(used)) / 5 < 2000


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_a_copy_that_is_made_inside_counts_as_the_model(make, wrap):
    model = make()

    def doubled(x):
        return sv.map_values(lambda a: 2 * a, model, only=sv.TrainVar)(x)

    assert_allclose(wrap(sv.capture(doubled, model, "first"))(X)[1]["first"], [2 * X @ FIRST])


def test_a_missed_call_gives_a_warning():
    model = Ours()
    assert list(sv.capture(model.__call__, model, "")(X)[1]) == [""]
    with pytest.warns(sv.StateWarning, match="nothing was captured or edited"):
        sv.capture(model, model, "frist", edit=lambda path, y: 0 * y)(X)
    model.shortcut = sv.jit(model.first.__call__)
    with pytest.warns(sv.StateWarning, match="through Ours.shortcut"):
        sv.capture(model, model, "first")(X)
