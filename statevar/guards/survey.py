"""The guards of one trace while they are being made, and the objects still to be looked into."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar._util.settings_key import is_bound_method
from statevar._util.trees import is_stateful
from statevar.guards.bytecode import Use
from statevar.guards.code_uses import CodeUses
from statevar.guards.expectations import (
    Expectation,
    Refer,
    expectation_for,
    has_identity,
    is_value,
)
from statevar.guards.places import ITSELF, Guard, Place, Root, Step
from statevar.state.logs import is_plain_container

#: For an object of which only its methods tell what is read.
UNUSED = Use()
#: For an object that code we cannot follow has got hold of.
ESCAPED = Use(escapes=True)
#: The same, if what it would run counts as having run.
ASSUMED = Use(escapes=True)

_LONGEST_NAME = 100


class Found(NamedTuple):
    place: Place
    value: Any


class Survey:
    """Each object is looked into once for each use of it, so cycles end.

    Attributes:
        refer: Makes a weak reference, given the object and where it was found.
        entered: The ids of the code of the functions that were met.
    """

    def __init__(self, uses: CodeUses, refer: Callable[[object, Place | None], Any]) -> None:
        self.uses, self.refer = uses, refer
        self.guards: list[Guard] = []
        self.pending: collections.deque[tuple[Found, Use]] = collections.deque()
        self.entered: dict[int, types.FunctionType] = {}
        self.looked_through: dict[tuple[int, int], object] = {}
        self._read: dict[Hashable, tuple[Guard, Found]] = {}
        #: By the id of an object, where the guards on its parts start.
        self._starts: dict[int, Found] = {}
        self._counted: set[Hashable] = set()
        self._computed_with: set[Hashable] = set()
        self._followed: dict[tuple[int, int], Use] = {}

    def root(self, obj: object, name: object = None) -> Found:
        """A start at an object. One that allows no weak reference is kept alive."""
        if id(obj) not in self._starts:
            is_weak = has_identity(obj)
            held = self.refer(obj, name if isinstance(name, Guard) else None) if is_weak else obj
            self._starts[id(obj)] = Found(Root(held, is_weak, _name_of(obj, name)), obj)
        return self._starts[id(obj)]

    def follow(self, found: Found, use: Use) -> None:
        key = id(found.place), id(use)
        if key not in self._followed and not is_value(found.value):
            self._followed[key] = use
            self.pending.append((found, use))

    def read(
        self, parent: Found, step: Step, key: object, use: Use, *, is_polled: bool = True
    ) -> None:
        """Guard one step from `parent`, and go on to what the code does with the result."""
        name = id(parent.place), step, type(key), key
        if use.is_counted:
            self._counted.add(name)
        if use.is_computed_with:
            self._computed_with.add(name)
        if name not in self._read:
            value = step.take(parent.value, key)
            if is_polled and use.is_only_changed() and _is_data(value):
                return
            self._read[name] = self._new_guard(Guard(parent.place, step, key, is_polled), value)
        guard, found = self._read[name]
        guard.is_polled |= is_polled
        guard.is_own |= use.is_changed and is_polled
        self.follow(found, use)
        if key in self.uses.assumed_names:
            self.follow(found, ASSUMED)

    def counters_in_use(self) -> list[Guard]:
        """The numbers that the code counts up and computes with: `self.t += 1; x / self.t`."""
        both = (self._read[name] for name in self._counted & self._computed_with)
        return [
            guard for guard, found in both if guard.is_polled and type(found.value) in (int, float)
        ]

    def _new_guard(self, guard: Guard, value: object) -> tuple[Guard, Found]:
        self.guards.append(guard)
        guard.expected = expectation_for(value, self.refer_from(guard))
        if is_value(value) or is_bound_method(value):
            return guard, Found(guard, value)
        if has_identity(value):
            return guard, self.root(value, guard)
        first = self._starts.setdefault(id(value), Found(guard, value))
        if first.place is not guard:
            guard.expected = first.place
        return guard, first

    def expect(
        self, found: Found, kind: Callable[[Any, Refer], Expectation], use: Use, is_polled: bool
    ) -> None:
        """Guard the contents of an array or container."""
        name = id(found.place), kind
        if name not in self._read:
            guard = Guard(found.place, ITSELF, None, is_polled)
            guard.expected = kind(found.value, self.refer_from(guard))
            self.guards.append(guard)
            self._read[name] = guard, found
        may_be_passed_a_log = use.escapes and self.uses.of_unknown.is_changed
        self._read[name][0].is_own |= is_polled and (use.is_changed or may_be_passed_a_log)

    def refer_from(self, guard: Guard) -> Refer:
        return functools.partial(self.refer, place=guard)  # type: ignore[call-arg]


def _is_data(value: object) -> bool:
    """Assigning to anything else, such as a variable or its items, does something to the object."""
    return is_value(value) or is_plain_container(value) or isinstance(value, np.ndarray | jax.Array)


def _name_of(obj: Any, found_at: object) -> str:
    if isinstance(obj, type | types.FunctionType | types.ModuleType):
        return obj.__name__
    if found_at is None or is_stateful(obj):
        return type(obj).__name__
    return str(found_at)[-_LONGEST_NAME:]
