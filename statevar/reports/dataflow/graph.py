"""Which layer feeds which: the graph behind `summary` and `plot_network`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from statevar import _jax
from statevar._jax.costs import Cost
from statevar.reports.dataflow.operations import FUNCTIONS, Call, Operation, Value
from statevar.reports.dataflow.state import State

#: Operations that are worth a node even if they have one source.
_NOTABLE = (FUNCTIONS - {"where"}) | {"conv", "max pool", "min pool", "pool", "reduce_sum"}


@dataclasses.dataclass(eq=False)
class Node:
    """`role` is `input`, `weight`, `layer`, `operation` or `output`.

    Attributes:
        call: A layer's own call, or the call whose code holds an operation.
        sources: What feeds it, with the type of the array that arrives.
        carried: What feeds it from the step before, of a loop or of the whole model.
        through: For those, and for itself, the variables in which that is carried.
        writes: The variables whose new values it computes.
        operations: What it computes, each with whether its inputs are made of weights alone.
        layers: For a solver or a derivative, the layers that run within it.
    """

    role: str
    name: str
    call: Call | None = None
    aval: Any = None
    sources: dict[Node, _jax.Aval] = dataclasses.field(default_factory=dict)
    carried: dict[Node, _jax.Aval] = dataclasses.field(default_factory=dict)
    through: dict[Node, dict[str, None]] = dataclasses.field(default_factory=dict)
    writes: list[str] = dataclasses.field(default_factory=list)
    operations: list[tuple[Operation, list[bool]]] = dataclasses.field(default_factory=list)
    layers: list[Node] = dataclasses.field(default_factory=list)


class _Flow(NamedTuple):
    """Where a value comes from."""

    nodes: tuple[Node, ...] = ()
    #: Values of the loop step before, whose own flow is not known yet.
    earlier: tuple[Value, ...] = ()
    #: Whether a layer left it in a variable, rather than returning it.
    is_state: bool = False
    #: Whether it is computed from variables alone.
    is_weights: bool = False


def _first_flow(value: Value, start: Node) -> _Flow:
    if value.fed_back is not None:
        return _Flow((start,), (value.fed_back,))
    return _Flow((start,), is_weights=start.role == "weight")


def _merged(flows: Sequence[_Flow]) -> _Flow:
    nodes = tuple(dict.fromkeys(chain.from_iterable(flow.nodes for flow in flows)))
    earlier = tuple(dict.fromkeys(chain.from_iterable(flow.earlier for flow in flows)))
    fed = [flow for flow in flows if flow.nodes] or [_Flow()]
    return _Flow(nodes, earlier, all(f.is_state for f in fed), all(f.is_weights for f in fed))


class Dataflow:
    """A graph of the calls that have none inside them, and of the operations between those.

    Attributes:
        calls: The calls within the depth limit, in the order that they start.
        hidden: For a call at the limit, the calls inside it.
        layers: The node of each call that has one.
        nodes: Every node, sources first.
        costs: By call, the work that belongs to no call inside it that is shown.
    """

    def __init__(
        self,
        operations: list[Operation],
        starts: dict[Value, Node],
        state: State,
        depth: int | None,
    ) -> None:
        self._state = state
        every = _real_calls(operations)
        self.calls = [c for c in every if depth is None or len(c.lineage) <= depth + 1]
        self._visible = set(self.calls)
        self.hidden: dict[Call, list[Call]] = collections.defaultdict(list)
        for call in every:
            if call not in self._visible:
                self.hidden[self._shown(call)].append(call)
        self._containers = {call.parent for call in self.calls}
        self.layers: dict[Call, Node] = {}
        self._order = {node: i for i, node in enumerate(dict.fromkeys(starts.values()))}
        self._flows = {value: _first_flow(value, node) for value, node in starts.items()}
        self._pending: list[tuple[Node, Value, _jax.Aval]] = []
        self.costs: dict[Call, list[Cost]] = collections.defaultdict(list)
        for operation in operations:
            if operation.call is not None:
                self._follow(operation, self._shown(operation.call))
                self.costs[self._shown(operation.call)].append(operation.cost)
        for node, value, aval in self._pending:
            self._carry(node, value, aval)
        self.nodes = self._without_dead_ends()
        self._weighted = {n for n in self.nodes if any(s.role == "weight" for s in n.sources)}

    def _carry(self, node: Node, value: Value, aval: _jax.Aval) -> None:
        """`node` reads what `value` was at the step before."""
        name = self._state.names.get(value)
        # What a variable was computed from is drawn at the node that wrote it.
        flows = [self._flows.get(value, _Flow())] if name else self._at_steps_before([value])
        for flow in flows:
            for source in flow.nodes:
                if source.call is None and not (name and source.role == "input"):
                    continue
                if name and (source is not node or name in self._state.felt):
                    node.through.setdefault(source, {})[name] = None
                if not _is_own_state(flow, source, node):
                    node.carried.setdefault(source, aval)

    def _shown(self, call: Call) -> Call:
        return next(outer for outer in reversed(call.lineage) if outer in self._visible)

    def _add(self, node: Node) -> Node:
        self._order[node] = len(self._order)
        return node

    def _follow(self, operation: Operation, call: Call) -> None:
        flows = [self._flows.get(value, _Flow()) for value in operation.inputs]
        if operation.name == "leave":
            flows = [self._after_loop(flows[0], operation.params["fed_back"])]
        result = _merged(flows)
        is_return = operation.name == "mark" and operation.call is call
        written = [] if operation.name in ("leave", "mark") else self._written_by(operation)
        if call not in self._containers:
            if call not in self.layers:
                self.layers[call] = self._add(Node("layer", call.layer.path, call))
            self._feed(self.layers[call], operation, flows)
            self.layers[call].writes += written
            if is_return or result.nodes or written:  # constants and random keys have no source
                is_weights = result.is_weights and not is_return
                result = _Flow((self.layers[call],), (), not is_return, is_weights)
        elif written or _deserves_node(operation, flows):
            node = self._node_of_same_function(operation, result)
            node = node or self._add(Node("operation", operation.name, call))
            self._feed(node, operation, flows)
            node.writes += written
            result = _Flow((node,))
        if is_return and call.parent is None and call.traced.sizes:
            output = self._add(Node("output", "output"))
            self._feed(output, operation, [result])
        for value in operation.outputs:
            earlier = (*result.earlier, value.fed_back) if value.fed_back else result.earlier
            self._flows[value] = result._replace(earlier=earlier)

    def _written_by(self, operation: Operation) -> list[str]:
        return [self._state.names[out] for out in operation.outputs if out in self._state.names]

    def _node_of_same_function(self, operation: Operation, inputs: _Flow) -> Node | None:
        latest = max(inputs.nodes, key=self._order.__getitem__, default=None)
        if operation.site is not None and latest is not None and latest.role == "operation":
            first = latest.operations[0][0]
            if first.call is operation.call and first.site == operation.site:
                return latest
        return None

    def _feed(self, node: Node, operation: Operation, flows: list[_Flow]) -> None:
        node.operations.append((operation, [flow.is_weights for flow in flows]))
        for value, flow in zip(operation.inputs, flows, strict=True):
            for source in flow.nodes:
                if source is not node and not _is_own_state(flow, source, node):
                    node.sources.setdefault(source, value.aval)
            self._pending += [(node, earlier, value.aval) for earlier in flow.earlier]

    def _at_steps_before(self, values: Iterable[Value], loop: Any = None) -> Iterator[_Flow]:
        """The flows of carried values, and of those that they came from, in `loop` or in any."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if value not in seen and (loop is None or value in loop):
                seen.add(value)
                yield (flow := self._flows.get(value, _Flow()))
                pending += flow.earlier

    def _after_loop(self, flow: _Flow, fed_back: set[Value]) -> _Flow:
        """Once a loop has ended, what came from its earlier steps is an ordinary source."""
        flow = _merged([flow, *self._at_steps_before(flow.earlier, fed_back)])
        return flow._replace(earlier=tuple(v for v in flow.earlier if v not in fed_back))

    def _without_dead_ends(self) -> list[Node]:
        """Operations that lead to no layer, no output and no variable do nothing."""
        ends = ("input", "layer", "output")
        pending = [node for node in self._order if node.role in ends or node.writes]
        kept = set(pending)
        while pending:
            node = pending.pop()
            found = [source for source in (*node.sources, *node.carried) if source not in kept]
            kept.update(found)
            pending += found
        return [node for node in self._order if node in kept]

    def previous(self) -> dict[Call, tuple[list[Call | Node], list[Call | Node]]]:
        """The calls and inputs that feed each call: at this step, and from the one before."""
        found: dict[Call, tuple[dict[Any, None], ...]] = {call: ({}, {}) for call in self.calls}
        for node in self.nodes:
            if node.call is None:
                continue
            for call in node.call.lineage:
                if call in found:
                    for side, edges in zip(found[call], (node.sources, node.carried), strict=True):
                        is_own = node is self.layers.get(call)  # a layer may feed itself
                        side.update((s, None) for s in edges if is_own or not _is_inside(s, call))
        return {call: self._behind(call, *sides) for call, sides in found.items()}

    def _behind(
        self, call: Call, sources: Iterable[Node], carried: Iterable[Node]
    ) -> tuple[list[Call | Node], list[Call | Node]]:
        """Look through operations, unless they use the weights of a layer that has returned."""
        pending = [(node, False) for node in sources] + [(node, True) for node in carried]
        seen, ends = set(pending), []
        while pending:
            node, is_carried = pending.pop()
            if node.role == "operation" and (
                node not in self._weighted or node.call in call.lineage
            ):
                found = [(source, is_carried) for source in node.sources]
                found += [] if is_carried else [(source, True) for source in node.carried]
                pending += [item for item in found if item not in seen]
                seen.update(found)
            elif node.role != "weight":
                ends.append((self._order[node], is_carried, node.call or node))
        ends.sort(key=lambda end: end[0])
        now = dict.fromkeys(end for _, is_carried, end in ends if not is_carried)
        return list(now), list(dict.fromkeys(end for _, _, end in ends if end not in now))


def _is_inside(node: Node, call: Call) -> bool:
    return node.call is not None and call in node.call.lineage


def _is_own_state(flow: _Flow, source: Node, node: Node) -> bool:
    """A layer that reads what its last call wrote, such as a running mean, is not fed by it."""
    is_same = source.call and node.call and source.call.layer is node.call.layer
    return bool(flow.is_state and is_same and node.role == "layer")


def _deserves_node(operation: Operation, flows: list[_Flow]) -> bool:
    if not any(node.role != "weight" for flow in flows for node in flow.nodes):
        return False
    distinct = {(flow.nodes, flow.earlier) for flow in flows if flow.nodes or flow.earlier}
    return len(distinct) > 1 or operation.name in _NOTABLE or operation.routine is not None


def _real_calls(operations: list[Operation]) -> list[Call]:
    """A method that computes nothing and returns no array, such as `get_config`, is left out."""
    calls: dict[Call, None] = {}
    for operation in operations:
        call = operation.call
        if call is not None and call not in calls:
            is_idle = operation.name == "mark" and not call.traced.sizes
            is_idle = is_idle and call.traced.method != "__call__" and call.parent is not None
            calls.update(dict.fromkeys(call.lineage[:-1] if is_idle else call.lineage))
    return list(calls)
