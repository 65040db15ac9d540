"""`variables`, and the filter language that every function which selects variables shares."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from statevar._util.user_code import warn
from statevar.graph import flax_filters
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Graph, Target
from statevar.state.module import Module
from statevar.state.stack import FoundIn, VariableStack
from statevar.state.variable import Variable

#: Answers a class, a glob or a predicate for one candidate. None means that it cannot tell.
Test: TypeAlias = Callable[[Any], bool | None]


@dataclasses.dataclass(frozen=True)
class Not:
    """A filter that selects what another does not.

    Args:
        filter: Any filter that `variables` takes.

    Examples:
        >>> model = {"body": sv.TrainVar(1.0), "head": sv.TrainVar(1.0)}
        >>> list(sv.variables(model, sv.Not("head")))
        ['body']
    """

    filter: Filter

    def __post_init__(self) -> None:
        check_filters([self.filter])


#: A tuple holds filters, and selects what any of them does.
Filter: TypeAlias = type | str | Callable[[str, Any], bool] | Not | tuple[Any, ...]


def variables(target: Target, *filters: Filter) -> VariableStack:
    """The variables of `target`, keyed by path, each once and in a stable order.

    A shared variable appears once, under its shortest path, and the alphabetically first of those.
    Links to parents are followed, and so are a view's origin and variables among a variable's
    attributes. A target that is itself a variable has the path `value`. A key is quoted only if it
    would be ambiguous beside its siblings.

    A glob must match the whole path. In a model with many cross-links, filters try at most the 256
    shortest paths to each module, and none that is more than 6 steps longer than the shortest.

    Args:
        target: A variable, a module, or any list, tuple or dict of them.
        *filters: All must match. Each is a class, a glob on the path (`*` crosses dots), a
            predicate `(path, variable)`, `Not` of a filter, or a tuple meaning any of these. The
            class of a layer selects the variables below it. Flax's classes and NNX's filters
            work too. A shared variable matches by any of its paths.

    Returns:
        A dict from paths to variables, in natural order, so `blocks.2` comes before `blocks.10`.
        Its method `dict_data` gives the values, and `assign` sets them.

    Raises:
        TypeError: If the target or a filter is of another kind.

    Examples:
        >>> model = sv.Module()
        >>> model.layers = [{"w": sv.TrainVar(1.0), "mean": sv.Variable(0.0)}]
        >>> list(sv.variables(model))
        ['layers.0.mean', 'layers.0.w']
        >>> list(sv.variables(model, sv.TrainVar, "layers.*"))
        ['layers.0.w']
    """
    graph = Graph(target)
    stack = VariableStack(select(graph, filters))
    stack._closed_to_others = True
    if marked := in_own_terms(target, stack.values()):
        stack._keys_in_own_terms = frozenset(path for path, v in stack.items() if v in marked)
    for path, variable in stack.items():
        if (outermost := graph.outermost_module(variable)) is not None:
            prefix, module = outermost
            below = path.removeprefix(prefix).removeprefix(".")
            stack._sources[variable._cells[0]] = FoundIn(weakref.ref(module), below)
    return stack


def select(graph: Graph, filters: Sequence[Filter]) -> dict[str, Variable]:
    """The variables of `graph` that match all the filters, by path."""
    selected = matching(graph, filters)
    if filters:
        warn_of_idle_filters(filters, tests_of(graph))
    return selected


def matching(graph: Graph, filters: Sequence[Filter]) -> dict[str, Variable]:
    """`select`, for a caller that has its own answer to filters that select nothing."""
    check_filters(filters)
    return {
        path: graph.variables[path]
        for path, test in tests_of(graph).items()
        if all(matches(given, test) for given in filters)
    }


def tests_of(graph: Graph) -> dict[str, Test]:
    return {path: functools.partial(_test, graph, v) for path, v in graph.variables.items()}


def check_filters(filters: Sequence[object]) -> None:
    for given in _simple_filters(filters):
        if isinstance(given, Variable | Module) or not (isinstance(given, str) or callable(given)):
            raise TypeError(
                "A filter is a class, a glob, a predicate (path, variable), sv.Not of a filter or "
                f"a tuple of filters, but got {type(given).__name__}."
            )


def matches(given: Filter, test: Test) -> bool | None:
    """Whether a filter selects the candidate that `test` answers for, or None if that is open."""
    given = _translated(given)
    if isinstance(given, Not):
        answer = matches(given.filter, test)
        return None if answer is None else not answer
    if not isinstance(given, tuple):
        return test(given)
    result: bool | None = False
    for option in given:
        answer = matches(option, test)
        if answer:
            return True
        result = None if answer is None else result
    return result


def glob_matches(glob: str, paths: Iterable[str]) -> bool:
    return any(path == glob or fnmatch.fnmatchcase(path, glob) for path in paths)


def _test(graph: Graph, variable: Variable, given: Any) -> bool:
    if isinstance(given, type):
        if flax_filters.is_instance(variable, given):
            return True
        if issubclass(given, Variable) or flax_filters.is_variable_type(given):
            return False  # which saves finding the variable's aliases, and that is slow
        layers = (layer for path in graph.paths_of(variable) for layer in graph.modules_on(path))
        return any(flax_filters.is_instance(layer, given) for layer in layers)
    if isinstance(given, str):
        return glob_matches(given, graph.paths_of(variable))
    return any(ask(given, path, variable) for path in graph.paths_of(variable))


def ask(predicate: Callable[[Any, Any], bool], path: str, variable: Variable) -> bool:
    if flax_filters.is_nnx_filter(predicate):
        return flax_filters.ask(predicate, path, variable)
    return bool(predicate(path, variable))


def _translated(given: Any) -> Any:
    """NNX's ways to combine filters as ours, so that they may hold our classes too."""
    if not flax_filters.is_nnx_filter(given):
        return given
    match type(given).__name__:
        case "Not":
            return Not(given.predicate)
        case "Any":
            return given.predicates
        case "All":
            return Not(tuple(map(Not, given.predicates)))
        case "OfType":
            return given.type
    return given


