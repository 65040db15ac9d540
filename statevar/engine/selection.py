"""What a derivative is taken with respect to, and the structure in which it comes back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statevar._util import trees
from statevar._util.trees import PyTree, is_stateful
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.engine.capture import TraceFrame
from statevar.errors import DTypeError, MismatchError, StateError
from statevar.graph.dropped import warn_of_dropped_members
from statevar.graph.filters import variables
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap
from statevar.state.constraints import Bijector, inverse, keep_exact
from statevar.state.containers import VarDict, VarList
from statevar.state.forms import PLAIN, Form, is_inexact
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.terms import Marked, unmarked
from statevar.state.variable import TrainVar, Variable, is_frozen
from statevar.state.view import RawView, VariableView


def is_variable(value: object) -> bool:
    return isinstance(value, Variable)


def gradient_structure(tree: PyTree, *, with_frozen: bool = False) -> PyTree:
    """`tree` as its gradient is laid out, with the variables and arrays themselves as leaves.

    A module becomes a dict of its `TrainVar`s that are not frozen, and containers of variables
    become plain ones. A variable's `raw` stands for the variable, whose gradient is the raw one.
    """

    def opened(leaf: object) -> PyTree:
        if isinstance(leaf, Marked):
            return gradient_structure(leaf.target, with_frozen=with_frozen)
        if isinstance(leaf, Module):
            found = variables(leaf, TrainVar).items()
            return {path: v for path, v in found if with_frozen or not is_frozen(v)}
        if isinstance(leaf, RawView):
            return leaf.origin
        if isinstance(leaf, VarDict | VariableStack):
            return dict(leaf.items())
        return list(leaf) if isinstance(leaf, VarList) else leaf

    return trees.map_leaves(opened, tree, _is_target)


def _is_target(node: object) -> bool:
    return is_stateful(node) or isinstance(node, VariableStack | Marked)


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
            "wrt has nothing to differentiate. A module gives only its TrainVars that are not "
            "frozen; for others pass sv.variables(module, filter)."
        )


def paired_leaves(
    structure: PyTree,
    given: PyTree,
    subject: str,
    may_lack: Callable[[Variable], bool] = lambda variable: False,
) -> Iterator[tuple[Any, Any]]:
    """Pair the leaves of a `gradient_structure` with those of `given`, which `subject` names."""
    if structure is None:
        return
    level = None if is_variable(structure) else trees.branches(structure)
    if level is None:
        yield structure, given
    elif isinstance(structure, dict):
        keys = given.keys() if isinstance(given, dict) else set()
        absent = {key: item for key, item in structure.items() if key not in keys}
        missing = [
            key for key, item in absent.items() if not (is_variable(item) and may_lack(item))
        ]
        unexpected = [key for key in keys if key not in structure]
        if not isinstance(given, dict) or missing or unexpected:
            raise MismatchError(
                f"{subject} should be a dict with an entry for each variable: missing {missing}, "
                f"unexpected {unexpected}."
            )
        for key, item in structure.items():
            if key in keys:
                yield from paired_leaves(item, given[key], f"{subject}[{key!r}]", may_lack)
    else:
        if type(given) is dict:  # it stands for a list, in the order that JAX gives its values
            given = [given[key] for key in sorted(given)]
        theirs = trees.branches(given)
        if theirs is None or len(theirs.children) != len(level.children):
            raise MismatchError(f"{subject} should have {len(level.children)} entries.")
        for i, (item, entry) in enumerate(zip(level.children, theirs.children, strict=True)):
            yield from paired_leaves(item, entry, f"{subject}[{i}]", may_lack)


def differentiated_cells(variable: Variable) -> list[Cell]:
    """Of a structured value, only the inexact arrays have a derivative."""
    if variable._form.structure is None:
        return list(variable._cells)
    return [cell for cell in variable._cells if is_inexact(access.type_of(cell))]


def arrays_by_cell(variable: Variable, given: PyTree, subject: str) -> dict[Cell, Any]:
    """The arrays in a variable's entry of a gradient, or of anything with that structure."""
    if variable._form.structure is None:
        return {variable._cells[0]: given}
    leaves = variable._form.leaves(given, f"{variable._subject} in {subject}")
    arrays = dict(zip(variable._cells, leaves, strict=True))
    return {cell: arrays[cell] for cell in differentiated_cells(variable)}


class _Entry(NamedTuple):
    """How one leaf's result is made from those of the primals. It holds no variable."""

    #: For each array, its place among the primals.
    places: list[int | None]
    form: Form = PLAIN
    #: What stands in the other places: the indices of a sparse matrix suit its gradient too.
    fixed: Sequence[object] = ()

    def build(self, results: Sequence[object]) -> PyTree:
        fixed = iter(self.fixed)
        arrays = [next(fixed) if place is None else results[place] for place in self.places]
        return self.form.stored(arrays)


class _LatestSelection(threading.local):
    #: When the oldest variable of this thread's latest derivative was made.
    oldest = -1


latest_selection = _LatestSelection()


