"""Donation and packing change nothing that a user can see."""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from statevar.runtime.buffers import Owned, PackRow

LARGE = (256, 256)


class Counters(sv.Module):
    """Small variables that are packed, a large one that is donated, and a key."""

    def __init__(self, large=LARGE):
        self.small = sv.var_list(sv.Variable(4) for _ in range(50))
        self.large, self.rng = sv.Variable(large), sv.RandomState(0)

    @sv.jit
    def step(self, x=1.0):
        self.rng.split_key()
        for v in (*self.small, self.large):
            v += x
        return self.large.value

    @sv.jit
    def total(self):
        return sum(v.mean() for v in (*self.small, self.large))

    def counts(self):
        return {float(np.asarray(v).max()) for v in (*self.small, self.large)}


def forms(model):
    return type(model.small[0]._cell.value), type(model.large._cell.value)


def test_the_switch():
    model = Counters()
    model.step()
    assert forms(model) == (PackRow, Owned)
    with sv.configure(donation=False, packing=False):
        model.step()
        assert not {PackRow, Owned} & set(forms(model))
    model.step()
    assert forms(model) == (PackRow, Owned) and model.counts() == {3}


def test_arrays_that_a_user_holds_stay_valid():
    model, given = Counters(), jnp.zeros(LARGE)
    model.large, twin = sv.Variable(given), sv.Variable(given)
    held = [(given, 0), (twin, 0)]
    for step, take in enumerate(
        [
            lambda: [model.large.value, model.small[3].value],
            lambda: sv.variables(model, "large", "*").list_data(),
            lambda: [model.large.clone(), model.small[0].clone(), np.asarray(model.large)],
            lambda: jax.tree.leaves(model.large),
        ]
    ):
        held.append((model.step(), 2 * step + 1))
        model.step()
        assert forms(model) == (PackRow, Owned)
        held += [(array, 2 * step + 2) for array in take()]
    model.step(model.large.value[0, 0] * 0 + 1), model.step()
    assert all((np.asarray(array) == count).all() for array, count in held)


def test_two_variables_given_one_value_stay_independent():
    a, b = sv.Variable(LARGE), sv.Variable(LARGE)
    both = sv.jit(lambda: (a.update(a + b + 1), b.update(a.value)))
    only_a = sv.jit(lambda: a.update(a + 1))
    both(), both()
    assert type(a._cell.value) is type(b._cell.value) is Owned
    only_a(), only_a()
    assert (a[0, 0], b[0, 0]) == (5, 3)


def test_reads_writes_and_alternation_recompile_nothing(compilations):
    model, ones = Counters(), jnp.ones(4)

    def round_trip(i):
        model.step()
        total = model.total()
        model.step()
        assert forms(model) == (PackRow, Owned)
        model.small[i] = ones
        return total, model.small[i + 20].value, model.large.value

    round_trip(0)
    compilations.clear()
    results = [round_trip(i) for i in range(1, 4)]
    assert compilations == []
    assert [r[0] for r in results] == [51 * 3 - 1, 51 * 5 - 4, 51 * 7 - 9]
    assert [(r[1][0], r[2][0, 0]) for r in results] == [(4, 4), (6, 6), (8, 8)]


def test_a_fresh_model_of_the_same_shapes_compiles_nothing(compilations):
    first, second = Counters(), Counters()
    first.step(), first.step()
    compilations.clear()
    second.step()
    assert forms(first) == forms(second) == (PackRow, Owned)
    assert compilations == [] and (first.counts(), second.counts()) == ({2}, {1})


def test_a_shared_executable_is_only_for_the_same_computation():
    v = sv.Variable(1.0)
    constants = [0.0, -0.0, 2.0, np.float32(3), np.full(1, 4.0), jnp.full(1, 5.0), jnp.float32(6)]
    for c in constants:
        assert sv.jit(lambda c=c: 1 / (v * c))() == 1 / (jnp.float32(1) * c)


