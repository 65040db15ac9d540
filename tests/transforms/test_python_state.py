"""A cached trace is used only while the Python state that the function read is unchanged.

Each case is a small program, run as a script would be. The same function, not transformed, gives
the right answer.
"""

import contextlib
import functools
import gc
import logging
import sys
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import statevar as sv
from tests.transforms.scripts import counted, lines, script

pytestmark = pytest.mark.usefixtures("watcher_never_fails")

ABSL = (
    "from absl import flags; F = flags.FLAGS | if 'sv_test' in F: del F.sv_test | "
    "held = flags.DEFINE_float('sv_test', 1.0, ''); F.mark_as_parsed()"
)
OMEGACONF = (
    "from omegaconf import OmegaConf as O | "
    "c = O.create({'k': 1.0, 'l': [1.0], 'a': {'k': '${..k}'}})"
)
WRAPPER = "d = {'k': 1.0}; W = dataclasses.make_dataclass('W', ['d'])"
PYDANTIC = "import pydantic | class C(pydantic.BaseModel, extra='allow'): pass | c = C(a=C(k=1.0))"

#: The setup, what the function reads, and a change to that.
CHANGES = {
    "global": ("", "k", "k = 2.0"),
    "global of a helper": ("def g(): return k", "g()", "k = 2.0"),
    "global by text": ("", "globals()['k']", "k = 2.0"),
    "helper replaced": ("g = lambda: 1.0", "g()", "g = lambda: 2.0"),
    "code replaced": ("g = lambda: 1.0", "g()", "g.__code__ = (lambda: 2.0).__code__"),
    "closure": ("g = (lambda c: lambda: c)(1.0)", "g()", "g.__closure__[0].cell_contents = 2.0"),
    "default argument": ("def g(c=cfg): return c.k", "g()", "cfg.k = 2.0"),
    "keyword default": ("def g(*, c=cfg): return c.k", "g()", "cfg.k = 2.0"),
    "function attribute": ("g = lambda: g.k; g.k = 1.0", "g()", "g.k = 2.0"),
    "int for a float": ("", "1 + isinstance(k, int)", "k = 1"),
    "sign of zero": ("k = 0.0", "np.copysign(1, k)", "k = -0.0"),
    "jax array": ("a = jnp.ones(2)", "a[0]", "a = jnp.full(2, 2.0)"),
    "config": ("", "cfg.k", "cfg.k = 2.0"),
    "config rebound": ("", "cfg.k", "cfg = Config(2.0)"),
    "config passed on": ("def g(c): return c.k", "g(cfg)", "cfg.k = 2.0"),
    "config returned": ("def g(): return cfg", "g().k", "cfg.k = 2.0"),
    "config chosen": ("other = Config()", "(cfg if k else other).k", "cfg.k = 2.0"),
    "config as a dict": ("", "dataclasses.asdict(cfg)['k']", "cfg.k = 2.0"),
    "config as keywords": ("g = lambda k, **_: k", "g(**vars(cfg))", "cfg.k = 2.0"),
    "config by a name": ("name = 'k'", "getattr(cfg, name)", "cfg.k = 2.0"),
    "config by attrgetter": ("", "operator.attrgetter('k')(cfg)", "cfg.k = 2.0"),
    "config matched": (
        "def g(c): |  match c: |   case Config(k=found): return found",
        "g(cfg)",
        "cfg.k = 2.0",
    ),
    "config in a cache": ("get = functools.cache(Config); get()", "get().k", "get().k = 2.0"),
    "config gains a setting": ("", "getattr(cfg, 'gain', 1.0)", "cfg.gain = 2.0"),
    "config in a partial": ("g = functools.partial(lambda c: c.k, cfg)", "g()", "cfg.k = 2.0"),
    "partial's keyword": (
        "g = functools.partial(lambda c: c, c=1.0)",
        "g()",
        "g.keywords['c'] = 2.0",
    ),
    "argparse": ("cfg = argparse.Namespace(k=1.0)", "cfg.k", "cfg.k = 2.0"),
    "namespace": ("cfg = types.SimpleNamespace(k=1.0)", "cfg.k", "cfg.k = 2.0"),
    "thread-local": ("cfg = threading.local(); cfg.k = 1.0", "cfg.k", "cfg.k = 2.0"),
    "slots": ("class S: __slots__ = ('k',) | s = S(); s.k = 1.0", "s.k", "s.k = 2.0"),
    "property": ("Plain.k = property(lambda s: s.j); p = Plain(); p.j = 1.0", "p.k", "p.j = 2.0"),
    "method": ("class P: |  def g(self): return self.k | p = P(); p.k = 1.0", "p.g()", "p.k = 2.0"),
    "bound method": (
        "class P: |  def g(self): return self.k | p = P(); p.k = 1.0; g = p.g",
        "g()",
        "p.k = 2.0",
    ),
    "decorated method": (
        "class P: |  @jax.named_call |  def g(self): return self.k | p = P(); p.k = 1.0",
        "p.g()",
        "p.k = 2.0",
    ),
    "callable object": (
        "class P: |  def __call__(self): return self.k | p = P(); p.k = 1.0",
        "p()",
        "p.k = 2.0",
    ),
    "own __getattr__": (
        "class P: |  def __getattr__(self, n): return self.d[n] | p = P(); p.d = {'k': 1.0}",
        "p.k",
        "p.d['k'] = 2.0",
    ),
    "method shadowed": ("Plain.g = lambda s: 1.0; p = Plain()", "p.g()", "p.g = lambda: 2.0"),
    "settings module": ("s = types.ModuleType('settings'); s.k = 1.0", "s.k", "s.k = 2.0"),
    "dict item": ("d = {'a': {'k': 1.0}}", "d['a']['k']", "d['a']['k'] = 2.0"),
    "dict.get": ("d = {}", "d.get('k', 1.0)", "d['k'] = 2.0"),
    "dict by a name": ("d, name = {'k': 1.0}, 'k'", "d[name]", "d['k'] = 2.0"),
    "dict order": ("d = {'a': 1.0, 'b': 2.0}", "[*d.values()][0]", "d['a'] = d.pop('a')"),
    "dict's method": ("d = {'k': 1.0}; get = d.get", "get('k')", "d['k'] = 2.0"),
    "dict with attributes": (
        "class D(dict): __getattr__ = dict.__getitem__ | d = D(k=1.0)",
        "d.k",
        "d['k'] = 2.0",
    ),
    "chained maps": ("d = {'k': 1.0}; c = collections.ChainMap(d)", "c['k']", "d['k'] = 2.0"),
    "proxy passed on": (
        "d = {'k': 1.0}; p = types.MappingProxyType(d)",
        "sum(p.values())",
        "d['k'] = 2.0",
    ),
    "list grows": ("l = [1.0]", "sum(l)", "l.append(1.0)"),
    "last of a list": ("l = [1.0]", "l[-1]", "l.append(2.0)"),
    "length": ("l = [1.0]", "len(l)", "l.append(1.0)"),
    "list in a tuple": ("t = ([1.0],)", "sum(map(sum, t))", "t[0][0] = 2.0"),
    "set": ("s = set()", "1.0 + ('a' in s)", "s.add('a')"),
    "configs in a list": ("l = [cfg]", "sum(c.k for c in l)", "cfg.k = 2.0"),
    "named tuple": ("t = collections.namedtuple('T', 'c')(cfg)", "t.c.k", "cfg.k = 2.0"),
    "one list by two names": ("a = b = [1.0]", "a[0] + b[0]", "b = [2.0]"),
    "numpy item": ("a = np.ones(4, 'f')", "jnp.sum(a * jnp.ones(4))", "a[0] = 0"),
    "numpy view": ("b = np.ones(4, 'f'); a = b[:2]", "jnp.asarray(a).sum()", "b[0] = 0"),
    "numpy of 64 KiB": ("a = np.ones(1 << 14, 'f')", "jnp.dot(a, a)", "a[-99:] = 0"),
    "numpy shape": ("a = np.ones(4)", "a.shape[0]", "a = np.ones(5)"),
    "large numpy rebound": ("a = np.ones(1 << 15, 'f')", "jnp.sum(a)", "a = 2 * a"),
    "variable rebound": ("v = old = sv.Variable(1.0)", "v.value", "v = sv.Variable(2.0)"),
    "variable in a dict": ("d = {0: sv.Variable(1.0)}", "d[0] * 1", "d[0] = sv.Variable(2.0)"),
    "variable's attribute": ("m.w = sv.TrainVar(1.0); m.w.k = 1.0", "m.w.k", "m.w.k = 2.0"),
    "attribute in a filter": (
        "m.w = sv.TrainVar(1.0); m.w.on = True",
        "1.0 + len(sv.variables(m, lambda _, v: v.on))",
        "m.w.on = False",
    ),
    "list as a target": (
        "l = [sv.TrainVar(1.0)]; g = sv.grad(lambda: 1.0, wrt=l)",
        "len(g())",
        "l.append(sv.TrainVar(1.0))",
    ),
    "model rebound": ("m.k = 1.0; m.me = m", "m.k", "m = Net(); m.k = 2.0"),
    "config on a module": ("m.cfg = Config()", "m.cfg.k", "m.cfg.k = 2.0"),
    "config by name on a module": ("m.c, n = Config(), 'c'", "getattr(m, n).k", "m.c.k = 2.0"),
    "deque on a module": ("m.q = collections.deque([1.0, 2.0])", "m.q[0]", "m.q.rotate()"),
    "numpy on a module": ("m.d = {'a': np.ones(1, 'f')}", "m.d['a'][0]", "m.d['a'] *= 2"),
    "closure on a module": ("m.g = (lambda c: lambda: c.k)(cfg)", "m.g()", "cfg.k = 2.0"),
    "class attribute": ("Net.k = 1.0", "m.k", "Net.k = 2.0"),
    "class attribute added": ("", "getattr(m, 'k', 1.0)", "Net.k = 2.0"),
    "class attribute by type": ("Net.k = 1.0", "type(m).k", "Net.k = 2.0"),
    "class attribute by name": ("Plain.k = 1.0", "Plain.k", "Plain.k = 2.0"),
    "class of an object made inside": ("Plain.k = 1.0", "Plain().k", "Plain.k = 2.0"),
    "class's mode": ("", "1.0 + m.training", "Net.training = False"),
    "static method": ("Net.g = staticmethod(abs)", "m.g(-1.0)", "Net.g = staticmethod(float)"),
    "class method": (
        "class P: |  k = 1.0 |  @classmethod |  def g(cls): return cls.k",
        "P.g()",
        "P.k = 2.0",
    ),
    "method patched": ("old = Net.g = lambda s: 1.0", "m.g()", "Net.g = lambda s: 2 * old(s)"),
    "__call__ patched": (
        "old = Net.__call__ = lambda s: 1.0",
        "m()",
        "Net.__call__ = lambda s: 2.0",
    ),
    "base patched": (
        "old = Net.g = lambda s: 1.0 | class B(Net): |  def g(self): return super().g() | m = B()",
        "m.g()",
        "Net.g = lambda s: 2.0",
    ),
    "__class__ of a module": (
        "Net.g = lambda s: 1.0",
        "m.g()",
        "m.__class__ = type('Other', (sv.Module,), {'g': lambda s: 2.0})",
    ),
    "__class__ of an object": (
        "Plain.k = 1.0; p = Plain()",
        "p.k",
        "p.__class__ = type('Other', (), {'k': 2.0})",
    ),
    "under jax.jit": ("g = jax.jit(lambda: jnp.float32(k))", "g()", "k = 2.0"),
    "under lax.scan": (
        "m.k = 1.0; body = lambda c, _: (c * m.k, None)",
        "jax.lax.scan(body, 1.0, length=2)[0]",
        "m.k = 2.0",
    ),
    "under sv.jit": ("g = sv.jit(lambda: cfg.k); g()", "g()", "cfg.k = 2.0"),
    "schedule in an optimizer": (
        "tx = optax.scale_by_schedule((lambda c: lambda _: c.k)(cfg))",
        "tx.update(jnp.ones(()), tx.init(1.0))[0]",
        "cfg.k = 2.0",
    ),
    "closure held by a library": (
        "import queue; q, d = queue.Queue(), [1.0]; q.put((lambda c: lambda: c[0])(d))",
        "q.queue[0]()",
        "d[0] = 2.0",
    ),
    "dict to a helper": ("d = {'k': 1.0}; g = lambda c: c['k']", "g(d)", "d['k'] = 2.0"),
    "dict to a helper and a library": (
        "d = {'k': 1.0, 'j': 1.0}; g = lambda c: c['j']; h = lambda fn: np.size(fn(d))",
        "h(g) + h(list)",
        "d['i'] = 2.0",
    ),
    "dict through a decorator": (
        "d = {'k': 1.0}; g = lambda *a, **k: sum(jax.tree.leaves((a, k)))",
        "g(d) + g(c=d)",
        "d['k'] = 2.0",
    ),
    "dict shown to is_leaf": (
        "d = {'k': 1.0}",
        "sum(jax.tree.leaves(d, is_leaf=lambda x: x is None))",
        "d['k'] = 2.0",
    ),
    "dict on a new pytree": (
        "d = {'k': 1.0}; B = dataclasses.make_dataclass('B', ['c']) | "
        "def g(): b = B(None); b.c = d; return dataclasses.asdict(b)",
        "g()['c']['k']",
        "d['k'] = 2.0",
    ),
    "dict to a generator": (
        "d = {'k': 1.0} | def g(c): yield c",
        "next(g(d))['k']",
        "d['k'] = 2.0",
    ),
    "dict in an error": (
        "d = {} | def g(): |  try: return d['k'] |  except KeyError: return 1.0",
        "g()",
        "d['k'] = 2.0",
    ),
    "number in an error": (
        "def g(): |  try: print(1 / (k - 1)) |  except ZeroDivisionError: return 1.0 |  return 2.0",
        "g()",
        "k = 2.0",
    ),
    "locals": ("d = {'k': 1.0}; g = lambda c: locals()", "g(d)['c']['k']", "d['k'] = 2.0"),
    "now None": ("", "1.0 + (k is None)", "k = None"),
    "now false": ("", "1.0 if k else 2.0", "k = 0.0"),
    "None by default": ("Plain.k = None; p = Plain(); p.k = 1", "1 + (p.k is None)", "del p.k"),
    "config copied": (
        "import copy | def g(): c = copy.copy(cfg); return c.k",
        "g()",
        "cfg.k = 2.0",
    ),
    "config in a text": ("", "float('{0.k}'.format(cfg))", "cfg.k = 2.0"),
    "config by a kept getter": ("g = operator.attrgetter('k')", "g(cfg)", "cfg.k = 2.0"),
    "global by a name": ("name = 'k'", "globals()[name]", "k = 2.0"),
    "array.array": ("import array; a = array.array('d', [1])", "a[0]", "a[0] = 2"),
    "weak reference": ("import weakref; r = weakref.ref(cfg)", "r().k", "cfg.k = 2.0"),
    "weak proxy": ("import weakref; r = weakref.proxy(cfg)", "r.k", "cfg.k = 2.0"),
    "ContextVar": (
        "import contextvars; c = contextvars.ContextVar('c', default=1.0)",
        "c.get()",
        "c.set(2.0)",
    ),
    "cached getter": ("g = functools.cache(lambda: {'k': 1.0})", "g()['k']", "g()['k'] = 2.0"),
    "cached getter, whole": ("g = functools.cache(lambda: [1.0])", "sum(g())", "g().append(1.0)"),
    "cached_property": (
        "class P: |  @functools.cached_property |  def d(self): return {'k': 1.0} | p = P()",
        "p.d['k']",
        "p.d['k'] = 2.0",
    ),
    "absl": (ABSL, "F.sv_test", "F.sv_test += 1"),
    "absl by its module": (ABSL, "flags.FLAGS.sv_test", "F.sv_test += 1"),
    "absl by its holder": (ABSL, "held.value", "F.sv_test += 1"),
    "OmegaConf": (OMEGACONF, "c.a.k", "c.k = 2.0"),
    "OmegaConf list": (OMEGACONF, "sum(c.l)", "c.l[0] = 2.0"),
    "OmegaConf as keywords": (OMEGACONF, "(lambda k: k)(**c.a)", "c.k = 2.0"),
    "OmegaConf to a library": (OMEGACONF, "O.to_object(c.a)['k']", "c.k = 2.0"),
    "pydantic dumped": (PYDANTIC, "c.model_dump()['a']['k']", "c.a.k = 2.0"),
    "pydantic extra": (PYDANTIC, "(lambda c: c.k)(c.a)", "c.a.k = 2.0"),
    "ml_collections": (
        "import ml_collections; c = ml_collections.ConfigDict({'a': {'k': 1.0}})",
        "c.to_dict()['a']['k']",
        "c.a.k = 2.0",
    ),
    "dict on a new object": (WRAPPER, "W(d).d['k']", "d['k'] = 2.0"),
    "dict on a new object, passed on": (WRAPPER, "[W(W(d))].pop().d.d['k']", "d['k'] = 2.0"),
    "dict on a library's new object": (
        f"{WRAPPER} | class G: |  def __init__(s): s.d = d",
        "next(map(operator.call, [G])).d['k']",
        "d['k'] = 2.0",
    ),
    "dict both traced and not": (
        "d = {'k': 1.0} | def g(p, fixed=d): return p['k'] ** 2",
        "jax.grad(g)(d, d)['k'] + jax.grad(g)(d)['k']",
        "d['k'] = 2.0",
    ),
    "through super": (
        "class D(dict): |  def g(s): return super().get('k') | d = D(k=1.0)",
        "d.g()",
        "d['k'] = 2.0",
    ),
    "class attribute through super": (
        "Plain.k = 1.0 | class B(Plain): |  k = 0 |  def g(s): return super().k | b = B()",
        "b.g()",
        "Plain.k = 2.0",
    ),
    "attrgetter in a map": ("l = [cfg]", "sum(map(operator.attrgetter('k'), l))", "cfg.k = 2.0"),
    "vars in a map": ("l = [cfg]", "next(map(vars, l))['k']", "cfg.k = 2.0"),
    "any attribute of any item": ("n = 'k'", "getattr([cfg].pop(), n.lower())", "cfg.k = 2.0"),
    "classes for isinstance": ("t = (int,)", "1 + isinstance(k, t)", "t = (int, float)"),
    "metaclass": ("class T(type): k = 1.0 | P = T('P', (), {})", "P.k", "T.k = 2.0"),
    "printed and read back": (
        "import io | def g(): b = io.StringIO(); print(k, file=b); return float(b.getvalue())",
        "g()",
        "k = 2.0",
    ),
    "closure hidden by a library": (
        "import itertools; d = [1.0]; hook = itertools.repeat((lambda c: lambda: c[0])(d))",
        "next(hook)()",
        "d[0] = 2.0",
    ),
}

