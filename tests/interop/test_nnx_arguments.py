"""NNX objects that are not wrapped, as the arguments and results of statevar's transforms."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx

import statevar as sv

X = jax.random.normal(jax.random.key(0), (8, 4))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(4, 4, rngs=rngs)
        self.last.kernel = self.first.kernel

    def __call__(self, x):
        return self.last(self.drop(self.norm(self.first(x))))


class Counter(nnx.Module):
    def __init__(self, start=0.0):
        self.total, self.bare = nnx.Variable(jnp.asarray(start)), jnp.asarray(start)

    def __call__(self, x):
        self.total[...] += x
        self.bare = self.bare + 2 * x
        return self.total[...] * x


def arrays(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    is_key = [jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves]
    return [jax.random.key_data(x) if key else x for x, key in zip(leaves, is_key, strict=True)]


def assert_same(ours, theirs):
    assert nnx.graphdef(ours) == nnx.graphdef(theirs)
    for a, b in zip(arrays(ours), arrays(theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def loss(model, rngs, x):
    return jnp.mean((model(x + rngs.normal(x.shape)) - x) ** 2)


def train(jit, value_and_grad):
    model, rngs = Net(nnx.Rngs(0)), nnx.Rngs(1)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
    metrics, traces = nnx.MultiMetric(loss=nnx.metrics.Average("loss")), []

    @jit
    def step(model, optimizer, metrics, x, *, rngs):
        traces.append(None)
        value, grads = value_and_grad(loss)(model, rngs, x)
        optimizer.update(model, grads)
        metrics.update(loss=value)
        return value

    losses = []
    for mode in (model.train, model.eval, model.train):
        mode()
        losses += [step(model, optimizer, metrics, X, rngs=rngs).item() for _ in range(3)]
    assert model.last.kernel is model.first.kernel
    return losses, len(traces), (model, optimizer, metrics, rngs)


@pytest.fixture(scope="module")
def trained_by_nnx():
    return train(nnx.jit, nnx.value_and_grad)


@pytest.mark.parametrize("value_and_grad", [nnx.value_and_grad, sv.value_and_grad])
def test_a_training_loop_is_that_of_nnx_bit_for_bit(trained_by_nnx, value_and_grad):
    losses, traces, objects = train(sv.jit, value_and_grad)
    assert losses == trained_by_nnx[0] and traces == 2
    for ours, theirs in zip(arrays(*objects), arrays(*trained_by_nnx[2]), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def on_devices(f):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    return sv.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


def compiled(f):
    return lambda *args: sv.jit(f).lower(*args).compile()(*args)


#: Each calls `f(model, x)` once.
ONCE = {
    "jit": sv.jit,
    "compiled": compiled,
    "remat": sv.remat,
    "grad": lambda f: lambda m, x: sv.value_and_grad(f, argnums=1)(m, x)[0],
    "grad of the object": lambda f: lambda m, x: sv.value_and_grad(f)(m, x)[0],
    "grad by keyword": lambda f: lambda m, x: sv.value_and_grad(lambda x, m: f(m, x))(x, m=m)[0],
    "jacfwd": lambda f: lambda m, x: sv.jacfwd(f, argnums=1, return_value=True)(m, x)[1],
    "vjp": lambda f: lambda m, x: sv.vjp(f, m, x)[0],
    "jvp": lambda f: lambda m, x: sv.jvp(f, (m, x), (jax.tree.map(jnp.ones_like, m), x))[0],
    "cond": lambda f: lambda m, x: sv.cond(x > 0, f, lambda m, x: x, m, x),
    "switch": lambda f: lambda m, x: sv.switch(1, [lambda m, x: x, f], m, x),
    "vmap": lambda f: lambda m, x: sv.vmap(f, None, axis_size=2)(m, x)[0],
    "shard_map": on_devices,
    "scan": lambda f: lambda m, x: sv.scan(lambda m, x: (m, f(m, x)), m, x[None])[1][0],
    "fori_loop": lambda f: lambda m, x: sv.fori_loop(0, 1, lambda _, c: (c[0], f(*c)), (m, x))[1],
    "while_loop": lambda f: (
        lambda m, x: sv.while_loop(
            lambda c: c[2], lambda c: (c[0], f(*c[:2]), False), (m, x, True)
        )[1]
    ),
}


@pytest.mark.parametrize("outer", [lambda f: f, sv.jit], ids=["eager", "in jit"])
@pytest.mark.parametrize("name", ONCE)
def test_writes_are_kept_as_in_plain_python(name, outer):
    ours, plain = Counter(1.0), Counter(1.0)
    total, transform = ours.total, sv.jit if (name, outer) == ("compiled", sv.jit) else ONCE[name]
    call = outer(transform(lambda model, x: model(x)))
    for x in jnp.arange(1.0, 4.0):
        assert call(ours, x) == plain(x)
    assert ours.total is total
    assert_same(ours, plain)


def test_a_branch_that_is_not_taken_writes_nothing():
    model = Counter(1.0)
    same, _ = sv.cond(False, lambda m: (m, m(1.0)), lambda m: (m, 0.0), model)
    assert same is model and model.total[...] == 1
    first, second = Counter(1.0), Counter(2.0)
    chosen = sv.cond(False, lambda a, b: a, lambda a, b: b, first, second)
    assert (chosen.total[...], first.total[...], second.total[...]) == (2, 1, 2)


def test_a_loop_may_swap_its_objects():
    first, second = Counter(1.0), Counter(2.0)
    a, b = sv.fori_loop(0, 3, lambda _, pair: pair[::-1], (first, second))
    assert [each.total[...] for each in (a, b, first, second)] == [2, 1, 1, 2]


@pytest.mark.parametrize("run", [lambda f, *xs: sv.vmap(f)(*xs), None], ids=["vmap", "for_loop"])
@pytest.mark.parametrize("disabled", [False, True])
def test_a_stack_keeps_the_writes_of_each_row(run, disabled):
    run = run or (lambda f, *xs: sv.for_loop(lambda row: f(*row), xs))
    stack, xs = Counter(jnp.arange(3.0)), jnp.array([1.0, 10.0, 100.0])
    with jax.disable_jit(disabled):
        assert run(lambda m, x: m(x), stack, xs).tolist() == [1, 110, 10200]
    assert stack.total[...].tolist() == [1, 11, 102] and stack.bare.tolist() == [2, 21, 202]


@pytest.mark.parametrize("name", ["jit", "remat", "grad", "cond"])
def test_one_object_may_be_passed_twice(name):
    def twice(both, x):
        assert both[0] is both[1]["again"] and both[0].total is both[2]
        return both[0](x) + both[1]["again"](x)

    ours, plain = Counter(), Counter()
    call = ONCE[name](twice)
    for _ in range(2):
        got = call((ours, {"again": ours}, ours.total), jnp.float32(1))
        assert got == twice((plain, {"again": plain}, plain.total), jnp.float32(1))
    assert_same(ours, plain)


def test_a_tie_is_part_of_the_signature():
    step = sv.jit(lambda a, b: (a(1.0), b(1.0))[1])
    one = Counter()
    assert [step(Counter(), Counter()), step(one, one), step(Counter(), Counter())] == [1, 2, 1]


def test_wrapped_and_unwrapped_objects_mix():
    def run(jit, wrap):
        drop, rngs, metric = wrap(nnx.Dropout(0.5)), nnx.Rngs(0), nnx.metrics.Average()

        @jit
        def step(drop, metric, rngs):
            y = drop(jnp.ones(16), rngs=rngs)
            metric.update(values=y.mean())
            return y

        return [step(drop, metric, rngs).tolist() for _ in range(3)], metric.compute()

    assert run(sv.jit, sv.from_nnx) == run(nnx.jit, lambda layer: layer)

    holder = Counter()
    holder.ours, holder.wrapped = nnx.data(sv.Variable(0.0)), sv.from_nnx(Counter())
    step = sv.jit(lambda h: (h(1.0), h.wrapped(2.0), h.ours.update(h.ours + 3)))
    step(holder), step(holder)
    assert (holder.total[...], holder.wrapped.total.value, holder.ours.value) == (2, 4, 6)


@pytest.mark.parametrize("name", ["jit", "remat", "grad"])
def test_changes_of_structure_are_kept(name, no_leaks):
    def change(model, x):
        model.attention.init_cache((1, 6, 4))
        model.eval()
        model.seen = nnx.Intermediate(x)
        if hasattr(model, "spare"):
            del model.spare
        return model.attention(x * jnp.ones((1, 1, 4)), decode=True).sum()

    def new():
        model = nnx.Module()
        model.attention = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, rngs=nnx.Rngs(0))
        model.spare = nnx.Param(jnp.ones(1))
        return model

    ours, plain = new(), new()
    call, kernel = ONCE[name](change), ours.attention.key.kernel
    for x in (1.0, 2.0, 3.0):
        np.testing.assert_allclose(call(ours, x), change(plain, x), rtol=1e-5)
    assert nnx.graphdef(ours) == nnx.graphdef(plain) and ours.attention.key.kernel is kernel
    assert ours.seen.get_value() == 3 and ours.attention.cache_index[...] == 1


def test_results_keep_their_ties_and_arguments_their_identity():
    made = sv.jit(lambda: Net(nnx.Rngs(0)))()
    assert made.last.kernel is made.first.kernel
    made(X)
    same, part, new = sv.jit(lambda m: (m, m.norm, nnx.Sequential(m.first)))(made)
    assert same is made and part is made.norm and new.layers[0] is made.first
    stack = sv.vmap(lambda seed: Net(nnx.Rngs(seed)))(jax.random.split(jax.random.key(0), 3))
    assert stack.last.kernel is stack.first.kernel and stack.last.kernel.shape == (3, 4, 4)
    before = arrays(made)
    abstract = sv.eval_shape(lambda m: (m(X), m)[1], made)
    assert isinstance(abstract.norm.mean.get_raw_value(), jax.ShapeDtypeStruct)
    assert all((a == b).all() for a, b in zip(arrays(made), before, strict=True))


def test_classes_that_are_no_pytrees_and_cycles():
    class Old(nnx.Module, pytree=False):
        def __init__(self):
            self.layers, self.scale = [Counter(), Counter()], 2.0
            self.layers[0].parent = self

        @sv.jit
        def __call__(self, x):
            return sum(layer(x * self.layers[0].parent.scale) for layer in self.layers)

    model = Old()
    assert (model(1.0), model(1.0)) == (8, 16)
    model.scale = 0.0
    assert model(1.0) == 0 and model.layers[0].parent is model
    assert sv.grad(lambda m: m.layers[1].total[...] * 3)(model).layers[1].total[...] == 3


def test_settings_are_watched():
    @dataclasses.dataclass
    class Config:
        gain: float

    model = Counter()
    model.config, model.sizes, model.power = Config(1.0), [1], 1
    call = sv.jit(lambda m: jnp.asarray(m.config.gain * sum(m.sizes)) + jnp.asarray(m.power))
    assert call(model) == 2
    model.config.gain = 3.0
    assert call(model) == 4
    model.sizes.append(1)
    assert call(model) == 7
    dtype_of = sv.jit(lambda m: jnp.asarray(m.power))
    for model.power in (1, True, 1.0):
        assert dtype_of(model).dtype == jnp.asarray(model.power).dtype


def test_the_gradient_has_the_class_of_the_object():
    model = Net(nnx.Rngs(0))
    expected = nnx.grad(lambda m: m(X).sum())(nnx.clone(model))
    grads = sv.grad(lambda m: m(X).sum())(model)
    assert type(grads) is Net and grads.drop.rngs.key.get_raw_value() is None
    jax.tree.map(np.testing.assert_array_equal, nnx.state(grads, nnx.Param), expected)

    layer = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    for arguments in [(layer, layer), (layer, nnx.clone(layer))]:
        ours, of_jax = (
            g(lambda a, b: (a(X) * b(X)).sum())(*arguments) for g in (sv.grad, jax.grad)
        )
        jax.tree.map(np.testing.assert_array_equal, ours, of_jax)


def test_donated_objects_get_new_arrays():
    model = Counter(1.0)
    model.frozen = nnx.Param(jnp.ones(3))
    step = sv.jit(lambda m: m(1.0), donate_argnums=0)
    old = model.frozen[...]
    step(model), step(model)
    assert old.is_deleted() and model.frozen[...].sum() == 3 and model.total[...] == 3


def test_options_may_go_down_into_an_object():
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P("a")), layer)
    moved = sv.jit(lambda m: m, in_shardings=(shardings,), out_shardings=shardings)(layer)
    assert moved.kernel[...].sharding.spec == jax.P("a")
    axes = jax.tree.map(lambda x: 1 if x.ndim == 2 else 0, layer)
    got = sv.vmap(lambda m: m.kernel[...].sum() + m.bias[...], (axes,))(layer)
    np.testing.assert_allclose(got, layer.kernel[...].sum(0), rtol=1e-6)


def grow(model, x):
    model.extra = nnx.Variable(x)
    return x


@pytest.mark.parametrize("name", ["cond", "vmap", "shard_map", "scan", "while_loop"])
def test_what_cannot_be_kept_names_from_nnx(name):
    model = Counter()
    with pytest.raises((sv.TraceError, TypeError), match=r"(?s)Counter.*sv\.from_nnx"):
        ONCE[name](grow)(model, jnp.float32(1))
    assert_same(model, Counter())


def test_other_writes_that_would_be_lost_name_from_nnx():
    model = Counter()
    with pytest.raises(sv.TraceError, match=r"each example in .*Counter.*sv\.from_nnx"):
        sv.vmap(lambda m, x: m(x), (None, 0))(model, jnp.arange(2.0))
    with pytest.raises(sv.TraceError, match=r"condition of a loop.*sv\.from_nnx"):
        sv.while_loop(lambda m: m(1.0) < 3, lambda m: m, model)
    for closed_over in (lambda: model(1.0), lambda: sv.grad(lambda m: m(1.0))(model)):
        with pytest.raises(errors.TraceContextError, match=r"sv\.from_nnx"):
            sv.jit(closed_over)()
    with pytest.raises(ZeroDivisionError):
        sv.jit(lambda m: (m(1.0), grow(m, 1.0), 1 / 0))(model)
    assert_same(model, Counter())
    assert sv.jit(lambda: sv.remat(lambda m: m)(model).total[...])() == 0


def test_a_python_counter_is_right_and_warns_that_it_is_slow():
    def count(model):
        model.calls += 1

    model, step = nnx.Module(), sv.jit(count)
    model.calls = 0
    with pytest.warns(sv.RetraceWarning, match="Python attribute of an NNX object"):
        for _ in range(12):
            step(model)
    assert model.calls == 12


def test_no_object_is_kept_alive():
    model, step = Net(nnx.Rngs(0)), sv.jit(lambda m: (m, m(X)))
    step(model), step(model)
    references = [weakref.ref(model), weakref.ref(model.first.kernel[...])]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_programs_without_flax_import_none():
    program = """
