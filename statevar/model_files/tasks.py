"""Making the objects of a file's nodes in any order, with cycles, and without recursing."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any

from statevar.model_files.index import Index, Node, named_items

#: Yields the nodes that it needs, is sent their objects, and returns its own. References can chain
#: through a whole model, which is deeper than Python recurses.
Task = Generator[Any, Any, Any]


class _Cycle(Exception):
    """A node is needed for its own parts. An object on the way has to be filled in later."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _is_its_own_object(node: Any) -> bool:
    """A plain value, or a list of them."""
    parts = node if type(node) is list else [node]
    return not any(type(part) in (list, dict) for part in parts)


class Builder:
    """Runs the task of each node once. A subclass says what those tasks are."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._made: dict[int, Any] = {}
        self._started: set[int] = set()
        self._postponed: list[tuple[Any, Task]] = []

    def _make(self, node: Any) -> Task:
        raise NotImplementedError

    def _attributes(self, node: Node, obj: Any) -> Task:
        raise NotImplementedError

    def _whole(self, root: Any) -> Any:
        (model,) = self._run(root, self._all([root]))
        while self._postponed:
            self._run(*self._postponed.pop())
        return model

    def _run(self, node: Any, task: Task) -> Any:
        """Run `task`, and a task for each node that it asks for, on a stack of our own."""
        stack, result, cycle = [(node, task)], None, None
        try:
            while stack:
                node, task = stack[-1]
                try:
                    needed = task.send(result) if cycle is None else task.throw(cycle)
                except StopIteration as stop:
                    result, cycle = stop.value, None
                except _Cycle as error:
                    if error.node is node:
                        raise ValueError("it is made from itself") from None
                    cycle = error
                else:
                    stack.append((needed, self._build(needed)))
                    result = cycle = None
                    continue
                stack.pop()
        except Exception as error:
            raise self._index.mistake(node, error) from error
        return result

    def _all(self, nodes: Iterable[Any]) -> Task:
        """The object of each node. Those that are not made yet are asked for."""
        objects = []
        for node in nodes:
            if type(node) is dict and "$ref" in node:
                node = self._index.target(node)
            if _is_its_own_object(node):
                objects.append(node)
            elif id(node) in self._made:
                objects.append(self._made[id(node)])
            elif id(node) in self._started:
                raise _Cycle(node)
            else:
                objects.append((yield node))
        return objects

    def _build(self, node: Any) -> Task:
        self._started.add(id(node))
        try:
            made = self._made[id(node)] = yield from self._make(node)
        finally:
            self._started.remove(id(node))
        return made

    def _fill(self, node: Any, obj: Any, fill: Callable[[Any, Any], Task]) -> Task:
        """Make `obj` known while it is blank, so that its parts can refer back to it."""
        self._made[id(node)] = obj
        try:
            yield from fill(node, obj)
        except _Cycle as cycle:
            self._postponed.append((node, fill(node, obj)))
            if "$codec" in cycle.node and fill != self._attributes:
                raise  # a codec must get its containers whole
        return obj

    def _named(self, node: Node) -> Task:
        items = named_items(node)
        return dict(zip(items, (yield from self._all(items.values())), strict=True))
