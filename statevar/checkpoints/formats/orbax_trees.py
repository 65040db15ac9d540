"""Reading the checkpoints that other programs wrote with Orbax, from its version 0.4 on."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar._util.dtypes import key_type
from statevar.checkpoints import routes
from statevar.checkpoints.formats.entries import Entry
from statevar.checkpoints.formats.in_memory import MappingSource, is_numbers, leaves, unpacked
from statevar.checkpoints.formats.native import CheckpointSource
from statevar.checkpoints.regions import Region
from statevar.checkpoints.routes.interface import KEY_NOTES
from statevar.checkpoints.stores.files import is_file, read_part
from statevar.checkpoints.stores.locations import INDEX, MANIFEST, ORBAX_METADATA
from statevar.errors import CheckpointError
from statevar.graph.paths import join

#: A msgpack file with the tree, and with those arrays that were "aggregated" into it.
_AGGREGATE = "checkpoint"
_PLACEHOLDER = "PLACEHOLDER://"
_KEY_ITEM = "jax_random_key"


class _Stored(NamedTuple):
    """A leaf that is a Zarr array."""

    name: str
    is_scalar: bool = False


def holds_tree(folder: Path) -> bool:
    return (folder / ORBAX_METADATA).is_file() or is_msgpack(folder / _AGGREGATE)


def is_msgpack(file: Path) -> bool:
    """TensorFlow has a text file of that name."""
    return file.is_file() and starts_as_msgpack(read_part(file, 0, 8))


def starts_as_msgpack(start: bytes) -> bool:
    """With a map that is not empty, and has a string as its first key."""
    return bool(re.match(rb"(?s)([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]", start))


def settings_of(folder: Path) -> dict[str, Any]:
    file = folder / ORBAX_METADATA
    return json.loads(file.read_bytes()) if is_file(file) else {}


class OrbaxSource(MappingSource):
    """One tree, or the items of a composite checkpoint. Several are each under their name."""

    format = "orbax"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._readers: dict[str, Callable[[Sequence[Region]], list[np.ndarray]]] = {}
        self._own_items: list[CheckpointSource] = []
        with self.reading("its metadata"):
            if holds_tree(path):
                self._add_tree("", path)
            else:
                self._add_items([child for child in sorted(path.iterdir()) if child.is_dir()])

    def _add_items(self, items: list[Path]) -> None:
        trees = list(filter(holds_tree, items))
        for item in items:
            prefix = item.name if len(trees) > 1 else ""
            if item in trees and is_file(item / MANIFEST):
                self._add_own_item(prefix, CheckpointSource(item))
            elif item in trees:
                self._add_tree(prefix, item)
            elif holds_tree(item / _KEY_ITEM) and item.name not in self.entries:
                self._add_array(
                    item.name, (), _reader(item / _KEY_ITEM, {}), _Stored(_AGGREGATE), {}
                )
                self.extras.add(item.name)
            else:
                self.unread.append(item.name)
        self.has_checksums = 0 < len(self._own_items) == len(trees) and not self.extras

    def _add_own_item(self, prefix: str, item: CheckpointSource) -> None:
        """An `OrbaxItem` has a manifest, with checksums, ties and units."""
        self._own_items.append(item)
        for name, entry in item.entries.items():
            path, aliases = join(prefix, name), tuple(join(prefix, a) for a in entry.aliases)
            self.entries[path] = dataclasses.replace(entry, path=path, aliases=aliases)
            self._readers[path] = functools.partial(item.read_regions, name)

    def _add_tree(self, prefix: str, folder: Path) -> None:
        settings = settings_of(folder)
        self.metadata = settings.get("custom_metadata") or self.metadata
        reader, key_impls, names = _reader(folder, settings), _key_impls(folder), set()
        for path, aliases, leaf in leaves(_tree(folder, settings), prefix):
            if isinstance(leaf, _Stored):
                if leaf.name in names:
                    raise CheckpointError(
                        f"Orbax stored several arrays of {folder} under the one name "
                        f"'{leaf.name}', so their values are mixed up. Save it again with no dots "
                        "in its keys."
                    )
                names.add(leaf.name)
                self._add_array(path, aliases, reader, leaf, key_impls)
            elif is_numbers(leaf):
                self.add(path, leaf, aliases)
            else:
                self.unread.append(path)

    def _add_array(
        self,
        path: str,
        aliases: tuple[str, ...],
        reader: routes.Reader,
        leaf: _Stored,
        key_impls: dict[str, str],
    ) -> None:
        array = reader.find(leaf.name)
        shape, dtype = array.shape, array.dtype.name
        key_shape: tuple[int, ...] = ()
        if leaf.name in key_impls:
            key_dtype, key_shape = key_type(key_impls[leaf.name])
            shape, dtype = shape[: -len(key_shape)], str(key_dtype)
        self.entries[path] = Entry(path, shape, dtype, (), aliases, key_shape, weak=leaf.is_scalar)
        self._readers[path] = functools.partial(reader.read, array)

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        if path not in self._readers:
            return super().read_regions(path, regions)
        with self.reading(f"'{path}'"):
            return self._readers[path](regions)

    def file_problems(self) -> list[str]:
        return [problem for item in self._own_items for problem in item.file_problems()]


def _reader(folder: Path, settings: dict[str, Any]) -> routes.Reader:
    is_ocdbt = settings.get("use_ocdbt", is_file(folder / INDEX))
    return routes.reader_for(folder, is_ocdbt=is_ocdbt, is_zarr3=bool(settings.get("use_zarr3")))


def _tree(folder: Path, settings: dict[str, Any]) -> Any:
    """Nested dicts, with a `_Stored` or the value itself at each leaf."""
    has_aggregate = is_msgpack(folder / _AGGREGATE)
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
    file = folder / KEY_NOTES
    rows = json.loads(file.read_bytes())["array_metadatas"] if file.is_file() else []
    impls = {}
    for row in rows:
        array = row["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            impls[array["param_name"]] = impl
    return impls
