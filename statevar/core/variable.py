"""`Variable` and its two standard kinds."""

from __future__ import annotations

import copy
import importlib
import math
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax

from statevar._jax import EAGER, current_trace
from statevar.core import access
from statevar.core.arraylike import ArrayLike, unwrap
from statevar.core.attributes import StaticAttributes, attributes, set_attributes
from statevar.core.cell import Cell, Holder, Layout
from statevar.core.composite import (
    Composite,
    first_arrays,
    is_structured_cell,
    place_in_dict,
    with_structured_item,
)
from statevar.core.constraints import check_transform
from statevar.core.construction import (
    check_prior,
    construction_site,
    first_array,
    layout_for,
    normalized_axis,
    zeros_if_shape,
)
from statevar.core.convert import Placeholder
from statevar.core.forms import Form
from statevar.core.frames import current_frame, innermost, note_in_place, open_frames, peek
from statevar.core.indexing import evaluated, with_item
from statevar.core.special_attributes import RawAttribute, TrainableAttribute, TransformAttribute
from statevar.core.user_code import assigns_to_a_name
from statevar.core.variable_pickles import reduced
from statevar.core.variable_repr import variable_repr
from statevar.core.watch import changed_in_trace
from statevar.errors import DTypeError
from statevar.pickles import public

_open_frame = innermost.get


