import copy
import operator
import pickle

import jax
import pytest

import statevar as sv


def one(value=1.0):
    return sv.Variable(value)


@pytest.mark.parametrize(
    "add",
    [
        lambda items: items.append(1.0),
        lambda items: items.extend([one(), 1.0]),
        lambda items: items.insert(0, 1.0),
        lambda items: operator.iadd(items, [1.0]),
        lambda items: operator.setitem(items, slice(0, 1), [1.0]),
        lambda items: operator.add(items, [1.0]),
        lambda items: sv.var_list([1.0]),
    ],
)
def test_a_list_holds_variables_only(add):
    items = sv.var_list([one()])
    with pytest.raises(TypeError, match="variables only"):
        add(items)
    assert len(items) == 1


@pytest.mark.parametrize(
    "add",
    [
        lambda items: operator.setitem(items, "b", 1.0),
        lambda items: items.update(a=5.0, c=one(), b=1.0),
        lambda items: items.setdefault("b", 1.0),
        lambda items: operator.ior(items, {"b": 1.0}),
        lambda items: items | {"b": 1.0},
        lambda items: sv.var_dict.fromkeys("b"),
    ],
)
def test_a_dict_holds_variables_only(add):
    items = sv.var_dict(a=one())
    with pytest.raises(TypeError, match="variables only"):
        add(items)
    assert list(items) == ["a"] and items["a"] == 1


@pytest.mark.parametrize("make", [sv.var_list, lambda pair: sv.var_dict(enumerate(pair))])
def test_assigning_to_a_member_assigns_its_value(make):
    a, b = one(), one(2.0)
    items = make([a, b])
    items[0] = 5.0
    items[0] += 1
    items[1] = one(7.0)
    assert items[0] is a and items[1] is b and (a.item(), b.item()) == (6, 7)
    with pytest.raises(sv.StateError, match="swap"):
        items[0], items[1] = items[1], items[0]
    assert (a.item(), b.item()) == (6, 7)


def test_lists_go_by_identity_and_slices_replace():
    a, b, c = one(), one(), one()
    items = sv.var_list().append(a).extend([b])
    assert (c in items, items.index(b), items.count(b)) == (False, 1, 1)
    items.remove(b)
    assert items[0] is a
    items[:] = [c, a]
    assert items == [c, a] and items != [a, c]


def test_update_takes_every_form():
    items = sv.var_dict().update({"a": one()}, ("b", one()), [("c", one()), ("d", one())], e=one())
    assert "".join(items) == "abcde"


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: jax.tree.map(abs, x)],
)
def test_round_trips_keep_order_and_key_types(duplicate):
    items, named = duplicate((sv.var_list([one(3.0)]), sv.var_dict({"z": one(), 2: one(2.0)})))
    assert (type(items), items[0].item()) == (sv.VarList, 3)
    assert (type(named), [(k, v.item()) for k, v in named.items()]) == (
        sv.VarDict,
        [("z", 1), (2, 2)],
    )


def test_key_paths():
    leaves = jax.tree.leaves_with_path([sv.var_list([one()]), sv.var_dict(w=one())])
    assert [jax.tree_util.keystr(path) for path, _ in leaves] == ["[0][0].value", "[1]['w'].value"]
