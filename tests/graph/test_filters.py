"""Filters select what they say, or say that they cannot."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import statevar as sv


class Gain(sv.Module):
    def __init__(self):
        self.w, self.mean = sv.TrainVar(1.0), sv.Variable(0.0)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.LoRALinear(3, 3, lora_rank=2, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(3, rngs=rngs)])
        self.drop = nnx.Dropout(0.5, rngs=rngs)


@pytest.mark.parametrize(
    "given",
    [
        nnx.Param,
        nnx.LoRAParam,
        nnx.BatchStat,
        nnx.RngState,
        nnx.Not(nnx.LoRAParam),
        nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)),
        nnx.Any(nnx.BatchStat, nnx.PathContains("lora")),
        nnx.PathContains(0),
        nnx.filterlib.PathIn(("norms", 0, "scale")),
        nnx.WithTag("default"),
        nnx.Everything(),
    ],
    ids=repr,
)
def test_nnx_filters_select_what_they_do_in_flax(given):
    net = Net()
    expected = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(net, given))]
    assert expected
    assert sorted(sv.variables(sv.from_nnx(net), given)) == sorted(expected)


def test_our_classes_and_those_of_flax_mix():
    target = {"own": Gain(), "flax": sv.from_nnx(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))}
    assert list(sv.variables(target, nnx.Param)) == ["flax.bias", "flax.kernel", "own.w"]
    assert list(sv.variables(target, nnx.Not(sv.TrainVar))) == ["own.mean"]
    assert list(sv.variables(target, nnx.Linear)) == ["flax.bias", "flax.kernel"]
    assert list(sv.variables(target, Gain, sv.TrainVar)) == ["own.w"]


def test_not():
    target = {"a": Gain(), "b": Gain()}
    target["tied"] = target["a"].w
    assert list(sv.variables(target, sv.Not(("b.*", sv.TrainVar)))) == ["a.mean"]
    assert list(sv.variables(target, sv.Not("a.*"), sv.TrainVar)) == ["b.w"]
    assert list(sv.variables(target, sv.Not(sv.Not("tied")))) == ["tied"]
    with pytest.raises(TypeError, match="but got list"):
        sv.Not(["a.*"])


def test_not_on_files(tmp_path):
    sv.save(tmp_path / "c", {"a": Gain(), "b": Gain()})
    target = {"a": Gain()}
    assert sv.restore(tmp_path / "c", target, only=sv.Not("b.*")).restored == ["a.mean", "a.w"]
    with pytest.raises(sv.CheckpointError, match=r"b\.mean"):
        sv.restore(tmp_path / "c", target, only=sv.Not(sv.TrainVar))
    table = str(sv.stats(tmp_path / "c", sv.Not(("a.*", sv.TrainVar))))
    assert [path in table for path in ("a.mean", "a.w", "b.mean", "b.w")] == [0, 0, 1, 0]
    with pytest.raises(sv.StateError, match="does not say whether"):
        sv.stats(tmp_path / "c", sv.Not(Gain))


@pytest.mark.parametrize("given", ["a", "*a", sv.Not("a"), ("a", "b.*")])
def test_a_glob_that_is_only_a_prefix_is_pointed_out(given):
    with pytest.warns(sv.StateWarning, match=r"write '\*?a\.\*'"):
        sv.variables({"a": Gain(), "b": Gain()}, given)


def test_a_glob_may_select_nothing():
    assert not sv.variables(Gain(), "*.bias")


def test_a_glob_in_a_filter_of_nnx_is_pointed_out():
    with pytest.warns(sv.StateWarning, match="a string is a tag"):
        sv.variables(Gain(), nnx.Not("w"))


def test_linen_classes():
    net = linen.Sequential([linen.Dense(1)])
    target = [Gain(), sv.from_linen(net, net.init(jax.random.key(0), jnp.ones(1)))]
    assert list(sv.variables(target, linen.Sequential, "*bias")) == ["1.params.layers_0.bias"]
    with pytest.warns(sv.StateWarning, match="inside a Linen module"):
        sv.variables(target, linen.Dense)


@pytest.mark.parametrize("given", [sv.Not("encodr.*"), ("encoder.*", "haed.*")])
def test_a_misspelt_glob_within_a_filter_is_pointed_out(given):
    model = {"encoder": Gain(), "head": Gain()}
    with pytest.warns(sv.StateWarning, match="Did you mean"):
        sv.variables(model, given)
    assert len(sv.variables(model, sv.Not(("decoder.*", "*.bias")))) == 4
