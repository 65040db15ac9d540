"""Names for work in progress, which show whether its writer can still be at it.

A lock cannot tell: object stores have none, and on some clusters a lock holds within one node only.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator

from statevar.checkpoints.stores.locations import MANAGER_ITEM

#: A writer on another machine is given up on after this long.
_PATIENCE_SECONDS = 24 * 3600

PATTERN = re.compile("new-([0-9a-f]{8})-([0-9]+)-([0-9]+)-[0-9a-f]{8}")

_FILE_OF_ATTEMPT = re.compile(f"(?:{MANAGER_ITEM}/)?({PATTERN.pattern})")

_under_way: set[str] = set()


def _machine() -> str:
    """Containers may share a host's name, but then differ in the namespace of their process ids."""
    namespace = "/proc/self/ns/pid"
    text = socket.gethostname() + (os.readlink(namespace) if os.path.islink(namespace) else "")
    return f"{zlib.crc32(text.encode()):08x}"


@contextlib.contextmanager
def new_name() -> Iterator[str]:
    """A name that nobody else has, and that counts as in use until the end of the block."""
    name = f"new-{_machine()}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(4)}"
    _under_way.add(name)
    try:
        yield name
    finally:
        _under_way.discard(name)


def attempt_of(file_name: str) -> str | None:
    """The attempt whose subfolder has this file of a checkpoint, if it is in one."""
    match = _FILE_OF_ATTEMPT.match(file_name)
    return match and match[1]


def is_abandoned(name: str) -> bool:
    match = PATTERN.match(name)
    if match is None:  # from a release that relied on locks alone
        return True
    machine, pid, started = match[1], int(match[2]), int(match[3])
    if machine == _machine() and pid == os.getpid():
        return match[0] not in _under_way
    has_died = machine == _machine() and not _is_running(pid)
    return has_died or time.time() - started > _PATIENCE_SECONDS


def _is_running(pid: int) -> bool:
    if os.name != "posix":  # there this call would end the process
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
