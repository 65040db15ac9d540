import dataclasses
import functools
import gc
import inspect
import threading
import traceback
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statevar as sv


class Scale(sv.Module):
    def __init__(self, w):
        self.w = sv.TrainVar(float(w))

    def __call__(self, x):
        return x * self.w + (0 if self.training else 100)


class Net(sv.Module):
    def __init__(self):
        self.layers = [Scale(2)]
        self.options = {"offsets": [0.0]}
        self.extra = sv.var_list()
        self.named = sv.var_dict()
        self.bias = sv.Variable(0.0)
        self.state = sv.Variable((2, 3), batch_axis=0)
        self.sign = 1
        self.traces = [].append  # opaque, so that counting traces changes nothing watched

    def forward(self, x):
        self.traces(1)
        for layer in self.layers:
            x = layer(x)
        x = x + sum(self.options["offsets"]) + sum(self.extra) + sum(self.named.values())
        return self.sign * x + self.bias + len(self.state) + getattr(self, "late", 0)

    compiled = sv.jit(forward)

    def count(self):
        return len(self.traces.__self__)


def test_closed_over_variables_are_read_anew_and_writes_persist(no_leaks):
    v, total, runs = sv.Variable(0.0), sv.Variable(0.0), []

    @sv.jit
    def step():
        runs.append(1)
        total.value += jnp.sin(v) + v.value

    for x in (1.0, 2.0, 3.0):
        v.value = x
        step()
    assert_allclose(total, np.sin([1, 2, 3]).sum() + 6, rtol=1e-6)
    assert len(runs) == 1


def test_a_static_argument_picks_other_variables(no_leaks):
    counts = {"a": sv.Variable(0.0), "b": sv.Variable(0.0)}
    bump = sv.jit(lambda by, name: counts[name].update(counts[name] + by), static_argnames="name")
    bump(1.0, "a"), bump(2.0, name="b"), bump(3.0, "a")
    assert (counts["a"], counts["b"]) == (4, 2)


def test_equal_static_arguments_of_other_types_do_not_share_a_trace():
    f = sv.jit(lambda xs: jnp.asarray(xs[0]), static_argnums=0)
    assert [f((x,)).dtype for x in (1, 1.0, True)] == [jnp.int32, jnp.float32, jnp.bool_]


def test_arguments_are_passed_by_reference(no_leaks):
    @sv.jit
    def f(a, b):
        a += 1
        b *= 2
        return a

    x, y = sv.Variable(1.0), sv.Variable(1.0)
    assert f(x, x) is x and x == 4
    f(x, y), f(y, b=x)
    assert (x, y) == (10, 3)


