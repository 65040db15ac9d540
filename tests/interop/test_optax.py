"""All of Optax through `Optimizer`, against Optax itself."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import statevar as sv

START = {"b": jnp.array([0.5, -1.0]), "w": jnp.array([[1.0, -2.0], [0.3, 0.7]])}
X = jnp.array([[1.0, 2.0], [0.5, -1.0], [2.0, 0.0]])


def loss_by_hand(params, x=X):
    return (jnp.tanh(x @ params["w"] + params["b"]) ** 2).mean()


class Model(sv.Module):
    def __init__(self, dtype=jnp.float32):
        self.b, self.w = sv.TrainVar(START["b"], dtype), sv.TrainVar(START["w"], dtype)
        self.x = sv.Parameter(X)

    def loss(self, x=None):
        return loss_by_hand({"w": self.w, "b": self.b}, self.x if x is None else x)


def assert_params(model, expected, **tolerance):
    for path, value in expected.items():
        assert_allclose(
            getattr(model, path).astype(float), value.astype(float), **tolerance or {"rtol": 1e-4}
        )


def optimizers():
    """Each function of Optax's that makes a transformation from a learning rate."""
    for library in (optax, contrib):
        for name, make in vars(library).items():
            if inspect.isfunction(make) and not name.startswith(("_", "scale_by")):
                parameters = inspect.signature(make).parameters
                required = {n for n, p in parameters.items() if p.default is p.empty}
                if "learning_rate" in parameters and required <= {"learning_rate"}:
                    yield name, lambda make=make: make(learning_rate=0.1)


OPTIMIZERS = dict(optimizers()) | {
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "lbfgs": optax.lbfgs,
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "polyak_sgd": optax.polyak_sgd,
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "sam": lambda: contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.1))),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(0.1), 2),
    "partition": lambda: optax.partition({0: optax.sgd(0.1), 1: optax.adam(0.1)}, {"b": 0, "w": 1}),
}
del OPTIMIZERS["optimistic_adam"]  # deprecated for its second version


#: These differ most in their state and arguments. The others are run with the slow tests.
VARIED = {"adam", "adafactor", "apply_if_finite", "lbfgs", "muon", "noisy_sgd", "partition", "sam"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in VARIED else pytest.mark.slow) for name in OPTIMIZERS],
)
def test_every_optimizer(name):
    model, tx = Model(), optax.with_extra_args_support(OPTIMIZERS[name]())
    optimizer = sv.Optimizer(model, OPTIMIZERS[name]())
    extra = {"obj_fn": loss_by_hand} if name == "sophia" else {}

    def by_hand(params, state):
        value, grad = jax.value_and_grad(loss_by_hand)(params)
        given = {"value": value, "grad": grad, "value_fn": loss_by_hand} | extra
        updates, state = tx.update(grad, state, params, **({} if name == "sam" else given))
        return optax.apply_updates(params, updates), state, value

    ours, theirs = sv.jit(lambda: optimizer.minimize(model.loss, **extra)), jax.jit(by_hand)
    params, state = START, tx.init(START)
    for _ in range(3):
        params, state, value = theirs(params, state)
        assert_allclose(ours(), value, rtol=1e-4, atol=1e-6)
    assert_params(model, params, rtol=1e-3, atol=1e-5)
    assert jax.tree.structure(optimizer.optax_state) == jax.tree.structure(state)


#: In each of these, one parameter could affect the step of another.
COUPLED = {
    name: OPTIMIZERS[name] for name in ("dog", "lbfgs", "mechanize", "polyak_sgd", "prodigy", "sam")
}
COUPLED["decay, then clip"] = lambda: optax.chain(
    optax.add_decayed_weights(1.0), optax.clip_by_global_norm(0.1), optax.sgd(0.1)
)


@pytest.mark.parametrize("name", COUPLED)
def test_a_frozen_variable_is_as_good_as_absent(name):
    frozen, absent, make = Model(), Model(), COUPLED[name]
    sv.freeze(frozen.w)
    for model, target in ((frozen, frozen), (absent, {"b": absent.b})):
        optimizer = sv.Optimizer(target, make())
        sv.for_loop(lambda _, o=optimizer, m=model: o.minimize(m.loss), length=3)
    assert_params(frozen, {"w": START["w"], "b": absent.b.value}, rtol=1e-3, atol=1e-5)


def test_lookahead_is_refused():
    with pytest.raises(sv.StateError, match="two copies"):
        sv.Optimizer(Model(), optax.lookahead(optax.sgd(0.1), 2, 0.5))


