"""Telling a request that failed from one that found the wrong bytes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from statevar.errors import CheckpointError

#: TensorStore's codes that can mean "this is missing, cut short or garbled".
_CODES_OF_DAMAGE = (
    "DATA_LOSS",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
)
#: It gives some of those for refused requests too, such as an expired token, and then adds one of
#: these notes. Only "no such file" and "no such range" say anything of what is stored.
_NOTE_OF_REFUSAL = re.compile(
    r"\[(curl_code='|http_response_code='(?!404|416)|os_error_code='(?!2'))"
)


def is_failed_request(error: BaseException) -> bool:
    """Whether the bytes could not be got, so that nothing is known of them."""
    if isinstance(error, OSError):
        is_absent = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        return not is_absent
    if isinstance(error, RuntimeError) and not isinstance(error, RecursionError):
        return True  # such as a thread that could not be started
    if _NOTE_OF_REFUSAL.search(str(error)):
        return True
    code = re.match("[A-Z_]{7,}(?=: )", str(error))
    return code is not None and code[0] not in _CODES_OF_DAMAGE  # a parser's complaint has no code


def brief(error: BaseException) -> str:
    """The message of an error, without the dumps that TensorStore appends."""
    return re.split(r" \[[a-z_ -]+='", str(error))[0] or type(error).__name__


def already_exists(path: object) -> CheckpointError:
    return CheckpointError(
        f"{path} already exists. Pass overwrite=True to replace it, or pick a new path."
    )


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failure of the file system into a `CheckpointError`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action}: {error}") from error
