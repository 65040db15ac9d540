"""Measurements that need a process each: import time, peak memory, and growth with size."""

import json
import resource
import statistics
import subprocess
import sys
import time

_IMPORT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import statevar
print(middle - start, time.perf_counter() - middle)
"""


def _python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout


def import_time():
    runs = [[float(x) for x in _python("-c", _IMPORT).split()] for _ in range(7)]
    of_jax, ours = (statistics.median(column) for column in zip(*runs, strict=True))
    yield "import", {"statevar": ours, "import jax": of_jax}


def _measured(name, workload, *size):
    return json.loads(_python(__file__, json.dumps([name, workload, size])))


def peak_memory():
    names = ["statevar", "jax.jit", "jax.jit, donated"]
    peaks = {name: _measured(name, "adam", 4, 512, 64)["peak"] for name in names}
    yield "peak bytes: Adam, 4 x 512", peaks


def growth():
    """Per variable, so that linear growth gives the same figure at both sizes."""
    small, large = (_measured("statevar", "counters", count) for count in (1000, 10_000))
    for name, unit in [("call", ""), ("first call", ""), ("added", " bytes")]:
        figures = {"statevar": large[name] / 10_000, "at 1,000": small[name] / 1000}
        yield f"growth: {name}{unit} per variable at 10,000", figures


def _peak():
    import jax

    on_device = jax.local_devices()[0].memory_stats()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        on_device["peak_bytes_in_use"]
        if on_device
        else on_host * (1 if sys.platform == "darwin" else 1024)
    )


def _measure(name, workload, size):
    import calls
    import workloads
    from contenders import BASELINES
    from timing import per_call

    workloads.counters(1)
    before = _peak()
    contender = calls.makers(getattr(workloads, workload), size, BASELINES)[name]()
    start = time.perf_counter()
    contender.step()
    contender.wait()
    first = time.perf_counter() - start
    call = per_call({name: (contender.step, contender.wait)})[name]
    return {"first call": first, "call": call, "peak": _peak(), "added": _peak() - before}


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
