"""Work in other threads, whose failure cannot go unnoticed, and which goes on as Python exits."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from statevar.errors import CheckpointError

T = TypeVar("T")
R = TypeVar("R")

_unreported: set[Job] = set()


def is_exiting() -> bool:
    """Once the main thread has ended, Python runs no pool, and may never wait for a new thread."""
    return getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()


def in_threads(function: Callable[[T], R], items: Sequence[T], count: int) -> Iterator[R]:
    """As `map`, with up to `count` calls under way at a time."""
    with contextlib.ExitStack() as cleanup:
        try:
            pool = concurrent.futures.ThreadPoolExecutor(count)
            cleanup.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(function, items)
        except RuntimeError:  # the program is exiting, so there are no pools
            cleanup.close()
            results = map(function, items)
        yield from results


class Job:
    """Starts at once. If nobody calls `wait` and it fails, the program exits with status 1."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work: Callable[[], None] | None = work
        self._error: BaseException | None = None
        # An interrupted `Thread.join` can leave a running thread marked as stopped.
        self.done = threading.Event()
        self._pid = os.getpid()
        _report_at_exit_of(self._pid)
        if is_exiting():
            self._run()
            if self._error is not None:  # perhaps too late for any exit handler of ours
                _unreported.add(self)
                _report()
        else:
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


def _report() -> None:
    failed = False
    for job in [job for job in list(_unreported) if job._pid == os.getpid()]:  # a fork inherits all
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


@functools.cache
def _report_at_exit_of(pid: int) -> None:
    """A worker of `multiprocessing` that was forked runs its own finalizers, but not `atexit`."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _report, exitpriority=-100)


atexit.register(_report)
