"""`Optimizer`: any Optax transformation, with its state in variables."""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statevar import _jax
from statevar._util.trees import PyTree
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.convert import checked
from statevar.cells.frames import Frame
from statevar.engine.capture import commit, read_all
from statevar.engine.isolation import IsolatingFrame
from statevar.engine.recordings import Recording
from statevar.engine.selection import (
    arrays_by_cell,
    differentiated_cells,
    differentiated_leaves,
    gradient_structure,
    paired_leaves,
)
from statevar.errors import MismatchError, ShapeError, StateError
from statevar.graph.callables import Function, parameter_names
from statevar.graph.dropped import dropped_members
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.optim.state import (
    Arrays,
    OptimizerSettings,
    Params,
    as_variables,
    cell_of,
    in_dtype_of,
    owner_of,
    parameter_or_first,
    state_keys,
    state_variable,
)
from statevar.state.arraylike import unwrap
from statevar.state.forms import is_inexact
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.stored import cells_by_path, is_empty
from statevar.state.variable import TrainVar, Variable, is_frozen
from statevar.state.view import VariableView
from statevar.transforms.autodiff import value_and_grad
from statevar.transforms.wrapper import api_boundary

#: What `rebuild` makes from the other attributes. Model files leave these out. Pickles have them,
#: so their names and forms are fixed.
DERIVED_ATTRIBUTES = frozenset({"_tx", "_params", "_places", "_tree"})

_MOST_WAITING_BYTES = 16 << 20


