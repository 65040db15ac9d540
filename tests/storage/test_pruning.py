"""Pruning deletes a step only when it is sure that the step may go."""

import errno
import pickle
from pathlib import Path

import jax.numpy as jnp
import pytest

import statevar as sv
from tests.storage.checkpoint_helpers import edit_manifest, names_in, stored_value

LOSS = ("loss", "min")


def train(folder, steps, resumes=True, weight=float, **options):
    """The loss is least at step 2, and the accuracy greatest at step 4."""
    w = sv.TrainVar((1,))
    with sv.Checkpointer(folder, w, **options) as run:
        if resumes:
            run.restore()
        for step in steps:
            w[...] = weight(step)
            run.save(step, {"loss": abs(step - 2), "accuracy": -abs(step - 4)})
    return run.steps


def as_released(folder):
    """Take out what the manifests of earlier releases lack."""
    for step in folder.iterdir():
        edit_manifest(step, lambda data: [data.pop(key) for key in ("best", "has_nan")])


def test_keep_every(tmp_path):
    assert train(tmp_path, range(1, 9), keep=1, keep_every=3) == [3, 6, 8]
    with pytest.raises(ValueError, match="keep_every must be at least 1"):
        sv.Checkpointer(tmp_path, [], keep_every=0)


@pytest.mark.parametrize("first_keep", [None, 1])
def test_the_best_step_under_each_rule_that_the_run_has_had(tmp_path, first_keep):
    train(tmp_path, [1, 2, 3], keep=first_keep, best=LOSS)
    assert train(tmp_path, [3, 4, 5], keep=1, best=("accuracy", "max")) == [2, 4, 5]
    for step in (6, 7):
        assert train(tmp_path, [step], keep=1) == [2, 4, step]


def test_the_best_step_of_a_run_that_did_not_record_its_rule(tmp_path):
    assert train(tmp_path, range(1, 7), keep=2, best=LOSS) == [2, 5, 6]
    as_released(tmp_path)
    for step in (7, 8):
        train(tmp_path, [step], keep=2)
    assert 2 in train(tmp_path, [9], keep=2)


def test_such_a_run_with_no_best_step_is_pruned_as_before(tmp_path):
    train(tmp_path, range(1, 5), keep=2)
    as_released(tmp_path)
    assert train(tmp_path, [5, 6], keep=2) == [5, 6]


@pytest.mark.parametrize("leads_to", ["step_1", "step_1/statevar.json", "../run/step_1"])
def test_a_step_that_a_link_leads_to(tmp_path, leads_to):
    train(tmp_path / "run", [1])
    (tmp_path / "run/favourite").symlink_to(leads_to)
    assert train(tmp_path / "run", [2, 3], keep=1) == [1, 3]
    (tmp_path / "run/favourite").unlink()
    assert train(tmp_path / "run", [4], keep=1) == [4]


def test_a_step_that_is_a_link_stays_readable_when_it_is_set_aside(tmp_path):
    train(tmp_path / "run", [1, 2])
    (tmp_path / "run/step_2").rename(tmp_path / "archived")
    (tmp_path / "run/step_2").symlink_to("../archived")
    with sv.Checkpointer(tmp_path / "run", sv.TrainVar((1,))) as run:
        run.restore(1), run.save(2)
    assert stored_value(tmp_path / "run/set_aside/1/step_2") == 2


@pytest.mark.parametrize("is_released", [False, True])
def test_the_newest_step_with_no_nan(tmp_path, is_released):
    train(tmp_path, [1, 2], keep=1)
    if is_released:
        as_released(tmp_path)
    assert train(tmp_path, [3, 4, 5], keep=1, weight=lambda step: jnp.nan) == [2, 5]
    assert train(tmp_path, [6], keep=1) == [6]


def test_a_nan_that_is_no_weight_keeps_nothing(tmp_path):
    state = [sv.TrainVar(jnp.ones(2, jnp.bfloat16)), sv.Variable(0.0)]
    with sv.Checkpointer(tmp_path, state, keep=1) as run:
        run.save(1), state[1].update(jnp.nan), run.save(2)
        assert run.steps == [2]
        state[0][1] = jnp.nan
        run.save(3)
    assert run.steps == [2, 3]


def test_the_steps_of_a_run_that_was_not_resumed(tmp_path):
    train(tmp_path, [1, 2])
    with pytest.warns(sv.StateWarning, match=r"steps up to 2.*call restore\(\)") as caught:
        assert train(tmp_path, [10, 11], resumes=False, keep=1) == [1, 2, 11]
    assert [warning.filename for warning in caught] == [__file__]
    assert train(tmp_path, [11, 12, 13], keep=1) == [1, 2, 13]
    with sv.Checkpointer(tmp_path, sv.TrainVar((1,)), keep=1) as run:
        run.restore(2), run.save(3)
    assert (run.steps, names_in(tmp_path / "set_aside/1")) == ([3], ["step_13"])


def test_a_step_that_cannot_be_read_just_now(tmp_path, monkeypatch):
    train(tmp_path, [1, 2, 3, 4])
    read_bytes = Path.read_bytes

    def fail_for_step_2(path):
        if path.parts[-2:] == ("step_2", "statevar.json"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail_for_step_2)
        with pytest.warns(sv.StateWarning, match="Step 2 was not pruned.*Stale"):
            assert train(tmp_path, [5], keep=1, best=LOSS) == [1, 2, 5]
        with pytest.raises(sv.CheckpointError, match="Stale"):
            sv.Checkpointer(tmp_path, [], best=LOSS).best_step  # noqa: B018
    assert train(tmp_path, [6], keep=1, best=LOSS) == [2, 6]


def evaluate_at(folder, is_evaluated, last):
    with sv.Checkpointer(folder, sv.TrainVar(0.0), every=10, best=LOSS) as run:
        for step in range(1, last + 1):
            run.save(step, {"loss": step} if is_evaluated(step) else None)
    return run.best_step


@pytest.mark.parametrize("last", [10, 60])
def test_a_metric_that_comes_only_at_steps_that_are_not_saved(tmp_path, last):
    with pytest.warns(sv.StateWarning, match="such as 5. Pass force=True") as caught:
        assert evaluate_at(tmp_path, lambda step: step % 10 == 5, last) is None
    assert len(caught) == 1


@pytest.mark.parametrize("period", [1, 7, 15])
def test_a_metric_that_comes_at_a_saved_step_in_the_end(tmp_path, period):
    assert evaluate_at(tmp_path, lambda step: step % period == 0, 70) in (10, 30, 70)


def test_a_pickled_checkpointer_goes_on(tmp_path):
    with sv.Checkpointer(tmp_path, sv.TrainVar(0.0), keep=1, keep_every=2) as run:
        run.save(2)
    run.wait()
    with pickle.loads(pickle.dumps(run)) as copy:
        copy.save(3), copy.save(5)
    assert copy.steps == [2, 5]


@pytest.mark.parametrize("best", [None, ("val_loss", "min")])
def test_asking_for_the_best_step_by_no_stored_metric_warns(best, tmp_path):
    w = sv.TrainVar(1.0)
    with sv.Checkpointer(tmp_path, w, best=("val", "min")) as run:
        assert run.best_step is None
        run.save(1, {"val": 0.5})
    with pytest.warns(sv.StateWarning, match=r"saved with best=\('val', 'min'\)"):
        assert sv.Checkpointer(tmp_path, w, best=best).best_step is None
