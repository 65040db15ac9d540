"""What every transform returns: a callable that acts like the function it wraps."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax

from statevar import _jax

P = ParamSpec("P")
R = TypeVar("R")

Recipe = tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]


class Transform(Protocol):
    """How type checkers see a transform that keeps the signature, with or without options."""

    @overload
    def __call__(self, fun: Callable[P, R], /, *args: Any, **options: Any) -> Callable[P, R]: ...
    @overload
    def __call__(self, **options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


class Derivative(Protocol):
    """The same for a transform that keeps the parameters but changes the result."""

    @overload
    def __call__(
        self, fun: Callable[P, Any], /, *args: Any, **options: Any
    ) -> Callable[P, Any]: ...
    @overload
    def __call__(self, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...


def keeps_signature(transform: Callable[..., Any]) -> Transform:
    return transform


def keeps_parameters(transform: Callable[..., Any]) -> Derivative:
    return transform


def hide_frames(error: BaseException) -> None:
    """Drop statevar's and JAX's frames from a traceback, unless JAX is told to show its own."""
    if jax.config.jax_traceback_filtering == "off":  # type: ignore[attr-defined]
        return
    kept, link = [], error.__traceback__
    while link is not None:
        if not link.tb_frame.f_code.co_filename.startswith((_jax.PACKAGE_DIR, _jax.JAX_DIR)):
            kept.append(link)
        link = link.tb_next
    for old in reversed(kept):
        link = types.TracebackType(link, old.tb_frame, old.tb_lasti, old.tb_lineno)
    error.__traceback__ = link


def api_boundary(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def boundary(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return boundary


def require_callable(fn: Any, transform: str) -> None:
    if not callable(fn):
        raise TypeError(f"sv.{transform} needs a function, but got {type(fn).__name__}.")


def parameter_names(fn: Any) -> list[str]:
    """The names of the parameters of `fn` that can be given by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def is_method(fn: Any) -> bool:
    return parameter_names(fn)[:1] in (["self"], ["cls"])


class Transformed:
    """A transformed function. It binds as a method, and a deep copy follows the copied model."""

    def __init__(self, recipe: Recipe, run: Callable[..., Any] | None = None) -> None:
        transform, fn, _ = self._recipe = recipe
        require_callable(fn, transform.__name__)
        self._run = run
        functools.update_wrapper(self, fn, updated=())

    @property
    def recipe(self) -> Recipe:
        """`(transform, fn, options)`, such that `transform(fn, **options)` makes this again."""
        return self._recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            hide_frames(error)
            raise

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        _, fn, _ = self._recipe
        home = inspect.getmodule(fn) if inspect.isfunction(fn) else None
        if home is not None and getattr(home, fn.__qualname__, None) is self:
            return fn.__qualname__  # a decorated function, whose name now means this object
        return _remake, self._recipe

    def __repr__(self) -> str:
        transform, fn, _ = self._recipe
        return f"sv.{transform.__name__}({getattr(fn, '__qualname__', None) or repr(fn)})"


def _remake(transform: Any, fn: Any, options: dict[str, Any]) -> Any:
    """Users' pickles name this function, so it keeps its place and its signature."""
    return transform(fn, **options)


def transformed(
    transform: Callable[..., Any], fn: Any, run: Callable[..., Any], /, **options: Any
) -> Any:
    """Wrap `run`. With no `fn` yet, as in `@sv.vmap(in_axes=1)`, give a decorator instead."""
    if fn is None:
        return functools.partial(transform, **options)
    return Transformed((transform, fn, options), run)
