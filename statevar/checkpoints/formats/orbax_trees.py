"""Reading the checkpoints that other programs wrote with Orbax, from its version 0.4 on."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar.checkpoints.formats import chunks, orbax_io
from statevar.checkpoints.formats.entries import Entry
from statevar.checkpoints.formats.in_memory import MappingSource, is_numbers, leaves, unpacked
from statevar.checkpoints.formats.regions import Region
from statevar.checkpoints.stores.locations import (
    INDEX,
    ORBAX_METADATA,
    SUCCESS,
    UNFINISHED,
    contents,
)
from statevar.checkpoints.stores.objects import read_part
from statevar.core.dtypes import key_type
from statevar.errors import CheckpointError

STEP_METADATA = "_CHECKPOINT_METADATA"
STEP_NAME = re.compile("(?:checkpoint_|step_)?[0-9]+")

#: A msgpack file with the tree, and with those arrays that were "aggregated" into it.
_AGGREGATE = "checkpoint"
_PLACEHOLDER = "PLACEHOLDER://"
_KEY_ITEM = "jax_random_key"


class _Stored(NamedTuple):
    """A leaf that is a Zarr array."""

    name: str
    is_scalar: bool = False


def holds_tree(folder: Path) -> bool:
    return (folder / ORBAX_METADATA).is_file() or _is_aggregate(folder / _AGGREGATE)


def _is_aggregate(file: Path) -> bool:
    """TensorFlow has a text file of that name."""
    return file.is_file() and starts_as_msgpack(read_part(file, 0, 1))


def starts_as_msgpack(start: bytes) -> bool:
    """With a map that is not empty."""
    return b"\x81" <= start[:1] <= b"\x8f" or start[:1] in (b"\xde", b"\xdf")


def steps_of(run: Path) -> dict[int, Path]:
    """The finished steps of a run, as Orbax's `CheckpointManager` and Flax name them."""
    steps = {}
    for name, inside in contents(run, STEP_NAME).items():
        step = run / name
        if inside:
            has_arrays = holds_tree(step) or any(holds_tree(step / item) for item in inside)
            is_step = has_arrays and _is_committed(step, inside)
        else:
            is_step = name.startswith("checkpoint_") and _is_aggregate(step)
        if is_step:
            steps[int(name.rpartition("_")[2])] = step
    return steps


def _is_committed(step: Path, inside: set[str]) -> bool:
    """Where Orbax cannot rename a folder, it writes in place and notes the commit at the end."""
    if UNFINISHED in inside or any(".orbax-checkpoint-tmp" in name for name in inside):
        return False
    if SUCCESS in inside or STEP_METADATA not in inside:
        return True
    try:
        return (
            json.loads((step / STEP_METADATA).read_bytes()).get("commit_timestamp_nsecs", 1)
            is not None
        )
    except ValueError:  # it is being written
        return False


