"""`temporarily`: other values for some variables, for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from statevar import _jax
from statevar._util.trees import is_stateful
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, buffer_lock
from statevar.cells.frames import Frame, current_frame, current_trace, resolve
from statevar.cells.plain_jax import IfCached
from statevar.errors import MismatchError, StateError
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Graph, Target
from statevar.models.selecting import refuse_views
from statevar.state.arraylike import unwrap
from statevar.state.stored import cells_of, stored_form, write_in_terms
from statevar.state.terms import has_transform, unmarked, warn_if_made_by_hand
from statevar.state.variable import Variable
from statevar.state.view import root_of
from statevar.state.walk import is_container, walk


@contextlib.contextmanager
def temporarily(target: Target, values: Any = None) -> Iterator[None]:
    """Give the target's variables their old values back after a block. Others keep their writes.

    Args:
        target: A variable, a module or a container of them.
        values: What they hold at the start of the block: another target with the same paths, or a
            dict by path, as `dict_data()` gives. A dict may leave some out. For a single
            variable, its value. By path, a constrained variable takes its raw value, unless the
            target is `sv.constrained`.

    Raises:
        MathError: If the values do not pair up with the target's variables.

    Examples:
        >>> w, calls = sv.TrainVar(1.0), sv.Variable(0.0)
        >>> with sv.temporarily({"w": w}, {"w": 5.0}):
        ...     calls += w
        >>> print(w.value, calls.value)
        1.0 5.0
    """
    refuse_views(target, "temporarily")
    graph = Graph(target)
    members = list(graph.variables.values())
    own = in_own_terms(target, members)
    given = {} if values is None else _by_variable(graph, unmarked(target), values, own)
    is_eager = current_frame() is None and current_trace() is _jax.EAGER
    # Outside transforms the variables really change, so that steps keep their warm path and other
    # threads see the values. Inside, a frame also lets each lane of a `vmap` have its own.
    with _restoring(cells_of(members)) if is_eager else _TemporaryFrame(members, given):
        write_in_terms(given, own)
        yield


@contextlib.contextmanager
def _restoring(cells: list[Cell]) -> Iterator[None]:
    with buffer_lock:
        old = [access.read_held(cell) for cell in cells]
    try:
        yield
    finally:
        access.write_all(cells, old, check=False)


class _TemporaryFrame(Frame):
    commits = False

    def __init__(self, members: list[Variable], assigned: Iterable[Variable]) -> None:
        super().__init__()
        for cell in cells_of(assigned):
            self.bind_unread(cell)
        self._members = {variable._watch_state for variable in members}

    def takes(self, cell: Cell) -> bool:
        return cell.state in self._members

    def bind(self, cell: Cell, writing: bool) -> Binding:
        if writing and cell not in self.bindings:
            # Plain JAX may lie around the block. That is no harm unless the old value is used.
            outer = resolve(cell, False, self.parent, self.outer_trace, IfCached.MARK_STALE)
            self.bindings[cell] = self.admit(cell, outer)
        return super().bind(cell, writing)


def _by_variable(
    graph: Graph, target: Target, values: Any, own: set[Variable]
) -> dict[Variable, Any]:
    """`values` may have more paths than the target, or as a dict fewer, but not both."""
    is_dict = isinstance(values, Mapping)
    if isinstance(target, Variable) and not (is_dict and values.keys() == graph.variables.keys()):
        origin = root_of(target)
        is_constrained = origin is target and has_transform(target) and target not in own
        return {origin: stored_form(target, unwrap(values)) if is_constrained else values}
    found: dict[Variable, Any] = {}
    if _is_nested_target(values):
        other = Graph(values)
        for variable in graph.variables.values():
            twins = [v for path in graph.paths_of(variable) if (v := other.find(path)) is not None]
            found |= {variable: twins[0]} if twins else {}
        unknown = [path for path in other.variables if graph.find(path) is None]
        may_lack = False
    elif is_dict:
        by_path = {str(path): value for path, value in values.items()}
        found = {v: x for path, x in by_path.items() if (v := graph.find(path)) is not None}
        unknown = [path for path in by_path if graph.find(path) is None]
        may_lack = not unknown
        raw = {variable: value for variable, value in found.items() if variable not in own}
        _refuse_unclear_numbers(raw)
        warn_if_made_by_hand(raw, by_path.keys())
    else:
        raise TypeError(
            f"values must be a dict by path or another target, but got {type(values).__name__}."
        )
    missing = [path for path, variable in graph.variables.items() if variable not in found]
    if missing and not may_lack:
        raise MismatchError(
            f"The values do not match the target: they lack {missing[:5]}"
            + (f", and have {unknown[:5]}" if unknown else "")
            + ". For a part of a model, pass sv.variables(model, filter) as the target."
        )
    return found


def _is_nested_target(values: Any) -> bool:
    """False of a flat dict, whose keys are paths already."""
    items = values.values() if isinstance(values, Mapping) else [values]
    nested = [item for item in items if not isinstance(item, Variable)]
    return any(is_stateful(visit.node) for visit in walk(nested, is_container))


def _refuse_unclear_numbers(values: dict[Variable, Any]) -> None:
    """An array comes from `dict_data`, an optimizer or a sampler. A number was typed by hand."""
    for variable, value in values.items():
        if variable._form.transform is not None and type(value) in (int, float):
            raise StateError(
                f"By path, {variable._subject} is given its raw value, which {value} may not be "
                "meant as. To give its .value, use sv.constrained(target) as the target. For the "
                "raw value, give an array, as dict_data() does."
            )
