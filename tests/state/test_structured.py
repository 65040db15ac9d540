"""Variables whose value is a pytree, against the same computation on the bare pytree."""

import concurrent.futures
import dataclasses

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope
import unxt
from flax import nnx
from jax.experimental import sparse
from numpy.testing import assert_allclose

import statevar as sv

X = np.array([1.0, 2.0], np.float32)
MATRIX = np.array([[0.0, 2.0], [3.0, 4.0]], np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Quantised:
    codes: jax.Array
    scale: jax.Array
    bits: int = dataclasses.field(default=8, metadata={"static": True})


VALUES = {
    "dict": lambda: {"w": jnp.array(X), "inner": {"n": jnp.int32(3), "b": jnp.float32(0.5)}},
    "brainunit": lambda: jnp.array(X) * u.mV,
    "unxt": lambda: unxt.Quantity(jnp.array(X), "mV"),
    "bcoo": lambda: sparse.BCOO.fromdense(MATRIX),
    "bcsr": lambda: sparse.BCSR.fromdense(MATRIX),
    "quantised": lambda: Quantised(jnp.array([1, -2], jnp.int8), jnp.float32(0.5)),
}


@pytest.fixture(params=VALUES)
def value(request):
    return VALUES[request.param]()


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def scaled(value, factor):
    return jax.tree.map(lambda leaf: leaf * factor if is_float(leaf) else leaf, value)


def squares(value):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(value) if is_float(leaf))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        assert_allclose(a, b, rtol=1e-5)


TWICE = {
    "eager": lambda f: (f(), f()),
    "jit": lambda f: [g() for g in [sv.jit(f)] * 2],
    "for_loop": lambda f: sv.for_loop(lambda _: f(), length=2),
    "while_loop": lambda f: sv.while_loop(lambda i: i < 2, lambda i: f() or i + 1, 0),
    "cond": lambda f: [sv.cond(taken, f, lambda: None) for taken in (True, False, True)],
    "vmap and grad": lambda f: (sv.vmap(f, axis_size=3)(), sv.grad(lambda x: f() or x)(1.0)),
}


@pytest.mark.parametrize("run", TWICE)
def test_transforms(value, run):
    v = sv.Variable(value)
    TWICE[run](lambda: v.update(scaled(v.value, 3)))
    assert_same(v.value, scaled(value, 9))


def test_gradients_and_training(value):
    model = sv.Module()
    model.v = sv.TrainVar(value)
    grads = sv.grad(lambda: squares(model.v.value), wrt=model)()
    assert_same(grads, {"v": scaled(value, 2)})
    _, pull = sv.vjp(lambda v: squares(v.value), model.v)
    assert_same(pull(1.0), (grads["v"],))
    assert_allclose(sv.jvp(lambda v: squares(v.value), (model.v,), (value,))[1], 2 * squares(value))
    optimizer = sv.Optimizer(model, optax.sgd, learning_rate=0.25, momentum=0.0)
    optimizer.update(grads)
    sv.jit(lambda: optimizer.minimize(lambda: squares(model.v.value)))()
    assert_same(model.v.value, scaled(value, 0.25))


@pytest.mark.parametrize("flat", [False, True])
def test_as_function(value, flat):
    v = sv.TrainVar(value)
    f, params = sv.as_function(lambda: squares(v.value), v, flat=flat)
    f.assign(jax.grad(f)(params))
    assert_same(v.value, scaled(value, 2))


def test_stacks_pure_and_export(value):
    v = sv.Variable(value)
    with sv.VariableStack() as stack:
        v.value = scaled(value, 2)
    assert list(stack.values()) == [v]
    values = sv.variables({"v": v}).dict_data()
    assert_same(values, {"v": value})

    def double():
        v.value = scaled(v.value, 2)

    assert_same(jax.jit(sv.pure(double, {"v": v}))(values)[0], {"v": scaled(value, 2)})
    assert_same(sv.export(double, {"v": v})().call(values)[0], {"v": scaled(value, 2)})


def test_made_under_vmap_and_mapped_again(value):
    stacked = sv.vmap(lambda factor: sv.Variable(scaled(value, factor)))(X)
    assert_allclose(sv.vmap(lambda v: squares(v.value))(stacked), X**2 * squares(value))
    assert_allclose(sv.for_loop(lambda v: squares(v.value), stacked), X**2 * squares(value))


def test_assigning_to_an_attribute_assigns_the_value(value):
    model = sv.Module()
    v = model.v = sv.Variable(value)
    model.v = scaled(value, 2)
    model.v = jax.lax.stop_gradient(model.v)
    assert model.v is v
    assert_same(v.value, scaled(value, 2))


def test_the_structure_is_part_of_the_type(value):
    v = sv.Variable(value)
    for other in (X, {"other": X}):
        with pytest.raises(sv.DTypeError, match=r"structure|no unit"):
            v.value = other
    with pytest.raises(sv.ShapeError, match="expected shape"):
        v.value = jax.tree.map(lambda leaf: leaf[None], scaled(value, 2))
    with pytest.raises(sv.DTypeError, match="bare array"):
        np.asarray(v)
    assert_same(v.value, value)


