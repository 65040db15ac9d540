"""`constrained`: a target for which every function works with values, and not with raw ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax

from statevar._compat import pickled_as
from statevar.graph.filters import variables
from statevar.graph.paths import Graph, Target
from statevar.state.terms import Marked, unmarked


def constrained(target: Target) -> Constrained:
    """`target` in the model's own terms: its constrained variables give and take their `.value`.

    The result is a target with the same paths. With it, `dict_data`, `assign`, `temporarily`,
    `pure`, `as_function`, `save_safetensors`, `restore` of bare arrays, and every derivative deal
    in values, where they otherwise deal in raw ones. An optimizer that is made from it takes
    gradients in those terms, and still steps the raw values. A checkpoint holds raw values either
    way, so that a run resumes exactly.

    Args:
        target: A variable, a module, or any list, tuple or dict of them. It is not copied.

    Returns:
        A target that also has the methods `dict_data` and `assign`.

    Examples:
        >>> model = sv.Module()
        >>> model.noise = sv.TrainVar(1.0, transform=sv.positive())
        >>> sv.constrained(model).assign({"noise": 0.5})
        >>> slope = sv.grad(lambda: model.noise**2, wrt=sv.constrained(model))()
        >>> print(f"{model.noise:.3f} {slope['noise']:.3f}")
        0.500 1.000
    """
    Graph(target)  # a wrong target fails here
    return Constrained(unmarked(target))


@pickled_as("constrained target")
class Constrained(Marked):
    """What `constrained` gives.

    Attributes:
        target: What it was made from.
    """

    def dict_data(self) -> dict[str, Any]:
        """The `.value` of each variable, by path."""
        return variables(self).dict_data()

    def assign(self, data: Mapping[str, Any] | Iterable[Any], check: bool = True) -> None:
        """Assign the `.value` of every variable or of none, from a dict by path."""
        variables(self).assign(data, check)

    def __repr__(self) -> str:
        return f"sv.constrained({self.target!r})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"The result of sv.constrained has no attribute {name!r}. It is only a target for "
                "statevar's functions. Compute with the model itself, which is its .target."
            )


jax.tree_util.register_pytree_with_keys(
    Constrained,
    lambda marked: ([(jax.tree_util.GetAttrKey("target"), marked.target)], None),
    lambda _, children: Constrained(*children),
)
