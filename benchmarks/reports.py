"""The time of `summary` on a huge abstract model, and the memory of reports on large files.

Run `python benchmarks/reports.py` (Linux). It exits with status 1 if a target is missed.
"""

import argparse
import contextlib
import io
import json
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


class Dense(sv.Module):
    def __init__(self, n_in, n_out):
        self.w, self.b = sv.TrainVar((n_in, n_out)), sv.TrainVar((n_out,))

    def __call__(self, x):
        return x @ self.w + self.b


class Block(sv.Module):
    def __init__(self, width):
        self.qkv, self.proj = Dense(width, 3 * width), Dense(width, width)
        self.up, self.down = Dense(width, 4 * width), Dense(4 * width, width)

    def __call__(self, x):
        heads = self.qkv(jax.nn.standardize(x)).reshape(*x.shape[:-1], -1, 64)
        x += self.proj(jax.nn.dot_product_attention(*jnp.split(heads, 3, -2)).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(jax.nn.standardize(x))))


class Transformer(sv.Module):
    def __init__(self):
        self.blocks = [Block(1600) for _ in range(48)]

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def measured(work):
    """The result of `work`, its seconds, and how far it raised the resident memory, in bytes."""
    results, start = [], time.perf_counter()
    growth = peak_growth(lambda: results.append(work()))
    return results[0], time.perf_counter() - start, growth


def verdict(name, ratio, target, detail):
    word = "ok" if ratio <= target else "MISSED"
    print(f"{name:<54}{ratio:7.3f}  target {target:<5}{word:<7}{detail}")
    return ratio <= target


def summary_costs():
    model, x = sv.eval_shape(Transformer), jax.ShapeDtypeStruct((8, 1024, 1600), jnp.float32)
    summary = sv.summary
    _, tracing, _ = measured(lambda: sv.eval_shape(model, x))
    found, seconds, growth = measured(lambda: summary(model, x))
    detail = f"{seconds:.2f} s for {found.total_params:,} parameters"
    yield verdict("summary: time / eval_shape's", seconds / tracing, 5, detail)
    detail = f"{growth / MIB:.0f} MiB"
    yield verdict("summary: memory / parameters'", growth / found.total_bytes, 0.02, detail)


def run_command(warm_up, arguments):
    """Runs in a process of its own, so that no freed memory hides the growth."""
    from statevar.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        main(["stats", warm_up])
        status, seconds, growth = measured(lambda: main(arguments))
    print(json.dumps([seconds, growth]))
    return status


def file_costs(folder, total, count):
    array = jnp.asarray(np.random.default_rng(0).standard_normal(total // count // 4, np.float32))
    state = [sv.TrainVar(array) for _ in range(count)]
    sv.save(folder / "small", sv.TrainVar(array[:MIB]))
    sv.save(folder / "checkpoint", state)
    sv.save_safetensors(folder / "file.safetensors", state)
    for command, *names in (
        ("stats", "checkpoint"),
        ("stats", "file.safetensors"),
        ("verify", "checkpoint"),
        ("diff", "checkpoint", "file.safetensors"),
    ):
        job = [str(folder / "small"), [command, *(str(folder / name) for name in names)]]
        output = subprocess.check_output([sys.executable, __file__, "--child", json.dumps(job)])
        seconds, growth = json.loads(output)
        name = f"{command} {' '.join(names)}: memory / one array"
        detail = f"{growth / MIB:.0f} MiB, {seconds:.1f} s"
        yield verdict(name, growth / array.nbytes, len(names) + 0.5, detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-mib", type=int, default=2048, help="0 skips the files")
    parser.add_argument("--arrays", type=int, default=8)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return run_command(*json.loads(options.child))
    met = list(summary_costs())
    if options.memory_mib:
        with tempfile.TemporaryDirectory() as scratch:
            met += file_costs(Path(scratch), options.memory_mib * MIB, options.arrays)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
