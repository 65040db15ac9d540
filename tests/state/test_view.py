import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv

DATA = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("index", "batch_axis"),
    [
        (0, 0),
        ((slice(None), 1), None),
        ((None, ..., slice(0, 2)), 2),
        (([0, 1], slice(None), [1, 3]), 1),
        ((..., [0, 2]), 1),
        (DATA[..., 0] > 5, None),
    ],
    ids=str,
)
def test_reads_and_writes_match_numpy(index, batch_axis):
    origin, expected = sv.Variable(DATA, batch_axis=1), DATA.copy()
    view = sv.VariableView(origin, index)
    assert (view.origin is origin, view.shape) == (True, expected[index].shape)
    assert view.batch_axis == batch_axis
    view += 1
    sv.jit(lambda: view.update(jnp.sqrt(view)))()
    expected[index] = np.sqrt(expected[index] + 1)
    assert_allclose(origin, expected, rtol=1e-6)


def test_overlapping_views_of_views_match_numpy():
    origin, expected = sv.Variable(np.arange(6.0)), np.arange(6.0)
    left, right = sv.VariableView(origin, slice(0, 4)), sv.VariableView(origin, slice(2, 6))
    inner = sv.VariableView(right, 1)

    def step(left, right, inner):
        left += right[::-1].copy()
        right *= 2
        inner[...] = 7

    for _ in range(2):
        sv.jit(step)(left, right, inner)
        step(expected[0:4], expected[2:6], expected[3:4])
    assert_array_equal(origin, expected)
    inner.value = 1
    assert origin[3] == 1


def test_an_index_variable_is_followed():
    ring, head = sv.Variable(np.arange(4.0)), sv.Variable(np.int32(0))
    newest = sv.VariableView(ring, head)
    read = sv.jit(lambda: jnp.negative(newest))
    assert read() == 0
    head.value = 2
    assert read() == jnp.negative(newest) == -2
    head.value = 9
    with pytest.raises(IndexError):
        newest.value = 1


def test_bad_indices_and_values_are_refused():
    origin = sv.Variable((2, 3), batch_axis=0)
    with pytest.raises(sv.ShapeError, match="out of bounds"):
        sv.VariableView(origin, (0, 3))
    with pytest.raises(sv.ShapeError):
        sv.VariableView(origin, (slice(None), 0)).value = jnp.ones(5)


@pytest.mark.parametrize(
    "duplicate",
    [
        sv.VariableView.clone,
        copy.deepcopy,
        lambda v: pickle.loads(pickle.dumps(v)),
        jax.jit(lambda v: v),
    ],
)
def test_copies_are_independent(duplicate):
    origin = sv.Variable(np.arange(4.0))
    twin = duplicate(sv.VariableView(origin, [1, 3]))
    twin += 1
    assert (twin.tolist(), origin.tolist()) == ([2, 4], [0, 1, 2, 3])


def test_only_the_origin_is_tracked_and_is_the_leaf():
    origin = sv.Variable(3)
    view = sv.VariableView(origin, 0)
    with sv.VariableStack() as stack:
        view += 1
    assert list(stack) == [id(origin)]
    assert [leaf.shape for leaf in jax.tree.leaves(view)] == [(3,)]


def test_a_gradient_has_the_views_shape():
    origin = sv.TrainVar(np.arange(4.0))
    view = sv.VariableView(sv.VariableView(origin, slice(1, 4)), slice(0, 2))
    of_view, of_origin = sv.grad(lambda: (origin**2).sum() + view.sum(), wrt=[view, origin])()
    assert (of_view.tolist(), of_origin.tolist()) == ([3, 5], [0, 3, 5, 6])


def test_under_vmap_a_view_follows_the_batch_axis_or_refuses():
    state = sv.Variable((2, 3), batch_axis=0)
    column = sv.VariableView(state, (slice(None), 1))
    sv.vmap(column.update, mapped=state)(jnp.array([5.0, 6.0]))
    assert state.tolist() == [[0, 5, 0], [0, 6, 0]]
    row = sv.VariableView(state, 1)
    with pytest.raises(sv.ShapeError, match="made for 2 axes"):
        sv.vmap(lambda: row.value, mapped=state)()