@public
class Variable(ArrayLike):
    """A mutable array that statevar's transforms find and keep up to date.

    Args:
        value_or_size: An int, or a tuple or list of ints, is a shape, filled with zeros.
            Anything else is the value. A `jax.ShapeDtypeStruct` gives an abstract variable. A dict,
            a quantity, a sparse matrix or any other pytree but a list or tuple keeps its structure.
        dtype: The dtype to convert the first value to. Later values must match it.
        batch_axis: The one axis whose length an assignment may change.
        axis_names: A name or None for each axis. The batch axis may be left out.
        ready_to_trace: Whether the variable joins a `VariableStack` when it is touched.
            None means yes, unless a stack is open now.
        transform: Keeps the value in a range: `positive`, `interval`, or a bijector of Distrax or
            NumPyro. What is stored, differentiated and saved is then the unconstrained `raw`.
        prior: Anything with a method `log_prob`, for `log_prior`.

    Examples:
        >>> total = sv.Variable((2,))
        >>> total += jnp.array([1.0, 2.0])
        >>> total[0] = 5
        >>> total
        Variable(float32[2], [5. 2.])
    """

    __slots__ = ("__dict__", "__weakref__", "_attribute_watcher", "_cell", "_raw_view", "_ready")

    _ready_by_default: ClassVar[bool | None] = None
    _is_stream: ClassVar[bool] = False
    _attribute_watcher: Any
    _raw_view: Variable
    _cell: Cell

    prior: Any = None
    """What `log_prior` evaluates at the value. It may be assigned."""
    transform = TransformAttribute()
    """The transform that the variable was made with, or None."""
    raw = RawAttribute()
    """The unconstrained variable. With no transform, that is the variable itself."""

    def __init__(
        self,
        value_or_size: Any,
        dtype: Any = None,
        batch_axis: int | None = None,
        *,
        axis_names: Sequence[str | None] | None = None,
        ready_to_trace: bool | None = None,
        transform: Any = None,
        prior: Any = None,
    ) -> None:
        site, name = construction_site(self), type(self).__name__
        is_number_meant = isinstance(self, Parameter) or transform is not None or prior is not None
        value = zeros_if_shape(unwrap(value_or_size), dtype, name, is_number_meant)
        if transform is not None:
            check_transform(transform)
        form = Form.of(value, transform)
        if form is None:
            arrays = [first_array(value, dtype, f"the new {name}")]
        else:
            arrays = first_arrays(form, value, dtype, f"the new {name}")
        if isinstance(value_or_size, Variable):
            batch_axis = _inherited_axis(value_or_size, batch_axis)
        layouts = [layout_for(array, batch_axis, axis_names) for array in arrays]
        ready = self._ready_by_default if ready_to_trace is None else ready_to_trace
        self._start(form, arrays, layouts, ready, site)
        if prior is not None:
            check_prior(prior, f"the new {name}")
            self.prior = prior

    def _start(
        self,
        form: Form | None,
        arrays: Sequence[Any],
        layouts: Sequence[Layout],
        ready: bool | None,
        site: str | None,
    ) -> None:
        if form is None:
            self._cell = Cell(self, arrays[0], layouts[0], site)
        else:
            self._cell = Composite(self, form, arrays, layouts, site)
        self._cell.is_stream = self._is_stream
        self.ready_to_trace = ready

    @classmethod
    def _from_arrays(
        cls,
        form: Form | None,
        leaves: Iterable[Any],
        layouts: Sequence[Layout],
        ready: bool | None,
        site: str | None = None,
    ) -> Self:
        """A variable around any leaves, made without running a subclass's constructor."""
        variable = object.__new__(cls)
        variable._start(form, list(map(_as_held, leaves)), layouts, ready, site)
        return variable

    @property
    def value(self) -> jax.Array:
        """The current value. Assigning checks its rank, shape and dtype."""
        # This and the setter spell out the eager case, since a call would double their time.
        cell = self._cell
        value = cell.value
        is_plain = cell.home is None and not isinstance(value, Holder)
        if is_plain and _open_frame() is None and current_trace() is EAGER:
            return value
        if isinstance(cell, Composite):
            cell.refuse_lost_change(sys._getframe(1))
            return cell.read()
        return access.read(cell)

    @value.setter
    def value(self, value: Any) -> None:
        cell = self._cell
        # No call may come between the type check and the store: a thread could pack the cell.
        if (
            _open_frame() is None
            and current_trace() is EAGER
            and type(value) is type(cell.value)
            and value.aval is cell.fast_aval
        ):
            cell.value = value
        elif isinstance(cell, Composite):
            cell.write(value)
        else:
            access.write(cell, value)

    def update(self, value: Any) -> None:
        """The same as `self.value = value`."""
        self.value = value

    def __getitem__(self, index: Any) -> jax.Array:
        value = self.value
        if not isinstance(value, Mapping):
            return value[evaluated(index)]
        self._cell.refuse_lost_change(sys._getframe(1))  # type: ignore[attr-defined]
        holder, key = place_in_dict(value, index)
        return holder[key]

    def __setitem__(self, index: Any, item: Any) -> None:
        if is_structured_cell(self._cell):
            self.value = with_structured_item(self._cell, self.value, index, item)
        else:
            self.value = with_item(self.value, index, item, self._cell)

    def __jax_array__(self) -> jax.Array:
        if is_structured_cell(self._cell):
            raise DTypeError(
                f"Cannot use {self._cell} as a bare array, which would drop its unit or structure. "
                "Write its .value."
            )
        return self.value

    @property
    def _type(self) -> Any:
        cell = self._cell
        return cell.array_type() if isinstance(cell, Composite) else access.typed(cell).aval

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value. Asking for it, or for the dtype, is no read."""
        return self._type.shape

    @property
    def dtype(self) -> Any:
        """The dtype of the value, which no assignment changes."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements. For a value with no shape, those of all its arrays."""
        if isinstance(self._cell, Composite) and self._cell.value_type() is None:
            return sum(access.typed(part).aval.size for part in self._cell.parts)
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that are stored."""
        if self._cell.form is not None and self._cell.variable() is self:
            avals = [access.typed(part).aval for part in self._cell.parts]
            return sum(aval.size * aval.dtype.itemsize for aval in avals)
        return self.size * self.itemsize

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """How the value lies on devices. An abstract variable that was never placed has None."""
        known, first = self._layout.sharding, self._cell.parts[0]
        if known is not None or isinstance(first.value, Placeholder):
            return known
        return access.read(first).sharding

    @property
    def _layout(self) -> Layout:
        return peek(self._cell.parts[0], current_frame()).layout

    @property
    def _layouts(self) -> list[Layout]:
        return [peek(part, current_frame()).layout for part in self._cell.parts]

    @property
    def batch_axis(self) -> int | None:
        """The axis whose length may change, counted from the front."""
        return self._layout.batch_axis

    @batch_axis.setter
    def batch_axis(self, axis: int | None) -> None:
        raise ValueError("batch_axis is read-only. Make a new variable with the axis you want.")

    @property
    def batch_size(self) -> int | None:
        """The length of the batch axis, or None without one."""
        axis = self.batch_axis
        return None if axis is None else self.shape[axis]

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        raise ValueError("batch_size is read-only. Assign a value with the batch size you want.")

    @property
    def shape_without_batch(self) -> tuple[int, ...]:
        """The shape of one example."""
        axis = self.batch_axis
        return tuple(length for i, length in enumerate(self.shape) if i != axis)

    @property
    def size_without_batch(self) -> int:
        """The number of elements of one example."""
        return math.prod(self.shape_without_batch)

    @property
    def axis_names(self) -> tuple[str | None, ...] | None:
        """A name or None for each axis, by which `shard` places the variable."""
        return self._layout.axis_names

    @axis_names.setter
    def axis_names(self, names: Sequence[str | None] | None) -> None:
        if current_trace() is not self._cell.home_trace():
            raise changed_in_trace(f"the axis_names of {self._cell}")
        parts = self._cell.parts
        layouts = [layout_for(access.typed(part), self.batch_axis, names) for part in parts]
        for part, layout in zip(parts, layouts, strict=True):
            in_frames = [frame.bindings[part] for frame in open_frames() if part in frame.bindings]
            for binding in (part, *in_frames):
                binding.layout = binding.layout._replace(axis_names=layout.axis_names)
            part.relayout(part.layout)

    @property
    def ready_to_trace(self) -> bool:
        """Whether the variable joins a `VariableStack` when it is touched."""
        return self._cell.tracked

    @ready_to_trace.setter
    def ready_to_trace(self, ready: bool | None) -> None:
        self._ready = ready
        in_stack = ready is None and any(frame.is_stack for frame in open_frames())
        for cell in (self._cell, *self._cell.parts):
            cell.tracked = not in_stack if ready is None else bool(ready)

    def _bare_copy(self, memo: dict[int, Any] | None) -> Self:
        """A copy without the user's attributes, which `clone` shares and `deepcopy` copies."""
        cell, form = self._cell, self._cell.form
        if form is not None and memo is not None:
            form = Form(form.structure, copy.deepcopy(form.transform, memo))
        arrays = map(access.read_raw, cell.parts)
        return self._from_arrays(form, arrays, self._layouts, self._ready, cell.site)

    def clone(self) -> Self:
        """An independent variable of the same class, value and metadata."""
        twin = self._bare_copy(None)
        set_attributes(twin, attributes(self))
        return twin

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._bare_copy(memo)
        set_attributes(twin, copy.deepcopy(attributes(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, Variable)

    def __setstate__(self, state: dict[str, Any]) -> None:
        set_attributes(self, state)

    def __repr__(self) -> str:
        return variable_repr(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        view = importlib.import_module("statevar.reports.render.treescope_view")  # a higher layer
        return view.render(self, path, subtree_renderer)

    def _flatten(self) -> tuple[Sequence[Any], Any]:
        leaves = []
        for part in self._cell.parts:
            value = access.read_raw(part)
            if isinstance(value, Placeholder):
                value = value.leaf if value.reason is None else value.array(part)
            leaves.append(value)
        layouts = tuple(layout._replace(sharding=None) for layout in self._layouts)
        return leaves, (self._cell.form, layouts, self._ready, StaticAttributes(attributes(self)))

    def _flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        leaves, static = self._flatten()
        labels = [""] if self._cell.form is None else self._cell.form.labels
        keys = [jax.tree_util.GetAttrKey(label or "value") for label in labels]
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        form, layouts, ready, own = static
        variable = cls._from_arrays(form, children, layouts, ready)
        variable._cell.is_rebuilt = True
        set_attributes(variable, own.values)
        return variable

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)


def _register(cls: type[Variable]) -> None:
    jax.tree_util.register_pytree_with_keys(
        cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
    )


_register(Variable)


@public
class TrainVar(Variable):
    """A variable that is trained: `grad` and `Optimizer` select these in a module.

    Examples:
        >>> model = sv.Module()
        >>> model.w, model.mean = sv.TrainVar(3.0), sv.Variable(1.0)
        >>> sv.grad(lambda: model.w * model.mean, wrt=model)()
        {'w': Array(1., dtype=float32)}
    """

    _ready_by_default = True

    trainable = TrainableAttribute()
    """False while the variable is frozen. It may be assigned, as `freeze` and `unfreeze` do."""

    def _before_in_place(self, caller: types.FrameType) -> None:
        if _open_frame() is not None and assigns_to_a_name(caller):
            for part in self._cell.parts:
                note_in_place(part, f"{caller.f_code.co_filename}:{caller.f_lineno}")


@public
class Parameter(Variable):
    """A setting that is not trained, and that can change without recompiling.

    Examples:
        >>> gain = sv.Parameter(2.0)
        >>> scaled = sv.jit(lambda x: gain * x)
        >>> print(scaled(1.0))
        2.0
        >>> gain.value = 3.0
        >>> print(scaled(1.0))
        3.0
    """

    _ready_by_default = True


def _as_held(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array) and not leaf.aval.weak_type
    return leaf if is_array or isinstance(leaf, Placeholder) else Placeholder(leaf)


def _inherited_axis(source: Variable, given: int | None) -> int | None:
    inherited = source.batch_axis
    if given is not None and inherited not in (None, normalized_axis(given, source.ndim)):
        raise ValueError(
            f"batch_axis={given} conflicts with the batch axis of the variable given "
            f"({inherited}). Leave it out, or pass the variable's .value."
        )
    return inherited if given is None else given


def _unpickle(
    cls: type[Variable], leaf: Any, batch_axis: int | None, axis_names: Any, ready: bool | None
) -> Variable:
    """Version 1 pickles name this function, so it stays here as it is."""
    return cls._from_arrays(None, [leaf], [Layout(batch_axis, axis_names)], ready)
