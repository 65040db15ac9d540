"""Derivatives with respect to variables and arguments. None of these stages the function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells.frames import RuleBarrier
from statevar.engine.capture import with_type_of
from statevar.graph.callables import Function, Recipe
from statevar.graph.paths import Target
from statevar.state.arraylike import values_in
from statevar.transforms.differentiation import (
    Argnums,
    Carried,
    DerivativeCall,
    Differentiation,
    Pure,
)
from statevar.transforms.units import (
    as_weights,
    in_first_unit,
    in_physical_units,
)
from statevar.transforms.wrapper import Transformed, api_boundary, keeps_parameters


def _differentiated(call: DerivativeCall) -> tuple[jax.Array, PyTree, Carried]:
    (value, carried), grads = call.apply(
        lambda pure, primals: jax.value_and_grad(pure, **call.jax_options)(primals)
    )
    return call.in_order(value), in_physical_units(call.structured(grads), call.units[0]), carried


def _gradient(call: DerivativeCall) -> PyTree:
    _, grads, carried = _differentiated(call)
    return call.answer(grads, carried)


def _value_and_gradient(call: DerivativeCall) -> PyTree:
    value, grads, carried = _differentiated(call)
    return call.answer(value, carried), grads


def _gradient_of_sum(call: DerivativeCall) -> PyTree:
    def differentiate(pure: Pure, primals: list[jax.Array]) -> tuple[list[jax.Array], Carried]:
        def total(primals: list[jax.Array]) -> tuple[object, Carried]:
            output, carried = pure(primals)
            return sum(map(jnp.sum, in_first_unit(jax.tree.leaves(output), call.units))), carried

        return jax.grad(total, **call.jax_options)(primals)

    grads, carried = call.apply(differentiate)
    return call.answer(in_physical_units(call.structured(grads), call.units[0]), carried)


def _jacobian(of_jax: Function, order: int, call: DerivativeCall) -> PyTree:
    """JAX gives a list of the primals' blocks for each output, nested `order` times."""

    def differentiate(pure: Pure, primals: list[jax.Array]) -> tuple[list[PyTree], Carried]:
        def with_flat_output(primals: list[jax.Array]) -> tuple[list[jax.Array], Carried]:
            output, carried = pure(primals)
            return jax.tree.leaves(output), carried

        return of_jax(with_flat_output, **call.jax_options)(primals)

    def structured(blocks: PyTree, depth: int) -> PyTree:
        if depth == 0:
            return blocks
        return call.structured([structured(block, depth - 1) for block in blocks])

    rows, carried = call.apply(differentiate)
    blocks = map(in_physical_units, [structured(row, order) for row in rows], call.units)
    jacobian = call.bare_structure.unflatten(blocks)
    return call.answer(jacobian, carried)


def _derivative(
    transform: Function,
    compute: Callable[[DerivativeCall], PyTree],
    fun: Function | None,
    **options: Any,
) -> Function:
    """What `transform(fun, **options)` returns. Each passes its own arguments as `**locals()`."""
    if not options.get("return_value"):  # model files store the options, and older ones lack this
        options.pop("return_value", None)
    if fun is None:
        return functools.partial(transform, **options)

    def run(*args: object, **kwargs: object) -> PyTree:
        return compute(DerivativeCall(fun, options, args, kwargs))

    return Transformed(Recipe(transform, fun, options), run)


@keeps_parameters
def grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target = None,
) -> Function:
    """The gradient of a scalar function. Its writes to variables happen once.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The arguments to differentiate, which may be or hold targets. With neither this
            nor `wrt`, argument 0.
        has_aux: Whether `fun` returns `(output, aux)`.
        holomorphic: As in `jax.grad`.
        allow_int: As in `jax.grad`.
        wrt: A target, resolved at every call. A variable gives an array, a list or dict gives a
            list or dict, and a module gives `{path: array}` over its `TrainVar`s. With `argnums`
            too, the result is `(variable_grads, argument_grads)`.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(sv.grad(lambda x: w * x, wrt=w)(2.0), sv.grad(lambda x: w * x)(2.0))
        2.0 3.0
    """
    return _derivative(grad, _gradient, **locals())


@keeps_parameters
def value_and_grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target = None,
) -> Function:
    """As `grad`, giving `(value, grads)`, or `((value, aux), grads)` with `has_aux`.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(*sv.value_and_grad(lambda: w * w, wrt=w)())
        9.0 6.0
    """
    return _derivative(value_and_grad, _value_and_gradient, **locals())


