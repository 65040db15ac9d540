"""The check that a warm call makes, as one generated function.

A loop over the guards takes about 400 ns for each, and a line of Python a tenth of that. For the
global `config` and its attribute `rate`, the function is:

    def poll():
        try:
            value1 = constant0['config']
            if not (value1 is constant2()) and not constant3.holds(value1): return False
            value4 = value1.__dict__['rate']
            if not (value4 is constant5) and not constant6.holds(value4): return False
        except Exception:
            return False
        return True
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

from statevar._util.attributes import MISSING
from statevar.guards.expectations import Expectation, Same
from statevar.guards.members import Members
from statevar.guards.places import HELPERS, ITSELF, Guard, Place, Root

#: Python's compiler takes about 10 kB for each guard, so any more are checked in a loop.
_MOST_LINES = 2000


def compile_poll(guards: Sequence[Guard], searches: Sequence[Members]) -> Callable[[], bool]:
    """A function that gives True if all that is polled holds."""
    source = _Source()
    polled = [guard for guard in guards if guard.is_polled]
    for guard in polled[:_MOST_LINES]:
        source.check(guard)
    if len(polled) > _MOST_LINES:
        source.lines.append(f"for guard in {source.constant(polled[_MOST_LINES:])}:")
        source.lines.append("    if not guard.accepts(guard.current()): return False")
    if searches:
        source.lines.append(f"for search in {source.constant(list(searches))}:")
        source.lines.append("    if search.polled and not search.polled_hold(): return False")
    body = "".join(f"        {line}\n" for line in source.lines or ["pass"])
    text = (
        f"def poll():\n    try:\n{body}    except Exception:\n        return False\n    return True"
    )
    exec(_compiled(text), source.names)
    return source.names.pop("poll")  # or the function and its globals would hold each other


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<guards>", "exec")


class _Source:
    """No text of the user's goes into it but the `repr` of a plain string or int."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = dict(HELPERS)
        self._values: dict[Place, str] = {}
        #: By the id of a weak reference, a local that is known to hold its object.
        self._checked: dict[int, str] = {}
        self._numbers = itertools.count()

    def constant(self, obj: object) -> str:
        name = f"constant{next(self._numbers)}"
        self.names[name] = obj
        return name

    def check(self, guard: Guard) -> None:
        value, expected = self._value_at(guard), guard.expected
        if isinstance(expected, Expectation):
            shortcut = expected.shortcut.format(
                value=value, constant=self.constant(expected.constant)
            )
            failure = f"not ({shortcut}) and not {self.constant(expected)}.holds({value})"
        else:
            failure = f"{value} is not {self._value_at(expected)}"
        self.lines.append(f"if {failure}: return False")
        if isinstance(expected, Same):  # the guards that start at this object can use the local
            self._checked[id(expected.constant)] = value

    def _value_at(self, place: Place) -> str:
        """The name of a local that holds the value. The line that fetches it is added if needed."""
        if place in self._values:
            return self._values[place]
        if isinstance(place, Root):
            if id(place.held) in self._checked:
                return self._checked[id(place.held)]
            held = self.constant(place.held)
            fetch = f"{held}()" if place.is_weak else held
        elif place.step is ITSELF:
            return self._value_at(place.parent)
        else:
            may_be_absent = getattr(place.expected, "constant", None) is MISSING
            step = (None if may_be_absent else place.step.if_present) or place.step.source
            key = repr(place.key) if type(place.key) in (str, int) else self.constant(place.key)
            fetch = step.format(parent=self._value_at(place.parent), key=key)
        name = self._values[place] = f"value{next(self._numbers)}"
        self.lines.append(f"{name} = {fetch}")
        return name
