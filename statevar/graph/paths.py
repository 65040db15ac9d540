"""The path of each variable of a target, such as `blocks.0.w`.

Paths are the keys of checkpoints, so neither their spelling nor their order may change.
"""

from __future__ import annotations

import collections
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from statevar.cells.watch import note_read
from statevar.cells.watch_state import MEMBERS, Watched
from statevar.errors import StateError
from statevar.graph.hidden import warn_if_it_hides_state, warn_of_state_on_classes
from statevar.state.assignment import warn_if_items_were_replaced
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.terms import Marked, unmarked
from statevar.state.variable import Variable
from statevar.state.view import VariableView
from statevar.state.walk import NODES, contents

#: A variable, a module, or any list, tuple or dict of them.
Target: TypeAlias = Variable | Module | Marked | Sequence[Any] | Mapping[Any, Any]

#: The path of a target that is itself a variable.
ROOT_PATH = "value"

# Cross-links multiply paths without limit, so an object is entered by its shortest paths only:
# at most this many, and none that is this many steps longer than it need be.
_MOST_ALIASES = 256
_LONGEST_DETOUR = 6

#: These can hide no state, and a log may hold very many of them.
_DATA = frozenset({bool, int, float, str, type(None)})
_is_number = re.compile("[0-9]{1,30}").fullmatch


def join(path: str, label: str) -> str:
    return f"{path}.{label}" if path else label


def natural_order(path: str) -> tuple[list[tuple[int, int | str]], str]:
    """A sort key that puts `blocks.2` before `blocks.10`, and numbers before names."""
    parts = path.split(".")
    return [(0, int(part)) if _is_number(part) else (1, part) for part in parts], path


def children(node: Any, opaque: list[object] | None = None) -> dict[str, Any]:
    """What a path can lead to from `node`, by the label of that step.

    Other objects that might hold state are added to `opaque`.
    """
    if isinstance(node, Watched):
        note_read(node, MEMBERS)
    items: Iterable[tuple[Any, Any]] = contents(node)
    if isinstance(node, VariableStack) and not node._has_own_keys:
        items = enumerate(node.values())  # ids differ from one run to the next
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        items = zip(node._fields, node, strict=True)
    keys, kept = [], []
    for key, child in items:
        if isinstance(child, NODES):
            keys.append(key)
            kept.append(unmarked(child))
        elif opaque is not None and type(child) not in _DATA:
            # A prior's function may well read variables that belong elsewhere.
            is_prior = key == "prior" and isinstance(node, Variable) and callable(child)
            opaque += [] if is_prior else [child]
    if not kept:  # as for most variables, which are most of a model
        return {}
    return dict(zip(labels(keys), kept, strict=True))


def labels(keys: list[Any]) -> list[str]:
    """Path steps for sibling keys. None equals another, or starts with another and a dot."""
    plain = [key if isinstance(key, str) else _label_of_object(key) for key in keys]
    counts = collections.Counter(plain)
    if len(counts) == len(plain) and not any(not text or "." in text for text in plain):
        return plain

    def clashes(text: str) -> bool:
        prefixes = (text[: dot.start()] for dot in re.finditer(r"\.", text))
        return not text or counts[text] > 1 or any(prefix in counts for prefix in prefixes)

    if not any(map(clashes, plain)):
        return plain
    quoted = []
    for key, text in zip(keys, plain, strict=True):
        # Once some are quoted, a key that only looks quoted, or like an object, must be too.
        needs_quotes = isinstance(key, str) and (clashes(key) or key.startswith(('"', "<")))
        quoted.append(json.dumps(key, ensure_ascii=False) if needs_quotes else text)
    if len(set(quoted)) < len(quoted):
        raise StateError(f"The keys {keys} cannot be told apart in a path. Use strings or ints.")
    return quoted


def _label_of_object(key: Any) -> str:
    is_int = hasattr(key, "__index__") and not isinstance(key, bool)
    return str(int(key)) if is_int else f"<{key!r}>"


class _Found(NamedTuple):
    path: str
    node: Any
    #: The first module on the way here, with its path.
    outermost: tuple[str, Module] | None = None


