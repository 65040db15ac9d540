"""Running a function under one of JAX's derivatives, with its variables among the primals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statevar._util.trees import PyTree, Stateful, flatten, is_stateful
from statevar._util.user_code import warn
from statevar.cells.cell import Binding, Cell
from statevar.cells.frames import RuleBarrier
from statevar.engine.arguments import Args, Kwargs, as_tuple, refuse_nnx_option
from statevar.engine.capture import TraceFrame, commit
from statevar.engine.nnx_records import is_nnx, nnx_classes
from statevar.engine.nnx_selection import select
from statevar.engine.selection import check_target
from statevar.graph.callables import Function
from statevar.state.arraylike import values_in
from statevar.state.logs import is_plain_container
from statevar.state.walk import walk
from statevar.transforms.units import (
    in_first_unit,
    in_physical_units,
    units_of,
    without_units,
)

R = TypeVar("R")

Argnums = int | Sequence[int] | None
Options = dict[str, Any]

#: What passes through JAX beside the output: the written values, the arrays of `aux`, and those
#: of the output itself if the caller wants that too.
Carried = tuple[list[jax.Array], list[jax.Array], list[jax.Array]]
#: The user's function as JAX sees it, from the primals to `(output, carried)`.
Pure = Callable[[Sequence[jax.Array]], tuple[PyTree, Carried]]


class GradientFrame(TraceFrame):
    """`is_used` says whether the function has touched a variable that is differentiated."""

    may_add = True

    def __init__(self, differentiated: set[Cell]) -> None:
        super().__init__()
        self._differentiated, self.is_used = differentiated, False

    def bind(self, cell: Cell, writing: bool) -> Binding:
        self.is_used |= cell in self._differentiated
        return super().bind(cell, writing)

    def observe_in_place(self, cell: Cell, site: str) -> None:
        if cell in self._differentiated:
            warn(
                f"The in-place operator at {site} overwrites {cell}, which is being "
                "differentiated. For a new array, write `x = x + ...`. To change the weight on "
                "purpose, assign its .value."
            )


class Differentiation:
    """One differentiation of `fn(tree, fixed)` by the arrays and variables in `tree`."""

    returns_value = False

    def __init__(
        self,
        fn: Callable[[PyTree, PyTree], Any],
        tree: PyTree,
        has_aux: bool,
        fixed: PyTree = None,
        allow_int: bool = False,
    ) -> None:
        self._fn, self.has_aux = fn, has_aux
        self.selection = select(tree, fixed, allow_int)
        self._frame = GradientFrame(set(self.selection.cells()))
        self._written: list[Cell] = []
        self.remembered = self._frame.remembered = {}

    def _pure(self, primals: Sequence[jax.Array]) -> tuple[PyTree, Carried]:
        with self._frame as frame:
            result = self._fn(*self.selection.install(frame, primals))
            if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"With has_aux=True the function must return (output, aux), but got {result!r}."
                )
            output, aux = result if self.has_aux else (result, None)
            output = values_in(output)
            _, self.output_structure = flatten(output, ())
            self.units, bare = units_of(output), without_units(output)
            _, self.bare_structure = flatten(bare, ())
            # Only tracers need to pass through JAX; as in `jax.grad`, aux may hold anything else.
            leaves, self._aux_structure = flatten(aux, (Stateful, *nnx_classes()))
            self._aux_leaves = [None if _is_traced(leaf) else leaf for leaf in leaves]
            traced = [leaf if _is_traced(leaf) else None for leaf in leaves]
            arrays, self._blueprint, self._outer = frame.take_apart(traced)
            writes = frame.writes()
        self._written = list(writes)
        value = jax.tree.leaves(output) if self.returns_value else []
        return bare, (list(writes.values()), arrays, value)

    def apply(self, differentiate: Callable[[Pure, list[jax.Array]], R]) -> R:
        """`differentiate(pure, primals)` calls one of JAX's derivatives."""
        with RuleBarrier(self.remembered):
            return differentiate(self._pure, self.selection.primals)

    def in_order(self, output: PyTree) -> PyTree:
        """What JAX gave back for the function's output, with its units and order again."""
        return self.output_structure.unflatten(jax.tree.leaves(output))

    def finish(self, carried: Carried) -> PyTree:
        """Commit the writes, and give the function's aux."""
        values, arrays, _ = carried
        commit(dict(zip(self._written, values, strict=True)))
        traced = self._blueprint.build(arrays, originals=self.selection.nnx_objects)
        pairs = zip(self._aux_leaves, traced, strict=True)
        return self._aux_structure.unflatten([new if old is None else old for old, new in pairs])


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) or is_stateful(leaf) or is_nnx(leaf)


