"""Updating whole packs at once gives what updating each variable gives."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import statevar as sv
from statevar.runtime.buffers import PackRow

COUNT = 20
OPERATIONS = [
    lambda a, b, i: a + b,
    lambda a, b, i: a * 0.5 - b,
    lambda a, b, i: a + i,
    lambda a, b, i: a / (1 + b**2),
    lambda a, b, i: jnp.tanh(a) if i % 7 else jnp.sin(a),
    lambda a, b, i: jnp.maximum(a, b) ** (1 + i % 2),
    lambda a, b, i: jnp.where(a > b, a, 0.25),
    lambda a, b, i: (a > 0.123) * b,
    lambda a, b, i: a - b.mean(),
    lambda a, b, i: jnp.sqrt(jnp.abs(a) + 1) * jnp.exp(-jnp.abs(b.sum())),
]


def packed(variables):
    """How many of them live in a pack."""
    return sum(type(v._cell.value) is PackRow for v in variables)


def random_update(rng):
    """Three families of arrays, whose formulas use each other, neighbours and a shared input."""
    steps = [
        (rng.choice(OPERATIONS), rng.randrange(4 + n), rng.randrange(4 + n), rng.random() < 0.15)
        for n in range(6)
    ]
    chosen = [rng.randrange(3, 10) for _ in range(3)]
    returned = rng.randrange(20)

    def update(arrays, x):
        columns = [arrays[0::3], arrays[1::3], arrays[2::3], [x] * COUNT]
        for operation, a, b, is_shifted in steps:
            columns.append(
                [operation(columns[a][i], columns[b][i - is_shifted], i) for i in range(COUNT)]
            )
        new = [
            jnp.broadcast_to(columns[column][i], (3,)) - 0.5 * arrays[3 * i + family]
            for i in range(COUNT)
            for family, column in enumerate(chosen)
        ]
        return new, columns[returned][5] if returned < 10 else 0.0

    return update


@pytest.mark.parametrize("seed", range(12))
def test_generated_formulas_match_plain_jax(seed):
    rng = random.Random(seed)
    update, x = random_update(rng), jnp.full(rng.choice([(), (3,)]), 0.3)
    arrays = list(np.random.default_rng(seed).uniform(-1, 1, (3 * COUNT, 3)).astype("f4"))
    born = {i: sv.Variable(arrays[i]) for i in rng.sample(range(3 * COUNT), 3 * COUNT)}
    variables = [born[i] for i in sorted(born)] if seed % 2 else [*map(sv.Variable, arrays)]

    @sv.jit
    def step(x):
        new, output = update([v.value for v in variables], x)
        for variable, value in zip(variables, new, strict=True):
            variable.value = value
        return output

    expected, output = update([*map(jnp.asarray, arrays)], x)
    np.testing.assert_allclose(step(x), output, rtol=1e-4, atol=1e-5)
    assert packed(variables) >= 3 * COUNT - 3  # a last row of a family may be left on its own
    np.testing.assert_allclose([v.value for v in variables], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex64"])
def test_swaps_shared_values_and_long_chains(dtype):
    a, b, c, d = ([sv.Variable(jnp.array(i, dtype)) for i in range(16)] for _ in range(4))

    @sv.jit
    def step():
        for i in range(16):
            a[i].value, b[i].value = b[i] + 1, a[i].value
            c[i].value = c[0] * 0 + 7
            for _ in range(40):
                d[i].value = 3 - (2 - d[i])

    step()
    assert packed([*a, *b, *c, *d]) >= 48
    found = [[v.value.item() for v in family] for family in (a, b, c, d)]
    assert found == [[*range(1, 17)], [*range(16)], [7] * 16, [*range(40, 56)]]
    assert {v.value.dtype.name for v in (*a, *b, *c, *d)} == {dtype}


def test_adam_is_computed_once_for_each_pack():
    rng, tx = np.random.default_rng(0), optax.adamw(0.1)
    params = {f"{i}": jnp.asarray(rng.normal(size=4), "f4") for i in range(32)}
    model = {name: sv.TrainVar(value) for name, value in params.items()}
    optimizer = sv.Optimizer(model, tx)

    def loss(params):
        return jnp.cumsum(jnp.stack([+p for p in params.values()]), 0).var()

    step = sv.jit(lambda: optimizer.update(sv.grad(lambda: loss(model), wrt=model)()))
    program = step.lower().as_text()
    assert program.count("stablehlo.sqrt") == 2 and program.count("stablehlo.divide") < 16
    state = tx.init(params)
    for _ in range(2):
        step()
        updates, state = tx.update(
            jax.grad(lambda p: loss({n: p[n] for n in model}))(params), state, params
        )
        params = optax.apply_updates(params, updates)
    assert packed(model.values()) == 32
    for name, variable in model.items():
        np.testing.assert_allclose(variable.value, params[name], atol=1e-4)


def test_the_program_does_not_depend_on_the_order_in_which_variables_were_made():
    def program(order):
        made = {i: sv.TrainVar(jnp.full((4, 4), i / 7)) for i in order}
        model = [made[i] for i in range(33)]
        optimizer = sv.Optimizer(model, optax.adam(0.1))
        gradient = sv.grad(lambda: sum((w @ w).sum() for w in model), wrt=model)
        return sv.jit(lambda: optimizer.update(gradient())).lower().as_text()

    in_order = program(range(33))
    assert "tensor<16x4x4xf32>" in in_order  # a pack
    assert in_order == program(random.Random(0).sample(range(33), 33))


def test_64_bit_work_inside_a_step_keeps_its_bits():
    def update(x):
        with jax.enable_x64(True):
            y = x.astype("float64")
            return (jnp.sum(y + 1e9) - jnp.sum(y * 0 + 1e9)).astype("float32") + x

    variables = [sv.Variable(jnp.arange(4.0)) for _ in range(48)]
    sv.jit(lambda: [v.update(update(v.value)) for v in variables])()
    assert packed(variables) == 48
    assert [v.tolist() for v in variables] == [[6, 7, 8, 9]] * 48


def test_a_variable_that_becomes_sharded_takes_no_other_with_it():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    a, b = (jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P(n))) for n in "ab")
    variables = [sv.Variable(4) for _ in range(52)]

    @sv.jit
    def step(a, b):
        for variable, change in zip(variables, [a, b, *[1.0] * 50], strict=True):
            variable += change

    assert "tensor<16x4xf32>" in step.lower(a, b).as_text()  # a pack
    step(a, b)
    assert packed(variables[:2]) == 0
    assert [jax.typeof(v.value).sharding.spec[0] for v in variables[:4]] == ["a", "b", None, None]
    assert [v.tolist() for v in variables] == [[1] * 4] * 52
