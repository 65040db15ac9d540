"""Strict restores, and the ways out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from tests.storage.checkpoint_helpers import Net, bits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("matching") / "c"
    sv.save(path, Net(1))
    return path


def saved_arrays(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


def test_one_error_lists_every_problem_and_nothing_changes(saved):
    net = Net(2)
    net.encoder["bias"] = net.encoder.pop("b")
    net.head = sv.TrainVar((4, 3))
    net.count = sv.Variable(np.float32(0))
    before = bits(net)
    with pytest.raises(sv.CheckpointError) as raised:
        sv.restore(saved, net)
    assert [line.strip() for line in str(raised.value).splitlines() if line.startswith(" ")] == [
        "encoder.bias (did you mean 'encoder.b'?)",
        "encoder.b",
        "head: stored (4, 2), target (4, 3)",
        "count: stored int32, target float32",
    ]
    assert bits(net) == before


def test_not_strict_reports_instead(saved):
    target = {"head": sv.TrainVar((4, 2)), "new": sv.TrainVar(jnp.ones(2))}
    report = sv.restore(saved, target, strict=False)
    assert (report.restored, report.missing) == (["head"], ["new"])
    assert report.unexpected == ["count", "encoder.b", "encoder.w", "rng"]
    assert bits(target)["head"] == bits(Net(1))["head"]
    assert target["new"].value.tolist() == [1, 1]
    with pytest.raises(sv.CheckpointError, match="Wrong shape"):
        sv.restore(saved, {"head": sv.TrainVar((2, 4))}, strict=False)
    with pytest.warns(UserWarning, match="Nothing was restored"):
        sv.restore(saved, {"model": Net()}, strict=False)


@pytest.mark.parametrize(
    ("only", "paths"),
    [
        ("encoder.*", ["encoder.b", "encoder.w"]),
        (sv.TrainVar, ["encoder.b", "encoder.w", "head"]),
        (lambda path, variable: variable.ndim == 2, ["encoder.w", "head"]),
        (("head", sv.RandomState), ["head", "rng"]),
    ],
)
def test_only(saved, only, paths):
    net = Net(2)
    report = sv.restore(saved, net, only=only)
    assert (report.restored, report.missing, report.unexpected) == (paths, [], [])
    assert bits(net) == bits(Net(2)) | {path: bits(Net(1))[path] for path in paths}


def test_only_stays_strict_within_its_selection(saved):
    net = Net()
    del net.encoder["b"], net.count
    for only in ("encoder.*", sv.TrainVar):
        with pytest.raises(sv.CheckpointError, match=r"Unexpected.*\n  encoder\.b$"):
            sv.restore(saved, net, only=only)
    with pytest.raises(sv.CheckpointError, match="selects no variable"):
        sv.restore(saved, net, only="encoder")


def test_rename(saved):
    net = Net(2)
    net.body = net.encoder
    del net.encoder
    net.body["kernel"] = net.body.pop("w")
    sv.restore(saved, net, rename={"encoder": "body", "encoder.w": "body.kernel"})
    assert bits(net)["body.kernel"] == bits(Net(1))["encoder.w"]
    for rename in ({"": "model"}, lambda path: f"model.{path}"):
        wrapped = {"model": Net(2)}
        sv.restore(saved, wrapped, rename=rename)
        assert bits(wrapped["model"]) == bits(Net(1))
    inner = Net(2).encoder
    sv.restore(saved, inner, rename={"encoder.": ""}, strict=False)
    assert bits(inner) == bits(Net(1).encoder)
    only_head = {"head": sv.TrainVar((4, 2))}
    assert not sv.restore(saved, only_head, rename=lambda p: p if p == "head" else None).unexpected


def test_rename_can_swap(tmp_path):
    target = {"a": sv.Variable(1), "b": sv.Variable(1)}
    path = saved_arrays(tmp_path, a=np.float32([1]), b=np.float32([2]))
    sv.restore(path, target, rename={"a": "b", "b": "a"})
    assert (target["a"].item(), target["b"].item()) == (2, 1)


def test_a_rename_that_matches_nothing_is_an_error(saved):
    with pytest.raises(sv.CheckpointError, match=r"'encode' \(did you mean 'encoder'"):
        sv.restore(saved, Net(), rename={"encode": "body"}, strict=False)
    with pytest.raises(sv.CheckpointError, match="changes no stored path"):
        sv.restore(saved, Net(), rename=lambda path: path.replace("old", "new"))


def test_two_entries_for_one_variable_must_agree(tmp_path):
    tied = sv.Variable(2)
    one, two = np.float32([1, 1]), np.float32([1, 2])
    with pytest.raises(sv.CheckpointError, match="'a' and 'b' differ"):
        sv.restore(saved_arrays(tmp_path, a=one, b=two), {"a": tied, "b": tied})
    with pytest.raises(sv.CheckpointError, match="'a' and 'b' differ"):
        sv.restore(tmp_path / "a.npz", {"a": tied}, rename={"b": "a"})
    assert tied.value.tolist() == [0, 0]
    sv.restore(saved_arrays(tmp_path, a=two, b=two), {"a": tied, "b": tied})
    assert tied.value.tolist() == [1, 2]


def test_only_the_batch_axis_may_differ(tmp_path):
    sv.save(tmp_path / "c", sv.Variable(jnp.ones((2, 5))))
    state = sv.Variable((2, 1), batch_axis=1)
    sv.restore(tmp_path / "c", state)
    assert state.shape == (2, 5)
    for other in (sv.Variable((2, 1), batch_axis=0), sv.Variable((2,), batch_axis=0)):
        with pytest.raises(sv.CheckpointError, match="Wrong shape"):
            sv.restore(tmp_path / "c", other)


def test_64_bit_values_are_not_narrowed_silently(tmp_path):
    with jax.enable_x64():
        sv.save(tmp_path / "c", sv.Variable(np.float64(0.1)))
    target = sv.Variable(np.float32(0))
    with pytest.raises(sv.CheckpointError, match="stored float64, target float32"):
        sv.restore(tmp_path / "c", target)
    sv.restore(tmp_path / "c", target, cast=True)
    assert target.value == np.float32(0.1)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.float32([0.1, np.inf, np.nan]), jnp.bfloat16),
        (np.array([1.5, -3], jnp.bfloat16), jnp.float8_e4m3fn),
        (np.array([7, -8], jnp.int4), jnp.float32),
        (np.int32([127, -128]), jnp.int8),
        (np.float32([2.7, -2.7]), jnp.int32),
        (np.array([True, False]), jnp.uint8),
    ],
)
def test_cast_is_astype(tmp_path, stored, dtype):
    sv.save(tmp_path / "c", sv.Variable(stored))
    target = sv.Variable(stored.shape, dtype)
    sv.restore(tmp_path / "c", target, cast=True)
    assert bits(target) == bits(sv.Variable(jnp.asarray(stored).astype(dtype)))


@pytest.mark.parametrize(
    ("stored", "dtype", "message"),
    [
        (np.int64(2**31), jnp.int32, "outside"),
        (np.int32(-1), jnp.uint32, "outside"),
        (np.float32(np.nan), jnp.int32, "outside"),
        (np.float32(1e6), jnp.float16, "outside"),
        (np.float32(1e6), jnp.float8_e4m3fn, "outside"),
        (np.float32(100), jnp.float4_e2m1fn, "outside"),
        (np.complex64(1j), jnp.float32, "Wrong dtype"),
    ],
)
def test_cast_refuses_to_lose_a_value(tmp_path, stored, dtype, message):
    target = {"a": sv.Variable(()), "b": sv.Variable(np.zeros((), dtype))}
    with pytest.raises(sv.CheckpointError, match=message):
        sv.restore(saved_arrays(tmp_path, a=1.0, b=stored), target, cast=True)
    assert target["a"].value == 0


def test_the_error_says_how_to_take_one_part_of_a_checkpoint(tmp_path):
    model = {"a": sv.TrainVar(1.0), "b": sv.TrainVar(2.0)}
    sv.save(tmp_path / "both", {"model": model, "other": sv.Variable(0.0)})
    with pytest.raises(sv.CheckpointError, match=r"\{'model': target\} and only='model\.\*'"):
        sv.restore(tmp_path / "both", model)
    assert len(sv.restore(tmp_path / "both", {"model": model}, only="model.*").restored) == 2
