"""`map_values`: a copy of a model, with a function applied to its values."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statevar._util import trees
from statevar._util.quantities import unit_name
from statevar._util.trees import PyTree, is_stateful
from statevar.errors import MismatchError, StateError
from statevar.graph.callables import Function
from statevar.graph.filters import Filter, select
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Graph, Target
from statevar.models.copies import NewValue, copy_with
from statevar.state.arraylike import unwrap
from statevar.state.constraints import unconstrained
from statevar.state.forms import is_inexact
from statevar.state.stored import is_abstract
from statevar.state.terms import has_transform
from statevar.state.variable import Variable
from statevar.transforms.wrapper import api_boundary, require_callable

T = TypeVar("T", bound=Target)


@api_boundary
def map_values(fn: Function, target: T, *others: Target, only: Filter | None = None) -> T:
    """A copy of `target` whose variables hold `fn(value, *values of the others)`.

    The variables that `only` leaves out are shared with `target`, so statistics and random streams
    go on. Ties stay ties. Inside a transform, gradients flow to the original.

    The copy has modes and plain attributes of its own, and the closures and bound methods in it
    refer to the copy.

    Args:
        fn: It may change the shape and the dtype. Of a value that is a dict, it gets each item.
        target: A variable, a module or a container of them.
        *others: Targets with variables at the same paths, or dicts by path, such as gradients.
        only: A filter, as in `variables`.

    Returns:
        The copy.

    Raises:
        MathError: If one of the others lacks a path of the target.

    Examples:
        >>> model = sv.Module()
        >>> model.w, model.calls = sv.TrainVar(1.0), sv.Variable(0.0)
        >>> half = sv.map_values(lambda a: a.astype(jnp.bfloat16), model, only=sv.TrainVar)
        >>> half.w, half.calls is model.calls
        (TrainVar(bfloat16[], 1), True)
    """
    require_callable(fn, "map_values")
    graph, other_graphs = Graph(target), [Graph(_as_target(other)) for other in others]
    own, new = in_own_terms(target, graph.variables.values()), {}
    for path, variable in select(graph, [] if only is None else [only]).items():
        sources = [variable, *(_counterpart(other, graph, variable, own) for other in other_graphs)]
        try:
            new[id(variable)] = _mapped(fn, sources)
        except Exception as error:
            error.add_note(f"fn was given {path!r}: {variable!r}. To leave it out, pass only=.")
            raise
    return copy_with(target, graph, new)


def _counterpart(other: Graph, graph: Graph, variable: Variable, own: set[Variable]) -> Variable:
    is_raw = has_transform(variable) and variable not in own
    for path in graph.paths_of(variable):
        if isinstance(found := other.find(path), _Given) and is_raw:
            raise StateError(
                f"The array for {path!r} would be a raw one, but fn gets constrained values. Give "
                "a target in place of the dict. If the dict is in the model's own terms, give "
                "sv.constrained(target) as the target."
            )
        if found is not None:
            return found
    raise MismatchError(
        f"Another target has no variable at {graph.paths_of(variable)[0]!r}. Its paths look like "
        f"{list(other.variables)[:3]}."
    )


def _mapped(fn: Function, sources: list[Variable]) -> NewValue:
    def apply(*values: PyTree) -> PyTree:
        if type(values[0]) in trees.DICTS:
            items = [apply(*(value[key] for value in values)) for key in values[0]]
            return trees.with_children(values[0], items)
        return unwrap(fn(*values))

    if any(map(is_abstract, sources)):
        return NewValue(jax.eval_shape(apply, *map(_abstract_value, sources)), is_stored=False)
    values = [unwrap(source) for source in sources]
    result = apply(*values)
    if result is values[0]:  # a transform and its inverse would round it
        return NewValue(sources[0]._read_stored(), is_stored=True)
    if sources[0]._form.transform is not None or sources[0].prior is not None:
        if unit_name(result) != unit_name(values[0]):
            raise StateError("fn changed the unit in which the transform or the prior is given.")
        if sources[0]._form.transform is not None and _is_narrower(result, values[0]):
            return NewValue(_narrow_raw(sources[0], values[0], result), is_stored=True)
    return NewValue(result, is_stored=False)


def _is_narrower(new: Any, old: Any) -> bool:
    are_arrays = isinstance(new, jax.Array) and isinstance(old, jax.Array)
    return are_arrays and new.shape == old.shape and is_inexact(new) and new.itemsize < old.itemsize


def _narrow_raw(variable: Variable, old: jax.Array, new: jax.Array) -> jax.Array:
    """A cast may round a value onto its bound. So where `fn` only cast, the raw value is cast."""
    wide = new.astype(old.dtype)
    rounding = jnp.where(new == old.astype(new.dtype), old - wide, 0)
    value = wide + jax.lax.stop_gradient(rounding)
    return unconstrained(variable._form.transform, value, variable._subject).astype(new.dtype)


class _Given(Variable):
    """An array that was given by path."""


def _as_target(other: Any) -> Target:
    is_by_path = type(other) is dict and not any(map(is_stateful, trees.leaves(other, is_stateful)))
    return {path: _Given(value) for path, value in other.items()} if is_by_path else other


def _abstract_value(variable: Variable) -> PyTree:
    avals = variable._stored_types()
    arrays = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return jax.eval_shape(variable._form.value, arrays)
