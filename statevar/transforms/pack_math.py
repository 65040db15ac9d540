"""Doing elementwise work on a whole pack at once, where each of its rows has the same formula.

An optimizer's update is the usual case. Row by row, it costs XLA a slice and a kernel for each
variable, both to compile and to run.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from statevar import _jax

_ELEMENTWISE = frozenset(
    {
        *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
        *("sqrt", "rsqrt", "square", "pow", "integer_pow", "exp", "expm1", "log", "log1p"),
        *("tanh", "logistic", "sin", "cos", "floor", "ceil", "convert_element_type"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    }
)
_DEEPEST = 64
_MOST_ATTEMPTS = 8

#: One of a jaxpr's values for each row of a pack.
Column = Sequence[Any]


def can_stack(aval: _jax.Aval) -> bool:
    """A 64-bit value from inside `jax.enable_x64` would be cut to 32 bits out here."""
    dtype = aval.dtype
    return isinstance(dtype, np.dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _identity(atom: Any) -> Hashable:
    if isinstance(atom, _jax.Literal):
        return atom.aval, np.asarray(atom.val).tobytes()
    return atom


def _operation(eqn: Any) -> Hashable:
    return eqn.primitive, tuple(eqn.params.items()), tuple(atom.aval for atom in eqn.invars)


def _opened(jaxpr: _jax.Jaxpr) -> _jax.Jaxpr:
    """Optax and `jax.numpy` put some of their elementwise work into a `jit` of its own."""
    allowed = _ELEMENTWISE | {"broadcast_in_dim", "jit"}
    return _jax.inlined(jaxpr, lambda inner: all(e.primitive.name in allowed for e in inner.eqns))


def _elementwise(jaxpr: _jax.Jaxpr) -> dict[Hashable, Any]:
    return {
        eqn.outvars[0]: eqn
        for eqn in jaxpr.eqns
        if eqn.primitive.name in _ELEMENTWISE
        and all(can_stack(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    }


class Kinship(NamedTuple):
    #: Equal for outputs that end in the same elementwise operations.
    formula: int
    #: The first output that is computed from this one. Sorted by it, a parameter's optimizer
    #: state comes to lie in the same row of its packs as the parameter.
    leader: int


def kinships(jaxpr: _jax.Jaxpr, outputs: Sequence[int]) -> dict[int, Kinship]:
    """For some of the jaxpr's outputs, given in the order that decides which comes first."""
    jaxpr = _opened(jaxpr)
    eqns = _elementwise(jaxpr)
    numbers: dict[Hashable, int] = {}
    formulas: dict[Hashable, int] = {}

    def formula(atom: Any) -> int:
        other = _identity(atom) if isinstance(atom, _jax.Literal) else atom.aval
        return formulas.get(_identity(atom)) or numbers.setdefault(other, len(numbers) + 1)

    for var, eqn in eqns.items():
        parts = _operation(eqn), *map(formula, eqn.invars)
        formulas[var] = numbers.setdefault(parts, len(numbers) + 1)
    atoms = [jaxpr.outvars[i] for i in outputs]
    leaders = {_identity(atom): rank for rank, atom in reversed(list(enumerate(atoms)))}
    for var, eqn in reversed(eqns.items()):
        for operand in map(_identity, eqn.invars if var in leaders else ()):
            leaders[operand] = min(leaders.get(operand, len(atoms)), leaders[var])
    return {
        i: Kinship(formula(atom), leaders[_identity(atom)])
        for i, atom in zip(outputs, atoms, strict=True)
    }


def unstack(array: jax.Array) -> list[jax.Array]:
    """With indices that XLA cannot see, all rows share one kernel, which compiles much sooner."""
    indices = jax.lax.optimization_barrier([np.uint32(i) for i in range(len(array))])
    return [jax.lax.dynamic_index_in_dim(array, i, keepdims=False) for i in indices]


