"""Compiled loops. Only the variables that a body writes are carried."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar.core import access
from statevar.core.access import all_or_nothing
from statevar.core.arraylike import unwrap
from statevar.core.cell import Binding, Cell, next_serial
from statevar.core.frames import Frame
from statevar.errors import ShapeError
from statevar.graph.blueprint import is_stateful, take_apart
from statevar.transforms.arguments import Split
from statevar.transforms.capture import commit, read_all
from statevar.transforms.carry import Carry, like
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.lanes import (
    checked_axis,
    common_length,
    refuse_loose_arrays,
    splittable_cells,
    values_of_outer,
)
from statevar.transforms.progress import scan_with_bar
from statevar.transforms.wrapper import api_boundary, require_callable

C = TypeVar("C")


@api_boundary
def scan(
    f: Callable[[C, Any], tuple[C, Any]],
    init: C,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: bool = False,
    progress_bar: bool = False,
) -> tuple[C, Any]:
    """As `jax.lax.scan`, for a body that reads and writes variables.

    Args:
        f: The body, from `(carry, x)` to `(carry, y)`.
        init: The first carry. Modules and variables in it are carried by reference.
        xs: What to loop over. A module or variable in it is sliced along axis 0 at each step, as
            for a stack of layers, and its writes are kept.
        length: The number of steps, needed if there is no `xs`.
        reverse: Whether to start from the end.
        unroll: As in `jax.lax.scan`.
        remat: Whether to recompute each step in the backward pass, to save memory.
        progress_bar: Whether to show a bar while the compiled loop runs.
    """
    require_callable(f, "scan")
    return _scan((f,), (_with_carry, length, reverse, unroll, remat, progress_bar), init, xs)


@api_boundary
def for_loop(
    f: Callable[[Any], Any],
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: bool = False,
    progress_bar: bool = False,
) -> Any:
    """A `scan` with no carry: the stacked results of `f(x)` for each `x` in `xs`."""
    require_callable(f, "for_loop")
    return _scan((f,), (_without_carry, length, reverse, unroll, remat, progress_bar), None, xs)[1]


def _with_carry(f: Any, carry: Any, x: Any) -> Any:
    result = f(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The body of a scan must return (carry, y), but got {result!r}.")
    return result


def _without_carry(f: Any, carry: None, x: Any) -> Any:
    return None, f(x)


def _counting(f: Any, carry: Any, _: None) -> Any:
    i, value = carry
    return (i + 1, f(i, value)), None


@compiled_by_function
def _scan(functions: Any, options: Any, init: Any, xs: Any) -> Any:
    (f,), (adapt, length, reverse, unroll, remat, progress_bar) = functions, options
    inputs = Split(xs).check("loop input")
    targets = [leaf for leaf in inputs.leaves if is_stateful(leaf)]
    sliced = splittable_cells(targets)
    length = _length(length, inputs.arrays, sliced)
    if _jax.jit_is_disabled() and length:
        steps = range(length)[:: -1 if reverse else 1]
        return _scan_in_python(lambda carry, x: adapt(f, carry, x), init, inputs, sliced, steps)
    carry = Carry(init, sliced)
    n = len(carry.arrays)

    def step(*arrays: Any) -> Any:
        since = next_serial()
        new, y = adapt(f, carry.split.join(arrays[:n]), inputs.join(arrays[n:]))
        return carry.arrays_of(new), values_of_outer(y, since)

    step.__name__ = getattr(f, "__name__", "body")
    staged, _outer = carry.stage(step, [_jax.row_aval(jax.typeof(x)) for x in inputs.arrays])
    refuse_loose_arrays(staged.blueprint.loose.values())
    stacks = set(sliced)
    carried = [cell for cell in staged.writes if cell not in stacks]
    restacked = [cell for cell in staged.writes if cell in stacks]
    values = read_all(staged.reads)
    rows = [cell for cell in staged.reads if cell in stacks]

    def body(state: Any, x: Any) -> Any:
        current = dict(zip((*carried, *rows), (*state[0], *x[0]), strict=True))
        writes, outputs = staged(values | current, [*state[1], *x[1]])
        new = like([writes[cell] for cell in carried], state[0]), like(outputs[:n], state[1])
        return new, ([writes[cell] for cell in restacked], outputs[n:])

    loop: Any = scan_with_bar if progress_bar else jax.lax.scan
    with jax.disable_jit(False):
        (state, arrays), (stacked, ys) = loop(
            jax.checkpoint(body, prevent_cse=False) if remat else body,
            ([carry.first_value(cell) for cell in carried], carry.arrays),
            ([values[cell] for cell in rows], inputs.arrays),
            length=length,
            reverse=reverse,
            unroll=unroll,
        )
    commit(dict(zip((*carried, *restacked), (*state, *stacked), strict=True)))
    _, ys = staged.blueprint.build([*arrays, *ys], [None] * n + [0] * len(ys))
    return carry.split.join(arrays), ys


def _length(given: int | None, arrays: list[Any], sliced: list[Cell]) -> int:
    lengths: list[tuple[object, int]] = [] if given is None else [("length", operator.index(given))]
    lengths += [(cell, access.typed(cell).aval.shape[checked_axis(cell, 0)]) for cell in sliced]
    for array in arrays:
        if not np.ndim(array):
            raise ShapeError(
                "xs has a scalar, which cannot be looped over. Pass arrays, or length=."
            )
        lengths.append(("an array in xs", np.shape(array)[0]))
    return common_length(lengths, "scan")


def _scan_in_python(step: Any, carry: Any, inputs: Split, sliced: list[Cell], steps: range) -> Any:
    """Under `jax.disable_jit()` the body runs at each step, on concrete values."""
    outputs = {}
    with all_or_nothing():
        for i in steps:
            stacks = read_all(sliced)
            with Frame() as frame:
                for cell, stack in stacks.items():
                    layout = access.typed(cell).layout.without_axis(0)
                    frame.bindings[cell] = Binding(stack[i], _jax.row_aval(stack.aval), layout)
                carry, y = step(carry, inputs.join([jnp.asarray(x)[i] for x in inputs.arrays]))
                outputs[i], blueprint, _outer = take_apart(
                    values_of_outer(y, frame.opened), frame.opened
                )
                writes = frame.writes()
            commit({c: stacks[c].at[i].set(v) if c in stacks else v for c, v in writes.items()})
    ys = [jnp.stack(column) for column in zip(*(outputs[i] for i in sorted(outputs)), strict=True)]
    return carry, blueprint.build(ys, [0] * len(ys))


@api_boundary
def while_loop(cond_fun: Callable[[C], Any], body_fun: Callable[[C], C], init_val: C) -> C:
    """As `jax.lax.while_loop`. Writes in the condition are kept, the last test's too."""
    require_callable(cond_fun, "while_loop")
    require_callable(body_fun, "while_loop")
    return _while((cond_fun, body_fun), (False,), init_val)


