import contextlib
import io
import random
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statevar as sv
from tests.reports.models import (
    GPT2,
    BatchNorm,
    Dropout,
    Linear,
    Net,
    ResNet18,
    UNet,
    spec,
    weights,
)

X = spec(2, 4)


def net(forward, names="abc", **members):
    return Net(forward, **{name: Linear(4, 4) for name in names}, **members)


def flow(model, *inputs, **options):
    found = sv.summary(model, *inputs, **options)
    assert sum(row.params for row in found.rows) == found.total_params
    return [(row.path, *row.previous) for row in found.rows]


def test_rows_and_totals():
    model = Net(lambda m, x: m.bn(m.fc(x)), fc=Linear(4, 3), bn=BatchNorm(3), rng=sv.RandomState(0))
    found = sv.summary(model, np.ones((2, 4)))
    assert [(r.path, r.type, r.output_shape, r.params, r.previous) for r in found.rows] == [
        ("fc", "Linear", (2, 3), 15, ("input",)),
        ("bn", "BatchNorm", (2, 3), 12, ("fc",)),
    ]
    assert (found.total_params, found.trainable_params, found.non_trainable_params) == (27, 21, 6)
    assert (found.total_bytes, found.trainable_bytes, found.non_trainable_bytes) == (108, 84, 24)
    assert "Non-trainable params: 6 (24 Bytes)" in str(found)


def test_resnet_18_has_the_published_count():
    found = sv.summary(sv.eval_shape(ResNet18), spec(1, 224, 224, 3))
    assert (found.trainable_params, found.non_trainable_params) == (11_689_512, 9_600)
    rows = {row.path: row for row in found.rows}
    assert rows["blocks.7"].output_shape == (1, 7, 7, 512)
    assert rows["blocks.3.conv1"].previous == ("blocks.2.bn2", "blocks.2.down.1")


def test_gpt_2_has_the_published_count_and_nothing_is_compiled(compilations):
    found = sv.summary(sv.eval_shape(GPT2), spec(1, 16, dtype=jnp.int32))
    assert found.total_params == found.trainable_params == 124_439_808
    final_norm, head = found.rows[-2:]
    assert (head.path, head.method, head.params, head.call) == ("wte", "attend", 0, 2)
    assert len(final_norm.previous) == 2 + 2 * 12
    assert "all that feeds h.11.ln2, h.11.out" in str(found)
    assert not compilations


def test_a_billion_parameters_stay_abstract():
    before = sum(array.nbytes for array in jax.live_arrays())
    model = sv.eval_shape(lambda: Net(lambda m, x: m.a(x), a=Linear(40_000, 60_000)))
    found = sv.summary(model, spec(8, 40_000))
    assert (found.total_params, found.total_bytes) == (2_400_060_000, 9_600_240_000)
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 1000


@pytest.mark.parametrize("seed", range(10))
def test_previous_matches_a_random_wiring(seed):
    rng = random.Random(seed)
    wiring = [sorted(rng.sample(range(i + 1), rng.randint(1, min(i + 1, 3)))) for i in range(7)]
    joins = [sum, lambda xs: jnp.concatenate(xs, 1)[:, :4], lambda xs: jax.nn.gelu(sum(xs))]
    wrappers = [lambda f: f, sv.jit, sv.remat, sv.vmap, lambda f: lambda x: sv.for_loop(f, x)]

    def forward(m, x):
        values = [x]
        for layer, sources in zip(m.layers, wiring, strict=True):
            values.append(
                rng.choice(wrappers)(layer)(rng.choice(joins)([values[i] for i in sources]))
            )
        return values[-1]

    names = ["input", *(f"layers.{i}" for i in range(7))]
    expected = [(names[i + 1], *(names[s] for s in sources)) for i, sources in enumerate(wiring)]
    assert flow(Net(forward, layers=[Linear(4, 4) for _ in wiring]), X) == expected


def test_skip_connections_of_a_u_net():
    rows = flow(sv.eval_shape(UNet), spec(1, 8, 8, 3), depth=1)
    assert rows[3:5] == [("up.0", "down.1", "middle"), ("up.1", "down.0", "up.0")]


