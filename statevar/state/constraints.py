"""The transforms that keep a variable's value in a range: our two, and other libraries' bijectors.

Ours have the methods of Distrax's, so only NumPyro's need other names.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._compat import pickled_as
from statevar._util.attributes import attributes
from statevar._util.quantities import is_quantity
from statevar._util.settings_key import equality_key
from statevar._util.trees import is_stateful
from statevar.cells.watch_state import Watched
from statevar.errors import StateError
from statevar.state.arraylike import ArrayLike

#: Maps any real numbers, the raw value, into a range.
Bijector: TypeAlias = Any


class Bounds:
    """The base of our transforms. Two of them are equal if their class and their bounds are."""

    def __repr__(self) -> str:
        bounds = ", ".join(f"{name}={bound}" for name, bound in self._numbers().items())
        return f"{type(self).__name__}({bounds})"

    @property
    def _limits(self) -> tuple[Any, ...]:
        """The lower bound and the upper one, which may be infinite."""
        return (*vars(self).values(), math.inf)[:2]

    def _numbers(self) -> dict[str, object]:
        return {name: np.asarray(bound).tolist() for name, bound in vars(self).items()}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._numbers() == other._numbers()

    def __hash__(self) -> int:
        return hash(type(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A transform cannot change. Make a new variable with other bounds.")


class positive(Bounds):
    """A `transform` that keeps a variable above `lower`: its value is `lower + softplus(raw)`.

    Args:
        lower: A fixed number or NumPy array, which the value never reaches.

    Examples:
        >>> variance = sv.TrainVar(2.0, transform=sv.positive())
        >>> variance.raw -= 10
        >>> print(f"{variance:.5f}")
        0.00029
    """

    lower: Any

    def __init__(self, lower: Any = 0.0) -> None:
        vars(self).update(lower=_bound(lower))

    def forward(self, raw: jax.Array) -> jax.Array:
        """The value for a raw one."""
        lower = np.asarray(self.lower, raw.dtype)
        return _inside(jax.nn.softplus(raw) + lower, lower, np.asarray(math.inf, raw.dtype))

    def inverse(self, value: jax.Array) -> jax.Array:
        """The raw value for a value."""
        excess = value - np.asarray(self.lower, value.dtype)
        return excess + jnp.log(-jnp.expm1(-excess))

    def forward_log_det_jacobian(self, raw: jax.Array) -> jax.Array:
        """The logarithm of the slope of `forward`."""
        return jax.nn.log_sigmoid(raw)


class interval(Bounds):
    """A `transform` that keeps a variable between `low` and `high`, by a sigmoid.

    Args:
        low: A fixed number or NumPy array, which the value never reaches.
        high: The same for the other end.

    Examples:
        >>> share = sv.TrainVar(0.5, transform=sv.interval(0.0, 1.0))
        >>> print(share.value, share.raw.value)
        0.5 0.0
    """

    low: Any
    high: Any

    def __init__(self, low: Any, high: Any) -> None:
        vars(self).update(low=_bound(low), high=_bound(high))
        if not np.all(self.low < self.high):
            raise ValueError(f"sv.interval needs low < high, but got {low} and {high}.")

    def forward(self, raw: jax.Array) -> jax.Array:
        """The value for a raw one."""
        low, high = np.asarray(self.low, raw.dtype), np.asarray(self.high, raw.dtype)
        return _inside(low + (high - low) * _sigmoid(raw), low, high)

    def inverse(self, value: jax.Array) -> jax.Array:
        """The raw value for a value."""
        low, high = np.asarray(self.low, value.dtype), np.asarray(self.high, value.dtype)
        return jnp.log(value - low) - jnp.log(high - value)

    def forward_log_det_jacobian(self, raw: jax.Array) -> jax.Array:
        """The logarithm of the slope of `forward`."""
        log_width = np.asarray(np.log(self.high - self.low), raw.dtype)
        return log_width + jax.nn.log_sigmoid(raw) + jax.nn.log_sigmoid(-raw)


@jax.custom_jvp
def _sigmoid(x: jax.Array) -> jax.Array:
    """JAX's own takes its slope as `s * (1 - s)`, which has no digits left when `s` is near 1."""
    return jax.nn.sigmoid(x)


_sigmoid.defjvps(lambda tangent, result, x: tangent * result * _sigmoid(-x))


