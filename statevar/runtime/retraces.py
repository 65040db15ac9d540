"""Saying why calls are slow: they are traced again and again, or have too much to compare."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Callable, Hashable

from statevar import _jax
from statevar._util.user_code import warn
from statevar.errors import RetraceWarning
from statevar.guards import Reason

#: A few values of a setting are an ordinary sweep. This many look like a change at every step.
_WARN_AT = 12
_MOST_HISTORIES = 512
#: A call that compares more objects than this takes many times as long as one of `jax.jit`.
_MOST_COMPARED = 10_000

_log = logging.getLogger("statevar")


@dataclasses.dataclass
class _History:
    avoidable: int = 0
    #: Why the latest trace was dropped, if one was since the last call.
    dropped_for: Reason | None = None


class Retraces:
    """The misses of one cache, by the signature of the call."""

    def __init__(self, serves_many_functions: bool) -> None:
        self._histories: dict[Hashable, _History] = {}
        self._serves_many_functions = serves_many_functions
        self._has_warned = False
        self._named_as_large: set[str] = set()
        #: The model that the latest traces have changed, and how many have.
        self._changed: Callable[[], object] = lambda: None
        self._changes = 0

    def note_cost(self, name: str, count: int, largest: str) -> None:
        """`count` is how many objects a new trace has compared at each call."""
        if count > _MOST_COMPARED and largest not in self._named_as_large:
            self._named_as_large.add(largest)
            warn(
                f"Each call of {name} compares about {count:,} Python objects to see if they have "
                f"changed, most of all in {largest}, and that is slow. Compute what the function "
                "needs from them, such as a JAX array, once before the call. If they never change, "
                "turn this off with sv.jit(..., watch=False) or sv.configure(watch=False)."
            )

    def note_change(self, name: str, model: object) -> None:
        """A new trace changes a model, so that the next call will need another."""
        if self._changed() is not model:  # many models may each need one such call
            self._changed, self._changes = weakref.ref(model), 0
        self._changes += 1
        if self._changes == _WARN_AT:
            warn(
                f"{name} has been traced {_WARN_AT} times, since each of these calls added to a "
                "model, or changed a Python attribute of an NNX object. The results are right, but "
                "each trace is slow. Make variables only once, and keep what changes in them.",
                RetraceWarning,
            )

    def note_drop(self, key: Hashable, reason: Reason | None) -> None:
        """With no reason, an object that the key names by id has gone."""
        if reason is None:
            self._histories.pop(key, None)
        elif (history := self._histories.get(key)) is not None:
            history.dropped_for = reason

    def note_miss(self, key: Hashable, name: str, reason: Reason | None) -> None:
        """`reason` is what speaks against the latest trace with this key, if there is one."""
        if len(self._histories) > _MOST_HISTORIES:
            self._histories.clear()
        history = self._histories.setdefault(key, _History())
        reason, history.dropped_for = history.dropped_for or reason, None
        if _jax.explains_cache_misses():
            first = "it has no trace yet for arguments of these types, objects and static values"
            _log.warning("Tracing %s, because %s.", name, first if reason is None else reason.text)
        if reason is None or reason.advice is None:
            return
        history.avoidable += 1
        if history.avoidable == _WARN_AT and not self._has_warned:
            self._has_warned = not self._serves_many_functions
            warn(
                f"{name} has been traced again {_WARN_AT} times, last because {reason.text}. The "
                f"results are right, but each trace is slow. {reason.advice}",
                RetraceWarning,
            )
