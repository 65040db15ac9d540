"""Modules that mirror NNX objects, attribute for attribute.

A mirror keeps no NNX object. Each call makes them afresh from the mirror, runs Flax's own method,
and copies back what that changed. So a layer's settings are watched like any module's attributes.
"""

from __future__ import annotations

import collections
import functools
import inspect
import types
from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from flax import nnx

from statevar._compat import reduction
from statevar._util import trees
from statevar._util.attributes import MISSING, attribute, attributes
from statevar._util.settings_key import is_same_setting
from statevar.cells import access
from statevar.cells.watch import setting_mode
from statevar.errors import StateError
from statevar.graph.callables import Function
from statevar.graph.paths import Graph, join
from statevar.interop.flax_base import FlaxWrapper, hint_for
from statevar.interop.nested import (
    holds_any,
    is_plain,
    leaves_of,
    lent,
    map_leaves,
    rebuilt,
)
from statevar.interop.nnx_nodes import (
    NODES,
    data_names,
    fields_of,
    is_node,
    is_our_stream,
    reachable,
    with_rngs,
)
from statevar.interop.nnx_observed import OBSERVED_AS, Observed, is_sown, observed_class
from statevar.interop.nnx_variables import (
    description,
    exported,
    has_changed,
    imported,
    is_array,
    raw_value,
    stored_types,
)
from statevar.models.interception import interceptors
from statevar.state.module import Module, fill_module, require_settable
from statevar.state.scopes import current_scopes
from statevar.state.stored import assign_all
from statevar.state.variable import Variable
from statevar.state.view import VariableView
from statevar.state.walk import contents

#: What NNX's `eval()` sets to True, and its `train()` to False.
_EVAL_FLAGS = ("deterministic", "use_running_average")
_SPECIAL_METHODS = "call contains delitem getitem iter len reversed setitem"
_FORWARDED = {f"__{name}__" for name in _SPECIAL_METHODS.split()}
_STATE = (nnx.Module, nnx.Variable, nnx.Rngs, nnx.RngStream)


class StandIn(nnx.Module):
    """What `to_nnx` makes of a module that is no mirror."""

    def _as_module(self) -> Any:
        raise NotImplementedError

    def _state(self) -> list[Any]:
        """What stands for each variable of `_as_module()`, in their order."""
        raise NotImplementedError


class Mirror(FlaxWrapper):
    """An NNX object as a module. Each NNX class has a subclass with its name and its methods."""

    nnx_type: ClassVar[Any]
    #: The attributes that the NNX object has, and those of them that NNX treats as data.
    _nnx_names: frozenset[str]
    _nnx_data: frozenset[str]
    #: Whether a module above has its own `train` or `eval`, which then decides this one's flags.
    _nnx_is_led = False

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property) or name.startswith("_nnx_"):
            return super().__setattr__(name, value)
        if name == "training":
            with setting_mode():
                self._set_mode(value)
        elif any(map(is_node, leaves_of(value))):
            value = Bridge().to_statevar(value, name)
        super().__setattr__(name, value)
        if name != "training" and name not in self._nnx_names:
            self._nnx_names |= {name}

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._nnx_names -= {name}

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("__", "_nnx_")):
            if hasattr(self.nnx_type, name):
                if _forward(type(self), name):  # it was added to the class later
                    return getattr(self, name)
                return getattr(self.nnx_type, name)
            if hasattr(self.nnx_type, "__getattr__"):
                return run(self, lambda node: getattr(node, name))
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {name!r}.{hint_for(name)}"
        )

    def _set_mode(self, training: bool) -> None:
        if self._nnx_is_led:
            return
        if _has_own_modes(self.nnx_type):
            run(self, lambda node: node.train() if training else node.eval())
            return
        for flag in _EVAL_FLAGS:
            if flag in self._nnx_names or hasattr(self.nnx_type, flag):
                setattr(self, flag, not training)

    def train(self, mode: bool = True, **attributes: Any) -> Self:
        """Set `training` and Flax's own flags, and any other `attributes` that layers have."""
        super().train(mode)
        with setting_mode():
            if self._nnx_is_led and issubclass(self.nnx_type, nnx.Module):
                run(self, lambda node: node.train() if mode else node.eval())
            if attributes:
                self.set_attributes(**attributes, raise_if_not_found=False)
        return self

    def eval(self, **attributes: Any) -> Self:
        """The same as `train(False)`."""
        return self.train(False, **attributes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *reduction("nnx mirror", self.nnx_type), self.__getstate__()


def _blank(nnx_type: type) -> Any:
    """Version 1 pickles name this function, so it stays here as it is."""
    cls = _mirror_class(nnx_type)
    for name in _FORWARDED:  # Python finds these without `__getattr__`, if they were added later
        _forward(cls, name)
    return cls.__new__(cls)


def _has_own_modes(cls: Any) -> bool:
    is_module = issubclass(cls, nnx.Module)
    return is_module and (cls.train is not nnx.Module.train or cls.eval is not nnx.Module.eval)


@functools.cache
def _mirror_class(nnx_type: type) -> Any:
    members = {"nnx_type": nnx_type, "__doc__": nnx_type.__doc__}
    cls = type(Mirror)(nnx_type.__name__, (Mirror,), members)  # type: ignore[misc]
    for name in dir(nnx_type):
        _forward(cls, name)
    return cls


def _forward(cls: Any, name: str) -> bool:
    """Give a mirror's class the method or property of its NNX class. False if it is neither."""
    is_special = name.startswith(("__", "_pytree", "_graph_node", "_object__", "_abc"))
    if name in vars(cls) or (name not in _FORWARDED and (is_special or name in vars(Module))):
        return False
    member = inspect.getattr_static(cls.nnx_type, name, None)
    if isinstance(member, property | functools.cached_property):
        setattr(cls, name, _forwarded_property(name, member))
    elif name not in ("insert", "__delitem__") and _is_accessor(name, member):
        setattr(cls, name, member)
    elif hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod):
        setattr(cls, name, _forwarded_method(name, member))
    return name in vars(cls)


