"""The chains of all the code that ran in one trace, put together."""

from __future__ import annotations

import collections
import types

from statevar.guards.bytecode import Use, Uses, uses_in
from statevar.guards.running import Ran, Run, inner_code


class CodeUses:
    """A chain from a global, a closure variable or `self` starts at an object that we can find.

    One from any other local does not. So an object that escapes is taken to be any of those locals:
    every attribute that some code takes from some unknown object is watched on it, if it has one.

    Attributes:
        of_unknown: What code does with the objects that we cannot name.
        by_name: What code does with an attribute of this name, of whatever object.
        assumed_names: Every name in the code that is only assumed to run.
        methods: The code that stands in a class, by the qualified name of that.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._variables: dict[tuple[int, int], dict[str, Use]] = {}
        self.of_unknown = Use()
        self.by_name: dict[str, Use] = collections.defaultdict(Use)
        self.assumed_names: set[str] = set()
        self.methods: dict[str, list[Ran]] = collections.defaultdict(list)
        for ran in run.code.values():
            code = ran.code
            known = {*code.co_freevars, _name_of_self(code)}
            self._add(uses_of(ran).of_results, is_known=False)
            for use in uses_of(ran).of_globals.values():
                self._add(use, is_known=True)
            for name, use in self.of_variables(ran).items():
                self._add(use, is_known=name in known)
                is_parameter = name in code.co_varnames[: code.co_argcount] and name not in known
                self.of_unknown.is_changed |= use.is_changed and is_parameter
            self.methods[code.co_qualname.rpartition(".")[0]].append(ran)
            if ran.is_assumed:
                self.assumed_names.update(code.co_names, code.co_freevars)

    def _add(self, root: Use, is_known: bool) -> None:
        self.of_unknown.is_reflected |= root.is_reflected and not is_known
        for name, use in root.below():
            self.by_name[name].merge(use)
            # Past its first step, any chain may pass a property or an object made in the trace.
            if not is_known or use is not root.attributes.get(name):
                self.of_unknown.attribute(name).merge(use)

    def ran(self, function: object) -> Ran | None:
        if not isinstance(function, types.FunctionType):
            return None
        return self.run.get(function.__code__, function.__globals__)

    def of_variables(self, ran: Ran) -> dict[str, Use]:
        """What the code does with its variables, and what the inner functions that ran do."""
        key = id(ran.code), id(ran.scope)
        if key not in self._variables:
            merged = self._variables[key] = collections.defaultdict(Use)
            for name, use in uses_of(ran).of_variables.items():
                merged[name].merge(use)
            for inner in inner_code(ran.code):
                if (inner_ran := self.run.get(inner, ran.scope)) is not None:
                    of_inner = self.of_variables(inner_ran)
                    for name in of_inner.keys() & inner.co_freevars:
                        merged[name].merge(of_inner[name])
        return self._variables[key]

    def of_self(self, ran: Ran) -> Use | None:
        """What a method does with its object. None if the code is no method, as far as we know."""
        name = _name_of_self(ran.code)
        return self.of_variables(ran)[name] if name else None


def uses_of(ran: Ran) -> Uses:
    return uses_in(ran.code, frozenset(ran.lines))


def _name_of_self(code: types.CodeType) -> str:
    """The first parameter, if `code` is that of a method. It may be any object otherwise."""
    *outer, _ = code.co_qualname.split(".")
    is_in_class = bool(outer) and not outer[-1].startswith("<")
    first = code.co_varnames[0] if code.co_argcount else ""
    return first if is_in_class and first in ("self", "cls") else ""
