"""What holds in every store. Each module that imports these gives them a `store` fixture."""

import concurrent.futures
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import statevar as sv
from statevar.checkpoints.formats import manifest
from statevar.cli import main
from tests.storage.checkpoint_helpers import Net, bits, files_of, filled, stored_value


class Folder:
    def __init__(self, root, uses_attempts):
        self.root, self.uses_attempts = root, uses_attempts
        self.refuses_rivals = not uses_attempts

    def path(self, name):
        return str(self.root / name)

    def names(self, prefix):
        return list(files_of(self.root / prefix))

    def read(self, name):
        return (self.root / name).read_bytes()

    def write(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).unlink() if data is None else (self.root / name).write_bytes(data)


def downloaded(store, name, to):
    for inner in store.names(name):
        (to / inner).parent.mkdir(parents=True, exist_ok=True)
        (to / inner).write_bytes(store.read(f"{name}/{inner}"))
    return to


def attempts(store, prefix):
    return {part for name in store.names(prefix) for part in name.split("/") if part[:4] == "new-"}


def test_save_overwrite_and_restore(store):
    path, target = store.path("c"), Net(0)
    sv.save(path, Net(1))
    with pytest.raises(sv.CheckpointError, match="already exists"):
        sv.save(path, Net(2))
    sv.save(path, Net(3), overwrite=True)
    sv.restore(path, target)
    assert bits(target) == bits(Net(3))
    assert len(attempts(store, "c")) == store.uses_attempts
    with pytest.raises(sv.CheckpointError, match="does not exist"):
        sv.restore(store.path("absent"), target)


def test_a_copy_of_the_files_opens_in_orbax_and_in_statevar(store, tmp_path):
    for value in (1, 2):
        sv.save(store.path("c"), filled(value, large=True), pack=False, overwrite=True)
    downloaded(store, "c", tmp_path / "copy")
    np.testing.assert_array_equal(ocp.StandardCheckpointer().restore(tmp_path / "copy")["large"], 2)
    assert stored_value(tmp_path / "copy") == 2
    sv.save(tmp_path / "copy", filled(3), overwrite=True)


def test_orbax_restores_a_run_with_no_packs_by_name(store, tmp_path):
    # These are all the narrow dtypes that Orbax can hold.
    narrow = ["int2", "int4", "float4_e2m1fn", "float8_e3m4", "float8_e8m0fnu", "float8_e5m2fnuz"]
    narrow += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2"]
    arrays = {name: jnp.asarray(np.float32([1, 1.5, -1]).astype(name)) for name in narrow}
    arrays |= {"w": jnp.ones((300, 300)), "key": jax.random.key(3, impl="rbg")}
    state = {name: sv.Variable(array) for name, array in arrays.items()}
    with sv.Checkpointer(store.path("run"), state, pack=False, keep=1) as run:
        run.save(1), run.save(2), run.save(2)
    assert run.restore() == 2 and len(attempts(store, "run")) == store.uses_attempts
    folder = downloaded(store, "run", tmp_path / "copy")
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, arrays) | {"key": arrays["key"]}
    options = ocp.CheckpointManagerOptions(step_prefix="step")
    with ocp.CheckpointManager(folder, options=options) as manager:
        assert manager.all_steps() == [2]
        by_manager = manager.restore(2, args=ocp.args.StandardRestore(like))
    for restored in (by_manager, ocp.StandardCheckpointer().restore(folder / "step_2", like)):
        assert bits(jax.tree.map(sv.Variable, restored)) == bits(state)
    assert sv.load_arrays(folder / "step_2/default").keys() == arrays.keys()


def test_other_files_are_never_deleted(store):
    sv.save(store.path("c"), filled(1))
    for folder in ("c", "photos"):
        store.write(f"{folder}/notes.txt", b"mine")
        with pytest.raises(sv.CheckpointError, match="deletes only what it wrote"):
            sv.save(store.path(folder), filled(2), overwrite=True)
        assert store.read(f"{folder}/notes.txt") == b"mine"


