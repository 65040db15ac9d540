"""Files that other tools wrote, and that they must be able to read."""

import json
import pickle
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx
from flax.training.train_state import TrainState

import statevar as sv
from statevar.checkpoints.formats.sources import open_source
from tests.storage.checkpoint_helpers import Net, abstract, bits, damage, names_in


def orbax_save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def linear():
    return {"kernel": sv.TrainVar((3, 2)), "bias": sv.TrainVar(2)}


def test_flax_nnx(tmp_path):
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    orbax_save(tmp_path / "c", nnx.state(model))
    stream = {"key": sv.RandomState(0), "count": sv.Variable((), jnp.uint32)}
    target = {"layers": [linear(), {"rngs": stream}]}
    sv.restore(tmp_path / "c", target)
    np.testing.assert_array_equal(target["layers"][0]["kernel"], model.layers[0].kernel[...])
    assert stream["key"].value == model.layers[1].rngs.key[...]
    assert open_source(tmp_path / "c").entries["layers.1.rngs.key"].dtype == "key<fry>"


def test_a_linen_train_state(tmp_path):
    params = nn.Dense(2).init(jax.random.key(0), jnp.ones(3))["params"]
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1)).replace(step=7)
    orbax_save(tmp_path / "c", state)
    target = linear() | {"step": sv.Variable((), jnp.int32)}
    report = sv.restore(tmp_path / "c", target, rename={"params": ""}, strict=False)
    np.testing.assert_array_equal(target["kernel"], params["kernel"])
    assert target["step"].value == 7
    assert "opt_state.0.mu.kernel" in report.unexpected


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}])
def test_other_orbax_layouts(tmp_path, options):
    tree = {"w": np.arange(6.0).reshape(2, 3), "name": "text", "none": None, "on": np.array(True)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "c", tree)
    arrays = sv.load_arrays(tmp_path / "c")
    assert {k: v.tolist() for k, v in arrays.items()} == {"on": True, "w": tree["w"].tolist()}


def test_a_lost_orbax_chunk_is_not_read_as_zeros(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(tmp_path / "c", {"w": np.ones(3)})
    (tmp_path / "c/w/0").unlink()
    with pytest.raises(sv.CheckpointError, match="'w' cannot be read"):
        sv.load_arrays(tmp_path / "c")


@pytest.mark.parametrize("prefix", [None, "step"])
def test_the_run_of_an_orbax_checkpoint_manager(tmp_path, prefix):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step in (9, 10):
            items = {name: ocp.args.StandardSave({"w": np.float32([step])}) for name in "ab"}
            manager.save(step, args=ocp.args.Composite(**items))
    target = {name: {"w": sv.Variable(1)} for name in "ab"}
    assert sv.restore(tmp_path / "run", target).step == 10
    assert target["b"]["w"].item() == 10
    assert sv.load_arrays(tmp_path / ("run/step_9/a" if prefix else "run/9/a"))["w"] == 9
    with pytest.warns(UserWarning, match="are Orbax's.*sv.restore"):
        assert sv.Checkpointer(tmp_path / "run", target).restore() is None


def test_names_that_collided_in_orbax_are_refused(tmp_path):
    orbax_save(tmp_path / "c", {"a.b": np.ones(2), "a": {"b": np.zeros(2)}})
    with pytest.raises(sv.CheckpointError, match=r"under the one name 'a\.b'"):
        sv.load_arrays(tmp_path / "c")


def test_safetensors_round_trip(tmp_path):
    net = Net(1)
    state = {"net": net, "tied": net.head, "empty": sv.Variable((0, 2))}
    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bool_, jnp.int8):
        state[dtype.__name__] = sv.Variable(np.arange(6).reshape(2, 3).astype(dtype))
    sv.save_safetensors(tmp_path / "m.safetensors", state)
    target = abstract(sv.variables(state))
    sv.restore(tmp_path / "m.safetensors", target)
    assert bits(target) == bits(state)
    sv.restore(tmp_path / "m.safetensors", {"net": (other := Net(2))}, only="net.*")
    assert bits(other) == bits(net)
    with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("net.encoder.w"), net.encoder["w"])


