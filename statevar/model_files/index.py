"""One pass over a parsed model file, which checks its form before any object is built."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from statevar.errors import CheckpointError, StateError
from statevar.model_files.builtin_codecs import VALUE_DECODERS, as_list, as_text
from statevar.model_files.floats import apply_floats
from statevar.model_files.names import Names
from statevar.model_files.text import MOST_DEPTH, TOO_DEEP, line_of

Node = dict[str, Any]

#: By tag, the keys that a node must have and those that it may have. `*` is the user's own keys.
_FORMS = dict.fromkeys(VALUE_DECODERS, ("", "")) | {
    "$array": ("$shape $dtype", "$value $stored"),
    "$call": ("", "*"),
    "$class": ("", ""),
    "$codec": ("$data", ""),
    "$composite": ("$parts", "$structure $constraint $ready_to_trace *"),
    "$constrained": ("", ""),
    "$deque": ("", "$maxlen"),
    "$dict": ("", "$type $default *"),
    "$enum": ("$member", ""),
    "$from_linen": ("$collections", "$mode *"),
    "$frozenset": ("", ""),
    "$function": ("", ""),
    "$linen": ("", "*"),
    "$list": ("", "$type *"),
    "$method": ("$owner", ""),
    "$module": ("", "*"),
    "$namedtuple": ("", "*"),
    "$nnx": ("$data", "$training $led *"),
    "$object": ("", "*"),
    "$partial": ("", "$args *"),
    "$pytree": ("$fixed $children", ""),
    "$quantity": ("$magnitude $unit", ""),
    "$ref": ("", ""),
    "$scalar": ("$value", ""),
    "$set": ("", ""),
    "$slice": ("", ""),
    "$stack": ("", "$constrained_keys"),
    "$transform": ("$of", "*"),
    "$tuple": ("", ""),
    "$variable": ("$shape $dtype", "$value $stored $batch_axis $axis_names $ready_to_trace $raw *"),
    "$view": ("$origin $index", "$made_for *"),
}
#: The keys that name a class or function.
_NAMING = {"$call", "$class", "$enum", "$function", "$module", "$namedtuple", "$object"}
_NAMING |= {"$composite", "$pytree", "$quantity", "$transform", "$type", "$variable", "$view"}
_NAMING |= {"$linen", "$nnx"}
_MOST_HINTS = 20


def _is_own_key(key: str) -> bool:
    return not key.startswith("$") or key.startswith("$$")


def named_items(node: Node) -> dict[str, Any]:
    """The attributes, items or keywords in a node, in their order and by their real names."""
    keys = filter(_is_own_key, [*node.get("$order", ()), *node])
    return {key.removeprefix("$"): node[key] for key in keys}


def _hint(word: str, options: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:200], [option[:200] for option in options], n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if type(node) is dict else enumerate(node)


def _levels(root: Any) -> Iterator[list[Any]]:
    """The lists and mappings at each depth."""
    level = [root] if type(root) in (list, dict) else []
    while level:
        yield level
        children = (child for node in level for _, child in _items(node))
        level = [child for child in children if type(child) in (list, dict)]


class Index:
    """What is where in a file.

    Attributes:
        tags: The tag of each mapping, by its `id`.
    """

    def __init__(self, file: Path, source: str, root: Any) -> None:
        self.tags: dict[int, str] = {}
        self._file, self._source = file, source
        self._root = root
        self._labelled: dict[str, Node] = {}
        self._names: dict[str, Node] = {}
        references = []
        for depth, level in enumerate(_levels(root), 1):
            for node in level:
                try:
                    if depth > MOST_DEPTH:
                        raise ValueError(TOO_DEEP)
                    if type(node) is dict and self._admit(node) == "$ref":
                        references.append(node)
                except (ValueError, OverflowError) as error:
                    raise self.mistake(node, error) from None
        for node in references:
            if (label := node["$ref"]) not in self._labelled:
                problem = f"nothing has the $id {label!r:.200}{_hint(label, self._labelled)}"
                raise self.mistake(node, ValueError(problem))

    def _admit(self, node: Node) -> str:
        apply_floats(node)
        tag = self.tags[id(node)] = next((key for key in node if key in _FORMS), "$mapping")
        needed, optional = (keys.split() for keys in _FORMS.get(tag, ("", "*")))
        known = [tag, *needed, *optional, *(["$order"] if "*" in optional else [])]
        for key in node:
            is_label = key == "$id" and tag != "$ref"
            if not (is_label or ("*" in optional if _is_own_key(key) else key in known)):
                hint = _hint(key, _FORMS if tag == "$mapping" else known)
                raise ValueError(f"the key {key!r:.60} does not belong here{hint}")
            if key in _NAMING:
                self._names.setdefault(as_text(node[key]), node)
        for key in needed:
            if key not in node:
                raise ValueError(f"the key {key} is missing")
        for key in map(as_text, as_list(node.get("$order", []))):
            if key not in node:
                others = [other for other in node.keys() - node["$order"] if _is_own_key(other)]
                found = f", and {others[0]!r:.60} is new" if others else ""
                raise ValueError(
                    f"the key {key!r:.60} is missing{found}. To remove or rename a key, change it "
                    "in $order too"
                )
        if tag == "$ref":
            as_text(node[tag])
        if "$id" in node and self._labelled.setdefault(as_text(node["$id"]), node) is not node:
            raise ValueError(f"the $id {node['$id']!r:.200} is used twice. Give each its own")
        return tag

    def target(self, reference: Node) -> Node:
        return self._labelled[reference["$ref"]]

    def require_allowed(self, names: Names) -> None:
        """Refuse once, with all that `allow` lacks."""
        refused = [name for name in self._names if not names.may_use(name)]
        lines = [
            f"  {name:.200}, at {self._place(self._names[name])}{names.hint(name)}"
            for name in refused[:_MOST_HINTS]
        ]
        if refused:
            raise CheckpointError(
                f"Cannot load {self._file}: it names code that is not loaded by default:\n"
                + "\n".join(lines)
                + f"\nIf you trust it, pass allow={sorted(refused)}"
                + (", with what you passed before" if names.has_allowances else "")
                + ". A subclass of sv.Module or sv.Variable only needs to be imported first."
            )

    def _steps(self, node: Any) -> list[Any]:
        """The keys that lead to a node. They are searched for, since only a mistake needs them."""
        above: list[list[Any]] = []
        for level in _levels(self._root):
            if any(found is node for found in level):
                break
            above.append(level)
        else:
            return ["model"]
        steps = []
        for level in reversed(above):
            node, key = next((p, key) for p in level for key, child in _items(p) if child is node)
            steps.append(key)
        return ["model", *reversed(steps)]

    def _place(self, node: Any) -> str:
        return f"{'.'.join(map(str, self._steps(node))):.300}"

    def mistake(self, node: Any, error: Exception) -> CheckpointError:
        is_worded = isinstance(error, ValueError | StateError)
        problem = str(error) if is_worded else f"{type(error).__name__}: {error}"
        end = "" if problem.endswith((".", "?")) else "."
        line = line_of(self._source, self._steps(node))
        where = f"{self._file}, line {line}" if line else self._file
        return CheckpointError(f"Cannot load {where}: at {self._place(node)}, {problem}{end}")

    @contextlib.contextmanager
    def blaming(self, node: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.mistake(node, error) from error
