"""Signal handlers, other threads and the end of the program, all of which may save."""

import _signal
import contextlib
import faulthandler
import random
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from statevar._util.signals import Uninterrupted
from statevar.checkpoints.stores import folders
from tests.storage.checkpoint_helpers import bits, filled, names_in, stored_value


@pytest.fixture
def handlers():
    """Puts back the handlers that a test replaces."""
    numbers = signal.SIGALRM, signal.SIGUSR1, signal.SIGTERM
    before = [signal.getsignal(number) for number in numbers]
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def counters():
    """Some are donated, and some are packed."""
    return [sv.Variable(size) for size in [40_000] * 4 + [3] * 50]


def advance(state):
    for variable in state:
        variable.value += 1


STEPS = {
    "warm": lambda state: sv.jit(lambda: advance(state)),
    "traced anew": lambda state: lambda: sv.jit(lambda: advance(state))(),
    "under grad": lambda state: lambda: sv.grad(lambda x: advance(state) or x)(1.0),
}


@pytest.mark.parametrize(
    ("kind", "count"), [("warm", 2000), ("traced anew", 300), ("under grad", 300)]
)
def test_a_handler_sees_one_step_and_may_save(kind, count, tmp_path, handlers):
    state, delays, seen, saved = counters(), random.Random(0), [], []
    step, run = STEPS[kind](state), sv.Checkpointer(tmp_path, state, keep=1)

    def look(*_):
        values = [variable.value for variable in state]
        if len(seen) % 100 == 0:
            run.save(len(seen))
            saved.append(float(np.asarray(values[0])[0]))
        seen.append(values[::3] if len(seen) % 10 == 0 else values[3:5])
        if len(seen) < count:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 1e-3)
    steps = 0
    while len(seen) < count:
        step()
        steps += 1
    run.wait()
    assert all(len({float(np.asarray(value)[0]) for value in values}) == 1 for values in seen)
    assert {float(np.asarray(variable)[0]) for variable in state} == {steps}
    assert stored_value(tmp_path) == saved[-1]
    assert signal.getsignal(signal.SIGALRM) is look


def test_a_handler_under_plain_jax(tmp_path, handlers):
    state = filled(3)
    signal.signal(signal.SIGUSR1, lambda *_: sv.save(tmp_path / "c", state))
    jax.jit(lambda x: signal.raise_signal(signal.SIGUSR1) or x)(1.0)
    assert stored_value(tmp_path / "c") == 3


def test_a_handler_waits_for_a_save_to_the_same_path(tmp_path, handlers, monkeypatch):
    signal.signal(signal.SIGUSR1, lambda *_: sv.save(tmp_path / "c", filled(2), overwrite=True))
    sync, signals = folders._sync_tree, [signal.SIGUSR1]
    monkeypatch.setattr(
        folders,
        "_sync_tree",
        lambda path: (signals and signal.raise_signal(signals.pop()), sync(path)),
    )
    sv.save(tmp_path / "c", filled(1))
    assert stored_value(tmp_path / "c") == 2


def test_a_step_with_a_callback_is_not_torn_by_another_thread(tmp_path):
    state, done = [sv.Variable(3) for _ in range(200)], threading.Event()
    step = sv.jit(lambda: (advance(state), jax.debug.callback(lambda: None)))
    step()
    thread = threading.Thread(target=lambda: [step() for _ in iter(done.is_set, True)])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        values = [
            sv.save(tmp_path / str(i), state) or stored_value(tmp_path / str(i)) for i in range(20)
        ]
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert values[0] < values[-1]


def test_saves_as_the_program_ends(tmp_path):
    script = """if True:
        import atexit, threading, statevar as sv
        w = sv.Variable(3)
        run = sv.Checkpointer("run", w)

        def late():
            threading.main_thread().join()
            sv.save("thread", w)
            sv.restore("thread", w)

        threading.Thread(target=late).start()
        atexit.register(sv.save, "atexit", w)
        atexit.register(run.save, 1)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [stored_value(tmp_path / name) for name in ("thread", "atexit", "run")] == [0] * 3


def test_a_failed_save_fails_a_forked_worker(tmp_path):
    (tmp_path / "file").write_text("")
    script = """if True:
        import multiprocessing, statevar as sv
        work = lambda: sv.Checkpointer("file/run", sv.Variable(3)).save(1)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        print(worker.exitcode)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "1\n" and "background save of step 1 failed" in done.stderr


def test_a_save_that_the_end_of_the_program_overtakes(tmp_path):
    script = """if True:
        import threading, statevar as sv
        from statevar.checkpoints.routes import through_orbax

        arrived, for_orbax = threading.Event(), through_orbax._for_orbax

        def late(array):
            arrived.set()
            while not through_orbax.threading._SHUTTING_DOWN:
                pass
            return for_orbax(array)

        through_orbax._for_orbax = late
        sv.Checkpointer("run", sv.Variable(3)).save(1)
        arrived.wait()
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert (names_in(tmp_path / "run"), stored_value(tmp_path / "run")) == (["step_1"], 0)


def test_a_forked_worker_is_ended_by_the_signal_unless_it_saves(tmp_path):
    script = """if True:
        import multiprocessing, os, signal, time, statevar as sv
        fork, w = multiprocessing.get_context("fork"), []

        def trainer():
            run.save(1)
            signal.raise_signal(signal.SIGTERM)
            assert run.save(2) and run.preempted

        with sv.Checkpointer("run", w, every=9, preemption=True) as run:
            workers = fork.Process(target=time.sleep, args=[100]), fork.Process(target=trainer)
            for worker in workers:
                worker.start()
            workers[1].join()
            workers[0].terminate()
            workers[0].join(60)
            print([worker.exitcode for worker in workers], run.save(3))
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[-15, 0] False\n", done.stderr


