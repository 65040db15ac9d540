"""The built-in codecs of values that hold no other object, and what both directions share."""

from __future__ import annotations

import base64
import collections
import functools
import math
import pathlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from statevar.graph.callables import held_by
from statevar.model_files import arrays as array_text

#: JSON readers that use doubles keep integers up to this size.
_MOST_EXACT_INT = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")
_PATHS = {
    pathlib.PurePosixPath: "$posix_path",
    pathlib.PureWindowsPath: "$windows_path",
    type(pathlib.Path()): "$path",
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Py_TPFLAGS_*

#: Hashing or printing shared tuples takes time that grows as if they were not shared.
MOST_KEY_PARTS = 1_000
MOST_ARGUMENT_PARTS = 1_000_000

NOT_A_VALUE: Any = object()


def is_plain_text(obj: object) -> bool:
    return type(obj) is str and not _SURROGATE.search(obj)


def encode_value(obj: Any) -> Any:
    """The node of a value that has no identity to keep, or `NOT_A_VALUE`."""
    kind = type(obj)
    if obj is None or kind is bool or is_plain_text(obj):
        return obj
    if kind is int:
        if abs(obj) <= _MOST_EXACT_INT:
            return obj
        return {"$int": str(obj) if obj.bit_length() < 2000 else hex(obj)}
    if kind is float:
        return obj if math.isfinite(obj) else {"$float": array_text.to_text(np.array(obj))}
    if kind is complex:
        return {"$complex": array_text.to_text(np.array(obj))}
    if kind is str:
        return {"$str": base64.b64encode(obj.encode(errors="surrogatepass")).decode()}
    if kind is bytes:
        return {"$bytes": base64.b64encode(obj).decode()}
    if kind is range:
        return {"$range": [obj.start, obj.stop, obj.step]}
    if obj is Ellipsis:
        return {"$ellipsis": None}
    if kind in _PATHS:
        return {_PATHS[kind]: encode_value(str(obj))}
    if issubclass(kind, np.dtype) or kind is type(array_text.dtype_named("key<fry>")):
        return {"$numpy_dtype": array_text.dtype_name(obj)}
    return NOT_A_VALUE


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, but found {value!r:.60}")
    return value


def as_int(value: object) -> int:
    if type(value) is not int and not (type(value) is float and value.is_integer()):
        raise ValueError(f"expected a whole number, but found {value!r:.60}")
    return int(value)


def as_list(value: object, length: int | None = None) -> list[Any]:
    if not isinstance(value, list) or length not in (None, len(value)):
        wanted = "a list" if length is None else f"a list of {length}"
        raise ValueError(f"expected {wanted}, but found {value!r:.60}")
    return value


def _bytes(value: object) -> bytes:
    return base64.b64decode(as_text(value), validate=True)


def _str(value: object) -> str:
    if isinstance(value, dict) and value.keys() == {"$str"}:
        return _bytes(value["$str"]).decode(errors="surrogatepass")
    return as_text(value)


#: By tag, how to get a value from what stands under the tag.
VALUE_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda value: int(value, 0) if isinstance(value, str) else as_int(value),
    "$float": lambda value: array_text.from_text(value, (), np.dtype(float)).item(),
    "$complex": lambda value: array_text.from_text(value, (), np.dtype(complex)).item(),
    "$str": lambda value: _str({"$str": value}),
    "$bytes": _bytes,
    "$bytearray": lambda value: bytearray(_bytes(value)),
    "$range": lambda value: range(*map(as_int, as_list(value, 3))),
    "$ellipsis": lambda value: Ellipsis,
    "$path": lambda value: pathlib.Path(_str(value)),
    "$posix_path": lambda value: pathlib.PurePosixPath(_str(value)),
    "$windows_path": lambda value: pathlib.PureWindowsPath(_str(value)),
    "$numpy_dtype": lambda value: array_text.dtype_named(as_text(value)),
}


def native_base(cls: type) -> type:
    """The nearest base that is not written in Python. All its state is outside attributes."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


PLAIN_BASES = (object, types.SimpleNamespace)


def comes_from(cls: type, *packages: str) -> bool:
    return any(f"{base.__module__}.".startswith(packages) for base in cls.__mro__)


def parts(obj: Any, most: int) -> Iterator[Any]:
    """Everything in nested containers and partials, as often as hashing or printing meets it."""
    pending = [obj]
    while pending:
        yield (obj := pending.pop())
        before = len(pending)
        if isinstance(obj, dict):
            pending += dict.items(obj)
            pending += [obj.default_factory] if isinstance(obj, collections.defaultdict) else []
        elif isinstance(obj, list | tuple | set | frozenset | collections.deque):
            pending += obj
        elif isinstance(obj, slice):
            pending += obj.start, obj.stop, obj.step
        elif isinstance(obj, functools.partial):
            pending += held_by(obj)
        if (most := most - (len(pending) - before)) < 0:
            raise ValueError("a key, set member or argument has too many parts. Make it smaller")


def check_key(key: Any) -> Any:
    if isinstance(key, tuple | frozenset | slice):
        collections.deque(parts(key, MOST_KEY_PARTS), maxlen=0)
    return key


def is_method_name(name: str) -> bool:
    """Special methods such as `__setattr__` and `__init__` are not for a file to pick."""
    return name == "__call__" or not name.startswith("__")


def quantity(cls: Any, magnitude: Any, unit: str) -> Any:
    """The constructor only parses the unit. It might convert the magnitude, or copy it."""
    return jax.tree.map(lambda _: magnitude, cls(1.0, unit=unit))
