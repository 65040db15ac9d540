"""Weights that would never be trained or saved are pointed out, and nothing else is."""

import collections

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import statevar as sv


class Layer(sv.Module):
    def __init__(self, **attributes):
        self.w = sv.TrainVar(1.0)
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        return self.w * x


@jax.tree_util.register_pytree_node_class
class Quantity:
    def __init__(self, mantissa):
        self._mantissa = mantissa

    def tree_flatten(self):
        return (self._mantissa,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Autoencoder(eqx.Module):
    encoder: eqx.nn.Linear


def test_equinox_layers():
    linear = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    for held in (linear, [Autoencoder(linear)]):
        with pytest.warns(sv.StateWarning, match="Equinox layer"):
            sv.variables(Layer(held=held))
    path = diffrax.LinearInterpolation(jnp.arange(2.0), jnp.arange(2.0))
    assert list(sv.variables(Layer(others=[diffrax.Tsit5(), path, eqx.nn.Dropout()]))) == ["w"]


def test_a_variable_inside_another_pytree():
    with pytest.warns(sv.StateWarning, match="TrainVar inside a Quantity has no path"):
        sv.variables(Layer(g=Quantity(sv.TrainVar(1.0))))


def test_a_layer_that_only_a_function_holds():
    layer, layers, scope = Layer(), [Layer()], {"layer": Layer(), "__name__": "__main__"}
    for function in (
        lambda x: layer(x),
        lambda x, layer=layer: layer(x),
        lambda x: layers[0](x),
        eval("lambda x: layer(x)", scope),
    ):
        with pytest.warns(sv.StateWarning, match=r"<lambda> uses weights .* such as TrainVar 'w'"):
            sv.variables(Layer(act=function))


def test_functions_may_refer_to_what_a_model_holds():
    parent, clock = Layer(), sv.Variable(0.0)
    other = parent.other = Layer()
    parent.child = Layer(up=lambda: parent.w, across=lambda x: other(x), now=lambda: clock.value)
    assert list(sv.variables(parent.child)) == ["w"]
    assert len(sv.variables(parent)) == 3


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit])
@pytest.mark.parametrize(
    "select",
    [
        lambda m: sv.variables(m, "head.*"),
        lambda m: sv.variables({"m": m}, "*.head.*").subset_by_instance(sv.TrainVar),
        lambda m: [sv.variables(m, "w") + sv.variables(m, "head.*")],
    ],
)
def test_a_filtered_optimizer_notices_a_replaced_layer(select, wrap):
    m = Layer(head=Layer())
    chosen = select(m)
    optimizer, gradient = (
        sv.Optimizer(chosen, optax.sgd(0.25)),
        sv.grad(lambda: m.head(1.0), wrt=chosen),
    )
    grads, update = gradient(), wrap(optimizer.update)
    update(grads)
    assert m.head.w.value == 0.75
    m.head = Layer()
    with pytest.warns(sv.StateWarning, match=r"head\.w' has left the Layer"):
        gradient()
    with pytest.raises(sv.StateError, match=r"head\.w' has left the Layer"):
        update(grads)


def test_a_filtered_optimizer_goes_on_after_a_layer_has_moved_or_gone():
    m = Layer(head=Layer())
    optimizer = sv.Optimizer(sv.variables(m), optax.sgd(0.25))
    m.head = Layer(base=m.head)
    optimizer.update({"w": 1.0, "head.w": 1.0})
    assert m.head.base.w.value == 0.75
    del m.head
    with pytest.warns(sv.StateWarning, match="has left"):
        optimizer.update({"w": 1.0, "head.w": 1.0})
    assert m.w.value == 0.5


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: collections.UserDict(a=x),
        lambda x: collections.UserList([x]),
        lambda x: np.array([x]),
    ],
)
def test_other_containers(hold):
    with pytest.warns(sv.StateWarning, match="Layer inside a .* has no path"):
        sv.variables(Layer(held=hold(Layer())))


def test_saving_and_restoring_notice_a_replaced_layer(tmp_path):
    m = Layer(head=Layer())
    chosen = sv.variables(m)
    m.head = Layer()
    for use in (sv.save, sv.restore):
        with pytest.warns(sv.StateWarning, match="has left the Layer"):
            use(tmp_path / "c", chosen)
