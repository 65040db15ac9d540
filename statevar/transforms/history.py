"""`record=` and `every=`: the values of variables after the steps of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.trees import PyTree, is_stateful
from statevar.engine.capture import with_type_of
from statevar.graph.callables import Function
from statevar.graph.paths import Graph, Target
from statevar.state.variable import Variable
from statevar.state.walk import is_container, walk


def recorded(target: Target, every: int) -> dict[str, Variable]:
    """The variables and views to record, by path. A view does not bring its origin along."""
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise ValueError(f"every must be an int from 1 up, but got {every!r}.")
    if target is None:
        if every != 1:
            raise ValueError("every applies to record=, which was not given.")
        return {}
    for item, _, _ in walk(target, is_container, kinds=(object,)):
        if not is_stateful(item) and not is_container(item):
            raise TypeError(
                f"record takes variables, views, modules and containers of them, but got "
                f"{type(item).__name__}. Pass the variable itself, not its .value or a slice of "
                "it. For a part of one, use sv.VariableView(variable, index)."
            )
    return Graph(target, ends_at_views=True).variables


def values_now(record: dict[str, Variable]) -> dict[str, PyTree]:
    return {path: variable.value for path, variable in record.items()}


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
