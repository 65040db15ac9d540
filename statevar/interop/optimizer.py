"""`Optimizer`: any Optax transformation, with its state in variables."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.containers import VarDict
from statevar.core.convert import checked, placed
from statevar.core.user_code import warn
from statevar.core.variable import TrainVar, Variable, is_abstract
from statevar.core.view import VariableView
from statevar.engine.selection import differentiated_leaves, gradient_structure, paired_leaves
from statevar.errors import StateError
from statevar.graph.callables import Function
from statevar.graph.dropped import dropped_members
from statevar.graph.filters import variables
from statevar.graph.module import Module
from statevar.graph.paths import Target
from statevar.graph.trees import PyTree
from statevar.interop.optimizer_settings import OptimizerSettings
from statevar.pickles import public

#: The trained variables by path.
Params: TypeAlias = dict[str, Variable]

#: What `rebuild` makes from the other attributes. Model files leave these out. Pickles have them,
#: so their names and forms are fixed.
DERIVED_ATTRIBUTES = frozenset({"_tx", "_params", "_places", "_tree"})


@public
class Optimizer(Module):
    """Trains the `TrainVar`s of a target, each once, with an Optax transformation.

    Optax sees the parameters as `{path: array}`, so masks and labels go by path. The optimizer's
    own paths cover only its state, with any settings that are variables: save it with the model.

    Args:
        target: A variable, a module or a container of them.
        tx: An Optax transformation, or a factory such as `optax.adam`.
        **settings: The factory's arguments. They may be variables, or be changed later in
            `settings`. An optimizer made this way can go in a model file.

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
        params = _find_params(target)
        if any(map(is_abstract, params.values())):
            first_state = self._state_types(params)
        else:
            first_state = self._transformation().init(_values(params))
        self.state = _as_variables(first_state, params)
        self.step = _state_variable(jnp.zeros((), jnp.int32), None, params)
        rebuild(self)

    def update(self, grads: PyTree, *, conjugate: bool | None = None, **extra: Any) -> None:
        """Take one step, all or nothing.

        Args:
            grads: What `sv.grad(..., wrt=target)` gives.
            conjugate: Whether to conjugate complex gradients. JAX's gradient of a real loss must be
                conjugated to go downhill. Say False if you have done that yourself.
            **extra: Passed on to the transformation, such as `value=loss`.
        """
        params, slots = self._current_params(), self._slots()
        grads, values = self._gradients_by_path(grads, params), _values(params)
        grads = _conjugated(grads, conjugate)
        state = self._tree.unflatten([slot.value for slot in slots])
        updates, state = self._transformation().update(grads, state, values, **extra)
        values = optax.apply_updates(values, updates)
        written = [*params.values(), *slots, self.step]
        new = [*(values[path] for path in params), *jax.tree.leaves(state), self.step.value + 1]
        access.write_all([variable._cell for variable in written], new)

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
        pairs = paired_leaves(gradient_structure(self.target), grads, "grads")
        given = {id(variable): grad for variable, grad in pairs}
        by_path = {}
        for path, param in params.items():
            grad, subject = jnp.asarray(unwrap(given[id(param)])), f"the gradient of {path!r}"
            by_path[path] = checked(grad, param.shape, grad.dtype, None, subject)
        return by_path

    def _transformation(self) -> optax.GradientTransformationExtraArgs:
        """Made anew at each use, so that a changed setting takes effect."""
        if self.factory is None:
            return optax.with_extra_args_support(self._tx)
        settings = {name: unwrap(value) for name, value in self.settings.items()}
        return optax.with_extra_args_support(self.factory(**settings))

    def _state_types(self, params: Params) -> PyTree:
        types = {path: jax.ShapeDtypeStruct(v.shape, v.dtype) for path, v in params.items()}
        return jax.eval_shape(self._transformation().init, types)

    def _slots(self) -> list[Variable]:
        """The variables of the state, in the order of Optax's leaves."""
        slots = []
        for keys, _ in self._places:
            slot = functools.reduce(operator.getitem, keys, self.state)
            if not isinstance(slot, Variable):
                raise StateError(
                    f"The optimizer's state at {keys} is no longer a variable. Assign its .value."
                )
            slots.append(slot)
        return slots

    def _follow_params(self) -> None:
        """Have `shard` move each piece of state along with its parameter."""
        params, owners = dict(self._params), [owner for _, owner in self._places]
        for slot, owner in zip((*self._slots(), self.step), (*owners, None), strict=True):
            cell = _parameter_or_first(owner, params)._cell
            if cell.home == slot._cell.home:
                living = [ref for ref in cell.followers if ref() is not None]
                cell.followers = (*living, weakref.ref(slot))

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
    leaves, optimizer._tree = jax.tree.flatten_with_path(optimizer._state_types(params))
    optimizer.settings = OptimizerSettings(optimizer.settings)
    optimizer._params = tuple(params.items())
    optimizer._places = tuple((_state_keys(path), _owner(path, params)) for path, _ in leaves)
    optimizer._follow_params()


