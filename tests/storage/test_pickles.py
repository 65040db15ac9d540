"""Pickles that a release wrote open whole, and so do those written now."""

import io
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import statevar as sv
from tests.storage import pickle_examples as examples
from tests.storage.pickle_examples import KERNEL, X

STORED = sorted(Path(__file__).parent.glob("pickles_v*"))


@pytest.fixture(params=[*STORED, None], ids=lambda folder: folder.name if folder else "fresh")
def load(request):
    def load(make):
        if request.param is None:
            return pickle.loads(pickle.dumps(make()))
        return pickle.loads((request.param / f"{make.__name__}.pickle").read_bytes())

    return load


def test_the_stored_pickles_are_found():
    assert {"pickles_v1", "pickles_v2", "pickles_v3"} <= {folder.name for folder in STORED}


def test_variables(load):
    found = load(examples.variables)
    voltage = found["subclass"]
    assert type(voltage) is examples.Voltage and voltage.tolist() == X.tolist()
    assert (voltage.batch_axis, voltage.axis_names) == (0, ("batch", "cell"))
    assert (voltage.unit, voltage.ready_to_trace) == ("mV", False)
    assert repr(found["trained"]) == "TrainVar(bfloat16[2], [1.5 2.5])"
    assert repr(found["parameter"]) == "Parameter(int8[], 3)"
    assert repr(found["abstract"]) == "Variable(float32[2, 3], abstract)"


def test_streams(load):
    for stream, impl in zip(load(examples.streams), ["threefry2x32", "rbg"], strict=True):
        _, fresh = jax.random.split(jax.random.key(7, impl=impl))
        assert stream.uniform() == jax.random.uniform(fresh)


def test_views(load):
    origin, row, moving, window = load(examples.views)
    assert moving.tolist() == [3, 5]
    row.value = 0
    moving += 10
    assert origin.tolist() == [[11, 12], [3, 5]] and window.tolist() == [[12, 11], [5, 3]]
    assert type(window) is examples.Window and window.label == "swapped"


def test_containers(load):
    gains, listed, named, by_path, by_id = load(examples.containers)
    a, b = gains
    assert (type(gains), gains.label, a.item(), b.item()) == (examples.Gains, "gains", 1, 2)
    assert listed == sv.var_list([b]) and named == sv.var_dict(z=a, a=b)
    assert list(named) == ["z", "a"] and list(by_path) == ["a"] and by_path["a"] is a
    assert list(by_id) == [id(b)]


def test_module(load):
    root = load(examples.module)
    assert root.lines[1].parent is root and root.tied is root.lines[0].w
    assert not root.lines[1].training
    assert root.method(X[0]) == root.wrapped(X[0]) == root.wrapped(X[0]) == 5
    assert [line.calls.item() for line in root.lines] == [1, 2]


def test_optimizer(load):
    line = load(examples.optimizer)
    sv.jit(line.optimizer.update)({"w": jnp.ones(2)})
    assert line.w.tolist() == [1 - 0.5 - 0.75, 2 - 0.5 - 0.75] and line.optimizer.step == 2


def test_transforms(load):
    found, x = load(examples.transforms), jnp.array([1.0, 2.0])
    for name in ("grad", "jacfwd", "jacrev", "hessian", "jit", "remat", "vmap"):
        np.testing.assert_allclose(found[name](x), getattr(jax, name)(examples.cube)(x))
    assert found["value_and_grad"](x)[0] == 9 and found["vector_grad"](x).tolist() == [3, 12]
    assert "integer_pow" in str(found["make_jaxpr"](x)) and found["decorated"] is examples.doubled
    assert found["decorator"](jnp.sum)(X).tolist() == [4, 7]
    assert found["with options"](x)["w"].tolist() == [1, 2]
    assert found["pure"]({"calls": 0, "w": x}, x)[1] == 5
    assert found["shard_map"].recipe[:2] == (sv.shard_map, examples.cube)


def test_public_names(load):
    found = load(examples.public_names)
    assert found.pop("partial").func is sv.save
    assert found == {name: getattr(sv, name) for name in found} and len(found) >= 61


def test_flax_wrappers(load):
    for layer in (load(examples.from_nnx), load(examples.from_linen)):
        np.testing.assert_allclose(sv.jit(layer)(X), X @ KERNEL)
        assert len(sv.variables(layer, sv.TrainVar)) == 1
    line, outer = load(examples.to_nnx)
    assert nnx.jit(lambda module: module(X[0]))(line) == 5 and line.calls[...] == 1
    assert type(sv.from_nnx(outer).line) is examples.Line and outer.line.w[1] == 2


def test_reports(load):
    summary, table, statistics, plot = load(examples.reports)
    assert (summary.total_params, summary.rows[0].type) == (3, "Line")
    assert table.text() == repr(summary) and "Trainable params: 2" in repr(summary)
    assert [row["mean"] for row in statistics.rows] == [0, 1.5]
    assert "(Line)" in plot.source


def test_storage(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report, checkpointer = load(examples.storage)
    assert (report.restored, report.metadata) == (["calls", "w"], {"note": 1})
    checkpointer.directory = tmp_path / checkpointer.directory
    assert [checkpointer.save(step) for step in (4, 5, 10, 15)] == [False, True, True, True]
    assert checkpointer.steps == [10, 15]


def test_errors(load):
    bases = [sv.CheckpointError, IndexError, sv.MathError, sv.TraceError, sv.StaleReadWarning]
    for error, base in zip(load(examples.errors), bases, strict=True):
        assert isinstance(error, base) and error.args == (type(error).__name__,)


def assert_in_own_terms(own, stack):
    assert not own.target.training and stack["scale"] is own.target.scale
    for target in (own, stack):
        np.testing.assert_allclose(target.dict_data()["scale"], 0.5, rtol=1e-6)


@pytest.mark.parametrize("load", [*STORED[2:], None], indirect=True)  # from version 3 on
def test_own_terms(load):
    assert_in_own_terms(*load(examples.own_terms))


def test_own_terms_in_a_stored_model_file():
    stored = Path(__file__).with_name("own_terms_v1.yaml")
    assert_in_own_terms(*sv.load_model(stored, allow=[examples.Slotted]))


def _named(stored):
    """The module and the name of all that a pickle refers to."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(stored)).load()
    return named


@pytest.mark.parametrize("make", examples.KINDS, ids=lambda make: make.__name__)
def test_new_pickles_name_public_names_only(make):
    named = _named(pickle.dumps(make()))
    ours = {(module, name) for module, name in named if module.startswith("statevar")}
    public = [getattr(sv, name) for name in sv.__all__ if name != "BATCH_AXIS"]
    assert ours and ours <= {(item.__module__, item.__name__) for item in public}
    if make in (examples.streams, examples.module):
        assert not [module for module, _ in named if module.startswith("jax")]


def test_the_newest_stored_pickles_name_what_is_written_now():
    """So whoever moves a public name must list its old module in `_compat.py`, and store anew."""
    fresh = pickle.dumps(examples.public_names(), protocol=4)
    assert _named(fresh) == _named((STORED[-1] / "public_names.pickle").read_bytes())


def test_a_pickle_of_a_newer_version_is_refused():
    make, (version, *parts), _ = sv.Variable(1.0).__reduce__()
    with pytest.raises(pickle.UnpicklingError, match="Upgrade statevar"):
        make(version + 1, *parts)
