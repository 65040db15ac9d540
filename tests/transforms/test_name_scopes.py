"""Operations carry the paths of the modules that ran them."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import statevar as sv

X = jnp.ones((2, 2))


class Layer(sv.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)

    def failing(self):
        raise LookupError


class Block(sv.Module):
    def __init__(self, parent):
        self.attention, self.parent = Layer(jnp.sin), parent

    def __call__(self, x):
        try:
            self.attention.failing()
        except LookupError:
            return jnp.cos(self.attention(x)) + self.parent.shared(x)


class Net(sv.Module):
    def __init__(self):
        self.blocks, self.shared = [], Layer(jnp.tanh)
        self.blocks.extend([Block(self), Block(self)])

    def __call__(self, x):
        return jnp.exp(self.blocks[1](x))


def scopes(function, *args):
    return {
        e.primitive.name: str(e.source_info.name_stack) for e in sv.make_jaxpr(function)(*args).eqns
    }


def test_each_operation_has_the_path_of_its_module():
    assert scopes(Net(), X) == {
        "sin": "blocks.1/attention",
        "cos": "blocks.1",
        "tanh": "blocks.1/shared",
        "add": "blocks.1",
        "exp": "",
    }
    model = Net()
    assert scopes(lambda x: model.blocks[0].attention(x), X) == {"sin": "blocks.0.attention"}


@pytest.mark.parametrize("watch", [True, False])
def test_the_compiled_program_has_them_under_any_transform(watch):
    model = Net()
    step = sv.jit(sv.grad(lambda x: sv.for_loop(sv.remat(model), x).sum()), watch=watch)
    names = set(re.findall(r'op_name="([^"]*)"', step.lower(X).compile().as_text()))
    assert any(re.search(r"blocks\.1\)*/attention/(sin|cos)", name) for name in names)


def test_wrapped_flax_layers_have_them():
    class Encoder(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.PReLU(), nnx.Linear(2, 2, rngs=nnx.Rngs(0))])

        def __call__(self, x):
            return self.layers[1](x)

    mlp = linen.Sequential([linen.Dense(2)])
    model = sv.Module()
    model.encoder, model.head = (
        sv.from_nnx(Encoder()),
        sv.from_linen(mlp, mlp.init(jax.random.key(0), X)),
    )
    assert scopes(lambda x: model.encoder(x), X)["dot_general"] == "encoder/layers.1"
    assert re.fullmatch("head/.*layers_0", scopes(lambda x: model.head(x), X)["dot_general"])


def test_models_with_other_paths_share_an_executable_and_show_their_own(compilations):
    first, second = sv.Module(), sv.Module()
    first.left, second.right = Layer(jnp.arcsinh), Layer(jnp.arcsinh)
    left, right = sv.jit(lambda x: first.left(x)), sv.jit(lambda x: second.right(x))
    left(X), compilations.clear()
    right(X)
    assert compilations == []
    assert "right/asinh" in right.lower(X).as_text(debug_info=True)
    assert "left/asinh" in left.lower(X).as_text(debug_info=True)
