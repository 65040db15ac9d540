"""What a jaxpr computes, as a key: two traces with equal keys can share an executable."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from statevar._jax.jaxprs import (
    Atom,
    Equation,
    Jaxpr,
    Literal,
    Var,
    constants,
    is_callback,
    is_jaxpr,
)

# These parameters only matter when differentiating, which an executable never is. They are new
# closures at every trace, so with them no two models that use `relu` would have the same key.
_DERIVATIVE_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})


class Fingerprint:
    """Describes a jaxpr with numbers in place of its variables, which are new at every trace.

    Attributes:
        key: The description, or None if the jaxpr holds something that cannot be compared.
        has_callbacks: Whether running the jaxpr calls back into Python.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.has_callbacks = bool(jaxpr.effects)
        self._is_comparable = True
        # A deep model calls the same inner jaxprs many times. Each is described once, and numbered.
        self._number_by_id: dict[int, int] = {}
        self._number_by_description: dict[Hashable, int] = {}
        self._contexts: dict[int, str] = {}
        self._number(jaxpr)
        can_share = self._is_comparable and not self.has_callbacks
        self.key: Hashable = tuple(self._number_by_description) if can_share else None

    def _number(self, jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in self._number_by_id:
            if constants(jaxpr):
                self._is_comparable = False
            description, known = self._describe(jaxpr), self._number_by_description
            self._number_by_id[id(jaxpr)] = known.setdefault(description, len(known))
        return self._number_by_id[id(jaxpr)]

    def _describe(self, jaxpr: Jaxpr) -> Hashable:
        numbers: dict[Var, int] = {}

        def define(variables: Sequence[Var]) -> Hashable:
            for var in variables:
                numbers[var] = len(numbers)
            return tuple(var.aval for var in variables)

        def use(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, self._value(atom.val)
            return numbers[atom]

        parts = [define([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            self.has_callbacks |= is_callback(equation)
            inputs = tuple(map(use, equation.invars))
            parts.append((self._operation(equation), inputs, define(equation.outvars)))
        return *parts, tuple(map(use, jaxpr.outvars))

    def _operation(self, equation: Equation) -> Hashable:
        has_rules = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        parameters = []
        for name, value in equation.params.items():
            if not (has_rules and name in _DERIVATIVE_RULES):
                parameters.append((name, self._value(value)))
        if id(equation.ctx) not in self._contexts:
            self._contexts[id(equation.ctx)] = repr(equation.ctx)
        return equation.primitive, tuple(parameters), self._contexts[id(equation.ctx)]

    def _value(self, value: object) -> Hashable:
        if is_jaxpr(value):
            return "jaxpr", self._number(value)  # type: ignore[arg-type]
        if isinstance(value, tuple | list):
            return type(value), *map(self._value, value)
        if isinstance(value, float | complex | np.generic | np.ndarray):
            array = np.asarray(value)  # by its bytes, since 0.0 == -0.0 and NaN != NaN
            return array.dtype, array.shape, array.tobytes()
        try:
            hash(value)
        except TypeError:
            is_array = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
            if is_array and np.ndim(value) == 0:  # type: ignore[arg-type]
                return self._value(np.asarray(value))
            self._is_comparable = False
            return None
        return type(value), value
