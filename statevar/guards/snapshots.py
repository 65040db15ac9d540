"""Comparing all that a library's object holds, such as a Flax layer, in one pass of C code.

A layer has some fifty attributes, counting those of its parameters. A guard for each would take
longer than the layer does. `gc.get_referents` lists them all at once, and runs no library code.
"""

from __future__ import annotations

import gc
import operator
import types
from typing import Any

import jax

from statevar._util.attributes import own_dict
from statevar._util.trees import Stateful
from statevar._util.user_code import users_bases
from statevar.guards.expectations import (
    Expectation,
    is_a,
    is_compared_array,
    is_plain,
    is_record,
    is_same_or_equal,
    is_value,
)
from statevar.guards.operands import users_code

_MOST_PARTS = 5000


class Snapshot(Expectation):
    """Holds the parts of an object, but not the object, so that the trace goes when that does.

    Attributes:
        parts: The containers and objects in it, to any depth.
        others: What it holds but does not look into, such as functions.
    """

    def __init__(self, obj: object, parts: list[object], others: list[object]) -> None:
        self.parts, self.others = parts, others
        self._seen = gc.get_referents(obj, *parts)
        self.cost = len(self._seen)

    @classmethod
    def of(cls, obj: object) -> Snapshot | None:
        """None if the object holds anything of the user's, which could keep a model alive."""
        package = type(obj).__module__.partition(".")[0]
        parts: dict[int, object] = {}
        others, pending = [], _referents(obj)
        while pending:
            item = pending.pop()
            if is_value(item) or id(item) in parts:
                continue
            if (
                item is obj
                or _is_users(item)
                or is_compared_array(item)
                or len(parts) > _MOST_PARTS
            ):
                return None
            is_of_package = type(item).__module__.partition(".")[0] == package
            is_node = jax.tree_util.is_tree_node(type(item))
            if is_plain(item) or is_node or (is_of_package and not callable(item)):
                parts[id(item)] = item
                pending += _referents(item)
            elif not is_a(item, (type, jax.Array)):
                others.append(item)
        return cls(obj, list(parts.values()), others)

    def holds(self, value: Any) -> bool:
        now = gc.get_referents(value, *self.parts)
        if len(now) != len(self._seen):
            return False
        is_identical = all(map(operator.is_, now, self._seen))
        return is_identical or all(map(is_same_or_equal, now, self._seen))

    def change(self, value: Any) -> str:
        return "has other contents"


def _referents(obj: object) -> list[Any]:
    own_dict(obj)  # Python makes this dict on its first use, which must not count as a change
    return gc.get_referents(obj)


def _is_users(obj: Any) -> bool:
    if is_a(obj, type):
        return bool(users_bases(obj))
    is_ours = is_a(obj, (Stateful, types.MethodType))
    return is_ours or is_record(obj) or users_code(obj) is not None