def _simple_filters(filters: Iterable[Any]) -> Iterator[Any]:
    """The classes, globs and predicates that the filters are made of."""
    for given in map(_translated, filters):
        if isinstance(given, tuple | Not):
            yield from _simple_filters(given if isinstance(given, tuple) else [given.filter])
        else:
            yield given


def warn_of_idle_filters(filters: Sequence[Filter], tests: Mapping[str, Test]) -> None:
    """Selecting nothing is fine, but not by a filter that was plainly meant to select something."""

    def selects_any(given: object) -> bool:
        return any(test(given) for test in tests.values())

    for given in _simple_filters(filters):
        if isinstance(given, str):
            if selects_any(given):
                continue
            if selects_any(f"{given}.*"):
                warn(
                    f"The glob {given!r} selects nothing, since it must match a whole path. "
                    f"For all that is below it, write '{given}.*'."
                )
            # On its own, a misspelt glob shows at once. Within a filter it would not.
            elif given not in filters and selects_any(meant := _respelt(given, tests)):
                warn(f"The glob {given!r} selects nothing. Did you mean {meant!r}?")
        elif (reason := flax_filters.why_idle(given)) and not selects_any(given):
            warn(f"The filter {given!r} selects nothing. {reason}")


def _respelt(glob: str, paths: Iterable[str]) -> str:
    """`glob` with the model's names for those that look like slips of the keyboard."""
    names = {name for path in paths for name in path.split(".")}
    parts = glob.split(".")
    for i, part in enumerate(parts):
        if part.isalpha() and part not in names:  # `layer3` may just be missing from a small model
            alike = [name for name in names if name.startswith(part[0])]  # no encoder for decoder
            parts[i] = next(iter(difflib.get_close_matches(part, alike, 1, cutoff=0.75)), part)
    return ".".join(parts)
