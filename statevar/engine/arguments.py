"""Splitting a call's arguments into arrays, which are traced, and the rest, which are not."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import jax
import numpy as np

from statevar import _jax
from statevar._util.settings_key import equality_key, identity_key
from statevar._util.trees import PyTree, Stateful, Structure, TreeDef, is_stateful
from statevar.cells.convert import is_numeric
from statevar.engine.nnx_graphs import Copies, NnxStructure, flatten
from statevar.engine.nnx_records import is_nnx

T = TypeVar("T", int, str)

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]


class Static:
    """Marks a leaf that is handed to the function as it is."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class ById(Static):
    """A static leaf that only the same object matches."""

    __slots__ = ()


_NOT_TRACED = (Stateful, Static)
#: Learnt from calls, since making an array would start a backend.
array_types: set[type] = set()
_PLAIN_SETTINGS = frozenset({type(None), bool, int, str})


class Split:
    """A pytree as its arrays, and a way to put others in their places.

    Attributes:
        structure: Its structure, in which a module, a variable or a static argument is one leaf.
        leaves: All of its leaves.
        arrays: The leaves that are traced.
        places: Where each of those is among the leaves.
        nnx_objects: The unwrapped NNX objects in it, whose arrays are among the leaves.
    """

    __slots__ = ("arrays", "leaves", "nnx_objects", "places", "structure")

    def __init__(self, value: PyTree, copies: Copies | None = None, *, apart: bool = False) -> None:
        """`copies` and `apart` concern unwrapped NNX objects, and are as in `flatten`."""
        flattened = flatten(value, copies, with_changes=False, apart=apart)
        self.leaves, self.structure, self.nnx_objects = flattened
        self.places = [i for i, leaf in enumerate(self.leaves) if not isinstance(leaf, _NOT_TRACED)]
        self.arrays = [self.leaves[i] for i in self.places]

    @property
    def tree(self) -> TreeDef:
        return self.structure.tree

    def check(self, what: str = "argument") -> Self:
        """Refuse what JAX cannot trace, with advice that suits statevar."""
        for array in self.arrays:
            if not is_numeric(array) and not isinstance(array, jax.ShapeDtypeStruct | jax.Ref):
                raise TypeError(
                    f"Cannot trace the {what} {array!r:.60} of type {type(array).__name__}. Pass "
                    "arrays, variables and sv.Modules; close over anything else. With sv.jit and "
                    "sv.remat you can also name it in static_argnums or static_argnames."
                )
        return self

    def join(self, arrays: Sequence[object]) -> PyTree:
        """The pytree again, with `arrays` in place of its own."""
        return self.structure.unflatten(self.leaves_with(arrays))

    def take_arrays(self) -> list[Any]:
        """The arrays, of which this then keeps none. They must not outlive their trace."""
        arrays, self.arrays, self.nnx_objects = self.arrays, [], ()
        self.leaves = [leaf if is_stateful(leaf) else None for leaf in self.leaves]
        return arrays

    def leaves_with(self, arrays: Sequence[object]) -> list[object]:
        leaves = [leaf.value if isinstance(leaf, Static) else leaf for leaf in self.leaves]
        for place, array in zip(self.places, arrays, strict=True):
            leaves[place] = array
        return leaves

    def lend(self, arrays: Sequence[object]) -> tuple[PyTree, Copies | None]:
        """`join`, for a function that may change the NNX objects. It gets copies of those."""
        if not isinstance(self.structure, NnxStructure):
            return self.join(arrays), None
        value, nodes = self.structure.make(self.leaves_with(arrays))
        return value, Copies(self.structure, nodes)

    def write_back(self, written: dict[int, Any]) -> None:
        """Give the NNX objects what `Copies.written` found in their copies."""
        if written and isinstance(self.structure, NnxStructure):
            self.structure.write_back(self.nnx_objects, written)

    def has_structure_of(self, other: Split) -> bool:
        """Dicts may be in another order."""
        mine, theirs = self.structure, other.structure
        if not isinstance(mine, NnxStructure) or not isinstance(theirs, NnxStructure):
            return type(mine) is type(theirs) and mine.tree == theirs.tree
        is_laid_out_alike = (mine.outer.tree, mine.layout()) == (theirs.outer.tree, theirs.layout())
        return is_laid_out_alike and equality_key(mine.settings()) == equality_key(
            theirs.settings()
        )

    def describe(self) -> str:
        """The structure, for messages."""
        if not isinstance(self.structure, NnxStructure):
            return str(self.tree)
        names = ", ".join(dict.fromkeys(plan.outline.cls.__name__ for plan in self.structure.plans))
        return (
            f"{self.structure.outer.tree}, with unwrapped NNX objects ({names}) whose attributes "
            "and ties count too, unless you wrap them with sv.from_nnx"
        )

    def objects(self) -> list[object]:
        """All but the arrays that the function is handed, with the classes of pytrees."""
        found = [leaf.value for leaf in self.leaves if isinstance(leaf, Static)]
        found += filter(is_stateful, self.leaves)
        if isinstance(self.structure, NnxStructure):
            found += set(map(type, self.nnx_objects))
            found += (x for x in self.structure.settings() if type(x) not in _PLAIN_SETTINGS)
        pending = [self.tree]
        while pending:
            node = pending.pop()
            found += node.node_data() or ()
            pending += node.children()
        return found

    def key(self, held: list[object]) -> Hashable:
        """Equal for calls that may share a trace. Objects named by id are added to `held`."""
        return self._structure_key(held), *[_leaf_key(leaf, held) for leaf in self.leaves]

    def key_without_arrays(self, held: list[object]) -> Hashable:
        """The same, for calls with arrays of any type."""
        others = [_leaf_key(x, held) if isinstance(x, _NOT_TRACED) else None for x in self.leaves]
        return self._structure_key(held), *others

    def _structure_key(self, held: list[object]) -> Hashable:
        structure = self.structure
        if not isinstance(structure, NnxStructure):
            return structure
        settings = structure.settings()
        keys = [x if type(x) in _PLAIN_SETTINGS else _setting_key(x, held) for x in settings]
        return structure.outer, structure.layout(), *keys, *map(type, settings)


