"""Running an executable on the variables' own buffers, outside any frame or trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from types import SimpleNamespace

import jax
import numpy as np

from statevar import _jax
from statevar._jax import jaxprs
from statevar._util.dtypes import key_data_shape, plain_numbers
from statevar._util.signals import Uninterrupted, calls_python, exhaust, exhaust_at_once
from statevar.cells.cell import Cell, Holder, buffer_lock
from statevar.cells.convert import Placeholder
from statevar.cells.placing import axis_order, destination
from statevar.cells.watch_state import epochs
from statevar.engine.capture import Staged, commit
from statevar.runtime.buffers import KeyData, Owned, Pack, loans, plain_array, take_back
from statevar.runtime.callbacks import watching_callbacks
from statevar.runtime.connections import Address, connect
from statevar.runtime.executable import (
    Signature,
    retrace_allowed,
    shared_executable,
)
from statevar.runtime.jit_options import JitOptions
from statevar.runtime.ports import Carrier

#: The holders whose arrays are fetched and stored with no Python code.
_NO_PROPERTY = frozenset({Cell, KeyData, Owned, Pack, SimpleNamespace})


class Program:
    """One staged function, bound to the variables that it reads and writes."""

    def __init__(
        self,
        staged: Staged,
        fingerprint: _jax.Fingerprint,
        config: object,
        name: str,
        options: JitOptions,
        *,
        resizes: bool,
    ) -> None:
        """`resizes` says that a variable may have any batch size before a run replaces it."""
        self._resizes = resizes
        self._has_callbacks = fingerprint.has_callbacks
        self._reads, self._writes = staged.reads, staged.writes
        connections = connect(staged, may_tune=not self._has_callbacks)
        self._connections = connections
        self._read = [connection for connection in connections if connection.port.inputs]
        self._written = [connection for connection in connections if connection.port.outputs]
        self._donated = [cells[0] for port, cells, _ in connections if port.is_donated]
        constants = {i: item for i, item in enumerate(staged.closure) if not isinstance(item, Cell)}
        self._constants = [_on_device(constant) for constant in constants.values()]
        signature = Signature(tuple(port for port, _, _ in connections), tuple(constants), options)
        key = None if fingerprint.key is None else (fingerprint.key, config)
        self._shared = shared_executable(staged.jaxpr, signature, name, key)
        self.executable, self._made_from = self._shared.executable, (staged.jaxpr, signature, name)

        #: The placements of arguments for which a run is known to compile nothing, and to leave
        #: every variable's type and sharding as they were.
        self._settled: list[object] = []
        #: Those for which it has been seen whether JAX runs the executable without any Python.
        self._probed: list[object] = []
        self._stays_in_c = True
        self._is_compiled = False
        #: The epoch of the holders for which the addresses below were worked out.
        self._prepared_at: int | None = None
        #: The holders and the names of the addresses, apart, as `map(getattr, ...)` takes them.
        self._sources = self._sinks = _columns([])
        self._are_plain_fields = False
        self._owned: list[Owned] = []
        #: The latest loan at a time when none of those was lent.
        self._loan_seen = -1

    def run(self, arguments: Sequence[object]) -> Sequence[jax.Array]:
        """Update the variables, and give the function's output arrays.

        Raises:
            StaleConfig: If JAX wants to trace again. Nothing has changed then.
        """
        if self._has_callbacks:
            return self._run_with_callbacks(arguments)
        placement = _jax.placement(arguments) if arguments else None
        if placement not in self._settled:
            return self._run_and_settle(arguments, placement)
        if not self._resizes:
            with buffer_lock:
                is_prepared = self._prepared_at == epochs.holders
                if is_prepared and not self._donated:
                    # `_dispatch`, spelled out. The old values stay valid until all are replaced
                    # at once, so a signal handler may come at any time.
                    results = iter(self.executable(*map(getattr, *self._sources), *arguments))
                    exhaust(map(setattr, *self._sinks, results))
                    return [*results]
                is_all_in_c = self._stays_in_c and self._are_plain_fields
                if is_prepared and is_all_in_c and placement in self._probed:
                    outputs = self._donate_at_once(arguments)
                    if outputs is not None:
                        return outputs
        return self._run_uninterrupted(arguments, placement)

    def _donate_at_once(self, arguments: Sequence[object]) -> list[jax.Array] | None:
        """Fetch, run and store in one call of C code, where no signal handler can come between.

        A handler would find arrays that are donated and not yet replaced. To make handlers wait
        instead takes as long as a small step does. Returns None if nothing was done.
        """
        if jax.debug_nans.value or jax.debug_infs.value:
            return None
        were_copies = loans.are_copies  # a handler may itself run a step
        try:
            # JAX may still run Python before it donates, as to compare an argument's sharding.
            loans.are_copies = True
            if self._loan_seen != loans.latest:
                return None
            inputs = chain(map(getattr, *self._sources), arguments)
            results = chain.from_iterable(starmap(self.executable, [inputs]))
            exhaust_at_once(map(setattr, *self._sinks, results))
        except BaseException:
            self._mark_lost()
            raise
        finally:
            loans.are_copies = were_copies
        return [*results]

    def _run_uninterrupted(self, arguments: Sequence[object], placement: object) -> list[jax.Array]:
        with Uninterrupted(), buffer_lock:
            outputs = self._dispatch_or_recover(arguments, placement)
            if self._resizes:
                self._adopt_types()
            return outputs

    def run_first(self, arguments: Sequence[object]) -> Sequence[jax.Array]:
        """Run, letting JAX trace. The caller has checked that JAX's configuration is ours."""
        self._settled, self._probed = [], []
        with retrace_allowed():
            return self.run(arguments)

    def _run_and_settle(self, arguments: Sequence[object], placement: object) -> list[jax.Array]:
        """A run that may have to compile, and may move variables to other devices."""
        with Uninterrupted(), buffer_lock:
            self._prepare()
            before = self._source_types()
        if not self._is_compiled:
            # This fills JAX's caches without the lock, so the steps of other threads need not wait.
            self.executable.lower(*before, *arguments).compile()
        with Uninterrupted(), buffer_lock:
            outputs = self._dispatch_or_recover(arguments, placement)
            has_moved = self._source_types() != before
            if self._adopt_types() and not has_moved:
                self._settled.append(placement)
            else:
                self._settled = []
        return outputs

    def _source_types(self) -> list[jax.ShapeDtypeStruct]:
        return [_type_of(array) for array in map(getattr, *self._sources)]

    def run_with(self, compiled: jax.stages.Compiled) -> None:
        """Run what was compiled from `trace` in place of the jitted function."""
        self.executable = compiled  # type: ignore[assignment]
        self._settled, self._probed, self._is_compiled = [], [], True

    def trace(self, arguments: Sequence[object]) -> jax.stages.Traced:
        (executable, first), own = self._shared, self._made_from[0]
        if first is not own and jaxprs.name_scopes(first) != jaxprs.name_scopes(own):
            executable, _ = shared_executable(*self._made_from, None)  # to show this model's paths
        with retrace_allowed():
            return executable.trace(*self._constants, *self._input_types(), *arguments)

    def _dispatch_or_recover(
        self, arguments: Sequence[object], placement: object
    ) -> list[jax.Array]:
        try:
            if self._donated and (jax.debug_nans.value or jax.debug_infs.value):
                return self._run_on_copies(arguments)
            if self._donated and placement in self._settled and placement not in self._probed:
                return self._dispatch_and_probe(arguments, placement)
            return self._dispatch(arguments)
        except Exception:
            self._mark_lost()
            raise

    def _dispatch(self, arguments: Sequence[object]) -> list[jax.Array]:
        return self._store(self.executable(*self._fetch(), *arguments))

    def _dispatch_and_probe(
        self, arguments: Sequence[object], placement: object
    ) -> list[jax.Array]:
        results, has_called_python = calls_python(self.executable, *self._fetch(), *arguments)
        self._stays_in_c &= not has_called_python
        self._probed.append(placement)
        return self._store(results)

    def _fetch(self) -> Iterator[jax.Array]:
        if self._prepared_at != epochs.holders:
            self._prepare()
        if self._loan_seen != loans.latest:
            take_back(self._owned)
            self._loan_seen = loans.latest
        return map(getattr, *self._sources)

    def _store(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        remaining = iter(results)
        exhaust(map(setattr, *self._sinks, remaining))
        return [*remaining]

    def _prepare(self) -> None:
        """Put each value in the carrier that its port needs."""
        sources = [Address(SimpleNamespace(array=constant)) for constant in self._constants]
        sinks = []
        # Written ports come first, so a later port that only reads finds its cell's final holder.
        for connection in self._connections:
            address = connection.prepare()
            if connection.port.inputs:
                sources.append(address)
            if connection.port.outputs:
                sinks.append(address)
        self._sources, self._sinks = _columns(sources), _columns(sinks)
        cells = [holder for holder, _ in sinks if isinstance(holder, Cell)]
        self._owned = [holder for holder, _ in sinks if isinstance(holder, Owned)]
        self._loan_seen = -1
        self._are_plain_fields = all(type(holder) in _NO_PROPERTY for holder, _ in sources + sinks)
        # A written cell that had no value is about to lose its holder without a new epoch.
        is_lasting = not any(isinstance(cell.value, Holder) for cell in cells)
        self._prepared_at = epochs.holders if is_lasting else None

    def _adopt_types(self) -> bool:
        """Give the variables the types of their new values. Returns whether none has changed."""
        before = epochs.structure
        for port, cells, _ in self._written:
            value = cells[0].value
            if port.carrier is not Carrier.PACK:
                cells[0].adopt_type(value.look(cells[0]) if isinstance(value, Holder) else value)
            elif value.pack.array.aval.sharding.mesh.size > 1:
                for cell in cells:  # sharded arguments have spread the pack over a mesh
                    cell.store(cell.shared())
        return epochs.structure == before

    def _run_with_callbacks(self, arguments: Sequence[object]) -> list[jax.Array]:
        """Callbacks may read variables, so no lock is held and nothing is stored until the end."""
        inputs = [plain_numbers(plain_array(cell)) for _, (cell,), _ in self._read]
        with watching_callbacks(self._reads, self._writes):
            results = jax.block_until_ready(self.executable(*self._constants, *inputs, *arguments))
        writes = {}
        for (port, (cell,), _), array in zip(self._written, results, strict=False):
            is_key = port.carrier is Carrier.KEY_DATA
            writes[cell] = KeyData(array, port.dtype).share(cell) if is_key else array
        commit(writes)
        return list(results[len(writes) :])

    def _run_on_copies(self, arguments: Sequence[object]) -> list[jax.Array]:
        """JAX's NaN checks raise after the step has run, when donated inputs are already gone."""
        before = {cell: plain_array(cell) for cell in self._donated}  # a read, so they are copied
        try:
            return self._dispatch(arguments)
        except Exception:
            commit(before)
            raise

    def _mark_lost(self) -> None:
        for cell in self._donated:
            if isinstance(cell.value, Owned) and cell.value.array.is_deleted():
                like = jax.ShapeDtypeStruct(cell.aval.shape, cell.aval.dtype)
                reason = "it was donated to a step that failed on the device"
                cell.replace(Placeholder(like, reason))

    def _input_types(self) -> Iterator[jax.ShapeDtypeStruct]:
        for port, cells, _ in self._read:
            shape, dtype = cells[0].aval.shape, port.dtype
            if port.carrier is Carrier.PACK:
                shape = len(cells), *shape
            elif port.carrier is Carrier.KEY_DATA:
                shape, dtype = (*shape, *key_data_shape(dtype)), np.uint32
            yield jax.ShapeDtypeStruct(shape, dtype, sharding=port.sharding)


def _columns(addresses: list[Address]) -> tuple[list[object], list[str]]:
    return [holder for holder, _ in addresses], [name for _, name in addresses]


def _on_device(constant: object) -> object:
    """Constants are passed as arguments, so that they are no part of the executable."""
    if isinstance(constant, np.ndarray):
        return jax.device_put(np.array(constant))
    if isinstance(constant, jax.Array) and constant.committed and jax.device_count() > 1:
        is_on_one_device = constant.sharding.num_devices == 1
        if is_on_one_device and isinstance(constant.dtype, np.dtype):
            return jax.device_put(np.asarray(constant))  # it must be free to follow the variables
    return constant


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    """All that JAX compiles for. Another thread may donate the array itself in the meantime."""
    sharding = destination(array.sharding, axis_order(array)) if array.committed else None
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=sharding, weak_type=array.aval.weak_type
    )
