"""The transforms that only stage a function: `remat`, `eval_shape` and `make_jaxpr`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from statevar import _jax
from statevar.core import access
from statevar.core.access import all_or_nothing
from statevar.transforms.arguments import Split, as_tuple, mark_static
from statevar.transforms.capture import Staged, StagingFrame, commit, stage
from statevar.transforms.jit import Jitted
from statevar.transforms.wrapper import (
    api_boundary,
    is_method,
    keeps_parameters,
    keeps_signature,
    transformed,
)

R = TypeVar("R")


def _stage_call(
    fn: Any, args: Any, kwargs: Any, static: Any, commits: bool
) -> tuple[Staged, list[Any], list[Any]]:
    """The staged call, its array arguments, and the outer objects in its result."""
    split = Split(mark_static(args, kwargs, as_tuple(static), (), is_method(fn))).check()

    def call(*arrays: Any) -> Any:
        args, kwargs = split.join(arrays)
        return fn(*args, **kwargs)

    call.__name__ = getattr(fn, "__name__", "function")
    staged, outer = stage(call, split.arrays, StagingFrame(commits))
    return staged, split.arrays, outer


@keeps_signature
def remat(
    fun: Any = None,
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Any:
    """As `jax.checkpoint`. The backward pass computes the function again, but not its writes."""
    options = {name: value for name, value in locals().items() if name != "fun"}

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        staged, arrays, _outer = _stage_call(fun, args, kwargs, static_argnums, commits=True)

        values = [access.read(cell) for cell in staged.reads]
        state, outputs = jax.checkpoint(staged.on_lists, prevent_cse=prevent_cse, policy=policy)(
            values, arrays
        )
        commit(dict(zip(staged.writes, state, strict=True)))
        return staged.blueprint.build(outputs)

    cached = fun and Jitted(checkpointed, {"static_argnums": static_argnums})

    def run(*args: Any, **kwargs: Any) -> Any:
        if _jax.jit_is_disabled():
            with all_or_nothing():
                return fun(*args, **kwargs)
        return (checkpointed if _jax.is_staging() else cached)(*args, **kwargs)

    return transformed(remat, fun, run, **options)


@api_boundary
def eval_shape(fun: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """As `jax.eval_shape`. No variable changes, and those made inside come back abstract."""
    staged, _, _outer = _stage_call(fun, args, kwargs, (), commits=False)
    return _result_shapes(staged)


def _result_shapes(staged: Staged) -> Any:
    return staged.blueprint.build([_struct(aval) for aval in staged.out_avals])


def _struct(aval: _jax.Aval) -> jax.ShapeDtypeStruct:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


@keeps_parameters
def make_jaxpr(
    fun: Any = None,
    static_argnums: int | Sequence[int] = (),
    axis_env: Sequence[tuple[Any, int]] | None = None,
    return_shape: bool = False,
) -> Any:
    """As `jax.make_jaxpr`. No variable changes.

    The jaxpr takes the variables that are read and then the array arguments. It gives the
    variables that are written and then the outputs.
    """
    options = {name: value for name, value in locals().items() if name != "fun"}

    def run(*args: Any, **kwargs: Any) -> Any:
        found: list[Any] = []

        def stage_with_axes() -> None:
            found.extend(_stage_call(fun, args, kwargs, static_argnums, commits=False))

        jax.make_jaxpr(stage_with_axes, axis_env=axis_env)()
        staged, arrays, _outer = found

        types = [access.typed(cell).aval for cell in staged.reads]
        jaxpr = jax.make_jaxpr(staged.on_lists, axis_env=axis_env)(types, arrays)
        return (jaxpr, _result_shapes(staged)) if return_shape else jaxpr

    return transformed(make_jaxpr, fun, run, **options)
