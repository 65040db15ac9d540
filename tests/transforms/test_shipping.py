"""Compiling ahead of time, exporting, and the two ways to look for bad numbers."""

import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_allclose

import statevar as sv

X = jnp.arange(6.0).reshape(2, 3)


class Norm(sv.Module):
    def __init__(self):
        self.w, self.mean, self.gain = sv.TrainVar(jnp.full(3, 2.0)), sv.Variable((3,)), 1.0
        self.rng = sv.RandomState(0)
        self.counts = [sv.Variable((2,)) for _ in range(40)]  # enough for a pack
        self.large = sv.Variable((1 << 19,))  # and for donation

    def __call__(self, x, power=1):
        if self.training:
            self.mean += x.mean(0) + self.rng.normal()
            for count in (*self.counts, self.large):
                count += 1
        return {"y": self.gain * self.w * x**power - self.mean, "a": None}

    @sv.jit
    def step(self, x):
        return self(x)


def assert_same_state(first, second):
    for a, b in zip(sv.variables(first).values(), sv.variables(second).values(), strict=True):
        assert (a == b).all() if isinstance(a, sv.RandomState) else np.allclose(a, b)


@pytest.mark.parametrize("example", [X, jax.ShapeDtypeStruct(X.shape, X.dtype)])
def test_a_compiled_function_is_called_as_the_function_is(example, compilations):
    model, twin = Norm(), Norm()
    lowered = sv.jit(lambda m, x: m(x)).lower(model, example)
    compiled = lowered.compile()
    assert isinstance(lowered, jax.stages.Lowered) and isinstance(compiled, jax.stages.Compiled)
    assert compiled.memory_analysis() is not None
    compilations.clear()
    for _ in range(3):
        result = compiled(model, X)
        assert list(result) == ["y", "a"]
        assert_allclose(result["y"], twin(X)["y"], rtol=1e-5)
        model.counts[0].value = twin.counts[0].value = jnp.ones(2)
    assert_same_state(model, twin)
    assert "jit(<lambda>)" not in compilations


def test_methods_keywords_and_static_arguments():
    model = Norm().eval()
    assert_allclose(model.step.lower(X).compile()(X)["y"], 2 * X)
    assert_allclose(Norm.step.lower(model, X).compile()(model, X)["y"], 2 * X)
    jitted = sv.jit(model.__call__, static_argnames="power")
    by_position, by_name = jitted.lower(X, 2).compile(), jitted.lower(x=X, power=2).compile()
    for result in (by_position(X, 2), by_position(X), by_name(power=2, x=X), by_name(x=X)):
        assert_allclose(result["y"], 2 * X**2)
    with pytest.raises(TypeError, match="same modules, variables and static values"):
        by_name(x=X, power=3)


def test_a_compiled_function_refuses_what_it_was_not_made_for():
    model = Norm()
    compiled = sv.jit(lambda m, x: m(x)).lower(model, X).compile()
    with pytest.raises(TypeError, match="same modules"):
        compiled(Norm(), X)
    with pytest.raises(TypeError, match="types differ"):
        compiled(model, X[:1])
    with pytest.raises(sv.TraceError, match="inside a transform"):
        sv.jit(compiled)(model, X)
    model.gain = 3.0
    with pytest.raises(sv.StateError, match="gain changed from 1"):
        compiled(model, X)
    assert_same_state(model, Norm())


def test_the_flat_call():
    total = sv.Variable(1.0)
    compiled = sv.jit(lambda x: total.update(total + x) or -x).lower(jnp.float32(1)).compile()
    assert compiled(jnp.float32(5), jnp.float32(2)) == (7, -2)
    assert total == 1
    compiled = sv.jit(lambda x, step=2.0: total.update(total + x * step)).lower(1.0).compile()
    with pytest.warns(sv.StateWarning, match="not those that were lowered"):
        compiled(1.0, 7.0)


ANY_BATCH = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), jnp.float32)


def test_an_export_with_a_target_is_that_of_pure():
    model = Norm()
    values = sv.variables(model).dict_data()
    for args in ([ANY_BATCH], [values, ANY_BATCH]):
        new, result = sv.export(model, model)(*args).call(values, X)
        twin = Norm()
        assert_allclose(result["y"], twin(X)["y"], rtol=1e-5)
        assert_allclose(new["mean"], twin.mean, rtol=1e-5)
    model.eval()  # an export is finished, so this gives no warning


def with_a_local(x):
    total = sv.Variable(x.shape)
    total += x
    return total.value


