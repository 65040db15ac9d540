"""`from_nnx`, with Flax itself as the reference."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import statevar as sv

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def init(key, shape, dtype=np.float32):
    """Flax's own initializers take longer to compile than the tests take to run."""
    return jnp.asarray(
        np.random.default_rng(jax.random.key_data(key).tolist()).normal(0, 0.5, shape), dtype
    )


class ConvNet(nnx.Module):
    input_shape = (4, 5, 5, 1)

    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 3, (3, 3), use_bias=False, kernel_init=init, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(3, 2, kernel_init=init, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x)))).mean((1, 2)))


class Attention(nnx.Module):
    input_shape = (2, 5, 4)

    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, kernel_init=init, rngs=rngs)
        self.norm = nnx.LayerNorm(4, rngs=rngs)

    def __call__(self, x):
        return x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))


class Lstm(nnx.Module):
    input_shape = (2, 5, 3)

    def __init__(self, rngs):
        cell = nnx.LSTMCell(3, 4, kernel_init=init, recurrent_kernel_init=init, rngs=rngs)
        self.rnn = nnx.RNN(cell, rngs=rngs)

    def __call__(self, x):
        return self.rnn(x)


class Small(nnx.Module):
    scale = 1.0

    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.scale * self.drop(self.norm(self.linear(x)))

    def project(self, x, *, times=1):
        return times * self.linear(x)

    @property
    def weight_sum(self):
        return self.linear.kernel[...].sum()


def plain(value):
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def by_path(state):
    leaves = {path: jax.tree.leaves(v)[0] for path, v in nnx.to_flat_state(state)}
    return {".".join(map(str, path)): leaf for path, leaf in leaves.items()}


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(plain(ours[path]), plain(theirs[path]), 1e-4, 1e-5, err_msg=path)


def assert_same_state(model, reference):
    assert_close(sv.variables(model).dict_data(), by_path(nnx.state(reference)))


def pair(cls=Small):
    reference = cls(nnx.Rngs(0))
    return sv.from_nnx(reference), reference


@pytest.mark.parametrize("cls", [ConvNet, Attention, Lstm])
def test_twenty_training_steps_match_flax(cls):
    model, reference = pair(cls)
    x = np.random.default_rng(1).normal(size=cls.input_shape).astype(np.float32)
    tx = optax.sgd(0.05, momentum=0.9)
    optimizer, their_optimizer = (
        sv.Optimizer(model, tx),
        nnx.Optimizer(reference, tx, wrt=nnx.Param),
    )

    def loss(model):
        y = model(x)
        return jnp.mean((y - 1) ** 2), y

    @sv.jit
    def step():
        grads, y = sv.grad(loss, has_aux=True)(model)
        optimizer.update(grads)
        return grads, y

    @nnx.jit
    def their_step(model, optimizer):
        grads, y = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, grads)
        return grads, y

    for _ in range(20):
        (grads, y), (their_grads, their_y) = step(), their_step(reference, their_optimizer)
        assert_close({**grads, "y": y}, {**by_path(their_grads), "y": their_y})
    assert_same_state(model, reference)


def test_decoding_with_a_cache_matches_flax_and_the_whole_sequence():
    model, reference = pair(Attention)
    x = np.random.default_rng(1).normal(size=Attention.input_shape).astype(np.float32)
    whole, tokens = nnx.jit(Attention.__call__)(reference, x), x.swapaxes(0, 1)[:, :, None]
    for each in (model, reference):
        each.attention.init_cache(x.shape)
        each.eval(decode=True)
    cache = model.attention.cached_key
    assert type(cache) is sv.Variable and cache.nnx_type is nnx.Cache
    np.testing.assert_allclose(sv.for_loop(model, tokens)[:, :, 0].swapaxes(0, 1), whole, atol=1e-5)
    their_step = nnx.jit(Attention.__call__)
    for token in tokens:
        their_step(reference, token)
    assert_same_state(model, reference)

    sv.jit(lambda: model.attention.init_cache(x.shape))()
    assert model.attention.cached_key is cache and not cache.any()
    with pytest.raises(sv.TraceError, match=r"MultiHeadAttention\.cached_key"):
        sv.jit(lambda: model.attention.init_cache((2, 9, 4)))()
    model.attention.init_cache((2, 9, 4))
    assert model.attention.cached_key.shape == (2, 9, 2, 2)


