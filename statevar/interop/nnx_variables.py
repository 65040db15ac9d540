"""Converting single variables between NNX and statevar."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from statevar import _jax
from statevar._util.attributes import StaticAttributes
from statevar._util.dtypes import is_key, plain_numbers
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.convert import is_numeric
from statevar.errors import StateError
from statevar.graph.flax_filters import nnx_type
from statevar.state.forms import is_structured
from statevar.state.random import RandomState
from statevar.state.variable import TrainVar, Variable
from statevar.state.view import VariableView

_NAMES = "out_sharding"


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def axis_names(names: Any, ndim: int, path: str) -> tuple[str | None, ...] | None:
    """Flax's sharding annotation as a name or None for each axis."""
    if names is None:
        return None
    spec = getattr(names, "spec", names)
    given = (spec,) if isinstance(spec, str) else tuple(spec)
    if len(given) > ndim or not all(name is None or isinstance(name, str) for name in given):
        raise StateError(
            f"Cannot carry over the sharding names {given} of {path!r}, which has {ndim} axes. "
            "Give each axis one name or None, and map a name to several mesh axes in sv.shard."
        )
    return (*given, *(None,) * (ndim - len(given)))


def first_value(value: Any, path: str) -> Any:
    """`value` in a form that `Variable` cannot take for a shape."""
    if is_structured(value) and jax.tree.leaves(value):
        return value
    if not is_numeric(value) and not isinstance(value, jax.ShapeDtypeStruct):
        raise StateError(
            f"Cannot carry over {path!r}: it holds {type(value).__name__}, and a variable holds "
            "arrays, but no tuple or list. Remove it, or give each array a variable. To get what "
            "a layer sows, use sv.capture."
        )
    return value if is_array(value) else np.asarray(value)


def imported(source: Any, path: str) -> Variable:
    """A variable for an NNX variable, or for a bare array, which NNX also counts as state."""
    variable: Any
    if is_array(source):
        variable = Variable(source, ready_to_trace=True)
        variable.nnx_type = None
        return variable
    metadata = source.get_metadata()
    if metadata.get("ref") or metadata.get("hijax"):
        raise StateError(f"Cannot carry over {path!r}: make it with ref=False and hijax=False.")
    value = first_value(source.get_raw_value(), path)
    if isinstance(source, nnx.RngKey) and is_key(value.dtype):
        # NNX folds a count into this key. As a stream, it differs in each lane and on each device.
        variable = RandomState(value)
    else:
        variable = (TrainVar if isinstance(source, nnx.Param) else Variable)(value)
    variable.ready_to_trace = True
    if (names := metadata.pop(_NAMES, None)) is not None:
        variable.axis_names = axis_names(names, variable.ndim, path)
    variable.nnx_type, variable._nnx_metadata = type(source), metadata
    return variable


def exported(variable: Variable, value: jax.Array) -> Any:
    """An NNX variable of the same kind, around `value`. It belongs to the current trace."""
    kind = nnx_type(variable)
    if kind is None:
        return value
    metadata = {"hijax": False, "ref": False, "eager_sharding": False}
    metadata |= getattr(variable, "_nnx_metadata", {"tag": "default"} if kind is nnx.RngKey else {})
    if variable.axis_names is not None:
        metadata[_NAMES] = variable.axis_names  # type: ignore[assignment]
    # The constructor would run the creation hooks and place the value again.
    return kind.from_metadata(value, metadata)


def raw_value(source: Any) -> Any:
    return source.get_raw_value() if isinstance(source, nnx.Variable) else source


def has_changed(cell: Cell, before: jax.Array) -> bool:
    if (now := access.read_stored(cell)) is before:
        return False
    if isinstance(now, _jax.Tracer) or isinstance(before, _jax.Tracer):
        return True
    # What a compiled step keeps in a form of its own may be a new array at each read.
    with _jax.outside_traces():
        return not jnp.array_equal(plain_numbers(now), plain_numbers(before), equal_nan=True)


def stored_types(variable: Variable) -> object:
    if isinstance(variable, VariableView):
        return None, [(variable.shape, variable.dtype)]
    avals = variable._stored_types()
    return variable._form, [(aval.shape, aval.dtype) for aval in avals]


def description(source: object) -> tuple[type | None, StaticAttributes]:
    """Equal for two NNX variables, or two arrays, that differ at most in their values."""
    if isinstance(source, nnx.Variable):
        return type(source), StaticAttributes(source.get_metadata())
    return None, StaticAttributes({})
