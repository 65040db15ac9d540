"""A model file's data as JSON or YAML text, written for people and read after they edited it."""

from __future__ import annotations

import collections
import contextlib
import copy
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from statevar.model_files.slips import comment_on, guarded_keys, slip

MOST_DEPTH = 200
MOST_ALIASED_VALUES = 1_000_000
TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep"

_WIDTH = 100
_WORDS = {
    spelling: value
    for words, value in [
        ("null ~", None),
        ("true yes on", True),
        ("false no off", False),
        (".inf +.inf", math.inf),
        ("-.inf", -math.inf),
        (".nan .NaN", math.nan),
    ]
    for word in words.split()
    for spelling in (word, word.upper(), word.title())
} | {"": None}
_BOOLS_OF_YAML_1_1 = ("y", "Y", "n", "N")
_INTEGER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PLAIN = re.compile(r"[A-Za-z_$][A-Za-z0-9_.$<>-]*")
_CORE_TAG = "tag:yaml.org,2002:"

_json_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def _is_flat(items: Any) -> bool:
    return not any(isinstance(item, list | dict) for item in items)


def to_json(data: Any, indent: str = "") -> str:
    """One setting to a line, with short lists of plain values kept together."""
    if not isinstance(data, list | dict) or not data:
        return _json_line(data)
    inner = indent + "  "
    if isinstance(data, dict):
        if len(data) == 1 and _is_flat(data.values()):
            return _json_line(data)
        lines = [f"{_json_line(key)}: {to_json(item, inner)}" for key, item in data.items()]
    elif _is_flat(data):
        if len(line := _json_line(data)) <= _WIDTH:
            return line
        lines = [_json_line(data[i : i + 8])[1:-1] for i in range(0, len(data), 8)]
    else:
        lines = [to_json(item, inner) for item in data]
    opening, closing = "{}" if isinstance(data, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_json_mapping, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise _located(text, error.lineno, error.colno, error.msg) from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        from_yaml(text)  # JSON is YAML, whose reader knows the line
        raise error


def _json_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} is given twice")
    return mapping


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.60} is too large for a float")
    return number


def to_yaml(data: Any) -> str:
    events = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
    _add_events(data, events)
    events += [yaml.DocumentEndEvent(), yaml.StreamEndEvent()]
    dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.emit(events, Dumper=dumper, width=_WIDTH, allow_unicode=True) + comment_on(data)


def _add_events(data: Any, events: list[Any]) -> None:
    if isinstance(data, dict):
        flow = len(data) == 1 and _is_flat(data.values())
        events.append(yaml.MappingStartEvent(None, None, True, flow_style=flow))
        for pair in data.items():
            for item in pair:
                _add_events(item, events)
        events.append(yaml.MappingEndEvent())
    elif isinstance(data, list):
        events.append(yaml.SequenceStartEvent(None, None, True, flow_style=_is_flat(data)))
        for item in data:
            _add_events(item, events)
        events.append(yaml.SequenceEndEvent())
    elif isinstance(data, str):
        is_plain = _PLAIN.fullmatch(data) and data not in _WORDS and data not in _BOOLS_OF_YAML_1_1
        events.append(
            yaml.ScalarEvent(None, None, (True, True), data, style="" if is_plain else '"')
        )
    else:
        text = _json_line(data)
        if isinstance(data, float) and "." not in text:
            text = text.replace("e", ".0e")  # to YAML 1.1, 1e-05 is a string
        events.append(yaml.ScalarEvent(None, None, (True, True), text))


def _events(text: str) -> Iterator[Any]:
    return yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def line_of(text: str, steps: list[Any]) -> int | None:
    """The line where the value at a path of keys and positions starts, in JSON or YAML."""
    path: list[Any] = []  # in a mapping, None stands for "a key comes next"
    with contextlib.suppress(yaml.YAMLError):
        for event in _events(text):
            if isinstance(event, yaml.CollectionEndEvent):
                path.pop()
            elif not isinstance(event, yaml.NodeEvent):
                continue
            elif path and path[-1] is None:
                path[-1] = getattr(event, "value", "")
                continue
            elif path == steps:
                return event.start_mark.line + 1 if event.start_mark else None
            elif isinstance(event, yaml.CollectionStartEvent):
                path.append(None if isinstance(event, yaml.MappingStartEvent) else 0)
                continue
            if path:
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
    return None


