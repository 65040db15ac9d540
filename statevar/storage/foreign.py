"""Reading what other tools wrote: Orbax checkpoints and `.npz` files. Nothing is unpickled."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

from statevar.errors import CheckpointError
from statevar.graph.paths import ROOT_PATH, join, labels
from statevar.storage import chunks, orbax_io
from statevar.storage.entries import Entry, Region, Source, cut


class OrbaxSource(Source):
    """One tree, or the items of a composite checkpoint, each under its name."""

    format = "orbax"

    def __init__(self, path: Path, items: dict[str, Path]) -> None:
        super().__init__(path)
        self._arrays: dict[str, tuple[orbax_io.Stores, str]] = {}
        with self.reading("its metadata"):
            for prefix, folder in items.items():
                self._add(prefix, folder)

    def _add(self, prefix: str, folder: Path) -> None:
        settings = orbax_io.settings(folder)
        self.metadata = settings.get("custom_metadata") or self.metadata
        is_ocdbt = settings.get("use_ocdbt", (folder / "manifest.ocdbt").exists())
        stores = orbax_io.Stores(folder, bool(settings.get("use_zarr3")), is_ocdbt)
        leaves = list(_leaves(orbax_io.leaf_metadata(folder), prefix))
        counts = collections.Counter(leaf.name for _, _, leaf in leaves)
        key_impls = _key_impls(folder)
        for path, aliases, leaf in leaves:
            if counts[leaf.name] > 1:
                raise CheckpointError(
                    f"Orbax stored several arrays of {folder} under the one name '{leaf.name}', so "
                    "their values are mixed up. Save it again with no dots in its keys."
                )
            shape, dtype, key_shape = tuple(leaf.shape), np.dtype(leaf.dtype).name, ()
            if leaf.name in key_impls:
                key = jax.eval_shape(lambda: jax.random.key(0, impl=key_impls[leaf.name]))  # noqa: B023
                key_shape = jax.eval_shape(jax.random.key_data, key).shape
                shape, dtype = shape[: -len(key_shape)], str(key.dtype)
            weak = type(leaf).__name__ == "ScalarMetadata"
            self.entries[path] = Entry(path, shape, dtype, (), aliases, key_shape, weak)
            self._arrays[path] = stores, leaf.name

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        stores, name = self._arrays[path]
        with self.reading(f"'{path}'"):
            return chunks.read_regions(stores.open(name), regions, self.entries[path].data_dtype)


def _leaves(node: Any, path: str) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """The path, other paths and description of each array. Strings and Nones are no arrays."""
    if isinstance(node, dict) and list(node) == ["value"] and _is_array(node["value"]) and path:
        yield path, (join(path, "value"),), node["value"]  # how Flax NNX stores a variable
    elif isinstance(node, dict | list | tuple):
        children = node if isinstance(node, dict) else dict(enumerate(node))
        for label, child in zip(labels(list(children)), children.values(), strict=True):
            yield from _leaves(child, join(path, label))
    elif _is_array(node):
        yield path or ROOT_PATH, (), node


def _is_array(node: Any) -> bool:
    return getattr(node, "dtype", None) is not None


def _key_impls(folder: Path) -> dict[str, str]:
    """Orbax lists typed keys as `uint32`, and notes their implementation on the side."""
    file = folder / "array_metadatas" / "process_0"
    rows = json.loads(file.read_bytes())["array_metadatas"] if file.exists() else []
    notes = {
        r["array_metadata"]["param_name"]: r["array_metadata"].get("ext_metadata") for r in rows
    }
    return {
        name: n["random_key_impl"] for name, n in notes.items() if "random_key_impl" in (n or ())
    }


class NpzSource(Source):
    format = "npz"
    has_checksums = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened("its index") as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                if name == member.filename:
                    raise CheckpointError(
                        f"{path} is a zip file but no .npz: it holds {name}. statevar never "
                        "unpickles, so convert a PyTorch file to .safetensors first."
                    )
                with archive.open(member) as file:
                    is_old = npy.read_magic(file) == (1, 0)
                    read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                    shape, _, dtype = read(file)
                if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                    raise self.damaged([f"'{name}' claims the shape {shape}, more than is stored"])
                self.entries[name] = Entry(name, shape, dtype.name)

    @contextlib.contextmanager
    def _opened(self, what: str) -> Iterator[zipfile.ZipFile]:
        with self.reading(what), self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
            yield archive

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        entry = self.entries[path]
        if not entry.is_numeric:
            raise CheckpointError(
                f"'{path}' in {self.path} holds {entry.dtype}, not numbers. statevar never "
                "unpickles, and .npz cannot hold dtypes such as bfloat16: use .safetensors."
            )
        with self._opened(f"'{path}'") as archive, archive.open(f"{path}.npy") as file:
            array = npy.read_array(file, allow_pickle=False)
            file.read(1)  # zipfile checks the checksum on reaching the end
        return cut(array.astype(entry.data_dtype, copy=False), regions)

    def _check(self, path: str) -> None:
        with self._opened(f"'{path}'") as archive, archive.open(f"{path}.npy") as file:
            while file.read(1 << 20):
                pass
