"""Doing elementwise work on a whole pack at once, where each of its rows has the same formula.

An optimizer's update is the usual case. Row by row, it costs XLA a slice and a kernel for each
variable, both to compile and to run.

A *column* is one of the jaxpr's values for each row of a pack, such as the new first moments of 16
parameters. If the same operation makes all of them, it is *fused*: applied once to the stacked
columns of its operands. Any other column is computed row by row, as the jaxpr says, and stacked.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from statevar._jax import Atom, Equation, Jaxpr, Literal, jaxprs

#: How far back from a pack operations are fused. Planning recurses once for each.
_DEEPEST = 64
_MOST_ATTEMPTS = 8

Column: TypeAlias = Sequence[Atom]
#: The identities of a column's values.
ColumnKey: TypeAlias = tuple[Hashable, ...]
#: A single output by its position, and a pack of outputs by theirs.
Results: TypeAlias = dict[int | tuple[int, ...], jax.Array]


def can_stack(aval: Any) -> bool:
    """A 64-bit value from inside `jax.enable_x64` would be cut to 32 bits out here."""
    dtype = aval.dtype
    return isinstance(dtype, np.dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def unstack(array: jax.Array) -> list[jax.Array]:
    """With indices that XLA cannot see, all rows share one kernel, which compiles much sooner."""
    indices = jax.lax.optimization_barrier([np.uint32(i) for i in range(len(array))])
    return [jax.lax.dynamic_index_in_dim(array, i, keepdims=False) for i in indices]


def _opened(jaxpr: Jaxpr) -> Jaxpr:
    """Optax and `jax.numpy` put some of their elementwise work into a `jit` of its own."""
    allowed = jaxprs.ELEMENTWISE | {"broadcast_in_dim", "jit"}
    return jaxprs.inlined(
        jaxpr, lambda body: allowed.issuperset(map(jaxprs.primitive_name, body.eqns))
    )


def _fusable(jaxpr: Jaxpr) -> dict[Hashable, Equation]:
    """The elementwise equations in their order, by their result."""
    found: dict[Hashable, Equation] = {}
    for equation in jaxpr.eqns:
        is_elementwise = jaxprs.primitive_name(equation) in jaxprs.ELEMENTWISE
        if is_elementwise and all(can_stack(x.aval) for x in (*equation.invars, *equation.outvars)):
            found[equation.outvars[0]] = equation
    return found


class UpdateSignature(NamedTuple):
    """How a variable's new value is computed, as far as it decides which pack suits it."""

    #: Equal for outputs that end in the same elementwise operations.
    formula: int
    #: The first output that is computed from this one. Sorted by it, a parameter's optimizer
    #: state comes to lie in the same row of its packs as the parameter.
    first_consumer: int


def signatures(jaxpr: Jaxpr, outputs: Sequence[int]) -> list[UpdateSignature]:
    """For some of the jaxpr's outputs, given in the order that decides which comes first."""
    jaxpr = _opened(jaxpr)
    equations = _fusable(jaxpr)
    atoms = [jaxpr.outvars[i] for i in outputs]
    consumers = _first_consumers(equations, atoms)
    formulas = _formulas(equations, atoms)
    return [
        UpdateSignature(formula, consumers[jaxprs.identity(atom)])
        for formula, atom in zip(formulas, atoms, strict=True)
    ]


def _formulas(equations: Mapping[Hashable, Equation], atoms: Sequence[Atom]) -> list[int]:
    """Number each distinct expression, so that comparing two does not mean walking them."""
    numbers: dict[Hashable, int] = {}
    of_results: dict[Hashable, int] = {}

    def formula(atom: Atom) -> int:
        identity = jaxprs.identity(atom)
        if identity in of_results:
            return of_results[identity]
        # Where the elementwise work starts, all arrays of one type are alike.
        return numbers.setdefault(
            identity if isinstance(atom, Literal) else atom.aval, len(numbers)
        )

    for result, equation in equations.items():
        expression = jaxprs.operation(equation), *map(formula, equation.invars)
        of_results[result] = numbers.setdefault(expression, len(numbers))
    return list(map(formula, atoms))


def _first_consumers(
    equations: dict[Hashable, Equation], atoms: Sequence[Atom]
) -> dict[Hashable, int]:
    first: dict[Hashable, int] = {}
    for rank, atom in enumerate(atoms):
        first.setdefault(jaxprs.identity(atom), rank)
    for result, equation in reversed(equations.items()):
        if result in first:
            for operand in map(jaxprs.identity, equation.invars):
                first[operand] = min(first.get(operand, len(atoms)), first[result])
    return first


