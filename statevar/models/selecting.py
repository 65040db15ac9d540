"""`modules`, `freeze` and `unfreeze`: the filter language applied to layers and to weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from statevar.errors import StateError
from statevar.graph import flax_filters
from statevar.graph.filters import (
    Filter,
    Test,
    ask,
    check_filters,
    glob_matches,
    matches,
    select,
    warn_of_idle_filters,
)
from statevar.graph.paths import Graph, Target
from statevar.state.module import Module
from statevar.state.special_attributes import set_trainable
from statevar.state.variable import TrainVar
from statevar.state.view import RawView, VariableView
from statevar.state.walk import is_container, walk

T = TypeVar("T", bound=Target)


def modules(target: Target, *filters: Filter) -> dict[str, Module]:
    """The modules of `target` by path, each once. The target itself has the empty path.

    Args:
        target: A module, or any list, tuple or dict of them.
        *filters: As in `variables`. A class selects its instances, and a predicate is given
            `(path, module)`.

    Returns:
        A dict from paths to modules. The layers inside a Linen module are not in it.

    Examples:
        >>> from flax import nnx
        >>> layers = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
        >>> model = sv.from_nnx(nnx.Sequential(*layers))
        >>> list(sv.modules(model, nnx.Dropout))
        ['layers.1']
    """
    check_filters(filters)
    graph = Graph(target)
    tests = module_tests(graph)
    warn_of_idle_filters(filters, tests)
    return {path: graph.modules[path] for path, test in tests.items() if selects(filters, test)}


def selects(filters: Sequence[Filter], test: Test) -> bool:
    return all(matches(given, test) for given in filters)


def module_tests(graph: Graph) -> dict[str, Test]:
    def test(module: Module, given: Any) -> bool:
        # A class needs no aliases, which are slow to find.
        return layer_test(module, [] if isinstance(given, type) else graph.paths_of(module), given)

    return {path: functools.partial(test, module) for path, module in graph.modules.items()}


def layer_test(layer: Any, paths: Sequence[str], given: Any) -> bool:
    if isinstance(given, type):
        return flax_filters.is_instance(layer, given)
    if isinstance(given, str):
        return glob_matches(given, paths)
    return any(ask(given, path, layer) for path in paths)


def freeze(target: T, *filters: Filter) -> T:
    """Stop training the `TrainVar`s that the filters select, and return `target`.

    A frozen variable is left out of a module's gradient, and no optimizer changes it, even one that
    was made earlier. Statistics, such as those of batch norm, go on: `eval()` stops those.

    A frozen variable that is itself named in `wrt=` is still differentiated. Model files and
    pickles keep the flag, while checkpoints hold only values.

    Args:
        target: A variable, a module, or any list, tuple or dict of them.
        *filters: As in `variables`. With none, all its `TrainVar`s are selected.

    Returns:
        `target`.

    Examples:
        >>> model = sv.Module()
        >>> model.body, model.head = sv.TrainVar(2.0), sv.TrainVar(3.0)
        >>> _ = sv.freeze(model, "body")
        >>> sv.grad(lambda: model.body * model.head, wrt=model)()
        {'head': Array(2., dtype=float32)}
    """
    _set_all(target, filters, False)
    return target


def unfreeze(target: T, *filters: Filter) -> T:
    """Train the `TrainVar`s that the filters select again, and return `target`.

    Args:
        target: A variable, a module, or any list, tuple or dict of them.
        *filters: As in `variables`. With none, all its `TrainVar`s are selected.

    Returns:
        `target`.

    Examples:
        >>> w = sv.freeze(sv.TrainVar(1.0))
        >>> w.trainable, sv.unfreeze(w).trainable
        (False, True)
    """
    _set_all(target, filters, True)
    return target


def _set_all(target: Target, filters: Sequence[Filter], trainable: bool) -> None:
    action = "unfreeze" if trainable else "freeze"
    refuse_views(target, action)
    graph = Graph(target)
    weights = [v for v in select(graph, filters).values() if isinstance(v, TrainVar)]
    if filters and not weights:
        paths = [path for path, v in graph.variables.items() if isinstance(v, TrainVar)]
        raise StateError(
            f"The filters given to sv.{action} select no TrainVar. All of them must match, and a "
            f"tuple means any. The paths look like {paths[:3]}."
        )
    for variable in weights:
        set_trainable(variable, trainable)


def refuse_views(target: Target, action: str) -> None:
    """A view in a target stands for its whole origin, which would be more than was asked."""
    for item, _, _ in walk(target, is_container):
        if isinstance(item, VariableView) and not isinstance(item, RawView):
            raise StateError(
                f"sv.{action} acts on whole variables, but got a view of {item._subject}. Pass its "
                "origin, or give that part a variable of its own."
            )
