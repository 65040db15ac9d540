"""Another library's mutable state on a module."""

import sys
import types

import jax.numpy as jnp
import pytest

import statevar as sv

SOURCE = """
class State:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, value):
        self._value = value


class Neuron:
    def __init__(self, start):
        self.parts = {"v": State(start)}

    def __call__(self, x):
        self.parts["v"].value += x
        return self.parts["v"].value
"""


@pytest.fixture
def library(monkeypatch):
    """As BrainPy and brainstate keep their state."""
    module = types.ModuleType("other_states")
    module.__file__ = "/nowhere/site-packages/other_states.py"
    exec(compile(SOURCE, module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.parametrize(
    "run", [sv.for_loop, lambda f, xs: sv.jit(f)(xs[0]), lambda f, xs: sv.grad(f)(xs[0])]
)
def test_a_write_that_would_be_lost_warns(library, run):
    class Own(library.Neuron):
        pass

    model = sv.Module()
    model.neurons = [Own(jnp.zeros(()))]
    with pytest.warns(
        sv.StateWarning, match=r"State in Module\.neurons.*other_states.*sv\.Variable"
    ):
        run(lambda x: model.neurons[0](x), jnp.ones(3))
    assert model.neurons[0](1.0) == 1


def test_it_warns_that_it_is_not_saved(library):
    model = sv.Module()
    model.w, model.neuron = sv.TrainVar(1.0), library.Neuron(jnp.zeros(()))
    with pytest.warns(sv.StateWarning, match="State in a Neuron is not trained or saved"):
        sv.variables(model)


def test_reads_and_settings_do_not_warn(library):
    model = sv.Module()
    model.flag = library.State("text")
    assert not sv.variables(model)
    model.gain = library.State(jnp.float32(2))
    scaled = sv.jit(lambda x: model.gain.value * x)
    assert scaled(3.0) == 6
    model.gain.value = jnp.float32(4)
    assert scaled(3.0) == 12