TRANSFORMS = {
    "jit": lambda f: functools.partial(sv.jit(f), 1.0),
    "for_loop": lambda f: lambda: sv.for_loop(f, jnp.ones(1))[0],
    "cond": lambda f: lambda: sv.cond(True, f, jnp.sin, 1.0),
    "remat in jit": lambda f: functools.partial(sv.jit(sv.remat(f)), 1.0),
}


def follows_the_change(case, transform):
    setup, read, change = CHANGES[case]
    scope = script(lines(setup), f"def f(x): return x * jnp.float32({read})")
    call = TRANSFORMS[transform](scope["f"])
    before = [call() for _ in range(3)]
    assert_allclose(before, scope["f"](1.0))
    is_stale_in_jax = case == "under lax.scan"  # since the call just above
    with pytest.warns(sv.StateWarning) if is_stale_in_jax else contextlib.nullcontext():
        exec(change, scope)
    got = call()
    if case.startswith("under"):  # plain JAX would give its own old trace
        jax.clear_caches()
    assert got == scope["f"](1.0) != before[0]


@pytest.mark.parametrize("transform", ["jit", "for_loop"])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_between_calls_is_seen(case, transform):
    follows_the_change(case, transform)


@pytest.mark.parametrize("transform", ["cond", "remat in jit"])
@pytest.mark.parametrize("case", ["global", "config on a module", "numpy item", "method patched"])
def test_every_cache_sees_changes(case, transform):
    follows_the_change(case, transform)


