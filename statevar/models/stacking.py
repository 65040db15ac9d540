"""`stack_modules`: several models as one, with an axis for the members."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.attributes import attributes
from statevar._util.settings_key import equality_key, settings_key, usual_parts
from statevar._util.trees import is_stateful
from statevar.cells import access
from statevar.cells.watch import note_read
from statevar.errors import MismatchError
from statevar.graph.callables import held_by
from statevar.graph.paths import Graph, Target, join
from statevar.models.copies import NewValue, copy_with
from statevar.state.module import Module
from statevar.state.variable import Variable
from statevar.transforms.wrapper import api_boundary

T = TypeVar("T", bound=Target)


@api_boundary
def stack_modules(targets: Iterable[T]) -> T:
    """One target whose variables have a new first axis for the members, as `vmap` would make it.

    The members must have the same structure and settings. A variable that they all share, such as
    a random stream, stays shared.

    Args:
        targets: The members.

    Returns:
        A copy of the first member that holds the stacked values. A constrained variable's transform
        applies to each member by itself.

    Raises:
        MathError: If the members differ in anything but their values.

    Examples:
        >>> members = [{"w": sv.TrainVar(1.0)}, {"w": sv.TrainVar(2.0)}]
        >>> sv.stack_modules(members)
        {'w': TrainVar(float32[2], [1. 2.])}
    """
    members = [] if isinstance(targets, Variable | Module | dict) else list(targets)
    if not members:
        raise TypeError("sv.stack_modules needs a list of one or more targets.")
    graphs = [Graph(member) for member in members]
    for number, graph in enumerate(graphs[1:], 1):
        _require_alike(graphs[0], graph, number)
    is_repeated = all(member is members[0] for member in members)
    new = {}
    for path, variable in graphs[0].variables.items():
        rows = [graph.variables[path] for graph in graphs]
        is_shared = all(row is variable for row in rows)
        if not is_shared or (is_repeated and not variable._is_stream):
            columns = zip(*(row._cells for row in rows), strict=True)
            arrays = [jnp.stack([access.read(cell) for cell in column]) for column in columns]
            new[id(variable)] = NewValue(variable._form.stored(arrays), True, is_stack=True)
    return copy_with(members[0], graphs[0], new)


def _require_alike(first: Graph, other: Graph, number: int) -> None:
    """Only variables are stacked, so any other difference would be lost."""
    ours, theirs = _description(first), _description(other)
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise MismatchError(
                f"Cannot stack members 0 and {number}, which differ at {path or 'the root'!r}. "
                "They need the same classes, ties, shapes, dtypes, units and plain attributes. "
                "Hold a setting that differs in an sv.Parameter."
            )


def _description(graph: Graph) -> dict[str, object]:
    found: dict[str, object] = {}
    for path, variable in graph.variables.items():
        avals = variable._stored_types()
        form = variable._form
        found[path] = (
            type(variable),
            tuple((aval.shape, aval.dtype) for aval in avals),
            tuple(graph.paths_of(variable)),
            form.structure and form.structure.tree,
            _by_content(form.transform),
        )
    for path, module in graph.modules.items():
        note_read(module, "__dict__")
        found[path] = type(module), module.training
    members = *graph.variables.items(), *graph.modules.items()
    for path, member in members:
        for name, value in attributes(member).items():
            if name != "training":
                found.setdefault(join(path, name), _by_content(value))
    return found


def _by_content(setting: object) -> Hashable:
    """Each member's constructor has made lambdas, configs and arrays of its own."""

    def parts_of(item: Any) -> Iterable[object] | None:
        if is_stateful(item) or isinstance(item, type | types.ModuleType | jax.Array | np.ndarray):
            return None
        if isinstance(item, types.FunctionType):
            return item.__code__, *held_by(item)
        if (parts := usual_parts(item)) is not None:
            return parts
        own = attributes(item)
        if dataclasses.is_dataclass(item):  # a Linen module also has a serial number
            own = {field.name: own.get(field.name) for field in dataclasses.fields(item)}
        return held_by(item) or [*own, *own.values()] or None

    def key_of(item: Any) -> object:
        if isinstance(item, jax.Array | np.ndarray) and not isinstance(item, _jax.Tracer):
            return item.shape, item.dtype, np.asarray(item).tobytes()
        has_no_content = (
            type(item).__dictoffset__ and not callable(item) and not hasattr(item, "shape")
        )
        return type(item) if is_stateful(item) or has_no_content else equality_key(item)

    return settings_key(setting, key_of, parts_of)
