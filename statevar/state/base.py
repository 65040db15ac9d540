"""What every variable is made of: a form, and a cell for each array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import jax

from statevar import _jax
from statevar._util.attributes import OwnAttribute
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Cell, Layout, Stored
from statevar.cells.convert import Placeholder, checked
from statevar.cells.frames import current_frame, open_frames, peek
from statevar.cells.placing import fetched
from statevar.cells.watch_state import HasWatchState, VariableState
from statevar.state.arraylike import ArrayLike, unwrap
from statevar.state.constraints import at_once_if_known, unconstrained
from statevar.state.forms import ArrayType, Form, is_array_data
from statevar.state.unit_libraries import holds_quantity, introduce, usual_class


class _NoCell:
    """Makes the short cuts of `Variable.value` fail, with no check added to them."""

    value, home, fast_aval, is_offloaded = Placeholder(None), None, None, False


class VariableBase(ArrayLike, HasWatchState):
    """The private half of `Variable`. A view shares all of this with its origin.

    Attributes:
        _form: How the arrays make up the value.
        _cells: One for each array, in the order of the form's labels.
        _cell: The only cell of a plain variable, for the short cuts of `value` alone.
        _value_cells: For a constrained variable, where lanes and steps keep their part of the
            value if the raw arrays cannot be split for them. See `engine/lanes.py`.
        _ready: What `ready_to_trace` was given as.
    """

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_cell",
        "_cells",
        "_form",
        "_raw_view",
        "_ready",
        "_value_cells",
        "_watch_state",
    )

    __class__ = usual_class()

    _is_stream: ClassVar[bool] = False
    _form: Form
    _cells: tuple[Cell, ...]
    _cell: Any
    _value_cells: tuple[Cell, ...]
    _raw_view: Any
    _ready: bool | None
    _watch_state: VariableState

    def _start(
        self,
        form: Form,
        arrays: Sequence[Stored],
        layouts: Sequence[Layout],
        ready: bool | None,
        site: str | None,
    ) -> None:
        state = self._watch_state = VariableState(self, site)
        cells = []
        for array, layout, label in zip(arrays, layouts, form.labels, strict=True):
            cell = Cell(state, array, layout, label)
            cell.is_stream = self._is_stream
            cells.append(cell)
        self._form, self._cells, self._value_cells = form, tuple(cells), ()
        self._cell = cells[0] if form.is_plain else _NoCell
        if form.transform is not None:
            empty = Placeholder(None)
            self._value_cells = tuple(Cell(state, empty, Layout(), name) for name in form.labels)
        if form.structure is not None:
            _Field.define(["data"] if form.is_quantity else form.fields)
            if form.is_quantity:
                introduce(VariableBase, form.skeleton())
        self._set_ready(ready)

    @classmethod
    def _from_arrays(
        cls,
        form: Form,
        leaves: Iterable[Any],
        layouts: Sequence[Layout],
        ready: bool | None,
        site: str | None = None,
    ) -> Self:
        """A variable around any leaves, made without running a subclass's constructor."""
        variable = object.__new__(cls)
        variable._start(form, list(map(_as_held, leaves)), layouts, ready, site)
        return variable

    def _set_ready(self, ready: bool | None) -> None:
        self._ready = ready
        if ready is None:
            ready = not any(frame.is_stack for frame in open_frames())
        for cell in self._cells + self._value_cells:
            cell.tracked = bool(ready)

    @property
    def _subject(self) -> object:
        """What names the variable in a message. The text is only built if it is needed."""
        return self._watch_state

    def _in_effect(self) -> tuple[Form, tuple[Cell, ...]]:
        """The form and the cells that give the value here."""
        if self._value_cells and peek(self._value_cells[0], current_frame()).aval is not None:
            return self._form.unconstrained, self._value_cells
        return self._form, self._cells

    def _operand(self) -> Any:
        return fetched(self.value) if self._cell.is_offloaded else self.value

    def _read_value(self) -> PyTree:
        form, cells = self._in_effect()
        return form.value(access.read_together(cells))

    def _write_value(self, value: PyTree) -> None:
        """Assign all of the arrays or none."""
        form, cells = self._in_effect()
        value = unwrap(value)
        with at_once_if_known(value):
            arrays = form.leaves(value, self._subject)
        if form.transform is not None:
            arrays = list(map(self._raw_for, cells, arrays))
        access.write_all(cells, arrays)

    def _raw_for(self, cell: Cell, array: Any) -> Any:
        """What one of the variable's cells stores for an array of its value."""
        aval = access.type_of(cell)
        if not self._form.constrains(aval):
            return array
        with at_once_if_known(array):
            array = checked(array, None, aval.dtype, None, cell)
            return unconstrained(self._form.transform, array, cell)

    def _read_stored(self) -> PyTree:
        """The arrays in their structure, with no transform applied."""
        return self._form.stored(access.read_together(self._cells))

    def _stored_types(self) -> list[_jax.Aval]:
        return [access.type_of(cell) for cell in self._cells]

    def _value_type(self) -> ArrayType | None:
        """None if the value has no one shape and dtype, as a dict."""
        form, cells = self._in_effect()
        return form.value_type([access.type_of(cell) for cell in cells])

    @property
    def _layouts(self) -> list[Layout]:
        return [peek(cell, current_frame()).layout for cell in self._cells]

    @property
    def _layout(self) -> Layout:
        _, cells = self._in_effect()
        return peek(cells[0], current_frame()).layout


def _as_held(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array) and not leaf.aval.weak_type
    return leaf if is_array or isinstance(leaf, Placeholder) else Placeholder(leaf)


class _Field(OwnAttribute):
    """Lets `weights.data = x` assign that array of a sparse matrix, or of any record.

    Otherwise it would set an attribute that nothing reads. A `__setattr__` could catch that too,
    but would double the time of every assignment.
    """

    @classmethod
    def define(cls, names: Iterable[str]) -> None:
        for name in names:
            is_property = isinstance(getattr(ArrayLike, name, None), property)
            if name not in vars(VariableBase) and not is_property:
                field = cls()
                field.__set_name__(VariableBase, name)
                setattr(VariableBase, name, field)

    def _applies_to(self, variable: VariableBase) -> bool:
        # A subclass may set attributes before it has a form.
        return hasattr(variable, "_form") and self.name in variable._form.fields

    def default(self, variable: VariableBase) -> Any:
        if self._applies_to(variable):
            return getattr(variable.value, self.name)
        if self.name == "data" and holds_quantity(variable):
            return variable.value  # where brainunit looks for the quantity in a container
        if hasattr(ArrayLike, self.name):
            return getattr(ArrayLike, self.name).__get__(variable)
        raise AttributeError(f"{type(variable).__name__!r} object has no attribute {self.name!r}")

    def __set__(self, variable: Any, value: Any) -> None:
        value_given = unwrap(value)
        is_data = all(map(is_array_data, jax.tree.leaves(value_given) or [None]))
        if is_data and self._applies_to(variable):
            variable.value = variable._form.with_field(variable.value, self.name, value_given)
        else:
            super().__set__(variable, value)
