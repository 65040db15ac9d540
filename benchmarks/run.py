"""Compare statevar with hand-written JAX and with other libraries, as ratios in one run."""

import argparse
import itertools
import json
import os
import pkgutil
import platform
import sys
from pathlib import Path

SUITES = {
    "assignment": "assignment:run",
    "warm": "calls:warm",
    "sweep": "calls:sweep",
    "mixed": "calls:mixed",
    "first": "calls:first",
    "fresh": "calls:fresh_model_compilations",
    "watching": "calls:watching",
    "import": "processes:import_time",
    "memory": "processes:peak_memory",
    "growth": "processes:growth",
}


def row_of(name, figures, target):
    others = {who: figure for who, figure in figures.items() if who != "statevar"}
    of_jax = [figure for who, figure in others.items() if who.startswith("jax.jit")]
    base = min(of_jax or others.values(), default=None)
    ratios = {who: figure / base for who, figure in figures.items()} if base else {}
    return {"name": name, "figures": figures, "ratios": ratios, "target": base and target}


def measure(suites):
    for suite in suites:
        yield from itertools.starmap(row_of, pkgutil.resolve_name(SUITES[suite])())


def table_row(row):
    ours, ratios, target = row["figures"]["statevar"], row["ratios"], row["target"]
    is_time = "bytes" not in row["name"] and "compilations" not in row["name"]
    figure = f"{ours * 1e6:,.2f} µs" if is_time else f"{ours:,.0f}"
    ratio = f"{ratios['statevar']:.2f}" if ratios else ""
    verdict = target and f"{target} {'met' if ratios['statevar'] <= target else 'MISSED'}"
    others = ", ".join(f"{who} {r:.2f}" for who, r in ratios.items() if who != "statevar")
    return f"| {row['name']} | {figure} | {ratio} | {verdict or ''} | {others} |"


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    names = [name for name in rows[0]["ratios"] if not name.startswith("jax.jit")]
    width = 0.84 / len(names)
    for i, name in enumerate(names):
        ratios = [row["ratios"][name] for row in rows]
        places = [j + (i - (len(names) - 1) / 2) * width for j in range(len(rows))]
        bars = axes.bar(places, ratios, width, label=name, alpha=1 if name == "statevar" else 0.5)
        if name == "statevar":
            axes.bar_label(bars, fmt="%.2f", fontsize=8, fontweight="bold")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", ylabel="time per call / jax.jit (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(
        range(len(rows)), [row["name"].removeprefix("call: ") for row in rows], fontsize=8
    )
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()

    os.environ["JAX_PLATFORM_NAME"] = options.platform  # for the child processes too
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    try:
        device = jax.devices(options.platform)[0]
    except RuntimeError:
        sys.exit(
            f"JAX finds no {options.platform} here. Install its plugin, or use --platform cpu."
        )
    from contenders import ABSENT

    for name in ABSENT:
        print(f"{name} is not installed, and is left out.")
    lines = ["| Work | statevar | Ratio | Target | Others |", "|---|---|---|---|---|"]
    print(*lines, sep="\n")
    rows = []
    for row in measure(options.only):
        rows.append(row)
        lines.append(table_row(row))
        print(lines[-1], flush=True)

    options.output.mkdir(parents=True, exist_ok=True)
    stem = options.output / options.platform
    machine = {"device": device.device_kind, "cores": os.cpu_count(), "system": platform.platform()}
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    stem.with_suffix(".json").write_text(json.dumps(machine | versions | {"rows": rows}, indent=1))
    stem.with_suffix(".md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    if "warm" in options.only:
        try:
            plot([r for r in rows if r["name"].startswith("call: ")], stem.with_suffix(".png"))
        except ImportError:
            print("matplotlib is not installed, so there is no plot.")


if __name__ == "__main__":
    main()
