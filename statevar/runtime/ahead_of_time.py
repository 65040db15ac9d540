"""What `trace`, `lower` and `compile` give: JAX's own objects, with a call like ours."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from statevar import _jax
from statevar._util.attributes import MISSING
from statevar._util.user_code import warn
from statevar.cells.convert import is_numeric
from statevar.cells.frames import current_frame, current_trace
from statevar.engine.arguments import Args, Kwargs, Split, Static, mark_static
from statevar.errors import StateError, TraceError
from statevar.graph.callables import Function, parameter_names
from statevar.runtime.cached_trace import CachedTrace
from statevar.runtime.jit_options import Chosen


class LoweredCall:
    """Recognises the calls that differ from the lowered one in nothing but their arrays.

    Attributes:
        bound: What goes before the arguments of each call: the `self` of a bound method.
    """

    def __init__(
        self,
        fn: Function,
        split: Callable[[Args, Kwargs], Split],
        static: Chosen,
        args: Args,
        kwargs: Kwargs,
        held: list[object],
    ) -> None:
        """`held` has the objects that the trace knows by id."""
        self.bound: Args = ()
        self._fn = fn
        self._split, self._held, self._count = split, held, len(args)
        self._key = split(args, kwargs).key_without_arrays(held)
        marked, _ = mark_static(args, {}, static.positions)
        self._static = {i: arg.value for i, arg in enumerate(marked) if isinstance(arg, Static)}
        self._keywords = {
            name: x if name in static.names else MISSING for name, x in kwargs.items()
        }

    def could_be_own(self, args: Args) -> bool:
        """Whether the function has a parameter for each of these."""
        return self._count < len(self.bound) + len(args) <= len(parameter_names(self._fn))

    def split_of(self, args: Args, kwargs: Kwargs) -> Split | None:
        """None for any other call. As in JAX, static arguments may be left out."""
        given = [*self.bound, *args]
        if len(given) + len(self._static) == self._count:
            for position, value in self._static.items():
                given.insert(position, value)
        keywords = self._keywords | kwargs  # in the order in which they were lowered
        if len(given) != self._count or any(x is MISSING for x in keywords.values()):
            return None
        split = self._split(tuple(given), keywords)
        return split if split.key_without_arrays([]) == self._key else None


class Traced(jax.stages.Traced):
    """It has none of the fields of its base, so the inherited methods use those of `_of_jax`."""

    def __init__(self, trace: CachedTrace, arrays: Sequence[object], call: LoweredCall) -> None:
        self._trace, self._lowered_call = trace, call
        self._of_jax = trace.compiled().trace(arrays)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_of_jax"), name)

    def _bound_to(self, instance: object) -> Self:
        self._lowered_call.bound = (instance,)
        return self

    @property
    def out_info(self) -> Any:
        return self._trace.staged.result_shapes()

    def lower(self, **options: Any) -> Lowered:
        return Lowered(self._of_jax.lower(**options), self._trace, self._lowered_call)


class Lowered(jax.stages.Lowered):
    def __init__(self, of_jax: jax.stages.Lowered, trace: CachedTrace, call: LoweredCall) -> None:
        self._of_jax, self._trace, self._lowered_call = of_jax, trace, call

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_of_jax"), name)

    def compile(self, *args: Any, **options: Any) -> Compiled:
        return Compiled(self._of_jax.compile(*args, **options), self._trace, self._lowered_call)


class Compiled(jax.stages.Compiled):
    """Call it as the function. It updates the variables, and never traces or compiles again."""

    def __init__(self, of_jax: jax.stages.Compiled, trace: CachedTrace, call: LoweredCall) -> None:
        self._of_jax, self._trace, self._lowered_call = of_jax, trace, call
        self._program = copy.copy(trace.compiled())
        self._program.run_with(of_jax)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_of_jax"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        split = self._lowered_call.split_of(args, kwargs)
        if split is None:
            if (
                kwargs
                or len(args) != len(jax.tree.leaves(self.args_info))
                or not all(map(is_numeric, args))
            ):
                raise TypeError(
                    "A compiled function must be called with arguments of the structure that it "
                    "was lowered for, and with the same modules, variables and static values. For "
                    "others, call lower() again."
                )
            if self._lowered_call.could_be_own(args):
                warn(
                    "These arguments are not those that were lowered, but are as many as the "
                    "program's inputs. So the first stand for its variables, and no variable "
                    "changes. To call the function with them, call lower() with them first."
                )
            return self._of_jax(*args)  # the flat call, on the arrays that `in_avals` lists
        if current_frame() is not None or current_trace() is not _jax.EAGER:
            raise TraceError(
                "A compiled function cannot run inside a transform or a stack. Call the jitted "
                "function there."
            )
        guards = self._trace.guards
        if not guards.hold_outside_frames() and (reason := guards.reason_against(None)):
            raise StateError(
                f"This function was compiled for a model that has changed since: {reason.text}. "
                "Call lower() and compile() again, or call the jitted function."
            )
        return self._trace.finish(self._program.run(split.arrays), split.nnx_objects)
