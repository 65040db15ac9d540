"""The transforms that only stage a function: `remat`, `checkify`, `eval_shape` and `make_jaxpr`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, NamedTuple, overload

import jax
from jax.experimental import checkify as jax_checkify

from statevar import _jax
from statevar.cells import access
from statevar.cells.access import all_or_nothing
from statevar.engine.arguments import Args, Kwargs, Split, as_tuple, mark_static
from statevar.engine.capture import Staged, StagingFrame, commit, named, stage
from statevar.engine.changes import change_modes
from statevar.graph.callables import Function, Recipe, function_name, is_method
from statevar.guards import taking_notes
from statevar.runtime.jit_options import chosen_arguments
from statevar.transforms.jit import cached_when_eager
from statevar.transforms.wrapper import (
    P,
    R,
    Transformed,
    api_boundary,
)


class _StagedCall(NamedTuple):
    staged: Staged
    split: Split
    #: The outer objects in the result, which must live until that is built.
    outer: list[object]


def _stage_call(
    fn: Function,
    args: Args,
    kwargs: Kwargs,
    *,
    commits: bool,
    positions: Sequence[int] | frozenset[int] = (),
    names: Sequence[str] | frozenset[str] = (),
) -> _StagedCall:
    """`positions` and `names` say which arguments are static."""
    split = Split(mark_static(args, kwargs, positions, names, is_method(fn))).check()
    frame = StagingFrame(commits, may_add=True)

    def call(*arrays: jax.Array) -> object:
        (args, kwargs), frame.copies = split.lend(arrays)
        return fn(*args, **kwargs)

    staged, outer = stage(named(call, function_name(fn)), split.arrays, frame)
    return _StagedCall(staged, split, outer)


# fmt: off
@overload
def remat(
    fun: Callable[P, R], *, prevent_cse: bool = ..., policy: Callable[..., bool] | None = ...,
    static_argnums: int | Sequence[int] = ..., static_argnames: str | Sequence[str] = ...,
) -> Callable[P, R]: ...
@overload
def remat(
    fun: None = None, *, prevent_cse: bool = ..., policy: Callable[..., bool] | None = ...,
    static_argnums: int | Sequence[int] = ..., static_argnames: str | Sequence[str] = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
# fmt: on
def remat(
    fun: Function | None = None,
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Function:
    """Save memory in the backward pass by computing a function again, as `jax.checkpoint` does.

    The function's writes to variables still happen only once.

    Args:
        fun: The function. Leave it out to get a decorator.
        prevent_cse: Whether to keep the compiler from merging the two computations.
        policy: One of `jax.checkpoint_policies`, which says what may be saved after all.
        static_argnums: The positions of arguments that stay Python values.
        static_argnames: The names of such arguments.

    Returns:
        A function that is called as `fun` is.

    Examples:
        >>> calls = sv.Variable(0.0)
        >>> @sv.remat
        ... def square(x):
        ...     calls.value += 1
        ...     return x * x
        >>> print(sv.grad(square)(3.0), calls.value)
        6.0 1.0
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    if not static_argnames:  # model files store the options, and earlier releases lack this one
        del options["static_argnames"]
    if fun is None:
        return functools.partial(remat, **options)
    positions, names = chosen_arguments(fun, options, "static")

    @functools.wraps(fun, updated=())
    def checkpointed(*args: object, **kwargs: object) -> object:
        if _jax.jit_is_disabled():
            with all_or_nothing():
                return fun(*args, **kwargs)
        call = _stage_call(fun, args, kwargs, commits=True, positions=positions, names=names)
        staged = call.staged
        values = [access.read_stored(cell) for cell in staged.reads]
        recomputed = jax.checkpoint(staged.on_lists, prevent_cse=prevent_cse, policy=policy)
        state, outputs = recomputed(values, call.split.arrays)
        commit(dict(zip(staged.writes, state, strict=True)))
        change_modes(staged.mode_changes)
        return staged.blueprint.build(outputs, originals=call.split.nnx_objects)

    run = cached_when_eager(checkpointed, static_argnums=positions, static_argnames=names)
    return Transformed(Recipe(remat, fun, options), run)


