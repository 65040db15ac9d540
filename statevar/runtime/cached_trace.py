"""One trace of a jitted function, with its guards and the two ways to run it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from statevar import _jax
from statevar.cells.cell import Cell
from statevar.cells.frames import binding_of, note_in_place
from statevar.cells.watch_state import HasWatchState
from statevar.engine.arguments import Args, Kwargs, Split
from statevar.engine.capture import Staged, StagingFrame, commit, named, read_all, stage
from statevar.engine.changes import ModeChange, change_modes
from statevar.graph.callables import Function, Recipe, function_name
from statevar.guards import Guards, Reason, accepting_own_changes, taking_notes
from statevar.runtime import verification
from statevar.runtime.callbacks import watching_callbacks
from statevar.runtime.executable import StaleConfig
from statevar.runtime.jit_options import JitOptions, argument_shardings, as_placed, donated_arrays
from statevar.runtime.program import Program
from statevar.runtime.settings import settings


class CachedTrace:
    """It keeps no module or variable alive, and calls `evict` when one of them is collected.

    Outside all transforms and stacks it runs as a `Program`, on the variables' own buffers.
    Anywhere else it reads and writes through the open frames, as the function itself would.

    Attributes:
        config: JAX's configuration when it was traced.
        build: Makes the function's result from its output arrays. See also `finish`.
        is_reusable: False if it involves something that belongs to an enclosing trace.
        is_lasting: False too if it adds to a module, which the next call then finds changed.
    """

    def __init__(
        self,
        recipe: Recipe,
        split: Split,
        held: list[object],
        evict: Callable[[CachedTrace | None, Reason | None], None],
    ) -> None:
        """`held` has the objects in the cache key, and gains the others that a call needs alive."""
        self.program: Program | None = None
        self._name = function_name(recipe.fn)
        frame = StagingFrame(may_add=True)
        is_watching = recipe.options.get("watch")
        is_watching = settings.watch if is_watching is None else bool(is_watching)
        with accepting_own_changes(), taking_notes(is_watching) as notebook:
            self.staged, outer = stage_call(recipe, split, frame)
        self._outline = verification.outline(self.staged) if settings.verify else None
        self.config = _jax.current_config()
        self._in_place = frame.in_place
        given = [recipe.fn, *split.objects()]
        me = weakref.ref(self)  # the callbacks must not keep this trace alive in a cycle
        self._references = _keep_alive_or_watch(held, lambda _: evict(me(), None))
        held += outer

        blueprint = self.staged.blueprint
        self.build: Function = blueprint.build if blueprint.steps else blueprint.unflatten
        self.returns_none = blueprint.tree == jax.tree.structure(None) and not blueprint.steps
        if self.staged.mode_changes:
            self.build = functools.partial(_with_modes, self.staged.mode_changes, self.build)
            self.returns_none = False
        self._options = JitOptions.of(recipe, split, blueprint)

        self._resizable = frame.overwritten.difference(self.staged.reads)
        self._resizable.intersection_update(self.staged.writes)
        observations = list(frame.observations.values())
        self.guards = Guards(
            notebook,
            observations,
            frame.types,
            self._resizable,
            [*given, *outer],
            lambda reason: evict(me(), reason),
        )
        if not is_watching:  # the trace around this one has not seen what the guards cover
            self.guards.replay()
        used = [*held, *frame.types, *(observation.owner for observation in observations)]
        self.is_reusable = not any(map(_belongs_to_a_trace, (*used, *self.staged.closure)))
        self.is_lasting = self.is_reusable and blueprint.changes is None

    def finish(self, outputs: Sequence[object], nnx_objects: Sequence[object]) -> Any:
        """`build`, for a call that may have unwrapped NNX objects among its arguments."""
        if not nnx_objects:
            return self.build(outputs)
        change_modes(self.staged.mode_changes)
        return self.staged.blueprint.build(outputs, originals=nnx_objects)

    def verify(self, recipe: Recipe, split: Split) -> None:
        """Raise unless the function, traced again, computes the same."""
        with accepting_own_changes(), taking_notes(is_watching=True):
            staged, _ = stage_call(recipe, split, StagingFrame(may_add=True))
        if self._outline is not None:
            verification.require_same(self._outline, verification.outline(staged), self._name)

    def stale_array(self) -> str | None:
        staged = self.staged
        return self.guards.stale_array([*staged.closure, *_jax.inner_constants(staged.jaxpr)])

    @functools.cached_property
    def _fingerprint(self) -> _jax.Fingerprint:
        return _jax.Fingerprint(self.staged.jaxpr)

    def compiled(self) -> Program:
        if self.program is None:
            self.program = Program(
                self.staged,
                self._fingerprint,
                self.config,
                self._name,
                self._options,
                resizes=bool(self._resizable),
            )
        return self.program

    def call_as_program(self, arrays: Sequence[object]) -> Sequence[jax.Array]:
        """The caller has checked that JAX's configuration is this trace's."""
        if self.program is not None:
            try:
                return self.program.run(arrays)
            except StaleConfig:
                _jax.reset_dispatch(self.program.executable)
        return self.compiled().run_first(arrays)

    @functools.cached_property
    def _traceable(self) -> jax.stages.Wrapped:
        """A `jax.jit` that JAX can differentiate and batch, and caches the results of."""
        staged = self.staged
        jaxpr = staged.jaxpr  # JAX's caches keep `pure`, which so must not hold any cell
        pure = named(lambda *inputs: tuple(_jax.eval_jaxpr(jaxpr, *inputs)), self._name)
        shardings = self._options.shardings(len(staged.closure), [None] * len(staged.writes))
        return jax.jit(pure, **shardings)

    def call_through_frames(self, arrays: Sequence[object]) -> Sequence[jax.Array]:
        staged = self.staged
        written = set(staged.writes)
        for cell in staged.touched:  # they join open stacks, and misuse is refused before running
            binding_of(cell, cell in written)
        for cell, site in self._in_place.items():
            note_in_place(cell, site)
        inputs = *staged.closure_given(read_all(staged.reads)), *arrays
        if not _jax.is_staging() and self._fingerprint.has_callbacks:
            with watching_callbacks(staged.reads, staged.writes):
                results = jax.block_until_ready(self._traceable(*inputs))
        else:
            results = self._traceable(*inputs)
        writes, outputs = staged.separate(results)
        commit(writes)
        return outputs


def call_with(fn: Function, arguments: tuple[Args, list[Kwargs]]) -> object:
    """Each keyword has a dict of its own, since JAX would sort those of one dict."""
    args, keywords = arguments
    return fn(*args, **dict(keyword.popitem() for keyword in keywords))


def stage_call(recipe: Recipe, split: Split, frame: StagingFrame) -> tuple[Staged, list[object]]:
    """Trace a jitted function. `split` has its arguments, and a dict for each keyword."""

    def call(*arrays: jax.Array) -> object:
        arguments, frame.copies = split.lend(arrays)
        if frame.copies is not None:
            frame.copies.spent = {id(arrays[number]) for number in donated_arrays(recipe, split)}
        return call_with(recipe.fn, arguments)

    call.__name__ = function_name(recipe.fn)
    in_shardings = argument_shardings(split, recipe.options.get("in_shardings"))
    _jax.renew_caches()  # code that JAX has cached must run again, to be followed
    return stage(call, list(map(as_placed, split.arrays, in_shardings)), frame)


def _belongs_to_a_trace(obj: object) -> bool:
    if isinstance(obj, HasWatchState):
        return obj._watch_state.home is not None
    return isinstance(obj, _jax.Tracer) or (isinstance(obj, Cell) and obj.home is not None)


def _keep_alive_or_watch(objects: Iterable[Any], on_death: Callable[[Any], None]) -> list[Any]:
    """References that keep ids meaningful: weak where possible, so that models can be dropped."""
    return [weakref.ref(obj, on_death) if type(obj).__weakrefoffset__ else obj for obj in objects]


def _with_modes(changes: list[ModeChange], build: Function, outputs: Sequence[object]) -> object:
    change_modes(changes)
    return build(outputs)
