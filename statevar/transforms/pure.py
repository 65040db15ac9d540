"""`pure`: a function of variables as a function of their values, for plain JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from statevar.cells.cell import Cell
from statevar.cells.plain_jax import OpenToJax
from statevar.engine.isolation import IsolatingFrame
from statevar.engine.lanes import values_of_outer
from statevar.errors import StateError
from statevar.graph.callables import Function, Recipe
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.state.terms import has_transform, note_pure_mapping
from statevar.transforms.wrapper import Transformed

P = ParamSpec("P")
R = TypeVar("R")


def pure(
    fn: Callable[P, R], target: Target
) -> Callable[Concatenate[dict[str, Any], P], tuple[dict[str, Any], R]]:
    """Turn `fn` into `g(values, *args) -> (new_values, output)`, which changes no variable.

    `values` is as `sv.variables(target).dict_data()`. Touching any other variable is an error.

    Args:
        fn: The function. It may read and write the target's variables.
        target: A variable, a module, or any list, tuple or dict of them.

    Returns:
        The function `g`, which any of JAX's own transforms takes.

    Raises:
        StateError: When `g` is called, if `fn` touches a variable outside the target.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> add = sv.pure(lambda x: total.update(total + x), {"total": total})
        >>> values, _ = jax.jit(add)({"total": jnp.float32(1)}, 2.0)
        >>> print(values["total"], total.value)
        3.0 0.0
    """

    if fn is None:
        return functools.partial(pure, target=target)

    run = functools.partial(run_purely, fn, target, OpenToJax())
    wrapped = Transformed(Recipe(pure, fn, {"target": target}), run)
    vars(wrapped).pop("__wrapped__", None)  # the signature is not that of `fn`
    return wrapped


def run_purely(
    fn: Function,
    target: Target,
    open_to_jax: OpenToJax | None,
    values: dict[str, Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[dict[str, Any], Any]:
    """`open_to_jax` is None if no cache of JAX's can meet the function again."""
    members = variables(target)
    frame = IsolatingFrame(members._cells(), check_other=_refuse_other, open_to_jax=open_to_jax)
    with frame:
        members.assign(values)
        output = values_of_outer(fn(*args, **kwargs), frame.opened)
        if any(map(has_transform, members.values())) and not members._keys_in_own_terms:
            note_pure_mapping(members)
        return members.dict_data(), output


def _refuse_other(cell: Cell, writing: bool) -> None:
    raise StateError(
        f"Cannot touch {cell} in a function made by sv.pure, since it is not in the target. Add it "
        "to the target, or pass its value as an argument."
    )
