"""`from_linen`, with `module.apply` as the reference."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

import statevar as sv

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(3, (3, 3), use_bias=False)(x))
        return nn.Dense(2)(nn.Dropout(0.3, deterministic=not train)(nn.relu(x)).mean((1, 2)))


class Attention(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        attention = nn.MultiHeadDotProductAttention(2, decode=self.decode)
        return x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))


class Lstm(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.RNN(nn.LSTMCell(4))(x)


class Small(nn.Module):
    width: int = 3

    def setup(self):
        self.dense, self.norm, self.drop = nn.Dense(self.width), nn.BatchNorm(), nn.Dropout(0.5)

    def __call__(self, x, deterministic=True):
        return self.drop(self.norm(self.dense(self.dense(x)), deterministic), deterministic)

    def project(self, x):
        return self.dense(x)


def initialized(module, x):
    """Flax's own initializers take longer to compile than the tests take to run."""
    rng = np.random.default_rng(0)

    def fill(path, like):
        is_param = path[0].key == "params"
        value = (
            rng.normal(0, 0.5, like.shape)
            if is_param
            else np.full(like.shape, path[-1].key == "var")
        )
        return jnp.asarray(value.astype(like.dtype))

    return jax.tree.map_with_path(fill, jax.eval_shape(module.init, KEY, x))


@pytest.fixture(scope="module")
def first():
    return initialized(Small(), X)


@pytest.fixture
def model(first):
    return sv.from_linen(Small(), first, rngs={"dropout": KEY})


def assert_close(ours, theirs):
    theirs = flatten_dict(theirs, sep=".")
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], 1e-4, 1e-5, err_msg=path)


def state(model):
    return sv.variables(model, lambda path, _: not path.startswith("rngs.")).dict_data()


@jax.jit
def train_call(variables, key):
    """What one call of `Small` in training gives: the output, the variables and the next key."""
    key, fresh = jax.random.split(key)
    y, new = Small().apply(variables, X, False, rngs={"dropout": fresh}, mutable=["batch_stats"])
    return y, variables | new, key


@pytest.mark.parametrize(
    ("module", "shape"), [(ConvNet(), (4, 5, 5, 1)), (Attention(), (2, 5, 4)), (Lstm(), (2, 5, 3))]
)
def test_twenty_training_steps_match_flax(module, shape):
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    variables, key, tx = initialized(module, x), KEY, optax.sgd(0.05, momentum=0.9)
    model = sv.from_linen(module, variables, rngs={"dropout": KEY})
    optimizer, momentum = sv.Optimizer(model, tx), tx.init(variables["params"])

    @sv.jit
    def step():
        grads, y = sv.grad(
            lambda: (jnp.mean(((y := model(x)) - 1) ** 2), y), wrt=model, has_aux=True
        )()
        optimizer.update(grads)
        return grads | {"y": y}

    @jax.jit
    def their_step(variables, momentum, key):
        key, fresh = jax.random.split(key)

        def loss(params):
            y, new = module.apply(
                variables | {"params": params},
                x,
                True,
                rngs={"dropout": fresh},
                mutable="batch_stats",
            )
            return jnp.mean((y - 1) ** 2), (y, new)

        grads, (y, new) = jax.grad(loss, has_aux=True)(variables["params"])
        updates, momentum = tx.update(grads, momentum)
        new["params"] = optax.apply_updates(variables["params"], updates)
        return new, momentum, key, {"params": grads, "y": y}

    for _ in range(20):
        variables, momentum, key, expected = their_step(variables, momentum, key)
        assert_close(step(), expected)
    assert_close(state(model), variables)


def test_decoding_with_a_cache_matches_flax_and_the_whole_sequence():
    x = np.random.default_rng(1).normal(size=(2, 5, 4)).astype(np.float32)
    module, tokens = Attention(decode=True), x.swapaxes(0, 1)[:, :, None]
    variables = initialized(module, x)
    model = sv.from_linen(module, variables)
    whole = jax.jit(Attention().apply)({"params": variables["params"]}, x)
    np.testing.assert_allclose(sv.for_loop(model, tokens)[:, :, 0].swapaxes(0, 1), whole, atol=1e-5)
    their_step = jax.jit(lambda v, token: v | module.apply(v, token, mutable="cache")[1])
    for token in tokens:
        variables = their_step(variables, token)
    assert_close(state(model), variables)


