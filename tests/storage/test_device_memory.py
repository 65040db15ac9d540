"""The device holds the state once, and at most its largest array beside that."""

import gc
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import statevar as sv
from statevar.checkpoints import host_arrays, writer
from statevar.runtime import buffers
from tests.storage.checkpoint_helpers import stored_value

SIZE, COUNT = 100_003, 8


def copies():
    """How many buffers of the test's size are alive."""
    return len({a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == (SIZE,)})


@pytest.fixture
def state():
    gc.collect()
    return [sv.Variable(SIZE) for _ in range(COUNT)]


@pytest.fixture
def step(state):
    step = sv.jit(lambda: [variable.update(variable + 1) for variable in state])
    step()
    return step


def counting(monkeypatch, owner, name):
    """The number of copies after each call of a function."""
    counts, original = [], getattr(owner, name)

    def call(*args, **kwargs):
        result = original(*args, **kwargs)
        counts.append(copies())
        return result

    monkeypatch.setattr(owner, name, call)
    return counts


def test_a_background_save(state, step, tmp_path, monkeypatch):
    gate, write = threading.Event(), writer.Save.run
    monkeypatch.setattr(writer.Save, "run", lambda *a, **k: gate.wait(30) and write(*a, **k))
    with sv.Checkpointer(tmp_path, state) as run:
        run.save(1)
        step(), step()
        during = copies()
        gate.set()
    assert (during, stored_value(tmp_path)) == (COUNT, 1)


@pytest.mark.parametrize("read", ["save", "stats", "log"])
def test_a_step_after_everything_was_read(state, step, read, tmp_path, monkeypatch):
    counts = counting(monkeypatch, buffers, "_private_copy")
    {
        "save": lambda: sv.save(tmp_path / "c", state),
        "stats": lambda: sv.stats(state),
        "log": lambda: [float(jnp.linalg.norm(variable)) for variable in state],
    }[read]()
    step()
    assert (max(counts), copies()) == (COUNT + 1, COUNT)


@pytest.mark.parametrize("is_copied_by_jax", [False, True])
def test_a_background_save_takes_one_host_copy_and_frees_it(
    tmp_path, monkeypatch, is_copied_by_jax
):
    """JAX has to copy an array of another layout to the host, as it must from an accelerator."""
    layout = Layout(major_to_minor=(1, 0) if is_copied_by_jax else (0, 1))
    array = jnp.arange(6000.0).reshape(60, 100)
    w = sv.Variable(jax.device_put(array, Format(layout, array.sharding)))
    taken, write, as_array = [], writer.Save.run, np.asarray

    def run(save, **options):
        taken.append(weakref.ref(save.snapshot.arrays["value"].parts[0].data))
        assert (taken[0]() is from_jax[0]()) == is_copied_by_jax
        write(save, **options)

    def noted(value):
        from_jax.append(weakref.ref(result := as_array(value)))
        return result

    from_jax = []
    monkeypatch.setattr(writer.Save, "run", run)
    monkeypatch.setattr(host_arrays, "np", types.SimpleNamespace(**vars(np) | {"asarray": noted}))
    with sv.Checkpointer(tmp_path, w) as checkpointer:
        checkpointer.save(1)
    gc.collect()
    assert [ref() is None for ref in (*taken, *from_jax)] == [True, True]
    np.testing.assert_array_equal(sv.load_arrays(tmp_path)["value"], array)


def test_a_restore_into_a_live_model(state, step, tmp_path, monkeypatch):
    sv.save(tmp_path / "c", state)
    step()
    counts = counting(monkeypatch, jax, "device_put")
    sv.restore(tmp_path / "c", state)
    assert max(counts) == COUNT + 1
    assert {float(variable[0]) for variable in state} == {1}


def test_a_restore_that_runs_out_of_memory_changes_nothing(state, step, tmp_path, monkeypatch):
    sv.save(tmp_path / "c", state)
    step()
    device_put, calls = jax.device_put, []

    def failing(*args):
        calls.append(None)
        if len(calls) == 5:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return device_put(*args)

    monkeypatch.setattr(jax, "device_put", failing)
    with pytest.raises(jax.errors.JaxRuntimeError):
        sv.restore(tmp_path / "c", state)
    assert np.unique(np.stack(state)).tolist() == [2]
