"""`VariableStack`: a dict of variables that collects them and rolls them back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax

from statevar import _jax
from statevar._compat import reduction
from statevar._util.user_code import warn
from statevar.cells import access
from statevar.cells.cell import Binding, Cell, Stored
from statevar.cells.frames import Frame, current_frame, current_trace, open_frames, resolve
from statevar.cells.plain_jax import IfCached, OpenToJax
from statevar.errors import MismatchError, StateError
from statevar.state.containers import register_dict
from statevar.state.stored import cells_of, write_in_terms
from statevar.state.terms import (
    has_transform,
    note_raw_arrays,
    note_raw_mapping,
    note_value_arrays,
    warn_if_made_by_hand,
)
from statevar.state.variable import Variable
from statevar.state.view import root_of

T = TypeVar("T")
Classes = type | tuple[type, ...]


class FoundIn(NamedTuple):
    """Where `variables` found a member."""

    module: weakref.ref[Any]
    path: str


class VariableStack(dict[Any, Variable]):
    """A dict of variables, keyed by `id(variable)` unless it is built with keys of its own.

    As a context manager it collects every variable that is read or written, and on leaving gives
    each the value that it had on joining. With keys of its own, it refuses other variables.

    A stack applies only to the thread and asyncio task that opened it. A variable that joins it
    joins all enclosing stacks too, unless its `ready_to_trace` is False. Values are recorded on
    joining, on entering, by `add` and by `collect_values`, and `assign_org_values` goes back to
    those. Leaving always goes back to the values on joining. `assign` copies values, while `update`
    replaces members as for any dict, and warns if it does.

    A stack that is opened inside `jax.jit` can carry values through it, by `assign` and
    `dict_data`. Reading a member that was not assigned there gives a `StaleReadWarning`. `sv.pure`
    is that pattern, ready made.

    Examples:
        >>> count = sv.Variable(0.0)
        >>> with sv.VariableStack() as touched:
        ...     count += 1
        >>> print(len(touched), count.value)
        1 0.0
    """

    #: What `assign_org_values` goes back to.
    _recorded: dict[Cell, Stored]
    #: Whether it was given keys of its own. An empty stack could not show that otherwise.
    _closed_to_others: bool
    #: The trace that it was made under.
    _home: weakref.ref[_jax.Trace]
    _open_to_jax: OpenToJax
    #: These show when a member has dropped out of its model.
    _sources: dict[Cell, FoundIn]
    #: The constrained members that give and take their value, since `sv.constrained` marked them.
    _keys_in_own_terms: frozenset[Any] = frozenset()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        stack = super().__new__(cls)
        stack._recorded = {}
        stack._sources = {}
        stack._closed_to_others = False
        stack._home = weakref.ref(current_trace())
        stack._open_to_jax = OpenToJax()
        return stack

    def __init__(self, /, *args: Any, **variables: Variable) -> None:
        self.update(*args, **variables)

    def __setitem__(self, key: Any, variable: Variable) -> None:
        root = _root(variable)
        is_id = key == id(variable)
        self._closed_to_others |= not is_id
        super().__setitem__(id(root) if is_id else key, root)

    def update(self, /, *args: Any, **variables: Any) -> None:
        given = dict(*args, **variables)
        for variable in given.values():
            _root(variable)
        replaced = [
            key for key, new in given.items() if self.get(key, _root(new)) is not _root(new)
        ]
        if replaced:
            warn(
                f"update() puts other variables under the keys {replaced[:3]} of this stack, as "
                "for any dict, and copies no value. To copy values, use stack.assign(other). To "
                "replace a member, set stack[key]."
            )
        for key, variable in given.items():
            self[key] = variable
        if args and isinstance(args[0], VariableStack):
            self._keys_in_own_terms |= args[0]._keys_in_own_terms

    def setdefault(self, key: Any, default: Any = None) -> Variable:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    @property
    def _has_own_keys(self) -> bool:
        # A stack that was rebuilt as a pytree has lost the flag, but its keys still tell.
        return self._closed_to_others or next((key != id(v) for key, v in self.items()), False)

    def _cells(self) -> list[Cell]:
        return cells_of(self.values())

    def __enter__(self) -> Self:
        frame = _StackFrame(self)
        for cell in self._cells():
            frame.join(cell)
        frame.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        frame = current_frame()
        if not isinstance(frame, _StackFrame) or frame.stack is not self:
            raise StateError(
                "Stacks must be left in the reverse order of entering, by the thread and task "
                "that entered them. Do not yield from inside `with VariableStack()`."
            )
        frame.__exit__()

    def add(self, variable: Variable) -> None:
        """Make `variable` a member, and record its current value."""
        variable = _root(variable)
        if not (self._has_own_keys and any(member is variable for member in self.values())):
            self[id(variable)] = variable
        for cell in variable._cells:
            for frame in reversed(list(open_frames())):
                if isinstance(frame, _StackFrame) and frame.stack is self:
                    frame.join(cell)
            self._recorded[cell] = _current(cell)

    def collect_values(self) -> None:
        """Record the current value of every member again."""
        self._recorded.update({cell: _current(cell) for cell in self._cells()})

    def assign_org_values(self) -> None:
        """Give every member its recorded value."""
        cells = self._cells()
        for cell in cells:
            if cell not in self._recorded:
                raise StateError(f"No value is recorded for {cell}. Call collect_values() first.")
        access.write_all(cells, [self._recorded[cell] for cell in cells], check=False)

    def assign(self, data: Mapping[Any, Any] | Iterable[Any], check: bool = True) -> None:
        """Assign every member or none.

        Args:
            data: A dict or another stack with the same keys, or a sequence in the members' order.
            check: Whether to check shapes and dtypes.

        Raises:
            MathError: If the data does not pair up with the members, or does not fit them.
        """
        given = dict(zip(self.values(), ordered_values(self, data), strict=True))
        own = {self[key] for key in self._keys_in_own_terms if key in self}
        raw = {variable: value for variable, value in given.items() if variable not in own}
        warn_if_made_by_hand(raw, data.keys() if isinstance(data, Mapping) else None)
        subjects = {variable: _Member(key, variable) for key, variable in self.items()}
        write_in_terms(given, own, check=check, subjects=subjects)

    def dict_data(self) -> dict[Any, jax.Array]:
        """The members' values by key. They are raw, unless the target was `sv.constrained`."""
        own = self._keys_in_own_terms
        data = {key: v._read_value() if key in own else v._read_stored() for key, v in self.items()}
        raw = [key for key, variable in self.items() if has_transform(variable) and key not in own]
        note_raw_mapping([self[key] for key in raw], data)
        note_value_arrays(jax.tree.leaves([data[key] for key in own if key in data]))
        note_raw_arrays(jax.tree.leaves([data[key] for key in raw]))
        return data

    def list_data(self) -> list[jax.Array]:
        """The members' values in order."""
        return list(self.dict_data().values())

    def dict_data_of_subset(self, cond: Callable[[Variable], bool]) -> dict[Any, jax.Array]:
        """The values by key of the members for which `cond` holds."""
        return self._subset(cond).dict_data()

    def call_on_subset(
        self, cond: Callable[[Variable], bool], call: Callable[[Variable], T]
    ) -> dict[Any, T]:
        """`{key: call(v)}` for the members where `cond(v)` holds."""
        return {key: call(variable) for key, variable in self._subset(cond).items()}

    def _subset(self, cond: Callable[[Variable], bool]) -> VariableStack:
        subset = VariableStack({key: v for key, v in list(self.items()) if cond(v)})
        subset._closed_to_others = self._has_own_keys
        subset._sources = dict(self._sources)
        subset._keys_in_own_terms = self._keys_in_own_terms.intersection(subset)
        cells = subset._cells()
        subset._recorded = {cell: self._recorded[cell] for cell in cells if cell in self._recorded}
        return subset

    def subset_by_instance(self, cls: Classes) -> VariableStack:
        """A new stack of the members that are instances of `cls`."""
        return self._subset(lambda variable: isinstance(variable, cls))

    def subset_by_not_instance(self, cls: Classes) -> VariableStack:
        """A new stack of the members that are not instances of `cls`."""
        return self._subset(lambda variable: not isinstance(variable, cls))

    def separate_by_instance(self, cls: Classes) -> tuple[VariableStack, VariableStack]:
        """Two new stacks: the instances of `cls`, and the others."""
        return self.subset_by_instance(cls), self.subset_by_not_instance(cls)

    def remove_by_id(self, *ids: Any, error_when_absent: bool = False) -> None:
        """Drop the members with these keys or `id`s."""
        known = {id(variable): key for key, variable in self.items()} | {key: key for key in self}
        absent = [given for given in ids if given not in known]
        if absent and error_when_absent:
            raise KeyError(f"The stack has no member with the key or id {absent[0]!r}.")
        for key in {known[given] for given in ids if given in known}:
            for cell in self.pop(key)._cells:
                self._recorded.pop(cell, None)

    instance_of = subset_by_instance
    not_instance_of = subset_by_not_instance
    remove_var_by_id = remove_by_id

    @staticmethod
    def num_of_stack() -> int:
        """How many stacks this thread or task has open."""
        return sum(frame.is_stack for frame in open_frames())

    @staticmethod
    def is_first_stack() -> bool:
        """Whether no stack is open."""
        return VariableStack.num_of_stack() == 0

    def copy(self) -> VariableStack:
        return self._subset(lambda variable: True)

    def __add__(self, other: Mapping[Any, Variable]) -> VariableStack:
        if not isinstance(other, Mapping):
            return NotImplemented
        for key in self.keys() & other.keys():
            if self[key] is not other[key]:
                raise StateError(
                    f"Both stacks have the key {key!r}, for different variables. "
                    "Use sv.variables({'a': first, 'b': second}) to keep them apart."
                )
        total = self.copy()
        total.update(other)
        if isinstance(other, VariableStack):
            total._recorded = other._recorded | total._recorded
            total._sources |= other._sources
            total._closed_to_others |= other._has_own_keys
        return total

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy's members are new objects, so keys that were ids must be made again.
        keys = list(self) if self._has_own_keys else None
        state = {"_keys_in_own_terms": self._keys_in_own_terms} if self._keys_in_own_terms else None
        return *reduction("stack", type(self), keys, list(self.values())), state

    def __copy__(self) -> VariableStack:
        return self.copy()


