"""Files that people edited, that are damaged, or that ask for more than they should."""

import ast
import copy
import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import statevar as sv
from tests.storage.model_examples import ALLOW, Box, Config, Plain, Point, assert_same, everything

KEPT = Path(__file__).parent / "model_files_v1"
BOX = "tests.storage.model_examples.Box"
HEAD = "format: statevar-model\nversion: 1\nweights: false\nmodel: "


@pytest.fixture
def load(tmp_path):
    def load(content, name="m.yaml", **options):
        if not isinstance(content, str | bytes):
            head = {"format": "statevar-model", "version": 1, "weights": False}
            content, name = json.dumps(head | {"model": content}), "m.json"
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return sv.load_model(tmp_path / name, **options)

    return load


def whole_floats_as_ints(text):
    return re.sub(r"\b([0-9]+)\.0\b", r"\1", text)


@pytest.mark.parametrize("format", ["json", "yaml"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        whole_floats_as_ints,
    ],
)
def test_an_editor_changes_nothing(load, format, edit):
    text = (KEPT / f"combined.{format}").read_text("utf-8")
    assert edit(text) != text
    assert_same(everything(), load(edit(text), f"m.{format}", allow=ALLOW))


def test_reordered_keys_change_nothing(load):
    data = json.loads((KEPT / "combined.json").read_bytes())
    assert_same(everything(), load(json.dumps(data, sort_keys=True), "m.json", allow=ALLOW))


def test_yaml_as_people_write_it(load):
    body = """  # settings
  a: &base {rate: 1e-3, size: 1_000, on: yes, day: 2026-01-01, text: "1e-3"}  # shared
  b: {<<: *base, size: .5E+1}
"""
    base = {"rate": 0.001, "size": 1000, "on": True, "day": "2026-01-01", "text": "1e-3"}
    assert_same({"a": base, "b": base | {"size": 5.0}}, load(f"---\n{HEAD}{body}", "m.yml"))


def test_edits_take_effect(tmp_path):
    model = Box(tau=0.5, w=sv.TrainVar(1.0), bias=sv.Variable(7.0))
    model.optimizer = sv.Optimizer(model, optax.sgd, learning_rate=0.25)
    sv.save_model(tmp_path / "m", model, format="yaml")
    file = tmp_path / "m" / "model.yaml"
    text = file.read_text().replace("tau: 0.5", "tau: 2\n  added: 3").replace("0.25", "1e-1")
    file.with_suffix(".yml").write_text(text.replace('$stored: "weights/bias"', "$value: 4"))
    file.unlink()
    loaded = sv.load_model(tmp_path / "m")
    loaded.optimizer.update({"w": 1.0})
    assert_same([2.0, 3, 4.0], [loaded.tau, loaded.added, loaded.bias.item()])
    assert loaded.w == np.float32(0.9)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"weights": true,', '"weights": true', "line 5, column 3"),
        ('"weights": true,', '"weights": true, "weights": true,', "line 4.*'weights'.*twice"),
        ('"version": 1', '"version": 2', "version 2.*upgrade"),
        ('"rng":', '"rgn":', "at model, .*'rng' is missing, and 'rgn' is new"),
        ('"$batch_axis"', '"$batchaxis"', r"model\.v, .*did you mean '\$batch_axis'"),
        ('"$batch_axis": 0', '"$batch_axis": 2', r"model\.v, .*out of range"),
        ('"$shape": [2, 3]', '"$shape": [3, 2]', r"model\.v, .*weights/v is float32\[2, 3\]"),
        ('"$ref": "v"', '"$ref": "vv"', r"nothing has the \$id 'vv' \(did you mean 'v'"),
        ("jax.nn.relu", "jax.nn.rleu", r"model\.functions\.0; did you mean jax\.nn\.relu"),
        ('"y": 2.0', '"y": "0,5"', r"model\.records\.0, y is '0,5'.*not a number"),
        ('"$value": [2, 0]', '"$value": [3, 0]', r"model\.view, .*out of bounds"),
        ('"$value": [2, 0]', '"$value": [2.5, 0]', "2.5, which does not fit int64"),
        ('"$value": 0.1', '"$value": 1e39', "does not fit float32"),
        ('"TRAIN"', '"train"', "one of TRAIN, TEST"),
        ("optax.sgd", "optax.adam", r"model\.optimizer, .*momentum"),
        ('"momentum": 0.9', '"momentum": null', r"model\.optimizer, .*state does not suit"),
    ],
)
def test_a_mistake_is_reported_with_file_and_place(tmp_path, old, new, message):
    file = Path(shutil.copytree(KEPT / "folder_json", tmp_path / "m")) / "model.json"
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new, 1), "utf-8")
    with pytest.raises(sv.CheckpointError, match=f"(?s){re.escape(str(file))}.*{message}"):
        sv.load_model(file, allow=ALLOW)


