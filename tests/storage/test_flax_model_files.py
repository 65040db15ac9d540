"""Model files of wrapped NNX and Linen modules."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import statevar as sv
from tests.storage.flax_examples import X, linen_layers, nnx_layers, stored_model, wrapped_linen

NNX, LINEN = nnx_layers(), linen_layers()
STORED = Path(__file__).with_name("flax_model_v1.yaml")


def round_trip(model, folder, **options):
    sv.save_model(folder / "model.json", model, combine=True)
    return sv.load_model(folder / "model.json", **options)


def assert_computes_alike(loaded, model, inputs):
    """The same program on the same values, which is quicker to show than to compile and run."""
    assert sv.describe(loaded) == sv.describe(model)
    ours, theirs = (sv.make_jaxpr(each)(*inputs) for each in (loaded, model))
    assert [e.primitive for e in ours.eqns] == [e.primitive for e in theirs.eqns]
    assert ours.out_avals == theirs.out_avals
    for path, variable in sv.variables(model).items():
        assert (sv.variables(loaded)[path].value == variable.value).all()


def test_the_examples_cover_what_flax_ships():
    def shipped(package):
        classes = inspect.getmembers(package, inspect.isclass)
        return {name for name, cls in classes if issubclass(cls, package.Module)}

    assert shipped(nnx) - NNX.keys() <= {"Dict", "List", "Module", "RNNCellBase"}
    left = {name for name in shipped(nn) - LINEN.keys() if "Fp8" not in name}
    # SpectralNorm needs a keyword, and SelfAttention is deprecated.
    assert left <= {"Module", "RNNCellBase", "SelfAttention", "SpectralNorm"}


@pytest.mark.parametrize("name", NNX)
def test_each_nnx_layer(name, tmp_path):
    make, inputs = NNX[name]
    model = sv.from_nnx(make())
    loaded = round_trip(model, tmp_path)
    assert_computes_alike(loaded, model, inputs)
    assert type(loaded) is type(model)
    assert len(jax.tree.leaves(sv.to_nnx(loaded))) == len(jax.tree.leaves(sv.to_nnx(model)))


@pytest.mark.parametrize("name", LINEN)
def test_each_linen_layer(name, tmp_path):
    layer, inputs = LINEN[name]
    model = wrapped_linen(layer, inputs)
    assert_computes_alike(round_trip(model, tmp_path), model, inputs)


def outputs(model):
    return [each(X).tolist() for each in (model.of_nnx, model.of_nnx, model.of_linen)]


def test_the_stored_file_computes_what_its_model_did():
    loaded, model = sv.load_model(STORED), stored_model()
    for _ in range(2):
        for ours, theirs in zip(outputs(loaded), outputs(model), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        loaded.eval(), model.eval()


def test_a_fresh_process_loads_them_with_no_constructor(tmp_path):
    model = stored_model()
    model.optimizer = sv.Optimizer(model, optax.adam, nested=True, learning_rate=0.1)
    sv.save_model(tmp_path / "model", model)
    program = """
import json, sys, statevar as sv
assert "flax" not in sys.modules
def constructing(frame, event, _):
    code = frame.f_code
    assert not (event == "call" and code.co_name == "__init__" and "/nn/" in code.co_filename)
sys.setprofile(constructing)
model = sv.load_model(sys.argv[1])
sys.setprofile(None)
from tests.storage.flax_examples import X
assert model.optimizer.nested
print(json.dumps([each(X).tolist() for each in (model.of_nnx, model.of_nnx, model.of_linen)]))
"""
    command = [sys.executable, "-c", program, tmp_path / "model"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=STORED.parents[2])
    assert json.loads(done.stdout) == outputs(model)


class Tied(nnx.Module):
    made = 0

    def __init__(self):
        Tied.made += 1
        self.embed = nnx.Embed(3, 4, rngs=nnx.Rngs(0))
        self.table = self.embed.embedding
        self.extras = nnx.Dict(norm=nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
        self.sharded = nnx.Param(jnp.ones(2), out_sharding=("a",), eager_sharding=False)
        self.seen = nnx.metrics.Average()
        self.act = self.twice

    def twice(self, x):
        return 2 * x

    def train(self):
        super().train()
        self.extras["norm"].eval()


class Configured(nn.Module):
    widths: dict

    @nn.compact
    def __call__(self, x, train=False):
        init = nn.with_partitioning(nn.initializers.ones, (None, "model"))
        return nn.remat(nn.Dense)(self.widths["out"]["last"], kernel_init=init)(x) + train


def test_the_users_own_classes_need_allow(tmp_path):
    model = [sv.from_nnx(Tied()), wrapped_linen(Configured({"out": {"last": 2}}), [X]).eval()]
    made = Tied.made
    with pytest.raises(sv.CheckpointError, match=r"(?s)allow=.*Tied") as refusal:
        round_trip(model, tmp_path)
    assert "flax." not in str(refusal.value)
    tied, configured = sv.load_model(tmp_path / "model.json", allow=[Tied, Configured])
    assert Tied.made == made and tied.table is tied.embed.embedding and tied.act(1) == 2
    assert tied.sharded.axis_names == ("a",) and tied.train().extras["norm"].use_running_average
    np.testing.assert_array_equal(configured(X), model[1](X))
    assert configured.params["CheckpointDense_0"]["kernel"].axis_names == (None, "model")
    assert configured.module == model[1].module


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: sv.from_nnx(nnx.Sequential(lambda x: x)), r"'layers\.0'.*lambda"),
        (lambda: wrapped_linen(nn.remat(nn.Dense)(2), [X]), "made by a transform of Linen's"),
        (lambda: [nnx.Dropout(0.5)], r"'0'.*sv\.from_nnx"),
        (
            lambda: wrapped_linen(nn.Dense(2, bias_init=lambda *a: jnp.ones(2)), [X]),
            r"bias_init'.*lambda",
        ),
    ],
)
def test_what_prevents_saving_is_named(model, message):
    with pytest.raises(sv.CheckpointError, match=message):
        sv.describe(model())


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"$function": "flax.nnx.clone"}, "allow="),
        ({"$class": "flax.nnx.graphlib.threading.Thread"}, "allow="),
        ({"$class": "flax.training.train_state.TrainState"}, "allow="),
        ({"$object": "flax.nnx.Linear"}, r"cannot be written as \$object"),
        ({"$nnx": "flax.nnx.Param", "$data": []}, "not a class of NNX modules"),
        ({"$nnx": "flax.nnx.Linear", "$data": [], "nnx_type": 1}, "cannot set"),
        ({"$linen": "flax.nnx.Linear"}, "not a class of Linen modules"),
        ({"$linen": "flax.linen.Dense", "scope": 1}, "cannot set"),
        ({"$from_linen": 1, "$collections": []}, r"must be a \$linen"),
        ({"$module": "statevar.interop.linen.LinenModule"}, "allow="),
        (
            {"$call": "optax.constant_schedule", "value": {"$class": "flax.nnx.Linear"}},
            "could call a Linear",
        ),
    ],
)
def test_a_file_gains_nothing_else_from_flax(node, message, tmp_path):
    document = {"format": "statevar-model", "version": 1, "weights": True, "model": node}
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(sv.CheckpointError, match=message):
        sv.load_model(tmp_path / "model.json")
