"""One of the two processes of `test_two_processes`, with two devices of its own."""

import itertools
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checkpoint_helpers import damage, names_in

import statevar as sv
from statevar.checkpoints.formats import native
from statevar.checkpoints.routes.through_orbax import OrbaxWriter
from statevar.checkpoints.stores import folders
from statevar.checkpoints.team import Team

address, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.make_mesh((4,), ("x",))


def weights(seed):
    return np.random.default_rng(seed).random((8, 40_000), np.float32)


def make(seed):
    def spread(array, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return sv.Variable(jax.make_array_from_callback(array.shape, sharding, array.__getitem__))

    everywhere = spread(np.full(3, seed, np.int32))
    return {"w": spread(weights(seed), "x"), "replicated": everywhere, "rng": sv.RandomState(seed)}


def check(state, seed):
    for shard in state["w"].value.addressable_shards:
        np.testing.assert_array_equal(shard.data, weights(seed)[shard.index])
    assert state["replicated"].value.tolist() == [seed] * 3
    assert state["rng"].value == jax.random.key(seed)


# Each process reads and checks its own half of the sharded array, and no more.
sv.save(folder / "unpacked", make(1), pack=False)
state, checked, checksum = make(0), [], native.checksum
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(native, "checksum", lambda array: checked.append(array) or checksum(array))
    sv.restore(folder / "unpacked", state)
check(state, 1)
own_half = weights(1)[4 * rank : 4 * rank + 4]
np.testing.assert_array_equal(np.concatenate([a for a in checked if a.ndim == 2]), own_half)

# Chunks that the processes' shards cut through, and shards that one process holds all of.
rows = jax.NamedSharding(mesh, jax.P("x"))
square = jax.make_mesh((2, 2), ("process", "device"))
others = [jax.P(None, "process"), jax.P("device"), jax.P("device", "process")]
for number, spec in enumerate(others):
    for saved, restored in itertools.permutations([rows, jax.NamedSharding(square, spec)]):
        w = sv.Variable(jax.make_array_from_callback((8, 40_000), saved, weights(6).__getitem__))
        sv.save(folder / "unpacked", {"w": w}, overwrite=True)
        w = sv.Variable(jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=restored))
        sv.restore(folder / "unpacked", {"w": w})
        for shard in w.value.addressable_shards:
            np.testing.assert_array_equal(shard.data, weights(6)[shard.index], str(number))
sv.save(folder / "unpacked", make(1), overwrite=True)

# Damage that only process 1 can see sends both back to the same step.
for seed in (2, 3):
    with sv.Checkpointer(folder / "run", make(seed)) as run:
        run.save(seed)
Team().lead(lambda: damage(folder / "run/step_3", weights(3)[7]))
run = sv.Checkpointer(folder / "run", state)
with pytest.raises(sv.CheckpointError, match="'w' cannot be read") as raised:
    run.restore(3)
assert ("Process 1 reports" in str(raised.value)) == (rank == 0)
check(state, 1)
with pytest.warns(UserWarning, match="Restored step 2"):
    assert run.restore() == 2
check(state, 2)

# A value that differs between the processes is refused, not dropped.
with pytest.raises(sv.CheckpointError, match=r"different values for \['local'\]"):
    sv.save(folder / "local", state | {"local": sv.Variable(np.int32(rank))})

# A failure in one process fails the save in both, and commits nothing.
with pytest.MonkeyPatch.context() as patch:
    if rank == 1:
        patch.setattr(OrbaxWriter, "write", lambda *args: open(folder / "absent/file"))  # noqa: SIM115
    with pytest.raises(sv.CheckpointError, match="No such file"):
        sv.save(folder / "unpacked", make(4), overwrite=True)
sv.restore(folder / "unpacked", state)
check(state, 1)
assert Team().lead(lambda: names_in(folder)) == ["run", "unpacked"]

# An item of the user's own Orbax checkpoint.
with ocp.CheckpointManager(folder / "managed") as manager:
    manager.save(1, args=ocp.args.Composite(state=sv.OrbaxItem(make(7))))
    manager.wait_until_finished()
    manager.restore(1, args=ocp.args.Composite(state=sv.OrbaxItem(state)))
check(state, 7)

# With other signals named, SIGTERM is left to `jax.distributed`, whose notice takes some steps.
with sv.Checkpointer(folder / "noticed", state, every=10**6, preemption=[signal.SIGUSR1]) as run:
    if rank == 0:
        signal.raise_signal(signal.SIGTERM)
    step = next(step for step in range(1, 3000) if run.save(step) or time.sleep(0.01))
assert run.preempted and run.steps == [step]

# A signal to one process stores the next step in both, in a store with no locks too.
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(folders, "fcntl", None)
    with sv.Checkpointer(folder / "preempted", make(5), every=100, preemption=True) as run:
        for step in range(1, 10):
            if (rank, step) == (1, 3):
                signal.raise_signal(signal.SIGTERM)
            run.save(step)
            if run.preempted:
                break
assert (step, sv.Checkpointer(folder / "preempted", state).restore()) == (3, 3)
check(state, 5)