@pytest.mark.parametrize("format", ["json", "yaml"])
def test_a_mistake_in_a_node_gives_the_line_of_that_node(load, format):
    text = (KEPT / f"combined.{format}").read_text("utf-8").replace("$range", "$rnage")
    line = text[: text.index("$rnage")].count("\n") + (format == "yaml")
    with pytest.raises(sv.CheckpointError, match=rf"line {line}: at model\.mixed\.4, .*\$range"):
        load(text, f"m.{format}", allow=ALLOW)


def test_the_refusal_says_exactly_what_to_allow():
    with pytest.raises(sv.CheckpointError) as refusal:
        sv.load_model(KEPT / "combined.json")
    allow = ast.literal_eval(re.search(r"allow=(\[.*\])", str(refusal.value))[1])
    assert allow == sorted(f"{obj.__module__}.{obj.__name__}" for obj in ALLOW)
    assert_same(everything(), sv.load_model(KEPT / "combined.json", allow=allow))


def test_nothing_is_imported_until_it_is_allowed(load, tmp_path, monkeypatch):
    source = "from os import getcwd\nimport statevar\nclass Net(statevar.Module): pass"
    (tmp_path / "users_models.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sv.CheckpointError, match="imported first"):
        load({"$module": "users_models.Net"}, allow=["users"])
    assert "users_models" not in sys.modules
    assert type(load({"$module": "users_models.Net"}, allow="users_models")).__name__ == "Net"
    with pytest.raises(sv.CheckpointError, match="defined elsewhere"):
        load({"$function": "users_models.getcwd"}, allow=[sys.modules.pop("users_models")])


def test_a_class_that_moved_is_mapped(load):
    assert type(load({"$module": "old.Net"}, allow={"old.Net": Box})) is Box


class Watchful(sv.Module):
    """Fails the test if any of its code runs."""

    def ran(self, *args, **kwargs):
        pytest.fail("loading ran the class's code")

    __new__ = __init__ = __setattr__ = __setstate__ = __call__ = ran
    size = property(ran, ran)


WATCHFUL = {"$module": f"{__name__}.Watchful"}
VARIABLE = {"$variable": "statevar.TrainVar", "$shape": [], "$dtype": "float32", "$value": 1}


def optimizer(factory, **settings):
    parts = {"target": VARIABLE, "factory": factory, "settings": settings, "state": {}}
    return {"$module": "statevar.Optimizer", **parts}


def test_no_code_of_a_module_runs(load):
    assert vars(load(WATCHFUL | {"size": 3})) == {"size": 3}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"$function": "os.getcwd"}, r"allow=\['os.getcwd'\]"),
        ({"$function": "statevar.save"}, "allow="),
        ({"$function": "jax.nn.relu.__class__"}, "allow="),
        ({"$call": "jax.numpy.zeros", "shape": 3}, "initializers and schedules only"),
        ({"$call": WATCHFUL["$module"]}, "initializers and schedules only"),
        ({"$transform": WATCHFUL["$module"], "$of": 1}, "not one of statevar's transforms"),
        ({"$module": "builtins.dict"}, "not a subclass"),
        ({"$object": BOX}, "cannot be written"),
        ({"$module": BOX, "__class__": {"$class": BOX}}, "cannot set"),
        (VARIABLE | {"_cell": 1}, "cannot set"),
        ({"$method": "__setattr__", "$owner": WATCHFUL}, "no ordinary method"),
        ({"$method": "clear", "$owner": []}, "allow="),
        (optimizer({"$class": WATCHFUL["$module"]}), "not one of Optax's"),
        (optimizer({"$function": "optax.adamw"}, learning_rate=1, mask=WATCHFUL), "could call"),
        (optimizer({"$function": "optax.sgd"}) | {"_tx": WATCHFUL}, "cannot set"),
        ({"$id": "t", "$tuple": [{"$ref": "t"}]}, "made from itself"),
        ({"$deque": [1, 2], "$maxlen": 1}, "more than 1 items"),
        ({"$dict": [[1, "a"], [1, "b"]]}, "keys are equal"),
        ({"$set": [[]]}, "unhashable"),
        ({"$variable": "statevar.Variable", "$shape": [10**12], "$dtype": "int8"}, "64 GiB"),
        (VARIABLE | {"$shape": [10**8]}, "does not have the shape"),
        ({"$array": "numpy", "$shape": [999], "$dtype": "<U999999", "$value": []}, "1 GiB"),
        (optimizer({"$function": "optax.sgd"}) | {"state": WATCHFUL}, "could call"),
        ({"$array": "numpy", "$shape": [1], "$dtype": "O", "$value": [1]}, "not a dtype"),
        ({"$array": "jax", "$shape": [], "$dtype": "int8", "$stored": "../x/y"}, "must start"),
    ],
)
def test_a_file_gets_no_more_than_it_may(load, node, message):
    with pytest.raises(sv.CheckpointError, match=message):
        load(node)


def test_text_beyond_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(sv.CheckpointError, match="larger than 256 MiB"):
        sv.load_model(tmp_path / "large.json")
    monkeypatch.setattr("statevar.model_files.save_load.MOST_TEXT_BYTES", 1 << 20)
    with pytest.raises(sv.CheckpointError, match="more than 1 MiB of text"):
        sv.save_model(tmp_path / "m", "a" * (1 << 20))
    assert not (tmp_path / "m").exists()


