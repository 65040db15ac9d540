"""Where a value is found: an object to start from, and a step of Python source for each guard."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from statevar._util.attributes import MISSING, attribute, class_attribute
from statevar.guards.expectations import Expectation

#: What the source of steps may use.
HELPERS = {
    "__name__": __name__,
    "MISSING": MISSING,
    "attribute": attribute,
    "class_attribute": class_attribute,
    "get": object.__getattribute__,
}


class Step(NamedTuple):
    """One way from an object to another, with `{key}` for the name or index."""

    source: str
    #: How messages name the result, given the name of `{parent}`.
    label: str
    #: A faster source, which raises if there is no such value.
    if_present: str | None = None

    def take(self, parent: object, key: object) -> Any:
        try:
            return _compiled(self.source)(parent, key)
        except Exception:  # a missing item, an empty cell, or whatever a library's config raises
            return MISSING


@functools.cache
def _compiled(source: str) -> Callable[[object, object], Any]:
    body = source.format(parent="parent", key="key")
    return eval(f"lambda parent, key: {body}", dict(HELPERS))


_DOTTED, _INDEXED = "{parent}.{key}", "{parent}[{key!r}]"

GLOBAL = Step("{parent}.get({key}, MISSING)", "the global {key}", "{parent}[{key}]")
MODULE_ATTRIBUTE = Step("attribute({parent}, {key})", _DOTTED)
#: For an attribute that a module holds itself, so that no descriptor can run. It is faster.
STORED_ATTRIBUTE = Step("get({parent}, {key})", _DOTTED)
OWN_ATTRIBUTE = Step("{parent}.__dict__.get({key}, MISSING)", _DOTTED, "{parent}.__dict__[{key}]")
#: For a slot, for a member of a class, and for a configuration library's `__getattr__`.
COMPUTED_ATTRIBUTE = Step("getattr({parent}, {key}, MISSING)", _DOTTED)
#: For a member of a class whose `__get__` must not run.
CLASS_DESCRIPTOR = Step("class_attribute({parent}, {key})", _DOTTED)
ATTRIBUTES = Step("get({parent}, '__dict__')", "vars({parent})")
CLASS = Step("type({parent})", "the class of {parent}")
ITEM = Step("{parent}[{key}]", _INDEXED)
#: A `defaultdict` must not gain the key.
DICT_ITEM = Step("dict.get({parent}, {key}, MISSING)", _INDEXED)
NTH_ITEM = Step("[*{parent}][{key}]", "an item of {parent}")
NTH_VALUE = Step("[*{parent}.values()][{key}]", "an item of {parent}")
LENGTH = Step("len({parent})", "the length of {parent}")
ITSELF = Step("{parent}", "{parent}")


def closure_variable(index: int) -> Step:
    return Step(f"{{parent}}.__closure__[{index}].cell_contents", "the closure variable {key}")


def part(name: str) -> Step:
    """A fixed part of a callable, such as `__self__`."""
    return Step(f"{{parent}}.{name}", f"{{parent}}.{name}")


@dataclasses.dataclass(eq=False)
class Root:
    """An object that is at hand: a module, a function, a class, or a file's globals.

    Attributes:
        held: The object, or a function that gives it if `is_weak`.
    """

    held: Any
    is_weak: bool
    name: str

    def current(self) -> Any:
        return self.held() if self.is_weak else self.held

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(eq=False)
class Guard:
    """One read, and what it must give.

    Attributes:
        is_polled: False if a change would be announced, so that a warm call need not look.
        expected: Or the earlier place that must give the same container.
        is_own: Whether the traced code itself changes the value, as it would a count of traces.
    """

    parent: Place
    step: Step
    key: object
    is_polled: bool
    expected: Expectation | Place = dataclasses.field(init=False)
    is_own: bool = False

    def current(self) -> Any:
        steps: list[Guard] = []
        place: Place = self
        while isinstance(place, Guard):
            steps.append(place)
            place = place.parent
        value = place.current()
        for guard in reversed(steps):
            value = guard.step.take(value, guard.key)
        return value

    def accepts(self, value: object) -> bool:
        if isinstance(self.expected, Expectation):
            return self.expected.holds(value)
        return value is self.expected.current()

    def __str__(self) -> str:
        return self.step.label.format(parent=self.parent, key=self.key)


Place: TypeAlias = Root | Guard
