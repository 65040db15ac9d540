"""What one unwrapped NNX object holds, and how to put that into another. It imports no Flax.

As a pytree, an NNX object would lose its ties and its identity, so it is read field by field.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from statevar._util import trees
from statevar._util.settings_key import is_same_setting
from statevar._util.trees import Stateful, Structure, TreeDef

#: NNX's own attributes: the trace in which an object may change, and which fields are data.
_STATE, _MARKS = "_pytree__state", "_pytree__nodes"
#: The field of a variable that has its value. The others are its metadata.
_VALUE = "<value>"

_ARRAYS = (jax.Array, np.ndarray, jax.Ref, jax.ShapeDtypeStruct, Stateful)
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


class _Container(NamedTuple):
    """A field that is a pytree, with the role of each of its leaves."""

    structure: Structure
    roles: tuple[_Role, ...]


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
    names: tuple[str, ...]
    roles: tuple[_Role | _Container, ...]
    #: A variable has neither of these.
    marks: _Marks | None
    state: TreeDef | None


class Record(NamedTuple):
    """An NNX object as it was at one moment.

    Attributes:
        settings: What is static, such as a layer's sizes and a variable's metadata.
        leaves: The arrays, and any of statevar's own objects.
        children: The NNX objects that it holds.
    """

    outline: Outline
    settings: list[Any]
    leaves: list[Any]
    children: list[Any]

    def differs_only_in_leaves(self, other: Record) -> bool:
        return (
            self.outline == other.outline
            and all(map(operator.is_, self.children, other.children))
            and all(map(is_same_setting, self.settings, other.settings))
        )


def record_of(node: Any) -> Record:
    pytree, variable = nnx_classes()
    data: Container[str]
    if variable in type(node).__mro__:
        fields, data, marks, state = node.get_metadata(), (_VALUE,), None, None
        fields[_VALUE] = node.get_raw_value()
    else:
        marks, state = _Marks.of(getattr(node, _MARKS)), jax.tree.structure(getattr(node, _STATE))
        fields, data = vars(node).copy(), marks.data
        fields.pop(_MARKS, None)
        del fields[_STATE]
    # In a class with `pytree=False` no field is marked, and each goes by what it holds.
    is_unmarked = marks is not None and not node._pytree__is_pytree
    names = tuple(sorted(fields))
    by_role: tuple[list[Any], ...] = [], [], []

    def add(item: object, leaf_types: tuple[type, ...]) -> _Role:
        bases, role = type(item).__mro__, _Role.SETTING
        if pytree in bases or variable in bases:
            role = _Role.CHILD
        elif isinstance(item, leaf_types):
            role = _Role.LEAF
        by_role[role].append(item)
        return role

    roles: list[_Role | _Container] = []
    leaf_types = _ARRAYS if is_unmarked else _ARRAYS + _NUMBERS
    for name in names:
        value = fields[name]
        if name not in data and not is_unmarked:
            by_role[_Role.SETTING].append(value)
            roles.append(_Role.SETTING)
        elif jax.tree_util.is_tree_node(type(value)) and not is_nnx(value):
            items, structure = trees.flatten(value, (Stateful, pytree, variable))
            roles.append(_Container(structure, tuple(add(item, leaf_types) for item in items)))
        else:
            roles.append(add(value, leaf_types))
    return Record(Outline(type(node), names, tuple(roles), marks, state), *by_role)


def blank(outline: Outline) -> Any:
    """An empty object of the current trace. No constructor runs."""
    if outline.state is None:
        return outline.cls.from_metadata(None, {"hijax": False, "ref": False})
    node = object.__new__(outline.cls)
    vars(node)[_STATE] = outline.state.unflatten([])
    return node


def fill(
    node: Any,
    outline: Outline,
    settings: Iterable[object],
    leaves: Sequence[object],
    children: Iterable[object],
) -> None:
    """Give `node` these fields and no others. Flax refuses if it belongs to another trace."""
    by_role = iter(settings), iter(leaves), iter(children)
    fields = {}
    for name, role in zip(outline.names, outline.roles, strict=True):
        if isinstance(role, _Container):
            fields[name] = role.structure.unflatten([next(by_role[each]) for each in role.roles])
        else:
            fields[name] = next(by_role[role])
    if outline.marks is None:
        node.set_raw_value(fields.pop(_VALUE))
        object.__setattr__(node, "_var_metadata", fields)
        return
    node._check_valid_context(lambda: f"Cannot mutate {type(node).__name__} from another trace")
    own = vars(node)
    for name in own.keys() - fields.keys() - {_STATE}:
        del own[name]
    own.update(fields)
    own[_MARKS] = outline.marks.table
