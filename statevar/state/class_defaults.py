"""Variables that are written in a class body, as the default of a dataclass's field is."""

from __future__ import annotations

import copy
import dataclasses
import types
from typing import Any

from statevar._util.attributes import attributes, class_attribute
from statevar.state.assignment import assign_values
from statevar.state.variable import Variable

_CONSTRUCTORS = ("__init__", "__post_init__", "__attrs_post_init__")


def first_value(module: object, name: str, given: Any, setter: types.FrameType) -> Any:
    """What a module is to hold under `name`, where it has held nothing of its own so far.

    Without a copy, `Neuron(tau=5.0)` would assign the one variable that all instances share.
    """
    cls = type(module)
    if isinstance(given, Variable):
        return copy.deepcopy(given) if _is_own_default(cls, name, given) else given
    shared = class_attribute(cls, name)
    if not isinstance(shared, Variable) or setter.f_code.co_name not in _CONSTRUCTORS:
        return given
    own = copy.deepcopy(shared)
    return own if assign_values(own, given) else given


def own_defaults(module: object) -> dict[str, Variable]:
    """The copies for a frozen class, whose constructor goes round `__setattr__`."""
    held = attributes(module).items()
    return {name: copy.deepcopy(x) for name, x in held if _is_own_default(type(module), name, x)}


def _is_own_default(cls: type, name: str, value: object) -> bool:
    """One that was made elsewhere and is only named there, such as a random stream, is shared."""
    is_from_body = isinstance(value, Variable) and value._watch_state.is_in_class_body
    return is_from_body and value is _field_default(cls, name)


def _field_default(cls: Any, name: str) -> Any:
    if dataclasses.is_dataclass(cls):
        return getattr(cls.__dataclass_fields__.get(name), "default", None)
    return getattr(getattr(getattr(cls, "__attrs_attrs__", None), name, None), "default", None)
