"""What kind of thing a node of the dataflow is, and the few numbers that matter about it."""

from __future__ import annotations

import math
import re

from statevar.reports.dataflow.graph import Node
from statevar.reports.dataflow.operations import ACTIVATIONS, Operation
from statevar.reports.render.tables import size_text

#: These are told by their class, since they are built of the same operations as other layers.
_KIND_BY_CLASS = {
    "attention": "(?i:attention|attn)",
    "recurrent": "LSTM|GRU|RNN",
    "norm": "Norm([^a-z]|$|alization)|^BN",
    "dropout": "(?i:dropout|droppath)",
}
_PRECEDENCE = ("conv", "embedding", "dense", "attention", "pool", "resize", "activation")
_MOST_LINES = 4
_MOST_LAYERS = 6


def caption(node: Node) -> tuple[str, list[str]]:
    """The kind of a layer or an operation, and lines such as `3x3/2, 64` that describe it."""
    facts: list[tuple[str, str]] = []
    last = None
    for operation, of_weights in node.operations:
        is_repeat = operation.site is not None and operation.site == last
        if not is_repeat and (fact := _fact(operation, of_weights)):
            # A solver or a derivative does the same thing many times over.
            facts += [] if operation.routine and fact in facts else [fact]
        last = operation.site
    if node.role == "operation":
        kind, line = facts[0] if facts else ("operation", "")
        return kind, [line] if line not in ("", node.name) else []
    if node.role == "folded":
        return _caption_of_folded(node, facts)
    name = node.call.layer.type if node.call else ""
    for kind, pattern in _KIND_BY_CLASS.items():
        if re.search(pattern, name):
            return kind, []
    kinds = {kind for kind, _ in facts}
    lines = [line for _, line in facts if line and line != name.lower()]
    routines = [operation.routine for operation, _ in node.operations]
    if None in routines:  # so the layer calls them, and not they the layer
        lines += dict.fromkeys(routine.name for routine in routines if routine)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["..."]
    if node in node.through:
        return "recurrent", lines
    return next((kind for kind in _PRECEDENCE if kind in kinds), "other"), lines


def caption_of_routine(node: Node) -> list[str]:
    """A line for each layer that a solver or a derivative calls."""
    lines: dict[str, str] = {}
    for layer in node.layers:
        kind = layer.call.layer.type if layer.call else ""
        lines.setdefault(layer.name, ", ".join([f"{layer.name} ({kind})", *caption(layer)[1]]))
    more = len(lines) - _MOST_LAYERS
    return [*list(lines.values())[:_MOST_LAYERS], f"{more} more"] if more > 1 else [*lines.values()]


def _caption_of_folded(node: Node, facts: list[tuple[str, str]]) -> tuple[str, list[str]]:
    """Of an update of state, what is notable in it. Of anything else, all its operations."""
    names = [line or kind for kind, line in facts]
    if not node.writes:
        names = [operation.name for operation, _ in node.operations]
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MOST_LINES] + ["..."] * (len(distinct) > _MOST_LINES))
    return "recurrent" if node.writes else "operation", [text]


def _fact(operation: Operation, of_weights: list[bool]) -> tuple[str, str] | None:
    name, params = operation.name, operation.params
    if name in ACTIVATIONS:
        # One that only bounds a parameter, such as a time constant, says nothing of the layer.
        return None if all(of_weights) else ("activation", name)
    if name == "conv":
        shape = operation.inputs[1].aval.shape
        features, _, *spatial = (shape[axis] for axis in params["dimension_numbers"].rhs_spec)
        stride = _stride(params["window_strides"])
        if max(params["lhs_dilation"], default=1) > 1:
            stride = f" up {_stride(params['lhs_dilation'])[1:]}"
        return "conv", f"{size_text(spatial)}{stride}, {features}"
    if name == "matmul" and sum(of_weights) == 1:
        side = of_weights.index(True)
        used = {axis for axes in params["dimension_numbers"] for axis in axes[side]}
        shape = operation.inputs[side].aval.shape
        units = math.prod(n for i, n in enumerate(shape) if i not in used)
        return "dense", "1 unit" if units == 1 else f"{units} units"
    if name == "gather" and of_weights == [True, False]:
        return "embedding", size_text(operation.inputs[0].aval.shape)
    if name.endswith("pool"):
        pairs = zip(params["window_dimensions"], params["window_strides"], strict=True)
        spatial_axes = [pair for pair in pairs if pair != (1, 1)] or [(1, 1)]
        window, strides = zip(*spatial_axes, strict=True)
        return "pool", size_text(window) + _stride(strides)
    kinds = {"mean": "pool", "resize": "resize", "dot_product_attention": "attention"}
    return (kinds[name], "") if name in kinds else None


def _stride(strides: tuple[int, ...]) -> str:
    return "/" + size_text(strides[:1] if len(set(strides)) == 1 else strides)
