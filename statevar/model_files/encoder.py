"""Turning an object graph into the nodes of a model file.

docs/reference/model-format.md specifies them.
"""

from __future__ import annotations

import collections
import enum
import functools
import io
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar._util.attributes import attributes, class_attribute
from statevar._util.quantities import is_quantity, unit_of
from statevar._util.settings_key import is_bound_method
from statevar._util.trees import DICTS, flatten, is_stateful
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.errors import CheckpointError, ShapeError, StateError
from statevar.graph.callables import HasRecipe
from statevar.graph.paths import join
from statevar.interop.flax_base import FlaxWrapper
from statevar.model_files import builtin_codecs, flax_objects
from statevar.model_files.arrays import dtype_name
from statevar.model_files.codecs import Codec
from statevar.model_files.names import TRANSFORMS, call_that_made, is_superseded, name_of
from statevar.model_files.text import MOST_DEPTH
from statevar.model_files.values import optimizer_fits
from statevar.optim.optimizer import DERIVED_ATTRIBUTES, Optimizer
from statevar.optim.state import OptimizerSettings
from statevar.state.module import Module
from statevar.state.stack import VariableStack
from statevar.state.stored import is_abstract, presents_another_value
from statevar.state.terms import Marked
from statevar.state.variable import Variable
from statevar.state.view import RawView, VariableView

Node = dict[str, Any]

_USE_CODEC = "or write an sv.Codec for it and pass that in codecs="
# An array's inline value and the wrappers of lists need levels too.
_MOST_OBJECT_DEPTH = MOST_DEPTH // 2 - 20


class _Place(NamedTuple):
    """Where an object's node goes."""

    holder: Any
    key: Any
    path: str
    depth: int = 0
    #: The ids of the objects whose codec's data this is directly part of.
    inside: tuple[int, ...] = ()
    #: The codec that gave this very object, and so is not asked about it.
    source: Codec | None = None


