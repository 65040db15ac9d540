"""The real SmolLM2, against `transformers`. It downloads 270 MB, so pytest runs it only by name:

pip install torch transformers && pytest -s tests/examples/check_llama_pretrained.py
"""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import statevar as sv
from examples import llama

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder():
    return llama.find_folder(NAME)


@pytest.fixture(scope="module")
def model(folder):
    return llama.load(folder, llama.make_mesh(2, 3), "float32")


def test_logits(folder, model):
    text = "In 1969, a naïve programmer wrote:\n\ndef main(): the meaning of life is to be found"
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    tokens = torch.cat([tokens, tokens.flip(1)])
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        expected = reference(tokens).logits.numpy()
    with jax.set_mesh(llama.make_mesh(2, 3)):
        difference = np.abs(np.asarray(sv.jit(model)(tokens.numpy())) - expected).max()
    print(f"transformers {transformers.__version__}: logits differ by {difference:.1e} at most")
    assert difference < 1e-3
    assert model.layers.mlp.up_proj.weight.value.addressable_shards[0].data.shape == (30, 512, 288)


def test_the_export_is_the_published_file(folder, model, tmp_path):
    llama.export(model, tmp_path / "model.safetensors")
    ours, theirs = (
        safetensors.torch.load_file(f / "model.safetensors") for f in (tmp_path, folder)
    )
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == x.dtype and ours[name].equal(x) for name, x in theirs.items())
