"""`record=` and `return_value=`, against a Python loop and plain JAX."""

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statevar as sv

XS = np.arange(7.0, dtype=np.float32)


class Leaky(sv.Module):
    def __init__(self):
        self.level, self.rng = sv.Variable((3,)), sv.RandomState(0)
        self.first = sv.VariableView(self.level, 0)

    def __call__(self, x):
        self.level = 0.5 * self.level + x
        return x + 0 * self.rng.normal()


def in_python(xs):
    levels = [0.0]
    for x in xs:
        levels.append(0.5 * levels[-1] + x)
    return levels[1:]


@pytest.mark.parametrize("every", [1, 3, 7, 8])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("how", ["compiled", "disabled", "bar"])
def test_history(every, reverse, how):
    model, order = Leaky(), -1 if reverse else 1
    options = {"record": model, "every": every, "reverse": reverse, "progress_bar": how == "bar"}
    with jax.disable_jit(how == "disabled"):
        ys, history = sv.for_loop(model, XS, **options)
    levels = in_python(XS[::order])
    assert list(history) == ["first", "level", "rng"] and ys.tolist() == XS.tolist()
    assert history["first"].tolist() == levels[every - 1 :: every][::order]
    assert history["level"].shape == (7 // every, 3) and model.first == levels[-1]


def test_scan_under_vmap_and_grad(no_leaks):
    def recorded(xs):
        model = Leaky()
        count, _, history = sv.scan(
            lambda n, x: (n + 1, model(x)), 0, xs, record=[model.first], every=2
        )
        assert list(history) == ["0"]
        return count * (history["0"] ** 2).sum()

    def plain(xs):
        return 7 * sum(level**2 for level in in_python(xs)[1::2])

    xs = np.stack([XS, -2 * XS])
    assert_allclose(sv.jit(sv.vmap(sv.grad(recorded)))(xs), jax.vmap(jax.grad(plain))(xs), 1e-5)


def test_constrained_and_structured_values():
    rate, voltage = sv.Variable(1.0, transform=sv.positive()), sv.Variable(0.0 * u.mV)

    def step(_):
        rate.value += 1
        voltage.value += 1.0 * u.volt

    _, history = sv.for_loop(step, length=5, record={"rate": rate, "voltage": voltage}, every=2)
    assert_allclose(history["rate"], [3, 5], rtol=1e-5)
    assert_allclose(history["voltage"] / u.volt, [2, 4], rtol=1e-5)


def test_only_the_recorded_steps_take_memory():
    level = sv.Variable((1000,))
    run = sv.jit(
        lambda: sv.for_loop(
            lambda _: level.update(level + 1), length=10_001, record=level, every=1000
        )
    )
    memory = run.lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 25 * level.nbytes


def test_a_second_loop_compiles_nothing(compilations):
    model = Leaky()
    for _ in range(2):
        compilations.clear()
        sv.for_loop(model, XS, record=sv.variables(model, "level"), every=2)
    assert not compilations


def test_mistakes():
    model = Leaky()
    with pytest.raises(TypeError, match="VariableView"):
        sv.for_loop(model, XS, record={"level": model.level[:2]})
    with pytest.raises(ValueError, match="from 1 up"):
        sv.for_loop(model, XS, record=model, every=0)
    with pytest.raises(ValueError, match="was not given"):
        sv.for_loop(model, XS, every=2)


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "vector_grad"])
def test_return_value(name):
    calls = sv.Variable(0.0)

    def squares(x):
        calls.value += 1
        return {"y": x**2}, "aux"

    derivative, value, aux = getattr(sv, name)(squares, has_aux=True, return_value=True)(XS)
    expected = 2 * XS if name == "vector_grad" else np.diag(2 * XS)
    assert_allclose(jax.tree.leaves(derivative)[0], expected)
    assert (value["y"].tolist(), aux, calls) == ((XS**2).tolist(), "aux", 1)
    assert getattr(sv, name)(jnp.sin, return_value=True)(0.0) == (1, 0)


@pytest.mark.parametrize("every", [1, 3, 9])
@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit, jax.disable_jit()])
def test_functions_are_evaluated_at_the_recorded_steps_only(every, wrap):
    voltages, evaluations = sv.Variable(jnp.array([0.0, 2.0])), sv.Variable(0.0)

    def mean():
        evaluations.value += 1
        return voltages.mean()

    def simulate():
        record = {"mean": mean, "all": voltages}
        return sv.for_loop(
            lambda x: voltages.update(voltages + x), jnp.ones(7), record=record, every=every
        )[1]

    history, steps = wrap(simulate)(), np.arange(every, 8, every)
    assert history["mean"].tolist() == history["all"].mean(1).tolist() == (steps + 1).tolist()
    assert evaluations == len(steps)
