"""`VariableView`: a variable that is part of another."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._compat import reduction
from statevar._util.attributes import OwnAttribute, StaticAttributes, attributes, set_attributes
from statevar.cells.cell import Cell, Layout
from statevar.cells.convert import checked, type_name
from statevar.errors import ShapeError, StateError
from statevar.state.forms import Form
from statevar.state.indexing import (
    Index,
    entries,
    entry_of_axis,
    evaluated,
    indexable_leaves,
    indexed_shape,
    surviving_axis,
)
from statevar.state.special_attributes import is_made, own_transform
from statevar.state.stored import write_stored
from statevar.state.variable import Variable


class VariableView(Variable):
    """Reads and writes `variable[index]`, for any NumPy-style index.

    The index may hold variables, which are read at each use. Only the origin is tracked and stored.

    Args:
        variable: The origin.
        index: Which part of it to read and write.

    Examples:
        >>> voltage = sv.Variable((4,))
        >>> inhibitory = sv.VariableView(voltage, slice(2, 4))
        >>> inhibitory += 1
        >>> print(voltage.value)
        [0. 0. 1. 1.]
    """

    __slots__ = ("_index", "_made_for", "_origin")

    def __init__(self, variable: Variable, index: Any) -> None:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"A view needs a Variable to look into, but got {type(variable).__name__}."
            )
        kept = tuple(map(immutable_entry, entries(index)))
        index = kept if isinstance(index, tuple) else kept[0]
        self._attach(variable, index, (variable.ndim, variable.batch_axis))
        indexed_shape(variable.shape, self._current_index(for_shape=True), self._subject)

    def _attach(self, origin: Variable, index: Any, made_for: tuple[int, int | None]) -> None:
        self._origin = origin
        self._index = index
        #: The origin's rank and batch axis that the index was written for.
        self._made_for = made_for
        if isinstance(origin, Variable):
            self._form, self._cells = origin._form, origin._cells
            self._cell, self._value_cells = origin._cell, origin._value_cells
            self._watch_state = origin._watch_state

    @classmethod
    def _over(cls, origin: Variable, index: Any, made_for: tuple[int, int | None]) -> Self:
        view = object.__new__(cls)
        view._attach(origin, index, made_for)
        return view

    @property
    def origin(self) -> Variable:
        """The variable that this one is part of."""
        return self._origin

    @property
    def index(self) -> Any:
        """Which part of the origin this is."""
        return self._index

    def _current_index(self, for_shape: bool = False) -> Index:
        """The index with its variables read or, `for_shape`, with no more read than must be."""
        given = entries(self._index)
        index = evaluated(tuple(map(_same_shape, given)) if for_shape else given)
        ndim, batch_axis = self._made_for
        now = self._origin.ndim
        if now == ndim:
            return index
        # Under vmap or scan, or in a stacked module, the origin has lost or gained an axis.
        if now == ndim - 1 and batch_axis is not None and self._origin.batch_axis is None:
            spelled, at = entry_of_axis(index, ndim, batch_axis)
            if isinstance(spelled[at], slice) and spelled[at] == slice(None):
                return spelled[:at] + spelled[at + 1 :]
        elif index and index[0] is Ellipsis:
            return index
        raise ShapeError(
            f"A view of {self._subject} was made for {ndim} axes, but here the variable has {now}. "
            "Start the view's index with `...`, or leave the mapped batch axis whole with `:`."
        )

    @property
    def value(self) -> jax.Array:
        """The current value of `origin[index]`. Assigning checks its shape and dtype."""
        whole, index = self._origin._operand(), self._current_index()
        indexed_shape(whole.shape, index, self._subject)
        if self._form.structure is not None:
            leaves = indexable_leaves(whole, self._subject)
            return self._form.stored([leaf[index] for leaf in leaves])
        return whole[index]

    @value.setter
    def value(self, value: Any) -> None:
        whole, index = self._origin._operand(), self._current_index()
        shape = indexed_shape(whole.shape, index, self._subject)

        def with_part(array: jax.Array, part: Any) -> jax.Array:
            part = checked(part, shape, array.dtype, None, f"a view of {self._subject}")
            return array.at[index].set(part)

        if self._form.structure is not None:
            form, leaves = self._form, indexable_leaves(whole, self._subject)
            parts = form.leaves(value, f"a view of {self._subject}")
            self._origin.value = form.stored(list(map(with_part, leaves, parts)))
        else:
            self._origin.value = with_part(whole, value)

    def _differentiated_cell(self) -> Cell:
        """The cell whose array this is a part of, as a derivative needs it to be."""
        if isinstance(self._origin, VariableView):
            return self._origin._differentiated_cell()
        if not self._form.is_plain:
            raise StateError(
                f"Cannot differentiate with respect to a view of {self._subject}, which is "
                "constrained or structured. Use the whole variable, or a view of its .raw."
            )
        return self._cells[0]

    def _spread(self, part: jax.Array) -> jax.Array:
        """Zeros in the shape of the outermost origin, with `part` added where this view lies."""
        origin = self._origin
        whole = jnp.zeros(origin.shape, part.dtype).at[self._current_index()].add(part)
        return origin._spread(whole) if isinstance(origin, VariableView) else whole

    @property
    def shape(self) -> tuple[int, ...]:
        return indexed_shape(self._origin.shape, self._current_index(for_shape=True), self._subject)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return jax.tree.leaves(self.value)[0].sharding

    @property
    def _layout(self) -> Layout:
        batch_axis, names, *_ = self._origin._layout
        shape, index = self._origin.shape, self._current_index(for_shape=True)
        if batch_axis is not None:
            batch_axis = surviving_axis(shape, index, batch_axis)
        if names is not None:
            moved = {surviving_axis(shape, index, i): name for i, name in enumerate(names)}
            names = tuple(moved.get(i) for i in range(self.ndim))
        return Layout(batch_axis, names)

    @property
    def axis_names(self) -> tuple[str | None, ...] | None:
        return self._layout.axis_names

    @axis_names.setter
    def axis_names(self, names: Any) -> None:
        raise ValueError("A view takes its axis_names from its origin. Set them there.")

    def _bare_copy(self, memo: dict[int, Any] | None) -> Self:
        memo = {} if memo is None else memo
        origin, index = copy.deepcopy((self._origin, self._index), memo)
        return self._over(origin, index, self._made_for)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = (type(self), self._origin, self._index, self._made_for)
        return *reduction("view", *parts), attributes(self)

    def __repr__(self) -> str:
        try:
            shown = type_name(_jax.array_aval(self.shape, self.dtype))
        except (StateError, AttributeError):  # rebuilt as a pytree around something else
            shown = "?"
        return f"{type(self).__name__}({shown} of {self._origin!r})"

    def _flatten(self) -> tuple[Sequence[Any], Any]:
        index = entries(self._index)
        moving = [entry for entry in index if _moves(entry)]
        fixed = tuple(_Fixed(entry) if not _moves(entry) else None for entry in index)
        own = StaticAttributes(attributes(self))
        static = (fixed, isinstance(self._index, tuple), self._made_for, own)
        return (self._origin, *moving), static

    def _flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        children, static = self._flatten()
        keys = [jax.tree_util.SequenceKey(i) for i in range(len(children) - 1)]
        return list(zip([jax.tree_util.GetAttrKey("origin"), *keys], children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        fixed, is_tuple, made_for, own = static
        origin, *moving = children
        index = tuple(moving.pop(0) if item is None else item.entry for item in fixed)
        view = cls._over(origin, index if is_tuple else index[0], made_for)
        set_attributes(view, own.values)
        return view


class RawView(VariableView):
    """`variable.raw`: all that a constrained variable stores, without its transform."""

    __slots__ = ()

    def __init__(self, variable: Variable, index: Any) -> None:
        self._attach(variable, index, (0, None))

    @property
    def value(self) -> jax.Array:
        return self._read_stored()

    @value.setter
    def value(self, value: Any) -> None:
        write_stored([self], [value])

    def _differentiated_cell(self) -> Cell:
        is_one_array = self._form.structure is None
        return self._cells[0] if is_one_array else super()._differentiated_cell()

    def _spread(self, part: jax.Array) -> jax.Array:
        return part

    def _in_effect(self) -> tuple[Form, tuple[Cell, ...]]:
        return self._form.unconstrained, self._cells

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    @property
    def _layout(self) -> Layout:
        return self._origin._layout

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._origin, "raw")

    def __repr__(self) -> str:
        return f"{self._origin!r}.raw"


class _RawAttribute(OwnAttribute):
    def default(self, variable: Variable) -> Variable:
        if own_transform(variable) is None:
            return variable
        if not hasattr(variable, "_raw_view"):  # it is kept, since traces know variables by id
            variable._raw_view = RawView(variable, ...)
        return variable._raw_view

    def __set__(self, variable: Variable, value: Any) -> None:
        if "raw" not in vars(variable) and is_made(variable):
            raw = self.default(variable)
            if value is raw:  # after `variable.raw += 1`
                return
            if raw is not variable:
                raw.value = value
                return
        super().__set__(variable, value)


Variable.raw = _RawAttribute()
Variable.raw.__set_name__(Variable, "raw")


def root_of(variable: Variable) -> Variable:
    """The variable that holds the value: itself, or the outermost origin of a view."""
    while isinstance(variable, VariableView):
        variable = variable.origin
    return variable


def make_view(cls: type[VariableView], origin: Variable, index: Any, made_for: Any) -> Variable:
    """What a pickle calls."""
    return cls._over(origin, index, made_for)


def immutable_entry(entry: Any) -> Any:
    """An index entry that no later change to the user's list or array can reach."""
    if isinstance(entry, slice):
        bounds = (entry.start, entry.stop, entry.step)
        if any(map(_moves, bounds)):
            raise ShapeError(
                "A view's slice needs fixed bounds, since they decide its shape. "
                "Index with a variable that holds the positions instead."
            )
        return slice(*(bound if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(entry, list | tuple | range):
        if any(isinstance(item, Variable) for item in entry):
            raise TypeError("A view cannot follow a list of variables. Use one array variable.")
        (entry,) = evaluated((entry,))
    if isinstance(entry, np.ndarray | jax.Array) and not _moves(entry):
        entry = np.array(entry)
        entry.flags.writeable = False
    return entry


def _moves(entry: object) -> bool:
    """Whether an index entry may have another value at the next use."""
    return isinstance(entry, Variable | _jax.Tracer)


def _same_shape(entry: Any) -> Any:
    """Zeros for a variable of positions, whose value does not decide the view's shape."""
    is_positions = isinstance(entry, Variable) and entry.dtype != np.bool_
    return np.zeros(entry.shape, entry.dtype) if is_positions else entry


class _Fixed:
    """An index entry as pytree metadata: slices and arrays cannot be hashed as they are."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry
        is_array = isinstance(entry, np.ndarray)
        self.key = (entry.shape, entry.dtype, entry.tobytes()) if is_array else repr(entry)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.key == other.key
