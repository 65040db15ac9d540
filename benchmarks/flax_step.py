"""One NNX model's training step through statevar and through Flax's own transforms.

Run `python benchmarks/flax_step.py`. It exits with status 1 unless statevar is faster than
`nnx.jit_partial(graph=False)`, which is the fastest way that Flax offers, and unless `sv.jit` on
objects that are not wrapped takes at most half the time of `nnx.jit` for 20 blocks.
"""

import argparse
import statistics
import sys
import time

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import statevar as sv

#: Blocks, width and batch size. Dispatch dominates the first two, and arithmetic the last.
SIZES = [(3, 32, 16), (20, 32, 16), (3, 512, 128)]
PARTIAL, UNWRAPPED = "nnx.jit_partial", "sv.jit, unwrapped"


def make_model(blocks, width):
    rngs, layers = nnx.Rngs(0), []
    for _ in range(blocks):
        layers += [nnx.Linear(width, width, use_bias=False, rngs=rngs)]
        layers += [nnx.BatchNorm(width, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)]
    return nnx.Sequential(*layers)


def loss(model, x):
    return jnp.mean((model(x) - x) ** 2)


def with_statevar(source):
    model = sv.from_nnx(source)
    optimizer = sv.Optimizer(model, optax.adam(1e-3))

    @sv.jit
    def step(x):
        value, grads = sv.value_and_grad(loss)(model, x)
        optimizer.update(grads)
        return value

    return step


def nnx_step(model, optimizer, x):
    value, grads = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, grads)
    return value


def with_nnx(model, jit):
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    if jit is nnx.jit_partial:
        return nnx.jit_partial(nnx_step, model, optimizer, graph=False)
    step = jit(nnx_step)
    return lambda x: step(model, optimizer, x)


def seconds_per_step(step, x, count):
    start = time.perf_counter()
    for _ in range(count):
        value = step(x)
    value.block_until_ready()
    return (time.perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=15)
    repeats, missed = parser.parse_args().repeats, False
    print(f"JAX {jax.__version__}, Flax {flax.__version__}; microseconds per step")
    for blocks, width, batch in SIZES:
        x = jax.random.normal(jax.random.key(0), (batch, width))
        steps = {
            "statevar": with_statevar(make_model(blocks, width)),
            PARTIAL: with_nnx(make_model(blocks, width), nnx.jit_partial),
            "nnx.jit": with_nnx(make_model(blocks, width), nnx.jit),
            UNWRAPPED: with_nnx(make_model(blocks, width), sv.jit),
        }
        losses = [[float(step(x)) for _ in range(3)] for step in steps.values()]
        np.testing.assert_allclose(losses[1:], [losses[0]] * len(losses[1:]), rtol=1e-2)
        count = max(5, int(0.1 / seconds_per_step(steps[PARTIAL], x, 5)))
        rounds = [
            {name: seconds_per_step(step, x, count) for name, step in steps.items()}
            for _ in range(repeats)
        ]
        medians = (f"{n} {statistics.median(r[n] for r in rounds) * 1e6:,.0f}" for n in steps)
        ratio = statistics.median(times["statevar"] / times[PARTIAL] for times in rounds)
        unwrapped = statistics.median(times[UNWRAPPED] / times["nnx.jit"] for times in rounds)
        print(f"{blocks} blocks of width {width}: {'; '.join(medians)}")
        print(f"  wrapped / {PARTIAL}: {ratio:.2f}; unwrapped / nnx.jit: {unwrapped:.2f}")
        missed |= ratio >= 1 or (blocks == 20 and unwrapped > 0.5)
    return missed


if __name__ == "__main__":
    sys.exit(main())
