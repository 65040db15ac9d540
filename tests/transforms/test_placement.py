"""Specs, host memory, and how an optimizer's state follows its parameters."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv
from tests.transforms.test_sharding import Mlp, X, mesh, using  # noqa: F401

AUTO = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
HOST = "pinned_host"


def stored(variable):
    """The array itself. A read would fetch it from the host."""
    return jax.tree.leaves(variable)[0]


def place(variable):
    array = stored(variable)
    assert array.sharding.is_equivalent_to(variable.sharding, array.ndim)
    return array.sharding.shard_shape(array.shape), array.sharding.memory_kind


def moment(optimizer, path="up"):
    return optimizer.state[0]["mu"][path]


def test_the_first_spec_that_matches_wins_and_the_rest_go_by_names():
    specs = {"up": P("data"), sv.TrainVar: P(None, "model")}

    def as_function(path, variable):
        return specs.get(path, specs[sv.TrainVar] if variable.ndim > 1 else None)

    for given in (specs, as_function):
        model = sv.shard(Mlp(), AUTO, {"hidden": "model"}, specs=given)
        assert [place(v)[0] for v in (model.up, model.down, model.mean)] == [(4, 16), (16, 2), (4,)]
        assert_array_equal(model.up, Mlp().up)


def test_without_rules_a_name_means_the_mesh_axis():
    w = sv.TrainVar((8, 8, 8), axis_names=("data", "other", "model"))
    assert place(sv.shard(w, AUTO))[0] == (4, 8, 2)
    assert place(sv.shard(w, AUTO, {}))[0] == (8, 8, 8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"specs": {"odd": P("model")}}, sv.ShapeError, r"'odd'.*does not divide"),
        ({"specs": {"up": P("modle")}}, sv.ShapeError, r"'up'.*no axis 'modle'"),
        ({"specs": {"up": P("data", "data")}}, sv.ShapeError, r"'up'.*used twice"),
        ({"specs": {"mean": P(None, "data")}}, sv.ShapeError, r"'mean'.*too few axes"),
        ({"specs": {"up": "data"}}, TypeError, r"'up' must be a jax\.P"),
        ({"specs": P("data")}, TypeError, "dict from filters"),
        ({"rules": {"up": P("data")}}, TypeError, "specs="),
        ({"memory_kind": "host"}, ValueError, "pinned_host"),
        ({"specs": {"upp": P()}}, sv.StateWarning, "'upp' in specs selects nothing"),
        ({"rules": {"hiden": "model"}}, sv.StateWarning, r"\['hiden'\] match nothing.*'hidden'"),
    ],
)
def test_a_mistake_is_named_and_nothing_moves(options, error, message):
    model = Mlp()
    model.odd = sv.Variable(6)
    with pytest.raises(error, match=message):
        sv.shard(model, AUTO, **options)
    assert all(v.sharding.num_devices == 1 for v in sv.variables(model).values())


def made(order):
    model, specs = Mlp(), {"up": P(None, "model")}
    if order == "sharded first":
        return sv.shard(model, AUTO, specs=specs), sv.Optimizer(model, optax.adam(0.1))
    optimizer = sv.Optimizer(model, optax.adam(0.1))
    sv.shard(
        model if order == "optimizer first" else [optimizer, model],
        AUTO,
        specs=specs if order == "optimizer first" else {"1.up": P(None, "model")},
    )
    return model, optimizer


@pytest.mark.parametrize("order", ["sharded first", "optimizer first", "together"])
@pytest.mark.parametrize(
    "make", [lambda f: f(), lambda f: sv.jit(f)(), lambda f: copy.deepcopy(f())]
)
def test_state_follows_its_parameter_however_they_were_made(order, make):
    model, optimizer = make(lambda: made(order))
    assert place(moment(optimizer)) == place(model.up) == ((8, 4), "device")
    sv.shard(model, AUTO, specs={"up": P("data")}, memory_kind=HOST)
    assert place(moment(optimizer)) == place(model.up) == ((4, 16), HOST)


def test_state_follows_what_flax_places_under_jit():
    def make():
        names = {"out_sharding": ("data", "model")}
        model = sv.from_nnx(nnx.Linear(8, 32, kernel_metadata=names, rngs=nnx.Rngs(0)))
        return model, sv.Optimizer(model, optax.adam(0.1))

    with jax.set_mesh(AUTO):
        model, optimizer = sv.jit(make)()
    assert place(moment(optimizer, "kernel"))[0] == place(model.kernel)[0] == (4, 8)
    assert not moment(optimizer, "kernel").any()


@pytest.mark.parametrize("make", [lambda f: f(), lambda f: sv.jit(f)()])
def test_state_that_was_placed_itself_stays(make):
    def zero_1():
        model = Mlp()
        optimizer = sv.Optimizer(model, optax.adam(0.01))
        sv.shard(model, AUTO)
        return model, sv.shard(optimizer, AUTO, specs=lambda _, v: P("model") if v.ndim else None)

    model, optimizer = make(zero_1)
    single = Mlp()
    single_optimizer = sv.Optimizer(single, optax.adam(0.01))
    for _ in range(2):
        sv.jit(lambda: optimizer.minimize(model.loss, jnp.asarray(X)))()
        single_optimizer.minimize(single.loss, jnp.asarray(X))
    assert_allclose(model.up, single.up, atol=1e-5)
    assert (place(model.up)[0], place(moment(optimizer))[0]) == ((8, 16), (2, 16))
    sv.shard(optimizer, AUTO, memory_kind=HOST)
    sv.shard(model, AUTO, {"hidden": "data"})
    assert (place(model.up), place(moment(optimizer))) == (((8, 8), "device"), ((2, 16), HOST))


def test_offloaded_state_follows_the_spec_and_keeps_its_memory():
    model, optimizer = made("sharded first")
    sv.shard(optimizer, AUTO, memory_kind=HOST)
    assert place(moment(optimizer)) == ((8, 4), HOST)
    sv.shard(model, AUTO, specs={"up": P("data")})
    assert place(moment(optimizer)) == ((4, 16), HOST)
    sv.shard([model, optimizer], AUTO, memory_kind="device")
    assert place(moment(optimizer)) == place(model.up) == ((4, 16), "device")


def trainer(mesh, offloaded):  # noqa: F811
    model = sv.shard(Mlp(), mesh, {"hidden": "model"})
    optimizer = sv.Optimizer(model, optax.adam(0.01))
    parts = {"moments": [optimizer], "all": [model, optimizer], None: []}[offloaded]
    sv.shard(parts, mesh, memory_kind=HOST)
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    return model, optimizer, sv.jit(lambda: optimizer.minimize(model.loss, x))


@pytest.mark.parametrize("offloaded", ["moments", "all"])
def test_an_offloaded_step_gives_the_same_numbers(mesh, offloaded, compilations, tmp_path):  # noqa: F811
    *plain, plain_step = trainer(mesh, None)
    model, optimizer, step = trainer(mesh, offloaded)
    with using(mesh):
        assert step() == plain_step()
        plain_step(), compilations.clear()
        step()
        assert compilations == []
        sv.save(tmp_path / "saved", [model, optimizer])
        *restored, resumed_step = trainer(mesh, offloaded)
        sv.restore(tmp_path / "saved", restored)
        assert step() == plain_step() == resumed_step()
        kinds = [
            each.memory_kind for each in jax.tree.leaves(step.lower().compile().input_shardings)
        ]
    for each in (optimizer, restored[1]):
        assert place(moment(each)) == ((8, 4), HOST)
        assert_array_equal(moment(each), moment(plain[1]))
    sv.shard(model, mesh, {"hidden": "data"})
    assert place(moment(optimizer)) == ((8, 8), HOST)
    assert_array_equal(moment(optimizer), moment(plain[1]))
    # Two moments for each of two weights, Adam's count and `step`, and the model's four variables.
    assert kinds.count(HOST) == (6 if offloaded == "moments" else 10)


def test_a_loop_fetches_one_layer_of_a_stack_at_a_time():
    layers = sv.Module()
    layers.w, layers.calls = sv.TrainVar(jnp.full((3, 8), 2.0)), sv.Variable(jnp.zeros(3))
    total = sv.Variable(1.0)
    sv.shard([layers, total], AUTO, memory_kind=HOST)

    def step(layer):
        layer.calls += 1
        total.value *= layer.w[0]

    def loss():
        sv.for_loop(step, layers, remat=True)
        return total.value

    (scan,) = [e for e in sv.make_jaxpr(loss)().eqns if e.primitive.name == "scan"]
    assert "<host>[3,8]" in str([var.aval for var in scan.invars])
    value, grads = sv.jit(sv.value_and_grad(loss, wrt=layers))()
    assert value == 8 and grads["w"][:, 0].tolist() == [4, 4, 4]
    assert {place(v)[1] for v in (layers.w, layers.calls, total)} == {HOST} and layers.calls[0] == 1


def test_assignment_keeps_the_place_and_says_so_once():
    w = sv.shard(sv.TrainVar((8, 8)), AUTO)
    elsewhere = jax.device_put(
        jnp.ones((8, 8)), jax.NamedSharding(AUTO, P("data"), memory_kind=HOST)
    )
    with pytest.warns(sv.StateWarning, match=r"pinned_host memory.*sv\.shard"):
        w.value = elsewhere
    w.value = elsewhere
    assert place(w) == ((8, 8), "device")
    sv.shard(w, AUTO, memory_kind=HOST)
    w.value += 1
    assert place(w) == ((8, 8), HOST) and w.sum() == 128


def test_a_variable_that_was_never_placed_takes_the_place_of_its_array():
    w = sv.TrainVar((4,))
    optimizer = sv.Optimizer(w, optax.adam(0.1))
    mu = moment(optimizer, "value")
    mu.value = jax.device_put(mu.value, mu.sharding.with_memory_kind(HOST))
    step = sv.jit(lambda: optimizer.minimize(w.sum))
    step(), step(), optimizer.minimize(w.sum)
    assert_allclose(w, -0.3, rtol=1e-4)
    assert stored(mu).sharding.memory_kind == HOST


def test_the_order_of_axes_is_kept_by_steps_that_donate(compilations):
    start = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    w = sv.Variable(jax.device_put(start, Format(Layout((1, 0)), jnp.ones(()).sharding)))
    step = sv.jit(lambda: w.update(w + 1))
    step()
    held = w.value
    compilations.clear()
    for count in (2, 3):
        step()
        assert w.value.format.layout.major_to_minor == (1, 0)
        assert_array_equal(w, start + count)
    assert compilations == []
    assert_array_equal(held, start + 1)


@pytest.mark.parametrize("how", ["assign", "shard"])
def test_an_array_in_another_order_moves_to_other_devices_unchanged(how):
    start = np.arange(32, dtype=np.float32).reshape(4, 8)
    elsewhere = jax.device_put(start, jax.devices()[-1])
    by_columns = jax.device_put(elsewhere, Format(Layout((1, 0)), elsewhere.sharding))
    w = sv.Variable(by_columns if how == "shard" else start * 0)
    sv.shard({"w": w}, jax.sharding.Mesh(jax.devices(), "i"), specs={"w": jax.P()})
    if how == "assign":
        w.value = by_columns
    assert_array_equal(w + 0, start)


def test_summary_shows_where_each_variable_is():
    def make():
        model = sv.shard(Mlp(), AUTO, {"hidden": "model", "embed": "data"})
        sv.shard(model.down, AUTO, memory_kind=HOST)
        return model

    for model in (make(), sv.eval_shape(make), sv.jit(make)()):
        found = sv.summary(model)
        assert (found.device_bytes, found.host_bytes) == (4 * (4 * 4 + 4), 4 * 16 * 8)
        assert "up: P('data', 'model'), 64 Bytes on each device" in str(found)
        assert "pinned_host" in found.placements["down"] and "In host memory: 512" in str(found)
    assert "device" not in str(sv.summary(Mlp()))


# shard_map


def test_dropout_after_a_tensor_parallel_sum():
    drop = sv.shard(sv.from_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), AUTO)
    specs = {"mesh": AUTO, "in_specs": P("data", "model")}
    x = jnp.ones((2, 4 * 64))

    def block(x):
        return drop(jax.lax.psum(x, "model"))

    with pytest.raises(sv.ShapeError, match=r"rng_axes=\('data',\)") as refusal:
        sv.shard_map(block, out_specs=P("data"), **specs)(x)
    assert len(str(refusal.value)) < 400
    for check_vma in (True, False):
        run = sv.shard_map(
            block, out_specs=P("data", "model"), rng_axes="data", check_vma=check_vma, **specs
        )
        masks = np.concatenate([run(x), run(x)]).reshape(4, 4, 64)
        assert (masks == masks[:, :1]).all() and len(np.unique(masks[:, 0], axis=0)) == 4
    assert sv.shard_map(block, out_specs=P("data"), rng_axes=("data",), **specs)(x).shape == (2, 64)


@pytest.mark.parametrize("check_vma", [True, False])
def test_with_no_rng_axes_all_devices_draw_as_one_does(check_vma):
    rng = sv.shard(sv.RandomState(0), AUTO)
    draw = sv.shard_map(rng.normal, mesh=AUTO, out_specs=P(), rng_axes=(), check_vma=check_vma)
    plain = sv.RandomState(0)
    assert [draw(), draw()] == [plain.normal(), plain.normal()]


def test_without_check_vma_only_what_is_split_may_be_written():
    split, half, whole, rng = sv.Variable(8), sv.Variable(8), sv.Variable(8), sv.RandomState(0)
    sv.shard([split, half, whole, rng], AUTO, specs={"0": P(("data", "model")), "1": P("data")})
    unchecked = sv.shard_map(mesh=AUTO, out_specs=P(), check_vma=False)
    unchecked(lambda: split.update(split + jax.lax.axis_index("model") + whole[0]))()
    assert split.value.tolist() == [0, 1, 2, 3] * 2
    for variable in (half, whole):
        with pytest.raises(sv.TraceError, match=r"check_vma=False\. It is replicated"):
            unchecked(lambda v=variable: v.update(v + 1))()
    with pytest.raises(sv.TraceError, match="Cannot seed"):
        unchecked(lambda: (rng.normal(), rng.seed(1))[0])()


def test_in_specs_may_be_left_out_as_in_jax(mesh):  # noqa: F811
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data", "model")))
    shapes = []
    run = sv.shard_map(
        lambda x: shapes.append(x.shape) or x, mesh=mesh, out_specs=P("data", "model")
    )
    with using(mesh):
        if mesh.explicit_axes:
            assert_array_equal(run(x), X)
            assert shapes == [(8, 2)]
        else:
            with pytest.raises(TypeError, match="needs in_specs"):
                run(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_specs": P("dta")}, "no axis 'dta'"),
        ({"in_specs": P("model")}, "does not divide"),
        ({"in_specs": P(None, "data")}, "too few axes"),
        ({"in_specs": "data"}, r"made of jax\.P"),
        ({"out_specs": P("data", None)}, "too few axes"),
        ({"out_specs": P()}, "must be the same on all devices"),
        ({"rng_axes": "dta"}, "rng_axes has 'dta'"),
        ({"axis_names": {"model"}}, "not among axis_names"),
        ({"mesh": None}, "needs a mesh"),
    ],
)
def test_the_errors_of_shard_map_are_short(options, message):
    given = {"mesh": AUTO, "in_specs": P("data"), "out_specs": P("data")} | options
    with pytest.raises((ValueError, TypeError), match=message) as refusal:
        sv.shard_map(lambda x: x, **given)(jnp.ones(2))
    assert len(str(refusal.value)) < 300


def test_plain_shard_map_may_read_variables_inside_jit():
    w = sv.shard(sv.TrainVar(2.0), AUTO)
    specs = {"mesh": AUTO, "in_specs": P("data"), "out_specs": P("data")}
    scaled = jax.shard_map(lambda x: x * w, **specs)

    def twice(x):
        first = scaled(x).sum()
        w.value += 1
        return first + scaled(x).sum()

    step, x = sv.jit(sv.value_and_grad(twice, wrt=w)), jnp.ones(8)
    assert [step(x), step(x), sv.jit(twice)(x)] == [(40, 16), (56, 16), 72]
    with pytest.raises(sv.TraceError, match=r"Put sv\.jit around"):
        scaled(x)
    with pytest.raises(sv.TraceError, match="Writing"):
        sv.jit(jax.shard_map(lambda x: w.update(1.0) or x, **specs))(x)


def test_a_flax_layer_and_a_stream_work_from_the_host(mesh):  # noqa: F811
    def run(**options):
        layer = sv.from_nnx(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
        rng = sv.RandomState(0)
        sv.shard([layer, rng], mesh, **options)
        with using(mesh):
            result = sv.jit(lambda: sv.vmap(lambda x: layer(x) + rng.normal())(X))()
        return result, place(layer.kernel)[1], place(rng)[1]

    (ours, *kinds), (expected, *_) = run(memory_kind=HOST), run()
    assert kinds == [HOST, HOST]
    assert_array_equal(ours, expected)


@pytest.mark.parametrize("transformation", [optax.adam(0.1), optax.scale_by_lbfgs(2)])
def test_state_that_is_split_otherwise_than_its_parameter(mesh, transformation):  # noqa: F811
    def trained(is_placed):
        w = sv.TrainVar(X)
        with using(mesh) if is_placed else contextlib.nullcontext():
            if is_placed:
                sv.shard(w, mesh, specs={sv.TrainVar: P(None, "model")})
            optimizer = sv.Optimizer(w, transformation)
            if is_placed:
                sv.shard(optimizer, mesh, specs=zero)
            step = sv.jit(lambda: optimizer.minimize(lambda: (w**2).sum()))
            step(), step()
        return w.value

    def zero(path, variable):
        return P("data", "model") if ".mu." in path else None

    assert_allclose(trained(True), trained(False), rtol=1e-4, atol=1e-5)


def test_state_that_was_placed_itself_stays_although_it_was_split_alike():
    model = sv.shard(Mlp(), AUTO, {"hidden": "model"})
    optimizer = sv.shard(sv.Optimizer(model, optax.adam(0.1)), AUTO, {"hidden": "model"})
    sv.shard(model, AUTO, {})
    assert (place(model.up)[0], place(moment(optimizer))[0]) == ((8, 16), (8, 4))


def test_moving_to_the_host_inside_jit_keeps_the_split(mesh):  # noqa: F811
    def make():
        model = sv.shard(Mlp(), mesh, {"hidden": "model"})
        return sv.shard(sv.Optimizer(model, optax.adam(0.1)), mesh, memory_kind=HOST)

    assert place(moment(sv.jit(make)())) == ((8, 4), HOST)


def test_outside_transforms_the_value_stays_on_the_host_and_operators_fetch_it():
    w = sv.shard(sv.TrainVar(X), AUTO, memory_kind=HOST)
    optimizer = sv.Optimizer(w, optax.sgd(0.5, momentum=0.9))
    assert_allclose(jnp.dot(X.T, w) + (w.T @ X), 2 * X.T @ X, rtol=1e-4, atol=1e-4)
    w += jnp.ones_like(X)
    w[0] = w[1] * X[0] ** 0
    optimizer.update(jnp.full_like(X, 2))
    assert w.value.sharding.memory_kind == HOST
    assert_allclose(w.value, X[[1, *range(1, 16)]], atol=1e-6)