def state_fits(optimizer: Optimizer) -> bool:
    """Whether an optimizer's state is what its factory, settings and target would make now."""
    params = _find_params(optimizer.target)
    if params.keys() != dict(optimizer._params).keys():
        return False
    slots, expected = optimizer._slots(), jax.tree.leaves(optimizer._state_types(params))
    if not len(slots) == len(expected) == len(variables(optimizer.state)):
        return False
    is_stacked = optimizer.step.ndim > 0  # then its counters have axes that `init` would not give
    return is_stacked or [slot.shape for slot in slots] == [leaf.shape for leaf in expected]


def _find_params(target: Target) -> Params:
    if any(isinstance(leaf, VariableView) for leaf in differentiated_leaves(target)):
        raise StateError("An optimizer cannot train a view. Train its origin with optax.masked.")
    params = dict(variables(target, TrainVar))
    if not params:
        raise StateError("The optimizer's target has no TrainVar, so there is nothing to train.")
    return params


def _conjugated(grads: dict[str, jax.Array], conjugate: bool | None) -> dict[str, jax.Array]:
    complex_paths = [path for path, grad in grads.items() if jnp.iscomplexobj(grad)]
    if complex_paths and conjugate is None:
        warn(
            f"The gradient of {complex_paths[0]!r} is complex. A step along it, as sv.grad gives "
            "it, moves the imaginary part uphill. Call update(grads, conjugate=True), or pass "
            "conjugate=False if the gradients are conjugated already."
        )
    return grads | {path: grads[path].conj() for path in complex_paths} if conjugate else grads


def _values(params: Params) -> dict[str, jax.Array]:
    return {path: access.read(param._cell) for path, param in params.items()}


def _state_keys(path: Sequence[object]) -> tuple[Hashable, ...]:
    """A leaf's keys in `state`, from its path in JAX's terms."""

    def bare(entry: object) -> Hashable:
        return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))

    return tuple(map(bare, path)) or ("value",)


def _owner(path: Sequence[object], params: Params) -> str | None:
    """The parameter that a leaf of the state belongs to. Optax keeps such leaves under its key."""
    for entry in reversed(path):
        if isinstance(entry, jax.tree_util.DictKey) and entry.key in params:
            return entry.key
    return None


def _parameter_or_first(owner: str | None, params: Params) -> Variable:
    """State that belongs to no parameter, such as a count, goes to the devices of the first."""
    return params[owner or next(iter(params))]


def _as_variables(state: PyTree, params: Params) -> Any:
    """Optax's state as nested dicts, so that its variables have paths."""
    root: dict[Hashable, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        *parents, last = _state_keys(path)
        branch = root
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = _state_variable(leaf, _owner(path, params), params)
    return _with_var_dicts(root)


def _with_var_dicts(state: Any) -> Any:
    """`state[key] = x` then assigns a value, and warm calls have fewer plain dicts to check."""
    if not isinstance(state, dict):
        return state
    if all(isinstance(item, Variable) for item in state.values()):
        return VarDict(state)
    return {key: _with_var_dicts(item) for key, item in state.items()}


def _state_variable(leaf: Any, owner: str | None, params: Params) -> Variable:
    """State in the shape of its parameter is laid out as that is. Any other is replicated."""
    param = _parameter_or_first(owner, params)
    is_alike = owner is not None and np.shape(leaf) == param.shape
    sharding, names = param._layout.sharding, param.axis_names
    if not is_alike:
        mesh = sharding.mesh if isinstance(sharding, jax.NamedSharding) else None
        sharding, names = None if mesh is None else jax.NamedSharding(mesh, jax.P()), None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    else:
        leaf = placed(jnp.asarray(leaf), sharding)
    variable = Variable(leaf, axis_names=names, ready_to_trace=True)
    variable._cell.relayout(variable._layout._replace(sharding=sharding))
    return variable
