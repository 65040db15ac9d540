"""The network of examples/coba.py against the same algorithm in `lax.scan` and in brainstate.

Run `python benchmarks/coba.py`. It exits with status 1 if a target is missed.
"""

import argparse
import contextlib
import importlib.util
import io
import pathlib
import runpy
import statistics
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np

import statevar as sv

coba = types.SimpleNamespace(
    **runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "coba.py"))
)
#: A contender, what it is compared with, and the largest ratio allowed.
TARGETS = [("sv.for_loop", "lax.scan", 1.03), ("with a progress bar", "sv.for_loop", 1.05)]


def pure_step(network):
    """The network's first state, its constants, and its step as a function of them."""
    groups = [(s.source.index, s.decay, s.reversal) for s in network.synapses]
    constants = [(s.targets.value, s.weight.value) for s in network.synapses]
    neurons = network.step, network.potential, network.resting_for, network.spikes
    first = [v.value for v in neurons]
    first += [v.value for s in network.synapses for v in (s.conductance, s.in_flight)]

    def deliver(conductance, arriving, targets, weight):
        def one(state):
            conductance, pending = state
            neuron = jnp.argmax(pending)
            return conductance.at[targets[neuron]].add(weight), pending.at[neuron].set(False)

        return jax.lax.while_loop(lambda state: state[1].any(), one, (conductance, arriving))[0]

    def step(constants, state, drive):
        count, potential, resting_for, spikes, *synapses = state
        current = 0
        for i, (source, decay, reversal) in enumerate(groups):
            conductance, in_flight = synapses[2 * i : 2 * i + 2]
            slot = count % len(in_flight)
            conductance = deliver(conductance * decay, in_flight[slot], *constants[i])
            synapses[2 * i : 2 * i + 2] = conductance, in_flight.at[slot].set(spikes[source])
            current += conductance * (reversal - potential)
        change = (coba.REST - potential + (drive + current)) * (coba.DT / coba.TAU)
        potential += jnp.where(resting_for > 0, 0.0, change)
        spikes = potential > coba.THRESHOLD
        potential = jnp.where(spikes, coba.REST, potential)
        counted_down = jnp.maximum(resting_for - 1, 0)
        resting_for = jnp.where(spikes, round(coba.REFRACTORY / coba.DT), counted_down)
        return [count + 1, potential, resting_for, spikes, *synapses], spikes

    return first, constants, step


def with_lax(drive):
    first, constants, step = pure_step(coba.Network())
    run = jax.jit(lambda c, state, xs: jax.lax.scan(lambda s, x: step(c, s, x), state, xs))
    return lambda: run(constants, first, drive)[1]


def with_statevar(drive, progress_bar):
    network = coba.Network()
    state = sv.variables(network)
    first = state.dict_data()

    def run():
        state.assign(first)
        with contextlib.redirect_stderr(io.StringIO()):
            return sv.for_loop(network, drive, progress_bar=progress_bar).block_until_ready()

    return run


def with_brainstate(drive):
    import brainstate

    first, constants, step = pure_step(coba.Network())
    states = [brainstate.ShortTermState(value) for value in first]

    def assign(values):
        for state, value in zip(states, values, strict=True):
            state.value = value

    @brainstate.transform.jit
    def loop(constants, drive):
        def body(x):
            values, spikes = step(constants, [state.value for state in states], x)
            assign(values)
            return spikes

        return brainstate.transform.for_loop(body, drive)

    return lambda: assign(first) or loop(constants, drive)


def seconds(run):
    start = time.perf_counter()
    run().block_until_ready()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    drive = jnp.full(args.steps, coba.DRIVE)
    runs = {
        "lax.scan": with_lax(drive),
        "sv.for_loop": with_statevar(drive, False),
        "with a progress bar": with_statevar(drive, True),
    }
    if importlib.util.find_spec("brainstate"):
        runs["brainstate"] = with_brainstate(drive)
    else:
        print("brainstate is not installed, so it is left out.")

    spikes = {name: np.asarray(run()) for name, run in runs.items()}
    for name, found in spikes.items():
        if not np.array_equal(found, spikes["lax.scan"]):
            sys.exit(f"{name} gives other spikes than lax.scan, so their times do not compare.")
    # The contenders take turns, and ratios are taken within a round, so that drift cancels.
    order = np.random.default_rng(0).permutation
    rounds = [{name: seconds(runs[name]) for name in order([*runs])} for _ in range(args.repeats)]

    def ratio(name, other):
        return statistics.median(times[name] / times[other] for times in rounds)

    print(f"JAX {jax.__version__}, {args.steps:,} steps, {spikes['lax.scan'].sum():,} spikes")
    for name in runs:
        median = statistics.median(times[name] for times in rounds)
        print(f"{name:20} {median * 1e3:6.0f} ms  {ratio(name, 'lax.scan'):.3f} x lax.scan")
    for name, other, most in TARGETS:
        print(f"{name} / {other}: {ratio(name, other):.3f} (target: at most {most})")
    return any(ratio(name, other) > most for name, other, most in TARGETS)


if __name__ == "__main__":
    sys.exit(main())
