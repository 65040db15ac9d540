"""`Module`: a plain mutable object whose attributes cached traces can watch."""

from __future__ import annotations

import functools
import importlib
import reprlib
import sys
import types
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import jax
import numpy as np

from statevar._compat import reduction
from statevar._jax import EAGER, Tracer, current_trace
from statevar._util.attributes import (
    MISSING,
    attribute,
    attributes,
    class_attribute,
    set_attributes,
)
from statevar._util.settings_key import is_same_setting
from statevar._util.trees import is_stateful
from statevar._util.user_code import is_users
from statevar.cells import plain_jax
from statevar.cells.frames import Frame, innermost
from statevar.cells.watch import (
    cannot_add,
    changed_in_trace,
    may_change,
    note_change,
    note_read,
    undoing_frame,
)
from statevar.cells.watch_state import MEMBERS, Reading, Watched, WatchState
from statevar.errors import StateError, TraceError
from statevar.state.assignment import assign_values, variable_places, warn_if_variables_drop_out
from statevar.state.class_defaults import first_value, own_defaults
from statevar.state.containers import VarDict, VarList
from statevar.state.copying import deep_copy
from statevar.state.logs import MemberSearch, is_plain_container
from statevar.state.modes import set_mode
from statevar.state.nnx_functions import refuse_if_given_to_nnx
from statevar.state.scopes import current_scopes
from statevar.state.stored import is_abstract
from statevar.state.variable import Variable
from statevar.state.view import VariableView
from statevar.state.walk import NODES, is_container, members, walk

# Every attribute access of every module goes through these, so they are looked up once.
_get = object.__getattribute__
_open_frame = innermost.get


