"""All that statevar knows of JAX's insides. When a release of JAX breaks something, look here.

No other folder imports `jax.core` or `jax.extend`, or reads the fields of a trace or an equation.
"""

from statevar._jax.assumptions import check_assumptions
from statevar._jax.avals import Aval, array_aval, at_least_zero, is_weak, row_aval, varying_axes
from statevar._jax.caches import (
    current_config,
    explains_cache_misses,
    forget_values,
    other_caches,
    own_caches,
    renew_caches,
    spoil_caches,
)
from statevar._jax.distributed import coordination_client
from statevar._jax.fingerprint import Fingerprint
from statevar._jax.jaxprs import (
    Atom,
    Equation,
    Jaxpr,
    Literal,
    Var,
    constants,
    eval_jaxpr,
    open_jaxpr,
)
from statevar._jax.traces import (
    EAGER,
    JAX_DIR,
    PACKAGE_DIR,
    Trace,
    Tracer,
    current_trace,
    derivative_rules,
    differs_by_lane,
    enclosing_traces,
    freezes_constants,
    in_callback,
    is_listener,
    is_staging,
    jit_is_disabled,
    new_slot,
    outside_traces,
    shows_all_frames,
    under_trace,
)

__all__ = [
    "EAGER",
    "JAX_DIR",
    "PACKAGE_DIR",
    "Atom",
    "Aval",
    "Equation",
    "Fingerprint",
    "Jaxpr",
    "Literal",
    "Trace",
    "Tracer",
    "Var",
    "array_aval",
    "at_least_zero",
    "check_assumptions",
    "constants",
    "coordination_client",
    "current_config",
    "current_trace",
    "derivative_rules",
    "differs_by_lane",
    "enclosing_traces",
    "eval_jaxpr",
    "explains_cache_misses",
    "forget_values",
    "freezes_constants",
    "in_callback",
    "is_listener",
    "is_staging",
    "is_weak",
    "jit_is_disabled",
    "new_slot",
    "open_jaxpr",
    "other_caches",
    "outside_traces",
    "own_caches",
    "renew_caches",
    "row_aval",
    "shows_all_frames",
    "spoil_caches",
    "under_trace",
    "varying_axes",
]
