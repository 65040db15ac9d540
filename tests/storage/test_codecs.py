import collections
import dataclasses
import functools
import io
import pathlib
import re
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import statevar as sv
from statevar._util.dtypes import DTYPES
from statevar.model_files import codecs
from statevar.model_files import names as model_names
from tests.storage.model_examples import ALLOW, Box, Plain, Point, assert_same, double


@pytest.fixture(params=["json", "yaml"])
def again(request, tmp_path):
    def round_trip(model, allow=ALLOW, codecs=()):
        options = {"format": request.param, "combine": True, "overwrite": True}
        sv.save_model(tmp_path / "m", model, codecs=codecs, **options)
        return sv.load_model(tmp_path / "m", allow=allow, codecs=codecs)

    return round_trip


@pytest.fixture(autouse=True)
def no_registered_codecs(monkeypatch):
    monkeypatch.setattr(codecs, "_registered", {})


class Labelled(sv.Codec):
    """Marks what it decodes with its own name."""

    def __init__(self, name="labelled"):
        self.name = name

    def accepts(self, obj):
        return isinstance(obj, Plain)

    def encode(self, obj):
        return dict(vars(obj))

    def decode(self, data):
        return Plain(**data, by=self.name)


def test_given_codecs_come_before_registered_ones_and_those_before_built_in(again):
    assert vars(again(Plain())) == {}
    assert sv.register_codec(Labelled) is Labelled
    assert again(Plain(), allow=()).by == "labelled"
    sv.register_codec(Labelled("newer"))
    assert again(Plain()).by == "newer"
    assert again(Plain(), codecs=[Labelled("first"), Labelled("second")]).by == "first"


def test_a_codec_may_take_a_built_in_type(again):
    rounding = types.SimpleNamespace(
        name="round", accepts=lambda x: type(x) is float, encode=lambda x: x // 1, decode=abs
    )
    assert again([-1.5, 2], codecs=[rounding]) == [2.0, 2]


def test_sharing_and_cycles_pass_through_a_codec(again):
    model = Box(v=sv.Variable(1.0), child=Box())
    model.a = model.child.b = Plain(v=model.v, owner=model.child)
    loaded = again(model, codecs=[Labelled()])
    assert loaded.a is loaded.child.b
    assert loaded.a.v is loaded.v
    assert loaded.a.owner is loaded.child


def test_a_list_in_a_cycle_through_a_codec_is_filled(again):
    plain = Plain(owner=Box())
    plain.owner.all = [1, plain]
    loaded = again(plain, codecs=[Labelled()])
    assert loaded.owner.all == [1, loaded]


def test_codec_mistakes_are_explained(tmp_path):
    with pytest.raises(TypeError, match="lacks name, accepts, encode, decode"):
        sv.register_codec(object())
    with pytest.raises(ValueError, match="Two codecs"):
        sv.describe(1, codecs=[Labelled(), Labelled()])
    loop = Plain()
    loop.me = [loop]
    with pytest.raises(sv.CheckpointError, match=r"'me\.0'.*holds the object itself"):
        sv.describe(loop, codecs=[Labelled()])
    sv.save_model(tmp_path / "m", Box(p=Plain(by=1)), codecs=[Labelled()])
    with pytest.raises(sv.CheckpointError, match=r"model\.p.*codec 'labelled'.*codecs="):
        sv.load_model(tmp_path / "m")
    with pytest.raises(sv.CheckpointError, match=r"model\.p.*TypeError"):
        sv.load_model(tmp_path / "m", codecs=[Labelled()])


