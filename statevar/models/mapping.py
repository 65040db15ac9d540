"""`map_values` and `stack_modules`: copies of a model that hold other values."""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.attributes import attributes
from statevar.core.cell import Layout
from statevar.core.composite import first_arrays
from statevar.core.constraints import unconstrained
from statevar.core.construction import first_array
from statevar.core.forms import Form, is_inexact
from statevar.core.quantities import unit_name
from statevar.core.settings_key import equality_key, settings_key, usual_parts
from statevar.core.stored import is_abstract, presents_another_value, transform_of
from statevar.core.structure import PyTree
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.core.watch import note_read
from statevar.engine.blueprint import Place, Planner, Planning, run_steps
from statevar.errors import MismatchError, StateError
from statevar.graph import trees
from statevar.graph.callables import Function, held_by
from statevar.graph.filters import Filter, select
from statevar.graph.module import Module
from statevar.graph.paths import Graph, Target, join
from statevar.graph.variable_attributes import note_attribute_read
from statevar.graph.walk import is_stateful
from statevar.models.interception import interceptors
from statevar.pickles import public
from statevar.transforms.wrapper import api_boundary, require_callable

T = TypeVar("T")


class _New(NamedTuple):
    """What the copy of a variable is to hold."""

    value: PyTree
    #: Whether that is what it stores, and so passes through no transform or setter.
    is_stored: bool


@public
@api_boundary
def map_values(fn: Function, target: T, *others: Target, only: Filter | None = None) -> T:
    """A copy of `target` whose variables hold `fn(value, *values of the others)`.

    The variables that `only` leaves out are shared with `target`, so statistics and random streams
    go on. Ties stay ties. Inside a transform, gradients flow to the original.

    Args:
        fn: It may change the shape and the dtype. Of a value that is a dict, it gets each item.
        target: A variable, a module or a container of them.
        *others: Targets with variables at the same paths, or dicts by path, such as gradients.
        only: A filter, as in `variables`.

    Examples:
        >>> model = sv.Module()
        >>> model.w, model.calls = sv.TrainVar(1.0), sv.Variable(0.0)
        >>> half = sv.map_values(lambda a: a.astype(jnp.bfloat16), model, only=sv.TrainVar)
        >>> half.w, half.calls is model.calls
        (TrainVar(bfloat16[], 1), True)
    """
    require_callable(fn, "map_values")
    graph, other_graphs = Graph(target), [Graph(_as_target(other)) for other in others]
    new = {}
    for path, variable in select(graph, [] if only is None else [only]).items():
        sources = [variable, *(_counterpart(other, graph, variable) for other in other_graphs)]
        try:
            new[id(variable)] = _mapped(fn, sources)
        except Exception as error:
            error.add_note(f"fn was given {path!r}: {variable!r}. To leave it out, pass only=.")
            raise
    return _copy(target, graph, new)


def _counterpart(other: Graph, graph: Graph, variable: Variable) -> Variable:
    for path in graph.paths_of(variable):
        if isinstance(found := other.find(path), _Given) and transform_of(variable) is not None:
            raise StateError(
                f"The array for {path!r} would be a raw one, but fn gets constrained values. Give "
                "a target in place of the dict, or change .raw inside sv.temporarily."
            )
        if found is not None:
            return found
    raise MismatchError(
        f"Another target has no variable at {graph.paths_of(variable)[0]!r}. Its paths look like "
        f"{list(other.variables)[:3]}."
    )


def _mapped(fn: Function, sources: list[Variable]) -> _New:
    def apply(*values: PyTree) -> PyTree:
        if type(values[0]) in trees.DICTS:
            items = [apply(*(value[key] for value in values)) for key in values[0]]
            return trees.with_children(values[0], items)
        return unwrap(fn(*values))

    if any(map(is_abstract, sources)):
        return _New(jax.eval_shape(apply, *map(_abstract_value, sources)), is_stored=False)
    values = [source.value for source in sources]
    result = apply(*values)
    if result is values[0]:  # a transform and its inverse would round it
        return _New(access.read(sources[0]._cell), is_stored=True)
    if transform_of(sources[0]) is not None or sources[0].prior is not None:
        if unit_name(result) != unit_name(values[0]):
            raise StateError("fn changed the unit in which the transform or the prior is given.")
        if transform_of(sources[0]) is not None and _is_narrower(result, values[0]):
            return _New(_narrow_raw(sources[0], values[0], result), is_stored=True)
    return _New(result, is_stored=False)


