import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import statevar as sv

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.parametrize("wrap", [lambda f: f, sv.jit, jax.jit], ids=["plain", "sv", "jax"])
def test_it_collects_and_rolls_back_nested_and_after_an_exception(wrap):
    a, b, untouched = sv.Variable(1.0), sv.Variable(2.0), sv.Variable(3.0)
    members = []

    def work(x):
        with sv.VariableStack() as outer:
            a.value = x
            with pytest.raises(KeyError), sv.VariableStack() as inner:
                b.value = a * 2
                a.value = b + 1
                deepest = jnp.sin(a) * 0 + a
                raise KeyError
            members.extend([list(outer), list(inner)])
            return deepest, a.value

    assert wrap(work)(10.0) == (21, 10)
    assert members == [[id(a), id(b)]] * 2
    assert (a.item(), b.item(), untouched.item()) == (1, 2, 3)


def test_entering_again_records_the_values_of_then():
    v, stack = sv.Variable(1.0), sv.VariableStack()
    with stack:
        v += 1
    v.value = 5
    with stack:
        v += 1
        with stack:
            v += 1
        assert v == 6
    assert v == 5


def test_a_stack_that_outlives_a_trace_keeps_no_tracer():
    v = sv.Variable(1.0)
    stack = sv.VariableStack(v=v)

    @sv.jit
    def trial():
        with stack:
            v.value += 1
            return v.value

    assert (trial(), v.item()) == (2, 1)


def test_threads_do_not_see_each_other():
    v, meet = sv.Variable(0.0), threading.Barrier(2, timeout=30)

    def work(n):
        with sv.VariableStack():
            v.value = n
            meet.wait()
            return v.item(), sv.VariableStack.num_of_stack()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [1, 2])) == [(1, 1), (2, 1)]
    assert v == 0


def test_a_task_started_inside_is_outside():
    v = sv.Variable(0.0)

    async def child():
        v.value = 7
        return sv.VariableStack.is_first_stack()

    async def main():
        with sv.VariableStack() as stack:
            assert await asyncio.create_task(child())
        return len(stack)

    assert (asyncio.run(main()), v.item()) == (0, 7)


def test_ready_to_trace():
    opted_out = sv.Variable(0.0, ready_to_trace=False)
    with sv.VariableStack() as stack:
        made, trained = sv.Variable(0.0), sv.TrainVar(0.0)
        rebuilt = jax.tree.map(abs, made)
        for v in (opted_out, made, trained, rebuilt):
            v += 1
    assert list(stack) == [id(trained)]
    assert [v.item() for v in (opted_out, made, trained, rebuilt)] == [1, 1, 0, 1]
    with stack:
        stack.add(opted_out)
        opted_out += 1
    sv.jit(lambda: opted_out.update(opted_out + 10))()
    assert opted_out == 11
    assert sv.jit(lambda: sv.VariableStack.num_of_stack())() == 0


def test_a_stack_with_keys_refuses_others():
    member, other = sv.TrainVar(1.0), sv.Variable(1.0)
    with sv.VariableStack(a=member):
        assert jnp.cos(member) < 1
        with pytest.raises(sv.StateError, match=r"test_stack.py.*not a member"):
            other += 1


def test_assign_is_all_or_nothing():
    a, b = sv.Variable(1.0), sv.Variable(2.0)
    stack = sv.VariableStack(a=a, b=b)
    for bad in [{"a": 5.0, "b": jnp.ones(2)}, {"a": 5.0}, {"a": 5.0, "b": 5.0, "c": 5.0}, [5.0]]:
        with pytest.raises(sv.MathError):
            stack.assign(bad)
    assert stack.list_data() == [1, 2]
    stack.assign([3.0, jnp.ones(2)], check=False)
    assert (a.item(), b.shape) == (3, (2,))


def test_records_subsets_and_sums():
    w, v = sv.TrainVar(1.0), sv.Variable(2.0)
    first, second = sv.VariableStack(), sv.VariableStack()
    first.add(w)
    second.add(v)
    w.value, v.value = 10, 20
    both = first + second
    trained, others = both.separate_by_instance(sv.TrainVar)
    assert list(trained) == list(both.instance_of(sv.TrainVar)) == [id(w)]
    assert list(others) == list(both.not_instance_of(sv.TrainVar)) == [id(v)]
    assert both.dict_data_of_subset(lambda x: x is v) == {id(v): 20}
    assert both.call_on_subset(lambda x: x is w, type) == {id(w): sv.TrainVar}
    others.collect_values()
    both.assign_org_values()
    assert both.list_data() == [1, 2]
    others.assign_org_values()
    assert v == 20
    both.remove_by_id(id(w), 0)
    assert list(both) == [id(v)]
    with pytest.raises(KeyError):
        both.remove_var_by_id(0, error_when_absent=True)


def test_it_carries_state_through_plain_jit():
    model = sv.Module()
    model.total = sv.Variable(0.0)

    @jax.jit
    def step(values, x):
        with sv.variables(model) as stack:
            stack.assign(values)
            model.total += x
            return stack.dict_data()

    assert step(step(sv.variables(model).dict_data(), 2.0), 3.0) == {"total": 5}
    assert model.total == 0


def test_reading_what_was_not_assigned_warns_where_jax_freezes_it():
    v = sv.Variable(2.0)

    def read(x):
        with sv.VariableStack():
            return v * x

    with pytest.warns(sv.StaleReadWarning):
        jax.jit(read)(1.0)
    assert jax.grad(read)(1.0) == 2