@compiled_by_function
def _while(functions: Any, options: Any, init: Any) -> Any:
    if options[0]:  # a `fori_loop` whose bounds are traced
        functions = _counted(*functions)
    test, advance = functions
    if not _jax.jit_is_disabled():
        return _staged_while(test, advance, init, None)
    with all_or_nothing():
        while not isinstance(going := unwrap(test(init)), _jax.Tracer):
            if not going:
                return init
            init = advance(init)
        return _staged_while(test, advance, init, going)


def _counted(f: Any) -> tuple[Any, Any]:
    return lambda s: s[0] < s[1], lambda s: (s[0] + 1, s[1], f(s[0], s[2]))


def _staged_while(test: Any, advance: Any, init: Any, going: Any) -> Any:
    carry = Carry(init)
    body, _ = carry.stage(lambda *arrays: carry.arrays_of(advance(carry.split.join(arrays))), [])
    condition, _ = carry.stage_condition(lambda *arrays: unwrap(test(carry.split.join(arrays))))
    carried = list(dict.fromkeys(body.writes + condition.writes))
    fixed = read_all([*body.reads, *condition.reads])
    state = {cell: carry.first_value(cell) for cell in carried}
    if going is None:
        writes, (going,) = condition(fixed | state, carry.arrays)
        state |= writes

    # The test runs at the end of each pass, since JAX's own condition cannot write.
    def one_pass(loop: Any) -> Any:
        going, old, arrays = loop
        state = dict(zip(carried, old, strict=True))
        writes, outputs = body(fixed | state, arrays)
        outputs, state = like(outputs, arrays), state | writes
        writes, again = condition(fixed | state, outputs)
        return like(again, [going])[0], like(list((state | writes).values()), old), outputs

    start = going, list(state.values()), carry.arrays
    with jax.disable_jit(False):
        _, final, arrays = jax.lax.while_loop(lambda loop: loop[0], one_pass, start)
    commit(dict(zip(carried, final, strict=True)))
    return carry.split.join(arrays)


@api_boundary
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, C], C],
    init_val: C,
    *,
    unroll: int | bool | None = None,
) -> C:
    """As `jax.lax.fori_loop`: a `scan` if the bounds are concrete, else a `while_loop`."""
    require_callable(body_fun, "fori_loop")
    lower, upper = unwrap(lower), unwrap(upper)
    if isinstance(lower, _jax.Tracer) or isinstance(upper, _jax.Tracer):
        if unroll not in (None, False, 1):
            raise ValueError("unroll needs bounds that are known while tracing.")
        lower = jnp.asarray(lower, jnp.result_type(lower, upper))
        return _while((body_fun,), (True,), (lower, upper, init_val))[2]
    length = max(operator.index(upper) - operator.index(lower), 0)
    options = _counting, length, False, unroll or 1, False, False
    return _scan((body_fun,), options, (lower, init_val), None)[0][1]
