"""Running an executable on the variables' own buffers, outside any frame or trace."""

from __future__ import annotations

import collections
import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from statevar.core.cell import Cell, Holder, buffer_lock, epochs
from statevar.core.convert import Placeholder
from statevar.transforms.buffers import KeyData, Owned, plain_array
from statevar.transforms.capture import Staged, commit
from statevar.transforms.executable import (
    Signature,
    permission,
    shared_executable,
)
from statevar.transforms.fingerprint import Fingerprint
from statevar.transforms.links import link_ports, raw_array

_exhaust = collections.deque[Any](maxlen=0).extend


class Program:
    """One staged function, bound to the variables that it reads and writes."""

    def __init__(
        self, staged: Staged, fingerprint: Fingerprint, config: object, name: str, **signature: Any
    ) -> None:
        self._has_callbacks = fingerprint.has_callbacks
        self._links = link_ports(staged, may_tune=not self._has_callbacks)
        self._donates = any(port.form == "owned" for port, _, _ in self._links)
        constants = {i: c for i, c in enumerate(staged.closure) if not isinstance(c, Cell)}
        self._constants = [_on_device(constant) for constant in constants.values()]
        self.executable = shared_executable(
            staged.jaxpr,
            Signature(tuple(port for port, _, _ in self._links), tuple(constants), **signature),
            name,
            fingerprint.key and (fingerprint.key, config),
        )
        #: Whether a run is known to leave every variable's type and sharding as they were.
        self._settled = False
        #: Whether an interrupt before the results are stored would leave nothing amiss.
        self._is_harmless = False
        self._bound_at: int | None = None
        #: The cell, if the program does nothing but update one. Overhead counts most there.
        self._lone: Cell | None = None
        # Arrays are fetched from and stored to `getattr(holder, name)`.
        self._sources: tuple[list[Any], list[str]] = [], []
        self._sinks: tuple[list[Any], list[str]] = [], []

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._is_harmless:
            with buffer_lock:
                if self._bound_at != epochs.holders:
                    self._bind()
                lone = self._lone
                if lone is not None:
                    step = self.executable
                    results = step(lone.value, *arguments) if arguments else step(lone.value)
                    lone.value = results[0]
                    return results[1:]
                results = self.executable(*map(getattr, *self._sources), *arguments)
                # Python handles signals between bytecodes, so never among these stores.
                _exhaust(map(setattr, *self._sinks, results))
                return results[len(self._sinks[0]) :]
        if self._has_callbacks:
            return self._run_with_callbacks(arguments)
        with _interrupts_deferred(), buffer_lock:
            try:
                if self._donates and (jax.debug_nans.value or jax.debug_infs.value):
                    return self._run_on_copies(arguments)
                results = self._dispatch(arguments)
            except Exception:
                self._mark_lost()
                raise
            if not self._settled:
                self._settled = self._adopt_types()
                self._is_harmless = self._settled and not self._donates
            return results

    def run_first(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Run, letting JAX trace. The caller has checked that JAX's configuration is ours."""
        self._settled = self._is_harmless = False
        with _tracing_permitted():
            return self.run(arguments)

    def lower(self, arguments: Sequence[Any]) -> Any:
        with _tracing_permitted():
            return self.executable.lower(*self._constants, *self._input_types(), *arguments)

    def _dispatch(self, arguments: Sequence[Any]) -> list[Any]:
        if self._bound_at != epochs.holders:
            self._bind()
        inputs = [*map(getattr, *self._sources), *arguments]
        results = chain.from_iterable(starmap(self.executable, (inputs,)))
        # One C call runs the step and stores its results, so that a signal handler which saves a
        # checkpoint cannot come between them and meet donated arrays.
        _exhaust(map(setattr, *self._sinks, results))
        return [*results]

    def _bind(self) -> None:
        """Put each value in the form that its port needs."""
        # Written ports come first, so a later port that only reads finds its cell's final form.
        places = [(link.port, link.place()) for link in self._links]
        sources = [(SimpleNamespace(array=constant), "array") for constant in self._constants]
        sources += [place for port, place in places if port.inputs]
        sinks = [place for port, place in places if port.outputs]
        is_lone = len(sinks) == 1 and sources == sinks and sinks[0][1] == "value"
        self._lone = sinks[0][0] if is_lone else None
        self._sources = [holder for holder, _ in sources], [name for _, name in sources]
        self._sinks = [holder for holder, _ in sinks], [name for _, name in sinks]
        # A written cell that had no value is about to change its form without a new epoch.
        is_stable = not any(isinstance(getattr(*sink, None), Holder) for sink in sinks)
        self._bound_at = epochs.holders if is_stable else None

    def _adopt_types(self) -> bool:
        before = epochs.structure
        for port, cells, _ in self._links:
            if port.outputs and port.form != "pack":
                value = cells[0].value
                cells[0].adopt_type(value.array if isinstance(value, Owned) else cells[0].shared())
            elif port.outputs and cells[0].value.pack.array.aval.sharding.mesh.size > 1:
                for cell in cells:  # sharded arguments have spread the pack over a mesh
                    cell.store(cell.shared())
        return epochs.structure == before

    def _run_with_callbacks(self, arguments: Sequence[Any]) -> list[Any]:
        """Callbacks may read variables, so no lock is held and nothing is stored until the end."""
        inputs = [raw_array(port, cells[0]) for port, cells, _ in self._links if port.inputs]
        results = jax.block_until_ready(self.executable(*self._constants, *inputs, *arguments))
        jax.effects_barrier()
        written = [(port, cells[0]) for port, cells, _ in self._links if port.outputs]
        commit(
            {
                cell: KeyData(array, port.dtype).share(cell) if port.form == "key" else array
                for (port, cell), array in zip(written, results, strict=False)
            }
        )
        return list(results[len(written) :])

    def _run_on_copies(self, arguments: Sequence[Any]) -> list[Any]:
        """JAX's NaN checks raise after the step has run, when donated inputs are already gone."""
        before = {
            cells[0]: plain_array(cells[0]) for p, cells, _ in self._links if p.form == "owned"
        }
        try:
            return self._dispatch(arguments)
        except Exception:
            commit(before)
            raise

    def _mark_lost(self) -> None:
        for _, (cell, *_), _ in self._links:
            if isinstance(cell.value, Owned) and cell.value.array.is_deleted():
                like = jax.ShapeDtypeStruct(cell.aval.shape, cell.aval.dtype)
                cell.replace(
                    Placeholder(like, "it was donated to a step that failed on the device")
                )

    def _input_types(self) -> Iterator[Any]:
        for port, (cell, *others), _ in self._links:
            if port.inputs:
                shape = (1 + len(others), *cell.aval.shape) if others else cell.aval.shape
                like = jax.ShapeDtypeStruct(shape, port.dtype)
                like = jax.eval_shape(jax.random.key_data, like) if port.form == "key" else like
                yield jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=port.sharding)


def _on_device(constant: Any) -> Any:
    """Constants are passed as arguments, so that they are no part of the executable."""
    if isinstance(constant, np.ndarray):
        return jax.device_put(np.array(constant))
    is_pinned = isinstance(constant, jax.Array) and constant.committed and jax.device_count() > 1
    if is_pinned and constant.sharding.num_devices == 1 and isinstance(constant.dtype, np.dtype):
        return jax.device_put(np.asarray(constant))  # it must be free to follow the variables
    return constant


@contextlib.contextmanager
def _tracing_permitted() -> Iterator[None]:
    before, permission.to_trace = permission.to_trace, True
    try:
        yield
    finally:
        permission.to_trace = before


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold back Ctrl-C, because JAX may run Python between donating inputs and returning."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *details: received.append(details))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
