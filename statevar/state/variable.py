"""`Variable` and its two standard kinds."""

from __future__ import annotations

import copy
import importlib
import math
import sys
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax

from statevar._jax import EAGER, current_trace
from statevar._util.attributes import StaticAttributes, attributes, set_attributes
from statevar._util.user_code import assigns_to_a_name, changes_what_it_gets
from statevar.cells import access
from statevar.cells.cell import Holder
from statevar.cells.convert import Placeholder
from statevar.cells.frames import innermost, note_in_place, open_frames, peek
from statevar.cells.watch import changed_in_trace, note_read
from statevar.errors import DTypeError, StateError
from statevar.state.arraylike import unwrap
from statevar.state.base import VariableBase
from statevar.state.constraints import check_transform
from statevar.state.construction import (
    constructing_frame,
    first_arrays,
    is_class_body,
    layout_for,
    normalized_axis,
    zeros_if_shape,
)
from statevar.state.forms import Form
from statevar.state.indexing import evaluated, place_in_dict, with_item, with_structured_item
from statevar.state.prior_checks import check_prior, copied_prior, note_if_given_to_distribution
from statevar.state.special_attributes import TrainableAttribute, TransformAttribute
from statevar.state.variable_pickles import reduced
from statevar.state.variable_repr import variable_repr

_open_frame = innermost.get


class NoShapeError(StateError, AttributeError):
    """Libraries ask with `hasattr` whether something is an array."""


