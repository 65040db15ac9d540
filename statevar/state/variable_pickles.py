"""How a variable is pickled: with NumPy's arrays, and with no structure of JAX's."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from statevar import _jax
from statevar._compat import reduction
from statevar._util.dtypes import DTYPES, key_impl_of, on_device, plain_numbers
from statevar.cells.cell import Layout
from statevar.state.forms import PLAIN, Form


def reduced(variable: Any, plain_class: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives. With a form, each array goes as a variable of `plain_class`."""
    leaves, (form, layouts, ready, own) = variable._flatten()
    if not form.is_plain:
        pairs = zip(leaves, layouts, strict=True)
        parts = [plain_class._from_arrays(PLAIN, [leaf], [axes], None) for leaf, axes in pairs]
        made_of = type(variable), form.skeleton(), form.transform, parts, ready
        return *reduction("composite variable", *made_of), own.values
    (leaf,), ((batch_axis, axis_names, *_),) = leaves, layouts
    dtype = str(leaf.dtype) if isinstance(leaf, jax.Array) and not _jax.is_weak(leaf) else None
    if dtype in DTYPES or key_impl_of(str(dtype)):
        # JAX's own pickle of an array names its private modules, which move between releases.
        leaf = np.asarray(plain_numbers(leaf))
    else:
        dtype = None
    described = type(variable), leaf, dtype, batch_axis, axis_names, ready
    return *reduction("variable", *described), own.values


def make_plain(
    cls: Any, data: Any, dtype: str | None, batch_axis: int | None, names: Any, ready: bool | None
) -> Any:
    """`data` is a NumPy array if `dtype` is given, and else the leaf itself."""
    leaf = data if dtype is None else on_device(data, dtype)
    return cls._from_arrays(PLAIN, [leaf], [Layout(batch_axis, names)], ready)


def make_from_version_1(
    cls: Any, leaf: Any, batch_axis: int | None, names: Any, ready: bool | None
) -> Any:
    return make_plain(cls, leaf, None, batch_axis, names, ready)


def make_from_parts(
    cls: Any, skeleton: Any, transform: Any, parts: list[Any], ready: bool | None
) -> Any:
    arrays = [part._cells[0].value for part in parts]
    form = Form.from_skeleton(skeleton, transform)
    return cls._from_arrays(form, arrays, [part._layout for part in parts], ready)
