"""Derivatives with respect to variables and arguments. None of these stages the function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells.frames import RuleBarrier
from statevar.engine.capture import with_type_of
from statevar.graph.callables import Function, Recipe
from statevar.graph.paths import Target
from statevar.state.arraylike import values_in
from statevar.transforms.differentiation import (
    Argnums,
    DerivativeCall,
    Differentiation,
    gradient,
    gradient_of_sum,
    jacobian,
    value_and_gradient,
)
from statevar.transforms.units import (
    as_weights,
    in_physical_units,
    in_units_of,
)
from statevar.transforms.wrapper import P, Transformed, api_boundary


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


# fmt: off
@overload
def grad(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ...,
) -> Callable[P, Any]: ...
@overload
def grad(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target | None = None,
) -> Function:
    """The gradient of a scalar function. Its writes to variables happen once.

    The gradient is taken at the values that the variables have when the call begins. If the output
    has a unit, the gradient has that unit over the input's. The gradient of a bare number has the
    structure and the unit of its input, as optimizers need.

    A module's gradient is in the order of `sv.variables`, so `zip` pairs the two. Flattened as
    pytrees, both are in JAX's sorted order, which differs beyond ten layers. JAX's options
    `reduce_axes` and `with_logs` are not offered.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        allow_int: Whether to allow integer inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.

    Returns:
        A function of `fun`'s arguments that gives the gradient, or `(gradient, aux)` with
        `has_aux`. A variable's gradient is an array of its shape, and that of a list or dict is a
        list or dict. A module's is `{path: array}` over its `TrainVar`s that are not frozen. With
        both `wrt` and `argnums`, it is the pair `(variable_grads, argument_grads)`.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments, or the
            output is no scalar.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(sv.grad(lambda x: w * x, wrt=w)(2.0), sv.grad(lambda x: w * x)(2.0))
        2.0 3.0
    """
    return _derivative(grad, gradient, **locals())


# fmt: off
@overload
def value_and_grad(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ...,
) -> Callable[P, Any]: ...
@overload
def value_and_grad(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def value_and_grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target | None = None,
) -> Function:
    """The value of a scalar function, and its gradient. Its writes to variables happen once.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        allow_int: Whether to allow integer inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.

    Returns:
        A function of `fun`'s arguments that gives `(value, gradient)`, or `((value, aux),
        gradient)` with `has_aux`. A variable's gradient is an array of its shape, and that of a
        list or dict is a list or dict. A module's is `{path: array}` over its `TrainVar`s that are
        not frozen. With both `wrt` and `argnums`, it is the pair `(variable_grads,
        argument_grads)`.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments, or the
            output is no scalar.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(*sv.value_and_grad(lambda: w * w, wrt=w)())
        9.0 6.0
    """
    return _derivative(value_and_grad, value_and_gradient, **locals())


# fmt: off
@overload
def vector_grad(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[P, Any]: ...
@overload
def vector_grad(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def vector_grad(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target | None = None,
    return_value: bool = False,
) -> Function:
    """The gradient of the sum of all a function's outputs.

    For a function that works element by element, that is the derivative of each element.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        allow_int: Whether to allow integer inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.
        return_value: Whether to give the output too, after the derivative and before any aux.

    Returns:
        A function of `fun`'s arguments that gives the gradient, and then any output and aux. A
        variable's gradient is an array of its shape, and that of a list or dict is a list or dict.
        A module's is `{path: array}` over its `TrainVar`s that are not frozen. With both `wrt` and
        `argnums`, it is the pair `(variable_grads, argument_grads)`.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> print(sv.vector_grad(lambda x: x**2)(jnp.array([1.0, 2.0])))
        [2. 4.]
    """
    return _derivative(vector_grad, gradient_of_sum, **locals())


# fmt: off
@overload
def jacrev(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[P, Any]: ...
@overload
def jacrev(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ...,
    allow_int: bool = ..., *, wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def jacrev(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Target | None = None,
    return_value: bool = False,
) -> Function:
    """The Jacobian by reverse mode, which suits a function with few outputs.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        allow_int: Whether to allow integer inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.
        return_value: Whether to give the output too, after the derivative and before any aux.

    Returns:
        A function of `fun`'s arguments that gives the Jacobian, and then any output and aux. For
        each array of the output, the Jacobian has the structure of `sv.grad`'s result, with the
        output's axes first.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> w = sv.TrainVar(jnp.array([1.0, 2.0]))
        >>> sv.jacrev(lambda: w * w, wrt=w)().tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """
    return _derivative(jacrev, functools.partial(jacobian, jax.jacrev, 1), **locals())


# fmt: off
@overload
def jacfwd(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ..., *,
    wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[P, Any]: ...
@overload
def jacfwd(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ..., *,
    wrt: Target | None = ..., return_value: bool = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def jacfwd(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Target | None = None,
    return_value: bool = False,
) -> Function:
    """The Jacobian by forward mode, which suits a function with few inputs.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.
        return_value: Whether to give the output too, after the derivative and before any aux.

    Returns:
        A function of `fun`'s arguments that gives the Jacobian, and then any output and aux. For
        each array of the output, the Jacobian has the structure of `sv.grad`'s result, with the
        output's axes first.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> w = sv.TrainVar(2.0)
        >>> print(sv.jacfwd(lambda: w ** jnp.array([1.0, 2.0]), wrt=w)())
        [1. 4.]
    """
    return _derivative(jacfwd, functools.partial(jacobian, jax.jacfwd, 1), **locals())


# fmt: off
@overload
def hessian(
    fun: Callable[P, Any], argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ..., *,
    wrt: Target | None = ...,
) -> Callable[P, Any]: ...
@overload
def hessian(
    fun: None = None, argnums: Argnums = ..., has_aux: bool = ..., holomorphic: bool = ..., *,
    wrt: Target | None = ...,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
# fmt: on
def hessian(
    fun: Function | None = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Target | None = None,
) -> Function:
    """The second derivatives of a function.

    Args:
        fun: The function. Leave it out to get a decorator.
        argnums: The positions of the arguments to differentiate by. They may be arrays, variables
            or modules. If neither this nor `wrt` is given, it is argument 0.
        has_aux: Whether `fun` returns `(output, aux)`, of which only the output is differentiated.
        holomorphic: Whether `fun` is a holomorphic function of complex inputs, as in `jax.grad`.
        wrt: The variables to differentiate by: a variable, a module, or a list or dict of them. It
            is looked into again at every call. For the slope along the value of a constrained
            variable, and not along its raw one, give `sv.constrained(target)`.

    Returns:
        A function of `fun`'s arguments that gives the Hessian, or `(hessian, aux)` with `has_aux`.
        It has the structure of `sv.grad`'s result, with that structure again at each entry. So for
        a module, `hessian["a"]["b"]` is the derivative by the variables `a` and `b`.

    Raises:
        TypeError: When the result is called, if `argnums` does not suit the arguments.
        TraceError: If a `custom_jvp` or `custom_vjp` rule inside `fun` touches a variable.

    Examples:
        >>> w = sv.TrainVar(jnp.array([1.0, 2.0]))
        >>> sv.hessian(lambda: w[0] * w[1], wrt=w)().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    return _derivative(hessian, functools.partial(jacobian, jax.hessian, 2), **locals())


@api_boundary
def jvp(
    fun: Function, primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[PyTree, ...]:
    """A function's output and its slope along a direction, as in `jax.jvp`.

    Args:
        fun: The function, which is called with the primals.
        primals: A tuple of its arguments. They may be variables and modules.
        tangents: The direction for each. A module's has the structure of its gradient.
        has_aux: Whether `fun` returns `(output, aux)`.

    Returns:
        `(output, slope)`, followed by the aux if there is one.

    Raises:
        MathError: If the tangents do not pair up with the primals.

    Examples:
        >>> w = sv.TrainVar(3.0)
        >>> print(*sv.jvp(lambda w: w * w, (w,), (jnp.float32(1),)))
        9.0 6.0
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("The primals and tangents of sv.jvp must be tuples or lists.")
    run = Differentiation(lambda args, _: fun(*args), tuple(primals), has_aux)
    given = run.selection.flattened(in_units_of(tuple(primals), tuple(tangents)), "tangents")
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
    """A function's output, and a function that pulls gradients back through it, as in `jax.vjp`.

    Its writes to variables happen now, and not when pulling back. JAX's options `reduce_axes`,
    `saveable_args` and `in_nzs` are not offered.

    Args:
        fun: The function, which is called with the primals.
        *primals: Its arguments. They may be variables and modules.
        has_aux: Whether `fun` returns `(output, aux)`.

    Returns:
        `(output, pullback)`, followed by the aux if there is one. `pullback(cotangent)` gives a
        tuple with the gradient of each primal.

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
