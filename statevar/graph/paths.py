"""Walking a target to find its variables and their paths."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import json
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from statevar.core.access import warn
from statevar.core.attributes import attributes
from statevar.core.stack import VariableStack
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.core.watch import MEMBERS, note_read
from statevar.errors import StateError
from statevar.graph.module import NODES, Module, own_attributes

#: The path of a target that is itself a variable.
ROOT_PATH = "value"

# Cross-links multiply paths without limit, so an object is entered by its shortest paths only:
# at most this many, and none that is this many steps longer than it need be.
_MOST_ALIASES = 256
_LONGEST_DETOUR = 6

_DATA = frozenset({bool, int, float, str, type(None)})
_is_number = re.compile("[0-9]{1,30}").fullmatch


def join(path: str, label: str) -> str:
    return f"{path}.{label}" if path else label


def natural_order(path: str) -> tuple[list[Any], str]:
    """A sort key that puts `blocks.2` before `blocks.10`."""
    parts = path.split(".")
    return [(0, int(part)) if _is_number(part) else (1, part) for part in parts], path


def children(node: Any, opaque: list[Any] | None = None) -> dict[str, Any]:
    """What a path can lead to from `node`, by the label of that step.

    Other objects that have attributes of their own are added to `opaque`.
    """
    items: Iterable[tuple[Any, Any]]
    if isinstance(node, Module):
        note_read(node, MEMBERS)
        items = own_attributes(node).items()
    elif isinstance(node, VariableView):
        items = [("origin", node.origin), ("index", node.index), *attributes(node).items()]
    elif isinstance(node, Variable):
        items = attributes(node).items()
    elif isinstance(node, VariableStack) and not node._has_own_keys:
        items = enumerate(node.values())
    elif isinstance(node, dict):
        items = node.items()
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        items = zip(node._fields, node, strict=True)
    else:
        items = enumerate(node)
    kept = []
    for key, child in items:
        if isinstance(child, NODES):
            kept.append((key, child))
        elif opaque is not None and type(child) not in _DATA:
            opaque.append(child)
    if not kept:  # as for most variables, which are most of a model
        return {}
    return dict(zip(labels([key for key, _ in kept]), (child for _, child in kept), strict=True))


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
    quoted = [
        json.dumps(key, ensure_ascii=False)
        if isinstance(key, str) and (clashes(key) or key.startswith(('"', "<")))
        else text
        for key, text in zip(keys, plain, strict=True)
    ]
    if len(set(quoted)) < len(quoted):
        raise StateError(f"The keys {keys} cannot be told apart in a path. Use strings or ints.")
    return quoted


def _label_of_object(key: Any) -> str:
    is_int = hasattr(key, "__index__") and not isinstance(key, bool)
    return str(int(key)) if is_int else f"<{key!r}>"


class Graph:
    """One walk of a target.

    Attributes:
        variables: Each variable once, under its shortest path, in natural order.
        modules: The same for modules. The target itself has the empty path.
    """

    def __init__(self, target: Any) -> None:
        if not isinstance(target, NODES):
            raise TypeError(
                "A target is a variable, a module, or a list, tuple or dict of them, but got "
                f"{type(target).__name__}. Derive your class from sv.Module, or pass its variables."
            )
        self._target: Any = target
        self._edges: dict[int, dict[str, Any]] = {}
        found: list[tuple[str, Any]] = []
        self._depths: dict[int, int] = {}
        opaque: list[Any] = []
        level = {id(target): ("", target)}
        for depth in itertools.count():
            if not level:
                break
            self._depths.update(dict.fromkeys(level, depth))
            found += level.values()
            self._edges.update({key: children(node, opaque) for key, (_, node) in level.items()})
            parents, level = level, {}
            for key, (path, _) in parents.items():
                for label, child in self._edges[key].items():
                    step, best = join(path, label), level.get(id(child))
                    is_new = id(child) not in self._edges
                    if is_new and (best is None or _precedes(step, best[0], child)):
                        level[id(child)] = step, child
        found.sort(key=lambda item: natural_order(item[0]))
        self.modules = {path: node for path, node in found if isinstance(node, Module)}
        self.variables = {path or ROOT_PATH: node for path, node in found if _is_stored(node)}
        for obj in opaque:
            self._warn_if_it_hides_state(obj)

    def _warn_if_it_hides_state(self, obj: Any) -> None:
        """State that has no path would go untrained and unsaved, with nothing said."""
        name, nnx = type(obj).__name__, sys.modules.get("flax.nnx")
        if isinstance(obj, getattr(nnx, "Module", ())):
            warn(f"The Flax layer {name} is not trained or saved. Wrap it with sv.from_nnx.")
            return
        for member in _inside(obj):
            if (_is_stored(member) or isinstance(member, Module)) and id(member) not in self._edges:
                warn(
                    f"A {type(member).__name__} inside a {name} has no path, so it is not trained "
                    "or saved. Hold it in an sv.Module, or in a list, tuple or dict."
                )
                return

    def find(self, path: str) -> Variable | None:
        """The variable that `path` leads to, by any of its paths."""
        node = self._target
        if path == ROOT_PATH and _is_stored(node):
            return node
        label = None
        for part in path.split("."):
            label = part if label is None else f"{label}.{part}"
            if label in self._edges[id(node)]:
                node, label = self._edges[id(node)][label], None
        return node if label is None and _is_stored(node) else None

    def paths_of(self, variable: Variable) -> list[str]:
        """Every path to `variable` that passes no object twice, shortest first."""
        return self._aliases[id(variable)]

    @functools.cached_property
    def _aliases(self) -> dict[int, list[str]]:
        aliases = {id(v): [path] for path, v in self.variables.items()}
        visits: collections.Counter[int] = collections.Counter()
        pending: collections.deque[Any] = collections.deque([("", (id(self._target),))])
        while pending:
            path, trail = pending.popleft()
            for label, child in self._edges[trail[-1]].items():
                if id(child) in trail:
                    continue
                step = join(path, label)
                if id(child) in aliases and step != aliases[id(child)][0]:
                    aliases[id(child)].append(step)
                visits[id(child)] += 1
                is_direct = len(trail) <= self._depths[id(child)] + _LONGEST_DETOUR
                if is_direct and self._edges[id(child)] and visits[id(child)] <= _MOST_ALIASES:
                    pending.append((step, (*trail, id(child))))
        return aliases


def is_transformed(obj: Any) -> bool:
    """Whether a transform returned this. Its class is in a higher layer."""
    return callable(obj) and hasattr(type(obj), "recipe")


def _inside(obj: Any) -> Iterator[Any]:
    """What an object that has no paths plainly holds, or calls."""
    called: tuple[Any, ...] = ()
    if isinstance(obj, functools.partial):
        called = obj.func, *obj.args, *obj.keywords.values()
    elif isinstance(obj, types.MethodType):
        called = (obj.__self__,)
    elif is_transformed(obj):
        called = (obj.recipe[1],)
    elif isinstance(obj, set | frozenset | collections.deque):
        yield from obj
    elif isinstance(obj, types.MappingProxyType) or type(obj).__name__ == "FrozenDict":
        yield from obj.values()  # other mappings may load their values from a file
    elif not isinstance(obj, type | types.ModuleType) and not inspect.isroutine(obj):
        yield from (v for key, v in getattr(obj, "__dict__", {}).items() if not key.startswith("_"))
    for part in called:
        yield from (part,) if isinstance(part, NODES) else _inside(part)


def _is_stored(node: Any) -> bool:
    return isinstance(node, Variable) and not isinstance(node, VariableView)


def _precedes(path: str, other: str, node: Any) -> bool:
    # Paths go on past a module or container, so the dot that follows takes part in the order.
    end = "" if isinstance(node, Variable) else "."
    return path + end < other + end
