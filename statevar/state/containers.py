"""`VarList` and `VarDict`: containers that hold variables and nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Self, SupportsIndex

import jax

from statevar._compat import reduction
from statevar.cells import plain_jax
from statevar.cells.access import all_or_nothing
from statevar.cells.frames import innermost
from statevar.cells.watch import cannot_add, may_change, note_change, note_read, undoing_frame
from statevar.cells.watch_state import MEMBERS, Watched, WatchState
from statevar.errors import StateError
from statevar.state.variable import Variable
from statevar.state.view import VariableView


def _in_place_of(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    wrapper.__annotations__ = {}  # tools would look these names up where `method` is defined
    return functools.update_wrapper(wrapper, method)


def _reads(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method` of `list` or `dict`, telling traces that they depend on the members."""

    def reading(self: Watched, *args: Any) -> Any:
        if innermost.get() is not None:
            note_read(self, MEMBERS)
        return method(self, *args)

    return _in_place_of(method, reading)


def _changes(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method` of `list` or `dict`, announcing the change to traces."""

    def changing(self: Watched, *args: Any, **kwargs: Any) -> Any:
        _before_change(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            note_change(self, MEMBERS)
            if may_change(self):
                plain_jax.after_new_attribute(self, MEMBERS)

    return _in_place_of(method, changing)


def _before_change(container: Watched) -> None:
    if not may_change(container):
        frame = undoing_frame()
        if frame is None or not frame.may_add:
            raise cannot_add(f"the members of a {type(container).__name__}")
        note_read(container, MEMBERS)
        frame.before_change(container)


def _admitted(container: Watched, key: object, item: object) -> Variable:
    if not isinstance(item, Variable):
        raise TypeError(
            f"A {type(container).__name__} holds variables only, but got {type(item).__name__}. "
            "Wrap an array in sv.Variable, and hold anything else in a plain list or dict."
        )
    if not isinstance(item, VariableView):
        item._watch_state.note_owner(container, str(key))
    return item


def _assignment(member: Variable, value: Any, members: Iterable[Variable]) -> Any:
    """The value that `container[key] = value` gives to `member`."""
    if not isinstance(value, Variable):
        return value
    if any(value is other for other in members):
        raise StateError(
            f"Assigning to a container copies the value into {member._subject}, so a swap of two "
            "members would lose one of them. Assign `.value` to copy; to reorder, assign a slice "
            "of a list, or pop and add the keys of a dict."
        )
    return value.value


class VarList(list[Variable], Watched):
    """A list of variables. `items[i] = x` assigns the value of the variable at `i`.

    A swap of two members is refused, since it would lose one value. Assign a slice to reorder the
    list. `in`, `index` and `remove` go by identity.

    Examples:
        >>> gains = sv.var_list([sv.Variable(1.0), sv.Variable(2.0)])
        >>> first = gains[0]
        >>> gains[0] = 5.0
        >>> print(first.value)
        5.0
    """

    __slots__ = ("__dict__", "__weakref__", "_watch_state")
    _watch_state: WatchState

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        container = super().__new__(cls)
        container._watch_state = WatchState()
        return container

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self.extend(variables)

    def _admit(self, items: Iterable[Any], start: int) -> list[Variable]:
        if isinstance(items, Variable):
            raise TypeError("Expected several variables, but got one. Put it in a list.")
        return [_admitted(self, i, item) for i, item in enumerate(items, start)]

    def append(self, variable: Variable) -> Self:  # type: ignore[override]
        """Add a variable, and return the list."""
        return self.extend([variable])

    def extend(self, variables: Iterable[Variable]) -> Self:  # type: ignore[override]
        """Add several variables, and return the list."""
        _changes(list.extend)(self, self._admit(variables, list.__len__(self)))
        return self

    def insert(self, index: SupportsIndex, variable: Variable) -> None:
        _changes(list.insert)(self, index, _admitted(self, index, variable))

    def __iadd__(self, variables: Iterable[Variable]) -> Self:  # type: ignore[override,misc]
        return self.extend(variables)

    def __add__(self, variables: Iterable[Variable]) -> VarList:  # type: ignore[override]
        return VarList(self).extend(variables)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            _changes(list.__setitem__)(self, index, self._admit(value, index.start or 0))
        elif value is not self[index]:
            self[index].value = _assignment(self[index], value, self)

    # `==` on variables is elementwise, so all that compares members goes by identity instead.
    def __contains__(self, variable: object) -> bool:
        return any(member is variable for member in self)

    def count(self, variable: Variable) -> int:
        return sum(member is variable for member in self)

    def index(self, variable: Variable, start: Any = 0, stop: Any = None) -> int:
        for i in range(len(self))[start:stop]:
            if self[i] is variable:
                return i
        raise ValueError(f"{variable!r} is not in the list; members are matched by identity.")

    def remove(self, variable: Variable) -> None:
        del self[self.index(variable)]

    def copy(self) -> VarList:
        return VarList(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and list(map(id, self)) == list(map(id, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return *reduction("container", type(self)), vars(self) or None, iter(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list.__repr__(self)})"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register_list(cls)


class VarDict(dict[Any, Variable], Watched):
    """A dict of variables. `items[key] = x` assigns the value of the variable at a known key.

    Examples:
        >>> gains = sv.var_dict(low=sv.Variable(1.0))
        >>> gains["low"] = 5.0
        >>> gains
        VarDict({'low': Variable(float32[], 5.0)})
    """

    __slots__ = ("__dict__", "__weakref__", "_watch_state")
    _watch_state: WatchState

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        container = super().__new__(cls)
        container._watch_state = WatchState()
        return container

    def __init__(self, /, *sources: Any, **variables: Variable) -> None:
        self.update(*sources, **variables)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self:
            _changes(dict.__setitem__)(self, key, _admitted(self, key, value))
        elif value is not self[key]:
            self[key].value = _assignment(self[key], value, self.values())

    def update(self, /, *sources: Any, **variables: Any) -> Self:  # type: ignore[override]
        """Set keys from mappings, one pair, iterables of pairs and keywords; return the dict."""
        given: dict[Any, Any] = {}
        source: Any
        for source in (*sources, variables):
            is_pair = isinstance(source, tuple) and len(source) == 2
            given.update([source] if is_pair and isinstance(source[1], Variable) else source)
        added: dict[Any, Variable] = {}
        assigned: dict[Any, Any] = {}
        for key, value in given.items():
            if key not in self:
                added[key] = _admitted(self, key, value)
            elif value is not self[key]:
                assigned[key] = _assignment(self[key], value, self.values())
        if added:
            _before_change(self)
        with all_or_nothing():
            for key, value in assigned.items():
                self[key].value = value
        if added:
            _changes(dict.update)(self, added)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Variable:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        return self.update(other)

    def __or__(self, other: Any) -> VarDict:  # type: ignore[override]
        return VarDict({**self, **other})

    def __ror__(self, other: Any) -> dict[Any, Any]:  # type: ignore[override]
        return {**other, **self}

    def copy(self) -> VarDict:
        return VarDict(self)

    def __eq__(self, other: object) -> bool:
        same_keys = isinstance(other, dict) and self.keys() == other.keys()
        return same_keys and all(self[key] is other[key] for key in self)  # type: ignore[index]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return *reduction("container", type(self)), vars(self) or None, None, iter(self.items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict.__repr__(self)})"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_dict(cls)


def blank_container(cls: Any) -> Any:
    """An empty container. Version 1 pickles name this function, so it stays here as it is."""
    return cls.__new__(cls)


def _register_list(cls: Any) -> None:
    def unflatten(_: None, children: Iterable[Any]) -> Any:
        container = blank_container(cls)
        list.extend(container, children)  # JAX may put anything in the place of a variable
        return container

    def flatten(container: Any) -> tuple[list[Any], None]:
        return [(jax.tree_util.SequenceKey(i), item) for i, item in enumerate(container)], None

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


def register_dict(cls: Any, kept: Sequence[str] = ()) -> None:
    """Make a dict class a pytree that keeps the order and the types of its keys.

    Its leaves are in the order of a plain dict's, so that they pair up with those of its gradient.
    `kept` names attributes that it keeps too.
    """

    def unflatten(static: tuple[Any, Any], children: Iterable[Any]) -> Any:
        typed_keys, settings = static
        container, keys = blank_container(cls), [key for _, key in typed_keys]
        dict.update(container, dict.fromkeys(keys))
        dict.update(container, zip(_in_leaf_order(keys), children, strict=True))
        for name, value in zip(kept, settings, strict=True):
            setattr(container, name, value)
        return container

    def flatten(container: Any) -> tuple[list[Any], Any]:
        children = [
            (jax.tree_util.DictKey(key), container[key]) for key in _in_leaf_order(container)
        ]
        typed_keys = tuple((type(key), key) for key in container)  # 1 == True, as keys too
        return children, (typed_keys, tuple(getattr(container, name) for name in kept))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


def _in_leaf_order(keys: Collection[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:  # JAX would refuse a plain dict with these keys
        return list(keys)


def _watch(cls: type, base: type, reading: str, changing: str) -> None:
    for names, wrap in ((reading, _reads), (changing, _changes)):
        for name in names.split():
            setattr(cls, name, wrap(getattr(base, name)))


_watch(
    VarList,
    list,
    reading="__getitem__ __iter__ __len__ __mul__ __reversed__ __rmul__",
    changing="__delitem__ __imul__ clear pop reverse sort",
)
_watch(
    VarDict,
    dict,
    reading="__contains__ __getitem__ __iter__ __len__ __reversed__ get items keys values",
    changing="__delitem__ clear pop popitem",
)
_register_list(VarList)
register_dict(VarDict)

var_list = VarList
var_dict = VarDict
