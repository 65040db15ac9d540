"""Model files at 1,000 and 10,000 modules, as ratios measured in one run.

Run `python benchmarks/model_files.py`. It exits with status 1 if time grows faster than linearly.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import statevar as sv

#: Linear growth gives 10 and quadratic growth 100. Caches and the garbage collector add a little.
MOST_GROWTH = 15


class Group(sv.Module):
    def __init__(self, parent, source):
        self.parent, self.source = parent, source
        self.tau, self.shape = 20.0, (4,)
        self.v = sv.Variable(np.ones(4, np.float32))


class Network(sv.Module):
    def __init__(self, count):
        self.groups = []
        for _ in range(count):
            self.groups.append(Group(self, self.groups[-1] if self.groups else None))


def seconds(work, calls):
    gc.collect()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def measure(path, model, repeats, **options):
    """The shortest time to save, and to load."""
    works = (
        lambda: sv.save_model(path, model, overwrite=True, **options),
        lambda: sv.load_model(path),
    )
    # Both sizes are timed over as many modules, or only the small one could dodge a noisy spell.
    calls = 10_000 // len(model.groups)
    return [min(seconds(work, calls) for _ in range(repeats)) for work in works]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    models, worst = [Network(1_000), Network(10_000)], 0
    print(f"{'':22}{'1,000':>9}{'10,000':>9}{'ratio':>7}  (target: at most {MOST_GROWTH})")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        sv.save_model(path, Network(1))  # imports Orbax
        for format, combine in [("json", False), ("yaml", False), ("json", True)]:
            times = [measure(path, m, repeats, format=format, combine=combine) for m in models]
            for action, small, large in zip(("save", "load"), *times, strict=True):
                name = f"{action} {format} {'combined' if combine else 'folder'}"
                print(f"{name:22}{small:8.2f}s{large:8.2f}s{large / small:7.1f}", flush=True)
                worst = max(worst, large / small)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
