"""Reading and writing cells through whatever frames are open."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from statevar import _jax
from statevar._util.user_code import warn
from statevar.cells.cell import Binding, Cell, Holder, Stored, buffer_lock, store_together
from statevar.cells.convert import Placeholder, checked, to_array
from statevar.cells.frames import Frame, binding_of, current_frame, innermost, peek
from statevar.cells.placing import fetched, is_offloaded, placed
from statevar.errors import StaleReadWarning, TraceError


def read_held(cell: Cell) -> Stored:
    """The current array, or the `Placeholder` that stands for it."""
    if cell.home is None and innermost.get() is None and _jax.current_trace() is _jax.EAGER:
        return cell.shared()
    binding = binding_of(cell, writing=False)
    if binding.stale:
        warn(
            f"The value of {cell} was not assigned into this stack, so JAX will freeze it into "
            "compiled code. Pass it in as an argument and call stack.assign() first.",
            StaleReadWarning,
        )
    return binding.shared()


def read_stored(cell: Cell) -> jax.Array:
    """The current array, in whichever memory it is."""
    value = read_held(cell)
    return value.array(cell) if isinstance(value, Placeholder) else value


def read(cell: Cell) -> jax.Array:
    """The current array, ready to compute with."""
    return fetched(read_stored(cell))


def read_together(cells: Sequence[Cell], reader: Callable[[Cell], Stored] = read) -> list[Stored]:
    """The arrays of one variable, with no step of another thread between them."""
    with buffer_lock:
        return [reader(cell) for cell in cells]


def look(cell: Cell) -> jax.Array:
    """`read_stored`, for a caller that holds `buffer_lock` until it has done with the array."""
    is_direct = isinstance(cell.value, Holder) and current_frame() is None and cell.home is None
    value = cell.value.look(cell) if is_direct else read_held(cell)
    return value.array(cell) if isinstance(value, Placeholder) else value


def typed(cell: Cell) -> Binding:
    """The binding with the cell's current shape, dtype and layout."""
    binding = peek(cell, current_frame())
    if binding.aval is None:
        binding.value.array(cell)  # raises, saying what the variable holds instead
    return binding


def type_of(cell: Cell) -> _jax.Aval:
    return typed(cell).aval


def _prepared(cell: Cell, value: object, check: bool, subject: object) -> tuple[Binding, Stored]:
    """Where a write goes and the array that it stores. All that can fail happens here."""
    binding = binding_of(cell, writing=True)
    aval, layout = binding.aval, binding.layout
    if binding is cell and cell.home is None and isinstance(value, _jax.Tracer):
        raise TraceError(
            f"The value assigned to {cell} escaped from a finished trace. "
            "Return it from the transformed function and assign the result."
        )
    if check and aval is not None:
        _warn_of_other_memory(cell, value, layout.sharding)
        value = checked(value, aval.shape, aval.dtype, layout.batch_axis, subject)
    elif check or not isinstance(value, Placeholder):
        value = to_array(value, subject)
    binding.check_write(cell, value)
    _jax.forget_values()
    if isinstance(value, Placeholder):
        return binding, value
    return binding, placed(value, layout.sharding, layout.order)


def _warn_of_other_memory(cell: Cell, value: Any, sharding: Sharding | None) -> None:
    """Every computation gives an array on its devices, so only one on the host was put there."""
    if sharding is None or cell.state.has_warned_of_memory or not _jax.is_committed(value):
        return
    given, own = value.sharding.memory_kind, sharding.memory_kind
    if is_offloaded(value.sharding) and given != own:
        cell.state.has_warned_of_memory = True
        warn(
            f"The array assigned to {cell} is in {given} memory, but a variable keeps its place, "
            f"which is {own} memory. To move it, call sv.shard(..., memory_kind={given!r})."
        )


def write(cell: Cell, value: object) -> None:
    binding, value = _prepared(cell, value, True, cell)
    if cell.before_assignment is not None:
        cell.before_assignment(value)
    binding.store(value)


def write_all(
    cells: Iterable[Cell],
    values: Iterable[object],
    *,
    check: bool = True,
    subjects: Iterable[object] | None = None,
) -> None:
    """Write every value or none. `subjects` name the cells in errors."""
    cells = list(cells)
    rows = zip(cells, values, cells if subjects is None else subjects, strict=True)
    pending = dict(_prepared(cell, value, check, subject) for cell, value, subject in rows)
    own: dict[Cell, Stored] = {}
    for binding, value in pending.items():
        if isinstance(binding, Cell):
            own[binding] = value
        else:
            binding.store(value)
    if own:
        store_together(own)


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """Keep the writes of the block only if it does not raise."""
    with Frame() as draft:
        yield
        writes = draft.writes()
    write_all(writes, writes.values(), check=False)
