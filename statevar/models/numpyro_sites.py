"""The part of `sample_priors` that needs NumPyro."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from statevar import _jax
from statevar._util.user_code import warn
from statevar.errors import ShapeError, StateError
from statevar.models.priors import Withholding, with_values
from statevar.state.arraylike import unwrap
from statevar.state.constraints import Bounds
from statevar.state.variable import Variable

#: After so many draws in a row outside a variable's bounds, its value is NaN.
_MOST_DRAWS = 10_000


class ReadingVariables(Messenger):  # type: ignore[misc]
    """NumPyro evaluates densities after the model has run, when variables are as they were before.

    So a variable that stands in a site, as in `Normal(0.0, model.noise)`, is read now.
    """

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample":
            message["fn"] = with_values(message["fn"])
        if "value" in message:
            message["value"] = unwrap(message["value"])


def sample(path: str, variable: Variable, prior: Any, sampled: Collection[Variable]) -> jax.Array:
    if isinstance(prior, Distribution):
        prior = _for_all_elements(prior, variable)
    support = _support(prior, variable)
    if support is not None:
        if _is_cut_by_others(variable, prior):
            warn(
                f"The prior of {variable._subject} is a function, and reaches beyond the bounds of "
                "that variable. It is cut off there but not scaled up, which shifts the posterior "
                "of the variables that it reads. Use a prior that keeps within the bounds, such as "
                "HalfNormal or TruncatedNormal."
            )
        prior = _Restricted(prior, support, variable, sampled)
    return numpyro.sample(path, prior)


def _is_cut_by_others(variable: Variable, prior: Any) -> bool:
    is_function = not hasattr(variable.prior, "log_prob")
    return (
        is_function and isinstance(prior, Distribution) and _base(prior.support) is constraints.real
    )


def _base(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def _for_all_elements(prior: Distribution, variable: Variable) -> Distribution:
    """The variable is one event, so that its axes need no plates."""
    shape = variable.shape
    try:
        fits = prior.event_dim <= len(shape) and np.broadcast_shapes(prior.shape(), shape) == shape
    except ValueError:
        fits = False
    if not fits:
        raise ShapeError(
            f"The prior of {variable._subject} has the shape {prior.shape()}, which does not suit "
            f"the variable's, {shape}. Give its parameters the variable's shape."
        )
    batch = shape[: len(shape) - prior.event_dim]
    return prior.expand(batch).to_event(len(batch))


def _support(prior: Any, variable: Variable) -> Any:
    """Where the sampler may go. None if the prior is NumPyro's, and says so itself."""
    transform, is_numpyros = variable._form.transform, isinstance(prior, Distribution)
    if isinstance(transform, Bounds):
        return _within_bounds(prior.support if is_numpyros else None, transform)
    if is_numpyros:
        return None
    if transform is not None and not hasattr(transform, "codomain"):
        raise StateError(
            f"Neither the prior nor the transform of {variable._subject} tells NumPyro which "
            "values it may take. Give it one of NumPyro's distributions as its prior."
        )
    return constraints.real if transform is None else transform.codomain


def _within_bounds(support: Any, transform: Bounds) -> Any:
    low, high = transform._limits
    own = _base(support)
    if own is not None and (own.event_dim or own.is_discrete):
        return None
    own_low, own_high = getattr(own, "lower_bound", -np.inf), getattr(own, "upper_bound", np.inf)
    is_known = not any(isinstance(bound, _jax.Tracer) for bound in (own_low, own_high))
    if is_known and np.all(np.asarray(own_low) >= low) and np.all(np.asarray(own_high) <= high):
        return None
    if np.all(high == np.inf) and not hasattr(own, "upper_bound"):
        return constraints.greater_than(jnp.maximum(low, own_low))
    return constraints.interval(jnp.maximum(low, own_low), jnp.minimum(high, own_high))


class _Restricted(Distribution):  # type: ignore[misc]
    """Any prior, within a support. Its density is not scaled up to suit, as in `log_prior`."""

    pytree_data_fields = ("prior", "_support")
    pytree_aux_fields = ("subject", "sampled")

    def __init__(
        self, prior: Any, support: Any, variable: Variable, sampled: Collection[Variable]
    ) -> None:
        self.prior, self.subject, self.sampled = prior, variable._subject, frozenset(sampled)
        self._support = constraints.independent(support, variable.ndim - support.event_dim)
        super().__init__((), variable.shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._support

    def log_prob(self, value: jax.Array) -> jax.Array:
        if jnp.ndim(value) > self.event_dim:
            return jax.vmap(self.log_prob)(value)
        with Withholding(self.sampled, self._refuse_late_read):
            return jnp.sum(self.prior.log_prob(value))

    def _refuse_late_read(self, variable: Variable) -> NoReturn:
        raise StateError(
            f"The prior of {self.subject} reads {variable._subject} in its log_prob, which NumPyro "
            "calls when that variable no longer has its sampled value. Give the prior as a "
            "function that reads it, as in prior=lambda: Prior(other.value)."
        )

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        is_elementwise = not self._support.base_constraint.event_dim and _is_elementwise(self.prior)

        def is_inside(value: jax.Array) -> jax.Array:
            if is_elementwise:
                return self._support.base_constraint(value)
            return jnp.expand_dims(self._support(value), range(-self.event_dim, 0))

        def draw_again(state: tuple[int, jax.Array]) -> tuple[int, jax.Array]:
            count, value = state
            new = self._draw(jax.random.fold_in(key, count), sample_shape)
            return count + 1, jnp.where(is_inside(value), value, new)

        _, value = jax.lax.while_loop(
            lambda state: (state[0] < _MOST_DRAWS) & ~is_inside(state[1]).all(),
            draw_again,
            (0, self._draw(key, sample_shape)),
        )
        return jnp.where(is_inside(value), value, jnp.nan)

    def _draw(self, key: jax.Array, sample_shape: tuple[int, ...]) -> jax.Array:
        if isinstance(self.prior, Distribution):
            return self.prior.sample(key, sample_shape)
        if not hasattr(self.prior, "sample"):
            raise NotImplementedError(f"The prior of {self.subject} has no method sample.")
        # Distrax and TensorFlow Probability. Their parameters may be shared between elements.
        own = jax.eval_shape(lambda: self.prior.sample(seed=key)).shape
        shape = self.shape(sample_shape)
        if shape[len(shape) - len(own) :] != own:
            raise NotImplementedError(f"Give the prior of {self.subject} the variable's shape.")
        return self.prior.sample(seed=key, sample_shape=shape[: len(shape) - len(own)])


def _is_elementwise(prior: Any) -> bool:
    """Whether the elements are independent, so that each may be drawn again by itself."""
    while isinstance(prior, numpyro.distributions.Independent):
        prior = prior.base_dist
    return not getattr(prior, "event_shape", ())
