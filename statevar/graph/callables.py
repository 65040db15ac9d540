"""What a callable holds and what it takes. Models hide in closures, partials and bound methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from statevar._util.settings_key import is_bound_method

Function: TypeAlias = Callable[..., Any]


class Recipe(NamedTuple):
    """How a transformed function was made: `transform(fn, **options)`."""

    transform: Function
    fn: Function
    options: dict[str, Any]


class HasRecipe:
    """The base of what transforms return. It is all that layers below them need to know."""

    _recipe: Recipe

    @property
    def recipe(self) -> Recipe:
        """`(transform, fn, options)`, such that `transform(fn, **options)` makes this again."""
        return self._recipe


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """What a function closes over, by name. A name that is not bound yet is left out."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def held_by(fn: Any) -> list[Any]:
    """What a callable was made from or is bound to. Of any other object, nothing."""
    if is_bound_method(fn):
        return [fn.__self__, fn.__func__]
    if isinstance(fn, functools.partial):
        return [fn.func, *fn.args, *fn.keywords.values()]
    if isinstance(fn, HasRecipe):
        return [fn.recipe.fn]
    if isinstance(fn, types.FunctionType):
        defaults = *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()
        return [*closure_of(fn).values(), *defaults]
    # `jax.jit`, `functools.cache` and their like say what they wrap.
    wrapped = inspect.getattr_static(fn, "__wrapped__", None) if callable(fn) else None
    return [] if wrapped is None else [wrapped]


def function_name(fn: Function) -> str:
    """The name for JAX to show in errors and profiles. A partial or a module has none."""
    return getattr(fn, "__name__", "function")


def parameter_names(fn: Function) -> list[str]:
    """The names of the parameters of `fn` that can be given by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def is_method(fn: Function) -> bool:
    """Whether `fn` is being defined in a class. A decorator can only tell by this convention."""
    return parameter_names(fn)[:1] in (["self"], ["cls"])
