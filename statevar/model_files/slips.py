"""Catching slips such as `bias: flase` or `steps: 12,000`, which YAML reads as text.

The writer names the settings that are no text in a comment. Other readers do not see that, and a
tool that writes the file again drops it, along with the quotes on which the check relies.
"""

from __future__ import annotations

import re
from typing import Any

_START = "# Text needs quotes in: "
_COMMENT = re.compile(f"^{_START}(.*)$", re.MULTILINE)
_NAMING_CODE = frozenset({"$function", "$class", "$numpy_dtype", "$partial", "$call"})


def comment_on(document: dict[str, Any]) -> str:
    """The line that names the keys of bools, integers, nulls and functions, or nothing."""
    guarded: set[str] = set()
    free: set[str] = set()
    pending: list[tuple[str, Any]] = [("", document.get("model"))]
    while pending:
        key, value = pending.pop()
        if isinstance(value, list):
            pending += [] if key == "$value" else [(key, item) for item in value]
        elif isinstance(value, dict):
            pending += value.items()
            guarded.update([] if _NAMING_CODE.isdisjoint(value) else [key])
        elif isinstance(value, str):
            free.add(key)
        elif isinstance(value, int) or value is None:
            guarded.add(key)
    names = sorted(key for key in guarded - free - document.keys() if key.isidentifier())
    return f"{_START}{', '.join(names)}\n" if names else ""


def guarded_keys(text: str) -> frozenset[str]:
    return frozenset(name for line in _COMMENT.findall(text) for name in re.findall(r"\w+", line))


def slip(key: str, text: str) -> ValueError:
    return ValueError(
        f"{key} is {text!r:.60}, which would be text. Write true, false, null, a number with no "
        "commas, or {$function: name}. If text is meant, put it in quotes"
    )
