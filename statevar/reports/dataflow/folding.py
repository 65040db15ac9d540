"""Folding a module's small operations into one box, so that a drawing shows its structure."""

from __future__ import annotations

import collections

from statevar.reports.dataflow.graph import Node

#: Fewer operations than this, such as the `add` and `relu` that end a residual block, are drawn.
_FEWEST_FOLDED = 3


def folded(nodes: list[Node]) -> list[Node]:
    """`nodes`, with each group of operations as one node of the role `folded`. They are changed."""
    box_of: dict[Node, Node] = {}
    for group in _groups(nodes):
        if len(group) >= _FEWEST_FOLDED or any(node.writes for node in group):
            box_of |= dict.fromkeys(group, Node("folded", "", group[0].call))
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
