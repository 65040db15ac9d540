"""`watch=False`, `verify=True`, and that the advice of each warning works when it is followed."""

import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import statevar as sv
from tests.transforms.scripts import counted, lines, script


@pytest.mark.parametrize("how", ["jit", "configure", "loop"])
def test_without_watching_only_modules_and_variables_are_followed(how):
    scope = script(
        "m.k, m.sizes, m.cfg, m.v, a = 1.0, [1.0], cfg, sv.Variable(1.0), np.ones(1, 'f')",
        "def f(x): return x * k * m.cfg.k * a[0] * m.k * m.sizes[0] * m.v",
    )
    call = sv.jit(scope["f"], watch=False) if how == "jit" else sv.jit(scope["f"])
    if how == "loop":
        call = lambda x: sv.for_loop(scope["f"], jnp.full(1, x))[0]  # noqa: E731
    with sv.configure(watch=how == "jit"):
        assert call(1.0) == 1
        exec("k = cfg.k = a[0] = 7.0; m.v.value = 2.0", scope)
        assert call(1.0) == 2
        exec("k = cfg.k = a[0] = 1.0; m.k = 3.0", scope)
        assert call(1.0) == 6
        exec("m.sizes[0] = 5.0", scope)
        assert call(1.0) == 30


def test_one_function_may_watch_while_the_others_do_not():
    scope = script("f = sv.jit(lambda: k, watch=True)")
    with sv.configure(watch=False):
        assert [scope["f"]() for scope["k"] in (1.0, 2.0)] == [1, 2]


def test_an_unwatched_function_stays_frozen_inside_a_watched_one():
    scope, outer = counted("m.l = [1.0]; g = sv.jit(lambda: k * m.l[0], watch=False)", "x *= g()")
    assert [outer(1.0) for scope["k"] in (1.0, 2.0)] == [1, 1] and len(scope["traces"]) == 1
    scope["m"].l[0] = 3.0
    assert outer(1.0) == 6


#: What no guard sees: the setup, what the function reads, and a change to that.
UNSEEN = {
    "environment": ("import os", "float(os.getenv('SV_TEST', '1'))", "os.environ['SV_TEST'] = '2'"),
    "large array": ("a = np.ones(1 << 15, 'f')", "jnp.sum(a)", "a[0] = 2"),
    "large array, reduced": ("a = np.ones(1 << 15)", "a.sum()", "a[0] = 2"),
    "data frame": (
        "import pandas; t = pandas.DataFrame({'v': [1.0]})",
        "t.loc[0, 'v']",
        "t.loc[0, 'v'] = 2.0",
    ),
    "generator": ("r = np.random.default_rng()", "r.normal()", ""),
    "which operation": ("import os", "(jnp.sin if os.getenv('SV_TEST') else jnp.cos)(x)", None),
    "in a loop": (
        "import os",
        "jax.lax.fori_loop(0, 2, lambda i, c: c * len(os.getenv('SV_TEST', 'ab')), x)",
        None,
    ),
}


@pytest.mark.parametrize("case", UNSEEN)
def test_verify_names_the_line_that_has_gone_stale(case, monkeypatch):
    monkeypatch.setenv("SV_TEST", "")
    monkeypatch.delenv("SV_TEST")
    setup, read, change = UNSEEN[case]
    scope = script(lines(setup))
    source = f"def f(x):\n    x = x + 1\n    x = x * {read}\n    return x - 1"
    exec(compile(source, "train.py", "exec"), scope)
    with sv.configure(verify=True):
        jitted = sv.jit(scope["f"])
        jitted(1.0)
        exec("os.environ['SV_TEST'] = '2'" if change is None else change, scope)
        with pytest.raises(sv.TraceError, match=r"f does not compute .* at train\.py:3\."):
            jitted(1.0)
        jitted.clear_cache()
        assert case == "generator" or jnp.allclose(jitted(1.0), scope["f"](1.0))


def test_verify_passes_a_correct_program_and_runs_it_once():
    total, stream, log, gain = sv.Variable(0.0), sv.RandomState(0), [], 1.0
    table = np.arange(3.0)

    @sv.jit
    def step(x):
        jax.debug.callback(lambda y: log.append(y), x)
        total.value += gain * sv.cond(x > 0, jax.nn.relu, jnp.sin, x) + 0 * stream.normal()
        return sv.for_loop(lambda row: row * total, table)

    with sv.configure(verify=True):
        for gain in (1.0, 1.0, 2.0, 2.0):  # noqa: B007
            last = step(1.0)
    assert total == 6 and len(log) == 4 and list(last) == [0, 6, 12]


def run_script(tmp_path, source, **environment):
    (tmp_path / "main.py").write_text(textwrap.dedent(source))
    command, env = [sys.executable, "main.py"], os.environ | environment
    return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)


def test_verify_by_the_environment(tmp_path):
    source = """
        import random, statevar as sv
        f = sv.jit(lambda x: x * random.random())
        f(1.0), f(1.0)
    """
    assert "main.py:3." in run_script(tmp_path, source, STATEVAR_VERIFY="1").stderr


