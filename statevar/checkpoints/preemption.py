"""Learning that the job is about to be ended, and agreeing on that with the other processes."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

from statevar.checkpoints.team import Team

# JAX wants the steps that it is asked about to count up by one.
_questions = itertools.count()


class Preemption:
    """Its handlers only take a note. They stay until it is closed or collected."""

    def __init__(self, signals: bool | Sequence[int]) -> None:
        try:
            numbers = [signal.SIGTERM] if signals is True else [*map(signal.Signals, signals)]  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise ValueError(
                "preemption must be True, False or a list of signals such as [signal.SIGUSR1], "
                f"but got {signals!r}."
            ) from None
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "Python lets only the main thread handle signals. Make the Checkpointer there; "
                "another thread may then use it."
            )
        self.was_signalled = False
        self._handlers = {number: _Handler(self, signal.getsignal(number)) for number in numbers}
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def is_announced(self) -> bool:
        """Whether any process has had notice. All must call this together.

        The notice stays until the caller has saved, and clears `was_signalled`.
        """
        if any(Team().gather(lambda: _has_notice_of_jax() or self.was_signalled)):
            self.was_signalled = True
            return True
        return False

    def close(self) -> None:
        for number, handler in self._handlers.items():
            handler.is_closed = True
            previous, is_main = (
                handler.previous,
                threading.current_thread() is threading.main_thread(),
            )
            if is_main and signal.getsignal(number) is handler:
                signal.signal(number, previous)


def _has_notice_of_jax() -> bool:
    if jax.process_count() > 1:
        with contextlib.suppress(RuntimeError):  # its preemption service is turned off
            return multihost_utils.reached_preemption_sync_point(next(_questions))
    return False


class _Handler:
    def __init__(self, preemption: Preemption, previous: Any) -> None:
        self._preemption, self.is_closed = weakref.ref(preemption), False
        self.previous = signal.SIG_DFL if previous is None else previous

    def __call__(self, number: int, frame: FrameType | None, is_heard: bool = False) -> None:
        """`is_heard` says that the handler of another `Checkpointer` has taken a note."""
        preemption = None if self.is_closed else self._preemption()
        if preemption is not None:
            preemption.was_signalled = is_heard = True
        if isinstance(self.previous, _Handler):
            self.previous(number, frame, is_heard)
        elif callable(self.previous) and self.previous is not signal.default_int_handler:
            self.previous(number, frame)
        elif not is_heard:  # nobody will save, so the signal does what it did before
            signal.signal(number, self.previous)
            signal.raise_signal(number)
