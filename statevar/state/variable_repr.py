"""The `repr` of a variable. It is no read: it joins no stack, and works under plain JAX."""

from __future__ import annotations

from typing import Any

from statevar import _jax
from statevar._util.attributes import attributes
from statevar.cells.cell import Cell
from statevar.cells.convert import Placeholder, type_name
from statevar.cells.frames import current_frame, peek
from statevar.state.constraints import transform_name
from statevar.state.forms import Form

_MOST_SHOWN = 8


def variable_repr(variable: Any) -> str:
    form, cells = variable._in_effect()
    fields = []
    for cell, label, unit in zip(cells, form.labels, form.units, strict=True):
        text = " ".join(filter(None, [", ".join(_described(cell, form)), unit]))
        fields.append(f"{label}: {text}" if label else text)
    text = "; ".join(fields)
    if form.transform is not None:
        text += f", transform={transform_name(form.transform)}"
    for name in ("batch_axis", "axis_names"):
        if getattr(variable._layout, name) is not None:
            text += f", {name}={getattr(variable._layout, name)}"
    if attributes(variable).get("trainable") is False:
        text += ", trainable=False"
    return f"{type(variable).__name__}({text})"


def _described(cell: Cell, form: Form) -> list[str]:
    binding = peek(cell, current_frame())
    if binding.aval is None:
        return [repr(binding.value.leaf)]
    if isinstance(binding.value, Placeholder):
        return [type_name(binding.aval), "abstract"]
    is_traced = isinstance(binding.value, _jax.Tracer)
    if binding.aval.size > _MOST_SHOWN or is_traced or cell.is_stream:
        return [type_name(binding.aval)]
    if not binding.shared().is_fully_addressable:
        return [type_name(binding.aval)]
    with _jax.outside_traces():
        value = form.presented(binding.shared())
    return [type_name(value.aval), " ".join(str(value).split())]
