"""Telling the user's code from libraries, whose own state is not watched, and warning there."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import re
import sys
import sysconfig
import types
import warnings
from pathlib import Path
from typing import Any

from statevar import _jax
from statevar.errors import StateWarning

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"
#: These may be installed from a checkout, and their code runs all through a trace.
_NEVER_THE_USERS = frozenset({"flax", "jax", "jaxlib", "numpy", "optax", "statevar"})

_IMPORT = re.compile(rb"^\s*(from|import\b.*?)\s+statevar\b", re.MULTILINE)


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


def is_users_file(file: str) -> bool:
    is_elsewhere = file.startswith((_STANDARD_LIBRARY, _jax.PACKAGE_DIR, _jax.JAX_DIR, "<frozen"))
    for folder in _INSTALLED:
        if folder in file and not file.startswith(_jax.PACKAGE_DIR):
            return is_users(file.partition(folder)[2].partition(os.sep)[0].removesuffix(".py"))
    return not is_elsewhere


def is_ours(definition: object) -> bool:
    """Whether statevar itself defines a class or function."""
    return str(getattr(definition, "__module__", "")).startswith("statevar.")


def is_numerical_library(module_name: object) -> bool:
    """Whether the module is part of JAX, Flax, NumPy, Optax or statevar."""
    return str(module_name).partition(".")[0] in _NEVER_THE_USERS


def is_settings_library(module_name: str) -> bool:
    """Whether a library's module may hold settings of the user's, as `absl.flags` does."""
    is_standard = module_name.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and not is_numerical_library(module_name)


@functools.cache
def _imports_statevar(package: str) -> bool:
    """The user's own project may be installed too, as it often is on a cluster.

    Its files are searched, since which of its modules have been imported changes over time.
    """
    scope = _globals_of(package)
    files = [Path(scope.get("__file__") or "")]
    for top in scope.get("__path__", ()):
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = set(subfolders) - {"__pycache__", "tests"}
            files += [Path(folder, name) for name in names if name.endswith(".py")]
    for file in files:
        with contextlib.suppress(OSError):
            source = file.read_bytes()
            if b"statevar" in source and _IMPORT.search(source):
                return True
    return False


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
    others = _jax.PACKAGE_DIR, _jax.JAX_DIR, contextlib.__file__
    while frame.f_back and frame.f_code.co_filename.startswith(others):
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
