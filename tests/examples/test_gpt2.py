"""GPT-2 on a tiny random configuration, against a NumPy forward pass."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import statevar as sv
from examples import gpt2

CONFIG = {"vocab_size": 23, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
PROMPT = np.array([[1, 5, 2], [7, 7, 20]])


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (23, 8), "wpe.weight": (16, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    layers = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    for i in range(2):
        for name, shape in (layers | {"mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}).items():
            shapes |= {f"h.{i}.{name}.weight": shape, f"h.{i}.{name}.bias": shape[-1:]}
        shapes[f"h.{i}.attn.bias"] = (1, 1, 16, 16)  # the published files hold a causal mask
    scales = {name: 0.1 if name.endswith("bias") else 0.7 for name in shapes}
    return {k: rng.normal(0, scales[k], shape).astype(np.float32) for k, shape in shapes.items()}


@pytest.fixture(scope="module")
def folder(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({f"transformer.{k}": v for k, v in weights.items()}, folder / "model.safetensors")
    return folder


def numpy_logits(weights, tokens):
    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, time = tokens.shape
    x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][:time]
    for h in ("h.0", "h.1"):
        parts = np.split(linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3, -1)
        q, k, v = (part.reshape(batch, time, 2, 4).swapaxes(1, 2) for part in parts)
        scores = np.tril(np.exp(q @ k.swapaxes(2, 3) / 2))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x = x + linear(f"{h}.attn.c_proj", mixed.swapaxes(1, 2).reshape(x.shape))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        y = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
        x = x + linear(f"{h}.mlp.c_proj", y)
    return norm("ln_f", x) @ weights["wte.weight"].T


def with_lora(folder):
    model = gpt2.load(folder)
    gpt2.add_lora(model, 2, sv.RandomState(0))
    return model


def test_logits_and_the_tie(folder, weights):
    model = gpt2.load(gpt2.find_folder(str(folder)))
    assert model.lm_head.weight is model.wte.weight
    np.testing.assert_allclose(sv.jit(model)(PROMPT), numpy_logits(weights, PROMPT), atol=1e-4)


def test_generating_with_the_cache_matches_running_the_whole_text_again(folder, weights):
    model, text = gpt2.load(folder), PROMPT
    for _ in range(13):
        text = np.hstack([text, numpy_logits(weights, text)[:, -1:].argmax(-1)])
    assert len(np.unique(text[:, 3:])) > 2
    np.testing.assert_array_equal(model.generate(PROMPT, 13), text[:, 3:])
    with pytest.raises(ValueError, match="1 to 16 tokens, not 17"):
        model.generate(PROMPT, 14)


def test_samples_follow_the_distribution(folder, weights):
    samples = gpt2.load(folder).generate(PROMPT[[0] * 2000], 1, 2.0, sv.RandomState(0))
    odds = np.exp(numpy_logits(weights, PROMPT)[0, -1] / 2)
    found = np.bincount(np.ravel(samples), minlength=23) / 2000
    np.testing.assert_allclose(found, odds / odds.sum(), atol=0.03)


def test_accumulated_gradients_are_those_of_the_whole_batch(folder):
    model, tokens = with_lora(folder), np.random.default_rng(0).integers(23, size=(6, 5))
    adapters = sv.variables(model, "*.lora.*")

    @sv.jit
    def both():
        whole = sv.value_and_grad(gpt2.next_token_loss, wrt=adapters)(model, tokens)
        return whole, gpt2.accumulated_gradients(model, adapters, tokens.reshape(3, 2, 5))

    (loss, grads), (mean_loss, totals) = both()
    np.testing.assert_allclose(mean_loss, loss, rtol=1e-5)
    assert np.any(grads["h.0.attn.c_attn.lora.up"])
    for path in adapters:
        np.testing.assert_allclose(totals[path], grads[path], atol=1e-5)


def test_only_lora_is_trained_and_a_resumed_run_is_the_same(folder, weights, tmp_path):
    def finetune(run, steps):
        model, text = with_lora(folder), jnp.tile(jnp.arange(4), 8)
        losses = gpt2.finetune(
            model, text, tmp_path / run, steps, shape=(2, 2, 6), learning_rate=0.05
        )
        return sv.variables(model).dict_data(), losses

    whole, losses = finetune("whole", 12)
    assert losses[-1] < 0.8 * losses[0]
    _, first = finetune("stopped", 5)
    resumed, rest = finetune("stopped", 12)
    assert first + rest == losses
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    for path in weights.keys() - {"h.0.attn.bias", "h.1.attn.bias", "wte.weight"}:
        np.testing.assert_array_equal(whole[path], weights[path])
    (tied,) = whole.keys() & {"wte.weight", "lm_head.weight"}
    np.testing.assert_array_equal(whole[tied], weights["wte.weight"])
    saved = [path for path in sv.load_arrays(tmp_path / "whole") if "h." in path]
    assert saved and all("lora" in path for path in saved)


def test_an_unsupported_configuration_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function='relu'"):
        gpt2.load(tmp_path)
