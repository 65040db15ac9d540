"""The values of a target at one moment, held so that training may go on."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from statevar import _jax
from statevar.core.access import warn
from statevar.core.cell import buffer_lock
from statevar.core.convert import is_key
from statevar.core.frames import current_trace
from statevar.core.variable import Variable
from statevar.errors import CheckpointError, TraceError
from statevar.graph.module import Module
from statevar.graph.paths import Graph, join
from statevar.storage.entries import Entry


class Snapshot:
    """Cheap to take: arrays never change, and no step donates one that was read from a variable.

    Attributes:
        arrays: By path, with typed keys as their data.
    """

    def __init__(self, target: Any) -> None:
        refuse_traces("save")
        self._graph = Graph(target)
        _refuse_loose_values(target)
        with buffer_lock:
            self._values = {path: v.value for path, v in self._graph.variables.items()}
        self.arrays: dict[str, Any] = {
            path: jax.random.key_data(value) if _holds_keys(value.dtype) else value
            for path, value in self._values.items()
        }

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for path, variable in self._graph.variables.items():
            value, aliases = self._values[path], tuple(self._graph.paths_of(variable)[1:])
            key_shape = self.arrays[path].shape[value.ndim :]
            kinds, dtype = _kinds(type(variable)), _dtype_name(value.dtype)
            entries[path] = Entry(path, value.shape, dtype, kinds, aliases, key_shape)
        return entries


_holds_keys = functools.cache(is_key)
_dtype_name = functools.cache(str)


def _kinds(cls: type) -> tuple[str, ...]:
    return tuple(base.__name__ for base in cls.__mro__ if issubclass(base, Variable))


def _refuse_loose_values(target: Any) -> None:
    """What was listed beside the modules would be left out in silence."""
    pending, seen = [("", target)], set()
    while pending:
        path, node = pending.pop()
        if not isinstance(node, list | tuple | dict) or id(node) in seen:
            continue
        seen.add(id(node))
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(item, (Variable, Module)):
                continue
            step = join(path, str(key))
            if isinstance(item, list | tuple | dict):
                pending.append((step, item))
            elif any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(item)):
                raise CheckpointError(
                    f"Cannot save '{step}' ({type(item).__name__}): only variables are stored. "
                    "Wrap arrays in sv.Variable, and Flax models with sv.from_nnx or sv.from_linen."
                )
            elif not (item is None or isinstance(item, str) or callable(item)):
                warn(f"'{step}' is no variable, so it is not saved. Pass it in metadata=.")


def refuse_traces(action: str) -> None:
    if current_trace() is not _jax.EAGER:
        raise TraceError(
            f"Cannot {action} inside a transform: it would happen once, while tracing. "
            "Do it between calls."
        )
