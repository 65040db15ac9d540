"""A variable's `transform`, `raw` and `trainable`.

Users' subclasses may have attributes of their own with these names. So each keeps what is assigned
in the variable's `__dict__`, like any plain attribute, unless it has a meaning for that variable.
"""

from __future__ import annotations

import importlib
from typing import Any

from statevar.core.constraints import Bounds
from statevar.core.frames import current_frame


class SpecialAttribute:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, variable: Any, owner: type | None = None) -> Any:
        if variable is None:
            return self
        own = vars(variable)
        return own[self.name] if self.name in own else self.default(variable)

    def default(self, variable: Any) -> Any:
        raise NotImplementedError

    def __set__(self, variable: Any, value: Any) -> None:
        vars(variable)[self.name] = value

    def __delete__(self, variable: Any) -> None:
        if self.name not in vars(variable):
            raise AttributeError(self.name)
        del vars(variable)[self.name]


def _transform(variable: Any) -> Any:
    """A view shares the cell of its origin, but has no transform of its own."""
    cell = getattr(variable, "_cell", None)  # a subclass may set attributes before it has one
    has_form = cell is not None and cell.form is not None and cell.variable() is variable
    return cell.form.transform if has_form else None  # type: ignore[union-attr]


class TransformAttribute(SpecialAttribute):
    def default(self, variable: Any) -> Any:
        return _transform(variable)

    def __set__(self, variable: Any, value: Any) -> None:
        transform = _transform(variable)
        is_late = isinstance(value, Bounds) and hasattr(variable, "_cell")
        if transform is None and not is_late:
            super().__set__(variable, value)
        elif value is not transform:
            raise AttributeError(
                "A variable's transform is fixed when it is made. Make a new one, as in "
                "sv.TrainVar(old.value, transform=...)."
            )


class RawAttribute(SpecialAttribute):
    def default(self, variable: Any) -> Any:
        if _transform(variable) is None:
            return variable
        if not hasattr(variable, "_raw_view"):  # it is kept, since traces know variables by id
            view = importlib.import_module("statevar.core.view")  # which imports `Variable`
            variable._raw_view = view.RawView(variable, ...)
        return variable._raw_view

    def __set__(self, variable: Any, value: Any) -> None:
        if "raw" not in vars(variable) and hasattr(variable, "_cell"):
            raw = self.default(variable)
            if value is raw:  # after `variable.raw += 1`
                return
            if raw is not variable:
                raw.value = value
                return
        super().__set__(variable, value)


class TrainableAttribute(SpecialAttribute):
    def __get__(self, variable: Any, owner: type | None = None) -> Any:
        if variable is not None and current_frame() is not None:
            _watching().note_attribute_read(variable, "trainable")
        return super().__get__(variable, owner)

    def default(self, variable: Any) -> bool:
        return True

    def __set__(self, variable: Any, value: Any) -> None:
        if hasattr(variable, "_cell"):
            _watching().set_trainable(variable, value)
        else:
            super().__set__(variable, value)


def _watching() -> Any:
    return importlib.import_module("statevar.graph.variable_attributes")  # a higher layer
