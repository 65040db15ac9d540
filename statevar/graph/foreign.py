"""The mutable state of other libraries, such as BrainPy's and brainstate's, on a module.

They all keep an array in a box with a `value` that can be assigned, as statevar does. Only
attributes are looked at, so none of their code runs.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator
from typing import Any

import jax

from statevar._util.attributes import attributes, class_attribute
from statevar._util.trees import is_stateful
from statevar._util.user_code import is_numerical_library, is_settings_library, users_bases
from statevar.state.walk import is_container

#: A logger or a data loader may lead to any number of objects. A model's state is near the top.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64


def foreign_state(root: object) -> Iterator[Any]:
    """The boxes that `root` is, or holds through the objects of libraries and plain containers."""
    pending: collections.deque[Any] = collections.deque([root])
    seen: dict[int, object] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        obj = pending.popleft()
        if id(obj) in seen or is_stateful(obj):
            continue
        seen[id(obj)] = obj
        if is_container(obj):
            if len(obj) <= _MOST_ITEMS:
                pending += dict.values(obj) if isinstance(obj, dict) else obj
        elif _is_of_a_library(type(obj)) and not isinstance(obj, type | types.ModuleType):
            if _is_box(obj):
                yield obj
            else:
                pending += attributes(obj, hidden=frozenset()).values()


def _is_of_a_library(cls: type) -> bool:
    """True of the user's subclasses too. Flax's objects refuse a traced write themselves."""
    if is_numerical_library(cls.__module__):
        return False
    own = users_bases(cls)
    return any(base not in own and is_settings_library(base.__module__) for base in cls.__mro__)


def _is_box(obj: object) -> bool:
    value = class_attribute(type(obj), "value")
    if not isinstance(value, property) or value.fset is None:
        return False
    return any(isinstance(leaf, jax.Array) for leaf in arrays_in(attributes(obj, frozenset())))


def arrays_in(held: dict[str, Any]) -> list[Any]:
    """The leaves of a box's value, given its attributes. It may be a quantity or any pytree."""
    return jax.tree.leaves([item for name, item in held.items() if "value" in name], is_stateful)


def advice_for(box: object) -> str:
    library = next(base for base in type(box).__mro__ if base not in users_bases(type(box)))
    package = library.__module__.partition(".")[0]
    return (
        f"It is the state of {package}, which statevar does not track. "
        "Keep the array in an sv.Variable, and copy it in and out around that library's code."
    )
