"""Our copy of the stack of one running function, and the instructions that only move values."""

from __future__ import annotations

import types
from collections.abc import Iterable

from statevar.guards import calls, operands
from statevar.guards.instructions import Operation
from statevar.guards.notebook import UNKNOWN, Action, Extent, Note, Notebook
from statevar.guards.operands import Operand

#: Python puts this beside a function that it is about to call.
NULL = Operand()
WHOLE = Extent.PASSED | Extent.ITEMS
REFLECTED = Extent.PASSED | Extent.REFLECTED


class Stack:
    """What was read to get a value goes into the notebook once that value is put to some use."""

    def __init__(self, notebook: Notebook, is_assumed: bool) -> None:
        self._notebook = notebook
        self._is_assumed = is_assumed
        self._stack: list[Operand] = []
        #: The arguments of the call that is under way, but for those that arrived in user's code.
        self._arguments: list[tuple[object, Extent]] = []
        self._pop_unless_at: int | None = None
        self.returned: Operand | None = None
        #: The `self` of an `__init__`.
        self.new_instance: object = UNKNOWN

    def stop(self) -> None:
        self._finish_instruction(None)
        self.use_all()

    def has_arrived(self, obj: object) -> None:
        """An argument of the call that is under way has reached code that we follow."""
        for position, (argument, _) in enumerate(self._arguments):
            if argument is obj:
                del self._arguments[position]
                return

    def take_instance(self, instance: object) -> bool:
        """Whether we go on knowing the object that an `__init__` has just filled."""
        if self.new_instance is instance:  # it was that of a base class
            return True
        if not self._stack or self._stack[-1].getter is not calls.CONSTRUCTOR:
            return False
        self._stack[-1].value = instance
        return True

    def take_result(self, code: types.CodeType, result: Operand) -> bool:
        """Whether the current instruction gives what `code` has returned."""
        if not self._stack or self._stack[-1].getter is not code:
            return False
        awaited = self._stack[-1]
        awaited.notes += result.notes
        if awaited.fetch is None:
            awaited.value, awaited.source = result.value, result.source
        return True

    def use(self, operand: Operand, extent: Extent = Extent.PASSED) -> None:
        self._notebook.add(self._passed([operand], extent))

    def _passed(self, given: Iterable[Operand], extent: Extent = Extent.PASSED) -> tuple[Note, ...]:
        if self._is_assumed:
            extent |= Extent.ASSUMED
        notes: list[Note] = []
        for operand in given:
            notes += operand.notes
            notes += operands.uses(operand.value, extent, self._notebook.wrapped)
        return tuple(notes)

    def _finish_instruction(self, next_offset: int | None) -> None:
        for operand in self._stack[-2:]:
            if operand.fetch is not None:
                operand.settle(operand.fetch())
            operand.fetch = operand.getter = None
        while self._arguments:
            obj, extent = self._arguments.pop()
            self.use(Operand(obj), extent)
        if self._pop_unless_at not in (None, next_offset) and not self._is_assumed:
            self._pop()
        self._pop_unless_at = None

    def _pop(self) -> Operand:
        """After an instruction that we do not know, our stack is shorter than Python's."""
        return self._stack.pop() if self._stack else Operand()

    def _pop_many(self, count: int) -> list[Operand]:
        return [self._pop() for _ in range(count)][::-1]

    def _push(self, result: Operand, holder: Operand | None = None) -> None:
        if result.getter is not None and holder is not None and self._is_assumed:
            result.notes += self._passed([holder])  # its getter will not run for us to follow
            result = operands.unknown_attribute(result, result.getter.co_name)
        self._stack.append(result)

    # Instructions that only move values.

    def use_all(self, operation: Operation | None = None, extent: Extent = WHOLE) -> None:
        self._notebook.add(self._passed(self._pop_many(len(self._stack)), extent))

    def reflect_all(self, operation: Operation) -> None:
        self.use_all(operation, WHOLE | Extent.REFLECTED)

    def push_null(self, operation: Operation) -> None:
        self._push(NULL)

    def load_constant(self, operation: Operation) -> None:
        self._push(Operand(operation.argument))

    def discard(self, operation: Operation) -> None:
        self._notebook.add(self._pop().notes, Action.KEPT)

    def copy(self, operation: Operation) -> None:
        top = self._pop_many(operation.argument)
        self._stack += [*top, top[0]]

    def swap(self, operation: Operation) -> None:
        top = self._pop_many(operation.argument)
        self._stack += [top[-1], *top[1:-1], top[0]]

    def return_value(self, operation: Operation) -> None:
        self.returned = self._pop()
