"""`train` and `eval` of modules that override them, as PyTorch's often do."""

import jax.numpy as jnp
import pytest
from flax import nnx

import statevar as sv


def holding(**children):
    module = sv.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


class FrozenNorm(sv.Module):
    def __init__(self):
        self.norm, self.other = sv.from_nnx(nnx.BatchNorm(2, rngs=nnx.Rngs(0))), sv.Module()
        self.log = []

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class Merging(sv.Module):
    """As an adapter does, it adds itself to the weight for evaluation."""

    def __init__(self):
        self.w, self.merged = sv.TrainVar(1.0), False

    def train(self):
        if self.merged:
            self.w, self.merged = self.w - 10, False
        self.training = True

    def eval(self):
        if not self.merged:
            self.w, self.merged = self.w + 10, True
        self.training = False


@pytest.mark.parametrize("inside", [lambda f: f, sv.jit], ids=["eager", "in jit"])
def test_a_childs_own_methods_are_called(inside):
    body, adapter = FrozenNorm(), Merging()
    parent = holding(shared=body.norm, parts=[{"body": body}], adapter=adapter, again=adapter)
    body.parent = parent
    switch = {mode: inside(lambda mode=mode: parent.train(mode) and None) for mode in (True, False)}
    for mode in (True, False, False, True, False):
        switch[mode]()
        assert (parent.training, body.training, body.other.training) == (mode,) * 3
        assert body.norm.use_running_average and not body.norm.training
        assert (adapter.training, adapter.w.value) == (mode, 1 if mode else 11)


def test_an_eval_that_calls_its_base():
    calls = []

    class Logged(sv.Module):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

        def eval(self):
            calls.append("eval")
            return super().eval()

    parent = holding(child=Logged())
    parent.child.below = sv.Module()
    assert not parent.eval().child.below.training and parent.train().child.below.training
    assert calls == ["eval", False, True]


def test_a_training_loop_of_that_name_is_not_called():
    class WithData(sv.Module):
        def train(self, data):
            raise NotImplementedError

        def eval(self, data):
            raise NotImplementedError

    class WithDefaults(sv.Module):
        def train(self, epochs=3):
            super().train()
            raise NotImplementedError

        def eval(self):
            return 1 / 0

    class Verbose(sv.Module):
        def train(self, verbose=False):
            raise NotImplementedError

    parent = holding(a=WithData(), b=WithDefaults(), c=Verbose())
    for mode in (False, True):
        parent.train(mode)
        assert parent.a.training is parent.b.training is parent.c.training is mode


def test_all_modules_change_or_none():
    class Failing(sv.Module):
        def train(self, mode=True):
            super().train(mode)
            raise RuntimeError("no")

    class ReadOnly(sv.Module):
        training = property(lambda self: True)

    drop = sv.from_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    for last in (Failing(), ReadOnly()):
        parent = holding(drop=drop, adapter=Merging(), last=last)
        step = sv.jit(drop)
        step(jnp.ones(64))
        with pytest.raises((RuntimeError, AttributeError)):
            parent.eval()
        assert all(module.training for module in sv.modules(parent).values())
        assert (parent.adapter.w.value, parent.adapter.merged) == (1, False)
        assert step(jnp.ones(64)).min() == 0
