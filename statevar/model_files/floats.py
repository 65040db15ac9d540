"""`$floats`: keeping a float a float when a person or a tool writes `1` for `1.0`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

# Their numbers get their type from a dtype or from the tag.
_TYPED = frozenset({"$value", "$float", "$complex"})


def _slots(holder: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    """The place of a value or, for a list, of everything in it and in the lists inside it."""
    pending = [(holder, key)]
    while pending:
        holder, key = pending.pop()
        if type(holder[key]) is list:
            pending += [(holder[key], i) for i in range(len(holder[key]))]
        else:
            yield holder, key


def mark_floats(document: dict[str, Any]) -> None:
    """List in each mapping the keys under which all numbers are floats."""
    pending = [document]
    while pending:
        node, marked = pending.pop(), []
        for name in node:
            slots = [] if name in _TYPED else list(_slots(node, name))
            pending += [holder[key] for holder, key in slots if type(holder[key]) is dict]
            kinds = {type(holder[key]) for holder, key in slots}
            if float in kinds and int not in kinds:
                marked.append(name)
            elif float in kinds:
                for holder, key in slots:
                    if type(holder[key]) is float:
                        holder[key] = {"$float": holder[key]}
        if marked:
            node["$floats"] = marked


def apply_floats(node: dict[str, Any]) -> None:
    """Turn the integers under the marked keys of one mapping into floats, and drop the mark."""
    marked = node.pop("$floats", [])
    if type(marked) is not list or not all(type(name) is str for name in marked):
        raise ValueError("$floats must be a list of keys")
    for name in node.keys() & marked:
        if type(node[name]) in (str, bool):
            raise ValueError(
                f"{name} is {node[name]!r:.60}, which is not a number. Write one such as 0.5 or "
                "1e-3, with no quotes, or take the key out of $floats"
            )
        for holder, key in _slots(node, name):
            if type(holder[key]) is int:
                holder[key] = float(holder[key])
