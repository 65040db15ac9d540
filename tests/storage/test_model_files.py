import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import statevar as sv
from statevar.model_files import save_load as model_files
from tests.storage.model_examples import (
    ALLOW,
    Box,
    Gamma,
    GaussianProcess,
    Network,
    Plain,
    Softplus,
    assert_same,
    everything,
)

KEPT = Path(__file__).parent / "model_files_v1"
FORMATS = pytest.mark.parametrize("format", ["json", "yaml"])

CONTINUE = """
import sys, statevar as sv
model = sv.load_model(sys.argv[1], allow=["tests.storage.model_examples"])
sv.save(sys.argv[2], {"model": model, "trace": sv.Variable(model.run(20))})
"""

# Dies with everything written, between the two renames of a swap, or just after the swap.
KILLED = """
import os, pathlib, sys, statevar as sv
from statevar.checkpoints.stores import folders
path, moment = pathlib.Path(sys.argv[1]), sys.argv[2]
rename, commit = pathlib.Path.rename, folders._commit
def die(*_):
    os.kill(os.getpid(), 9)
def commit_and_die(new, target):
    if target == path and moment == "before":
        die()
    commit(new, target)
    if target == path:
        die()
folders._commit = commit_and_die
if moment == "between":
    folders._exchange = lambda a, b: False
    pathlib.Path.rename = lambda a, b: die() if b == path else rename(a, b)
sv.save_model(path, {"n": 2, "v": sv.Variable(2.0)}, overwrite=True)
"""


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_spiking_network_continues_bit_for_bit_in_a_fresh_process(tmp_path):
    network = Network()
    network.run(20)
    sv.save_model(tmp_path / "net", network, format="yaml")
    command = [sys.executable, "-c", CONTINUE, tmp_path / "net", tmp_path / "after"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    trace, after = network.run(20), sv.load_arrays(tmp_path / "after")
    assert network.members["spikes"].total.sum() > 0
    assert after.pop("trace").tobytes() == trace.tobytes()
    assert after["model.time"] == 20
    for path, v in sv.variables({"model": network}).items():
        value = jax.random.key_data(v.value) if isinstance(v, sv.RandomState) else v.value
        assert after[path].tobytes() == value.tobytes(), path


def test_a_gaussian_process_goes_on_training(tmp_path):
    process = GaussianProcess()
    process.fit()
    sv.save_model(tmp_path / "gp", process)
    loaded = sv.load_model(tmp_path / "gp", allow=[Softplus, Gamma])
    assert loaded.params[0].transform is loaded.params[2].transform
    loaded.fit()
    assert (loaded.optimizer.step, process.optimizer.step) == (2, 1)
    process.fit()
    assert_same(process, loaded)


@FORMATS
@pytest.mark.parametrize("combine", [False, True])
def test_every_kind_of_node_comes_back(tmp_path, format, combine):
    model, here = everything(), os.getcwd()
    sv.save_model(tmp_path / "m", model, format=format, combine=combine)
    assert_same(model, sv.load_model(tmp_path / "m", allow=ALLOW))
    assert_same(model, everything())
    assert os.getcwd() == here
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize("name", ["folder_json", "folder_yaml", "combined.json", "combined.yaml"])
def test_version_1_files_still_load(name):
    assert_same(everything(), sv.load_model(KEPT / name, allow=ALLOW))


def test_a_version_1_structure_still_loads():
    with pytest.warns(UserWarning, match="zeros"):
        loaded = sv.load_model(KEPT / "structure.json", allow=ALLOW)
    assert_same(everything().numbers, loaded.numbers)
    assert loaded.v.tolist() == [[0, 0, 0], [0, 0, 0]]


@FORMATS
def test_other_readers_see_what_describe_gives(tmp_path, format):
    model = everything()
    sv.save_model(tmp_path / "m", model, format=format)
    read = json.loads if format == "json" else yaml.safe_load
    found = read((tmp_path / "m" / f"model.{format}").read_text("utf-8"))
    assert json.dumps(found) == json.dumps(sv.describe(model), allow_nan=False)


def test_a_changed_setting_changes_one_line(tmp_path):
    network = Network()
    sv.save_model(tmp_path / "a", network)
    network.dt, network.time = 0.25, 3.0
    sv.save_model(tmp_path / "b", network)
    a, b = ((tmp_path / name / "model.json").read_text().splitlines() for name in "ab")
    assert [y.strip() for x, y in zip(a, b, strict=True) if x != y] == ['"dt": 0.25,']


def test_the_weights_are_an_ordinary_checkpoint(tmp_path):
    network, fresh = Network(), Network()
    network.time = 7.0
    sv.save_model(tmp_path / "m", network)
    sv.restore(tmp_path / "m" / "weights", fresh)
    assert fresh.time == 7


@pytest.mark.parametrize("combine", [False, True])
def test_without_weights_variables_are_zeros_and_plain_arrays_stay(tmp_path, combine):
    model = Box(w=sv.TrainVar(np.ones(3)), mask=np.arange(100), hidden=Plain(v=sv.Variable(2.0)))
    sv.save_model(tmp_path / "m", model, weights=False, combine=combine)
    with pytest.warns(UserWarning, match="weights=False.*zeros"):
        loaded = sv.load_model(tmp_path / "m", allow=[Plain])
    assert loaded.w.tolist() == [0, 0, 0]
    assert loaded.hidden.v == 0
    assert_same(model.mask, loaded.mask)
    sv.jit(lambda: loaded.w.update(loaded.w + 1))()
    assert loaded.w.tolist() == [1, 1, 1]


def test_a_container_may_hold_arrays_and_numbers_beside_its_variables(tmp_path):
    layers = [Box(w=sv.Variable(float(i))) for i in range(12)]
    model = {"layers": layers, "epoch": 3, "mean": np.arange(100.0), "key": jax.random.key(1)}
    sv.save_model(tmp_path / "m", model)
    assert_same(model, sv.load_model(tmp_path / "m"))
    assert sv.load_arrays(tmp_path / "m" / "weights")["layers.10.w"] == 10


def test_variables_that_no_path_reaches_are_stored_too(tmp_path):
    model = Plain(
        v=sv.Variable(2.0), rng=sv.RandomState(4), keys=jax.random.split(jax.random.key(0), 70)
    )
    sv.save_model(tmp_path / "m", model)
    assert_same(model, sv.load_model(tmp_path / "m", allow=[Plain]))


def test_an_abstract_model_has_a_structure_but_no_weights(tmp_path):
    model = sv.eval_shape(lambda: Box(w=sv.TrainVar((2, 3))))
    assert sv.describe(model) == sv.describe(Box(w=sv.TrainVar((2, 3))))
    with pytest.raises(sv.CheckpointError, match=r"'w'.*weights=False"):
        sv.save_model(tmp_path / "m", model)
    sv.save_model(tmp_path / "m", model, weights=False)


def test_combine_refuses_a_large_model(tmp_path):
    with pytest.raises(sv.CheckpointError, match=r"1,000,001 values.*at most 1,000,000"):
        sv.save_model(tmp_path / "m", Box(w=sv.Variable((1_000_001,))), combine=True)
    assert not os.listdir(tmp_path)
    sv.save_model(tmp_path / "m", sv.Variable((1_000_000,), jnp.int8), combine=True)
    assert sv.load_model(tmp_path / "m").shape == (1_000_000,)


def test_64_bit_variables_are_never_narrowed(tmp_path):
    with jax.enable_x64(True):
        sv.save_model(tmp_path / "m", Box(v=sv.Variable(np.float64(0.1))))
        assert sv.load_model(tmp_path / "m").v.item() == 0.1
    with pytest.raises(sv.CheckpointError, match=r"model\.v.*jax_enable_x64"):
        sv.load_model(tmp_path / "m")


@pytest.mark.parametrize("combine", [False, True])
def test_a_sharded_model_loads_whole(tmp_path, combine):
    model = Box(w=sv.Variable(np.arange(16.0), axis_names=["rows"]))
    sv.shard(model, jax.sharding.Mesh(jax.devices(), ("x",)), {"rows": "x"})
    model.plain = jnp.outer(model.w.value, model.w.value)
    assert not model.w.sharding.is_fully_replicated and not model.plain.is_fully_replicated
    sv.save_model(tmp_path / "m", model, combine=combine)
    assert_same(model, sv.load_model(tmp_path / "m"))


@pytest.mark.parametrize("combine", [False, True])
def test_overwriting_is_asked_for(tmp_path, combine):
    path = tmp_path / "m"
    sv.save_model(path, Box(v=sv.Variable(1.0)), combine=combine)
    with pytest.raises(sv.CheckpointError, match="overwrite=True"):
        sv.save_model(path, Box())
    sv.save_model(path, Box(v=sv.Variable(2.0)), format="yaml", combine=not combine, overwrite=True)
    assert sv.load_model(path).v == 2


@pytest.mark.parametrize("foreign", ["notes.txt", "weights/notes.txt", "model.json"])
def test_overwriting_spares_what_statevar_did_not_write(tmp_path, foreign):
    path = Path(shutil.copytree(KEPT / "folder_json", tmp_path / "m"))
    (path / foreign).write_text("{}")
    before = files(tmp_path)
    for target in (path, path / foreign):
        with pytest.raises(sv.CheckpointError, match="deletes only what it wrote"):
            sv.save_model(target, Box(), overwrite=True)
    assert files(tmp_path) == before


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    shutil.copytree(KEPT / "folder_json", tmp_path / "m")
    before = files(tmp_path)

    def full_disk(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(model_files, "write_values", full_disk)
    with pytest.raises(sv.CheckpointError, match="No space"):
        sv.save_model(tmp_path / "m", Box(v=sv.Variable(1.0)), overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("moment", ["before", "between", "after"])
def test_a_kill_leaves_the_old_model_or_the_new(tmp_path, moment):
    path = tmp_path / "m"
    sv.save_model(path, {"n": 1, "v": sv.Variable(1.0)})
    killed = subprocess.run([sys.executable, "-c", KILLED, path, moment], check=False)
    assert killed.returncode == -9
    loaded = sv.load_model(path)
    assert loaded["n"] == loaded["v"] == (2 if moment == "after" else 1)
    sv.save_model(path, {"n": 3}, overwrite=True)
    assert (sv.load_model(path), os.listdir(tmp_path)) == ({"n": 3}, ["m"])


def test_a_save_during_a_load_is_noticed(tmp_path, monkeypatch):
    sv.save_model(tmp_path / "m", Box(n=1, v=sv.Variable(1.0)))
    read = model_files._read

    def read_then_replace(file):
        document = read(file)
        sv.save_model(tmp_path / "m", Box(n=2, v=sv.Variable(2.0)), overwrite=True)
        return document

    monkeypatch.setattr(model_files, "_read", read_then_replace)
    with pytest.raises(sv.CheckpointError, match="replaced while"):
        sv.load_model(tmp_path / "m")


def test_wrong_paths_and_arguments_are_explained(tmp_path):
    with pytest.raises(sv.CheckpointError, match="does not exist"):
        sv.load_model(tmp_path / "nothing")
    with pytest.raises(sv.CheckpointError, match=r"sv\.restore"):
        sv.load_model(KEPT / "folder_json" / "weights")
    shutil.copy(KEPT / "folder_json" / "model.json", tmp_path)
    with pytest.raises(sv.CheckpointError, match="whole folder"):
        sv.load_model(tmp_path / "model.json", allow=ALLOW)
    with pytest.raises(ValueError, match="'json' or 'yaml'"):
        sv.save_model(tmp_path / "m", Box(), format="xml")
    with pytest.raises(ValueError, match="does not suit"):
        sv.save_model(tmp_path / "m.json", Box(), format="yaml", combine=True)
    with pytest.raises(sv.TraceError, match="inside a transform"):
        sv.jit(lambda: sv.save_model(tmp_path / "m", Box()))()


def test_a_loaded_model_is_watched_like_any_other(tmp_path):
    sv.save_model(tmp_path / "m", Box(a=sv.Variable(1.0), b=sv.Variable(2.0), k=2), combine=True)
    model = sv.load_model(tmp_path / "m")
    scaled = sv.jit(lambda: model.a * model.k)
    assert scaled() == 2
    model.k = 5
    assert scaled() == 5
    with pytest.raises(sv.ShapeError, match="'a'"):
        model.a = jnp.ones(2)


def test_the_weights_of_linked_modules_grow_linearly(tmp_path):
    layers = [Box(v=sv.Variable(1.0)) for _ in range(100)]
    for before, layer in itertools.pairwise(layers):
        layer.source = before
    sv.save_model(tmp_path / "m", layers)
    assert sum(map(len, files(tmp_path / "m" / "weights").values())) < 300 * len(layers)


def test_links_may_chain_through_thousands_of_modules(tmp_path):
    layers = [Box() for _ in range(3000)]
    for i, layer in enumerate(layers):
        layer.next = layers[(i + 1) % len(layers)]
    sv.save_model(tmp_path / "m", layers, combine=True)
    loaded = sv.load_model(tmp_path / "m")
    assert all(a.next is b for a, b in zip(loaded, loaded[1:] + loaded[:1], strict=True))
    with pytest.raises(sv.CheckpointError, match="keep them in a list"):
        sv.describe(layers[0])
