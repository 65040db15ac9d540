"""Mutable state for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from statevar.core.cell import BATCH_AXIS
from statevar.core.containers import VarDict, VarList, var_dict, var_list
from statevar.core.random import RandomState
from statevar.core.stack import VariableStack
from statevar.core.variable import Parameter, TrainVar, Variable
from statevar.core.view import VariableView
from statevar.errors import (
    CheckpointError,
    DTypeError,
    MathError,
    ShapeError,
    StaleReadWarning,
    StateError,
    TraceError,
)
from statevar.graph.filters import variables
from statevar.graph.module import Module

if TYPE_CHECKING:
    pass

__version__ = "0.1.0"

# These load on first use, since they bring in Orbax, Flax, Optax or a renderer.
_LAZY = {}

__all__ = [
    "BATCH_AXIS",
    "CheckpointError",
    "DTypeError",
    "MathError",
    "Module",
    "Parameter",
    "RandomState",
    "ShapeError",
    "StaleReadWarning",
    "StateError",
    "TraceError",
    "TrainVar",
    "VarDict",
    "VarList",
    "Variable",
    "VariableStack",
    "VariableView",
    "var_dict",
    "var_list",
    "variables",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'statevar' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"statevar.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
