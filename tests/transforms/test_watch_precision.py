"""The watcher costs a correct program nothing: no trace, warning, error or side effect."""

import array
import collections
import contextlib
import gc
import logging
import queue
import sys
import threading
import tracemalloc
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tqdm
import wrapt
from flax import nnx
from numpy.testing import assert_allclose
from omegaconf import OmegaConf

import statevar as sv
from tests.transforms.scripts import counted, lines, script

pytestmark = pytest.mark.usefixtures("watcher_never_fails")

D = "d = {'k': 1.0, 'step': 0} | "
HELPER = D + "def g(x, c): return x * c['k'] | "

#: The setup, a statement in the function, and a change to something that it did not read.
UNREAD = {
    "dict to a helper": (HELPER, "x = g(x, d)", "d['step'] += 1"),
    "dict by keyword": (HELPER, "x = g(x, c=d)", "d['step'] += 1"),
    "dict through grad": (HELPER, "x = sv.grad(g)(x, d)", "d['step'] += 1"),
    "dict through jax.grad": (HELPER, "x = jax.grad(g)(x, d)", "d['step'] += 1"),
    "dict in a partial": (HELPER + "p = functools.partial(g, c=d)", "x = p(x)", "d['step'] += 1"),
    "dict in a new partial": (HELPER, "x = functools.partial(g, c=d)(x)", "d['step'] += 1"),
    "dict through a decorator": (
        HELPER + "h = lambda *a, **k: g(*a, **k)",
        "x = h(x, d)",
        "d['step'] += 1",
    ),
    "dict to minimize": (
        D + "w = sv.TrainVar(1.0); o = sv.Optimizer(w, optax.sgd(0.0)) | g = lambda c: w * c['k']",
        "o.minimize(g, d)",
        "d['step'] += 1",
    ),
    "dict to a module": (D + "Net.__call__ = lambda s, c: c['k']", "x *= m(d)", "d['step'] += 1"),
    "dict on a module": (D + "m.d = d; g = lambda c: c['k']", "x *= g(m.d)", "d['step'] += 1"),
    "dict on a new object": (
        D + "class B: |  def __init__(s, c): s.c = c |  def g(s): return s.c['k']",
        "b = B(d); x *= b.g()",
        "d['step'] += 1",
    ),
    "dict returned": (D + "g = lambda: d", "x *= g()['k']", "d['step'] += 1"),
    "dict as a default": (D + "g = lambda c=d: c['k']", "x *= g()", "d['step'] += 1"),
    "dict or another": (D, "c = d or {}; x *= c['k']", "d['step'] += 1"),
    "dicts in a list": (D + "l = [d]", "for c in l: x *= c['k']", "d['step'] += 1"),
    "key by a name": (D + "name = 'k'", "x *= d[name]", "d['step'] += 1"),
    "key by an argument": (D + "g = lambda n: d[n]", "x *= g('k')", "d['step'] += 1"),
    "key in an f-string": ("d, i = {'k0': 1.0}, 0", "x *= d[f'k{i}']", "d[len(d)] = 0"),
    "key converted": ("d = {'1.0': 1.0}", "x *= d[str(k).lower()]", "d[len(d)] = 0"),
    "key worked out": ("l, i = [1.0], 1", "x *= l[i - 1]", "l.append(0)"),
    "get": (D, "x *= d.get('k', 2) * d.get('other', 1.0)", "d['step'] += 1"),
    "in": (D, "x *= 'step' in d", "d['step'] += 1"),
    "length in a helper": ("l = [0]; g = lambda c: len(c)", "x *= g(l)", "l[0] += 1"),
    "is None": ("", "x *= k is not None", "k += 1"),
    "truth of a number": ("", "x *= 1 if k else 2", "k += 1"),
    "truth of a list": ("l = [0]", "x *= 1 if l else 2", "l.append(0)"),
    "isinstance": (D, "x *= isinstance(d, dict)", "d['step'] += 1"),
    "list for a callback": (
        "l = []",
        "if l is not None: jax.debug.callback(lambda y: l.append(y), x)",
        "jax.effects_barrier()",
    ),
    "method as a callback": ("l = []", "jax.debug.callback(l.append, x)", "jax.effects_barrier()"),
    "log line": ("import logging", "logging.debug('at %d', k)", "k += 1"),
    "log line, formatted": (
        "import logging; log = logging.getLogger('a')",
        "log.debug(f'at {k:.1f} of {cfg}' + str(cfg.epoch))",
        "k += 1; cfg.epoch += 1",
    ),
    "log line on a module": ("import logging; m.n = 0", "logging.debug('%d', m.n)", "m.n += 1"),
    "name of a class": ("", "str(cfg), type(cfg).__name__, Net.__qualname__", "k += 1"),
    "print": ("", "print('tracing at', k)", "k += 1"),
    "flag on a class": ("Plain.on = 0", "Plain.on = 1; x *= Plain.on", "Plain.on += 1"),
    "flag in a dict": (D, "d['step'] = 1; x *= d['step']", "d['step'] += 1"),
    "flag in a global": ("g = lambda: k", "global k; k = 1.0; x *= g()", "k += 1"),
    "flag in a closure": (
        "def make(n=0): |  def put(v): nonlocal n; n = v |  return put, lambda: n | "
        "put, get = make()",
        "put(1); x *= get()",
        "put(len(traces) + 7)",
    ),
    "cursor": (
        "cfg.l = [1.0] | def take(): cfg.epoch += 1; return cfg.l[cfg.epoch - 1]",
        "cfg.epoch = 0; x *= take()",
        "cfg.epoch += 1",
    ),
    "timer": (
        "import time | class T: |  total = 0.0 |  def __enter__(s): s.t = time.time() | "
        " def __exit__(s, *_): s.total += time.time() - s.t | t = T()",
        "with t: x *= 1",
        "with t: pass",
    ),
    "times in a list": (
        "import time; times = collections.defaultdict(list)",
        "times['f'].append(time.time())",
        "times['f'].append(0); times[len(times)] = []",
    ),
    "memo": (
        "memo = {} | def g(s): |  if s not in memo: memo[s] = np.ones(s) |  return memo[s]",
        "x *= g(x.shape)",
        "g((len(memo),))",
    ),
    "memo by setdefault": ("memo = {}", "x *= memo.setdefault(0, 1.0)", "memo[len(memo)] = 0"),
    "cached getter": (D + "g = functools.cache(lambda: d)", "x *= g()['k']", "d['step'] += 1"),
    "data set": (
        "class S: |  rows = {0: np.ones(1)} |  def __getitem__(s, i): return s.rows[i] | s = S()",
        "x *= s[0].shape[0]",
        "S.rows[len(S.rows)] = np.ones(2); S.rows[0] += 1",
    ),
    "OmegaConf to a helper": (
        "from omegaconf import OmegaConf as O; c = O.create({'a': {'k': 1.0, 'l': [1.0]}, 'n': 0})"
        " | g = lambda c: c.a.k * c['a'].get('k') * sum(c.a.l)",
        "x *= g(c)",
        "c.n += 1",
    ),
}


