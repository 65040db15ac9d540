"""A model's layers as a tree, with the variables that each one holds itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from statevar._util.dtypes import is_key
from statevar.graph.flax_filters import is_random_stream
from statevar.graph.paths import Graph, Target, join
from statevar.interop.flax_base import FlaxWrapper
from statevar.state.module import Module
from statevar.state.variable import Variable
from statevar.state.walk import walk


@dataclasses.dataclass(eq=False)
class Layer:
    path: str
    type: str
    parent: Layer | None = None
    variables: list[Variable] = dataclasses.field(default_factory=list)
    inner: dict[str, Layer] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.depth: int = 0 if self.parent is None else self.parent.depth + 1

    def child(self, label: str, type_name: str) -> Layer:
        if label not in self.inner:
            self.inner[label] = Layer(join(self.path, label), type_name, self)
        return self.inner[label]

    def at(self, path: str) -> Layer:
        """The layer at `path` below a Linen module. Its type is known only once it is called."""
        layer = self
        for label in filter(None, path.split(".")):
            layer = layer.child(label, "Module")
        return layer

    def walk(self) -> Iterator[Layer]:
        """This layer and those below it, in the order of their attributes."""
        pending = [self]
        while pending:
            layer = pending.pop()
            yield layer
            pending += reversed(layer.inner.values())

    def lineage(self) -> Iterator[Layer]:
        layer: Layer | None = self
        while layer is not None:
            yield layer
            layer = layer.parent


class Anatomy:
    """The layers of a target.

    Attributes:
        modules: Each module, with its layer, by its id.
        parameters: The path of each variable that counts as a parameter, by its id. Random
            streams do not count.
    """

    def __init__(self, target: Target) -> None:
        graph = Graph(target)
        self.root = Layer("", type(target).__name__)
        self.modules: dict[int, tuple[Module, Layer]] = {}
        self.parameters = {id(v): path for path, v in graph.variables.items() if _counts(v)}
        paths = {id(module): path for path, module in graph.modules.items() if _counts(module)}
        pending = [(target, self.root)]
        while pending:
            node, layer = pending.pop()
            if isinstance(node, Module):
                self.modules[id(node)] = node, layer
            scopes = node._scopes() if isinstance(node, FlaxWrapper) else {}
            for member in _members(node):
                if id(member) in self.parameters:
                    layer.at(scopes.get(id(member), "")).variables.append(member)
                elif id(member) in paths and _leads_to(graph, layer.path, paths[id(member)]):
                    label = paths[id(member)].removeprefix(join(layer.path, ""))
                    pending.append((member, layer.child(label, type(member).__name__)))


def _members(owner: Target) -> Iterator[Any]:
    """What `owner` holds, itself included, each once and without entering another module."""
    visits = walk(owner, enters=lambda node: node is owner or not isinstance(node, Module))
    return iter({id(node): node for node, _, _ in visits}.values())


def _leads_to(graph: Graph, parent: str, path: str) -> bool:
    """Whether `parent` is the last module on `path`. A shared module has one place in the tree."""
    above = path
    while above:
        above = above.rpartition(".")[0]
        if not above or above in graph.modules:
            return above == parent
    return False


def _counts(member: Variable | Module) -> bool:
    """False of random streams."""
    if is_random_stream(member):
        return False
    return isinstance(member, Module) or not member._form.is_plain or not is_key(member.dtype)
