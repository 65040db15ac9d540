"""What one unwrapped NNX object holds, and how to put that into another. It imports no Flax.

As a pytree, an NNX object would lose its ties and its identity, so it is read field by field.
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from statevar._jax import Tracer
from statevar._util import trees
from statevar._util.settings_key import is_same_setting
from statevar._util.trees import Stateful, Structure, TreeDef

#: NNX's own attributes: the trace in which an object may change, and which fields are data.
_STATE, _MARKS = "_pytree__state", "_pytree__nodes"
#: The field of a variable that has its value. The others are its metadata.
_VALUE = "<value>"

_ARRAYS = (jax.Array, Tracer, np.ndarray, jax.Ref, jax.ShapeDtypeStruct, Stateful)
_NUMBERS = (bool, int, float, complex, np.generic)
_MOST_TABLES = 20_000


def nnx_classes() -> tuple[type, ...]:
    """The bases of NNX's objects. A program that has not imported Flax has none."""
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Pytree, nnx.Variable) if nnx and hasattr(nnx, "Variable") else ()


def is_nnx(value: object) -> bool:
    return any(map(type(value).__mro__.__contains__, nnx_classes()))


class _Role(enum.IntEnum):
    SETTING = 0
    LEAF = 1
    CHILD = 2
    #: A pytree, each of whose leaves has one of the other roles.
    CONTAINER = 3


class _Marks:
    """Which fields NNX treats as data. Its table of that is immutable, and slow to read."""

    _by_id: ClassVar[dict[int, tuple[Any, _Marks]]] = {}
    _by_items: ClassVar[dict[Hashable, _Marks]] = {}

    def __init__(self, table: Any) -> None:
        self.table = table
        self.data = frozenset(name for name, is_data in table.items() if is_data)

    @classmethod
    def of(cls, table: Any) -> _Marks:
        """The same object for equal tables."""
        known = cls._by_id.get(id(table))
        if known is None:
            if len(cls._by_id) > _MOST_TABLES:
                cls._by_id.clear()
            marks = cls._by_items.setdefault(frozenset(table.items()), _Marks(table))
            known = cls._by_id[id(table)] = table, marks
        return known[1]


class Outline(NamedTuple):
    """What two NNX objects of one kind have in common."""

    cls: Any
    #: A variable has neither of these.
    marks: _Marks | None
    state: TreeDef | None
    #: For each role, the fields that have it.
    names: tuple[tuple[str, ...], ...]
    #: For each field that is a container, its structure and the roles of its leaves.
    containers: tuple[tuple[Structure, tuple[_Role, ...]], ...] = ()


class Record(NamedTuple):
    """An NNX object as it was at one moment.

    Attributes:
        settings: What is static, such as a layer's sizes and a variable's metadata.
        leaves: The arrays, and any of statevar's own objects.
        children: The NNX objects that it holds.
    """

    outline: Outline
    settings: Sequence[Any]
    leaves: Sequence[Any]
    children: Sequence[Any]

    def differs_only_in_leaves(self, other: Record) -> bool:
        return (
            self.outline == other.outline
            and all(map(operator.is_, self.children, other.children))
            and all(map(is_same_setting, self.settings, other.settings))
        )


def record_of(node: Any) -> Record:
    cls: Any = type(node)
    marks = state = None
    if _is_variable_class(cls):
        fields, value = node.get_metadata(), node.get_raw_value()
        kind: Any = type(value)
        outline, metadata = _variable_outline(cls, kind, *fields)
        if metadata is not None:  # most objects are such, so this is a short cut
            return Record(outline, metadata(fields), (value,), ())
        fields[_VALUE] = value
    else:
        marks, fields = _Marks.of(getattr(node, _MARKS)), vars(node).copy()
        state = jax.tree_util.tree_structure(fields.pop(_STATE))
        fields.pop(_MARKS, None)
    outline = _outline(cls, marks, state, tuple(fields), tuple(map(type, fields.values())))
    settings, leaves, children, containers = [[*map(fields.get, names)] for names in outline.names]
    if containers:
        by_role, found = (settings, leaves, children), []
        for container in containers:
            items, structure = trees.flatten(container, (Stateful, *nnx_classes()))
            roles = tuple(map(functools.partial(_role, cls), map(type, items)))
            for role, item in zip(roles, items, strict=True):
                by_role[role].append(item)
            found.append((structure, roles))
        outline = outline._replace(containers=tuple(found))
    return Record(outline, settings, leaves, children)


