"""Building the objects that a model file describes. Nothing in the file is trusted."""

from __future__ import annotations

import collections
import contextlib
import difflib
import enum
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from statevar._util.attributes import OwnAttribute, class_attribute, slot_names
from statevar._util.settings_key import is_bound_method
from statevar._util.trees import DICTS
from statevar.cells.cell import Layout
from statevar.graph.callables import HasRecipe
from statevar.graph.own_terms import Constrained
from statevar.model_files import builtin_codecs, flax_objects
from statevar.model_files.builtin_codecs import as_int, as_list, as_text
from statevar.model_files.codecs import Codec
from statevar.model_files.index import Index, Node, named_items
from statevar.model_files.names import FACTORIES, OPTIMIZERS, TRANSFORMS, Names, name_of
from statevar.model_files.tasks import Builder, Task
from statevar.model_files.values import ValueReader, optimizer_fits
from statevar.optim.optimizer import DERIVED_ATTRIBUTES, Optimizer, rebuild
from statevar.state.constraints import check_transform
from statevar.state.construction import completed_names, normalized_axis
from statevar.state.containers import VarDict, VarList
from statevar.state.forms import PLAIN, Form
from statevar.state.module import Module, adopt_members, fill_module
from statevar.state.stack import VariableStack
from statevar.state.stored import presents_another_value, stored_form, write_stored
from statevar.state.variable import Variable
from statevar.state.view import VariableView, immutable_entry

_INDEX_ENTRIES = (int, slice, np.ndarray, np.generic, Variable, types.NoneType, types.EllipsisType)


