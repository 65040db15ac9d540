import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv


class Tagged(sv.TrainVar):
    def __init__(self, value, tags):
        super().__init__(value, batch_axis=0, axis_names=("feature",))
        self.tags = tags


@pytest.mark.parametrize(("given", "shape"), [(3, (3,)), ((2, 3), (2, 3)), ((), ())])
def test_ints_are_a_shape(given, shape):
    assert_array_equal(sv.Variable(given).value, np.zeros(shape, np.float32), strict=True)


@pytest.mark.parametrize(
    "make", [lambda: sv.Variable(0), lambda: sv.Parameter(10), lambda: sv.Variable([1, 2])]
)
def test_shapes_that_look_like_values_warn_at_the_users_line(make):
    with pytest.warns(UserWarning, match="makes zeros of shape") as caught:
        make()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("given", [True, np.int32(3), 2.5, [1.0, 2.0], [True], np.arange(3)])
def test_anything_else_is_the_value_and_never_weak(given):
    value = sv.Variable(given).value
    assert_array_equal(value, given)
    assert isinstance(value, jax.Array) and not value.weak_type


def test_a_variable_gives_its_value_and_batch_axis():
    source = sv.Variable(np.ones((2, 3)), batch_axis=1)
    assert sv.Variable(source).batch_axis == 1
    assert_array_equal(sv.Variable(source, batch_axis=-1), np.ones((2, 3)))
    with pytest.raises(ValueError, match="conflicts"):
        sv.Variable(source, batch_axis=0)


def test_errors_say_what_was_expected_what_came_and_where():
    loose = sv.Variable(3)
    with pytest.raises(sv.ShapeError, match=r"made at .*test_variable.py:\d+.*\(3,\).*\(4,\)"):
        loose.value = jnp.zeros(4)
    model, layer = sv.Module(), sv.Module()
    layer.w = sv.TrainVar(3)
    model.blocks = [layer]
    with pytest.raises(sv.DTypeError, match=r"'blocks.0.w'.*float32.*int32"):
        layer.w = jnp.zeros(3, jnp.int32)
    assert issubclass(sv.ShapeError, sv.MathError) and issubclass(sv.MathError, ValueError)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("float32", 0),
        ("float32", np.float64(2)),
        ("int32", np.int64(7)),
        ("int8", -128),
        ("bfloat16", 1.5),
        ("complex64", 1.0),
        ("float32", jnp.asarray(2)),
        ("uint32", 2**32 - 1),
    ],
)
def test_scalars_whose_kind_fits_take_the_dtype(dtype, given):
    v = sv.Variable((), dtype)
    v.value = given
    assert (v.dtype, v.value.weak_type, v.item()) == (jnp.dtype(dtype), False, given)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("int32", 1.5),
        ("int32", np.int64(2**40)),
        ("int8", 128),
        ("uint8", -1),
        ("int8", jnp.asarray(300)),
        ("bool", 1),
        ("float32", 1j),
        ("float32", np.int32(1)),
        ("float16", np.float32(1)),
        ("float32", "text"),
        ("float32", None),
    ],
)
def test_nothing_else_is_cast(dtype, given):
    v = sv.Variable((), dtype)
    with pytest.raises(sv.DTypeError):
        v.value = given
    assert v.item() == 0


def test_a_traced_integer_is_never_narrowed():
    small, real = sv.Variable((), jnp.int8), sv.Variable(())
    with pytest.raises(sv.DTypeError):
        sv.jit(small.update)(300)
    sv.jit(real.update)(300)
    assert real.item() == 300


def test_numpy_input_is_copied():
    memory = np.ones(1040, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX shares only memory that is aligned
    given = memory[start : start + 1024]
    made, assigned = sv.Variable(given), sv.Variable(1024)
    assigned.value = given
    given[:] = 5
    assert made.sum() == assigned.sum() == 1024


@pytest.mark.parametrize("axis", [1, -1])
def test_only_the_batch_axis_changes_length(axis):
    v = sv.Variable((3, 2), batch_axis=axis, axis_names=("unit",))
    v.value = jnp.ones((3, 5))
    assert (v.batch_axis, v.batch_size, v.axis_names) == (1, 5, ("unit", sv.BATCH_AXIS))
    assert (v.shape_without_batch, v.size_without_batch) == ((3,), 3)
    for shape in [(4, 5), (3,), (), (3, 5, 1)]:
        with pytest.raises(sv.ShapeError):
            v.value = jnp.ones(shape)


def test_bad_metadata_is_refused():
    v = sv.Variable((2, 3), batch_axis=0)
    for name in ("batch_axis", "batch_size"):
        with pytest.raises(ValueError, match="read-only"):
            setattr(v, name, 1)
    for options in [{"batch_axis": 2}, {"batch_axis": -3}, {"axis_names": ("a",)}]:
        with pytest.raises(sv.ShapeError):
            sv.Variable((2, 3), **options)


INDICES = [1, -1, slice(1, 3), (0, 2), (..., 1), ([0, 2], [1, 1]), np.array([True, False, True])]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit], ids=["plain", "jit"])
def test_items_match_numpy(index, wrap):
    expected = np.arange(12, dtype=np.float32).reshape(3, 4)
    v = sv.Variable(expected)

    def change():
        v[index] += 2
        return v[index]

    expected[index] += 2
    assert_array_equal(wrap(change)(), expected[index])
    assert_array_equal(v, expected)


