"""Correct code, which mypy and pyright must accept. The test suite also runs it."""

from typing import assert_type

import jax
import jax.numpy as jnp
import optax

import statevar as sv
from statevar.typing import Filter, Jitted, RestoreReport, Summary, Target


class Net(sv.Module):
    def __init__(self, seed: int | jax.Array = 0) -> None:
        self.rng = sv.RandomState(seed)
        self.w = sv.TrainVar(self.rng.normal((3, 3)))
        self.h = sv.Variable((2, 3))
        self.calls: jax.Array = sv.Variable(0.0)
        self.sums = sv.Variable({"total": 0.0})

    def __call__(self, x: jax.Array) -> jax.Array:
        self.h.value = jnp.tanh(self.h @ self.w + x)
        self.h *= 0.5
        self.calls = self.calls + 1
        self.sums["total"] += x.sum()
        return jnp.dot(x, self.w) + jnp.tanh(self.w).sum()

    @sv.jit
    def first(self, x: jax.Array) -> jax.Array:
        return self(x)[0]

    @sv.jit(static_argnames="times")
    def scaled(self, times: int = 1) -> tuple[jax.Array, jax.Array]:
        return self.h * times, self.h.value


def loss(net: Net, x: jax.Array) -> jax.Array:
    return net(x).sum()


@sv.vmap(in_axes=0)
@sv.remat
def double(x: jax.Array) -> jax.Array:
    return 2 * x


def arrays_and_draws(net: Net) -> None:
    assert_type(net.w.sum(axis=0), jax.Array)
    assert_type(net.w.reshape(9), jax.Array)
    assert_type(net.w.T, jax.Array)
    assert_type(net.w[0], jax.Array)
    assert_type(-net.w, jax.Array)
    assert_type(2 * net.w, jax.Array)
    assert_type(net.w > 0, jax.Array)
    assert_type(net.w.clone(), sv.TrainVar)
    assert_type(net.rng.uniform((2,), maxval=2.0), jax.Array)
    assert_type(net.rng.bernoulli(0.5, shape=(2,)), jax.Array)
    net.w.value = net.w.at[0].set(1.0)
    net.w.trainable = True
    sv.Parameter(1.0).value = 2.0


def transforms(net: Net, x: jax.Array) -> None:
    assert_type(net.first(x), jax.Array)
    assert_type(net.scaled(times=2), tuple[jax.Array, jax.Array])
    assert_type(double(x), jax.Array)
    assert_type(sv.vmap(Net)(jnp.arange(2)), Net)
    assert_type(sv.checkify(loss)(net, x)[1], jax.Array)
    compiled: Jitted[[Net, jax.Array], jax.Array] = sv.jit(loss, donate_argnums=(), watch=False)
    compiled.lower(net, x)
    sv.grad(fun=loss)(net, x)
    sv.value_and_grad(loss, 1, False, wrt=[net.w])(net, x)
    sv.hessian(wrt=sv.constrained(net))(loss)(net, x)
    sv.scan(lambda carry, row: (carry, row), 0.0, x, length=2, record={"mean": net.h.mean})
    sv.Optimizer(net, optax.adam, learning_rate=0.1).minimize(loss, net, x)


def store(path: str, target: Target, only: Filter) -> RestoreReport:
    sv.save(path, target)
    return sv.restore(path, target, only=only)


def whole_models(net: Net, folder: str) -> None:
    assert_type(sv.freeze(net, "w", sv.Not(sv.Parameter)).eval(), Net)
    assert_type(sv.map_values(jnp.copy, net, only=sv.TrainVar), Net)
    assert_type(sv.summary(net, (2, 3)), Summary)
    store(f"{folder}/net", {"net": net}, sv.TrainVar)
