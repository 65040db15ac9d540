"""`as_function`: a function of variables as a function of its parameters, for solvers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from statevar import _jax
from statevar._util import trees
from statevar._util.trees import PyTree
from statevar.cells import access
from statevar.cells.cell import Binding, Cell
from statevar.cells.frames import open_frames
from statevar.cells.plain_jax import IfCached, OpenToJax
from statevar.engine.capture import StagingFrame
from statevar.engine.isolation import IsolatingFrame
from statevar.engine.lanes import values_of_outer
from statevar.engine.selection import (
    arrays_by_cell,
    check_target,
    differentiated_cells,
    differentiated_leaves,
    gradient_structure,
    is_variable,
    paired_leaves,
)
from statevar.errors import ShapeError, StateError, TraceError
from statevar.graph.callables import Function, function_name
from statevar.graph.marks import in_own_terms
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap
from statevar.state.constraints import keep_exact
from statevar.state.terms import note_raw_mapping, warn_if_made_by_hand
from statevar.state.variable import Variable
from statevar.state.view import VariableView
from statevar.transforms.wrapper import api_boundary, require_callable


@api_boundary
def as_function(fn: Function, wrt: Target, *, flat: bool = False) -> tuple[OfParameters, PyTree]:
    """Turn `fn` into `f(params, *args)`, for SciPy, solvers and samplers. It changes no variable.

    Every other variable is read as it is at the call, and what `fn` assigns is dropped.

    A random stream therefore gives the same draws at each call. Outside `sv.jit`, JAX may cache the
    other variables and attributes that `f` reads. The next change to one of those then empties all
    of JAX's caches, with a warning the first time.

    Args:
        fn: The function.
        wrt: A target. The parameters are the variables that `grad(wrt=wrt)` would pick.
        flat: Whether the parameters are one vector, in the order of `ravel_pytree`.

    Returns:
        `f` and the current parameters, which have the structure of a gradient unless `flat`.
        `f.assign(params)` stores a result in the variables.

    Examples:
        >>> w, goal = sv.TrainVar(1.0), sv.Parameter(3.0)
        >>> f, params = sv.as_function(lambda: (w - goal) ** 2, w)
        >>> f.assign(params - jax.grad(f)(params) / 2)
        >>> print(w.value)
        3.0
    """
    require_callable(fn, "as_function")
    check_target(wrt)
    seen: set[int] = set()
    for variable in differentiated_leaves(wrt):
        if id(variable) in seen:
            raise StateError(f"wrt has {variable._subject} twice. Give each variable once.")
        seen.add(id(variable))
    structure, own = gradient_structure(wrt), in_own_terms(wrt, differentiated_leaves(wrt))
    params = trees.map_leaves(lambda leaf: _parameter(leaf, leaf in own), structure, is_variable)
    if isinstance(structure, dict):
        note_raw_mapping([v for v in differentiated_leaves(wrt) if v not in own], structure)
    if not flat:
        return OfParameters(fn, wrt, None), params
    vector, unravel = ravel_pytree(params)
    return OfParameters(fn, wrt, _Unflattening(unravel, vector.shape, vector.dtype)), vector


def _parameter(variable: Variable, is_in_own_terms: bool) -> PyTree:
    """The integer arrays of a structured value are no parameters, and have None in their place."""
    if isinstance(variable, VariableView):
        variable._differentiated_cell()  # refuses those that `grad` does
        return variable.value
    chosen = differentiated_cells(variable)
    form = variable._form if is_in_own_terms else variable._form.unconstrained
    return form.stored(
        [form.presented(access.read(cell)) if cell in chosen else None for cell in variable._cells]
    )


class _Unflattening:
    def __init__(self, unravel: Function, shape: tuple[int, ...], dtype: Any) -> None:
        self._unravel, self._shape, self._dtype = unravel, shape, dtype

    def __call__(self, vector: Any) -> PyTree:
        vector = unwrap(vector)
        if isinstance(vector, dict) or np.shape(vector) != self._shape:
            given = "a dict" if isinstance(vector, dict) else f"the shape {np.shape(vector)}"
            raise ShapeError(
                f"With flat=True the parameters are one vector of shape {self._shape}, but got "
                f"{given}. For several vectors, use jax.vmap."
            )
        return self._unravel(jnp.asarray(vector, self._dtype))  # SciPy gives float64


class _CallFrame(IsolatingFrame):
    """A solver's adjoint calls the function again in a derivative rule, out of reach of variables.

    There it gets what the function read in the forward pass, as a closure would, if that is one
    value throughout, and one that the step around the derivative has not computed itself.
    """

    def __init__(self, given: list[Cell], open_to_jax: OpenToJax) -> None:
        super().__init__(given, if_cached=IfCached.BAKE_IN, open_to_jax=open_to_jax)
        self._memories = [f.remembered for f in open_frames() if f.remembered is not None]

    def outer_binding(self, cell: Cell, writing: bool) -> Binding:
        key = self.open_to_jax, cell
        try:
            found = super().outer_binding(cell, writing)
        except TraceError:
            known = self._memories[0].get(key) if self._memories else None
            if known is None or not _lend_to_rule(known.value):
                raise
            _jax.spoil_caches(by_value=True)
            return known
        for memory in self._memories:
            first = memory.setdefault(key, Binding(found.shared(), found.aval, found.layout))
            if first is not None and first.value is not found.shared():
                memory[key] = None
        return found


def _lend_to_rule(value: object) -> bool:
    if not isinstance(value, _jax.Tracer):
        return True
    frame = next((frame for frame in open_frames() if isinstance(frame, StagingFrame)), None)
    if frame is None or not any(value is slot for slot in frame.slots.values()):
        return False
    frame.has_slots_in_rules = True
    return True


class OfParameters:
    """What `as_function` makes."""

    def __init__(
        self, fn: Function, wrt: Target, unflatten: Callable[[Any], PyTree] | None
    ) -> None:
        self._fn, self._wrt, self._unflatten = fn, wrt, unflatten
        self._open_to_jax = OpenToJax(may_clear=True)
        self.__name__ = function_name(fn)

    @api_boundary
    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        pairs = self._paired(params)
        whole = [variable for variable, _ in pairs if not isinstance(variable, VariableView)]
        given = [cell for variable in whole for cell in differentiated_cells(variable)]
        with _CallFrame(given, self._open_to_jax) as frame:
            self._assign(pairs, params)
            return values_of_outer(self._fn(*args, **kwargs), frame.opened)

    @api_boundary
    def assign(self, params: PyTree) -> None:
        """Store parameters in their variables, all of them or none."""
        with access.all_or_nothing():
            self._assign(self._paired(params), params)

    def _paired(self, params: PyTree) -> list[tuple[Variable, Any]]:
        tree = params if self._unflatten is None else self._unflatten(params)
        return list(paired_leaves(gradient_structure(self._wrt), tree, "params"))

    def _assign(self, pairs: list[tuple[Variable, Any]], params: PyTree) -> None:
        own = in_own_terms(self._wrt, [variable for variable, _ in pairs])
        if isinstance(params, dict):
            warn_if_made_by_hand({v: value for v, value in pairs if v not in own}, None)
        # A view assigns a part of what may be another parameter, and a transform may read one.
        pairs = sorted(pairs, key=lambda pair: (pair[0] in own, isinstance(pair[0], VariableView)))
        for variable, value in pairs:
            if isinstance(variable, VariableView):
                variable.value = value
                continue
            by_cell = arrays_by_cell(variable, value, "params")
            if variable in own:
                for cell, array in by_cell.items():
                    raw = variable._raw_for(cell, array)
                    by_cell[cell] = keep_exact(variable._form.transform, raw, array)
            access.write_all(by_cell, by_cell.values())

    def __repr__(self) -> str:
        return f"sv.as_function({self.__name__})"
