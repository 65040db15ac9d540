"""What an optimizer holds: its settings, and Optax's state as variables laid out like weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.placing import placed
from statevar.optim.nesting import Nesting
from statevar.state.containers import VarDict, register_dict
from statevar.state.forms import is_array_data
from statevar.state.variable import Variable

#: The trained variables by path.
Params: TypeAlias = dict[str, Variable]
#: What Optax sees of them: the cell of each array, by its path.
Arrays: TypeAlias = dict[str, Cell]


def parameter_or_first(owner: str | None, params: Arrays) -> Cell:
    """State that belongs to no parameter, such as a count, goes to the devices of the first."""
    return params[owner or next(iter(params))]


def as_variables(state: PyTree, params: Arrays, nesting: Nesting) -> Any:
    """Optax's state as nested dicts, so that its variables have paths."""
    root: dict[Hashable, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        (*parents, last), owner = nesting.place_of(path)
        branch = root
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = state_variable(leaf, owner, params)
    return _with_var_dicts(root)


def _with_var_dicts(state: Any) -> Any:
    """`state[key] = x` then assigns a value, and warm calls have fewer plain dicts to check."""
    if not isinstance(state, dict):
        return state
    if all(isinstance(item, Variable) for item in state.values()):
        return VarDict(state)
    return {key: _with_var_dicts(item) for key, item in state.items()}


def state_variable(leaf: Any, owner: str | None, params: Arrays) -> Variable:
    """State in the shape of its parameter is laid out as that is. Any other is as Optax made it."""
    cell = parameter_or_first(owner, params)
    param = access.typed(cell)
    is_alike = owner is not None and np.shape(leaf) == param.aval.shape
    _, names, sharding, _ = param.layout
    if not is_alike:
        mesh = sharding.mesh if isinstance(sharding, jax.NamedSharding) else None
        sharding = None if mesh is None else jax.NamedSharding(mesh, _explicit_spec(leaf))
        names = None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    elif is_alike and sharding is None and _is_left_to_the_compiler(param.value):
        # XLA passes the sharding on through this, and only then finds that it does nothing.
        leaf = jnp.where(False, param.value.astype(jnp.result_type(leaf)), leaf)
    else:
        leaf = placed(jnp.asarray(leaf), sharding)
    variable = Variable(leaf, axis_names=names, ready_to_trace=True)
    cell = cell_of(variable)
    cell.relayout(cell.layout._replace(sharding=sharding))
    return variable


def _explicit_spec(leaf: Any) -> jax.P:
    """Optax splits such state over explicit axes, as it does the history of L-BFGS."""
    spec = jax.typeof(leaf).sharding.spec
    return spec if any(spec) else jax.P()


def typed_like(value: jax.Array, aval: _jax.Aval) -> jax.Array:
    """Over explicit axes, JAX refuses to combine state with a gradient that is split otherwise."""
    if not aval.sharding.mesh.explicit_axes or jnp.shape(value) != aval.shape:
        return value
    ours, theirs = jax.typeof(value).sharding.spec, aval.sharding.spec
    return (
        value if ours == theirs or not any(theirs) else jax.sharding.reshard(value, aval.sharding)
    )


def _is_left_to_the_compiler(value: object) -> bool:
    """Under `jit`, a parameter may get its sharding from a constraint, as Flax's do."""
    is_staged = isinstance(value, _jax.Tracer) and _jax.is_staging()
    mesh = jax.sharding.get_abstract_mesh()
    return is_staged and jax.device_count() > 1 and not (mesh.manual_axes or mesh.explicit_axes)


def cell_of(slot: Variable) -> Cell:
    """Each variable of the state is one array."""
    (cell,) = slot._cells
    return cell


def in_dtype_of(slot: Variable, value: jax.Array) -> jax.Array:
    """Float32 gradients make Optax widen bfloat16 state, but a variable keeps its dtype."""
    dtypes = slot.dtype, jnp.result_type(value)
    are_floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    return jnp.asarray(value, slot.dtype) if are_floats else value


class OptimizerSettings(dict[str, Any]):
    """As on a module, a number that is assigned over a variable becomes that variable's value."""

    __slots__ = ()

    _advice_on_retraces = "Make the optimizer with an sv.Parameter for that setting."

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self.get(name), Variable) and is_array_data(value):
            self[name].value = value
        else:
            super().__setitem__(name, value)

    def update(self, /, *sources: Any, **settings: Any) -> None:
        for name, value in dict(*sources, **settings).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Files hold a plain dict."""
        return dict, (), None, None, iter(self.items())


register_dict(OptimizerSettings)
