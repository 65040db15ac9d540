"""Checkpoints against Orbax's `StandardCheckpointer`, as ratios measured in one run.

Run `python benchmarks/checkpoints.py`. It exits with status 1 if a target is missed.
"""

import argparse
import gc
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from memory import peak_growth

import statevar as sv

MIB = 1 << 20
#: Name, number of arrays, floats in each, and the target for the ratio to Orbax.
WORKLOADS = [("2,000 arrays of 64 floats", 2000, 64, 0.15), ("8 arrays of 32 MiB", 8, 8 * MIB, 1.1)]
#: The number of arrays that the state is cut into, when its memory is measured.
MEMORY_LAYOUTS = [1, 64, 8192]


def random_arrays(count, floats):
    rng = np.random.default_rng(0)
    return {f"w{i}": jax.device_put(rng.standard_normal(floats, np.float32)) for i in range(count)}


def seconds(work):
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_speed(folder, count, floats, repeats):
    """Median seconds of each contender. They take turns, and the first round is a warm-up."""
    import orbax.checkpoint as ocp

    arrays = random_arrays(count, floats)
    state = {name: sv.TrainVar(array) for name, array in arrays.items()}
    orbax = ocp.StandardCheckpointer()

    def with_orbax():
        orbax.save(folder / "orbax", arrays)
        orbax.wait_until_finished()
        jax.block_until_ready(orbax.restore(folder / "orbax", arrays))

    def restore():
        sv.restore(folder / "statevar", state)
        jax.block_until_ready([variable.value for variable in state.values()])

    rounds = []
    for _ in range(repeats + 1):
        with sv.Checkpointer(folder / "run", state) as run:
            times = {"orbax": seconds(with_orbax)}
            times["save"] = seconds(lambda: sv.save(folder / "statevar", state))
            times["restore"] = seconds(restore)
            times["hold"] = seconds(lambda run=run: run.save(0))
        rounds.append(times)
        shutil.rmtree(folder)
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}


def measure_memory(action, folder, count, size):
    """Runs in a process of its own, so that no earlier peak or freed memory hides the growth."""
    warm = {"x": sv.Variable(jnp.ones(MIB))}
    sv.save(folder / "warm", warm, overwrite=True)
    sv.restore(folder / "warm", warm)
    like = jax.ShapeDtypeStruct((size // 4 // count,), jnp.float32)
    state = {f"w{i}": sv.TrainVar(like) for i in range(count)}
    if action == "restore":  # into an abstract model: the state itself is not extra
        return peak_growth(lambda: sv.restore(folder / "state", state)) - size
    fill = jax.jit(lambda value: jnp.full(like.shape, value, like.dtype))
    for i, variable in enumerate(state.values()):
        variable.value = fill(i + 1).block_until_ready()
    return peak_growth(lambda: sv.save(folder / "state", state, overwrite=True))


def report(name, ratio, target, detail):
    verdict = "ok" if ratio <= target else "MISSED"
    print(f"{name:<58} {ratio:6.3f}  target {target:<4} {verdict:<7}{detail}", flush=True)
    return ratio <= target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-mib", type=int, default=2048, help="0 skips the memory runs")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        action, folder, count, size = json.loads(options.child)
        print(measure_memory(action, Path(folder), count, size))
        return 0

    met = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, count, floats, target in WORKLOADS if options.repeats else ():
            t = measure_speed(Path(scratch, "speed"), count, floats, options.repeats)
            both = t["save"] + t["restore"]
            detail = f"{t['save']:.3f} s + {t['restore']:.3f} s against {t['orbax']:.3f} s"
            met.append(report(f"{name}: save + restore / Orbax", both / t["orbax"], target, detail))
            detail = f"{t['hold'] * 1000:.1f} ms"
            met.append(report(f"{name}: background / blocking", t["hold"] / t["save"], 0.2, detail))
        size = options.memory_mib * MIB
        for count in MEMORY_LAYOUTS if size else ():
            for action in ("save", "restore"):
                job = json.dumps([action, scratch, count, size])
                extra = int(subprocess.check_output([sys.executable, __file__, "--child", job]))
                name = (
                    f"{options.memory_mib} MiB in {count} arrays: extra memory of {action} / state"
                )
                met.append(report(name, extra / size, 1.0, f"{extra / MIB:.0f} MiB"))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
