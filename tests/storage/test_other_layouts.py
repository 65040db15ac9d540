"""Weights as other tools lay them out, and folders in which older weights could win."""

import io
import json
import pickle
import shutil
import tracemalloc
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import yaml
from flax import serialization
from numpy.testing import assert_array_equal

import statevar as sv
from statevar.checkpoints.formats import safetensors_io
from statevar.cli import main
from tests.storage.checkpoint_helpers import filled, stored_value

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_convert(tmp_path):
    safetensors.numpy.save_file(
        {"fc.weight": WEIGHT, "fc.bias": WEIGHT[0]}, file := tmp_path / "m.safetensors"
    )
    target = {"kernel": sv.TrainVar((3, 2)), "bias": sv.TrainVar((3,))}
    rename, seen = {"fc.weight": "kernel", "fc": ""}, []
    with pytest.raises(
        sv.CheckpointError, match=r"bias: stored \(1, 3\).*\n.*kernel: stored \(1, 2, 3\)"
    ):
        sv.restore(file, target, rename=rename, convert=lambda path, array: array[None])
    with pytest.raises(TypeError, match="gave None"):
        sv.restore(file, target, rename=rename, convert=lambda path, array: None)
    sv.restore(
        file, target, rename=rename, convert=lambda path, array: seen.append(path) or array.T
    )
    assert_array_equal(target["kernel"], WEIGHT.T)
    assert seen == ["bias", "kernel"]


def test_a_mapping_as_the_source():
    fused, target = (
        WEIGHT.copy(),
        {"q": sv.TrainVar((3,)), "more": {"k": sv.TrainVar((3,)), "rng": sv.RandomState(0)}},
    )
    with pytest.raises(sv.CheckpointError, match=r"Missing.*\n  more.k"):
        sv.restore({"q": fused[0]}, target)
    sv.restore(
        source={"q": fused[0], "more": {"k": jnp.asarray(fused[1])}, "more.rng": jax.random.key(1)},
        target=target,
    )
    fused[:] = -1
    assert_array_equal([target["q"], target["more"]["k"]], WEIGHT)
    assert target["more"]["rng"].value == jax.random.key(1)


def test_integers_of_64_bits():
    count = sv.Variable((), jnp.int32)
    sv.restore({"value": np.int64(7)}, count)
    with pytest.raises(sv.CheckpointError, match="outside"):
        sv.restore({"value": np.int64(1 << 40)}, count)
    assert count == 7


def test_flax_msgpack(tmp_path):
    for step in (9, 10):
        tree = {"params": {"w": jnp.full(2, step, jnp.bfloat16)}, "step": step, "name": "net"}
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(tree))
    target = {"params": {"w": sv.TrainVar((2,), jnp.bfloat16)}, "step": sv.Variable((), jnp.int32)}
    assert sv.restore(tmp_path, target).step == target["step"] == target["params"]["w"][0] == 10


@pytest.mark.parametrize("has_metadata", [True, False])
def test_older_orbax_with_aggregated_arrays(tmp_path, has_metadata):
    """Such a step has no `_CHECKPOINT_METADATA`, and Orbax 0.4 wrote no `_METADATA` either."""
    item = tmp_path / "7" / "default"
    ocp.PyTreeCheckpointer(use_ocdbt=False).save(item, {"a": WEIGHT, "c": {"d": WEIGHT}})
    (item / "_CHECKPOINT_METADATA").unlink()
    shutil.rmtree(item / "c.d")
    (item / "checkpoint").write_bytes(
        serialization.to_bytes({"a": "PLACEHOLDER://a", "c": {"d": -WEIGHT}})
    )
    settings = json.loads((item / "_METADATA").read_text())
    settings["tree_metadata"]["('c', 'd')"]["value_metadata"]["skip_deserialize"] = True
    (item / "_METADATA").write_text(json.dumps(settings))
    if not has_metadata:
        (item / "_METADATA").unlink()
    arrays = sv.load_arrays(tmp_path)
    assert_array_equal([arrays["a"], arrays["c.d"]], [WEIGHT, -WEIGHT])


