"""What is stepped: counters, and an Adam step of a network."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders import Contender

import statevar as sv


def counters(count):
    return [jnp.full(8, float(i)) for i in range(count)], lambda arrays: [x + 1 for x in arrays]


def _network(depth, width, batch):
    rng = np.random.default_rng(0)
    shapes = [(width, width), (width,)] * depth
    params = [jnp.asarray(rng.normal(size=s) / np.sqrt(width), jnp.float32) for s in shapes]
    return params, jnp.asarray(rng.normal(size=(batch, width)), jnp.float32)


def _loss(params, x):
    for w, b in zip(params[::2], params[1::2], strict=True):
        x = jnp.tanh(x @ w + b)
    return (x**2).mean()


def adam(depth, width, batch):
    """The step on one flat list, which is the cheapest form for JAX and for every peer."""
    params, x = _network(depth, width, batch)
    tx = optax.adam(1e-3)
    arrays, tree = jax.tree.flatten((params, tx.init(params)))

    def update(arrays):
        params, state = tree.unflatten(arrays)
        updates, state = tx.update(jax.grad(_loss)(params, x), state)
        return jax.tree.leaves((optax.apply_updates(params, updates), state))

    return arrays, update


class StatevarAdam(Contender):
    """The step as a user writes it, with a module, `sv.grad` and `sv.Optimizer`."""

    def __init__(self, depth, width, batch):
        params, x = _network(depth, width, batch)
        self.model = model = sv.Module()
        model.params = [sv.TrainVar(param) for param in params]
        self.count = len(params)
        self.optimizer = optimizer = sv.Optimizer(model, optax.adam(1e-3))
        gradient = sv.grad(lambda: _loss([p.value for p in model.params], x), wrt=model)
        self.step = sv.jit(lambda: optimizer.update(gradient()))
        self.evaluate = sv.jit(lambda: sum(p.sum() for p in model.params))

    def read(self, i):
        return self.model.params[i].value

    def write(self, i, array):
        self.model.params[i].value = array
