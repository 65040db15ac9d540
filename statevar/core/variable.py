"""`Variable` and its two standard kinds."""

from __future__ import annotations

import copy
import importlib
import math
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._jax import EAGER, current_trace
from statevar.core import access
from statevar.core.arraylike import ArrayLike
from statevar.core.attributes import StaticAttributes, attributes, class_attribute, set_attributes
from statevar.core.cell import BATCH_AXIS, Cell, Holder, Layout
from statevar.core.convert import Placeholder, to_array, type_name
from statevar.core.dtypes import DTYPES, KEY_IMPLS, on_device, plain_numbers
from statevar.core.frames import Frame, current_frame, innermost, note_in_place, open_frames, peek
from statevar.core.indexing import evaluated, with_item
from statevar.core.user_code import assigns_to_a_name, user_frame, warn
from statevar.core.watch import changed_in_trace
from statevar.errors import ShapeError, StateError
from statevar.pickles import public, reduction

_open_frame = innermost.get
_VALUE_KEY = jax.tree_util.GetAttrKey("value")


@public
class Variable(ArrayLike):
    """A mutable array that statevar's transforms find and keep up to date.

    Args:
        value_or_size: An int, or a tuple or list of ints, is a shape, filled with zeros.
            Anything else is the value. A `jax.ShapeDtypeStruct` gives an abstract variable.
        dtype: The dtype to convert the first value to. Later values must match it.
        batch_axis: The one axis whose length an assignment may change.
        axis_names: A name or None for each axis. The batch axis may be left out.
        ready_to_trace: Whether the variable joins a `VariableStack` when it is touched.
            None means yes, unless a stack is open now.

    Examples:
        >>> total = sv.Variable((2,))
        >>> total += jnp.array([1.0, 2.0])
        >>> total[0] = 5
        >>> total
        Variable(float32[2], [5. 2.])
    """

    __slots__ = ("__dict__", "__weakref__", "_cell", "_ready")

    _ready_by_default: ClassVar[bool | None] = None
    _is_stream: ClassVar[bool] = False

    def __init__(
        self,
        value_or_size: Any,
        dtype: Any = None,
        batch_axis: int | None = None,
        *,
        axis_names: Sequence[str | None] | None = None,
        ready_to_trace: bool | None = None,
    ) -> None:
        site = _construction_site(self)
        value = self._first_value(value_or_size, dtype, f"the new {type(self).__name__}")
        ndim = len(value.aval.shape)
        batch_axis = normalized_axis(batch_axis, ndim)
        if isinstance(value_or_size, Variable):
            inherited = value_or_size.batch_axis
            if batch_axis is None:
                batch_axis = inherited
            elif inherited not in (None, batch_axis):
                raise ValueError(
                    f"batch_axis={batch_axis} conflicts with the batch axis of the variable given "
                    f"({inherited}). Leave it out, or pass the variable's .value."
                )
        layout = Layout(batch_axis, completed_names(axis_names, ndim, batch_axis))
        ready = self._ready_by_default if ready_to_trace is None else ready_to_trace
        self._start(value, layout, ready, site)

    def _first_value(self, given: Any, dtype: Any, subject: str) -> Any:
        if isinstance(given, jax.ShapeDtypeStruct):
            return Placeholder(given if dtype is None else given.update(dtype=dtype))
        if _is_symbolic_shape(given):
            return jnp.zeros(given, dtype)
        if not _is_shape(given):
            return to_array(given, subject, dtype)
        shape = (given,) if isinstance(given, int) else tuple(map(int, given))
        as_value = f"np.array({given!r})"
        if any(length < 0 for length in shape):
            raise ShapeError(f"Ints are a shape, and {shape} is none. For a value, use {as_value}.")
        lone_int = isinstance(given, int) and (given == 0 or isinstance(self, Parameter))
        if lone_int or isinstance(given, list):
            as_value += f" or {float(given)}" if isinstance(given, int) else ""
            warn(
                f"{type(self).__name__}({given!r}) makes zeros of shape {shape}. "
                f"Pass {as_value} for that value, or the tuple {shape} for that shape."
            )
        return jnp.zeros(shape, dtype)

    def _start(self, value: Any, layout: Layout, ready: bool | None, site: str | None) -> None:
        self._cell = Cell(self, value, layout, site)
        self._cell.is_stream = self._is_stream
        self.ready_to_trace = ready

    @classmethod
    def _from_parts(
        cls, leaf: Any, layout: Layout, ready: bool | None, site: str | None = None
    ) -> Self:
        """A variable around any leaf, made without running a subclass's constructor."""
        variable = object.__new__(cls)
        is_array = isinstance(leaf, jax.Array) and not leaf.aval.weak_type
        if not is_array and not isinstance(leaf, Placeholder):
            leaf = Placeholder(leaf)
        variable._start(leaf, layout, ready, site)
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
        else:
            access.write(cell, value)

    def update(self, value: Any) -> None:
        """The same as `self.value = value`."""
        self.value = value

    def __getitem__(self, index: Any) -> jax.Array:
        return self.value[evaluated(index)]

    def __setitem__(self, index: Any, item: Any) -> None:
        self.value = with_item(self.value, index, item, self._cell)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value. Asking for it, or for the dtype, is no read."""
        return access.typed(self._cell).aval.shape

    @property
    def dtype(self) -> Any:
        """The dtype of the value, which no assignment changes."""
        return access.typed(self._cell).aval.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """How the value lies on devices. An abstract variable that was never placed has None."""
        known = self._layout.sharding
        if known is not None or isinstance(self._cell.value, Placeholder):
            return known
        return self.value.sharding

    @property
    def _layout(self) -> Layout:
        return peek(self._cell, current_frame()).layout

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
        cell = self._cell
        if current_trace() is not cell.home_trace():
            raise changed_in_trace(f"the axis_names of {cell}")
        names = completed_names(names, self.ndim, self.batch_axis)
        in_frames = [frame.bindings[cell] for frame in open_frames() if cell in frame.bindings]
        for binding in (cell, *in_frames):
            binding.layout = binding.layout._replace(axis_names=names)
        cell.relayout(cell.layout)

    @property
    def ready_to_trace(self) -> bool:
        """Whether the variable joins a `VariableStack` when it is touched."""
        return self._cell.tracked

    @ready_to_trace.setter
    def ready_to_trace(self, ready: bool | None) -> None:
        self._ready = ready
        in_stack = ready is None and any(frame.is_stack for frame in open_frames())
        self._cell.tracked = not in_stack if ready is None else bool(ready)

    def _bare_copy(self, memo: dict[int, Any] | None) -> Self:
        """A copy without the user's attributes, which `clone` shares and `deepcopy` copies."""
        value = access.read_raw(self._cell)
        return self._from_parts(value, self._layout, self._ready, self._cell.site)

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
        (leaf,), (batch_axis, axis_names, ready, own) = self._flatten()
        dtype = str(leaf.dtype) if isinstance(leaf, jax.Array) and not _jax.is_weak(leaf) else None
        if dtype in DTYPES or dtype in KEY_IMPLS:
            # JAX's own pickle of an array names its private modules, which move between releases.
            leaf = np.asarray(plain_numbers(leaf))
        else:
            dtype = None
        parts = type(self), leaf, dtype, batch_axis, axis_names, ready
        return *reduction("variable", *parts), own.values

    def __setstate__(self, state: dict[str, Any]) -> None:
        set_attributes(self, state)

    def __repr__(self) -> str:
        binding = peek(self._cell, current_frame())
        parts = [] if binding.aval is None else [type_name(binding.aval)]
        if isinstance(binding.value, Placeholder):
            parts.append("abstract" if parts else repr(binding.value.leaf))
        elif binding.aval.size <= 8 and not isinstance(binding.value, _jax.Tracer):
            value = binding.shared()
            if value.is_fully_addressable and not self._is_stream:
                parts.append(" ".join(str(value).split()))
        for name in ("batch_axis", "axis_names"):
            if getattr(binding.layout, name) is not None:
                parts.append(f"{name}={getattr(binding.layout, name)}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        view = importlib.import_module("statevar.reports.render.treescope_view")  # a higher layer
        return view.render(self, path, subtree_renderer)

    def _flatten(self) -> tuple[Sequence[Any], Any]:
        value = access.read_raw(self._cell)
        if isinstance(value, Placeholder):
            value = value.leaf if value.reason is None else value.array(self._cell)
        batch_axis, axis_names, _ = self._layout
        return (value,), (batch_axis, axis_names, self._ready, StaticAttributes(attributes(self)))

    def _flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        (value,), static = self._flatten()
        return ((_VALUE_KEY, value),), static

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        batch_axis, axis_names, ready, own = static
        (leaf,) = children
        variable = cls._from_parts(leaf, Layout(batch_axis, axis_names), ready)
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

    def _before_in_place(self, caller: types.FrameType) -> None:
        if _open_frame() is not None and assigns_to_a_name(caller):
            note_in_place(self._cell, f"{caller.f_code.co_filename}:{caller.f_lineno}")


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


def presents_another_value(variable: Variable) -> bool:
    """Whether a user's subclass computes `.value` from what the variable stores."""
    return class_attribute(type(variable), "value") is not Variable.value


def stored_form(variable: Variable, value: jax.Array) -> jax.Array:
    """What the variable would store after `variable.value = value`. It does not change."""
    cell = variable._cell
    with Frame():
        try:
            variable.value = value
        except AttributeError:
            warn(
                f"The file has the .value of {cell}, which its class computes from what it "
                "stores. There is no setter to undo that, so the value is stored as it is."
            )
            return value
        return access.read(cell)


def assign_all(values: Mapping[Variable, Any]) -> None:
    """`variable.value = value` for all of them or none. A subclass's own setter runs."""
    if values:
        with access.all_or_nothing():
            for variable, value in values.items():
                variable.value = value


def is_abstract(variable: Variable) -> bool:
    """Whether the variable has no value to read."""
    value = peek(variable._cell, current_frame()).value
    if not isinstance(value, Placeholder):
        return False
    try:
        value.array(variable._cell)
    except StateError:
        return True
    return False


def _unpickle(
    cls: type[Variable], leaf: Any, batch_axis: int | None, axis_names: Any, ready: bool | None
) -> Variable:
    """Version 1 pickles name this function, so it stays here as it is."""
    return cls._from_parts(leaf, Layout(batch_axis, axis_names), ready)


def _unpickle_data(cls: type[Variable], data: Any, dtype: str | None, *metadata: Any) -> Variable:
    """`data` is a NumPy array if `dtype` is given, and else the leaf itself."""
    return _unpickle(cls, data if dtype is None else on_device(data, dtype), *metadata)


def _construction_site(variable: Variable) -> str:
    """The user's file and line, by which messages name a variable that has no path."""
    frame, _ = user_frame()
    # The constructors of a user's subclass say nothing about which variable this is.
    is_subclass = type(variable).__module__ != "statevar"
    while is_subclass and frame.f_back and frame.f_locals.get("self") is variable:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_shape(given: object) -> bool:
    if isinstance(given, tuple | list):
        ints = int | np.integer if isinstance(given, tuple) else int
        return all(isinstance(item, ints) and not isinstance(item, bool) for item in given)
    return isinstance(given, int) and not isinstance(given, bool)


def _is_symbolic_shape(given: object) -> bool:
    """Under `jax.export`, a length may be a symbol."""
    lengths = given if isinstance(given, tuple) else (given,)
    others = tuple(length for length in lengths if not jax.export.is_symbolic_dim(length))
    return len(others) < len(lengths) and _is_shape(others)


def normalized_axis(axis: int | None, ndim: int) -> int | None:
    if axis is None:
        return None
    if not -ndim <= operator.index(axis) < ndim:
        raise ShapeError(f"batch_axis={axis} is out of range for a value with {ndim} axes.")
    return operator.index(axis) % ndim


def completed_names(
    names: Sequence[str | None] | None, ndim: int, batch_axis: int | None
) -> tuple[str | None, ...] | None:
    if names is None:
        return None
    given = (names,) if isinstance(names, str) else tuple(names)
    if not all(name is None or isinstance(name, str) for name in given):
        raise TypeError(f"axis_names must be strings or None, but got {given}.")
    if batch_axis is not None and len(given) == ndim - 1:
        return (*given[:batch_axis], BATCH_AXIS, *given[batch_axis:])
    if len(given) != ndim:
        raise ShapeError(
            f"axis_names={given} does not fit a value with {ndim} axes. "
            "Give a name or None for each; only the batch axis may be left out."
        )
    return given