def test_reports(value):
    model = sv.Module()
    model.v = sv.TrainVar(value)
    leaves = jax.tree.leaves(value)
    assert [row["max"] for row in sv.stats(model).rows if row["count"]] == [x.max() for x in leaves]
    found = sv.summary(model)
    assert found.total_params == sum(leaf.size for leaf in leaves)
    assert found.trainable_params == sum(leaf.size for leaf in leaves if is_float(leaf))
    assert "TrainVar" in repr(model) and "TrainVar" in treescope.render_to_text(model)


@pytest.mark.parametrize("quantity", [u.Quantity, unxt.Quantity])
def test_units_are_converted_and_never_dropped(quantity):
    v = sv.Variable(quantity(jnp.array(X), unit="mV"), batch_axis=0)
    assert (v.shape, v.dtype, repr(v)) == (
        (2,),
        np.float32,
        "Variable(float32[2], [1. 2.] mV, batch_axis=0)",
    )
    v.value = quantity(jnp.ones(3), unit="V")
    v += quantity(1.0, unit="mV")
    v[0] = quantity(2.0, unit="V")
    sv.VariableView(v, 2).value = quantity(3.0, unit="V")
    assert_same(v.value, quantity(jnp.array([2000.0, 1001.0, 3000.0]), unit="mV"))
    with pytest.raises(sv.DTypeError, match="does not convert to mV"):
        v.value = quantity(jnp.ones(3), unit="s")
    with pytest.raises(sv.DTypeError, match="no unit"):
        v[0] = 1.0


def test_a_positive_quantity():
    tau = sv.TrainVar(3.0 * u.ms, transform=sv.positive())
    tau.value = 0.002 * u.second
    assert_allclose(jax.nn.softplus(tau.raw.value.mantissa), 2, rtol=1e-5)
    with pytest.raises(sv.StateError, match="outside the range"):
        tau.value = -1.0 * u.ms


def test_a_sparse_matrix_has_its_own_shape():
    v = sv.TrainVar(sparse.BCOO.fromdense(MATRIX))
    assert v.shape == (2, 2) and (v @ X).tolist() == (MATRIX @ X).tolist()
    grad = sv.grad(lambda: (v @ X).sum(), wrt=v)()
    assert grad.todense().tolist() == ((MATRIX != 0) * X).tolist()


def test_a_dict_keeps_its_order_and_no_change_is_lost():
    v = sv.Variable({"z": 1.0, "a": 2.0})
    v["z"] += 1
    assert list(v.value.items()) == [("z", 2), ("a", 2)]
    assert not hasattr(v, "shape") and v.size == 2
    with pytest.raises(sv.StateError, match="would be lost"):
        v.value["z"] += 1
    with pytest.raises(sv.StateError, match="would be lost"):
        v.value.update(z=5.0)
    v.value = {**v.value, "a": v.value["z"] + 1}
    assert v["a"] == 3


def test_nested_dicts():
    cache = sv.Variable({"layer": {"keys": X}})
    sv.jit(lambda: cache.__setitem__(("layer", "keys"), 2 * X))()
    cache["layer", "keys"] += 1
    assert "layer" in cache and cache["layer"]["keys"].tolist() == [3, 5]
    with pytest.raises(sv.StateError, match="inner_key"):
        cache["layer"]["keys"] += 1


def test_what_merely_wraps_an_array_is_converted():
    for wrapped in (nnx.Param(jnp.array(X)), u.Quantity(jnp.array(X))):
        assert isinstance(sv.Variable(wrapped).value, jax.Array)


class Accumulator(nnx.Module):
    def __init__(self):
        self.sums = nnx.Variable({"total": jnp.zeros(2), "count": jnp.int32(0)})

    def __call__(self, x):
        old = self.sums.get_value()
        self.sums.set_value({"total": old["total"] + x, "count": old["count"] + 1})


def test_nnx_variables_may_hold_pytrees():
    model = sv.from_nnx(Accumulator())
    sv.for_loop(model, MATRIX)
    expected = {"total": MATRIX.sum(0), "count": np.int32(2)}
    assert_same(model.sums.value, expected)
    assert_same(sv.to_nnx(model).sums.get_value(), expected)


def test_sharding():
    mesh = jax.make_mesh((2,), ("devices",))
    v = sv.shard(sv.Variable(jnp.array(X) * u.mV, axis_names=["cell"]), mesh, {"cell": "devices"})
    sv.jit(lambda: v.update(v * 2))()
    assert v.value.mantissa.sharding.spec == jax.P("devices")


def test_assigning_a_field_assigns_that_array():
    matrix = sv.Variable(sparse.BCOO.fromdense(jnp.eye(2)))
    sv.jit(lambda: setattr(matrix, "data", 2 * matrix.data))()
    matrix.data += 1
    assert matrix.value.todense().tolist() == [[3, 0], [0, 3]]
    with pytest.raises(sv.ShapeError, match="'data' in"):
        matrix.data = jnp.ones(3)

    plain = sv.Variable(1.0)
    assert not hasattr(plain, "data")
    plain.data = jnp.ones(3)  # for any other variable, it is an attribute like any other
    assert (plain.clone().data.shape, plain.value) == ((3,), 1)


def test_another_thread_never_reads_half_of_a_step():
    v = sv.Variable({name: jnp.zeros(100) for name in "abcde"})
    step = sv.jit(lambda: v.update(jax.tree.map(lambda x: x + 1, v.value)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = pool.submit(lambda: [step() for _ in range(3000)])
        while not steps.done():
            assert len({float(array[0]) for array in v.value.values()}) == 1
    assert len(steps.result()) == v.value["a"][0] == 3000
