"""Plots of solvers, derivatives and constrained variables, and inputs that are bare shapes."""

import diffrax
import jax.numpy as jnp
import pytest
from numpyro.distributions import biject_to, constraints

import statevar as sv
from tests.reports.models import Linear, Net, spec


def test_a_solver_is_one_box_that_lists_its_layers():
    def forward(m, y):
        term = diffrax.ODETerm(lambda t, y, _: m.field(y))
        return m.head(diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, y, max_steps=16).ys[0])

    source = sv.plot_network(Net(forward, field=Linear(2, 2), head=Linear(2, 1)), (2,)).source
    assert source.count("diffeqsolve") == source.count("field") == 1
    assert source.count("->") == 3
    assert "select_if_vmap" not in source and "maybe_set" not in source


def test_a_derivative_is_one_box():
    model = Net(lambda m, x: sv.hessian(lambda x: jnp.tanh(m.f(x)).sum())(x), f=Linear(2, 2))
    source = sv.plot_network(model, (2,)).source
    assert source.count("jacobian") == source.count("2 units") == 1


def test_a_constrained_weight_has_the_shape_of_its_value():
    factor = sv.TrainVar(jnp.eye(3), transform=biject_to(constraints.lower_cholesky))
    model = Net(lambda m, x: x @ m.factor, factor=factor)
    assert "3x3" in sv.plot_network(model, (5, 3), hide_weights=False).source


class TwoInputs(sv.Module):
    def __init__(self):
        self.a, self.b = Linear(4, 2), Linear(3, 2)

    def __call__(self, image, text, axes=None):
        return (self.a(image) + self.b(text)).sum(axes)


@pytest.mark.parametrize("report", [sv.summary, sv.plot_network])
def test_shapes_stand_for_arrays(report):
    model, arrays = TwoInputs(), {"image": spec(5, 4), "text": spec(5, 3)}
    assert str(report(model, (5, 4), (5, 3))) == str(report(model, *arrays.values()))
    by_name = report(model, {"image": (5, 4), "text": (5, 3)})
    assert str(by_name) == str(report(model, kwargs=arrays))


def test_a_tuple_that_the_model_needs_stays_one():
    found = sv.summary(TwoInputs(), spec(5, 4), spec(5, 3), (0, 1))
    assert found.total_flops == sv.summary(TwoInputs(), (5, 4), (5, 3)).total_flops


def test_a_shape_stands_for_tokens_if_the_model_needs_those():
    model = Net(lambda m, tokens: m.a(m.table[tokens]), table=sv.TrainVar((9, 4)), a=Linear(4, 2))
    assert sv.summary(model, (5,)).rows[-1].output_shape == (5, 2)
