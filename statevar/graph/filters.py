"""`variables`, and the filter language that every function which selects variables shares."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from statevar.core.stack import VariableStack
from statevar.core.variable import Variable
from statevar.graph.paths import Graph, Target
from statevar.pickles import public

Filter: TypeAlias = "type | str | Callable[[str, Any], bool] | tuple[Filter, ...]"


@public
def variables(target: Target, *filters: Filter) -> VariableStack:
    """The variables of `target`, keyed by path, each once and in a stable order.

    Args:
        target: A variable, a module, or any list, tuple or dict of them.
        *filters: All must match. Each is a class, a glob on the path (`*` crosses dots), a
            predicate `(path, variable)`, or a tuple meaning any of these. A shared variable
            matches by any of its paths.

    Examples:
        >>> model = sv.Module()
        >>> model.layers = [{"w": sv.TrainVar(1.0), "mean": sv.Variable(0.0)}]
        >>> list(sv.variables(model))
        ['layers.0.mean', 'layers.0.w']
        >>> list(sv.variables(model, sv.TrainVar, "layers.*"))
        ['layers.0.w']
    """
    stack = VariableStack(select(Graph(target), filters))
    stack._closed_to_others = True
    return stack


def select(graph: Graph, filters: Sequence[Filter]) -> dict[str, Variable]:
    """The variables of `graph` that match all the filters, by path."""
    check_filters(filters)
    selected = {}
    for path, variable in graph.variables.items():
        paths = functools.partial(graph.paths_of, variable)
        if all(matches(given, variable, paths) for given in filters):
            selected[path] = variable
    return selected


def check_filters(filters: Sequence[object]) -> None:
    for given in filters:
        if isinstance(given, tuple):
            check_filters(given)
        elif isinstance(given, Variable) or not (isinstance(given, str) or callable(given)):
            raise TypeError(
                "A filter is a class, a glob, a predicate (path, variable) or a tuple of them, "
                f"but got {type(given).__name__}."
            )


def matches(given: Filter, variable: Variable | None, paths: Callable[[], Sequence[str]]) -> bool:
    """`paths` is only called if the filter needs it: finding a variable's aliases is slow."""
    if isinstance(given, tuple):
        return any(matches(option, variable, paths) for option in given)
    if isinstance(given, type):
        return isinstance(variable, given)
    if isinstance(given, str):
        return any(path == given or fnmatch.fnmatchcase(path, given) for path in paths())
    return any(given(path, variable) for path in paths())
