import copy
import dataclasses
import functools
import itertools
import pickle
import types

import jax
import jax.numpy as jnp
import pytest

import statevar as sv


class Box(sv.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def one(kind=sv.Variable):
    return kind(1.0)


def test_assignment_to_an_attribute_that_holds_a_variable():
    h, start = one(), one()
    box = Box(h=h, start=start, others=[one()])
    box.h = jnp.float32(3)
    box.h += 1
    assert box.h is h and h == 4
    for held in (start, box.others[0], (elsewhere := Box(v=one())).v):
        with pytest.raises(sv.StateError, match="copy or a tie"):
            box.h = held
    box.h = fresh = one()
    assert box.h is fresh
    box.h = h
    del box.h
    box.h = elsewhere.v
    assert box.h is elsewhere.v


def test_train_and_eval_reach_every_module():
    leaf = Box()
    root = Box(blocks=[{"a": (leaf,)}])
    leaf.parent = root
    assert leaf.training
    assert root.eval() is root and not leaf.training
    assert root.train().training and leaf.training


def test_paths_are_shortest_then_alphabetical_and_naturally_ordered():
    tied = one()
    root = Box(z=Box(w=tied), b=Box(w=tied), a=Box(deep=Box(w=tied)), n=[one() for _ in range(11)])
    root.z.parent = root
    assert list(sv.variables(root)) == ["b.w", *(f"n.{i}" for i in range(11))]
    assert "parent.n.0" in sv.variables(root.z)
    assert jax.tree.leaves(root) == [root]


def test_filters():
    tied = one(sv.TrainVar)
    root = Box(enc=Box(w=tied, mean=one()), dec=Box(w=tied, p=one(sv.Parameter)))
    root.enc.parent = root

    def paths(*filters):
        return list(sv.variables(root, *filters))

    assert paths(sv.TrainVar) == ["dec.w"]
    assert paths("enc.*") == ["dec.w", "enc.mean"]
    assert paths("enc.*", sv.TrainVar) == ["dec.w"]
    assert paths((sv.Parameter, "*mean")) == ["dec.p", "enc.mean"]
    assert paths(lambda path, v: path == "enc.w") == ["dec.w"]
    with pytest.raises(TypeError, match="filter"):
        paths(3)


def test_links_between_neighbours_give_few_aliases():
    layers = [Box(w=one()) for _ in range(100)]
    for before, layer in itertools.pairwise(layers):
        layer.source = before
    tried = []
    sv.variables(layers, lambda path, v: tried.append(path))
    assert "1.source.w" in tried and len(tried) < 10 * len(layers)


def test_two_variables_never_share_a_path():
    keys = ["a.b", '"a.b"', 0, "0", "", (1, 2), "<(1, 2)>", None, "a.b.c"]
    target = {key: one() for key in keys} | {"a": {"b": one()}}
    assert len(sv.variables(target)) == len(keys) + 1
    model = Box(blocks=[Box(w=one())])
    assert list(sv.variables(sv.variables(model))) == ["blocks.0.w"]


def test_state_that_has_no_path_is_pointed_out():
    root = Box(helper=types.SimpleNamespace(w=one(sv.TrainVar)))
    with pytest.warns(UserWarning, match="TrainVar inside a SimpleNamespace has no path"):
        sv.variables(root)
    root.w = root.helper.w
    assert list(sv.variables(root)) == ["w"]
    from flax import core, nnx

    with pytest.warns(UserWarning, match="Box inside a FrozenDict has no path"):
        sv.variables(Box(parts=core.FrozenDict(a=Box())))

    with pytest.warns(UserWarning, match="from_nnx"):
        sv.variables(Box(layers=[nnx.Linear(1, 1, rngs=nnx.Rngs(0))]))


def test_a_plain_object_is_no_target():
    with pytest.raises(TypeError, match=r"sv\.Module"):
        sv.variables(object())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_sharing_and_their_own_jitted_functions(duplicate):
    model = Counter()
    model.alias, model.me = model.n, model
    twin = duplicate(model)
    twin.bump()
    twin.compiled()
    assert twin.me is twin and twin.alias is twin.n
    assert (model.n.item(), twin.n.item()) == (1, 3)


class Counter(sv.Module):
    def __init__(self):
        self.n = one()
        self.compiled = sv.jit(self.bump)

    def bump(self):
        self.n += 1


def test_dataclasses_and_properties_work():
    @dataclasses.dataclass(slots=True)
    class Gain(sv.Module):
        raw: sv.Variable
        power: int = 1

        @property
        def gain(self):
            return self.raw**self.power

        @gain.setter
        def gain(self, value):
            self.raw = value

    gain = Gain(sv.Variable(2.0))
    read = sv.jit(lambda: gain.gain)
    sv.jit(lambda: setattr(gain, "gain", 3.0))()
    assert read() == 3
    gain.power = 2
    assert read() == 9 and list(sv.variables(gain)) == ["raw"]


@pytest.mark.parametrize(
    "wrap", [sv.jit, sv.remat, functools.partial, lambda m: m.__call__, lambda m: sv.jit(m.train)]
)
def test_a_layer_that_is_held_only_through_a_callable_is_pointed_out(wrap):
    class Layer(Box):
        def __call__(self):
            return self.w.value

    layer = Layer(w=one(sv.TrainVar))
    root = Box(call=wrap(layer))
    with pytest.warns(UserWarning, match="Layer inside a .* has no path"):
        sv.variables(root)
    root.layer = layer
    assert list(sv.variables(root)) == ["layer.w"]


def chain(length, *, listed):
    layers = [Box(w=sv.TrainVar(float(i))) for i in range(length)]
    for before, layer in itertools.pairwise(layers):
        before.next, layer.previous = [layer], before
    return Box(layers=layers) if listed else layers[0]


def weights_along(model):
    layer, found = model.layers[0] if hasattr(model, "layers") else model, []
    while hasattr(layer, "next"):
        assert layer.next[0].previous is layer
        found.append(layer.w)
        (layer,) = layer.next
    return [*found, layer.w]


@pytest.mark.parametrize("listed", [True, False])
def test_long_chains_of_layers_need_no_recursion(listed):
    model = chain(1200, listed=listed)
    twin = copy.deepcopy(model)
    assert [w.item() for w in weights_along(twin)] == list(range(1200))
    assert weights_along(twin)[-1] is not weights_along(model)[-1]
    abstract = sv.eval_shape(lambda: chain(1200, listed=listed))
    assert len(weights_along(abstract)) == len(sv.variables(abstract.eval())) == 1200


def test_a_deep_copy_honours_the_hooks_of_subclasses():
    class Forgetful(Box):
        def __getstate__(self):
            return {"part": self.part}

        def __setstate__(self, state):
            super().__setstate__(state | {"total": state["part"].w.item()})

    class Shared(Box):
        def __deepcopy__(self, memo):
            return self

    class Marked(Box):
        def __deepcopy__(self, memo):
            twin = super().__deepcopy__(memo)
            twin.mark = twin.part.w.item()
            return twin

    lock = Box(uncopyable=(i for i in ()))
    model = Box(a=Forgetful(part=Box(w=one()), lock=lock), b=Shared(), c=Marked(part=Box(w=one())))
    twin = copy.deepcopy(model)
    assert (twin.a.total, hasattr(twin.a, "lock"), twin.c.mark) == (1, False, 1)
    assert twin.b is model.b and twin.c.part is not model.c.part


def test_a_deep_copy_fills_objects_in_pythons_order():
    class Counting(sv.Module):
        def __setstate__(self, state):
            super().__setstate__({**state, "seen": len(state["shared"])})

    class Copied:
        def __deepcopy__(self, memo):
            return "by the mixin"

    class Mixed(sv.Module, Copied):
        pass

    shared, child = [1, 2], Counting()
    child.shared = shared
    twin = copy.deepcopy(Box(shared=shared, child=child, mixed=Mixed()))
    assert (twin.child.seen, twin.mixed) == (2, "by the mixin")
    assert twin.child.shared is twin.shared


def test_paths_follow_the_order_of_a_containers_subclass():
    class Backwards(sv.VarList):
        def __iter__(self):
            return reversed(self)

    first, last = one(), one()
    assert sv.variables(Backwards([first, last]))["0"] is last


def test_variables_with_equal_attributes_have_one_structure():
    a, b = one(), one()
    a.tags, b.tags = {"x": 1, "y": 2}, {"y": 2, "x": 1}
    assert jax.tree.structure(a) == jax.tree.structure(b)
    a.hook, b.hook = types.MethodType(len, [1]), types.MethodType(len, [1])
    assert jax.tree.structure(a) != jax.tree.structure(b)
