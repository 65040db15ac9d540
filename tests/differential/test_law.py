"""Generated programs give the same results and state under statevar as in plain Python.

STATEVAR_PROGRAMS sets how many are run, and STATEVAR_SEED which.
"""

import contextlib
import os
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from statevar import _jax
from statevar._jax import fingerprint
from statevar._util import trees
from statevar.cells import access
from statevar.guards import checking as guards
from statevar.guards import expectations, operands, places
from statevar.runtime import buffers, cached_trace, executable, ports
from statevar.transforms import batching
from tests.differential import oracle, programs, python_state, subject

# One of the settings is a 64-bit NumPy array that is changed in place.
pytestmark = pytest.mark.filterwarnings("ignore:Plain JAX had kept the old contents")

ERRORS = {"fail": subject.Planned, "lane": sv.TraceError, "size": sv.ShapeError}


@contextlib.contextmanager
def tuned(on):
    """These programs are tiny, so the thresholds are lowered until they pack and donate."""
    sizes = {"PACK_FROM_COUNT": 2, "PACK_UP_TO_BYTES": 16, "DONATE_FROM_BYTES": 4}
    sizes |= {"FEWEST_OF_ONE_FORMULA": 2, "PACK_FROM_SHARE": 0}
    with sv.configure(donation=on, packing=on), mock.patch.multiple(ports, **sizes):
        yield


def apply_change(change, model, setting, state, config):
    kind, place = change
    if kind == "look":
        model.at(place).value.block_until_ready()
    elif kind == "assign":
        model.at(place)[...] = 0.25
        return oracle.put(state, place, 0.25)
    elif kind == "mode":
        config.training = model.train(not model.training).training
    elif kind == "gain":
        config.gain = model.gain = model.gain - 0.75
    elif kind == "setting":
        config.setting += 0.5
        setting.change(config.setting)
    elif kind == "unread":
        setting.change_others()
    elif kind == "fail":
        config.failing = model.failing = not model.failing
    elif kind == "append":
        model.layers.append(sv.Variable(jnp.ones(4)))
        config.layers += 1
        return state | {f"layer{config.layers - 1}": jnp.ones(4)}
    elif kind == "rebind":
        model.c = sv.TrainVar(jnp.full(4, 2.0))
        return state | {"c": jnp.full(4, 2.0)}
    elif kind == "resize":
        model.hidden = resized = jnp.zeros((5 - len(state["hidden"]), 4))
        return state | {"hidden": resized}
    return state


def assert_same(actual, expected):
    for name, value in expected.items():
        if name == "rng":
            assert actual[name] == value
        else:
            np.testing.assert_allclose(actual[name], value, rtol=2e-3, atol=2e-3, err_msg=name)


def with_quiet_calls(changes):
    """A call after no change shows how many traces a program needs anyway, as for a new lambda.

    It also makes the next call a warm one, which has checks of its own. Chance seldom puts a new
    setting there, so every program ends with one.
    """
    quiet = "none", "a"
    for change in quiet, *changes, quiet, ("setting", "a"):
        if change[0] == "unread":
            yield quiet
        yield change


def check(case):
    statement, changes, is_tuned, setting_name = case
    state, config, x = oracle.first_state(), oracle.Config(), jnp.linspace(-1, 1, 4)
    model = subject.Model(state)
    setting = python_state.Setting(setting_name, model)
    call, kept = subject.build([statement], model, setting.read), []
    traces, earlier_traces = mock.Mock(wraps=cached_trace.stage_call), 0
    with tuned(is_tuned), mock.patch.object(cached_trace, "stage_call", traces):
        for change in with_quiet_calls(changes):
            earlier_traces = traces.call_count
            traces.reset_mock()
            state = apply_change(change, model, setting, state, config)
            if change[0] == "look":
                kept.append((model.state(), state))
            refusals = oracle.refusals([statement], config, len(state["hidden"]))
            if refusals:
                with pytest.raises(tuple(ERRORS[name] for name in refusals)):
                    call(x, 0)
            else:
                state, expected = oracle.run([statement], state, x, config)
                assert_same({"output": call(x, 0)}, {"output": expected})
            if change[0] == "unread":
                assert traces.call_count <= earlier_traces
    for actual, expected in [*kept, (model.state(), state)]:
        assert_same(actual, expected)