def test_save_safetensors_replaces_only_its_own(tmp_path):
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    sv.save_safetensors(ours, Net(1))
    with pytest.raises(sv.CheckpointError, match="already exists"):
        sv.save_safetensors(ours, Net(2))
    sv.save_safetensors(ours, Net(2), overwrite=True)
    assert sv.load_arrays(ours)["count"] == 2
    safetensors.numpy.save_file({"w": np.ones(2)}, theirs)
    with pytest.raises(sv.CheckpointError, match="only what it wrote"):
        sv.save_safetensors(theirs, Net(), overwrite=True)
    with pytest.raises(sv.CheckpointError, match=r"cannot hold 'q' \(int4\)"):
        sv.save_safetensors(tmp_path / "q", {"q": sv.Variable((2,), jnp.int4)})
    assert names_in(tmp_path) == [ours.name, theirs.name]


def test_sharded_safetensors_in_a_download_cache(tmp_path):
    arrays = {"kernel": np.float32([[1, 2], [3, 4], [5, 6]]), "bias": np.float32([7, 8])}
    homes = {name: f"model-{i}.safetensors" for i, name in enumerate(arrays)}
    for name, home in homes.items():
        safetensors.numpy.save_file({name: arrays[name]}, tmp_path / home)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/1f3a").write_text(json.dumps({"weight_map": homes}))
    (index := tmp_path / "model.safetensors.index.json").symlink_to(tmp_path / "blobs/1f3a")
    for path in (index, tmp_path):
        sv.restore(path, target := linear())
        assert bits(target) == bits({name: sv.Variable(a) for name, a in arrays.items()})
    (tmp_path / homes["bias"]).unlink()
    with pytest.raises(sv.CheckpointError, match=homes["bias"]):
        sv.load_arrays(index)
    index.write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))
    with pytest.raises(sv.CheckpointError, match="outside its folder"):
        sv.load_arrays(index)


def test_bad_safetensors(tmp_path):
    good = safetensors.numpy.save({"w": np.ones(100, np.float32)})
    for data in (
        good[:-1],
        good[:20],
        b"",
        b"\xff" * 8 + good[8:],
        good.replace(b"[100]", b"[999]"),
    ):
        (tmp_path / "m.safetensors").write_bytes(data)
        with pytest.raises(sv.CheckpointError, match="damaged"):
            sv.load_arrays(tmp_path / "m.safetensors")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    kernel = np.asfortranarray(np.arange(6).reshape(3, 2).astype(">f4"))
    key = np.asarray(jax.random.PRNGKey(5))
    save(tmp_path / "a.npz", kernel=kernel, bias=np.float32([1, 2]), rng=key)
    target = linear() | {"rng": sv.RandomState(0)}
    sv.restore(tmp_path / "a.npz", target)
    np.testing.assert_array_equal(target["kernel"], kernel)
    assert target["rng"].value == jax.random.key(5)


def test_a_damaged_npz(tmp_path):
    values = np.arange(10_000.0)
    np.savez(tmp_path / "a.npz", w=values)
    damage(tmp_path, values)
    with pytest.raises(sv.CheckpointError, match=r"'w' cannot be read.*CRC"):
        sv.load_arrays(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("w.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(sv.CheckpointError, match="more than is stored"):
        sv.load_arrays(tmp_path / "a.npz")


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "a.npz", w=np.array([Marker()], object))
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(Marker()))
    with zipfile.ZipFile(tmp_path / "c.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Marker()))
    for name in names_in(tmp_path):
        with pytest.raises(sv.CheckpointError, match="never unpickles"):
            sv.load_arrays(tmp_path / name)
    with pytest.raises(sv.CheckpointError, match="stored object"):
        sv.restore(tmp_path / "a.npz", {"w": sv.Variable(1)}, cast=True)
    assert not (tmp_path / "unpickled").exists()
