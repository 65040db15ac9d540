import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv

pytestmark = pytest.mark.usefixtures("no_leaks")

W, B, X = jnp.array([[1.0, 2.0], [0.5, -1.0]]), jnp.array([0.1, 0.2]), jnp.array([0.3, -0.4])
PARAMS = {"b": B, "w": W}


def by_hand(params, x):
    return jnp.tanh(params["w"] @ x + params["b"])


class Layer(sv.Module):
    def __init__(self):
        self.w, self.b, self.calls = sv.TrainVar(W), sv.TrainVar(B), sv.Variable(np.int32(0))

    def __call__(self, x):
        self.calls += 1
        return jnp.tanh(self.w @ x + self.b)

    @sv.grad
    def gradient(self, x):
        return self(x).sum()


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacrev", "jacfwd", "hessian"])
@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit], ids=["plain", "jit"])
def test_each_matches_jax_and_writes_once(name, wrap):
    layer = Layer()
    reduce = jnp.sum if "grad" in name else lambda y: {"y": y}
    ours = getattr(sv, name)(lambda x: (reduce(layer(x)), x), 0, has_aux=True, wrt=layer)
    theirs = getattr(jax, name)(lambda p, x: (reduce(by_hand(p, x)), x), (0, 1), has_aux=True)
    assert_close(wrap(ours)(X), theirs(PARAMS, X))
    assert layer.calls == 1


def test_the_result_mirrors_the_target():
    layer = Layer()
    grads = jax.grad(lambda p: by_hand(p, X).sum())(PARAMS)
    w, b = grads["w"], grads["b"]
    for wrt, expected in [
        (layer.w, w),
        (sv.var_list([layer.b, layer.w]), [b, w]),
        ({"m": layer, "again": (layer.w,)}, {"m": grads, "again": (w,)}),
        (sv.variables(layer, "b"), {"b": b}),
    ]:
        assert_close(sv.vector_grad(layer, wrt=wrt)(X), expected)
    assert_close(layer.gradient(X), grads)
    assert list(sv.grad(lambda: layer.w.sum(), wrt={"z": layer.w, 1: layer.b})()) == ["z", 1]


def test_tied_weights_get_one_summed_gradient():
    model = sv.Module()
    model.a = model.b = sv.TrainVar(3.0)
    assert sv.jit(sv.grad(lambda: model.a * model.b + model.b, wrt=model))() == {"a": 7}


def test_wrt_is_resolved_at_every_call_and_python_control_flow_works():
    model = sv.Module()
    model.w = sv.TrainVar(1.0)
    gradient = sv.grad(lambda: model.w**2 if model.w > 0 else 5 * model.w, wrt=model)
    assert gradient() == {"w": 2}
    model.w = sv.TrainVar(-1.0)
    assert gradient() == {"w": 5}


def test_the_gradient_flows_through_writes_and_is_for_the_value_on_entry():
    v = sv.Variable(3.0)

    def square():
        v.value = v * v
        return v

    assert sv.grad(lambda: sv.value_and_grad(square, wrt=v)()[0] + v, wrt=v)() == 12
    assert v == 9


def test_jvp_and_vjp():
    layer = Layer()
    tangents = jax.tree.map(jnp.ones_like, (PARAMS, X))
    assert_close(
        sv.jvp(Layer.__call__, (layer, X), tangents), jax.jvp(by_hand, (PARAMS, X), tangents)
    )
    _, pull, aux = sv.vjp(lambda m, x: (m(x), "note"), layer, X, has_aux=True)
    layer.w = sv.TrainVar(W * 5)
    assert_close(pull(B), jax.vjp(by_hand, PARAMS, X)[1](B))
    assert (layer.calls, aux) == (2, "note")


@pytest.mark.parametrize(
    ("wrt", "error", "match"),
    [
        (lambda layer: layer.w.value, TypeError, r"not its \.value"),
        (lambda layer: layer.calls, sv.DTypeError, "'calls'"),
        (lambda layer: sv.Module(), sv.StateError, "nothing to differentiate"),
        (lambda layer: layer, TypeError, "scalar"),
    ],
)
def test_bad_calls_change_nothing(wrt, error, match):
    layer = Layer()
    with pytest.raises(error, match=match):
        sv.grad(layer, wrt=wrt(layer))(X)
    assert layer.calls == 0


def test_pure_works_under_plain_jax_and_refuses_other_variables():
    layer, other = Layer(), sv.Variable(1.0)
    values = sv.variables(layer).dict_data()
    new, y = jax.jit(sv.pure(layer, layer))(values | {"b": X}, X)
    assert_close(y, by_hand({"w": W, "b": X}, X))
    assert (new["calls"], layer.calls) == (1, 0)
    with pytest.raises(sv.StateError, match="not in the target"):
        sv.pure(lambda: other + 1, layer)(values)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_diffrax_integrates_and_differentiates_through_pure():
    diffrax = pytest.importorskip("diffrax")
    rate = sv.TrainVar(0.5)
    field = sv.pure(lambda y: -rate * y, {"rate": rate})
    term = diffrax.ODETerm(lambda t, y, values: field(values, y)[1])

    def solve(values):
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 2, 0.01, 1.0, args=values).ys[0]

    with jax.check_tracer_leaks(False):
        y, grads = jax.value_and_grad(solve)({"rate": rate.value})
    np.testing.assert_allclose([y, grads["rate"]], [np.exp(-1), -2 * np.exp(-1)], rtol=1e-3)
