"""What a derivative is taken with respect to, and the structure in which it comes back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.cell import Cell
from statevar.core.containers import VarDict, VarList
from statevar.core.stack import VariableStack
from statevar.core.variable import TrainVar, Variable
from statevar.core.view import VariableView
from statevar.errors import DTypeError, MismatchError, StateError
from statevar.graph.blueprint import is_stateful
from statevar.graph.filters import variables
from statevar.graph.module import Module
from statevar.transforms.capture import TraceFrame


def map_leaves(function: Callable[[Any], Any], tree: Any, expand: bool) -> Any:
    """Map over the arrays, variables and modules of `tree`, keeping the order of its dicts.

    With `expand`, the result has the structure of a gradient: a module becomes a dict of its
    `TrainVar`s, and containers of variables become plain ones.
    """
    if isinstance(tree, Module) and expand:
        tree = variables(tree, TrainVar)
    if isinstance(tree, Variable | Module) or (is_stateful(tree) and not expand):
        return function(tree)
    holds_variables = isinstance(tree, VarList | VarDict | VariableStack)
    if type(tree) is dict or (holds_variables and isinstance(tree, dict)):
        return {key: map_leaves(function, item, expand) for key, item in tree.items()}
    if holds_variables:
        return [map_leaves(function, item, expand) for item in tree]
    if jax.tree_util.all_leaves([tree]):
        return function(tree)
    return jax.tree.map(
        lambda child: map_leaves(function, child, expand), tree, is_leaf=lambda x: x is not tree
    )


def leaves_of(tree: Any) -> list[Any]:
    """The arrays and variables that a gradient with respect to `tree` has an entry for."""
    found: list[Any] = []
    map_leaves(found.append, tree, expand=True)
    return found


def leaves_like(tree: Any, given: Any, subject: str) -> Iterator[tuple[Any, Any]]:
    """Pair the leaves of `tree` with those of `given`, which has its gradient's structure."""
    expected = map_leaves(_Leaf, tree, expand=True)

    def pairs(wanted: Any, got: Any, where: str) -> Iterator[tuple[Any, Any]]:
        if isinstance(wanted, _Leaf):
            yield wanted.value, got
        elif isinstance(wanted, dict):
            keys = got.keys() if isinstance(got, dict) else set()
            if not isinstance(got, dict) or keys != wanted.keys():
                raise MismatchError(
                    f"{subject}{where} should be a dict with an entry for each variable: missing "
                    f"{[k for k in wanted if k not in keys]}, "
                    f"unexpected {[k for k in keys if k not in wanted]}."
                )
            for key, item in wanted.items():
                yield from pairs(item, got[key], f"{where}[{key!r}]")
        elif wanted is not None:
            ours, theirs = _children(wanted), _children(got)
            if len(ours) != len(theirs) or jax.tree_util.all_leaves([got]):
                raise MismatchError(f"{subject}{where} should have {len(ours)} entries.")
            for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
                yield from pairs(a, b, f"{where}[{i}]")

    return pairs(expected, given, "")


class _Leaf:
    def __init__(self, value: Any) -> None:
        self.value = value


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda x: x is not node)


class Selection:
    """The arrays and variables in `tree`, as the flat list of primals that JAX differentiates."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self.primals: list[Any] = []
        self._variables: dict[int, tuple[Variable, int]] = {}
        #: For each leaf, its place in `primals`. A variable that occurs twice has one place.
        self._places = [self._add(leaf) for leaf in leaves_of(tree)]

    def _add(self, leaf: Any) -> int:
        if id(leaf) in self._variables:
            return self._variables[id(leaf)][1]
        if isinstance(leaf, Variable):
            self._variables[id(leaf)] = leaf, len(self.primals)
            # A view stands for a change to its origin, so that overlapping views add up.
            is_view = isinstance(leaf, VariableView)
            leaf = jnp.zeros(leaf.shape, leaf.dtype) if is_view else access.read(leaf._cell)
        self.primals.append(leaf)
        return len(self.primals) - 1

    def require_inexact(self) -> None:
        for variable, _ in self._variables.values():
            if not jnp.issubdtype(variable.dtype, jnp.inexact):
                raise DTypeError(
                    f"Cannot differentiate with respect to {variable._cell}, whose dtype is "
                    f"{variable.dtype}. Leave it out, or give it a floating dtype."
                )

    def install(self, frame: TraceFrame, tracers: Sequence[Any]) -> Any:
        """Put the tracers into the variables, and give `tree` with the others in its arrays."""
        values: dict[Cell, Any] = {}
        ordered = sorted(self._variables.values(), key=lambda x: isinstance(x[0], VariableView))
        for variable, place in ordered:
            cell, tracer = variable._cell, tracers[place]
            if isinstance(variable, VariableView):
                whole = values[cell] if cell in values else access.read(cell)
                tracer = whole + variable._spread(tracer)
            values[cell] = tracer
        for cell, value in values.items():
            frame.substitute(cell, value)
        taken = {place for _, place in self._variables.values()}
        arrays = iter([tracer for place, tracer in enumerate(tracers) if place not in taken])
        if len(taken) == len(tracers):
            return self._tree
        return map_leaves(
            lambda leaf: leaf if is_stateful(leaf) else next(arrays), self._tree, expand=False
        )

    def structured(self, results: Sequence[Any]) -> Any:
        """One result for each primal, in the structure of a gradient."""
        places = iter(self._places)
        return map_leaves(lambda _: results[next(places)], self._tree, expand=True)

    def flattened(self, given: Any, subject: str) -> list[Any]:
        """The inverse of `structured`. Tangents given twice for one variable must be the same."""
        found: dict[int, Any] = {}
        for place, (leaf, value) in zip(
            self._places, leaves_like(self._tree, given, subject), strict=True
        ):
            if found.setdefault(place, value) is not value:
                raise StateError(f"{subject} has two different entries for {leaf._cell}. Give one.")
        return [unwrap(found[place]) for place in range(len(self.primals))]