def _bound(given: Any) -> Any:
    if isinstance(given, ArrayLike | _jax.Tracer) or is_quantity(given):
        raise TypeError(
            f"A bound is a fixed number or NumPy array, but got a {type(given).__name__}. For a "
            "quantity, give the number in the variable's own unit."
        )
    bound = np.array(given, float)
    if not np.isfinite(bound).all():
        raise ValueError(f"A bound must be finite, but got {given}. For one, use sv.positive.")
    return bound if bound.ndim else float(bound)


def _inside(value: jax.Array, low: np.ndarray, high: np.ndarray) -> jax.Array:
    """Rounding puts a value on its bound, from where it could not be assigned again.

    The gradient stays that of `value`, so that training can bring it back.
    """
    limits = jnp.finfo(value.dtype)
    least = low + np.maximum(abs(low) * limits.eps, limits.tiny)
    most = high - np.maximum(np.minimum(abs(high), limits.max) * limits.eps, limits.tiny)
    fixed = jax.lax.stop_gradient(value)
    return jnp.clip(fixed, least.astype(value.dtype), most.astype(value.dtype)) + (value - fixed)


def _is_numpyro(transform: Bijector) -> bool:
    return hasattr(type(transform), "inv") and hasattr(transform, "log_abs_det_jacobian")


def check_transform(transform: Bijector) -> None:
    if isinstance(transform, type):
        raise TypeError(f"transform needs an instance, as in {transform.__name__}().")
    has_both_ways = hasattr(transform, "forward") and hasattr(transform, "inverse")
    if not has_both_ways and not _is_numpyro(transform):
        raise TypeError(
            "transform takes sv.positive(), sv.interval(low, high), or a bijector of Distrax or "
            f"NumPyro, but got {transform!r:.60}. For one of NumPyro's constraints, pass "
            "numpyro.distributions.biject_to(constraint)."
        )


def transform_name(transform: Bijector) -> str:
    if isinstance(transform, Stacked):
        return transform_name(transform.member)
    return repr(transform) if isinstance(transform, Bounds) else type(transform).__name__


def fingerprint(transform: Bijector, aval: _jax.Aval) -> str:
    """Another library's bijector does not say its parameters, so it is known by what it does."""
    if isinstance(transform, Bounds | Watched) or not aval.size:  # a module's are saved
        return transform_name(transform)
    # In JAX's default dtype, since many bijectors combine the input with constants of their own.
    with _jax.outside_traces():
        mean = np.mean(constrained(transform, jnp.full(aval.shape, 0.5, float)), dtype=float)
    return f"{transform_name(transform)} that takes 0.5 to {mean:.3g}"


def has_variables(transform: Bijector) -> bool:
    """Whether the transform is learned. Plain JAX may then not trace it, even for its shapes."""
    if not isinstance(transform, Watched):
        return False
    return any(map(is_stateful, jax.tree.leaves(attributes(transform), is_stateful)))


def treats_rows_alike(transform: Bijector, aval: _jax.Aval, axis: int) -> bool:
    """Whether the transform does to each slice along `axis` what it does to it within the whole.

    Bounds that differ by element do not, nor does a bijector that couples elements, as by sorting.
    """
    if isinstance(transform, Bounds):
        return all(np.ndim(bound) < aval.ndim - axis for bound in vars(transform).values())
    if has_variables(transform):  # its own variables are sliced along with the raw value
        return True
    # A bijector has no common way to tell, so it is tried. Lengths may be symbols.
    shape = tuple(length if isinstance(length, int) else 2 for length in aval.shape)
    forward = functools.partial(constrained, transform)
    try:
        with _jax.outside_traces():
            raw = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, shape), float)
            whole, by_row = jax.jit(lambda x: (forward(x), jax.vmap(forward, axis, axis)(x)))(raw)
            rounding = 16 * np.finfo(np.float32).eps * np.abs(whole).max(initial=0)
            return whole.shape == by_row.shape and np.allclose(whole, by_row, 0, rounding)
    except Exception:  # each library has its own for a shape that does not suit
        return False


