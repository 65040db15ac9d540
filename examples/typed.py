"""statevar under `mypy --strict`. Each `type: ignore` marks a mistake that mypy must catch."""

from typing import assert_type

import jax
import jax.numpy as jnp

import statevar as sv


class Counter(sv.Module):
    def __init__(self) -> None:
        self.total = sv.Variable(0.0)

    @sv.jit
    def add(self, x: jax.Array) -> jax.Array:
        self.total += x
        self.total.value = 0.5 * self.total
        return self.total.value

    @sv.jit(static_argnames="times")
    def scaled(self, times: int = 1) -> tuple[jax.Array, jax.Array]:
        return self.total * times, self.total.value


@sv.vmap(in_axes=0)
@sv.remat
def double(x: jax.Array) -> jax.Array:
    return 2 * x


@sv.grad
def slope(x: jax.Array, power: int) -> jax.Array:
    return x**power


def mistakes(counter: Counter) -> None:
    counter.add("text")  # type: ignore[arg-type]
    counter.scaled(count=2)  # type: ignore[call-arg]
    print(counter.totl)  # type: ignore[attr-defined]
    double()  # type: ignore[call-arg]
    slope(jnp.ones(()), power="2")  # type: ignore[arg-type]


if __name__ == "__main__":
    counter = Counter()
    print(assert_type(counter.add(jnp.ones(())), jax.Array))
    print(assert_type(counter.scaled(times=2), tuple[jax.Array, jax.Array]))
    print(assert_type(double(jnp.ones(2)), jax.Array), slope(jnp.ones(()), 3))
