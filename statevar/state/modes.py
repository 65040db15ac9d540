"""`train` and `eval`: setting the mode of a module and of all below it, or of none."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from statevar._util.attributes import attributes, class_attribute, set_attributes
from statevar._util.user_code import is_ours
from statevar.cells.access import all_or_nothing
from statevar.cells.watch import note_change, note_read, setting_mode
from statevar.cells.watch_state import MEMBERS, Watched
from statevar.state.logs import MemberSearch, is_plain_container
from statevar.state.variable import Variable
from statevar.state.walk import is_container, walk

#: The ids of the modules whose mode is being set. A link to a parent leads back to those.
_under_way: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "modes", default=frozenset()
)


def set_mode(root: Any, mode: bool, assign: Callable[[Any, bool], None]) -> None:
    """Call `assign` on each module, but leave one that has its own `train` or `eval` to that."""
    above = _under_way.get()
    plain, switches = [root], {}

    def is_plain(module: Any) -> bool:
        if id(module) in above:
            return False
        if (switch := _own_switch(module, mode)) is None:
            plain.append(module)
        else:
            switches[id(module)] = switch
        return switch is None

    _search(root, is_plain)
    everything = list(plain)
    if switches:
        _search(root, lambda module: everything.append(module) is None)  # type: ignore[func-returns-value]
    token = _under_way.set(above.union(map(id, plain)))
    try:
        # A layer's own method may assign variables, as one that merges an adapter does.
        writes = all_or_nothing() if switches else contextlib.nullcontext()
        with setting_mode(), _undone_on_error(everything), writes:
            for module in plain:
                assign(module, mode)
                note_read(module, MEMBERS)
            for switch in switches.values():  # last, so that they decide about what is shared
                switch()
    finally:
        _under_way.reset(token)


def _search(root: Watched, enters_module: Callable[[Any], bool]) -> None:
    """Ask about each module below `root`."""
    state = root._watch_state
    search = state.logs = MemberSearch(state.logs)

    def enters(node: object) -> bool:
        if is_plain_container(node):
            return search.holds_members(node)
        is_module = not is_container(node) and not isinstance(node, Variable)
        return node is root or is_container(node) or (is_module and enters_module(node))

    for _ in walk(root, enters):
        pass


def _own_switch(module: Any, mode: bool) -> Callable[[], object] | None:
    if _sets_mode(class_attribute(type(module), "eval")) and not mode:
        return module.eval
    train = class_attribute(type(module), "train")
    if not _sets_mode(train):
        return None
    if _takes(train, mode):
        return lambda: module.train(mode)
    if _takes(train, mode=mode):
        return lambda: module.train(mode=mode)
    return module.train if mode else None


def _sets_mode(method: Any) -> bool:
    """Whether the user wrote this to set a mode. `train` is a common name for a training loop."""
    function = inspect.unwrap(method) if callable(method) else None
    if not inspect.isfunction(function) or is_ours(function):
        return False
    parameters = list(inspect.signature(function).parameters.values())[1:]
    if parameters and parameters[0].name == "mode":
        return _takes(function, True) or _takes(function)
    names = set(function.__code__.co_names)
    calls_base = bool(names & {"super", "Module"}) and bool(names & {"train", "eval"})
    # With a first parameter such as `epochs=3`, it is a loop that sets the mode as it starts.
    first = parameters[0].default if parameters else True
    takes_mode = type(first) is bool or first is inspect.Parameter.empty
    return _takes(function) and takes_mode and (calls_base or "training" in names)


def _takes(method: Any, /, *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(method).bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def _undone_on_error(modules: list[Any]) -> Iterator[None]:
    saved = [attributes(module) for module in modules]
    try:
        yield
    except BaseException:
        for module, before in zip(modules, saved, strict=True):
            now = attributes(module)
            for name in now.keys() - before.keys():
                object.__delattr__(module, name)
            set_attributes(module, before)
            note_change(module, MEMBERS, *now, *before)
        raise