class _Plan:
    """Which columns are computed whole, and which are stacked from rows that the jaxpr computes."""

    def __init__(self, eqns: Mapping[Hashable, Any], given: Iterable[Hashable]) -> None:
        self._eqns, self._seen = eqns, set(given)
        self.stacked: dict[Hashable, Column] = {}
        #: An equation of any row and the operands' keys, with operands before their users.
        self.whole: dict[Hashable, tuple[Any, list[Hashable]]] = {}
        self.taken: set[Hashable] = set()

    def add(self, column: Column, depth: int = 0) -> Hashable:
        key = tuple(map(_identity, column))
        if key in self._seen:
            return key
        self._seen.add(key)
        eqns = [self._eqns.get(row) for row in key]
        is_free = all(eqns) and depth < _DEEPEST and self.taken.isdisjoint(key)
        if is_free and len(set(key)) > 1 and len(set(map(_operation, eqns))) == 1:
            self.taken.update(key)
            operands = zip(*(eqn.invars for eqn in eqns if eqn), strict=True)
            self.whole[key] = eqns[0], [self.add(operand, depth + 1) for operand in operands]
        else:
            self.stacked[key] = column if len(set(key)) > 1 else column[:1]
        return key


def _needed(jaxpr: _jax.Jaxpr, results: Sequence[Any]) -> tuple[set[Hashable], list[Any]]:
    """The values and the equations that `results` depend on."""
    live, eqns = set(map(_identity, results)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(map(_identity, eqn.invars))
            eqns.append(eqn)
    return live, eqns[::-1]


def evaluate(
    jaxpr: _jax.Jaxpr,
    inputs: Sequence[Any],
    input_packs: Mapping[tuple[int, ...], Any],
    output_packs: Sequence[tuple[int, ...]],
) -> dict[int | tuple[int, ...], Any]:
    """The outputs by position, and each of `output_packs` stacked, under its positions.

    `input_packs` has some of the `inputs` once more, stacked in the same way.
    """
    if not output_packs:
        return dict(enumerate(_jax.eval_jaxpr(jaxpr, *inputs)))
    jaxpr, packed = _opened(jaxpr), set(itertools.chain(*output_packs))
    loose = {i: atom for i, atom in enumerate(jaxpr.outvars) if i not in packed}
    arrays: dict[Hashable, Any] = {
        tuple(jaxpr.invars[i] for i in rows): array for rows, array in input_packs.items()
    }
    candidates = _elementwise(jaxpr)
    for attempt in itertools.count(1):
        plan = _Plan(candidates if attempt < _MOST_ATTEMPTS else {}, arrays)
        keys = [plan.add([jaxpr.outvars[i] for i in rows]) for rows in output_packs]
        atoms = [*loose.values(), *itertools.chain(*plan.stacked.values())]
        live, eqns = _needed(jaxpr, atoms)
        if live.isdisjoint(plan.taken):
            break
        # A value that was computed both ways could be rounded in two ways.
        candidates = {var: eqn for var, eqn in candidates.items() if var not in live}

    values = iter(_jax.eval_jaxpr(_jax.part_of(jaxpr, eqns, atoms), *inputs))
    results: dict[int | tuple[int, ...], Any] = dict(zip(loose, values, strict=False))
    shared: dict[Hashable, Any] = {}  # the columns whose rows are all one value
    for key, column in plan.stacked.items():
        rows = [next(values) for _ in column]
        if len(rows) == 1:
            shared[key] = rows[0]
        else:
            arrays[key] = jnp.stack([jnp.asarray(row, column[0].aval.dtype) for row in rows])
    for key, (eqn, operands) in plan.whole.items():
        is_shared = all(operand in shared for operand in operands)
        (shared if is_shared else arrays)[key] = _apply(eqn, operands, arrays, shared)
    for positions, key in zip(output_packs, keys, strict=True):
        aval = jaxpr.outvars[positions[0]].aval
        array = jnp.asarray(arrays[key] if key in arrays else shared[key], aval.dtype)
        results[positions] = jnp.broadcast_to(array, (len(positions), *aval.shape))
    return results


def _apply(
    eqn: Any, operands: list[Hashable], arrays: dict[Hashable, Any], shared: dict[Hashable, Any]
) -> Any:
    varying = [key for key in operands if key not in shared]

    def on_row(*rows: Any) -> Any:
        row = dict(zip(varying, rows, strict=True))
        values = (shared[key] if key in shared else row[key] for key in operands)
        return eqn.primitive.bind(*values, **eqn.params)

    return jax.vmap(on_row)(*(arrays[key] for key in varying)) if varying else on_row()
