"""`log_prior`: the density that the priors of a model's variables give to their values."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from statevar._util.quantities import is_quantity
from statevar._util.user_code import is_ours
from statevar.cells import access
from statevar.cells.watch import note_read
from statevar.errors import ShapeError
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.state.constraints import log_jacobian
from statevar.state.construction import check_prior
from statevar.state.forms import is_inexact
from statevar.state.variable import Variable
from statevar.transforms.wrapper import api_boundary


@api_boundary
def log_prior(target: Target, *, jacobian: bool = False) -> jax.Array:
    """The sum of `prior.log_prob(value)` over the variables that have a prior, each once.

    Args:
        target: A variable, a module or a container of them.
        jacobian: Whether to add the log Jacobians of those variables' transforms. That gives the
            density over the raw values, which a sampler needs.

    Examples:
        >>> class Exponential:
        ...     def log_prob(self, x):
        ...         return -x
        >>> scale = sv.TrainVar(2.0, transform=sv.positive(), prior=Exponential())
        >>> print(f"{sv.log_prior(scale):.3f} {sv.log_prior(scale, jacobian=True):.3f}")
        -2.000 -2.145
    """
    total = jnp.asarray(0.0)
    for variable in variables(target).values():
        if _has_prior(variable):
            total += _log_density(variable)
            if jacobian and (transform := variable._form.transform) is not None:
                for raw in filter(is_inexact, map(access.read, variable._cells)):
                    total += log_jacobian(transform, raw)
    return total


def _has_prior(variable: Variable) -> bool:
    note_read(variable, "prior")
    is_subclass = not is_ours(type(variable))
    if variable.prior is None or (is_subclass and not hasattr(variable.prior, "log_prob")):
        return False  # a subclass may mean something else by the name
    check_prior(variable.prior, variable._subject)
    return True


def _log_density(variable: Variable) -> jax.Array:
    value = variable.value
    if is_quantity(value):  # distributions take bare numbers, here in the variable's unit
        (value,) = jax.tree.leaves(value)
    try:
        densities = variable.prior.log_prob(value)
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
