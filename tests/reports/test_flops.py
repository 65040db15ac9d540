"""FLOPs against formulas and XLA's own count, and what `summary` says of special variables."""

import brainunit as u
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from flax import nnx
from jax.experimental import sparse

import statevar as sv
from examples import finetune
from tests.reports.models import Linear, Net, spec

DENSE = 2 * 2 * 4 * 4 + 2 * 4


def test_each_layer_has_its_own_and_loops_and_lanes_multiply():
    def forward(m, x):
        x, _ = sv.scan(lambda x, _: (m.looped(x), None), m.once(x), length=5)
        return jax.nn.relu(sv.vmap(m.mapped)(jnp.stack([x] * 3)))

    model = Net(forward, **{name: Linear(4, 4) for name in ("once", "looped", "mapped", "idle")})
    found = sv.summary(model, spec(2, 4))
    assert [row.flops for row in found.rows] == [DENSE, 5 * DENSE, 3 * DENSE, None]
    assert found.total_flops == 9 * DENSE + 3 * 2 * 4
    assert sv.summary(model, spec(2, 4), depth=0).rows[0].flops == found.total_flops
    assert sv.summary(model).total_flops is None


def test_a_convolution_agrees_with_xla():
    conv = nnx.Conv(4, 6, (3, 3), 2, padding="VALID", feature_group_count=2, rngs=nnx.Rngs(0))
    conv.bias[...] += 1  # or XLA would drop the addition
    x = jnp.ones((2, 9, 9, 4))
    expected = jax.jit(lambda x: conv(x)).lower(x).cost_analysis()["flops"]
    assert sv.summary(sv.from_nnx(conv), x).total_flops == expected


def test_resnet18_has_the_published_count():
    model = nnx.eval_shape(lambda: finetune.ResNet(finetune.WIDTHS, 1000, nnx.Rngs(0)))
    found = sv.summary(sv.from_nnx(model).eval(), spec(1, 224, 224, 3))
    assert found.total_flops / 2 == pytest.approx(1.82e9, rel=0.01)  # multiply-adds


def test_special_variables_are_shown(capsys):
    model = Net(lambda m, x: m.b(m.a(x)), a=sv.freeze(Linear(4, 4)), b=Linear(4, 4))
    sv.freeze(model.b.w)
    model.rate = sv.TrainVar(1.0, transform=sv.positive(), prior=dist.Gamma(1.0))
    model.voltage, model.links = sv.Variable(1.0 * u.mV), sv.Variable(sparse.eye(2))
    sv.print_summary(model, spec(2, 4))
    text = capsys.readouterr().out
    for part in ("20 (frozen)", "20 (partly frozen)", "of which 36 are frozen", "voltage: in mV"):
        assert part in text
    assert "rate: positive(lower=0.0), prior Gamma" in text and "BCOO of data, indices" in text


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False), 200**3 / 3),
        (jnp.linalg.qr, 8 * 200**3 / 3),
        (jnp.linalg.eigh, 9 * 200**3),
        (jnp.linalg.svd, 21 * 200**3),
        (lambda a: jnp.linalg.solve(a, a[0]), 2 * 200**3 / 3),
        (jnp.fft.fft2, 5 * 200**2 * 15.29),
    ],
)
def test_decompositions_have_the_textbook_counts(function, expected):
    found = sv.summary(Net(lambda _, a: function(a)), spec(200, 200))
    assert found.total_flops == pytest.approx(expected, rel=0.05) and not found.uncounted


def test_what_cannot_be_counted_is_marked():
    def on_host(x):
        return jax.pure_callback(abs, x, x)

    found = sv.summary(Net(lambda _, x: on_host(x)), spec(2, 4))
    assert (found.total_flops, found.uncounted) == (None, ("pure_callback",))
    found = sv.summary(Net(lambda m, x: on_host(m.a(x)), a=Linear(4, 4)), spec(2, 4))
    assert f"Total FLOPs: {DENSE} + ?" in str(found) and "pure_callback" in str(found)


def test_everyday_functions_are_all_counted():
    def forward(_, x):
        slope = jax.grad(lambda x: jnp.tanh(x).sum())(x)
        return jnp.einsum("ij,kj", x, slope), jnp.nonzero(x, size=2), jnp.ldexp(x, 2)

    assert sv.summary(Net(forward), spec(2, 4)).uncounted == ()
