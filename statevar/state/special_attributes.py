"""A variable's `transform` and `trainable`. Users' subclasses may mean something else by these."""

from __future__ import annotations

from typing import Any

from statevar._util.attributes import OwnAttribute, attribute, class_attribute
from statevar._util.settings_key import is_same_setting
from statevar.cells import plain_jax
from statevar.cells.watch import (
    changed_in_trace,
    may_change,
    note_change,
    note_read,
    setting_mode,
    undoing_frame,
)
from statevar.cells.watch_state import Reading
from statevar.state.base import VariableBase
from statevar.state.constraints import Bounds


def is_made(variable: VariableBase) -> bool:
    """A subclass may set attributes before it calls the constructor."""
    return hasattr(variable, "_form")


def own_transform(variable: VariableBase) -> Any:
    """A view shares the form of its origin, but has no transform of its own."""
    is_origin = is_made(variable) and variable._watch_state.variable() is variable
    return variable._form.transform if is_origin else None


class TransformAttribute(OwnAttribute):
    def default(self, variable: VariableBase) -> Any:
        return own_transform(variable)

    def __set__(self, variable: VariableBase, value: Any) -> None:
        transform = own_transform(variable)
        is_late = isinstance(value, Bounds) and is_made(variable)
        if transform is None and not is_late:
            super().__set__(variable, value)
        elif value is not transform:
            raise AttributeError(
                "A variable's transform is fixed when it is made. Make a new one, as in "
                "sv.TrainVar(old.value, transform=...)."
            )


class TrainableAttribute(OwnAttribute):
    def __get__(self, variable: Any, owner: type | None = None) -> Any:
        if variable is not None and is_made(variable):
            note_read(variable, "trainable")
        return super().__get__(variable, owner)

    def default(self, variable: VariableBase) -> bool:
        return True

    def __set__(self, variable: VariableBase, value: Any) -> None:
        if is_made(variable):
            set_trainable(variable, value)
        else:
            super().__set__(variable, value)


def set_trainable(variable: VariableBase, trainable: object) -> None:
    """To a trace this is what `eval` is: it may be called inside one, and is repeated after it."""
    note_read(variable, "trainable", Reading.REPLACED)
    if is_same_setting(attribute(variable, "trainable"), trainable):
        return
    if not may_change(variable):
        frame = undoing_frame()
        if frame is None:
            raise changed_in_trace(f"{type(variable).__name__}.trainable")
        with setting_mode():
            frame.before_assignment(variable, "trainable")
    vars(variable)["trainable"] = trainable
    # A variable's attributes are part of its pytree structure, which unfreezing should restore.
    has_default = isinstance(class_attribute(type(variable), "trainable"), TrainableAttribute)
    if trainable is True and has_default:
        del vars(variable)["trainable"]
    note_change(variable, "trainable")
    if may_change(variable):
        plain_jax.after_new_attribute(variable, "trainable")
