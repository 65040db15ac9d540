"""Walking the plain containers and closures in which Flax's objects keep their parts."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from statevar.core.attributes import attributes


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


@contextlib.contextmanager
def lent(
    arguments: Any, convert: Callable[[Any], Any], back: Callable[[Any], Any] = lambda leaf: leaf
) -> Iterator[Any]:
    """`arguments` with its leaves converted, for a call that may change its lists and dicts.

    Those changes reach the originals, and the leaves that the call added pass through `back`.
    """
    originals: dict[int, Any] = {}
    copies: list[tuple[Any, Any, list[Any]]] = []

    def lend(value: Any) -> Any:
        if not is_container(value):
            twin = convert(value)
        else:
            twin = rebuilt(value, lambda _, item: lend(item))
            twin = value if _holds(twin, items_of(value)) else twin
            copies.append((value, twin, list(items_of(twin))))
        originals[id(twin)] = value
        return twin

    def returned(item: Any) -> Any:
        if id(item) in originals:
            return originals[id(item)]
        if not is_container(item):
            return back(item)
        twin = rebuilt(item, lambda _, inner: returned(inner))
        return item if _holds(twin, items_of(item)) else twin

    yield lend(arguments)
    for value, twin, before in copies:
        if not _holds(twin, before):
            changed = rebuilt(twin, lambda _, item: returned(item))
            value.clear()
            (value.update if isinstance(value, dict) else value.extend)(changed)


def _holds(container: Any, items: Any) -> bool:
    return [(k, id(v)) for k, v in items_of(container)] == [(k, id(v)) for k, v in items]


def leaves_of(value: Any) -> list[Any]:
    if not is_container(value):
        return [value]
    return [leaf for _, item in items_of(value) for leaf in leaves_of(item)]


def held_objects(value: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `kinds` that `value` holds, through pytrees, records and closures."""
    pending, seen = [value], {}
    while pending:
        for leaf in jax.tree.leaves(pending.pop(), is_leaf=lambda x: isinstance(x, kinds)):
            if isinstance(leaf, kinds):
                yield leaf
            elif (callable(leaf) or _is_record(leaf)) and id(leaf) not in seen:
                seen[id(leaf)] = leaf
                pending += _captured(leaf)


def _is_record(value: Any) -> bool:
    return isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))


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
    elif _is_record(function):
        yield list(attributes(function).values())
    else:
        yield inspect.getattr_static(function, "__wrapped__", None)