class Module(Watched):
    """A base class for objects that hold variables. It needs no `super().__init__()`.

    Attributes may be variables, modules, `var_list`s, `var_dict`s, and lists, tuples and dicts of
    them. Assigning an array to an attribute that holds a variable assigns the variable's value.

    It may be a dataclass or a class of attrs, and a field's default variable is then copied for
    each instance. Any other attribute of the class is shared and has no path, so make variables in
    `__init__`.

    Examples:
        >>> class Counter(sv.Module):
        ...     def __init__(self):
        ...         self.count = sv.Variable(0.0)
        ...
        ...     def __call__(self):
        ...         if self.training:
        ...             self.count += 1
        >>> counter = Counter()
        >>> counter(), counter.eval()()
        (None, None)
        >>> print(counter.count.value)
        1.0
    """

    __slots__ = ("__dict__", "__weakref__", "_watch_state")
    _watch_state: WatchState

    #: Set by `train` and `eval`.
    training: bool = True

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        module = super().__new__(cls)
        object.__setattr__(module, "_watch_state", WatchState())
        return module

    def __post_init__(self, *values: Any) -> None:
        """Dataclasses call this. An instance gets its own copy of a default that is a variable."""
        fill_module(self, own_defaults(self))
        if (of_mixin := getattr(super(), "__post_init__", None)) is not None:
            of_mixin(*values)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and every module below it, or on none if that fails.

        A module below it that overrides `train` or `eval` has that method called instead. A
        method that only shares the name, such as a training loop, is not called: an override has
        a parameter `mode`, or else needs no arguments and calls `super()` or sets `training`.

        Args:
            mode: The new value of `training`.

        Returns:
            This module.
        """
        set_mode(self, mode, _assign_mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def block_until_ready(self) -> Self:
        """Wait until all its variables are computed. `jax.block_until_ready(model)` calls this."""
        for visit in walk(self):
            if isinstance(visit.node, Variable) and not is_abstract(visit.node):
                visit.node.block_until_ready()
        return self

    def _after_copying(self) -> None:
        """A transform has made this module again, and has given it its attributes."""

    def _read_attribute(self, name: str) -> Any:
        if name == "__dict__":
            # Whoever holds the dict can change any attribute behind our back.
            note_change(self, MEMBERS, *_get(self, "_watch_state").watched)
            note_read(self, name)
        elif name == "__class__":
            refuse_if_given_to_nnx(self, sys._getframe(1))
        elif _open_frame() is not None:
            if name != "_watch_state":
                _before_read(self, name, sys._getframe(1))
        elif current_trace() is not EAGER and name != "_watch_state":
            note_read(self, name)
        return _get(self, name)

    def _write_attribute(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            return object.__setattr__(self, name, value)
        note_read(self, name, Reading.REPLACED)
        old = attribute(self, name)
        if old is MISSING or _is_shared(self, name, old):
            value = first_value(self, name, value, sys._getframe(1))
            if isinstance(value, Variable) and value is not old:
                old = MISSING  # the class's variable is neither assigned nor replaced
        if assign_values(old, value):
            return None
        if may_change(self):
            _rebind(self, name, old, value)
        elif not _changes_nothing(old, value):
            _allow_for_now(self, name, value)
            if _holds_members(old, value):
                _rebind(self, name, old, value)
            else:
                object.__setattr__(self, name, value)
                note_change(self, name)

    # Set apart so that type checkers go on checking the attributes of subclasses.
    if not TYPE_CHECKING:
        __getattribute__, __setattr__ = _read_attribute, _write_attribute

    def __delattr__(self, name: str) -> None:
        note_read(self, name, Reading.REPLACED)
        if not may_change(self):
            _allow_for_now(self, name, MISSING)
        old = attribute(self, name)
        object.__delattr__(self, name)
        self._watch_state.variable_places.pop(name, None)
        _note_rebinding(self, name, old, None)

    def __getstate__(self) -> dict[str, Any]:
        note_read(self, "__dict__")
        return attributes(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fill_module(self, state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(max(int(protocol), 2))  # older protocols skip `__new__`
        # With slots, dataclasses and attrs write a `__getstate__` that knows only their fields.
        maker = getattr(type(self).__getstate__, "__module__", None)
        if maker in ("dataclasses", "attr._make") and "training" in attributes(self):
            return *reduction("module in a mode", type(self), self.training), *reduced[2:]
        return reduced

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        of_mixin = getattr(super(), "__deepcopy__", None)
        return deep_copy(self, memo) if of_mixin is None else of_mixin(memo)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        view = importlib.import_module("statevar.reports.render.treescope_view")  # a higher layer
        return view.render(self, path, subtree_renderer)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = {k: v for k, v in attributes(self).items() if not k.startswith("_")}
        fields = [f"{name}={_brief.repr(value)}" for name, value in shown.items()]
        return f"{type(self).__name__}({', '.join(fields)})"


def _assign_mode(module: Module, mode: bool) -> None:
    # To freeze a dataclass, or a class of attrs, is to fix its fields. The mode is none of those.
    cls = type(module)
    is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    if is_frozen or cls.__setattr__.__name__ == "_frozen_setattrs":
        Module.__setattr__(module, "training", mode)
    else:
        module.training = mode


def in_mode(cls: type[Module], training: bool) -> Module:
    """A blank module, for a pickle whose state has only the fields of its class."""
    module = cls.__new__(cls)
    fill_module(module, {"training": training})
    return module


class _Brief(reprlib.Repr):
    """Shows a module's attributes one level deep."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Module):
            return f"{type(x).__name__}(...)"
        if isinstance(x, Variable):
            return repr(x)
        if isinstance(x, VarList | VarDict):
            plain = list(x) if isinstance(x, list) else dict(x)
            return f"{type(x).__name__}({super().repr1(plain, level)})"
        if isinstance(x, np.ndarray | jax.Array):
            return f"{x.dtype}{list(x.shape)}"
        return getattr(x, "__name__", None) or super().repr1(x, level)


_brief = _Brief()


def fill_module(module: Module, values: dict[str, Any]) -> None:
    """Give a module that was made by `cls.__new__(cls)` its attributes."""
    set_attributes(module, values)
    for name, value in values.items():
        adopt_members(module, name, value)


def adopt_members(module: Module, name: str, value: object) -> None:
    """Tell the variables and modules in the attribute `name` that `module` now holds them."""
    if not isinstance(value, NODES) or name in type(module)._unwalked:
        return
    places = []
    for visit in walk(value, enters=is_container):
        member, path = visit.node, ".".join(map(str, (name, *visit.keys())))
        if isinstance(member, Variable):
            places.append(visit.keys())
            if not isinstance(member, VariableView):
                member._watch_state.note_owner(module, path)
        elif isinstance(member, Watched):
            is_older = member._watch_state.born <= module._watch_state.born
            if not (isinstance(member, Module) and is_older):  # that is usually a parent
                member._watch_state.note_owner(module, path)
    if places and is_plain_container(value):
        module._watch_state.variable_places[name] = places


def _is_shared(module: Module, name: str, held: object) -> bool:
    """Whether this is a variable that the class holds, and not one in a slot of the module's."""
    is_own = name in _get(module, "__dict__")
    return isinstance(held, Variable) and not is_own and class_attribute(type(module), name) is held


