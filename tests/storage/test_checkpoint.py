"""Round trips, and the paths that people give."""

import asyncio
import io
import json
import logging
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import statevar as sv
from statevar.checkpoints import progress, routes
from statevar.checkpoints.formats.sources import open_source
from statevar.checkpoints.routes import direct_writer, through_orbax
from statevar.runtime.buffers import Owned
from tests.storage.checkpoint_helpers import Net, abstract, bits, filled, names_in, stored_value

DTYPES = """bool int2 uint2 int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16
bfloat16 float32 float64 complex64 complex128 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn
float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905

packed_or_not = pytest.mark.parametrize("pack", [True, False])


def random_bits(name, shape):
    """Any bit patterns, so NaNs with payloads, infinities and negative zeros too."""
    dtype = np.dtype(getattr(jnp, name))
    width = 1 if name == "bool" else 8
    if dtype.itemsize == 1 and name != "bool":
        width = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(0).integers(0, 2**width, size, np.uint8)
    return data.view(dtype).reshape(shape)


@packed_or_not
def test_every_dtype_and_shape_comes_back_bit_for_bit(tmp_path, pack):
    with jax.enable_x64():
        given = {
            f"{name}{shape}": random_bits(name, shape)
            for name in DTYPES
            for shape in [(), (0, 3), (7, 40)]
        }
        state = {name: sv.Variable(array) for name, array in given.items()}
        sv.save(tmp_path / "c", state, pack=pack)
        target = abstract(state)
        sv.restore(tmp_path / "c", target)
        assert bits(target) == bits(state)
    for name, array in sv.load_arrays(tmp_path / "c").items():
        assert (array.dtype, array.shape) == (given[name].dtype, given[name].shape)
        assert array.tobytes() == given[name].tobytes()


@packed_or_not
def test_typed_keys_of_each_implementation(tmp_path, pack):
    state = {}
    for impl in ("threefry2x32", "rbg", "unsafe_rbg"):
        key = jax.random.key(7, impl=impl)
        state[impl] = sv.RandomState(key)
        state[f"{impl} stack"] = sv.Variable(jax.random.split(key, (2, 3)))
    state["none"] = sv.Variable(jax.random.split(jax.random.key(0), 0))
    sv.save(tmp_path / "c", state, pack=pack)
    target = abstract(state)
    sv.restore(tmp_path / "c", target)
    assert bits(target) == bits(state)
    other = {"rbg": sv.RandomState(jax.random.key(0, impl="unsafe_rbg"))}
    with pytest.raises(sv.CheckpointError, match="stored key<rbg>, target key<urbg>"):
        sv.restore(tmp_path / "c", other, strict=False, cast=True)


@packed_or_not
def test_awkward_keys_never_collide(tmp_path, pack):
    keys = [
        "a.b",
        "a/b",
        "a%2F;b",
        "/",
        "..",
        "",
        " ",
        "重み",
        "A",
        1,
        "1",
        -1,
        "x" * 300,
        "%pack0",
    ]
    keys += ["statevar.json", "_METADATA", "a\nb", "\0", "c", "c/0", "c/.zarray", (1, 2), "~", "é"]

    def make(offset):
        state = {key: sv.Variable(np.full(2, i + offset, np.int32)) for i, key in enumerate(keys)}
        return state | {"a": {"b": sv.Variable(np.full(2, offset - 1, np.int32))}}

    sv.save(tmp_path / "c", make(0), pack=pack)
    target = make(100)
    assert len(sv.restore(tmp_path / "c", target).restored) == len(keys) + 1
    assert bits(target) == bits(make(0))


@pytest.mark.parametrize(
    "make", [dict, lambda: sv.Variable(jnp.ones(2)), lambda: [sv.Variable((0,))]]
)
def test_empty_targets_and_a_lone_variable(tmp_path, make):
    sv.save(tmp_path / "c", make())
    assert sv.restore(tmp_path / "c", make()).restored == list(sv.variables(make()))


@pytest.mark.parametrize(
    ("shape", "divides"),
    [((1200, 600), True), ((300_007,), False), ((1009, 1013), False), ((3, 5, 7, 4096), True)],
)
def test_large_arrays_in_chunks(tmp_path, monkeypatch, shape, divides):
    for module in (direct_writer, through_orbax):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 20)
    array = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    sv.save(tmp_path / "c", {"w": sv.Variable(array)})
    np.testing.assert_array_equal(sv.load_arrays(tmp_path / "c")["w"], array)
    (row,) = json.loads((tmp_path / "c/statevar.json").read_text())["variables"]
    assert len(row["crc32"]) > 1 or not divides
    assert len(row["crc32"]) <= array.nbytes >> 20  # an axis of prime length gives no crumbs


def test_small_arrays_fill_several_packs(tmp_path):
    state = {i: sv.Variable(np.full(60_000, i, np.float32)) for i in range(40)}
    sv.save(tmp_path / "c", state)
    assert set(ocp.StandardCheckpointer().metadata(tmp_path / "c").item_metadata) == {
        f"%pack{i}" for i in range(3)
    }
    target = abstract(state)
    sv.restore(tmp_path / "c", target)
    assert bits(target) == bits(state)


def test_a_tie_is_stored_once_and_answers_to_each_path(tmp_path):
    shared = sv.TrainVar(jnp.arange(3.0))
    sv.save(tmp_path / "c", {"embed": shared, "out": {"w": shared}})
    assert list(sv.load_arrays(tmp_path / "c")) == ["embed"]
    for target in (
        {"out": {"w": sv.TrainVar(3)}},
        {"embed": sv.TrainVar(3), "out.w": sv.TrainVar(3)},
    ):
        sv.restore(tmp_path / "c", target)
        for variable in sv.variables(target).values():
            np.testing.assert_array_equal(variable, [0, 1, 2])


def test_values_outside_variables_are_not_dropped_in_silence(tmp_path):
    with pytest.raises(sv.CheckpointError, match=r"'opt\.0\.0'.*only variables"):
        sv.save(tmp_path / "c", {"net": Net(), "opt": optax.adam(0.1).init(jnp.ones(2))})
    with pytest.warns(UserWarning, match="'step' is no variable"):
        sv.save(tmp_path / "c", {"layers": [Net(), jnp.tanh, None], "step": 3})
    with pytest.warns(UserWarning, match="'data' is no variable"):
        sv.save(tmp_path / "d", {"net": Net(), "data": np.random.default_rng(0)})


def test_a_view_stores_its_origin(tmp_path):
    origin = sv.Variable(jnp.arange(4.0))
    sv.save(tmp_path / "c", {"x": origin, "view": sv.VariableView(origin, slice(1, 3))})
    assert list(sv.load_arrays(tmp_path / "c")) == ["x"]


def test_a_resumed_run_is_bit_identical(tmp_path):
    def start(seed):
        net = Net(seed)
        net.large = sv.Variable((256, 256))
        optimizer = sv.Optimizer(net, optax.adam(0.1))

        def loss():
            net.large += net.head[0, 0]
            hidden = net.rng.normal((5, 3)) @ net.encoder["w"] + net.encoder["b"]
            return jnp.mean((jnp.tanh(hidden) @ net.head - 1) ** 2)

        return (net, optimizer), sv.jit(lambda: optimizer.update(sv.grad(loss, wrt=net)()))

    state, step = start(0)
    with sv.Checkpointer(tmp_path, state, every=4) as run:
        for i in range(1, 8):
            step()  # goes on, with donation, while step 4 is written
            assert type(state[0].large._cell.value) is Owned
            run.save(i)
    resumed, step = start(1)
    assert sv.Checkpointer(tmp_path, resumed).restore() == 4
    for _ in range(3):
        step()
    assert bits(resumed) == bits(state)


def test_into_a_model_from_eval_shape(tmp_path):
    sv.save(tmp_path / "c", Net(3))
    model = sv.eval_shape(Net)
    with pytest.raises(sv.StateError, match="abstract"):
        sv.save(tmp_path / "other", model)
    sv.restore(tmp_path / "c", model)
    assert bits(model) == bits(Net(3))
    assert names_in(tmp_path) == ["c"]


def test_restoring_does_not_recompile(tmp_path, compilations):
    net = Net()
    read = jax.jit(lambda values: values["head"] + 1)
    step = sv.jit(lambda: net.head.update(net.head + net.rng.normal()))
    sv.save(tmp_path / "c", net)
    read(sv.variables(net).dict_data()), step()
    compilations.clear()
    sv.restore(tmp_path / "c", net)
    read(sv.variables(net).dict_data()), step()
    assert not compilations


def test_plain_orbax_reads_an_unpacked_checkpoint_by_name(tmp_path):
    net = Net()
    sv.save(tmp_path / "c", net, pack=False)
    tree = ocp.StandardCheckpointer().restore(tmp_path / "c")
    assert sorted(tree) == ["count", "encoder.b", "encoder.w", "head", "rng"]
    np.testing.assert_array_equal(tree["encoder.w"], net.encoder["w"])


def test_metadata(tmp_path):
    metadata = {
        "loss": jnp.float32(0.5),
        "sizes": np.arange(2),
        "note": "é\n",
        "more": [None, True],
    }
    sv.save(tmp_path / "c", filled(1), metadata=metadata)
    report = sv.restore(tmp_path / "c", filled(0))
    assert report.metadata == metadata | {"loss": 0.5, "sizes": [0, 1]}
    for bad, message in [
        ({"a": {1: 2}}, r"metadata\['a'\]: it has keys"),
        ([len], r"metadata\[0\]"),
        (np.ones(1, np.longdouble), r"metadata\[0\]"),
    ]:
        with pytest.raises(sv.CheckpointError, match=message):
            sv.save(tmp_path / "d", filled(1), metadata=bad)
    assert names_in(tmp_path) == ["c"]


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("relative/c", "cwd/relative/c"),
        ("../up", "up"),
        ("~/c", "home/c"),
        (Path("a path"), "cwd/a path"),
        ("模型 é/c/", "cwd/模型 é/c"),
        ("50% [a]*/#1?x=%20|y", "cwd/50% [a]*/#1?x=%20|y"),
        ("file://{}/by%20url", "by url"),
        ("link", "linked"),
        ("12:30/{{x}}", "cwd/12:30/{x}"),
    ],
)
def test_paths_as_people_give_them(tmp_path, monkeypatch, given, made):
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd/link").symlink_to(tmp_path / "linked")
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    given = given.format(tmp_path) if isinstance(given, str) else given
    for value in (1, 2):
        sv.save(given, filled(value, large=True), overwrite=True)
    assert stored_value(given) == stored_value(tmp_path / made) == 2


def test_a_moved_or_copied_checkpoint(tmp_path):
    sv.save(tmp_path / "c", filled(1, large=True))
    shutil.copytree(tmp_path / "c", tmp_path / "copy")
    (tmp_path / "c").rename(tmp_path / "moved")
    assert stored_value(tmp_path / "copy") == stored_value(tmp_path / "moved") == 1


def test_paths_that_hold_no_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(sv.CheckpointError, match="does not exist"):
        sv.restore(tmp_path / "absent", filled(0))
    with pytest.raises(sv.CheckpointError, match="no checkpoint in"):
        sv.restore(tmp_path, filled(0))
    with pytest.raises(TypeError, match="first argument must be a path"):
        sv.save(filled(0), tmp_path)
    with pytest.raises(sv.CheckpointError, match="save_safetensors"):
        sv.save(tmp_path / "m.safetensors", filled(0))
    with pytest.raises(sv.CheckpointError, match="backslash"):
        sv.save(tmp_path / "runs\\c", filled(0))
    for path in (tmp_path / "c.__lock", tmp_path / "\udcff", tmp_path / "\0", "~no-such-user/c"):
        with pytest.raises(sv.CheckpointError, match="Cannot use the path"):
            sv.save(path, filled(0))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sv.CheckpointError, match="current folder"):
        sv.save(".", filled(0))


def test_refused_inside_a_transform(tmp_path):
    state = filled(0)
    for action in (sv.save, sv.restore):
        with pytest.raises(sv.TraceError, match="inside a transform"):
            sv.jit(lambda action=action: action(tmp_path / "c", state))()


def test_inside_a_running_event_loop(tmp_path):
    async def cell():
        loop = asyncio.get_running_loop()
        sv.save(tmp_path / "c", filled(1))
        with sv.Checkpointer(tmp_path / "run", filled(2)) as run:
            run.save(0)
        assert asyncio.get_event_loop() is loop
        return stored_value(tmp_path / "c"), stored_value(tmp_path / "run")

    assert asyncio.run(cell()) == (1, 2)


def test_the_event_loop_and_logging_are_left_as_found(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        sv.save(tmp_path / "c", filled(1))
        sv.restore(tmp_path / "c", filled(0))
        assert asyncio.get_event_loop() is loop
        assert logging.root.handlers == []
    finally:
        asyncio.set_event_loop(None)
        loop.close()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    sv.save(tmp_path / "c", filled(1))
    sv.restore(tmp_path / "c", filled(0))
    for label in ("Saving c", "Restoring c"):
        assert (label in screen.getvalue()) == is_terminal


def test_listing_reads_no_array(tmp_path, monkeypatch):
    sv.save(tmp_path / "c", Net())
    monkeypatch.delattr(routes, "reader_for")
    rows = [
        (e.path, e.kind, e.shape, e.dtype) for e in open_source(tmp_path / "c").entries.values()
    ]
    assert rows == [
        ("count", "Variable", (), "int32"),
        ("encoder.b", "TrainVar", (4,), "float32"),
        ("encoder.w", "TrainVar", (3, 4), "float32"),
        ("head", "TrainVar", (4, 2), "float32"),
        ("rng", "RandomState", (), "key<fry>"),
    ]


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v1.safetensors"])
def test_version_1_files_still_open(name):
    """Never regenerate these files: users have ones like them."""
    weight = sv.TrainVar((2, 3))
    target = {"w": sv.TrainVar((2, 3)), "tied": weight, "rng": sv.RandomState(0)}
    target |= {"half": sv.Variable((4,), jnp.bfloat16), "empty": sv.Variable((0, 2))}
    target |= {"sharded": sv.Variable((8, 2), jnp.int32)}
    report = sv.restore(Path(__file__).parent / "data" / name, target)
    assert report.metadata == ({"note": "version 1"} if name == "checkpoint_v1" else None)
    assert target["w"].value.tolist() == weight.value.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert target["half"].value.tolist() == [1.5] * 4
    assert target["sharded"].value.ravel().tolist() == list(range(16))
    assert target["rng"].value == jax.random.key(42)
