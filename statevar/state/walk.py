"""The one walker: what a module, variable or container holds, and all that lies below it.

Nothing here recurses, since layers that each link to the next make a chain as long as the model.
Nothing here is watched either. A caller whose result depends on what it found calls `note_read`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from statevar._util.attributes import attributes
from statevar._util.trees import is_stateful
from statevar.cells.watch_state import Watched
from statevar.state.containers import VarDict, VarList
from statevar.state.terms import Marked
from statevar.state.variable import Variable
from statevar.state.view import VariableView

#: What a path can pass through.
NODES = (Variable, Watched, list, tuple, dict, Marked)


def is_container(value: object) -> bool:
    return isinstance(value, list | tuple | dict | Marked)


def contents(node: Any) -> Iterable[tuple[Any, Any]]:
    """What `node` holds directly, each with its index, key or attribute name."""
    if isinstance(node, dict):  # a subclass may have an order of its own, which paths follow
        return dict.items(node) if type(node) is VarDict else node.items()
    if isinstance(node, list | tuple):
        return enumerate(list.__iter__(node) if type(node) is VarList else node)
    own = attributes(node)
    if isinstance(node, VariableView):
        return [("origin", node.origin), ("index", node.index), *own.items()]
    if isinstance(node, Variable) and isinstance(node._form.transform, Watched):
        own["transform"] = node._form.transform  # it has variables of its own
    if isinstance(node, Watched):
        for name in type(node)._unwalked:
            own.pop(name, None)
    return own.items()


class Visit(NamedTuple):
    """An object that a walk has come to, and the way there."""

    node: Any
    key: Any = None
    parent: Visit | None = None

    def keys(self) -> tuple[Any, ...]:
        """The keys that lead here from the root of the walk."""
        keys, visit = [], self
        while visit.parent is not None:
            keys.append(visit.key)
            visit = visit.parent
        return tuple(reversed(keys))


def walk(
    root: object,
    enters: Callable[[Any], bool] = lambda node: True,
    kinds: tuple[type, ...] = NODES,
) -> Iterator[Visit]:
    """`root` and what lies below it, depth first and in order.

    An object that is held in several places is visited at each, but entered only at the first.

    Args:
        root: Where to start.
        enters: Whether to go on to what an object holds. It is asked after the visit.
        kinds: The classes of the objects to visit.
    """
    pending = [Visit(root)]
    entered: dict[int, object] = {}
    while pending:
        visit = pending.pop()
        yield visit
        node = visit.node
        if isinstance(node, NODES) and id(node) not in entered and enters(node):
            entered[id(node)] = node
            below = [
                Visit(item, key, visit) for key, item in contents(node) if isinstance(item, kinds)
            ]
            pending += reversed(below)


def members(owner: object) -> Iterator[Visit]:
    """The variables and modules that `owner` holds, directly or in containers."""
    for visit in walk(owner, enters=lambda node: node is owner or is_container(node)):
        if visit.parent is not None and is_stateful(visit.node):
            yield visit
