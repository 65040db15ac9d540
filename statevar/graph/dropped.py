"""Finding the members of a stack that have left the model from which `variables` took them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from statevar._util.user_code import warn
from statevar.graph.paths import Graph, Target
from statevar.state.stack import VariableStack
from statevar.state.terms import Marked
from statevar.state.walk import is_container, walk


class Dropped(NamedTuple):
    #: Whether another variable has taken its path.
    is_replaced: bool
    message: str


def dropped_members(target: Target) -> Iterator[Dropped]:
    """Of each stack in `target`. To train or save one of these does nothing for the model."""
    graphs: dict[int, Graph] = {}
    for stack, _, _ in walk(target, is_container, kinds=(list, tuple, dict, Marked)):
        if not isinstance(stack, VariableStack):
            continue
        for key, variable in stack.items():
            source = stack._sources.get(variable._cells[0])
            if source is None or (module := source.module()) is None:
                continue
            graph = graphs[id(module)] = graphs.get(id(module)) or Graph(module)
            if variable not in graph:
                message = (
                    f"The variable {key!r} has left the {type(module).__name__} from which "
                    "sv.variables took it, so it is not what that model computes with. Call "
                    "sv.variables again, and make a new optimizer or Checkpointer."
                )
                yield Dropped(graph.find(source.path) is not None, message)


def warn_of_dropped_members(target: Target) -> None:
    first = next(dropped_members(target), None)
    if first is not None:
        warn(first.message)
