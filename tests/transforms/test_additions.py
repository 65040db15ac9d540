"""Variables and modules that a transformed function adds to an older module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import statevar as sv
from tests.transforms.test_changes_inside import on_devices

X = jnp.arange(3.0)


class Dense(sv.Module):
    def __init__(self, x):
        self.w, self.calls = sv.TrainVar(x + 1), sv.Variable(0.0)

    def __call__(self, x):
        self.calls += 1
        return (self.w * x).sum()


class InAttribute(sv.Module):
    built = False

    def __call__(self, x):
        if not self.built:
            self.layer, self.width, self.built = Dense(x), x.size, True
        return self.layer(x) * self.width


class InList(sv.Module):
    def __init__(self):
        self.layers = self.alias = [Dense(X)]

    def __call__(self, x):
        if len(self.layers) < 2:
            self.layers.append(Dense(x))
        return sum(layer(x) for layer in self.layers)


class InNestedDict(sv.Module):
    def __init__(self):
        self.parts = {"by size": {}}

    def __call__(self, x):
        if x.size not in self.parts["by size"]:
            self.parts["by size"][x.size] = Dense(x)
        return self.parts["by size"][x.size](x)


class InOurContainers(sv.Module):
    def __init__(self):
        self.listed, self.named = sv.var_list(), sv.var_dict()

    def __call__(self, x):
        if not self.listed:
            self.listed.append(sv.TrainVar(x))
            self.named["calls"] = sv.Variable(0.0)
        self.named["calls"] += 1
        return (self.listed[0] * x).sum()


class Resetting(sv.Module):
    """As `init_cache` does, it makes its state anew at every call."""

    def __call__(self, x):
        self.total = total = sv.Variable(x * 2)
        self.caches = [sv.Module()]
        self.caches[0].seen = sv.Variable(0.0)
        sv.for_loop(lambda item: total.update(self.total + item), x)
        self.caches[0].seen += x.sum()
        return self.total.sum()


class LazyNnx(nnx.Module):
    def __call__(self, x):
        if not hasattr(self, "w"):
            self.w, self.calls = nnx.Param(x + 1), nnx.Variable(jnp.zeros(()))
        self.calls[...] += 1
        return (self.w[...] * x).sum()


class LazyLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        total = self.variable("cache", "total", jnp.zeros_like, x)
        total.value += x
        return total.value.sum()


MODELS = {
    **{
        cls.__name__: cls for cls in (InAttribute, InList, InNestedDict, InOurContainers, Resetting)
    },
    "nnx": lambda: sv.from_nnx(LazyNnx()),
    "linen": lambda: sv.from_linen(LazyLinen(), {"cache": {}}),
}
ADDING = {
    "jit": sv.jit,
    "remat": sv.remat,
    "grad": lambda f: lambda x: sv.value_and_grad(f)(x)[0],
    "checkify": lambda f: lambda x: sv.checkify(f)(x)[1],
    "jit of grad of remat": lambda f: sv.jit(lambda x: sv.value_and_grad(sv.remat(f))(x)[0]),
    "grad of jit": lambda f: (lambda g: lambda x: sv.value_and_grad(g)(x)[0])(sv.jit(f)),
}
REFUSING = {
    "for_loop": lambda f: lambda x: sv.for_loop(f, x[None]),
    "cond": lambda f: lambda x: sv.cond(True, f, jnp.sum, x),
    "vmap": lambda f: lambda x: sv.vmap(f, None, axis_size=2)(x),
    "shard_map": on_devices,
    "loop of jit": lambda f: lambda x: sv.for_loop(sv.jit(f), x[None]),
    "jit of vmap of grad": lambda f: sv.jit(sv.vmap(sv.grad(f), None, axis_size=2)),
}


def state(model):
    return {path: (type(v), v.value.tolist()) for path, v in sv.variables(model).items()}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ADDING)
def test_additions_are_those_of_plain_python(name, model):
    ours, plain, traces = MODELS[model](), MODELS[model](), []
    call = ADDING[name](lambda x: traces.append(None) or ours(x))
    for x in (X, 2 * X, 3 * X, X):
        assert call(x) == plain(x)
        assert state(ours) == state(plain)
    assert len(traces) <= (4 if name in ("grad", "checkify") else 2)
    assert ours(X) == plain(X) and getattr(ours, "alias", None) is getattr(ours, "layers", None)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", REFUSING)
def test_loops_and_branches_say_to_call_it_once_before(name, model):
    ours = MODELS[model]()
    with pytest.raises(sv.TraceError, match="call it once before"):
        REFUSING[name](ours)(X)
    assert state(ours) == state(MODELS[model]())


@pytest.mark.parametrize("model", MODELS)
def test_plain_jax_cannot_keep_additions(model):
    ours = MODELS[model]()
    with pytest.raises(sv.TraceError):
        jax.vmap(sv.jit(ours))(X[None])
    assert state(ours) == state(MODELS[model]())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["jit", "grad", "jit of grad of remat"])
def test_a_call_that_fails_leaves_the_module_as_it_was(name, model, no_leaks):
    ours = MODELS[model]()
    before = dict(vars(ours))
    with pytest.raises(ZeroDivisionError):
        ADDING[name](lambda x: (ours(x), 1 / 0))(X)
    assert state(ours) == state(MODELS[model]())
    assert vars(ours).keys() == before.keys() and sv.jit(ours)(X) == MODELS[model]()(X)


@pytest.mark.parametrize("model", MODELS)
def test_eval_shape_leaves_abstract_variables_to_restore(model, tmp_path):
    ours, plain = MODELS[model](), MODELS[model]()
    sv.make_jaxpr(ours)(X), sv.jit(ours).lower(X)
    assert state(ours) == state(MODELS[model]())
    assert sv.eval_shape(ours, X).shape == plain(X).shape
    assert sv.variables(ours).keys() == sv.variables(plain).keys()
    assert "abstract" in repr(sv.variables(ours))
    sv.restore(sv.variables(plain).dict_data(), ours)
    sv.eval_shape(ours, X)
    assert sv.jit(ours)(X) == plain(X) and state(ours) == state(plain)


@pytest.mark.parametrize("model", MODELS)
def test_summary_counts_lazy_variables_and_adds_none(model):
    ours, called = MODELS[model](), MODELS[model]()
    called(X)
    assert str(sv.summary(ours, X)) == str(sv.summary(called, X))
    assert state(ours) == state(MODELS[model]())


def test_a_new_variable_is_one_object_in_the_module_and_the_result():
    model = sv.Module()

    def add():
        model.a = model.b = sv.Variable(1.0) if "a" not in vars(model) else model.a
        model.state = sv.Variable(2.0)
        return model.a, model

    step = sv.jit(add)
    for _ in range(3):
        a, same = step()
        assert a is model.a is model.b and same is model


def test_generate_with_init_cache_settles():
    traces = []

    def generate(attention, xs, loop):
        traces.append(None)
        attention.init_cache((1, len(xs), 4))
        return loop(attention, xs)

    def new():
        return nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))

    ours, compiled = sv.from_nnx(new()), sv.jit(generate, static_argnums=2)
    inputs = jax.random.normal(jax.random.key(0), (4, 5, 1, 1, 4))
    outputs = [compiled(ours, xs, sv.for_loop) for xs in inputs]
    assert len(traces) == 2
    expected = generate(new(), inputs[-1], lambda layer, xs: jnp.stack([*map(layer, xs)]))
    np.testing.assert_allclose(outputs[-1], expected, atol=1e-5)


def keep_the_old_one(model):
    model.previous = model.state
    del model.state
    model.state = sv.Variable(5.0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "w", sv.TrainVar(5.0)),
        lambda m: setattr(m, "state", sv.Variable(jnp.ones(2))),
        lambda m: setattr(m, "state", None),
        lambda m: setattr(m, "tied", sv.Variable(5.0)),
        lambda m: delattr(m, "state"),
        lambda m: m.layers.pop(),
        lambda m: m.layers.insert(0, sv.Variable(jnp.ones(2))),
        lambda m: m.listed.clear(),
        lambda m: (m.state, setattr(m, "state", sv.Variable(5.0)))[0],
        lambda m: (setattr(m, "state", sv.Variable(5.0)), m.state),
        keep_the_old_one,
    ],
)
def test_members_cannot_be_removed_or_replaced_by_others(change):
    model, other = sv.Module(), sv.Module()
    model.w, model.state, model.layers = sv.TrainVar(1.0), sv.Variable(2.0), [sv.Variable(3.0)]
    model.listed = sv.var_list([sv.Variable(4.0)])
    model.tied = other.tied = sv.Variable(6.0)
    before = state(model)
    with pytest.raises(sv.TraceError, match=r"but not remove|or keeps the old one"):
        sv.jit(change)(model)
    assert state(model) == before


def test_a_model_that_grows_at_every_call_warns_that_it_is_slow():
    model = sv.Module()
    model.history = []
    step = sv.jit(lambda x: model.history.append(sv.Variable(x)))
    with pytest.warns(sv.RetraceWarning, match="added to a model"):
        for x in range(12):
            step(float(x))
    assert [v.value for v in model.history] == list(range(12))
    build = sv.jit(lambda layer: layer(X))
    for _ in range(13):
        build(InAttribute())
