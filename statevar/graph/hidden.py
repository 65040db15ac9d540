"""Pointing out state that no path leads to. It would silently go untrained and unsaved."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from statevar.core.access import warn
from statevar.core.attributes import attributes
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.graph.callables import held_by
from statevar.graph.module import Module
from statevar.graph.walk import NODES


def warn_if_it_hides_state(obj: object, reached: Container[int]) -> None:
    """`obj` is held by a target but has no paths. `reached` has the ids of all that has one."""
    name, nnx = type(obj).__name__, sys.modules.get("flax.nnx")
    if isinstance(obj, getattr(nnx, "Module", ())):
        warn(f"The Flax layer {name} is not trained or saved. Wrap it with sv.from_nnx.")
        return
    for member in _inside(obj):
        is_state = isinstance(member, Variable | Module) and not isinstance(member, VariableView)
        if is_state and id(member) not in reached:
            warn(
                f"A {type(member).__name__} inside a {name} has no path, so it is not trained "
                "or saved. Hold it in an sv.Module, or in a list, tuple or dict."
            )
            return


def _inside(root: object) -> Iterator[object]:
    """What an object plainly holds, or calls."""
    pending: list[Any] = [root]
    while pending:
        obj = pending.pop()
        if isinstance(obj, NODES):
            yield obj
        elif isinstance(obj, set | frozenset | collections.deque):
            yield from obj
        elif isinstance(obj, types.MappingProxyType) or type(obj).__name__ == "FrozenDict":
            yield from obj.values()  # other mappings may load their values from a file
        elif isinstance(obj, type | types.ModuleType | types.FunctionType):
            continue
        else:
            pending += reversed(held_by(obj))
            yield from (value for name, value in attributes(obj).items() if name[:1] != "_")
