"""Naming the formats that statevar does not read, so that none is taken for a damaged file."""

from __future__ import annotations

import re
from pathlib import Path

from statevar.errors import CheckpointError

SUFFIXES = (".h5", ".hdf5", ".keras", ".gguf", ".onnx", ".pt", ".pth", ".pkl", ".eqx", ".zip")

_THEN = "give sv.restore a dict from paths to its arrays."
# A state dict may be tied or transposed, and safetensors takes neither.
_FROM_PYTORCH = (
    "Convert a state dict of PyTorch's with: weights = torch.load(file, weights_only=True); "
    "safetensors.torch.save_file({name: w.contiguous().clone() for name, w in weights.items()}, "
    "'model.safetensors')."
)

#: How each kind of file starts, and what to say of it.
_BY_START = {
    rb"\x89HDF\r\n\x1a\n": f"an HDF5 file, such as Keras writes. Read it with h5py, and {_THEN}",
    rb"GGUF": f"a GGUF file. Read it with gguf.GGUFReader, and {_THEN}",
    rb"\x80[\x02-\x05]": f"a pickle, and statevar never unpickles. {_FROM_PYTORCH}",
    # The version of the format, and then the field that comes next.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": (
        f"an ONNX model. Read it with onnx.load and onnx.numpy_helper.to_array, and {_THEN}"
    ),
    rb"\x1f\x8b\x08": "a gzip file. Unpack it, and give the path of what it holds.",
}


def refuse_known_format(file: Path, start: bytes) -> None:
    """`start` is the file's first bytes."""
    for pattern, description in _BY_START.items():
        if re.match(pattern, start):
            raise CheckpointError(f"{file} is {description}")
    if start.startswith(b"\x93NUMPY") and file.suffix == ".npy":
        raise CheckpointError(
            f"{file} is one array with no name. Read it with np.load, and {_THEN}"
        )
    if start.startswith(b"\x93NUMPY"):
        raise CheckpointError(
            f"{file} looks like a file of Equinox's, which has arrays but no names. Read it with "
            f"eqx.tree_deserialise_leaves, and {_THEN}"
        )
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is only a pointer of Git LFS. Fetch it with `git lfs pull`.")
    if file.suffix in (".pkl", ".pickle"):  # the oldest protocols have no mark
        raise CheckpointError(f"{file} is a pickle, and statevar never unpickles.")


def other_zip_file(file: Path, members: list[str]) -> CheckpointError:
    """The error for a zip file that is no `.npz`."""
    if any(name.endswith(".pkl") for name in members):
        advice = f"That is a pickle, and statevar never unpickles. {_FROM_PYTORCH}"
    elif any(name.endswith(".h5") for name in members):
        advice = f"Keras writes such files. Load it with keras.saving.load_model, and {_THEN}"
    else:
        advice = "Unpack it, and give the path of the checkpoint in it."
    return CheckpointError(f"{file} is a zip file but no .npz: it holds {members[0]}. {advice}")
