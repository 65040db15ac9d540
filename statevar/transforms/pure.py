"""`pure`: a function of variables as a function of their values, for plain JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from statevar.core.cell import Binding, Cell
from statevar.core.frames import Frame, peek
from statevar.core.stack import VariableStack
from statevar.errors import StateError
from statevar.graph.filters import variables
from statevar.transforms.lanes import values_of_outer
from statevar.transforms.wrapper import transformed

P = ParamSpec("P")
R = TypeVar("R")


def pure(
    fn: Callable[P, R], target: Any
) -> Callable[Concatenate[dict[str, Any], P], tuple[dict[str, Any], R]]:
    """Turn `fn` into `g(values, *args) -> (new_values, output)`, which changes no variable.

    `values` is as `sv.variables(target).dict_data()`. Touching any other variable is an error.
    """

    def run(values: Any, /, *args: Any, **kwargs: Any) -> Any:
        members = variables(target)
        with _PureFrame(members) as frame:
            members.assign(values)
            output = values_of_outer(fn(*args, **kwargs), frame.opened)
            return members.dict_data(), output

    wrapped = transformed(pure, fn, run, target=target)
    vars(wrapped).pop("__wrapped__", None)  # the signature is not that of `fn`
    return wrapped


class _PureFrame(Frame):
    commits = False

    def __init__(self, members: VariableStack) -> None:
        super().__init__()
        for variable in members.values():
            outer = peek(variable._cell, self.parent)
            self.bindings[variable._cell] = Binding(None, outer.aval, outer.layout)

    def takes(self, cell: Cell) -> bool:
        return cell.born < self.opened

    def bind(self, cell: Cell, writing: bool) -> Binding:
        if cell not in self.bindings:
            raise StateError(
                f"Cannot touch {cell} in a function made by sv.pure, since it is not in the "
                "target. Add it to the target, or pass its value as an argument."
            )
        return self.bindings[cell]
