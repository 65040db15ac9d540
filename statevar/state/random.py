"""`RandomState`: a stream of random keys as an ordinary variable."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

from statevar._util.dtypes import is_key
from statevar.errors import DTypeError, ShapeError
from statevar.state.arraylike import unwrap
from statevar.state.variable import Variable

P = ParamSpec("P")
R = TypeVar("R")


def _sampler(sample: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[RandomState, P], R]:
    def draw(self: RandomState, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: unwrap(value) for name, value in kwargs.items()}
        return sample(self.split_key(), *map(unwrap, args), **kwargs)

    draw.__name__ = sample.__name__
    draw.__doc__ = f"`jax.random.{sample.__name__}` with a fresh key."
    return draw


class RandomState(Variable):
    """A variable that holds a typed key, and advances it at every draw.

    It has each sampler of `jax.random` without the key: `rng.normal((3,))`.

    Args:
        seed_or_key: An integer, a typed key, or a raw key from `jax.random.PRNGKey`.

    Examples:
        >>> rng = sv.RandomState(0)
        >>> first, second = rng.normal(), rng.normal()
        >>> rng.seed(0)
        >>> print(first == second, first == rng.normal())
        False True
    """

    _is_stream = True

    def __init__(self, seed_or_key: Any) -> None:
        super().__init__(_as_key(seed_or_key, None))

    def seed(self, seed_or_key: Any) -> None:
        """Start the stream again, with the same key implementation.

        Args:
            seed_or_key: An integer, a typed key, or a raw key.
        """
        self.value = _as_key(seed_or_key, self.dtype)

    def split_key(self) -> jax.Array:
        """Advance the stream, by splitting its key and keeping the first half.

        Returns:
            The second half, as a fresh key.

        Raises:
            ShapeError: If it holds the keys of a stack of models, outside a `vmap` or `scan` over
                it.
        """
        key = self.value
        if key.ndim:
            raise ShapeError(
                f"Cannot draw from {self._subject}: it holds keys of shape {key.shape}, one for "
                "each member of a stack. Draw inside a vmap or scan over that stack."
            )
        self.value, fresh = _split(key)
        return fresh

    def split_keys(self, n: int) -> jax.Array:
        """An array of `n` fresh keys. The stream advances once.

        Args:
            n: How many.

        Returns:
            The keys, along the first axis.
        """
        return jax.random.split(self.split_key(), n)

    if TYPE_CHECKING:  # the loop below defines them, with any that a newer JAX has
        ball = _sampler(jax.random.ball)
        bernoulli = _sampler(jax.random.bernoulli)
        beta = _sampler(jax.random.beta)
        binomial = _sampler(jax.random.binomial)
        bits = _sampler(jax.random.bits)
        categorical = _sampler(jax.random.categorical)
        cauchy = _sampler(jax.random.cauchy)
        chisquare = _sampler(jax.random.chisquare)
        choice = _sampler(jax.random.choice)
        dirichlet = _sampler(jax.random.dirichlet)
        double_sided_maxwell = _sampler(jax.random.double_sided_maxwell)
        exponential = _sampler(jax.random.exponential)
        f = _sampler(jax.random.f)
        gamma = _sampler(jax.random.gamma)
        generalized_normal = _sampler(jax.random.generalized_normal)
        geometric = _sampler(jax.random.geometric)
        gumbel = _sampler(jax.random.gumbel)
        laplace = _sampler(jax.random.laplace)
        loggamma = _sampler(jax.random.loggamma)
        logistic = _sampler(jax.random.logistic)
        lognormal = _sampler(jax.random.lognormal)
        maxwell = _sampler(jax.random.maxwell)
        multinomial = _sampler(jax.random.multinomial)
        multivariate_normal = _sampler(jax.random.multivariate_normal)
        normal = _sampler(jax.random.normal)
        orthogonal = _sampler(jax.random.orthogonal)
        pareto = _sampler(jax.random.pareto)
        permutation = _sampler(jax.random.permutation)
        poisson = _sampler(jax.random.poisson)
        rademacher = _sampler(jax.random.rademacher)
        randint = _sampler(jax.random.randint)
        rayleigh = _sampler(jax.random.rayleigh)
        t = _sampler(jax.random.t)
        triangular = _sampler(jax.random.triangular)
        truncated_normal = _sampler(jax.random.truncated_normal)
        uniform = _sampler(jax.random.uniform)
        wald = _sampler(jax.random.wald)
        weibull_min = _sampler(jax.random.weibull_min)


# Outside a trace, one compiled call is several times faster than a split and two slices.
@functools.partial(jax.jit, inline=True)
def _split(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    kept, fresh = jax.random.split(key)
    return kept, fresh


def fork(keys: jax.Array, lane: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What a stream holds after lanes have drawn from it, and the stream of one lane."""
    if keys.ndim:
        return jax.vmap(fork, in_axes=(0, None))(keys, lane)
    kept, fresh = _split(keys)
    return kept, jax.random.fold_in(fresh, lane)


def _as_key(given: Any, dtype: Any) -> Any:
    given = unwrap(given)
    if hasattr(given, "dtype") and is_key(given.dtype):
        return given
    if isinstance(given, int) and not -(2**31) <= given < 2**32 and not jax.enable_x64.value:
        raise DTypeError(f"JAX would cut the seed {given} to 32 bits. Use a smaller one.")
    kind = np.dtype(getattr(given, "dtype", type(given)))
    if kind == np.uint32 and np.ndim(given):
        return jax.random.wrap_key_data(given, dtype=dtype)
    if kind.kind not in "iu" or np.ndim(given):
        raise DTypeError(f"A RandomState needs an integer seed or a key, but got {given!r}.")
    return jax.random.key(given, dtype=dtype)


# Whatever samplers this version of JAX has: its functions whose first parameter is a key.
for _name, _function in vars(jax.random).items():
    _takes_key = inspect.isfunction(_function) and _function.__code__.co_varnames[:1] == ("key",)
    if _takes_key and _name not in ("clone", "fold_in", "split") and not _name.startswith("_"):
        setattr(RandomState, _name, _sampler(_function))