def test_kinds_fields_and_methods(model, first):
    assert {path: type(v) for path, v in sv.variables(model, "*.dense.*", "*.bias").items()} == {
        "params.dense.bias": sv.TrainVar
    }
    assert type(model.batch_stats["norm"]["mean"]) is sv.Variable and model.width == 3
    expected = Small().apply(first, X, method="project")
    np.testing.assert_allclose(sv.jit(model.project)(sv.Variable(X)), expected, atol=1e-6)
    np.testing.assert_allclose(model.apply(lambda m, x: m.dense(x), X), expected)
    with pytest.raises(AttributeError, match=r"\.apply\(lambda module: module\.dense"):
        model.dense  # noqa: B018


def test_the_mode_fills_a_flag_that_is_not_given(model, first):
    call = sv.jit(model.__call__)
    y, variables, key = train_call(first, KEY)
    np.testing.assert_allclose(call(X), y, atol=1e-5)
    np.testing.assert_allclose(model(X, True), Small().apply(variables, X), atol=1e-5)
    model.eval()
    before = state(model)
    np.testing.assert_allclose(call(X), Small().apply(variables, X), atol=1e-5)
    assert all(value is before[path] for path, value in state(model).items())
    assert model.rngs["dropout"].value == key


def test_the_mode_sets_fields_and_keeps_shared_layers_shared(compilations):
    shared = nn.Sequential([nn.Dense(3), nn.Dropout(0.5, deterministic=False)])
    module = nn.Sequential([shared, shared])
    variables = initialized(module, X)
    model = sv.from_linen(module, variables, rngs=0)
    call, dense = sv.jit(model.__call__), variables["params"]["layers_0"]["layers_0"]
    assert (call(X) == 0).any()
    model.eval()
    np.testing.assert_allclose(
        call(X), (X @ dense["kernel"] + dense["bias"]) @ dense["kernel"] + dense["bias"], atol=1e-5
    )
    model.train(), call(X), compilations.clear()
    model.eval(), call(X)
    assert not compilations


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.jit, nn.remat])
def test_each_lane_and_each_call_has_its_own_mask(lift):
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return lift(nn.Dropout)(0.5, deterministic=False)(x)

    mapped = sv.vmap(sv.from_linen(Outer(), {}, rngs=0))
    masks = np.concatenate([mapped(jnp.ones((2, 64))) for _ in range(3)])
    assert len(np.unique(masks, axis=0)) == 6


@pytest.mark.parametrize(
    "twice",
    [
        lambda f: sv.for_loop(lambda _: f(X), length=2)[1],
        lambda f: sv.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(X)), (0, X))[1],
        lambda f: [sv.cond(True, f, lambda x: x, X) for _ in range(2)][1],
        lambda f: [sv.vjp(sv.remat(f), X)[0] for _ in range(2)][1],
    ],
    ids=["for_loop", "while_loop", "cond", "vjp of remat"],
)
def test_transforms_follow_the_law(twice, model, first):
    y, variables, _ = train_call(*train_call(first, KEY)[1:])
    np.testing.assert_allclose(twice(model), y, atol=1e-5)
    assert_close(state(model), variables)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone, model, first):
    np.testing.assert_allclose(clone(model)(X), train_call(first, KEY)[0], atol=1e-5)
    assert_close(state(model), first)


def test_a_checkpoint_restores_into_an_abstract_model(model, tmp_path):
    model(X)
    sv.save(tmp_path / "ckpt", model)
    abstract = sv.from_linen(Small(), jax.eval_shape(Small().init, KEY, X), rngs={"dropout": 9})
    sv.restore(tmp_path / "ckpt", abstract)
    np.testing.assert_array_equal(abstract(X), model(X))


