"""Every kind of variable, each beside the plain value that it stands for. Add a kind to `KINDS`.

Nearly all values are 3 x 3, so that mapping over a wrong axis gives wrong numbers and no error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import brainunit
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import unxt
from flax import nnx
from jax.experimental import sparse
from jax.experimental.layout import Format, Layout
from numpyro.distributions import biject_to, constraints, transforms

import statevar as sv

HIGH = np.array([[9.0, 20, 30], [10, 40, 50], [11, 60, 500]])
MESH = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Auto,))


def numbers(dtype=float):
    """They rise along each row, and lie below `HIGH`."""
    return jnp.array([[1, 2, 4], [2, 3, 6], [1, 4, 7]], float).astype(dtype)


class Model(sv.Module):
    """`variable` is the one under test."""

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    @property
    def variable(self):
        return self.v if hasattr(self, "v") else next(iter(sv.variables(self.layer).values()))

    def __call__(self, x):
        return x * score(self.variable.value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    data: Any
    count: Any


class RunningSum:
    """A bijector as users write them: it is right for one matrix, and knows of no stack."""

    def forward(self, raw):
        return jnp.cumsum(raw, axis=0)

    def inverse(self, value):
        return jnp.diff(value, axis=0, prepend=0)

    def forward_log_det_jacobian(self, raw):
        return jnp.zeros((), raw.dtype)

    def __eq__(self, other):
        return type(other) is RunningSum

    __hash__ = None
    __call__, inv = forward, inverse


def plain(value, **options):
    return Model(v=sv.TrainVar(value, **options))


def view(value):
    origin = sv.TrainVar(jnp.concatenate([value[:1], value]))
    return Model(origin=origin, v=sv.VariableView(origin, slice(1, None)))


def tied(value):
    variable = sv.TrainVar(value)
    return Model(v=variable, tie=Model(again=variable))


def frozen(value):
    model = plain(value)
    sv.freeze(model)
    return model


def stream(value):
    return Model(v=sv.RandomState(value))


def constrained(transform):
    return lambda value: plain(value, transform=transform)


def of_nnx(value):
    layer = nnx.Linear(3, 3, use_bias=False, param_dtype=value.dtype, rngs=nnx.Rngs(0))
    layer.kernel[...] = value
    return Model(layer=sv.from_nnx(layer))


def of_linen(value):
    layer = flax.linen.Dense(3, use_bias=False, kernel_init=jax.nn.initializers.zeros)
    return Model(layer=sv.from_linen(layer, {"params": {"kernel": value}}))


def sharded(value):
    return sv.shard(plain(value, axis_names=("rows", None)), MESH, {"rows": "rows"})


def offloaded(value):
    return sv.shard(sharded(value), MESH, memory_kind="pinned_host")


def by_columns(value):
    """It is stored column by column, and placed by a spec."""
    layout = Format(Layout((1, 0)), jax.NamedSharding(MESH, jax.P()))
    return sv.shard(plain(jax.device_put(value, layout)), MESH, specs={"v": jax.P()})


def abstract(value):
    return plain(jax.ShapeDtypeStruct(value.shape, value.dtype))


@dataclasses.dataclass
class Kind:
    #: Gives the plain value. It is called anew for 32 and 64 bits.
    value: Callable = numbers
    #: Makes a model whose variable has that value.
    model: Callable = plain
    #: NumPyro's own account of the variable's transform.
    bijector: Callable = transforms.IdentityTransform


ORDERED, CHOLESKY = transforms.OrderedTransform(), biject_to(constraints.lower_cholesky)

KINDS = {
    "plain": Kind(),
    "zeros": Kind(lambda: jnp.zeros((3, 3))),
    "batch axis": Kind(model=lambda value: plain(value, batch_axis=1)),
    "view": Kind(model=view),
    "stream": Kind(lambda: jax.random.key(0), stream),
    "streams": Kind(lambda: jax.random.split(jax.random.key(0), (3, 3)), stream),
    "tied": Kind(model=tied),
    "frozen": Kind(model=frozen),
    "integer": Kind(lambda: numbers(int), frozen),
    "int4": Kind(lambda: numbers(jnp.int4), frozen),
    "float8": Kind(lambda: numbers(jnp.float8_e4m3fn), frozen),
    "bfloat16": Kind(lambda: numbers(jnp.bfloat16)),
    "scalar bounds": Kind(model=constrained(sv.positive()), bijector=transforms.SoftplusTransform),
    "bounds by element": Kind(
        model=constrained(sv.interval(0, HIGH)),
        bijector=lambda: biject_to(constraints.interval(0, HIGH)),
    ),
    "ordered": Kind(model=constrained(ORDERED), bijector=lambda: ORDERED),
    "cholesky": Kind(lambda: jnp.tril(numbers()), constrained(CHOLESKY), lambda: CHOLESKY),
    "own bijector": Kind(model=constrained(RunningSum()), bijector=RunningSum),
    "dict": Kind(lambda: {"z": numbers(), "a": numbers().T, "count": numbers(int)}),
    "record": Kind(lambda: Record(numbers(), numbers(int))),
    "brainunit": Kind(lambda: numbers() * brainunit.mV),
    "unxt": Kind(lambda: unxt.Quantity(numbers(), "m")),
    "sparse": Kind(lambda: sparse.BCOO.fromdense(jnp.diag(numbers()[0]))),
    "nnx": Kind(model=of_nnx),
    "linen": Kind(model=of_linen),
    "sharded": Kind(model=sharded),
    "offloaded": Kind(model=offloaded),
    "by columns": Kind(model=by_columns),
    "abstract": Kind(model=abstract),
}


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def is_key(array):
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_numbers(array):
    return (jax.random.key_data(array)[..., 0] % 7 if is_key(array) else array).astype(float)


def score(value):
    """A number that depends on every element, and on where it stands."""
    total = 0.0
    for leaf in map(as_numbers, jax.tree.leaves(value)):
        total += jnp.square(0.125 * leaf + np.arange(leaf.size).reshape(leaf.shape) / 8).sum()
    return total


def advanced(value):
    """Another value of the same kind. It goes element by element, so it suits a slice too."""

    def advance(leaf):
        if is_key(leaf):
            return jax.random.wrap_key_data(jax.random.key_data(leaf) + 1)
        if is_float(leaf) or leaf is value:
            return (leaf.astype(float) * 0.5).astype(leaf.dtype)
        return leaf  # the indices of a sparse matrix, say

    return jax.tree.map(advance, value)
