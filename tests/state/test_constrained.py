"""Constrained variables and priors, against formulas written out in NumPy and SciPy."""

import copy
import pickle

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import statevar as sv

VALUE = np.array([0.25, 0.5], np.float32)
#: Each transform, with the same function in plain JAX.
TRANSFORMS = {
    "positive": (sv.positive(), jax.nn.softplus),
    "lower": (sv.positive(-2.0), lambda raw: jax.nn.softplus(raw) - 2),
    "interval": (sv.interval(0, [1, 3]), lambda raw: jax.nn.sigmoid(raw) * np.array([1, 3])),
    "distrax": (
        distrax.Chain([distrax.ScalarAffine(0.0, 2.0), distrax.Tanh()]),
        lambda raw: 2 * jnp.tanh(raw),
    ),
    "numpyro": (dist.biject_to(dist.constraints.greater_than(-1.0)), lambda raw: jnp.exp(raw) - 1),
}


@pytest.fixture(params=TRANSFORMS)
def made(request):
    transform, forward = TRANSFORMS[request.param]
    return sv.TrainVar(VALUE, transform=transform), forward


def test_value_and_raw(made):
    v, forward = made
    assert type(v) is sv.TrainVar and (v.shape, v.dtype) == ((2,), np.float32)
    assert_allclose(v.value, VALUE, rtol=1e-5)
    assert_allclose(forward(v.raw.value), VALUE, rtol=1e-5)
    v *= 1.5
    v[0] = 0.125
    assert_allclose(jnp.add(v, 1), [1.125, 1.75], rtol=1e-5)
    v.raw = jnp.ones(2)
    v.raw += 1
    assert_allclose(v.value, forward(jnp.full(2, 2.0)), rtol=1e-5)
    assert vars(v) == {}


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_a_value_out_of_range_is_refused_if_it_is_known(made, wrap):
    v, _ = made
    with pytest.raises(sv.StateError, match="outside the range"):
        wrap(lambda: v.update(np.array([0.5, -5.0])))()
    with pytest.raises(sv.StateError, match="outside the range"):
        sv.TrainVar(-VALUE - 5, transform=v.transform)
    assert_allclose(v.value, VALUE, rtol=1e-5)


