"""The cost of a compiled call: warm, mixed with reads and writes, and the first time."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from contenders import BASELINES, PEERS, Statevar
from timing import per_call

import statevar as sv

#: How to make each, and the highest ratio to JAX that a warm call may take on CPU.
WORK = {
    "MLP 3 x 64": (lambda: workloads.mlp(3, 64, 64), 1.0),
    "MLP 30 x 16": (lambda: workloads.mlp(30, 16, 8), 0.55),
    "MLP 8 x 256": (lambda: workloads.mlp(8, 256, 256), 0.9),
    "MLP 4 x 512": (lambda: workloads.mlp(4, 512, 64), 0.9),
    "transformer": (lambda: workloads.transformer(6, 128, 8, 64), 1.0),
    "ResNet-20": (lambda: workloads.resnet20(32), 1.0),
    "decoding": (lambda: workloads.decoding(12, 128, 128), 1.0),
    "LoRA": (lambda: workloads.lora(6, 128, 4, 32), 1.0),
    "1 variable": (lambda: workloads.counters(1), 1.3),
    "1,000 variables": (lambda: workloads.counters(1000), 0.2),
}
#: Those that are cheap enough to compile many times.
LIGHT = ["MLP 3 x 64", "MLP 30 x 16", "MLP 4 x 512", "1 variable", "1,000 variables"]


def timed_first_call(contender):
    start = time.perf_counter()
    jax.block_until_ready(contender.step())
    return time.perf_counter() - start


def made(work, others):
    """Each contender after three steps, in which their results agree."""
    contenders = {name: cls(work) for name, cls in ({"statevar": Statevar} | others).items()}
    results = {name: [contender.step() for _ in range(3)] for name, contender in contenders.items()}
    for name, theirs in results.items():
        np.testing.assert_allclose(results["statevar"], theirs, rtol=2e-2, atol=1e-4, err_msg=name)
    return contenders


def timed(contenders, action=lambda contender: contender.step):
    return per_call({name: action(contender) for name, contender in contenders.items()})


def warm():
    for name, (make, target) in WORK.items():
        yield f"call: {name}", timed(made(make(), BASELINES | PEERS)), target


def sweep():
    """Shapes that no threshold was chosen on."""
    for size in [
        (1, 32, 32),
        (2, 256, 32),
        (6, 32, 256),
        (5, 128, 1024),
        (16, 96, 16),
        (2, 1024, 16),
    ]:
        yield (
            "sweep: MLP {} x {}, batch {}".format(*size),
            timed(made(workloads.mlp(*size), BASELINES)),
            1.05,
        )


def _reading(contender):
    return lambda: (contender.read(0), contender.step())[1]


def _writing(contender):
    array = contender.read(0) + 0
    return lambda: (contender.write(0, array), contender.step())[1]


def _alternating(contender):
    return lambda: (contender.step(), contender.evaluate())[1]


def mixed():
    actions = {"read": _reading, "write": _writing, "evaluate": _alternating}
    for work in LIGHT:
        contenders = made(WORK[work][0](), BASELINES)
        for name, action in actions.items():
            yield f"call and {name}: {work}", timed(contenders, action), 1.2


def first():
    def first_call(cls, work):
        jax.clear_caches()
        return timed_first_call(cls(work))

    works = {name: WORK[name][0] for name in LIGHT}
    for depth in 20, 200:
        works[f"MLP {depth} x 64"] = functools.partial(workloads.mlp, depth, 64, 16)
    for name, make in works.items():
        work, classes = make(), {"statevar": Statevar} | BASELINES
        rounds = [{who: first_call(cls, work) for who, cls in classes.items()} for _ in range(3)]
        figures = {who: statistics.median(times[who] for times in rounds) for who in classes}
        yield f"first call: {name}", figures, 1.2


def fresh_model_compilations():
    """How many XLA compilations the first call of a second model of the same shapes makes."""
    events = []

    def listen(event, *args, **kwargs):
        events.append(event.endswith("backend_compile_duration"))

    for name in LIGHT:
        work = WORK[name][0]()
        Statevar(work).step()
        fresh = Statevar(work)
        jax.monitoring.register_event_duration_secs_listener(listen)
        fresh.step()
        jax.monitoring.unregister_event_duration_listener(listen)
        yield f"compilations, fresh model: {name}", {"statevar": sum(events)}, None
        events.clear()


def watching():
    """What a warm call pays for the Python state that it reads."""

    def step_with(names, log):
        scope = {"__name__": "__main__", "model": sv.Module()} | {
            f"k{i}": 1.0 + i for i in range(20)
        }
        scope["model"].w, scope["model"].log = sv.TrainVar(1.0), log
        terms = " + ".join(f"k{i}" if names else str(1.0 + i) for i in range(20))
        loss = eval(f"lambda: model.w * ({terms})", scope)
        return sv.jit(sv.grad(loss, wrt=scope["model"]))

    bare = step_with(False, [])
    for name, step in {
        "20 globals": step_with(True, []),
        "a log of 20,000": step_with(False, [0.5] * 20_000),
    }.items():
        yield f"watching: {name}", per_call({"statevar": step, "without": bare}), None
    x = jnp.ones(8)
    for name, fn in _programs_with_python_state().items():
        steps = {"statevar": sv.jit(fn), "watch=False": sv.jit(fn, watch=False)}
        figures = per_call({who: functools.partial(step, x) for who, step in steps.items()})
        yield f"watching: {name}", figures, 1.5


def _programs_with_python_state():
    from flax import nnx

    config, history, rng = {"scale": 2.0, "size": 8, "step": 0}, [], np.random.default_rng(0)
    vocabulary, pad = {f"t{i}": i for i in range(50_000)}, "t1"
    data = [{"x": np.ones(4)} for _ in range(5000)]
    teacher = nnx.Sequential(*[nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(4)])

    def scaled(x, config):
        return x * config["scale"]

    def logged(x):
        if history is not None:
            jax.debug.callback(history.append, x.sum())
        return x

    return {
        "a dict passed to a helper": lambda x: scaled(x, config),
        "a list for a callback": logged,
        "one of 50,000 entries": lambda x: x * vocabulary[pad],
        "the length of a data set": lambda x: x / len(data),
        "an NNX teacher": lambda x: teacher(x).mean(),
        "random features": lambda x: scaled(x, config) * rng.normal(size=config["size"]),
    }
