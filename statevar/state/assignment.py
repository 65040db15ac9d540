"""What it means to assign something over a module's variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from statevar._jax import Tracer
from statevar._util.trees import is_stateful
from statevar._util.user_code import warn
from statevar.cells.cell import Cell
from statevar.cells.convert import Placeholder
from statevar.cells.frames import current_frame, peek
from statevar.cells.watch_state import Watched
from statevar.state.forms import is_array_data
from statevar.state.logs import is_plain_container
from statevar.state.stored import write_stored
from statevar.state.variable import Variable
from statevar.state.view import VariableView
from statevar.state.walk import contents, is_container, walk

#: The way from an attribute down through its containers.
Keys: TypeAlias = tuple[Any, ...]


def assign_values(old: object, new: object) -> bool:
    """If `attribute = new` means new values for the variables in `old`, assign them and say so."""
    if isinstance(old, Variable) and _is_value_for(old, new):
        old.value = new
        return True
    pairs = None if new is old else _rebuilt_copies(old, new)
    if pairs:
        write_stored([old for old, _ in pairs], [copy._read_stored() for _, copy in pairs])
    return bool(pairs)


def _is_value_for(variable: Variable, new: object) -> bool:
    return is_array_data(new) or (variable._form.structure is not None and _is_data(new))


def _rebuilt_copies(old: Any, new: Any) -> list[tuple[Variable, Variable]] | None:
    """Each variable with its copy, if `new` is `old` with just such copies in it."""
    if not is_container(old) and not isinstance(old, Variable):
        return None
    pairs, pending = [], [(old, new)]
    entered = set()
    while pending:
        old, new = pending.pop()
        if _is_rebuilt_copy(new, old):
            pairs.append((old, new))
        elif _is_alike(old, new) and id(old) not in entered:
            entered.add(id(old))
            olds, news = dict(contents(old)), dict(contents(new))
            if olds.keys() != news.keys():
                return None
            pending += [(item, news[key]) for key, item in olds.items()]
        elif new is not old:
            return None
    return pairs


def _is_alike(old: Any, new: Any) -> bool:
    return is_container(old) and type(new) is type(old) and len(new) == len(old)


def _is_rebuilt_copy(new: Any, old: Any) -> bool:
    """`stop_gradient(v)` and `jax.tree.map(f, v)` give a new variable where an array was meant."""
    if not isinstance(old, Variable) or isinstance(old, VariableView) or type(new) is not type(old):
        return False
    if not new._watch_state.is_rebuilt or new._watch_state.owners or new is old:
        return False
    is_alike = new._form == old._form
    return is_alike and all(map(_fits, old._cells, new._cells))


def _fits(old: Cell, new: Cell) -> bool:
    mine, theirs = peek(old, current_frame()), peek(new, current_frame())
    if isinstance(theirs.value, Placeholder) or mine.aval is None:
        return False
    is_placed_alike = isinstance(theirs.value, Tracer) or mine.layout == theirs.layout
    is_typed_alike = (mine.aval.shape, mine.aval.dtype) == (theirs.aval.shape, theirs.aval.dtype)
    return is_placed_alike and is_typed_alike


def variable_places(value: object) -> list[Keys]:
    """Where an attribute's value has variables, directly or in containers."""
    visits = walk(value, enters=is_container)
    return [visit.keys() for visit in visits if isinstance(visit.node, Variable)]


def warn_if_variables_drop_out(owner: Watched, name: str, places: list[Keys], new: object) -> None:
    """The attribute had variables in these places. To put a layer or None there is no mistake."""
    for keys in places:
        found = _at(new, keys)
        if _is_data(found):
            path = f"{type(owner).__name__}.{name}" + "".join(f"[{key!r}]" for key in keys)
            kind = "an array" if isinstance(found, jax.Array) else f"a {type(found).__name__}"
            warn(
                f"The variable {path} was replaced by {kind}, which is not "
                "trained, saved or updated by transforms. Assign an array to the variable's "
                ".value. If the variable is meant to go, `del` the attribute first."
            )
            return


def warn_if_items_were_replaced(owner: Watched, children: Mapping[str, object]) -> None:
    """A plain list or dict does not announce `items[key] = array`, so each search looks."""
    state = owner._watch_state
    known, state.variable_places = state.variable_places, {}
    for name, child in children.items():
        if is_plain_container(child):
            warn_if_variables_drop_out(owner, name, known.get(name, []), child)
            state.variable_places[name] = variable_places(child)


def _at(value: Any, keys: Keys) -> object:
    """What is at the end of the way, or what blocks it."""
    for key in keys:
        if isinstance(value, dict):
            value = dict.get(value, key)
        elif isinstance(value, list | tuple) and not is_stateful(value):
            value = value[key] if isinstance(key, int) and key < len(value) else None
    return value


def _is_data(value: object) -> bool:
    """Arrays and numbers, also as a quantity, a sparse matrix or any other pytree."""
    if is_stateful(value) or value is None:
        return False
    leaves = jax.tree.leaves(value, is_stateful)
    is_array = [
        is_array_data(leaf) or (hasattr(leaf, "dtype") and hasattr(leaf, "shape"))
        for leaf in leaves
    ]
    return any(is_array) and not any(map(is_stateful, leaves))