def test_every_trial_of_a_line_search_sees_the_same_state():
    w, rng, calls = sv.TrainVar(5.0), sv.RandomState(0), sv.Variable(0.0)

    def loss(scale):
        calls.value += 1
        goal = rng.normal()
        return scale * (w - goal) ** 2, goal

    tx = optax.chain(optax.sgd(8.0), optax.scale_by_backtracking_linesearch(9, decrease_factor=0.5))
    value, goal = sv.Optimizer(w, tx).minimize(loss, 1.0, has_aux=True)
    assert_allclose([value, w.value, calls.value], [(5 - goal) ** 2, goal, 1], rtol=1e-5)


def test_optax_state():
    model, tx = Model(), contrib.schedule_free_sgd(0.1)
    optimizer, params, state = sv.Optimizer(model, tx), START, tx.init(START)
    for _ in range(2):
        optimizer.minimize(model.loss)
        updates, state = tx.update(jax.grad(loss_by_hand)(params), state, params)
        params = optax.apply_updates(params, updates)
    f, current = sv.as_function(model.loss, model)
    f.assign(contrib.schedule_free_eval_params(optimizer.optax_state, current))
    assert_params(model, contrib.schedule_free_eval_params(state, params))
    optimizer.optax_state = tx.init(START)
    assert optimizer.optax_state.weight_sum == 0
    with pytest.raises(sv.MathError, match="structure"):
        optimizer.optax_state = optax.adam(0.1).init(START)


def test_a_value_and_gradient_from_the_state():
    model, twin = Model(), Model()
    optimizer, other = sv.Optimizer(model, optax.lbfgs()), sv.Optimizer(twin, optax.lbfgs())

    @sv.jit
    def step():
        f, params = sv.as_function(model.loss, model)
        value, grad = optax.value_and_grad_from_state(f)(params, state=optimizer.optax_state)
        optimizer.update(grad, value=value, grad=grad, value_fn=f)
        other.minimize(twin.loss)

    step(), step()
    assert_params(model, sv.variables(twin, sv.TrainVar).dict_data())


@pytest.mark.parametrize("finish", [lambda tx: tx, optax.MultiSteps.gradient_transformation])
def test_extra_arguments_pass_through_multi_steps(finish):
    model, tx = Model(), optax.MultiSteps(optax.polyak_sgd(), 2)
    optimizer, params, state = sv.Optimizer(model, finish(tx)), START, tx.init(START)
    step, update = sv.jit(lambda: optimizer.minimize(model.loss)), jax.jit(tx.update)
    for _ in range(2):
        step()
        value, grad = jax.value_and_grad(loss_by_hand)(params)
        updates, state = update(grad, state, params, value=value)
        params = optax.apply_updates(params, updates)
    assert_params(model, params)


def test_gradients_for_each_example():
    model, tx = Model(), contrib.dpsgd(0.1, 1.0, 0.5, 0)
    grads = sv.vmap(sv.grad(model.loss, wrt=model))(X)
    with pytest.raises(sv.ShapeError, match="take their mean"):
        sv.Optimizer(model, optax.adam(0.1)).update(grads)
    sv.Optimizer(model, tx).update(grads)
    assert_params(model, optax.apply_updates(START, tx.update(grads, tx.init(START))[0]))


def in_float32(tx):
    return tx._replace(init=lambda params: tx.init(optax.tree.cast(params, jnp.float32)))


@pytest.mark.parametrize(("adapt", "dtype"), [(lambda tx: tx, "bfloat16"), (in_float32, "float32")])
def test_bfloat16_parameters_with_float32_gradients(adapt, dtype):
    model, tx = Model(jnp.bfloat16), optax.adam(0.1)
    optimizer, grads = sv.Optimizer(model, adapt(tx)), jax.grad(loss_by_hand)(START)
    params = optax.tree.cast(START, jnp.bfloat16)
    state = tx.init(params)
    sv.for_loop(lambda _: optimizer.update(grads), length=3)
    for _ in range(3):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    assert_params(model, params, rtol=2e-2, atol=1e-2)
    assert (model.w.dtype, optimizer.optax_state[0].nu["w"].dtype) == ("bfloat16", dtype)


def test_two_optimizers_share_one_gradient():
    model = Model()
    grads = sv.grad(model.loss, wrt=model)()
    for path, rate in (("w", 1.0), ("b", 2.0)):
        sv.Optimizer(sv.variables(model, path), optax.sgd(rate)).update(grads)
    assert_params(model, {"w": START["w"] - grads["w"], "b": START["b"] - 2 * grads["b"]})


def test_keywords_that_would_be_lost():
    model = Model()
    optimizer = sv.Optimizer(model, optax.sgd, learning_rate=0.1)
    with pytest.raises(TypeError, match="not to the loss"):
        optimizer.minimize(model.loss, x=X)
    with pytest.warns(sv.StateWarning, match="does not change that setting"):
        optimizer.minimize(model.loss, learning_rate=0.0)