CHANGES = {
    "eval": lambda net: net.eval(),
    "flag": lambda net: setattr(net, "sign", -1),
    "new attribute": lambda net: setattr(net, "late", 5),
    "through __dict__": lambda net: vars(net).update(sign=3),
    "rebound variable": lambda net: setattr(net, "bias", sv.Variable(9.0)),
    "appended layer": lambda net: net.layers.append(Scale(3)),
    "replaced layer": lambda net: net.layers.__setitem__(0, Scale(5)),
    "nested list": lambda net: net.options["offsets"].append(4.0),
    "nested item": lambda net: net.options["offsets"].__setitem__(0, 7.0),
    "var_list": lambda net: net.extra.append(sv.Variable(6.0)),
    "var_dict": lambda net: net.named.update(a=sv.Variable(8.0)),
    "shape only": lambda net: net.state.update(jnp.zeros((5, 3))),
}
CALLS = {
    "method": lambda net: net.compiled,
    "nested": lambda net: sv.jit(lambda x: net.compiled(x)),
    "under grad": lambda net: lambda x: sv.value_and_grad(net.compiled)(x)[0],
    "in a branch": lambda net: lambda x: sv.cond(True, net.forward, net.compiled, x),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("call", CALLS)
def test_changes_between_calls_are_seen(change, call):
    net = Net()
    net.compiled(1.0)  # so that an enclosing trace must learn its guards from the cache
    compiled = CALLS[call](net)
    before = compiled(1.0), compiled(1.0)
    CHANGES[change](net)
    assert compiled(1.0) == net.forward(1.0) != before[1]


def test_a_list_changed_through_an_alias_is_seen():
    net = Net()
    net.layers = alias = [Scale(2)]
    assert net.compiled(1.0) == net.compiled(1.0) == 4
    alias.append(Scale(3))
    assert net.compiled(1.0) == 8


def test_an_item_replaced_at_the_same_address_is_seen():
    net = Net()
    net.pairs, net.calls = [(0.0, 1.0)], [net.layers[0].__call__]
    read = sv.jit(lambda: net.calls[0](sum(a * b for a, b in net.pairs)))
    for a in (1.0, 2.0, 3.0):
        read(), read()
        net.pairs.pop()
        net.pairs.append((a, 1.0))
        assert read() == 2 * a
    other = Scale(5)
    read()
    net.calls.clear()
    net.calls.append(other.__call__)
    assert read() == 15


def test_an_in_place_operator_on_a_numpy_attribute_is_seen():
    model = sv.Module()
    model.table = np.ones(2)
    read = sv.jit(lambda: jnp.sum(model.table))
    assert read() == 2
    model.table *= 3
    assert read() == 6
    with pytest.raises(sv.TraceError, match=r"Module\.table"):
        sv.jit(lambda: setattr(model, "table", model.table.__iadd__(1)))()


def test_a_class_attribute_is_seen():
    class Leaky(sv.Module):
        rate = 1.0

    model = Leaky()
    read = sv.jit(lambda: model.rate)
    assert read() == read() == 1
    Leaky.rate = 2.0
    assert read() == 2


def test_closures_and_helpers_of_a_returned_module_follow_it():
    @sv.jit
    def build():
        net = Scale(2)
        net.twice, net.tags = lambda x: net(net(x)), set()
        net.helper = types.SimpleNamespace(w=net.w)
        return net

    a, b = build().eval(), build()
    a.tags.add(1)
    assert (a.twice(1.0), b.twice(1.0), b.tags) == (304, 4, set())
    assert a.helper.w is a.w


def test_only_new_configurations_are_traced():
    net = Net()
    for size, mode in [(2, True), (4, True), (2, True), (2, False), (4, True), (2, False)]:
        net.state.value = jnp.zeros((size, 3))
        net.train(mode).compiled(1.0)
        net.never_read = object()
    assert net.count() == 3


def test_searching_a_model_for_variables_does_not_depend_on_its_logs():
    net = Net()
    net.log, net.spare = [], []
    grads = sv.jit(sv.grad(net.forward, wrt=net))
    for step in range(3):
        net.log.append(float(step))
        net.step = step
        assert list(grads(1.0)) == ["layers.0.w"]
    assert net.count() == 1
    net.spare.append(sv.TrainVar(1.0))
    assert list(grads(1.0)) == ["layers.0.w", "spare.0"]


def test_a_warm_call_walks_no_model(monkeypatch):
    net = Net()
    grads = sv.jit(sv.grad(net.forward, wrt=net))
    grads(1.0), grads(1.0)
    monkeypatch.setattr("statevar.guards.checking.Guards.reason_against", None)
    monkeypatch.setattr("statevar.graph.paths.contents", None)
    assert grads(3.0) == {"layers.0.w": 3}


def test_jax_configuration_is_part_of_the_key():
    v = sv.Variable(1.0)
    f = sv.jit(lambda: v + jnp.zeros(()))
    assert f().dtype == f().dtype == jnp.float32
    with jax.enable_x64(True):
        assert f().dtype == jnp.float64
    assert f().dtype == jnp.float32


def test_disable_jit_runs_python_but_a_failed_call_still_changes_nothing():
    v, seen = sv.Variable(0.0), []

    @sv.jit
    def f():
        v.value += 1
        seen.append(isinstance(v.value, jax.core.Tracer))
        if len(seen) == 3:
            raise KeyError

    f()
    with jax.disable_jit():
        f()
        with pytest.raises(KeyError):
            f()
    assert (seen, v.item()) == ([True, False, False], 2)


def test_an_exception_changes_nothing_and_shows_only_the_users_frames(no_leaks):
    v = sv.Variable(1.0)

    def failing(x):
        v.value += 1
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        sv.jit(lambda: sv.for_loop(sv.grad(failing), jnp.ones(2)))()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert v == 1 and files[-1] == __file__ and len(files) <= 4


@pytest.mark.parametrize("call", [Net.compiled, sv.jit(lambda net, x: (net.forward(x), net))])
def test_a_dropped_model_is_collected(call):
    net = Net()
    net.layers[0].parent = net
    call(net, 1.0), call(net, 1.0), sv.for_loop(net.forward, jnp.ones(2))
    references = [weakref.ref(x) for x in (net, net.bias, net.bias.value, net.layers[0])]
    del net
    gc.collect(), gc.collect()
    assert [ref() for ref in references] == [None] * 4


def test_what_is_made_inside_is_made_anew_at_each_call(no_leaks):
    outer = Scale(7)

    @sv.jit
    def build(w):
        net = Net()
        net.bias.value, net.table, net.outer, net.me = w, jnp.ones(2) * w, outer, net
        net.part, net.method = sv.VariableView(net.state, 0), net.forward
        return net

    a, b = build(1.0), build(2.0)
    a.part += 1
    assert (a.bias, b.bias, b.table.tolist(), a.state.sum(), b.state.sum()) == (1, 2, [2, 2], 3, 0)
    assert a.outer is outer and a.me is a and b.method(1.0) == 6 and a.layers is not b.layers


def test_a_method_of_an_ordinary_class():
    class Plain:
        def __init__(self, x):
            self.v = sv.Variable(x)

        @sv.jit(static_argnames="times")
        def double(self, times: int = 1):
            """Doubles."""
            self.v *= 2**times

    a, b = Plain(1.0), Plain(5.0)
    a.double(), b.double(2), a.double()
    assert (a.v, b.v) == (4, 20)
    assert list(inspect.signature(a.double).parameters) == ["times"]
    assert Plain.double.__doc__ == a.double.__doc__ == "Doubles."
    assert "multiply" in a.double.lower().as_text() and a.v == 4


def test_options():
    v, scale = sv.Variable(1.0), [2.0]
    f = sv.jit(lambda x: x * v * scale[0], donate_argnums=0)
    x = jnp.ones(3)
    assert f(x).tolist() == [2, 2, 2] and x.is_deleted()
    scale[0] = 3.0
    f.clear_cache()
    assert f(jnp.ones(3))[0] == 3
    with pytest.raises(TypeError, match="static_argnums"):
        f("text")
    with pytest.raises(TypeError, match="no option 'statics'"):
        sv.jit(abs, statics=1)


def test_threads_trace_at_once():
    meet = threading.Barrier(3, timeout=120)

    def work(n):
        v = sv.Variable(0.0)

        def body(i, _):
            v.value += 1
            meet.wait()  # all three are now inside a trace

        for _ in range(3):
            sv.jit(lambda: sv.fori_loop(0, n, body, None))()
        return v.item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [1, 2, 3])) == [3, 6, 9]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_static_method_or_container_goes_by_the_identity_of_its_objects(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Gain:
        factor: float = dataclasses.field(compare=False)

        def apply(self, x):
            return self.factor * x

    by_method = sv.jit(lambda method, x: method(x), static_argnums=0)
    by_dict = sv.jit(lambda gains, x: gains["only"].apply(x), static_argnums=0)
    for gain in [Gain(2.0), Gain(3.0)]:
        assert by_method(gain.apply, 1.0) == by_dict({"only": gain}, 1.0) == gain.factor


def test_a_returned_module_may_hold_helpers_that_cannot_be_copied():
    class Lenient:
        __slots__ = ()

        def __getattr__(self, name):
            return None

    def build():
        layer = Scale(2)
        layer.cached, layer.lenient = functools.cache(functools.partial(id, layer)), Lenient()
        return layer

    assert sv.jit(build)().w.value == 2


def test_a_batch_size_that_is_replaced_unread_costs_no_trace():
    state, traces = sv.Variable((1,), batch_axis=0), []

    @sv.jit
    def run(xs):
        traces.append(xs.shape)
        state.value = jnp.zeros(xs.shape[1])
        sv.for_loop(lambda x: state.update(state + x), xs)

    total = sv.jit(lambda: state.sum() / state.shape[0])
    for size in (2, 3, 2, 4, 3, 3, 2, 2, 4, 2):
        run(jnp.ones((3, size)))
        assert (state.shape, state.tolist(), total()) == ((size,), [3] * size, 3)
    assert len(traces) == 3


@pytest.mark.parametrize(
    "inner", [lambda f: f, sv.jit, sv.remat, lambda f: lambda: sv.cond(True, f, f)]
)
@pytest.mark.parametrize("old", [len, lambda state: state.value.size, lambda state: state.sum()])
def test_a_batch_size_that_is_looked_at_first_is_current(old, inner):
    state, seen = sv.Variable(jnp.ones(1), batch_axis=0), sv.Variable(0.0)

    def resize():
        seen.value = 1.0 * old(state)
        state.value = jnp.ones(2)

    run = sv.jit(inner(resize))
    for size in (1, 3, 4, 3):
        state.value = jnp.ones(size)
        run()
        assert (seen, state.shape) == (size, (2,))