def test_item_assignment_is_checked():
    v = sv.Variable(3, jnp.int32)
    for index in [3, -4, [0, 5], jnp.array(7)]:
        with pytest.raises(IndexError, match="out of bounds"):
            v[index] = 1
    with pytest.raises(sv.DTypeError):
        v[0] = 1.5
    with pytest.raises(sv.ShapeError):
        v[:2] = [1, 2, 3]
    assert v.tolist() == [0, 0, 0]


def test_a_traced_mask_fills():
    v = sv.Variable(np.arange(4.0))
    sv.jit(lambda: v.__setitem__(v > 1, 0))()
    assert v.tolist() == [0, 1, 0, 0]


OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le eq ne gt ge"
)


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_match_numpy(name):
    op, a, b = getattr(operator, name), np.array([5, 2], np.int32), np.array([2, 3], np.int32)
    for result in (
        op(sv.Variable(a), b),
        op(a, sv.Variable(b)),
        op(jnp.asarray(a), sv.Variable(b)),
        op(sv.Variable(a), sv.Variable(b)),
    ):
        assert isinstance(result, jax.Array)
        assert_allclose(result, op(a, b), rtol=1e-6)


def test_in_place_operators_assign_with_the_checks():
    v = same = sv.Variable(np.array([4, 6]))
    v //= 2
    assert v is same and v.tolist() == [2, 3]
    with pytest.raises(sv.DTypeError):
        v /= 2
    with pytest.raises(sv.ShapeError):
        v += jnp.ones((2, 2), jnp.int32)


def test_it_acts_as_an_array():
    data = np.arange(6, dtype=np.float32).reshape(2, 3)
    v, scalar = sv.Variable(data), sv.Variable(2.5)
    assert_array_equal(v.T @ v.reshape(2, 3), data.T @ data)
    assert_array_equal(jnp.concatenate([v, v.at[0].set(1)])[2], np.ones(3))
    assert_allclose(jnp.sin(v), np.sin(v), rtol=1e-6)
    assert (len(v), [row.sum() for row in v], v.nbytes) == (2, [3, 12], 24)
    assert (float(scalar), int(scalar), bool(scalar), f"{scalar:.2f}") == (2.5, 2, True, "2.50")
    assert "abc"[sv.Variable(np.int32(1))] == "b"
    assert len({v, v.clone()}) == 2
    public = {name for name in dir(jax.Array) if not name.startswith("_")}
    assert public - set(dir(v)) <= {"aval", "delete", "traceback", "unsafe_buffer_pointer"}


COPIES = {
    "clone": lambda v: v.clone(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda v: pickle.loads(pickle.dumps(v)),
    "tree": lambda v: jax.tree.map(lambda x: x, v),
    "jax.jit": jax.jit(lambda v: v),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_are_independent_and_keep_everything(how):
    v = Tagged(np.ones((2, 3)), tags=["a"])
    twin = COPIES[how](v)
    twin += 1
    assert (type(twin), twin.batch_axis, twin.tags) == (Tagged, 0, ["a"])
    assert twin.axis_names == ("batch", "feature")
    assert (v.sum(), twin.sum()) == (6, 12)


@pytest.mark.parametrize("leaf", [None, 3, "text", jax.ShapeDtypeStruct((4, 3), jnp.float32)])
def test_a_round_trip_accepts_any_leaf(leaf):
    tree = jax.tree.structure(Tagged(np.ones((2, 3)), tags=["a"]))
    rebuilt = tree.unflatten([leaf])
    assert jax.tree.leaves(rebuilt, is_leaf=lambda x: x is None) == [leaf]
    assert (type(rebuilt), rebuilt.batch_axis) == (Tagged, 0)


def test_an_abstract_variable_can_be_assigned_but_not_read():
    v = sv.eval_shape(lambda: sv.TrainVar((2, 3)))
    assert (v.shape, v.dtype) == ((2, 3), jnp.float32)
    for read in (lambda: v.value, sv.jit(lambda: v + 1)):
        with pytest.raises(sv.StateError, match="abstract"):
            read()
    sv.jit(v.update)(jnp.ones((2, 3)))
    assert v.sum() == 6


def test_random_state_follows_jax_random():
    rng, key = sv.RandomState(7), jax.random.key(7)
    key, first = jax.random.split(key)
    key, second = jax.random.split(key)
    assert_array_equal(rng.normal((3,)), jax.random.normal(first, (3,)))
    assert (rng.split_keys(2) == jax.random.split(second, 2)).all()
    assert rng.value == key
    rng.seed(7)
    assert rng.clone().split_key() == first
    assert pickle.loads(pickle.dumps(rng)).split_key() == first
    assert sv.RandomState(jax.random.PRNGKey(7)).split_key() == first
    for name in ("bernoulli", "categorical", "choice", "permutation", "randint"):
        assert hasattr(rng, name)
    for bad in (1.5, 2**40):
        with pytest.raises(sv.DTypeError):
            sv.RandomState(bad)
