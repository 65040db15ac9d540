import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import statevar as sv

X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 4), ("data", "model"), axis_types=(request.param,) * 2)


def using(mesh):
    return jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


class Mlp(sv.Module):
    def __init__(self):
        self.rng = sv.RandomState(0)
        self.up = sv.TrainVar(self.rng.normal((8, 16)) / 3, axis_names=("embed", "hidden"))
        self.down = sv.TrainVar(self.rng.normal((16, 8)) / 4, axis_names=("hidden", "embed"))
        self.mean = sv.Variable(16, axis_names=("hidden",))

    def loss(self, x):
        # With explicit axes, JAX asks where the result of a sharded contraction goes.
        is_explicit = bool(x.aval.sharding.mesh.explicit_axes)
        rows = {"out_sharding": P(x.aval.sharding.spec[0], None)} if is_explicit else {}
        hidden = jnp.tanh(jnp.dot(x, self.up, **rows))
        self.mean += 0.1 * (hidden.mean(0) - self.mean)
        return ((jnp.dot(hidden, self.down, **rows) - x + 0.1 * self.rng.normal()) ** 2).mean()


def trainer():
    model = Mlp()
    optimizer = sv.Optimizer(model, optax.adam(0.01))
    return model, optimizer, sv.jit(lambda x: optimizer.update(sv.grad(model.loss, wrt=model)(x)))


STRATEGIES = {
    "data parallel": ({}, P(("data", "model"))),
    "fully sharded": ({"embed": ("data", "model")}, P(("data", "model"))),
    "tensor parallel": ({"hidden": "model"}, P("data")),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_matches_one_device_and_keeps_the_sharding(mesh, strategy, compilations):
    rules, batch = STRATEGIES[strategy]
    single, _, single_step = trainer()
    model, optimizer, step = trainer()
    sv.shard(model, mesh, rules)
    wanted = jax.NamedSharding(mesh, P(rules.get("embed"), rules.get("hidden")))
    x = jax.device_put(X, jax.NamedSharding(mesh, batch))
    with using(mesh):
        step(x)
        compilations.clear()
        step(x), step(x)
    assert compilations == []
    for _ in range(3):
        single_step(X)
    for name in ("up", "down", "mean"):
        assert_allclose(getattr(model, name), getattr(single, name), atol=1e-5)
    assert (
        model.up.value.sharding == sv.variables(optimizer)["state.0.mu.up"].value.sharding == wanted
    )


def test_assignment_jit_and_loops_keep_the_sharding_and_gather_nothing(mesh):
    w = sv.shard(sv.Variable((256, 256), axis_names=("row", None)), mesh, {"row": "model"})
    wanted = jax.NamedSharding(mesh, P("model", None))
    loop = sv.jit(lambda: sv.fori_loop(0, 2, lambda i, _: w.update(w + 1), None))
    for change in (
        lambda: w.update(np.ones((256, 256))),
        sv.jit(lambda: w.update(jnp.ones((256, 256)))),
        lambda: sv.cond(True, lambda: w.update(jnp.ones((256, 256))), lambda: None),
        lambda: sv.grad(lambda x: w.update(w * x) or x)(1.0),
        loop,
        loop,
    ):
        with using(mesh):
            change()
        assert w.value.sharding == wanted
    assert "all-gather" not in loop.lower().compile().as_text() and (np.asarray(w) == 5).all()


def test_a_model_is_made_directly_sharded(mesh):
    def make():
        model = sv.shard(Mlp(), mesh, {"hidden": "model"})
        return model, sv.Optimizer(model, optax.adam(0.1))

    wanted = jax.NamedSharding(mesh, P(None, "model"))
    model, optimizer = sv.jit(make)()
    assert sv.eval_shape(make)[0].up.sharding == wanted
    program = sv.jit(make).lower().compile().as_text()
    assert "f32[8,4]" in program and "f32[8,16]" not in program
    assert_allclose(model.up, Mlp().up, rtol=1e-6)
    for v in (model.up, sv.variables(optimizer)["state.0.nu.up"]):
        assert v.value.sharding.is_equivalent_to(wanted, 2)


def test_bad_rules_name_the_variable_and_move_nothing(mesh):
    model = Mlp()
    model.odd = sv.Variable(6, axis_names=("hidden",))
    with pytest.raises(sv.ShapeError, match=r"'down'.*no axis 'modle'"):
        sv.shard(model, mesh, {"hidden": "modle"})
    with pytest.raises(sv.ShapeError, match=r"'odd'.*does not divide"):
        sv.shard(model, mesh, {"hidden": "model"})
    with pytest.raises(sv.TraceError, match="sharding of"):
        sv.jit(lambda: sv.shard(model, mesh, {}))()
    assert model.down.sharding.num_devices == 1


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit], ids=["plain", "jit"])
def test_shard_map_with_state_and_collectives(mesh, wrap):
    sums = sv.Variable((2, 8), axis_names=("part", None))
    total, rng = sv.Variable(0.0), sv.RandomState(0)
    sv.shard([sums, total, rng], mesh, {"part": "data"})
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data")))

    def per_device(x):
        assert sums.shape == (1, 8)
        sv.for_loop(lambda row: sums.update(sums + row), x)
        total.value += jax.lax.psum(x.sum(), "data")
        return sv.for_loop(lambda _: rng.uniform(), length=2)

    specs = {"mesh": mesh, "in_specs": P("data"), "out_specs": P(("data", "model"))}
    with using(mesh):
        run = wrap(sv.shard_map(per_device, **specs))
        draws = np.concatenate([run(x), run(x)])
        with pytest.raises(sv.TraceError, match=r"each device.*test_sharding.*\('data',\)"):
            wrap(sv.shard_map(lambda x: total.update(x.sum()), **specs))(x)
    assert len(np.unique(draws)) == 32
    assert_allclose(sums, 2 * X.reshape(2, 8, 8).sum(1), atol=1e-5)
    assert_allclose(total, 2 * X.sum(), rtol=1e-5)