def from_yaml(text: str) -> Any:
    """Built from the parser's events, so no tag makes an object and limits apply as it reads."""
    reader = _YamlReader(_events(text), guarded_keys(text))
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, f"{error.problem} {error.context or ''}".strip()
        problem = TOO_DEEP if "nesting depth" in problem else problem  # libyaml reads ahead
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ValueError(f"line {line}: {error.reason}") from None
    except ValueError as error:
        mark, problem = reader.mark, str(error)
    raise _located(text, mark.line + 1, mark.column + 1, problem) if mark else ValueError(problem)


def _located(text: str, line: int, column: int, problem: str) -> ValueError:
    shown = "".join(text.split("\n", line)[line - 1 : line])[max(column - 40, 0) : column + 40]
    near = f", near {shown.strip()!r}" if shown.strip() else ""
    return ValueError(f"line {line}, column {column}{near}: {problem}")


class _YamlReader:
    def __init__(self, events: Iterator[Any], guarded: frozenset[str]) -> None:
        self.events, self.guarded = events, guarded
        self.mark: Any = None
        #: By name: the value, how many values it holds, and how deep they go.
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.count = self.aliased = self.deepest = 0

    def document(self) -> Any:
        found = []
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                found.append(self.value(event, 0))
                if len(found) > 1:
                    raise ValueError("a second YAML document starts here")
        return found[0] if found else None

    def value(self, event: Any, depth: int, key: str = "") -> Any:
        self.mark = event.start_mark
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), depth)
        if depth > MOST_DEPTH:
            raise ValueError(TOO_DEEP)
        tag = (event.tag or "").removeprefix(_CORE_TAG)
        if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
            raise ValueError(f"the YAML tag {event.tag:.80} is not read: only plain data is")
        before, outer = self.count, self.deepest
        self.count, self.deepest = before + 1, depth
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = tag in ("str", "!") or (event.style and not tag)
            value = event.value if is_text else _scalar(event.value)
            if key in self.guarded and isinstance(value, str) and not is_text:
                raise slip(key, value)
            value = float(value) if tag == "float" and value is not None else value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                value.append(self.value(item, depth + 1, key))
        else:
            value = self.mapping(depth)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - before, self.deepest - depth
        self.deepest = max(outer, self.deepest)
        return value

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(key := next(self.events), yaml.MappingEndEvent):
            self.mark = key.start_mark
            if not isinstance(key, yaml.ScalarEvent) or key.tag not in (None, f"{_CORE_TAG}str"):
                raise ValueError("a key must be plain text")
            if key.value in own:
                raise ValueError(f"the key {key.value!r:.60} is given twice")
            value = self.value(next(self.events), depth + 1, key.value)
            if key.value != "<<" or key.style:
                own[key.value] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise ValueError("<< merges mappings only")
                merged = source | merged
        return merged | own

    def alias(self, name: str, depth: int) -> Any:
        if name not in self.anchors:
            raise ValueError(f"the alias *{name:.60} has no finished anchor before it")
        value, count, height = self.anchors[name]
        self.count += count
        self.aliased += count
        self.deepest = max(self.deepest, depth + height)
        if self.deepest > MOST_DEPTH:
            raise ValueError(TOO_DEEP)
        if self.aliased > MOST_ALIASED_VALUES:
            raise ValueError(f"its aliases expand to more than {MOST_ALIASED_VALUES:,} values")
        return copy.deepcopy(value)


def _scalar(text: str) -> Any:
    """As in YAML 1.2, where 1e-3 is a number, with the `yes` and `no` of YAML 1.1."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        if re.match("[-+]?0[0-9_]", text):
            raise ValueError(f"{text:.60} is octal to some readers. Drop the zero, or quote it")
        return int(text, 0)
    return _finite(text) if _FLOAT.fullmatch(text) else text