register_dict(VariableStack, kept=["_keys_in_own_terms"])


def make_stack(cls: type[VariableStack], keys: Any, members: list[Variable]) -> VariableStack:
    """What a pickle calls."""
    return cls(zip(map(id, members) if keys is None else keys, members, strict=True))


def ordered_values(members: Mapping[Any, Any], data: Any) -> list[Any]:
    """The values in `data`, a dict with the keys of `members` or a sequence, in their order."""
    if isinstance(data, Mapping):
        missing = [key for key in members if key not in data]
        unexpected = [key for key in data if key not in members]
        if missing or unexpected:
            raise MismatchError(
                f"The values do not match the variables: missing {missing}, "
                f"unexpected {unexpected}. Give exactly one value for each key."
            )
        return [data[key] for key in members]
    values = list(data)
    if len(values) != len(members):
        raise MismatchError(f"Expected {len(members)} values, but got {len(values)}.")
    return values


def _root(variable: object) -> Variable:
    if not isinstance(variable, Variable):
        raise TypeError(f"A stack holds variables only, but got {type(variable).__name__}.")
    return root_of(variable)


def _current(cell: Cell) -> Stored:
    """Recording a value is no use of it, so this is allowed under plain JAX."""
    return resolve(cell, False, current_frame(), current_trace(), IfCached.MARK_STALE).shared()


