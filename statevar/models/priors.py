"""`log_prior`: the density that the priors of a model's variables give to their values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from statevar._util.quantities import is_quantity
from statevar._util.trees import map_leaves
from statevar._util.user_code import is_ours
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.frames import Frame
from statevar.cells.watch import note_read
from statevar.errors import ShapeError, StateError
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap
from statevar.state.constraints import log_jacobian
from statevar.state.forms import is_inexact
from statevar.state.prior_checks import check_prior, is_prior_function
from statevar.state.stored import variable_of
from statevar.state.variable import Variable
from statevar.transforms.wrapper import api_boundary


@api_boundary
def log_prior(target: Target, *, jacobian: bool = False) -> jax.Array:
    """The sum of `prior.log_prob(value)` over the variables that have a prior, each once.

    Args:
        target: A variable, a module or a container of them.
        jacobian: Whether to add the log Jacobians of those variables' transforms. That gives the
            density over the raw values, which a sampler needs.

    Returns:
        A scalar, which is 0 if no variable has a prior.

    Raises:
        StateError: If priors that are functions depend on one another in a circle.
        ShapeError: If a prior gives more densities than its variable has elements.

    Examples:
        >>> class Exponential:
        ...     def log_prob(self, x):
        ...         return -x
        >>> scale = sv.TrainVar(2.0, transform=sv.positive(), prior=Exponential())
        >>> print(f"{sv.log_prior(scale):.3f} {sv.log_prior(scale, jacobian=True):.3f}")
        -2.000 -2.145
    """
    total = jnp.asarray(0.0)
    for variable, prior in priors_in_order(with_priors(target)):
        total += _log_density(variable, prior)
        if jacobian and (transform := variable._form.transform) is not None:
            for raw in filter(is_inexact, map(access.read, variable._cells)):
                total += log_jacobian(transform, raw)
    return total


def with_priors(target: Target) -> dict[Variable, str]:
    """The variables that have a prior, each with its path."""
    return {v: path for path, v in variables(target).items() if _has_prior(v)}


def _has_prior(variable: Variable) -> bool:
    note_read(variable, "prior")
    prior = variable.prior
    is_prior = hasattr(prior, "log_prob") or (
        "prior" in vars(variable) and is_prior_function(prior)
    )
    if prior is None or not (is_prior or is_ours(type(variable))):
        return False  # a subclass may mean something else by the name
    check_prior(prior, variable._subject)
    return True


class _NotYet(BaseException):
    """Unwinds a prior's function, whatever errors it catches."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


class Withholding(Frame):
    """Calls `on_use` with any of some variables that is read or written. It keeps no value."""

    def __init__(self, withheld: Collection[Variable], on_use: Callable[[Variable], None]) -> None:
        super().__init__()
        self._withheld, self._on_use = withheld, on_use

    def takes(self, cell: Cell) -> bool:
        if (variable := variable_of(cell)) in self._withheld:
            self._on_use(variable)
        return False


def _not_yet(variable: Variable) -> None:
    raise _NotYet(variable)


def priors_in_order(
    paths: dict[Variable, str], *, reads_held: bool = False
) -> Iterator[tuple[Variable, Any]]:
    """Each variable with its distribution, after the variables that the distribution is made from.

    A prior is only made once the caller has dealt with those, and may have assigned them.

    Args:
        paths: What `with_priors` gave.
        reads_held: Whether to read the variables that a finished distribution holds, too.
    """
    pending = dict(paths)
    while pending:
        chain = [next(iter(pending))]
        while chain:
            try:
                prior = _distribution(chain[-1], pending, reads_held)
            except _NotYet as needed:
                _refuse_circle([paths[v] for v in chain], paths[needed.variable])
                chain.append(needed.variable)
            else:
                del pending[chain[-1]]
                yield chain.pop(), prior


def _distribution(variable: Variable, pending: Collection[Variable], reads_held: bool) -> Any:
    prior = variable.prior
    if hasattr(prior, "log_prob") and not reads_held:
        return prior
    with Withholding(pending, _not_yet):
        made = with_values(prior if hasattr(prior, "log_prob") else prior())
    if not hasattr(made, "log_prob"):
        raise TypeError(
            f"The prior of {variable._subject} is a function that must return a distribution, or "
            f"anything else with a method log_prob, but it gave {made!r:.60}."
        )
    return made


def with_values(distribution: Any) -> Any:
    """NumPyro keeps a variable that it is given, and would read it when it has another value."""
    return map_leaves(unwrap, distribution, keep_unchanged=True)


def _refuse_circle(chain: list[str], needed: str) -> None:
    if needed in chain:
        circle = " -> ".join([*chain[chain.index(needed) :], needed])
        raise StateError(
            f"The prior of {needed!r} depends on that variable itself: {circle}. Let each prior "
            "read only variables that come before it, and add any other term to the likelihood."
        ) from None


def _log_density(variable: Variable, prior: Any) -> jax.Array:
    value = unwrap(variable)
    if is_quantity(value):  # distributions take bare numbers, here in the variable's unit
        (value,) = jax.tree.leaves(value)
    try:
        densities = prior.log_prob(value)
    except Exception as error:
        error.add_note(f"The prior of {variable._subject} was given a {type(value).__name__}.")
        raise
    if jnp.size(densities) > variable.size:
        raise ShapeError(
            f"The prior of {variable._subject} gives densities of the shape "
            f"{jnp.shape(densities)}, more than the variable has elements. Give its parameters the "
            "variable's shape."
        )
    return jnp.sum(densities)
