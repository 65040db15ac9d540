"""From the notes of a trace, and the reads that modules announced, to its guards."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from statevar._util.attributes import attribute, attributes
from statevar._util.user_code import is_users, users_bases, warn
from statevar.cells.watch_state import MEMBERS, HasWatchState, Observation, Reading, Watched
from statevar.guards import places
from statevar.guards.expectations import (
    Contents,
    Expectation,
    is_a,
    is_array,
    is_compared_array,
    is_plain,
    is_proxy,
    is_record,
    is_same_or_equal,
    items_of,
)
from statevar.guards.members import Members
from statevar.guards.notebook import Action, Extent, Notebook
from statevar.guards.of_code import CodeRules
from statevar.guards.of_data import follow_items, follow_object, guard_attribute
from statevar.guards.places import Guard, Place, Root
from statevar.guards.running import never_raising
from statevar.guards.survey import Found, Survey
from statevar.state.logs import MemberSearch
from statevar.state.module import Module
from statevar.state.variable import Parameter, TrainVar, Variable

#: A model has thousands of these, and there is seldom anything to look into.
_OUR_VARIABLES = Parameter, TrainVar, Variable


class Made(NamedTuple):
    guards: list[Guard]
    searches: list[Members]
    #: The code that ran. Its globals may hold a model, so they are reached through a root.
    code: list[tuple[types.CodeType, Place]]


def make_guards(
    notebook: Notebook | None,
    observations: Sequence[Observation],
    given: Sequence[object],
    new_refer: Callable[[], Callable[[object, Place | None], Any]],
) -> Made:
    """`given` has what the trace started from. With no notebook, only modules are watched."""
    while True:
        maker = _Maker(notebook, new_refer())
        assumed = len(maker.notebook.assumed)
        maker.make(observations, given)
        # Code that was only now assumed to run has added notes, on objects that we may have passed.
        if len(maker.notebook.assumed) == assumed:
            break
    _warn_of_counters(maker.survey)
    _poll_containers_once(maker.survey.guards, maker.searches)
    return Made(maker.survey.guards, maker.searches, maker.kept_code())


class _Maker:
    def __init__(
        self, notebook: Notebook | None, refer: Callable[[object, Place | None], Any]
    ) -> None:
        self._is_watching = notebook is not None
        self.notebook = notebook or Notebook(None)
        self.survey = Survey(self.notebook, refer)
        self.searches: list[Members] = []
        self._code = CodeRules(self.survey)
        self._opened: set[str] = set()
        #: The objects of which code may have taken an attribute without our seeing whose it was.
        self._passed: list[tuple[Found, Extent]] = []

    def make(self, observations: Sequence[Observation], given: Sequence[object]) -> None:
        survey, notebook = self.survey, self.notebook
        for observation in observations:
            self._guard_observed(observation)
        if not self._is_watching:
            return self._finish_without_notes(given)

        for obj in given:
            self._code.look_through(obj, self._unseen())
        for _, scope in list(notebook.ran.values()):
            survey.reach(survey.root(scope))
        for name in notebook.modules:
            if name in sys.modules and is_users(name):
                survey.reach(survey.root(sys.modules[name]), Extent.PASSED)
        for obj in filter(notebook.knows, notebook.exported.values()):
            survey.reach(survey.root(obj))
        self._look_into_pending()

        names = notebook.names_read_from_others(survey.starts)
        self._guard_by_names(names)
        self._code.reach_hidden_closures()
        self._guard_by_names(names)
        self._code.guard_values_in_closures()

    def _unseen(self) -> Extent:
        """The extent for an object that went to code which we may not have followed."""
        return Extent.PASSED if self.notebook.is_complete else Extent.PASSED | Extent.ASSUMED

    def _guard_observed(self, observation: Observation) -> None:
        owner, what, reading, value = observation
        survey = self.survey
        found = survey.root(owner)
        survey.reach(found)
        if what == MEMBERS and isinstance(owner, Module):
            self.searches.append(Members(owner, lambda obj: survey.refer(obj, None)))
            for member in self.searches[-1].current():  # a filter may have read their attributes
                survey.reach(survey.root(member))
            return
        if isinstance(owner, list | dict):
            return follow_items(survey, found, Extent.PASSED)

        is_followed = reading is Reading.BY_NAME and self.notebook.about(owner).has_any(
            (Action.READ, Action.KEPT, Action.SHOWN), ("attribute", what)
        )
        now = attribute(owner, what)
        is_replaced = not is_same_or_equal(value, now) and not hasattr(type(value), "__get__")
        if is_followed and not is_replaced:
            return  # the notes say which parts of the value were read
        step = places.ATTRIBUTES if what == "__dict__" else places.module_step(owner, what)
        extent = Extent.NOTHING if reading is Reading.REPLACED else self._unseen()
        guard = survey.guard(found, step, what, extent)
        if is_replaced:  # by another thread, since the function read it
            guard.expected = Expectation()
        if self._is_watching and users_bases(type(owner)) and what not in attributes(owner):
            self._code.guard_member(type(owner), what, extent)

    def _finish_without_notes(self, given: Sequence[object]) -> None:
        """A list or dict on a module is part of it, unless it is long and holds only data."""
        survey = self.survey
        for obj in given:
            if is_a(obj, HasWatchState):
                survey.root(obj)  # so that the trace goes when the object does
        while survey.pending:
            found, extent = survey.pending.popleft()
            if is_plain(found.value) and extent:
                is_short = len(found.value) <= 64
                if is_short or MemberSearch().holds_members(items_of(found.value)):
                    follow_items(survey, found, extent)

    def _look_into_pending(self) -> None:
        while self.survey.pending:
            found, extent = self.survey.pending.popleft()
            with never_raising(found.place):
                self._look_into(found, extent)

    def _look_into(self, found: Found, extent: Extent) -> None:
        obj, survey = found.value, self.survey
        if type(obj) is types.CodeType or (
            is_a(obj, types.ModuleType) and not is_users(obj.__name__)
        ):
            return
        facts = self.notebook.about(obj)
        if type(obj) in _OUR_VARIABLES and not (facts.reads or vars(obj) or obj._form.transform):
            return
        for note in list(facts.reads.values()):
            survey.guard_read(found, facts, note)

        if is_compared_array(obj):
            if extent:
                survey.guard_contents(found, Contents)
            return
        if is_array(obj):
            return
        if extent or is_a(obj, type):
            self._passed.append((found, extent))
        if is_proxy(obj):
            return self._code.look_through_proxy(obj, extent)
        if users_bases(type(obj)) or (is_a(obj, Module) and facts.reads):
            survey.guard(found, places.CLASS, extent=extent & Extent.ASSUMED)
        if is_a(obj, type):
            return self._code.follow_class(found, extent)
        if is_a(obj, Watched):
            return
        if isinstance(obj, Variable):
            return self._code.look_through(obj._form.transform)
        if callable(obj) or hasattr(type(obj), "__get__"):
            self._code.follow_callable(found, extent)
        if is_plain(obj):
            if extent:
                follow_items(survey, found, extent)
        elif extent and not is_a(obj, (types.ModuleType, types.FunctionType)):
            follow_object(survey, found, extent, self._opened)

    def _guard_by_names(self, names: dict[str, bool]) -> None:
        """Guard each attribute that was taken from an unknown object, on all that were passed on.

        In `copy.copy(cfg).rate` or `registry.lookup("cfg").rate` we do not see whose `rate` it is.
        `names` says for each whether the code copes with its absence.
        """
        self._look_into_pending()
        while self._passed:
            found, extent = self._passed.pop()
            with never_raising(found.place):
                self._guard_named(found, extent, names)
            self._look_into_pending()

    def _guard_named(self, found: Found, extent: Extent, names: dict[str, bool]) -> None:
        obj, of_value = found.value, Extent.PASSED | extent & Extent.ASSUMED
        if is_a(obj, type):
            for base in users_bases(obj):
                for name in names.keys() & vars(base).keys() - {"__dict__"}:
                    self._code.guard_member(obj, name, of_value)
                    self._code.guard_member(base, name, of_value)  # for `super().name`
            return
        # A module announces the reads that really happen.
        if is_proxy(obj) or (is_a(obj, Watched) and not extent & Extent.ASSUMED):
            return
        if "__dict__" in names and extent & Extent.PASSED and is_record(obj):
            self.survey.reach(found, Extent.REFLECTED)
        own = attributes(obj)
        may_gain = type(obj).__dictoffset__ and not callable(obj) and not is_a(obj, Variable)
        for name, is_optional in names.items():
            if name in own or (is_optional and may_gain):
                guard_attribute(self.survey, found, name, of_value)

    def kept_code(self) -> list[tuple[types.CodeType, Place]]:
        """Globals that belong to no file, as those of `exec`, are reached through a function."""
        survey = self.survey
        for _, function in self._code.functions.values():
            scope = function.__globals__
            root = survey.root(scope).place
            of_file = getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None)
            if scope is not of_file and isinstance(root, Root) and not root.is_weak:
                root.held = functools.partial(_globals_of, survey.refer(function, None))
                root.is_weak = True
        return [(code, survey.root(scope).place) for code, scope in self.notebook.ran.values()]


def _globals_of(function: Callable[[], Any]) -> dict[str, Any]:
    return getattr(function(), "__globals__", {})


def _poll_containers_once(guards: list[Guard], searches: list[Members]) -> None:
    """A step usually goes through `self.layers`, and searches it for variables too."""
    by_module = {id(search.module()): search for search in searches}
    for guard in guards:
        place = guard.parent
        if guard.step is places.ITSELF and guard.is_polled and isinstance(place, Guard):
            search = by_module.get(id(place.parent.current()))
            if search and place.step.namespace == "attribute" and not guard.is_own:
                items = items_of(place.current())
                if not any(map(is_plain, items)):
                    search.leave_to_guard(str(place.key))


def _warn_of_counters(survey: Survey) -> None:
    for counter in dict.fromkeys(survey.counters):
        warn(
            f"The function changes {counter} and computes with it. That happens only while it is "
            "traced, so every call or step gets the same number. Keep the number in an sv.Variable."
        )
