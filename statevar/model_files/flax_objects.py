"""Flax's modules in a model file: which names need no `allow=`, and how each is made again.

Flax is slow to import, so that happens only for a file or a model that has some of it.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from statevar._util.attributes import attributes

HOMES = ("flax.nnx", "flax.linen")

#: What Flax's layers have as their default settings, besides its layers and variables.
SETTINGS = frozenset(
    {
        *("flax.linen.attention.dot_product_attention", "flax.linen.dtypes.promote_dtype"),
        *("flax.nnx.nn.attention.dot_product_attention", "flax.nnx.nn.dtypes.promote_dtype"),
        *("flax.linen.recurrent._concatenate", "flax.nnx.nn.recurrent._concatenate"),
        *("flax.nnx.transforms.iteration.Carry", "flax.nnx.transforms.iteration.StateAxes"),
        *("flax.core.frozen_dict.FrozenDict", "flax.core.meta.Partitioned"),
        *("jax.lax.conv_general_dilated", "jax.lax.dot_general", "jax.lax.Precision"),
        *("jax.nn.dot_product_attention", "jax.numpy.einsum"),
    }
)

#: What a Linen module sets for itself.
_LINEN_BOOKKEEPING = frozenset({"_id", "_parent_ref", "_state", "parent", "scope"})


def is_flax_name(name: str) -> bool:
    """If so, Flax has now been imported. No other module is imported for a name."""
    home = next((home for home in HOMES if name.startswith(f"{home}.")), None)
    return home is not None and bool(importlib.import_module(home))


def _bases(module: str, names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for name in names.split())
    return tuple(base for base in found if base is not None)


def is_nnx_class(cls: type) -> bool:
    return issubclass(cls, _bases("flax.nnx", "Pytree Variable"))


def is_linen_class(cls: type) -> bool:
    return issubclass(cls, _bases("flax.linen", "Module"))


def is_flax_class(obj: object) -> bool:
    """Whether Flax itself defines this layer, kind of variable, filter or box of axis names."""
    if not isinstance(obj, type) or not obj.__module__.startswith("flax."):
        return False
    is_data = obj.__module__ == "flax.nnx.filterlib"
    is_box = issubclass(obj, _bases("flax.linen", "Partitioned"))
    return is_nnx_class(obj) or is_linen_class(obj) or is_data or is_box


def linen_fields(module: Any) -> dict[str, Any]:
    if module.scope is not None:
        raise ValueError("it is a Linen module that is bound. Use sv.from_linen(*module.unbind())")
    return {name: x for name, x in attributes(module).items() if name not in _LINEN_BOOKKEEPING}


def finish_linen(module: Any, fields: dict[str, Any]) -> None:
    """Only Linen's own bookkeeping runs, and no code of the module's class."""
    linen = sys.modules["flax.linen"]
    if reserved := fields.keys() & _LINEN_BOOKKEEPING:
        raise ValueError(f"a file cannot set the attribute {min(reserved)} of a Linen module")
    vars(module).update(fields, _parent_ref=None)
    linen.Module.__post_init__(module)


def blank_mirror(cls: type) -> Any:
    if not issubclass(cls, _bases("flax.nnx", "Pytree")):
        raise ValueError(f"{cls.__name__} is not a class of NNX modules")
    from statevar.interop.nnx_mirror import _blank

    return _blank(cls)


def blank_linen_wrapper() -> Any:
    from statevar.interop.linen import LinenModule

    return LinenModule.__new__(LinenModule)
