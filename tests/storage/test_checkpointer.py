import os
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from statevar.checkpoints import writer
from statevar.checkpoints.routes.through_orbax import OrbaxWriter
from statevar.runtime.buffers import Owned
from tests.storage.checkpoint_helpers import (
    edit_manifest,
    files_of,
    filled,
    names_in,
    stored_value,
)


def train(folder, steps, losses=None, **options):
    state = filled(-1)
    with sv.Checkpointer(folder, state, **options) as run:
        run.restore()
        for i, step in enumerate(steps):
            state["small"][...] = step
            run.save(step, None if losses is None else {"loss": losses[i]})
    return run, state["small"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), [1, 2, 10])[0].directory


@pytest.fixture
def resumed(original, tmp_path):
    """A new process's view of a run with the steps 1, 2 and 10."""
    state = filled(-1)
    return sv.Checkpointer(shutil.copytree(original, tmp_path / "run"), state), state["small"]


def test_every_keep_and_force(tmp_path):
    run, _ = train(tmp_path, range(10), keep=2, every=3)
    assert names_in(tmp_path) == ["step_6", "step_9"]
    assert run.save(10) is False
    assert run.save(jnp.int32(10), metadata={"epoch": 1}, force=True) is True
    assert run.steps == [9, 10]
    assert (run.restore(), run.metadata) == (10, {"epoch": 1})
    assert stored_value(tmp_path / "step_9") == 9


def test_restore(resumed, tmp_path):
    run, variable = resumed
    assert (run.restore(), variable[0]) == (10, 10)
    assert (run.restore(2), variable[0]) == (2, 2)
    assert sv.restore(run.directory, filled(0)).step == stored_value(run.directory) == 10
    with pytest.raises(sv.CheckpointError, match=r"no step 3. Its steps are \[1, 2, 10\]"):
        run.restore(3)
    assert sv.Checkpointer(tmp_path / "new", variable).restore() is None


@pytest.mark.parametrize(("direction", "best"), [("min", 1), ("max", 2)])
def test_the_best_step_is_never_pruned(tmp_path, direction, best):
    options = {"keep": 1, "best": ("loss", direction)}
    train(tmp_path, [0, 1, 2], [np.nan, jnp.float32(0.25), 0.9], **options)
    run, _ = train(tmp_path, [3, 4], [0.25, 0.5], **options)
    assert (run.steps, run.best_step) == ([best, 4], best)
    with pytest.raises(sv.CheckpointError, match="lack 'loss'"):
        run.save(5, {"los": 1})
    with pytest.raises(sv.CheckpointError, match="single numbers"):
        run.save(5, {"loss": jnp.ones(2)})


def test_saving_the_last_step_again_keeps_its_metrics(tmp_path):
    run, variable = train(tmp_path, [0, 1], [1.0, 0.5], best=("loss", "min"))
    variable[...] = 7
    run.save(1, force=True)
    assert (run.best_step, stored_value(tmp_path)) == (1, 7)


def test_a_new_run_cannot_hide_behind_an_old_one(resumed):
    run, _ = resumed
    before = files_of(run.directory)
    for step in (0, 10):
        with pytest.raises(sv.CheckpointError, match="already has step 10"):
            run.save(step)
    assert files_of(run.directory) == before


@pytest.mark.parametrize("next_step", [2, 3, 11])
def test_later_steps_are_moved_aside_by_the_next_save(resumed, next_step):
    run, variable = resumed
    run.restore(1)
    assert run.steps == [1, 2, 10]
    for attempt in (1, 2):
        variable[...] = 100 + attempt
        run.save(next_step)
        assert run.steps == [1, next_step]
        assert stored_value(run.directory) == 100 + attempt
        run.restore(1)
    aside = {path: stored_value(path) for path in run.directory.glob("set_aside/*/*")}
    assert {f"{p.parent.name}/{p.name}": value for p, value in aside.items()} == {
        "1/step_2": 2,
        "1/step_10": 10,
        f"2/step_{next_step}": 101,
    }


@pytest.mark.parametrize(
    "harm",
    [
        lambda step: shutil.rmtree(step / "d"),
        lambda step: os.unlink(step / "statevar.json"),
        lambda step: os.truncate(step / "statevar.json", 50),
        lambda step: [os.unlink(step / name) for name in ("statevar.json", "_METADATA")],
    ],
)
def test_a_damaged_step_is_passed_over_with_a_warning(resumed, harm):
    run, variable = resumed
    harm(run.directory / "step_10")
    with pytest.raises(sv.CheckpointError, match="damaged"):
        run.restore(10)
    with pytest.warns(UserWarning, match=r"Restored step 2, the newest good one.\n.*step_10"):
        assert run.restore() == variable[0] == 2
    run.save(10)
    assert run.restore() == 10
    assert names_in(run.directory / "set_aside/1") == ["step_10"]