def _is_log(module: Module, value: object) -> bool:
    """After `self.history += [loss]`, only the end of the list needs a search."""
    state = module._watch_state
    state.logs = state.logs or MemberSearch()
    return is_plain_container(value) and not state.logs.holds_members(value)


def _before_read(module: Module, name: str, reader: types.FrameType) -> None:
    is_named = name in reader.f_code.co_names and is_users(reader.f_globals.get("__name__"))
    note_read(module, name, Reading.BY_NAME if is_named else Reading.WHOLE)
    stored = attribute(module, name)
    if (scopes := current_scopes()) is not None:
        scopes.note_attribute(module, name, stored)
    if isinstance(stored, functools.cached_property) and not may_change(module):
        _fill_cached_property(module, name, stored)


def _fill_cached_property(
    module: Module, name: str, cached: functools.cached_property[Any]
) -> None:
    with jax.ensure_compile_time_eval():  # or even `jnp.arange(3)` would be traced
        value = cached.func(module)
    for leaf in jax.tree.leaves(value, is_stateful):
        made_inside = is_stateful(leaf) and leaf._watch_state.home is not None
        if made_inside or isinstance(leaf, Tracer):
            raise TraceError(
                f"The cached_property {type(module).__name__}.{name} depends on a traced value or "
                "makes a variable, so it cannot be filled inside a transform. If it computes from "
                "variables, make it a plain property. If it makes one, read it before the call."
            )
    fill_module(module, {name: value})
    _note_rebinding(module, name, None, value)


def require_settable(module: Module, name: str, value: object) -> None:
    """Raise unless an attribute may take this value here, for good or until the function ends."""
    if not may_change(module):
        _undoing_frame(module, name, value)


def _undoing_frame(module: Module, name: str, value: object) -> Frame:
    old, frame, subject = (
        attribute(module, name),
        undoing_frame(),
        f"{type(module).__name__}.{name}",
    )
    if _holds_members(old, value) and (frame is None or not frame.may_add):
        raise cannot_add(subject)
    # After `self.table += 1` the array has changed in place, and there is nothing to put back.
    if frame is None or value is old or name == "__class__":
        raise changed_in_trace(subject)
    return frame


def _holds_members(*values: object) -> bool:
    return MemberSearch().holds_members(values)


def _allow_for_now(module: Module, name: str, value: object) -> None:
    _undoing_frame(module, name, value).before_assignment(module, name)


def _rebind(module: Module, name: str, old: object, value: Any) -> None:
    if isinstance(old, Variable) and isinstance(value, Variable) and value is not old:
        _refuse_ambiguous_tie(module, name, value)
    if value is not old and isinstance(old, NODES) and name not in type(module)._unwalked:
        warn_if_variables_drop_out(module, name, variable_places(old), value)
        module._watch_state.variable_places.pop(name, None)
    if value is old and isinstance(value, np.ndarray):
        # After `self.table *= 2`. Our guards and JAX's caches both know arrays by id.
        value = value.view()
    object.__setattr__(module, name, value)
    if value is not old or not _is_log(module, value):
        adopt_members(module, name, value)
    if not _changes_nothing(old, value):
        _note_rebinding(module, name, old, value)


def _changes_nothing(old: object, new: object) -> bool:
    if new is old:
        return not isinstance(new, np.ndarray)  # it may have been changed in place
    # An equal list is another list, and could change apart from the one that guards look at.
    return isinstance(new, int | float | str) and is_same_setting(old, new)


def _note_rebinding(module: Module, name: str, old: object, new: object) -> None:
    if isinstance(old, NODES) or isinstance(new, NODES):
        module._watch_state.logs = None  # it would keep a replaced log alive
        note_change(module, name, MEMBERS)
    else:
        note_change(module, name)
    if may_change(module):
        plain_jax.after_new_attribute(module, name)


def _refuse_ambiguous_tie(module: Module, name: str, variable: Variable) -> None:
    """`self.h = self.h0` resets a state in one model, and ties two weights in another."""
    direct = [owner for ref, _ in variable._watch_state.owners if (owner := ref()) is not None]
    # A variable in a `var_list` knows that list, and the list knows its module.
    indirect = [ref() for owner in direct for ref, _ in owner._watch_state.owners]
    for owner in (module, *direct, *indirect):
        # An owner may have dropped the variable since, so each is searched.
        if isinstance(owner, Module) and any(visit.node is variable for visit in members(owner)):
            raise StateError(
                f"Assigning {variable._subject} to {type(module).__name__}.{name} could mean a "
                f"copy or a tie. To copy, assign its `.value`; to tie, `del` the attribute {name} "
                "first."
            )
