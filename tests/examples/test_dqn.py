import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from examples import dqn


def test_one_lane_equals_a_single_run(tmp_path):
    seeds, rates, steps = np.array([3, 4]), np.array([1e-2, 1e-3]), dqn.WARMUP + 150
    population, returns = dqn.train_population(seeds, rates, steps)
    single = dqn.Agent(4, 1e-3)
    np.testing.assert_array_equal(returns[1], dqn.train(single, steps))
    assert returns.shape == (2, 6) and single.optimizer.step == 150
    picked = sv.map_values(lambda stacked: stacked[1], population)
    assert picked.rng == single.rng.value
    for path, variable in sv.variables(single, sv.Not(sv.RandomState)).items():
        np.testing.assert_allclose(sv.variables(picked)[path], variable, atol=1e-3, err_msg=path)
    # The target has the weights of its last update, and not those of now.
    assert not jnp.allclose(single.target.weights[0], single.online.weights[0])
    dqn.draw(tmp_path / "dqn.png", rates, np.asarray(returns))
    assert (tmp_path / "dqn.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_learns():
    agent = dqn.Agent(0, 1e-3)
    before = dqn.greedy_return(agent)
    dqn.train(agent, 6000)
    assert before < 30 and dqn.greedy_return(agent) > 80
