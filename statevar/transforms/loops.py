"""Compiled loops. Only the variables that a body writes are carried."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells.access import all_or_nothing
from statevar.engine.capture import chosen_by, commit, read_all
from statevar.engine.carry import Carry, like
from statevar.engine.changes import refuse_mode_changes
from statevar.engine.recordings import refuse_recordings
from statevar.graph.callables import Function
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.scanning import ScanOptions, as_length, cached_scan, recording_scan
from statevar.transforms.wrapper import api_boundary, require_callable

C = TypeVar("C")
Arrays = list[jax.Array]


# fmt: off
@overload
def scan(
    f: Callable[[C, Any], tuple[C, Any]], init: C, xs: PyTree = ..., length: int | None = ...,
    reverse: bool = ..., unroll: int | bool = ..., *, remat: bool = ..., progress_bar: bool = ...,
    record: None = None, every: int = ...,
) -> tuple[C, PyTree]: ...
@overload
def scan(
    f: Callable[[C, Any], tuple[C, Any]], init: C, xs: PyTree = ..., length: int | None = ...,
    reverse: bool = ..., unroll: int | bool = ..., *, remat: bool = ..., progress_bar: bool = ...,
    record: Target, every: int = ...,
) -> tuple[C, PyTree, dict[str, PyTree]]: ...
# fmt: on
@api_boundary
def scan(
    f: Callable[[C, Any], tuple[C, Any]],
    init: C,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: bool = False,
    progress_bar: bool = False,
    record: Target | None = None,
    every: int = 1,
) -> tuple[Any, ...]:
    """As `jax.lax.scan`, for a body that reads and writes variables.

    Only the variables that the body writes are carried from step to step. A variable that the body
    returns stands for its value at that step. A dict in the carry has the first carry's order at
    every step.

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
        record: A target. The last result is then `{path: history}`: the values of its variables and
            views after each step, in the order of the other results. A dict may also hold functions
            of no arguments, for the history of what they return.
        every: Record only after every so many steps. The others take no memory, and call no
            function in `record`.

    Returns:
        `(carry, ys)`, or `(carry, ys, history)` with `record`.

    Raises:
        ShapeError: If the body changes the shape of a variable.
        TraceError: If the body adds a variable to a module, as a lazy layer's first call does.

    Examples:
        >>> steps = sv.Variable(0.0)
        >>> def body(total, x):
        ...     steps.value += 1
        ...     return total + x, total
        >>> print(*sv.scan(body, 0.0, jnp.array([1.0, 2.0, 3.0])), steps.value)
        6.0 [0. 1. 3.] 3.0
    """
    require_callable(f, "scan")
    options = ScanOptions(_with_carry, length, reverse, unroll, remat, progress_bar, every)
    carry, ys, history = recording_scan(f, options, init, xs, record)
    return (carry, ys) if record is None else (carry, ys, history)


@api_boundary
def for_loop(
    f: Callable[[Any], Any],
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: bool = False,
    progress_bar: bool = False,
    record: Target | None = None,
    every: int = 1,
) -> PyTree:
    """Call `f(x)` for each `x` in `xs`, as one compiled loop. It is a `scan` with no carry.

    Args:
        f: The body. It gets one row of `xs`, or None if there is no `xs`.
        xs: What to loop over. A module or variable in it is sliced along axis 0 at each step, as
            for a stack of layers, and its writes are kept.
        length: The number of steps, needed if there is no `xs`.
        reverse: Whether to start from the end. Results are in the order of `xs` either way.
        unroll: How many steps to compile together, as in `jax.lax.scan`.
        remat: Whether to recompute each step in the backward pass, to save memory.
        progress_bar: Whether to show a bar while the compiled loop runs.
        record: The variables, views or modules whose values to keep after each step. A dict may
            also hold functions of no arguments, for the history of what they return.
        every: Record only after steps `every`, `2 * every` and so on. The others take no memory,
            and call no function in `record`.

    Returns:
        The stacked results of `f`. With `record`, the pair of those and `{path: history}`.

    Raises:
        ShapeError: If the body changes the shape of a variable.
        TraceError: If the body adds a variable to a module, as a lazy layer's first call does.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> def step(x):
        ...     total.value += x
        ...     return total.value
        >>> print(sv.for_loop(step, jnp.array([1.0, 2.0, 3.0])))
        [1. 3. 6.]
        >>> _, history = sv.for_loop(step, jnp.ones(5), record={"total": total}, every=2)
        >>> print(history["total"])
        [ 8. 10.]
    """
    require_callable(f, "for_loop")
    options = ScanOptions(_without_carry, length, reverse, unroll, remat, progress_bar, every)
    _, ys, history = recording_scan(f, options, None, xs, record)
    return ys if record is None else (ys, history)


def _with_carry(f: Function, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
    result = f(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The body of a scan must return (carry, y), but got {result!r}.")
    return result[0], result[1]


def _without_carry(f: Function, carry: None, x: PyTree) -> tuple[None, PyTree]:
    return None, f(x)


def _with_counter(f: Function, carry: PyTree, _: None) -> tuple[PyTree, None]:
    i, value = carry
    return (i + 1, f(i, value)), None


@api_boundary
def while_loop(cond_fun: Callable[[C], Any], body_fun: Callable[[C], C], init_val: C) -> C:
    """As `jax.lax.while_loop`. Writes in the condition are kept, the last test's too.

    Args:
        cond_fun: Is given the carry, and says whether to go on.
        body_fun: Is given the carry, and returns the next one.
        init_val: The first carry. It may be None if the loop works on variables alone.

    Returns:
        The last carry.

    Raises:
        ShapeError: If the body changes the shape of a variable.
        TraceError: If the body adds a variable to a module, as a lazy layer's first call does.

    Examples:
        >>> size = sv.Variable(1.0)
        >>> def double(count):
        ...     size.value *= 2
        ...     return count + 1
        >>> print(sv.while_loop(lambda count: size < 100, double, 0), size.value)
        7 128.0
    """
    require_callable(cond_fun, "while_loop")
    require_callable(body_fun, "while_loop")
    return _while((cond_fun, body_fun), "while_loop", init_val)


@compiled_by_function
def _while(functions: Sequence[Function], transform: str, init: PyTree) -> PyTree:
    test, advance = _counting(*functions) if transform == "fori_loop" else functions
    if not _jax.jit_is_disabled():
        return _staged_while(test, advance, init, None)
    with all_or_nothing():
        # Under `vmap` the condition may become traced at any pass. The rest is then staged.
        while not isinstance(going := unwrap(test(init)), _jax.Tracer):
            if not going:
                return init
            init = advance(init)
        return _staged_while(test, advance, init, going)


def _counting(f: Function) -> tuple[Function, Function]:
    """The test and the body of a `fori_loop`, on a carry of `(i, upper, value)`."""

    def test(carry: PyTree) -> jax.Array:
        i, upper, _ = carry
        return i < upper

    def advance(carry: PyTree) -> PyTree:
        i, upper, value = carry
        return i + 1, upper, f(i, value)

    return test, advance


def _staged_while(test: Function, advance: Function, init: PyTree, going: object) -> PyTree:
    """`going` is the result of the first test, or None if that has not run yet."""
    carry = Carry(init)
    body, _ = carry.stage(lambda *arrays: carry.step(arrays, lambda x: (advance(x), None))[0], [])
    condition, _ = carry.stage_condition(test)
    refuse_mode_changes(body.mode_changes + condition.mode_changes, "a loop of unknown length")
    refuse_recordings(body.writes + condition.writes, "a loop of unknown length")
    carried = list(dict.fromkeys(body.writes + condition.writes))
    fixed = read_all([*body.reads, *condition.reads])
    state = {cell: carry.first_value(cell) for cell in carried}
    if going is None:
        writes, (going,) = condition(fixed | state, carry.arrays)
        state |= writes

    # The test runs at the end of each pass, since JAX's own condition cannot write.
    def one_pass(loop: tuple[jax.Array, Arrays, Arrays]) -> tuple[jax.Array, Arrays, Arrays]:
        going, old, arrays = loop
        state = dict(zip(carried, old, strict=True))
        writes, outputs = body(fixed | state, arrays)
        outputs, state = like(outputs, arrays), state | writes
        writes, again = condition(fixed | state, outputs)
        return like(again, [going])[0], like(list((state | writes).values()), old), outputs

    start: PyTree = going, list(state.values()), carry.arrays
    with jax.disable_jit(False):
        going, final, arrays = jax.lax.while_loop(lambda loop: loop[0], one_pass, start)
    commit(dict(zip(carried, chosen_by(going, final), strict=True)))
    return carry.final(arrays)


@api_boundary
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, C], C],
    init_val: C,
    *,
    unroll: int | bool | None = None,
) -> C:
    """As `jax.lax.fori_loop`: a `scan` if the bounds are concrete, else a `while_loop`.

    Args:
        lower: The first index.
        upper: One more than the last index.
        body_fun: Is given the index and the carry, and returns the next carry.
        init_val: The first carry.
        unroll: How many steps to compile together, if the bounds are concrete.

    Returns:
        The last carry.

    Raises:
        ShapeError: If the body changes the shape of a variable.
        TraceError: If the body adds a variable to a module, as a lazy layer's first call does.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> sv.fori_loop(0, 4, lambda i, _: total.update(total + i), None)
        >>> print(total.value)
        6.0
    """
    require_callable(body_fun, "fori_loop")
    lower, upper = unwrap(lower), unwrap(upper)
    if isinstance(lower, _jax.Tracer) or isinstance(upper, _jax.Tracer):
        if unroll not in (None, False, 1):
            raise ValueError("unroll needs bounds that are known while tracing.")
        lower = jnp.asarray(lower, jnp.result_type(lower, upper))
        _, _, result = _while((body_fun,), "fori_loop", (lower, upper, init_val))
        return result
    length = _jax.at_least_zero(as_length(upper) - as_length(lower))
    options = ScanOptions(_with_counter, length, unroll=unroll or 1)
    (_, result), _, _ = cached_scan((body_fun,), options, (lower, init_val), None, {})
    return result
