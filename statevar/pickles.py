"""What pickles of statevar's objects name, so that the code behind them is free to move.

A pickle finds a class or function by its module and name. Ours name only attributes of `statevar`
itself: the public classes and functions, and `unpickle` for all that has no public name.

Version 1 named the defining modules instead, with their `_unpickle`, `_blank` and `_remake`. Those
stay where they are, and tests/storage/pickles_v1 fails if one goes.
"""

from __future__ import annotations

import pickle
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

VERSION = 2

#: What makes each kind of object. The keys stand in users' files, so only the values may change.
_MAKERS = {
    "composite variable": "core.variable_pickles:make_composite",
    "container": "core.containers:_blank",
    "damage error": "checkpoints.formats.entries:DamagedError",
    "linen module": "interop.linen:LinenModule",
    "mismatch error": "errors:MismatchError",
    "nnx branch": "interop.nnx:_Branch",
    "nnx export": "interop.nnx:Exported",
    "nnx mirror": "interop.nnx_mirror:_blank",
    "plot": "reports.plot:_Digraph",
    "range error": "errors:OutOfRangeError",
    "restore report": "checkpoints.save_restore:RestoreReport",
    "stack": "core.stack:_unpickle",
    "statistics": "reports.statistics:Statistics",
    "summary": "reports.summary:Summary",
    "summary row": "reports.summary:Row",
    "table": "reports.render.tables:Table",
    "transformed": "transforms.wrapper:_remake",
    "variable": "core.variable_pickles:make_plain",
    "view": "core.view:_unpickle",
}


def public(definition: T) -> T:
    """Mark a class or function that `statevar` exports, so that pickles name it there."""
    definition.__module__ = "statevar"
    return definition


@public
def unpickle(version: int, kind: str, /, *parts: Any) -> Any:
    """What pickles call to make statevar's objects again. Programs have no need to call it.

    Examples:
        >>> import pickle
        >>> stored = pickle.dumps(sv.Variable(1.0))
        >>> b"unpickle" in stored, pickle.loads(stored)
        (True, Variable(float32[], 1.0))
    """
    if version > VERSION or kind not in _MAKERS:
        raise pickle.UnpicklingError(
            f"This pickle holds a {kind} of version {version}, from a newer statevar. "
            "Upgrade statevar."
        )
    make = pkgutil.resolve_name(f"statevar.{_MAKERS[kind]}")
    # As pickle itself does, a class gives a blank instance that is filled afterwards.
    return make.__new__(make, *parts) if isinstance(make, type) else make(*parts)


def reduction(kind: str, *parts: object) -> tuple[Callable[..., Any], tuple[object, ...]]:
    """The first two items of what `__reduce__` returns."""
    return unpickle, (VERSION, kind, *parts)


def pickled_as(kind: str) -> Callable[[type[T]], type[T]]:
    """Decorate a class that users get instances of, but that has no public name."""

    def decorate(cls: Any) -> Any:
        usual = cls.__reduce_ex__

        def __reduce_ex__(self: Any, protocol: int) -> Any:
            if type(self) is not cls:  # a subclass has a name of its own
                return usual(self, protocol)
            parts = self.args if isinstance(self, BaseException) else ()
            return *reduction(kind, *parts), self.__getstate__()

        cls.__reduce_ex__ = __reduce_ex__
        return cls

    return decorate
