"""`sample_priors`: a model's variables as the sample sites of a NumPyro model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax

from statevar.cells.plain_jax import IfCached, OpenToJax
from statevar.engine.isolation import IsolatingFrame
from statevar.errors import StateError
from statevar.graph.paths import Target
from statevar.models.priors import priors_in_order, with_priors
from statevar.state.stored import cells_of
from statevar.state.variable import Variable

_OPEN_TO_JAX = OpenToJax(may_clear=True)


@contextlib.contextmanager
def sample_priors(target: Target) -> Iterator[None]:
    """Inside a NumPyro model, draw each variable that has a prior, for the length of a block.

    Each is a sample site that is named by its path, and whose value is in the model's own terms.
    A prior that reads other variables is sampled after them. Where a prior reaches beyond the
    bounds of the variable's transform, the site keeps within them. Afterwards all variables are as
    they were, whatever the block assigned.

    Args:
        target: A variable, a module or a container of them.

    Raises:
        StateError: If no variable has a prior, or if priors depend on one another in a circle.

    Examples:
        >>> import numpyro
        >>> model = sv.Module()
        >>> model.rate = sv.TrainVar(1.0, prior=numpyro.distributions.Normal(0.0, 1.0))
        >>> with numpyro.handlers.substitute(data={"rate": 2.5}), sv.sample_priors(model):
        ...     print(model.rate.value)
        2.5
        >>> print(model.rate.value)
        1.0
    """
    from statevar.models import numpyro_sites  # NumPyro is no dependency

    paths = with_priors(target)
    if not paths:
        raise StateError(
            "No variable of the target has a prior, so there is nothing to sample. Make them with "
            "prior=, or assign their .prior."
        )
    for variable in paths:
        _require_one_array(variable)
    frame = IsolatingFrame(cells_of(paths), if_cached=IfCached.BAKE_IN, open_to_jax=_OPEN_TO_JAX)
    with frame, numpyro_sites.ReadingVariables():
        for variable, prior in priors_in_order(paths, reads_held=True):
            drawn = numpyro_sites.sample(paths[variable], variable, prior, paths)
            variable.value = variable._form.stored([jax.numpy.asarray(drawn, variable.dtype)])
        yield


def _require_one_array(variable: Variable) -> None:
    form = variable._form
    if form.structure is not None and not form.is_quantity:
        raise StateError(
            f"Cannot sample {variable._subject}, since a sample site is one array. Give each of "
            "its arrays a variable and a prior of its own."
        )
