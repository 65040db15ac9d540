"""Staging a loop's body so that what it carries has the same type going in and coming out."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from statevar import _jax
from statevar._util.trees import PyTree, is_stateful
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Binding, Cell
from statevar.cells.convert import type_name
from statevar.engine.arguments import Split
from statevar.engine.capture import Staged, StagingFrame, stage, with_type_of
from statevar.engine.nnx_graphs import NnxStructure, cannot_keep
from statevar.engine.recordings import Recording
from statevar.errors import ShapeError, TraceError
from statevar.graph.callables import Function
from statevar.state.arraylike import unwrap
from statevar.state.variable import Variable


class LoopFrame(StagingFrame):
    """The frame of one step, in which a stack of layers from `xs` is one of its rows."""

    def __init__(self, sliced: Sequence[Cell], widened: dict[Cell, _jax.Aval]) -> None:
        super().__init__()
        self.sliced, self.widened = set(sliced), widened

    def slot_binding(self, cell: Cell, outer: Binding) -> Binding:
        aval, layout = self.widened.get(cell, outer.aval), outer.layout
        if cell in self.sliced:
            aval, layout = _jax.row_aval(aval), layout.without_axis(0)
        return Binding(self.new_slot(cell, aval), aval, layout)

    def peek(self, cell: Cell) -> Binding | None:
        return self.bind(cell, writing=False) if cell in self.sliced else super().peek(cell)


class Carry:
    """The user's carry, whose modules and variables stay where they are, by reference."""

    def __init__(self, initial: PyTree, sliced: Sequence[Cell] = ()) -> None:
        self.split = Split(initial, apart=True).check("loop carry")
        self.arrays = self.split.arrays
        self._sliced = sliced
        #: The carry as the body returns it, which may have its dicts in another order.
        self._returned = self.split.structure
        #: Variables that come to differ between devices in the loop, or leave the host for it.
        self._widened: dict[Cell, _jax.Aval] = {}

    def step(self, arrays: Sequence[jax.Array], body: Function) -> tuple[list[jax.Array], PyTree]:
        """Call `body`, from the carry to `(carry, y)`. Gives the new carry's arrays, and `y`."""
        given, copies = self.split.lend(arrays)
        returned, y = body(given)
        if copies is not None:
            copies.refuse_writes_to_repeated()
        split = Split(returned, copies, apart=True)
        leaves = split.leaves
        if not split.has_structure_of(self.split):
            raise TypeError(
                "The loop's body must return a carry of the structure it got, "
                f"{self.split.describe()}, but returned {split.describe()}."
            )
        for old, new in zip(self.split.leaves, leaves, strict=True):
            if new is not old and (is_stateful(old) or is_stateful(new)):
                what = new if is_stateful(new) else old
                subject = what._subject if isinstance(what, Variable) else what
                raise TraceError(
                    f"The loop's carry has {subject} on "
                    "only one side of the body. Modules and variables are carried by reference, "
                    "so return the same object; to carry a variable's value, use its .value."
                )
        self._returned = split.structure
        return [leaves[place] for place in self.split.places], y

    def final(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The carry after the last step. An NNX object that stayed in its place is the original."""
        first, returned = self.split.structure, self._returned
        if not isinstance(first, NnxStructure) or not isinstance(returned, NnxStructure):
            return self._as_returned().join(arrays)
        returned.keep_originals_of([first.as_its_own_result()])
        return returned.unflatten(self.split.leaves_with(arrays), self.split.nnx_objects)

    def _as_returned(self) -> Split:
        split = copy.copy(self.split)
        split.structure = self._returned
        return split

    def _frame(self) -> LoopFrame:
        return LoopFrame(self._sliced, self._widened)

    def stage(self, body: Function, others: Sequence[object]) -> tuple[Staged, list[object]]:
        """Stage `body(*carry arrays, *others)`, whose outputs start with the new carry arrays."""
        while True:
            staged, outer = stage(body, [*self.arrays, *others], self._frame())
            if not self._widen(staged, staged.out_avals):
                self._warn_if_order_matters(staged, body, others)
                return staged, outer

    def _warn_if_order_matters(
        self, staged: Staged, body: Function, others: Sequence[object]
    ) -> None:
        """Every step runs the first one's trace, though in Python the later ones get another order.

        A sorted order is what `jax.tree.map` leaves behind, and no choice of the user's.
        """
        first, returned = self.split, self._returned
        if returned.key_orders == first.structure.key_orders or returned.is_sorted():
            return
        self.split = self._as_returned()
        try:
            second, _ = stage(body, [*self.arrays, *others], self._frame())
        finally:
            self.split, self._returned = first, returned
        if _computation(second) != _computation(staged):
            warn(
                "The loop's body returns a dict of its carry with the keys in another order, and "
                "depends on that order. Every step will see the first order. Return the keys in "
                "the order in which they came."
            )

    def stage_condition(self, test: Function) -> tuple[Staged, list[object]]:
        """Stage `test(carry)`."""

        def condition(*arrays: jax.Array) -> object:
            given, copies = self.split.lend(arrays)
            going, where = unwrap(test(given)), "the condition of a loop"
            if copies is not None and (written := copies.written(where)):
                raise cannot_keep(f"a write to {copies.name_of_leaf(min(written))}", where)
            return going

        staged, outer = stage(condition, self.arrays, self._frame())
        if [(aval.shape, aval.dtype) for aval in staged.out_avals] != [((), bool)]:
            got = ", ".join(map(type_name, staged.out_avals))
            raise TypeError(f"A loop's condition must return one boolean, but got ({got}).")
        self._widen(staged, [])
        return staged, outer

    def _widen(self, staged: Staged, carried: Sequence[_jax.Aval]) -> bool:
        """Promote what the body promotes. The body must then be traced again, as in JAX."""
        arrays_widened = self._widen_arrays(carried)
        return self._widen_variables(staged) or arrays_widened

    def _widen_arrays(self, carried: Sequence[_jax.Aval]) -> bool:
        widened = False
        for i, (array, new) in enumerate(zip(self.arrays, carried, strict=False)):
            old = jax.typeof(array)
            if old.weak_type and old.dtype != new.dtype:  # as for a sum that starts from `0`
                with jax.numpy_dtype_promotion("standard"):
                    dtype = jnp.result_type(array, new.dtype)
                self.arrays[i], widened = jax.lax.convert_element_type(array, dtype), True
            elif not _jax.varying_axes(new) <= _jax.varying_axes(old):
                self.arrays[i], widened = with_type_of(array, new), True
        return widened

    def _widen_variables(self, staged: Staged) -> bool:
        widened = False
        for cell, new in zip(staged.writes, staged.write_avals, strict=True):
            if isinstance(cell, Recording):  # it is stacked, not carried
                continue
            old = self._widened.get(cell) or access.type_of(cell)
            old = _jax.row_aval(old) if cell in self._sliced else old
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise ShapeError(
                    f"The loop's body changes {cell} from {type_name(old)} to {type_name(new)}, "
                    "but a compiled loop needs fixed shapes. Resize it before the loop."
                )
            # A variable from the host is fetched once, and stays on its devices for all steps.
            is_wider = not _jax.varying_axes(new) <= _jax.varying_axes(old)
            is_wider |= cell.is_offloaded and old.memory_space != new.memory_space
            if cell not in self._sliced and is_wider:
                self._widened[cell] = jax.typeof(with_type_of(self.first_value(cell), new))
                widened = True
        return widened

    def first_value(self, cell: Cell) -> jax.Array:
        """What the loop starts with for a variable that it carries."""
        value = access.read_stored(cell)
        return with_type_of(value, self._widened[cell]) if cell in self._widened else value


def _computation(staged: Staged) -> object:
    return _jax.Fingerprint(staged.jaxpr).key, staged.reads, staged.writes


def like(new: Sequence[jax.Array], old: Sequence[jax.Array]) -> list[jax.Array]:
    """A body's results with the sharding types of its inputs."""
    return [with_type_of(value, jax.typeof(was)) for value, was in zip(new, old, strict=True)]