def test_the_items_of_a_managers_step_are_read_or_named(tmp_path, capsys):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            items = {
                "state": ocp.args.PyTreeSave({"w": WEIGHT * step, "note": "text"}),
                "config": ocp.args.JsonSave({}),
            }
            manager.save(
                step,
                args=ocp.args.Composite(
                    rng=ocp.args.JaxRandomKeySave(jax.random.key(step)), **items
                ),
            )
    (tmp_path / "2" / "commit_success.txt").unlink(missing_ok=True)
    (tmp_path / "2" / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    target = {"w": sv.TrainVar((2, 3)), "rng": sv.RandomState(0)}
    assert sv.restore(tmp_path, target).step == 1
    assert target["rng"].value == jax.random.key(1)
    with pytest.warns(sv.StateWarning, match="also holds the key 'rng'"):
        sv.restore(tmp_path, {"w": target["w"]})
    assert main(["verify", str(tmp_path)]) == 0
    assert "no arrays: config, note" in capsys.readouterr().out


def test_ties_in_safetensors(tmp_path):
    safetensors.numpy.save_file(
        {"embed": WEIGHT}, file := tmp_path / "a.safetensors", {"head": "embed"}
    )
    untied = {"embed": sv.TrainVar((2, 3)), "head": sv.TrainVar((2, 3))}
    sv.restore(file, untied)
    assert_array_equal(untied["head"], WEIGHT)
    sv.save_safetensors(file := tmp_path / "b.safetensors", dict.fromkeys(untied, untied["head"]))
    with safetensors.safe_open(file, "numpy") as opened:
        assert (opened.metadata()["format"], opened.metadata()["head"]) == ("pt", "embed")


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "anything")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "data", "words"),
    [
        (".h5", b"\x89HDF\r\n\x1a\n" + bytes(200), "HDF5.*h5py"),
        (".keras", zipped("config.json", "model.weights.h5"), "Keras"),
        (".zip", zipped("a.npy", "notes.txt"), "zip file.*notes.txt.*Unpack"),
        (".pt", zipped("archive/data.pkl"), "pickle.*torch.load"),
        (".pt", pickle.dumps(1, protocol=2), "pickle.*torch.load"),
        (".gguf", b"GGUF\3\0\0\0{" + bytes(200), "GGUF"),
        (".onnx", b"\x08\x08\x12\x07pytorch" + bytes(200), "ONNX"),
        (".safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(8),
)
def test_an_intact_file_of_another_format_is_named(tmp_path, suffix, data, words):
    (tmp_path / "folder").mkdir()
    names = [f"folder/model{suffix}", "no_suffix", "wrong.safetensors", "wrong.npz", "w.msgpack"]
    for name in names:
        (tmp_path / name).write_bytes(data)
    for name in (*names, "folder"):
        with pytest.raises(sv.CheckpointError, match=words) as raised:
            sv.load_arrays(tmp_path / name)
        assert "damaged" not in str(raised.value)


def test_a_file_of_equinox_is_named(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", [jnp.ones(2)])
    with pytest.raises(sv.CheckpointError, match=r"eqx\.tree_deserialise_leaves"):
        sv.load_arrays(tmp_path / "m.eqx")


def test_a_step_of_orbax_that_lacks_its_commit_file(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.float32([step])}))
    (tmp_path / "2/commit_success.txt").unlink()
    assert stored_value(tmp_path) == 1
    with pytest.raises(sv.CheckpointError, match="is unfinished"):
        sv.load_arrays(tmp_path / "2")
    for file in list(tmp_path.rglob("commit_success.txt")):  # as older releases of Orbax wrote it
        file.unlink()
    assert stored_value(tmp_path) == 2


