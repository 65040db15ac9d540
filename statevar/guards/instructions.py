"""Python's bytecode, in a form that is the same in every version.

An instruction that is not listed here counts as reading all of every value on the stack. So a new
version of Python can make guards coarser, but not wrong.
"""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple


class Operation(NamedTuple):
    #: The method of `Follower` that carries it out.
    name: str
    argument: Any = None
    #: How many values it adds to the stack, less those that it takes.
    effect: int = 0


#: For each of our operations, the beginnings of the names of Python's. The first match counts.
_NAMES = {
    "skip": "NOP NOT_TAKEN RESUME PRECALL KW_NAMES MAKE_CELL COPY_FREE_VARS JUMP_FORWARD "
    "JUMP_BACKWARD DELETE_FAST",
    "use_all": "LOAD_FAST_AND_CLEAR CALL_INTRINSIC_2",
    "reflect_all": "MATCH_",
    "push_null": "PUSH_NULL",
    "load_constant": "LOAD_CONST LOAD_SMALL_INT",
    "load_local": "LOAD_FAST LOAD_DEREF LOAD_CLASSDEREF",
    "load_global": "LOAD_GLOBAL LOAD_NAME",
    "load_attribute": "LOAD_ATTR LOAD_METHOD",
    "load_from_super": "LOAD_SUPER_ATTR",
    "load_by_name": "IMPORT_FROM",
    "load_item": "BINARY_SUBSCR",
    "store_local": "STORE_FAST STORE_DEREF",
    "store_global": "STORE_GLOBAL",
    "store_attribute": "STORE_ATTR",
    "store_item": "STORE_SUBSCR",
    "import_module": "IMPORT_NAME",
    "compute": "BINARY_OP BINARY_SLICE COMPARE_OP UNARY_NEGATIVE UNARY_INVERT BUILD_LIST BUILD_SET "
    "BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE LOAD_CLOSURE MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE "
    "CALL_INTRINSIC_1 LIST_TO_TUPLE",
    "build_tuple": "BUILD_TUPLE",
    "build_text": "BUILD_STRING FORMAT_ CONVERT_VALUE",
    "extend": "LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE MAP_ADD DICT_MERGE DICT_UPDATE",
    "iterate": "GET_ITER",
    "compare_identity": "IS_OP",
    "contains": "CONTAINS_OP",
    "test_truth": "TO_BOOL UNARY_NOT",
    "branch_or_pop": "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP",
    "branch": "POP_JUMP_",
    "discard": "POP_TOP",
    "copy": "COPY",
    "swap": "SWAP",
    "call_unpacking": "CALL_FUNCTION_EX",
    "call": "CALL",
    "return_value": "RETURN_VALUE",
}
#: Python does these as two instructions in one.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("load_local", "load_local"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("load_local", "load_local"),
    "STORE_FAST_LOAD_FAST": ("store_local", "load_local"),
    "STORE_FAST_STORE_FAST": ("store_local", "store_local"),
}


class Instruction(NamedTuple):
    operations: tuple[Operation, ...]
    is_jump_target: bool
    #: Whether the frame stops running here, for good or for a while.
    leaves: bool


@functools.lru_cache(maxsize=4096)
def instructions_of(code: types.CodeType) -> dict[int, Instruction]:
    """By offset. One that has a prefix stands at the offset of that, where Python reports it."""
    listed = list(dis.get_instructions(code))
    found: dict[int, Instruction] = {}
    first = None
    for position, instruction in enumerate(listed):
        first = first or instruction
        if instruction.opname != "EXTENDED_ARG":
            following = [later.opname for later in listed[position + 1 : position + 3]]
            operations = tuple(_operations(instruction, following, code))
            leaves = instruction.opname in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
            found[first.offset] = Instruction(operations, first.is_jump_target, leaves)
            first = None
    return found


def _operations(
    instruction: dis.Instruction, following: list[str], code: types.CodeType
) -> Iterator[Operation]:
    opname, argument = instruction.opname, instruction.argval
    name, effect = _name_for(opname), dis.stack_effect(instruction.opcode, instruction.arg)
    if opname in _PAIRS:
        for name, variable in zip(_PAIRS[opname], argument, strict=True):
            yield _on_variable(name, variable, code)
    elif "_FAST" in opname and name == "load_local":
        yield _on_variable(name, argument, code)
    elif opname == "RETURN_CONST":
        yield from (Operation("load_constant", argument), Operation("return_value"))
    elif opname == "BINARY_OP":
        symbol = instruction.argrepr
        yield Operation("load_item" if symbol == "[]" else name, symbol, effect)
    elif opname == "CALL":  # Python 3.11 takes the arguments off the stack in an earlier one
        yield Operation(name, argument, -argument - 1)
    elif name == "compute":
        yield Operation(name, None, effect)
    elif name == "build_text":
        is_unformatted = opname in ("BUILD_STRING", "FORMAT_SIMPLE") or instruction.arg == 0
        yield Operation(name, is_unformatted, effect)
    elif name == "branch":
        yield Operation(name, opname.endswith("NONE"))
    elif name == "iterate":  # if each item goes straight into a variable, we see what becomes of it
        yield Operation(name, following[0] == "FOR_ITER" and following[1].startswith("STORE_FAST"))
    elif name != "skip":
        yield Operation(name, argument, effect)


def _on_variable(name: str, variable: str, code: types.CodeType) -> Operation:
    """An instruction for locals that names a cell handles the cell itself, to make a closure."""
    if name == "load_local" and variable in (*code.co_cellvars, *code.co_freevars):
        return Operation("compute", None, +1)
    return Operation(name, variable)


@functools.cache
def _name_for(opname: str) -> str:
    for name, beginnings in _NAMES.items():
        if opname.startswith(tuple(beginnings.split())):
            return name
    return "use_all"


def start_of(code: types.CodeType) -> int:
    """The offset that a frame is at when Python reports the start of a call."""
    return next(one.offset for one in dis.get_instructions(code) if one.opname == "RESUME")


def inner_code(code: types.CodeType) -> list[types.CodeType]:
    """The functions, lambdas and comprehensions that are defined directly in `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


@functools.lru_cache(maxsize=1024)
def only_looks_up(code: types.CodeType) -> bool:
    """Whether code is quick and changes nothing: it calls only `getattr`, but to make an error."""
    listed = [one for one in dis.get_instructions(code) if one.opname != "CALL_INTRINSIC_1"]
    calls = 0
    for instruction, following in itertools.pairwise(listed):
        opname = instruction.opname
        if opname.startswith(("STORE_", "DELETE_", "FOR_ITER")) and "_FAST" not in opname:
            return False
        calls += opname.startswith("CALL") and following.opname != "RAISE_VARARGS"
        calls -= opname == "LOAD_GLOBAL" and instruction.argval == "getattr"
    return calls <= 0
