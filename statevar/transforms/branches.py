"""`cond` and `switch`, whose branches may touch different variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar.core import access
from statevar.core.access import all_or_nothing
from statevar.core.arraylike import unwrap
from statevar.core.cell import Cell
from statevar.core.convert import is_numeric, type_name
from statevar.errors import ShapeError, TraceError
from statevar.graph.blueprint import is_stateful
from statevar.transforms.arguments import Split
from statevar.transforms.capture import Staged, commit, read_all, stage, with_type_of
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.wrapper import api_boundary, require_callable

R = TypeVar("R")


@api_boundary
def cond(pred: Any, true_fun: Callable[..., R], false_fun: Callable[..., R], *operands: Any) -> R:
    """As `jax.lax.cond`. Only the writes of the branch that is taken happen."""
    pred = _scalar(pred, "The predicate of sv.cond")
    return _choose((false_fun, true_fun), (True,), pred, *operands)


@api_boundary
def switch(index: Any, branches: Sequence[Callable[..., R]], *operands: Any) -> R:
    """As `jax.lax.switch`, which clamps `index` to the branches that there are."""
    index = _scalar(index, "The index of sv.switch")
    if not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise TypeError(f"The index of sv.switch must be an integer, but got {index!r}.")
    if not branches:
        raise ValueError("sv.switch needs at least one branch.")
    return _choose(tuple(branches), (False,), index, *operands)


def _scalar(given: Any, subject: str) -> Any:
    value = unwrap(given)
    if not is_numeric(value) or np.ndim(value):
        raise TypeError(f"{subject} must be a scalar, but got {value!r}. For arrays use jnp.where.")
    return value


@compiled_by_function
def _choose(branches: Any, options: Any, selector: Any, *operands: Any) -> Any:
    (is_boolean,) = options
    for branch in branches:
        require_callable(branch, "cond" if is_boolean else "switch")
    if _jax.jit_is_disabled() and not isinstance(selector, _jax.Tracer):
        taken = int(bool(selector)) if is_boolean else min(max(int(selector), 0), len(branches) - 1)
        with all_or_nothing():
            return branches[taken](*operands)
    split = Split(operands).check("operand")
    shapes = []

    def run(branch: Any, *arrays: Any) -> Any:
        result = Split(branch(*split.join(arrays)))
        shapes.append(result)
        arrays, result.arrays = tuple(result.arrays), []
        result.leaves = [leaf if is_stateful(leaf) else None for leaf in result.leaves]
        return arrays

    staged = [stage(functools.partial(run, branch), split.arrays)[0] for branch in branches]
    _check_results(shapes)
    types = _written_types(staged)
    always = set(types).intersection(*(branch.writes for branch in staged))
    kept = [cell for cell in types if cell not in always]
    values = read_all([*kept, *(cell for branch in staged for cell in branch.reads)])

    def pure(branch: Staged) -> Any:
        writes, outputs = branch(values, split.arrays)
        state = [writes[cell] if cell in writes else values[cell] for cell in types]
        for other in staged:
            outputs = [*map(with_type_of, outputs, other.out_avals)]
        return [
            functools.reduce(with_type_of, t, v) for v, t in zip(state, types.values(), strict=True)
        ], outputs

    calls = [functools.partial(pure, branch) for branch in staged]
    if is_boolean:
        state, outputs = jax.lax.cond(selector, calls[1], calls[0])
    else:
        state, outputs = jax.lax.switch(selector, calls)
    commit(dict(zip(types, state, strict=True)))
    return shapes[0].join(outputs)


def _check_results(results: list[Split]) -> None:
    for result in results:
        if result.tree != results[0].tree:
            raise TypeError(
                f"All branches must return the same structure, but got {results[0].tree} "
                f"and {result.tree}."
            )
        for first, other in zip(results[0].leaves, result.leaves, strict=True):
            if first is not other:
                raise TraceError(
                    "Branches cannot choose between modules or variables, but one returns "
                    f"{first if first is not None else other!r} and another does not. "
                    "Return a variable's .value instead."
                )


def _written_types(staged: list[Staged]) -> dict[Cell, list[_jax.Aval]]:
    """For each variable that any branch writes, its type after each branch."""
    after = [dict(zip(branch.writes, branch.write_avals, strict=True)) for branch in staged]
    cells = dict.fromkeys(cell for writes in after for cell in writes)
    types = {c: [writes.get(c) or access.typed(c).aval for writes in after] for c in cells}
    for cell, avals in types.items():
        if len({(aval.shape, aval.dtype) for aval in avals}) > 1:
            raise ShapeError(
                f"The branches leave {cell} with different shapes "
                f"({', '.join(map(type_name, avals))}). Resize it outside, or in every branch."
            )
    return types
