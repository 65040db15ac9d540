"""Where a value is found: an object to start from, and a step of Python source for each guard."""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from statevar._util.attributes import MISSING, attribute, class_attribute, own_dict
from statevar.guards.expectations import SCALARS, Expectation


def _is_none(value: object) -> object:
    return value if value is MISSING else value is None


def _truth(value: object) -> object:
    return bool(value) if type(value) in SCALARS else value


#: What the source of steps may use.
HELPERS = {
    "__name__": __name__,
    "MISSING": MISSING,
    "attribute": attribute,
    "class_attribute": class_attribute,
    "get": object.__getattribute__,
    "is_": operator.is_,
    "is_none": _is_none,
    "truth": _truth,
}


class Step(NamedTuple):
    """One way from an object to another, with `{key}` for the name or index."""

    source: str
    #: How messages name the result, given the name of `{parent}`.
    label: str
    #: Steps with the same namespace and key lead to the same place, such as an attribute.
    namespace: str = ""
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


_ATTRIBUTE = "{parent}.{key}", "attribute"
_ITEM = "{parent}[{key!r}]", "item"

GLOBAL = Step("{parent}.get({key}, MISSING)", "the global {key}", "global", "{parent}[{key}]")
OWN_ATTRIBUTE = Step(
    "{parent}.__dict__.get({key}, MISSING)", *_ATTRIBUTE, "{parent}.__dict__[{key}]"
)
#: These two do not count as a module's reads. The second is faster, but may run a descriptor.
MODULE_ATTRIBUTE = Step("attribute({parent}, {key})", *_ATTRIBUTE)
SLOT = STORED_ATTRIBUTE = Step("get({parent}, {key})", *_ATTRIBUTE)
#: For a member of a class, and for a configuration library's `__getattr__`.
COMPUTED_ATTRIBUTE = Step("getattr({parent}, {key}, MISSING)", *_ATTRIBUTE)
#: For a member of a class whose `__get__` must not run.
CLASS_DESCRIPTOR = Step("class_attribute({parent}, {key})", *_ATTRIBUTE)
ATTRIBUTES = Step("get({parent}, '__dict__')", "vars({parent})")
CLASS = Step("type({parent})", "the class of {parent}")
ITEM = Step("{parent}[{key}]", *_ITEM)
#: A `defaultdict` must not gain the key.
DICT_ITEM = Step("dict.get({parent}, {key}, MISSING)", *_ITEM)
ITEM_OR_DEFAULT = Step("{parent}.get({key}, MISSING)", *_ITEM)
CONTAINS = Step("{key} in {parent}", "whether {key!r} is in {parent}", "item")
NTH_ITEM = Step("[*{parent}][{key}]", "an item of {parent}")
NTH_VALUE = Step("[*{parent}.values()][{key}]", "an item of {parent}")
AS_LIST = Step("list({parent})", "{parent}")
AS_DICT = Step("dict({parent})", "{parent}")
LENGTH = Step("len({parent})", "the length of {parent}")
TRUTH = Step("bool({parent})", "whether {parent} has items")
RESULT = Step("{parent}(*{key})", "{parent}()")
CONTENT = Step("{parent}.get(MISSING)", "{parent}.get()")
ITSELF = Step("{parent}", "{parent}")


def closure_variable(index: int) -> Step:
    source = f"{{parent}}.__closure__[{index}].cell_contents"
    return Step(source, "the closure variable {key}", "closure")


def part(name: str) -> Step:
    """A fixed part of a callable, such as `__self__`."""
    return Step(f"{{parent}}.{name}", f"{{parent}}.{name}")


def class_step(member: object) -> Step:
    """The quickest step to a member of a class that runs none of the user's code."""
    is_harmless = isinstance(member, types.FunctionType | staticmethod | classmethod | property)
    # `getattr` would go on to the metaclass for one that is missing, and find `__name__` there.
    has_no_getter = member is not MISSING and not hasattr(type(member), "__get__")
    return COMPUTED_ATTRIBUTE if is_harmless or has_no_getter else CLASS_DESCRIPTOR


def module_step(module: object, name: str) -> Step:
    """The same for an attribute of a module or a variable."""
    has_getter = hasattr(type(class_attribute(type(module), name)), "__get__")
    return STORED_ATTRIBUTE if name in own_dict(module) and not has_getter else MODULE_ATTRIBUTE


def asking(step: Step, question: str) -> Step:
    """A step to what the helper `is_none` or `truth` says of a value."""
    label = f"whether {step.label} is {'None' if question == 'is_none' else 'true'}"
    return Step(f"{question}({step.source})", label, step.namespace)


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
        if not isinstance(self.expected, Expectation):
            return value is self.expected.current()
        try:
            return self.expected.holds(value)
        except Exception:  # as when another thread changes a dict while we go through it
            return False

    def cost(self) -> int:
        """About how many objects a check of it compares."""
        return self.expected.cost if isinstance(self.expected, Expectation) else 1

    def __str__(self) -> str:
        return self.step.label.format(parent=self.parent, key=self.key)


Place: TypeAlias = Root | Guard
