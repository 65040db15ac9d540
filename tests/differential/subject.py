"""The same programs, written with statevar."""

import contextlib

import brainunit
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import sparse

import statevar as sv
from tests.differential.programs import INSIDE, KINDS, LANES, STEPS, VIEWS
from tests.table.kinds import RunningSum

MESH = jax.make_mesh((LANES,), ("device",), (jax.sharding.AxisType.Auto,))


class Planned(Exception):
    pass


class Item:
    """One array of a structured variable, read and assigned as the other places are."""

    def __init__(self, read, assign):
        self._read, self._assign = read, assign

    @property
    def value(self):
        return self._read()

    @value.setter
    def value(self, value):
        self._assign(value)

    def __setitem__(self, index, item):
        self.value = self.value.at[index].set(item)

    def __rmul__(self, factor):
        return factor * self.value

    def __len__(self):
        return 4


class Model(sv.Module):
    def __init__(self, state):
        self.a, self.b, self.c = (sv.TrainVar(state[name]) for name in "abc")
        self.tie = self.a
        self.rate = sv.TrainVar(state["rate"], transform=sv.positive(lower=-3.0))
        self.pair = sv.TrainVar({"item": state["item"], "count": np.int32(0)})
        high = 3.0 + np.arange(4)
        self.bounded = sv.TrainVar(state["bounded"], transform=sv.interval(-high, high))
        self.summed = sv.TrainVar(state["summed"], transform=RunningSum())
        self.frozen = sv.TrainVar(state["frozen"])
        self.frozen.trainable = False
        self.norm = sv.from_nnx(nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
        self.norm.scale = state["flax"]
        self.voltage = sv.Variable(state["volts"] * brainunit.mV)
        self.matrix = sv.Variable(
            sparse.BCOO((state["entries"], np.arange(4)[:, None]), shape=(9,))
        )
        highs = 3.0 + np.arange(LANES)[:, None]
        self.level = sv.Variable(state["level"], batch_axis=0, transform=sv.interval(-3, highs))
        self.views = {
            name: sv.VariableView(getattr(self, origin), index)
            for name, (origin, index) in VIEWS.items()
        }
        self.layers = [sv.Variable(state["layer0"])]
        self.hidden = sv.Variable(state["hidden"], batch_axis=0)
        self.n, self.rng = sv.Variable(state["n"]), sv.RandomState(state["rng"])
        self.gain, self.failing = 0.5, False

    def at(self, place):
        if place == "item":
            return Item(lambda: self.pair["item"], lambda x: self.pair.__setitem__("item", x))
        if place == "volts":
            millivolts = brainunit.mV
            return Item(
                lambda: self.voltage / millivolts, lambda x: self.voltage.update(x * millivolts)
            )
        if place == "entries":
            return Item(lambda: self.matrix.data, lambda x: setattr(self.matrix, "data", x))
        if place == "flax":
            return self.norm.scale
        return self.views[place] if place in VIEWS else getattr(self, place)

    def state(self):
        named = {
            name: getattr(self, name) for name in ("a", "b", "c", "hidden", "level", "n", "rng")
        }
        named |= {name: self.at(name) for name in KINDS + INSIDE}
        named |= {f"layer{i}": layer for i, layer in enumerate(self.layers)}
        return {name: variable.value for name, variable in named.items()}


def build(body, m, setting):
    """`f(x, lane)`. The functions are made once, so that later calls meet the caches."""
    steps = [_statement(statement, m, setting) for statement in body]

    def run(x, lane):
        for step in steps:
            x = step(x, lane)
        return x

    return run


def _simple(kind, place, m, x):
    if kind == "read":
        return jnp.tanh(x + jnp.resize(m.at(place).value, 4))
    if kind in ("write", "bump"):
        v = m.at(place)
        v.value = 0.5 * v + (jnp.sin(x[: len(v)]) if kind == "write" else 1)
    elif kind == "draw":
        return x + m.rng.uniform((4,))
    elif kind == "count":
        m.n += 1
    elif kind == "hidden":
        m.hidden = 0.5 * m.hidden + jnp.cos(x)
        m.level = 0.5 * m.level + jnp.sin(x)
        return x + m.hidden.reshape(-1, 4).mean(0) + m.level.reshape(-1, 4).mean(0)
    elif kind == "layers":
        for layer in m.layers:
            x = jnp.sin(jnp.add(x, layer))
    elif kind == "gain":
        return x * m.gain
    elif m.failing:
        raise Planned
    return x


def _in_dict(x, lane):
    """Sorting the keys would swap two values of one type, so it would raise no error."""
    return {"values": x, "negated": -x, "which lane": lane}


def _statement(statement, m, setting):
    kind, first, *rest = statement
    if kind == "setting":
        return lambda x, lane: x + setting()
    if not isinstance(first, list):
        return lambda x, lane: _simple(kind, first, m, x)
    f, *others = (build(body, m, setting) for body in (first, *rest))

    def carried(c, _=None):
        return (f(*c), c[1]), None

    def counted(i, c):
        return carried(c)[0]

    def going(c):
        return c[0] < STEPS

    def advanced(c):
        return c[0] + 1, counted(*c)

    def paired(pair):
        return f(*pair)

    def on_dict(given, _=None):
        x, _negated, lane = given.values()
        return _in_dict(f(x, lane), lane), None

    def first_of(result):
        return next(iter(result[0].values()))

    jit_of_dict = sv.jit(on_dict)

    @sv.shard_map(mesh=MESH, in_specs=(jax.P("device"), jax.P()), out_specs=jax.P())
    def on_devices(rows, lane):
        return jax.lax.pmean(f(rows[0], lane), "device")

    def total(x, lane):
        y = f(x, lane)
        return y.sum(), y

    def raising(x, lane):
        f(x, lane)
        raise Planned

    def attempt(x, lane):
        with contextlib.suppress(Planned, sv.StateError):
            sv.jit(raising)(x, lane)
        return x

    def stack(x, lane):
        with sv.VariableStack():
            return f(x, lane)

    def temporarily(x, lane):
        with sv.temporarily(m):
            return f(x, lane)

    def lanes(x, lane):
        mapped = [m.hidden, m.level] if m.hidden.ndim == 2 else None
        return sv.vmap(lambda i: f(x + i, i), mapped=mapped)(jnp.arange(LANES)).mean(0)

    def by_gradient(x, lane):
        (of_a, of_x), y = getattr(sv, kind)(total, 0, has_aux=True, wrt=m.a)(x, lane)
        return y + 0.1 * jnp.tanh(of_a.sum() + of_x.sum())

    def by_vjp(x, lane):
        y, pull = sv.vjp(lambda a, x: f(x, lane), m.tie, x)
        return y + 0.1 * jnp.tanh(sum(pull(jnp.ones(4))).sum())

    def by_jvp(x, lane):
        y, slope = sv.jvp(lambda a, x: f(x, lane), (m.a, x), (jnp.ones(4), jnp.ones(4)))
        return y + 0.1 * jnp.tanh(slope.sum())

    return {
        "jit": sv.jit(f),
        "remat": sv.remat(f),
        "jit_of_dict": lambda x, lane: first_of(jit_of_dict(_in_dict(x, lane))),
        "scan_of_dict": lambda x, lane: first_of(sv.scan(on_dict, _in_dict(x, lane), length=STEPS)),
        "shard_map": lambda x, lane: on_devices(x + jnp.arange(LANES)[:, None], lane),
        "vmap": lanes,
        "scan": lambda *c: sv.scan(carried, c, length=STEPS)[0][0],
        "scan_remat": lambda *c: sv.scan(carried, c, length=STEPS, remat=True)[0][0],
        "for_loop": lambda x, lane: sv.for_loop(
            paired, (x + jnp.arange(STEPS)[:, None], jnp.full(STEPS, lane))
        ).mean(0),
        "fori_loop": lambda *c: sv.fori_loop(0, STEPS, counted, c)[0],
        "while_loop": lambda *c: sv.while_loop(going, advanced, (0, c))[1][0],
        "cond": lambda *c: sv.cond(m.n % 2 == 0, f, *others, *c),
        "switch": lambda *c: sv.switch(m.n % 2, [f, *others], *c),
        "lane_cond": lambda x, lane: sv.cond(lane % 2 == 0, f, *others, x, lane),
        "grad": by_gradient,
        "jacfwd": by_gradient,
        "vjp": by_vjp,
        "jvp": by_jvp,
        "plain_jit": jax.jit(f),
        "plain_scan": lambda *c: jax.lax.scan(carried, c, length=STEPS)[0][0],
        "plain_cond": lambda *c: jax.lax.cond(m.n >= 0, f, f, *c),
        "plain_checkpoint": jax.checkpoint(f),
        "twice": lambda x, lane: f(f(x, lane), lane),
        "attempt": attempt,
        "if_training": lambda x, lane: f(x, lane) if m.training else x,
        "stack": stack,
        "temporarily": temporarily,
    }[kind]
