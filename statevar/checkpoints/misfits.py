"""The one error that lists all that keeps a file from fitting a target, and what would help."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from statevar.cells import access
from statevar.checkpoints import matching
from statevar.checkpoints.formats.entries import Source
from statevar.checkpoints.matching import Options, Plan
from statevar.checkpoints.rearranged import index_positions
from statevar.checkpoints.renaming import near, prefixes
from statevar.errors import CheckpointError
from statevar.graph.paths import Graph
from statevar.state.stored import meaning_of

# Comparing names is slow, and after a few examples the pattern is plain.
_MOST_SUGGESTIONS = 20
_MOST_LISTED = 40
_MOST_TRIALS = 24


def refuse_misfits(source: Source, graph: Graph, options: Options, plan: Plan) -> None:
    sections = _problems(source, options, plan)
    lines = []
    for title, problems in sections.items():
        if problems:
            lines += [f"{title}:", *(f"  {problem}" for problem in problems[:_MOST_LISTED])]
        if len(problems) > _MOST_LISTED:
            lines.append(f"  and {len(problems) - _MOST_LISTED:,} more")
    if lines:
        head = f"{source.path} does not fit the target, so no variable was changed."
        raise CheckpointError("\n".join([head + _advice(source, graph, options, plan), *lines]))


def _problems(source: Source, options: Options, plan: Plan) -> dict[str, list[str]]:
    missing = list(plan.missing) if options.strict else []
    for i, path in enumerate(missing[:_MOST_SUGGESTIONS]):
        size = access.type_of(plan.missing[path]).size
        alike = [p for s, p in plan.unexpected.items() if source.entries[s].size == size]
        missing[i] += near(path, alike)
    shapes, dtypes, meanings = [], [], []
    for path, match in plan.matches.items():
        for entry in match.wrong_shapes():
            shapes.append(f"{path}: stored {entry.shape}, target {match.shape_for(entry)}")
        for entry in match.wrong_dtypes(options.cast):
            dtypes.append(f"{path}: stored {entry.dtype}, target {match.wanted.dtype}")
        for entry in match.wrong_meanings():
            stored, wanted = entry.meaning or "plain", meaning_of(match.cell) or "plain"
            meanings.append(f"{path}: stored {stored}; target {wanted}")
    unexpected = list(plan.unexpected.values()) if options.strict else []
    return {
        "Missing from the checkpoint (see rename=, only= and strict=False)": missing,
        "Unexpected in the checkpoint (see rename=, only= and strict=False)": unexpected,
        "Wrong shape (only a batch axis may differ; see convert= and skip_mismatched=True)": shapes,
        "Wrong dtype (cast=True converts numbers, but not complex ones to real)": dtypes,
        "Another unit, transform or structure (convert sv.load_arrays, and restore that)": meanings,
    }


def _advice(source: Source, graph: Graph, options: Options, plan: Plan) -> str:
    """The keywords that pair the most paths, if they pair half of them. Each is tried first."""
    if not plan.missing or not plan.unexpected:
        return ""
    best: dict[str, Any] = {}
    most = 0
    for change in itertools.islice(_changes(options, plan), _MOST_TRIALS):
        trial = dataclasses.replace(options, convert=None, skip_mismatched=False, **change)
        try:
            pairs = matching.plan(source, graph, trial).matches
        except CheckpointError:
            continue
        new = [match for path, match in pairs.items() if path in plan.missing]
        # The shapes cannot be judged without running `convert`.
        fits = options.convert is not None or not any(match.wrong_shapes() for match in new)
        if fits and len(new) > most and plan.matches.keys() <= pairs.keys():
            best, most = change, len(new)
    if 2 * most < min(len(plan.missing), len(plan.unexpected)):
        return ""
    keywords = ", ".join(f"{name}={value}" for name, value in best.items())
    advice = f" Did you mean {keywords}? That pairs {most:,} more of the paths."
    stripped = [old for old, new in best.get("rename", {}).items() if not new]
    if stripped and len(plan.unexpected) > most:
        part = stripped[-1]
        advice += f" To take only that part, give {{{part!r}: target}} and only='{part}.*' instead."
    return advice


def _changes(options: Options, plan: Plan) -> Iterator[dict[str, Any]]:
    """Keywords that might pair an unexpected entry with a missing variable."""
    if not options.restack:
        yield {"restack": True}
    if options.rename is not None and not isinstance(options.rename, Mapping):
        return
    given, missing = dict(options.rename or {}), list(plan.missing)
    stacks = [rest for path in missing for _, i, rest in index_positions(path) if i == 0]
    one_of_each_branch = {stored.partition(".")[0]: stored for stored in reversed(plan.unexpected)}
    for stored in list(one_of_each_branch.values())[-_MOST_TRIALS:]:
        for old, new in _prefix_changes(stored, missing):
            yield {"rename": given | {old: new}}
        # One of the two paths may have an index that the other lacks.
        pairs = [(rest, missing) for _, _, rest in index_positions(stored)]
        for path, candidates in [*pairs, (stored, stacks)]:
            for old, new in _prefix_changes(path, candidates):
                yield {"rename": given | {old: new}, "restack": True}


def _prefix_changes(stored: str, missing: list[str]) -> Iterator[tuple[str, str]]:
    for old in reversed(prefixes(stored)[1:]):
        rest = stored[len(old) + bool(old) :]
        ending = (path for path in missing if f".{path}".endswith(f".{rest}"))
        for path in itertools.islice(ending, 3):
            yield old, path[: -len(rest)].removesuffix(".")
