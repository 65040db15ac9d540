"""One trace of a jitted function, with its guards and the two ways to run it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import jax

from statevar import _jax
from statevar.core.cell import Cell
from statevar.core.frames import binding_of
from statevar.engine.arguments import Split
from statevar.engine.blueprint import birth
from statevar.engine.capture import StagingFrame, commit, named, read_all, stage
from statevar.engine.guards import Guards, keep_alive_or_watch
from statevar.graph.callables import Recipe, function_name
from statevar.graph.walk import STATEFUL
from statevar.runtime.jit_options import JitOptions, argument_shardings, as_placed
from statevar.runtime.program import Program


class CachedTrace:
    """It keeps no module or variable alive, and calls `evict` when one of them is collected.

    Outside all transforms and stacks it runs as a `Program`, on the variables' own buffers.
    Anywhere else it reads and writes through the open frames, as the function itself would.

    Attributes:
        config: JAX's configuration when it was traced.
        build: Makes the function's result from its output arrays.
        is_reusable: False if it involves something that belongs to an enclosing trace.
    """

    def __init__(
        self,
        recipe: Recipe,
        split: Split,
        held: list[object],
        evict: Callable[[CachedTrace | None], None],
    ) -> None:
        """`held` has the objects in the cache key, and gains the others that a call needs alive."""
        self.config = _jax.config_token()
        self.program: Program | None = None
        self._name = function_name(recipe.fn)

        def call(*arrays: jax.Array) -> object:
            args, keywords = split.join(arrays)
            return recipe.fn(*args, **dict(keyword.popitem() for keyword in keywords))

        call.__name__ = self._name
        in_shardings = argument_shardings(split, recipe.options.get("in_shardings"))
        frame = StagingFrame()
        self._staged, outer = stage(call, list(map(as_placed, split.arrays, in_shardings)), frame)
        held += outer

        blueprint = self._staged.blueprint
        self.build = blueprint.build if blueprint.steps else blueprint.tree.unflatten
        self.returns_none = blueprint.tree == jax.tree.structure(None)
        self._options = JitOptions.of(recipe, split, blueprint)

        observations = list(frame.observations.values())
        self.guards = Guards(observations, frame.types)
        used = [*held, *frame.held]
        used += [cell.variable() for cell in frame.types]
        used += [observation.owner for observation in observations]
        self.is_reusable = not any(map(_belongs_to_a_trace, (*used, *self._staged.closure)))
        me = weakref.ref(self)  # the callback must not keep this trace alive in a cycle
        self._references = keep_alive_or_watch(used, lambda _: evict(me()))

    @functools.cached_property
    def _fingerprint(self) -> _jax.Fingerprint:
        return _jax.Fingerprint(self._staged.jaxpr)

    def compiled(self) -> Program:
        if self.program is None:
            self.program = Program(
                self._staged, self._fingerprint, self.config, self._name, self._options
            )
        return self.program

    @functools.cached_property
    def _traceable(self) -> jax.stages.Wrapped:
        """A `jax.jit` that JAX can differentiate and batch, and caches the results of."""
        staged = self._staged
        jaxpr = staged.jaxpr  # JAX's caches keep `pure`, which so must not hold any cell
        pure = named(lambda *inputs: tuple(_jax.eval_jaxpr(jaxpr, *inputs)), self._name)
        shardings = self._options.shardings(len(staged.closure), [None] * len(staged.writes))
        return jax.jit(pure, **shardings)

    def call_through_frames(self, arrays: Sequence[object]) -> Sequence[jax.Array]:
        staged = self._staged
        written = set(staged.writes)
        for cell in staged.touched:  # they join open stacks, and misuse is refused before running
            binding_of(cell, cell in written)
        results = self._traceable(*staged.closure_given(read_all(staged.reads)), *arrays)
        if not _jax.is_staging() and self._fingerprint.has_callbacks:
            jax.effects_barrier()
        writes, outputs = staged.separate(results)
        commit(writes)
        return outputs


def _belongs_to_a_trace(obj: object) -> bool:
    if isinstance(obj, STATEFUL):
        return birth(obj).home is not None
    return isinstance(obj, _jax.Tracer) or (isinstance(obj, Cell) and obj.home is not None)
