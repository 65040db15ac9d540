"""Refusing a module that is given to one of NNX's functions. It imports no Flax.

To NNX a module is a leaf, so `nnx.clone` would return the model itself, and `nnx.reseed` would do
nothing. Flax has no hook for this, but each of its functions asks what class the object has.
Nothing is registered with Flax, so an NNX object may still hold modules as static attributes.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator

from statevar._util import trees
from statevar.errors import StateError
from statevar.state.logs import is_plain_container

#: What to write in place of NNX's functions.
_COUNTERPARTS = {
    "clone": "copy.deepcopy(model)",
    "state variables": "sv.variables(model, filter), or its dict_data() for the arrays",
    "as_pure pure": "sv.variables(model).dict_data()",
    "split flatten graphdef unpack": "sv.pure(fn, model), which plain JAX can transform",
    "update": "sv.variables(model).assign(values), or sv.restore",
    "pop": "sv.capture",
    "_iter_graph iter_modules iter_children iter_module_children": "sv.modules(model, filter)",
    "find_duplicates": "sv.variables(model), which has a shared variable once",
    "map recursive_map vars_as with_vars": "sv.map_values(fn, model), or sv.modules(model)",
    "view view_info with_attributes": "model.train(), model.eval() and model.set_attributes(...)",
    "reseed": "seed() on each of sv.variables(model, sv.RandomState), and zeros for nnx.RngCount",
    "split_rngs fork_rngs with_rngs": "sv.vmap, which gives each example its own random stream",
    "set_metadata": "the attributes of a variable, such as axis_names",
    "get_partition_spec get_named_sharding prefix": "sv.shard(model, mesh)",
    "as_abstract abstract_with_sharding": "sv.eval_shape",
    "tabulate": "sv.summary(model, *inputs)",
    "capture.<locals>.wrapper": "sv.capture(fn, model, filter)",
    "cached_partial _cached_partial jit_partial": "sv.jit, whose calls are fast as they are",
    "Optimizer.__init__ Optimizer.update ModelAndOptimizer.__init__": "sv.Optimizer(model, tx)",
    "EMA.__init__ EMA.update EMA.apply_to": "sv.map_values(fn, average, model)",
    "SpectralNorm.__init__ WeightNorm.__init__": "it on the NNX layer, before sv.from_nnx",
}
_BY_NAME = {name: advice for names, advice in _COUNTERPARTS.items() for name in names.split()}


def refuse_if_given_to_nnx(module: object, asker: types.FrameType) -> None:
    """`asker` is the frame that wants to know the class of `module`."""
    if not _is_in(asker, "flax.nnx."):
        return
    # The outermost is the one that the user called.
    for frame in reversed(list(_library_frames(asker))):
        name = frame.f_code.co_qualname
        if name in _BY_NAME and _is_in(frame, "flax.nnx.") and _has_argument(frame, module):
            raise StateError(
                f"nnx.{name.partition('.')[0].lstrip('_')} cannot look into this "
                f"{type(module).__name__}, which is an sv.Module. Use {_BY_NAME[name]}. For an "
                "NNX copy, which all of NNX's functions take, use sv.to_nnx(model)."
            )


def _is_in(frame: types.FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)


def _library_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None and _is_in(frame, "flax.", "jax."):
        yield frame
        frame = frame.f_back


def _has_argument(frame: types.FrameType, module: object) -> bool:
    """False of a module that an NNX object holds. A walk reuses its parameter for those."""
    given = inspect.getargvalues(frame)
    if given.locals.get("path_parts"):
        return False
    values = [given.locals.get(name) for name in (*given.args, given.varargs or "")]
    held = trees.leaves(values, lambda node: not is_plain_container(node))
    return any(item is module for item in held)
