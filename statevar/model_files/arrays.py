"""Arrays in a model file: their dtypes, and their values as exact text."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from statevar._util import dtypes
from statevar._util.dtypes import DTYPES, is_key, key_impl_of, key_type

_OTHER_DTYPES = re.compile(
    r"[<>]([iu][248]|f[248]|c8|c16|U[0-9]{1,6}|[Mm]8(\[[0-9]*[A-Za-z]+\])?)|\|S[0-9]{1,6}"
)
_MOST_DTYPE_CHARACTERS = 100_000
_NOT_FINITE = ("nan", "-nan", "inf", "-inf")


@functools.cache
def dtype_name(dtype: Any) -> str:
    """A structured dtype is named by the list of its fields, as in a `.npy` file."""
    if is_key(dtype):
        name = str(dtype)
    elif dtype.names:
        name = repr(npy.dtype_to_descr(dtype))
    else:
        name = dtype.name if dtype.isnative and dtype.name in DTYPES else dtype.str
    with contextlib.suppress(ValueError):
        if dtype_named(name) == dtype:
            return name
    raise ValueError(f"it has the dtype {dtype}. Use a list, or plain arrays of numbers")


def dtype_named(name: str) -> Any:
    if impl := key_impl_of(name):
        return key_type(impl).dtype
    if name.startswith("[") and len(name) <= _MOST_DTYPE_CHARACTERS:
        return _structured_dtype(name)
    if name not in DTYPES and not _OTHER_DTYPES.fullmatch(name):
        raise ValueError(f"{name!r:.60} is not a dtype. Write one such as float32, int32 or bool")
    return DTYPES[name] if name in DTYPES else np.dtype(name)


def _structured_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype = npy.descr_to_dtype(ast.literal_eval(name))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"{name!r:.60} is not a list of fields, such as [('x', '<f4')]") from None
    for field in dtype.names or ():
        dtype_name(dtype[field].base)  # a field of objects would be read as addresses
    return dtype


def data_type(shape: tuple[int, ...], name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of the numbers behind an array, which differ for typed keys."""
    if impl := key_impl_of(name):
        return shape + key_type(impl).data_shape, np.dtype(np.uint32)
    return shape, dtype_named(name)


def on_device(data: np.ndarray, name: str, weak: bool = False) -> jax.Array:
    if key_impl_of(name):
        return dtypes.on_device(data, name)
    if name not in DTYPES:
        raise ValueError(f"JAX has no dtype {name}")
    if jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype:
        raise ValueError(
            f"it is {name}, which JAX would cut to 32 bits. "
            "Call jax.config.update('jax_enable_x64', True) first"
        )
    # Only a Python number makes a weak type, and an update keeps it.
    blank = jnp.full(data.shape, data.dtype.type(0).item()) if weak else None
    if blank is not None and blank.dtype == data.dtype:
        return blank.at[...].set(data)
    return jax.device_put(data)


def _part_of_complex(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else None


def _is_float(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def to_text(array: np.ndarray) -> Any:
    """Nested lists of JSON values, from which `from_text` gets the same bits."""
    if array.dtype.names and array.size:
        return [to_text(array[field]) for field in array.dtype.names]
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "latin-1")
    array = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
    if array.size == 0:
        return []
    if (part := _part_of_complex(array.dtype)) is not None:
        array = np.ascontiguousarray(array).view(part).reshape(*array.shape, 2)
    if array.dtype.kind in "Mm":
        array = array.view(np.int64)
    if not _is_float(array.dtype):
        return array.tolist()
    flat = np.ascontiguousarray(array).reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    with np.errstate(all="ignore"):
        exact = flat.astype(np.float64)
        short = flat.astype(str).astype(np.float64) if flat.dtype.char in "ef" else exact
        values = np.where(short.astype(flat.dtype) == flat, short, exact).astype(object)
        spelled = {
            int(np.array(float(word)).astype(flat.dtype).view(bits.dtype)): word
            for word in reversed(_NOT_FINITE)
        }
    for i in np.flatnonzero(~np.isfinite(exact)):
        values[i] = spelled.get(int(bits[i]), hex(bits[i]))  # a NaN may carry a payload
    return values.reshape(array.shape).tolist()


def from_text(values: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    if values == [] and 0 in shape:
        return np.zeros(shape, dtype)
    if dtype.names:
        return _records(values, shape, dtype)
    if dtype.kind == "S":
        text = from_text(values, shape, np.dtype(f"U{dtype.itemsize}"))
        return np.asarray(np.strings.encode(text, "latin-1"), dtype)
    if not dtype.isnative:
        return from_text(values, shape, dtype.newbyteorder("=")).astype(dtype)
    if (part := _part_of_complex(dtype)) is not None:
        return from_text(values, (*shape, 2), part).view(dtype).reshape(shape)
    if dtype.kind in "Mm":
        return from_text(values, shape, np.dtype(np.int64)).view(dtype)
    flat = [values]
    for axis, length in enumerate(shape):
        if not all(type(row) is list and len(row) == length for row in flat):
            raise ValueError(
                f"$value does not have the shape {list(shape)}: axis {axis} needs lists of {length}"
            )
        flat = [item for row in flat for item in row]
    if _is_float(dtype):
        return _floats(flat, dtype).reshape(shape)
    if dtype.kind == "U":
        wrong = [x for x in flat if type(x) is not str or len(x) > dtype.itemsize // 4]
    else:
        low, high = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        kinds = (int, float, bool) if dtype.kind == "b" else (int, float)
        wrong = [x for x in flat if type(x) not in kinds or not low <= x <= high or x % 1]
        flat = flat if wrong else list(map(int, flat))
    if wrong:
        raise ValueError(f"$value holds {wrong[0]!r:.60}, which does not fit {dtype}")
    return np.array(flat, dtype).reshape(shape)


def _records(columns: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    fields = dtype.names or ()
    if type(columns) is not list or len(columns) != len(fields):
        raise ValueError(f"$value needs a list with the values of each of the fields {fields}")
    array = np.zeros(shape, dtype)
    for field, column in zip(fields, columns, strict=True):
        array[field] = from_text(column, shape + dtype[field].shape, dtype[field].base)
    return array


def _floats(flat: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    payloads = {}
    for i, item in enumerate(flat):
        if type(item) is str and re.fullmatch(f"0x[0-9a-f]{{1,{2 * dtype.itemsize}}}", item):
            payloads[i], flat[i] = int(item, 16), math.nan
        elif type(item) not in (int, float) and item not in _NOT_FINITE:
            raise ValueError(f"$value holds {item!r:.60}, which is not a number")
    wide = np.array(list(map(float, flat)), np.float64)
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
        lost = np.isfinite(wide) & ~np.isfinite(result.astype(np.float64))
    if lost.any():
        raise ValueError(f"$value holds {wide[lost][0]}, which does not fit {dtype}")
    for i, bits in payloads.items():
        result.view(f"u{dtype.itemsize}")[i] = bits
    return result
