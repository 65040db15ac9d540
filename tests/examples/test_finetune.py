"""The fine-tuning example, on a tiny model with random weights in PyTorch's layout."""

import signal

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from sklearn.datasets import load_digits

import statevar as sv
from examples import finetune

WIDTHS = 4, 4, 8, 8
TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model, rng = (
        nnx.eval_shape(lambda: finetune.ResNet(WIDTHS, 1000, nnx.Rngs(0))),
        np.random.default_rng(0),
    )
    arrays = {"bn1.num_batches_tracked": np.zeros((), np.int64)}
    for (*layer, name), variable in nnx.to_flat_state(nnx.state(model)):
        array = rng.uniform(*((0.5, 1.5) if name == "var" else (-0.5, 0.5)), variable.shape)
        variable.set_value(array := array.astype(np.float32))
        nnx.update(model, nnx.from_flat_state([((*layer, name), variable)]))
        stored = np.moveaxis(array, (-1, -2), (0, 1)) if name == "kernel" else array
        arrays[".".join(map(str, [*layer, TORCH_NAMES.get(name, name)]))] = stored.copy()
    file = tmp_path_factory.mktemp("weights") / "model.safetensors"
    safetensors.numpy.save_file(arrays, file)
    model.eval()
    return model, file


def test_restoring_gives_the_original_model(original):
    model, file = original
    images = np.random.default_rng(1).normal(size=(2, 32, 32, 3)).astype(np.float32)
    restored = finetune.pretrained(file, WIDTHS)
    np.testing.assert_allclose(sv.jit(restored)(images), nnx.jit(model)(images), atol=1e-5)


@pytest.mark.usefixtures("compiled_once")
@pytest.mark.slow
def test_a_preempted_run_ends_with_the_same_weights(original, tmp_path, monkeypatch, capsys):
    _, file = original
    options = ["--weights", str(file), "--widths", *map(str, WIDTHS), "--steps", "6"]
    finetune.main([*options, "--directory", str(tmp_path / "whole")])
    whole = capsys.readouterr().out

    def save_after_a_signal(self, step, _save=sv.Checkpointer.save, **options):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return _save(self, step, **options)

    with monkeypatch.context() as patch:
        patch.setattr(sv.Checkpointer, "save", save_after_a_signal)
        finetune.main([*options, "--directory", str(tmp_path / "parts")])
    assert "Preempted" in capsys.readouterr().out
    before, frozen = sv.load_arrays(file), sv.load_arrays(tmp_path / "parts" / "checkpoints")
    assert (frozen["model.bn1.scale"] == before["bn1.weight"]).all()
    finetune.main([*options, "--directory", str(tmp_path / "parts")])
    resumed = capsys.readouterr().out.splitlines()
    assert resumed[0] == "Resuming after step 2" and resumed[1:-1] == whole.splitlines()[2:-1]

    trainer = finetune.Trainer(finetune.pretrained(file, WIDTHS))
    sv.restore(tmp_path / "parts" / "checkpoints", trainer)
    assert (trainer.head.step, trainer.body.step) == (6, 4)
    assert (trainer.model.bn1.scale != before["bn1.weight"]).all()
    trainer.weights().assign(trainer.average)
    digits = load_digits().images[:5].astype(np.float32)
    exported = jax.export.deserialize((tmp_path / "parts" / "classifier.jax").read_bytes())
    expected = sv.jit(finetune.classify)(trainer.model.eval(), digits)
    np.testing.assert_allclose(exported.call(digits), expected, atol=0.03)