@pytest.mark.parametrize("annotate", [nn.with_partitioning, nn.with_logical_partitioning])
def test_partitioning_names_become_axis_names(annotate):
    module = nn.Dense(8, kernel_init=annotate(nn.initializers.ones, (None, "hidden")))
    variables = module.init(KEY, X)
    model = sv.from_linen(module, variables)
    mesh = jax.make_mesh((8,), ("model",), (jax.sharding.AxisType.Auto,))
    sv.shard(model, mesh, {"hidden": "model"})
    assert model.params["kernel"].sharding.spec == jax.P(None, "model")
    np.testing.assert_allclose(sv.jit(model)(X), module.apply(variables, X), atol=1e-6)


class Tally(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.variable("cache", "total", jnp.zeros, ()).value += x
        self.sow("losses", "penalty", x)


def test_a_collection_may_gain_variables_outside_loops():
    model = sv.from_linen(Tally(), {"cache": {}})
    with pytest.raises(sv.TraceError, match=r"LinenModule\.cache.*once before"):
        sv.for_loop(model, jnp.ones(2))
    model(1.0)
    sv.jit(model)(2.0)
    assert model.cache["total"].value == 3


def test_what_cannot_be_carried_over_is_refused_by_name(first):
    with pytest.raises(sv.StateError, match=r"'losses\.penalty'"):
        sv.from_linen(Tally(), Tally().init(KEY, 1.0))
    with pytest.raises(sv.StateError, match="'train'"):
        sv.from_linen(Tally(), {"train": {}})
    with pytest.raises(TypeError, match="unbound"):
        sv.from_linen(Small().bind(first), first)
    with pytest.raises(TypeError, match="single collection"):
        sv.from_linen(Small(), first["params"])


def test_capture_sees_the_inner_layers(model):
    _, seen = sv.capture(model, model, "?*")(X)
    assert {path: len(calls) for path, calls in seen.items()} == {"dense": 2, "norm": 1, "drop": 1}


class Scale(nn.Module):
    factor: float = 1.0
    deterministic: bool = False
    unit = "m"

    @nn.compact
    def __call__(self, x):
        return self.factor * self.param("w", nn.initializers.ones, ()) * x + self.deterministic

    @property
    def double(self):
        return 2 * self.factor

    @staticmethod
    def negate(x):
        return -x

    def fill(self, cache):
        cache["new"] = cache["old"] + 1


@pytest.fixture
def scale():
    return sv.from_linen(Scale(), {"params": {"w": np.float32(1)}})


def test_a_field_can_be_set(scale):
    call = sv.jit(scale.eval())
    assert (call(10.0), scale.deterministic) == (11, True)
    scale.factor = 2.0
    assert call(10.0) == 21
    scale.deterministic = False
    assert call(10.0) == 20


def test_properties_static_methods_and_class_attributes(scale):
    assert (scale.double, scale.negate(3), scale.unit) == (2, -3, "m")


def test_assigning_a_collection_assigns_its_variables(scale):
    w = scale.params["w"]
    scale.params = {"w": jnp.float32(3)}
    assert scale.params["w"] is w and scale(1.0) == 3
    sv.jit(lambda value: setattr(scale, "params", {"w": value}))(4.0)
    assert w.value == 4
    assert sv.from_linen(Scale(), {"params": scale.params}).params["w"] is w
    scale.params["w"] = jnp.float32(5)
    with pytest.raises(sv.StateError, match=r"'params\.w' was replaced"):
        scale(1.0)


@pytest.mark.parametrize("wrap", [float, sv.Variable])
def test_a_method_may_change_the_dict_it_is_given(scale, wrap):
    cache = {"old": (old := wrap(1.0))}
    scale.fill(cache)
    assert cache["new"] == 2 and cache["old"] is old


def test_each_device_and_each_call_has_its_own_mask():
    drop = sv.from_linen(nn.Dropout(0.5), {}, rngs={"dropout": 0})
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = sv.shard_map(drop, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    rows = np.concatenate([mapped(np.ones((8, 64))) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 16
