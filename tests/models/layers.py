"""One small network, written with statevar, NNX and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import statevar as sv

X = np.array([[1.0, -2.0], [0.5, 3.0], [0.0, 1.0]], np.float32)
FIRST = np.array([[1.0, 0.5], [-0.5, 0.25]], np.float32)
SECOND = np.array([[2.0, -1.0], [1.0, 0.5]], np.float32)


def by_hand(x, first=FIRST, second=SECOND):
    return jnp.tanh(x @ first) @ second


class Dense(sv.Module):
    def __init__(self, kernel):
        self.kernel, self.calls = sv.TrainVar(kernel), sv.Variable(0.0)

    def __call__(self, x):
        self.calls += 1
        return x @ self.kernel


class Ours(sv.Module):
    def __init__(self):
        self.first, self.second = Dense(FIRST), Dense(SECOND)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def constant(kernel):
    return {"use_bias": False, "kernel_init": lambda *_: jnp.array(kernel)}


class WithNnx(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(0), **constant(FIRST))
        self.second = nnx.Linear(2, 2, rngs=nnx.Rngs(0), **constant(SECOND))

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


class WithLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2, name="first", **constant(FIRST))(x)
        return nn.Dense(2, name="second", **constant(SECOND))(jnp.tanh(x))


def wrapped(module):
    return sv.from_linen(module, {"params": module.init(jax.random.key(0), X)["params"]})


MAKERS = {
    "ours": Ours,
    "nnx": lambda: sv.from_nnx(WithNnx()),
    "linen": lambda: wrapped(WithLinen()),
}


def layer_class(model):
    return Dense if isinstance(model, Ours) else nnx.Linear if hasattr(model, "first") else nn.Dense


def kernels(model):
    return list(sv.variables(model, sv.TrainVar).values())
