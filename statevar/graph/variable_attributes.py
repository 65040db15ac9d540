"""Watching the attributes of variables that statevar itself reads: `trainable` and `prior`.

A module that shares the variable's `__dict__` stands in for it. So `freeze` is to a trace what
`eval` is: it retraces the functions that read the flag, and it may be called inside a transform.
"""

from __future__ import annotations

from statevar.core.attributes import class_attribute
from statevar.core.frames import current_frame
from statevar.core.special_attributes import TrainableAttribute
from statevar.core.variable import TrainVar, Variable
from statevar.core.watch import may_change, note_read
from statevar.graph.module import Module, setting_mode


class _Watcher(Module):
    _unannounced = frozenset({"prior"})
    trainable = True


_Watcher.__name__ = "TrainVar"  # for messages


def _watcher(variable: Variable) -> _Watcher:
    if not hasattr(variable, "_attribute_watcher"):
        watcher = _Watcher()
        object.__setattr__(watcher, "__dict__", vars(variable))
        state, cell = watcher._watch_state, variable._cell
        state.born, state.home = cell.born, cell.home
        variable._attribute_watcher = watcher
    return variable._attribute_watcher


def note_attribute_read(variable: Variable, name: str) -> None:
    if current_frame() is not None:
        note_read(_watcher(variable), name)


def is_frozen(variable: Variable) -> bool:
    if not isinstance(variable, TrainVar):
        return False
    note_attribute_read(variable, "trainable")  # a subclass may have replaced the descriptor
    return not variable.trainable


def set_trainable(variable: Variable, trainable: bool) -> None:
    watcher = _watcher(variable)
    with setting_mode():
        watcher.trainable = trainable
    # A variable's attributes are part of its pytree structure, which unfreezing should restore.
    has_default = isinstance(class_attribute(type(variable), "trainable"), TrainableAttribute)
    if trainable is True and has_default and may_change(watcher):
        del vars(variable)["trainable"]
