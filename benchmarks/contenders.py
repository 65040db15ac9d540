"""The same step in each library.

A contender is made from a `Work`. Its `step()` passes the batch and gives the result. It also has
`read(i)` and `write(i, array)` for the parameters and then the state, and `evaluate()`, which sums
those and changes none.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import optax

import statevar as sv

ADAM = optax.adam(1e-3)


def total(arrays):
    return sum(array.sum() for array in arrays)


def by_hand(work):
    """The arrays that a step updates, and `update(arrays, frozen, *batch) -> (arrays, result)`.

    One flat list is the cheapest form for JAX and for every peer.
    """
    moments = ADAM.init(work.params) if work.params else None
    arrays, tree = jax.tree.flatten((work.params, work.state, moments))

    def update(arrays, frozen, *batch):
        params, state, moments = tree.unflatten(arrays)
        if params:
            differentiated = jax.value_and_grad(work.forward, has_aux=True)
            (result, state), grads = differentiated(params, frozen, state, *batch)
            updates, moments = ADAM.update(grads, moments)
            params = optax.apply_updates(params, updates)
        else:
            result, state = work.forward(params, frozen, state, *batch)
        return jax.tree.leaves((params, state, moments)), result

    return [jnp.copy(array) for array in arrays], update


class Statevar:
    """The step as a user writes it, with a module, `sv.value_and_grad` and `sv.Optimizer`."""

    def __init__(self, work):
        model = sv.Module()
        model.params = [sv.TrainVar(jnp.copy(array)) for array in work.params]
        model.frozen = [sv.Parameter(array) for array in work.frozen]
        model.state = [sv.Variable(jnp.copy(array)) for array in work.state]
        optimizer = sv.Optimizer(model, ADAM) if work.params else None

        def forward(*batch):
            values = [
                [v.value for v in group] for group in (model.params, model.frozen, model.state)
            ]
            result, state = work.forward(*values, *batch)
            for variable, new in zip(model.state, state, strict=True):
                variable.value = new
            return result

        def train(*batch):
            loss, grads = sv.value_and_grad(forward, wrt=model)(*batch)
            optimizer.update(grads)
            return loss

        self.cells = cells = model.params + model.state
        self.step = functools.partial(sv.jit(train if work.params else forward), *work.batch)
        self.evaluate = sv.jit(lambda: total(cells))

    def read(self, i):
        return self.cells[i].value

    def write(self, i, array):
        self.cells[i].value = array


class PlainJax:
    donate = ()

    def __init__(self, work):
        self.arrays, update = by_hand(work)
        self.compiled = self.jit(update)
        self.others = work.frozen, *work.batch
        self.total, self.count = jax.jit(total), len(work.params) + len(work.state)

    def jit(self, update):
        return jax.jit(update, donate_argnums=self.donate)

    def step(self):
        self.arrays, result = self.compiled(self.arrays, *self.others)
        return result

    def evaluate(self):
        return self.total(self.arrays[: self.count])

    def read(self, i):
        return self.arrays[i]

    def write(self, i, array):
        self.arrays[i] = jnp.copy(array) if self.donate else array


class DonatingJax(PlainJax):
    donate = (0,)


class Equinox(PlainJax):
    def jit(self, update):
        import equinox

        return equinox.filter_jit(update)


class Cells:
    """A library whose variables have a `.value`, and whose `jit` finds them."""

    def __init__(self, work):
        (cell, jit), (arrays, update) = self.library(), by_hand(work)
        self.cells, frozen = [*map(cell, arrays)], [*map(cell, work.frozen)]

        def step(*batch):
            values = [[cell.value for cell in group] for group in (self.cells, frozen)]
            arrays, result = update(*values, *batch)
            for cell, new in zip(self.cells, arrays, strict=True):
                cell.value = new
            return result

        self.step = functools.partial(jit(step), *work.batch)

    def read(self, i):
        return self.cells[i].value


class Brainstate(Cells):
    @staticmethod
    def library():
        import brainstate

        return brainstate.State, brainstate.transform.jit


class BrainPy(Cells):
    @staticmethod
    def library():
        import brainpy.math

        return brainpy.math.Variable, brainpy.math.jit


class Nnx:
    def __init__(self, work):
        from flax import nnx

        arrays, update = by_hand(work)
        self.cells, frozen = (nnx.List(map(nnx.Variable, group)) for group in (arrays, work.frozen))

        def step(cells, frozen, *batch):
            arrays, result = update(
                *([cell[...] for cell in group] for group in (cells, frozen)), *batch
            )
            for cell, new in zip(cells, arrays, strict=True):
                cell[...] = new
            return result

        self.step = functools.partial(
            nnx.jit_partial(step, self.cells, frozen, graph=False), *work.batch
        )

    def read(self, i):
        return self.cells[i].get_value()


BASELINES = {"jax.jit": PlainJax, "jax.jit, donated": DonatingJax}
_PEERS = {
    "nnx.jit_partial": ("flax", Nnx),
    "Equinox": ("equinox", Equinox),
    "brainstate": ("brainstate", Brainstate),
    "BrainPy": ("brainpy", BrainPy),
}
PEERS = {name: cls for name, (package, cls) in _PEERS.items() if importlib.util.find_spec(package)}
ABSENT = [name for name in _PEERS if name not in PEERS]
