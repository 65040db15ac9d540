"""The variables that a traced call writes, whose values are carried to the next call."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from statevar.reports.dataflow.operations import Operation, Value


class State:
    """The whole call is taken as one step of a loop, which carries these variables.

    Attributes:
        names: The path of the variable that each value is written to.
        felt: The paths of those on whose old value the result of some layer depends. A running
            mean that is only kept up is not among them.
    """

    def __init__(
        self, operations: list[Operation], old: Mapping[str, Value], new: Mapping[str, Value]
    ) -> None:
        """`old` and `new` have each variable's value before and after the call, by path."""
        for path in old.keys() & new.keys():
            old[path].fed_back = new[path]
        self.names = {value: path for path, value in new.items()}
        for operation in reversed(operations):  # the write happened inside these loops and calls
            if operation.name in ("leave", "mark") and operation.outputs[0] in self.names:
                self.names[operation.inputs[0]] = self.names[operation.outputs[0]]
        self.felt = self._reaching_results(operations)

    def _reaching_results(self, operations: list[Operation]) -> set[str]:
        made_by = {value: operation for operation in operations for value in operation.outputs}
        pending = [op.inputs[0] for op in operations if op.name == "mark"]
        for value in self.names:  # a step that returns nothing is run for its state
            call = made_by[value].call if value in made_by else None
            pending += [value] if call is not None and not call.traced.sizes else []
        reached: set[Value] = set()
        felt = set()
        while pending:
            value = pending.pop()
            if value not in reached:
                reached.add(value)
                pending += made_by[value].inputs if value in made_by else []
                if value.fed_back is not None:
                    pending.append(value.fed_back)
                    felt.add(self.names.get(value.fed_back, ""))
        return felt - {""}


def short_names(paths: list[str], layer_path: str) -> list[str]:
    """The names of variables as the code of one layer has them."""
    names = [path.removeprefix(f"{layer_path}.") for path in paths]
    last = [name.rpartition(".")[2] for name in names]
    counts = collections.Counter(last)
    is_clear = all(count == 1 and not name.isdigit() for name, count in counts.items())
    return last if is_clear else names
