"""What a trace may have read of functions, classes and other callables."""

from __future__ import annotations

import dataclasses
import functools
import gc
import types
from collections.abc import Iterable
from typing import Any

import jax

from statevar import _jax
from statevar._util.attributes import attributes, class_attribute
from statevar._util.user_code import is_users, users_bases, warn
from statevar.cells.watch_state import HasWatchState
from statevar.graph.callables import HasRecipe, closure_of, held_by
from statevar.guards import closures, places
from statevar.guards.expectations import (
    CONTAINERS,
    is_a,
    is_array,
    is_method,
    is_plain,
    is_proxy,
    is_record,
    is_value,
    items_of,
)
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note
from statevar.guards.operands import ADDING, users_code
from statevar.guards.places import part
from statevar.guards.running import assume, never_raising
from statevar.guards.survey import Found, Survey

#: How far into a library's objects the user's own are looked for.
_DEEPEST_LOOK = 8


class CodeRules:
    """Guards what callables were made from.

    Attributes:
        functions: The user's functions that ran and have been reached, by their id.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey, self._notebook = survey, survey.notebook
        self.functions: dict[int, Found] = {}
        self._looked_through: dict[tuple[int, Extent], object] = {}
        self._replaced: closures.Values = {}
        self._qualified_names = {code.co_qualname for code, _ in self._notebook.ran.values()}

    def follow_callable(self, found: Found, extent: Extent) -> None:
        fn, survey = found.value, self._survey
        assumed = extent & Extent.ASSUMED
        passed = Extent.PASSED | assumed
        if is_method(fn):
            survey.guard(found, part("__func__"), extent=assumed)
            is_followed = users_code(fn.__func__) and not assumed
            survey.guard(found, part("__self__"), extent=Extent.NOTHING if is_followed else passed)
        elif type(fn) is types.BuiltinMethodType:  # as after `look_up = table.get`
            if not is_a(fn.__self__, types.ModuleType) and fn.__name__ not in ADDING:
                survey.guard(found, part("__self__"), extent=extent & Extent.PASSED)
        elif is_a(fn, functools.partial):
            self.look_through(fn.func, passed)
            of_arguments = Extent.ITEMS if users_code(fn.func) and not assumed else passed
            survey.guard(found, part("args"), extent=of_arguments, is_polled=False)
            if fn.keywords:
                survey.guard(found, part("keywords"), extent=of_arguments)
        elif is_a(fn, HasRecipe):
            self.look_through(fn.recipe.fn, passed)
            # The transform searches these at each call, so a list among them may grow.
            for name in fn.recipe.options.keys() & ("wrt", "mapped", "target"):
                step = part(f"_recipe.options[{name!r}]")
                survey.guard(found, step, extent=Extent.PASSED, is_polled=False)
        elif users_code(fn):
            self._follow_function(found, assumed)
        elif not users_bases(type(fn)):
            for held in _inside(fn):
                self.look_through(held, passed)
        self._look_through_rules(fn)

    def _follow_function(self, found: Found, assumed: Extent) -> None:
        function, survey, notebook = found.value, self._survey, self._notebook
        code, scope = function.__code__, function.__globals__
        if assumed or not notebook.is_complete:
            assumed = Extent.ASSUMED | Extent.PASSED
            if id(function) not in notebook.assumed:
                notebook.assumed.add(id(function))
                assume(notebook, code, scope, closure_of(function))
        if not notebook.has_run(function):
            return
        self.functions[id(function)] = found
        survey.guard(found, part("__code__"))  # a notebook's autoreload replaces it
        for note, value in self._closure_reads(function):
            if not is_value(value):
                survey.guard_read(found, notebook.about(code), note)
        if not is_value(function.__defaults__):
            survey.guard(found, part("__defaults__"), extent=Extent.ITEMS | assumed)
        if not all(map(is_value, (function.__kwdefaults__ or {}).values())):
            survey.guard(found, part("__kwdefaults__"), extent=Extent.ITEMS | assumed)

    def _closure_reads(self, function: types.FunctionType) -> list[tuple[Note, object]]:
        notes = self._notebook.about(function.__code__).reads.values()
        closure: dict[Any, object] = closure_of(function)
        return [(note, closure.get(note.key)) for note in notes if note.step.namespace == "closure"]

    def guard_values_in_closures(self) -> None:
        """This comes last, since one function may set a flag before another one reads it."""
        functions = [found.value for found in self.functions.values()]
        codes = [id(function.__code__) for function in functions]
        first_writes: dict[int, int] = {}
        for function in functions:
            # Of two functions with the same code, we cannot tell which one wrote.
            if function.__closure__ and codes.count(id(function.__code__)) == 1:
                facts = self._notebook.about(function.__code__)
                for name, cell in _cells(function).items():
                    if (written := facts.first(Action.WRITTEN, ("closure", name))) is not None:
                        first_writes[id(cell)] = min(
                            written.time, first_writes.get(id(cell), written.time)
                        )
        lost = closures.lost_values(self._notebook, functions)
        for found in self.functions.values():
            facts, cells = self._notebook.about(found.value.__code__), _cells(found.value)
            for note, value in self._closure_reads(found.value):
                if (
                    is_value(value)
                    and first_writes.get(id(cells[note.key]), note.time) >= note.time
                ):
                    self._survey.guard_read(found, facts, self._own_read(found.value, note, lost))

    def _own_read(self, function: types.FunctionType, note: Note, lost: closures.Values) -> Note:
        """The note with this function's value. It may have that of another with the same code."""
        if note.value is UNKNOWN:
            return note
        value = lost.get((id(function.__code__), note.key), UNKNOWN)
        value = self._replaced.get((id(function), note.key), value)
        value = self._notebook.closures.get(function, {}).get(note.key, value)
        return dataclasses.replace(note, value=value)

    def reach_hidden_closures(self) -> None:
        """Those that ran, but that only a library holds. To find them, all objects are searched."""
        ran = [code for code, _ in self._notebook.ran.values()]
        reached = [found.value for found in self.functions.values()]
        lost = closures.lost_values(self._notebook, reached)
        # This comes first, since the search also finds closures that have a lost value by chance.
        self._replaced = closures.replaced_values(self._notebook, reached, lost)
        accounted_for = {id(function.__code__) for function in reached}
        accounted_for -= {code_id for code_id, _ in lost}
        unreached = set(self._notebook.closures).difference(reached)
        accounted_for -= {id(function.__code__) for function in unreached}
        accounted_for |= closures.defined_in_trace(self._notebook)
        missing = [
            code for code in ran if id(code) not in accounted_for and self._reads_closure(code)
        ]
        holders = gc.get_referrers(*missing) if missing else ()
        functions = [holder for holder in holders if type(holder) is types.FunctionType]
        for function in functions:
            self.look_through(function)
        for code in missing:
            is_found = any(function.__code__ is code for function in functions)
            if not is_found and gc.get_freeze_count():  # the search skips what is frozen
                warn(
                    f"A change to what {code.co_qualname} closes over will not be seen: only a "
                    "library holds it, and gc.freeze() has hidden it. Call gc.unfreeze() before "
                    "this call."
                )

    def _reads_closure(self, code: types.CodeType) -> bool:
        facts = self._notebook.about(code)
        names = set(code.co_freevars) - {"__class__"}
        return any(facts.first(Action.READ, ("closure", name)) for name in names)

    def look_through(self, start: object, extent: Extent = Extent.PASSED) -> None:
        """Reach the user's objects in one that cannot change, or whose changes are a library's."""
        pending: list[tuple[Any, int]] = [(start, 0)]
        while pending:
            obj, depth = pending.pop()
            if is_value(obj) or (id(obj), extent) in self._looked_through:
                continue
            self._looked_through[id(obj), extent] = obj
            with never_raising(type(obj)):
                if is_method(obj):
                    pending += [(obj.__func__, depth), (obj.__self__, depth)]
                elif self._is_users_to_change(obj, is_start=depth == 0):
                    root = self._survey.root(obj)
                    self._survey.reach(root, Extent.NOTHING if is_plain(obj) else extent)
                elif depth < _DEEPEST_LOOK:
                    pending += [(held, depth + 1) for held in _inside(obj)]
                    self._look_through_rules(obj)

    def _look_through_rules(self, function: object) -> None:
        for rule in _jax.derivative_rules(function):
            self.look_through(rule, Extent.PASSED | Extent.ASSUMED)

    def look_through_proxy(self, proxy: object, extent: Extent) -> None:
        for target in gc.get_referents(proxy):
            if extent and not is_value(target) and not is_a(target, type):
                self._survey.reach(self._survey.root(target), extent)

    def _is_users_to_change(self, obj: Any, is_start: bool) -> bool:
        if is_plain(obj):
            return not is_a(obj, tuple) and self._notebook.knows(obj)
        if is_a(obj, types.ModuleType):
            return is_users(obj.__name__)
        if is_a(obj, type):
            return bool(users_bases(obj))
        if type(obj) is types.FunctionType:
            return users_code(obj) is not None
        if is_a(obj, (HasWatchState, HasRecipe)) or is_record(obj):
            return True
        is_data = not callable(obj) and not is_a(obj, jax.Array)
        return is_start and (is_data or is_a(obj, functools.partial))

    def follow_class(self, found: Found, extent: Extent) -> None:
        """Guard the methods that ran. The notes do not name those, such as `__call__`."""
        cls, is_assumed = found.value, extent & Extent.ASSUMED or not self._notebook.is_complete
        for base in users_bases(cls):
            for name, member in list(vars(base).items()):
                is_special = name.startswith("__")
                if (
                    self._notebook.has_run(member)
                    or f"{base.__qualname__}.{name}" in self._qualified_names
                ):
                    self.guard_member(cls, name, Extent.NOTHING)
                    if class_attribute(cls, name) is not member:  # it ran through `super()`
                        self.guard_member(base, name, Extent.NOTHING)
                if is_special and is_assumed and users_code(member):
                    self.guard_member(cls, name, Extent.ASSUMED)
                elif not is_special and extent & Extent.REFLECTED and not callable(member):
                    self.guard_member(cls, name, Extent.PASSED)

    def guard_member(self, cls: type, name: str, extent: Extent) -> None:
        step = places.class_step(class_attribute(cls, name))
        self._survey.guard(self._survey.root(cls), step, name, extent)


def _cells(function: types.FunctionType) -> dict[Any, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _inside(obj: Any) -> Iterable[Any]:
    """What a library's object may call. Others, such as a logger, lead everywhere."""
    if is_a(obj, (type, types.ModuleType, types.BuiltinFunctionType)) or is_array(obj):
        return []
    if is_a(obj, CONTAINERS):
        return [type(obj), *items_of(obj)]
    if type(obj) is types.FunctionType:
        return held_by(obj)
    if callable(obj) or hasattr(type(obj), "__get__") or is_proxy(obj):
        # Written in C, as `jax.jit` and `functools.cache` are, it shows its parts no other way.
        return gc.get_referents(obj)
    is_structure = dataclasses.is_dataclass(type(obj)) or jax.tree_util.is_tree_node(type(obj))
    return attributes(obj).values() if is_structure else []
