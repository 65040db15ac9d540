"""The ways in which people define classes, each against the same class with plain arrays."""

import abc
import copy
import dataclasses
import pickle
import typing

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import statevar as sv


class Leaky:
    __slots__ = ()

    def __call__(self, x):
        self.v.value = self.v * 0.5 + self.w * x
        return self.v.value * (1 if self.training else 2)


def weight():
    return sv.TrainVar(2.0)


def state():
    return sv.Variable(0.0)


def dataclass(name, **options):
    fields = [("w", sv.TrainVar, dataclasses.field(default_factory=weight))]
    fields += [("v", sv.Variable, dataclasses.field(default_factory=state))]
    cls = dataclasses.make_dataclass(name, fields, bases=(Leaky, sv.Module), **options)
    cls.__module__ = __name__
    return cls


def of_attrs(name, **options):
    fields = {"w": attrs.field(factory=weight), "v": attrs.field(factory=state)}
    cls = attrs.define(type(name, (Leaky, sv.Module), fields), **options)
    cls.__module__ = __name__
    return cls


Data, Unequal, Ordered = (
    dataclass("Data"),
    dataclass("Unequal", eq=False),
    dataclass("Ordered", order=True),
)
Frozen, Hashed = dataclass("Frozen", frozen=True), dataclass("Hashed", unsafe_hash=True)
Slotted, ByKeyword = dataclass("Slotted", slots=True), dataclass("ByKeyword", kw_only=True)
FrozenSlotted = dataclass("FrozenSlotted", frozen=True, slots=True)
Attrs, AttrsWithDict = of_attrs("Attrs"), of_attrs("AttrsWithDict", slots=False)
FrozenAttrs = of_attrs("FrozenAttrs", frozen=True)


@dataclasses.dataclass
class Defaults(Leaky, sv.Module):
    w: sv.TrainVar = sv.TrainVar(2.0)  # noqa: RUF009
    v: sv.Variable = dataclasses.field(default=sv.Variable(0.0))


@dataclasses.dataclass(slots=True)
class SlottedDefaults(Leaky, sv.Module):
    w: sv.TrainVar = sv.TrainVar(2.0)  # noqa: RUF009
    v: sv.Variable = sv.Variable(0.0)  # noqa: RUF009


@dataclasses.dataclass(frozen=True)
class FrozenDefaults(Leaky, sv.Module):
    w: sv.TrainVar = sv.TrainVar(2.0)  # noqa: RUF009
    v: sv.Variable = sv.Variable(0.0)  # noqa: RUF009


@attrs.define
class AttrsDefaults(Leaky, sv.Module):
    w: sv.TrainVar = sv.TrainVar(2.0)  # noqa: RUF009
    v: sv.Variable = sv.Variable(0.0)  # noqa: RUF009


class Slots(Leaky, sv.Module):
    __slots__ = ("v", "w")

    def __init__(self):
        self.w, self.v = weight(), state()


class Abstract(abc.ABC, typing.Generic[typing.AnyStr]):
    @abc.abstractmethod
    def __call__(self, x): ...


class Inherited(Slots, Abstract[str]):
    pass


class WithProperty(Leaky, sv.Module):
    def __init__(self):
        self.w, self._v = weight(), state()

    @property
    def v(self):
        return self._v


STYLES = [Data, Unequal, Ordered, Frozen, Hashed, Slotted, ByKeyword, FrozenSlotted, Attrs]
STYLES += [AttrsWithDict, FrozenAttrs, Defaults, SlottedDefaults, FrozenDefaults, AttrsDefaults]
STYLES += [Slots, Inherited, WithProperty]


@pytest.mark.parametrize("cls", STYLES)
def test_each_style_runs_trains_and_has_its_own_state(cls):
    model, other = cls(), cls()
    step = sv.jit(lambda m, x: m(x))
    assert [step(model, 1.0), step(model, 1.0), step(other, 3.0)] == [2, 3, 6]
    assert sv.for_loop(model, jnp.zeros(2)).tolist() == [1.5, 0.75]
    parent = sv.Module()
    parent.child = model
    parent.eval()
    assert step(model, 0.0) == 0.75
    sv.Optimizer(model, optax.sgd(0.5)).minimize(model, 1.0)
    assert (model.w.value, other.w.value, cls().w.value) == (1, 2, 2)
    assert len(sv.variables(parent)) == 2 and "w" in sv.variables(model)


@pytest.mark.parametrize("cls", STYLES)
def test_each_style_is_copied_whole(cls, tmp_path):
    model = cls().eval()
    model(1.0)
    sv.save_model(tmp_path / "model.json", model, combine=True)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies += [sv.load_model(tmp_path / "model.json"), sv.map_values(lambda x: x, model)]
    copies += [sv.jit(lambda: copy.deepcopy(model))()]
    for twin in copies:
        assert type(twin) is cls and twin(1.0) == 6
    assert model.v.value == 2
    stack = sv.stack_modules([model, cls().eval()])
    assert sv.vmap(lambda m: m(1.0))(stack).tolist() == [6, 4]
    assert sv.summary(model, jnp.ones(())).total_params == 2


@pytest.mark.parametrize("cls", [Defaults, SlottedDefaults, FrozenDefaults, AttrsDefaults])
def test_a_number_for_a_variable_default_is_one_instances_value(cls):
    before, given = cls(), cls(w=5.0)
    assert type(given.w) is (sv.TrainVar if cls is Defaults else float)
    assert [float(each.w) for each in (before, given, cls())] == [2, 5, 2]
    assert cls(w=before.w).w is before.w


def test_a_default_that_was_made_elsewhere_is_shared():
    stream = sv.RandomState(0)

    @dataclasses.dataclass
    class Noisy(sv.Module):
        rng: sv.RandomState = stream

    assert Noisy().rng is Noisy().rng is stream


def test_variables_of_the_class():
    class Counted(sv.Module):
        calls, gain = sv.Variable(0.0), sv.Parameter(1.0)

        def __init__(self, gain):
            self.gain = gain

        def __call__(self):
            self.calls = self.calls + self.gain

    first, second = Counted(2.0), Counted(3.0)
    sv.jit(first)(), second()
    assert (Counted.calls.value, Counted.gain.value, first.gain.value) == (5, 1, 2)
    assert list(sv.variables(first)) == ["gain"]

    class Stray(Counted):
        w = sv.TrainVar(1.0)

    with pytest.warns(sv.StateWarning, match=r"Stray\.w is an attribute of the class"):
        sv.variables(Stray(1.0))
    assert len(sv.variables([Stray(1.0), Stray.w])) == 2


def test_block_until_ready_waits_for_every_variable(monkeypatch):
    model, waited = Data(), []
    model.parts = [Data(), sv.eval_shape(Data)]
    monkeypatch.setattr(sv.Variable, "block_until_ready", lambda self: waited.append(self))
    assert jax.block_until_ready(model) is model
    assert np.array_equal(waited, [2, 0, 2, 0])
