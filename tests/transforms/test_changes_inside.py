"""What a transformed function may do to a model: set its mode, and change what it puts back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import statevar as sv


class Net(sv.Module):
    def __init__(self):
        self.w, self.gain, self.inner = sv.TrainVar(1.0), 1.0, sv.Module()

    def __call__(self, x):
        return x * self.w * self.gain * (2 if self.inner.training else 1)


def on_devices(f):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    return sv.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


ONCE = {
    "jit": sv.jit,
    "remat": sv.remat,
    "shard_map": on_devices,
    "grad": lambda f: lambda x: sv.value_and_grad(f)(x)[0],
    "vmap": lambda f: lambda x: sv.vmap(f)(jnp.full(2, x))[1],
    "for_loop": lambda f: lambda x: sv.for_loop(f, jnp.full(2, x))[1],
    "jit of grad": lambda f: sv.jit(lambda x: sv.value_and_grad(f)(x)[0]),
    "grad of jit": lambda f: lambda x: sv.value_and_grad(sv.jit(f))(x)[0],
    "loop of jit": lambda f: functools.partial(
        lambda g, x: sv.for_loop(g, jnp.full(2, x))[1], sv.jit(f)
    ),
}
PERHAPS = {
    "cond": lambda f: lambda x: sv.cond(x > 0, f, jnp.sin, x),
    "while_loop": lambda f: lambda x: sv.while_loop(lambda y: y == x, f, x),
}


@pytest.mark.parametrize("name", ONCE)
def test_train_and_eval_happen_at_every_call(name):
    net = Net()
    evaluate = ONCE[name](lambda x: net.eval()(x))
    train = ONCE[name](lambda x: net.train()(x))
    for call in (evaluate, evaluate, train, evaluate, train, train, evaluate, train):
        assert call(3.0) == (6 if call is train else 3)
        assert net.training == net.inner.training == (call is train)


@pytest.mark.parametrize("name", [*ONCE, *PERHAPS])
def test_what_is_put_back_may_change(name, no_leaks):
    net = Net()

    def probe(x):
        mode, gain = net.training, net.gain
        net.eval()
        net.gain, net.scratch = x * gain, [x]
        y = net(net.scratch[0])
        net.train(mode)
        net.gain = gain
        del net.scratch
        return y

    call = (ONCE | PERHAPS)[name](probe)
    for net.gain, mode in [(1.0, True), (1.0, False), (5.0, True)]:
        net.train(mode)
        before = dict(vars(net))
        assert call(3.0) == 9 * net.gain
        assert vars(net).keys() == before.keys() and net.inner.training == mode


@pytest.mark.parametrize("name", PERHAPS)
def test_a_mode_cannot_depend_on_a_traced_condition(name):
    net = Net()
    with pytest.raises(sv.TraceError, match=r"Net\.training in a"):
        PERHAPS[name](lambda x: net.eval()(x) + 1)(3.0)
    assert net.training and net.inner.training


def test_a_loop_cannot_change_a_mode_that_it_read_first():
    net = Net()
    with pytest.raises(sv.TraceError, match="steps would differ"):
        sv.for_loop(lambda x: (net(x), net.eval())[0], jnp.ones(2))
    sv.for_loop(lambda x: net.eval()(x), jnp.ones(0))
    assert net.training and net.inner.training


def test_a_failed_or_abstract_call_leaves_the_mode():
    net = Net()
    with pytest.raises(ZeroDivisionError):
        sv.jit(lambda: (net.eval(), 1 / 0))()
    sv.eval_shape(lambda: net.eval()(1.0))
    with pytest.raises(sv.TraceError, match="training"):
        sv.jit(net.train)(jnp.array(False))
    with pytest.raises(sv.TraceError, match="training"):
        jax.jit(sv.grad(lambda x: net.eval().gain * x))(1.0)
    assert net.training is True


def test_an_attribute_that_is_left_changed_is_named_with_its_line():
    net = Net()

    def step():
        net.gain = 2.0

    line = step.__code__.co_firstlineno + 1
    with pytest.raises(sv.TraceError, match=rf"Net\.gain \(at .*test_changes_inside.py:{line}\)"):
        sv.jit(step)()
    assert net.gain == 1


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_flax_layers_change_mode_inside(kind):
    if kind == "nnx":
        layer = sv.from_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    else:
        layer = sv.from_linen(linen.Dropout(0.5, deterministic=False), {}, rngs={"dropout": 0})
    apply = sv.jit(lambda mode: layer.train(mode)(jnp.ones(64)), static_argnums=0)
    for mode in (False, True, False, True, False):
        assert (apply(mode).min() == 0) == mode
        assert (layer(jnp.ones(64)).min() == 0) == mode


@pytest.mark.parametrize("name", ONCE)
def test_a_cached_property_may_be_filled(name, no_leaks):
    class Table(sv.Module):
        size = 3

        @functools.cached_property
        def ramp(self):
            return jnp.arange(self.size) * np.float32(2)

    table = Table()
    call = ONCE[name](lambda x: x * table.ramp.sum())
    assert call(1.0) == call(1.0) == table.ramp.sum() == 6
    table.size = 4
    assert call(1.0) == 6
    del table.ramp
    assert call(1.0) == table.ramp.sum() == 12


@pytest.mark.parametrize("compute", [lambda self: self.w * 2, lambda self: sv.Variable(1.0)])
def test_a_cached_property_of_traced_values_is_refused(compute):
    lazy = type("Lazy", (Net,), {"doubled": functools.cached_property(compute)})()
    with pytest.raises(sv.TraceError, match=r"before the call|not known while tracing"):
        sv.jit(lambda: (lazy.w * 1, lazy.doubled * 1))()
    assert "doubled" not in vars(lazy)
