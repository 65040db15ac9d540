"""One of each layer that Flax ships, with inputs for it."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import statevar as sv

X = jnp.linspace(-1, 1, 2 * 4 * 4).reshape(2, 4, 4)
IDS = jnp.array([0, 2])
CARRY = jnp.ones((2, 4, 3))


def nnx_layers():
    """By name, a function that makes the layer, and its arguments."""
    rngs = nnx.Rngs(0)

    def layer(cls, *args, inputs=(X,), **settings):
        return cls.__name__, (lambda: cls(*args, **settings, rngs=rngs), inputs)

    def cell():
        return nnx.GRUCell(4, 3, rngs=rngs)

    def linear():
        return nnx.Linear(4, 3, rngs=rngs)

    layers = [
        layer(nnx.BatchNorm, 4),
        layer(nnx.Conv, 4, 3, (2,), padding="CIRCULAR", mask=jnp.ones((2, 4, 3))),
        layer(nnx.ConvTranspose, 4, 3, (2,)),
        layer(nnx.Dropout, 0.5),
        layer(nnx.Einsum, "bij,jk->bik", (4, 3), (3,)),
        layer(nnx.Embed, 3, 4, inputs=(IDS,)),
        layer(nnx.GRUCell, 4, 3, inputs=(CARRY, X)),
        layer(nnx.GroupNorm, 4, 2),
        layer(nnx.InstanceNorm, 4),
        layer(nnx.LSTMCell, 4, 3, inputs=((CARRY, CARRY), X)),
        layer(nnx.LayerNorm, 4),
        layer(nnx.Linear, 4, 3, precision=jax.lax.Precision.HIGHEST, dtype=jnp.bfloat16),
        layer(nnx.LinearGeneral, 4, (2, 3)),
        layer(nnx.LoRA, 4, 2, 3),
        layer(nnx.LoRALinear, 4, 3, lora_rank=2),
        layer(nnx.MultiHeadAttention, 2, 4, decode=False, dropout_rate=0.1, deterministic=False),
        layer(nnx.OptimizedLSTMCell, 4, 3, inputs=((CARRY, CARRY), X)),
        layer(nnx.RMSNorm, 4),
        layer(nnx.SimpleCell, 4, 3, inputs=(CARRY, X)),
    ]
    others = {
        "Bidirectional": lambda: nnx.Bidirectional(nnx.RNN(cell()), nnx.RNN(cell())),
        "PReLU": nnx.PReLU,
        "RNN": lambda: nnx.RNN(cell()),
        "Sequential": lambda: nnx.Sequential(linear(), nnx.relu, nnx.Dropout(0.5, rngs=rngs)),
        "SpectralNorm": lambda: nnx.SpectralNorm(linear(), rngs=rngs),
        "WeightNorm": lambda: nnx.WeightNorm(linear(), rngs=rngs),
    }
    if hasattr(nnx, "RoPE"):
        others["RoPE"] = lambda: nnx.RoPE(embedding_size=4, max_seq_len=4)
    return dict(layers) | {name: (make, (X,)) for name, make in others.items()}


def linen_layers():
    pair, cell = (CARRY, CARRY), nn.GRUCell(3)
    layers = [
        (nn.BatchNorm(use_running_average=False), X),
        (nn.Bidirectional(nn.RNN(nn.GRUCell(3)), nn.RNN(nn.GRUCell(3))), X),
        (nn.Conv(3, (2,)), X),
        (nn.ConvLSTMCell(3, (2,)), pair, X),
        (nn.ConvLocal(3, (2,)), X),
        (nn.ConvTranspose(3, (2,)), X),
        (nn.Dense(3, kernel_init=nn.initializers.normal(0.5)), X),
        (nn.DenseGeneral((2, 3), dot_general_cls=nn.Fp8DirectDotGeneralOp), X),
        (nn.Dropout(0.5, deterministic=False), X),
        (nn.Einsum((4, 3), "bij,jk->bik"), X),
        (nn.Embed(3, 4), IDS),
        (cell, CARRY, X),
        (nn.GroupNorm(2), X),
        (nn.InstanceNorm(), X),
        (nn.LSTMCell(3), pair, X),
        (nn.LayerNorm(), X),
        (nn.MGUCell(3), CARRY, X),
        (nn.MultiHeadAttention(2), X),
        (nn.MultiHeadDotProductAttention(2), X),
        (nn.OptimizedLSTMCell(3), pair, X),
        (nn.PReLU(), X),
        (nn.RMSNorm(), X),
        (nn.RNN(nn.GRUCell(3)), X),
        (nn.Sequential([dense := nn.Dense(4), nn.relu, dense]), X),
        (nn.SimpleCell(3), CARRY, X),
        (nn.WeightNorm(nn.Dense(3)), X),
    ]
    return {type(layer).__name__: (layer, inputs) for layer, *inputs in layers}


def wrapped_linen(layer, inputs):
    return sv.from_linen(layer, layer.init(jax.random.key(0), *inputs), rngs={"dropout": 0})


def stored_model():
    """What tests/storage/flax_model_v1.yaml holds."""
    model = sv.Module()
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model.of_nnx = sv.from_nnx(nnx.Sequential(*layers))
    model.of_linen = wrapped_linen(nn.Sequential([nn.Dense(2), nn.relu]), [X])
    return model