def test_kinds_paths_methods_and_properties():
    model, reference = pair()
    assert isinstance(model, sv.Module) and type(model.linear).__name__ == "Linear"
    assert set(sv.variables(model, sv.TrainVar)) == set(by_path(nnx.state(reference, nnx.Param)))
    assert type(model.norm.mean) is sv.Variable
    np.testing.assert_allclose(model.project(X, times=2), reference.project(X, times=2))
    np.testing.assert_allclose(model.linear(sv.Variable(X)), reference.linear(X))
    assert model.weight_sum == reference.weight_sum
    np.testing.assert_allclose(model(X), reference(X))
    assert_same_state(model, reference)
    with pytest.raises(AttributeError, match="missing"):
        model.missing  # noqa: B018


def test_the_original_is_left_alone():
    model, reference = pair()
    model(X)
    assert_same_state(pair()[0], reference)


def test_an_outer_module_switches_modes_without_recompiling(compilations):
    class Outer(sv.Module):
        def __init__(self):
            self.inner = sv.from_nnx(Small(nnx.Rngs(0)))

    outer, reference = Outer(), Small(nnx.Rngs(0))
    call = sv.jit(lambda: outer.inner(X))
    for round_ in range(2):
        for mode in ("train", "eval"):
            getattr(outer, mode)(), getattr(reference, mode)()
            expected = reference(X)
            compilations.clear()
            np.testing.assert_allclose(call(), expected, atol=1e-5)
            assert not (round_ and compilations)
    assert_same_state(outer.inner, reference)
    assert not sv.from_nnx(reference).training


def test_a_class_with_its_own_train_decides_for_its_layers():
    class Frozen(Small):
        def train(self):
            super().train()
            self.norm.use_running_average = True

    model, _ = pair(Frozen)
    model.eval().train()
    assert model.norm.use_running_average and not model.drop.deterministic
    assert model.drop.eval().deterministic


def test_changes_to_layers_are_seen_by_jit():
    model, reference = pair()
    call = sv.jit(model.__call__)
    head = nnx.Linear(3, 3, rngs=nnx.Rngs(5))
    for change in (
        lambda m: None,
        lambda m: setattr(m.drop, "rate", 0.1),
        lambda m: setattr(m, "scale", 3.0),
        lambda m: setattr(m, "linear", head),
    ):
        change(model), change(reference)
        np.testing.assert_allclose(call(X), reference(X), atol=1e-5)
    assert isinstance(model.linear.kernel, sv.TrainVar)


def test_a_statevar_module_can_replace_a_layer():
    class Double(sv.Module):
        def __init__(self):
            self.factor = sv.TrainVar(2.0)

        def __call__(self, x):
            return self.factor * x

    model = sv.from_nnx(nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.relu))
    model.layers[1] = Double()
    assert len(model.layers) == 2
    assert [type(m).__name__ for m in model.layers] == ["Linear", "Double"]
    grads = sv.jit(sv.grad(lambda: model(X).sum(), wrt=model))()
    np.testing.assert_allclose(grads["layers.1.factor"], model.layers[0](X).sum(), rtol=1e-5)


def test_tied_weights_get_one_summed_gradient():
    a, b = (nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(2))
    b.kernel = a.kernel
    reference = nnx.Sequential(a, b, a)
    model = sv.from_nnx(reference)
    assert model.layers[0] is model.layers[2]
    expected = nnx.grad(lambda m: m(X).sum())(reference)
    assert_close(sv.grad(lambda m: m(X).sum())(model), by_path(expected))
    first, second = sv.from_nnx((a, b))
    assert first.kernel is second.kernel


@pytest.mark.parametrize("cls", [Small, Lstm])
def test_only_what_flax_changed_is_written(cls):
    model, _ = pair(cls)
    params = sv.variables(model, sv.TrainVar)
    before = params.list_data()
    sv.jit(model.__call__)(X[None])
    assert all(a is b for a, b in zip(before, params.list_data(), strict=True))


def test_lanes_draw_their_own_masks_and_the_stream_moves_on():
    drop = sv.from_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    mapped = sv.jit(sv.vmap(drop))
    masks = np.concatenate([mapped(jnp.ones((3, 64))) for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 6


def test_batch_statistics_that_differ_by_lane_are_refused():
    model, _ = pair()
    with pytest.raises(sv.TraceError, match=r"norm\.mean"):
        sv.jit(sv.vmap(model))(np.stack([X, 2 * X]))
    assert model.drop.rngs.count.value == 0


@pytest.mark.parametrize(
    "twice",
    [
        lambda f: sv.for_loop(lambda _: f(X), length=2)[1],
        lambda f: sv.fori_loop(0, jnp.int32(2), lambda i, _: f(X), X),
        lambda f: sv.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(X)), (0, X))[1],
        lambda f: [sv.cond(True, f, lambda x: x, X) for _ in range(2)][1],
        lambda f: [sv.vjp(sv.remat(f), X)[0] for _ in range(2)][1],
    ],
    ids=["for_loop", "fori_loop", "while_loop", "cond", "vjp of remat"],
)
def test_transforms_follow_the_law(twice):
    model, reference = pair()
    reference(X)
    np.testing.assert_allclose(twice(model), reference(X), atol=1e-5)
    assert_same_state(model, reference)