class Optimizer(Module):
    """Trains the `TrainVar`s of a target, each once, with an Optax transformation.

    Optax sees the parameters as `{path: array}`, so masks and labels go by path. The optimizer's
    own paths cover only its state, with any settings that are variables: save it with the model.

    A frozen variable has state too, so that it can be unfrozen later. Until then the transformation
    sees zeros for it, and neither the variable nor its state changes.

    Args:
        target: A variable, a module or a container of them.
        tx: An Optax transformation, or a factory such as `optax.adam`.
        **settings: The factory's arguments. They may be changed later in `settings`, which
            compiles a step again unless they are `Parameter`s. An optimizer made this way can go
            in a model file.

    Attributes:
        step: A variable that counts the updates.
        state: The transformation's state, as variables in nested dicts.

    Examples:
        >>> import optax
        >>> w = sv.TrainVar(1.0)
        >>> optimizer = sv.Optimizer(w, optax.sgd, learning_rate=0.25)
        >>> optimizer.update(sv.grad(lambda: w * w, wrt=w)())
        >>> print(w.value, optimizer.step.value)
        0.5 1
    """

    _unwalked = DERIVED_ATTRIBUTES | {"target", "factory"}

    factory: Function | None
    #: The transformation, if it was given finished.
    _tx: Any
    #: The trained variables with their paths, as they were when the optimizer was made.
    _params: tuple[tuple[str, Variable], ...]
    #: The structure of Optax's state.
    _tree: Any
    #: For each leaf of that, its keys in `state` and the path of its parameter, if it has one.
    _places: tuple[tuple[tuple[Hashable, ...], str | None], ...]

    def __init__(self, target: Target, tx: Any, /, **settings: Any) -> None:
        is_finished = hasattr(tx, "init") and hasattr(tx, "update")
        if not is_finished and not callable(tx):
            raise TypeError(f"Expected an Optax transformation or its factory, but got {tx!r}.")
        if is_finished and settings:
            raise TypeError(
                f"{', '.join(settings)} cannot be set on a finished transformation. "
                "Pass its factory, as in sv.Optimizer(model, optax.adam, learning_rate=1e-3)."
            )
        self.target = target
        self.factory = None if is_finished else tx
        self.settings = settings
        self._tx = tx if is_finished else None
        params = _arrays(_find_params(target))
        if any(map(is_empty, params.values())):
            first_state = self._state_types(params)
        else:
            first_state = self._transformation().init(_values(params))
        _refuse_lookahead(first_state)
        self.state = as_variables(first_state, params)
        self.step = state_variable(jnp.zeros((), jnp.int32), None, params)
        rebuild(self)

    @api_boundary
    def update(self, grads: PyTree, *, conjugate: bool | None = None, **extra: Any) -> None:
        """Take one step, all or nothing.

        Args:
            grads: What `sv.grad(..., wrt=target)` gives. If the target is a part of
                `sv.variables(model)`, the whole model's gradient will do. A transformation such as
                `dpsgd` takes them with a leading axis, one for each example.
            conjugate: Whether to conjugate complex gradients. JAX's gradient of a real loss must be
                conjugated to go downhill. Say False if you have done that yourself.
            **extra: Passed on to a transformation that takes them, such as `value=loss`.
        """
        params = self._current_params()
        by_path = self._gradients_by_path(grads, params)
        if by_path:
            self._step(_arrays(params), _conjugated(by_path, conjugate), extra)

    @api_boundary
    def minimize(self, loss: Function, /, *args: Any, has_aux: bool = False, **extra: Any) -> Any:
        """Differentiate `loss(*args)`, take one step, and return what `loss` returned.

        The transformation is given `value`, `grad` and `value_fn`, as `optax.lbfgs` needs. What the
        loss assigns happens once, and every trial of a line search starts from the state before it.

        Args:
            loss: A function that returns a scalar, or `(scalar, aux)` with `has_aux`.
            *args: Its arguments.
            has_aux: As in `sv.grad`.
            **extra: Passed on to the transformation.

        Examples:
            >>> import optax
            >>> w = sv.TrainVar(1.0)
            >>> print(sv.Optimizer(w, optax.sgd(0.25)).minimize(lambda: w * w), w.value)
            1.0 0.5
        """
        if meant_for_loss := extra.keys() & parameter_names(loss):
            name = min(meant_for_loss)
            raise TypeError(
                f"minimize passes {name}= to the transformation, not to the loss. Give it by "
                f"position, or use functools.partial(loss, {name}=...)."
            )
        params = self._current_params()
        arrays = _arrays(params)
        trained = {path: v for path, v in params.items() if not is_frozen(v)}
        trained_arrays = _arrays(trained)
        if not trained_arrays:
            return loss(*args)
        with access.all_or_nothing():
            with Frame() as draft:
                result, grads = value_and_grad(loss, has_aux=has_aux, wrt=trained)(*args)
                writes = draft.writes()
            cells = set(trained_arrays.values())
            others = (cell for cell in writes if not isinstance(cell, Recording))
            before = read_all(cell for cell in others if cell not in cells)
            commit(writes)

            def trial(values: dict[str, jax.Array]) -> jax.Array:
                # No cache of JAX's can meet this function again, so it may read any variable.
                with IsolatingFrame(cells):
                    access.write_all(trained_arrays.values(), map(values.get, trained_arrays))
                    commit(before)
                    return unwrap(loss(*args)[0] if has_aux else loss(*args))

            by_cell: dict[Cell, jax.Array] = {}
            for path, variable in trained.items():
                by_cell |= arrays_by_cell(variable, grads[path], "grads")
            grads = _conjugated({path: by_cell[c] for path, c in trained_arrays.items()}, True)
            supplied = {
                "value": result[0] if has_aux else result,
                "grad": _with_zeros(grads, arrays),
                "value_fn": trial,
            }
            self._step(arrays, grads, supplied | extra)
        return result

    @property
    def optax_state(self) -> PyTree:
        """The state as Optax's own tree of arrays. Assigning such a tree stores it."""
        return self._tree.unflatten([slot.value for slot in self._slots()])

    @optax_state.setter
    def optax_state(self, state: PyTree) -> None:
        access.write_all(map(cell_of, self._slots()), self._leaves_of(state))

    def _leaves_of(self, state: PyTree) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(state)
        if tree != self._tree:
            raise MismatchError(
                f"The optimizer's state has the structure {self._tree}, which is fixed when it is "
                f"made, but got {tree}."
            )
        return leaves

    def _step(self, params: Arrays, grads: dict[str, jax.Array], extra: dict[str, Any]) -> None:
        """The parameters that have no gradient are frozen."""
        for name in extra.keys() & self.settings.keys():
            warn(f"{name}= does not change that setting. Assign optimizer.settings[{name!r}].")
        update, values, slots = self._transformation().update, _values(params), self._slots()
        frozen = params.keys() - grads.keys()
        grads = _with_zeros(_after_backward_pass(grads), params)
        # Even the weight decay or the momentum of a frozen variable would count in a global norm.
        values |= {path: jnp.zeros_like(values[path], grads[path].dtype) for path in frozen}
        leaves = []
        for slot, (_, owner) in zip(slots, self._places, strict=True):
            if owner is not None and owner in frozen:
                is_like_owner = slot.dtype == access.type_of(params[owner]).dtype
                leaves.append(
                    jnp.zeros_like(slot.value, grads[owner].dtype if is_like_owner else None)
                )
            else:
                leaves.append(slot.value)
        state = self._tree.unflatten(leaves)
        updates, state = update(grads, state, values, **_taken_by(update, extra))
        for path, param in values.items():
            if np.ndim(updates[path]) > param.ndim:
                raise ShapeError(
                    f"The gradient of {path!r} has the shape {grads[path].shape}, and the variable "
                    f"has {param.shape}. Only a transformation such as optax.contrib.dpsgd takes a "
                    "gradient for each example. For this one, take their mean."
                )
        values = optax.apply_updates(values, updates)
        writes = {cell: values[path] for path, cell in params.items() if path not in frozen}
        for slot, (_, owner), leaf in zip(slots, self._places, self._leaves_of(state), strict=True):
            if owner not in frozen:
                writes[cell_of(slot)] = in_dtype_of(slot, leaf)
        writes[cell_of(self.step)] = self.step.value + 1
        access.write_all(writes, writes.values())

    def _current_params(self) -> Params:
        params, now = dict(self._params), variables(self.target, TrainVar)
        changed = [path for path in params | now if params.get(path) is not now.get(path)]
        if changed:
            raise StateError(
                f"The optimizer's target has had TrainVars added, removed or replaced ({changed}). "
                "Make a new optimizer, or assign to the old variables' .value instead."
            )
        for is_replaced, message in dropped_members(self.target):
            if is_replaced:
                raise StateError(message)
            warn(message)
        return params

    def _gradients_by_path(self, grads: PyTree, params: Params) -> dict[str, jax.Array]:
        """Those of the arrays that are trained now. Any others may be given or left out."""
        structure = gradient_structure(self.target, with_frozen=True)
        if isinstance(self.target, VariableStack) and isinstance(grads, dict):
            needed = [key for key, variable in structure.items() if not is_frozen(variable)]
            if all(key in grads for key in needed):  # the rest are for another optimizer
                grads = {key: grads[key] for key in needed}
        given: dict[Cell, Any] = {}
        for variable, grad in paired_leaves(structure, grads, "grads", may_lack=is_frozen):
            if isinstance(variable, TrainVar) and not is_frozen(variable):
                given |= arrays_by_cell(variable, grad, "grads")
        by_path = {}
        for path, cell in _arrays(params).items():
            if cell in given:
                grad, shape = jnp.asarray(unwrap(given[cell])), access.type_of(cell).shape
                examples = grad.shape[:1] if grad.shape[1:] == shape else ()
                subject = f"the gradient of {path!r}"
                by_path[path] = checked(grad, examples + shape, grad.dtype, None, subject)
        return by_path

    def _transformation(self) -> optax.GradientTransformation:
        """Made anew at each use, so that a changed setting takes effect."""
        if self.factory is None:
            return self._tx
        return self.factory(**{name: unwrap(value) for name, value in self.settings.items()})

    def _state_types(self, params: Arrays) -> PyTree:
        avals = {path: access.type_of(cell) for path, cell in params.items()}
        types = {path: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for path, aval in avals.items()}
        return jax.eval_shape(self._transformation().init, types)

    def _slots(self) -> list[Variable]:
        """The variables of the state, in the order of Optax's leaves."""
        slots = []
        for keys, _ in self._places:
            slot = functools.reduce(operator.getitem, keys, self.state)
            if not isinstance(slot, Variable):
                raise StateError(
                    f"The optimizer's state at {keys} is no longer a variable. Put an "
                    "sv.Variable back there, and from then on assign its .value."
                )
            slots.append(slot)
        return slots

    def _follow_params(self) -> None:
        """Have `shard` move each piece of state along with its parameter."""
        params, owners = _arrays(dict(self._params)), [owner for _, owner in self._places]
        for slot, owner in zip((*self._slots(), self.step), (*owners, None), strict=True):
            cell = parameter_or_first(owner, params)
            if cell.home == slot._watch_state.home:
                living = [ref for ref in cell.followers if ref() is not None]
                cell.followers = (*living, weakref.ref(cell_of(slot)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"settings": OptimizerSettings(state["settings"])})
        self._follow_params()

    def __repr__(self) -> str:
        name = getattr(self.factory, "__name__", "transformation")
        settings = "".join(f", {key}={value!r}" for key, value in self.settings.items())
        return f"{type(self).__name__}({name}{settings}, {len(self._params)} TrainVars)"