@pytest.mark.parametrize("combine", [False, True])
@pytest.mark.parametrize("length", [0, 2, 100])
def test_model_files_with_any_kind_of_key_and_with_records(tmp_path, combine, length):
    impls = jax.config.meta["jax_default_prng_impl"][2]["enum_values"]
    keys = {impl: jax.random.key(5, impl=impl) for impl in impls}
    inner = [("when", "M8[s]"), ("name", "U3"), ("code", "S2")]
    dtype = np.dtype([("x", ">f4", (2,)), ("on", "?"), ("inner", inner)], align=True)
    records = np.array([([i, 0.5], i % 2, (i, "é", b"\xff")) for i in range(length)], dtype)
    model = {"rngs": jax.tree.map(sv.RandomState, keys), "keys": keys, "records": records}
    sv.save_model(tmp_path / "m", model, combine=combine, format="yaml")
    loaded = sv.load_model(tmp_path / "m")
    for impl, key in keys.items():
        assert loaded["keys"][impl] == loaded["rngs"][impl].value == key
    assert loaded["records"].dtype == dtype
    assert_array_equal(loaded["records"], records)


def test_records_that_hold_objects_are_refused(tmp_path):
    with pytest.raises(sv.CheckpointError, match="it has the dtype"):
        sv.describe([np.zeros(1, [("x", object)])])
    sv.save_model(file := tmp_path / "m.json", [np.zeros(1, [("x", "<i8")])], combine=True)
    file.write_text(file.read_text().replace("<i8", "|O"))
    with pytest.raises(sv.CheckpointError, match="dtype object"):
        sv.load_model(file)


@pytest.mark.parametrize("item", ["[]", "{}", "[[]]", "1"])
def test_a_wide_model_file_takes_memory_in_proportion(tmp_path, item):
    file = tmp_path / "m.yaml"
    header = "format: statevar-model\nversion: 1\nweights: true\n"
    file.write_text(f"{header}model: [{', '.join([item] * 20_000)}]")
    sv.load_model(file)
    tracemalloc.start()
    model = sv.load_model(file)
    size, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert model == [yaml.safe_load(item)] * 20_000
    assert peak < 5 * size


@pytest.mark.parametrize("is_abstract", [False, True])
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_placement_survives(is_abstract, memory):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[-1], memory_kind=memory)
    like = jax.ShapeDtypeStruct(WEIGHT.shape, WEIGHT.dtype, sharding=sharding)
    w = sv.Variable(like if is_abstract else jax.device_put(WEIGHT, sharding))
    sv.restore({"value": WEIGHT}, w)
    assert w.value.sharding == sharding


def test_a_whole_file_beside_an_older_index(tmp_path):
    sv.save_safetensors(tmp_path / "part.safetensors", filled(1))
    (tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"small": "part.safetensors"}}'
    )
    sv.save_safetensors(tmp_path / "model.safetensors", filled(2))
    with pytest.raises(sv.CheckpointError, match="two models"):
        sv.load_arrays(tmp_path)


def test_steps_with_leading_zeros(tmp_path):
    sv.save(tmp_path / "step_5", filled(5)), sv.save(tmp_path / "step_0090", filled(90))
    with sv.Checkpointer(tmp_path, filled(0), keep=1) as run:
        assert run.restore() == stored_value(tmp_path) == 90
        run.save(90), run.save(91)
    assert run.steps == [91]
    sv.save(tmp_path / "step_091", filled(0))
    with pytest.raises(sv.CheckpointError, match="step 91 twice"):
        run.restore()


def test_a_newest_step_that_is_a_dangling_link(tmp_path):
    sv.save(tmp_path / "step_1", filled(1))
    (tmp_path / "step_2").symlink_to(tmp_path / "unmounted")
    for restore in (sv.restore, lambda *args: sv.Checkpointer(*args).restore()):
        with pytest.raises(sv.CheckpointError, match="is a link to"):
            restore(tmp_path, filled(0))


def test_a_wrong_prefix_gives_a_short_error():
    stored = {f"net.{i}.w": 1.0 for i in range(2000)}
    target = {"model": [{"w": sv.Variable(jax.ShapeDtypeStruct((), "f4"))} for _ in stored]}
    with pytest.raises(sv.CheckpointError, match=r"rename=\{'net': 'model'\}") as caught:
        sv.restore(stored, target)
    assert str(caught.value).count("\n") < 100


