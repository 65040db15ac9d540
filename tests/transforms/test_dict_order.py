"""Dicts keep their order through every transform, and gradients pair up with their variables."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import statevar as sv

Pair = collections.namedtuple("Pair", "left right")


def nested(x):
    inner = collections.defaultdict(list, z=3 * x, y=4 * x)
    return {"b": x, "a": Pair({"n": 2 * x, "m": None, "l": {}}, [inner]), "c": {"only": 5 * x}}


def spelled(tree):
    """The tree with its order made plain to `==`."""
    if isinstance(tree, dict):
        return type(tree), [(key, spelled(item)) for key, item in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [*map(spelled, tree)]
    return None if tree is None else float(np.ravel(tree)[0])


def stacked(tree):
    if isinstance(tree, dict):
        twin = tree.copy()
        twin.update({key: stacked(item) for key, item in tree.items()})
        return twin
    if isinstance(tree, Pair):
        return Pair(*map(stacked, tree))
    if isinstance(tree, list):
        return [*map(stacked, tree)]
    return None if tree is None else jnp.full(2, tree)


def on_devices(f):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    return sv.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


CALLS = {
    "jit": lambda f, d: sv.jit(f)(d),
    "jit by keyword": lambda f, d: sv.jit(f)(d=d),
    "jit in jit": lambda f, d: sv.jit(sv.jit(f))(d),
    "remat": lambda f, d: sv.remat(f)(d),
    "shard_map": lambda f, d: on_devices(f)(d),
    "vmap": lambda f, d: sv.vmap(f)(stacked(d)),
    "for_loop": lambda f, d: sv.for_loop(f, stacked(d)),
    "scan": lambda f, d: sv.scan(lambda c, _: (f(c), None), d, length=2)[0],
    "fori_loop": lambda f, d: sv.fori_loop(0, 2, lambda i, c: f(c), d),
    "while_loop": lambda f, d: sv.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (True, d))[
        1
    ],
    "cond": lambda f, d: sv.cond(True, f, f, d),
    "switch": lambda f, d: sv.switch(1, [f, f], d),
    "aux": lambda f, d: sv.grad(lambda d: (d["b"], f(d)), has_aux=True)(d)[1],
    "jvp": lambda f, d: sv.jvp(f, (d,), (d,))[0],
    "tangent": lambda f, d: sv.jvp(f, (d,), (d,))[1],
    "vjp": lambda f, d: sv.vjp(f, d)[0],
    "pullback": lambda f, d: sv.vjp(f, d)[1](d)[0],
    "jacobian": lambda f, d: sv.jacfwd(lambda x: f(nested(x)))(1.0),
    "pure": lambda f, d: sv.pure(f, [])({}, d)[1],
}


@pytest.mark.parametrize("name", CALLS)
def test_order_is_kept_going_in_and_coming_out(name):
    seen = []

    def identity(d):
        seen.append([list(d), list(d["a"].left), list(d["a"].right[0])])
        return d

    given = nested(1.0)
    assert spelled(CALLS[name](identity, given)) == spelled(given)
    assert seen[-1] == [["b", "a", "c"], ["n", "m", "l"], ["z", "y"]]


def test_each_order_has_its_own_trace():
    first = sv.jit(lambda d: next(iter(d.values())))
    assert [first({"b": 1.0, "a": 2.0}), first({"a": 2.0, "b": 1.0})] == [1, 2]


@pytest.mark.parametrize("transform", [sv.jit, sv.remat, sv.vmap, sv.vector_grad])
def test_keywords_keep_their_order(transform):
    names = []
    transform(lambda x, **others: (names.extend(others), x)[1])(
        jnp.ones(2), b=jnp.ones(2), a=jnp.ones(2)
    )
    assert names == ["b", "a"]


def test_eval_shape_keeps_order():
    assert list(sv.eval_shape(nested, 1.0)) == ["b", "a", "c"]


def test_a_carry_may_come_back_in_another_order():
    def body(_, c):
        return {"c": c["c"] + 3, "a": c["a"] + 1, "b": c["b"] + 2}

    start = {"b": 0.0, "a": 0.0, "c": 0.0}
    assert spelled(sv.fori_loop(0, 2, body, start)) == spelled(body(1, body(0, start)))


def test_a_body_that_depends_on_a_changing_order_is_pointed_out():
    def body(_, c):
        return {"c": next(iter(c.values())), "a": c["a"] + 1, "b": c["b"] + 2}

    with pytest.warns(sv.StateWarning, match="keys in another order"):
        sv.fori_loop(0, 2, body, {"b": 0.0, "a": 0.0, "c": 0.0})


def twelve():
    model = sv.Module()
    model.layers = [sv.TrainVar(0.0) for _ in range(12)]
    return model, lambda: sum((w - i) ** 2 / 2 for i, w in enumerate(model.layers))


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit, sv.remat])
def test_zip_pairs_gradients_with_their_variables(wrap):
    model, loss = twelve()
    grads = wrap(sv.grad(loss, wrt=model))()
    for w, g in zip(sv.variables(model).values(), grads.values(), strict=True):
        w.value -= g
    assert_allclose(model.layers, range(12))


@pytest.mark.parametrize(
    "kind", [sv.variables, lambda m: sv.var_dict(reversed(sv.variables(m).items()))]
)
def test_flat_vectors_pair_up(kind):
    model, loss = twelve()
    params = kind(model)
    start, unravel = ravel_pytree(params)
    assert list(unravel(start)) == list(params)

    def objective(x):
        for key, variable in unravel(x.astype("f4")).items():
            params[key].value = variable.value
        value, grads = sv.value_and_grad(loss, wrt=params)()
        return float(value), np.asarray(ravel_pytree(grads)[0], float)

    scipy.optimize.minimize(objective, np.asarray(start, float), jac=True, method="L-BFGS-B")
    assert_allclose(model.layers, range(12), atol=1e-4)
    stack = sv.variables(model)
    assert_allclose(ravel_pytree(stack)[0], ravel_pytree(stack.dict_data())[0])


def test_keys_that_cannot_be_sorted_stay_in_order():
    mixed = sv.var_dict({"b": sv.Variable(1.0), 0: sv.Variable(2.0)})
    assert jax.tree.leaves(mixed) == [1, 2]
    assert spelled(dict(jax.tree.map(jnp.negative, mixed))) == (dict, [("b", -1), (0, -2)])