@pytest.mark.parametrize(
    "value",
    [
        None,
        1.0,
        -0.0,
        pytest.param(7**9000, id="huge"),
        [None, float("nan"), -float("nan"), (1,), [1], 1, 1.0, True, "1", b"1", {}, set()],
        {"<<": 1, "": 2, "$$": 3, "$ref": 4, "no": 5, "1": 6, "k" * 2000: 7},
        {None: 1, True: 2, 2.5: 3, b"": 4, ...: 5, range(3): 6, frozenset([1]): 7, 1j: 8},
        "\ud83d\ude00",
        "\x85\u2028\ufeff \x7f" * 50,
        np.array([1, 2], ">f8"),
        np.array(["2026-01-01", "NaT"], "M8[D]"),
        np.arange(6).reshape(2, 3).T,
        np.array([2**64 - 1], np.uint64),
        np.str_("text"),
        np.bool_(True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_type_order_and_bits(again, value):
    assert_same(value, again(value))


def test_inline_arrays_keep_every_bit(again):
    rng, arrays = np.random.default_rng(0), []
    for name, dtype in DTYPES.items():
        bits = 1 if name == "bool" else jax.dtypes.itemsize_bits(dtype)
        data = rng.integers(0, 2 ** min(bits, 8), 600 * dtype.itemsize, np.uint8)
        arrays.append(data.view(dtype))
    assert_same(arrays, again(arrays))


def test_weak_types_and_key_kinds_are_kept(again):
    arrays = [jnp.full((2,), 1.5), jnp.asarray(1), jax.random.key(1, impl="rbg")]
    assert arrays[0].weak_type
    assert_same(arrays, again(arrays))


def test_cycles_through_tuples_and_views_survive(again):
    members = (Box(), Box(), Point([], 1))
    members[0].all = members[1].all = members
    members[2].x.append(members)
    v = sv.Variable((4,))
    v.head = sv.VariableView(v, slice(2))
    for model in (members, v.head):
        assert_same(model, again(model))
    loaded = again(members)
    assert loaded[1].all is loaded


def test_views_follow_their_origin_and_index(again):
    v, at = sv.Variable(np.arange(6.0)), sv.Variable(np.array([0, 1]))
    inner = sv.VariableView(sv.VariableView(v, slice(2, None)), at)
    loaded = again(Box(inner=inner, v=v, at=at))
    loaded.at = np.array([3, 2])
    loaded.inner[...] = -1
    assert loaded.v.tolist() == [0, 1, 2, 3, -1, -1]


@dataclasses.dataclass
class Counter(sv.Module):
    n: sv.Variable

    def add(self, x):
        self.n += x
        return self.n.value

    @sv.jit
    def tick(self):
        return self.add(1)

    @functools.cached_property
    def cached(self):
        return sv.jit(lambda: self.add(1))

    @classmethod
    def kind(cls):
        return cls


def test_compiled_methods_act_on_the_loaded_model(again):
    model = Counter(sv.Variable(0.0))
    model.add = sv.jit(model.add)
    model.calls = [model.tick, functools.partial(model.add, 1), model.kind]
    model.slope = sv.jit(sv.grad(sv.remat(double), argnums=0))
    model.cached()
    loaded = again(model)
    results = [loaded.add(1), loaded.tick(), loaded.cached(), loaded.calls[0](), loaded.calls[1]()]
    assert (results, model.n) == ([2, 3, 4, 5, 6], 1)
    assert loaded.calls[2]() is Counter
    assert loaded.slope(1.0) == 2


def clipped(rate):
    return optax.chain(optax.clip(0.5), optax.adam(rate))


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (optax.adamw, {"learning_rate": optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)}),
        (optax.nadam, {"learning_rate": optax.exponential_decay(0.1, 2, 0.5)}),
        (clipped, {"rate": 0.1}),
    ],
)
def test_an_optimizer_continues(again, factory, settings):
    model = Box(w=sv.TrainVar(np.ones(2)))
    model.optimizer = sv.Optimizer(model, factory, **settings)
    model.optimizer.update({"w": jnp.ones(2)})
    loaded = again(model, allow=[clipped])
    for each in (model, loaded):
        each.optimizer.update({"w": jnp.array([2.0, -1.0])})
    assert_same(model, loaded)
    assert loaded.w[0] < 1


def test_every_trusted_name_exists_and_round_trips(again):
    names = model_names.Names(())
    found = [names.find(name) for name in sorted(model_names.TRUSTED)]
    assert again(found, allow=()) == found


def test_the_manual_lists_every_trusted_function():
    manual = (pathlib.Path(__file__).parents[2] / "docs/reference/model-format.md").read_text(
        "utf-8"
    )
    listed = set(
        re.findall(
            r"\w+", manual.partition("## What loading may build")[2].partition("## Layout")[0]
        )
    )
    names = [name.rpartition(".") for name in model_names.TRUSTED]
    assert {short for home, _, short in names if home != "statevar"} <= {
        *listed,
        *DTYPES,
    }


