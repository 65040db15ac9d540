"""A progress bar for a compiled scan."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statevar._util.trees import PyTree
from statevar.graph.callables import Function

# A callback costs up to a millisecond, so only loops of many steps get many.
_FEWEST_UPDATES, _MOST_UPDATES, _STEPS_PER_UPDATE = 10, 100, 2000


class _Bar:
    def __init__(self, total: int, first: int) -> None:
        self.total, self.first = total, first
        self.bar: Any = None

    def show(self, done: jax.typing.ArrayLike) -> None:
        from tqdm.auto import tqdm

        done = int(np.asarray(done))
        if self.bar is None or done == self.first:
            self.bar = tqdm(total=self.total, initial=done, unit="step")
        self.bar.update(max(done - self.bar.n, 0))
        if self.bar.n == self.total:
            self.bar.close()


def scan_with_bar(
    body: Function, carry: PyTree, xs: PyTree, *, length: int, reverse: bool, unroll: int
) -> tuple[PyTree, PyTree]:
    """`lax.scan` in chunks, so that the inner loop has no callback and compiles as it would."""
    scan = functools.partial(jax.lax.scan, body, reverse=reverse, unroll=unroll)
    if length == 0:
        return scan(carry, xs, length=0)
    updates = min(max(length // _STEPS_PER_UPDATE, _FEWEST_UPDATES), _MOST_UPDATES)
    least = -(-length // updates)
    # A chunk that divides the length spares compiling the body again for the rest.
    chunk = next((n for n in range(least, 2 * least) if length % n == 0), least)
    count, rest = divmod(length, chunk)
    # The steps that fill no chunk run first.
    head, chunked = slice(0, rest), slice(rest, length)
    if reverse:
        head, chunked = slice(count * chunk, length), slice(0, count * chunk)
    bar = _Bar(length, rest + chunk)

    # All reports come from this one loop, since XLA keeps no other order among callbacks.
    def run_chunk(state: tuple[PyTree, jax.Array], part: PyTree) -> PyTree:
        carry, done = state
        carry, ys = scan(carry, part, length=chunk)
        # With no argument that varies, differentiation would move the callback out of the loop.
        jax.debug.callback(bar.show, done + chunk)
        return (carry, done + chunk), ys

    if rest:
        carry, first = scan(carry, jax.tree.map(lambda x: x[head], xs), length=rest)
    chunks = jax.tree.map(lambda x: x[chunked].reshape(count, chunk, *x.shape[1:]), xs)
    start = carry, jnp.int32(rest)
    (carry, _), ys = jax.lax.scan(run_chunk, start, chunks, length=count, reverse=reverse)
    ys = jax.tree.map(lambda y: y.reshape(count * chunk, *y.shape[2:]), ys)
    if rest:
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts[:: -1 if reverse else 1]), first, ys)
    return carry, ys
