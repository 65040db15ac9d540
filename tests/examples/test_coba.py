"""The spiking network, against a NumPy simulation with dense weights and a queue."""

import collections

import brainunit
import jax.numpy as jnp
import numpy as np
import pytest

from examples import coba


def numpy_spikes(connected, potential, steps, inhibition=6.7):
    """`connected[i, j]` says whether neuron i reaches neuron j."""
    size = len(potential)
    split, excitation, damping = size * 4 // 5, np.zeros(size), np.zeros(size)
    last_spike, queue = np.full(size, -1000), collections.deque([np.zeros(0, int)] * 9)
    spikes = np.zeros((steps, size), bool)
    for step in range(steps):
        fired = queue.popleft()
        excitation = excitation * np.exp(-0.1 / 5) + 0.6 * connected[fired[fired < split]].sum(0)
        damping = damping * np.exp(-0.1 / 10) + inhibition * connected[fired[fired >= split]].sum(0)
        slope = (-60 - potential - excitation * potential + damping * (-80 - potential) + 20) / 20
        potential = np.where(step - last_spike > 50, potential + 0.1 * slope, potential)
        spikes[step] = potential > -50
        potential[spikes[step]], last_spike[spikes[step]] = -60, step
        queue.append(np.flatnonzero(spikes[step]))
    return spikes


def test_the_same_network_fires_the_same_spikes():
    network = coba.Network(500)
    connected = np.zeros((500, 500), bool)
    targets = np.concatenate([synapses.targets for synapses in network.synapses])
    np.put_along_axis(connected, targets, True, axis=1)
    expected = numpy_spikes(connected, np.array(network.potential, float), 300)
    # In two parts, so that the spikes in flight have to survive between loops.
    found = np.concatenate([coba.simulate(network, 15.0) for _ in range(2)])
    assert expected.sum() > 400
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(network.inhibitory, expected[-1, 400:])


def test_the_firing_rate_matches_an_independently_wired_network(capsys):
    rng = np.random.default_rng(1)
    connected = rng.random((4000, 4000), np.float32) < 0.02
    expected = numpy_spikes(connected, rng.uniform(-60, -50, 4000), 4000).mean() * 10_000
    spikes = np.asarray(coba.simulate(coba.Network(), 400.0, progress_bar=True))
    assert coba.firing_rate(spikes) == pytest.approx(expected, rel=0.15)
    assert "4000/4000" in capsys.readouterr().err


def test_the_sweep_matches_separate_runs_and_is_drawn(tmp_path):
    inhibitions = jnp.array([2.0, 10.0])
    runs = [np.asarray(coba.simulate(coba.Network(500, w), 15.0)) for w in inhibitions]
    rates = coba.sweep(inhibitions, 15.0, size=500)
    np.testing.assert_allclose(rates, [coba.firing_rate(run) for run in runs], rtol=1e-5)
    assert rates[0] > rates[1]
    coba.draw(tmp_path / "coba.png", runs[0], np.zeros((30, 3)), 400, inhibitions, rates)
    assert (tmp_path / "coba.png").read_bytes().startswith(b"\x89PNG")


def test_units_give_the_same_spikes_and_the_probes_record_potentials():
    plain, physical = coba.Network(500), coba.Network(500, mV=brainunit.mV, ms=brainunit.ms)
    expected, every_step = coba.simulate(plain, 50.0, record=plain.potential)
    spikes, history = coba.simulate(physical, 50.0, record=physical.probes, every=7)
    assert expected.sum() > 400
    np.testing.assert_array_equal(spikes, expected)
    np.testing.assert_array_equal(history["value"] / brainunit.mV, every_step["value"][6::7, :3])
