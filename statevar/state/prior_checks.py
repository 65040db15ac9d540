"""What may be given as `prior=`, and keeping a prior tied to the variables that it reads."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import types
import weakref
from typing import Any

from statevar._util.attributes import attributes
from statevar._util.trees import Stateful, is_stateful, leaves
from statevar._util.user_code import is_users, warn

#: How many calls may lie between a distribution's constructor and its look at an argument.
_DEEPEST_HELPER = 7

#: By the id of each living distribution, the variables that its constructor was given.
_given: dict[int, list[weakref.ref[Any]]] = {}


def is_prior_function(prior: Any) -> bool:
    if isinstance(prior, type) or not callable(prior):
        return False
    try:
        inspect.signature(prior).bind()
    except (TypeError, ValueError):
        return False
    return True


def check_prior(prior: object, subject: object) -> None:
    if isinstance(prior, type) or not (hasattr(prior, "log_prob") or is_prior_function(prior)):
        raise TypeError(
            f"The prior of {subject} must be an object with a method log_prob, such as a "
            "distribution of NumPyro or Distrax, or a function of no arguments that returns one, "
            f"but got {prior!r:.60}."
        )
    if _given and hasattr(prior, "log_prob"):
        _warn_of_copied_variables(prior, subject, set())


def copied_prior(prior: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """A deep copy in which a function reads the copied model, as a bound method does.

    Python's own would share the function, so the copy's prior would follow the original.
    """
    if id(prior) in memo:
        return memo[id(prior)]
    if not (prior.__closure__ or prior.__defaults__ or prior.__kwdefaults__):
        return prior
    closure = prior.__closure__ or ()
    cells = tuple(types.CellType() for _ in closure)
    twin = memo[id(prior)] = types.FunctionType(prior.__code__, prior.__globals__, closure=cells)
    for old, new in zip(closure, cells, strict=True):
        with contextlib.suppress(ValueError):  # its name is not bound yet
            new.cell_contents = _copied_if_stateful(old.cell_contents, memo)
    twin.__defaults__ = tuple(_copied_if_stateful(x, memo) for x in prior.__defaults__ or ())
    keywords = (prior.__kwdefaults__ or {}).items()
    twin.__kwdefaults__ = {name: _copied_if_stateful(x, memo) for name, x in keywords}
    return twin


def _copied_if_stateful(held: Any, memo: dict[int, Any]) -> Any:
    if isinstance(held, types.FunctionType):
        return copied_prior(held, memo) if is_users(held.__module__) else held
    owner = held.__self__ if isinstance(held, types.MethodType) else held
    has_state = any(map(is_stateful, leaves(owner, is_stateful)))
    return copy.deepcopy(held, memo) if has_state else held


def note_if_given_to_distribution(variable: object) -> None:
    """A constructor asks each parameter for its shape, or converts it, and may then copy it."""
    frame: types.FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST_HELPER):
        if frame is None:
            return
        if frame.f_code.co_name == "__init__":
            made = frame.f_locals.get("self")
            if (
                hasattr(type(made), "log_prob")
                and hasattr(type(made), "__weakref__")
                and not isinstance(made, Stateful)
            ):
                if id(made) not in _given:
                    weakref.finalize(made, _given.pop, id(made), None)
                _given.setdefault(id(made), []).append(weakref.ref(variable))
            return
        frame = frame.f_back


def _warn_of_copied_variables(distribution: object, subject: object, seen: set[int]) -> None:
    seen.add(id(distribution))
    parts = list(attributes(distribution).values())
    for ref in _given.pop(id(distribution), ()):
        if (variable := ref()) is not None and not any(part is variable for part in parts):
            warn(
                f"The prior of {subject} has copied the value that {variable._subject} had when "
                "the prior was made. It will not follow that variable, or give it a gradient. For "
                f"that, write prior=lambda: {type(distribution).__name__}(...). If the copy is "
                "meant, pass the variable's .value."
            )
            return
    for part in parts:
        if hasattr(type(part), "log_prob") and id(part) not in seen:
            _warn_of_copied_variables(part, subject, seen)
