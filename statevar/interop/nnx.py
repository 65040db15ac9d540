"""Flax NNX modules as statevar's, and statevar's as NNX modules."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from typing import Any

import jax
from flax import nnx

from statevar._compat import pickled_as
from statevar._util.attributes import attributes, set_attributes
from statevar._util.settings_key import identity_key
from statevar.errors import StateError
from statevar.graph.filters import variables
from statevar.graph.hidden import expecting_hidden_state
from statevar.graph.paths import Graph, join
from statevar.interop.nnx_mirror import Bridge, Mirror, StandIn
from statevar.interop.nnx_variables import exported, raw_value
from statevar.state.arraylike import values_in
from statevar.state.module import Module
from statevar.state.variable import Variable


def from_nnx(module: Any) -> Any:
    """A copy of an NNX module as an `sv.Module`, with the same attributes, methods and paths.

    Each `nnx.Param` becomes a `TrainVar`, the key of each random stream a `RandomState`, and all
    other state a `Variable`. Each has its NNX class as `nnx_type`.

    As with `nnx.clone`, the copy starts with the same arrays, so donating one side to `nnx.jit`
    deletes those of both. Sharding annotations become `axis_names`. A class with its own `train` or
    `eval` decides the flags of the layers below it. Paths through tuple keys, as in
    `nnx.WeightNorm`, are spelled differently from those of `nnx.state`.

    Args:
        module: An NNX module, `nnx.Rngs`, or a list, tuple or dict of them, which keeps the
            weights tied between them. What `to_nnx` made comes back as its own class.

    Returns:
        The copy, in the containers in which the modules were given.

    Raises:
        StateError: If some state cannot be carried over. The message has its path.

    Examples:
        >>> from flax import nnx
        >>> layer = sv.from_nnx(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> list(sv.variables(layer)), layer(jnp.ones(2)).shape
        (['bias', 'kernel'], (3,))
    """
    leaves = jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, nnx.Pytree))
    if not leaves or not all(isinstance(leaf, nnx.Pytree) for leaf in leaves):
        raise TypeError(
            f"sv.from_nnx needs an instance of an NNX module, but got {module!r:.60}. "
            "For a Linen module, use sv.from_linen."
        )
    return Bridge().to_statevar(module, "")


def to_nnx(module: Module) -> Any:
    """A copy of a module as an `nnx.Module`, with the same methods, and state at the same paths.

    Each `TrainVar` becomes an `nnx.Param`. What `from_nnx` made comes back as its own class.
    To bring the values back: `sv.variables(module).assign(sv.variables(sv.from_nnx(copy)))`.

    A module that came from `from_nnx`, and holds only NNX layers, goes back to its own NNX class. A
    `RandomState` becomes a bare key, which `nnx.reseed` and `nnx.split_rngs` do not reach.
    `nnx.view` sets the mode, by either `deterministic` or `use_running_average`.

    Args:
        module: The module. Set its attributes first, since those of the copy cannot change.

    Returns:
        The copy. It starts with the same arrays, so donating it deletes the module's too.

    Raises:
        StateError: If some state cannot be carried over. The message has its path.

    Examples:
        >>> from flax import nnx
        >>> model = sv.Module()
        >>> model.w = sv.TrainVar(1.0)
        >>> list(nnx.state(sv.to_nnx(model), nnx.Param))
        ['w']
    """
    if not isinstance(module, Module):
        raise TypeError(f"sv.to_nnx needs an sv.Module, but got {type(module).__name__}.")
    if all(isinstance(below, Mirror) for below in Graph(module).modules.values()):
        return Bridge().to_nnx(module)
    return Exported(module)


@pickled_as("nnx branch")
class _Branch(nnx.Module):
    """One step of a path."""


@pickled_as("nnx export")
class Exported(StandIn):
    """Holds the state of an `sv.Module`, and runs its methods on a fresh copy of it."""

    def __init__(self, module: Module) -> None:
        #: NNX's `train()` and `eval()` set this. Until then, each module keeps its own mode.
        self.deterministic: bool | None = None
        found = variables(module)
        self._places = tuple(self._place(path, variable) for path, variable in found.items())
        self._template = _with_values(module, [None] * len(found))

    def _place(self, path: str, variable: Variable) -> tuple[str, ...]:
        """Put the variable's NNX twin at `path`, and give the attribute names that lead there."""
        holder, keys, parts = self, [], path.split(".")
        # A variable may hold others, but an NNX variable cannot, so their names keep the dots.
        while len(parts) > 1 and isinstance(
            vars(holder).setdefault(parts[0], None), _Branch | None
        ):
            keys.append(parts.pop(0))
            if vars(holder)[keys[-1]] is None:
                setattr(holder, keys[-1], nnx.data(_Branch()))
            holder = vars(holder)[keys[-1]]
        keys.append(".".join(parts))
        if keys[0] == "deterministic" or keys[-1] in ("deterministic", "use_running_average"):
            raise StateError(f"Cannot export {path!r}: NNX's eval() would overwrite it. Rename it.")
        setattr(holder, keys[-1], exported(variable, variable._read_stored()))
        return tuple(keys)

    def _holder(self, keys: tuple[str, ...]) -> Any:
        return functools.reduce(lambda holder, key: vars(holder)[key], keys[:-1], self)

    def _state(self) -> list[Any]:
        return [vars(self._holder(keys))[keys[-1]] for keys in self._places]

    def _refuse_additions(self) -> None:
        """The methods run on the template, so they would never see an attribute set here."""
        known: set[tuple[str, ...]] = set()
        for keys in self._places:
            known.update(keys[: i + 1] for i in range(len(keys)))
        for branch in {(), *(keys[:-1] for keys in known)}:
            for name in vars(self._holder((*branch, ""))):
                keys = (*branch, name)
                if keys not in known and keys != ("deterministic",) and name[:1] != "_":
                    raise StateError(
                        f"The attribute {'.'.join(keys)!r} was set on what sv.to_nnx made, where "
                        "it has no effect. Set it on the sv.Module before converting."
                    )

    def _as_module(self) -> Any:
        self._refuse_additions()
        module = _with_values(self._template, [raw_value(source) for source in self._state()])
        return module if self.deterministic is None else module.train(not self.deterministic)

    # A closure still refers to the original's variables, and touching those is an error anyway.
    @expecting_hidden_state()
    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        module = self._as_module()
        held: list[object] = []
        found, settings = variables(module), _settings(module, held)
        # The stack refuses other variables, such as the original's reached through a closure.
        with found:
            before = found.list_data()
            result = getattr(module, name)(*args, **kwargs)
            result = values_in(result)
            after = found.list_data()
        now = _settings(module, held)
        for path in settings | now:
            if settings.get(path) != now.get(path):
                raise StateError(
                    f"{name} changed the attribute {path!r}, which sv.to_nnx cannot carry over. "
                    "Make the change before converting, or keep the value in an sv.Variable."
                )
        for keys, old, new in zip(self._places, before, after, strict=True):
            if new is not old:
                holder = self._holder(keys)
                if isinstance(vars(holder)[keys[-1]], nnx.Variable):
                    vars(holder)[keys[-1]].set_raw_value(new)
                else:
                    setattr(holder, keys[-1], new)
        return result

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """What `nnx.view` calls. A module has one mode, which stands for both of NNX's flags."""
        flags = {deterministic, use_running_average} - {None}
        if len(flags) > 1:
            raise StateError(
                "nnx.view was given different values for deterministic and use_running_average, "
                "but an sv.Module has one mode. Call train() and eval() on its parts before "
                "sv.to_nnx, or leave it out of the view with only=."
            )
        if flags:
            (self.deterministic,) = flags

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # NNX probes modules for private names and flags, so only methods are offered.
        if not name.startswith("_") and callable(getattr(self._template, name, None)):
            return functools.partial(self._run, name)
        raise AttributeError(
            f"{name!r} is neither state nor a method of this module. "
            "sv.from_nnx gives it back with all its attributes."
        )


def _settings(module: Module, held: list[object]) -> dict[str, Hashable]:
    """By path, the key of each attribute. `held` keeps alive what those name by id."""
    found = {}
    for path, below in Graph(module).modules.items():
        for name, value in attributes(below).items():
            found[join(path, name)] = identity_key(value, held)
    return found


def _with_values(module: Module, values: list[Any]) -> Any:
    """A deep copy that stores these values, in the order of `variables`. None leaves one abstract.

    Unlike `map_values`, it follows no closure and reads nothing, as pickles of an export need.
    """
    originals = list(variables(module).values())
    memo: dict[int, Any] = {}
    for variable, value in zip(originals, values, strict=True):
        if value is None:
            avals = variable._stored_types()
            arrays = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        else:
            arrays = variable._form.leaves(value, variable._subject)
        layouts = [layout.unplaced() for layout in variable._layouts]
        memo[id(variable)] = variable._from_arrays(
            variable._form, arrays, layouts, variable._ready, variable._watch_state.site
        )
    for variable in originals:
        set_attributes(memo[id(variable)], copy.deepcopy(attributes(variable), memo))
    return copy.deepcopy(module, memo)