class Encoder:
    """One walk of a model. It goes breadth first, so a shared object stands at its shortest path.

    Attributes:
        arrays: The node, path and object of each cell and array. Their values are left out.
        superseded: The names that now mean another class than the model's.
    """

    def __init__(self, codecs: Mapping[str, Codec]) -> None:
        self.arrays: list[tuple[Node, str, Any]] = []
        self.superseded: list[str] = []
        self._codecs = list(codecs.values())
        self._pending: collections.deque[tuple[Any, _Place]] = collections.deque()
        self._seen: dict[int, tuple[Any, _Place]] = {}
        self._labels: collections.Counter[str] = collections.Counter()
        self._classes: dict[str, type] = {}
        self._class_name: Callable[[type], str] = functools.cache(self._new_class_name)

    def encode(self, model: Any) -> Any:
        root = [None]
        self._pending.append((model, _Place(root, 0, "")))
        while self._pending:
            obj, self._place = self._pending.popleft()
            try:
                self._place.holder[self._place.key] = self._node(obj)
            except Exception as error:
                path = self._place.path
                subject = f"'{path if len(path) < 200 else path[:200] + '...'}'"
                is_worded = type(error) is ValueError or isinstance(error, StateError)
                problem = str(error) if is_worded else repr(error)
                raise CheckpointError(
                    f"Cannot store {subject if path else 'the model'}: {problem.rstrip('.')}."
                ) from (None if type(error) is ValueError else error)
        return root[0]

    def _new_class_name(self, cls: type) -> str:
        if not (name := name_of(cls)) and flax_objects.is_flax_class(cls):
            raise ValueError(
                f"the class {cls.__name__} was made by a transform of Linen's, so it cannot be "
                "imported by name. Apply the transform inside the method of a module that can"
            )
        if not name:
            raise ValueError(
                f"the class {cls.__qualname__} is defined inside a function, so it cannot be "
                f"imported by name. Move it to the top level of a module, {_USE_CODEC}"
            )
        if self._classes.setdefault(name, cls) is not cls:
            raise ValueError(
                f"the model holds two different classes named {name}, which would load as one. "
                "Give each its own name or, if one replaced the other, build the model again"
            )
        if is_superseded(cls, name):
            self.superseded.append(name)
        return name

    def _node(self, obj: Any) -> Any:
        place = self._place
        if place.depth > _MOST_OBJECT_DEPTH:
            raise ValueError(
                f"it lies more than {_MOST_OBJECT_DEPTH} objects deep. If objects form a long "
                "chain, also keep them in a list near the top of the model"
            )
        codec = None
        if self._codecs:
            codec = next(
                (c for c in self._codecs if c is not place.source and c.accepts(obj)), None
            )
        if codec is None and (node := self._nameless(obj)) is not builtin_codecs.NOT_A_VALUE:
            return node
        if id(obj) in place.inside:
            raise ValueError("a codec's data holds the object itself. Leave that link out of it")
        if id(obj) in self._seen:
            return self._reference(self._seen[id(obj)][1])
        self._seen[id(obj)] = obj, place
        if codec is None:
            return self._built_in(obj)
        node, data = {"$codec": codec.name, "$data": None}, codec.encode(obj)
        inner = _Place(node, "$data", place.path, place.depth + 1, (*place.inside, id(obj)), codec)
        self._pending.append((data, inner))
        return node

    def _nameless(self, obj: Any) -> Any:
        """Values are written out wherever they occur, so that each can be edited alone."""
        if (node := builtin_codecs.encode_value(obj)) is not builtin_codecs.NOT_A_VALUE:
            return node
        kind = type(obj)
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            raise ValueError("it is a weak reference. Hold the object itself: cycles are stored")
        if kind is tuple and len(obj) <= 16 and all(type(x) in _SCALARS for x in obj):
            return {"$tuple": self._list(obj)}
        if kind is slice:
            return {"$slice": self._list([obj.start, obj.stop, obj.step])}
        if isinstance(obj, enum.Enum):
            is_named = kind.__members__.get(obj.name) is obj
            member = obj.name if is_named else int(obj.value)  # flags that were combined
            return {"$enum": self._class_name(kind), "$member": member}
        if isinstance(obj, np.generic):
            return self._array({"$scalar": dtype_name(obj.dtype)}, obj)
        if isinstance(obj, type):
            return {"$class": self._class_name(obj)}
        is_function = callable(obj) and not isinstance(obj, Module) and not is_bound_method(obj)
        if is_function and (name := name_of(obj)):
            return {"$function": name}
        return builtin_codecs.NOT_A_VALUE

    def _reference(self, first: _Place) -> Node:
        node = first.holder[first.key]
        if isinstance(node, list):
            node = first.holder[first.key] = {"$list": node}
        if "$id" not in node:
            label = first.path or "model"
            while self._labels[label]:
                self._labels[label] += 1
                label = f"{label}~{self._labels[label]}"
            self._labels[label] = 1
            rest = list(node.items())
            node.clear()
            node.update([("$id", label), *rest])
        return {"$ref": node["$id"]}

    def _add(self, holder: Any, key: Any, obj: Any, label: str) -> None:
        """Leave room for the node of `obj`, which is made when its turn comes."""
        _, _, path, depth, inside, _ = self._place
        holder[key] = None
        self._pending.append((obj, _Place(holder, key, join(path, label), depth + 1, inside)))

    def _list(self, items: Iterable[Any]) -> list[Any]:
        nodes = list(items)
        for i, item in enumerate(nodes):
            self._add(nodes, i, item, str(i))
        return nodes

    def _fields(self, node: Node, **fields: Any) -> Node:
        for name, obj in fields.items():
            self._add(node, f"${name}", obj, name)
        return node

    def _named(self, node: Node, items: Mapping[str, Any], ordered: bool = True) -> Node:
        keys = [f"${name}" if name.startswith("$") else name for name in items]
        for key, (name, obj) in zip(keys, items.items(), strict=True):
            self._add(node, key, obj, name)
        if ordered and len(keys) > 1:
            node["$order"] = keys
        return node

    def _attributes(self, node: Node, obj: Any, skipped: Iterable[str] = ()) -> Node:
        own = _own_attributes(obj)
        if not all(map(builtin_codecs.is_plain_text, own)):
            raise ValueError("the name of one of its attributes is not text. Use a dict")
        for name in ("__orig_class__", *skipped):
            own.pop(name, None)
        self._place = self._place._replace(inside=())  # attributes can be filled in later
        kept = {name: x for name, x in own.items() if not _is_compiled_cache(obj, name, x)}
        return self._named(node, kept)

    def _array(self, node: Node, obj: Any) -> Node:
        if not isinstance(obj, np.generic):
            node |= {"$shape": list(obj.shape), "$dtype": dtype_name(obj.dtype)}
        self.arrays.append((node, self._place.path, obj))
        return node

    def _built_in(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is list:
            return self._list(obj)
        if kind is dict and all(map(builtin_codecs.is_plain_text, obj)):
            return self._named({}, obj)
        if isinstance(obj, Module):
            return self._module(obj)
        if isinstance(obj, Marked):
            return self._fields({}, constrained=obj.target)
        if isinstance(obj, Variable):
            return self._variable(obj)
        if kind is np.ndarray:
            return self._array({"$array": "numpy"}, obj)
        if is_quantity(obj) and jax.tree_util.is_tree_node(kind):
            return self._quantity(obj)
        if builtin_codecs.comes_from(kind, "jax.experimental.sparse."):
            children, fixed = jax.tree_util.flatten_one_level(obj)
            node = self._fields({"$pytree": self._class_name(kind)}, fixed=fixed)
            node["$children"] = self._list(children)
            return node
        if isinstance(obj, jax.Array):
            if obj.is_deleted():
                raise ValueError("the array was deleted or donated. Keep state in an sv.Variable")
            return self._array({"$array": "jax-weak" if obj.aval.weak_type else "jax"}, obj)
        if kind is bytearray:
            return {"$bytearray": builtin_codecs.encode_value(bytes(obj))["$bytes"]}
        if isinstance(obj, list | tuple | dict | set | frozenset | collections.deque):
            return self._container(obj)
        if callable(obj) and (called := self._callable(obj)):
            return called
        return self._object(obj)

    def _quantity(self, quantity: Any) -> Node:
        """The unit goes as text, since libraries keep theirs in registries and compare by id."""
        (magnitude,), unit = jax.tree.leaves(quantity), str(unit_of(quantity))
        # unxt 1 makes a subclass such as `Quantity['length']` on demand, which cannot be imported.
        kind = next(cls for cls in type(quantity).__mro__ if "[" not in cls.__name__)
        twin = builtin_codecs.quantity(kind, magnitude, unit)
        if flatten(twin)[1] != flatten(quantity)[1]:
            raise ValueError(f"its unit is not known by its name, {unit}. Convert it, {_USE_CODEC}")
        node = {"$quantity": self._class_name(kind), "$unit": unit}
        return self._fields(node, magnitude=magnitude)

    def _module(self, module: Module) -> Node:
        if isinstance(module, FlaxWrapper):
            return self._wrapper(module)
        kind = type(module)
        node = {"$module": self._class_name(kind)}
        if isinstance(module, Optimizer):
            if attributes(module).get("factory") is None:
                raise ValueError(
                    "this Optimizer was made from a finished transformation, which is a closure. "
                    "Pass a factory, as in sv.Optimizer(model, optax.adam, learning_rate=1e-3); "
                    "for a chain, write a top-level function that returns it"
                )
            if not is_abstract(attributes(module)["step"]) and not optimizer_fits(module):
                raise ValueError(
                    "this Optimizer's state no longer suits its target and settings, so it would "
                    "not load. Make a new one, or delete it"
                )
            return self._attributes(node, module, DERIVED_ATTRIBUTES)
        if builtin_codecs.native_base(kind) is not object:
            raise ValueError(f"it is both a module and a built-in type. Split it, {_USE_CODEC}")
        return self._attributes(node, module)

    def _wrapper(self, wrapper: Any) -> Node:
        own = attributes(wrapper)
        if "_nnx_names" not in own:
            node = self._fields({}, from_linen=own["module"])
            node |= {"$collections": list(wrapper._collections), "$mode": wrapper._mode}
            return self._attributes(node, wrapper, ("module", "_collections", "_mode"))
        node = {"$nnx": self._class_name(wrapper.nnx_type), "$data": sorted(wrapper._nnx_data)}
        if "training" in own.keys() - wrapper._nnx_names:
            node["$training"] = bool(own["training"])
        if wrapper._nnx_is_led:
            node["$led"] = True
        return self._attributes(node, wrapper, own.keys() - wrapper._nnx_names)

    def _variable(self, variable: Variable) -> Node:
        if isinstance(variable, RawView):
            raise ValueError("it is the .raw of a variable. Hold that variable itself")
        name, form = self._class_name(type(variable)), variable._form
        if isinstance(variable, VariableView):
            node = self._fields({"$view": name}, origin=variable.origin, index=variable.index)
            if _is_as_made(variable):
                _ = variable.shape  # an index that is now out of range would not load
            else:
                node["$made_for"] = list(variable._made_for)
            return self._attributes(node, variable)
        if form.is_plain:
            node = self._cell(name, variable._cells[0])
            if presents_another_value(variable):
                node["$raw"] = True
        else:
            parts = [self._cell(self._class_name(Variable), cell) for cell in variable._cells]
            node = {"$composite": name, "$parts": parts}
            given = {"structure": form.skeleton(), "constraint": form.transform}
            self._fields(node, **{key: x for key, x in given.items() if x is not None})
        is_usual = variable.ready_to_trace and variable._ready == variable._ready_by_default
        if not is_usual:
            is_open = variable._ready is None and variable.ready_to_trace
            node["$ready_to_trace"] = None if is_open else variable.ready_to_trace
        return self._attributes(node, variable)

    def _cell(self, class_name: str, cell: Cell) -> Node:
        """The node of a plain variable, or of one array of any other."""
        aval, (batch_axis, names, *_) = access.type_of(cell), access.typed(cell).layout
        node: Node = {
            "$variable": class_name,
            "$shape": list(aval.shape),
            "$dtype": dtype_name(aval.dtype),
        }
        if batch_axis is not None:
            node["$batch_axis"] = batch_axis
        if names is not None:
            node["$axis_names"] = list(names)
        self.arrays.append((node, cell.path_below(self._place.path), cell))
        return node

    def _container(self, obj: Any) -> Node:
        kind, base = type(obj), builtin_codecs.native_base(type(obj))
        if kind is tuple:
            return {"$tuple": self._list(obj)}
        if kind in (set, frozenset):
            members = sorted(map(builtin_codecs.check_key, obj), key=_sort_key)
            return {f"${kind.__name__}": self._list(members)}
        if kind is collections.deque:
            return {"$deque": self._list(obj), "$maxlen": obj.maxlen}
        if kind is VariableStack:
            stack = {"$stack": self._pairs(obj) if obj._has_own_keys else self._list(obj.values())}
            marked = [key for key in obj if key in obj._keys_in_own_terms]
            return self._fields(stack, constrained_keys=marked) if marked else stack
        if base is tuple and hasattr(kind, "_fields") and not _own_attributes(obj):
            fields = dict(zip(kind._fields, obj, strict=True))
            return self._named({"$namedtuple": self._class_name(kind)}, fields, ordered=False)
        if base is not list and base not in DICTS:
            return self._object(obj)
        node: Node = {} if kind in (dict, OptimizerSettings) else {"$type": self._class_name(kind)}
        if base is list:
            node["$list"] = self._list(list.__iter__(obj))
        else:
            node["$dict"] = self._pairs(obj)
        if base is collections.defaultdict:
            self._fields(node, default=obj.default_factory)
        return self._attributes(node, obj)

    def _pairs(self, mapping: Any) -> list[Any]:
        pairs = []
        self._place = self._place._replace(depth=self._place.depth + 1)  # a pair is a level too
        for key, item in builtin_codecs.native_base(type(mapping)).items(mapping):  # type: ignore[attr-defined]
            label = str(key) if builtin_codecs.is_plain_text(key) or type(key) is int else None
            label = label or f"<{builtin_codecs.check_key(key)!r:.60}>"
            pairs.append(pair := [None, None])
            self._add(pair, 0, key, f"{label}.<key>")
            self._add(pair, 1, item, label)
        return pairs

    def _callable(self, obj: Any) -> Node | None:
        if is_bound_method(obj):
            return self._fields({"$method": _method_name(obj)}, owner=obj.__self__)
        if type(obj) is functools.partial:
            if own := [name for name in vars(obj) if not name.startswith("__")]:
                raise ValueError(
                    f"this partial has the attribute {own[0]}, which would be lost. "
                    "Keep that elsewhere, or use a class with a __call__ method"
                )
            node = self._fields({}, partial=obj.func)
            node |= {"$args": self._list(obj.args)} if obj.args else {}
            return self._named(node, obj.keywords)
        if isinstance(obj, HasRecipe):
            transform, fn, options = obj.recipe
            if name_of(transform) not in TRANSFORMS:
                raise ValueError(f"{obj!r} cannot be made again. Make it inside a method")
            return self._named(self._fields({"$transform": name_of(transform)}, of=fn), options)
        if call := call_that_made(obj):
            return self._named({"$call": call[0]}, call[1])
        if isinstance(obj, jax.stages.Wrapped):
            raise ValueError("it was made by jax.jit, whose options cannot be read. Use sv.jit")
        if isinstance(obj, types.FunctionType | types.BuiltinFunctionType):
            what = "a lambda" if obj.__name__ == "<lambda>" else f"the function {obj.__qualname__}"
            raise ValueError(
                f"it is {what}, which cannot be imported by name. Use a method or a top-level "
                f"function, with functools.partial for its settings, {_USE_CODEC}"
            )
        return None

    def _object(self, obj: Any) -> Node:
        kind = type(obj)
        if flax_objects.is_linen_class(kind):
            return self._named({"$linen": self._class_name(kind)}, flax_objects.linen_fields(obj))
        if flax_objects.is_nnx_class(kind):
            raise ValueError(f"it is a Flax {kind.__name__}. Wrap its model with sv.from_nnx")
        if isinstance(obj, io.IOBase):
            raise ValueError(f"it is an open file. Keep its path instead, {_USE_CODEC}")
        is_opaque = kind is object or builtin_codecs.comes_from(kind, "jax.", "jaxlib.")
        if is_opaque or builtin_codecs.native_base(kind) not in builtin_codecs.PLAIN_BASES:
            raise ValueError(
                f"a {kind.__module__}.{kind.__qualname__} cannot be made again from its "
                f"attributes. Delete it before saving, {_USE_CODEC}"
            )
        return self._attributes({"$object": self._class_name(kind)}, obj)


_SCALARS = (int, float, str, bool, type(None))


def _is_as_made(view: VariableView) -> bool:
    """False in a stacked module, where a view may have a shape only under `vmap` or `scan`."""
    try:
        return view._made_for == (view.origin.ndim, view.origin.batch_axis)
    except ShapeError:  # the origin is such a view
        return False


def _own_attributes(obj: object) -> dict[str, Any]:
    # In a class of the user's own, a slot is data whatever its name.
    own = attributes(obj) if is_stateful(obj) else attributes(obj, hidden=frozenset())
    if builtin_codecs.comes_from(type(obj), "numpyro.") and "_inv" in own:
        own["_inv"] = None  # a transform's weak link to its inverse, which it makes again
    if builtin_codecs.comes_from(type(obj), "flax.core.frozen_dict."):
        own["_hash"] = None  # that of text differs in each process
    return own


def _is_compiled_cache(owner: Any, name: str, value: Any) -> bool:
    """A compiled function that a `cached_property` will make again."""
    return (
        callable(value)
        and isinstance(class_attribute(type(owner), name), functools.cached_property)
        and isinstance(value, HasRecipe | jax.stages.Wrapped)
    )


def _method_name(method: Any) -> str:
    owner = method.__self__
    cls = owner if isinstance(owner, type) else type(owner)
    for name in (getattr(method.__func__, "__name__", ""), *dir(cls)):
        found = class_attribute(cls, name)
        function = found.__func__ if isinstance(found, classmethod) else found
        if function is method.__func__ and builtin_codecs.is_method_name(name):
            return name
    raise ValueError(
        f"it is bound to a {cls.__name__}, but is not one of that class's ordinary methods. "
        "Add a method that calls it"
    )


def _sort_key(member: Any) -> tuple[str, Any]:
    """Sets are written in an order that does not depend on the process."""
    return type(member).__name__, member if type(member) in (int, str) else repr(member)
