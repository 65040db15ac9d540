"""How modules and variables appear in treescope."""

from __future__ import annotations

from typing import Any

import treescope.formatting_util
import treescope.repr_lib

from statevar.core.attributes import attributes
from statevar.core.convert import Placeholder
from statevar.core.frames import current_frame, peek
from statevar.core.variable import Variable
from statevar.core.view import VariableView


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
    binding = peek(variable._cell, current_frame())
    value = binding.shared()
    if isinstance(value, Placeholder):
        value = value.leaf
    axes = {"batch_axis": binding.layout.batch_axis, "axis_names": binding.layout.axis_names}
    return {"value": value} | {name: given for name, given in axes.items() if given is not None}
