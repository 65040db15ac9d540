"""Everything that depends on how JAX traces. No other module uses `jax.core` or `jax.extend`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core, source_info_util

Trace = Any
Aval = Any
Jaxpr = Any
Tracer = jax.core.Tracer
Literal = core.Literal

PACKAGE_DIR = os.path.dirname(__file__) + os.sep
JAX_DIR = os.path.dirname(jax.__file__) + os.sep

# JAX's messages then point at the user's line, not at the operator of ours that it called.
source_info_util.register_exclusion(PACKAGE_DIR)

current_trace: Callable[[], Trace] = functools.partial(core.find_top_trace, ())
under_trace = core.set_current_trace
outside_traces = jax.core.eval_context

with outside_traces():
    EAGER: Trace = current_trace()

# These run the user's function at every call. Any other trace may record it once and cache it.
_UNCACHED_TRACES = frozenset({"BatchTrace", "JVPTrace", "LinearizeTrace"})


def enclosing_traces(trace: Trace) -> Iterator[Trace]:
    """`trace` and those it was started under. JAX cuts the chain for derivative rules."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def freezes_constants(trace: Trace) -> bool:
    return trace is not EAGER and type(trace).__name__ not in _UNCACHED_TRACES


def is_staging() -> bool:
    """Whether operations are being recorded rather than run."""
    return any(map(freezes_constants, enclosing_traces(current_trace())))


def jit_is_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def differs_by_lane(value: Any, vmap_trace: Trace) -> bool:
    """Only for the wording of an error: `out_axes=None` makes JAX check this again."""
    is_ours = getattr(value, "_trace", None) is vmap_trace
    return is_ours and getattr(value, "batch_dim", None) is not None


def in_callback() -> bool:
    """Whether JAX is running a host callback in this thread. Slow, so for error paths only."""
    frame: Any = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(JAX_DIR) and file.endswith(("callback.py", "debugging.py")):
            return True
        frame = frame.f_back
    return False


def varying_axes(aval: Aval) -> frozenset[Any]:
    """The mesh axes along which a value under `shard_map` may differ."""
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset(aval.vma if manual is None else manual.varying)


def array_aval(shape: Sequence[int], dtype: Any) -> Aval:
    return jax.core.ShapedArray(tuple(shape), dtype)


def row_aval(aval: Aval) -> Aval:
    """The type of `x[0]`, as `lax.scan` hands it to its body."""
    return core.mapped_aval(aval.shape[0], 0, aval)


_slot = core.Primitive("statevar_slot")
_slot.def_abstract_eval(lambda *, aval: aval)


def new_slot(trace: Trace, aval: Aval) -> Any:
    """A tracer of `trace` that stands for a value which is supplied later."""
    with under_trace(trace):
        return _slot.bind(aval=aval)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)  # type: ignore[attr-defined]


def open_jaxpr(closed: Jaxpr) -> Jaxpr:
    """The same computation with its constants as leading inputs, and none of their values."""
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    is_high = jaxpr.is_high
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info, is_high)


def inlined(jaxpr: Jaxpr, wanted: Callable[[Jaxpr], bool]) -> Jaxpr:
    """With the equations of some inner `jit`s in place of their calls."""
    eqns: list[Any] = []

    def renamed(atoms: Sequence[Any], names: dict[Any, Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]

    outer: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        operands = renamed(eqn.invars, outer)
        if not (_is_plain_call(eqn) and wanted(inner := eqn.params["jaxpr"].jaxpr)):
            eqns.append(eqn.replace(invars=operands))
            continue
        names = dict(zip(inner.invars, operands, strict=True))
        for step in inner.eqns:  # several calls may share them, so each gets its own results
            names.update({var: core.Var(var.aval) for var in step.outvars})
            inputs, results = renamed(step.invars, names), renamed(step.outvars, names)
            eqns.append(step.replace(invars=inputs, outvars=results))
        outer.update(zip(eqn.outvars, renamed(inner.outvars, names), strict=True))
    return part_of(jaxpr, eqns, renamed(jaxpr.outvars, outer))


def _is_plain_call(eqn: Any) -> bool:
    if eqn.primitive.name != "jit" or eqn.params["jaxpr"].consts:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def part_of(jaxpr: Jaxpr, eqns: list[Any], results: list[Any]) -> Jaxpr:
    debug_info = jaxpr.debug_info._replace(result_paths=None)
    return core.Jaxpr([], jaxpr.invars, results, eqns, jaxpr.effects, debug_info, jaxpr.is_high)


def eval_jaxpr(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


@jax.tree_util.register_static
class _ConfigToken:
    pass


_token_probe = jax.jit(lambda: _ConfigToken())


def config_token() -> object:
    """The same object for as long as JAX itself would reuse a trace (x64, mesh, precision...)."""
    return _token_probe.eval_shape()
