import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import statevar as sv
from tests.reports.models import Linear, Net

X = jnp.ones((2, 4))


def described(model, *inputs):
    return [(r.path, r.type, r.params, *r.previous) for r in sv.summary(model, *inputs).rows]


class Residual(nnx.Module):
    def __init__(self, rngs):
        self.fc, self.bn = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.drop, self.out = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        h = self.fc(x)
        return self.out(h + self.drop(self.bn(h)))


def test_nnx_layers_inside_a_module():
    body = sv.from_nnx(Residual(nnx.Rngs(0)))
    model = Net(lambda m, x: m.head(m.body(x)), body=body, head=Linear(3, 1))
    assert described(model, X) == [
        ("body", "Residual", 0, "input"),
        ("body.fc", "Linear", 20, "input"),
        ("body.bn", "BatchNorm", 16, "body.fc"),
        ("body.drop", "Dropout", 0, "body.bn"),
        ("body.out", "Linear", 15, "body.fc", "body.drop"),
        ("head", "Linear", 4, "body.out"),
    ]
    assert [row[0] for row in described(body)] == ["fc", "bn", "drop", "out"]
    assert sv.summary(body).non_trainable_params == 8


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
def test_nnx_layers_under_its_transforms(transform):
    apply = transform(lambda layer, x: layer(x))

    class Chain(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])

        def __call__(self, x):
            for layer in self.layers:
                x = apply(layer, x)
            return x

    model = sv.from_nnx(Chain(nnx.Rngs(0)))
    expected = [("layers.0", "Linear", 20, "input"), ("layers.1", "Linear", 20, "layers.0")]
    assert described(model, X) == described(model, X) == expected


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4)(x), None


def from_linen(module):
    return sv.from_linen(module, jax.eval_shape(module.init, jax.random.key(0), X), rngs=0)


def test_linen_layers():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.BatchNorm(use_running_average=False)(x)
            return nn.Dense(3, name="head")(h + Block()(h)[0])

    model = from_linen(Model())
    assert described(model, X) == [
        ("BatchNorm_0", "BatchNorm", 16, "input"),
        ("Block_0", "Block", 0, "BatchNorm_0"),
        ("Block_0.Dense_0", "Dense", 20, "BatchNorm_0"),
        ("head", "Dense", 15, "BatchNorm_0", "Block_0.Dense_0"),
    ]
    assert {row.path: row.params for row in sv.summary(model, depth=1).rows} == {
        "BatchNorm_0": 16,
        "Block_0": 20,
        "head": 15,
    }


def test_linen_layers_under_its_transforms():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            stack = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            x, _ = stack(name="stack")(x, None)
            jitted = nn.jit(Block)
            x, _ = jitted(name="b")(jitted(name="a")(x)[0])
            return nn.remat(Block)(name="c")(x)

    rows = [r for r in sv.summary(from_linen(Model()), X).rows if r.type == "Dense"]
    assert [(r.path, r.params, r.repeats, *r.previous) for r in rows] == [
        ("stack.Dense_0", 60, 3, "input"),
        ("a.Dense_0", 20, 1, "stack.Dense_0"),
        ("b.Dense_0", 20, 1, "a.Dense_0"),
        ("c.Dense_0", 20, 1, "b.Dense_0"),
    ]
    assert "statevar_call" not in jax.jit(jnp.sin).lower(X).as_text()
