"""Constrained, structured and frozen variables in checkpoints, model files and pickles."""

import copy
import pickle
from pathlib import Path

import brainunit as u
import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
import unxt
from jax.experimental import sparse

import statevar as sv
from statevar import cli

X = np.array([0.25, 0.5], np.float32)
ALLOW = ["brainunit", "distrax", "numpyro", "unxt"]
STORED = Path(__file__).parent / "data" / "composite"


def model(factor=1.0):
    """tests/storage/data/composite has this, so add nothing."""
    x, made = jnp.array(X * factor), sv.Module()
    made.rate = sv.TrainVar(x, transform=sv.positive(0.125), prior=dist.LogNormal(0.0, 2.0))
    made.tied = made.rate
    made.share = sv.TrainVar(x, transform=distrax.Sigmoid(), prior=distrax.Beta(2.0, 3.0))
    made.above = sv.TrainVar(x, transform=dist.biject_to(dist.constraints.greater_than(-1.0)))
    made.voltage = sv.Variable(x * u.mV, batch_axis=0)
    made.length = sv.TrainVar(unxt.Quantity(x, "km"), transform=sv.interval(0, 9))
    made.weights = sv.TrainVar(sparse.BCOO.fromdense(jnp.diag(x), nse=2))
    made.sums = sv.Variable({"total": x, "count": np.int32(factor)})
    made.fixed = sv.freeze(sv.TrainVar(x))
    made.tau = 20.0 * u.ms
    made.optimizer = sv.Optimizer(made, optax.adam, learning_rate=0.1)
    return made


def assert_same(actual, expected):
    ours, theirs = (sv.variables(made) for made in (actual, expected))
    assert list(ours) == list(theirs) and actual.tied is actual.rate
    for path in ours:
        assert jax.tree.structure(ours[path].value) == jax.tree.structure(theirs[path].value)
        assert ours[path].batch_axis == theirs[path].batch_axis
        for a, b in zip(*(jax.tree.leaves(v[path].value) for v in (ours, theirs)), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-6)
    np.testing.assert_allclose(sv.log_prior(actual), sv.log_prior(expected), rtol=1e-6)
    assert actual.tau == expected.tau and not actual.fixed.trainable


@pytest.mark.parametrize(
    ("save", "name"), [(sv.save, "run"), (sv.save_safetensors, "a.safetensors")]
)
def test_checkpoints(save, name, tmp_path):
    saved = model()
    save(tmp_path / name, saved)
    for target in (model(1.5), sv.eval_shape(model)):
        sv.restore(tmp_path / name, target)
        assert target.rate.raw.tobytes() == saved.rate.raw.tobytes()
        assert target.weights.value.todense().tolist() == np.diag(X).tolist()
    arrays = sv.load_arrays(tmp_path / name)
    assert arrays["rate"].tolist() == saved.rate.raw.tolist()
    assert {"voltage", "weights.data", "weights.indices", "sums.count"} <= arrays.keys()
    sv.restore(tmp_path / name, target := model(1.5))
    assert_same(target, saved)


@pytest.mark.parametrize("options", [{}, {"format": "yaml", "combine": True}])
def test_model_files(options, tmp_path):
    sv.save_model(tmp_path / "model", model(), **options)
    with pytest.raises(sv.CheckpointError, match="not loaded by default"):
        sv.load_model(tmp_path / "model")
    loaded = sv.load_model(tmp_path / "model", allow=ALLOW)
    assert_same(loaded, model())
    loaded.optimizer.minimize(lambda: -sv.log_prior(loaded))


def test_our_transforms_and_sparse_matrices_load_by_default(tmp_path):
    made = model()
    sv.save_model(tmp_path / "model", [sv.TrainVar(2.0, transform=sv.positive(1.0)), made.weights])
    bounded, weights = sv.load_model(tmp_path / "model")
    assert bounded.transform == sv.positive(1.0) and (weights @ X).tolist() == (X * X).tolist()


