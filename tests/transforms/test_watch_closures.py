"""Closures that one factory made share their code, but each has values of its own."""

import queue
import threading
import types

import jax
import pytest

import statevar as sv

pytestmark = pytest.mark.usefixtures("watcher_never_fails")


def scaling(gain):
    def scale(x):
        return x * gain

    def set_gain(new):
        nonlocal gain
        gain = new

    return scale, set_gain


def decorating(gain):
    return lambda f: lambda x: f(x) * gain


def both_run(first, second):
    return lambda x: second(first(x))


def in_a_list(first, second):
    layers = [first, second]
    return lambda x: sum(layer(x) for layer in layers)


def one_of_them_runs(first, second):
    layers = [first, second]
    return lambda x: next(iter(layers))(x)


def through_jax(first, second):
    return lambda x: jax.grad(first)(x) + jax.checkpoint(second)(x)


def beside_one_made_in_the_call(first, second):
    return lambda x: second(first(scaling(7.0)[0](x)))


def a_library_holds_one(first, second):
    held = queue.SimpleQueue()
    held.put(first)

    def f(x):
        hidden = held.get()
        held.put(hidden)
        return second(hidden(x))

    return f


def under_decorators(first, second):
    decorated, decorate = decorating(5.0)(first), decorating(11.0)
    return lambda x: decorated(decorate(second)(x))


USES = [
    both_run,
    in_a_list,
    one_of_them_runs,
    through_jax,
    beside_one_made_in_the_call,
    a_library_holds_one,
    under_decorators,
]


@pytest.mark.parametrize("gains", [(2.0, 3.0), (1, 0), (1, 1), (True, 1.0)])
@pytest.mark.parametrize("use", USES)
def test_they_need_one_trace(use, gains):
    f, traces = use(*(scaling(gain)[0] for gain in gains)), []

    @sv.jit
    def jitted(x):
        traces.append(1)
        return f(x)

    assert [jitted(1.0) for _ in range(3)] == [f(1.0)] * 3
    assert len(traces) == 1


@pytest.mark.parametrize("use", USES)
def test_a_change_to_either_is_seen(use):
    (first, set_first), (second, set_second) = scaling(2.0), scaling(3.0)
    f = use(first, second)
    jitted = sv.jit(f)
    changes = [(set_first, 2.0), (set_second, 1.0), (set_first, 4.0), (set_second, 0.0)]
    changes += [(set_first, 0.0), (set_first, 2.0), (set_second, 2.0), (set_first, 4.0)]
    for change, gain in changes:
        change(gain)
        # Plain JAX keeps what it has traced, so the answer comes from new closures.
        expected = use(*(scaling(one(1.0))[0] for one in (first, second)))(1.0)
        assert [jitted(1.0) for _ in range(3)] == [expected] * 3


def test_a_change_to_an_object_is_seen_in_one_that_a_library_holds():
    def scaling_by(config):
        return lambda x: x * config.gain

    configs = [types.SimpleNamespace(gain=gain) for gain in (2.0, 3.0)]
    jitted = sv.jit(a_library_holds_one(*map(scaling_by, configs)))
    assert [jitted(1.0), jitted(1.0)] == [6, 6]
    configs[0].gain = 5.0
    assert jitted(1.0) == 15


def test_they_can_be_compiled_ahead_of_time():
    f = both_run(scaling(2.0)[0], scaling(3.0)[0])
    assert sv.jit(f).lower(1.0).compile()(1.0) == 6


@pytest.mark.parametrize("changed, after", [(0, 15), (1, 10)])
def test_a_change_by_another_thread_during_the_trace_is_seen(changed, after):
    layers, setters = zip(scaling(2.0), scaling(3.0), strict=True)
    thread = threading.Thread(target=setters[changed], args=(5.0,))

    @sv.jit
    def f(x):
        y = layers[1](layers[0](x))
        if thread.ident is None:
            thread.start(), thread.join()
        return y

    assert [f(1.0) for _ in range(3)] == [6, after, after]


@pytest.mark.parametrize("use", [both_run, in_a_list, through_jax])
def test_such_a_change_is_seen_in_one_of_two_with_the_same_value(use):
    (first, set_first), (second, _) = scaling(7.0), scaling(7.0)
    f, thread = use(first, second), threading.Thread(target=set_first, args=(5.0,))

    @sv.jit
    def jitted(x):
        y = f(x)
        if thread.ident is None:
            thread.start(), thread.join()
        return y

    before, after = (use(scaling(gain)[0], scaling(7.0)[0])(1.0) for gain in (7.0, 5.0))
    assert [jitted(1.0) for _ in range(3)] == [before, after, after]
