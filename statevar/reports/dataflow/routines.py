"""Solvers and derivatives. Each makes hundreds of operations, and is drawn as one box."""

from __future__ import annotations

import dataclasses
import os
import types

from statevar import _jax
from statevar._jax import jaxprs

_SOLVERS = tuple(
    f"{os.sep}{path.replace('/', os.sep)}"
    for path in (
        *("diffrax/", "optimistix/", "lineax/", "jaxopt/"),
        *("jax/experimental/ode.py", "jax/_src/scipy/sparse/", "jax/_src/scipy/optimize/"),
    )
)
#: By the function of JAX's that runs while a derivative is taken, what a box calls that.
_DERIVATIVES = {
    "value_and_grad": "grad",
    "grad": "grad",
    "jacfwd": "jacobian",
    "jacrev": "jacobian",
    "jvp": "jvp",
    "linearize": "jvp",
    "vjp": "grad",
}
_REPORTS = os.path.dirname(__file__)
_OUR_DERIVATIVES = tuple(
    os.path.join("statevar", "transforms", name) for name in ("autodiff.py", "differentiation.py")
)


@dataclasses.dataclass(frozen=True)
class Routine:
    name: str
    #: Tells apart the places in the user's code from which it is called.
    site: int


def routine_of(equation: _jax.Equation) -> Routine | None:
    """The outermost solver or derivative of the model's that was running when this was made."""
    codes, positions = jaxprs.python_stack(equation)
    in_model = [i for i, code in enumerate(codes) if _is_start_of_trace(code)] or [len(codes)]
    for i in reversed(range(in_model[0])):
        if name := _name_of(codes[i]):
            callers = [j for j in range(i + 1, len(codes)) if not _is_plumbing(codes[j])]
            return Routine(name, hash(tuple(positions[j] for j in callers)))
    return None


def _name_of(code: types.CodeType) -> str | None:
    function = code.co_qualname.partition(".")[0]
    if any(library in code.co_filename for library in _SOLVERS):
        return function.lstrip("_")
    return _DERIVATIVES.get(function) if _jax.JAX_DIR in code.co_filename else None


def _is_start_of_trace(code: types.CodeType) -> bool:
    return code.co_name == "forward" and code.co_filename.startswith(_REPORTS)


def _is_plumbing(code: types.CodeType) -> bool:
    return _jax.JAX_DIR in code.co_filename or code.co_filename.endswith(_OUR_DERIVATIVES)