@pytest.mark.parametrize("again", [copy.deepcopy, lambda made: pickle.loads(pickle.dumps(made))])
def test_copies(again):
    assert_same(again(model()), model())


def test_the_stored_files_open():
    sv.restore(STORED / "checkpoint", target := model(1.5))
    assert_same(target, model())
    # The file has the exact log B(2, 3), which JAX 0.10 computes less precisely.
    (expected := model()).share.prior._log_normalization_constant = np.float32(np.log(1 / 12))
    assert_same(sv.load_model(STORED / "model.yaml", allow=ALLOW), expected)
    rate, sums = pickle.loads((STORED / "variables.pickle").read_bytes())
    assert (rate.transform, rate.trainable, rate.raw.item()) == (sv.interval(0, 1), False, 0)
    assert (sums["total"].tolist(), sums["count"]) == (X.tolist(), 1)


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (lambda: sv.Variable(1.0 * u.mV), lambda: sv.Variable(1.0 * u.volt)),
        (lambda: sv.Variable(1.0 * u.mV), lambda: sv.Variable(1.0)),
        (lambda: sv.Variable(1.0), lambda: sv.Variable(1.0 * u.mV)),
        (lambda: sv.TrainVar(1.0, transform=sv.positive()), lambda: sv.TrainVar(1.0)),
        (
            lambda: sv.TrainVar(1.0, transform=sv.positive()),
            lambda: sv.TrainVar(1.0, transform=sv.interval(0, 2)),
        ),
        (
            lambda: sv.TrainVar(1.0, transform=distrax.ScalarAffine(0.0, 2.0)),
            lambda: sv.TrainVar(1.0, transform=distrax.ScalarAffine(0.0, 3.0)),
        ),
        (lambda: sv.Variable(sparse.eye(2, 2)), lambda: sv.Variable(sparse.eye(2, 3))),
    ],
)
def test_numbers_with_another_meaning_are_refused(saved, target, tmp_path):
    sv.save(tmp_path / "run", {"v": saved()})
    for convert in (None, lambda path, array: array.T):
        with pytest.raises(sv.CheckpointError, match="Another unit, transform or structure"):
            sv.restore(tmp_path / "run", {"v": target()}, convert=convert)
    assert sv.restore(sv.load_arrays(tmp_path / "run"), {"v": target()}).restored


@pytest.mark.parametrize("form", [lambda stack: stack, lambda stack: stack.dict_data()])
def test_restoring_from_a_live_model(form):
    source, target = model(), model(1.5)
    del source.length, target.length
    sv.restore(
        form(sv.variables(source, sv.Not("optimizer.*"))), target, only=sv.Not("optimizer.*")
    )
    assert_same(target, source)
    with pytest.raises(sv.CheckpointError, match="Another unit"):
        sv.restore(form(sv.variables([sv.Variable(1.0 * u.mV)])), [sv.Variable(1.0 * u.volt)])


def test_a_variable_that_was_saved_before_it_had_a_transform(tmp_path):
    sv.save(tmp_path / "run", [sv.TrainVar(0.25), sv.TrainVar(-1.0)])
    target = [sv.TrainVar(1.0, transform=sv.positive()) for _ in range(2)]
    with pytest.raises(sv.StateError, match="outside the range"):
        sv.restore(tmp_path / "run", target)
    np.testing.assert_allclose(target, [1, 1], rtol=1e-6)
    sv.restore(tmp_path / "run", target, only="0")
    np.testing.assert_allclose(target, [0.25, 1], rtol=1e-6)


def test_diff_sees_another_unit(tmp_path, capsys):
    for name, unit in {"a": u.mV, "b": u.volt}.items():
        sv.save(tmp_path / name, sv.Variable(1.0 * unit))
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "(unit mV) -> Variable (unit V)" in capsys.readouterr().out
