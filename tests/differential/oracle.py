"""What a program means: Python loops and branches over a dict of arrays, with no statevar."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tests.differential.programs import (
    DERIVATIVES,
    INSIDE,
    KINDS,
    LANES,
    ROLLING_BACK,
    STEPS,
    TWO_BODIES,
    VIEWS,
)

ONCE = ("jit", "jit_of_dict", "remat", "plain_jit", "plain_cond", "plain_checkpoint")
#: The outermost vmap maps these. The bounds of "level" differ from lane to lane.
MAPPED = ("hidden", "level")


@dataclasses.dataclass
class Config:
    training: bool = True
    gain: float = 0.5
    layers: int = 1
    failing: bool = False
    setting: float = 0.0


def first_state():
    ramp = np.arange(4, dtype=np.float32)
    arrays = {"a": ramp / 4, "b": 1 - ramp / 3, "c": ramp / -5, "layer0": ramp / 7}
    arrays |= {name: ramp / 2 - i / 4 for i, name in enumerate(KINDS + INSIDE)}
    arrays |= dict.fromkeys(MAPPED, np.ones((LANES, 4), np.float32)) | {"n": np.int32(0)}
    return {name: jnp.asarray(x) for name, x in arrays.items()} | {"rng": jax.random.key(0)}


def locate(place):
    name, index = VIEWS.get(place, ("a" if place == "tie" else place, slice(None)))
    return name, np.arange(4)[index]


def get(state, place):
    name, index = locate(place)
    return state[name][index]


def put(state, place, value):
    name, index = locate(place)
    return state | {name: state[name].at[index].set(value)}


def traced(body, config):
    """Every statement that tracing reaches and whose effects are not thrown away."""
    for kind, *parts in body:
        yield kind
        skipped = kind in ("attempt", *ROLLING_BACK) or (
            kind == "if_training" and not config.training
        )
        if isinstance(parts[0], list) and not skipped:
            for part in parts:
                yield from traced(part, config)


def refusals(body, config, hidden_size, vmaps=0, by_lane=False, guarded=False, split=False):
    """The errors that a call must raise: "fail", "lane" (a per-lane write) or "size".

    `guarded` says that a stack, which takes any write, lies between here and the innermost vmap.
    `split` says that the devices of a shard_map have their own `x`, with no such stack between.
    """
    found = set()
    for kind, *parts in body:
        if kind == "fail" and config.failing:
            found.add("fail")
        always = kind == "write" or (kind == "hidden" and vmaps > 1)
        if vmaps and not guarded and (always or (by_lane and kind in ("bump", "count"))):
            found.add("lane")
        if split and kind == "write":
            found.add("lane")
        if kind == "vmap" and not vmaps and hidden_size != LANES:
            found.add("size")
        if isinstance(parts[0], list) and (kind != "if_training" or config.training):
            inner = {"vmaps": vmaps, "by_lane": by_lane, "guarded": guarded}
            if kind == "vmap":
                inner = {"vmaps": vmaps + 1, "by_lane": by_lane, "guarded": False}
            inner["by_lane"] |= kind == "lane_cond" and vmaps > 0
            inner["guarded"] |= kind in ROLLING_BACK
            inner["split"] = kind == "shard_map" or (split and kind not in ROLLING_BACK)
            for part in parts:
                deeper = refusals(part, config, hidden_size, **inner)
                found |= set() if kind == "attempt" else deeper
    return found


def run(body, state, x, config, lane=0):
    for statement in body:
        state, x = _step(statement, state, x, config, lane)
    return state, x


def _step(statement, state, x, config, lane):
    kind, first, *_ = statement
    if not isinstance(first, list):
        return _simple(kind, first, state, x, config)
    if kind in ONCE or (kind == "if_training" and config.training):
        return run(first, state, x, config, lane)
    if kind in ("attempt", "if_training"):
        return state, x
    if kind in ROLLING_BACK:
        return state, run(first, state, x, config, lane)[1]
    if kind in TWO_BODIES:
        taken = lane % 2 if kind == "lane_cond" else int(state["n"]) % 2
        return run(statement[1 + taken], state, x, config, lane)
    if kind in DERIVATIVES:
        return _derivative(first, state, x, config, lane)
    if kind == "vmap":
        return _lanes(first, state, x, config)
    if kind == "shard_map":
        return _devices(first, state, x, config, lane)
    if kind == "for_loop":
        ys = []
        for i in range(STEPS):
            state, y = run(first, state, x + i, config, lane)
            ys.append(y)
        return state, sum(ys) / STEPS
    for _ in range(STEPS):
        state, x = run(first, state, x, config, lane)
    return state, x


def _simple(kind, place, state, x, config):
    if kind == "read":
        return state, jnp.tanh(x + jnp.resize(get(state, place), 4))
    if kind in ("write", "bump"):
        old = get(state, place)
        return put(state, place, 0.5 * old + (jnp.sin(x[: len(old)]) if kind == "write" else 1)), x
    if kind == "draw":
        kept, fresh = jax.random.split(state["rng"])
        return state | {"rng": kept}, x + jax.random.uniform(fresh, (4,))
    if kind == "count":
        return state | {"n": state["n"] + 1}, x
    if kind == "hidden":
        hidden = 0.5 * state["hidden"] + jnp.cos(x)
        level = 0.5 * state["level"] + jnp.sin(x)
        x += hidden.reshape(-1, 4).mean(0) + level.reshape(-1, 4).mean(0)
        return state | {"hidden": hidden, "level": level}, x
    if kind == "setting":
        return state, x + config.setting
    if kind == "layers":
        for i in range(config.layers):
            x = jnp.sin(x + state[f"layer{i}"])
    return state, x * config.gain if kind == "gain" else x


def _derivative(body, state, x, config, lane):
    """Moves `x` by the derivative of the output's sum along all ones in `x` and in `a`."""

    def total(a, x):
        new, y = run(body, state | {"a": a}, x, config, lane)
        return y.sum(), (new, y)

    _, slope, (new, y) = jax.jvp(total, (state["a"], x), (jnp.ones(4),) * 2, has_aux=True)
    return new, y + 0.1 * jnp.tanh(slope)


def _lanes(body, state, x, config):
    is_outermost = state["hidden"].ndim == 2
    kept, fresh = jax.random.split(state["rng"])
    ends, ys = [], []
    for lane in range(LANES):
        start = state | {"rng": jax.random.fold_in(fresh, lane)}
        start |= {name: state[name][lane] for name in MAPPED if is_outermost}
        end, y = run(body, start, x + lane, config, lane)
        ends.append(end)
        ys.append(y)
    new = ends[0] | {"rng": kept if "draw" in traced(body, config) else state["rng"]}
    new |= {name: jnp.stack([end[name] for end in ends]) for name in MAPPED if is_outermost}
    return new, sum(ys) / LANES


def _devices(body, state, x, config, lane):
    kept, fresh = jax.random.split(state["rng"])
    starts = [state | {"rng": jax.random.fold_in(fresh, device)} for device in range(LANES)]
    ends, ys = zip(
        *[run(body, start, x + i, config, lane) for i, start in enumerate(starts)], strict=True
    )
    return ends[0] | {"rng": kept if "draw" in traced(body, config) else state["rng"]}, sum(
        ys
    ) / LANES