def test_one_function_on_separate_values_mixes_nothing():
    def forward(m, x):
        p, q = (jax.nn.gelu(layer(x)) for layer in (m.a, m.b))
        q, p = jax.jit(lambda u, v: (v * 2, u + 1))(p, q)
        return m.c(p), m.d(q)

    assert flow(net(forward, "abcd"), X)[2:] == [("c", "a"), ("d", "b")]


def test_several_inputs_and_outputs():
    def forward(m, x, batch, flag, *, mask):
        assert flag is True
        assert list(batch) == ["z", "a"]
        return m.pair(m.a(x), m.b(batch["a"] * mask))

    pair = Net(lambda m, p, q: {"sum": p + q, "both": (p, q[0]), "name": "text"})
    inputs = X, {"z": spec(7), "a": X}, True
    a, b, last = sv.summary(net(forward, "ab", pair=pair), *inputs, kwargs={"mask": X}).rows
    assert (a.previous, b.previous) == (("input[0]",), ("input[1]['a']", "input['mask']"))
    assert last.output_shape == {"sum": (2, 4), "both": [(2, 4), (4,)]}


def test_a_variable_as_input():
    assert flow(net(lambda m, x: m.a(x), "a"), sv.Variable((2, 4))) == [("a", "input")]


def test_a_layer_called_twice_and_tied_weights_count_once():
    model = net(lambda m, x: m.b(m.a(m.a(x))), "ab")
    del model.b.w
    model.b.w = model.a.w
    found = sv.summary(model, X)
    assert [(r.path, r.call, r.params, r.shared_params) for r in found.rows] == [
        ("a", 1, 20, 0),
        ("a", 2, 0, 20),
        ("b", 1, 4, 16),
    ]
    assert found.total_params == sv.summary(model).total_params == 24
    assert str(found).splitlines()[4].split() == [
        "b",
        "(Linear)",
        "(2,",
        "4)",
        "4",
        "(shared)",
        "72",
        "a#2",
    ]


def test_an_identity_layer_is_on_its_own_branch_only():
    model = net(lambda m, x: (m.a(m.drop(x)), m.b(x)), "ab", drop=Dropout(sv.RandomState(0))).eval()
    assert flow(model, X) == [("drop", "input"), ("a", "drop"), ("b", "input")]


def test_random_streams_and_running_means_are_no_dataflow():
    rng = sv.RandomState(0)

    def forward(m, x, y):
        return m.bn(m.p(x)), m.bn(m.q(y))

    model = Net(forward, p=Dropout(rng), q=Dropout(rng), bn=BatchNorm(4))
    assert flow(model, X, X) == [("p", "input[0]"), ("bn", "p"), ("q", "input[1]"), ("bn", "q")]


class Neurons(sv.Module):
    def __init__(self):
        self.v = sv.Variable((4,))

    def update(self, current):
        self.v += current

    def size(self):
        return 4


def test_dataflow_through_variables_and_named_methods():
    def forward(m, xs):
        def step(x):
            m.first.update(x * m.first.size() + m.second.v)
            m.second.update(m.a(m.first.v))

        sv.for_loop(step, xs)

    rows = sv.summary(net(forward, "a", first=Neurons(), second=Neurons()), X).rows
    assert [(r.path, r.method, r.previous, r.carried, r.repeats) for r in rows] == [
        ("first", "update", ("input",), ("second",), 2),
        ("a", "__call__", ("first",), (), 2),
        ("second", "update", ("a",), (), 2),
    ]
    assert flow(Neurons(), spec(4), method="update") == [("", "input")]


def test_a_scan_over_a_stack_of_layers():
    def forward(m, x):
        return m.b(sv.scan(lambda h, layer: (layer(h), None), m.a(x), m.stack)[0])

    stack = sv.vmap(lambda: Linear(4, 4), axis_size=5)()
    _, row, last = sv.summary(net(forward, "ab", stack=stack), X).rows
    assert (row.params, row.repeats, row.previous, row.carried) == (100, 5, ("a",), ("stack",))
    assert last.previous == ("stack",)