def test_limits(tmp_path, monkeypatch):
    with open(tmp_path / "statevar.json", "wb") as manifest:
        manifest.truncate(8 << 30)
    with pytest.raises(sv.CheckpointError, match="over 256 MiB"):
        sv.load_arrays(tmp_path)
    sv.save_safetensors(tmp_path / "m.safetensors", filled(1))
    monkeypatch.setattr(safetensors_io, "aligned_array", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(sv.CheckpointError, match="not enough memory"):
        sv.load_arrays(tmp_path / "m.safetensors")
    with pytest.raises(sv.CheckpointError, match="knows the schemes"):
        sv.save("az://container/c", filled(1))


def test_a_steps_folder_that_holds_other_files(tmp_path):
    (tmp_path / "step_5").mkdir(), (tmp_path / "step_5" / "sample.png").touch()
    with (
        pytest.raises(sv.CheckpointError, match="Move it away"),
        sv.Checkpointer(tmp_path, filled(1)) as run,
    ):
        run.save(5)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bias: true", "bias: flase"),
        ("12000", "12,000"),
        ("{$function: jax.nn.relu}", "tanh"),
        ("[3, 4]", "[3, 4O]"),
        ("clip: null", "clip: None"),
        ("clip: null", "clip: 0,5"),
    ],
)
def test_slips_in_a_model_file(tmp_path, old, new):
    model, file = sv.Module(), tmp_path / "m.yaml"
    model.bias, model.steps, model.act, model.sizes, model.axis = (
        True,
        12000,
        jax.nn.relu,
        [3, 4],
        "y",
    )
    model.clip = None
    sv.save_model(file, model, combine=True)
    text = file.read_text()
    assert 'axis: "y"' in text and yaml.safe_load(text) == sv.describe(model) | {"weights": True}
    file.write_text(text.replace(old, new))
    with pytest.raises(sv.CheckpointError, match=r"line \d+.*would be text"):
        sv.load_model(file)
    file.write_text(text.replace("bias: true", 'bias: "auto"').replace('"y"', "x"))
    assert (sv.load_model(file).bias, sv.load_model(file).axis) == ("auto", "x")


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.npz"])
def test_a_file_that_is_replaced_while_it_is_read(name, tmp_path):
    def write(value):
        arrays = dict.fromkeys("ab", np.full(2, value, np.float32))
        new = tmp_path / f"new {name}"
        np.savez(new, **arrays) if name.endswith("npz") else safetensors.numpy.save_file(
            arrays, new
        )
        new.replace(tmp_path / name)

    write(1)
    writes, target = [2], {"a": sv.Variable((2,)), "b": sv.Variable((2,))}
    sv.restore(tmp_path / name, target, convert=lambda _, x: [writes and write(writes.pop()), x][1])
    assert target["a"].tolist() == target["b"].tolist() == [2, 2]


def test_convert_gives_each_path_of_a_tie_its_own_result(tmp_path):
    sv.save(tmp_path / "tied", dict.fromkeys(["embedding", "head"], sv.Variable(np.ones((2, 3)))))
    target = {"embedding": sv.Variable((2, 3)), "head": sv.Variable((3, 2))}
    sv.restore(tmp_path / "tied", target, convert=lambda path, x: 8 * x.T if path == "head" else x)
    assert (target["embedding"].sum(), target["head"].sum()) == (6, 48)


def test_a_mapping_that_would_lose_something_is_refused():
    target = {"a": {"b": sv.Variable((2,))}}
    with pytest.raises(sv.CheckpointError, match="two values"):
        sv.restore({"a.b": np.ones(2, "f4"), "a": {"b": np.zeros(2, "f4")}}, target)
    with pytest.raises(sv.DTypeError, match="masked"):
        sv.restore({"a.b": np.ma.masked_equal(np.ones(2, "f4"), 1)}, target)


def test_flax_steps_that_are_no_integers(tmp_path):
    for name in ("checkpoint_2", "checkpoint_2.5"):
        (tmp_path / name).write_bytes(serialization.to_bytes({"w": np.ones(2)}))
    with pytest.raises(sv.CheckpointError, match="no integer"):
        sv.load_arrays(tmp_path)
