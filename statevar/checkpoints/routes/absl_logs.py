"""Keeping Orbax, which logs through absl, from changing the program's logging."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from statevar.checkpoints.background import is_exiting

_lock = threading.Lock()
_users: list[object] = []


class _NeverFalse(list[logging.Handler]):
    """At any message, absl calls `logging.basicConfig()` `if not logging.root.handlers`.

    The program's own call of that would then do nothing, as it would if a handler were added here
    to stand in. `logging` itself asks for the list's length, which stays true.
    """

    def __bool__(self) -> bool:
        return True


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs the refusal of its threads as Python exits. The save then goes the other way."""
    return not (is_exiting() and record.exc_info and isinstance(record.exc_info[1], RuntimeError))


@contextlib.contextmanager
def logging_untouched() -> Iterator[None]:
    import absl.logging  # before the filter is added, since it makes a logger of its own class

    root, logger = logging.root, absl.logging.get_absl_logger()
    with _lock:
        _users.append(None)
        if not root.handlers:
            root.handlers = _NeverFalse()
        logger.addFilter(_is_news)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                logger.removeFilter(_is_news)
                if isinstance(root.handlers, _NeverFalse):
                    root.handlers = list(root.handlers)
