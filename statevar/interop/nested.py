"""Walking the plain containers and closures in which Flax's objects keep their parts."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax


def is_container(value: Any) -> bool:
    if isinstance(value, tuple):
        return type(value) is tuple or hasattr(value, "_fields")
    return type(value) in (list, dict, collections.OrderedDict, collections.defaultdict)


def items_of(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def rebuilt(container: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Unlike `jax.tree.map`, this keeps the order of a dict."""
    items = {key: convert(key, item) for key, item in items_of(container)}
    if isinstance(container, dict):
        twin = copy.copy(container)
        twin.update(items)
        return twin
    return getattr(container, "_make", type(container))(items.values())


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    if is_container(value):
        return rebuilt(value, lambda _, item: map_leaves(item, convert))
    return convert(value)


def leaves_of(value: Any) -> list[Any]:
    if not is_container(value):
        return [value]
    return [leaf for _, item in items_of(value) for leaf in leaves_of(item)]


def held_objects(value: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `kinds` that `value` holds, through pytrees, closures and wrappers."""
    pending, seen = [value], {}
    while pending:
        for leaf in jax.tree.leaves(pending.pop(), is_leaf=lambda x: isinstance(x, kinds)):
            if isinstance(leaf, kinds):
                yield leaf
            elif callable(leaf) and id(leaf) not in seen:
                seen[id(leaf)] = leaf
                pending += _captured(leaf)


def _captured(function: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (function.func, function.args, function.keywords)
    elif isinstance(function, types.MethodType):
        yield function.__self__
    elif isinstance(function, types.FunctionType):
        yield function.__defaults__
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                yield cell.cell_contents
    else:
        yield inspect.getattr_static(function, "__wrapped__", None)
