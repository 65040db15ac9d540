"""What the checkpoint tests share."""

import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import statevar as sv


class Net(sv.Module):
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.encoder = {"w": sv.TrainVar(rng.normal(size=(3, 4))), "b": sv.TrainVar(rng.random(4))}
        self.head = sv.TrainVar(rng.normal(size=(4, 2)))
        self.count = sv.Variable(np.int32(seed))
        self.rng = sv.RandomState(seed)


def filled(value, large=False):
    """State that shows which save it came from. A large array is not packed."""
    state = {"small": sv.Variable(jnp.full(5, value, jnp.float32))}
    return state | ({"large": sv.Variable(jnp.full(100_000, value, jnp.float32))} if large else {})


def stored_value(path):
    """The one number that a checkpoint of `filled` holds."""
    (value,) = np.unique(np.concatenate(list(sv.load_arrays(path).values())))
    return value


def bits(target):
    """Everything about the values of a target, comparable with `==` even if there are NaNs."""
    found = {}
    for path, value in sv.variables(target).dict_data().items():
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(value) if is_key else value
        found[path] = value.shape, str(value.dtype), np.asarray(data).tobytes()
    return found


def abstract(target):
    return {path: sv.Variable(jax.ShapeDtypeStruct(v.shape, v.dtype)) for path, v in target.items()}


def files_of(folder):
    found = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def names_in(folder):
    return sorted(child.name for child in folder.iterdir())


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x10
    file.write_bytes(data)


def damage(folder, values):
    """Flip a bit in the stored copy of `values`."""
    needle = np.asarray(values).tobytes()
    holders = [(name, data) for name, data in files_of(folder).items() if needle in data]
    assert holders
    for name, data in holders:
        flip(folder / name, data.index(needle) + len(needle) // 2)


def edit_manifest(folder, change):
    """Change the manifest and give it a valid checksum, as the format specifies."""
    data = json.loads((folder / "statevar.json").read_bytes())
    del data["crc32"]
    change(data)
    body = json.dumps(data).encode()[1:]
    (folder / "statevar.json").write_bytes(b'{"crc32": %d,\n' % zlib.crc32(body) + body)