GAIN = sv.Parameter(2.0)
BATCHED = {
    "vmap": sv.vmap(lambda row: row * GAIN),
    "draws": lambda x: (lambda rng: sv.vmap(lambda row: row + rng.normal())(x))(sv.RandomState(0)),
    "scan": lambda x: sv.scan(lambda c, row: (c + row * GAIN, c), jnp.zeros(3), x, reverse=True)[1],
    "length": lambda x: sv.for_loop(lambda _: GAIN.value, length=x.shape[0]),
    "fori_loop": lambda x: sv.fori_loop(0, x.shape[0], lambda i, c: c + x[i] * GAIN, jnp.zeros(3)),
    "local": with_a_local,
    "plain scan": lambda x: jax.lax.scan(lambda c, row: (c, row * GAIN), 0, x)[1],
    "grad": sv.grad(lambda x: (x * x * GAIN).sum()),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_symbolic_batch(name):
    exported = sv.export(BATCHED[name], None)(ANY_BATCH)
    for x in (X, jnp.ones((5, 3))):
        assert_allclose(exported.call(x), sv.jit(BATCHED[name])(x), rtol=1e-6)


def test_what_cannot_be_exported():
    model = Norm()
    with pytest.raises(sv.TraceError, match=r"call eval\(\)"):
        sv.export(model, None)(X)
    with pytest.raises(TypeError, match="Close over it"):
        sv.export(Norm.__call__, model)(model, X)


def test_a_serialized_function_needs_no_statevar(tmp_path):
    model = Norm()
    (tmp_path / "pure").write_bytes(sv.export(model.rng.normal, {"rng": model.rng})().serialize())
    (tmp_path / "fixed").write_bytes(sv.export(model.eval(), None)(ANY_BATCH).serialize())
    script = """
import sys, pathlib, jax, numpy as np
pure, fixed = (jax.export.deserialize(pathlib.Path(n).read_bytes()) for n in ("pure", "fixed"))
print(pure.call({"rng": jax.random.key(0)})[1], fixed.call(np.ones((4, 3), "f4"))["y"].sum())
print("statevar" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    draw, total, is_imported = output.split()
    assert_allclose([float(draw), float(total)], [model.rng.normal(), 24], rtol=1e-6)
    assert is_imported == "False"


CHECKED = {
    "alone": sv.checkify,
    "in jit": lambda f: sv.jit(sv.checkify(f)),
    "of jit": lambda f: sv.checkify(sv.jit(f)),
    "of a loop": lambda f: sv.checkify(lambda x: sv.for_loop(f, jnp.full(1, x))[0]),
    "in a loop": lambda f: lambda x: sv.for_loop(sv.checkify(f), jnp.full(1, x)),
    "of a branch": lambda f: sv.checkify(lambda x: sv.cond(x > 0, f, f, x)),
    "of grad": lambda f: sv.checkify(lambda x: sv.value_and_grad(f)(x)[0]),
}


@pytest.mark.parametrize("name", CHECKED)
def test_checkify_keeps_the_writes(name):
    level = sv.Variable(3.0)

    def drain(amount):
        level.value -= amount
        checkify.check(level >= 0, "empty at {}", level.value)
        return level.value

    checked = CHECKED[name](drain)
    error, left = checked(2.0)
    assert (error.get(), left) == (None, 1)
    error, left = checked(2.0)
    assert "empty at -1.0" in error.get()
    assert left == level == -1


def test_checkify_names_the_line_of_a_nan():
    w = sv.TrainVar(-1.0)
    error, _ = sv.checkify(lambda name: jnp.log(w), checkify.float_checks)("any argument")
    assert "nan generated by primitive: log" in error.get()


@pytest.mark.parametrize(
    "wrap",
    [
        sv.jit,
        lambda f: sv.jit(sv.jit(f)),
        lambda f: lambda: sv.for_loop(lambda _: f(), length=2),
        lambda f: lambda: sv.cond(True, f, f),
        lambda f: lambda: sv.grad(lambda x: x * sv.jit(f)())(1.0),
    ],
)
def test_debug_nans_shows_the_line(wrap):
    w, calls = sv.TrainVar(200.0), sv.Variable(0.0)

    def layer():
        calls.value += 1
        return jnp.sqrt(w - 100)  # the culprit

    run = wrap(layer)
    with jax.debug_nans(True):
        run(), run()
        w.value, calls.value = 1.0, 0.0
        with pytest.raises(FloatingPointError) as caught:
            run()
    assert "the culprit" in "".join(traceback.format_tb(caught.value.__traceback__))
    assert calls == 0
