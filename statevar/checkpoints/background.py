"""Work in a background thread whose failure cannot go unnoticed."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (registers its exit hook first, so it runs last)
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable

from statevar.errors import CheckpointError

_unreported: set[Job] = set()


class Job:
    """Starts at once. If nobody calls `wait` and it fails, the program exits with status 1."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work: Callable[[], None] | None = work
        self._error: BaseException | None = None
        # An interrupted `Thread.join` can leave a running thread marked as stopped.
        self.done = threading.Event()
        self._pid = os.getpid()
        threading.Thread(target=self._run, name=f"statevar: {name}", daemon=False).start()
        _unreported.add(self)

    def _run(self) -> None:
        try:
            if self._work is not None:
                self._work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._error = error
        finally:
            self._work = None  # it holds the snapshot
            self.done.set()

    def wait(self) -> None:
        self.done.wait()
        _unreported.discard(self)
        error, self._error = self._error, None
        if error is not None:
            raise CheckpointError(f"The background {self._name} failed. {error}") from error


def _own_jobs() -> list[Job]:
    return [job for job in list(_unreported) if job._pid == os.getpid()]  # a fork inherits the set


def _finish() -> None:
    for job in _own_jobs():
        job.done.wait()


def _report() -> None:
    failed = False
    for job in _own_jobs():
        try:
            job.wait()
        except CheckpointError as error:
            print(f"statevar.CheckpointError: {error}", file=sys.stderr)
            failed = True
    if failed:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the status


# Orbax needs thread pools, which Python closes before it joins threads or runs `atexit` handlers.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
atexit.register(_report)
