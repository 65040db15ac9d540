"""What a jaxpr computes, as a key: two traces with equal keys can share an executable."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from statevar import _jax

# These parameters only matter when differentiating, which an executable never is.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})


class Fingerprint:
    """Attributes: `key`, which is None if it cannot be made, and `has_callbacks`."""

    def __init__(self, jaxpr: _jax.Jaxpr) -> None:
        self.has_callbacks = bool(jaxpr.effects)
        self._shareable = True
        self._known: dict[int, int] = {}
        self._bodies: dict[Hashable, int] = {}
        self._jaxpr(jaxpr)
        shareable = self._shareable and not self.has_callbacks
        self.key: Hashable = tuple(self._bodies) if shareable else None

    def _jaxpr(self, closed: _jax.Jaxpr) -> int:
        """The number of this jaxpr's description, so that a repeated one is described once."""
        if id(closed) not in self._known:
            self._shareable &= not getattr(closed, "consts", ())
            body = self._describe(getattr(closed, "jaxpr", closed))
            self._known[id(closed)] = self._bodies.setdefault(body, len(self._bodies))
        return self._known[id(closed)]

    def _describe(self, jaxpr: _jax.Jaxpr) -> Any:
        numbers: dict[Any, int] = {}

        def define(variables: Any) -> Any:
            for var in variables:
                numbers[var] = len(numbers)
            return tuple(var.aval for var in variables)

        def use(atoms: Any) -> Any:
            return tuple(
                (a.aval, self._value(a.val)) if isinstance(a, _jax.Literal) else numbers[a]
                for a in atoms
            )

        parts: list[Any] = [define([*jaxpr.constvars, *jaxpr.invars])]
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            self.has_callbacks |= "callback" in name or name == "debug_print"
            skipped = _RULES if name.startswith(("custom_jvp", "custom_vjp")) else ()
            params = tuple((k, self._value(v)) for k, v in eqn.params.items() if k not in skipped)
            parts.append(
                (eqn.primitive, params, repr(eqn.ctx), use(eqn.invars), define(eqn.outvars))
            )
        return *parts, use(jaxpr.outvars)

    def _value(self, value: Any) -> Any:
        if _jax.is_jaxpr(value):
            return "jaxpr", self._jaxpr(value)
        if isinstance(value, tuple | list):
            return type(value), *map(self._value, value)
        if isinstance(value, float | complex | np.generic | np.ndarray):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        try:
            hash(value)
        except TypeError:
            if (
                isinstance(value, jax.Array)
                and isinstance(value.dtype, np.dtype)
                and not value.ndim
            ):
                return self._value(np.asarray(value))
            self._shareable = False
            return None
        return type(value), value
