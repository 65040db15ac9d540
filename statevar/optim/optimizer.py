"""`Optimizer`: any Optax transformation, with its state in variables."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statevar._util.quantities import magnitude
from statevar._util.trees import PyTree
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.frames import Frame, current_frame
from statevar.engine.capture import commit, read_all
from statevar.engine.isolation import IsolatingFrame
from statevar.engine.recordings import Recording
from statevar.engine.selection import (
    gradient_structure,
    paired_leaves,
)
from statevar.errors import MismatchError, ShapeError, StateError
from statevar.graph.callables import Function, parameter_names
from statevar.graph.dropped import dropped_members
from statevar.graph.filters import variables
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Target
from statevar.optim.arrays import (
    after_backward_pass,
    conjugated,
    differentiated_arrays,
    find_params,
    gradient_arrays,
    gradient_by_path,
    optax_arrays,
    raw_gradient,
    taken_by,
    values_of,
    with_zeros,
)
from statevar.optim.nesting import Nesting
from statevar.optim.slips import (
    TargetAttribute,
    schedule_counts,
    warn_if_model_is_lost,
    warn_if_schedule_stays,
    warn_of_unused_variables,
)
from statevar.optim.state import (
    Arrays,
    OptimizerSettings,
    Params,
    as_variables,
    cell_of,
    in_dtype_of,
    parameter_or_first,
    state_variable,
    typed_like,
)
from statevar.state.arraylike import unwrap
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.stored import is_empty, variable_of
from statevar.state.terms import note_raw_mapping, unmarked
from statevar.state.variable import TrainVar, Variable, is_frozen
from statevar.transforms.autodiff import value_and_grad
from statevar.transforms.placement import is_split_alike, memory_of
from statevar.transforms.units import units_of
from statevar.transforms.wrapper import api_boundary

#: What `rebuild` makes from the other attributes. Model files leave these out. Pickles have them,
#: so their names and forms are fixed.
DERIVED_ATTRIBUTES = frozenset({"_tx", "_params", "_places", "_tree"})


class Optimizer(Module):
    """Trains the `TrainVar`s of a target, each once, with an Optax transformation.

    Optax sees the parameters as `{path: array}`, so masks and labels go by path. The optimizer's
    own paths cover only its state, with any settings that are variables: save it with the model.

    A frozen variable has state too, so that it can be unfrozen later. Until then the transformation
    sees zeros for it, and neither the variable nor its state changes.

    Every transformation works but `optax.lookahead`, which needs two copies of the parameters. The
    state keeps the dtype that the transformation's `init` gave it.

    Args:
        target: A variable, a module or a container of them.
        tx: An Optax transformation, or a factory such as `optax.adam`.
        nested: Whether Optax sees nested dicts instead, as it does under Flax, so that a mask which
            tests keys works as it did there. They are plain dicts, and no `nnx.State`. The paths of
            the optimizer's state are the same either way.
        **settings: The factory's arguments. They may be changed later in `settings`, which
            compiles a step again unless they are `Parameter`s. An optimizer made this way can go
            in a model file.

    Attributes:
        step: A variable that counts the updates. Schedules have counts of their own, in `state`.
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

    _advice_for_traced_settings = (
        "Pass Optax's factory, and the setting as a Parameter, as in "
        "sv.Optimizer(model, optax.sgd, learning_rate=sv.Parameter(rate))."
    )

    target = TargetAttribute()
    nested = False
    factory: Function | None
    #: The transformation, if it was given finished.
    _tx: Any
    #: The trained variables with their paths, as they were when the optimizer was made.
    _params: tuple[tuple[str, Variable], ...]
    #: The structure of Optax's state.
    _tree: Any
    #: For each leaf of that, its keys in `state` and the path of its parameter, if it has one.
    _places: tuple[tuple[tuple[Hashable, ...], str | None], ...]

    def __init__(
        self, target: Target, tx: Any, /, *, nested: bool = False, **settings: Any
    ) -> None:
        is_finished = hasattr(tx, "init") and hasattr(tx, "update")
        if not is_finished and not callable(tx):
            raise TypeError(f"Expected an Optax transformation or its factory, but got {tx!r}.")
        if is_finished and settings:
            raise TypeError(
                f"{', '.join(settings)} cannot be set on a finished transformation. "
                "Pass its factory, as in sv.Optimizer(model, optax.adam, learning_rate=1e-3)."
            )
        self.target = target
        if nested:
            self.nested = True
        self.factory = None if is_finished else tx
        self.settings = settings
        self._tx = tx if is_finished else None
        found = find_params(target)
        params = optax_arrays(found)
        nesting = self._nesting(params)
        if any(map(is_empty, params.values())):
            first_state = self._state_types(params)
        else:
            first_state = self._transformation().init(nesting.nested(values_of(params)))
        _refuse_lookahead(first_state)
        self.state = as_variables(first_state, params, nesting)
        self.step = state_variable(jnp.zeros((), jnp.int32), None, params)
        self._derive(found, first_state)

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

        Raises:
            MathError: If the gradient does not pair up with the target's variables.
            StateError: If the target's `TrainVar`s have been added to, removed or replaced. The
                message has the line that carries the old state over to a new optimizer.
        """
        warn_if_model_is_lost(self)
        params = self._current_params()
        by_path = self._gradients_by_path(grads, params)
        if by_path:
            self._step(params, conjugated(by_path, conjugate), extra)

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

        Returns:
            What `loss` returned, from before the step.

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
        arrays = optax_arrays(params)
        trained = {path: v for path, v in params.items() if not is_frozen(v)}
        trained_arrays, nesting = differentiated_arrays(trained), self._nesting(arrays)
        if not trained_arrays:
            return loss(*args)
        frames: list[Any] = []

        def loss_in_its_frame(*args: Any) -> Any:
            frames.append(current_frame())
            return loss(*args)

        with access.all_or_nothing():
            with Frame() as draft:
                differentiate = value_and_grad(loss_in_its_frame, has_aux=has_aux, wrt=trained)
                result, grads = differentiate(*args)
                writes = draft.writes()
            if not frames.pop().is_used:
                warn_of_unused_variables(next(iter(trained)))
            cells = set(trained_arrays.values())
            others = (cell for cell in writes if not isinstance(cell, Recording))
            before = read_all(cell for cell in others if cell not in cells)
            commit(writes)
            scales = values_of({p: c for p, c in trained_arrays.items() if p not in arrays})

            def trial(tree: PyTree) -> jax.Array:
                values = scales | nesting.by_path(tree)
                # No cache of JAX's can meet this function again, so it may read any variable.
                with IsolatingFrame(cells):
                    access.write_all(trained_arrays.values(), map(values.get, trained_arrays))
                    commit(before)
                    return magnitude(unwrap(loss(*args)[0] if has_aux else loss(*args)))

            # A line search needs the slope of the loss's own number, whatever unit that is in.
            (unit_of_loss,) = units_of(result[0] if has_aux else result)
            slopes = gradient_by_path(trained, grads, unit_of_loss)
            grads = slopes if unit_of_loss is None else gradient_by_path(trained, grads, None)
            supplied = {
                "value": magnitude(result[0] if has_aux else result),
                "grad": nesting.nested(with_zeros(slopes, arrays)),
                "value_fn": trial,
            }
            self._step(params, grads, supplied | extra)
        return result

    @property
    def optax_state(self) -> PyTree:
        """The state as Optax's own tree of arrays. Assigning such a tree stores it."""
        params = dict(self._params)
        note_raw_mapping(params.values(), params)  # an average of the weights may be in there
        return self._tree.unflatten([unwrap(slot) for slot in self._slots()])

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

    def _step(self, trained: Params, grads: dict[str, jax.Array], extra: dict[str, Any]) -> None:
        """The parameters that have no gradient are frozen."""
        params = optax_arrays(trained)
        nesting, others = self._nesting(params), differentiated_arrays(trained).items()
        overwritten = {c: grads[path] for path, c in others if path in grads and path not in params}
        for name in extra.keys() & self.settings.keys():
            warn(f"{name}= does not change that setting. Assign optimizer.settings[{name!r}].")
        update, values, slots = self._transformation().update, values_of(params), self._slots()
        frozen = params.keys() - grads.keys()
        grads = with_zeros(after_backward_pass(grads), params)
        # Even the weight decay or the momentum of a frozen variable would count in a global norm.
        values |= {path: jnp.zeros_like(values[path], grads[path].dtype) for path in frozen}
        leaves = []
        for slot, (_, owner) in zip(slots, self._places, strict=True):
            if owner is not None and owner in frozen:
                is_like_owner = slot.dtype == access.type_of(params[owner]).dtype
                leaves.append(
                    jnp.zeros_like(unwrap(slot), grads[owner].dtype if is_like_owner else None)
                )
            elif owner is not None and cell_of(slot).has_own_spec:
                leaves.append(typed_like(unwrap(slot), access.type_of(params[owner])))
            else:
                leaves.append(unwrap(slot))
        state = self._tree.unflatten(leaves)
        given = nesting.nested(grads), state, nesting.nested(values)
        updates, state = update(*given, **taken_by(update, extra))
        updates = nesting.by_path(updates)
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
        writes[cell_of(self.step)] = self.step + 1
        writes |= overwritten
        access.write_all(writes, writes.values())

    def _current_params(self) -> Params:
        params, now = dict(self._params), variables(self.target, TrainVar)
        changed = [path for path in params | now if params.get(path) is not now.get(path)]
        if changed:
            raise StateError(
                f"The optimizer's target has had TrainVars added, removed or replaced ({changed}). "
                "Assign to the old variables' .value instead, or make a new optimizer. To carry "
                "the moments over to that: sv.restore(sv.variables(old).dict_data(), new, "
                "strict=False, skip_mismatched=True)"
            )
        for is_replaced, message in dropped_members(self.target):
            if is_replaced:
                raise StateError(message)
            warn(message)
        return params

    def _gradients_by_path(self, grads: PyTree, params: Params) -> dict[str, jax.Array]:
        """Those of the arrays that are trained now. Any others may be given or left out."""
        structure = gradient_structure(self.target, with_frozen=True)
        if isinstance(unmarked(self.target), VariableStack) and isinstance(grads, dict):
            needed = [key for key, variable in structure.items() if not is_frozen(variable)]
            if all(key in grads for key in needed):  # the rest are for another optimizer
                grads = {key: grads[key] for key in needed}
        given: dict[Cell, Any] = {}
        for variable, grad in paired_leaves(structure, grads, "grads", may_lack=is_frozen):
            if isinstance(variable, TrainVar) and not is_frozen(variable):
                given |= gradient_arrays(variable, grad)
        own = in_own_terms(self.target, params.values())
        return {
            path: raw_gradient(given[cell], cell, path, variable_of(cell) in own)
            for path, cell in differentiated_arrays(params).items()
            if cell in given
        }

    def _transformation(self) -> optax.GradientTransformation:
        """Made anew at each use, so that a changed setting takes effect."""
        if self.factory is None:
            return self._tx
        return self.factory(**{name: unwrap(value) for name, value in self.settings.items()})

    def _nesting(self, params: Arrays) -> Nesting:
        return Nesting(params, self.target if self.nested else None)

    def _state_types(self, params: Arrays) -> PyTree:
        avals = {path: access.type_of(cell) for path, cell in params.items()}
        types = {path: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for path, aval in avals.items()}
        return jax.eval_shape(self._transformation().init, self._nesting(params).nested(types))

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

    def _derive(self, params: Params, state: PyTree) -> None:
        """`state` is Optax's, or its types."""
        leaves, self._tree = jax.tree.flatten_with_path(state)
        self.settings = OptimizerSettings(self.settings)
        self._params = tuple(params.items())
        place_of = self._nesting(optax_arrays(params)).place_of
        self._places = tuple(place_of(entries) for entries, _ in leaves)
        self._follow_params()

    def _follow_params(self) -> None:
        """Have `shard` move the state along with its parameter, and `step` know of schedules."""
        params, owners = optax_arrays(dict(self._params)), [owner for _, owner in self._places]
        for slot, owner in zip((*self._slots(), self.step), (*owners, None), strict=True):
            leader, cell = parameter_or_first(owner, params), cell_of(slot)
            if leader.home == cell.home and cell.leader is None:
                if leader.followers and leader.followers[0]() is None:  # of an earlier optimizer
                    leader.followers = tuple(ref for ref in leader.followers if ref() is not None)
                leader.followers += (weakref.ref(cell),)
                cell.leader = weakref.ref(leader)
                # In a copy, only the placement shows what was placed by itself.
                cell.has_own_spec = cell.layout.sharding is not None and not is_split_alike(
                    cell, leader
                )
                cell.has_own_memory = memory_of(cell) != memory_of(leader)
        if numbers := schedule_counts(self._tree.unflatten(range(len(self._places)))):
            slots = self._slots()
            counts = {self._places[number][0]: cell_of(slots[number]) for number in numbers}
            step = cell_of(self.step)
            step.before_assignment = functools.partial(warn_if_schedule_stays, counts)
            step.fast_aval = None

    _after_copying = _follow_params

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"settings": OptimizerSettings(state["settings"])})
        self._follow_params()

    def __repr__(self) -> str:
        name = getattr(self.factory, "__name__", "transformation")
        settings = "".join(f", {key}={value!r}" for key, value in self.settings.items())
        return f"{type(self).__name__}({name}{settings}, {len(self._params)} TrainVars)"


def rebuild(optimizer: Optimizer) -> None:
    """Make the derived attributes from `target`, `factory`, `settings` and `state`."""
    params = find_params(optimizer.target)
    optimizer._derive(params, optimizer._state_types(optax_arrays(params)))


def state_fits(optimizer: Optimizer) -> bool:
    """Whether an optimizer's state is what its factory, settings and target would make now."""
    params = find_params(optimizer.target)
    if params.keys() != dict(optimizer._params).keys():
        return False
    slots, expected = (
        optimizer._slots(),
        jax.tree.leaves(optimizer._state_types(optax_arrays(params))),
    )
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