@pytest.mark.parametrize("case", UNREAD)
def test_what_was_not_read_causes_no_trace(case):
    setup, statement, change = UNREAD[case]
    scope, jitted = counted(setup, statement)
    for _ in range(3):
        assert jitted(jnp.ones(())) == 1
        exec(change, scope)
    assert scope["traces"] == [1]


def test_a_cached_inner_function_is_as_precise():
    scope = script(lines(HELPER), "traces = []; inner = sv.jit(lambda x: g(x, d)); inner(1.0)")
    exec("outer = sv.jit(lambda x: traces.append(1) or inner(x))", scope)
    for scope["d"]["step"] in range(3):
        assert scope["outer"](1.0) == 1
    scope["d"]["k"] = 2.0
    assert scope["outer"](1.0) == 2 and len(scope["traces"]) == 2


def test_random_features_stay_as_they_were_drawn():
    rng, config = np.random.default_rng(0), {"size": 4, "epoch": 0}
    predict = sv.jit(lambda x: (lambda c: jnp.sum(x * rng.normal(size=c["size"])))(config))
    results = [predict(1.0) for config["epoch"] in range(4)]
    assert_allclose(results, np.random.default_rng(0).normal(size=4).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    "made", ["np.arange(4.0)", "jnp.arange(4.0)", "np.arange(-1e5, 4)", "types.SimpleNamespace()"]
)
def test_a_deleted_global_keeps_its_traced_value(made):
    scope = script(f"raw = {made}", "def f(x): return x * k * raw.max()")
    if "Namespace" in made:
        exec("raw.max = lambda: 3.0", scope)
    jitted = sv.jit(scope["f"])
    assert jitted(1.0) == 3
    del scope["raw"]
    assert [jitted(1.0) for _ in range(3)] == [3, 3, 3]
    scope["raw"] = np.ones(1)
    assert jitted(1.0) == 1
    del scope["raw"]
    scope["k"] = 2.0  # a real change still needs a trace, which fails as plain Python does
    with pytest.raises(NameError):
        jitted(1.0)


