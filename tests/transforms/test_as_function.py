import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import statevar as sv


class Line(sv.Module):
    def __init__(self):
        self.w, self.b = sv.TrainVar(jnp.array([1.0, 2.0])), sv.TrainVar(0.5)
        self.x, self.calls = sv.Parameter(jnp.ones(2)), sv.Variable(0.0)

    def __call__(self, scale=1.0):
        self.calls += 1
        return scale * (self.w @ self.x + self.b) * self.calls


def emptying_caches():
    return pytest.warns(sv.StateWarning, match=r"empties all of JAX's caches.*Put sv\.jit around")


OTHER = {"b": jnp.float32(1), "w": jnp.array([3.0, 4.0])}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, sv.jit, lambda f: sv.jit(jax.jit(f))])
def test_other_variables_are_current_and_none_changes(wrap):
    line = Line()
    f, params = sv.as_function(line, line)
    g, step = wrap(f), sv.jit(lambda: line.x.update(line.x * 2))
    step()
    assert (g(params), g(OTHER, 2.0)) == (6.5, 30)
    with emptying_caches() if wrap is jax.jit else contextlib.nullcontext():
        line.x.value = jnp.ones(2)
    assert g(OTHER) == 8
    for expected in (15, 29):
        step()
        assert g(OTHER) == expected
    assert_allclose(wrap(jax.grad(f))(OTHER)["w"], [4, 4])
    assert (line.calls, line.b) == (0, 0.5)


def test_a_frozen_value_does_not_hide_a_stack_or_a_gradient():
    line = Line()
    f, params = sv.as_function(line, line)
    g = jax.jit(f)
    assert g(params) == 3.5
    with pytest.raises(sv.TraceError, match=r"Put sv\.jit around"):
        sv.grad(lambda: g(params), wrt=line.x)()
    assert_allclose(sv.jit(sv.grad(lambda: g(params), wrt=line.x))(), [1, 2])


def test_assigning_the_result_compiles_nothing_again(compilations):
    line = Line()
    f, params = sv.as_function(line, line)
    g = jax.jit(f)
    g(params), f(params), f.assign(OTHER)
    assert (g(params), line.b) == (3.5, 1)
    assert compilations.count("jit(function)") == 1
    with emptying_caches():
        line.calls.value = 1.0  # the function reads this, and assigns it too
    assert g(params) == 7


def test_flat():
    line = Line()
    f, vector = sv.as_function(line, line, flat=True)
    assert_allclose(vector, ravel_pytree(sv.as_function(line, line)[1])[0])
    assert f(np.array([1.0, 3.0, 4.0])) == 8
    assert_allclose(jax.vmap(f)(jnp.stack([vector, 2 * vector])), [3.5, 7])
    f.assign([1.0, 3.0, 4.0])
    assert line.w.tolist() == [3, 4]
    with pytest.raises(sv.ShapeError, match=r"one vector of shape \(3,\)"):
        f(np.ones(4))


def test_the_parameters_have_the_structure_of_a_gradient():
    line = Line()
    first = sv.VariableView(line.w, slice(0, 1))
    f, params = sv.as_function(line, [first, {"x": line.x}])
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(params)) == [[1], {"x": [1, 1]}]
    assert f([jnp.zeros(1), {"x": jnp.full(2, 2.0)}]) == 4.5


def test_bad_parameters_change_nothing():
    line = Line()
    f, _ = sv.as_function(line, line)
    with pytest.raises(sv.MathError, match=r"missing \['w'\]"):
        f({"b": 1.0})
    with pytest.raises(sv.ShapeError, match="'w'"):
        f.assign({"b": 1.0, "w": jnp.ones(3)})
    assert line.b == 0.5
    with pytest.raises(sv.StateError, match="twice"):
        sv.as_function(line, [line, line.w])


def test_a_changed_model_is_seen_under_plain_jax():
    line = Line()
    line.extra = sv.var_list()
    f, params = sv.as_function(lambda: line() * line.training + sum(line.extra), line)
    g = jax.jit(f)
    assert g(params) == 3.5
    with emptying_caches():
        line.eval()
    assert g(params) == 0
    with emptying_caches():
        line.extra.append(sv.Parameter(2.0))
    assert g(params) == 2


def test_the_fix_that_the_warning_names_leaves_other_functions_compiled():
    traces, line = [], Line()
    unrelated = jax.jit(lambda x: traces.append(x) or x)
    f, params = sv.as_function(line, line)
    g = sv.jit(jax.jit(f))
    for scale in (1.0, 2.0, 3.0):
        line.x.value = jnp.full(2, scale)
        assert (unrelated(1.0), g(params)) == (1, 3 * scale + 0.5)
    assert len(traces) == 1
