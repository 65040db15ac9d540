"""How a report sees the layers that Flax calls inside a wrapped module. It imports no Flax."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

from statevar.graph.module import Module


class InnerLayer(NamedTuple):
    """A layer whose `__call__` Flax runs, so that no `Module.__call__` does."""

    #: For NNX, the module that stands for the layer. For Linen, the wrapper around it.
    module: Module
    #: The layer's path below `module`; empty for NNX.
    path: str
    type_name: str
    #: A target with the variables of the layer and of those below it.
    target: Any


Observer = Callable[[InnerLayer, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

#: While set, each such call becomes `observer(layer, call, args, kwargs)`, which must return
#: `call(*args, **kwargs)`. The call of the wrapper itself is not reported.
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