class DerivativeCall(Differentiation):
    """A run for the transforms that take `argnums` and `wrt`.

    Attributes:
        jax_options: The keywords for JAX's own derivative.
    """

    def __init__(self, fn: Function, options: Options, args: Args, kwargs: Kwargs) -> None:
        argnums, wrt = options["argnums"], options["wrt"]
        self._argnums = 0 if argnums is None and wrt is None else argnums
        self._has_wrt = wrt is not None
        self.returns_value = options.get("return_value", False)
        self.jax_options: Options = {"has_aux": True, "holomorphic": options["holomorphic"]}
        if "allow_int" in options:
            self.jax_options["allow_int"] = options["allow_int"]
        positions = _positions(self._argnums, len(args))
        if self._has_wrt:
            check_target(wrt)
        _warn_of_shared_arguments(args, kwargs, positions)

        def call(tree: PyTree, fixed: tuple[dict[int, Any], Kwargs]) -> object:
            (_, differentiated), (others, keywords) = tree, fixed
            by_position = others | dict(zip(positions, differentiated, strict=True))
            return fn(*[by_position[i] for i in range(len(args))], **keywords)

        tree = wrt, tuple(args[i] for i in positions)
        others = {i: arg for i, arg in enumerate(args) if i not in positions}
        allow_int = bool(options.get("allow_int"))
        super().__init__(call, tree, options["has_aux"], (others, kwargs), allow_int)
        if not allow_int:
            self.selection.require_inexact()

    def structured(self, results: Sequence[object]) -> PyTree:
        """One result for each primal, laid out as `wrt` and `argnums` ask."""
        of_variables, of_arguments = self.selection.structured(results)
        if self._argnums is None:
            return of_variables
        of_arguments = of_arguments[0] if isinstance(self._argnums, int) else of_arguments
        return (of_variables, of_arguments) if self._has_wrt else of_arguments

    def answer(self, result: PyTree, carried: Carried) -> PyTree:
        """Commit the writes, and give `result` with the function's output and aux as asked."""
        aux, (_, _, value) = self.finish(carried), carried
        extras = [self.in_order(value)] if self.returns_value else []
        extras += [aux] if self.has_aux else []
        return (result, *extras) if extras else result


def _positions(argnums: Argnums, count: int) -> tuple[int, ...]:
    for entry in argnums if isinstance(argnums, Sequence) else [argnums]:
        refuse_nnx_option(entry, "argnums")
    given = as_tuple(argnums)
    if any(not -count <= i < count for i in given):
        raise TypeError(
            f"Cannot differentiate with respect to argnums={argnums}: the call has "
            f"{count} positional arguments. For variables, pass wrt=."
        )
    positions = tuple(i % count for i in given)
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice.")
    return positions


def _warn_of_shared_arguments(args: Args, kwargs: Kwargs, positions: Sequence[int]) -> None:
    """JAX would treat the two as copies, but variables are passed by reference."""
    leaves, _ = flatten([args[i] for i in positions], (Stateful, *nnx_classes()))
    chosen = set(map(id, filter(is_stateful, leaves)))
    if not chosen:
        return
    fixed = [arg for i, arg in enumerate(args) if i not in positions] + list(kwargs.values())
    for visit in walk(fixed, is_plain_container):
        if id(visit.node) in chosen:
            warn(
                f"The same {type(visit.node).__name__} is given as a differentiated argument and "
                "as a fixed one, so the gradient flows through both. To hold one fixed, pass a "
                "copy.deepcopy of it. To have it flow through both, name it in wrt=."
            )
            return


def _differentiated(call: DerivativeCall) -> tuple[jax.Array, PyTree, Carried]:
    (value, carried), grads = call.apply(
        lambda pure, primals: jax.value_and_grad(pure, **call.jax_options)(primals)
    )
    return call.in_order(value), in_physical_units(call.structured(grads), call.units[0]), carried


def gradient(call: DerivativeCall) -> PyTree:
    _, grads, carried = _differentiated(call)
    return call.answer(grads, carried)


def value_and_gradient(call: DerivativeCall) -> PyTree:
    value, grads, carried = _differentiated(call)
    return call.answer(value, carried), grads


def gradient_of_sum(call: DerivativeCall) -> PyTree:
    def differentiate(pure: Pure, primals: list[jax.Array]) -> tuple[list[jax.Array], Carried]:
        def total(primals: list[jax.Array]) -> tuple[object, Carried]:
            output, carried = pure(primals)
            return sum(map(jnp.sum, in_first_unit(jax.tree.leaves(output), call.units))), carried

        return jax.grad(total, **call.jax_options)(primals)

    grads, carried = call.apply(differentiate)
    return call.answer(in_physical_units(call.structured(grads), call.units[0]), carried)


def jacobian(of_jax: Function, order: int, call: DerivativeCall) -> PyTree:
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
