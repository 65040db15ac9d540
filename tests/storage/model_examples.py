"""Models for the tests of model files. The files in model_files_v1 name these classes."""

import collections
import dataclasses
import enum
import functools
import pathlib
import struct

import jax
import jax.numpy as jnp
import numpy as np
import optax

import statevar as sv
from statevar._util.attributes import attributes


class Box(sv.Module):
    def __init__(self, **contents):
        for name, value in contents.items():
            setattr(self, name, value)


class Tagged(sv.Variable):
    __slots__ = ("tag",)


class Phase(enum.Enum):
    TRAIN = "t"
    TEST = "e"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int
    rate: float = 0.5


class Plain:
    def __init__(self, **contents):
        vars(self).update(contents)


def double(x, factor=2):
    return factor * x


ALLOW = [Phase, Access, Point, Config, Plain, double]


class Assembly(sv.Module):
    def __init__(self, parent):
        self.parent, self.members = parent, {}

    def add(self, name, member):
        self.members[name] = member
        return member

    def update(self, dt):
        for member in self.members.values():  # so the order of the dict decides the result
            member.update(dt)


class Input(sv.Module):
    def __init__(self, size, rate):
        self.rate, self.rng, self.spikes = rate, sv.RandomState(3), sv.Variable((size,))

    def update(self, dt):
        self.spikes = self.rng.bernoulli(self.rate * dt, self.spikes.shape).astype(jnp.float32)


class Neurons(sv.Module):
    def __init__(self, parent, size):
        self.parent, self.tau, self.reset = parent, 20.0, 0.0
        self.threshold = np.linspace(0.3, 0.6, size, dtype=np.float32)
        self.v, self.current, self.spikes = (sv.Variable((size,)) for _ in range(3))

    def update(self, dt):
        v = self.v * jnp.exp(-dt / self.tau) + self.current
        self.spikes = (v > self.threshold).astype(jnp.float32)
        self.v = jnp.where(v > self.threshold, self.reset, v)
        self.current[...] = 0


class Connection(sv.Module):
    def __init__(self, source, target, rng):
        self.source, self.target = source, target
        shape = (*source.spikes.shape, *target.spikes.shape)
        self.w, self.mask = sv.TrainVar(rng.uniform(0, 0.1, shape)), rng.random(shape) < 0.7

    def update(self, dt):
        self.target.current += self.source.spikes @ (self.w * self.mask)


class Monitor(sv.Module):
    def __init__(self, variable, index):
        self.view = sv.VariableView(variable, index)
        self.total = sv.Variable(self.view.shape)

    def update(self, dt):
        self.total += self.view * dt


class Hebbian(sv.Module):
    def __init__(self, connections):
        self.connections, self.rate = connections, sv.Parameter(0.01)

    def update(self, dt):
        for c in self.connections:
            c.w += self.rate * dt * jnp.outer(c.source.spikes, c.target.spikes)


class Network(Assembly):
    def __init__(self):
        super().__init__(None)
        rng = np.random.default_rng(0)
        self.dt, self.time = 0.5, sv.Variable(0.0)
        retina, cortex = self.add("retina", Input(10, 0.6)), self.add("cortex", Assembly(self))
        layer = cortex.add("layer4", Assembly(cortex))
        first, second = layer.add("z", Neurons(layer, 8)), cortex.add("a", Neurons(cortex, 4))
        projection = self.add("projection", Assembly(self))
        feed = projection.add("feed", Connection(retina, first, rng))
        projection.add("next", Connection(first, second, rng))
        self.add("voltage", Monitor(first.v, slice(1, 6, 2)))
        self.add("spikes", Monitor(second.spikes, [3, 0]))
        self.add("learner", Hebbian((feed,)))
        self.run = sv.jit(self.steps, static_argnums=0)

    def steps(self, count):
        def step(_):
            self.update(self.dt)
            self.time += self.dt
            return self.members["voltage"].view.value

        return sv.for_loop(step, jnp.arange(count))


class Softplus:
    def __init__(self, lower):
        self.lower = lower

    def forward(self, x):
        return jax.nn.softplus(x) + self.lower


@dataclasses.dataclass
class Gamma:
    shape: float
    rate: float

    def log_density(self, x):
        return jnp.sum((self.shape - 1) * jnp.log(x) - self.rate * x)


class Constrained(sv.TrainVar):
    def __init__(self, value, transform, prior=None):
        super().__init__(value)
        self.transform, self.prior = transform, prior


class GaussianProcess(sv.Module):
    def __init__(self):
        self.x = np.linspace(0, 1, 70)
        self.y = jnp.sin(6 * self.x)
        positive = Softplus(1e-3)
        priors = [Gamma(2.0, 3.0), Gamma(1.5, 1.0), None]
        self.params = sv.var_list(Constrained(0.1, positive, prior) for prior in priors)
        self.optimizer = sv.Optimizer(self.params, optax.adam, learning_rate=0.05)

    def loss(self):
        length, variance, noise = values = [p.transform.forward(p.value) for p in self.params]
        k = variance * jnp.exp(-((self.x[:, None] - self.x) ** 2) / length) + noise * jnp.eye(70)
        pairs = zip(self.params, values, strict=True)
        prior = sum(p.prior.log_density(value) for p, value in pairs if p.prior)
        return jnp.linalg.slogdet(k)[1] + self.y @ (k @ self.y) / 70 - prior

    @sv.jit
    def fit(self):
        self.optimizer.update(sv.grad(self.loss, wrt=self.params)())