class Selection:
    """The arrays and variables in `tree`, as the flat list of primals that JAX differentiates.

    Attributes:
        structured: Gives one result for each primal in the structure of a gradient. It keeps no
            variable alive.
        nnx_objects: The unwrapped ones of which the function gets copies.
    """

    nnx_objects: Sequence[Any] = ()

    def __init__(self, tree: PyTree, fixed: PyTree = None) -> None:
        """`fixed` has the function's other arguments."""
        self._tree, self._fixed = tree, fixed
        self._structure = gradient_structure(tree)
        self.primals: list[Any] = []
        #: The place of each among the primals. A variable that occurs twice has one place.
        self._cells: dict[Cell, int] = {}
        self._views: dict[int, tuple[VariableView, int]] = {}
        self._in_own_terms = in_own_terms(tree, trees.leaves(self._structure, is_variable))
        #: For the cells whose primal is the value, and not the raw one, their transforms.
        self._transforms: dict[Cell, Bijector] = {}
        entries = trees.map_leaves(self._add, self._structure, is_variable)
        self.structured = functools.partial(_built, entries)
        latest_selection.oldest = min((cell.born for cell in self._cells), default=-1)

    def _add(self, leaf: object) -> _Entry:
        if not isinstance(leaf, Variable):
            return _Entry([self._new_place(leaf)])
        if isinstance(leaf, VariableView):
            # A view stands for a change to its origin, so that overlapping views add up.
            if id(leaf) not in self._views:
                self._views[id(leaf)] = leaf, self._new_place(jnp.zeros(leaf.shape, leaf.dtype))
            return _Entry([self._views[id(leaf)][1]])
        chosen = differentiated_cells(leaf)
        for cell in chosen:
            if cell not in self._cells:
                primal = access.read(cell)
                if leaf in self._in_own_terms:
                    primal, self._transforms[cell] = (
                        leaf._form.presented(primal),
                        leaf._form.transform,
                    )
                self._cells[cell] = self._new_place(primal)
        fixed = [access.read(cell) for cell in leaf._cells if cell not in chosen]
        places = [self._cells.get(cell) for cell in leaf._cells]
        return _Entry(places, leaf._form.unconstrained, fixed)

    def _new_place(self, primal: object) -> int:
        self.primals.append(primal)
        return len(self.primals) - 1

    def cells(self) -> list[Cell]:
        return [*self._cells, *(view._differentiated_cell() for view, _ in self._views.values())]

    def require_inexact(self) -> None:
        for cell in self.cells():
            if not is_inexact(aval := access.type_of(cell)):
                raise DTypeError(
                    f"Cannot differentiate with respect to {cell}, whose dtype is "
                    f"{aval.dtype}. Leave it out, or give it a floating dtype."
                )

    def install(self, frame: TraceFrame, tracers: Sequence[jax.Array]) -> tuple[PyTree, PyTree]:
        """Put the tracers into the variables. Gives `tree` with the others in it, and `fixed`."""
        values = {cell: tracers[place] for cell, place in self._cells.items()}
        presented = {cell: values.pop(cell) for cell in self._transforms}
        for view, place in self._views.values():
            cell = view._differentiated_cell()
            origin = values[cell] if cell in values else access.read(cell)
            values[cell] = origin + view._spread(tracers[place])
        for cell, value in values.items():
            frame.substitute(cell, value)
        # These come last, since a transform may have variables of its own among the others.
        for cell, value in presented.items():
            transform = self._transforms[cell]
            frame.substitute(cell, keep_exact(transform, inverse(transform, value), value))

        tree = _without_marks(self._tree)
        taken = {*self._cells.values(), *(place for _, place in self._views.values())}
        if len(taken) == len(tracers):
            return tree, self._fixed
        arrays = (tracer for place, tracer in enumerate(tracers) if place not in taken)
        tree = trees.map_leaves(
            lambda leaf: leaf if is_stateful(leaf) else next(arrays), tree, is_stateful
        )
        return tree, self._fixed

    def flattened(self, given: PyTree, subject: str) -> list[jax.Array]:
        """The inverse of `structured`. Tangents given twice for one variable must be the same."""
        found: dict[int, object] = {}
        for leaf, value in paired_leaves(self._structure, given, subject):
            if isinstance(leaf, VariableView):
                arrays = {self._views[id(leaf)][1]: value}
            elif isinstance(leaf, Variable):
                by_cell = arrays_by_cell(leaf, value, subject)
                arrays = {self._cells[cell]: array for cell, array in by_cell.items()}
            else:
                arrays = {len(found): value}  # places were given out in this order
            if any(found.setdefault(place, x) is not x for place, x in arrays.items()):
                raise StateError(
                    f"{subject} has two different entries for {leaf._subject}. Give one."
                )
        return [unwrap(found[place]) for place in range(len(self.primals))]


def _without_marks(tree: PyTree) -> PyTree:
    """A function that is differentiated at `sv.constrained(model)` is given the model."""
    return trees.map_leaves(unmarked, tree, _is_target, keep_unchanged=True)


def _built(entries: PyTree, results: Sequence[object]) -> PyTree:
    return trees.map_leaves(lambda entry: entry.build(results), entries, _is_entry)


def _is_entry(node: object) -> bool:
    return isinstance(node, _Entry)
