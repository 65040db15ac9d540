import functools

import jax
import jax.numpy as jnp
import pytest

import statevar as sv

FREEZING = {
    "jit": lambda f: jax.jit(f)(1.0),
    "scan": lambda f: jax.lax.scan(lambda c, _: (f(c), None), 1.0, length=1)[0],
    "cond": lambda f: jax.lax.cond(True, f, f, 1.0),
    "checkpoint": lambda f: jax.checkpoint(f)(1.0),
    "grad in jit": lambda f: jax.jit(jax.grad(f))(1.0),
}
TRANSPARENT = {"grad": lambda f: jax.grad(f)(1.0), "vmap": lambda f: jax.vmap(f)(jnp.ones(1))[0]}
OURS = {
    "jit": lambda f: sv.jit(f)(1.0),
    "grad": lambda f: sv.grad(f)(1.0),
    "vmap": lambda f: sv.vmap(f)(jnp.ones(2)),
    "for_loop": lambda f: sv.for_loop(f, jnp.ones(2)),
}
INSIDE = pytest.mark.parametrize("inside", [lambda f: f, sv.jit], ids=["plain", "in sv.jit"])


@INSIDE
@pytest.mark.parametrize("name", FREEZING | TRANSPARENT)
def test_writing_under_plain_jax(name, inside):
    v = sv.Variable(2.0)
    with pytest.raises(sv.TraceError, match=r"Writing .*test_misuse.*sv\.jit"):
        inside(lambda: (FREEZING | TRANSPARENT)[name](lambda x: v.update(3.0) or x))()
    assert v == 2


@pytest.mark.parametrize("inside", [lambda f: f, lambda f: lambda: sv.grad(lambda _: f())(1.0)])
@pytest.mark.parametrize("name", FREEZING)
def test_reading_where_jax_would_freeze(name, inside):
    v = sv.Variable(2.0)
    warm = sv.jit(lambda x: x * v)
    warm(1.0)
    for read in (lambda x: x * v, lambda x: x * jnp.sin(v), warm):
        with pytest.raises(sv.TraceError, match=r"freeze.*Put sv\.jit around"):
            inside(functools.partial(FREEZING[name], read))()


@INSIDE
@pytest.mark.parametrize("name", TRANSPARENT)
def test_reading_elsewhere_is_fine(name, inside):
    v = sv.Variable(2.0)
    assert inside(lambda: TRANSPARENT[name](lambda x: x * v))() == 2


def test_plain_jax_takes_a_variable_by_copy():
    v = sv.Variable(1.0)
    assert (jax.jit(lambda v: v.__iadd__(1))(v), v) == (2, 1)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "flag", 2),
        lambda m: delattr(m, "flag"),
        lambda m: m.log.append(1),
        lambda m: m.table["inner"].update(a=1),
        lambda m: vars(m).update(flag=5),
    ],
)
def test_changing_an_outer_module(name, change):
    m = sv.Module()
    m.flag, m.log, m.table, m.items = 1, [], {"inner": {}}, sv.var_list()
    with pytest.raises(sv.TraceError, match="Cannot change"):
        OURS[name](lambda x: (change(m), x)[1])
    assert vars(m) == {"flag": 1, "log": [], "table": {"inner": {}}, "items": []}


@pytest.mark.parametrize("run", [*OURS.values(), FREEZING["jit"]])
def test_an_escaped_variable_or_tracer(run):
    escaped, v = [], sv.Variable(0.0)
    run(lambda x: escaped.extend([sv.Variable(1.0), x]) or x)
    for use in (lambda: escaped[0] + 1, lambda: escaped[0].update(1.0), sv.jit(escaped[0].sum)):
        with pytest.raises(sv.TraceError, match="trace that has finished"):
            use()
    with pytest.raises(sv.TraceError, match="escaped"):
        v.value = escaped[1]


def surrogate(where, read):
    if where == "jvp":
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * read()))
    else:
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(
            lambda x: (x, read() if where == "forward" else 1.0),
            lambda saved, g: (g * (saved if where == "forward" else read()),),
        )
    return f


DIFFERENTIATE = {
    "grad": sv.grad,
    "jit of grad": lambda f: sv.jit(sv.grad(f)),
    "grad of jit": lambda f: sv.grad(sv.jit(f)),
    "grad of loop": lambda f: sv.grad(lambda x: sv.for_loop(f, x[None])[0]),
    "vjp": lambda f: lambda x: sv.vjp(f, x)[1](1.0)[0],
}


@pytest.mark.parametrize("name", DIFFERENTIATE)
@pytest.mark.parametrize("where", ["forward", "backward", "jvp"])
def test_a_derivative_rule_may_not_touch_a_variable(name, where):
    v = sv.Variable(3.0)
    with pytest.raises(sv.TraceError, match="derivative rule"):
        DIFFERENTIATE[name](surrogate(where, lambda: v.value))(1.0)


def test_a_variable_has_no_value_at_compile_time():
    v = sv.Variable(1.0)
    with pytest.raises(sv.TraceError, match="not known while tracing"):
        sv.jit(jax.ensure_compile_time_eval()(lambda: v * 2))()


@pytest.mark.parametrize("outer", [*DIFFERENTIATE.values(), lambda f: jax.grad(sv.jit(f))])
@pytest.mark.parametrize("where", ["forward", "backward", "jvp"])
def test_an_attribute_that_only_a_rule_reads_is_watched(outer, where):
    m = sv.Module()
    gradient = outer(surrogate(where, lambda: m.slope))
    for m.slope in (2.0, 3.0):
        assert gradient(1.0) == m.slope