def test_layers_made_under_vmap_are_a_stack_to_scan_over():
    keys = jax.random.split(jax.random.key(0), 2)
    stack = sv.vmap(lambda key: sv.from_nnx(Small(nnx.Rngs(key))))(keys)
    expected = X
    for key in keys:
        expected = Small(nnx.Rngs(key))(expected)
    found, _ = sv.scan(lambda x, layer: (layer(x), None), X, stack)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert stack.drop.rngs.count.tolist() == [1, 1]


def test_rngs_can_be_wrapped_and_passed_in():
    drop, rngs, their_rngs = sv.from_nnx(nnx.Dropout(0.5)), sv.from_nnx(nnx.Rngs(0)), nnx.Rngs(0)
    call = sv.jit(lambda: drop(X, rngs=rngs))
    for _ in range(2):
        np.testing.assert_allclose(call(), nnx.Dropout(0.5)(X, rngs=their_rngs))
    np.testing.assert_allclose(rngs.params.normal((2,)), their_rngs.params.normal((2,)))


def test_bare_arrays_are_state_and_python_counters_are_refused_under_jit():
    class Counter(nnx.Module):
        def __init__(self):
            self.total = self.start = jnp.zeros(())
            self.calls = 0

        def add(self, x):
            self.total = self.total + x

        def add_and_count(self, x):
            self.add(x)
            self.calls += 1

    model = sv.from_nnx(Counter())
    sv.for_loop(model.add, jnp.arange(4.0))
    model.add_and_count(1.0)
    for call in (sv.jit(model.add_and_count), sv.grad(lambda x: model.add_and_count(x) or x)):
        with pytest.raises(sv.TraceError, match=r"Counter\.calls"):
            call(1.0)
    assert (model.total.value, model.start.value, model.calls) == (7, 0, 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone):
    model, reference = pair()
    twin = clone(model)
    np.testing.assert_allclose(twin(X), reference(X))
    assert_same_state(twin, reference)
    assert_same_state(model, Small(nnx.Rngs(0)))


def test_a_checkpoint_restores_into_an_abstract_model(tmp_path):
    model, _ = pair()
    model(X)
    sv.save(tmp_path / "ckpt", model)
    abstract = sv.from_nnx(nnx.eval_shape(lambda: Small(nnx.Rngs(1))))
    sv.restore(tmp_path / "ckpt", abstract)
    np.testing.assert_array_equal(abstract(X), model(X))


def annotated(names):
    with nnx.use_eager_sharding(False):
        return nnx.Linear(3, 8, kernel_init=nnx.with_partitioning(init, names), rngs=nnx.Rngs(0))


def test_sharding_names_become_axis_names():
    reference = annotated((None, "hidden"))
    model = sv.from_nnx(reference)
    mesh = jax.make_mesh((8,), ("model",), (jax.sharding.AxisType.Auto,))
    sv.shard(model, mesh, {"hidden": "model"})
    assert model.kernel.sharding.spec == jax.P(None, "model")
    np.testing.assert_allclose(sv.jit(model)(X), reference(X), atol=1e-6)
    assert sv.to_nnx(model).kernel.get_metadata("out_sharding") == (None, "hidden")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    layer: nnx.Module


@pytest.mark.parametrize(
    "make",
    [
        lambda m: nnx.Variable((jnp.ones(1), jnp.ones(1))),
        lambda m: nnx.Variable(None),
        lambda m: nnx.Param(jnp.ones(1), ref=True),
        lambda m: lambda x: m.linear(x),
        lambda m: jax.jit(lambda x: m.linear(x)),
        lambda m: nnx.data(Box(m.linear)),
        lambda m: annotated((None, ("a", "b"))),
    ],
    ids=["tuple", "none", "ref", "closure", "jitted closure", "dataclass", "two names"],
)
def test_what_cannot_be_carried_over_is_refused_by_name(make):
    reference = Small(nnx.Rngs(0))
    reference.norm.odd = make(reference)
    with pytest.raises(sv.StateError, match=r"'norm\.odd"):
        sv.from_nnx(reference)


def test_a_variable_that_moved_or_is_tied_is_not_overwritten():
    values = sv.from_nnx(nnx.List([nnx.Param(np.float32(1)), nnx.Param(np.float32(2))]))
    values.insert(0, nnx.Param(np.float32(5)))
    assert [float(v) for v in values] == [5, 1, 2]

    class Holder(nnx.Module):
        def __init__(self, variable):
            self.variable = variable

        def reset(self):
            self.variable = nnx.Cache(np.float32(0))

    shared = nnx.Cache(np.float32(1))
    first, second = sv.from_nnx([Holder(shared), Holder(shared)])
    first.reset()
    assert (first.variable.value, second.variable.value) == (0, 1)


