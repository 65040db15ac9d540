"""Compiled loops. Only the variables that a body writes are carried."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.trees import PyTree, is_stateful, map_leaves
from statevar.cells import access
from statevar.cells.access import all_or_nothing
from statevar.cells.cell import Binding, Cell
from statevar.cells.frames import Frame
from statevar.cells.watch_state import next_serial
from statevar.engine.arguments import Split
from statevar.engine.blueprint import take_apart
from statevar.engine.capture import chosen_by, commit, read_all
from statevar.engine.carry import Carry, like
from statevar.engine.changes import change_modes, refuse_mode_changes
from statevar.engine.lanes import (
    checked_axes,
    common_length,
    refuse_loose_arrays,
    splittable_variables,
    splitting,
    values_of_outer,
    warn_of_unstacked_modules,
)
from statevar.engine.nnx_graphs import Copies
from statevar.engine.recordings import Recording, refuse_recordings
from statevar.errors import ShapeError
from statevar.graph.callables import Function, function_name
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap
from statevar.state.variable import Variable
from statevar.transforms.history import Record, Recorder, recorded, thinned
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.progress import scan_with_bar
from statevar.transforms.wrapper import api_boundary, require_callable

C = TypeVar("C")
Arrays = list[jax.Array]


class _ScanOptions(NamedTuple):
    #: Calls the user's function as a scan's body. A closure would be a new cache key at each call.
    call_body: Callable[[Function, PyTree, PyTree], tuple[PyTree, PyTree]]
    length: int | None
    reverse: bool = False
    unroll: int | bool = 1
    remat: bool = False
    progress_bar: bool = False
    every: int = 1
    #: The names of the functions in `record`.
    monitors: tuple[str, ...] = ()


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
    options = _ScanOptions(_with_carry, length, reverse, unroll, remat, progress_bar, every)
    carry, ys, history = _recording_scan(f, options, init, xs, record)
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
    options = _ScanOptions(_without_carry, length, reverse, unroll, remat, progress_bar, every)
    _, ys, history = _recording_scan(f, options, None, xs, record)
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


def _recording_scan(
    f: Function, options: _ScanOptions, init: PyTree, xs: PyTree, record: Target | None
) -> PyTree:
    variables, functions = recorded(record, options.every)
    options = options._replace(monitors=tuple(functions))
    return _scan((f, *functions.values()), options, init, xs, variables)


@compiled_by_function
def _scan(
    functions: Sequence[Function],
    options: _ScanOptions,
    init: PyTree,
    xs: PyTree,
    record: dict[str, Variable],
) -> PyTree:
    (f, *monitors), inputs = functions, Split(xs, apart=True).check("loop input")
    by_name = dict(zip(options.monitors, monitors, strict=True))
    recorder = Recorder(Record(record, by_name), options.every)
    stacks = splittable_variables([leaf for leaf in inputs.leaves if is_stateful(leaf)])
    with splitting({variable: checked_axes(variable, 0) for variable in stacks}) as cell_axes:
        sliced = list(cell_axes)
        length = _length(options.length, inputs, sliced)
        run = _scan_in_python if _jax.jit_is_disabled() and length != 0 else _staged_scan
        return run(f, options, init, inputs, sliced, length, recorder)


def _staged_scan(
    f: Function,
    options: _ScanOptions,
    init: PyTree,
    inputs: Split,
    sliced: list[Cell],
    length: int,
    recorder: Recorder,
) -> tuple[PyTree, PyTree, PyTree]:
    started = next_serial()
    has_steps = length != 0  # a symbol has no truth value
    carry = Carry(init, sliced)
    count = len(carry.arrays)

    def step(*arrays: jax.Array) -> tuple[Arrays, PyTree, PyTree]:
        since = next_serial()
        x, copies = inputs.lend(arrays[count:])
        new, y = carry.step(arrays[:count], lambda old: options.call_body(f, old, x))
        return new, _with_writes(values_of_outer(y, since), copies), recorder.row()

    step.__name__ = function_name(f)
    staged, outer = carry.stage(step, [_jax.row_aval(jax.typeof(x)) for x in inputs.arrays])
    refuse_loose_arrays(staged.blueprint.loose.values())
    read_first = [change for change in staged.mode_changes if change.was_read]
    refuse_mode_changes(read_first, "a loop that reads it first, so that its steps would differ")
    # A variable from `xs` goes in and out row by row. Any other that is written is carried, and
    # the rest are constants of the loop.
    is_sliced = set(sliced).__contains__
    recordings = [cell for cell in staged.writes if isinstance(cell, Recording)]
    read_by_row = list(filter(is_sliced, staged.reads))
    written_by_row = [*filter(is_sliced, staged.writes), *recordings]
    carried = [cell for cell in staged.writes if not is_sliced(cell) and cell not in recordings]
    for recording in recordings:
        recording.stack_steps(started, options.reverse)
    # The arrays of the history are the last that a step gives.
    end = len(staged.out_avals) - recorder.width
    warn_of_unstacked_modules(outer, carried)
    values = read_all(staged.reads)

    def body(old: tuple[Arrays, Arrays], x: tuple[Arrays, Arrays]) -> PyTree:
        (state, carry_arrays), (rows, x_arrays) = old, x
        current = dict(zip((*carried, *read_by_row), (*state, *rows), strict=True))
        writes, outputs = staged(values | current, [*carry_arrays, *x_arrays])
        new_state = like([writes[cell] for cell in carried], state)
        new_rows = [writes[cell] for cell in written_by_row]
        new_carry = new_state, like(outputs[:count], carry_arrays)
        return new_carry, ((new_rows, outputs[count:end]), outputs[end:])

    loop: Function = scan_with_bar if options.progress_bar else jax.lax.scan
    loop = _scan_of_symbolic_length if jax.export.is_symbolic_dim(length) else loop
    if options.every > 1:
        loop = functools.partial(thinned, loop, options.every, staged.out_avals[end:])
    with jax.disable_jit(False):  # JAX's own Python loop cannot give the results of no steps
        (state, arrays), ((stacked, ys), history) = loop(
            jax.checkpoint(body, prevent_cse=False) if options.remat else body,
            ([carry.first_value(cell) for cell in carried], carry.arrays),
            ([values[cell] for cell in read_by_row], inputs.arrays),
            length=length,
            reverse=options.reverse,
            unroll=options.unroll,
        )
    commit(dict(zip((*carried, *written_by_row), (*state, *stacked), strict=True)))
    change_modes(staged.mode_changes if has_steps else [])
    axes = [None] * count + [0] * (len(ys) + len(history))
    _, (ys, written), history = staged.blueprint.build([*arrays, *ys, *history], axes)
    inputs.write_back(written)
    return (carry.final(arrays) if has_steps else carry.split.join(arrays)), ys, history


def _with_writes(y: PyTree, copies: Copies | None) -> tuple[PyTree, dict[int, jax.Array]]:
    """What a step wrote to its row of an unwrapped NNX stack is stacked again, as its result is."""
    return y, {} if copies is None else copies.written("a loop over a stack", but=y)


def _scan_of_symbolic_length(
    body: Function, init: PyTree, xs: PyTree, *, length: Any, **options: Any
) -> PyTree:
    """`lax.scan` takes such a length only as that of an array."""
    steps = jnp.arange(length), xs
    return jax.lax.scan(lambda carry, step: body(carry, step[1]), init, steps, **options)


def _as_length(given: Any) -> Any:
    """Under `jax.export`, a length may be a symbol."""
    return given if jax.export.is_symbolic_dim(given) else operator.index(given)


def _length(given: int | None, inputs: Split, sliced: list[Cell]) -> int:
    lengths: list[tuple[object, int]] = [] if given is None else [("length", _as_length(given))]
    lengths += [(cell, access.type_of(cell).shape[0]) for cell in sliced]
    for array in inputs.arrays:
        if not np.ndim(array):
            raise ShapeError(
                "xs has a scalar, which cannot be looped over. Pass arrays. For n steps, leave "
                "out xs and pass length=n."
            )
        lengths.append(("an array in xs", np.shape(array)[0]))
    return common_length(lengths, "scan", inputs.leaves)


def _scan_in_python(
    f: Function,
    options: _ScanOptions,
    carry: PyTree,
    inputs: Split,
    sliced: list[Cell],
    length: int,
    recorder: Recorder,
) -> tuple[PyTree, PyTree, PyTree]:
    """Under `jax.disable_jit()` the body runs at each step, on concrete values."""
    outputs: list[Arrays] = [[]] * length
    with all_or_nothing():
        for i in reversed(range(length)) if options.reverse else range(length):
            stacks = {cell: access.read(cell) for cell in sliced}
            with Frame() as frame:
                for cell, stack in stacks.items():
                    layout = access.typed(cell).layout.without_axis(0)
                    frame.bindings[cell] = Binding(stack[i], jax.typeof(stack[i]), layout)
                x, copies = inputs.lend([jnp.asarray(array)[i] for array in inputs.arrays])
                carry, y = options.call_body(f, carry, x)
                y = _with_writes(values_of_outer(y, frame.opened), copies), recorder.row()
                outputs[i], blueprint, _outer = take_apart(y, frame.opened)
                writes = frame.writes()
            for cell in stacks.keys() & writes.keys():
                writes[cell] = stacks[cell].at[i].set(writes[cell])
            commit(writes)
    ys = [jnp.stack(column) for column in zip(*outputs, strict=True)]
    (ys, written), history = blueprint.build(ys, [0] * len(ys))
    inputs.write_back(written)
    first = length % options.every if options.reverse else options.every - 1
    return carry, ys, map_leaves(lambda steps: steps[first :: options.every], history)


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
    length = _jax.at_least_zero(_as_length(upper) - _as_length(lower))
    options = _ScanOptions(_with_counter, length, unroll=unroll or 1)
    (_, result), _, _ = _scan((body_fun,), options, (lower, init_val), None, {})
    return result
