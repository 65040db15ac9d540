"""Checkpoints across devices and processes."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from tests.storage.checkpoint_helpers import bits, names_in

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
VALUES = np.arange(16 * 8, dtype=np.float32).reshape(16, 8)


def on(devices, *spec, axis_type=AUTO):
    mesh = jax.make_mesh((devices,), ("x",), (axis_type,), devices=jax.devices()[:devices])
    return jax.NamedSharding(mesh, jax.P(*spec))


def arrays():
    keys = jax.random.split(jax.random.key(0), (8, 8))
    return {"w": VALUES, "small": (VALUES % 16).astype(jnp.uint4), "keys": keys}


@pytest.fixture(scope="module")
def saved_on_8(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded") / "c"
    sv.save(path, jax.tree.map(sv.Variable, jax.device_put(arrays(), on(8, "x"))))
    return path


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_placement_follows_the_target(saved_on_8, devices, spec, axis_type):
    sharding = on(devices, *spec, axis_type=axis_type)
    target = {
        name: sv.Variable(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding))
        for name, array in arrays().items()
    }
    with jax.set_mesh(sharding.mesh):
        sv.restore(saved_on_8, target)
    assert all(v.value.sharding.is_equivalent_to(sharding, 2) for v in target.values())
    assert bits(target) == bits(jax.tree.map(sv.Variable, arrays()))


def test_a_variable_on_one_device_stays_there(saved_on_8):
    device = jax.devices()[3]
    for value in (jnp.zeros((16, 8)), jax.device_put(jnp.zeros((16, 8)), device)):
        sv.restore(saved_on_8, {"w": (variable := sv.Variable(value))}, only="w")
        assert (variable.value.devices(), variable.value.committed) == (
            value.devices(),
            value.committed,
        )
        np.testing.assert_array_equal(variable, VALUES)


@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
@pytest.mark.parametrize("name", ["packed", "unpacked", "w.safetensors", "w.npz"])
def test_from_one_device_onto_many(tmp_path, name, spec):
    path, state = tmp_path / name, {"w": sv.Variable(VALUES)}
    if name == "w.npz":
        np.savez(path, w=VALUES)
    elif name == "w.safetensors":
        sv.save_safetensors(path, state)
    else:
        sv.save(path, state, pack=name == "packed")
    target = sv.Variable(jax.device_put(np.zeros_like(VALUES), on(8, *spec)))
    sv.restore(path, {"w": target})
    assert target.value.sharding == on(8, *spec)
    # Replicas may share memory on the host, which a donating step must not write to twice.
    restored = target.value
    for shard in _increment(restored).addressable_shards:
        np.testing.assert_array_equal(shard.data, VALUES[shard.index] + 1)
    assert restored.is_deleted()


_increment = jax.jit(lambda x: x + 1, donate_argnums=0)


def test_a_batch_that_does_not_divide_is_named(tmp_path):
    sv.save(tmp_path / "c", {"h": sv.Variable((3, 2))})
    target = {"h": sv.Variable(jax.device_put(jnp.zeros((8, 2)), on(8, "x")), batch_axis=0)}
    with pytest.raises(sv.CheckpointError, match=r"'h', \(3, 2\), does not suit"):
        sv.restore(tmp_path / "c", target)


def test_two_processes(tmp_path):
    """The assertions are in process_worker.py."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("process_worker.py"), address, tmp_path]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert sv.load_arrays(tmp_path / "unpacked")["w"].shape == (8, 40_000)


@pytest.mark.slow
def test_the_example_survives_a_kill_and_ends_as_if_there_was_none(tmp_path):
    def run(*options):
        example = Path(__file__).parents[2] / "examples/sharded.py"
        command = [sys.executable, example, "--timeout=240", *options]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    interrupted, straight = run(f"--folder={tmp_path}"), run("--no-kill")
    assert re.search(r"killing both processes\nresumed from step [2-5]0\n", interrupted)
    assert interrupted.splitlines()[-1] == straight.splitlines()[-1]
    assert straight.splitlines()[-1].startswith("finished with weights")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", straight)]
    assert losses[-1] < 0.2  # the targets have a variance of 1.4
    assert names_in(tmp_path) == ["step_50", "step_60"]
    assert sv.load_arrays(tmp_path)["optimizer.step"] == 60
