"""Reading the checkpoints that other programs wrote with Orbax."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from statevar.checkpoints.formats import chunks, orbax_io
from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.formats.regions import Region
from statevar.core.dtypes import key_type
from statevar.errors import CheckpointError
from statevar.graph.paths import ROOT_PATH, join, labels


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
            shape, dtype = tuple(leaf.shape), np.dtype(leaf.dtype).name
            key_shape: tuple[int, ...] = ()
            if leaf.name in key_impls:
                key_dtype, key_shape = key_type(key_impls[leaf.name])
                shape, dtype = shape[: -len(key_shape)], str(key_dtype)
            weak = type(leaf).__name__ == "ScalarMetadata"
            self.entries[path] = Entry(path, shape, dtype, (), aliases, key_shape, weak=weak)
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
    impls = {}
    for row in rows:
        array = row["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            impls[array["param_name"]] = impl
    return impls
