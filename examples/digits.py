"""Train a small network on scikit-learn's handwritten digits.

Stop it at any moment and start it again: it resumes, and ends with the same weights.
"""

import argparse
import hashlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm

import statevar as sv

BATCH = 64


class BatchNorm(sv.Module):
    def __init__(self, width):
        self.scale, self.shift = sv.TrainVar(jnp.ones(width)), sv.TrainVar(width)
        self.running = sv.var_dict(mean=sv.Variable(width), var=sv.Variable(jnp.ones(width)))

    def __call__(self, x):
        mean, var = self.running["mean"], self.running["var"]
        if self.training:
            mean, var = x.mean(0), x.var(0)
            self.running["mean"] += 0.1 * (mean - self.running["mean"])
            self.running["var"] += 0.1 * (var - self.running["var"])
        return (x - mean) / jnp.sqrt(var + 1e-5) * self.scale + self.shift


class Network(sv.Module):
    def __init__(self, widths, rng, dropout=0.2):
        self.rng, self.dropout = rng, dropout
        self.weights = sv.var_list(
            sv.TrainVar(rng.normal((n, m)) / np.sqrt(n)) for n, m in itertools.pairwise(widths)
        )
        self.norms = [BatchNorm(width) for width in widths[1:-1]]

    def __call__(self, x):
        for weight, norm in zip(self.weights[:-1], self.norms, strict=True):
            x = jax.nn.relu(norm(x @ weight))
            if self.training:
                x *= self.rng.bernoulli(1 - self.dropout, x.shape) / (1 - self.dropout)
        return x @ self.weights[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="runs/digits", help="where checkpoints go")
    parser.add_argument("--epochs", type=int, default=60)
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.2, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = map(jnp.asarray, parts)
    batches = len(train_x) // BATCH

    rng = sv.RandomState(0)
    model = Network([64, 256, 256, 10], rng)
    schedule = optax.cosine_decay_schedule(3e-3, options.epochs * batches)
    optimizer = sv.Optimizer(model, optax.adamw(schedule))

    def loss(rows):
        logits = model(train_x[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, train_y[rows]).mean()

    def step(rows):
        value, grads = sv.value_and_grad(loss, wrt=model)(rows)
        optimizer.update(grads)
        return value

    @sv.jit
    def train_epoch():
        order = rng.permutation(len(train_x))[: batches * BATCH]
        return sv.for_loop(step, order.reshape(batches, BATCH)).mean()

    @sv.jit
    def accuracy():
        return (model(test_x).argmax(-1) == test_y).mean()

    state = {"model": model, "optimizer": optimizer}
    with sv.Checkpointer(options.directory, state, keep=2, every=5) as checkpoints:
        done = checkpoints.restore() or 0
        if done:
            print(f"Resuming after epoch {done}")
        epochs = tqdm(range(done + 1, options.epochs + 1), initial=done, total=options.epochs)
        for epoch in epochs:
            epochs.set_postfix(loss=float(train_epoch()), refresh=False)
            checkpoints.save(epoch, force=epoch == options.epochs)

    model.eval()
    weights = b"".join(v.tobytes() for v in sv.variables(model, sv.TrainVar).values())
    print(f"Held-out accuracy: {accuracy():.2%}")
    print(f"SHA-256 of the weights: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
