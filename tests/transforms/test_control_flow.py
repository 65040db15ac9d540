import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statevar as sv

# Each calls `f(x)` exactly once, for a scalar `x`, and gives its result.
ONCE = {
    "jit": lambda f: sv.jit(f),
    "remat": lambda f: sv.remat(f),
    "vmap": lambda f: lambda x: sv.vmap(f)(x[None])[0],
    "jvp": lambda f: lambda x: sv.jvp(f, (x,), (x,))[0],
    "grad": lambda f: lambda x: sv.value_and_grad(f)(x)[0],
    "for_loop": lambda f: lambda x: sv.for_loop(f, x[None])[0],
    "scan(remat)": lambda f: lambda x: sv.scan(lambda c, _: (f(c), 0), x, length=1, remat=True)[0],
    "fori_loop": lambda f: lambda x: sv.fori_loop(0, 1, lambda i, c: f(c), x),
    "cond": lambda f: lambda x: sv.cond(x == x, f, abs, x),
    "switch": lambda f: lambda x: sv.switch(1, [abs, f], x),
    "while_loop": lambda f: (
        lambda x: sv.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (True, x))[1]
    ),
}
ONE = jnp.float32(1)


def test_the_body_runs_once_at_any_depth(no_leaks):
    v, runs = sv.Variable(1.0), []

    def f(x):
        runs.append(1)
        v.value += 1
        return x * v

    for wrap in ONCE.values():
        f = wrap(f)
    assert (f(ONE), v, len(runs)) == (2, 2, 1)


@pytest.mark.parametrize("disabled", [False, True])
def test_loops_and_branches_match_python(disabled):
    total, other = sv.Variable(0.0), sv.Variable(0.0)

    def add(x):
        total.value += x
        return total.value

    with jax.disable_jit(disabled):
        carry, ys = sv.scan(lambda c, x: (c + 1, add(x)), 0, jnp.arange(3.0), reverse=True)
        assert (carry, ys.tolist()) == (3, [3, 3, 2])
        assert sv.for_loop(lambda _: (add(1), total)[1], length=2).tolist() == [4, 5]
        assert sv.fori_loop(2, 4, lambda i, c: c + add(i), 0.0) == 17
        assert sv.jit(lambda n: sv.fori_loop(0, n, lambda i, c: add(1), 0.0))(2) == 12
        assert sv.fori_loop(3, 1, lambda i, c: add(1), -1.0) == -1
        sv.cond(total > 100, lambda: total.update(0), lambda: other.update(1))
        assert sv.switch(9, [add, lambda x: other + x], 2.0) == 3
    assert (total, other) == (12, 1)


def test_a_weak_carry_is_promoted_as_in_jax():
    def body(c, x):
        return jnp.floor(c) + x, c

    xs = jnp.full(3, 1.5)
    assert sv.scan(body, 0, xs)[0] == jax.lax.scan(body, 0, xs)[0] == 3.5
    assert sv.while_loop(lambda c: c < 3, lambda c: jnp.floor(c) + 1.5, 0) == 3.5


def test_a_second_call_neither_traces_nor_compiles(compilations):
    v, runs = sv.Variable(0.0), []

    def bump(x):
        runs.append(1)
        v.value += 1
        return x

    def with_index(i, x):
        return bump(x)

    def paired(c, x):
        return c, bump(x)

    def test(c):
        return v < 20

    xs, checkpointed = jnp.ones(2), sv.remat(bump)

    def run_all():
        sv.scan(paired, 0, xs), sv.for_loop(bump, xs), sv.fori_loop(0, 2, with_index, xs)
        sv.cond(True, bump, bump, xs), sv.switch(0, [bump], xs), checkpointed(xs)
        sv.while_loop(test, bump, xs)

    run_all()
    runs.clear(), compilations.clear()
    run_all()
    assert (runs, compilations) == ([], []) and v == 29


def test_fresh_lambdas_do_not_grow_memory(compilations):
    v, xs = sv.Variable(0.0), jnp.ones(2)

    def objects_after(calls):
        for _ in range(calls):
            sv.for_loop(lambda x: v.update(v + x), xs)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(200)
    compilations.clear()
    assert objects_after(800) - before < 400
    assert compilations == [] and v == 2000


def test_only_written_variables_are_carried():
    read, written = sv.Variable(5), sv.Variable(7)
    jaxpr = sv.make_jaxpr(
        lambda: sv.for_loop(lambda _: written.update(written + read.sum()), length=2)
    )()
    (scan,) = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert [var.aval.shape for var in scan.outvars] == [(7,)]
    assert written.sum() == 0


def test_shapes_that_change_name_the_variable():
    model = sv.Module()
    model.h = sv.Variable((1, 2), batch_axis=0)

    def grow(x=None):
        model.h = jnp.ones((3, 2))

    for run in (
        lambda: sv.for_loop(grow, length=2),
        lambda: sv.while_loop(lambda _: False, grow, None),
        lambda: sv.cond(True, grow, lambda: None),
    ):
        with pytest.raises(sv.ShapeError, match=r"'h'.*\[1, 2\].*\[3, 2\]"):
            run()
    sv.cond(True, grow, grow)
    assert model.h.shape == (3, 2)


def test_writes_in_a_loops_condition_are_kept():
    tests = sv.Variable(0.0)
    sv.while_loop(lambda c: tests.update(tests + 1) or c < 3, lambda c: c + 1, 0)
    assert tests == 4


