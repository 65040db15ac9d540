"""What a function's code does with each name: the attributes and items that it takes from it.

`cfg.optimizer["rate"] * x` is a chain of steps from the name `cfg`. Knowing the chain lets a step
depend on that one number, while `cfg.epoch` changes beside it. Whatever is not understood here ends
the chain, and then all of the value so far counts as used. So a new version of Python can make
guards coarser, but not wrong.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple


@dataclasses.dataclass(eq=False)
class Use:
    """What code does with one value.

    Attributes:
        attributes: What it does with each attribute that it takes.
        items: The same for each item that it takes by a constant key.
        escapes: Whether the value itself is computed with, passed on or kept.
        is_reflected: Whether its attributes are listed or picked at run time, as by `vars`.
        is_measured: Whether its `len` is taken.
        is_optional: Whether the code copes with its absence, as `hasattr` does.
        is_changed: Whether the code itself assigns or adds to it.
        is_counted: Whether it does so with an operator such as `+=`.
        is_computed_with: Whether it escapes to anything but a line of text.
    """

    attributes: dict[str, Use] = dataclasses.field(default_factory=dict)
    items: dict[int | str, Use] = dataclasses.field(default_factory=dict)
    escapes: bool = False
    is_reflected: bool = False
    is_measured: bool = False
    is_optional: bool = False
    is_changed: bool = False
    is_counted: bool = False
    is_computed_with: bool = False

    def attribute(self, name: str) -> Use:
        return self.attributes.setdefault(name, Use())

    def item(self, key: int | str) -> Use:
        return self.items.setdefault(key, Use())

    def is_only_changed(self) -> bool:
        is_read = self.escapes or self.is_measured or self.attributes or self.items
        return self.is_changed and not is_read

    def has_optional(self) -> bool:
        return any(use.is_optional for use in self.attributes.values())

    def merge(self, other: Use) -> None:
        for flag in _FLAGS:
            if getattr(other, flag):
                setattr(self, flag, True)
        for name, use in other.attributes.items():
            self.attribute(name).merge(use)
        for key, use in other.items.items():
            self.item(key).merge(use)

    def below(self) -> Iterator[tuple[str, Use]]:
        """Each attribute that is taken anywhere along the chains from here."""
        yield from self.attributes.items()
        for use in (*self.attributes.values(), *self.items.values()):
            yield from use.below()


_FLAGS = [field.name for field in dataclasses.fields(Use) if field.default is False]


@dataclasses.dataclass
class Uses:
    """The chains of one code object, without those of the functions defined in it.

    Attributes:
        of_globals: By name.
        of_variables: By the name of a local or a closure variable.
        of_results: Those that start from anything else, as in `make().rate`.
        imports: The modules that it imports.
    """

    of_globals: dict[str, Use]
    of_variables: dict[str, Use]
    of_results: Use
    imports: list[str]


#: Calling one of these adds to a container, and reads nothing of it.
ADDING = frozenset({"add", "append", "appendleft", "extend"})
#: A statement that calls one of these only shows the values in it.
_SHOWING = frozenset({"debug", "info", "print", "repr", "str", "warning", "write"}) | ADDING
#: These functions may read any attribute of their first argument.
_REFLECTING = frozenset(
    {"asdict", "astuple", "deepcopy", "dir", "getattr", "hasattr", "replace", "repr", "str", "vars"}
)

_Kind = Literal[
    "global", "variable", "attribute", "constant", "item", "copy", "import", "match",
    "set global", "set variable", "set attribute", "set item", "in place", "call", "end", "other",
]  # fmt: skip

_KINDS: dict[str, _Kind] = {
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_FROM_DICT_OR_GLOBALS": "global",
    "LOAD_DEREF": "variable",
    "LOAD_CLASSDEREF": "variable",
    "LOAD_FROM_DICT_OR_DEREF": "variable",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "IMPORT_FROM": "attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "BINARY_SUBSCR": "item",
    "PRECALL": "call",
    "CALL": "call",
    "COPY": "copy",
    "POP_TOP": "end",
    "STORE_FAST": "end",
    "MATCH_CLASS": "match",
    "IMPORT_NAME": "import",
    "STORE_GLOBAL": "set global",
    "STORE_DEREF": "set variable",
    "STORE_ATTR": "set attribute",
    "STORE_SUBSCR": "set item",
}
_IGNORED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})


class _Token(NamedTuple):
    kind: _Kind
    value: Any = None


_OTHER = _Token("other")


def _tokens(code: types.CodeType, lines: frozenset[int]) -> Iterator[_Token]:
    """The instructions on these lines, in a form that is the same in every version of Python."""
    in_cells = {*code.co_cellvars, *code.co_freevars}
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        line = instruction.positions and instruction.positions.lineno
        if line is not None and line not in lines:
            yield _OTHER
            continue
        if instruction.is_jump_target:  # in `(a if c else b).rate`, the attribute is not only b's
            yield _OTHER
        if "LOAD_FAST" in name:
            # One instruction may load two variables, or store one and load one.
            names = value if isinstance(value, tuple) else (value,)
            if name.startswith("STORE"):
                yield _OTHER
                names = names[1:]
            # A variable in a cell is only loaded this way to make a closure of it.
            yield from (_OTHER if n in in_cells else _Token("variable", n) for n in names)
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            yield _Token("item")
        elif name == "BINARY_OP" and instruction.argrepr.endswith("="):
            yield _Token("in place")
        elif name not in _IGNORED:
            yield _Token(_KINDS.get(name, "other"), value)


@functools.lru_cache(maxsize=4096)
def uses_in(code: types.CodeType, lines: frozenset[int]) -> Uses:
    return _Parser(code, lines).uses


class _Parser:
    def __init__(self, code: types.CodeType, lines: frozenset[int]) -> None:
        #: The chains of the statement so far whose values were passed on.
        self._escaped: list[Use] = []
        self._is_showing = False
        self._rest = collections.deque(_tokens(code, lines))
        self.uses = Uses(collections.defaultdict(Use), collections.defaultdict(Use), Use(), [])
        scopes = {"global": self.uses.of_globals, "variable": self.uses.of_variables}
        #: The last name of the chain just before, which is the function if this is its argument.
        callee = ""
        while self._rest:
            kind, value = self._rest.popleft()
            if kind in scopes:
                callee = self._follow(scopes[kind][value], _Token(kind, value), callee)
                continue
            if kind == "attribute":
                callee = self._follow(
                    self.uses.of_results.attribute(value), _Token(kind, value), ""
                )
                continue
            if kind in ("set global", "set variable"):
                scopes[kind.removeprefix("set ")][value].is_changed = True
            elif kind == "set attribute":
                self.uses.of_results.attribute(value).is_changed = True
            elif kind == "set item":  # by a computed key, as in `seen[x.shape] += 1`
                for use in self._escaped:
                    use.is_changed = True
            elif kind == "match":  # `case Config(rate=rate)` names attributes in no chain
                self.uses.of_results.is_reflected = True
            elif kind == "import":
                self.uses.imports.append(value)
            if kind == "end" or kind.startswith("set"):
                self._escaped.clear()
                self._is_showing = False
            callee = ""
        self.uses.of_results.is_reflected |= "attrgetter" in code.co_names
        if "globals" in code.co_names:  # as in `globals()["rate"]`
            for text in code.co_consts:
                if isinstance(text, str):
                    self.uses.of_globals[text].escapes = True

    def _ahead(self, count: int) -> list[_Token]:
        return [self._rest[i] if i < len(self._rest) else _OTHER for i in range(count)]

    def _is_next(self, *kinds: _Kind) -> bool:
        return tuple(token.kind for token in self._ahead(len(kinds))) == kinds

    def _take(self, *kinds: _Kind) -> list[Any] | None:
        """The values of the next tokens if they are of these kinds. They are then consumed."""
        if not self._is_next(*kinds):
            return None
        return [self._rest.popleft().value for _ in kinds]

    def _take_key(self, *kinds: _Kind) -> int | str | None:
        """The same for a constant key and what follows it."""
        is_key = type(self._ahead(1)[0].value) in (int, str)
        taken = self._take("constant", *kinds) if is_key else None
        return None if taken is None else taken[0]

    def _follow(self, use: Use, start: _Token, callee: str) -> str:
        """Read one chain to its end. Returns its last name."""
        name, is_bare = start.value, True
        while True:
            if taken := self._take("attribute"):
                name = taken[0]
                use.is_changed |= name in ADDING
                if name == "get" and (key := self._take_constant_argument(0)) is not None:
                    use.item(key).escapes = True
                    return ""
                use = use.attribute(name)
            elif (key := self._take_key("item")) is not None:
                use, name = use.item(key), ""
            else:
                break
            is_bare = False
        if not self._is_only_changed(use, start if is_bare else None):
            self._end(use, callee)
        self._is_showing |= name in _SHOWING
        return name

    def _is_only_changed(self, use: Use, bare: _Token | None) -> bool:
        """Read an assignment to part of the value, or a count such as `calls += 1`."""
        taken = self._take("set attribute")
        if not taken and self._ahead(1) == [("copy", 1)]:
            taken = self._take("copy", "attribute")
        if taken:
            use.attribute(taken[-1]).is_changed = True
            use.attribute(taken[-1]).is_counted |= len(taken) > 1
        elif (key := self._take_key("set item")) is not None:
            use.is_changed = use.item(key).is_changed = True
        elif (key := self._take_key("copy", "copy", "item")) is not None:
            use.is_changed = use.item(key).is_changed = use.item(key).is_counted = True
        elif self._is_next("variable", "set item"):
            use.is_changed = True
        elif self._is_next("variable", "copy", "copy", "item"):
            use.is_changed = use.escapes = True
        else:
            ahead = self._ahead(3)
            is_stored = bare is not None and ahead[2] == (f"set {bare.kind}", bare.value)
            if not (is_stored and self._is_next("constant", "in place")):
                return False
            use.is_counted = True
        return True

    def _take_constant_argument(self, before: int) -> int | str | None:
        """The key in `get("rate")` or `getattr(x, "rate", 1)`, but not in `get("w" + suffix)`."""
        ahead = self._ahead(3)
        ends_call = ahead[1] == ("call", before + 1)
        has_default = ahead[1].kind in ("constant", "variable", "global")
        if ends_call or (has_default and ahead[2] == ("call", before + 2)):
            return self._take_key()
        return None

    def _end(self, use: Use, callee: str) -> None:
        if callee in ("getattr", "hasattr") and (name := self._take_constant_argument(1)):
            use = use.attribute(str(name))
            use.is_optional = use.escapes = True
        elif callee == "len" and self._ahead(1) == [("call", 1)]:
            use.is_measured = True
        else:
            self._escaped.append(use)
            use.escapes = True
            use.is_computed_with |= not self._is_showing
            use.is_reflected |= callee in _REFLECTING
