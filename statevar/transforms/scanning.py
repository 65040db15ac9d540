"""Running a loop of known length: staged as one `lax.scan`, or step by step in Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from statevar.engine.capture import commit, read_all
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
from statevar.engine.recordings import Recording
from statevar.errors import ShapeError
from statevar.graph.callables import Function, function_name
from statevar.graph.paths import Target
from statevar.state.variable import Variable
from statevar.transforms.history import Record, Recorder, recorded, thinned
from statevar.transforms.jit import compiled_by_function
from statevar.transforms.progress import scan_with_bar

Arrays = list[jax.Array]


class ScanOptions(NamedTuple):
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


def recording_scan(
    f: Function, options: ScanOptions, init: PyTree, xs: PyTree, record: Target | None
) -> PyTree:
    variables, functions = recorded(record, options.every)
    options = options._replace(monitors=tuple(functions))
    return cached_scan((*functions.values(), f), options, init, xs, variables)


@compiled_by_function
def cached_scan(
    functions: Sequence[Function],
    options: ScanOptions,
    init: PyTree,
    xs: PyTree,
    record: dict[str, Variable],
) -> PyTree:
    (*monitors, f), inputs = functions, Split(xs, apart=True).check("loop input")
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
    options: ScanOptions,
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


def as_length(given: Any) -> Any:
    """Under `jax.export`, a length may be a symbol."""
    return given if jax.export.is_symbolic_dim(given) else operator.index(given)


def _length(given: int | None, inputs: Split, sliced: list[Cell]) -> int:
    lengths: list[tuple[object, int]] = [] if given is None else [("length", as_length(given))]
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
    options: ScanOptions,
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