@pytest.mark.skipif(os.name != "posix", reason="needs interval timers")
@pytest.mark.parametrize("large", [LARGE, (2,)], ids=["donating", "not donating"])
def test_interrupts_leave_every_variable_at_the_same_step(large):
    model, delays = Counters(large), random.Random(0)
    model.step(), model.step()
    small_form, large_form = forms(model)
    assert small_form is PackRow and (large_form is Owned) == (large == LARGE)
    assert model.counts() == {2}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(200):
            timer = threading.Timer(delays.uniform(0, 0.003), os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while True:
                    model.step()
                    model.small[7].value.block_until_ready()
            timer.join()
            assert len(model.counts()) == 1
    finally:
        signal.signal(signal.SIGINT, handler)
    assert model.counts() != {2}


def test_a_refused_call_loses_nothing():
    model, deleted = Counters(), jnp.ones(())
    model.step(deleted), model.step(deleted)
    assert forms(model) == (PackRow, Owned)
    deleted.delete()
    for bad in (deleted, jnp.ones(3), "text"):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            model.step(bad)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        model.step(jnp.float32(np.nan))
    assert model.counts() == {2}


def test_a_failing_callback_loses_nothing():
    model = Counters()

    def check(x):
        if x > 1:
            raise KeyError

    step = sv.jit(lambda: jax.debug.callback(check, model.step()[0, 0]))
    step()
    with pytest.raises(Exception, match="KeyError"):
        step()
    assert model.counts() == {1}


def test_a_failure_on_the_device_marks_what_was_donated():
    model = Counters()
    model.step(), model.step()
    (trace,) = [t for key, ts in Counters.step._traces.items() if id(model) in key for t in ts]
    working = trace.program.executable

    def failing(*inputs):
        working(*inputs)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    trace.program.executable = failing
    with pytest.raises(jax.errors.JaxRuntimeError):
        model.step()
    trace.program.executable = working
    for use in (lambda: model.large.value, model.step):
        with pytest.raises(sv.StateError, match=r"'large'.*donated.*Assign or restore"):
            use()
    model.large = jnp.full(LARGE, 2.0)
    model.step()
    assert model.counts() == {3}


def test_a_reading_thread_never_meets_a_deleted_array():
    model, done, seen = Counters(), threading.Event(), []
    snapshot = sv.jit(lambda: jnp.stack([v.max() for v in (*model.small, model.large)]))
    model.step()
    assert forms(model) == (PackRow, Owned)

    def read():
        while not done.is_set():
            seen.append(float(model.large[0, 0]))
            counts = set(snapshot().tolist())
            assert len(counts) == 1, "a compiled reader saw half of a step"
            seen.extend(counts)

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        steps = 1
        try:
            # Until the reader has met many different steps, so that the threads did interleave.
            while len(set(seen)) < 200 and not reader.done() and steps < 200_000:
                model.step().block_until_ready()
                steps += 1
        finally:
            done.set()
        reader.result()
    assert len(set(seen)) >= 200
    assert seen == sorted(seen) and model.counts() == {steps}


def test_runs_are_bit_reproducible_whatever_is_read():
    def run(look):
        rng = sv.RandomState(0)
        weights = [sv.Variable(rng.normal((4, 4))) for _ in range(50)]

        @sv.jit
        def step():
            for before, w in itertools.pairwise(weights):
                w.value = jnp.tanh(w @ before * 0.7 + 0.1)

        for i in range(5):
            step()
            assert sum(type(w._cell.value) is PackRow for w in weights) >= 48
            look(weights[i])
        return np.stack(weights).tobytes()

    assert run(lambda w: None) == run(np.asarray) == run(lambda w: w.update(np.asarray(w)))


@pytest.mark.parametrize("why", ["first call", "argument on a device"])
def test_other_threads_step_while_a_function_compiles(why):
    model, steps = Counters(), []
    slow, x = sv.jit(lambda x: model.large.update(model.large * x)), jnp.ones(())
    model.step(), model.step()
    if why != "first call":
        slow(x), slow(x)
        x = jax.device_put(x, jax.devices()[0])

    def while_compiling(event, value, fun_name=None, **_):
        if event.endswith("backend_compile_duration") and fun_name == "jit(<lambda>)":
            steps.append(pool.submit(model.step).exception(timeout=20))

    with ThreadPoolExecutor(1) as pool:
        jax.monitoring.register_scalar_listener(while_compiling)
        try:
            slow(x)
        finally:
            jax.monitoring.unregister_scalar_listener(while_compiling)
    assert steps == [None] and model.counts() == {3}
