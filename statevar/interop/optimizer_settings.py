"""The dict in which an optimizer keeps the arguments of its factory."""

from __future__ import annotations

from typing import Any, Self

from statevar.core.containers import register_dict
from statevar.core.variable import Variable
from statevar.graph.assignment import is_array_data


class OptimizerSettings(dict[str, Any]):
    """As on a module, a number that is assigned over a variable becomes that variable's value."""

    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self.get(name), Variable) and is_array_data(value):
            self[name].value = value
        else:
            super().__setitem__(name, value)

    def update(self, /, *sources: Any, **settings: Any) -> None:
        for name, value in dict(*sources, **settings).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Files hold a plain dict."""
        return dict, (), None, None, iter(self.items())


register_dict(OptimizerSettings)
