"""What a user of NNX types first, on a wrapped model."""

import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import statevar as sv

X = jnp.ones(2)


def of_nnx():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0)))


def holding_one():
    model = sv.Module()
    model.layer = sv.from_nnx(of_nnx())
    return model


def mesh():
    return jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))


ALONE = """abstract_with_sharding as_abstract as_pure clone find_duplicates flatten fork_rngs
get_partition_spec graphdef iter_children iter_graph iter_module_children iter_modules pure split
state unpack variables vars_as view_info with_vars"""
CALLS = {name: lambda f, m: f(m) for name in ALONE.split()} | {
    "cached_partial": lambda f, m: f(nnx.jit(lambda m: 0), m),
    "capture": lambda f, m: f(lambda m: 0, nnx.Intermediate)(m),
    "get_named_sharding": lambda f, m: f(m, mesh()),
    "jit_partial": lambda f, m: f(lambda m: 0, m, graph=False)(),
    "map": lambda f, m: f(lambda path, v: v, m),
    "pop": lambda f, m: f(m, nnx.Param),
    "prefix": lambda f, m: f(m, {...: 0}),
    "recursive_map": lambda f, m: f(lambda path, node: node, m),
    "reseed": lambda f, m: f(m, dropout=1),
    "set_metadata": lambda f, m: f(m, tag="a"),
    "split_rngs": lambda f, m: f(m, splits=2),
    "tabulate": lambda f, m: f(m, X),
    "update": lambda f, m: f(m, nnx.state(of_nnx())),
    "view": lambda f, m: f(m, deterministic=True),
    "with_attributes": lambda f, m: f(m, deterministic=True),
    "with_rngs": lambda f, m: f(m, split=2, graph=False),
    "EMA": lambda f, m: f(m, 0.9),
    "Optimizer": lambda f, m: f(m, optax.sgd(0.1), wrt=nnx.Param),
    "SpectralNorm": lambda f, m: f(m, rngs=nnx.Rngs(0)),
    "WeightNorm": lambda f, m: f(m, rngs=nnx.Rngs(0)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [lambda: sv.from_nnx(of_nnx()), holding_one])
@pytest.mark.parametrize("name", [name for name in CALLS if hasattr(nnx, name)])
def test_each_function_of_nnx_names_its_counterpart(name, make):
    with pytest.raises(sv.StateError, match=r"nnx\.\w+ cannot look into .* Use .*sv\.to_nnx"):
        result = CALLS[name](getattr(nnx, name), make())
        list(result) if inspect.isgenerator(result) else None


def test_the_counterparts_do_the_job():
    theirs, ours = of_nnx(), sv.from_nnx(of_nnx())
    target = copy.deepcopy(ours)
    ours.layers[0].bias.value = X
    assert not target.layers[0].bias.any()
    theirs(X), target(X), nnx.reseed(theirs, dropout=1)
    exported = sv.to_nnx(target)
    nnx.reseed(exported, dropout=1)
    sv.variables(target).assign(sv.variables(sv.from_nnx(exported)))
    np.testing.assert_array_equal(target(jnp.ones((8, 2))), theirs(jnp.ones((8, 2))))


def test_nnx_may_still_hold_and_pass_a_module():
    wrapped = sv.from_nnx(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    parent = nnx.Module()
    parent.frozen, parent.w = wrapped, nnx.Param(X)
    assert list(nnx.grad(lambda m: m.frozen(m.w[...]).sum())(nnx.clone(parent))) == ["w"]
    assert nnx.vmap(lambda m, x: m(x), in_axes=(None, 0))(wrapped, X[None]).shape == (1, 2)
    parent.again = wrapped
    parent.eval(), nnx.reseed(parent, dropout=0), nnx.view(parent), list(nnx.iter_graph(parent))
    assert sv.from_nnx(nnx.Sequential(wrapped)).layers[0] is wrapped


@pytest.mark.parametrize(
    "use",
    [
        lambda m: jax.lax.scan(lambda m, x: (m, x), m, X),
        lambda m: jax.vmap(lambda x: m)(X),
        lambda m: nnx.jit(lambda m: 0)(m),
        lambda m: nnx.grad(lambda m: 0.0)(m),
        lambda m: optax.adam(0.1).init(m),
        lambda m: jax.tree.map(lambda a, b: 0.9 * a + b, m, m),
        lambda m: jax.tree.map(lambda a: a.astype(jnp.bfloat16), m),
    ],
)
def test_the_errors_of_plain_jax_point_the_way(use):
    for model in (sv.from_nnx(of_nnx()), sv.from_linen(linen.Dropout(0.5), {})):
        with pytest.raises((TypeError, AttributeError), match=r"no pytree.*sv\.map_values"):
            use(model)


def test_members_that_are_added_to_the_class_later():
    class Net(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(2))

    model = sv.from_nnx(Net())
    Net.times = lambda self, x: x * self.w[...]
    Net.half = property(lambda self: self.w[...] / 2)
    Net.make = classmethod(lambda cls: cls.__name__)
    step = sv.jit(lambda: model.times(3.0))
    assert (step(), model.half, model.make()) == (6, 1, "Net")
    Net.times = lambda self, x: x + self.w[...]
    assert step() == 5
    Net.__call__ = lambda self: self.half
    assert sv.from_nnx(Net())() == model() == 1


class TakesThemByPosition(nnx.Module):
    def __call__(self, x, rngs):
        return x * rngs.bernoulli(0.5, x.shape)

    def with_key(self, x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)


def linen_dropout():
    return sv.from_linen(linen.Dropout(0.5, deterministic=False), {})


DRAWING = {
    "Dropout": (lambda: sv.from_nnx(nnx.Dropout(0.5)), lambda m, x, rng: m(x, rngs=rng)),
    "Sequential": (
        lambda: sv.from_nnx(nnx.Sequential(nnx.Dropout(0.3), nnx.Dropout(0.3))),
        lambda m, x, rng: m(x, rngs=rng),
    ),
    "by position": (lambda: sv.from_nnx(TakesThemByPosition()), lambda m, x, rng: m(x, rng)),
    "as a key": (lambda: sv.from_nnx(TakesThemByPosition()), lambda m, x, rng: m.with_key(x, rng)),
    "linen": (linen_dropout, lambda m, x, rng: m(x, rngs={"dropout": rng})),
    "linen, as a key": (linen_dropout, lambda m, x, rng: m(x, rng=rng)),
}


@pytest.mark.parametrize("name", DRAWING)
def test_a_random_state_given_to_a_layer_advances(name):
    make, call = DRAWING[name]
    model, rng, x = make(), sv.RandomState(0), jnp.ones(64)
    eager = np.stack([call(model, x, rng) for _ in range(3)])
    assert len(np.unique(eager, axis=0)) == 3
    rng.seed(0)
    np.testing.assert_array_equal(sv.for_loop(lambda _: call(model, x, rng), length=3), eager)


def test_a_layer_that_does_not_draw_leaves_the_stream():
    drop, rng = sv.from_nnx(nnx.Dropout(0.5)).eval(), sv.RandomState(0)
    drop(X, rngs=rng)
    assert rng.value == jax.random.key(0)


@pytest.mark.parametrize("how", ["minimize", "update"])
def test_fp8_layers_train_as_under_train_state(how):
    x = 1e-4 * jax.random.normal(jax.random.key(0), (16, 8))
    layer = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    first = layer.init(jax.random.key(0), x)
    state, model = (
        TrainState.create(apply_fn=None, params=first, tx=tx),
        sv.from_linen(layer, first),
    )
    optimizer = sv.Optimizer(model, tx, nested=True)
    for _ in range(3):
        grads = jax.grad(lambda variables: layer.apply(variables, x).sum())(state.params)
        state = state.apply_gradients(grads=grads)
        if how == "minimize":
            optimizer.minimize(lambda: model(x).sum())
        else:
            optimizer.update(sv.grad(lambda m: m(x).sum())(model))
    expected = sv.variables(sv.from_linen(layer, state.params)).dict_data()
    jax.tree.map(np.testing.assert_array_equal, sv.variables(model).dict_data(), expected)
    assert not any("overwrite" in path for path in sv.variables(optimizer))


def test_nested_masks_carry_over_from_flax():
    def new():
        ones = nnx.initializers.ones
        layers = [nnx.Linear(2, 2, bias_init=ones, rngs=nnx.Rngs(i)) for i in range(11)]
        return nnx.Sequential(*layers)

    def mask(params):
        keys = lambda path: [getattr(entry, "key", None) for entry in path]  # noqa: E731
        return jax.tree.map_with_path(
            lambda p, _: "bias" not in keys(p) and 10 not in keys(p), params
        )

    def loss(model):
        return model(X).sum()

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=1.0, mask=mask))
    theirs, ours = new(), sv.from_nnx(new())
    their_optimizer, optimizer = (
        nnx.Optimizer(theirs, tx, wrt=nnx.Param),
        sv.Optimizer(ours, tx, nested=True),
    )
    their_optimizer.update(theirs, nnx.grad(loss)(theirs))
    optimizer.minimize(loss, ours)
    expected = sv.variables(sv.from_nnx(theirs)).dict_data()
    jax.tree.map(np.testing.assert_array_equal, sv.variables(ours).dict_data(), expected)
    assert sv.variables(optimizer).keys() == sv.variables(sv.Optimizer(ours, tx)).keys()
