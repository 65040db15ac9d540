"""Tracing a model abstractly, for its dataflow. Nothing is computed and no variable changes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from statevar._util import trees
from statevar._util.trees import is_stateful
from statevar._util.user_code import warn
from statevar.cells.cell import Cell
from statevar.engine.capture import Staged, StagingFrame, stage
from statevar.graph.paths import Graph, Target
from statevar.models.copies import copy_with
from statevar.reports.dataflow.graph import Dataflow, Node
from statevar.reports.dataflow.layers import Anatomy
from statevar.reports.dataflow.operations import Flattener, Value
from statevar.reports.dataflow.recorder import Recorder, mapped
from statevar.reports.dataflow.shapes import ADVICE, ARRAYS, Inputs, readings
from statevar.reports.dataflow.state import State
from statevar.state.stored import variable_of
from statevar.state.terms import unmarked
from statevar.state.variable import TrainVar, Variable


def inspect_model(
    model: Target,
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    method: str | None,
    depth: int | None,
) -> tuple[Anatomy, Dataflow | None]:
    """The layers of a model and, if there is anything to call it with, their dataflow."""
    model = unmarked(model)
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth must be None or an int from 0 up, but got {depth!r}.")
    if not inputs and kwargs is None and method is None:
        return Anatomy(model), None
    method = method or "__call__"
    if not callable(getattr(model, method, None)):
        Anatomy(model)  # refuses what is no model
        raise TypeError(
            f"{type(model).__name__} has no {method} to trace. Name one of its methods with "
            "method=, or leave out the inputs for the structure alone."
        )
    (inputs, kwargs), (anatomy, recorder, staged) = _first_that_traces(
        model, method, inputs, kwargs
    )
    if staged.blueprint.changes is not None and staged.blueprint.grows() in Graph(model):
        # The call makes variables, as a lazy layer does. A copy gets them, as abstract ones.
        grown = copy_with(model, Graph(model), {})
        _traced(grown, method, inputs, kwargs).staged.result_shapes(adds=True)
        anatomy, recorder, staged = _traced(grown, method, inputs, kwargs)
    named = _named_inputs(tuple(inputs), dict(kwargs or {}))
    return anatomy, _dataflow(anatomy, recorder, staged, named, depth)


class _Trace(NamedTuple):
    anatomy: Anatomy
    recorder: Recorder
    staged: Staged


def _first_that_traces(
    model: Target, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[Inputs, _Trace]:
    first, *others = readings(getattr(model, method), inputs, kwargs or {})
    try:
        return first, _traced(model, method, *first)
    except Exception as error:
        for other in others:
            with contextlib.suppress(Exception):
                return other, _traced(model, method, *other)
            error.add_note(ADVICE)
        raise


def _traced(
    model: Target, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> _Trace:
    anatomy = Anatomy(model)
    arguments = tuple(inputs), dict(kwargs or {})
    arrays = [leaf for _, leaf in _named_inputs(*arguments) if not isinstance(leaf, Variable)]
    recorder, frame = Recorder(anatomy), StagingFrame(commits=False, may_add=True)

    def forward(*tracers: jax.Array) -> None:
        remaining = iter(tracers)
        args, keywords = mapped(
            lambda x: next(remaining) if isinstance(x, ARRAYS) else x, arguments
        )
        run = functools.partial(getattr(model, method), *args, **keywords)
        recorder.record(anatomy.root, method, run)

    with recorder.intercepting(module for module, _ in anatomy.modules.values()):
        staged, _ = stage(forward, arrays, frame)
    return _Trace(anatomy, recorder, staged)


def _dataflow(
    anatomy: Anatomy,
    recorder: Recorder,
    staged: Staged,
    named: list[tuple[str, Any]],
    depth: int | None,
) -> Dataflow:
    arrays = [(name, leaf) for name, leaf in named if not isinstance(leaf, Variable)]
    values = [Value(var.aval) for var in staged.jaxpr.invars]
    given = values[len(staged.closure) :]
    starts = {
        v: Node("input", name, aval=v.aval) for (name, _), v in zip(arrays, given, strict=True)
    }
    variables_given = {id(leaf): name for name, leaf in named if isinstance(leaf, Variable)}
    strays = []
    for item, value in zip(staged.closure, values, strict=False):
        variable = item.variable() if isinstance(item, Cell) else None
        key = id(variable)
        for role, names in (("weight", anatomy.parameters), ("input", variables_given)):
            if isinstance(item, Cell) and key in names:
                shown = variable_of(item)._form.presented_type(value.aval)
                starts[value] = Node(role, item.path_below(names[key]), aval=shown)
        if isinstance(variable, TrainVar) and value not in starts:
            strays.append(item)
    if strays:
        warn(
            f"The call uses TrainVars that the model has no path to, such as {strays[0]}, so the "
            "report leaves them out. Hold their layer itself in an attribute, not only a function "
            "such as sv.jit(layer)."
        )
    flattener = Flattener(recorder.calls)
    results = flattener.run(staged.jaxpr, values)
    old = _by_path(zip(staged.closure, values, strict=False), anatomy)
    new = _by_path(zip(staged.writes, results, strict=False), anatomy)
    state = State(flattener.operations, old, new)
    return Dataflow(flattener.operations, starts, state, depth)


def _by_path(pairs: Iterable[tuple[object, Value]], anatomy: Anatomy) -> dict[str, Value]:
    """Of cells and constants with their values, those that are the model's own variables."""
    found = {}
    for item, value in pairs:
        if isinstance(item, Cell) and id(item.variable()) in anatomy.parameters:
            found[item.path_below(anatomy.parameters[id(item.variable())])] = value
    return found


def _named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The arrays and variables of a call, in the order in which `mapped` visits them."""
    named: list[tuple[str, Any]] = []
    for tree in (args[0] if len(args) == 1 else args, kwargs):
        for keys, leaf in trees.leaves_with_keys(tree, is_stateful):
            if isinstance(leaf, (*ARRAYS, Variable)):
                named.append(("input" + jax.tree_util.keystr(keys), leaf))
    return [("input", named[0][1])] if len(named) == 1 else named
