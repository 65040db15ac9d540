"""Whether a cached trace still describes the program, and what has changed if it does not."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar import _jax
from statevar._util.attributes import MISSING
from statevar._util.trees import Stateful
from statevar.cells.cell import Cell, Layout
from statevar.cells.convert import type_name
from statevar.cells.frames import Frame, peek
from statevar.cells.watch import note_read
from statevar.cells.watch_state import Observation, epochs
from statevar.guards.expectations import (
    MOST_COMPARED_BYTES,
    Contents,
    Equal,
    Expectation,
    Items,
    Same,
    is_a,
    is_array,
    is_compared_array,
    is_plain,
    is_value,
)
from statevar.guards.making import make_guards
from statevar.guards.notebook import Action, Extent, Note, Notebook, key_of
from statevar.guards.places import ITSELF, LENGTH, TRUTH, Guard, Place, Root
from statevar.guards.polling import compile_poll
from statevar.guards.running import current_notebook, note_code
from statevar.state.variable import Parameter

_JITTED = type(jax.jit(len))


class Reason(NamedTuple):
    """Why a trace cannot be used."""

    text: str
    #: What the user can do about it. A new model or shape needs its trace, and so has no advice.
    advice: str | None = None
    #: Whether the trace holds a large array that the program has replaced.
    wastes_memory: bool = False


class Guards:
    """All that one trace depends on. It keeps none of it alive, but for plain values.

    Modules and variables announce their changes, so they are only looked at after one. Everything
    else is polled at each call.

    Attributes:
        checked_at: The structure epoch at which everything was last seen to hold, outside frames.
        poll: Whether all that is polled still holds. It may say False when unsure.
    """

    def __init__(
        self,
        notebook: Notebook | None,
        observations: Sequence[Observation],
        types: dict[Cell, tuple[_jax.Aval, Layout]],
        resizable: Container[Cell],
        given: Sequence[object],
        on_death: Callable[[Reason], None],
    ) -> None:
        """Make the guards.

        Args:
            notebook: What the user's code read, or None if only modules are to be watched.
            observations: The reads that modules and variables announced.
            types: What each variable that was looked at must be like.
            resizable: Those whose batch axis may have any length.
            given: The function, and the arguments that are no arrays.
            on_death: Is called when an object that the trace depends on has been collected.
        """
        self._types, self._resizable = types, resizable
        self._on_death = on_death
        self._settings = epochs.traces
        self._observed = [(weakref.ref(owner), what, how) for owner, what, how, _ in observations]
        self.checked_at: int | None = None
        self.poll: Callable[[], bool] = _unsure
        self._of_names: list[Guard] = []
        self._has_lost_names = False
        given = [*given, *(cell.variable() for cell in types)]
        self._guards, self._searches, self._code = make_guards(
            notebook, observations, given, self._restart
        )
        self._modules = set() if notebook is None else set(notebook.modules)
        self._exported = {} if notebook is None else dict(notebook.exported)
        self._of_names = [
            guard for guard in self._guards if guard.step.namespace in ("global", "closure")
        ]
        self._own = [guard for guard in self._guards if guard.is_own]
        if self._own:
            with _lock:
                _changing_themselves.add(self)

    def _restart(self) -> Callable[[object, Place | None], Any]:
        self._references: dict[int, weakref.ref[Any]] = {}
        return self._refer

    def _refer(self, obj: object, place: Place | None) -> weakref.ref[Any]:
        known = self._references.get(id(obj))
        if known is None or known() is not obj:
            # The callback must not hold the place, and so this reference, in a cycle.
            is_setting = place is not None and not is_a(obj, Stateful)
            name = place if is_setting else f"a {type(obj).__name__} that it used"
            is_avoidable = is_setting or _is_lone_parameter(obj)
            reason = Reason(f"{name} was replaced", _advice_for(obj) if is_avoidable else None)
            callback = functools.partial(_died, weakref.ref(self), reason, is_a(obj, Stateful))
            known = self._references[id(obj)] = weakref.ref(obj, callback)
        return known

    def hold_outside_frames(self) -> bool:
        epoch = epochs.structure
        if self.checked_at == epoch and self.poll():
            return True
        self.checked_at = None
        if self.reason_against(None) is not None:
            return False
        if self.poll is _unsure:
            self.poll = compile_poll(self._guards, self._searches)
        self.checked_at = epoch
        return True

    def hold(self, frame: Frame | None) -> bool:
        return self.hold_outside_frames() if frame is None else self.reason_against(frame) is None

    def reason_against(self, frame: Frame | None) -> Reason | None:
        """Look at everything, and give the first difference."""
        if self._settings != epochs.traces:
            return Reason("sv.configure changed a setting")
        values: dict[Place, object] = {}
        for guard in self._guards:
            parent = values[guard.parent] if guard.parent in values else guard.parent.current()
            value = values[guard] = guard.step.take(parent, guard.key)
            if not guard.accepts(value):
                return (
                    self.reason_against(frame)
                    if self._forgive_deletions()
                    else _reason(guard, value)
                )
        for search in self._searches:
            if not search.holds():
                return Reason(f"a {type(search.module()).__name__} holds other variables or layers")
        for cell, (aval, layout) in self._types.items():
            binding = peek(cell, frame)
            is_alike = binding.aval == aval or (
                cell in self._resizable and _differs_in_batch_only(binding.aval, aval, layout)
            )
            if not is_alike or binding.layout != layout:
                was = "has no array" if aval is None else f"was {type_name(aval)}"
                return Reason(f"{cell} {was}, and has changed its shape, axes or sharding")
        return None

    def _forgive_deletions(self) -> bool:
        """A program may `del` a global that it needs no more. The trace keeps what it read.

        Returns whether that leaves fewer guards to fail.
        """
        deleted = set(filter(_is_deleted, self._of_names))
        self._has_lost_names |= bool(deleted)
        if not self._has_lost_names:
            return False
        lost: set[object] = set(deleted)
        for guard in self._guards:
            if guard.parent in lost or guard.expected in lost or _is_collected(guard.parent):
                lost.add(guard)
        for guard in deleted:
            guard.expected = Equal(MISSING)  # to define the name again is a change
        self._guards = [guard for guard in self._guards if guard in deleted or guard not in lost]
        self.checked_at, self.poll = None, _unsure
        return bool(lost)

    def _note_death(self, reason: Reason, is_model: bool) -> None:
        if is_model or not (self._has_lost_names or any(map(_is_deleted, self._of_names))):
            self._on_death(reason)
        else:  # its id may be used again, which would deceive the poll
            self.checked_at, self.poll = None, _unsure

    def stale_array(self, constants: Iterable[object]) -> str | None:
        """The name of a NumPy array whose old contents JAX gave to the trace."""
        shapes = {constant.shape for constant in constants if isinstance(constant, np.ndarray)}
        for guard in self._guards:
            if guard.is_own or not isinstance(guard.expected, Contents | Same):
                continue
            array = guard.current()
            # To narrow a whole data set, of which the function took a slice, would be slow.
            is_used = isinstance(array, np.ndarray) and array.shape in shapes
            if (is_used or is_compared_array(array)) and _jax.has_stale_conversion(array):
                return str(guard)
        return None

    def cost(self) -> tuple[int, str]:
        """About how many objects each call compares, and the name of the place that has most."""
        polled = [guard for guard in self._guards if guard.is_polled]
        return sum(map(Guard.cost, polled)), str(max(polled, key=Guard.cost, default=""))

    def jitted_functions(self) -> list[Any]:
        """The functions of plain `jax.jit` that the traced code reached."""
        found = (reference() for reference in list(self._references.values()))
        return [obj for obj in found if type(obj) is _JITTED]

    def replay(self) -> None:
        """Tell the enclosing traces that they depend on all of this too."""
        for ref, what, reading in self._observed:
            if (owner := ref()) is not None:
                note_read(owner, what, reading)
        notebook = current_notebook()
        if notebook is None:
            return
        notebook.modules |= self._modules
        notebook.exported |= self._exported
        for code, scope in self._code:
            note_code(code, scope.current())
        notebook.add(map(_as_note, self._guards))

    def _take_over(self, guard: Guard) -> None:
        value = guard.current()
        if isinstance(guard.expected, Expectation) and not guard.accepts(value):
            guard.expected = guard.expected.renewed(value, lambda obj: self._refer(obj, guard))
            self.poll = _unsure


def _unsure() -> bool:
    return False


def _died(
    owner: weakref.ref[Guards],
    reason: Reason,
    is_model: bool,
    _: object,
    is_exiting: Callable[[], bool] = sys.is_finalizing,  # by then, this module's globals are gone
) -> None:
    if not is_exiting() and (guards := owner()) is not None:
        guards._note_death(reason, is_model)


def _is_deleted(name: Guard) -> bool:
    return (
        not _is_collected(name.parent) and name.current() is MISSING and not name.accepts(MISSING)
    )


def _is_collected(place: Place) -> bool:
    return isinstance(place, Root) and place.current() is None


def _as_note(guard: Guard) -> Note:
    holder = key_of(guard.parent.current())
    if guard.step is not ITSELF:
        return Note(Action.KEPT, holder, guard.step, guard.key)
    # The items of a container that has guards of their own are noted with those.
    extent = Extent.ITEMS if isinstance(guard.expected, Items) else Extent.PASSED
    return Note(Action.USED, holder, extent=extent)


def _differs_in_batch_only(now: _jax.Aval, then: _jax.Aval, layout: Layout) -> bool:
    if now is None or now.ndim != then.ndim:
        return False
    shape, axis = list(now.shape), layout.batch_axis or 0
    shape[axis] = then.shape[axis]
    return bool(now.update(shape=tuple(shape)) == then)


def _reason(guard: Guard, value: Any) -> Reason:
    expected = guard.expected
    change = expected.change(value) if isinstance(expected, Expectation) else "was replaced"
    old = expected.constant() if isinstance(expected, Same) else None
    is_large = isinstance(old, jax.Array | np.ndarray) and old.nbytes > MOST_COMPARED_BYTES
    is_model = is_a(value, Stateful) or (isinstance(expected, Items) and expected.has_members)
    is_model &= not _is_lone_parameter(value)
    advice = _FOR_A_LENGTH if guard.step in (LENGTH, TRUTH) else _advice_for(value)
    return Reason(f"{guard} {change}", None if is_model else advice, wastes_memory=is_large)


_FOR_A_LENGTH = "Work out the number before the call, and pass that as an argument."


def _is_lone_parameter(value: Any) -> bool:
    """One in a config, say. Those on modules come and go with their models."""
    return is_a(value, Parameter) and not value._watch_state.owners


def _advice_for(value: object) -> str:
    if is_a(value, Parameter):
        return "Make the Parameter only once, and assign its .value."
    if isinstance(own := vars(type(value)).get("_advice_on_retraces"), str):
        return own
    if is_a(value, (int, float, np.generic)) or is_array(value):
        return (
            "Unless it decides a shape or a branch, pass this one value as an argument, or keep it "
            "in an sv.Parameter and assign that one's .value."
        )
    if is_plain(value):  # as an argument it would be a copy, so that additions to it are lost
        return (
            "All of it counts, since the function goes through it or hands it to a library. Leave "
            "it where it is, and take from it by key only the items that the function needs."
        )
    if is_value(value):
        return "Keep it the same from call to call, or use it outside the function."
    return "Make it once, and keep the numbers that change in an sv.Parameter."


_changing_themselves: weakref.WeakSet[Guards] = weakref.WeakSet()
_lock = threading.RLock()


@contextlib.contextmanager
def accepting_own_changes() -> Iterator[None]:
    """While a function is traced. What it adds to a count or a log then outdates no other trace."""
    with _lock:
        own = [(guards, guard) for guards in _changing_themselves for guard in guards._own]
    holding = [(guards, guard) for guards, guard in own if guard.accepts(guard.current())]
    try:
        yield
    finally:
        for guards, guard in holding:
            guards._take_over(guard)
