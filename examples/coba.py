"""The COBA network of Brette et al. (2007): 4,000 spiking neurons with conductance synapses.

    python examples/coba.py [--duration MS] [--picture FILE]

It simulates the network, sweeps the inhibitory weight with `vmap`, and draws both. Times are in ms,
potentials in mV, and conductances in units of the leak conductance.
"""

import argparse

import jax.numpy as jnp
import numpy as np

import statevar as sv

DT = 0.1
TAU, REST, THRESHOLD, REFRACTORY = 20.0, -60.0, -50.0, 5.0
DRIVE = 20.0  # a constant input, which keeps the network from falling silent
DELAY = 0.8


class Synapses(sv.Module):
    """The connections from one population, each neuron of which reaches a row of `targets`."""

    def __init__(self, source, targets, size, weight, tau, reversal):
        self.source = source
        self.targets = sv.Parameter(targets)
        self.weight = sv.Parameter(weight, dtype=float)
        self.decay, self.reversal = float(np.exp(-DT / tau)), reversal
        self.conductance = sv.Variable(size)
        self.in_flight = sv.Variable((round(DELAY / DT), len(source)), dtype=bool)

    def __call__(self, step, potential):
        """The current at this step."""
        slot = step % len(self.in_flight)
        arriving = self.in_flight[slot]
        self.in_flight[slot] = self.source
        self.conductance *= self.decay
        # Only about ten neurons fire in a step, so their spikes are delivered one by one.
        sv.while_loop(jnp.any, self.deliver_one, arriving)
        return self.conductance * (self.reversal - potential)

    def deliver_one(self, pending):
        neuron = jnp.argmax(pending)
        self.conductance.value = self.conductance.at[self.targets[neuron]].add(self.weight.value)
        return pending.at[neuron].set(False)


class Network(sv.Module):
    """Four neurons in five are excitatory, and each neuron reaches 2% of the network."""

    def __init__(self, size=4000, inhibition=6.7, seed=0):
        rng = np.random.default_rng(seed)
        targets = np.stack([rng.choice(size, size // 50, replace=False) for _ in range(size)])
        split = size * 4 // 5
        self.step = sv.Variable((), dtype=int)
        self.potential = sv.Variable(rng.uniform(REST, THRESHOLD, size))
        self.resting_for = sv.Variable(size, dtype=int)
        self.spikes = sv.Variable(size, dtype=bool)
        self.excitatory = sv.VariableView(self.spikes, slice(0, split))
        self.inhibitory = sv.VariableView(self.spikes, slice(split, size))
        self.synapses = [
            Synapses(self.excitatory, targets[:split], size, 0.6, tau=5.0, reversal=0.0),
            Synapses(self.inhibitory, targets[split:], size, inhibition, tau=10.0, reversal=-80.0),
        ]

    def __call__(self, drive):
        """Advance by one step, and return which neurons fired."""
        current = drive + sum(synapses(self.step, self.potential) for synapses in self.synapses)
        change = (REST - self.potential + current) * (DT / TAU)
        self.potential += jnp.where(self.resting_for > 0, 0.0, change)
        self.spikes.value = self.potential > THRESHOLD
        self.potential.value = jnp.where(self.spikes, REST, self.potential)
        counted_down = jnp.maximum(self.resting_for - 1, 0)
        self.resting_for.value = jnp.where(self.spikes, round(REFRACTORY / DT), counted_down)
        self.step += 1
        return self.spikes.value


def simulate(network, duration, progress_bar=False):
    """The spikes of the next `duration` ms, by step and neuron."""
    drive = jnp.full(round(duration / DT), DRIVE)
    return sv.for_loop(network, drive, progress_bar=progress_bar)


def firing_rate(spikes):
    """The mean over neurons and time, in Hz."""
    return spikes.mean() * 1000 / DT


def sweep(inhibitions, duration, size=4000):
    """The firing rate for each inhibitory weight. The networks run side by side."""
    return sv.vmap(lambda w: firing_rate(simulate(Network(size, w), duration)))(inhibitions)


def draw(path, spikes, split, inhibitions, rates):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    raster, curve = figure.subplots(1, 2, width_ratios=(3, 1))
    steps, neurons = np.nonzero(spikes)
    for name, color, chosen in (
        ("excitatory", "tab:blue", neurons < split),
        ("inhibitory", "tab:red", neurons >= split),
    ):
        raster.plot(steps[chosen] * DT, neurons[chosen], ",", color=color)
        raster.plot([], [], "s", color=color, label=name)
    raster.set(xlabel="time (ms)", ylabel="neuron", xlim=(0, len(spikes) * DT))
    raster.set(ylim=(0, spikes.shape[1]))
    raster.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    curve.plot(inhibitions, rates, "o-", color="black")
    curve.set(xlabel="inhibitory weight", ylabel="firing rate (Hz)", ylim=(0, None))
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--duration", type=float, default=1000.0, help="in ms")
    parser.add_argument("--picture", default="coba.png")
    args = parser.parse_args(argv)
    if args.duration < 1:
        parser.error("--duration must be at least 1 ms")

    network = Network()
    spikes = np.asarray(simulate(network, args.duration, progress_bar=True))
    print(f"{spikes.sum():,} spikes, {firing_rate(spikes):.1f} Hz")
    inhibitions = jnp.linspace(4.0, 12.0, 5)
    rates = sweep(inhibitions, args.duration / 5)
    for inhibition, rate in zip(inhibitions, rates, strict=True):
        print(f"inhibitory weight {inhibition:4.1f}: {rate:5.1f} Hz")
    draw(args.picture, spikes, len(network.excitatory), inhibitions, rates)
    print(f"wrote {args.picture}")


if __name__ == "__main__":
    main()
