"""Derivatives with respect to variables and arguments. None of these stages the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statevar.core.arraylike import unwrap
from statevar.core.cell import Cell
from statevar.core.frames import RuleBarrier
from statevar.core.variable import Variable
from statevar.errors import StateError
from statevar.graph.blueprint import is_stateful, take_apart
from statevar.transforms.arguments import as_tuple
from statevar.transforms.capture import TraceFrame, commit
from statevar.transforms.selection import Selection, leaves_of, map_leaves
from statevar.transforms.wrapper import api_boundary, keeps_parameters, transformed

Argnums = int | Sequence[int] | None


class _Run:
    """One differentiation. To JAX the function maps primals to `(output, (writes, aux))`."""

    def __init__(self, fn: Callable[[Any], Any], tree: Any, has_aux: bool) -> None:
        self.fn, self.has_aux = fn, has_aux
        self.selection = Selection(tree)
        self.frame = TraceFrame()
        self.written: list[Cell] = []
        self._aux_tree: Any = None

    def _pure(self, primals: Sequence[Any]) -> Any:
        with self.frame as frame:
            result = self.fn(self.selection.install(frame, primals))
            if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"With has_aux=True the function must return (output, aux), but got {result!r}."
                )
            output, aux = result if self.has_aux else (result, None)
            output = jax.tree.map(unwrap, output, is_leaf=lambda x: isinstance(x, Variable))
            leaves, self._aux_tree = jax.tree.flatten(aux, is_leaf=is_stateful)
            # Only tracers need to pass through JAX; as in `jax.grad`, aux may hold anything else.
            self._aux_leaves = [None if _is_traced(leaf) else leaf for leaf in leaves]
            traced = [leaf if _is_traced(leaf) else None for leaf in leaves]
            arrays, self._blueprint, self._outer = take_apart(traced, frame.opened)
            writes = frame.writes()
        self.written = list(writes)
        return output, (list(writes.values()), arrays)

    def apply(self, differentiate: Callable[[Any, list[Any]], Any]) -> Any:
        with RuleBarrier():
            return differentiate(self._pure, self.selection.primals)

    def finish(self, carried: Any) -> Any:
        """Commit the writes, and give the function's aux."""
        values, arrays = carried
        commit(dict(zip(self.written, values, strict=True)))
        pairs = zip(self._aux_leaves, self._blueprint.build(arrays), strict=True)
        return self._aux_tree.unflatten([new if old is None else old for old, new in pairs])


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or is_stateful(leaf)


