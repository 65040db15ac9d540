"""`summary`: a row for each layer call, with its output, its parameters and what feeds it."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from statevar._compat import pickled_as
from statevar._jax.costs import Cost
from statevar._jax.costs import total as total_cost
from statevar.graph.paths import Target
from statevar.reports.counts import amount, traits
from statevar.reports.dataflow.graph import Dataflow, Node
from statevar.reports.dataflow.layers import Anatomy, Layer
from statevar.reports.dataflow.operations import Call
from statevar.reports.dataflow.tracing import inspect_model
from statevar.reports.placement import placement_of
from statevar.reports.render.tables import Report, Table, cell_text, natural_bytes
from statevar.state.variable import Variable, is_frozen

_HEADER = ("Layer (type)", "Output Shape", "Param #", "FLOPs", "Previous Layer")
_FLOPS_COLUMN = _HEADER.index("FLOPs")
#: Where the columns end, with the one for FLOPs and without.
_POSITIONS = (0.3, 0.48, 0.66, 0.79, 1.0)
_POSITIONS_WITHOUT_FLOPS = (0.36, 0.58, 0.72, 1.0)
_MOST_DESCRIBED = 20
#: More sources than this are abbreviated in the table, if an earlier row has most of them.
_MOST_SOURCES = 4


@pickled_as("summary row")
@dataclasses.dataclass
class Row:
    """One call of a layer, or a layer that was not called.

    Attributes:
        path: The layer's path. The model itself has the empty one.
        type: The name of its class.
        output_shape: A shape, or a list or dict of them. None if there is no array to show.
        params: The values in its own variables that no other row has counted.
        previous: The layers and inputs that feed it.
        carried: The layers that feed it from the step before, in a loop.
        shared_params: The values in its variables that another row has counted.
        method: The method that was called, or None.
        call: Which call of this layer it is, from 1.
        repeats: How often the call runs, under `scan` and `vmap`.
        depth: How many layers it is inside.
        trainable_params: How many of `params` are trained.
        frozen_params: How many of `params` are frozen.
        flops: Its floating-point operations that no other row has counted, over all its repeats.
            None if it was not called, or if none of its work can be counted.
        uncounted: The operations whose work is unknown, and so is missing from `flops`.
    """

    path: str
    type: str
    output_shape: Any = None
    params: int = 0
    previous: tuple[str, ...] = ()
    carried: tuple[str, ...] = ()
    shared_params: int = 0
    method: str | None = None
    call: int = 1
    repeats: int = 1
    depth: int = 0
    trainable_params: int = 0
    frozen_params: int = 0
    flops: int | None = None
    uncounted: tuple[str, ...] = ()


@pickled_as("summary")
@dataclasses.dataclass(repr=False)
class Summary(Report):
    """What `summary` found. It prints as a table. Tied variables count once.

    Attributes:
        total_flops: Of the whole call. None with no inputs, or if none of its work can be counted.
        uncounted: The operations whose work is unknown, and so is missing from `total_flops`.
        traits: By path, the structure, transform and prior of each variable that has any.
        placements: By path, the spec and the memory of each variable that `shard` has placed.
        device_bytes: The most that any one device holds of the variables.
        host_bytes: What they take of host memory, over all hosts.
    """

    rows: list[Row]
    total_params: int
    trainable_params: int
    total_bytes: int
    trainable_bytes: int
    #: The `Previous Layer` of each row, which tells the calls of one layer apart.
    _sources: list[str]
    frozen_params: int = 0
    total_flops: int | None = None
    traits: Mapping[str, str] | None = None
    placements: Mapping[str, str] | None = None
    device_bytes: int | None = None
    host_bytes: int = 0
    uncounted: tuple[str, ...] = ()

    @property
    def non_trainable_params(self) -> int:
        return self.total_params - self.trainable_params

    @property
    def non_trainable_bytes(self) -> int:
        return self.total_bytes - self.trainable_bytes

    def table(self, with_flops: bool = True) -> Table:
        lines: list[Sequence[str]] = [_HEADER]
        for row, sources in zip(self.rows, self._sources, strict=True):
            flops = _flops_text(row.flops, row.uncounted)
            lines.append([_title(row), _shape_text(row), _params_text(row), flops, sources])
        if self._has_flops() and with_flops:
            return Table(_HEADER, lines[1:], (2, _FLOPS_COLUMN), self._footer())
        header, *cells = [[*line[:_FLOPS_COLUMN], *line[_FLOPS_COLUMN + 1 :]] for line in lines]
        return Table(header, cells, (2,), self._footer())

    def _has_flops(self) -> bool:
        return self.total_flops is not None or bool(self.uncounted)

    def _footer(self) -> list[str]:
        totals = [
            ("Total", self.total_params, self.total_bytes),
            ("Trainable", self.trainable_params, self.trainable_bytes),
            ("Non-trainable", self.non_trainable_params, self.non_trainable_bytes),
        ]
        lines = [f"{what} params: {n:,} ({natural_bytes(size)})" for what, n, size in totals]
        if self.frozen_params:
            lines[-1] += f", of which {self.frozen_params:,} are frozen"
        if self._has_flops():
            lines.append(f"Total FLOPs: {_flops_text(self.total_flops, self.uncounted)}")
        if self.uncounted:
            lines.append(f"Not counted (?): {', '.join(self.uncounted)}")
        if self.placements and self.device_bytes is not None:
            lines.append(f"On each device: {natural_bytes(self.device_bytes)} at most")
            lines.append(f"In host memory: {natural_bytes(self.host_bytes)}")
        return lines + _listed(self.traits, "traits") + _listed(self.placements, "placements")


def _flops_text(flops: int | None, uncounted: Sequence[str]) -> str:
    return " + ".join(filter(None, [cell_text(flops), "?" if uncounted else ""]))


def _counted(costs: Iterable[Cost]) -> tuple[int | None, tuple[str, ...]]:
    flops, uncounted = total_cost(costs)
    return None if uncounted and not flops else flops, tuple(sorted(uncounted))


def _listed(by_path: Mapping[str, str] | None, attribute: str) -> list[str]:
    lines = [f"{path}: {text}" for path, text in (by_path or {}).items()]
    if len(lines) > _MOST_DESCRIBED:
        lines[_MOST_DESCRIBED:] = [f"and {len(lines) - _MOST_DESCRIBED} more in .{attribute}"]
    return lines


def summary(
    model: Target,
    *inputs: Any,
    depth: int | None = None,
    method: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Summary:
    """A row for each layer call, with its parameters and FLOPs. No variable changes.

    The model is traced once, so it must be one that `sv.jit` accepts. Nothing is computed or
    compiled. Meanwhile the public methods of its classes are wrapped, for this thread only.

    Two kinds of call get no row, though their work is counted: a method of an inner Flax layer
    other than `__call__`, and a bound method that was stored beforehand. A module that the model
    does not hold is treated as plain code. A row lists all the layers that feed it, so time and
    memory grow with the square of the length of a residual stream. For thousands of steps use
    `sv.scan`, whose body is listed once.

    Args:
        model: A module. It may be abstract, from `eval_shape`.
        *inputs: What to call it with. Arrays and `jax.ShapeDtypeStruct`s are traced, and anything
            else is passed as it is. A tuple of ints stands for an array of that shape, of floats or
            else of integers, unless the model needs the tuple. One dict may give shapes by argument
            name. With no inputs, the rows give the structure and the counts alone.
        depth: Layers nested deeper than this are counted in the row of the one around them.
        method: The method to call, in place of `__call__`.
        kwargs: Keyword inputs.

    Returns:
        A report that prints as a table, and has the `rows` and the totals as attributes.

    Raises:
        TypeError: If the model has no such method.

    Examples:
        >>> from flax import nnx
        >>> layer = sv.from_nnx(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> found = sv.summary(layer, jnp.ones((5, 2)))
        >>> found.total_params, found.rows[0].output_shape
        (9, (5, 3))
    """
    structure, flow = inspect_model(model, inputs, kwargs, method, depth)
    rows, sources = _call_rows(flow) if flow else ({}, {})
    holdings = _holdings(structure, flow, depth)
    for key in holdings:
        if isinstance(key, Layer):
            rows[key] = Row(key.path, key.type, depth=key.depth)
    counted: dict[int, Variable] = {}
    for key, layers in holdings.items():
        held: dict[int, Variable] = {}
        for layer in layers:
            held.update({id(variable): variable for variable in layer.variables})
        rows[key].shared_params = _count(v for i, v in held.items() if i in counted)
        rows[key].params = _count(held.values()) - rows[key].shared_params
        new = [variable for i, variable in held.items() if i not in counted]
        rows[key].trainable_params = amount(new, only_trained=True).values
        rows[key].frozen_params = _count(filter(is_frozen, new))
        counted |= held
    # The model's own row would only repeat the last layer's, unless it has parameters to count.
    kept = [key for key, row in rows.items() if row.depth or row.params or len(rows) == 1]
    total, trainable = amount(counted.values()), amount(counted.values(), only_trained=True)
    described = {structure.parameters[i]: ", ".join(traits(v)) for i, v in counted.items()}
    placed = placement_of({structure.parameters[i]: v for i, v in counted.items()})
    flops, uncounted = _counted(itertools.chain(*flow.costs.values())) if flow else (None, ())
    return Summary(
        [rows[key] for key in kept],
        total.values,
        trainable.values,
        total.bytes,
        trainable.bytes,
        [sources.get(key, "") for key in kept],
        frozen_params=sum(row.frozen_params for row in rows.values()),
        total_flops=flops,
        uncounted=uncounted,
        traits={path: text for path, text in described.items() if text},
        placements=placed.by_path,
        device_bytes=placed.device_bytes,
        host_bytes=placed.host_bytes,
    )


def print_summary(
    model: Target,
    *inputs: Any,
    line_length: int = 120,
    positions: Sequence[float] | None = None,
    depth: int | None = None,
    method: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Print `summary`: as HTML in a notebook, and else as text. Long cells fold onto more lines.

    Args:
        model: As in `summary`.
        *inputs: As in `summary`.
        line_length: The width of the table.
        positions: Where each of the five columns ends, as fractions of `line_length` or as columns.
            With four, that of FLOPs is left out.
        depth: As in `summary`.
        method: As in `summary`.
        kwargs: As in `summary`.

    Examples:
        >>> from flax import nnx
        >>> layer = sv.from_nnx(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> sv.print_summary(layer, jnp.ones((5, 2)), line_length=80)
        Layer (type)            Output Shape       Param #      FLOPs  Previous Layer
        ================================================================================
        (Linear)                (5, 3)                   9         75  input
        ================================================================================
        Total params: 9 (36 Bytes)
        Trainable params: 9 (36 Bytes)
        Non-trainable params: 0 (0 Bytes)
        Total FLOPs: 75
    """
    found = summary(model, *inputs, depth=depth, method=method, kwargs=kwargs)
    if positions is None:
        positions = _POSITIONS if found._has_flops() else _POSITIONS_WITHOUT_FLOPS
    widths = _widths(line_length, positions)
    table = found.table(with_flops=len(widths) == len(_HEADER))
    if len(widths) > len(table.header):  # with no inputs there are no FLOPs
        widths[_FLOPS_COLUMN:] = [sum(widths[_FLOPS_COLUMN:])]
    table.show(widths)


def _widths(line_length: int, positions: Sequence[float]) -> list[int]:
    if len(positions) not in (4, 5) or not all(isinstance(p, numbers.Real) for p in positions):
        raise ValueError(
            f"positions needs five or four numbers, one a column, but got {positions}."
        )
    ends = [int(round(p * line_length, 6) if positions[-1] <= 1 else p) for p in positions]
    widths = [end - start for start, end in itertools.pairwise([0, *ends])]
    if min(widths) < 4 or ends[-1] > line_length:
        raise ValueError(
            f"The columns would end at {ends}. They must rise by at least 4 each, and stay within "
            f"line_length={line_length}. Change positions or line_length."
        )
    return widths


def _count(variables: Iterable[Variable]) -> int:
    return amount(variables).values


def _holdings(
    structure: Anatomy, flow: Dataflow | None, depth: int | None
) -> dict[Call | Layer, list[Layer]]:
    """The layers whose variables each row stands for. Of two rows, the earlier here counts them."""
    holdings: dict[Call | Layer, list[Layer]] = {}
    if flow is not None:
        for call in sorted(flow.calls, key=lambda call: call not in flow.layers):
            holdings[call] = [call.layer, *(inner.layer for inner in flow.hidden.get(call, ()))]
    users = collections.defaultdict(list)
    for key, layers in holdings.items():
        for layer in layers:
            users[layer].append(key)
    for layer in structure.root.walk():
        if layer in users or (flow and not layer.variables):
            continue
        nearest = next((users[outer] for outer in layer.lineage() if outer in users), [])
        owners = [call for call in nearest if flow and call in flow.layers]
        shown = next(outer for outer in layer.lineage() if depth is None or outer.depth <= depth)
        for key in owners or users.get(shown) or [shown]:
            holdings.setdefault(key, []).append(layer)
    return holdings


def _call_rows(flow: Dataflow) -> tuple[dict[Call | Layer, Row], dict[Call | Layer, str]]:
    rows: dict[Call | Layer, Row] = {}
    counts: collections.Counter[Layer] = collections.Counter()
    previous = flow.previous()

    def paths(sources: Iterable[Call | Node]) -> tuple[str, ...]:
        return tuple(s.name if isinstance(s, Node) else s.layer.path for s in sources)

    for call in flow.calls:
        layer, (now, carried) = call.layer, previous[call]
        counts[layer] += 1
        flops, uncounted = _counted(flow.costs[call])
        rows[call] = Row(
            layer.path,
            layer.type,
            call.traced.output_shape,
            previous=paths(now),
            carried=paths(carried),
            method=call.traced.method,
            call=counts[layer],
            repeats=call.repeats,
            depth=len(call.lineage) - 1,
            flops=flops,
            uncounted=uncounted,
        )

    def label(source: Call | Node) -> str:
        return source.name if isinstance(source, Node) else _label(rows[source])

    texts: dict[Call | Layer, str] = {}
    first_with: dict[tuple[Call | Node, ...], Call] = {}
    for call in flow.calls:
        now, carried = previous[call]
        parts, rest = [], now
        # A residual stream gains a source at every block, and would fill the table.
        if len(now) > _MOST_SOURCES:
            for count in range(len(now), _MOST_SOURCES - 1, -1):
                if earlier := first_with.get(tuple(now[:count])):
                    parts, rest = [f"all that feeds {label(earlier)}"], now[count:]
                    break
        first_with.setdefault(tuple(now), call)
        groups = ", ".join([*parts, *map(label, rest)]), ", ".join(map(label, carried))
        texts[call] = "; last step: ".join(groups).removeprefix("; ") if carried else groups[0]
    return rows, texts


def _label(row: Row) -> str:
    return row.path + (f"#{row.call}" if row.call > 1 else "")


def _title(row: Row) -> str:
    kind = row.type if row.method in (None, "__call__") else f"{row.type}.{row.method}"
    return "  " * max(row.depth - 1, 0) + f"{_label(row)} ({kind})".lstrip()


def _shape_text(row: Row) -> str:
    text = "-" if row.output_shape is None else str(row.output_shape)
    return text if row.repeats == 1 else f"{text} x{row.repeats}"


def _params_text(row: Row) -> str:
    notes = ["shared"] if row.shared_params else []
    if row.frozen_params:
        notes.append("partly frozen" if row.trainable_params else "frozen")
    return f"{row.params:,}" + (f" ({', '.join(notes)})" if notes else "")