def test_a_value_that_a_loop_delays_keeps_its_source():
    def forward(m, xs):
        zeros = jnp.zeros(4)
        return m.b(sv.scan(lambda c, x: ((m.a(x), c[0]), c[1]), (zeros, zeros), xs)[1])

    assert flow(net(forward, "ab"), X) == [("a", "input"), ("b", "a")]


def test_a_layer_in_a_shard_map_shows_one_shard():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    specs = {"mesh": mesh, "in_specs": jax.P("d"), "out_specs": jax.P("d")}
    model = net(lambda m, x: m.b(sv.shard_map(m.a, **specs)(x)), "ab")
    rows = sv.summary(model, spec(16, 4)).rows
    assert [(r.output_shape, *r.previous) for r in rows] == [((2, 4), "input"), ((16, 4), "a")]


def test_a_body_that_is_traced_twice_has_one_row():
    model = net(lambda m, xs: sv.scan(lambda c, x: (c + m.a(x).sum(), None), 0, xs), "a")
    assert flow(model, X) == [("a", "input")]


def test_vmap_shows_one_lane():
    (row,) = sv.summary(net(lambda m, x: sv.vmap(m.a)(x), "a"), spec(3, 4)).rows
    assert (row.output_shape, row.repeats) == ((4,), 3)


def test_branches_and_while_loops():
    def forward(m, x):
        y = sv.cond(x.sum() > 0, m.a, m.b, x)
        return sv.while_loop(lambda h: h.sum() < 1, m.c, y)

    assert flow(net(forward), X) == [("b", "input"), ("a", "input"), ("c", "input", "b", "a")]


def test_the_backward_pass_is_no_layer_call():
    model = net(lambda m, x: m.c(sv.grad(lambda x: sv.jit(m.b)(m.a(x)).sum() ** 2)(x)))
    a, b, c = flow(model, X)
    assert (a, b) == (("a", "input"), ("b", "a"))
    assert "b" in c[1:]


class Doubler(sv.Module):
    def __call__(self, x):
        return x * 2


def test_warm_caches_hide_no_call_and_keep_no_mark():
    class Jitted(Linear):
        @sv.jit
        def __call__(self, x):
            return super().__call__(x)

    model = Net(lambda m, x: m.a(plain(plain(x))), a=Jitted(4, 4), double=Doubler())
    plain = jax.jit(lambda x: model.double(x))
    expected = [("double", "input"), ("double", "double"), ("a", "double")]
    assert flow(model, X) == expected
    assert "statevar_call" not in str(sv.make_jaxpr(model)(X))
    model(jnp.ones((2, 4)))
    assert flow(model, X) == expected


def test_a_block_with_weights_of_its_own_is_a_source():
    block = Net(lambda m, x: m.inner(x) @ m.w, inner=Doubler(), w=weights(4, 4))
    model = net(lambda m, x: m.a(m.block(x) + m.bias), "a", block=block, bias=weights(4))
    rows = [("", "input"), ("block", "input"), ("block.inner", "input"), ("a", "block")]
    assert flow(model, X) == rows


def test_depth_and_layers_that_are_not_called():
    model = Net(lambda m, x: m.block(x), block=net(lambda m, x: m.b(m.a(x))), spare=net(None, "a"))

    def counts(*inputs, **options):
        return [(r.path, r.params) for r in sv.summary(model, *inputs, **options).rows]

    inner = [("block", 0), ("block.a", 20), ("block.b", 20), ("block.c", 20)]
    assert counts(X) == [*inner, ("spare.a", 20)]
    assert counts() == [*inner, ("spare", 0), ("spare.a", 20)]
    assert counts(X, depth=1) == counts(depth=1) == [("block", 60), ("spare", 20)]
    assert counts(X, depth=0) == counts(depth=0) == [("", 80)]


