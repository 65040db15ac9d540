"""Whatever saves also restores, bit for bit, and can be overwritten."""

import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import statevar as sv
from statevar.checkpoints import routes
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.stores import folders
from tests.storage.checkpoint_helpers import files_of, filled, names_in

DTYPES = [
    *("bool", "int4", "uint4", "int8", "uint16", "int32", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float4_e2m1fn", "bfloat16", "float16", "float32"),
]
# Around the sizes at which a chunk leaves the index, and an array leaves its pack.
SHAPES = [(), (0,), (8, 0), (1,), (8,), (256,), (768,), (2048,), (2056,), (64, 32), (8, 8200)]
SPECS = [None, (), ("x",), (("x", "y"),), (None, "y"), ("y", "x")]


def contents(rng, shape, dtype):
    kind = rng.choice(["zeros", "constant", "random"])
    least = 0 if dtype.startswith("u") else -6
    numbers = (
        rng.integers(least, 7, shape) if kind == "random" else np.full(shape, kind == "constant")
    )
    return np.asarray(numbers, np.float32).astype(jnp.dtype(dtype))


def placed(rng, array):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    spec = SPECS[rng.integers(len(SPECS))]
    if spec is None or len(spec) > array.ndim or any(n % 8 for n in array.shape[: len(spec)]):
        return jnp.asarray(array)
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def random_variable(layout, values):
    """`layout` draws its kind, shape and dtype, and `values` its contents and sharding."""
    shape, dtype = SHAPES[layout.integers(len(SHAPES))], str(layout.choice(DTYPES))

    def array(dtype):
        return placed(values, contents(values, shape, dtype))

    match layout.choice(["plain", "trained", "dict", "keys", "positive", "sparse"]):
        case "plain":
            return sv.Variable(array(dtype))
        case "trained":
            return sv.TrainVar(array("bfloat16"))
        case "dict":
            return sv.Variable({"a": array(dtype), "b": array("float32")})
        case "keys":
            data = contents(values, (*shape, 2), "uint32")
            return sv.Variable(placed(values, jax.random.wrap_key_data(data)))
        case "positive":
            return sv.TrainVar(abs(array("float32")) + 1, transform=sv.positive())
    count = math.prod(shape)
    parts = placed(values, contents(values, (count,), "float32")), jnp.zeros((count, 1), "int32")
    return sv.Variable(sparse.BCOO(parts, shape=(3,)))


def random_state(seed, values_seed):
    layout, values = np.random.default_rng(seed), np.random.default_rng([seed, values_seed])
    return [random_variable(layout, values) for _ in range(layout.integers(1, 5))]


def stored_bits(state):
    found = []
    for leaf in jax.tree.leaves(sv.variables(state).dict_data()):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(leaf) if is_key else leaf
        found.append((leaf.shape, leaf.dtype, np.asarray(data).tobytes()))
    return found


@pytest.mark.parametrize("store", ["folder", "folder at exit", "no locks"])
@pytest.mark.parametrize("seed", range(24))
def test_whatever_saves_also_restores(tmp_path, monkeypatch, seed, store):
    if store == "no locks":
        monkeypatch.setattr(folders, "fcntl", None)
    monkeypatch.setattr(routes, "is_exiting", lambda: store == "folder at exit")
    target = random_state(seed, 0)
    for values_seed, pack in ((1, True), (2, False)):
        state = random_state(seed, values_seed)
        sv.save(tmp_path / "c", state, overwrite=True, pack=pack)
        sv.restore(tmp_path / "c", target)
        assert stored_bits(target) == stored_bits(state)


def test_released_checkpoints_that_are_smaller_than_their_arrays(tmp_path):
    path = shutil.copytree(Path(__file__).parent / "data/sharded_constants", tmp_path / "c")
    arrays = sv.load_arrays(path)
    assert sum(map(len, files_of(path).values())) < arrays["bias"].nbytes
    assert (arrays["bias"].tolist(), arrays["scale"].tolist()) == ([0] * 768, [1] * 2048)
    sv.save(path, filled(1), overwrite=True)


def test_a_manifest_that_readers_would_refuse_is_not_committed(tmp_path, monkeypatch):
    run = sv.Checkpointer(tmp_path, filled(1), keep=1)
    run.save(1), run.wait()
    monkeypatch.setattr(manifest, "_least_stored_bytes", lambda row, entry: 2**60)
    run.save(2)
    with pytest.raises(sv.CheckpointError, match="could not have been restored"):
        run.wait()
    assert names_in(tmp_path) == ["step_1"]