def test_a_method_may_not_change_metadata():
    class Marker(nnx.Linear):
        def mark(self):
            self.bias[...] += 1
            self.kernel.set_metadata(seen=True)

    model = sv.from_nnx(Marker(3, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(sv.StateError, match="metadata of TrainVar 'kernel'"):
        model.mark()
    assert not model.bias.any()


def test_devices_draw_their_own_masks():
    drop = sv.from_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = sv.shard_map(drop, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    masks = np.concatenate([np.asarray(mapped(np.ones((8, 64), np.float32))) for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 16


def test_a_bound_method_follows_the_copy():
    reference = Small(nnx.Rngs(0))
    reference.shortcut = reference.project
    model = copy.deepcopy(sv.from_nnx(reference))
    model.linear.kernel[...] = 0
    assert not model.shortcut(X).any()


@pytest.mark.parametrize("given", [nnx.Linear, None, sv.Module()])
def test_other_objects_are_refused(given):
    with pytest.raises(TypeError, match="instance of an NNX module"):
        sv.from_nnx(given)


def test_capture_sees_the_inner_layers():
    model, reference = pair()
    output, seen = sv.capture(model, model)(X)
    np.testing.assert_allclose(output, reference(X))
    assert list(seen) == ["linear", "norm", "drop", ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Output:
    layer: object


class Heads(nnx.Module):
    def __init__(self):
        self.heads = nnx.Dict(a=nnx.BatchNorm(3, momentum=0.0, rngs=nnx.Rngs(0)))

    def give(self, pick):
        return pick(self.heads["a"])

    def collect(self, found):
        found.extend(self.heads.items())

    def fill(self, cache, stack):
        cache["sum"] = cache["old"] + stack.pop()


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: dict(model.heads.items())["a"],
        lambda model: next(iter(model.heads.values())),
        lambda model: model.give(lambda layer: layer.__call__),
        lambda model: model.give(Output).layer,
        lambda model: model.collect(found := []) or found[0][1],
    ],
)
def test_a_layer_that_a_method_returns_is_the_models_own(reach):
    model = sv.from_nnx(Heads())
    reach(model)(X)
    np.testing.assert_allclose(model.heads["a"].mean, X.mean(0), atol=1e-6)


def test_layers_out_of_reach_are_refused_in_results_and_plain_dataclasses():
    with pytest.raises(sv.StateError, match="result of Heads"):
        sv.from_nnx(Heads()).give(lambda layer: lambda x: layer(x))
    holder = nnx.Module()
    holder.parts = dataclasses.make_dataclass("Parts", ["heads"])(Heads())
    with pytest.raises(sv.StateError, match="'parts'"):
        sv.from_nnx(holder)


@pytest.mark.parametrize("wrap", [float, sv.Variable])
def test_a_method_may_change_the_lists_and_dicts_it_is_given(wrap):
    one, two, three = map(wrap, [1.0, 2.0, 3.0])
    cache, stack = {"old": one}, [two, three]
    sv.from_nnx(Heads()).fill(cache, stack=stack)
    assert cache["sum"] == 4 and cache["old"] is one
    assert len(stack) == 1 and stack[0] is two


def test_a_write_that_the_running_flax_layers_would_miss_is_refused():
    class Adapter(sv.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return self.inner(x)

    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    model = sv.from_nnx(nnx.Sequential(norm, norm))
    model.layers[1] = Adapter(model.layers[1])
    with pytest.raises(sv.StateError, match=r"mean.*while Sequential"):
        model(X)
    np.testing.assert_allclose(sv.jit(model.eval())(X), X, atol=0.2)  # reading is fine


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_an_abstract_model_is_restored_as_flax_would_shard_it(axis_type, tmp_path):
    def make():
        return nnx.Linear(3, 8, kernel_metadata={"out_sharding": (None, "d")}, rngs=nnx.Rngs(0))

    kernel = np.arange(24.0, dtype=np.float32).reshape(3, 8)
    np.savez(tmp_path / "m.npz", kernel=kernel, bias=kernel[0])
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("d",), (axis_type,))):
        model = sv.from_nnx(nnx.eval_shape(make))
        sv.restore(tmp_path / "m.npz", model)
    assert model.kernel.sharding == jax.NamedSharding(mesh, jax.P(None, "d"))
    np.testing.assert_array_equal(model.kernel.value, kernel)