def test_limits_are_stated_in_the_refusal(load):
    for name in ("m.json", "m.yaml"):
        for depth in (300, 100_000):
            text = '{"format": "statevar-model", "version": 1, "weights": true, "model": %s}'
            with pytest.raises(sv.CheckpointError, match="200 levels"):
                load(text % ("[" * depth + "]" * depth), name)
    aliases = "".join(f"\n  a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 30}]" for i in range(9))
    with pytest.raises(sv.CheckpointError, match=r"line \d+.*more than 1,000,000"):
        load(f"{HEAD}\n  a0: &a0 1{aliases}")
    doubled = [{"$id": f"t{i + 1}", "$tuple": [{"$ref": f"t{i}"}] * 2} for i in range(99)]
    with pytest.raises(sv.CheckpointError, match="too many parts"):
        load({"$set": [*reversed(doubled), {"$id": "t0", "$tuple": []}]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("!!python/name:os.getcwd ''", "line 4.*tag"),
        ("&a [*a]", "line 4.*no finished anchor"),
        ("010", "line 4, column 8, near 'model: 010'.*octal"),
        ("\n\ta: 1", "line 5"),
        ("1\n---\n2", "second YAML document"),
    ],
)
def test_yaml_beyond_plain_data_is_refused(load, body, message):
    with pytest.raises(sv.CheckpointError, match=message):
        load(HEAD + body)


def test_damaged_weights_are_noticed(tmp_path):
    folder = Path(shutil.copytree(KEPT / "folder_json", tmp_path / "m"))
    files = [path for path in sorted((folder / "weights").rglob("*")) if path.is_file()]
    assert files
    for file in files:
        intact = file.read_bytes()
        file.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
        with pytest.raises(sv.CheckpointError):
            sv.load_model(folder, allow=ALLOW)
        file.write_bytes(intact)
    assert_same(everything(), sv.load_model(folder, allow=ALLOW))


@pytest.mark.parametrize("format", ["json", "yaml"])
def test_damaged_text_gives_only_checkpoint_errors(load, format):
    rng, intact = random.Random(0), (KEPT / f"combined.{format}").read_bytes()
    refused = 0
    for _ in range(120):
        at = rng.randrange(len(intact))
        middle = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'[]{}:,"*&!-0 \n')])])
        try:
            load(
                intact[:at] + middle + intact[at + rng.choice([1, 9, 10**6]) :],
                f"m.{format}",
                allow=ALLOW,
            )
        except sv.CheckpointError:
            refused += 1
    assert refused > 60


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], list | dict):
            yield from places(node[key])


def test_rearranged_nodes_give_only_checkpoint_errors(load):
    rng, intact = random.Random(0), yaml.safe_load((KEPT / "combined.yaml").read_bytes())
    refused = 0
    for _ in range(200):
        document = copy.deepcopy(intact)
        (holder, key), (other, at) = rng.sample(list(places(document)), 2)
        holder[key] = rng.choice([copy.deepcopy(other[at]), None, -1, 10**400, "x", [], {}])
        try:
            load(json.dumps(document), "m.json", allow=ALLOW)
        except sv.CheckpointError:
            refused += 1
    assert 50 < refused < 200  # all would be if the intact document did not load


keys = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary(max_size=4),
    lambda inner: st.tuples(inner, inner) | st.builds(Config, st.integers()),
    max_leaves=3,
)
arrays = st.lists(st.floats(width=32), max_size=3).map(np.float32)
names = st.from_regex(r"[$_]?[a-d.]{1,2}", fullmatch=True)
trees = st.recursive(
    keys | st.floats() | st.complex_numbers() | arrays | arrays.map(sv.TrainVar),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.sets(keys)
        | st.dictionaries(keys | names, inner)
        | st.builds(Point, inner, inner)
        | st.dictionaries(names, inner).map(lambda contents: Box(**contents))
        | st.dictionaries(names, inner).map(lambda contents: Plain(**contents))
    ),
    max_leaves=12,
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(trees, min_size=1, max_size=4), st.randoms())
def test_generated_graphs_round_trip(tmp_path_factory, model, rng):
    objects = [model]
    for obj in objects:
        if isinstance(obj, Box | Plain | dict):
            objects += (obj if isinstance(obj, dict) else vars(obj)).values()
        elif isinstance(obj, list | tuple):
            objects += obj
    for obj in objects:  # sharing and cycles
        if isinstance(obj, list):
            obj.append(rng.choice(objects))
        elif isinstance(obj, Box | Plain | sv.Variable):
            obj.link = rng.choice(objects)
    folder = tmp_path_factory.mktemp("graph")
    for name in ("m.json", "m.yaml"):
        sv.save_model(folder / name, model, combine=True)
        assert_same(model, sv.load_model(folder / name, allow=ALLOW))