def train(folder, signalled_at=None, **options):
    w, rng = sv.TrainVar(jnp.ones(3)), sv.RandomState(0)
    update = sv.jit(lambda: w.update(jnp.sin(w + rng.normal((3,)))))
    with sv.Checkpointer(folder, [w, rng], every=10, **options) as run:
        for step in range((run.restore() or 0) + 1, 21):
            update()
            if step == signalled_at:
                signal.raise_signal(
                    signal.SIGTERM if options["preemption"] is True else signal.SIGUSR1
                )
            run.save(step)
            if run.preempted:
                break
    return run.steps, bits([w, rng])


@pytest.mark.parametrize("preemption", [True, [signal.SIGUSR1]])
def test_a_preempted_run_resumes_bit_for_bit(tmp_path, preemption, handlers):
    before = signal.getsignal(signal.SIGTERM)
    assert train(tmp_path / "a", 13, preemption=preemption)[0] == [10, 13]
    assert signal.getsignal(signal.SIGTERM) is before
    assert train(tmp_path / "a", preemption=preemption) == ([10, 13, 20], train(tmp_path / "b")[1])


def test_preemption_calls_the_handler_that_was_there(tmp_path, handlers):
    calls = []
    signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
    runs = [sv.Checkpointer(tmp_path / name, filled(1), every=9, preemption=True) for name in "ab"]
    signal.raise_signal(signal.SIGTERM)
    assert [run.save(1) and run.preempted for run in runs] == [True, True]
    assert (calls, runs[0].save(2)) == ([signal.SIGTERM], False)
    with pytest.raises(ValueError, match="preemption must be"):
        sv.Checkpointer(tmp_path, filled(1), preemption="SIGTERM")


def test_a_notice_outlasts_a_failed_save_and_is_reported_if_no_save_follows(tmp_path):
    with sv.Checkpointer(tmp_path / "a", sv.Variable(1.0), every=9, preemption=True) as run:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(sv.CheckpointError):
            run.save(1, metadata=object())
        assert run.save(2) and run.preempted
    late = sv.Checkpointer(tmp_path / "b", sv.Variable(1.0), preemption=True)
    with pytest.warns(sv.StateWarning, match="after the last call of save"), late:
        signal.raise_signal(signal.SIGTERM)


GUESTS = {
    "grad": lambda state: sv.grad(lambda x: advance(state) or x)(1.0),
    "vmap": lambda state: sv.vmap(lambda x: advance(state) or x)(jnp.ones(2)),
    "make_jaxpr": lambda state: sv.make_jaxpr(lambda: advance(state))(),
    "lower": lambda state: sv.jit(lambda: advance(state)).lower(),
}


@pytest.mark.parametrize("name", GUESTS)
def test_tracing_touches_no_handler(name, handlers, monkeypatch):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(_signal, "signal", lambda *_: pytest.fail("a handler was replaced"))
        GUESTS[name](counters())


def test_a_native_handler_survives_donation_and_saves(tmp_path, handlers):
    calls, state = [], counters()
    step = sv.jit(lambda: advance(state))
    signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
    with (tmp_path / "dump").open("w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            step(), step(), step(), sv.save(tmp_path / "c", state)
            signal.raise_signal(signal.SIGUSR1)
            with Uninterrupted():
                signal.raise_signal(signal.SIGUSR1)
                assert len(calls) == 1
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "dump").read_text().count("most recent call first") == len(calls) == 2


@pytest.mark.parametrize("transform", [sv.jit, sv.grad, sv.remat])
def test_a_handler_is_no_part_of_the_function_that_it_interrupts(transform, handlers):
    count, seen, traces = sv.Variable(0.0), [], []

    class Handler:
        def __call__(self, number, frame):
            seen.append((float(np.asarray(count.value)), len(seen)))

    @transform
    def step(x):
        traces.append(x)
        count.value += x
        with sv.VariableStack():
            signal.raise_signal(signal.SIGUSR1)
        return x

    signal.signal(signal.SIGUSR1, Handler())
    step(1.0)
    assert (seen, count.value) == ([(0, 0)], 1)
    seen.append(None)
    step(1.0)
    assert len(traces) == (2 if transform is sv.grad else 1)


# Python drops an interrupt that comes in JAX's callback for the garbage collector.
@pytest.mark.filterwarnings("ignore:Exception ignored.*_xla_gc_callback")
@pytest.mark.parametrize("dispatch", ["in C", "in Python"])
def test_ctrl_c_never_loses_a_donated_variable(dispatch, handlers):
    state, delays = [sv.Variable(2000) for _ in range(8)], random.Random(0)
    # JAX has no quick way to run a function that it checks for reused keys.
    with jax.debug_key_reuse(dispatch == "in Python"):
        step = sv.jit(lambda: advance(state))
        step(), step(), step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 1e-3))
                for _ in range(100):
                    step()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert len({float(variable[0]) for variable in state}) == 1
    ((trace,),) = step._traces.values()
    assert trace.program._stays_in_c == (dispatch == "in C")
