"""The recurrent network, against hand-written JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from examples import rnn


def reference_error(params, sequences, sums):
    def dense(name, *inputs):
        return jnp.hstack(inputs) @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def step(hidden, x):
        update, recall = jnp.split(jax.nn.sigmoid(dense("cell.gates", x, hidden)), 2, 1)
        candidate = jnp.tanh(dense("cell.candidate", x, recall * hidden))
        return (1 - update) * hidden + update * candidate, None

    hidden, _ = jax.lax.scan(step, jnp.zeros((len(sums), 32)), sequences)
    return jnp.mean((dense("readout", hidden)[:, 0] - sums) ** 2)


def test_gradients_match_hand_written_jax_as_the_batch_size_changes():
    model, rng = rnn.Adder(32, sv.RandomState(0)), np.random.default_rng(0)
    params = sv.variables(model, sv.TrainVar).dict_data()
    ours = sv.jit(sv.value_and_grad(rnn.squared_error))
    theirs = jax.jit(jax.value_and_grad(reference_error))
    for size in (3, 5, 3):
        batch = rng.random((6, size, 2), np.float32), rng.random(size, np.float32)
        found, expected = ours(model, *batch), theirs(params, *batch)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
        assert model.cell.hidden.batch_size == size


@pytest.mark.slow
def test_it_learns(capsys):
    rnn.main(["--steps", "200", "--length", "8"])
    guessing, trained = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert trained < guessing / 20