def test_training_uses_the_raw_value(made):
    v, forward = made
    raw, tx = v.raw.value, optax.adamw(0.1)
    state, optimizer = tx.init(raw), sv.Optimizer({"v": v}, tx)
    step = sv.jit(lambda: optimizer.minimize(lambda: (v**2).sum()))
    for _ in range(3):
        grad = jax.grad(lambda raw: (forward(raw) ** 2).sum())(raw)
        for wrt in (v, v.raw):
            assert_allclose(sv.grad(lambda: (v**2).sum(), wrt=wrt)(), grad, rtol=1e-4)
        updates, state = tx.update(grad, state, raw)
        raw += updates
        step()
    assert_allclose(v.raw.value, raw, rtol=1e-4)
    f, params = sv.as_function(lambda: v.sum(), {"v": v})
    assert_allclose(params["v"], raw, rtol=1e-4)
    assert_allclose(f({"v": jnp.zeros(2)}), forward(jnp.zeros(2)).sum(), atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("transform", [sv.positive(), sv.positive(1.0), sv.interval(1, 2)])
@pytest.mark.parametrize("raw", [-200.0, 200.0])
def test_a_saturated_value_stays_in_range(transform, raw, dtype):
    v = sv.TrainVar(1.5, dtype, transform=transform)
    v.raw = raw
    v.value = v.value
    assert jnp.isfinite(v.raw.value)


def test_a_transform_may_change_the_shape():
    v = sv.TrainVar(np.array([0.2, 0.3, 0.5]), transform=dist.biject_to(dist.constraints.simplex))
    assert (v.shape, v.raw.shape) == ((3,), (2,))
    assert sv.grad(lambda: v[0], wrt=v)().shape == (2,)
    with pytest.raises(sv.StateError, match="outside the range"):
        v.value = [0.2, 0.3, 0.4]


def test_made_inside_transforms():
    def make(x):
        return sv.TrainVar(x, transform=distrax.ScalarAffine(0.0, 2.0), prior=dist.Normal())

    stacked = sv.vmap(make)(VALUE)
    assert_allclose((stacked.value, stacked.raw.value), (VALUE, VALUE / 2))
    abstract = sv.eval_shape(lambda: sv.TrainVar(VALUE, transform=sv.positive()))
    assert repr(abstract) == "TrainVar(float32[2], abstract, transform=positive(lower=0.0))"
    abstract.value = VALUE
    assert_allclose(abstract.value, VALUE, rtol=1e-5)


def test_log_prior():
    a = sv.TrainVar(VALUE, transform=sv.positive(), prior=dist.Gamma(2.0, 3.0))
    b = sv.TrainVar(0.5, prior=distrax.Normal(1.0, 2.0))
    model = {"a": a, "tied": a, "b": b, "flat": sv.TrainVar(1.0, transform=sv.positive())}
    expected = scipy.stats.gamma(2, scale=1 / 3).logpdf(VALUE).sum()
    expected += scipy.stats.norm(1, 2).logpdf(0.5)
    assert_allclose(sv.log_prior(model), expected, rtol=1e-5)
    expected += np.log(scipy.special.expit(a.raw.value)).sum()
    assert_allclose(sv.log_prior(model, jacobian=True), expected, rtol=1e-5)


def test_the_jacobian_is_that_of_the_transform(made):
    v, forward = made
    v.prior = dist.Normal()
    expected = np.linalg.slogdet(jax.jacfwd(forward)(v.raw.value))[1]
    assert_allclose(sv.log_prior(v, jacobian=True) - sv.log_prior(v), expected, rtol=1e-4)


def test_a_new_prior_is_seen_by_a_compiled_function():
    v = sv.TrainVar(0.5)
    density = sv.jit(lambda: sv.log_prior(v))
    assert density() == density() == 0
    for scale in (1.0, 2.0):
        v.prior = dist.Normal(0.0, scale)
        for _ in range(2):
            assert_allclose(density(), scipy.stats.norm(0, scale).logpdf(0.5), rtol=1e-5)


class Scaling:
    def __init__(self, factor):
        self.factor = factor

    def forward(self, raw):
        return raw * self.factor

    def inverse(self, value):
        return value / self.factor


def test_a_users_transform_is_watched():
    v = sv.TrainVar(4.0, transform=Scaling(2.0))
    read = sv.jit(lambda: v.value)
    assert read() == read() == 4
    v.transform.factor = 3.0
    assert read() == 6


class Older(sv.TrainVar):
    def __init__(self, value):
        self.transform = "log"
        super().__init__(value)
        self.prior, self.raw = "normal", 7


def test_a_subclass_keeps_attributes_of_those_names(tmp_path):
    sv.save_model(tmp_path / "model", Older(2.0))
    copies = sv.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(Older(2.0)))
    for v in (Older(2.0), *copies, copy.deepcopy(Older(2.0)), sv.jit(Older)(2.0)):
        assert (v.value, v.transform, v.prior, v.raw) == (2, "log", "normal", 7)
        assert sv.log_prior(v) == 0


def test_copying_between_plain_and_constrained_goes_by_value():
    plain, bounded = sv.TrainVar(3.0), sv.TrainVar(1.0, transform=sv.positive())
    sv.variables([bounded]).assign(sv.variables([plain]))
    assert_allclose(bounded.value, 3, rtol=1e-6)
    bounded.value = 2.0
    sv.variables([plain]).assign(sv.variables([bounded]))
    assert_allclose(plain.value, 2, rtol=1e-6)


