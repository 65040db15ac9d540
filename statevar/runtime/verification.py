"""`verify=True`: checking a cached trace against one that was made just now.

This needs no knowledge of where a program keeps its settings, so it catches what guards cannot.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from statevar import _jax
from statevar._jax import jaxprs
from statevar._util.dtypes import plain_numbers
from statevar._util.user_code import is_users_file
from statevar.cells.cell import Cell
from statevar.engine.capture import Staged
from statevar.errors import TraceError

_ADDRESS = re.compile(r"0x[0-9a-f]+")


class Step(NamedTuple):
    """One operation of a trace, with the contents of the constants that it takes."""

    description: Hashable
    #: The user's file and line that made it, if known.
    site: str | None


def outline(staged: Staged) -> list[Step]:
    """What a trace computes. It is made at once, since a NumPy array may be changed in place."""
    steps = list(_steps(staged.jaxpr, staged.closure, None))
    result = staged.blueprint.tree, tuple(map(id, staged.writes))
    return [*steps, Step(result, None)]


def require_same(cached: list[Step], fresh: list[Step], name: str) -> None:
    for old, new in itertools.zip_longest(cached, fresh, fillvalue=Step(None, None)):
        if old.description != new.description:
            site = new.site or old.site
            raise TraceError(
                f"{name} does not compute what it did when it was traced. The first difference is "
                f"{f'at {site}' if site else 'in what it returns or assigns'}. Something that it "
                "reads has changed in a place that is not watched, such as a library's own state, "
                "a file, the clock or a random generator. Pass the value as an argument, or call "
                "the function's clear_cache() after changing it."
            )


def _steps(jaxpr: _jax.Jaxpr, closure: Sequence[object], site: str | None) -> Iterator[Step]:
    """With a `site`, that is where all of the steps are said to be."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    names: dict[Any, Hashable] = {var: number for number, var in enumerate(inputs[len(closure) :])}
    for var, item in zip(inputs, closure, strict=False):
        names[var] = ("variable", id(item)) if isinstance(item, Cell) else _described(item)

    def name_of(atom: _jax.Atom) -> Hashable:
        return _described(atom.val) if isinstance(atom, _jax.Literal) else names[atom]

    for position, equation in enumerate(jaxpr.eqns):
        here = site or _site_of(equation)
        parameters = [(name, _described(x)) for name, x in jaxprs.parameters(equation).items()]
        types = [var.aval for var in equation.outvars]
        operation = jaxprs.primitive_name(equation), *parameters, *types
        yield Step((operation, *map(name_of, equation.invars)), here)
        for body in jaxprs.bodies(equation):
            # JAX caches the body of a `jit`, with the lines of whichever call came first.
            yield from _steps(
                body, _jax.constants(body), here if jaxprs.called_name(equation) else site
            )
        names.update((var, (position, number)) for number, var in enumerate(equation.outvars))
    yield Step(tuple(map(name_of, jaxpr.outvars)), site)


def _described(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, _jax.Tracer) or jaxprs.is_jaxpr(value) or callable(value):
        return None  # a body is compared apart, and a callback or a rule is new in every trace
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return id(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        with _jax.outside_traces():
            array = np.asarray(plain_numbers(value) if isinstance(value, jax.Array) else value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    return _ADDRESS.sub("", repr(value))


def _site_of(equation: _jax.Equation) -> str | None:
    lines = jaxprs.python_lines(equation)
    return next((f"{file}:{line}" for file, line in lines if is_users_file(file)), None)
