"""What a derivative is taken with respect to, and the structure in which it comes back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.cell import Cell
from statevar.core.containers import VarDict, VarList
from statevar.core.stack import VariableStack
from statevar.core.variable import TrainVar, Variable
from statevar.core.view import VariableView
from statevar.engine.capture import TraceFrame
from statevar.errors import DTypeError, MismatchError, StateError
from statevar.graph import trees
from statevar.graph.dropped import warn_of_dropped_members
from statevar.graph.filters import variables
from statevar.graph.module import Module
from statevar.graph.paths import Target
from statevar.graph.trees import PyTree
from statevar.graph.walk import is_stateful


def is_variable(value: object) -> bool:
    return isinstance(value, Variable)


def gradient_structure(tree: PyTree) -> PyTree:
    """`tree` as its gradient is laid out, with the variables and arrays themselves as leaves.

    A module becomes a dict of its `TrainVar`s, and containers of variables become plain ones.
    """

    def opened(leaf: object) -> PyTree:
        if isinstance(leaf, Module):
            return dict(variables(leaf, TrainVar))
        if isinstance(leaf, VarDict | VariableStack):
            return dict(leaf.items())
        return list(leaf) if isinstance(leaf, VarList) else leaf

    return trees.map_leaves(opened, tree, lambda x: is_stateful(x) or isinstance(x, VariableStack))


def differentiated_leaves(tree: PyTree) -> list[Any]:
    """The arrays and variables that a gradient with respect to `tree` has an entry for."""
    return trees.leaves(gradient_structure(tree), is_variable)


def check_target(wrt: Target) -> None:
    """Refuse a `wrt` that is not made of variables."""
    leaves = differentiated_leaves(wrt)
    for leaf in leaves:
        if not isinstance(leaf, Variable):
            raise TypeError(
                f"wrt takes variables, modules and containers of them, not {type(leaf).__name__}."
                " Pass the variable itself, not its .value; for arguments use argnums."
            )
    warn_of_dropped_members(wrt)
    if not leaves:
        raise StateError(
            "wrt has nothing to differentiate. A module gives only its TrainVars; "
            "for others pass sv.variables(module, filter)."
        )


def paired_leaves(structure: PyTree, given: PyTree, subject: str) -> Iterator[tuple[Any, Any]]:
    """Pair the leaves of a `gradient_structure` with those of `given`, which `subject` names."""
    if structure is None:
        return
    level = None if is_variable(structure) else trees.branches(structure)
    if level is None:
        yield structure, given
    elif isinstance(structure, dict):
        keys = given.keys() if isinstance(given, dict) else set()
        if not isinstance(given, dict) or keys != structure.keys():
            missing = [key for key in structure if key not in keys]
            unexpected = [key for key in keys if key not in structure]
            raise MismatchError(
                f"{subject} should be a dict with an entry for each variable: missing {missing}, "
                f"unexpected {unexpected}."
            )
        for key, item in structure.items():
            yield from paired_leaves(item, given[key], f"{subject}[{key!r}]")
    else:
        if type(given) is dict:  # it stands for a list, in the order that JAX gives its values
            given = [given[key] for key in sorted(given)]
        theirs = trees.branches(given)
        if theirs is None or len(theirs.children) != len(level.children):
            raise MismatchError(f"{subject} should have {len(level.children)} entries.")
        for i, pair in enumerate(zip(level.children, theirs.children, strict=True)):
            yield from paired_leaves(*pair, f"{subject}[{i}]")


class _Selected(NamedTuple):
    variable: Variable
    #: Its place among the primals.
    place: int


class Selection:
    """The arrays and variables in `tree`, as the flat list of primals that JAX differentiates."""

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree
        self._structure = gradient_structure(tree)
        self.primals: list[Any] = []
        self._variables: dict[int, _Selected] = {}
        #: For each leaf, its place in `primals`. A variable that occurs twice has one place.
        self._places = [self._add(leaf) for leaf in trees.leaves(self._structure, is_variable)]

    def _add(self, leaf: object) -> int:
        if id(leaf) in self._variables:
            return self._variables[id(leaf)].place
        place = len(self.primals)
        if isinstance(leaf, Variable):
            self._variables[id(leaf)] = _Selected(leaf, place)
            # A view stands for a change to its origin, so that overlapping views add up.
            is_view = isinstance(leaf, VariableView)
            leaf = jnp.zeros(leaf.shape, leaf.dtype) if is_view else access.read(leaf._cell)
        self.primals.append(leaf)
        return place

    def cells(self) -> set[Cell]:
        return {variable._cell for variable, _ in self._variables.values()}

    def require_inexact(self) -> None:
        for variable, _ in self._variables.values():
            if not jnp.issubdtype(variable.dtype, jnp.inexact):
                raise DTypeError(
                    f"Cannot differentiate with respect to {variable._cell}, whose dtype is "
                    f"{variable.dtype}. Leave it out, or give it a floating dtype."
                )

    def install(self, frame: TraceFrame, tracers: Sequence[jax.Array]) -> PyTree:
        """Put the tracers into the variables, and give `tree` with the others in its arrays."""
        values: dict[Cell, jax.Array] = {}
        for variable, place in self._variables.values():
            if not isinstance(variable, VariableView):
                values[variable._cell] = tracers[place]
        for view, place in self._variables.values():
            if isinstance(view, VariableView):
                origin = values[view._cell] if view._cell in values else access.read(view._cell)
                values[view._cell] = origin + view._spread(tracers[place])
        for cell, value in values.items():
            frame.substitute(cell, value)

        taken = {selected.place for selected in self._variables.values()}
        if len(taken) == len(tracers):
            return self._tree
        arrays = (tracer for place, tracer in enumerate(tracers) if place not in taken)
        return trees.map_leaves(
            lambda leaf: leaf if is_stateful(leaf) else next(arrays), self._tree, is_stateful
        )

    def structured(self, results: Sequence[object]) -> PyTree:
        """One result for each primal, in the structure of a gradient."""
        places = iter(self._places)
        return trees.map_leaves(lambda _: results[next(places)], self._structure, is_variable)

    def flattened(self, given: PyTree, subject: str) -> list[jax.Array]:
        """The inverse of `structured`. Tangents given twice for one variable must be the same."""
        found: dict[int, object] = {}
        pairs = paired_leaves(self._structure, given, subject)
        for place, (leaf, value) in zip(self._places, pairs, strict=True):
            if found.setdefault(place, value) is not value:
                raise StateError(f"{subject} has two different entries for {leaf._cell}. Give one.")
        return [unwrap(found[place]) for place in range(len(self.primals))]
