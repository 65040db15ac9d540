"""What Flax's classes and NNX's filters mean for our variables and modules.

Flax is slow to import. A user who has one of its classes at hand has imported it already.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from statevar._util.attributes import attributes
from statevar.state.variable import TrainVar, Variable


def nnx_type(variable: Variable) -> Any:
    """The NNX class that a variable came from or would become. None stands for a bare array."""
    nnx = sys.modules["flax.nnx"]
    default = nnx.Param if isinstance(variable, TrainVar) else nnx.Variable
    return getattr(variable, "nnx_type", nnx.RngKey if variable._is_stream else default)


def is_instance(obj: object, cls: type) -> bool:
    """Whether a variable or module is of this class, or stands for a Flax object that is."""
    if isinstance(obj, cls):
        return True
    if isinstance(obj, Variable):
        flax_type = nnx_type(obj) if is_variable_type(cls) else None
    elif _is_linen_type(cls):
        flax_type = type(attributes(obj).get("module"))
    else:
        flax_type = getattr(type(obj), "nnx_type", None)
    return flax_type is not None and issubclass(flax_type, cls)


def is_variable_type(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_linen_type(given: object) -> bool:
    base = getattr(sys.modules.get("flax.linen"), "Module", ())
    return isinstance(given, type) and issubclass(given, base)


def is_nnx_filter(given: object) -> bool:
    return type(given).__module__ == "flax.nnx.filterlib"


def ask(nnx_filter: Any, path: str, variable: Variable) -> bool:
    """NNX's filters take a path in parts, and look for a tag among the variable's attributes."""
    parts = tuple(int(part) if part.isdecimal() else part for part in path.split("."))
    metadata = attributes(variable) | getattr(variable, "_nnx_metadata", {})
    return bool(nnx_filter(parts, types.SimpleNamespace(**metadata)))


def why_idle(given: object) -> str | None:
    """The likely reason, if this filter should select nothing."""
    if _is_linen_type(given):
        return "The layers inside a Linen module have no known class. Use a glob on their paths."
    if is_nnx_filter(given) and type(given).__name__ == "WithTag":
        return "To NNX's filters a string is a tag. For a glob, use sv.Not or a tuple."
    return None


def is_random_stream(member: object) -> bool:
    """NNX keeps a stream as a module, with variables for a key and a counter."""
    bases = getattr(getattr(member, "nnx_type", None), "__mro__", ())
    names = {base.__name__ for base in bases if base.__module__.startswith("flax.")}
    return not names.isdisjoint({"Rngs", "RngStream", "RngState"})