def test_shared_modules_parent_links_and_containers():
    model = net(lambda m, x: m.b(m.alias[0](x)), "ab")
    model.alias, model.a.parent = [model.a], model
    assert flow(model, X) == [("a", "input"), ("b", "a")]
    assert flow({"x.y": Linear(1, 1), "w": weights(2)}) == [("",), ("x.y",)]


def test_nothing_changes_even_when_the_model_raises():
    def forward(m, x):
        return m.fc(m.drop(m.bn(x)))

    model = Net(forward, bn=BatchNorm(4), drop=Dropout(sv.RandomState(0)), fc=Linear(4, 1))
    before, methods = sv.variables(model).list_data(), dict(vars(Linear))
    sv.summary(model, jnp.ones((2, 4)))
    model.fc = Linear(5, 1)
    with pytest.raises(TypeError, match="contracting"):
        sv.summary(model, jnp.ones((2, 4)))
    assert all(a is b for a, b in zip(before[:5], sv.variables(model).list_data(), strict=False))
    assert vars(Linear) == methods


def test_other_threads_run_and_summarise_meanwhile():
    other, seen, method = net(lambda m, x: m.b(m.c(x)), "bc"), [], Linear.__call__

    def meanwhile():
        seen.extend([Linear.__call__ is method, model.a(jnp.ones(4)), flow(other, X)])

    def forward(m, x):
        y = m.a(x)
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        return m.b(y)

    model = net(forward, "ab")
    assert flow(model, X) == [("a", "input"), ("b", "a")]
    assert seen[0]
    np.testing.assert_allclose(seen[1], 0.5, rtol=1e-6)
    assert seen[2] == [("c", "input"), ("b", "c")]
    assert vars(Linear)["__call__"] is method


@pytest.mark.parametrize("positions", [(0.25, 0.5, 0.75, 1), (20, 40, 60, 80)])
def test_positions_are_fractions_or_columns(positions, capsys):
    model = Net(lambda m, x: m.layers["z" * 30](x), layers={"z" * 30: Linear(4, 4)})
    sv.print_summary(model, X, line_length=80, positions=positions)
    header, rule, *lines = capsys.readouterr().out.splitlines()
    assert (header.index("Output Shape"), header.index("Previous Layer")) == (20, 60)
    assert rule == "=" * 80
    assert "".join(lines).count("z") == 30
    assert max(map(len, lines)) == 80


def test_names_stay_text(capsys):
    model = {"<b>[red]\x1b[2J": Linear(1, 1)}
    sv.print_summary(model)
    assert "<b>[red]\\x1b[2J (Linear)" in capsys.readouterr().out
    assert "&lt;b&gt;[red]" in sv.summary(model)._repr_html_()


def test_a_notebook_gets_html_unless_output_is_redirected(monkeypatch):
    class Stream(io.StringIO):
        parent_header = None

    shown = []
    display = types.SimpleNamespace(display=lambda bundle, raw: shown.append(bundle))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    for stream in (Stream(), io.StringIO()):
        with contextlib.redirect_stdout(stream):
            sv.print_summary(Linear(1, 1))
    assert [bundle["text/html"][:7] for bundle in shown] == ["<table>"]
    assert "Total params: 2" in stream.getvalue()


def test_bad_arguments():
    with pytest.raises(ValueError, match="four numbers"):
        sv.print_summary(Linear(1, 1), positions=(0.5, 1))
    with pytest.raises(ValueError, match="must rise"):
        sv.print_summary(Linear(1, 1), positions=(50, 40, 60, 80))
    with pytest.raises(ValueError, match="depth"):
        sv.summary(Linear(1, 1), depth=-1)
    with pytest.raises(TypeError, match="method="):
        sv.summary(Neurons(), X)
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        sv.summary(Linear(4, 4), (2, 5))


def test_weights_that_the_model_has_no_path_to_are_not_left_out_silently():
    outside = Linear(4, 4)
    with pytest.warns(UserWarning, match="no path to, such as TrainVar"):
        assert sv.summary(net(lambda m, x: m.a(outside(x)), "a"), X).total_params == 20
