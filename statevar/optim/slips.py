"""Noticing an optimizer that does not do what its user takes it to do."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from statevar import _jax
from statevar._util.attributes import MISSING, OwnAttribute, own_dict
from statevar._util.trees import PyTree
from statevar._util.user_code import is_users, warn
from statevar.cells.cell import Cell
from statevar.engine.selection import latest_selection
from statevar.state.module import Module
from statevar.state.stack import VariableStack

_MAKE_ANOTHER = (
    "If the model was made again, as by running a notebook's cell, make its optimizer again too."
)


def warn_of_unused_variables(first_path: str) -> None:
    warn(
        f"The loss uses none of this optimizer's variables, such as {first_path!r}, so the step "
        f"does not train what it computes with. {_MAKE_ANOTHER}"
    )


class TargetAttribute(OwnAttribute):
    """`Optimizer.target`. A user who takes the model from there has not lost it."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        # The frame between is that of `Module.__getattribute__`.
        if optimizer is not None and is_users(sys._getframe(2).f_globals.get("__name__")):
            optimizer._watch_state.is_target_known = True
        # Not by `vars`, which tells every trace that any attribute may have changed.
        return self if optimizer is None else own_dict(optimizer)[self.name]

    def default(self, optimizer: Any) -> Any:
        return MISSING


def warn_if_model_is_lost(optimizer: Module) -> None:
    """Warn if the gradient is of a newer model, and only the optimizer still holds its own.

    A master copy in full precision also gets the gradient of another model. But it is held, or
    taken from `optimizer.target`, since its values have to reach that model.
    """
    state, own = optimizer._watch_state, own_dict(optimizer)
    is_of_newer_model = latest_selection.oldest > state.born
    if state.is_target_known or not is_of_newer_model:
        return
    if isinstance(own["target"], VariableStack):
        sources = own["target"]._sources.values()
        is_lost = bool(sources) and all(source.module() is None for source in sources)
    else:
        held_once = {"target": object()}
        is_alone = sys.getrefcount(own["target"]) == sys.getrefcount(held_once["target"])
        is_lost = is_alone and isinstance(own["target"], Module)
    if is_lost:
        warn(
            "This gradient is of a model that is newer than the optimizer, whose own model nothing "
            f"else holds any more. So the step trains a model that is not used. {_MAKE_ANOTHER}"
        )


def schedule_counts(state: PyTree) -> list[Any]:
    """The leaves of Optax's state that say where a schedule is."""

    def is_of_schedule(node: object) -> bool:
        return "Schedule" in type(node).__name__ and "count" in getattr(node, "_fields", ())

    return [node.count for node in jax.tree.leaves(state, is_of_schedule) if is_of_schedule(node)]


def warn_if_schedule_stays(counts: Mapping[tuple[Hashable, ...], Cell], step: Any) -> None:
    """`step` is being assigned to `Optimizer.step`. `counts` go by their keys in its `state`."""
    is_traced = isinstance(step, _jax.Tracer) or _jax.is_staging()
    if is_traced or any((count.shared() != step).any() for count in counts.values()):
        places = ["optimizer.state" + "".join(f"[{key!r}]" for key in keys) for keys in counts]
        warn(
            "Assigning optimizer.step does not move the schedule, which counts for itself. To "
            f"move it, first write: {'.value = '.join(places)}.value = step"
        )
