"""Learning that the job is about to be ended, and agreeing on that with the other processes."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import threading
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

from statevar.checkpoints.team import Team

# JAX wants the steps that it is asked about to count up by one.
_questions = itertools.count()
_open: weakref.WeakSet[Preemption] = weakref.WeakSet()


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
        if numbers and not _is_main_thread():
            raise ValueError(
                "Python lets only the main thread handle signals. Make the Checkpointer there; "
                "another thread may then use it."
            )
        self.was_signalled = False
        self._install(numbers)

    def _install(self, numbers: Iterable[signal.Signals]) -> None:
        self._is_suspended = False
        self._handlers = {number: _Handler(self, signal.getsignal(number)) for number in numbers}
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        _open.add(self)

    def suspend(self) -> None:
        """In a forked process. A data loader's worker never saves, so a signal must end it."""
        self.close()
        self._is_suspended = True

    def is_announced(self) -> bool:
        """Whether any process has had notice. All must call this together.

        The notice stays until the caller has saved, and clears `was_signalled`.
        """
        if self._is_suspended and _is_main_thread():  # this fork is the one that trains
            self._install(self._handlers)
        if any(Team().gather(lambda: _has_notice_of_jax() or self.was_signalled)):
            self.was_signalled = True
            return True
        return False

    def close(self) -> None:
        _open.discard(self)
        self._is_suspended = False
        for number, handler in self._handlers.items():
            handler.is_closed = True
            installed = signal.getsignal(number)
            while isinstance(installed, _Handler) and installed.is_closed and _is_main_thread():
                installed = installed.previous
                signal.signal(number, installed)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _suspend_all() -> None:
    for preemption in list(_open):
        preemption.suspend()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_suspend_all)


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
