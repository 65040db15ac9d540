"""No assignment takes a variable out of a model in silence."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import statevar as sv


def model():
    m = sv.Module()
    m.v, m.pair = sv.Variable(jnp.ones(2)), (sv.Variable(jnp.ones(2)), sv.Variable(jnp.ones(2)))
    m.named, m.watched = {"h": [sv.Variable(jnp.ones(2))]}, sv.var_dict(h=sv.Variable(jnp.ones(2)))
    return m


ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("v", BCOO.fromdense(ONES)),
        ("v", scipy.sparse.eye(2)),
        ("v", {"h": ONES}),
        ("pair", (ONES, ONES)),
        ("pair", (sv.Variable(ONES), ONES)),
        ("pair", ONES),
        ("named", {"h": [ONES]}),
        ("watched", {"h": ONES}),
    ],
)
def test_data_in_place_of_variables_is_pointed_out(name, value):
    m = model()
    with pytest.warns(sv.StateWarning, match=f"Module.{name}.* was replaced") as caught:
        setattr(m, name, value)
    assert [warning.filename for warning in caught] == [__file__]
    assert getattr(m, name) is value
    sv.variables(m)  # once is enough


@pytest.mark.parametrize("name", ["v", "pair", "named", "watched"])
@pytest.mark.parametrize("value", [None, (), {}, "off", abs, sv.Module(), [sv.Variable(1.0)] * 2])
def test_other_replacements_are_meant(name, value):
    m = model()
    setattr(m, name, value)
    assert getattr(m, name) is value


def test_del_says_that_a_variable_is_meant_to_go():
    m = model()
    del m.pair
    m.pair = (ONES, ONES)
    assert list(sv.variables(m)) == ["named.h.0", "v", "watched.h"]


@pytest.mark.parametrize("filled_later", [False, True])
def test_an_item_of_a_plain_container_that_was_replaced_is_pointed_out(filled_later):
    m = model()
    if filled_later:
        m.named["c"] = [sv.Variable(ONES)]
        sv.variables(m)
    m.named["c" if filled_later else "h"][0] = ONES
    with pytest.warns(sv.StateWarning, match=r"Module.named\['.'\]\[0\] was replaced"):
        sv.variables(m)


@pytest.mark.parametrize("name", ["v", "pair", "named", "watched"])
@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_a_pytree_function_of_variables_gives_them_new_values(name, wrap):
    m = model()
    before = sv.variables(m)
    wrap(lambda: setattr(m, name, jax.tree.map(lambda x: 2 * x, getattr(m, name))))()
    for path, variable in sv.variables(m).items():
        assert variable is before[path]
        assert_allclose(variable.value, 2 if path.startswith(name) else 1)


def test_stop_gradient_detaches_state():
    m = sv.Module()
    m.h, m.w = sv.Variable(1.0), sv.TrainVar(3.0)

    def loss():
        m.h *= m.w
        m.h = jax.lax.stop_gradient(m.h)
        return m.h * m.w

    assert sv.jit(sv.grad(loss, wrt=m.w))() == 3
    assert m.h.value == 3


def test_a_copy_of_another_type_takes_the_place_of_the_variable():
    m = model()
    old = m.v
    m.v = jax.tree.map(lambda x: x.astype(jnp.bfloat16), m.v)
    assert (m.v.dtype, old.dtype) == (jnp.bfloat16, jnp.float32)


def through_a_model_file(optimizer, folder):
    sv.save_model(folder / "model", optimizer)
    return sv.load_model(folder / "model")


@pytest.mark.parametrize(
    "twin",
    [
        lambda optimizer, _: optimizer,
        lambda optimizer, _: copy.deepcopy(optimizer),
        lambda optimizer, _: pickle.loads(pickle.dumps(optimizer)),
        lambda optimizer, _: sv.jit(lambda: copy.deepcopy(optimizer))(),
        through_a_model_file,
    ],
)
def test_a_number_assigned_to_a_setting_goes_into_its_parameter(twin, tmp_path):
    optimizer = twin(
        sv.Optimizer(sv.TrainVar(0.0), optax.sgd, learning_rate=sv.Parameter(1.0)), tmp_path
    )
    rate, step = optimizer.settings["learning_rate"], sv.jit(optimizer.update)
    step(1.0)
    optimizer.settings["learning_rate"] = 0.5
    step(1.0)
    optimizer.settings.update(learning_rate=0.25)
    step(1.0)
    assert optimizer.target.value == -1.75
    assert sv.variables(optimizer)["settings.learning_rate"] is rate