class _Member:
    """Names a member in an error. The text is only built if one is raised."""

    def __init__(self, key: Any, variable: Variable) -> None:
        self.key, self.subject = key, variable._subject

    def __str__(self) -> str:
        return f"{self.key!r}, {self.subject}" if isinstance(self.key, str) else str(self.subject)


class _StackFrame(Frame):
    """An open stack. Its writes are dropped with it, which is all that rolling back takes."""

    commits = False
    is_stack = True

    def __init__(self, stack: VariableStack) -> None:
        super().__init__()
        self.stack = stack
        self.open_to_jax = stack._open_to_jax
        self.has_own_keys = stack._has_own_keys
        self.recorded_before = dict(stack._recorded)

    def takes(self, cell: Cell) -> bool:
        return cell.tracked or cell in self.bindings

    def bind(self, cell: Cell, writing: bool) -> Binding:
        if cell not in self.bindings:
            variable = cell.variable()
            if self.has_own_keys and not any(v is variable for v in self.stack.values()):
                raise StateError(
                    f"Cannot touch {cell}: it is not a member of the open stack, which has keys of "
                    "its own. Add it to the stack, or to the target given to sv.variables."
                )
            self.join(cell)
            if variable is not None and not self.has_own_keys:
                self.stack[id(variable)] = variable
        return self.bindings[cell]

    def join(self, cell: Cell) -> None:
        if cell not in self.bindings:
            outer = resolve(cell, False, self.parent, self.outer_trace, IfCached.MARK_STALE)
            self.bindings[cell] = self.admit(cell, outer)
            self.stack._recorded[cell] = self.bindings[cell].value

    def __exit__(self, *exc_info: object) -> None:
        if self.stack._home() is not self.trace:
            # The stack outlives this trace, so it must not keep the trace's values.
            records = self.stack._recorded.items()
            kept = {cell: value for cell, value in records if not isinstance(value, _jax.Tracer)}
            self.stack._recorded = self.recorded_before | kept
        super().__exit__()
