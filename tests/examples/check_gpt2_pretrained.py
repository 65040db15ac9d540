"""The real distilgpt2, against `transformers`. It downloads 350 MB, so pytest runs it only by name:

pip install torch transformers && pytest -s tests/examples/check_gpt2_pretrained.py
"""

import re

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import statevar as sv
from examples import gpt2

NAME = "distilbert/distilgpt2"
PROMPTS = ["The meaning of life is", "In 1969, a naïve programmer wrote:\n\ndef main():"]


@pytest.fixture(scope="module")
def folder():
    return gpt2.find_folder(NAME)


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits(prompt, folder, reference, tokenizer):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = reference(tokens).logits.numpy()
    difference = np.abs(sv.jit(gpt2.load(folder))(tokens.numpy()) - expected).max()
    print(f"largest difference in logits: {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_text(prompt, reference, tokenizer, capsys):
    tokens = tokenizer(prompt, return_tensors="pt")
    expected = reference.generate(**tokens, max_new_tokens=40, do_sample=False)[0]
    capsys.readouterr()
    gpt2.main(["--prompt", prompt, "--tokens", "40"])
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n"


def test_scanned_layers_are_exported_as_they_came(folder, tmp_path):
    config = gpt2.Config.read(folder / "config.json")
    model = sv.eval_shape(lambda: gpt2.GPT2(config))
    model.h = sv.eval_shape(lambda: sv.stack_modules([gpt2.Block(config)] * config.n_layer))
    size = config.n_positions  # the file also has each layer's causal mask
    model.h.attn.bias = sv.Variable(jax.ShapeDtypeStruct((config.n_layer, 1, 1, size, size), "f4"))
    sv.restore(folder, model, rename={"transformer": ""}, restack=True)

    def stored_name(path):
        if path.startswith("h."):
            return [f"transformer.h.{i}.{path[2:]}" for i in range(config.n_layer)]
        return None if path.startswith("lm_head") else f"transformer.{path}"

    sv.save_safetensors(tmp_path / "model.safetensors", model, rename=stored_name)
    exported = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    original = safetensors.numpy.load_file(folder / "model.safetensors")
    assert exported.keys() == original.keys()
    for name, array in original.items():
        assert (exported[name].shape, exported[name].tobytes()) == (array.shape, array.tobytes())


def test_fine_tuning_resumes_and_lowers_the_loss(tmp_path, capsys):
    (tmp_path / "text").write_text("The meaning of life is mutable state, carefully traced. " * 20)
    options = ["--text", str(tmp_path / "text"), "--run", str(tmp_path / "run"), "--tokens", "1"]
    for steps in ("2", "6"):
        gpt2.main([*options, "--steps", steps])
    steps, losses = zip(
        *re.findall(r"step (\d+): loss (\S+)", capsys.readouterr().out), strict=True
    )
    assert steps == tuple("123456")
    assert float(losses[-1]) < float(losses[0])