import sys, statevar as sv
sv.jit(sv.grad(lambda p: sv.cond(True, lambda x: x, lambda x: -x, p["a"])))({"a": 1.0})
assert "flax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_object_that_is_passed_twice_may_be_treated_as_two():
    def both(a, b):
        return 3 * a.total[...] + 4 * b.total[...].sum()

    model, stack = Counter(1.0), Counter(jnp.arange(3.0))
    tangents = jax.tree.map(jnp.ones_like, model), jax.tree.map(jnp.zeros_like, model)

    def step(_, pair):
        return jax.tree.map(lambda x: x + 1, pair[0]), pair[1]

    for use in (
        lambda by: by.jvp(both, (model, model), tangents),
        lambda by: by.vjp(both, model, model)[1](1.0),
        lambda by: by.grad(both, (0, 1))(model, model),
        lambda by: by.vmap(both, (0, None))(stack, stack),
        lambda by: getattr(by, "lax", by).fori_loop(0, 2, step, (model, model)),
        lambda by: getattr(by, "lax", by).cond(
            True, lambda m: step(0, (m, m)), lambda m: (m, m), model
        ),
    ):
        jax.tree.map(np.testing.assert_array_equal, use(sv), use(jax))
    for writing in (sv.grad(lambda a, b: a(1.0)), sv.vmap(lambda a, b: a(1.0), None, axis_size=2)):
        with pytest.raises(sv.TraceError, match=r"passed twice.*sv\.from_nnx"):
            writing(model, model)

    other = nnx.Sequential(Counter())
    other.shared = model
    sv.grad(lambda a, b: a.total[...] * b(1.0))(model, other)
    assert other.layers[0].total[...] == 1 and other.shared is model


def test_a_variable_may_change_its_structure_and_a_table_stays_as_it_is():
    model, cache = Counter(), nnx.Cache(None)
    table = model.table = np.array([1e-60])
    step = sv.jit(lambda m, c, x: (c.set_value((c.get_value(), x)), m.total, nnx.Sequential(m)))
    sv.jit(lambda c: c.set_value(1.0))(nnx.Cache(None))
    step(model, cache, 1.0), step(model, cache, 2.0)
    assert cache.get_value() == ((None, 1), 2) and model.table is table


def test_nnxs_own_options_are_refused_by_name():
    with pytest.raises(TypeError, match=r"in_axes takes no nnx\.StateAxes.*sv\.from_nnx"):
        sv.vmap(lambda m: 0, nnx.StateAxes({...: 0}))(Counter(jnp.ones(2)))
    with pytest.raises(TypeError, match=r"argnums takes no nnx\.DiffState"):
        sv.grad(lambda m: 0.0, nnx.DiffState(0, nnx.Param))(Counter())
