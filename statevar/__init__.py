"""Mutable state for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from statevar._compat import unpickle
from statevar.cells.cell import BATCH_AXIS
from statevar.errors import (
    CheckpointError,
    DTypeError,
    MathError,
    RetraceWarning,
    ShapeError,
    StaleReadWarning,
    StateError,
    StateWarning,
    TraceError,
)
from statevar.graph.filters import Not, variables
from statevar.graph.own_terms import constrained
from statevar.models.capturing import capture
from statevar.models.mapping import map_values
from statevar.models.priors import log_prior
from statevar.models.sampling import sample_priors
from statevar.models.selecting import freeze, modules, unfreeze
from statevar.models.stacking import stack_modules
from statevar.models.swapping import temporarily
from statevar.runtime.settings import configure
from statevar.state.constraints import interval, positive
from statevar.state.containers import VarDict, VarList, var_dict, var_list
from statevar.state.module import Module
from statevar.state.random import RandomState
from statevar.state.stack import VariableStack
from statevar.state.variable import Parameter, TrainVar, Variable
from statevar.state.view import VariableView
from statevar.transforms.as_function import as_function
from statevar.transforms.autodiff import (
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    value_and_grad,
    vector_grad,
    vjp,
)
from statevar.transforms.batching import vmap
from statevar.transforms.branches import cond, switch
from statevar.transforms.exporting import export
from statevar.transforms.jit import jit
from statevar.transforms.loops import for_loop, fori_loop, scan, while_loop
from statevar.transforms.placement import shard
from statevar.transforms.pure import pure
from statevar.transforms.sharding import shard_map
from statevar.transforms.staging import checkify, eval_shape, make_jaxpr, remat

if TYPE_CHECKING:
    from statevar import typing as typing
    from statevar.checkpoints.checkpointer import Checkpointer
    from statevar.checkpoints.exporting import save_safetensors
    from statevar.checkpoints.save_restore import load_arrays, restore, save
    from statevar.interop.linen import from_linen
    from statevar.interop.nnx import from_nnx, to_nnx
    from statevar.interop.orbax_item import OrbaxItem
    from statevar.model_files.codecs import Codec, register_codec
    from statevar.model_files.save_load import describe, load_model, save_model
    from statevar.optim.optimizer import Optimizer
    from statevar.reports.plot import plot_network
    from statevar.reports.statistics import stats
    from statevar.reports.summary import print_summary, summary

__version__ = "0.3.0"

# These load on first use, since they bring in TensorStore, Flax, Optax or a renderer.
_LAZY = {
    "Checkpointer": "checkpoints.checkpointer",
    "Codec": "model_files.codecs",
    "Optimizer": "optim.optimizer",
    "OrbaxItem": "interop.orbax_item",
    "describe": "model_files.save_load",
    "from_linen": "interop.linen",
    "from_nnx": "interop.nnx",
    "load_arrays": "checkpoints.save_restore",
    "load_model": "model_files.save_load",
    "plot_network": "reports.plot",
    "print_summary": "reports.summary",
    "register_codec": "model_files.codecs",
    "restore": "checkpoints.save_restore",
    "save": "checkpoints.save_restore",
    "save_model": "model_files.save_load",
    "save_safetensors": "checkpoints.exporting",
    "stats": "reports.statistics",
    "summary": "reports.summary",
    "to_nnx": "interop.nnx",
}

__all__ = [
    "BATCH_AXIS",
    "CheckpointError",
    "Checkpointer",
    "Codec",
    "DTypeError",
    "MathError",
    "Module",
    "Not",
    "Optimizer",
    "OrbaxItem",
    "Parameter",
    "RandomState",
    "RetraceWarning",
    "ShapeError",
    "StaleReadWarning",
    "StateError",
    "StateWarning",
    "TraceError",
    "TrainVar",
    "VarDict",
    "VarList",
    "Variable",
    "VariableStack",
    "VariableView",
    "as_function",
    "capture",
    "checkify",
    "cond",
    "configure",
    "constrained",
    "describe",
    "eval_shape",
    "export",
    "for_loop",
    "fori_loop",
    "freeze",
    "from_linen",
    "from_nnx",
    "grad",
    "hessian",
    "interval",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "load_arrays",
    "load_model",
    "log_prior",
    "make_jaxpr",
    "map_values",
    "modules",
    "plot_network",
    "positive",
    "print_summary",
    "pure",
    "register_codec",
    "remat",
    "restore",
    "sample_priors",
    "save",
    "save_model",
    "save_safetensors",
    "scan",
    "shard",
    "shard_map",
    "stack_modules",
    "stats",
    "summary",
    "switch",
    "temporarily",
    "to_nnx",
    "unfreeze",
    "unpickle",
    "value_and_grad",
    "var_dict",
    "var_list",
    "variables",
    "vector_grad",
    "vjp",
    "vmap",
    "while_loop",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "typing":
            return importlib.import_module("statevar.typing")
        if name not in _LAZY:
            raise AttributeError(f"module 'statevar' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"statevar.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "typing"]