@pickled_as("stacked transform")
class Stacked:
    """A bijector that was written for one member, applied to each member of a stack."""

    def __init__(self, member: Bijector, raw_ndim: int, value_ndim: int, axis: int = 0) -> None:
        self.member, self.raw_ndim, self.value_ndim, self.axis = member, raw_ndim, value_ndim, axis

    @classmethod
    def of(cls, transform: Bijector, stack: _jax.Aval, axis: int) -> Stacked:
        """For the type of the raw values, stacked along `axis`."""
        raw = jax.ShapeDtypeStruct(stack.shape[:axis] + stack.shape[axis + 1 :], stack.dtype)
        value = jax.eval_shape(functools.partial(constrained, transform), raw)
        return cls(transform, raw.ndim, value.ndim, axis)

    def _for_each(self, function: Any, array: jax.Array, member_ndim: int) -> jax.Array:
        out_axis = 0 if function is log_jacobian else self.axis
        function = functools.partial(function, self.member)
        if array.ndim > member_ndim:
            function = jax.vmap(function, self.axis, out_axis)
        for _ in range(array.ndim - member_ndim - 1):
            function = jax.vmap(function)
        return function(array)

    def forward(self, raw: jax.Array) -> jax.Array:
        return self._for_each(constrained, raw, self.raw_ndim)

    def inverse(self, value: jax.Array) -> jax.Array:
        return self._for_each(inverse, value, self.value_ndim)

    def forward_log_det_jacobian(self, raw: jax.Array) -> jax.Array:
        return self._for_each(log_jacobian, raw, self.raw_ndim)

    def __hash__(self) -> int:
        return hash(type(self.member))

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Stacked)
        return is_alike and equality_key(vars(self)) == equality_key(vars(other))


#: By the id of a traced raw value, the transform and the value that it was made from.
_exact_values: dict[int, tuple[Bijector, jax.Array]] = {}


def keep_exact(transform: Bijector, raw: jax.Array, value: jax.Array) -> jax.Array:
    """Have `raw` give back `value` itself, for a derivative by that. Returns `raw`.

    Near a bound, the slopes of the inverse and of the transform cancel to mere rounding error.
    """
    if isinstance(transform, Bounds) and isinstance(raw, _jax.Tracer) and raw is not value:
        exact = jnp.where(jnp.isnan(raw), jnp.nan, value).astype(raw.dtype)
        _exact_values[id(raw)] = transform, exact
        weakref.finalize(raw, _exact_values.pop, id(raw), None)
    return raw


def constrained(transform: Bijector, raw: jax.Array) -> jax.Array:
    if id(raw) in _exact_values and _exact_values[id(raw)][0] is transform:
        return _exact_values[id(raw)][1]
    return transform(raw) if _is_numpyro(transform) else transform.forward(raw)


def inverse(transform: Bijector, value: jax.Array) -> jax.Array:
    return transform.inv(value) if _is_numpyro(transform) else transform.inverse(value)


def log_jacobian(transform: Bijector, raw: jax.Array) -> jax.Array:
    """The log determinant of the transform's Jacobian, for the whole array."""
    if _is_numpyro(transform):
        return jnp.sum(transform.log_abs_det_jacobian(raw, transform(raw)))
    return jnp.sum(transform.forward_log_det_jacobian(raw))


def unconstrained(transform: Bijector, value: jax.Array, subject: object) -> jax.Array:
    """The raw value for `value`, which must be in range if it is known."""
    if isinstance(value, _jax.Tracer):
        return inverse(transform, value)
    with jax.debug_nans(False), jax.debug_infs(False):
        raw = inverse(transform, value)
        if isinstance(raw, _jax.Tracer) or _gives_back(transform, raw, value):
            return raw
    raise StateError(
        f"The value {' '.join(str(value).split()):.80} for {subject} is outside the range of its "
        f"transform, {transform_name(transform)}. The bounds themselves are outside too."
    )


def _gives_back(transform: Bijector, raw: jax.Array, value: jax.Array) -> bool:
    """Some inverses clip, or drop what does not fit, such as the last entry of a simplex."""
    if not jnp.isfinite(raw).all():
        return False
    if isinstance(transform, Bounds) or not value.size:
        return True
    tolerance = float(jnp.finfo(value.dtype).eps) ** 0.5
    error = abs(constrained(transform, raw) - value).max()
    return bool(error <= tolerance * abs(value).max() + tolerance**2 * 8)


def at_once_if_known(value: object) -> contextlib.AbstractContextManager[object]:
    """Within this, a constant stays concrete even under `jit`, so its range can be checked."""
    leaves = jax.tree.leaves(value, lambda leaf: isinstance(leaf, ArrayLike))
    is_known = not any(isinstance(leaf, _jax.Tracer | ArrayLike) for leaf in leaves)
    is_needed = is_known and _jax.is_staging()
    return jax.ensure_compile_time_eval() if is_needed else contextlib.nullcontext()
