"""Matching what code read from its closure with the functions that have that code.

Python does not say which function a frame runs, and all that one factory makes share their code.
We know a function's own values if the user's code called it or passed it on. For the others, the
notes have the values that were read, and each should turn up in some function.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Hashable, Iterable
from typing import Any

from statevar.graph.callables import closure_of
from statevar.guards.expectations import SCALARS
from statevar.guards.instructions import inner_code
from statevar.guards.notebook import Notebook
from statevar.guards.operands import users_code

#: By the id of a function or of code, and the name of a closure variable.
Values = dict[tuple[int, Hashable], object]


def note_use(notebook: Notebook, function: Any) -> None:
    """The user's code is about to call this object or to pass it on. It may be no function."""
    if users_code(function) and function.__closure__ and function not in notebook.closures:
        held = closure_of(function).items()
        notebook.add_closure(function, {name: one for name, one in held if type(one) in SCALARS})


def defined_in_trace(notebook: Notebook) -> set[int]:
    """The ids of the code from which the trace may have made functions."""
    return {id(inner) for code, _ in notebook.ran.values() for inner in inner_code(code)}


def lost_values(notebook: Notebook, functions: Iterable[types.FunctionType]) -> Values:
    """For code, a value that it read and that none of `functions` has now.

    Either another thread has changed it, or the function that has it is not among them.
    """
    holders: dict[Hashable, set[str]] = collections.defaultdict(set)
    for function in functions:
        for name, value in closure_of(function).items():
            holders[name, id(value)].add(function.__code__.co_qualname)
    lost: Values = {}
    defined = defined_in_trace(notebook)
    for code, _ in notebook.ran.values():
        if id(code) in defined:  # such a function may have come and gone
            continue
        facts = notebook.about(code)
        for key, note in facts.closure_reads.items():
            # What an inner function reads is noted under the code around it.
            is_held = any(name.startswith(code.co_qualname) for name in holders.get(key, ()))
            if not is_held and not notebook.may_have_changed(facts, note):
                lost.setdefault((id(code), note.key), note.value)
    return lost


def replaced_values(
    notebook: Notebook, functions: Iterable[types.FunctionType], lost: Values
) -> Values:
    """For a function, the lost value in whose place it has one that was never read."""
    replaced: Values = {}
    for function in functions:
        code = function.__code__
        for name, value in closure_of(function).items():
            was_read = (name, id(value)) in notebook.about(code).closure_reads
            if not was_read and (id(code), name) in lost:
                replaced[id(function), name] = lost[id(code), name]
    return replaced