def test_a_run_with_no_good_step_does_not_start_over(resumed):
    run, _ = resumed
    for manifest in run.directory.glob("*/statevar.json"):
        manifest.write_text("")
    with pytest.raises(sv.CheckpointError, match=r"No step of .* is whole"):
        run.restore()


def test_only_damage_makes_it_go_back(resumed):
    run, _ = resumed
    with pytest.raises(sv.CheckpointError, match="step_10 does not fit"):
        sv.Checkpointer(run.directory, filled(0, large=True)).restore()
    edit_manifest(run.directory / "step_10", lambda data: data.update(version=2))
    with pytest.raises(sv.CheckpointError, match="newer"):
        run.restore()


def test_pruning_spares_what_others_wrote(tmp_path):
    run, _ = train(tmp_path, [1], keep=1)
    (tmp_path / "step_1/plot.png").write_text("mine")
    (tmp_path / "step_0").mkdir()
    (tmp_path / "step_0/notes").write_text("mine")
    run.save(2)
    with pytest.warns(UserWarning, match="Step 1 was not pruned.*plot.png"):
        run.wait()
    run.save(3)
    assert run.steps == [1, 3]  # and no second warning
    assert (tmp_path / "step_0/notes").exists()


def test_a_save_holds_the_values_of_its_call_and_is_never_skipped(tmp_path, monkeypatch):
    gate, write = threading.Event(), writer.Save.run
    monkeypatch.setattr(writer.Save, "run", lambda *a, **k: gate.wait(30) and write(*a, **k))
    state = filled(0, large=True)

    @sv.jit
    def step():
        for variable in state.values():
            variable += 1

    with sv.Checkpointer(tmp_path, state) as run:
        step()
        assert type(state["large"]._cell.value) is Owned
        run.save(1, metadata=(notes := ["before"]))
        notes.append("after")
        for _ in range(3):
            step()
        gate.set()
        run.save(4)
    assert [stored_value(tmp_path / f"step_{step}") for step in run.steps] == [1, 4]
    assert (run.restore(1), run.metadata) == (1, ["before"])


@pytest.mark.parametrize(
    "next_call", [lambda run: run.save(12), lambda run: run.restore(), lambda run: run.__exit__()]
)
def test_a_failed_background_save_raises_at_the_next_call(resumed, monkeypatch, next_call):
    run, _ = resumed
    run.restore(2)
    before = files_of(run.directory)

    def fail(*args):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(OrbaxWriter, "finish", fail)
        run.save(11)
        with pytest.raises(sv.CheckpointError, match=r"save of step 11 failed.*No space left"):
            next_call(run)
    assert files_of(run.directory) == before
    run.save(12)
    assert run.steps == [1, 2, 12]


@pytest.mark.parametrize(
    "options", [{"keep": 0}, {"every": 0}, {"every": 1.5}, {"best": "loss"}, {"best": ("a", "low")}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        sv.Checkpointer(tmp_path, filled(0), **options)


def test_a_step_is_no_run(original):
    with pytest.raises(sv.CheckpointError, match="is one checkpoint"):
        sv.Checkpointer(original / "step_1", filled(0))


def test_saving_the_last_step_again_keeps_its_metadata(tmp_path):
    with sv.Checkpointer(tmp_path, filled(0)) as run:
        run.save(1, metadata={"batch": 7})
        run.save(1, force=True)
    assert (run.restore(), run.metadata) == (1, {"batch": 7})


@pytest.mark.parametrize("options", [{"only": "small"}, {"strict": False}])
def test_a_step_that_was_restored_in_part_is_not_replaced(tmp_path, options):
    sv.save(tmp_path / "step_5", filled(5, large=True))
    run = sv.Checkpointer(tmp_path, filled(0, large="only" in options))
    assert run.restore(**options) == 5
    with pytest.raises(sv.CheckpointError, match="Cannot replace step 5"):
        run.save(5)
    assert run.save(6) and run.save(6) and run.steps == [5, 6]
    assert sv.load_arrays(tmp_path / "step_5")["large"][0] == 5


def test_an_array_may_be_donated_during_a_save(tmp_path, monkeypatch):
    gate, write = threading.Event(), writer.Save.run
    monkeypatch.setattr(writer.Save, "run", lambda *a, **k: gate.wait(30) and write(*a, **k))
    run = sv.Checkpointer(tmp_path, state := filled(0))
    run.save(1)
    state["small"].value.delete()
    gate.set()
    run.wait()
    assert stored_value(tmp_path) == 0
    with pytest.raises(sv.CheckpointError, match="'small': its array was donated"):
        run.save(2)