class Graph:
    """One search of a target. It goes level by level, so it meets shortest paths first.

    Attributes:
        variables: Each variable once, under its shortest path, in natural order.
        modules: The same for modules. The target itself has the empty path.
    """

    def __init__(self, target: Target, *, ends_at_views: bool = False) -> None:
        """With `ends_at_views`, a view counts among the variables, and is not looked into."""
        if not isinstance(target, NODES):
            raise TypeError(
                "A target is a variable, a module, or a list, tuple or dict of them, but got "
                f"{type(target).__name__}. Derive your class from sv.Module, wrap a Flax model "
                "with sv.from_nnx or sv.from_linen, or pass the variables."
            )
        target = self._target = unmarked(target)
        #: By the id of each object: its children, and the length of its shortest path.
        self._edges: dict[int, dict[str, Any]] = {}
        self._depths: dict[int, int] = {}
        found: list[_Found] = []
        opaque: list[object] = []
        level, depth = [_Found("", target)], 0
        while level:
            for _, node, _ in level:
                is_end = ends_at_views and isinstance(node, VariableView)
                self._edges[id(node)] = {} if is_end else children(node, opaque)
                self._depths[id(node)] = depth
            found += level
            level, depth = self._next_level(level), depth + 1
        found.sort(key=lambda item: natural_order(item.path))
        self.modules = {path: node for path, node, _ in found if isinstance(node, Module)}
        self.variables: dict[str, Variable] = {
            path or ROOT_PATH: node
            for path, node, _ in found
            if _is_stored(node) or (ends_at_views and isinstance(node, VariableView))
        }
        self._outermost = {id(node): outermost for _, node, outermost in found}
        for obj in opaque:
            warn_if_it_hides_state(obj, self._edges)
        for module in self.modules.values():
            warn_if_items_were_replaced(module, self._edges[id(module)])
        warn_of_state_on_classes(self.modules.values(), self._edges)

    def _next_level(self, parents: list[_Found]) -> list[_Found]:
        """The children not met before, each under the alphabetically first of its paths."""
        level: dict[int, _Found] = {}
        for parent_path, parent, outermost in parents:
            if outermost is None and isinstance(parent, Module):
                outermost = parent_path, parent
            for label, child in self._edges[id(parent)].items():
                if id(child) in self._edges:
                    continue
                path, best = join(parent_path, label), level.get(id(child))
                if best is None or _precedes(path, best.path, child):
                    level[id(child)] = _Found(path, child, outermost)
        return list(level.values())

    def __contains__(self, node: object) -> bool:
        return id(node) in self._edges

    def find(self, path: str) -> Variable | None:
        """The variable that `path` leads to, by any of its paths."""
        if path == ROOT_PATH and _is_stored(self._target):
            return self._target
        nodes = self._nodes_on(path)
        return nodes[-1] if nodes and _is_stored(nodes[-1]) else None

    def node_at(self, path: str) -> Any:
        """The module, container or variable that `path` leads to, or None."""
        return (self._nodes_on(path) or [None])[-1] if path else self._target

    def modules_on(self, path: str) -> list[Module]:
        """The modules that `path` passes through, the target included."""
        return [node for node in self._nodes_on(path) if isinstance(node, Module)]

    def outermost_module(self, variable: Variable) -> tuple[str, Module] | None:
        """The first module on the variable's path, with its own path."""
        return self._outermost[id(variable)]

    def _nodes_on(self, path: str) -> list[Any]:
        """Empty if `path` leads nowhere."""
        nodes, label = [self._target], None
        for part in path.split("."):  # a label may itself have dots in it
            label = part if label is None else f"{label}.{part}"
            edges = self._edges[id(nodes[-1])]
            if label in edges:
                nodes.append(edges[label])
                label = None
        return nodes if label is None else []

    def paths_of(self, member: Variable | Module) -> list[str]:
        """Every path to a variable or module that passes no object twice, shortest first."""
        return self._aliases[id(member)]

    @functools.cached_property
    def _aliases(self) -> dict[int, list[str]]:
        members = *self.variables.items(), *self.modules.items()
        aliases = {id(member): [path] for path, member in members}
        visits: collections.Counter[int] = collections.Counter()
        #: Each path still to be followed, with the ids of the objects along it.
        pending: collections.deque[tuple[str, tuple[int, ...]]] = collections.deque()
        pending.append(("", (id(self._target),)))
        while pending:
            parent_path, trail = pending.popleft()
            for label, child in self._edges[trail[-1]].items():
                if id(child) in trail:
                    continue
                path = join(parent_path, label)
                if id(child) in aliases and path != aliases[id(child)][0]:
                    aliases[id(child)].append(path)
                visits[id(child)] += 1
                is_direct = len(trail) <= self._depths[id(child)] + _LONGEST_DETOUR
                if is_direct and self._edges[id(child)] and visits[id(child)] <= _MOST_ALIASES:
                    pending.append((path, (*trail, id(child))))
        return aliases


def _is_stored(node: object) -> bool:
    """A view has no value of its own."""
    return isinstance(node, Variable) and not isinstance(node, VariableView)


def _precedes(path: str, other: str, node: object) -> bool:
    # Paths go on past a module or container, so the dot that follows takes part in the order.
    end = "" if isinstance(node, Variable) else "."
    return path + end < other + end