# fmt: off
@overload
def checkify(
    fun: Callable[P, R], errors: Set[Any] = ...,
) -> Callable[P, tuple[jax_checkify.Error, R]]: ...
@overload
def checkify(
    fun: None = None, errors: Set[Any] = ...,
) -> Callable[[Callable[P, R]], Callable[P, tuple[jax_checkify.Error, R]]]: ...
# fmt: on
def checkify(fun: Function | None = None, errors: Set[Any] = jax_checkify.user_checks) -> Function:
    """As `jax.experimental.checkify.checkify`: the result is `(error, output)`.

    The function runs to its end even if a check fails, so its writes are kept either way.

    Args:
        fun: The function. Leave it out to get a decorator.
        errors: Which of JAX's sets of checks to make, such as `checkify.float_checks`.

    Returns:
        A function of `fun`'s arguments that gives `(error, output)`.

    Examples:
        >>> from jax.experimental import checkify
        >>> level = sv.Variable(1.0)
        >>> def drain(amount):
        ...     level.value -= amount
        ...     checkify.check(level >= 0, "empty")
        >>> error, _ = sv.checkify(drain)(3.0)
        >>> print(error.get(), level.value)
        empty (`check` failed) -2.0
    """
    if fun is None:
        return functools.partial(checkify, errors=errors)

    def run(*args: object, **kwargs: object) -> object:
        # As in JAX, the arguments are closed over, so they may be anything.
        call = named(lambda: fun(*args, **kwargs), function_name(fun))
        staged, _outer = stage(call, [], StagingFrame(may_add=True))
        values = [access.read_stored(cell) for cell in staged.reads]
        checked = jax_checkify.checkify(staged.on_lists, frozenset(errors))
        error, (state, outputs) = checked(values, [])
        commit(dict(zip(staged.writes, state, strict=True)))
        change_modes(staged.mode_changes)
        return error, staged.blueprint.build(outputs)

    return Transformed(Recipe(checkify, fun, {"errors": errors}), run)


@api_boundary
def eval_shape(fun: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """As `jax.eval_shape`. No variable changes, and those made inside come back abstract.

    So do the variables that the function adds to a module, as a lazy layer does. They stay on it,
    for `sv.restore` to fill.

    Args:
        fun: The function, or a class of modules.
        *args: Its arguments, in which a `jax.ShapeDtypeStruct` may stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        The function's result, with a `jax.ShapeDtypeStruct` for each array.

    Examples:
        >>> sv.eval_shape(lambda: sv.TrainVar((1000, 1000)))
        TrainVar(float32[1000, 1000], abstract)
    """
    return _stage_call(fun, args, kwargs, commits=False).staged.result_shapes(adds=True)


# fmt: off
@overload
def make_jaxpr(
    fun: Callable[P, Any], static_argnums: int | Sequence[int] = ...,
    axis_env: Sequence[tuple[Hashable, int]] | None = ..., return_shape: bool = ...,
) -> Callable[P, Any]: ...
@overload
def make_jaxpr(
    fun: None = None, static_argnums: int | Sequence[int] = ...,
    axis_env: Sequence[tuple[Hashable, int]] | None = ..., return_shape: bool = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def make_jaxpr(
    fun: Function | None = None,
    static_argnums: int | Sequence[int] = (),
    axis_env: Sequence[tuple[Hashable, int]] | None = None,
    return_shape: bool = False,
) -> Function:
    """As `jax.make_jaxpr`. No variable changes.

    The jaxpr takes the variables that are read and then the array arguments. It gives the
    variables that are written and then the outputs.

    Args:
        fun: The function. Leave it out to get a decorator.
        static_argnums: The positions of arguments that stay Python values.
        axis_env: The names and sizes of the mapped axes that `fun` uses.
        return_shape: Whether to give the shapes and dtypes of the result too.

    Returns:
        A function of `fun`'s arguments that gives the jaxpr.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> jaxpr = sv.make_jaxpr(lambda x: total.update(total + x))(jnp.float32(1))
        >>> [equation.primitive.name for equation in jaxpr.eqns]
        ['add']
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    if fun is None:
        return functools.partial(make_jaxpr, **options)
    positions = as_tuple(static_argnums)

    def run(*args: object, **kwargs: object) -> object:
        calls: list[_StagedCall] = []

        def stage_with_axes() -> None:
            with taking_notes(is_watching=False):  # for the name scopes
                calls.append(_stage_call(fun, args, kwargs, commits=False, positions=positions))

        jax.make_jaxpr(stage_with_axes, axis_env=axis_env)()  # JAX's only way to bind named axes
        (call,) = calls
        types = [access.type_of(cell) for cell in call.staged.reads]
        jaxpr = jax.make_jaxpr(call.staged.on_lists, axis_env=axis_env)(types, call.split.arrays)
        return (jaxpr, call.staged.result_shapes()) if return_shape else jaxpr

    return Transformed(Recipe(make_jaxpr, fun, options), run)