def _is_accessor(name: str, member: Any) -> bool:
    """Such a method only gets or sets attributes, so it runs on a mirror, even an abstract one."""
    is_own = member is vars(nnx.List).get(name) or member is nnx.Dict.__getitem__
    return is_own and inspect.isfunction(member)


def _forwarded_method(name: str, original: Any) -> Any:
    @functools.wraps(original, updated=())
    def method(self: Mirror, /, *args: Any, **kwargs: Any) -> Any:
        with with_rngs(getattr(self.nnx_type, name), args, kwargs) as given:
            return run(self, lambda node, a, k: getattr(node, name)(*a, **k), *given)

    method.__name__ = name  # a bound method is copied and pickled by this name
    return method


def _forwarded_property(name: str, original: Any) -> property:
    def get(self: Mirror) -> Any:
        return run(self, lambda node: getattr(node, name))

    def put(self: Mirror, value: Any) -> None:
        run(self, lambda node, value: setattr(node, name, value), value)

    return property(get, put, doc=original.__doc__)


def run(mirror: Mirror, function: Function, *args: Any) -> Any:
    """`function(node, *args)` on the NNX object that `mirror` stands for."""
    bridge = Bridge(caller=mirror)
    node = bridge.to_nnx(mirror)
    with lent(args, bridge.argument, bridge.result) as given:
        result = function(node, *given)
        is_iterator = isinstance(result, Iterator)
        result = list(result) if is_iterator else result
        bridge.copy_back(result)
    result = map_leaves(bridge.result, result)
    return iter(result) if is_iterator else result


class _Layer(NamedTuple):
    """An NNX object that was made for a call."""

    mirror: Mirror
    node: Any
    #: Its attributes before the call, with containers copied.
    before: dict[str, Any]


class _Lent(NamedTuple):
    """An NNX variable, or a bare array, that was made for a call, and how it was before that."""

    variable: Variable
    node: Any
    value: jax.Array
    #: The arrays from which `value` was computed.
    stored: list[jax.Array]
    description: object


class _Change(NamedTuple):
    mirror: Mirror
    name: str
    #: The attribute's new value, or `MISSING` if it was deleted.
    value: object


