"""What reports and model files know of wrapped Flax modules. It imports no Flax, which is slow."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

from statevar.engine.arguments import Args, Kwargs
from statevar.graph.callables import Function
from statevar.graph.module import Module
from statevar.graph.paths import Target


class FlaxWrapper(Module):
    """The base of what `from_nnx` and `from_linen` make."""

    def _scopes(self) -> dict[int, str]:
        """By a variable's id, the path of the layer that owns it, where that is no module."""
        return {}


class InnerLayer(NamedTuple):
    """A layer whose `__call__` Flax runs, so that no `Module.__call__` does."""

    #: For NNX, the module that stands for the layer. For Linen, the wrapper around it.
    module: Module
    #: The layer's path below `module`; empty for NNX.
    path: str
    type_name: str
    #: A target with the variables of the layer and of those below it.
    target: Target


Observer = Callable[[InnerLayer, Function, Args, Kwargs], Any]

#: While set, each such call becomes `observer(layer, call, args, kwargs)`, which must return
#: `call(*args, **kwargs)`. The call of the wrapper itself is not reported.
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
