"""Derivatives and library functions of variables that have units, against values worked by hand."""

import brainunit as u
import jax
import jax.numpy as jnp
import optax
import pytest
import unxt
from numpy.testing import assert_allclose

import statevar as sv

LIBRARIES = {
    "brainunit": lambda value, unit: value * eval(unit, vars(u)),
    "unxt": lambda value, unit: unxt.Quantity(value, unit),
}


@pytest.fixture(params=LIBRARIES)
def q(request):
    """Makes a quantity from numbers and the name of a unit."""
    return lambda value, unit: LIBRARIES[request.param](jnp.asarray(value, float), unit)


def same(ours, expected):
    """Adding converts the unit, and fails for another dimension."""
    assert hasattr(ours, "unit")
    assert_allclose(*jax.tree.leaves(0 * expected + ours), *jax.tree.leaves(expected), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
def test_a_derivative_has_the_unit_of_the_output_over_that_of_the_input(q, wrap):
    voltage = sv.Variable(q([1, 2], "mV"))

    def rate():
        return voltage.value**2 / q(10, "ms")

    same(wrap(sv.vector_grad(rate, wrt=voltage))(), q([0.2, 0.4], "mV / ms"))
    for jacobian in (sv.jacfwd, sv.jacrev):
        same(wrap(jacobian(rate, wrt=voltage))(), q([[0.2, 0], [0, 0.4]], "mV / ms"))
    value, slope = wrap(sv.value_and_grad(lambda: rate()[1], wrt=voltage))()
    same(value, q(0.4, "mV**2 / ms"))
    same(slope, q([0, 0.4], "mV / ms"))
    same(wrap(sv.hessian(lambda: rate()[1], wrt=voltage))(), q([[0, 0], [0, 0.2]], "ms**-1"))


def test_bare_inputs_and_bare_outputs(q):
    same(sv.grad(lambda x: x * q(3, "mV"))(1.0), q(3, "mV"))
    # The gradient of a bare number is shaped like its input, as optimizers need.
    same(sv.grad(lambda v: jax.tree.leaves(v)[0] ** 2)(q(3, "mV")), q(6, "mV"))


def test_jvp_and_vjp(q):
    voltage = sv.Variable(q(3, "mV"))
    same(sv.jvp(lambda v: v.value**2, (voltage,), (q(1, "mV"),))[1], q(6, "mV**2"))
    _, pullback = sv.vjp(lambda v: v.value**3, voltage)
    same(pullback(q(1, "mV**3"))[0], q(27, "mV**2"))


def test_outputs_are_converted_before_they_are_added(q):
    slope = sv.vector_grad(lambda x: (x * q(1, "cm"), x * q(1, "mm")))(1.0)
    same(slope, q(1.1, "cm"))


@pytest.mark.parametrize("by_update", [False, True])
def test_a_loss_may_have_a_unit(q, by_update):
    voltage = sv.TrainVar(q(3, "mV"))
    optimizer = sv.Optimizer(voltage, optax.sgd(0.01))

    def loss():
        return voltage.value**3

    if by_update:
        optimizer.update(sv.grad(loss, wrt=voltage)())
    else:
        same(optimizer.minimize(loss), q(27, "mV**3"))
    same(voltage.value, q(3 - 0.27, "mV"))


BRAINUNIT = {
    "get_unit": u.get_unit,
    "get_dim": u.get_dim,
    "is_unitless": u.is_unitless,
    "unit": lambda v: v.unit,
    "to_decimal": lambda v: v.to_decimal(u.volt),
    "ones_like": u.math.ones_like,
    "sum": u.math.sum,
    "plus": lambda v: 1 * u.volt + v,
    "times": lambda v: 2 * u.ms * v,
    "equal": lambda v: -40 * u.mV == v,
    "matmul": lambda v: (jnp.ones(2) * u.ms) @ v,
    "less": lambda v: -50 * u.mV < v,
}
REFUSED = {
    "where": lambda v: u.math.where(jnp.array([True, False]), -70 * u.mV, v),
    "unit times": lambda v: u.ms * v,
    "Quantity": lambda v: u.Quantity(v),
    "stack": lambda v: u.math.stack([v, v]),
    "dot": lambda v: jnp.ones(2) @ v,
}


@pytest.mark.parametrize("name", [*BRAINUNIT, *REFUSED])
def test_brainunit_never_takes_a_variable_for_a_bare_number(name):
    function, voltage = (BRAINUNIT | REFUSED)[name], sv.Variable(jnp.array([-65.0, -40]) * u.mV)
    try:
        assert repr(function(voltage)) == repr(function(voltage.value))
    except sv.DTypeError as error:
        assert name in REFUSED and ".value" in str(error)


@pytest.mark.parametrize(
    "function",
    [unxt.unit_of, unxt.dimension_of, lambda v: unxt.ustrip("km", v), lambda v: v.uconvert("km")],
)
def test_unxt_knows_a_variable(function):
    length = sv.Variable(unxt.Quantity(jnp.ones(2), "m"))
    assert repr(function(length)) == repr(function(length.value))


def test_a_tangent_is_converted_to_the_unit_of_its_primal(q):
    same(sv.jvp(lambda x: x**2, (q(3, "mm"),), (q(1, "cm"),))[1], q(60, "mm**2"))
    with pytest.raises(Exception, match=r"(?i)unit|convert"):
        sv.jvp(lambda x: x**2, (q(3, "mm"),), (q(1, "ms"),))


def test_units_that_cancel_are_still_units_to_the_next_derivative(q):
    same(sv.grad(sv.grad(lambda x: x * x / q(1, "mV")))(q(3, "mV")), q(2, "mV**-1"))


@pytest.mark.parametrize(("power", "slope"), [(1, 1), (2, 6)])
def test_minimize_and_update_take_the_same_step(q, power, slope):
    """The square is in cm**2, and its gradient is a length."""
    a, b = sv.TrainVar(q(3, "mm")), sv.TrainVar(q(3, "mm"))

    def loss(length):
        return (q(0, "cm" if power == 2 else "mm") + length.value) ** power

    sv.Optimizer(a, optax.sgd(0.1)).minimize(loss, a)
    sv.Optimizer(b, optax.sgd(0.1)).update(sv.grad(loss)(b))
    for length in (a, b):
        same(length.value, q(3 - 0.1 * slope, "mm"))