@functools.cache
def _is_variable_class(cls: type) -> bool:
    return nnx_classes()[1] in cls.__mro__


@functools.lru_cache(maxsize=4096)
def _outline(
    cls: Any,
    marks: _Marks | None,
    state: TreeDef | None,
    names: tuple[str, ...],
    kinds: tuple[type, ...],
) -> Outline:
    """It is worked out once for each kind of layer, since every call has to read all of them."""
    data = (_VALUE,) if marks is None else names if _goes_by_value(cls) else marks.data
    by_role: list[list[str]] = [[] for _ in _Role]
    for name, kind in sorted(zip(names, kinds, strict=True)):
        by_role[_role(cls, kind) if name in data else _Role.SETTING].append(name)
    return Outline(cls, marks, state, tuple(map(tuple, by_role)))


@functools.lru_cache(maxsize=4096)
def _variable_outline(cls: Any, kind: Any, *names: str) -> tuple[Outline, Any]:
    """If the variable holds one array, with a function that picks the settings from metadata."""
    outline = _outline(cls, None, None, (*names, _VALUE), (*[object] * len(names), kind))
    settings, leaves, *_ = outline.names
    return outline, operator.itemgetter(*settings) if leaves and len(settings) > 1 else None


def _goes_by_value(cls: Any) -> bool:
    """In a class with `pytree=False` no field is marked. Arrays are data there, and numbers not."""
    return not getattr(cls, "_pytree__is_pytree", True)


@functools.lru_cache(maxsize=4096)
def _role(holder: type, kind: type) -> _Role:
    """Of a value that may be data."""
    if any(base in kind.__mro__ for base in nnx_classes()):
        return _Role.CHILD
    if issubclass(kind, _ARRAYS) or (issubclass(kind, _NUMBERS) and not _goes_by_value(holder)):
        return _Role.LEAF
    return _Role.CONTAINER if jax.tree_util.is_tree_node(kind) else _Role.SETTING


def blank(outline: Outline) -> Any:
    """An empty object of the current trace. No constructor runs."""
    if outline.state is None:
        return outline.cls.from_metadata(None, {"hijax": False, "ref": False})
    node = object.__new__(outline.cls)
    vars(node)[_STATE] = outline.state.unflatten([])
    return node


def holds_one_array(outline: Outline) -> bool:
    """Whether this is of a variable whose value is its one leaf."""
    return outline.marks is None and outline.names[_Role.LEAF] == (_VALUE,)


def fill(
    node: Any,
    outline: Outline,
    settings: Iterable[object],
    leaves: Sequence[object],
    children: Iterable[object],
) -> None:
    """Give `node` these fields and no others. Flax refuses if it belongs to another trace."""
    by_role = iter(settings), iter(leaves), iter(children)
    fields: dict[str, object] = {}
    for names, items in zip(outline.names, by_role, strict=False):
        fields.update(zip(names, items, strict=False))
    for name, (structure, roles) in zip(outline.names[-1], outline.containers, strict=True):
        fields[name] = structure.unflatten([next(by_role[role]) for role in roles])
    if outline.marks is None:
        node.set_raw_value(fields.pop(_VALUE))
        object.__setattr__(node, "_var_metadata", fields)
        return
    node._check_valid_context(lambda: f"Cannot mutate {type(node).__name__} from another trace")
    own = vars(node)
    for name in own.keys() - fields.keys() - {_STATE}:
        del own[name]
    own.update(sorted(fields.items()))  # the order that NNX's own transforms give
    own[_MARKS] = outline.marks.table