def test_modules_and_variables_are_carried_by_reference():
    a, b = sv.Variable(0.0), sv.Variable(0.0)
    assert sv.fori_loop(0, 3, lambda i, v: v.__iadd__(1), a) is a and a == 3
    with pytest.raises(sv.TraceError, match="by reference"):
        sv.fori_loop(0, 3, lambda i, v: b, a)
    with pytest.raises(sv.TraceError, match=r"\.value"):
        sv.cond(True, lambda: a, lambda: b)


def test_draws_under_jit_and_scan_are_the_python_sequence():
    plain, compiled = sv.RandomState(3), sv.RandomState(3)
    expected = [plain.uniform() for _ in range(5)]
    drawn = [*sv.for_loop(lambda _: compiled.uniform(), length=4), sv.jit(compiled.uniform)()]
    assert drawn == expected and compiled.value == plain.value


# JAX itself cannot take these two through reverse mode with a custom rule.
@pytest.mark.parametrize("name", [name for name in ONCE if name not in ("while_loop", "jvp")])
def test_statistics_advance_once_and_surrogate_gradients_hold(name, no_leaks):
    spike = jax.custom_vjp(lambda x: jnp.float32(x > 0))
    spike.defvjp(lambda x: (spike(x), x), lambda x, g: (g / (1 + x**2),))
    w, mean = sv.TrainVar(2.0), sv.Variable(1.0)

    def f(x):
        mean.value = 0.5 * mean + 1
        return spike(w * x) * w * mean

    expected = jax.grad(lambda w: spike(w) * w * 1.5)(2.0)
    assert_allclose(sv.grad(ONCE[name](f), wrt=w)(ONE), expected, rtol=1e-6)
    assert mean == 1.5


@pytest.mark.parametrize("name", ONCE)
def test_callbacks_see_arguments_and_the_value_from_before_the_call(name, capsys):
    v, seen = sv.Variable(1.0), []

    def f(x):
        v.value += 1
        jax.debug.print("now {}", v.value)
        jax.debug.callback(lambda now: seen.append((now.item(), v.item())), v.value)
        return x + jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), x.dtype), v.value)

    assert ONCE[name](f)(ONE) == -1
    assert seen == [(2, 1)] and "now 2" in capsys.readouterr().out


class Block(sv.Module):
    def __init__(self, seed):
        self.w = sv.TrainVar(sv.RandomState(seed).normal((2, 2)))
        self.last = sv.Variable((1, 2), batch_axis=0)

    def __call__(self, x):
        assert self.last.batch_axis == 0
        self.last = x[None]
        return jnp.tanh(self.w @ x)


@pytest.mark.parametrize("disabled", [False, True])
def test_scan_over_a_stack_of_layers(disabled, optimized):
    stack, x = sv.vmap(Block)(jnp.arange(3)), jnp.ones(2)

    def by_hand(ws):
        return jnp.tanh(ws[2] @ jnp.tanh(ws[1] @ jnp.tanh(ws[0] @ x))).sum()

    with jax.disable_jit(disabled):
        grads = sv.grad(lambda: sv.scan(lambda x, f: (f(x), None), x, stack)[0].sum(), wrt=stack)()
    assert_allclose(grads["w"], jax.grad(by_hand)(stack.w.value), rtol=1e-4)
    assert stack.last.batch_axis == 1
    assert_allclose(stack.last[1, 0], jnp.tanh(Block(0).w @ x), rtol=1e-5)


def test_eval_shape_and_make_jaxpr_change_nothing_and_need_no_values():
    real, abstract = Block(0), sv.eval_shape(Block, 0)
    for block in (real, abstract):
        assert sv.eval_shape(sv.jit(block), jax.ShapeDtypeStruct((2,), jnp.float32)).shape == (2,)
        assert "tanh" in str(sv.make_jaxpr(block)(jnp.ones(2)))
    assert real.last.sum() == 0


@pytest.mark.parametrize(("length", "reverse"), [(7, False), (211, False), (211, True)])
def test_a_progress_bar_changes_no_result(length, reverse, capsys):
    total, xs = sv.Variable(0.0), jnp.arange(float(length))
    ys = sv.for_loop(total.__iadd__, xs, reverse=reverse, progress_bar=True)
    assert_array_equal(ys, jax.lax.cumsum(xs, reverse=reverse))
    assert f"{length}/{length}" in capsys.readouterr().err.strip().splitlines()[-1]


@pytest.mark.parametrize("wrap", [sv.grad, lambda f: sv.jit(sv.grad(f))], ids=["plain", "jit"])
def test_a_progress_bar_fills_under_grad(wrap, capsys):
    def loss(x):
        return sv.scan(lambda c, _: (c + x, None), x, length=40, progress_bar=True)[0]

    assert wrap(loss)(1.0) == 41
    assert "40/40" in capsys.readouterr().err.strip().splitlines()[-1]


@pytest.mark.parametrize("outer", [lambda f: f, sv.jit])
def test_remat_takes_static_arguments_by_name(outer):
    w = sv.TrainVar(2.0)

    @sv.remat(static_argnames="kind")
    def layer(x, kind):
        return x * w if kind == "linear" else x * w * w

    def both():
        return layer(1.0, "linear") + layer(1.0, kind="square")

    assert outer(sv.grad(both, wrt=w))() == 1 + 2 * 2
