"""The cost of a compiled call: warm, mixed with reads and writes, and the first time."""

import functools
import statistics
import time

import jax
import numpy as np
import workloads
from contenders import BASELINES, PEERS, Statevar
from timing import per_call

DEEP, WIDE = (30, 16, 8), (4, 512, 64)
WORK = {
    "1 variable": (workloads.counters, (1,)),
    "100 variables": (workloads.counters, (100,)),
    "1,000 variables": (workloads.counters, (1000,)),
    "Adam, 30 x 16": (workloads.adam, DEEP),
    "Adam, 4 x 512": (workloads.adam, WIDE),
}


def makers(workload, size, others):
    arrays, update = workload(*size)
    ours = functools.partial(Statevar, arrays, update)
    if workload is workloads.adam:
        ours = functools.partial(workloads.StatevarAdam, *size)
    return {"statevar": ours} | {n: functools.partial(c, arrays, update) for n, c in others.items()}


def _checked_equal(contenders):
    for contender in contenders.values():
        for _ in range(3):
            contender.step()
    ours = contenders["statevar"].values()
    for name, contender in contenders.items():
        for mine, theirs in zip(ours, contender.values(), strict=False):
            np.testing.assert_allclose(mine, theirs, rtol=1e-3, atol=1e-3, err_msg=name)
    return contenders


def _timed(contenders, action):
    return per_call({name: (action(c), c.wait) for name, c in contenders.items()})


def _reading(contender):
    return lambda: (contender.step(), contender.read(0))


def _writing(contender):
    array = contender.read(0) + 0
    return lambda: (contender.write(0, array), contender.step())


def _alternating(contender):
    return lambda: (contender.step(), contender.evaluate())


def warm():
    for work, (workload, size) in WORK.items():
        made = {name: make() for name, make in makers(workload, size, BASELINES | PEERS).items()}
        yield f"call: {work}", _timed(_checked_equal(made), lambda contender: contender.step)


def mixed():
    actions = {"read": _reading, "write": _writing, "evaluate": _alternating}
    for work, (workload, size) in WORK.items():
        made = {name: make() for name, make in makers(workload, size, BASELINES).items()}
        for contender in made.values():
            count = made["statevar"].count  # the parameters, without the optimizer's state
            if hasattr(contender, "total"):
                contender.evaluate = lambda c=contender, n=count: c.total(c.arrays[:n])
        _checked_equal(made)
        for name, action in actions.items():
            yield f"call and {name}: {work}", _timed(made, action)


def _first_call(make):
    jax.clear_caches()
    contender = make()
    contender.wait()
    start = time.perf_counter()
    contender.step()
    contender.wait()
    return time.perf_counter() - start


def first():
    for work, (workload, size) in WORK.items():
        made = makers(workload, size, BASELINES)
        rounds = [{name: _first_call(make) for name, make in made.items()} for _ in range(3)]
        yield f"first call: {work}", {n: statistics.median(r[n] for r in rounds) for n in made}


def fresh_model_compilations():
    """How many XLA compilations the first call of a second model of the same shapes makes."""
    events = []

    def listen(event, *args, **kwargs):
        events.append(event.endswith("backend_compile_duration"))

    for work, (workload, size) in WORK.items():
        make = makers(workload, size, {})["statevar"]
        make().step()
        fresh = make()
        jax.monitoring.register_event_duration_secs_listener(listen)
        fresh.step()
        jax.monitoring.unregister_event_duration_listener(listen)
        yield f"compilations, fresh model: {work}", {"statevar": sum(events)}
        events.clear()