@contextlib.contextmanager
def hooks_taken(monkeypatch):
    """As if debuggers and profilers had all of Python's hooks."""
    if sys.version_info >= (3, 12):
        monkeypatch.setattr("statevar.guards.running._listen", lambda change: False)
        yield
        return
    trace = sys.gettrace()
    sys.settrace(lambda *_: None), sys.setprofile(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(trace), sys.setprofile(None)


@pytest.mark.parametrize(
    "case", ["global of a helper", "callable object", "property", "closure on a module", "method"]
)
def test_changes_are_seen_when_python_cannot_say_what_ran(case, monkeypatch):
    with hooks_taken(monkeypatch):
        follows_the_change(case, "jit")


def test_a_closure_that_gc_freeze_hides_gives_a_warning():
    setup, read, change = CHANGES["closure hidden by a library"]
    scope = script(lines(setup), f"def f(x): return x * {read}")
    gc.freeze()
    try:
        with pytest.warns(sv.StateWarning, match=r"<lambda> closes over.*gc.unfreeze\(\)"):
            sv.jit(scope["f"])(1.0)
    finally:
        gc.unfreeze()
    jitted = sv.jit(lambda: scope["f"](1.0))
    assert jitted() == 1
    exec(change, scope)
    assert jitted() == 2


def test_a_callback_of_the_garbage_collector_is_not_watched():
    pauses, traces = [0], []

    def count(phase, info):
        pauses[0] = pauses[0] + info["generation"] + 1

    def double(x):
        traces.append(gc.collect(0))
        return 2 * x

    jitted = sv.jit(double)
    gc.callbacks.append(count)
    try:
        for _ in range(3):
            assert jitted(1.0) == 2
            gc.collect(0)
    finally:
        gc.callbacks.remove(count)
    assert len(traces) == 1 and pauses[0] >= 8


#: The setup, a statement in the function, and a change that must cause no new trace.
BYSTANDERS = {
    "another field": ("", "x *= cfg.k", "cfg.epoch += 1"),
    "another field, passed on": ("g = lambda c: c.k", "x *= g(cfg)", "cfg.epoch += 1"),
    "another item": ("d = {'k': 1.0, 'epoch': 0}", "x *= d['k']", "d['epoch'] += 1"),
    "another attribute": ("m.k, m.epoch = 1.0, 0", "x *= m.k", "m.epoch += 1"),
    "an equal value": ("", "x *= k", "k = float('1')"),
    "an equal dict": ("d = {'k': 1.0}", "x *= sum(d.values())", "d = dict(d)"),
    "equal contents": ("a = np.ones(2)", "x *= a.sum()", "a = a.copy()"),
    "contents, for a shape": ("a = np.ones(2)", "x *= len(a) * a.shape[0]", "a += 1"),
    "a branch not taken": ("", "if cfg.epoch: |      print(k)", "k += 1"),
    "a callback's global": ("g = lambda: k", "jax.debug.callback(g)", "k += 1"),
    "a log that it adds to": ("log = []", "log.append(1)", "log.append(2)"),
    "a count that it adds to": ("", "cfg.epoch += 1", "cfg.epoch = 0"),
    "a log beside variables": (
        "m.w, m.log = sv.TrainVar(1.0), {'loss': []}",
        "x *= sv.grad(lambda: m.w * 2, wrt=m)()['w']",
        "m.log['loss'].append(1.0); m.log[len(m.log)] = [2.0]",
    ),
    "a flag that another function read": (
        "m.k = 1.0; other = sv.jit(lambda: jax.vmap(lambda x: x * m.k)(jnp.ones(2))); other()",
        "x *= k",
        "m.k += 1",
    ),
}


@pytest.mark.parametrize("case", BYSTANDERS)
def test_what_was_not_read_causes_no_trace(case):
    setup, statement, change = BYSTANDERS[case]
    scope, jitted = counted(setup, statement)
    for _ in range(3):
        jitted(1.0)
        exec(change, scope)
    assert scope["traces"] == [1]


@pytest.mark.parametrize(
    ("setup", "statement"),
    [
        ("n = 0", "global n; n += 1; str(n)"),
        ("", "cfg.epoch += 1; str(cfg.epoch)"),
        ("Plain.n = 0; p = Plain()", "type(p).n += 1"),
        ("", "str(len(traces))"),
        ("seen = collections.Counter()", "seen[x.shape] += 1"),
        ("log = []; note = lambda to, x: to.append(x)", "note(log, x)"),
        ("last = None", "global last; last = x; x = last * 2"),
        ("count = np.zeros(1)", "count[0] += 1; str(count)"),
    ],
)
def test_what_the_function_itself_changes_causes_no_trace(setup, statement):
    scope, jitted = counted(setup, statement)
    for size in (1, 2, 1, 2, 1, 2):
        jitted(jnp.ones(size))
    assert len(scope["traces"]) == 2


def test_a_value_that_is_read_before_it_is_set_is_watched():
    scope, jitted = counted("def reset(): cfg.k = 1.0; return 0", "x *= cfg.k + reset()")
    assert [jitted(1.0) for scope["cfg"].k in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_count_that_is_read_is_still_watched_between_calls():
    scope, jitted = counted("n = 0", "global n; n += 1; x *= n")
    with pytest.warns(sv.StateWarning, match="computes with it"):
        assert jitted(1.0) == 1
    scope["n"] = 10
    with pytest.warns(sv.StateWarning, match="computes with it"):
        assert jitted(1.0) == 11


@pytest.mark.parametrize(
    ("make", "shape"), [(jnp.full, ()), (jnp.full, (3,)), (np.full, (3,)), (np.full, (200, 200))]
)
def test_an_array_that_is_rebound_is_not_compiled_for(make, shape, compilations):
    arrays = [make(shape, i, np.float32) for i in range(4)]
    array = arrays[0]
    read = sv.jit(lambda: jnp.mean(array * jnp.ones(shape)))
    read()
    compilations.clear()
    got = []
    for array in arrays:  # noqa: B007
        got.append(float(read()))
    assert compilations == []
    assert_allclose(got, [0, 1, 2, 3], rtol=1e-4)


def test_a_large_array_that_was_replaced_is_let_go():
    data = jnp.ones(1 << 16)
    total = sv.jit(lambda: data.sum())
    total()
    old, data = weakref.ref(data), jnp.zeros(1 << 16)
    assert total() == 0
    gc.collect()
    assert old() is None


@pytest.mark.parametrize(
    ("setup", "read", "drop"),
    [
        ("", "m.w", "m = None"),
        ("d = {'m': [m]}", "d['m'][0].w", "d = m = None"),
        ("d = {m: [1.0]}", "sum(n.w for n in d)", "d = m = None"),
        ("s = types.SimpleNamespace(m=m)", "s.m.w", "s = m = None"),
        ("Net.g = lambda s: s.w; g = m.g", "g()", "g = m = None"),
        ("m.cfg = cfg; cfg.owner = m", "m.cfg.owner.w", "m = cfg = None"),
    ],
)
def test_the_cache_keeps_no_model_alive(setup, read, drop):
    scope, jitted = counted(f"m.w = sv.TrainVar(2.0) | {setup}", f"x *= {read}")
    assert jitted(1.0) == jitted(1.0) == 2
    model = weakref.ref(scope["m"])
    exec(drop, scope)
    gc.collect()
    assert model() is None


def test_a_loop_keeps_no_script_alive():
    scope = script("m.w = sv.TrainVar(2.0)", "def f(x): return m.w * x")
    sv.for_loop(scope["f"], jnp.ones(2))
    model = weakref.ref(scope["m"])
    del scope
    gc.collect()
    assert model() is None


def test_a_settings_file_and_an_installed_project_are_watched(tmp_path, monkeypatch):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (tmp_path / "my_settings.py").write_text("gain = 1.0")
    (installed / "my_project.py").write_text(
        "import statevar\nk = 1.0\ndef f():\n    from my_settings import gain\n    return gain * k"
    )
    (installed / "a_library.py").write_text("calls = 0\ndef f():\n    return calls")
    for folder in (tmp_path, installed):
        monkeypatch.syspath_prepend(folder)
    project, library = __import__("my_project"), __import__("a_library")
    jitted = sv.jit(lambda: project.f() + library.f())
    assert jitted() == 1
    sys.modules["my_settings"].gain = 2.0
    assert jitted() == 2
    project.k = 3.0
    assert jitted() == 6
    library.calls = 1
    assert jitted() == 6


def test_a_method_of_an_ordinary_class_watches_only_what_it_reads():
    class Trainer:
        def __init__(self):
            self.gain, self.step = 1.0, 0
            self.inner = types.SimpleNamespace(step=1.0)

        @sv.jit
        def run(self, x):
            traces.append(self.gain)
            return x * self.gain * self.inner.step

    trainer, traces = Trainer(), []
    for trainer.gain in (1.0, 1.0, 2.0, 2.0):
        trainer.step += 1
        assert trainer.run(1.0) == trainer.gain
    assert traces == [1.0, 2.0]


def test_static_arguments_and_pytree_classes_are_watched():
    class Holder:
        gain = 1.0

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=[])
    class Batch:
        shift = 0.0

        def __init__(self, x):
            self.x = x

    holder = Holder()
    jitted = sv.jit(lambda given, batch: given.gain * batch.x + batch.shift, static_argnums=0)
    assert jitted(holder, Batch(1.0)) == 1
    holder.gain = 2.0
    assert jitted(holder, Batch(1.0)) == 2
    Batch.shift = 10.0
    assert jitted(holder, Batch(1.0)) == 12


RULES = {
    "custom_jvp": """
        spike = jax.custom_jvp(lambda x: x)
        spike.defjvp(lambda p, t: (p[0], t[0] * slope()))
    """,
    "defjvps": """
        spike = jax.custom_jvp(lambda x: x)
        spike.defjvps(lambda t, out, x: t * slope())
    """,
    "custom_vjp": """
        spike = jax.custom_vjp(lambda x: x)
        spike.defvjp(lambda x: (x, None), lambda _, g: (g * slope(),))
    """,
    "custom_gradient": """
        @jax.custom_gradient
        def spike(x):
            return x, lambda g: g * slope()
    """,
    "defined inside": """
        def spike(x):
            inner = jax.custom_vjp(lambda x: x)
            inner.defvjp(lambda x: (x, None), lambda _, g: (g * slope(),))
            return inner(x)
    """,
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("source", ["k", "m.k", "m.slope()"])
def test_a_derivative_rule_that_runs_after_the_trace_is_watched(rule, source):
    setup = "class Neuron(sv.Module):\n def slope(self): return self.k\nm = Neuron(); m.k = 1.0"
    scope = script(setup, f"def slope(): return {source}", RULES[rule])
    slope = sv.grad(sv.jit(lambda x: scope["spike"](x)))
    assert slope(1.0) == 1
    exec("m.k = 2.0" if "m." in source else "k = 2.0", scope)
    assert slope(1.0) == 2


@pytest.mark.parametrize("transform", ["jit", "for_loop"])
@pytest.mark.parametrize(
    ("change", "named"),
    [("cfg.k += 1", r"the global cfg\.k changed from"), ("cfg = Config()", "cfg was replaced")],
)
def test_a_function_that_keeps_being_traced_warns_once(transform, change, named):
    scope = script("def schedule(x): return x * cfg.k")
    call = TRANSFORMS[transform](scope["schedule"])
    with pytest.warns(sv.RetraceWarning, match=f"schedule .* {named}.*sv.Parameter") as caught:
        for _ in range(30):
            assert call() == scope["cfg"].k
            exec(change, scope)
    assert [warning.filename for warning in caught] == [__file__]


def test_new_models_new_shapes_and_a_toggled_flag_give_no_warning():
    scope = script("def f(x): return x * m.w * m.training")
    jitted = sv.jit(scope["f"])
    with warnings.catch_warnings(action="error"):
        for size in range(15):
            exec("m = Net(); m.w = sv.TrainVar(2.0)", scope)
            assert jitted(1.0) == 2
            assert jitted(jnp.ones(size)).shape == (size,)
        for step in range(30):
            assert jitted(1.0) == 2 * scope["m"].training
            scope["m"].train(step % 2 == 0)


def test_every_trace_is_explained_when_asked(caplog):
    scope = script("m.v = sv.Variable((1,), batch_axis=0)", "def f(): return m.v * k")
    jitted = sv.jit(scope["f"])
    with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING):
        for change in ("", "", "k = 2.0", "m.v.value = jnp.ones(2)"):
            exec(change, scope)
            jitted()
    first, second, third = (r.getMessage() for r in caplog.records if r.name == "statevar")
    assert "no trace yet" in first
    assert second == "Tracing f, because the global k changed from 1.0 to 2.0."
    assert "'v'" in third and "float32[1]" in third


def test_plain_jax_over_pure_warns_when_an_attribute_that_it_froze_changes():
    model = sv.Module()
    model.w, model.epoch = sv.TrainVar(1.0), 0
    values = sv.variables(model).dict_data()

    def jitted():
        return jax.jit(sv.pure(lambda: model.w * (2 if model.training else 1), model))

    frozen = jitted()
    assert frozen(values)[1] == 2
    model.epoch += 1
    model.train()
    with pytest.warns(sv.StateWarning, match=r"Module\.training has changed.*sv\.jit"):
        model.eval()
    assert jitted()(values)[1] == 1


def test_a_long_log_is_not_searched_again():
    class Counting(list):
        looked_at = 0

        def __iter__(self):
            Counting.looked_at += len(self)
            return super().__iter__()

    model = sv.Module()
    model.w, model.logs = sv.TrainVar(1.0), {"loss": Counting([0.5] * 1000)}
    step = sv.jit(sv.grad(lambda: model.w * model.training, wrt=model))
    for i in range(6):
        Counting.looked_at *= i > 2
        assert model.eval() and step()["w"] == 0
        assert model.train() and step()["w"] == 1
        model.logs["loss"].append(0.5)
    assert Counting.looked_at == 0
    model.logs["loss"].append(sv.TrainVar(1.0))
    assert len(step()) == 2


@pytest.mark.parametrize(
    ("setup", "statement", "read"),
    [
        ("", "global k; k += 1", "k"),
        ("", "cfg.epoch += 1", "cfg.epoch"),
        ("d = {'t': 0}", "d['t'] += 1", "d['t']"),
    ],
)
def test_a_count_that_the_function_computes_with_is_pointed_out(setup, statement, read):
    scope = script(setup, f"def f(x):\n    {statement}\n    return x / {read}")
    with pytest.warns(sv.StateWarning, match="and computes with it"):
        sv.jit(scope["f"])(1.0)
    scope = script(setup, f"def f(x):\n    {statement}\n    print('trace', {read})\n    return x")
    assert sv.jit(scope["f"])(1.0) == 1


def test_the_arrays_of_a_librarys_object_are_watched():
    weights = scipy.sparse.csr_matrix(np.eye(2))
    total = sv.jit(lambda: jnp.sum(weights.toarray()))
    assert total() == 2
    weights.data[0] = 0
    assert total() == 1


def test_a_method_whose_self_has_another_name():
    class Trainer:
        gain = 2.0

        @sv.jit
        def step(trainer, x):
            return trainer.gain * x

    assert Trainer().step(1.0) == 2