class OrbaxSource(MappingSource):
    """One tree, or the items of a composite checkpoint. Several are each under their name."""

    format = "orbax"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._arrays: dict[str, tuple[orbax_io.Stores, str]] = {}
        with self.reading("its metadata"):
            if holds_tree(path):
                self._add_tree("", path)
            else:
                self._add_items([child for child in sorted(path.iterdir()) if child.is_dir()])

    def _add_items(self, items: list[Path]) -> None:
        trees = list(filter(holds_tree, items))
        for item in items:
            if item in trees:
                self._add_tree(item.name if len(trees) > 1 else "", item)
            elif holds_tree(item / _KEY_ITEM) and item.name not in self.entries:
                self._add_array(
                    item.name, (), _stores(item / _KEY_ITEM, {}), _Stored(_AGGREGATE), {}
                )
                self.extras.add(item.name)
            else:
                self.unread.append(item.name)

    def _add_tree(self, prefix: str, folder: Path) -> None:
        settings = orbax_io.settings(folder) if (folder / ORBAX_METADATA).is_file() else {}
        self.metadata = settings.get("custom_metadata") or self.metadata
        stores, key_impls, names = _stores(folder, settings), _key_impls(folder), set()
        for path, aliases, leaf in leaves(_tree(folder, settings), prefix):
            if isinstance(leaf, _Stored):
                if leaf.name in names:
                    raise CheckpointError(
                        f"Orbax stored several arrays of {folder} under the one name "
                        f"'{leaf.name}', so their values are mixed up. Save it again with no dots "
                        "in its keys."
                    )
                names.add(leaf.name)
                self._add_array(path, aliases, stores, leaf, key_impls)
            elif is_numbers(leaf):
                self.add(path, leaf, aliases)
            else:
                self.unread.append(path)

    def _add_array(
        self,
        path: str,
        aliases: tuple[str, ...],
        stores: orbax_io.Stores,
        leaf: _Stored,
        key_impls: dict[str, str],
    ) -> None:
        store = stores.open(leaf.name)
        shape, dtype = tuple(store.shape), np.dtype(store.dtype.numpy_dtype).name
        key_shape: tuple[int, ...] = ()
        if leaf.name in key_impls:
            key_dtype, key_shape = key_type(key_impls[leaf.name])
            shape, dtype = shape[: -len(key_shape)], str(key_dtype)
        self.entries[path] = Entry(path, shape, dtype, (), aliases, key_shape, weak=leaf.is_scalar)
        self._arrays[path] = stores, leaf.name

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        if path not in self._arrays:
            return super().read_regions(path, regions)
        stores, name = self._arrays[path]
        with self.reading(f"'{path}'"):
            return chunks.read_regions(stores.open(name), regions, self.entries[path].data_dtype)


def _stores(folder: Path, settings: dict[str, Any]) -> orbax_io.Stores:
    is_ocdbt = settings.get("use_ocdbt", (folder / INDEX).is_file())
    return orbax_io.Stores(folder, bool(settings.get("use_zarr3")), INDEX if is_ocdbt else None)


def _tree(folder: Path, settings: dict[str, Any]) -> Any:
    """Nested dicts, with a `_Stored` or the value itself at each leaf."""
    has_aggregate = _is_aggregate(folder / _AGGREGATE)
    aggregate = unpacked(folder / _AGGREGATE) if has_aggregate else None
    if "tree_metadata" not in settings:
        return jax.tree.map(_unless_placeholder, aggregate)
    tree: dict[str, Any] = {}
    for row in settings["tree_metadata"].values():
        keys, about = [str(key["key"]) for key in row["key_metadata"]], row["value_metadata"]
        kind = about["value_type"]
        if kind in ("None", "Dict", "List", "Tuple", "NamedTuple"):  # these are empty
            leaf = None
        elif about["skip_deserialize"]:
            leaf = _aggregated(aggregate, keys)
        else:
            leaf = "text" if kind == "string" else _Stored(".".join(keys), kind == "scalar")
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = leaf
    return tree


def _unless_placeholder(leaf: object) -> object:
    is_placeholder = isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER)
    return _Stored(str(leaf).removeprefix(_PLACEHOLDER)) if is_placeholder else leaf


def _aggregated(node: Any, keys: list[str]) -> Any:
    if node is None:
        raise ValueError(f"'{'.'.join(keys)}' is in the file {_AGGREGATE}, which is missing")
    for key in keys:
        node = node[key] if isinstance(node, dict) else node[int(key)]
    return node


def _key_impls(folder: Path) -> dict[str, str]:
    """Orbax lists typed keys as `uint32`, and notes their implementation on the side."""
    file = folder / "array_metadatas" / "process_0"
    rows = json.loads(file.read_bytes())["array_metadatas"] if file.is_file() else []
    impls = {}
    for row in rows:
        array = row["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            impls[array["param_name"]] = impl
    return impls
