"""A recurrent network whose hidden state is a variable with a batch axis.

    python examples/rnn.py [--steps N] [--length N]

The task is the adding problem: of a sequence of numbers, two are marked, and the answer is their
sum. The network trains on batches of 64 and is evaluated on a batch of 1,000.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import statevar as sv


class Dense(sv.Module):
    def __init__(self, n_in, n_out, rng):
        self.weight = sv.TrainVar(rng.normal((n_in, n_out)) / n_in**0.5)
        self.bias = sv.TrainVar(n_out)

    def __call__(self, x):
        return x @ self.weight + self.bias


class GRU(sv.Module):
    def __init__(self, n_in, width, rng):
        self.gates = Dense(n_in + width, 2 * width, rng)
        self.candidate = Dense(n_in + width, width, rng)
        self.hidden = sv.Variable((1, width), batch_axis=0)

    def reset(self, batch_size):
        self.hidden.value = jnp.zeros((batch_size, *self.hidden.shape_without_batch))

    def __call__(self, x):
        update, recall = jnp.split(jax.nn.sigmoid(self.gates(jnp.hstack([x, self.hidden]))), 2, 1)
        candidate = jnp.tanh(self.candidate(jnp.hstack([x, recall * self.hidden])))
        self.hidden += update * (candidate - self.hidden)


class Adder(sv.Module):
    def __init__(self, width, rng):
        self.cell = GRU(2, width, rng)
        self.readout = Dense(width, 1, rng)

    def __call__(self, sequences):
        """One number for each sequence, from inputs of shape (time, batch, 2)."""
        self.cell.reset(sequences.shape[1])
        # The backward pass keeps only each step's hidden state, and computes the gates again.
        sv.for_loop(self.cell, sequences, remat=True)
        return self.readout(self.cell.hidden)[:, 0]


def make_batch(rng, length, batch_size):
    numbers = rng.uniform((length, batch_size))
    marks = rng.permutation(jnp.zeros((length, batch_size)).at[:2].set(1), independent=True)
    return jnp.stack([numbers, marks], axis=-1), (numbers * marks).sum(0)


def squared_error(model, sequences, sums):
    return jnp.mean((model(sequences) - sums) ** 2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--length", type=int, default=50, help="of each sequence")
    args = parser.parse_args(argv)
    if args.length < 2:
        parser.error("--length must be at least 2")

    rng = sv.RandomState(0)
    model = Adder(32, rng)
    optimizer = sv.Optimizer(model, optax.adam, learning_rate=1e-2)
    held_out = make_batch(sv.RandomState(1), args.length, 1000)
    evaluate = sv.jit(squared_error)

    @sv.jit
    def train_step():
        optimizer.update(sv.grad(squared_error)(model, *make_batch(rng, args.length, 64)))

    print(f"always guessing the mean: error {held_out[1].var():.4f}")
    for step in range(1, args.steps + 1):
        train_step()
        if step % 200 == 0 or step == args.steps:
            print(f"step {step:4}: held-out error {evaluate(model, *held_out):.4f}")


if __name__ == "__main__":
    main()
