"""One trace of a jitted function, with its guards and the two ways to run it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from statevar import _jax
from statevar.core.cell import Cell
from statevar.core.frames import binding_of
from statevar.graph.blueprint import birth, is_stateful
from statevar.transforms.arguments import Split, spread
from statevar.transforms.capture import StagingFrame, commit, read_all, stage
from statevar.transforms.fingerprint import Fingerprint
from statevar.transforms.guards import Guards, keep_alive_or_watch
from statevar.transforms.jit_options import (
    argument_shardings,
    as_placed,
    donated_arrays,
    passed_on,
    positions_and_names,
)
from statevar.transforms.program import Program
from statevar.transforms.wrapper import Recipe


class CachedTrace:
    """It keeps no module or variable alive, and calls `evict` when one of them is collected."""

    def __init__(
        self, recipe: Recipe, split: Split, held: list[Any], evict: Callable[[Any], None]
    ) -> None:
        """`held` has the objects in the cache key, and gains the others that a call needs alive."""
        _, fn, options = recipe
        self.config = _jax.config_token()
        self.program: Program | None = None
        self._name = getattr(fn, "__name__", "function")

        def call(*arrays: Any) -> Any:
            args, keywords = split.join(arrays)
            return fn(*args, **{k: v for keyword in keywords for k, v in keyword.items()})

        call.__name__ = self._name
        in_shardings = argument_shardings(split, options.get("in_shardings"))
        frame = StagingFrame()
        self._staged, outer = stage(call, list(map(as_placed, split.arrays, in_shardings)), frame)
        blueprint = self._staged.blueprint
        self.build = blueprint.tree.unflatten if blueprint.is_plain else blueprint.build
        self.returns_none = blueprint.tree == jax.tree.structure(None)
        out_shardings = spread(options.get("out_shardings"), blueprint.tree, "out_shardings")
        self._signature = {
            "in_shardings": tuple(in_shardings),
            "out_shardings": tuple(out_shardings[leaf] for leaf in blueprint.owners),
            "donated_arguments": donated_arrays(split, *positions_and_names(fn, options, "donate")),
            "jit_options": passed_on(options),
        }
        observations = list(frame.observations.values())
        self.guards = Guards(observations, frame.types)
        variables = [cell.variable() for cell in frame.types]
        held += outer
        used = [*held, *frame.held, *variables, *(owner for owner, _, _ in observations)]
        self.is_reusable = not any(map(_belongs_to_a_trace, (*used, *self._staged.closure)))
        me = weakref.ref(self)
        self._references = keep_alive_or_watch(used, lambda _: evict(me()))

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._staged.jaxpr)

    def compiled(self) -> Program:
        if self.program is None:
            arguments = self._staged, self._fingerprint, self.config, self._name
            self.program = Program(*arguments, **self._signature)
        return self.program

    @functools.cached_property
    def _traceable(self) -> Any:
        """A `jax.jit` that JAX can differentiate and batch, and caches the results of."""
        jaxpr, signature = self._staged.jaxpr, self._signature

        def pure(*inputs: Any) -> tuple[Any, ...]:
            return tuple(_jax.eval_jaxpr(jaxpr, *inputs))

        pure.__name__ = pure.__qualname__ = self._name
        options = {}
        if any(sharding is not None for sharding in signature["in_shardings"]):
            options["in_shardings"] = (None,) * len(self._staged.closure) + signature[
                "in_shardings"
            ]
        if any(sharding is not None for sharding in signature["out_shardings"]):
            options["out_shardings"] = (None,) * len(self._staged.writes) + signature[
                "out_shardings"
            ]
        return jax.jit(pure, **options)

    def call_through_frames(self, arrays: Sequence[Any]) -> Sequence[Any]:
        staged = self._staged
        written = set(staged.writes)
        for cell in staged.touched:  # they join open stacks, and misuse is refused before running
            binding_of(cell, cell in written)
        values = read_all(staged.reads)
        closure = [values[item] if isinstance(item, Cell) else item for item in staged.closure]
        results = self._traceable(*closure, *arrays)
        if not _jax.is_staging() and self._fingerprint.has_callbacks:
            jax.effects_barrier()
        commit(dict(zip(staged.writes, results, strict=False)))
        return results[len(staged.writes) :]


def _belongs_to_a_trace(obj: Any) -> bool:
    if is_stateful(obj):
        return birth(obj).home is not None
    return isinstance(obj, _jax.Tracer) or (isinstance(obj, Cell) and obj.home is not None)