def test_gradients_pass_through_shard_map(mesh):
    w = sv.shard(sv.TrainVar(np.ones(8)), mesh)
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    loss = sv.shard_map(
        lambda x: jax.lax.psum((x @ w).sum(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    with using(mesh):
        assert_allclose(sv.grad(loss, wrt=w)(x), X.sum(0), atol=1e-5)


def test_vmap_over_a_sharded_batch(mesh):
    h = sv.Variable((16, 8), batch_axis=0, axis_names=(None,))
    rng = sv.RandomState(0)
    sv.shard([h, rng], mesh, {sv.BATCH_AXIS: "data"})
    x = jax.device_put(X, h.sharding)
    assert x.sharding.shard_shape(x.shape) == (8, 8)
    with using(mesh):
        sv.jit(sv.vmap(lambda x: h.update(h + x + 0 * rng.normal()), mapped=h))(x)
    assert_allclose(h, X)
    assert h.value.sharding == x.sharding


def test_jit_shardings_apply_to_arrays(mesh):
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (P("data"), P(None, "model")))
    small = [sv.Variable(0.0) for _ in range(50)]

    @sv.jit(static_argnums=0, in_shardings=(rows,), out_shardings=columns)
    def f(n, x):
        for v in small:
            v += x.sum() * 0 + 1
        return x * n

    assert "tensor<16xf32>" in f.lower(2, X).as_text()  # a pack
    assert all(f(2, X).sharding == columns for _ in range(3))
    assert [v.item() for v in small] == [3] * 50


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("axis_names", [frozenset(), frozenset({"a"})])
def test_shard_map_over_some_axes_of_the_current_mesh(kind, axis_names):
    mesh = jax.make_mesh((2, 4), ("a", "b"), (kind, kind))
    start = np.arange(32, dtype=np.float32).reshape(4, 8)
    table = sv.shard(sv.Variable(start, axis_names=("a", "b")), mesh, {"a": "a", "b": "b"})
    rng, shapes = sv.shard(sv.RandomState(0), mesh), []

    def body():
        shapes.append(table.shape)
        table.value += 100 * jax.lax.axis_index("a")
        return rng.uniform((1,))

    with jax.set_mesh(mesh):
        specs = {"in_specs": (), "out_specs": jax.P(tuple(axis_names or "ab"))}
        draws = sv.shard_map(body, axis_names=axis_names, **specs)()
    assert shapes == [(2, 8) if axis_names else (2, 2)]
    assert len(set(draws.tolist())) == (2 if axis_names else 8)
    np.testing.assert_array_equal(table.value, start + np.array([[0], [0], [100], [100]]))
    assert table.sharding.spec == jax.P("a", "b")


def test_a_nested_shard_map_takes_values_and_refuses_variables(mesh):
    start = np.arange(16, dtype=np.float32).reshape(2, 8)
    table = sv.Variable(start, axis_names=("data", "model"))
    sv.shard(table, mesh, {"data": "data", "model": "model"})

    def nested(total, *operands):
        specs = (P(None, "model"),) * len(operands)
        return sv.shard_map(total, in_specs=specs, out_specs=P(), axis_names={"model"})(*operands)

    def total(block):
        return jax.lax.psum(block.sum(1), "model")

    outer = sv.shard_map(in_specs=(), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(mesh):
        assert_allclose(outer(lambda: nested(total, table.value))(), start.sum(1))
        with pytest.raises(sv.TraceError, match="within another"):
            outer(lambda: nested(lambda: total(table)))()


@pytest.mark.parametrize(
    "on_some_devices",
    [
        lambda row, act: sv.cond(row == 0, act, lambda: None),
        lambda row, act: sv.switch(row, [act, lambda: None]),
        lambda row, act: sv.fori_loop(0, row, lambda *_: act(), None),
    ],
)
def test_a_write_that_only_some_devices_reach_never_splits_a_replica(mesh, on_some_devices):
    count, rng = sv.shard([sv.Variable(0.0), sv.RandomState(0)], mesh)
    by_row = sv.shard(sv.Variable(2, axis_names=("data",)), mesh)

    def run(act, **options):
        def body():
            on_some_devices(jax.lax.axis_index("data"), lambda: (act(), None)[1])

        with using(mesh):
            sv.shard_map(body, mesh=mesh, out_specs=None, **options)()

    with pytest.raises(sv.TraceError, match="different value on each device"):
        run(lambda: count.update(count + 1))
    run(lambda: by_row.update(by_row + 1))
    assert sorted(by_row.tolist()) == [0, 1]
    seen = {(0, 0)}
    for options in ({"rng_axes": "model"}, {"rng_axes": ()}, {"rng_axes": (), "check_vma": False}):
        run(rng.normal, **options)
        shards = jax.random.key_data(rng.value).addressable_shards
        (key,) = {tuple(shard.data.tolist()) for shard in shards}
        assert key not in seen
        seen.add(key)
