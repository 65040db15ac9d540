"""The same stateful step in each library.

A contender is made from a list of arrays and a pure `update(arrays) -> arrays`. It has `step()`,
`read(i)`, `write(i, array)`, and `evaluate()`, which sums all the state and changes none.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp

import statevar as sv


def total(arrays):
    return sum(array.sum() for array in arrays)


class Contender:
    def values(self):
        return [self.read(i) for i in range(self.count)]

    def wait(self):
        # All outputs of a step become ready together.
        self.read(0).block_until_ready()


class PlainJax(Contender):
    donate = ()

    def __init__(self, arrays, update):
        self.arrays, self.count = [jnp.copy(array) for array in arrays], len(arrays)
        self.compiled = jax.jit(lambda arrays: update(arrays), donate_argnums=self.donate)
        self.total = jax.jit(total)

    def step(self):
        self.arrays = self.compiled(self.arrays)

    def evaluate(self):
        return self.total(self.arrays)

    def read(self, i):
        return self.arrays[i]

    def write(self, i, array):
        self.arrays[i] = jnp.copy(array) if self.donate else array


class DonatingJax(PlainJax):
    donate = (0,)


class Cells(Contender):
    """A library whose variables have a `.value`, and whose `jit` finds them."""

    def __init__(self, arrays, update):
        cell, jit = self.library()
        self.cells = cells = [cell(jnp.copy(array)) for array in arrays]
        self.count = len(arrays)

        def step():
            for cell, new in zip(cells, update([cell.value for cell in cells]), strict=True):
                cell.value = new

        self.step = jit(step)
        self.evaluate = jit(lambda: total([cell.value for cell in cells]))

    def read(self, i):
        return self.cells[i].value

    def write(self, i, array):
        self.cells[i].value = array


class Statevar(Cells):
    @staticmethod
    def library():
        return sv.Variable, sv.jit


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


class Nnx(Contender):
    def __init__(self, arrays, update):
        from flax import nnx

        self.cells = nnx.List([nnx.Variable(jnp.copy(array)) for array in arrays])
        self.count = len(arrays)

        def step(cells):
            for cell, new in zip(cells, update([cell[...] for cell in cells]), strict=True):
                cell[...] = new

        self.step = self.compile(nnx, step)

    def compile(self, nnx, step):
        return functools.partial(nnx.jit(step), self.cells)

    def read(self, i):
        return self.cells[i].get_value()


class NnxPartial(Nnx):
    def compile(self, nnx, step):
        return nnx.jit_partial(step, self.cells, graph=False)


class Equinox(PlainJax):
    def __init__(self, arrays, update):
        import equinox

        super().__init__(arrays, update)
        self.compiled = equinox.filter_jit(lambda arrays: update(arrays))


BASELINES = {"jax.jit": PlainJax, "jax.jit, donated": DonatingJax}
_PEERS = {
    "nnx.jit": ("flax", Nnx),
    "nnx.jit_partial": ("flax", NnxPartial),
    "Equinox": ("equinox", Equinox),
    "brainstate": ("brainstate", Brainstate),
    "BrainPy": ("brainpy", BrainPy),
}
PEERS = {name: cls for name, (package, cls) in _PEERS.items() if importlib.util.find_spec(package)}
ABSENT = [name for name in _PEERS if name not in PEERS]