def rebuild(optimizer: Optimizer) -> None:
    """Make the derived attributes from `target`, `factory`, `settings` and `state`."""
    params = _find_params(optimizer.target)
    arrays = _arrays(params)
    leaves, optimizer._tree = jax.tree.flatten_with_path(optimizer._state_types(arrays))
    optimizer.settings = OptimizerSettings(optimizer.settings)
    optimizer._params = tuple(params.items())
    optimizer._places = tuple((state_keys(path), owner_of(path, arrays)) for path, _ in leaves)
    optimizer._follow_params()


def state_fits(optimizer: Optimizer) -> bool:
    """Whether an optimizer's state is what its factory, settings and target would make now."""
    params = _find_params(optimizer.target)
    if params.keys() != dict(optimizer._params).keys():
        return False
    slots, expected = optimizer._slots(), jax.tree.leaves(optimizer._state_types(_arrays(params)))
    if not len(slots) == len(expected) == len(variables(optimizer.state)):
        return False
    is_stacked = optimizer.step.ndim > 0  # then its counters have axes that `init` would not give
    return is_stacked or [slot.shape for slot in slots] == [leaf.shape for leaf in expected]


def _refuse_lookahead(state: PyTree) -> None:
    def is_lookahead(part: object) -> bool:
        return isinstance(part, optax.LookaheadState)

    if any(map(is_lookahead, jax.tree.leaves(state, is_lookahead))):
        raise StateError(
            "optax.lookahead needs two copies of the parameters, and a model has one. Use its "
            "inner optimizer, and keep the slow weights in a copy.deepcopy of the model."
        )


