"""The form in which Optax sees the parameters: a dict by path, or nested dicts as under Flax."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from statevar._util.trees import PyTree
from statevar.graph.paths import Graph, Target
from statevar.state.stack import VariableStack


class Nesting:
    """Converts between `{path: array}` and what Optax is given."""

    def __init__(self, paths: Iterable[str], nested_in: Target | None) -> None:
        """`nested_in` is the optimizer's target, or None if Optax is to see the paths whole."""
        self._keys: dict[str, tuple[Hashable, ...]] = {path: (path,) for path in paths}
        if nested_in is not None:
            graph = Graph(nested_in)
            self._keys = {path: _keys_of(path, self._keys, graph) for path in self._keys}
        self._paths = {keys: path for path, keys in self._keys.items()}

    def nested(self, by_path: Mapping[str, Any]) -> PyTree:
        root: dict[Hashable, Any] = {}
        for path, value in by_path.items():
            *parents, last = self._keys[path]
            functools.reduce(lambda level, key: level.setdefault(key, {}), parents, root)[last] = (
                value
            )
        return root

    def by_path(self, tree: PyTree) -> dict[str, Any]:
        keys = self._keys.items()
        return {path: functools.reduce(operator.getitem, each, tree) for path, each in keys}

    def place_of(self, entries: Sequence[Any]) -> tuple[tuple[Hashable, ...], str | None]:
        """A leaf's keys in `Optimizer.state`, and the path of the parameter that it belongs to.

        Optax keeps such a leaf under the parameter's keys. Those become one, its path, so that the
        stored paths do not depend on the nesting.
        """
        keys = tuple(map(_bare, entries))
        is_of_dict = [isinstance(entry, jax.tree_util.DictKey) for entry in entries]
        for stop in range(len(keys), 0, -1):
            for start in range(stop):
                path = self._paths.get(keys[start:stop]) if all(is_of_dict[start:stop]) else None
                if path is not None:
                    return (*keys[:start], path, *keys[stop:]), path
        return keys or ("value",), None


def _bare(entry: object) -> Hashable:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _keys_of(path: str, paths: Mapping[str, object], graph: Graph) -> tuple[Hashable, ...]:
    """As in `nnx.state`, the items of a list go by number. A dict keeps the keys that it has."""
    keys: list[Hashable] = []
    parts = path.split(".")
    for i, part in enumerate(parts):
        if i + 1 < len(parts) and ".".join(parts[: i + 1]) in paths:
            return (*keys, ".".join(parts[i:]))  # a variable that holds others is a leaf itself
        holder = graph.node_at(".".join(parts[:i]))
        is_text = (
            isinstance(holder, dict) and not isinstance(holder, VariableStack) and part in holder
        )
        keys.append(int(part) if part.isdecimal() and not is_text else part)
    return tuple(keys)
