"""Telling the user's code from libraries, whose own state is not watched, and warning there."""

from __future__ import annotations

import dis
import functools
import os
import sys
import sysconfig
import types
import warnings
from typing import Any

from statevar import _jax
from statevar.errors import StateWarning

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"
#: These may be installed from a checkout, and their code runs all through a trace.
_NEVER_THE_USERS = frozenset({"flax", "jax", "jaxlib", "numpy", "optax", "statevar"})


@functools.cache
def is_users(module_name: object) -> bool:
    """Whether the Python module of this `__name__` is the user's."""
    package = str(module_name).partition(".")[0]
    if package in _NEVER_THE_USERS or package.startswith("namedtuple_"):
        return False
    file = _globals_of(str(module_name)).get("__file__")
    if package == "__main__" or file is None:  # built into Python, or made by `exec`
        is_generated = package != module_name and not is_users(package)
        return package not in sys.stdlib_module_names and not is_generated
    if any(folder in file for folder in _INSTALLED):
        return _imports_statevar(package)
    return not file.startswith(_STANDARD_LIBRARY)


def is_ours(definition: object) -> bool:
    """Whether statevar itself defines a class or function."""
    return str(getattr(definition, "__module__", "")).startswith("statevar.")


@functools.cache
def _imports_statevar(package: str) -> bool:
    """The user's own project may be installed too, as it often is on a cluster."""
    exported = [value for name, value in _globals_of("statevar").items() if name[0] != "_"]
    ours = {id(value) for value in exported if is_ours(value)}
    ours.add(id(sys.modules["statevar"]))
    names = [name for name in sys.modules.copy() if name.partition(".")[0] == package]
    return any(not ours.isdisjoint(map(id, _globals_of(name).copy().values())) for name in names)


def _globals_of(module_name: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module_name), "__dict__", {})


def users_bases(cls: type) -> list[type]:
    """Those of `cls` and its bases that the user wrote."""
    return [base for base in cls.__mro__ if is_users(base.__module__) or _is_from_exec(base)]


def _is_from_exec(cls: type) -> bool:
    """With no `__name__` in its globals, a class passes for a built-in one."""
    return vars(cls).get("__module__") == "builtins"


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost Python frame of the user's code, and its `stacklevel` from the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_jax.PACKAGE_DIR, _jax.JAX_DIR)):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = StateWarning) -> None:
    """Warn at the user's line."""
    warnings.warn(message, category, stacklevel=user_frame()[1])


def assigns_to_a_name(frame: types.FrameType) -> bool:
    """Whether the `+=` that `frame` is running has a bare name on its left, not `a.b` or `a[i]`."""
    later = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    following = next((step.opname for step in later if step.opname != "EXTENDED_ARG"), "")
    return following.startswith("STORE_")  # the others first swap the result below its owner


#: Methods that change a dict.
_CHANGING = frozenset({"clear", "pop", "popitem", "setdefault", "update"})


@functools.lru_cache(maxsize=1024)
def changes_what_it_gets(code: types.CodeType, offset: int) -> bool:
    """Whether the attribute that is read here starts a target, as `a.b` does in `a.b[k] += 1`."""
    steps = list(dis.get_instructions(code))
    here: Any = next(step.positions for step in reversed(steps) if step.offset <= offset)
    if here.col_offset is None:
        return False
    for step in steps:
        span: Any = step.positions
        is_store = step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")
        is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _CHANGING
        starts_here = (span.lineno, span.col_offset) == (here.lineno, here.col_offset)
        if (is_store or is_method) and starts_here and span != here:
            return True
    return False
