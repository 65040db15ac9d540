"""`copy.deepcopy` of a module, which goes on with a stack of its own when it gets deep.

Python's takes several frames for each object on the way down, so it fails on a chain of 300
layers. Past some depth, this copies the modules below one before that module's own state, deepest
first. Python's `deepcopy` then finds each of them in its memo, and never descends.
"""

from __future__ import annotations

import copy
import copyreg
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from statevar._util.user_code import is_ours
from statevar.state.walk import is_container, walk

Memo: TypeAlias = dict[Any, Any]

# `object.__reduce_ex__` is asked for the protocol that `copy` itself asks for.
_PROTOCOL = 4
#: Down to here objects are filled in Python's own order, on which users' hooks may rely.
_DEEPEST_RECURSION = 50
#: The key in the memo of how many modules are being filled.
_DEPTH = "statevar depth"


class _Blank(NamedTuple):
    """A copy that exists, and the rest of what `__reduce__` gave for it."""

    twin: Any
    state: Any = None
    list_items: Iterable[Any] | None = None
    dict_items: Iterable[tuple[Any, Any]] | None = None

    def fill(self, memo: Memo) -> None:
        if self.state is not None:
            self.twin.__setstate__(copy.deepcopy(self.state, memo))
        for item in self.list_items or ():
            self.twin.append(copy.deepcopy(item, memo))
        for key, item in self.dict_items or ():
            self.twin[copy.deepcopy(key, memo)] = copy.deepcopy(item, memo)


def deep_copy(root: Any, memo: Memo) -> Any:
    """Do what `copy.deepcopy` does for an object with no `__deepcopy__`, hooks included."""
    blank, depth = _blank_copy(root, memo), memo.get(_DEPTH, 0)
    memo[_DEPTH] = depth + 1
    try:
        if depth < _DEEPEST_RECURSION:
            blank.fill(memo)
        else:
            _fill_deepest_first(blank, _usual_method(root), memo)
    finally:
        memo[_DEPTH] = depth
    return blank.twin


def _fill_deepest_first(root: _Blank, usual: object, memo: Memo) -> None:
    entered: Memo = {}

    def is_ours_to_copy(node: Any) -> bool:
        return getattr(type(node), "__deepcopy__", None) is usual and id(node) not in memo

    def enters(node: Any) -> bool:
        # A list that every layer holds must be searched once, not once for each.
        if not is_container(node) or id(node) in memo or id(node) in entered:
            return False
        entered[id(node)] = node
        return not hasattr(node, "__deepcopy__")

    def with_modules_below(blank: _Blank) -> tuple[_Blank, Iterator[Any]]:
        return blank, filter(is_ours_to_copy, (visit.node for visit in walk(blank.state, enters)))

    stack = [with_modules_below(root)]
    while stack:
        blank, waiting_for = stack[-1]
        module = next(waiting_for, None)
        if module is None:
            stack.pop()
            blank.fill(memo)
        else:
            stack.append(with_modules_below(_blank_copy(module, memo)))


def _usual_method(module: Any) -> Any:
    """`Module.__deepcopy__`, even if it was reached through the `super()` of a subclass's own."""
    defining = [cls for cls in type(module).__mro__ if "__deepcopy__" in vars(cls)]
    return next(vars(cls)["__deepcopy__"] for cls in defining if is_ours(cls))


def _blank_copy(module: Any, memo: Memo) -> _Blank:
    """The copy is in the memo from now on."""
    registered = copyreg.dispatch_table.get(type(module))
    reduced: Any = registered(module) if registered else module.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str):  # the name of a global, which stands for the object itself
        memo[id(module)] = module
        return _Blank(module)
    make, arguments, *rest = reduced
    twin = memo[id(module)] = make(*copy.deepcopy(arguments, memo))
    memo.setdefault(id(memo), []).append(module)  # as `copy` does, so that the id stays taken
    return _Blank(twin, *rest[:3])