def search(count, phases, seed, tried=None, settings=tuple(python_state.SETTINGS)):
    """`tried` gains each case before it is checked."""
    tried = [] if tried is None else tried

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs.cases(settings))
    def law(case):
        tried.append(case)
        check(case)
        if len(tried) % 500 == 0:
            print(len(tried), "programs agree", flush=True)
            jax.clear_caches()  # each executable takes several of the system's memory maps

    law()
    return len(tried)


def test_the_law(request):
    if "STATEVAR_PROGRAMS" in os.environ:  # a long run compiles as users do
        request.getfixturevalue("optimized")
    count, seed = int(os.getenv("STATEVAR_PROGRAMS", "60")), int(os.getenv("STATEVAR_SEED", "0"))
    assert search(count, [hypothesis.Phase.generate, hypothesis.Phase.shrink], seed) >= count


@pytest.mark.parametrize(
    "body",
    [
        [("vmap", [("shard_map", [("draw", "a")])]), ("draw", "a")],
        [("bump", "a"), ("jit", [("shard_map", [("jvp", [("read", "a")])])])],
        [("plain_checkpoint", [("setting", "a")]), ("setting", "a")],
    ],
)
def test_programs_that_only_a_long_search_finds(body):
    check((("jit", body), [("setting", "a")] * 2, False, "numpy"))


def _dropping_a_write(cells, values, _write_all=access.write_all, **options):
    cells, values = list(cells), list(values)
    keep = max(len(cells) - 1, 1)
    _write_all(cells[:keep], values[:keep], **options)


def _same_key_for_all(keys, lane, _fork=batching.fork):
    return _fork(keys, lane * 0)


def _blind_to_numbers(self, value, _value=fingerprint.Fingerprint._value):
    return None if isinstance(value, float | np.floating | np.ndarray) else _value(self, value)


FAULTS = {
    "guards always hold": (guards.Guards, "hold", lambda self, frame: True),
    "nothing is polled": (guards, "compile_poll", lambda *_: lambda: True),
    "globals are not watched": (
        places,
        "GLOBAL",
        places.GLOBAL._replace(source="0", if_present=None),
    ),
    "NumPy contents are not watched": (expectations.Contents, "holds", lambda *_: True),
    "classes are not watched": (places, "class_step", lambda member: places.CLASS),
    "all of a dict is watched": (operands, "by_method", lambda *_: None),
    "JAX keeps old values": (_jax, "forget_values", lambda: None),
    "dicts are sorted": (trees.Structure, "is_sorted", lambda self: True),
    "a write is dropped": (access, "write_all", _dropping_a_write),
    "lanes share a key": (batching, "fork", _same_key_for_all),
    "a pack misses an assignment": (buffers.PackRow, "release", lambda self: None),
    "a read array is donated": (buffers.Owned, "share", lambda self, cell: self.array),
    "executables are mixed up": (fingerprint.Fingerprint, "_value", _blind_to_numbers),
}
#: A fault in one kind of guard shows only if the setting is kept in such a place.
SHOWN_BY = {
    "NumPy contents are not watched": ["numpy"],
    "classes are not watched": ["class attribute"],
    "all of a dict is watched": ["dict to a helper"],
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_search_catches_a_planted_fault(fault, monkeypatch):
    monkeypatch.setattr(executable, "_shared", type(executable._shared)())
    monkeypatch.setattr(*FAULTS[fault])
    tried = []
    with pytest.raises((AssertionError, RuntimeError, pytest.fail.Exception)):
        search(
            1000,
            [hypothesis.Phase.generate],
            seed=0,
            tried=tried,
            settings=SHOWN_BY.get(fault, ["global"]),
        )
    monkeypatch.undo()
    check(tried[-1])  # so it was the fault that made this program fail
