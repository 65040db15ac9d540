"""Carrying a function's result, with any modules and variables in it, out of a trace."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from statevar import _jax
from statevar.core import access
from statevar.core.attributes import attributes, set_attributes
from statevar.core.cell import Cell, Layout
from statevar.core.containers import VarDict, VarList
from statevar.core.convert import Placeholder, is_numeric
from statevar.core.stack import VariableStack
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.graph.module import Module, fill_module
from statevar.graph.paths import children, is_transformed

#: Objects that transforms pass by reference.
STATEFUL = (Variable, Module, VarList, VarDict)


def is_stateful(value: Any) -> bool:
    return isinstance(value, STATEFUL)


def is_bound_method(value: Any) -> bool:
    """True of jitted methods too, which are of a type of their own."""
    is_partial = isinstance(value, functools.partial)
    return isinstance(value, types.MethodType) or (is_partial and hasattr(value, "__self__"))


def birth(obj: Any) -> Any:
    """What records when, and under which trace, a stateful object was made."""
    return obj._cell if isinstance(obj, Variable) else obj._life


class _Build:
    """One run of a blueprint."""

    def __init__(self, arrays: Sequence[Any], axes: Sequence[int | None] | None) -> None:
        self.arrays, self.axes = arrays, axes
        self.made: dict[int, Any] = {}


Step = Callable[[_Build], Any]


class Blueprint:
    """How to make a result again from its arrays, as often as needed.

    Modules and variables that were made inside are made anew. Older ones stay themselves, and are
    held weakly so that a cached trace does not keep them alive.
    """

    def __init__(
        self, tree: Any, steps: list[Step] | None, owners: list[int], loose: dict[int, str]
    ) -> None:
        self.tree = tree
        #: The arrays that no path leads to, so that nothing would slice them again, by place.
        #: Each has a text that says what it is and the remedy.
        self.loose = loose
        self._steps = steps
        #: For each array, the leaf of `tree` that it is, or is part of.
        self.owners = owners

    @property
    def is_plain(self) -> bool:
        return self._steps is None

    def build(self, arrays: Sequence[Any], axes: Sequence[int | None] | None = None) -> Any:
        """`axes` says where each array has gained a stacking axis."""
        if self._steps is None:
            return self.tree.unflatten(arrays)
        build = _Build(arrays, axes)
        return self.tree.unflatten([step(build) for step in self._steps])


def take_apart(result: Any, since: int) -> tuple[list[Any], Blueprint, list[Any]]:
    """The arrays of `result`, its blueprint, and the objects in it made before serial `since`."""
    leaves, tree = jax.tree.flatten(result, is_leaf=is_stateful)
    if all(map(is_numeric, leaves)):
        return leaves, Blueprint(tree, None, list(range(len(leaves))), {}), []
    planner = _Planner(since)
    steps: list[Step] = []
    owners: list[int] = []
    for i, leaf in enumerate(leaves):
        if not is_stateful(leaf) and not is_numeric(leaf):
            raise TypeError(
                f"A transformed function returned {type(leaf).__name__} ({leaf!r:.60}). It can "
                "return arrays, variables, modules, and containers or pytrees of them."
            )
        steps.append(planner.plan(leaf) if is_stateful(leaf) else planner.array(leaf))
        owners += [i] * (len(planner.arrays) - len(owners))
    planner.follow_paths([leaf for leaf in leaves if is_stateful(leaf)])
    return planner.arrays, Blueprint(tree, steps, owners, planner.loose), planner.outer


class _Planner:
    """Its steps must close over no tracer and no planned object, since they are cached."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.arrays: list[Any] = []
        self.outer: list[Any] = []
        self.loose: dict[int, str] = {}
        self._places: dict[int, int] = {}
        self._attribute = ""
        self.seen: dict[int, tuple[Any, Step]] = {}

    def array(self, value: Any) -> Step:
        at = len(self.arrays)
        self.arrays.append(value)
        return lambda build: build.arrays[at]

    def _is_outer(self, obj: Any) -> bool:
        return (
            is_stateful(obj) and birth(obj).born < self.since and not isinstance(obj, VariableView)
        )

    def follow_paths(self, pending: list[Any]) -> None:
        """A variable counts as loose until a path from one of these is found to it."""
        seen = set()
        while pending:
            node = pending.pop()
            if id(node) not in seen and not self._is_outer(node):
                seen.add(id(node))
                self.loose.pop(self._places.get(id(node), -1), None)
                pending += children(node).values()

    def plan(self, obj: Any) -> Step:
        if isinstance(obj, _jax.Tracer):
            self.loose[len(self.arrays)] = (
                f"its attribute {self._attribute} is a plain array that may differ by lane or "
                "step. Hold it in an sv.Parameter, or make a constant with NumPy."
            )
            return self.array(obj)
        if id(obj) in self.seen:
            return self.seen[id(obj)][1]
        if self._is_outer(obj):
            self.outer.append(obj)
            ref = weakref.ref(obj)
            return lambda build: ref()
        if isinstance(obj, VariableStack):
            items = self.plan(list(obj.items()) if obj._has_own_keys else list(obj.values()))
            keyed = obj._has_own_keys
            return lambda b: VariableStack(items(b) if keyed else {id(v): v for v in items(b)})
        if is_stateful(obj) or type(obj) in (list, dict):
            return self._mutable(obj)
        if isinstance(obj, types.FunctionType) and self._refers_inside(obj, set()):
            return self._function(obj)
        return self._other(obj)

    def _refers_inside(self, obj: Any, seen: set[int]) -> bool:
        """Whether `obj` leads straight to something that exists only in this trace."""
        if is_stateful(obj) or isinstance(obj, _jax.Tracer):
            return not is_stateful(obj) or birth(obj).born > self.since
        if id(obj) in seen:
            return False
        seen.add(id(obj))
        if is_bound_method(obj):
            return self._refers_inside(obj.__self__, seen)
        if isinstance(obj, types.FunctionType):
            obj = (_closure(obj), obj.__defaults__, obj.__kwdefaults__)
        items = obj.values() if type(obj) is dict else obj if type(obj) in (list, tuple) else ()
        return any(self._refers_inside(item, seen) for item in items)

    def _function(self, function: Any) -> Step:
        """A closure over the module that is being returned must follow its copy."""
        key, code, scope = id(function), function.__code__, function.__globals__
        parts: list[Step] = []

        def step(build: _Build) -> Any:
            if key not in build.made:
                cells = tuple(types.CellType() for _ in code.co_freevars)
                made = build.made[key] = types.FunctionType(code, scope, closure=cells)
                closure, made.__defaults__, made.__kwdefaults__ = parts[0](build)
                for i, value in closure.items():
                    cells[i].cell_contents = value
            return build.made[key]

        self.seen[key] = function, step
        parts.append(
            self.plan((_closure(function), function.__defaults__, function.__kwdefaults__))
        )
        return step

    def _mutable(self, obj: Any) -> Step:
        """An object that is made blank and then filled, so that sharing and cycles survive."""
        key = id(obj)
        parts: list[Step] = []

        def step(build: _Build) -> Any:
            if key not in build.made:
                make, members, own = parts
                made = build.made[key] = make(build)
                if isinstance(made, list):
                    list.extend(made, members(build))
                elif isinstance(made, dict):
                    dict.update(made, members(build))
                fill = fill_module if isinstance(made, Module) else set_attributes
                fill(made, own(build))
            return build.made[key]

        self.seen[key] = obj, step
        members = obj.items() if isinstance(obj, dict) else obj if isinstance(obj, list) else ()
        parts += [self._blank(obj), self.plan(tuple(members)), self._attributes(obj)]
        return step

    def _attributes(self, obj: Any) -> Step:
        before, steps = self._attribute, {}
        for name, value in attributes(obj).items() if hasattr(obj, "__dict__") else ():
            self._attribute = f"{type(obj).__name__}.{name}"
            steps[name] = self.plan(value)
        self._attribute = before
        return lambda build: {name: step(build) for name, step in steps.items()}

    def _blank(self, obj: Any) -> Step:
        cls: Any = type(obj)
        if isinstance(obj, VariableView):
            over = self.plan((obj.origin, obj.index, obj._made_for))
            return lambda build: cls._over(*over(build))
        if not isinstance(obj, Variable):
            return lambda build: cls.__new__(cls)
        cell: Cell = obj._cell
        value, layout, ready, site = access.read_raw(cell), obj._layout, obj._ready, cell.site
        if isinstance(value, Placeholder) and not is_numeric(value.leaf):
            return lambda build: cls._from_parts(value, layout, ready, site)
        at = self._places[id(obj)] = len(self.arrays)
        self.arrays.append(access.read(cell))
        self.loose[at] = (
            f"no path leads to a {cls.__name__} in {self._attribute}, so it could not be mapped "
            "later. Hold it, or its module, in an attribute, list or dict, or return it too."
        )

        def make(build: _Build) -> Any:
            array, axis = build.arrays[at], build.axes[at] if build.axes else None
            shifted: Layout = layout if axis is None else layout.with_axis(axis % array.ndim)
            return cls._from_parts(array, shifted, ready, site)

        return make

    def _other(self, obj: Any) -> Step:
        make: Any
        arguments: tuple[Any, ...]
        tree: Any
        if type(obj) is tuple:
            steps = [self.plan(item) for item in obj]
            return lambda build: tuple(step(build) for step in steps)
        if is_bound_method(obj):
            make, arguments = _bind, (obj.__func__, obj.__self__)
        elif type(obj) is functools.partial:
            make, arguments = _call, (functools.partial, (obj.func, *obj.args), obj.keywords)
        elif is_transformed(obj):
            transform, fn, options = obj.recipe
            make, arguments = _call, (transform, (fn,), options)
        else:
            leaves, tree = jax.tree.flatten(obj, is_leaf=is_stateful)
            if isinstance(obj, set | collections.deque | bytearray | np.ndarray):
                return lambda build: copy.copy(obj)  # each call's result must have its own
            if jax.tree_util.treedef_is_leaf(tree):
                is_instance = not isinstance(obj, type | types.ModuleType | types.FunctionType)
                if is_instance and self._refers_inside(getattr(obj, "__dict__", None), set()):
                    return self._mutable(obj)
                return lambda build: obj
            make, arguments = tree.unflatten, (tuple(leaves),)
        planned = self.plan(arguments)
        return lambda build: make(*planned(build))


def _closure(function: Any) -> dict[int, Any]:
    """What a function closes over, by position. A name that is not bound yet is left out."""
    found = {}
    for i, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[i] = cell.cell_contents
    return found


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _bind(function: Any, instance: Any) -> Any:
    return function.__get__(instance)
