"""Counting the floating-point operations of a jaxpr's equations.

Multiplications and additions count one each, and so does a function of one element. Decompositions
have the textbook counts of Golub and Van Loan, and an FFT of n points has 5 n log2(n).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from statevar._jax.jaxprs import ELEMENTWISE, Equation, Jaxpr, bodies, shape_of

_ARITHMETIC = (ELEMENTWISE - {"convert_element_type"}) | set(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt clamp conj cosh digamma erf
    erf_inv erfc exp2 igamma igammac is_finite le_to lgamma lt_to nextafter one_minus_square
    polygamma regularized_incomplete_beta round sinh tan xor zeta""".split()  # noqa: SIM905
)
#: They move, convert, order or label data, or work on bits.
_FREE = frozenset(
    """all_gather all_to_all approx_top_k axis_index bitcast_convert_type broadcast_in_dim check clz
    complex concatenate convert_element_type copy create_token debug_callback debug_print device_put
    dynamic_slice dynamic_update_slice empty empty2 gather imag iota iota_2x32_shape
    layout_constraint lu_pivots_to_permutation maybe_set name nonbatchable
    nondifferentiable_backward
    optimization_barrier pad platform_index population_count ppermute pvary random_bits random_clone
    random_fold_in random_seed random_split random_unwrap random_wrap real reduce_precision reshape
    reshard rev rng_bit_generator scatter select_if_vmap sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical slice sort split squeeze stack stop_gradient
    threefry2x32 tile top_k transpose unstack unvmap_all unvmap_any unvmap_max""".split()  # noqa: SIM905
)

#: For one matrix of m rows and n columns, with m >= n, from m, n and the operation's settings.
_DECOMPOSITIONS: dict[str, Callable[[int, int, dict[str, Any]], float]] = {
    "cholesky": lambda m, n, _: n**3 / 3,
    "lu": lambda m, n, _: m * n**2 - n**3 / 3,
    "geqrf": lambda m, n, _: 2 * m * n**2 - 2 * n**3 / 3,
    "householder_product": lambda m, n, _: 2 * m * n**2 - 2 * n**3 / 3,
    "qr": lambda m, n, how: (
        4 * m**2 * n - 2 * m * n**2 + 2 * n**3 / 3
        if how["full_matrices"]
        else 4 * m * n**2 - 4 * n**3 / 3
    ),
    "svd": lambda m, n, how: _svd(m, n, how["compute_uv"], how["full_matrices"]),
    "eigh": lambda m, n, _: 9 * n**3,
    "eig": lambda m, n, how: (25 if how["compute_right_eigenvectors"] else 10) * n**3,
    "schur": lambda m, n, _: 25 * n**3,
    "hessenberg": lambda m, n, _: 10 * n**3 / 3,
    "tridiagonal": lambda m, n, _: 4 * n**3 / 3,
}

#: Stands among the uncounted operations, since only one pass is counted.
FURTHER_PASSES = "further passes of a while loop"


class Cost(NamedTuple):
    flops: int = 0
    #: The names of the operations whose work is unknown, and so is missing from `flops`.
    uncounted: frozenset[str] = frozenset()

    def times(self, count: int) -> Cost:
        return Cost(self.flops * count, self.uncounted)


def total(costs: Iterable[Cost]) -> Cost:
    costs = list(costs)
    uncounted = frozenset(name for one in costs for name in one.uncounted)
    return Cost(sum(one.flops for one in costs), uncounted)


def cost(equation: Equation) -> Cost:
    name, params = equation.primitive.name, equation.params
    if (flops := _flops(equation)) is not None:
        return Cost(flops)
    if name == "custom_linear_solve":  # its other bodies are only for derivatives
        return _cost_of_body(params["jaxprs"].solve)
    if name == "call_hi_primitive":  # such as `searchsorted`, which JAX expands later
        composite = params["_prim"]
        return _cost_of_body(jax.make_jaxpr(composite.expand)(*composite.in_avals))
    inner = list(map(_cost_of_body, bodies(equation)))
    if not inner or name == "pallas_call":
        return Cost(0, frozenset({name}))
    if name == "cond":
        return Cost(max(branch.flops for branch in inner), total(inner).uncounted)
    if name == "while":
        inner.append(Cost(0, frozenset({FURTHER_PASSES})))
    return total(inner).times(params.get("length", 1))


def _cost_of_body(body: Jaxpr) -> Cost:
    return total(map(cost, body.eqns))


def _flops(equation: Equation) -> int | None:
    """None for an operation that has bodies, or that is unknown."""
    name, params = equation.primitive.name, equation.params
    if name in _FREE:
        return 0
    shapes = [shape_of(atom) for atom in equation.invars]
    results = math.prod(shape_of(equation.outvars[0])) if equation.outvars else 0
    if name in _ARITHMETIC:
        return results
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * results * math.prod(shapes[0][axis] for axis in contracted)
    if name == "conv_general_dilated":
        features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
        per_result = math.prod(shapes[1]) // max(features, 1)
        return 2 * results * per_result // math.prod(params["lhs_dilation"])
    if name.startswith("reduce_window"):
        return results * math.prod(params["window_dimensions"])
    if name.startswith(("reduce_", "cum", "arg")) or name == "reduce":
        return math.prod(shapes[0])
    if name.startswith(("scatter-", "scatter_")):
        return math.prod(shapes[-1])
    if name == "triangular_solve":
        return results * shapes[0][-1]
    if name == "tridiagonal_solve":
        return 8 * results
    if name == "fft":
        points = math.prod(params["fft_lengths"])
        count = math.prod(shapes[0][: -len(params["fft_lengths"])])
        per_point = 2.5 if "RFFT" in params["fft_type"].name else 5
        return int(count * per_point * points * math.log2(max(points, 1)))
    if name in _DECOMPOSITIONS:
        *batch, rows, columns = shapes[0]
        each = _DECOMPOSITIONS[name](max(rows, columns), min(rows, columns), params)
        return int(math.prod(batch) * each)
    return None


def _svd(m: int, n: int, has_vectors: bool, is_full: bool) -> float:
    if not has_vectors:
        return 4 * m * n**2 - 4 * n**3 / 3
    return 4 * m**2 * n + 8 * m * n**2 + 9 * n**3 if is_full else 14 * m * n**2 + 8 * n**3
