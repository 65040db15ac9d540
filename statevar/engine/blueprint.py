"""Carrying a function's result, with any modules and variables in it, out of a trace.

Only arrays can leave a trace. So a result is taken apart into its arrays and a blueprint: a list
of steps that make the same objects again around other arrays. Objects that can be part of a cycle
are made blank by one step and filled by a later one.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from statevar import _jax
from statevar._util.attributes import attributes, set_attributes
from statevar._util.settings_key import is_bound_method
from statevar._util.trees import PyTree, Structure, flatten, is_stateful
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.cells.convert import Placeholder, is_numeric
from statevar.cells.placing import sent_home
from statevar.cells.watch import note_read
from statevar.engine import nnx_graphs
from statevar.engine.additions import Additions, Change
from statevar.engine.nnx_graphs import Copies, NnxStructure
from statevar.graph.callables import Function, HasRecipe, closure_of, held_by
from statevar.state.module import Module, fill_module
from statevar.state.stack import VariableStack
from statevar.state.variable import Variable
from statevar.state.view import VariableView, root_of
from statevar.state.walk import contents, walk

#: The position of a step's result in the list of all that has been made so far.
Place: TypeAlias = int
#: The places of what `build` is given, which come before the result of any step.
_ARRAYS, _AXES = 0, 1

_FOR_A_PLAIN_ARRAY = "Hold it in an sv.Parameter, or make a constant with NumPy."

#: Yields each object that it needs, is sent that object's place, and returns its own. Generators
#: stand in for recursion, which 500 layers that link to each other would exhaust.
Planning: TypeAlias = Generator[Any, Place, Place]


class _Step(NamedTuple):
    make: Function
    arguments: tuple[Place, ...]


@dataclasses.dataclass(eq=False)
class Blueprint:
    """How to make a result again from its arrays, as often as needed.

    Modules and variables that were made inside are made anew. Older ones stay themselves, and are
    held weakly so that a cached trace does not keep them alive.

    Attributes:
        structure: That of the result, in which a module or variable is one leaf.
        leaf_of: For each array, the number of the leaf that it is, or is part of. Those of what
            the function changed come last, and have numbers beyond the result's.
        loose: The arrays that no path leads to, so that nothing would slice them again, by their
            number. Each has a text that says what it is and the remedy.
        steps: What to do in turn. With none, the leaves are the arrays.
        leaves: The place of each leaf.
        changes: The place of what the function added to older modules, if it added anything.
        grows: A weak reference to the first of those.
    """

    structure: Structure | NnxStructure
    leaf_of: list[int]
    loose: dict[int, str] = dataclasses.field(default_factory=dict)
    steps: list[_Step] = dataclasses.field(default_factory=list)
    leaves: list[Place] = dataclasses.field(default_factory=list)
    changes: Place | None = None
    grows: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        self.tree = self.structure.tree
        self.unflatten = self.structure.builder()

    def changed_model(self, originals: Sequence[object]) -> object:
        """What a call leaves so changed that the next needs another trace, or None."""
        structure = self.structure
        if originals and isinstance(structure, NnxStructure) and structure.changes_attributes:
            # It is to be held weakly, which an NNX variable cannot be.
            return next((x for x in originals if type(x).__weakrefoffset__), type(originals[0]))
        return self.grows()

    def build(
        self,
        arrays: Sequence[object],
        axes: Sequence[int | None] | None = None,
        *,
        originals: Sequence[object] = (),
        adds: bool = True,
    ) -> PyTree:
        """Make the result, and do again what the function did to older objects.

        Args:
            arrays: What came out of the trace.
            axes: Where each array has gained a stacking axis.
            originals: The unwrapped NNX objects of which the function got copies.
            adds: Whether to put the variables that the function added on their modules.
        """
        leaves = arrays
        if self.steps:
            made: list[Any] = run_steps(self.steps, arrays, axes)
            leaves = [made[place] for place in self.leaves]
            if adds and self.changes is not None:
                for change in made[self.changes]:
                    change.make()
        if originals and isinstance(self.structure, NnxStructure):
            return self.structure.unflatten(leaves, originals)
        return self.unflatten(leaves)


def run_steps(steps: Iterable[_Step], arrays: object, axes: object) -> list[object]:
    """What is at each place."""
    made = [arrays, axes]
    for make, arguments in steps:
        made.append(make(*[made[place] for place in arguments]))
    return made


class TakenApart(NamedTuple):
    arrays: list[jax.Array]
    blueprint: Blueprint
    #: The older objects in the result. Whoever builds it later must keep them alive until then.
    outer: list[object]


def take_apart(
    result: PyTree, since: int, copies: Copies | None = None, additions: Additions | None = None
) -> TakenApart:
    """Take apart the result of a function, and whatever else is to be kept of its call.

    Args:
        result: What it returned.
        since: The serial at which it started. What is older was not made by it.
        copies: What it got in place of unwrapped NNX objects.
        additions: What it put on older modules.
    """
    leaves, structure, _ = nnx_graphs.flatten(result, copies)
    additions = additions or Additions()
    if all(map(is_numeric, leaves)) and not additions.changes:
        return TakenApart(leaves, Blueprint(structure, list(range(len(leaves)))), [])
    planner = Planner(since)
    for obj, older in additions.stand_ins:
        planner.let_stand_in(obj, older)
    blueprint = Blueprint(structure, [], planner.loose, planner.steps)
    for number, leaf in enumerate(leaves):
        if not is_stateful(leaf) and not is_numeric(leaf):
            raise TypeError(
                f"A transformed function returned {type(leaf).__name__} ({leaf!r:.60}). It can "
                "return arrays, variables, modules, and containers or pytrees of them."
            )
        blueprint.leaves.append(planner.plan(leaf) if is_stateful(leaf) else planner.array(leaf))
        blueprint.leaf_of += [number] * (len(planner.arrays) - len(blueprint.leaf_of))
    if additions.changes:
        blueprint.changes = planner.plan(additions.changes)
        blueprint.grows = weakref.ref(additions.changes[0].owner)
        blueprint.leaf_of += [len(leaves)] * (len(planner.arrays) - len(blueprint.leaf_of))
    planner.follow_paths([leaf for leaf in leaves if is_stateful(leaf)])
    return TakenApart(planner.arrays, blueprint, planner.outer)


class Planner:
    """Writes the steps. They are cached, so must hold no tracer and no object that is planned."""

    def __init__(self, since: int) -> None:
        self._since = since
        self.steps: list[_Step] = []
        self.arrays: list[jax.Array] = []
        self.outer: list[object] = []
        self.loose: dict[int, str] = {}
        #: By id, each object whose identity matters, which keeps the id taken, and its place.
        self._planned: dict[int, tuple[object, Place]] = {}
        #: By the id of a variable, the numbers of its arrays.
        self._arrays_of: dict[int, list[int]] = collections.defaultdict(list)
        #: For messages: the attribute that is being planned, and what to do if it is traced.
        self._attribute, self._advice = "", _FOR_A_PLAIN_ARRAY

    def plan(self, root: object) -> Place:
        stack = [self._any(root)]
        place: Any = None
        while stack:
            try:
                needed = stack[-1].send(place)
            except StopIteration as finished:
                stack.pop()
                place = finished.value
            else:
                stack.append(self._any(needed))
                place = None
        return place

    def let_stand_in(self, obj: object, older: object) -> None:
        """Have `older` wherever the result has `obj`."""
        place = self.plan(older) if is_stateful(older) else self._step(lambda: older)
        self._planned[id(obj)] = obj, place

    def array(self, value: jax.Array) -> Place:
        number = len(self.arrays)
        self.arrays.append(value)
        return self._step(lambda arrays: arrays[number], _ARRAYS)

    def follow_paths(self, roots: list[object]) -> None:
        """A variable counts as loose until a path from one of these is found to it."""
        for node, _, _ in walk(roots, enters=lambda node: not self._is_outer(node)):
            for number in self._arrays_of.get(id(node), ()):
                self.loose.pop(number, None)

    def _step(self, make: Function, *arguments: Place) -> Place:
        self.steps.append(_Step(make, arguments))
        return _AXES + len(self.steps)

    def _is_outer(self, obj: Any) -> bool:
        # A view's birth is that of its origin, so it says nothing about the view.
        has_birth = is_stateful(obj) and not isinstance(obj, VariableView)
        return has_birth and obj._watch_state.born < self._since

    def _any(self, obj: Any) -> Planning:
        if isinstance(obj, _jax.Tracer):
            self.loose[len(self.arrays)] = (
                f"its attribute {self._attribute} holds a plain array that may differ by example "
                f"or step. {self._advice}"
            )
            return self.array(obj)
        if id(obj) in self._planned:
            return self._planned[id(obj)][1]
        if self._is_outer(obj):
            self.outer.append(obj)
            return self._step(weakref.ref(obj))
        if isinstance(obj, VariableStack):
            if obj._has_own_keys:
                return (
                    yield from self._call(_stack_by_key, tuple(obj.items()), obj._keys_in_own_terms)
                )
            return (yield from self._call(_stack_by_id, tuple(obj.values())))
        if is_stateful(obj) or type(obj) in (list, dict):
            return (yield from self._mutable(obj))
        if isinstance(obj, types.FunctionType) and self._refers_inside(held_by(obj)):
            return (yield from self._function(obj))
        return (yield from self._other(obj))

    def _call(self, make: Function, *arguments: object) -> Planning:
        """Plan `make(*arguments)`, with what will stand for each argument."""
        places = []
        for argument in arguments:
            places.append((yield argument))
        return self._step(make, *places)

    def _refers_inside(self, held: Iterable[object]) -> bool:
        """Whether any of these leads straight to something that exists only in this trace."""
        pending: list[Any] = list(held)
        seen: dict[int, object] = {}
        while pending:
            obj = pending.pop()
            if isinstance(obj, _jax.Tracer):
                return True
            if is_stateful(obj):
                if not self._is_outer(root_of(obj) if isinstance(obj, Variable) else obj):
                    return True
            elif id(obj) not in seen:
                seen[id(obj)] = obj
                is_plain = type(obj) in (list, dict) or isinstance(obj, tuple)
                pending += [item for _, item in contents(obj)] if is_plain else held_by(obj)
        return False

    def _function(self, function: types.FunctionType) -> Planning:
        """A closure over the module that is being returned must follow its copy."""
        place = self._step(
            functools.partial(_blank_function, function.__code__, function.__globals__)
        )
        self._planned[id(function)] = function, place
        parts = closure_of(function), function.__defaults__, function.__kwdefaults__
        yield from self._call(_fill_function, function, *parts)
        return place

    def _mutable(self, obj: Any) -> Planning:
        """An object that is made blank and then filled, so that sharing and cycles survive."""
        cls: Any = type(obj)
        if isinstance(obj, VariableView):
            place = yield from self._call(cls._over, obj.origin, obj.index, obj._made_for)
            if id(obj) in self._planned:  # its origin holds it
                return self._planned[id(obj)][1]
        elif isinstance(obj, Variable):
            place = yield from self._blank_variable(obj)
        else:
            place = self._step(lambda: cls.__new__(cls))
        self._planned[id(obj)] = obj, place
        if isinstance(obj, dict):
            yield from self._call(dict.update, obj, tuple(obj.items()))
        elif isinstance(obj, list):
            yield from self._call(list.extend, obj, tuple(obj))

        if isinstance(obj, Module):
            self._note_module(obj, place)
        own, enclosing, places = attributes(obj), (self._attribute, self._advice), []
        for name, value in own.items():
            self._attribute = f"{cls.__name__}.{name}"
            self._advice = getattr(cls, "_advice_for_traced_settings", _FOR_A_PLAIN_ARRAY)
            places.append((yield value))
        self._attribute, self._advice = enclosing
        if own:
            self._step(functools.partial(_fill_attributes, tuple(own)), place, *places)
        return place

    def _note_module(self, module: Module, place: Place) -> None:
        """If it is a copy by `map_values`, the result depends on all that the original holds."""
        note_read(module, "__dict__")

    def _blank_variable(self, variable: Variable) -> Planning:
        cls, site = type(variable), variable._watch_state.site
        layouts, ready = variable._layouts, variable._ready
        #: For each cell, the number of its array, or the placeholder that it has for one.
        sources = [self._source(variable, cell) for cell in variable._cells]
        bare_form, name = variable._form.unconstrained, f"the {cls.__name__} (made at {site})"
        transform_place = yield variable._form.transform

        def make(arrays: Sequence[Any], axes: Sequence[int | None] | None, transform: Any) -> Any:
            values, shifted, stacking_axis = [], [], None
            for source, layout in zip(sources, layouts, strict=True):
                is_array = isinstance(source, int)
                values.append(arrays[source] if is_array else source)
                if axes and is_array and (axis := axes[source]) is not None:
                    stacking_axis = axis
                    layout = layout.with_axis(axis % values[-1].ndim)
                if isinstance(values[-1], jax.ShapeDtypeStruct) and layout.sharding is not None:
                    values[-1] = values[-1].update(sharding=layout.sharding)
                shifted.append(layout)
            form = bare_form.with_transform(transform)
            if stacking_axis is not None:
                form = form.for_stack([*map(jax.typeof, values)], stacking_axis, name)
            return cls._from_arrays(form, values, shifted, ready, site)

        return self._step(make, _ARRAYS, _AXES, transform_place)

    def _source(self, variable: Variable, cell: Cell) -> Any:
        value = access.read_held(cell)
        if isinstance(value, Placeholder) and not is_numeric(value.leaf):
            return value
        number = len(self.arrays)
        self._arrays_of[id(variable)].append(number)
        self.arrays.append(sent_home(access.read_stored(cell), cell.layout.sharding))
        self.loose[number] = (
            f"no path leads to a {type(variable).__name__} in {self._attribute}, so it could not "
            "be mapped later. Hold it, or its module, in an attribute, list or dict, or return it "
            "too."
        )
        return number

    def _other(self, obj: Any) -> Planning:
        if type(obj) is tuple:
            return (yield from self._call(lambda *items: items, *obj))
        if type(obj) is Change:
            return (yield from self._call(Change, *obj))
        if is_bound_method(obj):
            return (yield from self._call(_bind, obj.__func__, obj.__self__))
        if type(obj) is functools.partial:
            arguments = (obj.func, *obj.args)
            return (yield from self._call(_apply, functools.partial, arguments, obj.keywords))
        if isinstance(obj, HasRecipe):
            transform, fn, options = obj.recipe
            return (yield from self._call(_apply, transform, (fn,), options))
        if isinstance(obj, set | collections.deque | bytearray | np.ndarray):
            return self._step(lambda: copy.copy(obj))  # each call's result must have its own
        leaves, structure = flatten(obj)
        if not jax.tree_util.treedef_is_leaf(structure.tree):
            return (yield from self._call(structure.builder(), tuple(leaves)))
        is_instance = not isinstance(obj, type | types.ModuleType) and not inspect.isroutine(obj)
        if is_instance and self._refers_inside(attributes(obj).values()):
            return (yield from self._mutable(obj))
        return self._step(lambda: obj)


def _stack_by_key(members: Iterable[Any], keys_in_own_terms: frozenset[Any]) -> VariableStack:
    stack = VariableStack(members)
    stack._keys_in_own_terms = keys_in_own_terms
    return stack


def _stack_by_id(members: Iterable[Variable]) -> VariableStack:
    return VariableStack({id(member): member for member in members})


def _fill_attributes(names: tuple[str, ...], obj: object, *values: object) -> None:
    own = dict(zip(names, values, strict=True))
    if isinstance(obj, Module):
        fill_module(obj, own)
        obj._after_copying()
    else:
        set_attributes(obj, own)


def _blank_function(code: types.CodeType, scope: dict[str, object]) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, scope, closure=cells)


def _fill_function(
    function: types.FunctionType,
    closure: dict[str, object],
    defaults: tuple[object, ...] | None,
    keyword_defaults: dict[str, object] | None,
) -> None:
    function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]


def _apply(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return function(*args, **kwargs)


def _bind(function: Any, instance: object) -> object:
    return function.__get__(instance)
