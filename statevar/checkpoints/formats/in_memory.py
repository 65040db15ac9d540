"""Sources whose arrays are all at hand: mappings that users give, and Flax's msgpack files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from statevar._util.dtypes import DTYPES, is_key, plain_numbers
from statevar.cells.convert import refuse_lost_meaning
from statevar.checkpoints.formats.entries import Entry, Source
from statevar.checkpoints.regions import Region, view
from statevar.errors import CheckpointError
from statevar.graph.paths import ROOT_PATH, join, labels
from statevar.state.arraylike import unwrap
from statevar.state.forms import Form
from statevar.state.variable import Variable


class MappingSource(Source):
    format = "mapping"

    def __init__(self, path: Any = "The mapping") -> None:
        super().__init__(path)
        #: Each value as it came, by path.
        self.given: dict[str, Any] = {}
        self._in_memory: dict[str, np.ndarray] = {}

    def add(self, path: str, value: Any, aliases: tuple[str, ...] = ()) -> None:
        value = self.given[path] = unwrap(value)
        refuse_lost_meaning(value, f"'{path}'")
        has_keys = isinstance(value, jax.Array) and is_key(value.dtype)
        array = self._in_memory[path] = np.asarray(plain_numbers(value) if has_keys else value)
        if has_keys:
            key_shape = array.shape[value.ndim :]
            self.entries[path] = Entry(path, value.shape, str(value.dtype), (), aliases, key_shape)
        else:
            weak = type(value) in (int, float, complex)
            self.entries[path] = Entry(path, array.shape, array.dtype.name, (), aliases, weak=weak)

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        # Copies, since JAX may adopt their memory.
        dtype = self.entries[path].data_dtype
        return [
            np.array(view(self._in_memory[path], region), dtype, order="C") for region in regions
        ]


def from_mapping(mapping: Mapping[Any, Any]) -> MappingSource:
    """Its keys are paths. A mapping within it has the rest of the paths."""
    source, pending = MappingSource(), [("", mapping)]
    while pending:
        prefix, inner = pending.pop()
        for key, value in inner.items():
            path = join(prefix, str(key))
            if isinstance(value, Mapping):
                pending.append((path, value))
            else:
                _add_value(source, path, value)
    return source


def _add_value(source: MappingSource, path: str, given: Any) -> None:
    """A variable gives its value. An array, or a pytree of them, is what the target is to store."""
    value = unwrap(given)
    kinds = (type(given).__name__,) if isinstance(given, Variable) else ()
    form = Form.of(value, None)
    for i, (label, leaf) in enumerate(zip(form.labels, form.leaves(value, path), strict=True)):
        name = join(path, label) if label else path
        if name in source.entries:
            raise CheckpointError(f"The mapping has two values for '{name}'. Give one.")
        source.add(name, leaf)
        entry = source.entries[name]
        source.entries[name] = dataclasses.replace(entry, kinds=kinds, meaning=form.settings(i))


class MsgpackSource(MappingSource):
    """What `flax.serialization.to_bytes` gives."""

    format = "msgpack"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self.reading("it"):
            for name, aliases, leaf in leaves(unpacked(path), ""):
                if is_numbers(leaf):
                    self.add(name, leaf, aliases)
                else:
                    self.unread.append(name)


def unpacked(file: Path) -> Any:
    from flax import serialization  # slow to import

    return serialization.msgpack_restore(file.read_bytes())


def is_numbers(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name in DTYPES
    return isinstance(leaf, int | float | complex)


def leaves(node: Any, path: str) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """The path, the other paths and the value of each leaf of another tool's tree."""
    if (
        isinstance(node, dict)
        and list(node) == ["value"]
        and path
        and not _is_branch(node["value"])
    ):
        yield path, (join(path, "value"),), node["value"]  # how Flax NNX stores a variable
    elif _is_branch(node):
        children = node if isinstance(node, dict) else dict(enumerate(node or ()))
        for label, child in zip(labels(list(children)), children.values(), strict=True):
            yield from leaves(child, join(path, label))
    else:
        yield path or ROOT_PATH, (), node


def _is_branch(node: object) -> bool:
    return node is None or type(node) in (dict, list, tuple)