class _Fused(NamedTuple):
    #: The equation of any one row.
    equation: Equation
    operands: list[ColumnKey]


class _Plan:
    """Which columns are fused, and which are stacked from rows that the jaxpr computes.

    Attributes:
        stacked: Their values. A column whose rows are all one value has only that.
        fused: Operands come before their users.
        replaced: The values that the fused columns stand in for.
    """

    def __init__(self, fusable: Mapping[Hashable, Equation], given: Iterable[ColumnKey]) -> None:
        self._fusable, self._seen = fusable, set(given)
        self.stacked: dict[ColumnKey, Column] = {}
        self.fused: dict[ColumnKey, _Fused] = {}
        self.replaced: set[Hashable] = set()

    def add(self, column: Column, depth: int = 0) -> ColumnKey:
        key = tuple(map(jaxprs.identity, column))
        if key in self._seen:
            return key
        self._seen.add(key)
        if len(set(key)) == 1:
            self.stacked[key] = column[:1]
        elif depth < _DEEPEST and self._can_fuse(key):
            self.replaced.update(key)
            equations = [self._fusable[row] for row in key]
            columns = zip(*(equation.invars for equation in equations), strict=True)
            operands = [self.add(operand, depth + 1) for operand in columns]
            self.fused[key] = _Fused(equations[0], operands)
        else:
            self.stacked[key] = column
        return key

    def _can_fuse(self, key: ColumnKey) -> bool:
        if not all(row in self._fusable for row in key) or not self.replaced.isdisjoint(key):
            return False
        return len({jaxprs.operation(self._fusable[row]) for row in key}) == 1


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[jax.Array],
    input_packs: Mapping[tuple[int, ...], jax.Array],
    output_packs: Sequence[tuple[int, ...]],
) -> Results:
    """The outputs by position, and each of `output_packs` stacked, under its positions.

    `input_packs` has some of the `inputs` once more, stacked in the same way.
    """
    if not output_packs:
        return dict(enumerate(jaxprs.embed(jaxpr, *inputs)))
    jaxpr, packed = _opened(jaxpr), set(itertools.chain(*output_packs))
    single = {i: atom for i, atom in enumerate(jaxpr.outvars) if i not in packed}
    arrays: dict[ColumnKey, jax.Array] = {}
    for positions, array in input_packs.items():
        arrays[tuple(jaxpr.invars[i] for i in positions)] = array

    fusable = _fusable(jaxpr)
    for attempt in itertools.count(1):
        plan = _Plan(fusable if attempt < _MOST_ATTEMPTS else {}, arrays)
        keys = [plan.add([jaxpr.outvars[i] for i in positions]) for positions in output_packs]
        by_row = [*single.values(), *itertools.chain(*plan.stacked.values())]
        live, equations = jaxprs.needed_for(jaxpr, by_row)
        if live.isdisjoint(plan.replaced):
            break
        # A value that was computed both ways could be rounded in two ways.
        fusable = {result: equation for result, equation in fusable.items() if result not in live}

    values = iter(jaxprs.embed(jaxprs.with_results(jaxpr, equations, by_row), *inputs))
    results: Results = dict(zip(single, values, strict=False))
    uniform: dict[ColumnKey, jax.Array] = {}  # the columns whose rows are all one value
    for key, column in plan.stacked.items():
        rows = [next(values) for _ in column]
        if len(rows) == 1:
            uniform[key] = rows[0]
        else:
            aval: Any = column[0].aval
            arrays[key] = jnp.stack([jnp.asarray(row, aval.dtype) for row in rows])
    for key, fused in plan.fused.items():
        is_uniform = all(operand in uniform for operand in fused.operands)
        (uniform if is_uniform else arrays)[key] = _apply(fused, arrays, uniform)
    for positions, key in zip(output_packs, keys, strict=True):
        aval = jaxpr.outvars[positions[0]].aval
        array = jnp.asarray(arrays[key] if key in arrays else uniform[key], aval.dtype)
        results[positions] = jnp.broadcast_to(array, (len(positions), *aval.shape))
    return results


def _apply(
    fused: _Fused, arrays: dict[ColumnKey, jax.Array], uniform: dict[ColumnKey, jax.Array]
) -> jax.Array:
    varying = [key for key in fused.operands if key not in uniform]

    def on_row(*rows: jax.Array) -> jax.Array:
        row = dict(zip(varying, rows, strict=True))
        operands = [uniform[key] if key in uniform else row[key] for key in fused.operands]
        return jaxprs.apply(fused.equation, *operands)

    return jax.vmap(on_row)(*[arrays[key] for key in varying]) if varying else on_row()
