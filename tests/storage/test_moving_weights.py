"""Loading weights into a model of another layout, and giving them back as they came."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import statevar as sv
from statevar.checkpoints.formats import safetensors_io
from statevar.cli import main
from tests.storage.checkpoint_helpers import bits, flip

# Over ten layers, so that an order by name would be wrong.
STACK = np.arange(12 * 8 * 2, dtype=np.float32).reshape(12, 8, 2)
LAYERS = {f"layers.{i}.w": row for i, row in enumerate(STACK)}


def stacked(shape=STACK.shape):
    return {"layers": {"w": sv.TrainVar(shape)}}


def unrolled(count=12, shape=(8, 2)):
    return {"layers": [{"w": sv.TrainVar(shape)} for _ in range(count)]}


@pytest.mark.parametrize("spec", [None, ("x",), (None, "x")])
def test_layers_fill_a_stack_and_a_stack_fills_layers(tmp_path, spec):
    mesh = jax.make_mesh((4,), ("x",))
    sharding = spec and jax.NamedSharding(mesh, jax.P(*spec))
    target = stacked(jax.ShapeDtypeStruct(STACK.shape, STACK.dtype, sharding=sharding))
    assert sv.restore(LAYERS, target, restack=True).restored == ["layers.w"]
    assert_array_equal(target["layers"]["w"], STACK)
    assert spec is None or target["layers"]["w"].sharding == sharding
    sv.save(tmp_path / "c", target)
    sv.restore(tmp_path / "c", layers := unrolled(), restack=True)
    assert_array_equal([layer["w"] for layer in layers["layers"]], STACK)


def test_convert_gets_one_layer_at_a_time():
    options = {"restack": True, "convert": lambda path, array: array.T}
    sv.restore(LAYERS, target := stacked((12, 2, 8)), **options)
    assert_array_equal(target["layers"]["w"], STACK.transpose(0, 2, 1))
    sv.restore({"layers.w": STACK}, layers := unrolled(shape=(2, 8)), **options)
    assert_array_equal(layers["layers"][11]["w"], STACK[11].T)


def test_scalars_keys_and_other_indices_in_the_path(tmp_path):
    def layer(i):
        return {
            "gain": sv.TrainVar(float(i)),
            "rng": sv.RandomState(i),
            "mlp": [sv.TrainVar(-1.0 * i)],
        }

    layers = [layer(i) for i in range(3)]
    sv.save(tmp_path / "c", {"blocks": layers})
    rng = sv.RandomState(jax.random.split(jax.random.key(9), 3))
    stack = {"gain": sv.TrainVar(3), "rng": rng, "mlp": [sv.TrainVar(3)]}
    sv.restore(tmp_path / "c", {"blocks": stack}, restack=True)
    assert (stack["gain"].tolist(), stack["mlp"][0].tolist()) == ([0, 1, 2], [0, -1, -2])
    sv.save(tmp_path / "d", {"blocks": stack})
    sv.restore(tmp_path / "d", {"blocks": (again := [layer(7) for _ in layers])}, restack=True)
    assert bits(again) == bits(layers)


@pytest.mark.parametrize(
    ("stored", "target", "message"),
    [
        (LAYERS, stacked((11, 8, 2)), r"stored \(12, 8, 2\), target \(11, 8, 2\)"),
        ({k: v for k, v in LAYERS.items() if ".5." not in k}, stacked((11, 8, 2)), "Missing"),
        (LAYERS | {"layers.3.w": STACK[3, :1]}, stacked(), r"'layers.3.w' is float32\[1, 2\]"),
        ({"layers.w": STACK}, unrolled(11), r"\(12, 8, 2\), into the target's 11 layers"),
        ({"layers.w": STACK}, unrolled(13), "13 layers"),
    ],
)
def test_another_number_of_layers_is_refused(stored, target, message):
    with pytest.raises(sv.CheckpointError, match=message):
        sv.restore(stored, target, restack=True)
    assert not any(variable.any() for variable in sv.variables(target).values())


@pytest.mark.parametrize(
    ("stored", "target", "given"),
    [
        (LAYERS, stacked(), {}),
        ({"layers.w": STACK}, unrolled(), {}),
        ({f"net.{path}": a for path, a in LAYERS.items()}, stacked(), {}),
        ({"net.h.w": STACK}, unrolled(), {}),
        (LAYERS, {"model": unrolled()}, {}),
        (
            {"a.w": 1.0, "b.w": 2.0},
            {n: {"w": sv.TrainVar(0.0)} for n in "xy"},
            {"rename": {"a": "x"}},
        ),
    ],
)
def test_the_hint_works(stored, target, given):
    with pytest.raises(sv.CheckpointError) as raised:
        sv.restore(stored, target, **given)
    hint = re.search(r"Did you mean (.*)\? That", str(raised.value))[1]
    keywords = ast.parse(f"f({hint})").body[0].value.keywords
    sv.restore(stored, target, **given | {k.arg: ast.literal_eval(k.value) for k in keywords})
    assert all(variable.any() for variable in sv.variables(target).values())


def test_rows_that_differ_cannot_fill_a_tie():
    tied = {"layers": [{"w": sv.TrainVar(2)}] * 3}
    with pytest.raises(sv.CheckpointError, match=r"'layers.w\[0\]' and 'layers.w\[1\]' differ"):
        sv.restore({"layers.w": STACK[:3, 0]}, tied, restack=True)
    sv.restore({"layers.w": np.ones((3, 2), np.float32)}, tied, restack=True)
    assert tied["layers"][2]["w"].tolist() == [1, 1]


def test_two_numbers_in_a_path_are_told_apart_by_the_shape():
    def grid(rows, columns):
        return {"l": [[sv.TrainVar(0.0) for _ in range(columns)] for _ in range(rows)]}

    def stacks(count, rows):
        return {"l": [sv.TrainVar(rows) for _ in range(count)]}

    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    sv.restore({"l.0": values[0], "l.1": values[1]}, layers := grid(2, 3), restack=True)
    assert_array_equal(layers["l"], values)
    sv.restore(sv.variables(layers).dict_data(), target := stacks(2, 3), restack=True)
    assert_array_equal(target["l"], values)
    for stored, target in [(stacks(2, 2), grid(2, 2)), (grid(2, 2), stacks(2, 2))]:
        with pytest.raises(sv.CheckpointError, match=r"'l\.\*\.0' or 'l\.0\.\*'"):
            sv.restore(sv.variables(stored).dict_data(), target, restack=True)


def test_layers_of_several_shapes_can_be_skipped():
    stored = LAYERS | {"layers.3.w": STACK[3, :1], "gain": 2.0}
    target = stacked() | {"gain": sv.TrainVar(0.0)}
    report = sv.restore(stored, target, restack=True, skip_mismatched=True)
    assert (report.restored, report.mismatched, target["gain"]) == (["gain"], ["layers.w"], 2)


def test_a_step_is_not_replaced_by_its_restacked_form(tmp_path):
    with sv.Checkpointer(tmp_path, unrolled()) as run:
        run.save(1)
    run = sv.Checkpointer(tmp_path, stacked())
    run.restore(restack=True)
    with pytest.raises(sv.CheckpointError, match="Cannot replace step 1"):
        run.save(1)


def test_convert_gets_the_same_path_of_a_tie_both_ways(tmp_path):
    def convert(path, array):
        return array.T if path == "embed" else array

    model = dict.fromkeys(["embed", "head"], sv.TrainVar(STACK[0, :2]))
    file = tmp_path / "m.safetensors"
    sv.save_safetensors(file, model, rename={"head": "lm_head"}, convert=convert)
    sv.restore(file, model, rename={"lm_head": "head"}, convert=convert)
    assert_array_equal(model["head"], STACK[0, :2])


def test_convert_may_give_either_byte_order(tmp_path):
    file = tmp_path / "m.safetensors"
    sv.save_safetensors(file, {"w": sv.TrainVar(STACK)}, convert=lambda _, a: a.astype(">f4"))
    assert_array_equal(sv.load_arrays(file)["w"], STACK)


def test_no_hint_leads_to_a_wrong_shape():
    with pytest.raises(sv.CheckpointError) as raised:
        sv.restore(LAYERS, stacked((5, 8, 2)))
    assert "did you mean" not in str(raised.value).lower()


def test_skip_mismatched(tmp_path):
    def make(value, classes):
        pair = sv.Variable({"a": jnp.full(2, value), "b": jnp.full(classes, value)})
        return {
            "body": sv.TrainVar(value),
            "head": sv.TrainVar(jnp.full(classes, value)),
            "pair": pair,
        }

    with sv.Checkpointer(tmp_path, make(1.0, 3)) as run:
        run.save(1)
    report = sv.restore(tmp_path, target := make(0.0, 5), skip_mismatched=True)
    assert (report.restored, report.mismatched) == (["body"], ["head", "pair.a", "pair.b"])
    assert (target["body"], target["head"].sum(), target["pair"].value["a"].sum()) == (1, 0, 0)
    run = sv.Checkpointer(tmp_path, target)
    assert run.restore(skip_mismatched=True) == 1
    with pytest.raises(sv.CheckpointError, match="Cannot replace step 1"):
        run.save(1)


def test_weights_go_back_as_they_came(tmp_path):
    original = {f"model.{path}": row for path, row in LAYERS.items()} | {"lm_head": STACK[0]}
    safetensors.numpy.save_file(original, tmp_path / "in.safetensors")
    tied = sv.TrainVar((2, 8))
    model = stacked((12, 2, 8)) | {"embed": tied, "head": tied}

    def transpose(path, array):
        return array.T

    def stored_name(path):
        return {"layers.w": [f"model.{name}" for name in LAYERS], "head": "lm_head"}.get(path)

    rename = {"model": "", "lm_head": "head"}
    sv.restore(tmp_path / "in.safetensors", model, rename=rename, restack=True, convert=transpose)
    sv.save_safetensors(tmp_path / "out.safetensors", model, rename=stored_name, convert=transpose)
    for exported in (safetensors.numpy.load_file, sv.load_arrays):
        found = exported(tmp_path / "out.safetensors")
        assert {k: v.tobytes() for k, v in found.items()} == {
            k: v.tobytes() for k, v in original.items()
        }


def test_rename_picks_the_name_of_a_tie(tmp_path):
    model = dict.fromkeys(["embed", "head"], sv.TrainVar(jnp.ones(2)))
    sv.save_safetensors(file := tmp_path / "m.safetensors", model, rename={"head": "lm_head"})
    assert list(safetensors.numpy.load_file(file)) == ["lm_head"]
    sv.restore(file, target := {"embed": sv.TrainVar(2)})
    assert target["embed"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"stored": "a"}}, r"Did you mean rename=\{'a': 'stored'\}"),
        ({"rename": lambda path: "same"}, "'same' to both 'a' and 'b'"),
        ({"rename": lambda path: [path]}, "a string for each row"),
        ({"convert": lambda path, array: array.astype(object)}, "cannot hold 'a'"),
        ({"convert": lambda path, array: array.fill(0)}, "read-only"),
    ],
)
def test_mistakes_in_an_export(tmp_path, options, message):
    model = {name: sv.TrainVar(jnp.ones(2)) for name in "ab"}
    with pytest.raises((sv.CheckpointError, ValueError), match=message):
        sv.save_safetensors(tmp_path / "m.safetensors", model, **options)
    assert model["a"].all() and not list(tmp_path.iterdir())


def test_no_flipped_bit_of_our_safetensors_changes_what_is_read(tmp_path):
    model = {"w": sv.TrainVar(jnp.arange(4.0)), "rng": sv.RandomState(1)}
    sv.save_safetensors(file := tmp_path / "m.safetensors", model)
    assert main(["verify", str(file)]) == 0
    size, noticed = file.stat().st_size, []
    for position in range(size):
        flip(file, position)
        try:
            sv.restore(file, target := {"w": sv.TrainVar(4), "rng": sv.RandomState(0)})
        except sv.CheckpointError:
            noticed.append(position)
        else:
            assert bits(target) == bits(model)
        flip(file, position)
    assert noticed[-24:] == list(range(size - 24, size))


@pytest.mark.parametrize("block", [7, 64, 10_000])
def test_shards_of_a_safetensors_file_are_checked(tmp_path, monkeypatch, block):
    monkeypatch.setattr(safetensors_io, "_BLOCK_BYTES", block)
    sv.save_safetensors(file := tmp_path / "m.safetensors", sv.Variable(STACK))
    rows = jax.NamedSharding(jax.make_mesh((2, 2), ("x", "y")), jax.P("x", "y"))
    sv.restore(file, w := sv.Variable(jax.device_put(0 * STACK, rows)))
    assert_array_equal(w, STACK)
    flip(file, -STACK.nbytes // 2)
    with pytest.raises(sv.CheckpointError, match="does not match its checksum"):
        sv.restore(file, w)