def test_a_failed_save_leaves_the_old_one(store, monkeypatch):
    sv.save(store.path("c"), filled(1))
    before = store.names("c")
    monkeypatch.setattr(manifest, "encode", None)
    with pytest.raises(sv.CheckpointError):
        sv.save(store.path("c"), filled(2), overwrite=True)
    assert (stored_value(store.path("c")), store.names("c")) == (1, before)


def run_steps(store, steps, **options):
    state = filled(0, large=True)
    with sv.Checkpointer(store.path("run"), state, **options) as run:
        run.restore()
        for step in steps:
            for variable in state.values():
                variable[...] = step
            run.save(step, {"loss": abs(step - 2)})
    return run


def test_pruning(store):
    assert run_steps(store, [1, 2, 3, 4, 4], keep=1, best=("loss", "min")).steps == [2, 4]
    assert {name.split("/")[0] for name in store.names("run")} == {"step_2", "step_4"}
    assert stored_value(store.path("run")) == 4


@pytest.mark.parametrize("harm", ["flipped", "cut", "lost", "manifest", "no manifest"])
def test_a_run_goes_back_from_a_damaged_step(store, harm, capsys):
    run_steps(store, [1, 2])
    files = json.loads(store.read("run/step_2/statevar.json"))["files"]
    name = "run/step_2/" + ("statevar.json" if "manifest" in harm else max(files, key=files.get))
    data = bytearray(store.read(name))
    data[len(data) // 2] ^= 0x10
    changed = {"cut": data[:100], "lost": None, "no manifest": None}.get(harm, data)
    store.write(name, changed and bytes(changed))
    assert main(["verify", store.path("run")]) == 1
    assert "DAMAGED" in capsys.readouterr().out
    with pytest.warns(sv.StateWarning, match="Restored step 1"):
        assert run_steps(store, [2, 3]).steps == [1, 2, 3]
    assert main(["verify", store.path("run")]) == 0
    assert store.names("run/set_aside/1/step_2")


def test_a_step_that_is_set_aside_stays_whole(store):
    run = run_steps(store, [1, 2])
    run.restore(1), run.save(2), run.wait()
    assert [stored_value(store.path(p)) for p in ("run", "run/set_aside/1/step_2")] == [1, 2]


@pytest.mark.parametrize("overwrite", [True, False])
def test_writers_to_one_path(store, overwrite):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        saves = [
            pool.submit(sv.save, store.path("c"), filled(i), overwrite=overwrite) for i in range(3)
        ]
    winners = [i for i, save in enumerate(saves) if save.exception() is None]
    assert all("already exists" in str(save.exception()) for save in saves if save.exception())
    assert stored_value(store.path("c")) in winners
    if overwrite or store.refuses_rivals:
        assert len(winners) == (3 if overwrite else 1)


def test_a_reader_of_a_live_run(store):
    run_steps(store, [1])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer, seen = pool.submit(run_steps, store, range(2, 12), keep=2), []
        while not writer.done():
            seen.append(stored_value(store.path("run")))
            assert main(["verify", store.path("run")]) == 0
    assert seen == sorted(seen) and writer.result().steps == [10, 11]


@pytest.mark.parametrize(
    ("name", "options"), [("m", {}), ("m", {"format": "yaml"}), ("m.yaml", {"combine": True})]
)
def test_model_files(store, name, options):
    for seed in (1, 2):
        model = Net(seed)
        model.table = np.full(100, seed)
        sv.save_model(store.path(name), model, overwrite=True, **options)
    loaded = sv.load_model(store.path(name))
    assert (bits(loaded), loaded.table[0]) == (bits(Net(2)), 2)
    with pytest.raises(sv.CheckpointError, match="already exists"):
        sv.save_model(store.path(name), model, **options)


def test_other_tools_files_and_the_command_line(store, tmp_path, capsys):
    for value in (1, 2):
        sv.save_safetensors(store.path("hub/model.safetensors"), filled(value), overwrite=True)
    np.savez(tmp_path / "a.npz", small=np.full(5, 2, np.float32))
    store.write("a.npz", (tmp_path / "a.npz").read_bytes())
    assert main(["diff", store.path("hub"), store.path("a.npz")]) == 0
    assert main(["show", store.path("hub")]) == main(["stats", store.path("hub")]) == 0
    assert "small" in capsys.readouterr().out
