"""`Optimizer`: any Optax transformation, with its state in variables."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statevar.core import access
from statevar.core.arraylike import unwrap
from statevar.core.containers import VarDict
from statevar.core.convert import checked, placed
from statevar.core.variable import TrainVar, Variable, is_abstract
from statevar.core.view import VariableView
from statevar.errors import StateError
from statevar.graph.filters import variables
from statevar.graph.module import Module
from statevar.transforms.selection import leaves_like, leaves_of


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
    """

    _unwalked = frozenset({"target", "factory", "_tx", "_params", "_places", "_tree"})

    _tree: Any
    _tx: Any
    factory: Any

    def __init__(self, target: Any, tx: Any, /, **settings: Any) -> None:
        is_ready = hasattr(tx, "init") and hasattr(tx, "update")
        if not is_ready and not callable(tx):
            raise TypeError(f"Expected an Optax transformation or its factory, but got {tx!r}.")
        if is_ready and settings:
            raise TypeError(
                f"{', '.join(settings)} cannot be set on a finished transformation. "
                "Pass its factory, as in sv.Optimizer(model, optax.adam, learning_rate=1e-3)."
            )
        self.target = target
        self.factory = None if is_ready else tx
        self.settings = settings
        self._tx = tx if is_ready else None
        params = self._find_params()
        is_concrete = not any(map(is_abstract, params.values()))
        if is_concrete:
            first = self._transformation().init(
                {path: param.value for path, param in params.items()}
            )
        else:
            first = self._state_types(params)
        state: dict[Any, Any] = {}
        for keys, leaf in jax.tree.leaves_with_path(first):
            *parents, last = _state_path(keys)
            branch = state
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[last] = _state_variable(leaf, _parameter_of(keys, params), params)
        self.state = _with_var_dicts(state)
        self.step = _state_variable(jnp.zeros((), jnp.int32), None, params)
        self._rebuild()

    def _find_params(self) -> dict[str, Variable]:
        if any(isinstance(leaf, VariableView) for leaf in leaves_of(self.target)):
            raise StateError(
                "An optimizer cannot train a view. Train its origin with optax.masked."
            )
        params = dict(variables(self.target, TrainVar))
        if not params:
            raise StateError(
                "The optimizer's target has no TrainVar, so there is nothing to train."
            )
        return params

    def _state_types(self, params: dict[str, Variable]) -> Any:
        types = {path: jax.ShapeDtypeStruct(v.shape, v.dtype) for path, v in params.items()}
        return jax.eval_shape(self._transformation().init, types)

    def _rebuild(self) -> None:
        """Derive the private attributes from `target`, `factory`, `settings` and `state`."""
        params = self._find_params()
        leaves, self._tree = jax.tree.flatten_with_path(self._state_types(params))
        self._params = tuple(params.items())
        #: For each leaf of the state, its keys in `state` and the path of its parameter.
        self._places = tuple((_state_path(keys), _parameter_of(keys, params)) for keys, _ in leaves)
        self._follow_params()

    def _transformation(self) -> Any:
        """Made anew at each use, so that a changed setting takes effect."""
        if self.factory is None:
            return optax.with_extra_args_support(self._tx)
        settings = {name: unwrap(value) for name, value in self.settings.items()}
        return optax.with_extra_args_support(self.factory(**settings))

    def _slots(self) -> list[Variable]:
        slots = [functools.reduce(operator.getitem, keys, self.state) for keys, _ in self._places]
        for slot, (keys, _) in zip(slots, self._places, strict=True):
            if not isinstance(slot, Variable):
                raise StateError(
                    f"The optimizer's state at {keys} is no longer a variable. Assign its .value."
                )
        return slots

    def _follow_params(self) -> None:
        """Have `shard` move each piece of state along with its parameter."""
        params, owners = dict(self._params), [owner for _, owner in self._places]
        for slot, owner in zip((*self._slots(), self.step), (*owners, None), strict=True):
            cell = params[owner or next(iter(params))]._cell
            if cell.home == slot._cell.home:
                living = (ref for ref in cell.followers if ref() is not None)
                cell.followers = (*living, weakref.ref(slot))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_params()

    def update(self, grads: Any, **extra: Any) -> None:
        """Take one step, all or nothing.

        Args:
            grads: What `sv.grad(..., wrt=target)` gives.
            **extra: Passed on to the transformation, such as `value=loss`.
        """
        params = dict(self._params)
        now = variables(self.target, TrainVar)
        changed = [p for p in {**params, **now} if params.get(p) is not now.get(p)]
        if changed:
            raise StateError(
                f"The optimizer's target has had TrainVars added, removed or replaced ({changed}). "
                "Make a new optimizer, or assign to the old variables' .value instead."
            )
        given = {id(leaf): grad for leaf, grad in leaves_like(self.target, grads, "grads")}
        by_path = {}
        for path, param in params.items():
            grad = jnp.asarray(unwrap(given[id(param)]))
            by_path[path] = checked(
                grad, param.shape, grad.dtype, None, f"the gradient of {path!r}"
            )
        values = {path: param.value for path, param in params.items()}
        slots = self._slots()
        state = self._tree.unflatten([slot.value for slot in slots])
        updates, state = self._transformation().update(by_path, state, values, **extra)
        values = optax.apply_updates(values, updates)
        written = (*params.values(), *slots, self.step)
        new = (*(values[path] for path in params), *jax.tree.leaves(state), self.step.value + 1)
        access.write_all([variable._cell for variable in written], new)

    def __repr__(self) -> str:
        name = getattr(self.factory, "__name__", "transformation")
        settings = "".join(f", {key}={value!r}" for key, value in self.settings.items())
        return f"{type(self).__name__}({name}{settings}, {len(self._params)} TrainVars)"


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _parameter_of(keys: Any, params: dict[str, Variable]) -> str | None:
    named = (entry.key for entry in reversed(keys) if isinstance(entry, jax.tree_util.DictKey))
    return next((key for key in named if key in params), None)


def _state_path(keys: Any) -> tuple[Any, ...]:
    return tuple(map(_key, keys)) or ("value",)


def _with_var_dicts(state: Any) -> Any:
    """`state[key] = x` then assigns a value, and warm calls have fewer plain dicts to check."""
    if not isinstance(state, dict):
        return state
    if all(isinstance(item, Variable) for item in state.values()):
        return VarDict(state)
    return {key: _with_var_dicts(item) for key, item in state.items()}


def _state_variable(leaf: Any, owner: str | None, params: dict[str, Variable]) -> Variable:
    param = params[owner or next(iter(params))]
    is_alike = owner is not None and np.shape(leaf) == param.shape
    sharding = param._layout.sharding
    if not is_alike:
        on_mesh = isinstance(sharding, jax.NamedSharding)
        sharding = jax.NamedSharding(sharding.mesh, jax.P()) if on_mesh else None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    else:
        leaf = placed(jnp.asarray(leaf), sharding)
    variable = Variable(
        leaf, axis_names=param.axis_names if is_alike else None, ready_to_trace=True
    )
    variable._cell.relayout(variable._layout._replace(sharding=sharding))
    return variable
