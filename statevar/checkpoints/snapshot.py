"""The values of a target at one moment, held so that training may go on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import jax
import numpy as np

from statevar import _jax
from statevar._util.signals import Postponed, in_handler
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import buffer_lock
from statevar.cells.frames import current_trace
from statevar.checkpoints.formats.entries import Entry
from statevar.checkpoints.host_arrays import HostArray, Transfer
from statevar.errors import CheckpointError, TraceError
from statevar.graph.dropped import warn_of_dropped_members
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Graph, Target
from statevar.state.stored import (
    cells_by_path,
    is_computed_from,
    meaning_of,
    variable_of,
)
from statevar.state.variable import TrainVar, Variable
from statevar.state.walk import NODES, is_container, walk


class Snapshot:
    """It has whole variables of one step, whatever other threads and signal handlers do.

    Attributes:
        arrays: By path.
    """

    def __init__(
        self,
        target: Target,
        *,
        is_whole_model: bool = False,
        is_raw: bool = True,
        copy: bool = False,
    ) -> None:
        """Take the current values.

        Args:
            target: Whose variables to take.
            is_whole_model: Whether a model file holds the structure and all other values.
            is_raw: Whether to take what is stored, where a subclass computes another `.value`,
                or the target is `sv.constrained`.
            copy: Whether to copy the values, so that steps may go on and overwrite them.
        """
        self._is_raw = is_raw
        self._graph = Graph(target)
        # Where modules link to their neighbours, the other paths of shared variables are too many
        # to find in linear time. A model's structure already records its ties.
        self._lists_aliases = not is_whole_model
        if not is_whole_model:
            _refuse_loose_values(target)
            warn_of_dropped_members(target)
        read = access.look if copy else access.read_stored
        transfers = {}
        self._types: dict[str, _jax.Aval] = {}
        self._cells = cells_by_path(self._graph.variables)
        self._in_own_terms = (
            set() if is_raw else in_own_terms(target, self._graph.variables.values())
        )
        with Postponed(), buffer_lock:
            for path, cell in self._cells.items():
                is_computed = not is_raw and is_computed_from(cell)
                value = variable_of(cell).value if is_computed else read(cell)
                if variable_of(cell) in self._in_own_terms:
                    value = variable_of(cell)._form.presented(access.read(cell))
                if value.is_deleted():
                    raise CheckpointError(
                        f"Cannot save '{path}': its array was donated or deleted. Assign it first."
                    )
                transfers[path], self._types[path] = Transfer(value), value.aval
            self.arrays: dict[str, HostArray] = {
                path: transfers.pop(path).finish(copy) for path in self._cells
            }

    def has_nan_weights(self) -> bool:
        """Whether this process holds a NaN of a `TrainVar`."""
        for path, cell in self._cells.items():
            array = self.arrays[path]
            is_weight = isinstance(variable_of(cell), TrainVar) and array.dtype.kind not in "biu"
            if is_weight and any(_has_nan(part.data) for part in array.own_parts()):
                return True
        return False

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for path, cell in self._cells.items():
            aval, variable = self._types[path], variable_of(cell)
            others = self._graph.paths_of(variable)[1:] if self._lists_aliases else ()
            entries[path] = Entry(
                path,
                aval.shape,
                _dtype_name(aval.dtype),
                _kinds(type(variable)),
                aliases=tuple(cell.path_below(other) for other in others),
                key_shape=self.arrays[path].shape[aval.ndim :],
                is_raw=self._is_raw and is_computed_from(cell),
                meaning=meaning_of(cell, is_raw=variable not in self._in_own_terms),
            )
        return entries


_dtype_name = functools.cache(str)


def _has_nan(data: np.ndarray) -> bool:
    flat, step = data.ravel(order="K"), 1 << 20  # in slices, so that the mask stays small
    return any(np.isnan(flat[i : i + step]).any() for i in range(0, flat.size, step))


def _kinds(cls: type) -> tuple[str, ...]:
    return tuple(base.__name__ for base in cls.__mro__ if issubclass(base, Variable))


def _refuse_loose_values(target: Target) -> None:
    """What was listed beside the modules would be left out in silence."""
    for visit in walk(target, enters=is_container, kinds=(object,)):
        item = visit.node
        if isinstance(item, NODES):
            continue
        path = ".".join(map(str, visit.keys()))
        if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(item)):
            raise CheckpointError(
                f"Cannot save '{path}' ({type(item).__name__}): only variables are stored. "
                "Wrap arrays in sv.Variable, and Flax models with sv.from_nnx or sv.from_linen."
            )
        if not (item is None or isinstance(item, str) or callable(item)):
            warn(f"'{path}' is no variable, so it is not saved. Pass it in metadata=.")


@contextlib.contextmanager
def between_steps(action: str) -> Iterator[None]:
    """Around a save or restore. A handler that did the same meanwhile would wait for its locks."""
    if current_trace() is not _jax.EAGER and not in_handler():
        raise TraceError(
            f"Cannot {action} inside a transform: it would happen once, while tracing. "
            "Do it between calls."
        )
    with Postponed(), _jax.outside_traces():
        yield
