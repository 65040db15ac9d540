"""NNX layers that report their calls and what they sow, while something intercepts a model."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx

from statevar.models.interception import LayerCall, intercepted, is_sowing_wanted, report_sown
from statevar.state.module import Module

#: The attribute of such a layer that holds its `Observed`.
OBSERVED_AS = "_statevar_layer"


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    mirror: Module
    #: False of the mirror that was called, since that call has been reported already.
    is_inner: bool


@functools.cache
def observed_class(cls: Any) -> Any:
    """It has to be a subclass, since Python finds `__call__` on the class."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        observed = vars(self)[OBSERVED_AS]
        run = functools.partial(cls.__call__.__get__(self), *args, **kwargs)
        if not observed.is_inner:
            return run()
        return intercepted(LayerCall(observed.mirror, "__call__", cls), run)

    def sow(
        self: Any, variable_type: Any, name: str, value: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if is_sowing_wanted():
            report_sown(vars(self)[OBSERVED_AS].mirror, name, value)
        # A variable that is there already is state of the model's, and goes on changing.
        return name not in vars(self) or cls.sow(self, variable_type, name, value, *args, **kwargs)

    members: dict[str, Any] = {"sow": sow}
    if any("__call__" in vars(base) for base in cls.__mro__):
        # NNX inspects the signatures of layers to decide which keywords they get.
        members["__call__"] = functools.wraps(cls.__call__, updated=())(__call__)
    return type(cls)(cls.__name__, (cls,), members, pytree=jax.tree_util.is_tree_node(cls))


def is_sown(value: object) -> bool:
    return isinstance(value, nnx.Intermediate) and isinstance(value.get_raw_value(), tuple)