class Decoder(Builder):
    """Builds one file's model. A node with the tag `$name` is built by the method `_name`."""

    def __init__(
        self, index: Index, names: Names, codecs: Mapping[str, Codec], reader: ValueReader
    ) -> None:
        super().__init__(index)
        self._names, self._codecs, self._reader = names, codecs, reader
        #: What has to wait until every object is whole, and before that the dicts and sets.
        self._rehashing: list[tuple[Any, Callable[[], Any]]] = []
        self._finishing: list[tuple[Any, Callable[[], Any]]] = []

    def decode(self, root: Any) -> Any:
        model = self._whole(root)
        for node, finish in self._rehashing + self._finishing:
            with self._index.blaming(node):
                finish()
        return model

    def _make(self, node: Any) -> Task:
        tag = "$list" if type(node) is list else self._index.tags[id(node)]
        if tag in builtin_codecs.VALUE_DECODERS:
            return builtin_codecs.VALUE_DECODERS[tag](node[tag])
        if tag in ("$array", "$scalar"):
            return self._reader.array(node)
        if tag in ("$class", "$function"):
            return self._names.find(node[tag])
        return (yield from getattr(self, f"_{tag[1:]}")(node))

    def _class(self, node: Node, key: str, base: Any, what: str) -> Any:
        cls = self._names.find(node[key])
        if not isinstance(cls, type) or not issubclass(cls, base):
            raise ValueError(f"{node[key]} is not {what}")
        return cls

    def _attributes(self, node: Node, obj: Any) -> Task:
        """Written straight into the object, so that no property or `__setattr__` runs."""
        cls, found = type(obj), (yield from self._named(node))
        base = next((b for b in _OWN_BASES if isinstance(obj, b)), object)
        slots = slot_names(cls)
        for name, value in found.items():
            inherited = class_attribute(base, name)
            if inspect.isdatadescriptor(inherited) and not isinstance(inherited, OwnAttribute):
                raise ValueError(f"a file cannot set the attribute {name} of a {cls.__name__}")
            if name in slots:
                object.__setattr__(obj, name, value)
            else:
                object.__getattribute__(obj, "__dict__")[name] = value
        if isinstance(obj, Module):
            self._finishing.append((node, functools.partial(_adopt_members, obj, node, found)))

    def _module(self, node: Node) -> Task:
        cls = self._class(node, "$module", Module, "a subclass of sv.Module")
        module = yield from self._fill(node, Module.__new__(cls), self._attributes)
        if issubclass(cls, Optimizer):
            self._finishing.append((node, functools.partial(self._restart, module, node)))
        return module

    def _nnx(self, node: Node) -> Task:
        mirror = flax_objects.blank_mirror(self._class(node, "$nnx", object, "a class"))
        names, data = frozenset(named_items(node)), map(as_text, as_list(node["$data"]))
        if any(name.startswith("_nnx_") or name == "nnx_type" for name in names):
            raise ValueError("a file cannot set statevar's own attributes of an NNX module")
        marks = {"_nnx_names": names, "_nnx_data": frozenset(data)}
        flags = {"training": node.get("$training"), "_nnx_is_led": node.get("$led")}
        fill_module(mirror, {name: _flag(x) for name, x in flags.items() if x is not None} | marks)
        return self._fill(node, mirror, self._attributes)

    def _linen(self, node: Node) -> Task:
        cls = self._class(node, "$linen", object, "a class")
        if not flax_objects.is_linen_class(cls):
            raise ValueError(f"{node['$linen']} is not a class of Linen modules")
        module = object.__new__(cls)
        flax_objects.finish_linen(module, (yield from self._named(node)))
        return module

    def _from_linen(self, node: Node) -> Task:
        (module,) = yield from self._all([node["$from_linen"]])
        collections = tuple(map(as_text, as_list(node["$collections"])))
        if not flax_objects.is_linen_class(type(module)):
            raise ValueError("$from_linen must be a $linen")
        if lacking := {"rngs", *collections} - named_items(node).keys():
            raise ValueError(f"the key {min(lacking)!r:.60} is missing")
        wrapper, mode = flax_objects.blank_linen_wrapper(), node.get("$mode")
        own = {"module": module, "_collections": collections}
        fill_module(wrapper, own | ({} if mode is None else {"_mode": _flag(mode)}))
        return (yield from self._fill(node, wrapper, self._attributes))

    def _restart(self, optimizer: Optimizer, node: Node) -> None:
        """The one place where loading calls a function with settings from the file."""
        for name in named_items(node):
            if name in DERIVED_ATTRIBUTES or callable(class_attribute(type(optimizer), name)):
                raise ValueError(f"a file cannot set the attribute {name} of an Optimizer")
        factory = optimizer.factory
        if name_of(factory) not in OPTIMIZERS and not self._names.vouches_for(factory):
            raise ValueError(
                "its factory is not one of Optax's optimizers. Name one such as optax.adam, or "
                f"pass allow={[name_of(factory) or 'a.top_level.function']}"
            )
        self._check_arguments(optimizer.settings)
        self._check_arguments(optimizer.state, len(self._index.tags) * 4)
        try:
            rebuild(optimizer)
            fits = optimizer_fits(optimizer)
        except KeyError:
            fits = False
        if not fits:
            raise ValueError("its stored state does not suit this factory, settings and target")

    def _check_arguments(
        self, arguments: Any, most: int = builtin_codecs.MOST_ARGUMENT_PARTS
    ) -> None:
        """Optax calls masks and schedules as it starts, and a module's code is not Optax's."""
        for part in builtin_codecs.parts(arguments, most):
            if isinstance(part, HasRecipe):
                self._check_arguments(part.recipe.fn)
            owner = part.__self__ if is_bound_method(part) else part
            cls = owner if isinstance(owner, type) else type(owner)
            has_code = callable(part) or isinstance(part, Module)
            is_layer = issubclass(cls, _OWN_BASES) or builtin_codecs.comes_from(cls, "flax.")
            if has_code and is_layer and not self._names.vouches_for(cls):
                raise ValueError(
                    f"loading could call a {cls.__name__}. Pass allow={[name_of(cls)]}"
                )

    def _variable(self, node: Node) -> Task:
        cls = self._class(node, "$variable", Variable, "a subclass of sv.Variable")
        if issubclass(cls, VariableView):
            raise ValueError("a view is written as $view")
        value = self._reader.variable(node)
        axis, names = node.get("$batch_axis"), node.get("$axis_names")
        axis = normalized_axis(None if axis is None else as_int(axis), value.ndim)
        names = completed_names(None if names is None else as_list(names), value.ndim, axis)
        if cls._is_stream and not node["$dtype"].startswith("key<"):
            raise ValueError(f"a {cls.__name__} holds typed keys, not {node['$dtype']}")
        variable = cls._from_arrays(PLAIN, [value], [Layout(axis, names)], _readiness(node, cls))
        has_value = "$value" in node or "$stored" in node
        if has_value and presents_another_value(variable) and not node.get("$raw"):
            self._finishing.append((node, functools.partial(_assign, variable, value)))
        return (yield from self._fill(node, variable, self._attributes))

    def _composite(self, node: Node) -> Task:
        cls = self._class(node, "$composite", Variable, "a subclass of sv.Variable")
        given = [node.get("$structure"), node.get("$constraint"), *as_list(node["$parts"])]
        skeleton, transform, *parts = yield from self._all(given)
        if transform is not None:
            check_transform(transform)
        form = Form.from_skeleton(skeleton, transform)
        are_plain = all(type(part) is Variable and part._form.is_plain for part in parts)
        if issubclass(cls, VariableView) or not are_plain or len(parts) != len(form.labels):
            raise ValueError("$parts must have a plain $variable for each leaf of $structure")
        arrays, layouts = [part.value for part in parts], [part._layout for part in parts]
        variable = cls._from_arrays(form, arrays, layouts, _readiness(node, cls))
        return (yield from self._fill(node, variable, self._attributes))

    def _pytree(self, node: Node) -> Task:
        cls = self._class(node, "$pytree", object, "a class")
        if not builtin_codecs.comes_from(cls, "jax.experimental.sparse."):
            raise ValueError(f"{node['$pytree']} is not one of JAX's sparse matrices")
        fixed, *children = yield from self._all([node["$fixed"], *as_list(node["$children"])])
        return cls.tree_unflatten(fixed, children)

    def _quantity(self, node: Node) -> Task:
        cls = self._class(node, "$quantity", object, "a class")
        if not jax.tree_util.is_tree_node(cls) or not self._names.vouches_for(cls):
            raise ValueError(f"{node['$quantity']} is no quantity of a library that is allowed")
        (magnitude,) = yield from self._all([node["$magnitude"]])
        return builtin_codecs.quantity(cls, magnitude, as_text(node["$unit"]))

    def _view(self, node: Node) -> Task:
        cls = self._class(node, "$view", VariableView, "a subclass of sv.VariableView")
        origin, index = yield from self._all([node["$origin"], node["$index"]])
        entries = index if type(index) is tuple else (index,)
        if not isinstance(origin, Variable):
            raise ValueError("$origin must be a variable")
        if not all(isinstance(entry, _INDEX_ENTRIES) for entry in entries):
            raise ValueError("$index may hold integers, slices, NumPy arrays and variables only")
        is_as_made = "$made_for" not in node  # a stacked view may have no shape until it is mapped
        ndim, axis = as_list(
            [origin.ndim, origin.batch_axis] if is_as_made else node["$made_for"], 2
        )
        kept = tuple(map(immutable_entry, entries))
        made_for = as_int(ndim), None if axis is None else as_int(axis)
        view = cls._over(origin, kept if type(index) is tuple else kept[0], made_for)
        if is_as_made:
            _ = view.shape  # refuses an index that is out of range
        return (yield from self._fill(node, view, self._attributes))

    def _object(self, node: Node) -> Task:
        cls = self._class(node, "$object", object, "a class")
        base: Any = builtin_codecs.native_base(cls)
        is_layer = flax_objects.is_nnx_class(cls) or flax_objects.is_linen_class(cls)
        if base not in builtin_codecs.PLAIN_BASES or issubclass(cls, _OWN_BASES) or is_layer:
            raise ValueError(f"a {cls.__name__} cannot be written as $object")
        return (yield from self._fill(node, base.__new__(cls), self._attributes))

    def _blank(self, node: Any, default: type, bases: tuple[type, ...]) -> Any:
        if type(node) is list or "$type" not in node:
            return default()
        cls = self._class(node, "$type", default, f"a kind of {default.__name__}")
        base = next(
            (b for b in (VarList, VarDict) if issubclass(cls, b)), builtin_codecs.native_base(cls)
        )
        if builtin_codecs.native_base(cls) not in bases or issubclass(cls, Module):
            raise ValueError(f"a {cls.__name__} cannot be written as ${default.__name__}")
        return base.__new__(cls)  # type: ignore[call-overload]

    def _list(self, node: Any) -> Task:
        return self._fill(node, self._blank(node, list, (list,)), self._list_items)

    def _list_items(self, node: Any, obj: Any) -> Task:
        items = yield from self._all(node if type(node) is list else as_list(node["$list"]))
        if type(node) is dict:
            yield from self._attributes(node, obj)
        (VarList if isinstance(obj, VarList) else list).extend(obj, items)

    def _dict(self, node: Node) -> Task:
        return self._fill(node, self._blank(node, dict, DICTS), self._dict_items)

    def _pairs(self, pairs: Any) -> Task:
        nodes = itertools.chain.from_iterable(as_list(pair, 2) for pair in as_list(pairs))
        flat = yield from self._all(nodes)
        return list(map(builtin_codecs.check_key, flat[::2])), flat[1::2]

    def _hash_in(self, node: Node, keys: list[Any], put: Callable[[], None]) -> None:
        """In a cycle a key may still be blank, and its hash may depend on its attributes."""
        hashes = None
        with contextlib.suppress(Exception):  # a real mistake is raised by the second try
            put()
            hashes = list(map(hash, keys))

        def again() -> None:
            if hashes != list(map(hash, keys)):
                put()

        self._rehashing.append((node, again))

    def _dict_items(self, node: Node, obj: Any) -> Task:
        keys, items = yield from self._pairs(node["$dict"])
        if "$default" in node:
            (obj.default_factory,) = yield from self._all([node["$default"]])
        yield from self._attributes(node, obj)
        base: Any = VarDict if isinstance(obj, VarDict) else builtin_codecs.native_base(type(obj))

        def put() -> None:
            base.clear(obj)
            for key, item in _distinct(keys, items).items():
                base.__setitem__(obj, key, item)

        self._hash_in(node, keys, put)

    def _mapping(self, node: Node) -> Task:
        def fill(node: Node, obj: dict[str, Any]) -> Task:
            obj.update((yield from self._named(node)))

        return self._fill(node, {}, fill)

    def _set(self, node: Node) -> Task:
        def fill(node: Node, obj: set[Any]) -> Task:
            members = list(
                map(builtin_codecs.check_key, (yield from self._all(as_list(node["$set"]))))
            )

            def put() -> None:
                obj.clear()
                obj.update(members)

            self._hash_in(node, members, put)

        return self._fill(node, set(), fill)

    def _deque(self, node: Node) -> Task:
        def fill(node: Node, obj: collections.deque[Any]) -> Task:
            obj.extend((yield from self._all(as_list(node["$deque"]))))

        most = None if node.get("$maxlen") is None else as_int(node["$maxlen"])
        if most is not None and len(as_list(node["$deque"])) > most:
            raise ValueError(f"it has more than {most} items. Remove some, or raise $maxlen")
        return self._fill(node, collections.deque(maxlen=most), fill)

    def _frozenset(self, node: Node) -> Task:
        members = list(
            map(builtin_codecs.check_key, (yield from self._all(as_list(node["$frozenset"]))))
        )
        made = frozenset(members)

        def check() -> None:
            if not all(member in made for member in members):
                raise ValueError("the hash of a member depends on a cycle. Write $set instead")

        self._rehashing.append((node, check))
        return made

    def _tuple(self, node: Node) -> Task:
        return tuple((yield from self._all(as_list(node["$tuple"]))))

    def _slice(self, node: Node) -> Task:
        return slice(*(yield from self._all(as_list(node["$slice"], 3))))

    def _stack(self, node: Node) -> Task:
        members = as_list(node["$stack"])
        if members and type(members[0]) is list:
            stack = VariableStack(_distinct(*(yield from self._pairs(members))))
            stack._closed_to_others = True
            marked = yield from self._all(as_list(node.get("$constrained_keys", [])))
            stack._keys_in_own_terms = frozenset(marked)
            return stack
        return VariableStack({id(v): v for v in (yield from self._all(members))})

    def _constrained(self, node: Node) -> Task:
        return Constrained(*(yield from self._all([node["$constrained"]])))

    def _namedtuple(self, node: Node) -> Task:
        cls = self._class(node, "$namedtuple", tuple, "a named tuple")
        found = cls._field_defaults | (yield from self._named(node))
        if found.keys() != set(cls._fields):
            raise ValueError(f"a {cls.__name__} has the fields {cls._fields}, not {tuple(found)}")
        return tuple.__new__(cls, [found[name] for name in cls._fields])

    def _enum(self, node: Node) -> Task:
        cls = self._class(node, "$enum", enum.Enum, "an enum")
        (member,) = yield from self._all([node["$member"]])
        if issubclass(cls, enum.Flag) and not isinstance(member, str):
            return cls(as_int(member))
        if not isinstance(member, str) or member not in cls.__members__:
            raise ValueError(f"$member must be one of {', '.join(cls.__members__)}")
        return cls.__members__[member]

    def _method(self, node: Node) -> Task:
        name, (owner,) = as_text(node["$method"]), (yield from self._all([node["$owner"]]))
        cls = owner if isinstance(owner, type) else type(owner)
        if not issubclass(cls, _OWN_BASES) and not self._names.vouches_for(cls):
            raise ValueError(f"a method of a {cls.__name__} needs allow={[name_of(cls)]}")
        found = class_attribute(cls, name) if builtin_codecs.is_method_name(name) else None
        if isinstance(found, classmethod):
            return found.__get__(None, cls)
        if not callable(found) or not hasattr(type(found), "__get__") or owner is cls:
            close = difflib.get_close_matches(name[:100], dir(cls), n=1)
            hint = f". Did you mean {close[0]}?" if close and close != [name] else ""
            raise ValueError(f"{cls.__name__} has no ordinary method {name!r:.60}{hint}")
        return found.__get__(owner, cls)

    def _partial(self, node: Node) -> Task:
        arguments = yield from self._all([node["$partial"], *as_list(node.get("$args", []))])
        return functools.partial(*arguments, **(yield from self._named(node)))

    def _transform(self, node: Node) -> Task:
        if node["$transform"] not in TRANSFORMS:
            raise ValueError(f"{node['$transform']} is not one of statevar's transforms")
        (function,), options = (yield from self._all([node["$of"]])), (yield from self._named(node))
        if not callable(function):
            raise ValueError("$of must be a function")
        collections.deque(
            builtin_codecs.parts(options, builtin_codecs.MOST_ARGUMENT_PARTS), maxlen=0
        )
        return self._names.find(node["$transform"])(function, **options)

    def _call(self, node: Node) -> Task:
        if node["$call"] not in FACTORIES:
            raise ValueError(f"$call makes initializers and schedules only, not {node['$call']}")
        arguments = yield from self._named(node)
        self._check_arguments(arguments)
        return self._names.find(node["$call"])(**arguments)

    def _codec(self, node: Node) -> Task:
        name = as_text(node["$codec"])
        if name not in self._codecs:
            raise ValueError(
                f"it needs the codec {name!r:.60}. Pass that in codecs=, or call sv.register_codec"
            )
        (data,) = yield from self._all([node["$data"]])
        return self._codecs[name].decode(data)


_OWN_BASES = (Module, VariableView, Variable, VarList, VarDict)


def _readiness(node: Node, cls: type[Variable]) -> bool | None:
    ready = node.get("$ready_to_trace", cls._ready_by_default)
    if ready is not None and type(ready) is not bool:
        raise ValueError("$ready_to_trace must be true, false or null")
    return ready


def _flag(value: object) -> bool:
    if type(value) is not bool:
        raise ValueError(f"expected true or false, but found {value!r:.60}")
    return value


def _distinct(keys: list[Any], items: list[Any]) -> dict[Any, Any]:
    found = dict(zip(keys, items, strict=True))
    if len(found) < len(keys):
        raise ValueError("two of its keys are equal")
    return found


def _adopt_members(module: Module, node: Node, found: dict[str, Any]) -> None:
    # A container that many modules share is walked once, for the module where it stands.
    for name, child in named_items(node).items():
        is_shared = type(child) is dict and "$ref" in child
        if not is_shared or not isinstance(found[name], list | tuple | dict):
            adopt_members(module, name, found[name])


def _assign(variable: Variable, value: Any) -> None:
    write_stored([variable], [stored_form(variable, value)])