LARGE = {
    "list": ("[float(i) for i in range(20_000)]", "big[7] += 1"),
    "pairs": ("[[i, i + 1] for i in range(20_000)]", "big[7][0] += 1"),
    "tuples": ("[(i, i + 1) for i in range(20_000)]", "big[7] = 8, 8"),
    "arrays": ("[np.ones(2, 'f') for i in range(2000)]", "big[7][0] += 1"),
    "records": ("[{'a': i} for i in range(20_000)]", "big[7]['a'] += 1"),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_large_container_that_is_read_whole_warns_once_and_is_watched(case):
    made, change = LARGE[case]
    scope = script(f"big = {made}", "def f(x): return x * np.sum(jax.tree.leaves(big[:9]))")
    jitted = sv.jit(scope["f"])
    with pytest.warns(sv.StateWarning, match="the global big.*watch=False") as caught:
        before = jitted(1.0)
        tracemalloc.start()
        assert jitted(1.0) == before
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        exec(change, scope)
        assert jitted(1.0) == scope["f"](1.0) == before + 1
    assert len(caught) == 1 and kept < 100_000
    # The two fixes that the warning names.
    assert sv.jit(scope["f"], watch=False)(1.0) == before + 1
    exec("total = f(1.0); f = lambda x: x * total", scope)
    assert sv.jit(scope["f"])(1.0) == before + 1


def test_a_large_container_costs_nothing_if_little_of_it_is_read():
    class Counting(dict):
        def __iter__(self):
            raise AssertionError

    vocabulary, pad = Counting({f"t{i}": i for i in range(50_000)}), "t1"
    rows, table = [{"y": i} for i in range(50_000)], tuple(range(50_000))
    jitted = sv.jit(lambda x: x * vocabulary[pad] * (lambda r: len(r))(rows) + sum(table[:2]))
    assert jitted(1.0) == jitted(1.0) == 50_001
    ((trace,),) = jitted._traces.values()
    assert len(trace.guards._guards) < 20


def test_a_long_loop_is_not_followed_to_its_end_but_is_watched():
    scope = script(
        "d = {'k': 1.0}",
        "def g(c, name):\n for i in range(100_000): pass\n return d['k'] * getattr(c, name)",
        "def f(x): return x * g(cfg, 'k') * g(cfg, 'k')",
    )
    jitted = sv.jit(scope["f"])
    for change in ("", "d['k'] = 2.0", "cfg.k = 3.0"):
        exec(change, scope)
        assert jitted(1.0) == scope["f"](1.0)


def test_objects_that_raise_or_lie_when_they_are_looked_at():
    class Node:
        pass

    node, proxy = Node(), wrapt.ObjectProxy({"k": 2.0})
    node.k, node.parent = 3.0, weakref.proxy(Node())
    jitted = sv.jit(lambda: (lambda c: c["k"])(proxy) * len(repr(vars(node))[:1]) * node.k)
    assert jitted() == 6
    proxy["k"] = node.k = 4.0
    assert jitted() == 16


@pytest.mark.filterwarnings("ignore:.*register_resolver")  # which name is deprecated has changed
def test_no_library_code_runs_for_a_key_that_was_not_read():
    calls = []
    OmegaConf.register_resolver("folder", lambda: calls.append(1))
    config = OmegaConf.create({"k": 2.0, "out": "${folder:}"})
    jitted = sv.jit(lambda: OmegaConf.select(config, "k") * (lambda c: c["k"])(config))
    assert jitted() == jitted() == 4
    config.k = 3.0
    assert jitted() == 9 and calls == []


def test_an_nnx_teacher_that_is_closed_over():
    class Teacher(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            traces.append(1)
            return self.layer(x)

    teacher, traces, x = Teacher(), [], jnp.ones(3)
    jitted = sv.jit(lambda x: teacher(x).mean())
    first, again = jitted(x), jitted(x)
    teacher.layer.bias[...] += 1
    assert_allclose([again, jitted(x)], [first, first + 1], rtol=1e-6)
    assert len(traces) == 2


@pytest.mark.parametrize("holder", [sv.Module, types.SimpleNamespace])
def test_a_change_by_another_thread_during_the_trace_is_seen(holder):
    settings = holder()
    settings.gain = 1.0
    thread = threading.Thread(target=setattr, args=(settings, "gain", 5.0))

    @sv.jit
    def scale(x):
        y = x * settings.gain
        if thread.ident is None:
            thread.start(), thread.join()
        return y

    assert [scale(1.0) for _ in range(3)] == [1, 5, 5]


def test_another_tools_trace_function_keeps_working():
    scope, jitted = counted("", "if cfg.epoch: |      x *= k")
    seen, before = set(), sys.gettrace()

    def tool(frame, event, argument):
        if frame.f_code is scope["f"].__code__:
            seen.add((event, frame.f_lineno))
        return tool

    sys.settrace(tool)
    try:
        for scope["k"] in range(3):
            jitted(1.0)
        assert sys.gettrace() is tool
    finally:
        sys.settrace(before)
    assert scope["traces"] == [1]
    assert seen == {("call", 1), ("line", 2), ("line", 3), ("line", 5), ("return", 5)}


def as_dict():
    return {"rate": 0.5, "step": 0}


def as_argparse():
    import argparse

    return argparse.Namespace(**as_dict())


def as_pydantic():
    import pydantic

    return pydantic.create_model("Config", rate=(float, 0.5), step=(int, 0))()


def as_absl():
    from absl import flags

    values = flags.FlagValues()
    flags.DEFINE_float("rate", 0.5, "", flag_values=values)
    flags.DEFINE_integer("step", 0, "", flag_values=values)
    values(["program"])
    return values


def as_config_dict():
    import ml_collections

    return ml_collections.ConfigDict(as_dict())


@pytest.mark.parametrize(
    "make_config",
    [
        as_dict,
        as_argparse,
        as_pydantic,
        as_absl,
        as_config_dict,
        lambda: OmegaConf.create(as_dict()),
    ],
)
def test_a_training_script_traces_once_and_gives_no_warning(make_config, capsys):
    config, log, traces = make_config(), logging.getLogger("training"), []
    get = dict.get if isinstance(config, dict) else getattr
    put = dict.__setitem__ if isinstance(config, dict) else setattr
    model = sv.Module()
    model.w, model.history = sv.TrainVar(4.0), collections.defaultdict(list)
    optimizer, norms = sv.Optimizer(model, optax.sgd(1.0)), array.array("d")

    class Data:
        def __init__(self):
            self.cache, self.batches = {0: np.ones(2, "f")}, queue.Queue(2)

        def prefetch(self):
            for i in range(1, 22):
                self.cache[i] = np.ones(2, "f")
                self.batches.put(self.cache[i])

    def loss(x, config):
        rate = config["rate"] if isinstance(config, dict) else config.rate
        return rate * model.w * x.sum() / data.cache[0].shape[0]

    @sv.jit
    def step(x):
        traces.append(1)
        log.debug("tracing at batch %d of %s", bar.n, len(model.history["loss"]))
        if norms is not None:
            jax.debug.callback(lambda w: norms.append(w), model.w.value)
        return optimizer.minimize(loss, x, config)

    data = Data()
    thread = threading.Thread(target=data.prefetch)
    thread.start()
    with contextlib.closing(tqdm.tqdm(total=20)) as bar, warnings.catch_warnings(action="error"):
        for _ in range(20):
            model.history["loss"].append(float(step(data.batches.get())))
            put(config, "step", get(config, "step") + 1)
            bar.update()
        assert traces == [1] and model.w == 4 - 20 * 0.5 and len(norms) == 20
        put(config, "rate", 2.0)
        step(data.batches.get())
    thread.join()
    assert model.w == -8


NNX_CHANGES = {
    "weight": "net.layers[0].kernel[...] *= 2",
    "parameter": "net.layers[0].bias = nnx.Param(jnp.ones(2))",
    "layer": "net.layers[0] = nnx.Linear(2, 2, rngs=nnx.Rngs(1))",
    "added": "net.layers.append(jnp.sin)",
    "setting": "net.layers[1].epsilon = 3.0",
    "statistic": "net.layers[1].mean[...] += 1",
    "update": "nnx.update(net, jax.tree.map(lambda x: x + 1, nnx.state(net)))",
}


@pytest.mark.parametrize("case", NNX_CHANGES)
def test_any_change_to_a_librarys_layers_is_seen(case):
    scope, jitted = counted(
        "from flax import nnx; r = nnx.Rngs(0) | net = nnx.Sequential(nnx.Linear(2, 2, rngs=r), "
        "nnx.BatchNorm(2, use_running_average=True, rngs=r))",
        "x = net(x)",
    )
    x = jnp.ones((1, 2))
    before = jitted(x)
    exec("repr(net), nnx.split(net), net(jnp.ones((1, 2)))", scope)
    jitted(x)
    assert scope["traces"] == [1]
    exec(NNX_CHANGES[case], scope)
    assert_allclose(jitted(x), scope["f"](x), rtol=1e-5)
    assert not np.allclose(jitted(x), before)
    net = weakref.ref(scope.pop("net"))
    gc.collect()
    assert net() is None
