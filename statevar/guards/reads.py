"""From what ran and what was observed in a trace to the guards on all that it may have read.

This happens once the trace has ended, so what the function itself changed counts for nothing.
"""

from __future__ import annotations

import builtins
import functools
import gc
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from statevar._util.user_code import is_users, warn
from statevar.cells.watch_state import MEMBERS, Observation, Reading
from statevar.guards.bytecode import ADDING, Use
from statevar.guards.code_uses import CodeUses, uses_of
from statevar.guards.members import Members
from statevar.guards.of_code import look_through
from statevar.guards.of_data import follow_items, look_into, read_module_attribute
from statevar.guards.places import GLOBAL, Guard, Place, Root
from statevar.guards.running import Ran, Run, inner_code
from statevar.guards.survey import ESCAPED, UNUSED, Survey
from statevar.state.containers import VarDict, VarList
from statevar.state.module import Module


class Code(NamedTuple):
    """Code that ran, kept without the globals that it ran in, which may hold a model."""

    code: types.CodeType
    scope: Root
    lines: set[int]


class Reads(NamedTuple):
    guards: list[Guard]
    searches: list[Members]
    code: list[Code]


def reads_of(
    run: Run,
    observations: Sequence[Observation],
    given: Sequence[object],
    new_refer: Callable[[], Callable[[object, Place | None], Any]],
) -> Reads:
    """`given` has what the trace started from: the function, and arguments that are no arrays."""
    run.assume_rules_defined_inside()
    while True:
        assumptions = run.assumptions
        survey = Survey(CodeUses(run), new_refer())
        ran = list(run.code.values())
        for obj in given:
            look_through(survey, obj, ESCAPED)
        for one in ran:
            _read_globals(survey, one)
        searches = _read_observed(survey, observations)
        _finish(survey)
        for function in _closures_not_met(survey, ran):
            look_through(survey, function, ESCAPED)
        _finish(survey)
        # Code that was found to matter has chains of its own, which may pass any of the objects.
        if run.assumptions == assumptions:
            for counter in survey.counters_in_use():
                warn(
                    f"The function changes {counter} and computes with it. That happens only while "
                    "it is traced, so every call or step gets the same number. Keep the number in "
                    "an sv.Variable."
                )
            return Reads(survey.guards, searches, _kept_code(survey, ran))


def _finish(survey: Survey) -> None:
    while survey.pending:
        look_into(survey, *survey.pending.popleft())


def _read_globals(survey: Survey, ran: Ran) -> None:
    uses, scope = uses_of(ran), survey.root(ran.scope)
    for name, use in uses.of_globals.items():
        if name in ran.scope or name not in vars(builtins):
            survey.read(scope, GLOBAL, name, use)
    package = ran.scope.get("__package__") or ""
    for name in uses.imports:
        # The bytecode that says whether an import is relative is not looked at.
        for full_name in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if full_name in sys.modules and is_users(full_name):
                survey.follow(survey.root(sys.modules[full_name]), ESCAPED)


def _read_observed(survey: Survey, observations: Sequence[Observation]) -> list[Members]:
    searches = []
    for owner, what, reading in observations:
        found = survey.root(owner)
        survey.follow(found, UNUSED)
        if isinstance(owner, VarList | VarDict):
            follow_items(survey, found, ESCAPED, is_polled=False)
        elif isinstance(owner, Module) and what == MEMBERS:
            searches.append(Members(owner, lambda obj: survey.refer(obj, None)))
            for member in searches[-1].current():  # a filter may have read their attributes
                survey.follow(survey.root(member), ESCAPED)
        else:
            is_named = reading < Reading.WHOLE and what in survey.uses.by_name
            use = survey.uses.by_name[what] if is_named else ESCAPED
            read_module_attribute(
                survey, owner, what, UNUSED if reading is Reading.REPLACED else use
            )
    return searches


def _closures_not_met(survey: Survey, ran: list[Ran]) -> list[types.FunctionType]:
    """Those that a library holds out of our sight. Finding them takes a search of all objects."""
    made_inside = {id(inner) for one in ran for inner in inner_code(one.code)}
    missing = []
    for one in ran:
        if id(one.code) not in made_inside and id(one.code) not in survey.entered:
            variables = survey.uses.of_variables(one)
            names = (variables.keys() & one.code.co_freevars) - {"__class__"}
            if any(_may_be_read(variables[name]) for name in names):
                missing.append(one.code)
    holders = gc.get_referrers(*missing) if missing else ()
    functions = [holder for holder in holders if isinstance(holder, types.FunctionType)]
    found = {id(function.__code__) for function in functions}
    for code in missing:
        if id(code) not in found and gc.get_freeze_count():  # the search skips what is frozen
            warn(
                f"A change to what {code.co_qualname} closes over will not be seen: only a library "
                "holds it, and gc.freeze() has hidden it. Call gc.unfreeze() before this call."
            )
    return functions


def _may_be_read(use: Use) -> bool:
    return use.escapes or use.is_measured or bool(use.items or use.attributes.keys() - ADDING)


def _kept_code(survey: Survey, ran: list[Ran]) -> list[Code]:
    """Globals that belong to no file, as those of `exec`, are reached through a function."""
    for function in survey.entered.values():
        scope = function.__globals__
        root: Any = survey.root(scope).place
        of_file = getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None)
        if scope is not of_file and isinstance(root, Root) and not root.is_weak:
            root.held = functools.partial(_globals_of, survey.refer(function, None))
            root.is_weak = True
    return [Code(one.code, survey.root(one.scope).place, one.lines) for one in ran]  # type: ignore[arg-type]


def _globals_of(function: Callable[[], Any]) -> dict[str, Any]:
    return getattr(function(), "__globals__", {})
