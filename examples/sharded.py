"""Two processes train one sharded model, are killed, and resume from their last checkpoint.

    python examples/sharded.py

It runs on the CPU of one machine. `train` is what each process of a cluster would run.
"""

import argparse
import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import tempfile
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import statevar as sv

PROCESSES, DEVICES_EACH = 2, 2
FEATURES, HIDDEN, BATCH = 16, 64, 32


class Net(sv.Module):
    def __init__(self):
        self.rng = sv.RandomState(0)
        self.w1 = sv.TrainVar(self.rng.normal((FEATURES, HIDDEN)) / 4, axis_names=(None, "hidden"))
        self.w2 = sv.TrainVar(self.rng.normal((HIDDEN,)) / 8, axis_names=("hidden",))

    def __call__(self, x):
        hidden = jnp.tanh(x @ self.w1)
        return (hidden * self.rng.bernoulli(0.9, hidden.shape) / 0.9) @ self.w2


def batch_at(step, mesh):
    """Each process makes its own rows. They depend only on the step, so a resumed run agrees."""
    rng = np.random.default_rng([step, jax.process_index()])
    x = rng.standard_normal((BATCH // jax.process_count(), FEATURES), np.float32)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jax.make_array_from_process_local_data(sharding, (x, np.sin(x[:, 0]) + x[:, 1]))


def train(folder, steps):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    # Made under jit, the model is never whole on one device.
    model = sv.jit(lambda: sv.shard(Net(), mesh, {"hidden": "data"}))()
    optimizer = sv.Optimizer(model, optax.adam, learning_rate=1e-2)

    @sv.jit
    def train_step(x, y):
        loss, grads = sv.value_and_grad(lambda: jnp.mean((model(x) - y) ** 2), wrt=model)()
        optimizer.update(grads)
        return loss

    state = {"model": model, "optimizer": optimizer}
    with sv.Checkpointer(folder, state, keep=2, every=10) as checkpoints:
        done = checkpoints.restore() or 0
        say(f"resumed from step {done}" if done else "starting")
        for step in range(done + 1, steps + 1):
            loss = float(train_step(*batch_at(step, mesh)))
            if checkpoints.save(step, {"loss": loss}, force=step == steps):
                say(f"step {step}: loss {loss:.4f}")
    weights = multihost_utils.process_allgather(model.w1.value, tiled=True)
    say(f"finished with weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def join_cluster(address, rank):
    """On Slurm or a TPU pod, all of this is `jax.distributed.initialize()`."""
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo, which links CPUs, chatters there
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,  # the default listens on every interface
        cluster_detection_method="deactivate",
    )


def launch(folder, steps, timeout, kill_at=None):
    """Run the processes and relay their output. Kill them on a line that starts with `kill_at`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--folder={folder}", f"--steps={steps}"]
    with contextlib.ExitStack() as cleanup:
        workers = []
        for rank in range(PROCESSES):
            arguments = [*command, f"--address={address}", f"--rank={rank}"]
            output = subprocess.DEVNULL if rank else subprocess.PIPE
            worker = cleanup.enter_context(subprocess.Popen(arguments, stdout=output, text=True))
            watchdog = threading.Timer(timeout, worker.kill)
            watchdog.start()
            cleanup.callback(watchdog.cancel)
            cleanup.callback(worker.kill)
            workers.append(worker)
        for line in workers[0].stdout:
            print(line, end="", flush=True)
            if kill_at and line.startswith(kill_at):
                print("killing both processes", flush=True)
                return
        if any(worker.wait() for worker in workers):
            sys.exit("A process failed or ran out of time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="for the checkpoints; a temporary one by default")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--no-kill", action="store_true", help="train without the interruption")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each launch")
    parser.add_argument("--address", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.address:
        join_cluster(options.address, options.rank)
        train(options.folder, options.steps)
        return
    with tempfile.TemporaryDirectory() as scratch:
        run = options.folder or scratch, options.steps, options.timeout
        if not options.no_kill:
            launch(*run, kill_at="step 30:")  # the save of that step has just begun
        launch(*run)


if __name__ == "__main__":
    main()
