"""examples/llama.py at a tiny size, against the same model in plain JAX."""

import dataclasses
import json
import re
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import statevar as sv
from benchmarks import llama_by_hand
from examples import llama

TINY = llama.Config(32, 16, 32, 2, 4, 4, compute_dtype="float32")
SHAPE = (2, 4, 6)


@pytest.fixture(autouse=True)
def quickly_compiled():
    """Nothing here compares bits."""
    jax.config.update("jax_disable_most_optimizations", True)


def new_trainer(mesh, config=TINY, **options):
    model = sv.shard(sv.jit(lambda: llama.Llama(config))(), mesh, llama.RULES)
    return llama.Trainer(model, mesh, **options)


def test_it_trains_as_plain_jax_does_and_resumes_on_another_mesh(tmp_path, monkeypatch):
    first, second = llama.make_mesh(2, 4), llama.make_mesh(4, 2)
    trainer = new_trainer(first)
    weights = jax.tree.map(jnp.copy, sv.variables(trainer.model).dict_data())
    state = jax.tree.map(jnp.copy, trainer.optimizer.optax_state)
    by_hand, expected = llama_by_hand.compiled_step(TINY, weights, state), []
    with jax.set_mesh(first):
        for step in range(1, 7):
            weights, state, loss = by_hand(weights, state, llama.batch_at(step, TINY, SHAPE, first))
            expected.append(float(loss))

    def interrupting(step, *others, batch_at=llama.batch_at):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        return batch_at(step, *others)

    monkeypatch.setattr(llama, "batch_at", interrupting)
    losses = llama.train(trainer, first, tmp_path, 6, SHAPE)
    assert len(losses) == 3
    resumed, _ = llama.abstract_step(TINY, second, SHAPE, offloads=True)
    losses += llama.train(resumed, second, tmp_path, 6, SHAPE)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[-1] < losses[0]
    for path, variable in sv.variables(resumed.model).items():
        np.testing.assert_allclose(variable, weights[path], atol=1e-4)
    moment = resumed.optimizer.state[1][0]["mu"]["lm_head.weight"].sharding
    assert (moment.mesh, moment.memory_kind) == (second, "pinned_host")


@pytest.mark.slow
def test_loss_scaling_skips_the_steps_that_overflow():
    mesh = llama.make_mesh(2, 1)
    trainer = new_trainer(
        mesh, dataclasses.replace(TINY, compute_dtype="float16"), scales_loss=True
    )
    trainer.scale.factor, trainer.scale.stretch = 2.0**26, 3
    factors = []
    with jax.set_mesh(mesh):
        for step in range(14):
            assert np.isfinite(trainer.step(llama.batch_at(step, TINY, SHAPE, mesh)))
            factors.append(float(trainer.scale.factor))
    changes = np.diff(np.log2([2.0**26, *factors]))
    assert changes[0] == -1 and 1 in changes and trainer.optimizer.step == (changes >= 0).sum()
    assert all(np.isfinite(v.value).all() for v in sv.variables(trainer.model).values())


@pytest.mark.parametrize("is_tied", [True, False])
def test_weights_go_out_and_come_in_in_the_published_layout(is_tied, tmp_path):
    config, mesh = dataclasses.replace(TINY, tie_word_embeddings=is_tied), llama.make_mesh(2, 4)
    model = sv.eval_shape(lambda: llama.Llama(config))
    for variable in sv.variables(model).values():
        variable.value = np.random.default_rng(0).normal(size=variable.shape).astype(np.float32)
    llama.export(model, tmp_path / "model.safetensors", np.float32)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.1.mlp.up_proj.weight"].shape == (32, 16)
    assert ("lm_head.weight" in stored) != is_tied and "model.embed_tokens.weight" in stored
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
    loaded = llama.load(tmp_path, mesh)
    assert loaded.lm_head.weight.sharding.spec == jax.P("model", "data")
    jax.tree.map(
        np.testing.assert_array_equal, *(sv.variables(m).dict_data() for m in (loaded, model))
    )


@pytest.mark.slow
def test_the_plan_for_70b():
    command = [sys.executable, llama.__file__, "--plan"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "70,553,706,496 parameters" in printed
    # Four bytes for each parameter over 256 devices, but for the norms, which are replicated.
    assert float(re.search(r"weights: ([\d.]+) GiB", printed)[1]) == pytest.approx(1.03, abs=0.01)