class Bridge:
    """Converts in both directions, and remembers what stands for what, so that ties survive."""

    def __init__(self, caller: Mirror | None = None) -> None:
        self._caller = caller
        #: By the id of a mirror or variable, its NNX object.
        self._nodes: dict[int, Any] = {}
        #: By the id of an NNX object: the object, which keeps the id taken, and its counterpart.
        self._ours: dict[int, tuple[Any, Any]] = {}
        self._layers: list[_Layer] = []
        self._variables: list[_Lent] = []
        #: In how many places each mirror or variable was met.
        self._uses: collections.Counter[int] = collections.Counter()
        #: The ids of the NNX objects that are still held after the call.
        self._in_use: set[int] = set()
        self._writes: dict[Variable, Any] = {}

    def argument(self, value: Any) -> object:
        """What Flax's method gets for `value`. It can use our own variables only as arrays."""
        if is_our_stream(value):
            return value.split_key()
        is_foreign = isinstance(value, Variable) and not hasattr(value, "nnx_type")
        return value.value if is_foreign else self._leaf_to_nnx(value)

    def result(self, value: Any) -> Any:
        """The NNX objects of a call must not outlive it: what is done to them would be lost."""
        if isinstance(value, ItemsView | ValuesView):
            return map_leaves(self.result, list(value))
        if not is_node(value):
            if isinstance(value, nnx.State) or not holds_any(value, _STATE):
                return value
            if jax.tree_util.is_tree_node(type(value)):
                return trees.map_leaves(self.result, value, lambda node: isinstance(node, NODES))
        return self.to_statevar(value, f"the result of {type(self._caller).__name__}'s method")

    def to_nnx(self, value: Any) -> Any:
        return map_leaves(self._leaf_to_nnx, value)

    def _leaf_to_nnx(self, value: Any) -> Any:
        if isinstance(value, types.MethodType) and isinstance(value.__self__, Mirror):
            return getattr(self.to_nnx(value.__self__), value.__name__)
        if not isinstance(value, Mirror | Variable):
            return value
        self._uses[id(value)] += 1
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if isinstance(value, Mirror):
            return self._make_node(value)
        node = self._nodes[id(value)] = exported(value, value._operand())
        if isinstance(node, nnx.Variable):  # equal arrays may be one object without being tied
            self._ours[id(node)] = node, value
        stored = [access.read_stored(part) for part in value._cells]
        self._variables.append(_Lent(value, node, raw_value(node), stored, description(node)))
        return node

    def _make_node(self, mirror: Mirror) -> Any:
        cls = mirror.nnx_type
        is_observed = self._caller is not None and issubclass(cls, nnx.Module) and interceptors()
        node = self._nodes[id(mirror)] = object.__new__(observed_class(cls) if is_observed else cls)
        self._ours[id(node)] = node, mirror
        if (scopes := current_scopes()) is not None:
            scopes.note_stand_in(node, mirror)
        vars(node).update(vars(nnx.Module()))  # NNX's bookkeeping, as no constructor runs
        if is_observed:
            vars(node)[OBSERVED_AS] = Observed(mirror, is_inner=mirror is not self._caller)
        names, data = mirror._nnx_names, mirror._nnx_data
        for name in (name for name in attributes(mirror) if name in names):
            value = self.to_nnx(getattr(mirror, name))
            if name in data or any(map(nnx.is_data, leaves_of(value))):
                nnx.Pytree.__setattr__(node, name, nnx.data(None))  # only to mark it as data
            vars(node)[name] = value
        self._layers.append(_Layer(mirror, node, map_leaves(lambda leaf: leaf, fields_of(node))))
        return node

    def copy_back(self, result: Any) -> None:
        """Give the mirrors what Flax changed in the NNX objects, and nothing else."""
        self._in_use = reachable([result, *(node for _, node, _ in self._layers)])
        for variable, node, value, stored, described in self._variables:
            if description(node) != described:
                raise StateError(
                    f"A Flax method changed the metadata of {variable._subject}, which cannot be "
                    "carried over. Set it before calling sv.from_nnx."
                )
            if not isinstance(variable, VariableView) and any(
                map(has_changed, variable._cells, stored)
            ):
                raise StateError(
                    f"{variable._subject} was changed by an sv.Module or a callback while "
                    f"{type(self._caller).__name__}, whose Flax layers hold it too, was running. "
                    "They would miss the change. Give each side its own, or call both from an "
                    "sv.Module."
                )
            if raw_value(node) is not value:
                self._writes[variable] = raw_value(node)
        changes: list[_Change] = []
        for layer in self._layers:
            changes += self._changes(*layer)
        for mirror, name, new in changes:
            require_settable(mirror, name, new)
        assign_all(self._writes)
        for mirror, name, new in changes:
            if isinstance(attribute(mirror, name), Variable) or new is MISSING:
                delattr(mirror, name)
            if new is not MISSING:
                Module.__setattr__(mirror, name, new)
                mirror._nnx_names |= {name}

    def _changes(self, mirror: Mirror, node: Any, before: dict[str, Any]) -> Iterator[_Change]:
        after = fields_of(node)
        yield from (_Change(mirror, name, MISSING) for name in before if name not in after)
        for name, value in after.items():
            if name not in before and is_sown(value):
                continue  # as in Linen, it is dropped unless something captures it
            if not is_same_setting(value, before.get(name, MISSING)):
                old = attribute(mirror, name) if name in before else MISSING
                new = self.to_statevar(value, f"{type(mirror).__name__}.{name}", old)
                if not is_same_setting(new, old):
                    yield _Change(mirror, name, new)

    def to_statevar(self, value: Any, path: str, old: Any = MISSING) -> Any:
        """`old` is what stood in this place. Its variables take the new values where they fit."""
        if id(value) in self._ours:
            return self._ours[id(value)][1]
        if isinstance(value, nnx.Variable) or is_array(value):
            return self._variable(value, path, old)
        if isinstance(value, StandIn):
            return self._module(value, path)
        if isinstance(value, nnx.Pytree):
            return self._mirror(value, path)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nnx.Pytree):
            return getattr(self.to_statevar(value.__self__, path), value.__name__)
        if is_plain(value):
            olds = dict(contents(old)) if is_plain(old) else {}
            return rebuilt(
                value, lambda k, item: self.to_statevar(item, join(path, str(k)), olds.get(k))
            )
        # State that no path reaches would be neither trained nor saved.
        if holds_any(value, _STATE):
            raise StateError(
                f"Cannot carry over {path!r}: it is a {type(value).__name__} that holds NNX state "
                "out of reach. Use a method in place of a closure, and nnx.List, nnx.Dict or a "
                "module in place of any other container."
            )
        return value

    def _variable(self, source: Any, path: str, old: Any) -> Variable:
        node = self._nodes.get(id(old)) if isinstance(old, Variable) else None
        if node is source:
            return old
        variable = imported(source, path)
        # `self.cache = nnx.Cache(zeros)` is how NNX resets state, and must work under `jit`.
        fits = node is not None and stored_types(variable) == stored_types(old)
        if fits and description(node) == description(source) and self._is_free(old, node):
            self._writes[old], variable = variable.value, old
        if isinstance(source, nnx.Variable):
            self._ours[id(source)] = source, variable
        return variable

    def _is_free(self, variable: Variable, node: Any) -> bool:
        """Whether nothing but the attribute that Flax rebound would see a new value."""
        owners = [ref for ref, _ in variable._watch_state.owners if ref() is not None]
        has_moved = isinstance(node, nnx.Variable) and id(node) in self._in_use
        return self._uses[id(variable)] == 1 and len(owners) <= 1 and not has_moved

    def _module(self, node: StandIn, path: str) -> Module:
        module = node._as_module()
        self._ours[id(node)] = node, module
        found = Graph(module).variables.items()
        for source, (name, variable) in zip(node._state(), found, strict=True):
            if id(source) in self._ours:
                raise StateError(
                    f"Cannot carry over the tie at {join(path, name)!r}, which is inside what "
                    "sv.to_nnx made. Tie the variables after sv.from_nnx."
                )
            if isinstance(source, nnx.Variable):
                self._ours[id(source)] = source, variable
        return module

    def _mirror(self, node: Any, path: str) -> Mirror:
        mirror = _blank(type(node))
        self._ours[id(node)] = node, mirror
        own = {name: self.to_statevar(v, join(path, name)) for name, v in fields_of(node).items()}
        flags = [getattr(node, flag) for flag in _EVAL_FLAGS if flag in own]
        below = [leaf for leaf in leaves_of(own) if isinstance(leaf, Mirror)]
        # Only modules with flags somewhere below them have a mode of their own to pass up.
        modes = [not flag for flag in flags if isinstance(flag, bool | np.bool_)]
        modes += [m.training for m in below if "training" in attributes(m)]
        marks = {"_nnx_names": frozenset(own), "_nnx_data": data_names(node)}
        fill_module(mirror, ({"training": any(modes)} if modes else {}) | own | marks)
        if _has_own_modes(type(node)):
            for module in Graph(mirror).modules.values():
                if module is not mirror and isinstance(module, Mirror):
                    module._nnx_is_led = True
        return mirror
