import inspect

import jax.numpy as jnp

import statevar as sv
from statevar.state import random
from tests.typing import valid


def test_what_the_checkers_accept_runs(tmp_path):
    net = valid.Net()
    valid.arrays_and_draws(net)
    valid.transforms(net, jnp.ones((2, 3)))
    valid.whole_models(net, tmp_path)
    assert isinstance(net.calls, sv.Variable) and net.calls > 0


def test_every_sampler_that_the_checkers_know_exists():
    lines = inspect.getsource(random.RandomState).splitlines()
    declared = [line.split()[0] for line in lines if "= _sampler(" in line]
    assert "normal" in declared and all(hasattr(sv.RandomState, name) for name in declared)
