"""Copying a model around new values for some of its variables."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from statevar._util.trees import PyTree, is_stateful
from statevar.cells import access
from statevar.cells.cell import Layout
from statevar.cells.watch import note_read
from statevar.engine.blueprint import Place, Planner, Planning, run_steps
from statevar.errors import StateError
from statevar.graph.paths import Graph
from statevar.models.interception import interceptors
from statevar.state.construction import first_arrays
from statevar.state.forms import Form
from statevar.state.module import Module
from statevar.state.stored import is_abstract, presents_another_value
from statevar.state.variable import Variable
from statevar.state.view import VariableView

T = TypeVar("T")


class NewValue(NamedTuple):
    """What the copy of a variable is to hold."""

    value: PyTree
    #: Whether that is what it stores, and so passes through no transform or setter.
    is_stored: bool
    #: Whether it has a new first axis, for the members of a stack.
    is_stack: bool = False


def copy_with(target: T, graph: Graph, new: dict[int, NewValue]) -> T:
    """`new` goes by a variable's id. The variables that it lacks are shared with `target`."""
    copier = _Copier(graph, new)
    place = copier.plan(target)
    # A shared variable goes on belonging to the original, for messages and for ties.
    shared = [v._watch_state for v in graph.variables.values() if id(v) not in new]
    owners = [state.owners for state in shared]
    copied: Any = run_steps(copier.steps, None, None)[place]
    for state, before in zip(shared, owners, strict=True):
        state.owners = before
    for assign in copier.assignments:
        assign()
    return copied


class _Copier(Planner):
    """It copies as a transform does its result, so closures and bound methods follow the copy."""

    def __init__(self, graph: Graph, new: dict[int, NewValue]) -> None:
        super().__init__(since=0)
        self._graph, self._new = graph, new
        #: The setters of subclasses, which need the copies to have their attributes.
        self.assignments: list[Callable[[], None]] = []

    def _is_outer(self, obj: Any) -> bool:
        if isinstance(obj, Variable):
            return not isinstance(obj, VariableView) and id(obj) not in self._new
        return is_stateful(obj) and obj not in self._graph

    def array(self, value: jax.Array) -> Place:
        return self._step(lambda: value)

    def _note_module(self, module: Module, place: Place) -> None:
        self._step(lambda twin: _note_original(twin, module), place)

    def _blank_variable(self, variable: Variable) -> Planning:
        value, is_stored, is_stack = self._new[id(variable)]
        note_read(variable, "trainable")
        transform_place = yield variable._form.transform

        def make(transform: Any) -> Variable:
            subject = f"the copy of {variable._subject}"
            form = Form.of(value, transform)
            arrays = first_arrays(form.unconstrained if is_stored else form, value, None, subject)
            if is_stack:
                form = form.for_stack([array.aval for array in arrays], 0, variable._subject)
            layouts = _layouts(variable, [array.aval.shape for array in arrays])
            twin = variable._from_arrays(
                form, arrays, layouts, variable._ready, variable._watch_state.site
            )
            if presents_another_value(variable) and not is_stored and not is_abstract(twin):
                self.assignments.append(lambda: _assign(twin, value))
            return twin

        return self._step(make, transform_place)


def _note_original(twin: Module, original: Module) -> None:
    """A trace that reads an attribute of the copy depends on that of the original.

    And to `capture` and reports, a call of the copy is one of the original.
    """
    if twin._watch_state.home is not None or interceptors():
        twin._watch_state.original = weakref.ref(original)


def _assign(twin: Variable, value: PyTree) -> None:
    try:
        twin.value = value
    except AttributeError as error:
        raise StateError(
            f"Cannot map {twin._subject}: its class computes .value, and has no setter to undo "
            "that. Give it one, or leave it out with only=."
        ) from error


def _layouts(variable: Variable, shapes: Sequence[tuple[int, ...]]) -> list[Layout]:
    """Batch axes and names carry over if the rank is the same, or a first axis came or went."""
    cells = variable._cells
    if len(cells) != len(shapes):
        return [Layout()] * len(shapes)
    layouts = []
    for cell, new in zip(cells, shapes, strict=True):
        binding = access.typed(cell)
        old, layout = binding.aval.shape, binding.layout.unplaced()
        if old and old[1:] == new:
            layouts.append(layout.without_axis(0))
        elif new and new[1:] == old:
            layouts.append(layout.with_axis(0))
        else:
            is_transposed = new != old and sorted(map(str, new)) == sorted(map(str, old))
            layouts.append(layout if len(new) == len(old) and not is_transposed else Layout())
    return layouts