def test_a_stacked_module_keeps_its_views_and_its_optimizer(again):
    def member(start):
        m = Box(w=sv.TrainVar(start + jnp.arange(3.0)))
        m.tail, m.last = sv.VariableView(m.w, slice(1, None)), sv.VariableView(m.w, (..., 2))
        m.second = sv.VariableView(m.tail, 0)
        m.optimizer = sv.Optimizer(m, optax.adam, learning_rate=0.5)
        return m

    def step(m):
        m.optimizer.update({"w": jnp.ones(3)})
        return m.second.value

    loaded = again(sv.vmap(member)(jnp.array([0.0, 10.0])))
    assert loaded.last.tolist() == [2, 12]
    np.testing.assert_allclose(sv.vmap(step)(loaded), [0.5, 10.5], atol=1e-4)
    assert loaded.optimizer.step.tolist() == [1, 1]


@pytest.mark.parametrize("change", ["target", "settings"])
def test_an_optimizer_that_would_not_load_is_refused_at_saving(change):
    model = Box(w=sv.TrainVar(1.0))
    model.optimizer = sv.Optimizer(model, optax.sgd, learning_rate=0.1)
    if change == "target":
        model.extra = sv.TrainVar(1.0)
    else:
        model.optimizer.settings["momentum"] = 0.9
    with pytest.raises(sv.CheckpointError, match=r"'optimizer'.*no longer suits"):
        sv.describe(model)


class Named(Box):
    def __hash__(self):
        return hash(self.name)

    def __eq__(self, other):
        return self.name == other.name


class Defaulted(Named):
    name = "unnamed"


@pytest.mark.parametrize("cls", [Named, Defaulted])
def test_keys_that_hash_by_their_attributes_are_found_in_a_cycle(again, cls):
    a, b = cls(name="a"), cls(name="b")
    a.peers, b.peers, b.group = {b: 1}, collections.OrderedDict({a: 2, b: 3}), {a, b}
    a, b = again([a, b])
    assert (a.peers[b], b.peers[a], b.peers[b]) == (1, 2, 3)
    assert b.group == {a, b}
    assert a in b.group


def test_a_frozenset_that_cannot_be_hashed_again_is_refused(again):
    a = Defaulted(name="a")
    a.group = frozenset([a])
    with pytest.raises(sv.CheckpointError, match=r"model\.group.*\$set instead"):
        again(a)


def test_a_name_that_means_another_class_is_never_silent(again):
    twin = collections.namedtuple("Point", "y x", module=Point.__module__)
    with pytest.raises(sv.CheckpointError, match=r"'1'.*two different classes named"):
        again([Point(1, 2), twin(1, 2)])
    with pytest.warns(UserWarning, match="Point, but that name now means another class"):
        assert again(twin(y=1, x=2)) == Point(x=2, y=1)


@pytest.mark.parametrize(("key", "most"), [("a", 80), (0, 40)])
def test_the_deepest_model_that_saves_also_loads(again, key, most):
    model = np.ones((1,) * 32)
    for _ in range(most):
        model = collections.OrderedDict({key: model}) if key == 0 else Box(a=model)
    assert_same(model, again(model))
    with pytest.raises(sv.CheckpointError, match="80 objects deep"):
        again([model])


def deleted_array():
    array = jnp.ones(2) + 1
    array.delete()
    return array


def labelled_partial():
    function = functools.partial(double)
    function.label = "a"
    return function


def local_module():
    class Local(sv.Module):
        pass

    return Local()


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: lambda x: x, "lambda.*top-level function"),
        (io.StringIO, "open file.*path"),
        (threading.Lock, "Codec"),
        (np.random.default_rng, "Generator.*Codec"),
        (object, "Codec"),
        (lambda: jnp, "module.*Codec"),
        (lambda: np.ma.array([1]), "Codec"),
        (lambda: np.array([None]), "dtype object"),
        (lambda: jax.jit(Counter(1).add), r"sv\.jit"),
        (local_module, "top level"),
        (lambda: weakref.proxy(double), "weak reference"),
        (deleted_array, "deleted or donated"),
        (labelled_partial, "attribute label"),
        (lambda: sv.Optimizer(sv.TrainVar(1.0), optax.sgd(0.1)), "Pass a factory"),
        (lambda: nnx.Dropout(0.5), r"Flax.*sv\.from_nnx"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_path_and_a_fix(tmp_path, make, fix):
    with pytest.raises(sv.CheckpointError, match=rf"'layers\.1\.bad': .*{fix}"):
        sv.save_model(tmp_path / "m", Box(layers=[1, Box(bad=make())]))
    assert not list(tmp_path.iterdir())
