"""What every transform returns: a callable that acts like the function it wraps."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from statevar import _jax
from statevar._compat import reduction
from statevar.graph.callables import Function, HasRecipe, Recipe

P = ParamSpec("P")
R = TypeVar("R")


def hide_frames(error: BaseException) -> None:
    """Drop statevar's and JAX's frames from a traceback, unless JAX is told to show its own."""
    _explain_flax_error(error)
    if _jax.shows_all_frames():
        return
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith((_jax.PACKAGE_DIR, _jax.JAX_DIR)):
            kept.append(entry)
        entry = entry.tb_next
    shortened = None
    for entry in reversed(kept):
        shortened = types.TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = shortened


_FOR_FLAX = (
    "An NNX object that is not wrapped may change only in a transform that it is an argument of. "
    "Pass it to each, or wrap it with sv.from_nnx, which works anywhere."
)


def _explain_flax_error(error: BaseException) -> None:
    is_from_flax = type(error).__module__ == "flax.errors"
    is_explained = _FOR_FLAX in getattr(error, "__notes__", ())
    if is_from_flax and type(error).__name__ == "TraceContextError" and not is_explained:
        error.add_note(_FOR_FLAX)


def api_boundary(function: Callable[P, R]) -> Callable[P, R]:
    """Have errors that pass through `function` show the user's frames only."""

    @functools.wraps(function)
    def boundary(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return boundary


def require_callable(fn: object, transform: str) -> None:
    if not callable(fn):
        raise TypeError(f"sv.{transform} needs a function, but got {type(fn).__name__}.")


class Transformed(HasRecipe):
    """A transformed function. It binds as a method, and a deep copy follows the copied model."""

    def __init__(self, recipe: Recipe, run: Function | None = None) -> None:
        transform, fn, _ = self._recipe = recipe
        require_callable(fn, transform.__name__)
        self._run = run
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            hide_frames(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        transform, fn, options = self._recipe
        home = inspect.getmodule(fn) if inspect.isfunction(fn) else None
        if home is not None and getattr(home, fn.__qualname__, None) is self:
            # A decorated function, whose name now means this object.
            if home.__name__ != "__main__":
                return fn.__qualname__
            return reduction("decorated", transform, self._undecorated, options)
        return reduction("transformed", *self._recipe)

    @functools.cached_property
    def _undecorated(self) -> Function:
        """A copy of the function, with a name that leads to it.

        Pickle stores that name. cloudpickle stores the code, as joblib's workers need, since they
        have no `__main__` to look a name up in.
        """
        fn: Any = self._recipe.fn
        twin = types.FunctionType(
            fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__
        )
        functools.update_wrapper(twin, fn)
        twin.__kwdefaults__, twin.__qualname__ = (
            fn.__kwdefaults__,
            f"{fn.__qualname__}._undecorated",
        )
        if not hasattr(fn, "__wrapped__"):
            del twin.__wrapped__  # type: ignore[attr-defined]
        return twin

    def __repr__(self) -> str:
        transform, fn, _ = self._recipe
        return f"sv.{transform.__name__}({getattr(fn, '__qualname__', None) or repr(fn)})"


def _find_or_remake(transform: Function, fn: Function, options: dict[str, Any]) -> Any:
    """The decorated function of this process that `fn` is a part of, or else a new one."""
    name = fn.__qualname__.removesuffix("._undecorated")
    decorated = getattr(sys.modules["__main__"], name, None)
    if getattr(decorated, "_undecorated", None) is fn:
        return decorated
    return transform(fn, **options)


def _remake(transform: Function, fn: Function, options: dict[str, Any]) -> Any:
    """What a pickle calls. Those of version 1 look for it here, under this name."""
    return transform(fn, **options)
