"""Flax Linen modules as statevar's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import DenyList, meta

from statevar._compat import pickled_as
from statevar._util.attributes import MISSING, attribute
from statevar._util.trees import PyTree
from statevar.cells.watch import setting_mode
from statevar.engine.arguments import Args, Kwargs
from statevar.engine.selection import is_variable
from statevar.errors import StateError
from statevar.graph.callables import Function
from statevar.graph.paths import Graph, join
from statevar.interop.flax_base import FlaxWrapper, hint_for
from statevar.interop.nested import lent
from statevar.interop.nnx_variables import axis_names, first_value
from statevar.models.interception import (
    LayerCall,
    intercepted,
    interceptors,
    is_sowing_wanted,
    report_sown,
)
from statevar.state.arraylike import unwrap
from statevar.state.module import require_settable
from statevar.state.random import RandomState
from statevar.state.scopes import scope_of
from statevar.state.stored import assign_all
from statevar.state.variable import TrainVar, Variable

#: Linen has no mode, only conventions: these names, and the value that each has in training.
_FLAGS = {"train": True, "training": True, "deterministic": False, "use_running_average": False}
#: The collection in which fp8 layers keep their scales. Their gradients are their new values.
_OVERWRITTEN = "_overwrite_with_gradient"


def from_linen(module: nn.Module, variables: Mapping[str, Any], *, rngs: Any = None) -> Any:
    """A Linen module and its variables as an `sv.Module`, with the module's methods.

    Each collection is an attribute, so paths read `params.Dense_0.kernel`. Those in `params` are
    `TrainVar`s. The other collections are mutable in every call.

    Assigning a tree of arrays to a collection assigns its variables, and an `sv.Variable` in such a
    tree is shared. The names of `nn.Partitioned` become `axis_names`. `wrapped.apply(function,
    *args)` calls `function(module, *args)` with the module bound, which reaches the submodules made
    in `setup`. A stream advances only in a call that draws from it, and a call may bring others as
    `rngs=`.

    Args:
        module: An unbound Linen module.
        variables: What `module.init` returned. Add an empty collection, such as `"cache": {}`, to
            let a later call create its variables.
        rngs: A seed, key or `RandomState` for each of Linen's streams, as in `{"dropout": 0}`, or
            one that all of them fall back to, as in `module.apply(..., rngs=key)`.

    Returns:
        A module that is called as `module.apply` is, but without the variables.

    Raises:
        StateError: If some state cannot be carried over. The message has its path.

    Examples:
        >>> from flax import linen
        >>> dense, x = linen.Dense(3), jnp.ones(2)
        >>> layer = sv.from_linen(dense, dense.init(jax.random.key(0), x))
        >>> list(sv.variables(layer)), layer(x).shape
        (['params.bias', 'params.kernel'], (3,))
    """
    if not isinstance(module, nn.Module) or module.scope is not None:
        raise TypeError(
            f"sv.from_linen needs an unbound instance of a Linen module, but got {module!r:.60}. "
            "For a bound one, pass `*module.unbind()`. For an NNX module, use sv.from_nnx."
        )
    is_mapping = isinstance(variables, Mapping)
    if not is_mapping or not all(isinstance(tree, Mapping) for tree in variables.values()):
        raise TypeError(
            "variables must be a dict of collections, as module.init gives: {'params': {...}}."
        )
    if "params" not in variables and any("kernel" in tree for tree in variables.values()):
        raise TypeError("variables looks like a single collection. Pass {'params': variables}.")
    return LinenModule(module, variables, rngs)


@pickled_as("linen module")
class LinenModule(FlaxWrapper):
    """Runs `module.apply` on the values of its variables, and assigns those that changed."""

    #: What `train` or `eval` last asked for. Until then, the module's fields stay as they are.
    _mode: bool | None = None
    _collections: tuple[str, ...] = ()

    def __init__(self, module: nn.Module, variables: Mapping[str, Any], rngs: Any) -> None:
        self.module = module
        self.rngs = _streams(rngs)
        self._collections = tuple(variables)
        for name, tree in variables.items():
            if name in ("module", "rngs") or hasattr(LinenModule, name):
                raise StateError(f"Cannot carry over a collection named {name!r}. Rename it.")
            setattr(self, name, tree)
        modes = [getattr(module, flag) == _FLAGS[flag] for flag in _flag_fields(module)]
        if modes:
            super().__setattr__("training", any(modes))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._collections:
            old = attribute(self, name)
            writes: dict[Variable, Any] = {}
            tree = _absorbed(value, old, old, name, writes)
            if tree is not old:
                require_settable(self, name, tree)
            assign_all(writes)
            if tree is not old:
                super().__setattr__(name, tree)
        elif name not in ("module", "rngs", "training", "_mode") and name in _fields(self.module):
            self.module, self._mode = self._configured().clone(**{name: value}), None
        else:
            super().__setattr__(name, value)
            if name == "training":
                with setting_mode():
                    self._mode = value

    def _configured(self) -> nn.Module:
        return self.module if self._mode is None else _in_mode(self.module, self._mode, {})

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "module":
            if name in _fields(self.module):
                return getattr(self._configured(), name)
            member = inspect.getattr_static(type(self.module), name, MISSING)
            if member is not MISSING and not hasattr(nn.Module, name):
                if isinstance(member, staticmethod | classmethod) or not hasattr(member, "__get__"):
                    return getattr(type(self.module), name)
                if callable(getattr(type(self.module), name)):
                    return types.MethodType(_forwarder(name), self)
                return self.apply(getattr, name)
        raise AttributeError(
            f"{name!r} is no collection, field or method of this Linen module. To reach what "
            f"setup() makes, use .apply(lambda module: module.{name}(...)).{hint_for(name)}"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", args, kwargs)

    def _call(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        signature = inspect.signature(getattr(type(self.module), name))
        streams = self.rngs
        if "rngs" in kwargs and "rngs" not in signature.parameters:
            kwargs = dict(kwargs)
            streams = _streams(kwargs.pop("rngs"))
        given = signature.bind_partial(None, *args, **kwargs).arguments
        for flag, in_training in _FLAGS.items():
            # Linen refuses a flag that is given both as a field and as an argument.
            is_open = flag not in given and flag not in _flag_fields(self.module)
            if flag in signature.parameters and is_open:
                kwargs = {**kwargs, flag: in_training == self.training}
        return self._apply(
            streams, lambda module, /, *a, **k: getattr(module, name)(*a, **k), args, kwargs
        )

    def apply(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`function(module, *args, **kwargs)` with the module bound, as `apply(method=...)`."""
        return self._apply(self.rngs, function, args, kwargs)

    def _apply(
        self, streams: Mapping[str, RandomState], function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        module = self._configured()
        trees = {name: getattr(self, name) for name in self._collections}
        given = jax.tree.map_with_path(_boxed_value, trees, is_leaf=is_variable)
        # Each stream offers a fresh key, but advances only if Linen draws from it.
        splits = {name: jax.random.split(stream.value) for name, stream in streams.items()}
        drawn: set[str] = set()

        def method(bound: nn.Module) -> Any:
            result = function(bound, *args, **kwargs)
            drawn.update(_streams_drawn(bound.scope.rng_counters))  # type: ignore[union-attr]
            return result

        mutable: Any = [name for name in trees if name != "params"]
        if is_sowing_wanted():  # Linen drops what is sown into a collection that is not mutable
            mutable = DenyList(["params", "perturbations"])
        with scope_of(self), self._observed(), lent((args, kwargs), _argument) as (args, kwargs):
            result, changed = module.apply(
                given,
                rngs={name: keys[1] for name, keys in splits.items()},
                mutable=mutable,
                method=method,
            )
        writes: dict[Variable, Any] = {}
        for name, (kept, _) in splits.items():
            if name in drawn:
                writes[streams[name]] = kept
        grown = {}
        for name, values in changed.items():
            if name not in trees:
                self._report_sown(values)
                continue
            tree = _absorbed(values, trees[name], given[name], name, writes)
            if tree is not trees[name]:
                grown[name] = tree
        for name, tree in grown.items():
            require_settable(self, name, tree)
        assign_all(writes)
        for name, tree in grown.items():
            super().__setattr__(name, tree)
        return result

    def _observed(self) -> contextlib.AbstractContextManager[Any]:
        if not interceptors():
            return contextlib.nullcontext()

        def intercept(call: Function, args: Args, kwargs: Kwargs, context: Any) -> object:
            inner, run = context.module, functools.partial(call, *args, **kwargs)
            if context.method_name != "__call__" or inner.scope is None or not inner.path:
                return run()
            path = ".".join(inner.path)
            return intercepted(LayerCall(self, "__call__", type(inner), path, inner), run)

        return nn.intercept_methods(intercept)

    def _report_sown(self, tree: PyTree, path: str = "") -> None:
        """By default, `sow` keeps a tuple with the value of each call."""
        if isinstance(tree, Mapping):
            for key, item in tree.items():
                self._report_sown(item, join(path, key))
        else:
            for value in tree if isinstance(tree, tuple) else (tree,):
                report_sown(self, path, value)

    def _scopes(self) -> dict[int, str]:
        scopes = {}
        for name in self._collections:
            for path, variable in Graph(getattr(self, name)).variables.items():
                scopes[id(variable)] = path.rpartition(".")[0]
        return scopes

    def __repr__(self) -> str:
        return f"LinenModule({type(self.module).__name__}, collections={self._collections})"


@functools.cache
def _forwarder(name: str) -> Function:
    """One function for each name, so that the bound methods compare equal and share traces."""

    def method(self: LinenModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(name, args, kwargs)

    method.__name__ = method.__qualname__ = name
    return method


def _streams(rngs: Any) -> dict[str, RandomState]:
    seeds = {} if rngs is None else rngs if isinstance(rngs, Mapping) else {"params": rngs}
    return {
        name: seed if isinstance(seed, RandomState) else RandomState(seed)
        for name, seed in seeds.items()
    }


def _argument(value: object) -> object:
    return value.split_key() if isinstance(value, RandomState) else unwrap(value)


def _boxed_value(keys: Any, variable: Any) -> PyTree:
    """The value in the box, such as `nn.Partitioned`, that it came in."""
    if not is_variable(variable):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        raise StateError(
            f"The variable {path!r} was replaced by {type(variable).__name__}, which is neither "
            "trained nor saved. Assign to the variable's .value, or assign the whole collection."
        )
    box = getattr(variable, "_linen_box", None)
    if isinstance(box, nn.Partitioned):
        box = box.replace(names=variable.axis_names or (None,) * variable.ndim)
    value = variable._operand()
    return value if box is None else box.replace_boxed(value)


def _unboxed(value: PyTree) -> PyTree:
    if isinstance(value, nn.Partitioned):
        return value.value  # `unbox` would add a sharding constraint
    return value.unbox() if isinstance(value, meta.AxisMetadata) else value


def _absorbed(
    new: PyTree, old: PyTree, given: PyTree, path: str, writes: dict[Variable, Any]
) -> PyTree:
    """The variables for Linen's tree `new`: `old` itself, unless some were added or removed.

    `given` has the values that `old` went in with. Those that differ now are added to `writes`.
    """
    if isinstance(new, Mapping):
        olds, givens = (old, given) if isinstance(old, dict) else ({}, {})
        tree = {
            key: _absorbed(item, olds.get(key), givens.get(key), join(path, key), writes)
            for key, item in new.items()
        }
        is_same = tree.keys() == olds.keys() and all(tree[key] is olds[key] for key in tree)
        return old if is_same and olds is old else tree
    if is_variable(new):
        return new
    if is_variable(old) and not isinstance(new, tuple | list):
        if _unboxed(new) is not _unboxed(given):
            writes[old] = _unboxed(new)
        return old
    value = first_value(_unboxed(new), path)
    names = axis_names(new.names, value.ndim, path) if isinstance(new, nn.Partitioned) else None
    collection = path.partition(".")[0]
    kind = TrainVar if collection in ("params", _OVERWRITTEN) else Variable
    variable: Any = kind(value, axis_names=names, ready_to_trace=True)
    if collection == _OVERWRITTEN:
        variable._overwrite_with_gradient = True
    if isinstance(new, meta.AxisMetadata):
        variable._linen_box = new.replace_boxed(None)
    return variable


def _streams_drawn(counters: dict[Any, Any]) -> Iterator[str]:
    for name, count in counters.items():
        if isinstance(count, dict):
            yield from _streams_drawn(count)
        elif count:
            yield name


def _fields(module: nn.Module) -> list[str]:
    return [f.name for f in dataclasses.fields(module) if f.init and f.name != "parent"]


def _flag_fields(module: nn.Module) -> list[str]:
    return [n for n in _fields(module) if n in _FLAGS and isinstance(getattr(module, n), bool)]


def _in_mode(value: Any, training: bool, done: dict[int, Any]) -> Any:
    """`value` with the flags set in every module in its fields. Shared modules stay shared."""
    if not isinstance(value, nn.Module):
        leaves, tree = jax.tree.flatten(value)
        new = [_in_mode(x, training, done) if isinstance(x, nn.Module) else x for x in leaves]
        is_same = all(a is b for a, b in zip(new, leaves, strict=True))
        return value if is_same else jax.tree.unflatten(tree, new)
    if id(value) not in done:
        fields = {name: _in_mode(getattr(value, name), training, done) for name in _fields(value)}
        fields |= {flag: _FLAGS[flag] == training for flag in _flag_fields(value)}
        changed = {name: new for name, new in fields.items() if new is not getattr(value, name)}
        done[id(value)] = value.clone(**changed) if changed else value
    return done[id(value)]