def entry_for_each_leaf(
    prefix: PyTree, structure: Structure | NnxStructure, option: str
) -> list[Any]:
    """Spell out an option such as `in_axes`, of which one entry may stand for a whole subtree."""
    entries: list[Any] = [None] * structure.tree.num_leaves

    def repeat(entry: object, subtree: PyTree) -> None:
        refuse_nnx_option(entry, option)
        for number in jax.tree.leaves(subtree):
            entries[number] = entry

    # The option may go down into an NNX object, as if that were a pytree.
    is_deep = isinstance(flatten(prefix).structure, NnxStructure)
    try:
        numbered = (structure if is_deep else structure.tree).unflatten(range(len(entries)))
        jax.tree.map(repeat, prefix, numbered, is_leaf=lambda entry: entry is None)
    except ValueError as error:
        raise ValueError(
            f"{option}={prefix} does not match {structure.tree}, in which a module is one leaf: "
            f"{error}"
        ) from None
    return entries


def refuse_nnx_option(given: object, option: str) -> None:
    if type(given).__module__.startswith("flax.nnx.transforms"):
        raise TypeError(
            f"{option} takes no nnx.{type(given).__name__}. Keep NNX's own transform here, which "
            "works inside statevar's. Or wrap the model with sv.from_nnx, and select its variables "
            "with wrt=, mapped= or sv.shard."
        )


def _setting_key(setting: object, held: list[object]) -> object:
    """Of an attribute that NNX counts as static, which need not be hashable."""
    # The first two cases are short cuts, for what each layer has several of.
    if isinstance(setting, (types.FunctionType, type)):
        held.append(setting)
        return id(setting)
    if type(setting) is float:
        return repr(setting)
    try:
        return _static_key(setting, held)
    except ValueError:
        return identity_key(setting, held)


def _leaf_key(leaf: Any, held: list[object]) -> object:
    if type(leaf) in array_types:
        return leaf.aval
    if isinstance(leaf, Stateful):
        held.append(leaf)
        return id(leaf)
    if isinstance(leaf, ById):
        return ById, identity_key(leaf.value, held)
    if isinstance(leaf, Static):
        return Static, _static_key(leaf.value, held)
    if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf.shape, leaf.dtype, _jax.is_weak(leaf)
    if isinstance(leaf, jax.Array):
        array_types.add(type(leaf))
    return leaf.aval if isinstance(leaf, jax.Array | jax.Ref) else type(leaf)


def _static_key(obj: Any, held: list[object]) -> object:
    """As in JAX, a static argument that defines `==` shares a trace with those that it equals."""
    if isinstance(obj, tuple):
        return type(obj), *[_static_key(item, held) for item in obj]
    by_id: list[object] = []
    key = identity_key(obj, by_id)
    is_opaque = bool(by_id) and by_id[0] is obj  # and so no number, method or container
    if not is_opaque or is_stateful(obj) or type(obj).__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        held += by_id
        return key
    try:
        hash(obj)
    except TypeError:
        raise ValueError(
            f"A static argument must be hashable, but got {type(obj).__name__}. "
            "Use a tuple, or a frozen dataclass with no list or dict in it, or close over it."
        ) from None
    # Equality would not tell a field of 1 from one of 1.0.
    fields = dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else ()
    return type(obj), obj, *[type(getattr(obj, field.name)) for field in fields]


def mark_static(
    args: Args,
    kwargs: Kwargs,
    positions: Collection[int] = (),
    names: Collection[str] = (),
    is_method: bool = False,
) -> tuple[Args, Kwargs]:
    """The arguments with the static ones wrapped, so that `Split` leaves them alone."""
    marked = list(args)
    for i, arg in enumerate(args):
        if i in positions or i - len(args) in positions:
            marked[i] = Static(arg)
        elif i == 0 and is_method and _is_ordinary_object(arg):
            marked[i] = ById(arg)  # such a `self` is passed by reference, like a module
    keywords = {name: Static(arg) if name in names else arg for name, arg in kwargs.items()}
    return tuple(marked), keywords


def _is_ordinary_object(value: object) -> bool:
    is_leaf = not is_stateful(value) and not is_nnx(value) and jax.tree_util.all_leaves([value])
    return is_leaf and not is_numeric(value)


def as_tuple(given: T | Iterable[T] | None) -> tuple[T, ...]:
    """An option such as `argnums`, which may be one item, several or None."""
    if given is None:
        return ()
    return (given,) if isinstance(given, int | str) else tuple(given)
