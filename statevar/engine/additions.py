"""Variables and modules that a transformed function puts on an older module.

A lazy layer makes its weights at the first call. That call is traced and run once, and all that it
set is then set for good. The next call finds the weights there, and its trace is the one to keep.

`init_cache` makes new variables at every call. Where one takes the place of an old variable that is
just like it, the old one stays and gets its value, so that the trace can be used again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from statevar._util.attributes import MISSING, attributes
from statevar._util.settings_key import equality_key, is_same_setting
from statevar._util.trees import is_stateful
from statevar.cells import access
from statevar.cells.watch import cannot_add, may_change, note_read, undoing_frame
from statevar.cells.watch_state import MEMBERS, Watched
from statevar.engine.nnx_graphs import flatten
from statevar.state.logs import is_plain_container
from statevar.state.module import Module
from statevar.state.variable import TrainVar, Variable
from statevar.state.view import VariableView
from statevar.state.walk import contents, is_container, walk


class Change(NamedTuple):
    """An attribute's new value or, if there is a `container`, what that now holds."""

    owner: Any
    name: str
    value: Any
    container: Any = None

    def make(self) -> None:
        container = self.container
        if container is None:
            # A subclass's own `__setattr__` has run already, and what it set is listed too.
            if self.value is MISSING:
                Module.__delattr__(self.owner, self.name)
            else:
                Module.__setattr__(self.owner, self.name, self.value)
            return
        frame = undoing_frame()
        if not may_change(self.owner) and (frame is None or not frame.may_add):
            raise cannot_add(f"{type(self.owner).__name__}.{self.name}")
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(self.value)


@dataclasses.dataclass
class Additions:
    """What is to be kept of the changes that a function made to older modules.

    Attributes:
        changes: To be made again, in the code that called the transform.
        stand_ins: Objects that the function holds, each with the older one that takes its place.
    """

    changes: list[Change] = dataclasses.field(default_factory=list)
    stand_ins: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)


class Comparison(NamedTuple):
    """The variables and modules in an attribute or container, after a function and before."""

    has_more: bool
    #: Each new object with the old one that it replaces.
    renewed: list[tuple[Any, Any]]


def compare(before: object, now: object, is_new: Callable[[Any], bool]) -> Comparison | None:
    """None if something was taken away, or replaced by what cannot pass for it."""
    olds, news = _members_by_place(before), _members_by_place(now)
    renewed = []
    for place, old in olds.items():
        pairs = list(_counterparts(news.get(place), old, is_new))
        if None in pairs:
            return None
        renewed += [pair for pair in pairs if pair is not None]
    has_more = len(news) > len(olds)
    if not has_more and None in _counterparts(now, before, is_new):  # a setting beside them differs
        return Comparison(False, [])
    return Comparison(has_more, renewed)


def _members_by_place(value: object) -> dict[tuple[Any, ...], Any]:
    visits = walk(value, is_plain_container)
    return {visit.keys(): visit.node for visit in visits if is_stateful(visit.node)}


def _counterparts(
    new: Any, old: Any, is_new: Callable[[Any], bool]
) -> Iterator[tuple[Any, Any] | None]:
    """The variables and modules of `new`, each with that of `old`. None stands for a difference."""
    pending = [(new, old)]
    met: dict[int, object] = {}
    while pending:
        new, old = pending.pop()
        if new is old or met.get(id(new)) is old:
            continue
        if not is_stateful(old) and not is_container(old):
            if not is_same_setting(new, old):
                yield None
            continue
        if type(new) is not type(old) or id(new) in met or not _may_renew(new, old, is_new):
            yield None
            return
        met[id(new)] = old
        if is_stateful(old):
            yield new, old
        if isinstance(old, Watched):
            note_read(old, "__dict__" if isinstance(old, Module) else MEMBERS)
        if not isinstance(old, Variable):
            news, olds = dict(contents(new)), dict(contents(old))
            if news.keys() != olds.keys():
                yield None
                return
            pending += [(news[key], item) for key, item in olds.items()]


def _may_renew(new: Any, old: Any, is_new: Callable[[Any], bool]) -> bool:
    if not is_stateful(old):
        return True
    owners = [ref for ref, _ in old._watch_state.owners if ref() is not None]
    # Another holder, or an optimizer, would expect the old variable to keep its value.
    if not is_new(new) or len(owners) > 1 or isinstance(old, TrainVar | VariableView):
        return False
    return not isinstance(old, Variable) or _description(new) == _description(old)


def _description(variable: Variable) -> object:
    bindings = map(access.typed, variable._cells)
    types = [(each.aval.shape, each.aval.dtype, each.layout[:2]) for each in bindings]
    return variable._form, types, equality_key(attributes(variable))


def stays_unseen(renewed: list[tuple[Any, Any]], owner: object, result: object) -> bool:
    """Whether nothing would show that the old objects stand in for the new ones.

    It would show after `self.previous = self.state`, or in a list of the results of several calls.
    """
    olds, news = ({id(pair[side]) for pair in renewed} for side in (1, 0))
    returned = walk(flatten(result).leaves, enters=lambda node: node is not owner)
    is_returned = any(id(visit.node) in olds | news for visit in returned)
    return not is_returned and not any(id(visit.node) in olds for visit in walk(owner))


def pass_values_on(renewed: Iterable[tuple[Any, Any]]) -> None:
    for new, old in renewed:
        if isinstance(old, Variable):
            access.write_all(old._cells, map(access.read, new._cells), check=False)