class Variable(VariableBase):
    """A mutable array that statevar's transforms find and keep up to date.

    Assignment checks the shape and the dtype, and neither broadcasts nor casts. NumPy input is
    copied, and narrowed as by `jnp.asarray`, but an integer that does not fit is an error. A Python
    scalar or a weakly typed value takes the variable's dtype if its kind fits, so `0` suits float32
    and `1.5` does not suit int32. A traced integer is never narrowed. `v[i] = x` does broadcast,
    and a concrete index out of range is an error.

    A subclass needs no registration, and keeps its attributes through every copy. It may override
    the property `value`, for instance to mask a weight. Arithmetic, reports and safetensors files
    then use that value, while gradients, optimizers and checkpoints use what is stored. Its own
    attributes named `transform`, `raw` or `prior` stay plain attributes.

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
        prior: Anything with a method `log_prob`, for `log_prior` and `sample_priors`. Or a function
            of no arguments that makes one at each use, and so may read other variables.

    Examples:
        >>> total = sv.Variable((2,))
        >>> total += jnp.array([1.0, 2.0])
        >>> total[0] = 5
        >>> total
        Variable(float32[2], [5. 2.])
    """

    __slots__ = ()

    _ready_by_default: ClassVar[bool | None] = None

    prior: Any = None
    """What `log_prior` evaluates at the value. It may be assigned."""
    transform = TransformAttribute()
    """The transform that the variable was made with, or None."""
    raw: Any  # view.py defines it, since it gives a view
    """The unconstrained variable. With no transform, that is the variable itself."""
    nnx_type: Any
    """Only on the variables of `from_nnx`: the class that it had in NNX."""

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
        maker, name = constructing_frame(self), type(self).__name__
        is_number_meant = isinstance(self, Parameter) or transform is not None or prior is not None
        value = zeros_if_shape(unwrap(value_or_size), dtype, name, is_number_meant)
        if transform is not None:
            check_transform(transform)
        form = Form.of(value, transform)
        arrays = first_arrays(form, value, dtype, f"the new {name}")
        if isinstance(value_or_size, Variable):
            batch_axis = _inherited_axis(value_or_size, batch_axis)
        layouts = [layout_for(array, batch_axis, axis_names) for array in arrays]
        ready = self._ready_by_default if ready_to_trace is None else ready_to_trace
        self._start(form, arrays, layouts, ready, f"{maker.f_code.co_filename}:{maker.f_lineno}")
        self._watch_state.is_in_class_body = is_class_body(maker)
        if prior is not None:
            check_prior(prior, f"the new {name}")
            self.prior = prior

    @property
    def value(self) -> jax.Array:
        """The current value. Assigning checks its rank, shape and dtype."""
        # This and the setter spell out the eager case, since a call would double their time.
        cell = self._cell
        value = cell.value
        is_plain = cell.home is None and not isinstance(value, Holder)
        if is_plain and _open_frame() is None and current_trace() is EAGER:
            return value
        if self._form.is_plain:
            return access.read(cell)
        self._refuse_lost_change(sys._getframe(1))
        return self._read_value()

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
        elif self._form.is_plain:
            access.write(cell, value)
        else:
            self._write_value(value)

    def _refuse_lost_change(self, reader: types.FrameType) -> None:
        """Each read builds a new pytree, so `v.value["a"] += 1` would change only that."""
        if self._form.structure and changes_what_it_gets(reader.f_code, reader.f_lasti):
            raise StateError(
                f"This would change a copy of the value of {self._subject}, and the change would "
                "be lost. Index the variable once, as in v[key] = x or v[key, inner_key] = x, or "
                "assign its whole .value."
            )

    def update(self, value: Any) -> None:
        """The same as `self.value = value`."""
        self.value = value

    def __getitem__(self, index: Any) -> jax.Array:  # type: ignore[override]
        value = self._operand()
        if not isinstance(value, Mapping):
            return value[evaluated(index)]
        self._refuse_lost_change(sys._getframe(1))
        holder, key = place_in_dict(value, index)
        return holder[key]

    def __setitem__(self, index: Any, item: Any) -> None:
        if self._form.structure is not None:
            self.value = with_structured_item(self._form, self.value, index, item, self._subject)
        else:
            self.value = with_item(self._operand(), index, item, self._subject)

    def __jax_array__(self) -> jax.Array:
        if self._form.structure is not None:
            raise DTypeError(
                f"Cannot use {self._subject} as a bare array, which would drop its unit or "
                "structure. Write its .value."
            )
        note_if_given_to_distribution(self)
        return self._operand()

    @property
    def _type(self) -> Any:
        if self._form.is_plain:
            return access.typed(self._cell).aval
        found = self._value_type()
        if found is None:
            raise NoShapeError(
                f"There is no one shape or dtype to {self._subject}, which holds several arrays. "
                "Ask those in its .value."
            )
        return found

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value. Asking for it, or for the dtype, is no read."""
        note_if_given_to_distribution(self)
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
        if self._form.structure is not None and self._value_type() is None:
            return sum(aval.size for aval in self._stored_types())
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that are stored."""
        return sum(aval.size * aval.dtype.itemsize for aval in self._stored_types())

    @property
    def sharding(self) -> jax.sharding.Sharding | None:  # type: ignore[override]
        """How the value lies on devices. An abstract variable that was never placed has None."""
        known, first = self._layout.sharding, self._in_effect()[1][0]
        if known is not None or isinstance(first.value, Placeholder):
            return known
        return access.read_stored(first).sharding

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
        if current_trace() is not self._watch_state.home_trace():
            raise changed_in_trace(f"the axis_names of {self._subject}")
        layouts = [layout_for(access.typed(cell), self.batch_axis, names) for cell in self._cells]
        for cell, layout in zip(self._cells, layouts, strict=True):
            in_frames = [frame.bindings[cell] for frame in open_frames() if cell in frame.bindings]
            for binding in (cell, *in_frames):
                binding.layout = binding.layout._replace(axis_names=layout.axis_names)
            cell.relayout(cell.layout)

    @property
    def ready_to_trace(self) -> bool:
        """Whether the variable joins a `VariableStack` when it is touched."""
        return self._cells[0].tracked

    @ready_to_trace.setter
    def ready_to_trace(self, ready: bool | None) -> None:
        self._set_ready(ready)

    def _bare_copy(self, memo: dict[int, Any] | None) -> Self:
        """A copy without the user's attributes, which `clone` shares and `deepcopy` copies."""
        form = self._form
        if memo is not None:
            form = form.with_transform(copy.deepcopy(form.transform, memo))
        arrays = access.read_together(self._cells, access.read_held)
        return self._from_arrays(form, arrays, self._layouts, self._ready, self._watch_state.site)

    def clone(self) -> Self:
        """An independent variable of the same class, value and metadata."""
        twin = self._bare_copy(None)
        set_attributes(twin, attributes(self))
        return twin

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._bare_copy(memo)
        own = attributes(self)
        if isinstance(prior := own.get("prior"), types.FunctionType):
            own = own | {"prior": copied_prior(prior, memo)}
        set_attributes(twin, copy.deepcopy(own, memo))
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

    def tree_flatten(self) -> tuple[Sequence[Any], Hashable]:
        """The variable as JAX flattens it: its stored arrays, and all else as auxiliary data."""
        return self._flatten()

    @classmethod
    def tree_unflatten(cls, aux: Any, children: Iterable[Any]) -> Self:
        """A new variable from the two results of `tree_flatten`, given in the other order."""
        return cls._unflatten(aux, children)

    # JAX calls these three. A subclass's own `tree_flatten`, as BrainPy's have, changes nothing.
    def _flatten(self) -> tuple[Sequence[Any], Any]:
        leaves = []
        form, cells = self._in_effect()  # `jnp.exp(v)` flattens `v`, also where it has no raw value
        for cell, value in zip(cells, access.read_together(cells, access.read_held), strict=True):
            if isinstance(value, Placeholder):
                value = value.leaf if value.reason is None else value.array(cell)
            leaves.append(value)
        layouts = tuple(peek(cell, _open_frame()).layout.unplaced() for cell in cells)
        return tuple(leaves), (form, layouts, self._ready, StaticAttributes(attributes(self)))

    def _flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        leaves, static = self._flatten()
        keys = [jax.tree_util.GetAttrKey(label or "value") for label in self._form.labels]
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        form, layouts, ready, own = static
        variable = cls._from_arrays(form, children, layouts, ready)
        variable._watch_state.is_rebuilt = True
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
            for cell in self._cells:
                note_in_place(cell, f"{caller.f_code.co_filename}:{caller.f_lineno}")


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


def is_frozen(variable: Variable) -> bool:
    """Whether it is a `TrainVar` that is not being trained."""
    if not isinstance(variable, TrainVar):
        return False
    note_read(variable, "trainable")  # a subclass may have replaced the descriptor
    return not variable.trainable


def _inherited_axis(source: Variable, given: int | None) -> int | None:
    inherited = source.batch_axis
    if given is not None and inherited not in (None, normalized_axis(given, source.ndim)):
        raise ValueError(
            f"batch_axis={given} conflicts with the batch axis of the variable given "
            f"({inherited}). Leave it out, or pass the variable's .value."
        )
    return inherited if given is None else given
