"""`record=` and `every=`: the values of variables and functions after the steps of a loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.trees import PyTree, is_stateful, map_leaves
from statevar.engine.capture import with_type_of
from statevar.graph.callables import Function
from statevar.graph.paths import Graph, Target, natural_order
from statevar.state.arraylike import values_in
from statevar.state.variable import Variable
from statevar.state.walk import is_container, walk
from statevar.transforms.branches import cond
from statevar.transforms.staging import eval_shape


class Record(NamedTuple):
    """What to record, by path."""

    variables: dict[str, Variable]
    functions: dict[str, Function]


def recorded(target: Target | None, every: int) -> Record:
    """A view does not bring its origin along."""
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise ValueError(f"every must be an int from 1 up, but got {every!r}.")
    if target is None:
        if every != 1:
            raise ValueError("every applies to record=, which was not given.")
        return Record({}, {})
    functions, count = {}, 0
    for visit in walk(target, is_container, kinds=(object,)):
        item = visit.node
        if is_stateful(item) or is_container(item):
            continue
        if not callable(item) or visit.parent is None or not isinstance(visit.parent.node, dict):
            raise TypeError(
                "record takes variables, views, modules and containers of them, or in a dict also "
                f"functions of no arguments, but got {type(item).__name__}. Pass the variable "
                "itself, not its .value, or for a part of it an sv.VariableView. For anything that "
                "is computed from it, write as in "
                "record={'mean': lambda: v.mean()}."
            )
        functions[".".join(map(str, visit.keys()))], count = item, count + 1
    variables = Graph(_without_functions(target) if count else target, ends_at_views=True).variables
    if len(variables | functions) < len(variables) + count:
        raise ValueError(
            f"Two things in record have one path, among {list(functions)}. Rename one."
        )
    return Record(variables, functions)


def _without_functions(target: Target) -> Target:
    """A search would take the variables that they close over for hidden ones."""
    return map_leaves(lambda leaf: leaf if is_stateful(leaf) else None, target)


class Recorder:
    """Gives the row of the history after each step of one loop."""

    def __init__(self, record: Record, every: int) -> None:
        self._record, self._every = record, every
        skips_functions = record.functions and every > 1
        self._steps = Variable(jnp.int32(0), ready_to_trace=False) if skips_functions else None
        #: How many arrays the latest row had.
        self.width = 0

    def row(self) -> dict[str, PyTree]:
        row = {path: variable.value for path, variable in self._record.variables.items()}
        if self._steps is None:
            row |= self._results()
        else:
            self._steps.value += 1
            types = eval_shape(self._results)
            blank = functools.partial(map_leaves, lambda x: jnp.zeros(x.shape, x.dtype), types)
            row |= cond(self._steps % self._every == 0, self._results, blank)
        self.width = len(jax.tree.leaves(row))
        return {path: row[path] for path in sorted(row, key=natural_order)}

    def _results(self) -> dict[str, PyTree]:
        results = {}
        for name, function in self._record.functions.items():
            try:
                results[name] = map_leaves(jnp.asarray, values_in(function()))
            except Exception as error:
                error.add_note(
                    f"In record[{name!r}], a function of no arguments that gives arrays."
                )
                raise
        return results


def thinned(
    scan: Function,
    every: int,
    types: Sequence[_jax.Aval],
    body: Function,
    init: PyTree,
    xs: PyTree,
    *,
    length: Any,
    reverse: bool,
    **options: Any,
) -> PyTree:
    """`scan` for a body that gives `(y, rows)`, with the rows kept of every `every`-th step only.

    They are written into arrays that the loop carries, so `every` need not divide the length.
    """
    count = length // every
    is_empty = isinstance(count, int) and not count

    def step(carry: PyTree, x: PyTree) -> PyTree:
        state, done, kept = carry
        state, (y, rows) = body(state, x)
        # Each step overwrites the row of its group, so that the last one's stays. That needs no
        # branch. The steps that fill no group write out of bounds.
        group = done // every
        row = jnp.where(group < count, count - 1 - group if reverse else group, count)
        if not is_empty:
            kept = [old.at[row].set(new, mode="drop") for old, new in zip(kept, rows, strict=True)]
        return (state, done + 1, kept), y

    start = init, jnp.int32(0), [_zeros(count, aval) for aval in types]
    (state, _, kept), ys = scan(step, start, xs, length=length, reverse=reverse, **options)
    return state, (ys, kept)


def _zeros(count: int, aval: _jax.Aval) -> jax.Array:
    row = with_type_of(jnp.zeros(aval.shape, aval.dtype), aval)
    return jax.lax.broadcast(row, (count,))
