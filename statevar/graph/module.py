"""`Module`: a plain mutable object whose attributes cached traces can watch."""

from __future__ import annotations

import importlib
import reprlib
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import numpy as np

from statevar._jax import EAGER, current_trace
from statevar.core.attributes import attributes, set_attributes
from statevar.core.containers import VarDict, VarList
from statevar.core.frames import innermost
from statevar.core.variable import Variable
from statevar.core.view import VariableView
from statevar.core.watch import (
    MEMBERS,
    Life,
    changed_in_trace,
    link,
    may_change,
    note_change,
    note_read,
)
from statevar.errors import StateError

MISSING: Any = object()

_get = object.__getattribute__
_open_frame = innermost.get


class Module:
    """A base class for objects that hold variables. It needs no `super().__init__()`.

    Attributes may be variables, modules, `var_list`s, `var_dict`s, and lists, tuples and dicts of
    them. Assigning an array to an attribute that holds a variable assigns the variable's value.
    """

    __slots__ = ("__dict__", "__weakref__", "_life")
    _life: Life

    #: Attributes that refer to variables which are not this module's own.
    _unwalked: ClassVar[frozenset[str]] = frozenset()

    #: Set by `train` and `eval`.
    training: bool = True

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        module = super().__new__(cls)
        object.__setattr__(module, "_life", Life())
        return module

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and every module below it."""
        for module in _below(self):
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def _read_attribute(self, name: str) -> Any:
        if name == "__dict__":
            # Whoever holds the dict can change any attribute behind our back.
            note_change(self, *_get(self, "_life").watched)
            note_read(self, name)
        elif (_open_frame() or current_trace() is not EAGER) and name not in ("_life", "__class__"):
            note_read(self, name)
        return _get(self, name)

    def _write_attribute(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            return object.__setattr__(self, name, value)
        note_read(self, name)
        old = attribute(self, name)
        if isinstance(old, Variable) and _is_array_data(value):
            old.value = value
        elif may_change(self):
            if isinstance(old, Variable) and isinstance(value, Variable) and value is not old:
                _refuse_ambiguous_tie(self, name, value)
            if value is old and isinstance(value, np.ndarray):
                # After `self.table *= 2`. Our guards and JAX's caches both know arrays by id.
                value = value.view()
            object.__setattr__(self, name, value)
            _link_members(self, name, value)
            if not _is_same_setting(value, old):
                _note_rebinding(self, name, old, value)
        elif not _is_same_setting(value, old):
            raise changed_in_trace(f"{type(self).__name__}.{name}")

    # Set apart so that type checkers go on checking the attributes of subclasses.
    if not TYPE_CHECKING:
        __getattribute__, __setattr__ = _read_attribute, _write_attribute

    def __delattr__(self, name: str) -> None:
        if not may_change(self):
            raise changed_in_trace(f"{type(self).__name__}.{name}")
        old = attribute(self, name)
        object.__delattr__(self, name)
        _note_rebinding(self, name, old, None)

    def __getstate__(self) -> dict[str, Any]:
        note_read(self, "__dict__")
        return attributes(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fill_module(self, state)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(max(protocol, 2))  # older protocols skip `__new__`

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        view = importlib.import_module("statevar.reports.treescope_view")  # a higher layer
        return view.render(self, path, subtree_renderer)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = {k: v for k, v in attributes(self).items() if not k.startswith("_")}
        fields = [f"{name}={_brief.repr(value)}" for name, value in shown.items()]
        return f"{type(self).__name__}({', '.join(fields)})"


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

#: What a path can pass through.
NODES = (Variable, Module, list, tuple, dict)


def attribute(module: Any, name: str) -> Any:
    """What is stored under `name`, or `MISSING`. No property runs, and the read is not watched."""
    own = _get(module, "__dict__")
    if name == "__dict__":
        return own
    if name in own:
        return own[name]
    inherited = next((vars(c)[name] for c in type(module).__mro__ if name in vars(c)), MISSING)
    if isinstance(inherited, types.MemberDescriptorType):
        return attributes(module).get(name, MISSING)
    return inherited


def fill_module(module: Module, values: dict[str, Any]) -> None:
    """Give a module that was made by `cls.__new__(cls)` its attributes."""
    set_attributes(module, values)
    for name, value in values.items():
        _link_members(module, name, value)


def own_attributes(module: Module) -> dict[str, Any]:
    skipped = type(module)._unwalked
    return {name: value for name, value in attributes(module).items() if name not in skipped}


def _contents(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The variables and modules in `value` and its containers, without entering any module."""
    pending, seen = [(path, value)], set()
    while pending:
        path, value = pending.pop()
        if isinstance(value, Variable | Module | VarList | VarDict):
            yield path, value
        if isinstance(value, list | tuple | dict) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{path}.{key}", item) for key, item in items if isinstance(item, NODES)]


def _link_members(module: Module, name: str, value: Any) -> None:
    if not isinstance(value, NODES) or name in type(module)._unwalked:
        return
    for path, member in _contents(value, name):
        if isinstance(member, Variable):
            if not isinstance(member, VariableView):
                link(member._cell, module, path)
        elif not isinstance(member, Module) or member._life.born > module._life.born:
            link(member._life, module, path)  # an older module is usually a parent


def _below(root: Module) -> Iterator[Module]:
    pending, seen = [root], {id(root)}
    while pending:
        module = pending.pop()
        yield module
        note_read(module, MEMBERS)
        for _, member in _contents(own_attributes(module), ""):
            if isinstance(member, Module) and id(member) not in seen:
                seen.add(id(member))
                pending.append(member)


def _note_rebinding(module: Module, name: str, old: Any, new: Any) -> None:
    if isinstance(old, NODES) or isinstance(new, NODES):
        note_change(module, name, MEMBERS)
    else:
        note_change(module, name)


def _is_array_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_array_data, value))
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)


def _is_same_setting(a: Any, b: Any) -> bool:
    if a is b:
        return not isinstance(a, np.ndarray)
    return type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)


def _refuse_ambiguous_tie(module: Module, name: str, variable: Variable) -> None:
    owners = [ref() for ref, _ in variable._cell.links]
    owners += [ref() for owner in owners if owner is not None for ref, _ in owner._life.links]
    for owner in (module, *owners):
        held = _contents(own_attributes(owner), "") if isinstance(owner, Module) else ()
        if any(member is variable for _, member in held):
            raise StateError(
                f"Assigning {variable._cell} to {type(module).__name__}.{name} could mean a copy "
                f"or a tie. To copy, assign its `.value`; to tie, `del` the attribute {name} first."
            )
