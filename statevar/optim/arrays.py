"""The parameters and gradients of an optimizer, as the arrays by path that Optax gets."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.attributes import attributes
from statevar._util.quantities import is_traced_quantity, magnitude
from statevar._util.trees import PyTree
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.convert import checked
from statevar.engine.selection import (
    arrays_by_cell,
    differentiated_cells,
    differentiated_leaves,
)
from statevar.errors import StateError
from statevar.graph.callables import Function
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.optim.state import (
    Arrays,
    Params,
)
from statevar.state.arraylike import unwrap
from statevar.state.forms import PLAIN, is_inexact
from statevar.state.stored import cells_by_path, variable_of
from statevar.state.variable import TrainVar, Variable
from statevar.state.view import VariableView

_MOST_WAITING_BYTES = 16 << 20


def find_params(target: Target) -> Params:
    if any(isinstance(leaf, VariableView) for leaf in differentiated_leaves(target)):
        raise StateError(
            "An optimizer cannot train a view. Train its origin, with zeros in the gradient "
            "outside the view."
        )
    params = dict(variables(target, TrainVar))
    if not optax_arrays(params):
        raise StateError("The optimizer's target has no TrainVar, so there is nothing to train.")
    return params


def optax_arrays(params: Params) -> Arrays:
    """What Optax sees. As under Flax's `TrainState`, that is not the scales of an fp8 layer."""
    kept = {p: v for p, v in params.items() if "_overwrite_with_gradient" not in attributes(v)}
    return differentiated_arrays(kept)


def differentiated_arrays(params: Params) -> Arrays:
    """The stored arrays, and of a structured value only the inexact ones."""
    chosen = {cell for param in params.values() for cell in differentiated_cells(param)}
    return {path: cell for path, cell in cells_by_path(params).items() if cell in chosen}


def gradient_arrays(variable: Variable, given: PyTree, unit_of_loss: Any = None) -> dict[Cell, Any]:
    """The arrays in a variable's entry of a gradient.

    The gradient of a loss that has a unit is in another unit than the variable. Its numbers count,
    converted to the variable's unit if they can be, or to the loss's over that if it is known.
    """
    nodes = jax.tree.leaves(given, is_traced_quantity)
    if not any(map(is_traced_quantity, nodes)) and unit_of_loss is None:
        return arrays_by_cell(variable, given, "grads")
    like = variable._form.stored([np.ones((), np.float32)] * len(variable._cells))

    def labelled(one: Any, grad: Any) -> Any:
        if unit_of_loss is not None:
            grad = 0 * (unit_of_loss / one) + grad
        elif is_traced_quantity(one) and is_traced_quantity(grad):
            with contextlib.suppress(Exception):  # each library has its own for another dimension
                grad = 0 * one + grad
        return jax.tree.map(lambda _: magnitude(grad), one)

    return arrays_by_cell(
        variable, jax.tree.map(labelled, like, given, is_leaf=is_traced_quantity), "grads"
    )


def gradient_by_path(trained: Params, grads: PyTree, unit_of_loss: Any) -> dict[str, jax.Array]:
    """What Optax is to see of a gradient that was taken by `trained`."""
    by_cell: dict[Cell, jax.Array] = {}
    for path, variable in trained.items():
        by_cell |= gradient_arrays(variable, grads[path], unit_of_loss)
    cells = differentiated_arrays(trained)
    return conjugated({path: by_cell[cell] for path, cell in cells.items()}, True)


def raw_gradient(given: Any, cell: Cell, path: str, is_in_own_terms: bool) -> jax.Array:
    """The gradient of what is stored, perhaps with a leading axis for examples."""
    form = variable_of(cell)._form if is_in_own_terms else PLAIN
    grad, aval = jnp.asarray(unwrap(given)), access.type_of(cell)
    shape = form.presented_type(aval).shape
    examples = grad.shape[:1] if grad.shape[1:] == shape else ()
    grad = checked(grad, examples + shape, grad.dtype, None, f"the gradient of {path!r}")
    if not is_in_own_terms:
        return grad
    value, pull_back = jax.vjp(form.presented, access.read(cell))
    return (jax.vmap(pull_back) if examples else pull_back)(grad.astype(value.dtype))[0]


def with_zeros(grads: dict[str, jax.Array], params: Arrays) -> dict[str, jax.Array]:
    """The gradients of all parameters, with an axis for examples if the given ones have that."""
    first = next((path for path in grads if path in params), next(iter(params)))
    grad = grads[first] if first in grads else access.read(params[first])
    examples = grad.shape[: grad.ndim - access.type_of(params[first]).ndim]
    complete = {}
    for path, cell in params.items():
        if path in grads:
            complete[path] = grads[path]
            continue
        aval = access.type_of(cell)
        # Optax cannot compute in the dtype of a quantised weight, such as int8 or float8.
        is_quantised = not is_inexact(aval) or aval.dtype.itemsize < 2
        complete[path] = jnp.zeros(
            examples + aval.shape, grad.dtype if is_quantised else aval.dtype
        )
    return complete


def after_backward_pass(grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Keep XLA from updating a weight that the backward pass still needs, and so has to copy.

    On an accelerator the barrier would stop updates from overlapping with that pass. It keeps all
    gradients in memory at once, so it is only for those that take little.
    """
    is_on_cpu = _jax.is_staging() and jax.default_backend() == "cpu"
    size = sum(grad.size * grad.dtype.itemsize for grad in grads.values())
    return (
        jax.lax.optimization_barrier(grads) if is_on_cpu and size <= _MOST_WAITING_BYTES else grads
    )


def taken_by(update: Function, extra: dict[str, Any]) -> dict[str, Any]:
    """Optax goes by a transformation's class, and so drops what `MultiSteps` would pass on."""
    parameters = inspect.signature(update).parameters if extra else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: unwrap(x) for name, x in extra.items() if takes_any or name in parameters}


def conjugated(grads: dict[str, jax.Array], conjugate: bool | None) -> dict[str, jax.Array]:
    complex_paths = [path for path, grad in grads.items() if jnp.iscomplexobj(grad)]
    if complex_paths and conjugate is None:
        warn(
            f"The gradient of {complex_paths[0]!r} is complex. A step along it, as sv.grad gives "
            "it, moves the imaginary part uphill. Call update(grads, conjugate=True), or pass "
            "conjugate=False if the gradients are conjugated already."
        )
    return grads | {path: grads[path].conj() for path in complex_paths} if conjugate else grads


def values_of(params: Arrays) -> dict[str, jax.Array]:
    return {path: access.read(cell) for path, cell in params.items()}
