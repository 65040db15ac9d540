"""Folding a module's small operations into one box, so that a drawing shows its structure."""

from __future__ import annotations

import collections

from statevar.reports.dataflow.graph import Node
from statevar.reports.dataflow.routines import Routine

#: Fewer operations than this, such as the `add` and `relu` that end a residual block, are drawn.
_FEWEST_FOLDED = 3


def folded(nodes: list[Node]) -> list[Node]:
    """`nodes`, with each group of operations as one node of the role `folded`. They are changed.

    A solver or a derivative becomes one node of the role `routine`, with the layers that it calls.
    """
    nodes = _merged(nodes, _routine_boxes(nodes))
    box_of: dict[Node, Node] = {}
    for group in _groups(nodes):
        if len(group) >= _FEWEST_FOLDED or any(node.writes for node in group):
            box_of |= dict.fromkeys(group, Node("folded", "", group[0].call))
    return _merged(nodes, box_of)


def _routine_boxes(nodes: list[Node]) -> dict[Node, Node]:
    """A layer that only uses a solver stays a layer. One that runs within a solver is a part."""
    box_of: dict[Node, Node] = {}
    latest: dict[Routine, Node] = {}
    for node in nodes:
        routines = {operation.routine for operation, _ in node.operations}
        routine = routines.pop() if len(routines) == 1 else None
        if routine is None or node.call is None or node.role == "output":
            if node.role == "layer":  # the same line may call a solver again, on its result
                latest.clear()
            continue
        box = box_of[node] = latest.setdefault(routine, Node("routine", routine.name, node.call))
        around = node.call.lineage[: -1 if node.role == "layer" else None]
        shared = [call for call in around if box.call is not None and call in box.call.lineage]
        box.call = shared[-1] if shared else node.call
        box.layers += [node] if node.role == "layer" else []
    return box_of


def _merged(nodes: list[Node], box_of: dict[Node, Node]) -> list[Node]:
    kept: dict[Node, None] = {}
    for node in nodes:
        box = box_of.get(node, node)
        sources, carried, through = node.sources, node.carried, node.through
        if box is node:
            node.sources, node.carried, node.through = {}, {}, {}
        else:
            box.operations += node.operations
            box.writes += node.writes
        for source, aval in sources.items():
            if box_of.get(source, source) is not box:
                box.sources.setdefault(box_of.get(source, source), aval)
        for source, aval in carried.items():
            if box.role != "routine" or box_of.get(source) is not box:  # that is the solver's loop
                box.carried.setdefault(box_of.get(source, source), aval)
        for source, names in through.items():
            box.through.setdefault(box_of.get(source, source), {}).update(names)
        kept[box] = None
    return list(kept)


def _groups(nodes: list[Node]) -> list[list[Node]]:
    """Operations of one call with no layer between them, so that folding makes no cycle."""
    #: The most boxes that lie between a node and the end of the step.
    height: dict[Node, int] = collections.defaultdict(lambda: 1)
    for node in reversed(nodes):
        for source in node.sources:
            is_joined = node.role == "output" or _are_siblings(node, source)
            height[source] = max(height[source], height[node] + (not is_joined))
    stages: dict[object, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        if node.role == "operation":
            stages[node.call, height[node]].append(node)
    groups = []
    for stage in stages.values():
        # A module's update of its state is one thing, whether or not its parts are connected.
        groups += [stage] if any(node.writes for node in stage) else _connected(stage)
    return groups


def _are_siblings(a: Node, b: Node) -> bool:
    return a.role == b.role == "operation" and a.call is b.call


def _connected(nodes: list[Node]) -> list[list[Node]]:
    groups: list[list[Node]] = []
    for node in nodes:
        feeding = [group for group in groups if not node.sources.keys().isdisjoint(group)]
        groups = [group for group in groups if not any(group is other for other in feeding)]
        groups.append([*(member for group in feeding for member in group), node])
    return groups