def test_a_jitted_function_of_a_script_goes_to_workers_and_into_pickles(tmp_path):
    source = """
        import pickle, joblib, statevar as sv
        gain = 2

        @sv.jit(static_argnames="shift")
        def f(x, *, shift=1): return gain * x + shift

        print(pickle.loads(pickle.dumps(f)) is f, joblib.Parallel(2)([joblib.delayed(f)(1)])[0])
    """
    assert run_script(tmp_path, source).stdout == "True 3\n"


def test_whose_an_installed_package_is_does_not_depend_on_what_was_imported(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "my_lab"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "physics.py").write_text("dt = 2.0\ndef advance(x): return x * dt")
    (package / "model.py").write_text("import os, statevar as sv")
    monkeypatch.syspath_prepend(package.parent)
    physics = __import__("my_lab.physics").physics
    jitted = sv.jit(physics.advance)
    assert [jitted(1.0) for physics.dt in (2.0, 3.0)] == [2, 3]


#: A program that keeps being traced: its setup, function and change, the words of its advice, and
#: the same three once that is followed. `a` has the function's arguments.
ADVICE = {
    "number as an argument": (
        ("d = {'k': 1.0, 'name': 'run'}", "lambda: d['k']", "d['k'] += 1"),
        "pass this one value as an argument",
        ("a = d['k'],", "lambda k: k", "d['k'] += 1; a = d['k'],"),
    ),
    "number in a parameter": (
        ("m.k = 1.0", "lambda: m.k", "m.k += 1"),
        "keep it in an sv.Parameter",
        ("m.k = sv.Parameter(1.0)", "lambda: m.k.value", "m.k += 1"),
    ),
    "length": (
        ("l = [0]", "lambda: len(l)", "l.append(0)"),
        "Work out the number before the call",
        ("a = len(l),", "lambda n: n", "l.append(0); a = len(l),"),
    ),
    "container": (
        ("d = {'k': 1.0, 'n': 0}", "lambda: dict(d)['k']", "d['n'] += 1"),
        "take from it by key only the items",
        ("", "lambda: d['k']", "d['n'] += 1"),
    ),
    "object": (
        ("", "lambda: cfg.k", "cfg = Config(cfg.k + 1)"),
        "Make it once, and keep the numbers that change in an sv.Parameter",
        ("cfg = Config(sv.Parameter(1.0))", "lambda: cfg.k.value", "cfg.k += 1"),
    ),
}


@pytest.mark.parametrize("case", ADVICE)
def test_the_advice_on_repeated_traces_works(case):
    troubled, advice, mended = ADVICE[case]

    def results(*setups, function, change):
        scope = script("a = ()", *setups, f"f = sv.jit({function})")
        return [(float(scope["f"](*scope["a"])), exec(change, scope))[0] for _ in range(14)]

    with pytest.warns(sv.RetraceWarning, match=advice):
        slow = results(troubled[0], function=troubled[1], change=troubled[2])
    assert results(troubled[0], mended[0], function=mended[1], change=mended[2]) == slow


def test_the_advice_on_a_counter_works():
    scope = script("def f():\n cfg.epoch += 1\n return 1 / cfg.epoch")
    with pytest.warns(sv.StateWarning, match="Keep the number in an sv.Variable"):
        sv.jit(scope["f"])()
    exec("cfg.epoch = sv.Variable(0.0)", scope)
    jitted = sv.jit(scope["f"])
    assert [jitted(), jitted()] == [1, 0.5]


def test_trace_and_eval_shape_are_as_in_jax():
    class Counter(sv.Module):
        @sv.jit(static_argnames="copies")
        def add(self, x, copies):
            self.total += x.sum()
            return {"y": jnp.tile(x, copies)}

    counter, x = Counter(), jax.ShapeDtypeStruct((3,), jnp.float32)
    counter.total = sv.Variable(0.0)
    of_jax = jax.jit(lambda x: {"y": jnp.tile(x, 2)})
    traced = counter.add.trace(x, copies=2)
    assert counter.add.eval_shape(x, copies=2) == traced.out_info == of_jax.eval_shape(x)
    assert isinstance(traced, jax.stages.Traced) and "reduce_sum" in str(traced.jaxpr)
    assert counter.total == 0
    assert traced.lower().compile()(jnp.ones(3))["y"].shape == (6,) and counter.total == 3


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_parameter_that_keeps_being_replaced_warns(is_kept):
    config, kept = {}, []
    scaled = sv.jit(lambda x: config["gain"] * x)
    with pytest.warns(sv.RetraceWarning, match="only once, and assign"):
        for gain in range(15):
            config["gain"] = sv.Parameter(float(gain))
            kept += [config["gain"]] if is_kept else []
            assert scaled(1.0) == gain


def test_a_setting_of_an_optimizer_that_keeps_changing_gets_its_own_advice():
    w = sv.TrainVar(0.0)
    optimizer = sv.Optimizer(w, optax.sgd, learning_rate=0.0)
    step = sv.jit(lambda: optimizer.update(jnp.float32(1)))
    with pytest.warns(sv.RetraceWarning, match="optimizer with an sv.Parameter"):
        for optimizer.settings["learning_rate"] in map(float, range(15)):
            step()
    assert w == -sum(range(15))
