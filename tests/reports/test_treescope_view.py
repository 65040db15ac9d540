import jax
import jax.numpy as jnp
import treescope

import statevar as sv
from tests.reports.models import Linear, Net


def test_a_model_with_every_kind_of_member():
    state = sv.Variable((2, 3), batch_axis=0)
    model = Net(
        None,
        fc=Linear(2, 2),
        abstract=sv.eval_shape(lambda: Linear(5, 7)),
        view=sv.VariableView(state, 0),
        listed=sv.var_list([state]),
        named=sv.var_dict({"<script>x": sv.RandomState(0)}),
    )
    model.fc.parent = model
    text = treescope.render_to_text(model)
    for part in ("fc=Linear(", "w=TrainVar(", "batch_axis=0", "(5, 7)", "index=0", "RandomState("):
        assert part in text
    with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
        page = treescope.render_to_html(model, compressed=False)
    assert "arrayviz" in page
    assert "&lt;script&gt;x" in page


def test_looking_is_no_read():
    variable = sv.Variable(jnp.ones(2))
    with sv.VariableStack() as stack:
        treescope.render_to_text(variable)
    assert not stack
    texts = []
    jax.jit(lambda: texts.append(treescope.render_to_text(variable)))()
    assert "Variable(" in texts[0]


def test_repr_is_one_short_line():
    model = sv.Module()
    model.small, model.large = sv.TrainVar(0.5), sv.Variable((1000, 1000))
    model.layers, model.me = [sv.Module() for _ in range(100)], model
    assert repr(model) == (
        "Module(small=TrainVar(float32[], 0.5), large=Variable(float32[1000, 1000]), "
        f"layers=[{'Module(...), ' * 6}...], me=Module(...))"
    )
