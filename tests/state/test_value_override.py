"""A subclass may compute `.value` from what it stores. The library then deals in what is stored."""

import copy
import pathlib
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import statevar as sv

#: Written by version 0.1.0, which stored what `.value` gave.
RELEASED = pathlib.Path(__file__).parents[1] / "storage" / "data" / "value_override"


class Positive(sv.TrainVar):
    def __init__(self, x):
        super().__init__(jnp.log(x))

    @property
    def value(self):
        return jnp.exp(sv.TrainVar.value.fget(self))

    @value.setter
    def value(self, x):
        sv.TrainVar.value.fset(self, jnp.log(x))


class Kernel(sv.Module):
    def __init__(self, scale):
        self.scale = Positive(scale)

    def __call__(self):
        return self.scale * 1


def test_an_optimizer_steps_what_is_stored():
    kernel = Kernel(2.0)
    sv.Optimizer(kernel, optax.sgd(0.1)).update(sv.grad(kernel, wrt=kernel)())
    assert_allclose(kernel(), np.exp(np.log(2) - 0.1 * 2), rtol=1e-6)


def restored(path):
    kernel = Kernel(5.0)
    sv.restore(path, kernel)
    return kernel


def assigned(values):
    kernel = Kernel(5.0)
    sv.variables(kernel).assign(values)
    return kernel


TWINS = {
    "checkpoint": lambda k, path: sv.save(path, k) or restored(path),
    "safetensors": lambda k, path: (
        sv.save_safetensors(f"{path}.safetensors", k) or restored(f"{path}.safetensors")
    ),
    "model file": lambda k, path: (
        sv.save_model(path, k) or sv.load_model(path, allow=[Kernel, Positive])
    ),
    "text": lambda k, path: (
        sv.save_model(f"{path}.yaml", k, combine=True)
        or sv.load_model(f"{path}.yaml", allow=[Kernel, Positive])
    ),
    "pickle": lambda k, _: pickle.loads(pickle.dumps(k)),
    "deepcopy": lambda k, _: copy.deepcopy(k),
    "stack": lambda k, _: assigned(sv.variables(k)),
    "dict_data": lambda k, _: assigned(sv.variables(k).dict_data()),
    "to_nnx": lambda k, _: sv.to_nnx(k),
    "released checkpoint": lambda *_: restored(RELEASED / "checkpoint"),
    "released model file": lambda *_: sv.load_model(
        RELEASED / "model.yaml",
        allow={f"tests.core.test_value_override.{c.__name__}": c for c in (Kernel, Positive)},
    ),
}


@pytest.mark.parametrize("way", TWINS)
def test_a_copy_has_the_same_value(way, tmp_path):
    assert_allclose(TWINS[way](Kernel(2.0), tmp_path / "stored")(), 2, rtol=1e-6)


def test_a_checkpoint_keeps_what_the_value_cannot_show(tmp_path):
    kernel = Kernel(1.0)
    sv.variables(kernel).assign([-200.0])
    sv.save(tmp_path / "c", kernel)
    assert sv.variables(restored(tmp_path / "c")).list_data() == [-200]


def test_other_tools_get_the_value(tmp_path):
    sv.save_safetensors(tmp_path / "k.safetensors", Kernel(2.0))
    assert_allclose(sv.load_arrays(tmp_path / "k.safetensors")["scale"], 2, rtol=1e-6)


def test_a_flax_layer_computes_with_the_value():
    layer = sv.from_nnx(nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)))
    layer.kernel = Positive(jnp.full((1, 1), 2.0))
    assert_allclose(sv.jit(layer)(jnp.ones(1)), 2, rtol=1e-6)