def everything():
    """One of each kind of node."""
    v = sv.TrainVar(np.arange(6.0).reshape(2, 3), batch_axis=0, axis_names=["features"])
    tagged, shared = Tagged(np.int8([1, -2]), ready_to_trace=False), [1, 2.0, "three"]
    tagged.tag, tagged.note = Phase.TEST, "kept"
    model = Box(
        numbers=[None, True, 7, -(10**30), 1.0, 1e-5, float("nan"), -float("inf"), 1 - 2j],
        texts=["", "1e-3", "no", "null", "a: b # c", "é😀\r\n", "\ud800", b"\0\xff", bytearray(2)],
        mixed=[(), (1, 2.0), {3, 1}, frozenset("ab"), range(1, 9, 2), slice(None, 3), ...],
        dicts=[{"b": 1, "a": 2.0, "$id": 3}, {1: "int", "1": "str", (2, None): v, Config(1): 0}],
        others=[
            collections.OrderedDict(z=1, a=2),
            collections.defaultdict(list, k=[1]),
            collections.deque([1, 2], maxlen=3),
        ],
        paths=[pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/d"), pathlib.PurePosixPath("/")],
        records=[Point(1, 2.0), Config(8), Phase.TRAIN, Access.READ | Access.WRITE, Plain(a=v)],
        types=[np.dtype("float64"), jnp.dtype(jnp.bfloat16), jnp.float32, np.int16, int, Box],
        arrays=[np.float32(0.1), np.arange(70), np.array(["ab"]), jnp.ones((0, 2)), jnp.array(2.0)],
        key=jax.random.key(5),
        functions=[jax.nn.relu, jnp.tanh, double, functools.partial(double, factor=3)],
        init=jax.nn.initializers.lecun_normal(),
        v=v,
        tagged=tagged,
        rng=sv.RandomState(1),
        view=sv.VariableView(v, (slice(None), [2, 0])),
        members=[sv.var_list([v]), sv.var_dict({0: v}), sv.VariableStack(a=v)],
        shared=(shared, shared),
    )
    model.child = Box(parent=model, method=model.train, compiled=sv.jit(double, static_argnums=1))
    model.optimizer = sv.Optimizer(v, optax.sgd, learning_rate=0.1, momentum=0.9)
    return model


def assert_same(a, b, pairs=None, path="model"):
    """Equal in type, order, bits and sharing. Written apart from the encoder's own walk."""
    pairs = {} if pairs is None else pairs
    assert type(a) is type(b), path
    if a is b and callable(a) and not isinstance(a, sv.Module):  # stored by name
        return
    if isinstance(a, sv.Module | sv.Variable | Plain | list | dict | set | np.ndarray):
        assert a is not b, path
        if ("a", id(a)) in pairs or ("b", id(b)) in pairs:
            assert pairs.get(("a", id(a))) is b, path
            return
        pairs["a", id(a)], pairs["b", id(b)] = b, a
    left, right = _contents(a), _contents(b)
    if left is None:
        assert a == b, path
        return
    assert len(left) == len(right), path
    for i, (x, y) in enumerate(zip(left, right, strict=True)):
        assert_same(x, y, pairs, f"{path}/{i}")


def _contents(x):
    if isinstance(x, sv.Optimizer):
        return [x.target, x.factory, x.settings, x.state, x.step]
    if isinstance(x, sv.VariableView):
        return [x.origin, x.index]
    if isinstance(x, sv.Variable):
        return [x.value, x.batch_axis, x.axis_names, x.ready_to_trace, *attributes(x).items()]
    if isinstance(x, sv.Module | Plain | Softplus):
        return list(attributes(x).items())
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(x) if is_key else x)
        return [x.shape, x.dtype, data.tobytes(), getattr(x, "weak_type", None)]
    if isinstance(x, float | complex):
        return [struct.pack("dd", x.real, x.imag)]
    if isinstance(x, dict):
        return [getattr(x, "default_factory", None), *x.items()]
    if isinstance(x, list | tuple | collections.deque):
        return [getattr(x, "maxlen", None), *x] if type(x) is collections.deque else list(x)
    if isinstance(x, set | frozenset):
        return sorted(x, key=repr)
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if hasattr(x, "__func__"):
        return [x.__func__, x.__self__]
    if hasattr(x, "recipe"):
        return list(x.recipe)
    if getattr(x, "__closure__", None):
        filled = (cell for cell in x.__closure__ if not repr(cell).endswith("empty>"))
        return [x.__code__, *(cell.cell_contents for cell in filled)]
    return None
