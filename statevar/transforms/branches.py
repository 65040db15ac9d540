"""`cond` and `switch`, whose branches may touch different variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.access import all_or_nothing
from statevar.cells.cell import Cell
from statevar.cells.convert import is_numeric, type_name
from statevar.engine.arguments import Split
from statevar.engine.capture import Staged, chosen_by, commit, read_all, stage, with_type_of
from statevar.engine.changes import refuse_mode_changes
from statevar.engine.nnx_graphs import NnxStructure
from statevar.engine.recordings import refuse_recordings
from statevar.errors import ShapeError, TraceError
from statevar.graph.callables import Function
from statevar.state.arraylike import unwrap
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.wrapper import api_boundary, require_callable

R = TypeVar("R")

_PERHAPS = "a branch, which may not be taken"


@api_boundary
def cond(
    pred: Any, true_fun: Callable[..., R], false_fun: Callable[..., R], *operands: PyTree
) -> R:
    """As `jax.lax.cond`. Only the writes of the branch that is taken happen.

    Args:
        pred: A scalar, which may be traced.
        true_fun: What to call if it is true. The two branches may touch different variables.
        false_fun: What to call otherwise.
        *operands: The arguments of both. JAX's keyword `operand` is not offered.

    Returns:
        The result of the branch that was taken. Its dicts have the order of the false branch.

    Raises:
        TypeError: If the predicate is no scalar, or the branches return different structures.
        ShapeError: If the branches leave a variable with different shapes.

    Examples:
        >>> voltage = sv.Variable(1.5)
        >>> sv.cond(voltage > 1, lambda: voltage.update(0.0), lambda: None)
        >>> print(voltage.value)
        0.0
    """
    pred = _scalar(pred, "The predicate of sv.cond")
    return _choose((false_fun, true_fun), "cond", pred, *operands)


@api_boundary
def switch(index: Any, branches: Sequence[Callable[..., R]], *operands: PyTree) -> R:
    """As `jax.lax.switch`, which clamps `index` to the branches that there are.

    Args:
        index: An integer scalar, which may be traced.
        branches: The functions. Only the writes of the one that is taken happen.
        *operands: The arguments of each.

    Returns:
        The result of the branch that was taken. Its dicts have the order of the first branch.

    Raises:
        TypeError: If the index is no scalar, or the branches return different structures.
        ShapeError: If the branches leave a variable with different shapes.

    Examples:
        >>> left, right = sv.Variable(0.0), sv.Variable(0.0)
        >>> sv.switch(1, [left.update, right.update], 5.0)
        >>> print(left.value, right.value)
        0.0 5.0
    """
    index = _scalar(index, "The index of sv.switch")
    if not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise TypeError(f"The index of sv.switch must be an integer, but got {index!r}.")
    if not branches:
        raise ValueError("sv.switch needs at least one branch.")
    return _choose(tuple(branches), "switch", index, *operands)


def _scalar(given: object, subject: str) -> jax.Array:
    value = unwrap(given)
    if not is_numeric(value) or np.ndim(value):
        raise TypeError(f"{subject} must be a scalar, but got {value!r}. For arrays use jnp.where.")
    return value


@compiled_by_function
def _choose(
    branches: Sequence[Function],
    transform: Literal["cond", "switch"],
    selector: jax.Array,
    *operands: PyTree,
) -> PyTree:
    for branch in branches:
        require_callable(branch, transform)
    if _jax.jit_is_disabled() and not isinstance(selector, _jax.Tracer):
        index = int(bool(selector) if transform == "cond" else selector)
        with all_or_nothing():
            return branches[min(max(index, 0), len(branches) - 1)](*operands)

    split = Split(operands).check("operand")
    traced = [_stage_branch(branch, split) for branch in branches]
    staged, results = [each.staged for each in traced], [each.result for each in traced]
    _check_results(results)
    # Every branch must give a value for all that any branch writes, if only the old one.
    types = _written_types(staged)
    written_by_all = set(types).intersection(*[branch.writes for branch in staged])
    needed = [cell for cell in types if cell not in written_by_all]
    for branch in staged:
        needed += branch.reads
    values = read_all(needed)
    nnx_places = {place: None for each in traced for place in each.nnx_written}
    count = len(results[0].places)

    def pure(branch: _Branch) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
        writes, outputs = branch.staged(values, split.arrays)
        nnx_writes = dict(zip(branch.nnx_written, outputs[count:], strict=True))
        outputs = outputs[:count]
        # JAX wants one type from all branches, so each result takes on the sharding of the others.
        for other in staged:
            outputs = [*map(with_type_of, outputs, other.out_avals)]
        state = []
        for cell, avals in types.items():
            value = writes[cell] if cell in writes else values[cell]
            state.append(functools.reduce(with_type_of, avals, value))
        return state, [nnx_writes.get(place, split.leaves[place]) for place in nnx_places], outputs

    calls = [functools.partial(pure, branch) for branch in traced]
    if transform == "cond":
        state, nnx_state, outputs = jax.lax.cond(selector, calls[1], calls[0])
    else:
        state, nnx_state, outputs = jax.lax.switch(selector, calls)
    commit(dict(zip(types, chosen_by(selector, state), strict=True)))
    split.write_back(dict(zip(nnx_places, chosen_by(selector, nnx_state), strict=True)))
    structure = results[0].structure
    if not isinstance(structure, NnxStructure):
        return results[0].join(outputs)
    structure.keep_originals_of([result.structure for result in results])
    return structure.unflatten(results[0].leaves_with(outputs), split.nnx_objects)


class _Branch(NamedTuple):
    staged: Staged
    #: Without its arrays, which must not outlive the trace.
    result: Split
    #: The operands' leaves in unwrapped NNX objects that it writes. Their values follow the result.
    nnx_written: list[int]


def _stage_branch(branch: Function, operands: Split) -> _Branch:
    found = []

    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        given, copies = operands.lend(arrays)
        result = Split(branch(*given), copies, apart=True)
        written = {} if copies is None else copies.written(_PERHAPS)
        found.append((result, list(written)))
        return *result.take_arrays(), *written.values()

    staged, _ = stage(run, operands.arrays)
    refuse_mode_changes(staged.mode_changes, _PERHAPS)
    refuse_recordings(staged.writes, _PERHAPS)
    return _Branch(staged, *found[0])


def _check_results(results: Sequence[Split]) -> None:
    for result in results:
        if not result.has_structure_of(results[0]):
            raise TypeError(
                f"All branches must return the same structure, but got {results[0].describe()} "
                f"and {result.describe()}."
            )
        for first, other in zip(results[0].leaves, result.leaves, strict=True):
            if first is not other:
                raise TraceError(
                    "Branches cannot choose between modules or variables, but one returns "
                    f"{first if first is not None else other!r} and another does not. "
                    "Return a variable's .value instead."
                )


def _written_types(staged: Sequence[Staged]) -> dict[Cell, list[_jax.Aval]]:
    """For each variable that any branch writes, its type after each branch."""
    after = [dict(zip(branch.writes, branch.write_avals, strict=True)) for branch in staged]
    types: dict[Cell, list[_jax.Aval]] = {}
    for cell in functools.reduce(dict.__or__, after):
        avals = types[cell] = [written.get(cell) or access.type_of(cell) for written in after]
        if len({(aval.shape, aval.dtype) for aval in avals}) > 1:
            raise ShapeError(
                f"The branches leave {cell} with different shapes "
                f"({', '.join(map(type_name, avals))}). Resize it outside, or in every branch."
            )
    return types
