"""The 70B step of examples/llama.py on 256 simulated devices, against hand-written JAX.

Run `python -m benchmarks.llama`. Nothing is allocated or run. It also times what statevar itself
does for 80 and 800 layers that are not stacked. It exits with status 1 if a target is missed.
"""

import collections
import re
import sys
import timeit
from pathlib import Path

import jax
import optax

import statevar as sv
from benchmarks import llama_by_hand
from benchmarks.memory import resident
from examples import llama
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.writer import Save

COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
)
SHAPE = (4, 32, 4096)


def collectives(compiled):
    """By kind, the arrays that they give. Which of those XLA combines depends on their order."""
    found = collections.Counter()
    for results, kind in COLLECTIVE.findall(compiled.as_text()):
        found.update((kind, array) for array in re.findall(r"\w+\[[\d,]*\]", results))
    return found


def bytes_needed(compiled):
    memory = compiled.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + fresh + memory.temp_size_in_bytes


def seconds_from_cold(work):
    jax.clear_caches()
    return timeit.timeit(work, number=1)


def lowerings(config, mesh, shape):
    """Functions that trace and lower each step anew."""
    trainer, tokens = llama.abstract_step(config, mesh, shape)

    def types(target):
        found = sv.variables(target).items()
        return {p: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=v.sharding) for p, v in found}

    weights, count = types(trainer.model), types(trainer.optimizer)["step"]
    state = optax.tree_utils.tree_set(jax.eval_shape(llama.adamw().init, weights), count=count)
    state = optax.tree_map_params(llama.adamw(), lambda _, like: like, state, weights)

    def ours():
        trainer.step.clear_cache()
        return trainer.step.lower(tokens)

    return ours, lambda: llama_by_hand.compiled_step(config, weights, state).lower(
        weights, state, tokens
    )


def against_jax(mesh):
    ours, by_hand = lowerings(llama.LLAMA_70B, mesh, SHAPE)
    rounds = []
    with jax.set_mesh(mesh):
        for _ in range(11):
            rounds.append([seconds_from_cold(lower) for lower in (ours, by_hand)])
        compiled = ours().compile(), by_hand().compile()
    memory = [bytes_needed(each) for each in compiled]
    found = [collectives(each) for each in compiled]
    times = [min(each) for each in zip(*rounds, strict=True)]
    tracing, peak = times[0] / times[1], resident("VmHWM") / 2**30
    print(f"state plus scratch: {memory[0] / 2**30:.2f} GiB, {memory[0] / memory[1]:.3f} of JAX's")
    differing = (found[0] - found[1]) + (found[1] - found[0])
    print(f"collectives: {found[0].total()} arrays, of which {differing.total()} are not in both")
    print(f"tracing and lowering: {times[0]:.2f} s, {tracing:.2f} of JAX's")
    print(f"this process needed {peak:.2f} GiB")
    return memory[0] <= 1.02 * memory[1] and found[0] == found[1] and tracing <= 1.2 and peak < 4


def own_times(layers, mesh):
    """The least of three tries, on abstract layers. `timeit` pauses the garbage collector."""

    def blocks():
        rng = sv.RandomState(0)
        return [llama.Block(llama.LLAMA_70B, rng) for _ in range(layers)]

    def plan_a_save():
        save = Save(Path("unused"), Snapshot(narrow))
        return save._lay_out(save.snapshot.entries())

    model = sv.eval_shape(blocks)
    rules = {name: axis for name, axis in llama.RULES.items() if name != "words"}
    # A save needs values, so for that each variable has one small array.
    narrow = {path: sv.TrainVar((2, 2)) for path in sv.variables(model)}
    work = {
        "shard": lambda: sv.shard(model, mesh, rules),
        "Optimizer": lambda: sv.Optimizer(model, llama.adamw()),
        "a save's planning": plan_a_save,
    }
    return {name: min(timeit.repeat(each, number=1, repeat=3)) for name, each in work.items()}


def main():
    jax.config.update("jax_num_cpu_devices", 256)
    mesh = llama.make_mesh(32, 8)
    print(f"JAX {jax.__version__}, {mesh.size} simulated devices")
    is_met = against_jax(mesh)
    few, many = own_times(80, mesh), own_times(800, mesh)
    for name in few:
        growth = many[name] / few[name]
        print(f"{name}: {few[name]:.3f} s for 80 layers, {growth:.1f} times that for 800")
        is_met &= growth <= 12  # ten, with room for a noisy machine
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
