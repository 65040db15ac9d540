"""`copy.deepcopy` of a module, with a stack of its own.

Python's takes several frames for each object on the way down, so it fails on a chain of 300
layers. This copies the modules below one before that module's own state, deepest first. Python's
`deepcopy` then finds each of them in its memo, and never descends.
"""

from __future__ import annotations

import copy
import copyreg
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from statevar.graph.walk import is_container, walk

Memo: TypeAlias = dict[int, Any]

# `object.__reduce_ex__` is asked for the protocol that `copy` itself asks for.
_PROTOCOL = 4


class _Unfilled(NamedTuple):
    """A copy that exists but has no state yet."""

    twin: Any
    state: Any
    #: The modules in that state which are still to be copied.
    waiting_for: Iterator[Any]


def deep_copy(root: Any, memo: Memo) -> Any:
    """Do what `copy.deepcopy` does for an object with no `__deepcopy__`, hooks included."""
    usual = _usual_method(root)
    entered: Memo = {}

    def is_ours_to_copy(node: Any) -> bool:
        return getattr(type(node), "__deepcopy__", None) is usual and id(node) not in memo

    def enters(node: Any) -> bool:
        # A list that every layer holds must be searched once, not once for each.
        is_new = is_container(node) and id(node) not in memo and id(node) not in entered
        if is_new:
            entered[id(node)] = node
        return is_new

    def start(module: Any) -> _Unfilled:
        twin, state = _blank_copy(module, memo)
        below = (visit.node for visit in walk(state, enters))
        return _Unfilled(twin, state, filter(is_ours_to_copy, below))

    stack = [start(root)]
    result = stack[0].twin
    while stack:
        module = next(stack[-1].waiting_for, None)
        if module is not None:
            stack.append(start(module))
            continue
        twin, state, _ = stack.pop()
        if state is not None:
            twin.__setstate__(copy.deepcopy(state, memo))
    return result


def _usual_method(module: Any) -> Any:
    """`Module.__deepcopy__`, even if it was reached through the `super()` of a subclass's own."""
    defining = [cls for cls in type(module).__mro__ if "__deepcopy__" in vars(cls)]
    return next(vars(cls)["__deepcopy__"] for cls in defining if cls.__module__ == "statevar")


def _blank_copy(module: Any, memo: Memo) -> tuple[Any, Any]:
    """The copy with no state, which is now in the memo, and the state to give it."""
    registered = copyreg.dispatch_table.get(type(module))
    reduced: Any = registered(module) if registered else module.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str):  # the name of a global, which stands for the object itself
        memo[id(module)] = module
        return module, None
    make, arguments = reduced[:2]
    state = reduced[2] if len(reduced) > 2 else None
    twin = memo[id(module)] = make(*copy.deepcopy(arguments, memo))
    memo.setdefault(id(memo), []).append(module)  # as `copy` does, so that the id stays taken
    return twin, state
