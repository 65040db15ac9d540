"""`plot_network`: the dataflow of a model as a Graphviz graph."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import graphviz

from statevar import _jax
from statevar._compat import pickled_as
from statevar.graph.paths import Target
from statevar.reports.counts import traits
from statevar.reports.dataflow.captions import caption, caption_of_routine
from statevar.reports.dataflow.folding import folded
from statevar.reports.dataflow.graph import Dataflow, Node
from statevar.reports.dataflow.layers import Anatomy, Layer
from statevar.reports.dataflow.operations import Call
from statevar.reports.dataflow.state import short_names
from statevar.reports.dataflow.tracing import inspect_model
from statevar.reports.render.tables import printable, size_text
from statevar.state.variable import Variable

_COLOURS = {
    "input": "#8dd3c7",
    "output": "#8dd3c7",
    "weight": "#ffffff",
    "conv": "#fb9a8f",
    "dense": "#fdb462",
    "embedding": "#fccde5",
    "attention": "#d4a6d5",
    "recurrent": "#ffed6f",
    "norm": "#cfcbe8",
    "activation": "#ffffb3",
    "pool": "#9cc5e0",
    "resize": "#9cc5e0",
    "dropout": "#d9d9d9",
    "operation": "#ccebc5",
    "block": "#b3de69",
    "routine": "#bfe3f2",
    "other": "#e8e8e8",
}
_SHAPES = {"input": "oval", "output": "oval", "weight": "note"}
_CLUSTER_COLOURS = ("#f6f7f9", "#eaedf2")
_FONT = "Helvetica"
_CARRIED = {"style": "dashed", "color": "#b2502d", "fontcolor": "#b2502d"}
_MOST_NAMES = 4


@pickled_as("plot")
class _Digraph(graphviz.Digraph):  # type: ignore[misc]
    """Says how to install Graphviz, when it is needed and missing."""

    def render(self, *args: Any, **kwargs: Any) -> Any:
        with _installation_explained():
            return super().render(*args, **kwargs)

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        with _installation_explained():
            return super().pipe(*args, **kwargs)


@contextlib.contextmanager
def _installation_explained() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound as error:
        error.args = (
            "Rendering needs Graphviz's programs on the PATH. Install them with `apt install "
            "graphviz`, `brew install graphviz`, `conda install graphviz` or from "
            "https://graphviz.org/download/. The graph's .source and .save() need none.",
        )
        raise


def plot_network(
    model: Target,
    *inputs: Any,
    title: str = "plot",
    save_format: str = "pdf",
    node_attrs: Mapping[str, Any] | None = None,
    hide_weights: bool = True,
    depth: int | None = None,
    method: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> graphviz.Digraph:
    """Draw the dataflow of a model. A notebook shows the result, and `.render()` writes a file.

    A box says which variables it writes, and dashed edges carry them to the next step.

    The labels come from the traced operations. Attention, normalisation, recurrent and dropout
    layers are told by their class names. Three or more operations in a row, or those that update a
    module's state, are one box, and so is a solver or a derivative. A running mean that no result
    depends on has no dashed edge.

    Args:
        model: As in `summary`.
        *inputs: As in `summary`. With none, the graph is the tree of the model's layers.
        title: The name of the graph, and of its file.
        save_format: The format that `.render()` writes, such as `pdf`, `svg` or `png`.
        node_attrs: Graphviz attributes for every node, which override the defaults.
        hide_weights: Whether to leave out the variables.
        depth: Layers nested deeper than this are drawn as part of the one around them.
        method: As in `summary`.
        kwargs: As in `summary`.

    Returns:
        A `graphviz.Digraph`. Rendering it needs the Graphviz programs, while `.source` and
        `.save()` do not.

    Examples:
        >>> from flax import nnx
        >>> layer = sv.from_nnx(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> graph = sv.plot_network(layer, jnp.ones((5, 2)), title="linear")
        >>> graph.save()
        'linear.gv'
    """
    graph = _Digraph(
        name=graphviz.escape(printable(title)),
        filename=f"{title}.gv",
        format=save_format,
        graph_attr={"fontname": _FONT, "fontsize": "11", "ranksep": "0.2", "nodesep": "0.3"},
        node_attr={"fontname": _FONT, "fontsize": "11", "color": "#555555", "penwidth": "0.8"},
        edge_attr={
            "fontname": _FONT,
            "fontsize": "9",
            "color": "#555555",
            "fontcolor": "#707070",
            "arrowsize": "0.6",
        },
    )
    structure, flow = inspect_model(model, inputs, kwargs, method, depth)
    drawing = _Drawing(graph, {key: str(value) for key, value in (node_attrs or {}).items()})
    if flow is None:
        drawing.add_tree(structure, depth, hide_weights)
    else:
        drawing.add_dataflow(flow, hide_weights)
    return graph


def _label(*lines: str) -> str:
    """Lines that dot shows as they are. It would read backslashes, entities and HTML."""
    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines if line)
    return graphviz.nohtml("\\n".join(escaped))


def _type_text(aval: _jax.Aval | Variable) -> str:
    return f"{size_text(aval.shape)} {aval.dtype}" if hasattr(aval, "shape") else str(aval)


def _variable_text(variable: Variable) -> str:
    like = [_type_text(variable)] if hasattr(variable, "shape") else []
    return ", ".join(like + traits(variable))


def _names(paths: list[str], writer: Node) -> list[str]:
    names = short_names(list(dict.fromkeys(paths)), writer.call.layer.path if writer.call else "")
    more = len(names) - _MOST_NAMES
    return names if more <= 1 else [*names[:_MOST_NAMES], f"{more} more"]


def _writes_text(node: Node) -> str:
    return "writes " + ", ".join(_names(node.writes, node)) if node.writes else ""


def _title(call: Call) -> str:
    """The call's type, with its method and how often it runs within the call around it."""
    method = "" if call.traced.method == "__call__" else f".{call.traced.method}"
    repeats = call.repeats // max(call.parent.repeats, 1) if call.parent else 1
    return call.layer.type + method + (f" x{repeats}" if repeats > 1 else "")


class _Drawing:
    def __init__(self, graph: graphviz.Digraph, overrides: dict[str, str]) -> None:
        self._graph, self._overrides = graph, overrides
        # Nodes are numbered, since names repeat and may hold what dot reads as a port.
        self._ids: dict[int, str] = collections.defaultdict(lambda: f"n{len(self._ids)}")

    def _node(
        self, graph: graphviz.Digraph, key: object, kind: str, *lines: str, **own: str
    ) -> None:
        shape = _SHAPES.get(kind, "box")
        attrs = {"label": _label(*lines), "shape": shape, "fillcolor": _COLOURS[kind]}
        attrs |= {"style": "filled", "height": "0.3", "margin": "0.12,0.05"}
        graph.node(self._ids[id(key)], _attributes=attrs | own | self._overrides)

    def _edge(self, source: object, target: object, **attrs: str) -> None:
        self._graph.edge(self._ids[id(source)], self._ids[id(target)], **attrs)

    def add_tree(self, structure: Anatomy, depth: int | None, hide_weights: bool) -> None:
        self._graph.graph_attr |= {"rankdir": "LR", "ranksep": "0.4", "nodesep": "0.1"}
        drawn: set[int] = set()
        for layer in structure.root.walk():
            shown: Layer = next(x for x in layer.lineage() if depth is None or x.depth <= depth)
            if shown is layer:
                kind = "block" if layer.inner else "other"
                self._node(self._graph, layer, kind, layer.path, layer.type)
                if layer.parent is not None:
                    self._edge(layer.parent, layer, arrowhead="none")
            for variable in () if hide_weights else layer.variables:
                if id(variable) not in drawn:
                    drawn.add(id(variable))
                    path = structure.parameters[id(variable)]
                    self._node(self._graph, variable, "weight", path, _variable_text(variable))
                self._edge(shown, variable, style="dotted", arrowhead="none")

    def add_dataflow(self, flow: Dataflow, hide_weights: bool) -> None:
        nodes = [n for n in folded(flow.nodes) if not (hide_weights and n.role == "weight")]
        nodes = _without_lone_methods(nodes)
        homes = {node: _home(node) for node in nodes}
        for node in reversed(nodes):  # a weight sits beside the first node that uses it
            homes |= {s: homes[node] for s in node.sources if s.role == "weight" and s in homes}
        members: dict[Call | None, list[Node | Call]] = collections.defaultdict(list)
        for node in nodes:
            members[homes[node]].append(node)
        in_use = {call for node in nodes if node.call for call in node.call.lineage}
        for call in flow.calls:
            if call.parent is not None and call not in flow.layers and call in in_use:
                members[call.parent if call.parent.parent else None].append(call)
        self._fill(self._graph, None, members, flow)
        for node in nodes:
            for source, aval in node.sources.items():
                if source.role != "weight":
                    self._edge(source, node, label=_label(f"  {_type_text(aval)}  "))
                elif not hide_weights:
                    self._edge(source, node, style="dotted")
            for source in {**node.carried, **node.through}:
                self._carried_edge(source, node)

    def _carried_edge(self, source: Node, node: Node) -> None:
        """It is labelled with the variables that carry it, or else with the type of the array."""
        names = _names(list(node.through.get(source, ())), source)
        lines = names or [_type_text(node.carried[source]), "last step"]
        if source is node and node.through.get(node, {}).keys() == set(node.writes) != set():
            lines = []  # its box says the same
        label = _label(*(f" {line} " for line in lines))
        # Edges to other boxes leave on the right, so a loop goes on the left.
        ports = {"tailport": "w", "headport": "w"} if source is node else {}
        self._edge(source, node, label=label, constraint="false", **_CARRIED, **ports)

    def _fill(
        self,
        graph: graphviz.Digraph,
        home: Call | None,
        members: dict[Call | None, list[Any]],
        flow: Dataflow,
    ) -> None:
        outputs = [m for m in members[home] if isinstance(m, Node) and m.role == "output"]
        for member in members[home]:
            if isinstance(member, Call):
                with graph.subgraph(name=f"cluster_{self._ids[id(member)]}") as cluster:
                    cluster.graph_attr = {
                        "label": _label(member.layer.path, _title(member)),
                        "labeljust": "r",  # edges come in on the left, beside their labels
                        "margin": "14",  # dot leaves no room for the labels of edges
                        "fontcolor": "#555555",
                        "style": "rounded,filled",
                        "color": "#aab2bd",
                        "fillcolor": _CLUSTER_COLOURS[len(member.lineage) % 2],
                    }
                    self._fill(cluster, member, members, flow)
            elif member.role == "layer":
                kind, lines = ("block", []) if member.call in flow.hidden else caption(member)
                heading = f"{member.name} ({_title(member.call)})".lstrip()
                self._node(graph, member, kind, heading, *lines, _writes_text(member))
            elif member.role == "folded":
                kind, lines = caption(member)
                heading = _title(member.call) if member.writes and home is None else ""
                self._node(
                    graph,
                    member,
                    kind,
                    heading,
                    *lines,
                    _writes_text(member),
                    style="rounded,filled",
                )
            elif member.role == "routine":
                lines = [*caption_of_routine(member), _writes_text(member)]
                self._node(graph, member, "routine", member.name, *lines, style="rounded,filled")
            elif member.role == "operation":
                kind, lines = caption(member)
                self._node(graph, member, kind, member.name, *lines, style="rounded,filled")
            elif member.role == "weight":
                self._node(
                    graph, member, "weight", member.name, _type_text(member.aval), fontsize="9"
                )
            else:
                is_one_of_many = member in outputs and len(outputs) > 1
                number = f"[{outputs.index(member)}]" if is_one_of_many else ""
                self._node(graph, member, member.role, member.name + number)


def _without_lone_methods(nodes: list[Node]) -> list[Node]:
    """A method such as `reset`, which takes and gives no array, would be a box with no edges."""
    linked: set[Node] = set()
    for node in nodes:
        sources = [*node.sources, *node.carried, *node.through]
        linked.update(sources, [node] if sources or node.writes else [])

    def is_inner_method(call: Call | None) -> bool:
        return call is not None and call.parent is not None and call.traced.method != "__call__"

    return [n for n in nodes if n in linked or n.role != "layer" or not is_inner_method(n.call)]


def _home(node: Node) -> Call | None:
    """The call whose cluster holds a node. The model's own call has none."""
    call = node.call.parent if node.call and node.role == "layer" else node.call
    return call if call and call.parent else None
