"""Keeping up with one call of a user's function, instruction by instruction.

Python tells us which instruction comes next, but not what is on its stack. So a `Follower` keeps a
stack of its own. For `x * cfg["rate"]` it pushes the objects that `x` and `cfg` name, looks up the
item, and notes that of this dict, only this key was read. An object that goes to code which we do
not follow is noted as passed, and then all of it counts as read.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from statevar._util.attributes import MISSING, class_attribute
from statevar._util.user_code import is_settings_library, is_users
from statevar.guards import calls, closures, operands, places
from statevar.guards.expectations import SCALARS, is_a, is_plain, is_value
from statevar.guards.instructions import Instruction, Operation, instructions_of
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note, Notebook, key_of
from statevar.guards.operands import Operand
from statevar.guards.stack import NULL, REFLECTED, WHOLE, Stack

#: We work these out, since a key is often made with them, as in `layers[i - 1]`.
_OPERATORS = {"+": operator.add, "-": operator.sub}


class Follower(Stack):
    """The methods that take an `Operation` do to our stack what Python does to its own."""

    def __init__(
        self,
        notebook: Notebook,
        code: types.CodeType,
        scope: dict[str, Any],
        variables: Callable[[], Mapping[str, Any]],
        enclosing: Iterable[types.CodeType] = (),
        *,
        is_assumed: bool = False,
    ) -> None:
        """Start at the top of `code`.

        Args:
            notebook: Takes the notes.
            code: The code to follow.
            scope: Its globals.
            variables: Gives its locals and closure variables as they are now.
            enclosing: The functions around it that have run, from which it got its closure.
            is_assumed: Whether the code is not really running, so that no call will be followed.
        """
        super().__init__(notebook, is_assumed)
        self.code, self._scope, self._variables = code, scope, variables
        self._enclosing = list(enclosing)
        self._instructions = instructions_of(code)

    def advance(self, offset: int) -> Instruction | None:
        """The last instruction has run, and the one at `offset` is about to."""
        instruction = self._instructions.get(offset)
        if instruction is not None:
            self._finish_instruction(offset)
            for operation in instruction.operations:
                getattr(self, operation.name)(operation)
        return instruction

    def assume_all(self) -> None:
        """Go through all of the code once, whichever way its branches would go."""
        for offset, instruction in self._instructions.items():
            if instruction.is_jump_target:
                self.stop()
            self.advance(offset)
            if self.returned is not None:
                self.use(self.returned)
        self.stop()

    # Reads.

    def load_local(self, operation: Operation) -> None:
        name = operation.argument
        notes = tuple(Note(Action.READ, *place) for place in self._closure_places(name))
        source = notes[-1] if notes else None
        if source is not None and self._is_assumed and name not in self._variables():
            for note in notes:
                note.extent = Extent.PASSED | Extent.ASSUMED
        fetch = functools.partial(_variable, self._variables, name)
        self._push(Operand(UNKNOWN, notes, source, fetch=fetch))

    def _closure_places(self, name: str) -> list[tuple[Any, places.Step, str]]:
        """We cannot see which function is running, so notes on a closure go under its code."""
        found = []
        for code in self.code, *self._enclosing:
            if name not in code.co_freevars:
                break
            step = places.closure_variable(code.co_freevars.index(name))
            found.append((key_of(code), step, name))
        return found

    def load_global(self, operation: Operation) -> None:
        name = operation.argument
        if operation.effect == 2:
            self._push(NULL)
        is_class_body = (
            not self.code.co_flags & inspect.CO_OPTIMIZED and self._variables() is not self._scope
        )
        if is_class_body and name in self._variables():
            return self._push(Operand(self._variables()[name]))
        if name not in self._scope and name in vars(builtins):
            return self._push(Operand(vars(builtins)[name]))
        self._push(operands.read(Operand(), self._scope, places.GLOBAL, name))

    def load_attribute(self, operation: Operation) -> None:
        holder, name = self._pop(), operation.argument
        if operation.effect == 1:
            self._push(NULL)
        module = holder.value
        if not is_a(module, types.ModuleType) or is_users(module.__name__):
            return self._push(operands.attribute(holder, name), holder)
        # What a library's module holds is taken to stay, but it may be an object with settings.
        value = vars(module).get(name, UNKNOWN)
        is_code = is_a(value, (type, types.ModuleType, types.FunctionType))
        if not is_code and value is not UNKNOWN and is_settings_library(module.__name__):
            self._notebook.exported[id(value)] = value
        self._push(Operand(value, holder.notes))

    def load_from_super(self, operation: Operation) -> None:
        self._use_super(self._pop_many(3))
        self.load_attribute(operation._replace(effect=operation.effect + 2))

    def load_by_name(self, operation: Operation) -> None:
        self.use_all()
        self._notebook.add(operands.unknown_attribute(Operand(), operation.argument).notes)

    def import_module(self, operation: Operation) -> None:
        self.use_all()
        name, package = operation.argument, self._scope.get("__package__") or ""
        # Whether the import is relative is not looked at.
        self._notebook.modules |= {name, name.partition(".")[0], f"{package}.{name}".rstrip(".")}

    def load_item(self, operation: Operation) -> None:
        holder, key = self._pop_many(2)
        self._push_part(holder, key, "__getitem__", places.ITEM)

    def contains(self, operation: Operation) -> None:
        key, holder = self._pop_many(2)
        self._push_part(holder, key, "__contains__", places.CONTAINS)
        self._push(Operand(UNKNOWN, self._pop().notes))  # it may be `not in`

    def _push_part(self, holder: Operand, key: Operand, method: str, step: places.Step) -> None:
        both = Operand(holder.value, holder.notes + self._passed([key]))
        part = operands.by_method(both, method, step, key.value)
        self._push(part or Operand(UNKNOWN, self._passed([both])), holder)

    def iterate(self, operation: Operation) -> None:
        items_are_followed = operation.argument and not self._is_assumed
        self.use(self._pop(), Extent.ITEMS if items_are_followed else WHOLE)
        self._push(Operand())

    # Computing and branching.

    def compute(self, operation: Operation) -> None:
        symbol, given = operation.argument or "", self._pop_many(1 - operation.effect)
        values = [operand.value for operand in given]
        is_formatting = symbol == "%" and type(values[0]) is str
        notes = self._passed(given, REFLECTED if is_formatting else Extent.PASSED)
        if symbol.endswith("=") and (is_plain(values[0]) or is_a(values[0], np.ndarray)):
            notes += (Note(Action.CHANGED, key_of(values[0])),)
        is_known = symbol in _OPERATORS and {*map(type, values)} == {int}
        is_joined = symbol == "+" and {*map(type, values)} == {str}
        result = _OPERATORS[symbol](*values) if is_known or is_joined else UNKNOWN
        self._push(Operand(result, notes))

    def build_tuple(self, operation: Operation) -> None:
        given = self._pop_many(operation.argument)
        values = tuple(operand.value for operand in given)
        self._push(Operand(values if is_value(values) else UNKNOWN, self._passed(given)))

    def build_text(self, operation: Operation) -> None:
        """A piece of an f-string, or the whole."""
        given = self._pop_many(1 - operation.effect)
        notes = self._passed(given, REFLECTED)
        is_known = operation.argument and all(type(one.value) in (str, int) for one in given)
        text = "".join(str(one.value) for one in given) if is_known else UNKNOWN
        self._push(Operand(text, notes))

    def extend(self, operation: Operation) -> None:
        self._notebook.add(self._passed(self._pop_many(-operation.effect), WHOLE))

    def compare_identity(self, operation: Operation) -> None:
        left, right = self._pop_many(2)
        if right.value is None and not right.notes:
            left = operands.asked(left, "is_none")
        self._push(Operand(UNKNOWN, left.notes + right.notes))

    def test_truth(self, operation: Operation) -> None:
        self._push(Operand(UNKNOWN, self._notes_for_truth(self._pop())))

    def _notes_for_truth(self, operand: Operand) -> tuple[Note, ...]:
        if type(operand.value) in SCALARS:
            return operands.asked(operand, "truth").notes
        has_length = class_attribute(type(operand.value), "__len__") is not MISSING
        answer = operands.by_method(operand, "__len__", places.TRUTH) if has_length else None
        if answer is None or (self._is_assumed and answer.getter):
            return self._passed([operand])
        return answer.notes

    def branch(self, operation: Operation) -> None:
        operand, tests_for_none = self._pop(), operation.argument
        if tests_for_none:
            self._notebook.add(operands.asked(operand, "is_none").notes)
        else:
            self._notebook.add(self._notes_for_truth(operand))

    def branch_or_pop(self, operation: Operation) -> None:
        operand = self._pop()
        self._notebook.add(self._notes_for_truth(operand))
        self._push(operand)
        self._pop_unless_at = operation.argument
        if self._is_assumed:
            self.use_all()

    # Calls.

    def call(self, operation: Operation) -> None:
        callee, *arguments = (
            one for one in self._pop_many(1 - operation.effect) if one is not NULL
        )
        has_keywords = -operation.effect > operation.argument + 1
        self._call(callee, arguments[:-1] if has_keywords else arguments)

    def call_unpacking(self, operation: Operation) -> None:
        callee, *given = (one for one in self._pop_many(1 - operation.effect) if one is not NULL)
        arguments: list[Operand] = []
        for operand in given:
            if type(operand.value) is tuple and len(operand.value) <= 64:  # a decorator's `*args`
                self.use(operand, Extent.ITEMS)
                arguments += map(Operand, operand.value)
            else:
                self.use(operand, WHOLE | Extent.REFLECTED)
                arguments.append(Operand())
        self._call(callee, [*arguments, Operand()] if len(given) > 1 else arguments)

    def _call(self, callee: Operand, arguments: list[Operand]) -> None:
        function, notebook = callee.value, self._notebook
        extent = calls.extent_of_arguments(function)
        notebook.add(calls.reflection(function, arguments))
        if function is globals:
            return self._push(Operand(self._scope))
        if function is locals or (function is vars and not arguments):
            arguments = [Operand(value) for value in self._variables().values()]
        elif function is super:
            return self._use_super(arguments)
        elif calls.only_shows(function, arguments):
            notebook.add([note for one in (callee, *arguments) for note in one.notes], Action.SHOWN)
            return self._push(Operand())
        elif calls.is_pure(function):
            notes = callee.notes + self._passed(arguments, extent)
            return self._push(Operand(calls.simple_result(function, arguments), notes))
        elif result := calls.known_result(callee, arguments, is_running=not self._is_assumed):
            return self._push(result, arguments[0] if arguments else None)

        if not self._is_assumed:
            for operand in callee, *arguments:
                closures.note_use(notebook, operand.value)
        getter = calls.code_of(function)
        is_followed = getter is not None and not self._is_assumed
        reads_are = Action.KEPT if calls.only_adds(function) else Action.READ
        notebook.add(callee.notes if is_followed else self._passed([callee]), reads_are)
        for argument in arguments:
            notebook.add(argument.notes, reads_are)
        self._arguments = [(argument.value, extent) for argument in arguments]
        if extent & Extent.ITEMS:  # a built-in function reads them, whomever else it gives them to
            self._finish_instruction(None)
        self._push(Operand(getter=calls.CONSTRUCTOR if is_a(function, type) else getter))

    def _use_super(self, arguments: list[Operand]) -> None:
        """We do not look for the method, so it may be a library's, and read all of `self`."""
        if not arguments and self.code.co_argcount:
            arguments = [Operand(self._variables().get(self.code.co_varnames[0], UNKNOWN))]
        for argument in arguments:
            is_inherited = operands.has_library_base(type(argument.value))
            if is_inherited or argument.value is not self.new_instance:
                self.use(argument, REFLECTED if is_inherited else Extent.PASSED)
        self._push(Operand())

    # Writes.

    def store_local(self, operation: Operation) -> None:
        value = self._pop()
        if self._is_assumed:  # we will not know the variable's value
            value = Operand(UNKNOWN, self._passed([value]))
        self._store(value, self._closure_places(operation.argument))

    def store_global(self, operation: Operation) -> None:
        self._store(self._pop(), [(key_of(self._scope), places.GLOBAL, operation.argument)])

    def store_attribute(self, operation: Operation) -> None:
        value, holder = self._pop_many(2)
        if operands.stores_plainly(holder.value, operation.argument) and not self._is_assumed:
            if holder.value is not self.new_instance:
                value = Operand(value.value, self._passed([value]))
            elif type(value.value) not in SCALARS:  # it is passed on only if the new object is
                self._notebook.wrapped.add(id(value.value))
            self._notebook.add(holder.notes)
            self._store(value, [(key_of(holder.value), places.OWN_ATTRIBUTE, operation.argument)])
        else:
            self._store_somehow(holder, value)

    def store_item(self, operation: Operation) -> None:
        value, holder, key = self._pop_many(3)
        self.use(key)
        setter = class_attribute(type(holder.value), "__setitem__")
        is_plain_store = is_plain(holder.value) and type(setter) is not types.FunctionType
        if is_plain_store and is_value(key.value) and type(key.value) is not slice:
            self._notebook.add(holder.notes)
            value = Operand(value.value, self._passed([value]))
            self._store(value, [(key_of(holder.value), places.ITEM, key.value)])
        elif is_plain_store or is_a(holder.value, np.ndarray):
            self.use(value)
            self._notebook.add([*holder.notes, Note(Action.CHANGED, key_of(holder.value))])
        else:
            self._store_somehow(holder, value)

    def _store_somehow(self, holder: Operand, value: Operand) -> None:
        changed = Note(Action.CHANGED, key_of(holder.value))
        self._notebook.add([*self._passed([holder, value]), changed])

    def _store(self, value: Operand, targets: list[tuple[Any, places.Step, Any]]) -> None:
        """`calls += 1` does not make the function depend on `calls`, unless it reads that too."""
        notes = list(value.notes)
        for target in targets:
            written = Note(Action.CHANGED if self._is_assumed else Action.WRITTEN, *target)
            for note in value.notes:
                if (note.holder, note.place) == (written.holder, written.place):
                    written.action, written.value = Action.COUNTED, note.value
                    if type(note.value) in (int, float) or note.value is MISSING:
                        notes.remove(note)
            notes.append(written)
        self._notebook.add(notes)


def _variable(variables: Callable[[], Mapping[str, Any]], name: str) -> Any:
    return variables().get(name, MISSING)
