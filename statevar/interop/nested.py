"""The plain containers and closures in which Flax's objects keep their parts."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from statevar._util import trees
from statevar._util.attributes import attributes
from statevar._util.trees import PyTree
from statevar.graph.callables import held_by
from statevar.state.walk import contents

Convert = Callable[[Any], Any]


def is_plain(value: object) -> bool:
    """Whether this is one of Python's own containers. Flax's objects are pytrees too."""
    if isinstance(value, tuple):
        return type(value) is tuple or hasattr(value, "_fields")
    return type(value) is list or type(value) in trees.DICTS


def _is_leaf(value: object) -> bool:
    return not is_plain(value)


def map_leaves(convert: Convert, value: PyTree) -> PyTree:
    return trees.map_leaves(convert, value, _is_leaf)


def leaves_of(value: PyTree) -> list[Any]:
    return trees.leaves(value, _is_leaf)


def rebuilt(container: PyTree, convert: Callable[[Any, Any], Any]) -> PyTree:
    """A plain container of the same kind, with `convert(key, item)` for each item."""
    return trees.with_children(container, [convert(*pair) for pair in contents(container)])


class _Loan(NamedTuple):
    original: Any
    lent: Any
    #: What the lent container held before the call.
    before: list[tuple[object, object]]


@contextlib.contextmanager
def lent(
    arguments: PyTree, convert: Convert, back: Convert = lambda leaf: leaf
) -> Iterator[PyTree]:
    """`arguments` with its leaves converted, for a call that may change its lists and dicts.

    Those changes reach the originals, and the leaves that the call added pass through `back`.
    """
    originals: dict[int, object] = {}
    loans: list[_Loan] = []

    def lend(value: PyTree) -> PyTree:
        if is_plain(value):
            twin = _rebuilt_if_needed(value, lend)
            loans.append(_Loan(value, twin, list(contents(twin))))
        else:
            twin = convert(value)
        originals[id(twin)] = value
        return twin

    def returned(item: PyTree) -> PyTree:
        if id(item) in originals:
            return originals[id(item)]
        return _rebuilt_if_needed(item, returned) if is_plain(item) else back(item)

    yield lend(arguments)
    for original, twin, before in loans:
        if not _holds(twin, before):
            changed = rebuilt(twin, lambda _, item: returned(item))
            original.clear()
            (original.update if isinstance(original, dict) else original.extend)(changed)


def _rebuilt_if_needed(container: PyTree, convert: Convert) -> PyTree:
    twin = rebuilt(container, lambda _, item: convert(item))
    return container if _holds(twin, contents(container)) else twin


def _holds(container: PyTree, items: Iterable[tuple[object, object]]) -> bool:
    """Whether `container` has these very objects under these keys."""
    held = [(key, id(item)) for key, item in contents(container)]
    return held == [(key, id(item)) for key, item in items]


def holds_any(value: object, kinds: tuple[type, ...]) -> bool:
    """Whether `value` holds an instance of `kinds`, through pytrees, records and closures."""
    pending, seen = [value], {}
    while pending:
        for leaf in jax.tree.leaves(pending.pop(), is_leaf=lambda x: isinstance(x, kinds)):
            if isinstance(leaf, kinds):
                return True
            if id(leaf) not in seen:
                seen[id(leaf)] = leaf
                pending += attributes(leaf).values() if _is_record(leaf) else held_by(leaf)
    return False


def _is_record(value: object) -> bool:
    return isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
