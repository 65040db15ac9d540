"""The COBA network of Brette et al. (2007): 4,000 spiking neurons with conductance synapses.

    python examples/coba.py [--duration MS] [--units] [--picture FILE]

It simulates the network, sweeps the inhibitory weight with `vmap`, and draws both. Times are in ms,
potentials in mV, and conductances in units of the leak conductance. With `--units` the potentials
and time constants are quantities of brainunit, and the spikes are the same.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import statevar as sv

DT = 0.1
TAU, REST, THRESHOLD, REFRACTORY = 20.0, -60.0, -50.0, 5.0
DRIVE = 20.0  # a constant input, which keeps the network from falling silent
DELAY = 0.8
PROBED, STEPS_PER_SAMPLE = 3, 5


def where(condition, a, b):
    """`jnp.where` for arrays, and for quantities of one unit."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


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

    def __init__(self, size=4000, inhibition=6.7, seed=0, mV=1.0, ms=1.0):
        self.mV, self.dt, self.tau = mV, DT * ms, TAU * ms
        self.rest, self.threshold = REST * mV, THRESHOLD * mV
        rng = np.random.default_rng(seed)
        targets = np.stack([rng.choice(size, size // 50, replace=False) for _ in range(size)])
        split = size * 4 // 5
        self.step = sv.Variable((), dtype=int)
        self.potential = sv.Variable(rng.uniform(REST, THRESHOLD, size) * mV)
        self.probes = sv.VariableView(self.potential, slice(0, PROBED))
        self.resting_for = sv.Variable(size, dtype=int)
        self.spikes = sv.Variable(size, dtype=bool)
        self.excitatory = sv.VariableView(self.spikes, slice(0, split))
        self.inhibitory = sv.VariableView(self.spikes, slice(split, size))
        self.synapses = [
            Synapses(self.excitatory, targets[:split], size, 0.6, 5.0, reversal=0.0 * mV),
            Synapses(self.inhibitory, targets[split:], size, inhibition, 10.0, reversal=-80.0 * mV),
        ]

    def __call__(self, drive):
        """Advance by one step, and return which neurons fired."""
        potential = self.potential.value
        current = sum((synapses(self.step, potential) for synapses in self.synapses), start=drive)
        change = (self.rest - potential + current) * (self.dt / self.tau)
        potential = where(self.resting_for > 0, potential, potential + change)
        self.spikes.value = potential > self.threshold
        self.potential.value = where(self.spikes, self.rest, potential)
        counted_down = jnp.maximum(self.resting_for - 1, 0)
        self.resting_for.value = jnp.where(self.spikes, round(REFRACTORY / DT), counted_down)
        self.step += 1
        return self.spikes.value


def simulate(network, duration, **options):
    """The spikes of the next `duration` ms, by step and neuron. `options` go to the loop."""
    drive = jnp.full(round(duration / DT), DRIVE) * network.mV
    return sv.for_loop(network, drive, **options)


def firing_rate(spikes):
    """The mean over neurons and time, in Hz."""
    return spikes.mean() * 1000 / DT


def sweep(inhibitions, duration, size=4000):
    """The firing rate for each inhibitory weight. The networks run side by side."""
    return sv.vmap(lambda w: firing_rate(simulate(Network(size, w), duration)))(inhibitions)


def draw(path, spikes, potentials, split, inhibitions, rates):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = [["raster", "curve"], ["traces", "curve"]]
    axes = figure.subplot_mosaic(panels, width_ratios=(3, 1), height_ratios=(2, 1))
    raster, traces, curve = axes["raster"], axes["traces"], axes["curve"]
    steps, neurons = np.nonzero(spikes)
    for name, color, chosen in (
        ("excitatory", "tab:blue", neurons < split),
        ("inhibitory", "tab:red", neurons >= split),
    ):
        raster.plot(steps[chosen] * DT, neurons[chosen], ",", color=color)
        raster.plot([], [], "s", color=color, label=name)
    raster.set(ylabel="neuron", xlim=(0, len(spikes) * DT), ylim=(0, spikes.shape[1]))
    times = np.arange(1, len(potentials) + 1) * STEPS_PER_SAMPLE * DT
    traces.plot(times, potentials, linewidth=0.7)
    traces.set(xlabel="time (ms)", ylabel="potential (mV)", xlim=raster.get_xlim())
    raster.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    curve.plot(inhibitions, rates, "o-", color="black")
    curve.set(xlabel="inhibitory weight", ylabel="firing rate (Hz)", ylim=(0, None))
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--duration", type=float, default=1000.0, help="in ms")
    parser.add_argument("--units", action="store_true", help="compute with brainunit's quantities")
    parser.add_argument("--picture", default="coba.png")
    args = parser.parse_args(argv)
    if args.duration < 1:
        parser.error("--duration must be at least 1 ms")

    units = {}
    if args.units:
        import brainunit

        units = {"mV": brainunit.mV, "ms": brainunit.ms}
    network = Network(**units)
    probes = {"record": {"potential": network.probes}, "every": STEPS_PER_SAMPLE}
    spikes, history = simulate(network, args.duration, progress_bar=True, **probes)
    spikes, potentials = np.asarray(spikes), history["potential"] / network.mV
    print(f"{spikes.sum():,} spikes, {firing_rate(spikes):.1f} Hz")
    inhibitions = jnp.linspace(4.0, 12.0, 5)
    rates = sweep(inhibitions, args.duration / 5)
    for inhibition, rate in zip(inhibitions, rates, strict=True):
        print(f"inhibitory weight {inhibition:4.1f}: {rate:5.1f} Hz")
    draw(args.picture, spikes, potentials, len(network.excitatory), inhibitions, rates)
    print(f"wrote {args.picture}")


if __name__ == "__main__":
    main()
