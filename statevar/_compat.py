"""How pickles find statevar's code, wherever it was when they were written.

A pickle names each class or function by its module. So a module that has been released can move
only if its old path is listed here. Objects with no public name are pickled as a call of `unpickle`
with a kind, which names no module of theirs. tests/storage keeps pickles of every version.
"""

from __future__ import annotations

import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

VERSION = 3

#: What makes each kind of object. The keys stand in users' files, so only the values may change.
_MAKERS = {
    "composite variable": "state.variable_pickles:make_from_parts",
    "constrained target": "graph.own_terms:Constrained",
    "container": "state.containers:blank_container",
    "damage error": "checkpoints.formats.entries:DamagedError",
    "decorated": "transforms.wrapper:_find_or_remake",
    "linen module": "interop.linen:LinenModule",
    "mismatch error": "errors:MismatchError",
    "module in a mode": "state.module:in_mode",
    "nnx branch": "interop.nnx:_Branch",
    "nnx export": "interop.nnx:Exported",
    "nnx mirror": "interop.nnx_mirror:_blank",
    "plot": "reports.plot:_Digraph",
    "range error": "errors:OutOfRangeError",
    "restore report": "checkpoints.save_restore:RestoreReport",
    "stack": "state.stack:make_stack",
    "stacked transform": "state.constraints:Stacked",
    "statistics": "reports.statistics:Statistics",
    "summary": "reports.summary:Summary",
    "summary row": "reports.summary:Row",
    "table": "reports.render.tables:Table",
    "transformed": "transforms.wrapper:_remake",
    "variable": "state.variable_pickles:make_plain",
    "view": "state.view:make_view",
}

#: The released modules that are gone. Each still gives every public name, and the others listed.
_MOVED: dict[str, dict[str, str]] = {
    "core": {},
    "core.containers": {"_blank": _MAKERS["container"]},
    "core.random": {},
    "core.stack": {"_unpickle": _MAKERS["stack"]},
    "core.variable": {"_unpickle": "state.variable_pickles:make_from_version_1"},
    "core.view": {"_unpickle": _MAKERS["view"]},
    "graph.module": {},
    "interop.optimizer": {},
    "reports.tables": {"Table": _MAKERS["table"]},
    "storage": {},
    "storage.checkpoint": {"RestoreReport": _MAKERS["restore report"]},
    "storage.checkpointer": {},
    "storage.codecs": {},
    "storage.entries": {"DamagedError": _MAKERS["damage error"]},
    "storage.model_files": {},
    "transforms.settings": {},
}


class _MovedModule(types.ModuleType):
    """It imports nothing until a name is asked for."""

    def __getattr__(self, name: str) -> Any:
        package, path = sys.modules["statevar"], self.__name__.removeprefix("statevar.")
        if name in _MOVED[path]:
            return pkgutil.resolve_name(f"statevar.{_MOVED[path][name]}")
        if name in package.__all__:
            return getattr(package, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


# On its way to one of these Python imports `statevar`, and then looks in `sys.modules` again.
sys.modules.update({f"statevar.{path}": _MovedModule(f"statevar.{path}") for path in _MOVED})


def unpickle(version: int, kind: str, /, *parts: Any) -> Any:
    """What pickles call to make statevar's objects again. Programs have no need to call it.

    Args:
        version: The version of the pickle's format.
        kind: Which sort of object to make.
        *parts: What it is made from.

    Returns:
        The object.

    Raises:
        pickle.UnpicklingError: If a newer statevar wrote the pickle.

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
