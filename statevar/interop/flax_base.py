"""What reports and model files know of wrapped Flax modules. It imports no Flax, which is slow."""

from __future__ import annotations

from statevar.state.module import Module


class FlaxWrapper(Module):
    """The base of what `from_nnx` and `from_linen` make."""

    def _scopes(self) -> dict[int, str]:
        """By a variable's id, the path of the layer that owns it, where that is no module."""
        return {}
