"""Whether a number stands for a constrained variable's value, or for its raw one.

It is the raw one, unless the target came from `sv.constrained`. A person who types a number means
the value, though. So the raw values that statevar hands out are noted here, and any others that
are given by path get a warning.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from statevar import _jax
from statevar._util.user_code import warn
from statevar.state.variable import Variable


class Marked:
    """A target whose variables are dealt with in the model's own terms. It is no step of a path."""

    def __init__(self, target: Any) -> None:
        self.target = target


def unmarked(target: Any) -> Any:
    return target.target if isinstance(target, Marked) else target


def has_transform(variable: object) -> bool:
    return isinstance(variable, Variable) and variable._form.transform is not None


#: The raw arrays that were handed out and are still in use, by id.
_raw_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_raw_arrays(arrays: Iterable[Any]) -> None:
    _raw_arrays.update({id(array): array for array in arrays})


#: The same for the values that a target from `sv.constrained` handed out.
_value_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: The signatures of mappings that `pure` has returned. They suit any model of the same kind.
_pure_mappings: set[int] = set()


def note_value_arrays(arrays: Iterable[Any]) -> None:
    _value_arrays.update({id(array): array for array in arrays})


def note_pure_mapping(keys: Collection[Any]) -> None:
    _pure_mappings.add(_signature(keys))


def warn_if_raw(values: Mapping[Variable, Any]) -> None:
    """`values` has what constrained variables are to have as their `.value`."""
    for variable, value in values.items():
        if any(id(leaf) in _raw_arrays for leaf in _arrays_in(value)):
            warn(
                f"The array for {variable._subject} is a raw one, from a checkpoint or from "
                "dict_data(), but sv.constrained takes it as the value. Give the target itself."
            )
            return


def _arrays_in(value: Any) -> list[Any]:
    leaves = jax.tree.leaves(value, lambda node: isinstance(node, Variable))
    return [leaf for leaf in leaves if not isinstance(leaf, Variable)]


def note_raw_mapping(variables: Iterable[Variable], keys: Collection[Any]) -> None:
    """Whatever is computed from a mapping with `jax.tree.map` has the same keys."""
    constrained = list(filter(has_transform, variables))
    signature = _signature(keys) if constrained else 0
    for variable in constrained:
        variable._watch_state.raw_mappings |= {signature}


def _signature(keys: Collection[Any]) -> int:
    return hash(frozenset(keys))


def warn_if_made_by_hand(raw: Mapping[Variable, Any], keys: Collection[Any] | None) -> None:
    """`raw` has what variables are to store. It came in a mapping with these keys, or in a list."""
    constrained = [v for v in raw if has_transform(v) and not v._watch_state.has_warned_of_raw]
    signature = _signature(keys) if constrained and keys is not None else None
    for variable in constrained:
        state = variable._watch_state
        arrays = _arrays_in(raw[variable])
        is_round_trip = signature is None or signature in state.raw_mappings
        if signature in _pure_mappings:
            is_round_trip |= all(isinstance(leaf, jax.Array) for leaf in arrays)
        is_value = any(type(leaf) in (int, float) or id(leaf) in _value_arrays for leaf in arrays)
        if is_value or not (is_round_trip or all(map(_was_handed_out, arrays))):
            for each in constrained:
                each._watch_state.has_warned_of_raw = True
            warn(
                f"What was given for {variable._subject} is taken as its raw, unconstrained value, "
                "so its .value will be another number. To give values in the model's own terms, "
                "use sv.constrained(target) as the target. Raw values that came from dict_data() "
                "are right as they are."
            )
            return


def _was_handed_out(array: Any) -> bool:
    """A copy counts too, such as one from `jax.device_get`. Integers are never constrained."""
    if id(array) in _raw_arrays or np.issubdtype(getattr(array, "dtype", float), np.integer):
        return True
    if not _is_known(array):
        return False
    alike = (raw for raw in list(_raw_arrays.values()) if _is_known(raw))
    return any(raw.shape == np.shape(array) and np.array_equal(raw, array) for raw in alike)


def _is_known(array: Any) -> bool:
    if isinstance(array, _jax.Tracer):
        return False
    return not isinstance(array, jax.Array) or (
        array.is_fully_addressable and not array.is_deleted()
    )
