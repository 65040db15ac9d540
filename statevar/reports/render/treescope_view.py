"""How modules and variables appear in treescope."""

from __future__ import annotations

from typing import Any

import treescope.formatting_util
import treescope.repr_lib

from statevar._util.attributes import attributes
from statevar.cells.convert import Placeholder
from statevar.cells.frames import current_frame, peek
from statevar.state.variable import Variable
from statevar.state.view import VariableView


def render(obj: Any, path: str | None, subtree_renderer: Any) -> Any:
    """The result of `__treescope_repr__` for a module or a variable."""
    fields = _variable_fields(obj) if isinstance(obj, Variable) else {}
    fields |= {name: value for name, value in attributes(obj).items() if not name.startswith("_")}
    return treescope.repr_lib.render_object_constructor(
        type(obj),
        fields,
        path,
        subtree_renderer,
        color=treescope.formatting_util.color_from_string(type(obj).__qualname__),
    )


def _variable_fields(variable: Variable) -> dict[str, Any]:
    if isinstance(variable, VariableView):
        return {"origin": variable.origin, "index": variable.index}
    # Peeking is no read: looking at a variable joins no stack, and is allowed under plain JAX.
    form, cells = variable._in_effect()
    arrays = []
    for cell in cells:
        value = peek(cell, current_frame()).shared()
        arrays.append(value.leaf if isinstance(value, Placeholder) else form.presented(value))
    batch_axis, axis_names, *_ = variable._layout
    given = {"transform": form.transform, "batch_axis": batch_axis, "axis_names": axis_names}
    return {"value": form.stored(arrays)} | {k: x for k, x in given.items() if x is not None}
