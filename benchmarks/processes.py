"""Measurements that need a process each: import time, peak memory, and growth with size."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile

from memory import resident

_IMPORT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import statevar
print(middle - start, time.perf_counter() - middle)
"""


def _python(*arguments, **variables):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables)


def import_time():
    """Both from bytecode, as when installed. The first run writes it."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        outputs = [_python("-c", _IMPORT, **variables) for _ in range(8)]
    runs = [[float(x) for x in output.split()] for output in outputs[1:]]
    of_jax, ours = (statistics.median(column) for column in zip(*runs, strict=True))
    yield "import", {"statevar": ours, "import jax": of_jax}, 0.1


def _measured(name, workload, *size):
    return json.loads(_python(__file__, json.dumps([name, workload, size])))


def peak_memory():
    names = ["statevar", "jax.jit", "jax.jit, donated"]
    peaks = {name: _measured(name, "mlp", 4, 512, 64)["peak"] for name in names}
    yield "peak bytes: MLP 4 x 512", peaks, 1.05


def growth():
    """Per variable, so that linear growth gives the same figure at both sizes."""
    for count in (1000, 10_000):
        runs = {who: _measured(who, "counters", count) for who in ("statevar", "jax.jit, donated")}
        for name in ("call", "first call", "added bytes"):
            figures = {who: run[name] / count for who, run in runs.items()}
            yield f"growth: {name} per variable, of {count:,}", figures, None


def _peak():
    import jax

    if on_device := jax.local_devices()[0].memory_stats():
        return on_device["peak_bytes_in_use"]
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident("VmHWM")  # on Linux, ru_maxrss starts from the parent's peak


def _measure(name, workload, size):
    import workloads
    from calls import timed_first_call
    from contenders import BASELINES, Statevar
    from timing import per_call

    workloads.counters(1)
    before = _peak()
    contender = BASELINES.get(name, Statevar)(getattr(workloads, workload)(*size))
    first = timed_first_call(contender)
    call = per_call({name: contender.step})[name]
    return {"first call": first, "call": call, "peak": _peak(), "added bytes": _peak() - before}


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
