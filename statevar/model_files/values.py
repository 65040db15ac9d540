"""Where the values of a model's arrays go, and getting them back: inline, or in a checkpoint."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from statevar._util.dtypes import plain_numbers
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.checkpoints.regions import aligned_array, raw_bytes
from statevar.checkpoints.save_restore import load_arrays, save
from statevar.checkpoints.snapshot import Snapshot
from statevar.checkpoints.writer import Save
from statevar.errors import CheckpointError
from statevar.graph.hidden import expecting_hidden_state
from statevar.graph.paths import Graph
from statevar.model_files import arrays as array_text
from statevar.model_files.builtin_codecs import as_int, as_list, as_text
from statevar.optim.optimizer import Optimizer, state_fits
from statevar.state.stored import cells_by_path, is_empty
from statevar.state.variable import Variable
from statevar.state.walk import NODES

Node = dict[str, Any]

#: The checkpoint of the model's variables, and that of everything which `sv.save` does not reach.
WEIGHTS, ARRAYS = "weights", "arrays"

MOST_INLINE_VALUES = 1_000_000
#: Memory that a file may claim beyond its checkpoints. Zeros take none until they are used.
_ZEROS, _COPIES = "zeros", "inline values and repeated arrays"
_MOST_GIB = {_ZEROS: 64, _COPIES: 1}
#: Plain arrays up to this size are settings, and stand in the text.
_MOST_SETTING_VALUES = 64
_MOST_AXES = 32


def place_values(
    model: Any, arrays: list[tuple[Node, str, Any]], *, combine: bool, weights: bool
) -> dict[str, Any]:
    """Give each node its `$value` or `$stored`. Returns what the `ARRAYS` checkpoint must hold."""
    has_paths = isinstance(model, NODES) and not combine
    with expecting_hidden_state():  # a model file has the variables in plain objects too
        found = cells_by_path(Graph(model).variables) if has_paths else {}
    paths = {cell: path for path, cell in found.items()}
    inline: list[tuple[Node, Any]] = []
    others: dict[str, Any] = {}
    for node, path, obj in arrays:
        if len(_type(obj).shape) > _MOST_AXES:
            raise CheckpointError(f"Cannot store '{path}': it has more than {_MOST_AXES} axes.")
        if isinstance(obj, Cell) and not weights:
            continue
        if isinstance(obj, Cell) and obj in paths:
            node["$stored"] = f"{WEIGHTS}/{paths[obj]}"
        elif combine or (not isinstance(obj, Cell) and obj.size <= _MOST_SETTING_VALUES):
            inline.append((node, obj))
        else:
            # With no dots, the name is its own path in the checkpoint.
            name = path.replace(".", "/") or "value"
            name = f"{name}~{len(others)}" if name in others else name
            node["$stored"], others[name] = f"{ARRAYS}/{name}", obj
    if combine and (count := sum(_type(obj).size for _, obj in inline)) > MOST_INLINE_VALUES:
        raise CheckpointError(
            f"The model has {count:,} values, and combine=True writes at most "
            f"{MOST_INLINE_VALUES:,} as text. Leave it out to write a folder."
        )
    for node, obj in inline:
        array = access.read(obj) if isinstance(obj, Cell) else obj
        node["$value"] = array_text.to_text(np.asarray(plain_numbers(array)))
    return others


def _type(obj: Any) -> Any:
    return access.type_of(obj) if isinstance(obj, Cell) else obj


def require_values(arrays: list[tuple[Node, str, Any]]) -> None:
    for _, path, obj in arrays:
        if isinstance(obj, Cell) and is_empty(obj):
            raise CheckpointError(
                f"Cannot store '{path}': the variable has no value. Assign or restore it, or pass "
                "weights=False to store the structure alone."
            )


def optimizer_fits(optimizer: Optimizer) -> bool:
    with expecting_hidden_state():
        return state_fits(optimizer)


def write_values(folder: Path, model: Any, has_weights: bool, others: dict[str, Any]) -> None:
    if has_weights:
        with expecting_hidden_state():
            snapshot = Snapshot(model, is_whole_model=True)
        Save(folder / WEIGHTS, snapshot).run(show_progress=True)
    if others:
        save(folder / ARRAYS, {name: _as_variable(obj) for name, obj in others.items()})


def _as_variable(obj: Any) -> Variable:
    """NumPy arrays go as bytes, since JAX lacks some of their dtypes and narrows others."""
    if isinstance(obj, Cell):
        return Variable(access.read(obj))
    return Variable(raw_bytes(obj) if isinstance(obj, np.ndarray) else obj)


class ValueReader:
    """The arrays for the nodes of one file.

    Attributes:
        zeroed: How many variables were given zeros.
    """

    def __init__(self, folder: Path, has_weights: bool) -> None:
        self.zeroed = 0
        self._folder, self._has_weights = folder, has_weights
        self._checkpoints: dict[str, dict[str, np.ndarray]] = {}
        self._used: set[str] = set()
        self._claimed = dict.fromkeys(_MOST_GIB, 0)

    def variable(self, node: Node) -> jax.Array:
        return array_text.on_device(self._data(node), node["$dtype"])

    def array(self, node: Node) -> Any:
        if "$scalar" in node:
            return self._data(node | {"$shape": [], "$dtype": node["$scalar"]})[()]
        if node["$array"] not in ("numpy", "jax", "jax-weak"):
            raise ValueError("$array must be numpy, jax or jax-weak")
        data = self._data(node)
        if node["$array"] == "numpy":
            return data
        return array_text.on_device(data, node["$dtype"], node["$array"] == "jax-weak")

    def _data(self, node: Node) -> np.ndarray:
        shape = tuple(map(as_int, as_list(node["$shape"])))
        if len(shape) > _MOST_AXES or not all(0 <= length < 2**63 for length in shape):
            raise ValueError(f"$shape {list(shape)!s:.100} is impossible")
        shape, dtype = array_text.data_type(shape, as_text(node["$dtype"]))
        size = math.prod(shape) * dtype.itemsize
        if "$value" in node:  # it comes before $stored, so that adding one overrides a weight
            self._claim(_COPIES, size)
            return array_text.from_text(node["$value"], shape, dtype)
        if "$variable" in node and not self._has_weights:
            self._claim(_ZEROS, size)
            self.zeroed += 1
            return aligned_array(shape, dtype, zeroed=True)
        if "$stored" not in node:
            raise ValueError("it has neither $value nor $stored")
        data = self._stored(as_text(node["$stored"]))
        as_bytes = node.get("$array") == "numpy"
        if (data.shape, data.dtype) != (((size,), np.uint8) if as_bytes else (shape, dtype)):
            raise ValueError(
                f"$shape and $dtype say {dtype}{list(shape)}, but {node['$stored']} is "
                f"{data.dtype}{list(data.shape)}. Change them back, or give a $value"
            )
        return data.view(dtype).reshape(shape) if as_bytes else data

    def _stored(self, where: str) -> np.ndarray:
        checkpoint, _, name = where.partition("/")
        if checkpoint not in (WEIGHTS, ARRAYS):
            raise ValueError(f"$stored must start with {WEIGHTS}/ or {ARRAYS}/")
        if checkpoint not in self._checkpoints:
            if not (self._folder / checkpoint).is_dir():
                raise ValueError(
                    f"its values are in {self._folder / checkpoint}, which is missing. "
                    "Copy a model's whole folder, or save it with combine=True"
                )
            self._checkpoints[checkpoint] = load_arrays(self._folder / checkpoint)
        if name not in self._checkpoints[checkpoint]:
            raise ValueError(f"the checkpoint {checkpoint} has no {name!r:.200}")
        data = self._checkpoints[checkpoint][name]
        if where in self._used:
            self._claim(_COPIES, data.nbytes)
            return data.copy()
        self._used.add(where)
        return data

    def _claim(self, purpose: str, size: int) -> None:
        self._claimed[purpose] += size
        if self._claimed[purpose] > _MOST_GIB[purpose] << 30:
            raise ValueError(
                f"the file claims more than {_MOST_GIB[purpose]} GiB for {purpose}. Check $shape"
            )
