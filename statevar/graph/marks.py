"""Finding the variables that `sv.constrained` has marked in a target."""

from __future__ import annotations

from collections.abc import Iterable

from statevar._util import trees
from statevar._util.trees import PyTree, is_stateful
from statevar.errors import StateError
from statevar.graph.paths import Graph
from statevar.state.stack import VariableStack
from statevar.state.terms import Marked, has_transform
from statevar.state.variable import Variable
from statevar.state.view import RawView


def in_own_terms(tree: PyTree, candidates: Iterable[object]) -> set[Variable]:
    """Those of `candidates` that have a transform, and that `tree` wants in the model's terms."""
    constrained = set(filter(has_transform, candidates))
    if not constrained:
        return set()
    marked: list[object] = []
    others: list[object] = []
    for leaf in trees.leaves(tree, _is_part):
        if isinstance(leaf, Marked):
            marked += [part for part in trees.leaves(leaf.target, _is_part) if not _is_raw(part)]
        elif isinstance(leaf, VariableStack):
            for key, variable in leaf.items():
                (marked if key in leaf._keys_in_own_terms else others).append(variable)
        elif is_stateful(leaf):
            others.append(leaf)
    if not marked:
        return set()
    found = {variable for variable in Graph(marked).variables.values() if variable in constrained}
    for variable in Graph(others).variables.values():
        if variable in found:
            raise StateError(
                f"The target has {variable._subject} both inside and outside sv.constrained, so "
                "it is unclear whether its value or its raw one is meant. Give it once."
            )
    return found


def _is_part(node: object) -> bool:
    return is_stateful(node) or isinstance(node, Marked | VariableStack)


def _is_raw(part: object) -> bool:
    return isinstance(part, RawView)
