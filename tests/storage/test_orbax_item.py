"""`OrbaxItem` in the user's own Orbax checkpoints, beside other items."""

import contextlib
import gc
import subprocess
import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import statevar as sv
from tests.storage.checkpoint_helpers import Net, bits, damage


class Version0:
    def __init__(self, folder):
        self.manager = ocp.CheckpointManager(folder)

    def save(self, step, item, data, notes):
        others = {"data": grain.checkpoint.CheckpointSave(data), "notes": ocp.args.JsonSave(notes)}
        self.manager.save(step, args=ocp.args.Composite(state=item, **others))

    def restore(self, step, item, data):
        others = {"data": grain.checkpoint.CheckpointRestore(data), "notes": ocp.args.JsonRestore()}
        return self.manager.restore(step, args=ocp.args.Composite(state=item, **others))

    def close(self):
        self.manager.close()


class Version1:
    def __init__(self, folder):
        context, registry = ocp.v1.Context(), ocp.v1.handlers.local_registry()
        registry.add(ocp.v1.handlers.JsonHandler, checkpointable_name="notes")
        context.checkpointables.registry = registry
        self.checkpointer = ocp.v1.training.Checkpointer(folder, context=context)

    def save(self, step, item, data, notes):
        items = {"state": item, "data": data, "notes": notes}
        self.checkpointer.save_checkpointables_async(step, items, force=True)

    def restore(self, step, item, data):
        items = {"state": item, "data": data, "notes": None}
        return self.checkpointer.load_checkpointables(step, items)

    def close(self):
        self.checkpointer.close()


@pytest.fixture(params=[Version0, Version1])
def opened(request):
    return lambda folder: contextlib.closing(request.param(folder))


def batches():
    rows = np.random.default_rng(0).random((40, 3), np.float32)
    return iter(grain.MapDataset.source(rows).shuffle(seed=1).batch(4).to_iter_dataset())


def train(opened, folder, first, last):
    net, data = Net(first), batches()
    state = {"net": net, "optimizer": sv.Optimizer(net, optax.adam(0.1))}

    @sv.jit
    def step(x):
        noisy = x + net.rng.normal(x.shape)
        state["optimizer"].minimize(lambda: jnp.mean((noisy @ net.encoder["w"] @ net.head) ** 2))

    with opened(folder) as checkpoints:
        if first:
            restored = checkpoints.restore(first, sv.OrbaxItem(state), data)
            assert (restored["state"].report.missing, restored["notes"]) == ([], {"step": first})
        for number in range(first + 1, last + 1):
            step(next(data))
            checkpoints.save(number, sv.OrbaxItem(state), data, {"step": number})
        step(next(data))  # while the last save is being written
    return bits(state)


def test_a_run_resumes_bit_for_bit(tmp_path, opened):
    train(opened, tmp_path / "a", 0, 2)
    assert train(opened, tmp_path / "a", 2, 4) == train(opened, tmp_path / "b", 0, 4)


@pytest.fixture
def saved(tmp_path, opened):
    with opened(tmp_path) as checkpoints:
        checkpoints.save(1, sv.OrbaxItem(Net(1)), batches(), {"any": 1})
    return tmp_path


def test_plain_orbax_and_statevar_read_the_item(saved):
    like = sv.variables(Net(0)).dict_data()
    with ocp.CheckpointManager(saved) as manager:
        by_v0 = manager.restore(1, args=ocp.args.Composite(state=ocp.args.StandardRestore(like)))
    by_v1 = ocp.v1.load_checkpointables(saved / "1", {"state": like})
    for restored in (by_v0, by_v1):
        assert bits(jax.tree.map(sv.Variable, restored["state"])) == bits(Net(1))
    for path in (saved, saved / "1", saved / "1/state"):
        sv.restore(path, target := Net(2))
        assert bits(target) == bits(Net(1))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # those of the other items
def test_matching_and_damage_are_as_for_restore(saved, opened):
    target = {"body": {"w": sv.TrainVar((3, 4))}, "head": sv.TrainVar((4, 5))}
    with opened(saved) as checkpoints:
        with pytest.raises(sv.CheckpointError, match=r"head: stored \(4, 2\)"):
            checkpoints.restore(1, sv.OrbaxItem(target, rename={"encoder": "body"}), batches())
        assert not target["body"]["w"].any()
        item = sv.OrbaxItem(target, rename={"encoder": "body"}, strict=False, skip_mismatched=True)
        checkpoints.restore(1, item, batches())
        assert (item.report.restored, item.report.mismatched) == (["body.w"], ["head"])
    gc.collect()
    with pytest.raises(TypeError, match="no option strcit"):
        sv.OrbaxItem(target, strcit=False)


def test_a_flipped_bit_is_noticed(tmp_path):
    values = np.random.default_rng(0).random(1000, np.float32)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=sv.OrbaxItem(w := sv.Variable(values)))
        manager.wait_until_finished()
        damage(tmp_path, values)
        for restore in (
            lambda: manager.restore(1, args=sv.OrbaxItem(w)),
            lambda: sv.restore(tmp_path, w),
        ):
            with pytest.raises(sv.CheckpointError, match="does not match its checksum"):
                restore()


def test_an_item_that_plain_orbax_wrote(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": jnp.ones(2)}))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.restore(1, args=sv.OrbaxItem(target := {"w": sv.TrainVar(2)}))
    assert target["w"].tolist() == [1, 1]


@pytest.mark.parametrize("is_async", [False, True])
def test_as_the_whole_checkpoint(tmp_path, is_async):
    item = sv.OrbaxItem(Net(1))
    handler = ocp.args.get_registered_handler_cls(item)()
    with (ocp.AsyncCheckpointer if is_async else ocp.Checkpointer)(handler) as checkpointer:
        checkpointer.save(tmp_path / "c", args=item)
    sv.restore(tmp_path / "c", target := Net(2))
    assert bits(target) == bits(Net(1))


def test_a_program_without_statevar_reads_the_item(saved):
    script = """if True:
        import sys, orbax.checkpoint as ocp
        items = ocp.args.Composite(state=ocp.args.StandardRestore())
        print(ocp.CheckpointManager(sys.argv[1]).restore(1, args=items)["state"]["count"])
        print(ocp.v1.load(sys.argv[1] + "/1", checkpointable_name="state")["count"])
    """
    assert subprocess.check_output([sys.executable, "-c", script, saved], text=True) == "1\n1\n"
