"""Checks of what this folder takes for granted about JAX.

Where we read an attribute that may be absent, or compare a name, a rename in JAX would raise
nothing. A stale read would then pass for a safe one. So each of those is tried out once, on tiny
functions that are traced and never compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from statevar._jax import jaxprs, traces
from statevar._jax.avals import is_weak
from statevar.errors import StateError

_VECTOR = jax.ShapeDtypeStruct((2,), jnp.float32)

#: What is assumed, and whether it holds.
Finding = tuple[str, bool]


def unsupported(assumption: str) -> StateError:
    return StateError(
        f"This statevar does not work with JAX {jax.__version__}: it needs that {assumption}. "
        "Upgrade statevar, or install an earlier JAX."
    )


@functools.cache
def check_assumptions() -> None:
    """Raise if this JAX is not as expected. Once it has passed, a call costs nothing."""
    # The first use may be under any transform and any setting.
    with traces.outside_traces(), jax.disable_jit(False), jax.check_tracer_leaks(False):
        findings = [*_about_traces(), *_about_jaxprs()]
    for assumption, holds in findings:
        if not holds:
            raise unsupported(assumption)


def _about_traces() -> list[Finding]:
    findings: list[Finding] = []

    def probe(name: str, outer: traces.Trace, is_cached: bool) -> Callable[[jax.Array], jax.Array]:
        def inside(x: jax.Array) -> jax.Array:
            trace = traces.current_trace()
            is_linked = any(level is outer for level in traces.enclosing_traces(trace))
            findings.append((f"the trace of {name} has a `parent_trace`", is_linked))
            is_known = traces.may_be_cached(trace) == is_cached
            findings.append((f"the trace of {name} is of a class that it knows", is_known))
            if name == "vmap":
                findings.append(
                    ("a mapped value has `batch_dim`", traces.differs_by_lane(x, trace))
                )
            return x

        return inside

    def under_each_transform(x: jax.Array) -> None:
        outer = traces.current_trace()
        jax.vmap(probe("vmap", outer, is_cached=False))(x)
        jax.jvp(probe("jvp", outer, is_cached=False), (x,), (x,))
        jax.vjp(probe("vjp", outer, is_cached=False), x)
        jax.make_jaxpr(probe("jit", outer, is_cached=True))(x)

    jax.make_jaxpr(under_each_transform)(_VECTOR)
    return findings


def _about_jaxprs() -> Iterator[Finding]:
    # Pure callbacks have no effects by which to know them, only their name.
    calling_back = jax.make_jaxpr(lambda x: jax.pure_callback(abs, _VECTOR, x))(_VECTOR)
    yield "callbacks are named as such", any(map(jaxprs.is_callback, calling_back.eqns))

    with_literal = jaxprs.open_jaxpr(jax.make_jaxpr(lambda: 1.0)())
    (literal,) = jaxprs.eval_jaxpr(with_literal)
    yield "a literal has `weak_type`", isinstance(literal, float) or is_weak(literal)