@keeps_parameters
def vector_grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target = None,
    return_value: bool = False,
) -> Function:
    """As `grad`, for the sum of all the function's outputs.

    With `return_value`, the function's output comes after the derivative, and before any aux.

    Examples:
        >>> print(sv.vector_grad(lambda x: x**2)(jnp.array([1.0, 2.0])))
        [2. 4.]
    """
    return _derivative(vector_grad, _gradient_of_sum, **locals())


@keeps_parameters
def jacrev(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target = None,
    return_value: bool = False,
) -> Function:
    """The Jacobian by reverse mode: for each output, a result in the structure of `grad`'s.

    With `return_value`, the function's output comes after the derivative, and before any aux.

    Examples:
        >>> w = sv.TrainVar(jnp.array([1.0, 2.0]))
        >>> sv.jacrev(lambda: w * w, wrt=w)().tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """
    return _derivative(jacrev, functools.partial(_jacobian, jax.jacrev, 1), **locals())


@keeps_parameters
def jacfwd(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Target = None,
    return_value: bool = False,
) -> Function:
    """The Jacobian by forward mode: for each output, a result in the structure of `grad`'s.

    With `return_value`, the function's output comes after the derivative, and before any aux.

    Examples:
        >>> w = sv.TrainVar(2.0)
        >>> print(sv.jacfwd(lambda: w ** jnp.array([1.0, 2.0]), wrt=w)())
        [1. 4.]
    """
    return _derivative(jacfwd, functools.partial(_jacobian, jax.jacfwd, 1), **locals())


@keeps_parameters
def hessian(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Target = None,
) -> Function:
    """The Hessian: the structure of `grad`'s result, with that structure again at each entry.

    Examples:
        >>> w = sv.TrainVar(jnp.array([1.0, 2.0]))
        >>> sv.hessian(lambda: w[0] * w[1], wrt=w)().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    return _derivative(hessian, functools.partial(_jacobian, jax.hessian, 2), **locals())


@api_boundary
def jvp(
    fun: Function, primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[PyTree, ...]:
    """As `jax.jvp`. A primal may be a target, whose tangent has the structure of its gradient.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(*sv.jvp(lambda w: w * w, (w,), (jnp.float32(1),)))
        9.0 6.0
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("The primals and tangents of sv.jvp must be tuples or lists.")
    run = Differentiation(lambda args, _: fun(*args), tuple(primals), has_aux)
    given = run.selection.flattened(tuple(tangents), "tangents")
    flat = list(map(_varying_like, given, run.selection.primals))
    output, tangent, carried = run.apply(lambda f, p: jax.jvp(f, (p,), (flat,), has_aux=True))
    output, tangent, aux = run.in_order(output), run.in_order(tangent), run.finish(carried)
    return (output, tangent, aux) if has_aux else (output, tangent)


def _varying_like(tangent: jax.Array, primal: jax.Array) -> jax.Array:
    """In a `shard_map`, JAX accepts one tangent for all devices, but gives an ill-typed jaxpr."""
    aval = jax.typeof(primal)
    return with_type_of(tangent, aval) if _jax.varying_axes(aval) else tangent


@api_boundary
def vjp(fun: Function, *primals: PyTree, has_aux: bool = False) -> tuple[PyTree, ...]:
    """As `jax.vjp`. A primal may be a target. Writes happen now, and not when pulling back.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> square, pullback = sv.vjp(lambda w: w * w, w)
        >>> print(square, *pullback(1.0))
        9.0 6.0
    """
    run = Differentiation(lambda args, _: fun(*args), primals, has_aux)
    output, pull, carried = run.apply(lambda f, p: jax.vjp(f, p, has_aux=True))
    output, aux = run.in_order(output), run.finish(carried)
    structured = run.selection.structured  # the pullback must keep no variable alive
    units, remembered = run.units, run.remembered

    @api_boundary
    def pullback(cotangent: PyTree) -> PyTree:
        cotangent = as_weights(values_in(cotangent), units)
        with RuleBarrier(remembered):
            (grads,) = pull(cotangent)
        return in_physical_units(structured(grads), units[0] if units else None)

    return (output, pullback, aux) if has_aux else (output, pullback)
