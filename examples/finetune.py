"""Fine-tune a pretrained ResNet-18 on scikit-learn's handwritten digits, and export it.

    python examples/finetune.py [--directory FOLDER] [--steps N] [--weights FILE]

The weights are timm's `resnet18.a1_in1k`, from Hugging Face (47 MB). The head trains first, and
then the body too, more slowly. Send the process SIGTERM, or kill it, and start it again: it
resumes, and ends with the same weights.
"""

import argparse
import hashlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import statevar as sv

WIDTHS = (64, 128, 256, 512)
BATCH, IMAGE_SIZE = 32, 32
HEAD_RATE, BODY_RATE, AVERAGING_RATE = 3e-3, 2e-3, 0.1
#: The mean and the standard deviation of each colour in ImageNet.
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def convolution(n_in, n_out, size, stride, rngs):
    options = {"strides": stride, "padding": size // 2, "use_bias": False}
    return nnx.Conv(n_in, n_out, (size, size), **options, rngs=rngs)


def batch_norm(width, rngs):
    return nnx.BatchNorm(width, momentum=0.9, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, n_in, width, stride, rngs):
        self.conv1, self.bn1 = convolution(n_in, width, 3, stride, rngs), batch_norm(width, rngs)
        self.conv2, self.bn2 = convolution(width, width, 3, 1, rngs), batch_norm(width, rngs)
        shortcut = convolution(n_in, width, 1, stride, rngs), batch_norm(width, rngs)
        self.downsample = nnx.List(shortcut if stride > 1 else [])

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet(nnx.Module):
    """Its attributes have the names of timm's."""

    def __init__(self, widths, classes, rngs):
        self.conv1, self.bn1 = convolution(3, widths[0], 7, 2, rngs), batch_norm(widths[0], rngs)
        for i, (n_in, width) in enumerate(zip((widths[0], *widths), widths, strict=False), 1):
            blocks = Block(n_in, width, 1 if i == 1 else 2, rngs), Block(width, width, 1, rngs)
            setattr(self, f"layer{i}", nnx.List(blocks))
        self.fc = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def flax_path(path):
    """Our path for one of PyTorch's, or None for what Flax does not keep."""
    layer, _, name = path.rpartition(".")
    weight = "scale" if re.search(r"(bn\d|downsample\.1)$", layer) else "kernel"
    names = {"weight": weight, "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return f"{layer}.{names[name]}" if name in names else None


def flax_layout(path, array):
    """PyTorch has a kernel's outputs first, and Flax has them last."""
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def pretrained(file, widths=WIDTHS):
    """The model for ImageNet. It is built abstractly, so no weight is drawn only to be replaced."""
    model = sv.from_nnx(nnx.eval_shape(lambda: ResNet(widths, 1000, nnx.Rngs(0))))
    sv.restore(file, model, rename=flax_path, convert=flax_layout)
    return model.eval()


def download():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def classify(model, digits):
    """Logits for images of 8 by 8 pixels, computed in bfloat16 from the float32 weights."""
    images = jax.image.resize(digits / 16, (digits.shape[0], IMAGE_SIZE, IMAGE_SIZE), "linear")
    images = (images[..., None] - MEAN) / DEVIATION
    half = sv.map_values(lambda weight: weight.astype(jnp.bfloat16), model, only=sv.TrainVar)
    for norm in sv.modules(half, nnx.BatchNorm).values():
        norm.dtype = jnp.bfloat16  # or its statistics, which stay float32, would widen its output
    return half(images.astype(jnp.bfloat16)).astype(jnp.float32)


class Trainer(sv.Module):
    """All that a resumed run needs, so that one checkpoint has it."""

    def __init__(self, model):
        self.model, self.rng = model, sv.RandomState(0)
        model.fc = nnx.Linear(model.fc.in_features, 10, rngs=nnx.Rngs(0))
        self.head, self.body = (
            sv.Optimizer(sv.variables(model, sv.TrainVar, part), optax.adamw(rate))
            for part, rate in (("fc.*", HEAD_RATE), (sv.Not("fc.*"), BODY_RATE))
        )
        self.average = sv.map_values(jnp.copy, self.weights())
        metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
        self.metrics = sv.from_nnx(metrics)

    def weights(self):
        return sv.variables(self.model, sv.TrainVar)

    def loss(self, digits, labels):
        logits = classify(self.model, digits)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return loss.mean(), logits

    @sv.jit
    def step(self, digits, labels):
        self.model.train()
        rows = self.rng.choice(len(labels), (BATCH,), replace=False)
        grads, _ = sv.grad(self.loss, wrt=self.model, has_aux=True)(digits[rows], labels[rows])
        self.head.update(grads)
        self.body.update(grads)
        for path, weight in self.weights().items():
            self.average[path].value += AVERAGING_RATE * (weight - self.average[path])

    @sv.jit
    def evaluate(self, digits, labels):
        self.model.eval()
        self.metrics.reset()
        with sv.temporarily(self.weights(), self.average):
            loss, logits = self.loss(digits, labels)
            self.metrics.update(loss=loss, logits=logits, labels=labels)
        return self.metrics.compute()

    def export(self):
        """The averaged classifier, for any number of images. It runs with JAX alone."""
        self.model.eval()
        digits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8"), jnp.float32)
        with sv.temporarily(self.weights(), self.average):
            return sv.export(lambda digits: classify(self.model, digits), None)(digits)


def train(trainer, directory, steps):
    """Returns False if the run was preempted."""
    digits = load_digits()
    split = {"test_size": 0.2, "random_state": 0, "stratify": digits.target}
    parts = train_test_split(digits.images, digits.target, **split)
    train_x, test_x, train_y, test_y = map(jnp.asarray, parts)
    period, unfrozen_at = max(steps // 6, 1), steps // 3

    with sv.Checkpointer(directory, trainer, keep=1, every=period, preemption=True) as checkpoints:
        done = checkpoints.restore() or 0
        if done:
            print(f"Resuming after step {done}")
        # A checkpoint has values only, so what is frozen follows from the step.
        if done <= unfrozen_at:
            sv.freeze(trainer.model, sv.Not("fc.*"))
        for step in range(done + 1, steps + 1):
            if step == unfrozen_at + 1:
                sv.unfreeze(trainer.model)
            trainer.step(train_x, train_y)
            if step % period == 0 or step == steps:
                found = trainer.evaluate(test_x, test_y)
                loss, accuracy = found["loss"], found["accuracy"]
                print(f"step {step:3}: held-out loss {loss:.3f}, accuracy {accuracy:.2%}")
            checkpoints.save(step, force=step == steps)
            if checkpoints.preempted:
                return False
    return True


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, default="runs/finetune")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--weights", help="a file in timm's layout, in place of the download")
    parser.add_argument("--widths", type=int, nargs=4, default=WIDTHS, help="of that file's model")
    args = parser.parse_args(argv)

    trainer = Trainer(pretrained(args.weights or download(), args.widths))
    if not train(trainer, args.directory / "checkpoints", args.steps):
        print("Preempted. The same command goes on from here.")
        return
    weights = b"".join(weight.tobytes() for weight in trainer.average.values())
    print(f"SHA-256 of the averaged weights: {hashlib.sha256(weights).hexdigest()}")
    (args.directory / "classifier.jax").write_bytes(trainer.export().serialize())
    print(f"wrote {args.directory / 'classifier.jax'}")


if __name__ == "__main__":
    main()
