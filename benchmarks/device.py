"""All that is to be learnt from one accelerator, in one command and with no network.

It runs the tests that suit one device, the assignment suite, and the real models with donation and
packing each on and off, with their peak memory. The step of examples/llama.py runs on all devices.
Each job has a process of its own, so that its peak
is its own. Results are written as they come, and no job starts once the time is used up.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
TESTS = [
    *("tests/state", "tests/transforms/test_speed_is_invisible.py", "tests/transforms/test_jit.py"),
    *("tests/storage/test_device_memory.py", "tests/storage/test_checkpoint.py"),
    "tests/interop/test_optimizer.py",
]
MODELS = [
    *(
        "Llama",
        "GPT-2 small",
        "MLP 3 x 64",
        "MLP 30 x 16",
        "1 variable",
        "1,000 variables",
        "MLP 4 x 512",
    ),
    *("MLP 8 x 256", "decoding", "transformer", "ResNet-20", "LoRA"),
]
PACKING_ON = ("cpu", "gpu", "tpu")


def _work(name, rehearse):
    import workloads
    from calls import WORK

    if name != "GPT-2 small":
        return WORK[name][0]()
    if rehearse:
        return workloads.transformer(1, 64, 2, 16, words=512)
    return workloads.transformer(12, 768, 8, 512, words=50_257)


def _variants(work):
    """Hand-written JAX, and statevar under each setting. They compile side by side."""
    from contenders import BASELINES, Statevar

    from statevar.runtime import connections

    steps = {name: cls(work).step for name, cls in BASELINES.items()}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = [pool.submit(step) for step in steps.values()]
        for donation, packing in itertools.product((True, False), repeat=2):
            # Not `sv.configure`, which would make the earlier variants trace again.
            setting = mock.patch.multiple(connections.settings, donation=donation, packing=packing)
            with setting, mock.patch.object(connections, "PACKING_PLATFORMS", PACKING_ON):
                step = Statevar(work).step
                step.func.lower(*work.batch)
            compiling.append(pool.submit(step))
            steps[f"donation={donation}, packing={packing}"] = step
        for future in compiling:
            future.result()
    return steps


def _peaks(work):
    """Those of the whole process so far, so one is above the one before only if it needs more."""
    import jax
    from contenders import Statevar

    import statevar as sv

    def peak():
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    contender = Statevar(work)
    jax.block_until_ready([contender.step() for _ in range(3)])
    peaks = {"steps": peak()}
    with tempfile.TemporaryDirectory() as folder, sv.Checkpointer(folder, contender.cells) as run:
        actions = {"save": lambda: run.save(1), "restore": run.restore}
        actions["read"] = lambda: [float(v.sum()) for v in contender.cells[:200]]
        for name, action in actions.items():
            action()
            jax.block_until_ready([contender.step() for _ in range(3)])
            peaks[name] = peak()
    return peaks


def _llama(rehearse):
    """The example's step on all devices: as it is, with Adam's state on the host, and by hand."""
    import jax

    import statevar as sv

    sys.path.insert(0, str(ROOT))
    from benchmarks import llama_by_hand
    from examples import llama

    config = llama.Config() if rehearse else llama.Config(32_000, 1024, 2816, 16, 16, 4)
    mesh = llama.make_mesh(jax.device_count(), 1)
    jax.set_mesh(mesh)
    tokens = llama.batch_at(0, config, (2, 4 * mesh.size, 32 if rehearse else 1024), mesh)
    make = sv.jit(lambda: llama.sharded_model(config, mesh))
    steps = {
        name: functools.partial(llama.Trainer(make(), mesh, offloads=offloads).step, tokens)
        for name, offloads in {"statevar": False, "statevar, offloaded": True}.items()
    }
    model = make()
    held = [sv.variables(model).dict_data(), sv.Optimizer(model, llama.adamw()).optax_state]
    by_hand = llama_by_hand.compiled_step(config, *held)

    def step_by_hand():
        *held[:], loss = by_hand(*held, tokens)
        return loss

    steps["jax.jit, donating"] = step_by_hand
    jax.block_until_ready([step() for step in steps.values()])
    return steps


def job(name, rehearse):
    """It says when it is ready to be timed, and then waits until it has the device to itself."""
    import assignment
    import jax
    from timing import per_call

    result = {"name": name, "device": jax.devices()[0].device_kind, "jax": jax.__version__}
    if name == "Llama":
        steps = _llama(rehearse)
    elif name != "assignment":
        work = _work(name, rehearse)
        result["peak bytes"] = _peaks(work)
        steps = _variants(work)
    print("ready", flush=True)
    sys.stdin.readline()
    if name == "assignment":
        result["seconds"] = {case: figures for case, figures, _ in assignment.run()}
    else:
        result["seconds"] = per_call(steps, rounds=3 if rehearse else 7)
    print(json.dumps(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], default="gpu")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny language models, and few rounds"
    )
    parser.add_argument("--only", nargs="+", choices=["tests", "assignment", *MODELS])
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return job(options.job, options.rehearse)

    os.environ["JAX_PLATFORM_NAME"] = options.platform
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options.output.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes
    chosen = options.only or [*MODELS, "assignment", "tests"]
    names = [name for name in chosen if name != "tests"]
    with contextlib.ExitStack() as stack:

        def start(*arguments, **streams):
            process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            timer = threading.Timer(deadline - time.monotonic(), process.kill)
            stack.callback(timer.cancel)
            timer.start()
            return process

        results = stack.enter_context(
            (options.output / f"{options.platform}-device.jsonl").open("w")
        )
        # Compiling takes most of the time, so a wave of jobs does that together.
        wave = max((os.cpu_count() or 1) // 2, 1)
        for first in range(0, len(names), wave):
            flags = ["--rehearse"] * options.rehearse
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            jobs = {
                name: start(__file__, "--job", name, *flags, **pipes)
                for name in names[first : first + wave]
            }
            for process in jobs.values():
                process.stdout.readline()
            for name, process in jobs.items():
                line = process.communicate("\n")[0].strip() or json.dumps(
                    {"name": name, "failed": process.returncode}
                )
                print(line, flush=True)
                print(line, file=results, flush=True)
        if "tests" in chosen:
            log = stack.enter_context((options.output / f"{options.platform}-tests.txt").open("w"))
            status = start(
                "-m", "pytest", "-v", f"-n={min(wave * 2, 8)}", *TESTS, stdout=log
            ).wait()
            print(f"The tests ended with the status {status}. See {log.name}.")


if __name__ == "__main__":
    main()