def _find_params(target: Target) -> Params:
    if any(isinstance(leaf, VariableView) for leaf in differentiated_leaves(target)):
        raise StateError(
            "An optimizer cannot train a view. Train its origin, with zeros in the gradient "
            "outside the view."
        )
    params = dict(variables(target, TrainVar))
    if not params:
        raise StateError("The optimizer's target has no TrainVar, so there is nothing to train.")
    return params


def _arrays(params: Params) -> Arrays:
    """What Optax sees: the stored arrays, and of a structured value only the inexact ones."""
    chosen = {cell for param in params.values() for cell in differentiated_cells(param)}
    return {path: cell for path, cell in cells_by_path(params).items() if cell in chosen}


def _with_zeros(grads: dict[str, jax.Array], params: Arrays) -> dict[str, jax.Array]:
    """The gradients of all parameters, with an axis for examples if the given ones have that."""
    first, grad = next(iter(grads.items()))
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


def _after_backward_pass(grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Keep XLA from updating a weight that the backward pass still needs, and so has to copy.

    On an accelerator the barrier would stop updates from overlapping with that pass. It keeps all
    gradients in memory at once, so it is only for those that take little.
    """
    is_on_cpu = _jax.is_staging() and jax.default_backend() == "cpu"
    size = sum(grad.size * grad.dtype.itemsize for grad in grads.values())
    return (
        jax.lax.optimization_barrier(grads) if is_on_cpu and size <= _MOST_WAITING_BYTES else grads
    )


def _taken_by(update: Function, extra: dict[str, Any]) -> dict[str, Any]:
    """Optax goes by a transformation's class, and so drops what `MultiSteps` would pass on."""
    parameters = inspect.signature(update).parameters if extra else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: unwrap(x) for name, x in extra.items() if takes_any or name in parameters}


def _conjugated(grads: dict[str, jax.Array], conjugate: bool | None) -> dict[str, jax.Array]:
    complex_paths = [path for path, grad in grads.items() if jnp.iscomplexobj(grad)]
    if complex_paths and conjugate is None:
        warn(
            f"The gradient of {complex_paths[0]!r} is complex. A step along it, as sv.grad gives "
            "it, moves the imaginary part uphill. Call update(grads, conjugate=True), or pass "
            "conjugate=False if the gradients are conjugated already."
        )
    return grads | {path: grads[path].conj() for path in complex_paths} if conjugate else grads


def _values(params: Arrays) -> dict[str, jax.Array]:
    return {path: access.read(cell) for path, cell in params.items()}