def _is_narrower(new: Any, old: Any) -> bool:
    are_arrays = isinstance(new, jax.Array) and isinstance(old, jax.Array)
    return are_arrays and new.shape == old.shape and is_inexact(new) and new.itemsize < old.itemsize


def _narrow_raw(variable: Variable, old: jax.Array, new: jax.Array) -> jax.Array:
    """A cast may round a value onto its bound. So where `fn` only cast, the raw value is cast."""
    wide = new.astype(old.dtype)
    rounding = jnp.where(new == old.astype(new.dtype), old - wide, 0)
    value = wide + jax.lax.stop_gradient(rounding)
    return unconstrained(transform_of(variable), value, variable._cell).astype(new.dtype)


class _Given(Variable):
    """An array that was given by path."""


def _as_target(other: Target) -> Target:
    is_by_path = type(other) is dict and not any(map(is_stateful, trees.leaves(other, is_stateful)))
    return {path: _Given(value) for path, value in other.items()} if is_by_path else other


def _abstract_value(variable: Variable) -> PyTree:
    avals = [access.typed(part).aval for part in variable._cell.parts]
    arrays = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return jax.eval_shape((variable._cell.form or Form(None, None)).value, arrays)


@public
@api_boundary
def stack_modules(targets: Iterable[T]) -> T:
    """One target whose variables have a new first axis for the members, as `vmap` would make it.

    The members must have the same structure and settings. A variable that they all share, such as
    a random stream, stays shared.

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
            stacked = jax.tree.map(lambda *x: jnp.stack(x), *(access.read(v._cell) for v in rows))
            form = variable._cell.form  # it has its dicts in their order
            stacked = stacked if form is None else form.stored(jax.tree.leaves(stacked))
            new[id(variable)] = _New(stacked, is_stored=True)
    return _copy(members[0], graphs[0], new)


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
        avals = [access.typed(part).aval for part in variable._cell.parts]
        form = variable._cell.form or Form(None, None)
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


def _copy(target: T, graph: Graph, new: dict[int, _New]) -> T:
    copier = _Copier(graph, new)
    place = copier.plan(target)
    # A shared variable goes on belonging to the original, for messages and for ties.
    shared = [v._cell for v in graph.variables.values() if id(v) not in new]
    owners = [cell.owners for cell in shared]
    copied: Any = run_steps(copier.steps, None, None)[place]
    for cell, before in zip(shared, owners, strict=True):
        cell.owners = before
    for assign in copier.assignments:
        assign()
    return copied


class _Copier(Planner):
    """It copies as a transform does its result, so closures and bound methods follow the copy."""

    def __init__(self, graph: Graph, new: dict[int, _New]) -> None:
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
        value, is_stored = self._new[id(variable)]
        note_attribute_read(variable, "trainable")
        transform_place = yield transform_of(variable)

        def make(transform: Any) -> Variable:
            subject = f"the copy of {variable._cell}"
            form = Form.of(value, transform)
            if form is None:
                arrays = [first_array(value, None, subject)]
            else:
                arrays = first_arrays(
                    Form(form.structure, None) if is_stored else form, value, None, subject
                )
            layouts = _layouts(variable, [array.aval.shape for array in arrays])
            twin = variable._from_arrays(
                form, arrays, layouts, variable._ready, variable._cell.site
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
            f"Cannot map {twin._cell}: its class computes .value, and has no setter to undo that. "
            "Give it one, or leave it out with only=."
        ) from error


def _layouts(variable: Variable, shapes: Sequence[tuple[int, ...]]) -> list[Layout]:
    """Batch axes and names carry over if the rank is the same, or a first axis came or went."""
    parts = variable._cell.parts
    if len(parts) != len(shapes):
        return [Layout()] * len(shapes)
    layouts = []
    for part, new in zip(parts, shapes, strict=True):
        binding = access.typed(part)
        old, layout = binding.aval.shape, binding.layout._replace(sharding=None)
        if old and old[1:] == new:
            layouts.append(layout.without_axis(0))
        elif new and new[1:] == old:
            layouts.append(layout.with_axis(0))
        else:
            is_transposed = new != old and sorted(map(str, new)) == sorted(map(str, old))
            layouts.append(layout if len(new) == len(old) and not is_transposed else Layout())
    return layouts
