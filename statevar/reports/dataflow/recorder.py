"""Leaving the marks of a model's layer calls in its jaxpr.

Each call runs in a name scope of its own, and what it returns passes through a named identity.
Both survive any nesting of transforms, so the jaxpr alone says which calls there were.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from statevar._util import trees
from statevar._util.trees import PyTree, is_stateful
from statevar.models.interception import Interceptor, LayerCall, Run, known_as
from statevar.reports.dataflow.layers import Anatomy, Layer
from statevar.state.variable import Variable

#: Starts the name of a call's scope, and of its marks. The call's number follows.
TAG = "statevar_call_"


@dataclasses.dataclass
class TracedCall:
    """One run of a layer's Python code. JAX may drop it, or use it more than once."""

    layer: Layer
    method: str
    #: The result with a shape for each array, as the caller got it.
    output_shape: Any = None
    #: The size of each marked array, which is larger in the jaxpr under `vmap`.
    sizes: list[int] = dataclasses.field(default_factory=list)


class Recorder(Interceptor):
    def __init__(self, structure: Anatomy) -> None:
        self.structure = structure
        self.calls: list[TracedCall] = []
        self.running: list[Layer] = []

    def on_call(self, call: LayerCall, run: Run) -> PyTree:
        key = known_as(call.module, self.structure.modules)
        if key is None:
            return run()
        layer = self.structure.modules[key][1].at(call.path)
        if call.path:
            layer.type = type(call.linen_layer).__name__
        return self.record(layer, call.method, run)

    def record(self, layer: Layer, method: str, run: Callable[[], PyTree]) -> PyTree:
        if self.running and self.running[-1] is layer:  # a helper method, or `super()`
            return run()
        call, tag = TracedCall(layer, method), f"{TAG}{len(self.calls)}"
        self.calls.append(call)
        self.running.append(layer)

        def marked(leaf: object) -> object:
            if not isinstance(leaf, jax.Array):
                return leaf
            call.sizes.append(leaf.size)
            return checkpoint_name(leaf, tag)

        try:
            with jax.named_scope(tag):
                result = mapped(marked, run())
                if not call.sizes:
                    checkpoint_name(False, tag)
        finally:
            self.running.pop()
        call.output_shape = _shapes(result)
        return result


def mapped(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """What holds no array stays the very object that the model gave or was given."""
    return trees.map_leaves(function, tree, is_stateful, keep_unchanged=True)


def _shapes(result: PyTree) -> PyTree:
    """A shape for an array, a list or dict of them for a container, and None without arrays."""
    if isinstance(result, jax.Array | Variable):
        return tuple(result.shape)
    if isinstance(result, dict):
        by_key = {key: _shapes(item) for key, item in result.items()}
        return {key: shape for key, shape in by_key.items() if shape is not None} or None
    items = result
    if not isinstance(result, tuple | list):
        items = [x for x in jax.tree.leaves(result, is_leaf=is_stateful) if x is not result]
    return [shape for shape in map(_shapes, items) if shape is not None] or None