class _Call(_Run):
    """A run for the transforms that take `argnums` and `wrt`."""

    def __init__(self, fn: Any, options: dict[str, Any], args: Any, kwargs: Any) -> None:
        argnums, wrt = options["argnums"], options["wrt"]
        self._argnums = 0 if argnums is None and wrt is None else argnums
        self._has_wrt = wrt is not None
        positions = as_tuple(self._argnums)
        if any(not -len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"Cannot differentiate with respect to argnums={self._argnums}: the call has "
                f"{len(args)} positional arguments. For variables, pass wrt=."
            )
        positions = tuple(i % len(args) for i in positions)
        if len(set(positions)) < len(positions):
            raise ValueError(f"argnums={argnums} names an argument twice.")
        if self._has_wrt:
            _check_target(wrt)

        def call(tree: Any) -> Any:
            chosen = dict(zip(positions, tree[1], strict=True))
            return fn(*(chosen.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        super().__init__(call, (wrt, tuple(args[i] for i in positions)), options["has_aux"])
        if not options.get("allow_int"):
            self.selection.require_inexact()

    def structured(self, results: Sequence[Any]) -> Any:
        of_variables, of_arguments = self.selection.structured(results)
        if self._argnums is None:
            return of_variables
        of_arguments = of_arguments[0] if isinstance(self._argnums, int) else of_arguments
        return (of_variables, of_arguments) if self._has_wrt else of_arguments

    def answer(self, derivative: Any, carried: Any) -> Any:
        aux = self.finish(carried)
        return (derivative, aux) if self.has_aux else derivative


def _check_target(wrt: Any) -> None:
    leaves = leaves_of(wrt)
    for leaf in leaves:
        if not isinstance(leaf, Variable):
            raise TypeError(
                f"wrt takes variables, modules and containers of them, not {type(leaf).__name__}."
                " Pass the variable itself, not its .value; for arguments use argnums."
            )
    if not leaves:
        raise StateError(
            "wrt has nothing to differentiate. A module gives only its TrainVars; "
            "for others pass sv.variables(module, filter)."
        )


def _jax_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in ("holomorphic", "allow_int") if name in options}


def _value_and_grad(call: _Call, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    (value, carried), grads = call.apply(
        lambda f, primals: jax.value_and_grad(f, has_aux=True, **_jax_options(options))(primals)
    )
    return value, call.structured(grads), carried


def _grad(call: _Call, options: dict[str, Any]) -> Any:
    return call.answer(*_value_and_grad(call, options)[1:])


def _both(call: _Call, options: dict[str, Any]) -> Any:
    value, grads, carried = _value_and_grad(call, options)
    return call.answer(value, carried), grads


def _of_sum(call: _Call, options: dict[str, Any]) -> Any:
    def differentiate(f: Any, primals: list[Any]) -> Any:
        def total(primals: Any) -> Any:
            output, carried = f(primals)
            return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(output)), carried

        return jax.grad(total, has_aux=True, **_jax_options(options))(primals)

    grads, carried = call.apply(differentiate)
    return call.answer(call.structured(grads), carried)


def _jacobian(of_jax: Any, order: int) -> Callable[[_Call, dict[str, Any]], Any]:
    def compute(call: _Call, options: dict[str, Any]) -> Any:
        trees: list[Any] = []

        def differentiate(f: Any, primals: list[Any]) -> Any:
            def flat(primals: Any) -> Any:
                output, carried = f(primals)
                leaves, tree = jax.tree.flatten(output)
                trees.append(tree)
                return leaves, carried

            return of_jax(flat, has_aux=True, **_jax_options(options))(primals)

        def nested(blocks: Any, depth: int) -> Any:
            return call.structured([nested(b, depth - 1) for b in blocks]) if depth else blocks

        rows, carried = call.apply(differentiate)
        return call.answer(trees[0].unflatten([nested(row, order) for row in rows]), carried)

    return compute


def _derivative(transform: Any, compute: Any, fun: Any, **options: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        return compute(_Call(fun, options, args, kwargs), options)

    return transformed(transform, fun, run, **options)


@keeps_parameters
def grad(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Any = None,
) -> Any:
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
    """
    return _derivative(grad, _grad, **locals())


@keeps_parameters
def value_and_grad(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Any = None,
) -> Any:
    """As `grad`, giving `(value, grads)`, or `((value, aux), grads)` with `has_aux`."""
    return _derivative(value_and_grad, _both, **locals())


@keeps_parameters
def vector_grad(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Any = None,
) -> Any:
    """As `grad`, for the sum of all the function's outputs."""
    return _derivative(vector_grad, _of_sum, **locals())


@keeps_parameters
def jacrev(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Any = None,
) -> Any:
    """The Jacobian by reverse mode: for each output, a result in the structure of `grad`'s."""
    return _derivative(jacrev, _jacobian(jax.jacrev, 1), **locals())


@keeps_parameters
def jacfwd(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Any = None,
) -> Any:
    """The Jacobian by forward mode: for each output, a result in the structure of `grad`'s."""
    return _derivative(jacfwd, _jacobian(jax.jacfwd, 1), **locals())


@keeps_parameters
def hessian(
    fun: Any = None,
    argnums: Argnums = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Any = None,
) -> Any:
    """The Hessian: the structure of `grad`'s result, with that structure again at each entry."""
    return _derivative(hessian, _jacobian(jax.hessian, 2), **locals())


@api_boundary
def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """As `jax.jvp`. A primal may be a target, whose tangent has the structure of its gradient."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("The primals and tangents of sv.jvp must be tuples or lists.")
    run = _Run(lambda args: fun(*args), tuple(primals), has_aux)
    flat = run.selection.flattened(tuple(tangents), "tangents")
    output, tangent, carried = run.apply(lambda f, p: jax.jvp(f, (p,), (flat,), has_aux=True))
    aux = run.finish(carried)
    return (output, tangent, aux) if has_aux else (output, tangent)


@api_boundary
def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """As `jax.vjp`. A primal may be a target. Writes happen now, and not when pulling back."""
    run = _Run(lambda args: fun(*args), primals, has_aux)
    output, pull, carried = run.apply(lambda f, p: jax.vjp(f, p, has_aux=True))
    aux = run.finish(carried)
    # The model may have changed by the time of the pullback, so its structure is fixed now.
    places = run.selection.structured(range(len(run.selection.primals)))

    @api_boundary
    def pullback(cotangent: Any) -> Any:
        cotangent = jax.tree.map(unwrap, cotangent, is_leaf=lambda x: isinstance(x, Variable))
        with RuleBarrier():
            (grads,) = pull(cotangent)
        return map_leaves(grads.__getitem__, places, expand=True)

    return (output, pullback, aux) if has_aux else (output, pullback)
