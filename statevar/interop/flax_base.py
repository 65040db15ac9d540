"""The base of wrapped Flax modules. It imports no Flax, which is slow."""

from __future__ import annotations

from typing import Any, NoReturn

import jax

from statevar.state.module import Module

_FOR_TREE_MAP = "A module is no pytree, so in place of jax.tree.map use sv.map_values(fn, model)."


class _WrapperClass(type):
    def __repr__(cls) -> str:
        """JAX's errors have no hook, but they show the class of what is not an array."""
        return (
            f"<class '{cls.__name__}', a Flax layer wrapped as an sv.Module. It is no pytree: use "
            "statevar's transforms (sv.jit, sv.grad, sv.scan, sv.vmap...) and sv.map_values>"
        )


class FlaxWrapper(Module, metaclass=_WrapperClass):
    """The base of what `from_nnx` and `from_linen` make."""

    def _scopes(self) -> dict[int, str]:
        """By a variable's id, the path of the layer that owns it, where that is no module."""
        return {}

    def _refuse_arithmetic(self, other: Any = None) -> NoReturn:
        raise TypeError(f"Cannot compute with a whole {type(self).__name__}. {_FOR_TREE_MAP}")

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_arithmetic


def hint_for(name: str) -> str:
    """To follow the message that a module lacks this attribute."""
    return f" {_FOR_TREE_MAP}" if name in dir(jax.Array) and name[:1] != "_" else ""