def test_reports_show_the_constrained_value():
    v = sv.TrainVar(0.5, transform=sv.interval(0, 1))
    assert repr(v) == "TrainVar(float32[], 0.5, transform=interval(low=0.0, high=1.0))"
    assert sv.stats({"v": v}).rows[0]["mean"] == 0.5


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: sv.TrainVar(1.0, transform=sv.positive), TypeError, r"as in positive\(\)"),
        (lambda: sv.TrainVar(1.0, transform=dist.constraints.positive), TypeError, "biject_to"),
        (lambda: sv.TrainVar(1.0, prior=scipy.stats.norm()), TypeError, "log_prob"),
        (lambda: sv.TrainVar(np.int32(1), transform=sv.positive()), sv.DTypeError, "needs floats"),
        (lambda: sv.TrainVar(0.0, transform=sv.positive()), sv.StateError, "bounds themselves"),
        (lambda: sv.interval(2, 1), ValueError, "low < high"),
        (lambda: sv.positive(sv.Variable(1.0)), TypeError, "fixed number"),
        (lambda: setattr(sv.TrainVar(1.0), "transform", sv.positive()), AttributeError, "fixed"),
        (lambda: sv.log_prior(sv.TrainVar(1.0, prior=dist.Normal(VALUE))), sv.ShapeError, "more"),
    ],
)
def test_mistakes(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_a_raw_value_that_lanes_would_cut_across_is_refused():
    tau = sv.TrainVar(jnp.array([5.0, 20.0]), transform=sv.interval(0, np.array([10.0, 40.0])))
    for use in (lambda: tau.raw.value, sv.grad(lambda: 1 / tau, wrt=tau), tau.clone):
        with pytest.raises(sv.TraceError, match=r"TrainVar .* has no raw value"):
            sv.vmap(use, mapped=tau)()
    of_lanes = sv.grad(lambda: sv.vmap(lambda t: 1 / t)(tau).sum(), wrt=tau)()
    assert_allclose(of_lanes, sv.grad(lambda: (1 / tau).sum(), wrt=tau)())
    with pytest.raises(sv.StateError, match="outside the range"):
        sv.vmap(lambda t: t.update(t + 10))(tau)
    assert_allclose(tau.value, [5, 20], rtol=1e-6)


def test_bounds_by_element_are_not_sharded_across():
    def make(_):
        bounds = sv.interval(0, np.array([2.0, 4.0]))
        return sv.TrainVar(jnp.ones(2), axis_names=["cell"], transform=bounds)

    mesh = jax.make_mesh((2,), ("device",), (jax.sharding.AxisType.Auto,))
    tau = sv.shard(make(None), mesh, {"cell": "device"})
    with pytest.raises(sv.TraceError, match="Replicate the variable"):
        sv.shard_map(lambda: tau.value, mesh=mesh, in_specs=(), out_specs=jax.P("device"))()


class Summing:
    """A bijector that was written for a vector, and couples the first axis of whatever it gets."""

    def forward(self, raw):
        return jnp.cumsum(raw, 0)

    def inverse(self, value):
        return jnp.diff(value, axis=0, prepend=0)


class SummingModule(Summing, sv.Module):
    pass


class Learned(sv.Module):
    def __init__(self, scale):
        self.scale = sv.TrainVar(scale)

    def forward(self, raw):
        return raw * self.scale

    def inverse(self, value):
        return value / self.scale


ROWS = np.array([[1.0, 2, 4], [2, 3, 6], [1, 4, 7]], "f")
MEMBERS = {
    "coupled": lambda row: sv.TrainVar(row, transform=Summing()),
    "coupled, a module": lambda row: sv.TrainVar(row, transform=SummingModule()),
    "coupled, in a dict": lambda row: sv.TrainVar({"a": row}, transform=Summing()),
    "bounds by element": lambda row: sv.TrainVar(row, transform=sv.interval(0, ROWS[2] + 1.5)),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("member", MEMBERS)
def test_a_stack_has_the_values_of_its_members(member, axis):
    stack = sv.vmap(MEMBERS[member], out_axes=axis)(ROWS)
    by_lane = sv.vmap(lambda v: v.value, in_axes=axis)(stack)
    np.testing.assert_allclose(*jax.tree.leaves(by_lane), ROWS, rtol=1e-5)
    np.testing.assert_allclose(*jax.tree.leaves(stack.value), np.moveaxis(ROWS, 0, axis), rtol=1e-5)


def test_an_ensemble_with_learned_bijectors():
    def make(row, scale):
        module = sv.Module()
        module.v = sv.TrainVar(row, transform=Learned(scale))
        return module

    assert make(ROWS[0], 2.0).v.shape == (3,)
    ensemble = sv.vmap(make)(ROWS, jnp.arange(1.0, 4))
    np.testing.assert_allclose(sv.vmap(lambda m: m.v.value)(ensemble), ROWS, rtol=1e-5)


@pytest.mark.parametrize(("shift", "scale"), [(0, [1e-9, 1e-8, 1e-7]), ([5e4, 50001, 50002], 1)])
def test_a_bijector_that_differs_little_between_elements(shift, scale):
    from numpyro.distributions.transforms import AffineTransform

    shift, scale = jnp.array(shift, float), jnp.array(scale, float)
    v = sv.TrainVar(ROWS * scale + shift, transform=AffineTransform(shift, scale))
    np.testing.assert_allclose(sv.vmap(lambda v: v.value, 1, 1)(v), v.value, rtol=1e-6)


def test_jax_numpy_takes_a_variable_that_is_mapped_by_value():
    v = MEMBERS["bounds by element"](ROWS[0])
    np.testing.assert_allclose(sv.vmap(jnp.exp)(v), np.exp(ROWS[0]), rtol=1e-5)
