"""Every operation, each checked against plain arrays in plain Python. Add one to `OPERATIONS`."""

import copy
import dataclasses
import functools
import pickle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import treescope
from flax import nnx

import statevar as sv
from tests.table.kinds import CHOLESKY, MESH, Kind, Model, advanced, as_numbers, is_float, score


@dataclasses.dataclass
class Case:
    """A model of one kind, and the plain value that its variable has at the start."""

    kind: Kind
    value: Any
    model: Model
    folder: Path

    @property
    def variable(self):
        return self.model.variable

    def step(self, *_):
        """Read the variable and assign it. It gives the score of the old value."""
        old = self.variable.value
        self.variable.value = advanced(old)
        return score(old)

    def other_model(self):
        """One of the same kind that holds the advanced value, even if that kind is abstract."""
        model = self.kind.model(self.value)
        model.variable.value = advanced(self.value)
        return model

    def in_first_lane(self):
        """The value that the first lane or device sees. Each gets a stream of its own."""
        if not isinstance(self.variable, sv.RandomState):
            return self.value
        fork = jnp.vectorize(lambda key: jax.random.fold_in(jax.random.split(key)[1], 0))
        return fork(self.value)

    def raw(self):
        bijector = self.kind.bijector()
        return jax.tree.map(bijector.inv, self.value)

    def presented(self, raw):
        return jax.tree.map(self.kind.bijector(), raw)

    def slope(self):
        """The gradient of the score, by each raw array of floats."""
        gradient = jax.grad(lambda raw: score(self.presented(raw)), allow_int=True)(self.raw())
        return floats(gradient)


def floats(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype") and is_float(leaf)]


def same(actual, expected):
    """In structure, units, shapes, dtypes and numbers."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = {8: 1e-9, 4: 2e-4}.get(ours.dtype.itemsize, 2e-2)
        np.testing.assert_allclose(as_numbers(ours), as_numbers(theirs), tolerance, tolerance)


def holds(case, variable, expected):
    """As `same`, but a variable that is still abstract need only have the type."""
    if "abstract" in repr(variable):
        assert "abstract" in repr(case.variable)
        assert (variable.shape, variable.dtype) == (expected.shape, expected.dtype)
    else:
        same(variable.value, expected)


# Transforms


def steps(run, count=1):
    """`run(case)` takes `count` steps, and gives the score of the last."""

    def check(case):
        result, value = run(case), case.value
        for _ in range(count - 1):
            value = advanced(value)
        same(result, score(value))
        same(case.variable.value, advanced(value))

    return check


def leaves_alone(run):
    """`run(case)` gives the score of a step that it then takes back."""

    def check(case):
        same(run(case), score(case.value))
        same(case.variable.value, case.value)

    return check


def twice(function):
    return function(), function()


def while_loop(case):
    return sv.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, case.step()), (0, 0.0))[1]


def in_lanes(run):
    """`run(case)` gives the score that the first lane or device reads."""

    def check(case):
        same(run(case), score(case.in_first_lane()))
        same(case.variable.value, case.value)

    return check


def on_devices(case):
    """Each device has one row of a sharded variable, and the whole of any other."""

    def step():
        whole = case.variable.value
        if case.variable.axis_names is not None:
            whole = jax.lax.all_gather(whole, "rows", tiled=True)
        if not isinstance(case.variable, sv.RandomState):
            case.variable.value = advanced(case.variable.value)
        return score(whole)[None]

    scores = sv.shard_map(step, mesh=MESH, in_specs=(), out_specs=jax.P("rows"))()
    same(scores[0], score(case.in_first_lane()))
    is_stream = isinstance(case.variable, sv.RandomState)
    same(case.variable.value, case.value if is_stream else advanced(case.value))


def rows_of(value, axis):
    if hasattr(value, "todense"):
        return rows_of(value.todense(), axis)
    return [jax.tree.map(lambda x, i=i: jnp.moveaxis(x, axis, 0)[i], value) for i in range(3)]


def over_axis(axis, run):
    """`run(case)` takes one step in each lane or pass, on a slice along `axis`."""

    def check(case):
        scores = run(case)
        same(scores, jnp.stack([score(row) for row in rows_of(case.value, axis)]))
        same(case.variable.value, advanced(case.value))

    return check


def in_python(run):
    return lambda case: jax.disable_jit()(run)(case)


def after_a_trace_outside(case):
    read = sv.jit(lambda: score(case.variable.value))
    read()
    return sv.vmap(lambda _: (read(), case.step())[0], in_axes=1)(case.variable)


def vmap_by_keyword(case):
    axis = case.variable.batch_axis or 0
    over_axis(axis, lambda case: sv.vmap(case.step, mapped=case.variable)())(case)


def every_element(case):
    scores = sv.vmap(sv.vmap(case.step))(case.variable)
    rows = [rows_of(row, 0) for row in rows_of(case.value, 0)]
    same(scores, jnp.array([[score(element) for element in row] for row in rows]))
    same(case.variable.value, advanced(case.value))


def recorded(case):
    _, history = sv.for_loop(case.step, length=2, record={"x": case.variable})
    values = advanced(case.value), advanced(advanced(case.value))
    same(history["x"], jax.tree.map(lambda *x: jnp.stack(x), *values))


def made_by(make):
    def check(case):
        same(make(lambda: copy.deepcopy(case.model)).variable.value, case.value)

    return check


def typed_only(case):
    types = sv.eval_shape(lambda: case.variable.value)
    assert jax.tree.structure(types) == jax.tree.structure(case.value)
    for ours, theirs in zip(jax.tree.leaves(types), jax.tree.leaves(case.value), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def purely(transform):
    def check(case):
        stack = sv.variables(case.model)
        values, result = transform(case)(stack.dict_data())
        same(case.variable.value, case.value)
        stack.assign(values)
        steps(lambda _: result)(case)

    return check


def derivative(of):
    """`of(function, variable)` gives the gradient, and the function takes one step."""

    def check(case):
        slopes = zip(floats(of(case.step, case.variable)), case.slope(), strict=True)
        for ours, theirs in slopes:  # forward mode gives the dtype of the output, as in JAX
            same(ours.astype(theirs.dtype), theirs)
        same(case.variable.value, advanced(case.value))

    return check


def through_as_function(case):
    function, params = sv.as_function(case.step, case.variable)
    function.assign(params)
    same(floats(jax.jit(jax.grad(function, allow_int=True))(params)), case.slope())
    same(case.variable.value, case.value)


def in_own_terms(case):
    own, other = sv.constrained(case.model), sv.constrained(case.other_model())
    with sv.temporarily(own, other.dict_data()):
        same(case.variable.value, advanced(case.value))
    holds(case, case.variable, case.value)
    own.assign(other.dict_data())
    same(case.variable.value, advanced(case.value))
    if not isinstance(case.variable, sv.VariableView):
        same(*own.dict_data().values(), advanced(case.value))


def gradient_in_own_terms(case):
    ours = sv.grad(case.step, wrt=sv.constrained(case.variable))()
    expected = jax.grad(score, allow_int=True)(case.value)
    if case.kind.bijector() is CHOLESKY:  # the zeros above its diagonal cannot vary
        expected = jnp.tril(expected)
    same(floats(ours), floats(expected))
    same(case.variable.value, advanced(case.value))


def jvp(case):
    tangent = sv.grad(lambda: score(case.variable.value), wrt=case.variable)()
    _, slope = sv.jvp(case.step, (case.variable,), (tangent,))
    expected = sum((leaf.astype(float) ** 2).sum() for leaf in case.slope())
    np.testing.assert_allclose(slope, expected, rtol=2e-2)


# Functions of a whole model


def map_values(case):
    twin = sv.map_values(advanced, case.model)
    expected = advanced(case.value)
    if isinstance(case.value, dict):  # it is given each item, the integers too
        expected = {key: advanced(item) for key, item in case.value.items()}
    holds(case, twin.variable, expected)
    holds(case, case.variable, case.value)


def stacked(stack):
    """`stack(case)` gives a stack of two: the model, and another with the advanced value."""

    def check(case):
        both, values = stack(case), (case.value, advanced(case.value))
        scores = sv.for_loop(lambda member: score(member.variable.value), both)
        same(scores, jnp.stack([score(value) for value in values]))
        same(both.variable.value, jax.tree.map(lambda *x: jnp.stack(x), *values))

    return check


def stack_by_vmap(case):
    values = case.value, advanced(case.value)

    def member(is_first):
        twin = copy.deepcopy(case.model)
        twin.variable.value = jax.tree.map(lambda *x: jnp.where(is_first, *x), *values)
        return twin

    return sv.vmap(member)(jnp.array([True, False]))


def gradient_for_each_member(case):
    both = sv.stack_modules([case.model, case.other_model()])
    gradients = sv.vmap(lambda m: sv.grad(lambda: m(1.0), wrt=m.variable)())(both)
    same([leaf[0] for leaf in floats(gradients)], case.slope())


def temporarily(case):
    with sv.temporarily(case.model, case.other_model()):
        same(case.variable.value, advanced(case.value))
    holds(case, case.variable, case.value)


def within(context, case):
    with context:
        return case.step()


def jit_in_temporarily(case):
    def function():
        with sv.temporarily(case.model):
            return sv.jit(case.step)()

    return sv.grad(lambda x: x * function())(1.0)


def assigned_under_plain_jax(case):
    def function(value):
        with sv.temporarily(case.model):
            case.variable.value = value
            return score(case.variable.value)

    same(jax.jit(function)(advanced(case.value)), score(advanced(case.value)))
    holds(case, case.variable, case.value)


def freeze(case):
    sv.freeze(case.model)
    case.model.other = sv.TrainVar(1.0)
    gradients = sv.grad(lambda: case.model(case.model.other), wrt=case.model)()
    same(gradients, {"other": score(case.value)})


def shard(case):
    sv.shard(case.model, MESH)
    steps(lambda case: sv.jit(case.step)())(case)
    assert all(len(x.devices()) == 3 for x in jax.tree.leaves(case.variable.value))


def capture(case):
    outer = Model(inner=case.model)
    _, seen = sv.capture(lambda x: outer.inner(x), outer)(1.0)
    same(seen["inner"], [score(case.value)])


class Prior:
    def log_prob(self, value):
        return score(value)


def log_prior(case):
    for variable in sv.variables(case.model).values():
        variable.prior = Prior()
    (origin,) = sv.variables(case.model).values()
    same(sv.log_prior(case.model), score(jax.device_put(origin.value, jax.memory.Space.Device)))
    same(case.variable.value, case.value)


def optimizer(transformation, wrap=lambda function: function):
    def check(case):
        case.model.other = sv.TrainVar(1.0)
        is_trained = getattr(case.variable, "trainable", isinstance(case.variable, sv.VariableView))
        ours = sv.Optimizer(case.model, transformation)
        wrap(lambda: ours.minimize(lambda: case.model(1.0) + case.model.other))()

        leaves, tree = jax.tree.flatten(case.raw())
        params = [jnp.asarray(1.0, float), *(floats(leaves) if is_trained else [])]
        gradients = [jnp.asarray(1.0, float), *(case.slope() if is_trained else [])]
        updates, _ = transformation.update(gradients, transformation.init(params), params)
        other, *new = optax.apply_updates(params, updates)
        leaves = [new.pop(0) if is_trained and is_float(leaf) else leaf for leaf in leaves]
        same(case.model.other.value, other)
        same(case.variable.value, case.presented(tree.unflatten(leaves)))

    return check


CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))


def assign_from(source):
    def check(case):
        source(case, case.other_model())
        same(case.variable.value, advanced(case.value))

    return check


# Copies and files


def copied(make):
    """`make(case)` gives an independent model with the same value."""

    def check(case):
        twin = make(case)
        holds(case, twin.variable, case.value)
        assert getattr(twin.variable, "trainable", 0) == getattr(case.variable, "trainable", 0)
        twin.variable.value = advanced(case.value)
        same(twin.variable.value, advanced(case.value))
        holds(case, case.variable, case.value)

    return check


def as_pytree(case):
    children, aux = case.variable.tree_flatten()
    assert jax.tree.structure(case.variable).node_data()[1] == aux
    return Model(v=type(case.variable).tree_unflatten(aux, copy.deepcopy(children)))


def through_nnx(case):
    exported = sv.to_nnx(case.model)
    same(nnx.jit(lambda module: module(1.0))(exported), score(case.value))


def file_of(save, name):
    def check(case):
        save(case.folder / name, case.other_model())
        sv.restore(case.folder / name, case.model)
        same(case.variable.value, advanced(case.value))

    return check


def in_the_background(path, model):
    with sv.Checkpointer(path, model) as run:
        run.save(1)


def model_file(name, **options):
    def load(case):
        sv.save_model(case.folder / name, case.model, **options)
        return sv.load_model(case.folder / name, allow=["tests", "numpyro", "brainunit", "unxt"])

    return copied(load)


# Reports


def stored_size(case):
    return sum(leaf.size for leaf in jax.tree.leaves(list(sv.variables(case.model).values())))


def means(case):
    """For each stored array of numbers. A view is left to its origin."""
    value = case.value
    if isinstance(case.variable, sv.VariableView):
        value = jnp.concatenate([value[:1], value])
    leaves = [] if isinstance(case.variable, sv.RandomState) else jax.tree.leaves(value)
    return [float(leaf.astype(float).mean()) for leaf in leaves]


def stats(case):
    rows = sv.stats(case.model, columns=["name", "mean"]).rows
    found = [row["mean"] for row in rows if row["mean"] is not None]
    expected = [] if "abstract" in repr(case.variable) else means(case)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def stats_of_a_file(case):
    """It has the same rows, but for those that it marks as raw."""
    sv.save(case.folder / "saved", case.model)
    columns = ["name", "kind", "mean"]
    live, stored = (sv.stats(x, columns=columns).rows for x in (case.model, case.folder / "saved"))
    if case.variable.transform is None:
        assert sorted(map(str, stored)) == sorted(map(str, live))
    else:
        assert stored[0]["kind"] == "TrainVar (raw)"
        np.testing.assert_allclose(stored[0]["mean"], case.raw().mean(), rtol=1e-4)


def summary(case):
    is_counted = not isinstance(case.variable, sv.RandomState)
    assert sv.summary(case.model, 1.0).total_params == stored_size(case) * is_counted


def plot(case):
    assert "digraph" in sv.plot_network(case.model, 1.0, hide_weights=False).source
    holds(case, case.variable, case.value)


def shown(case):
    for text in (repr(case.variable), treescope.render_to_text(case.variable)):
        assert type(case.variable).__name__ in text


OPERATIONS = {
    "eager": steps(Case.step),
    "jit": steps(lambda case: twice(sv.jit(case.step))[1], 2),
    "jit of an argument": steps(lambda case: sv.jit(case.step)(case.variable)),
    "remat": steps(lambda case: sv.remat(case.step)()),
    "checkify": steps(lambda case: sv.checkify(case.step)()[1]),
    "cond": steps(lambda case: sv.cond(jnp.array(True), case.step, lambda: 0.0)),
    "switch": steps(lambda case: sv.switch(jnp.array(1), [lambda: 0.0, case.step])),
    "scan": steps(lambda case: sv.scan(lambda *_: (case.step(), None), 0.0, length=2)[0], 2),
    "fori_loop": steps(lambda case: sv.fori_loop(0, 2, case.step, 0.0), 2),
    "while_loop": steps(while_loop, 2),
    "shard_map": on_devices,
    "vmap, shared": in_lanes(lambda case: sv.vmap(case.model)(jnp.ones(2))[0]),
    "vmap, axis 0": over_axis(0, lambda case: sv.vmap(case.step)(case.variable)),
    "vmap, axis 1": over_axis(1, lambda case: sv.vmap(case.step, 1)(case.variable)),
    "vmap, axis -1": over_axis(1, lambda case: sv.vmap(case.step, -1)(case.variable)),
    "vmap, both axes": every_element,
    "vmap, mapped=": vmap_by_keyword,
    "vmap of a jit": over_axis(1, after_a_trace_outside),
    "for_loop, axis 0": over_axis(0, lambda case: sv.for_loop(case.step, case.variable)),
    "for_loop in Python": over_axis(0, in_python(lambda c: sv.for_loop(c.step, c.variable))),
    "record": recorded,
    "made under jit": made_by(lambda make: sv.jit(make)()),
    "eval_shape": typed_only,
    "plain JAX in jit": leaves_alone(lambda case: sv.jit(jax.jit(lambda x: case.model(x)))(1.0)),
    "pure": purely(lambda case: jax.jit(sv.pure(case.step, case.model))),
    "export": purely(lambda case: sv.export(case.step, case.model)().call),
    "export, built in": leaves_alone(lambda case: sv.export(case.model, None)(1.0).call(1.0)),
    "grad": derivative(lambda f, v: sv.grad(f, wrt=v)()),
    "grad of a jit": derivative(lambda f, v: sv.grad(sv.jit(f))(v)),
    "jacfwd": derivative(lambda f, v: sv.jacfwd(f, wrt=v)()),
    "vjp": derivative(lambda f, v: sv.vjp(f, v)[1](jnp.ones(()))),
    "jvp": jvp,
    "as_function": through_as_function,
    "grad, constrained": gradient_in_own_terms,
    "constrained": in_own_terms,
    "map_values": map_values,
    "stack_modules": stacked(lambda case: sv.stack_modules([case.model, case.other_model()])),
    "stacked by vmap": stacked(stack_by_vmap),
    "grad for each member": gradient_for_each_member,
    "temporarily": temporarily,
    "temporarily in jit": leaves_alone(
        lambda c: sv.jit(lambda: within(sv.temporarily(c.model), c))()
    ),
    "jit in temporarily": leaves_alone(jit_in_temporarily),
    "temporarily in plain JAX": assigned_under_plain_jax,
    "freeze": freeze,
    "shard": shard,
    "capture": capture,
    "log_prior": log_prior,
    "optimizer": optimizer(CLIPPED),
    "optimizer in jit": optimizer(optax.adamw(0.1), sv.jit),
    "stack, rolling back": leaves_alone(lambda case: within(sv.VariableStack(), case)),
    "stack, assign": assign_from(
        lambda c, m: sv.variables(c.model).assign(sv.variables(m).dict_data())
    ),
    "deepcopy": copied(lambda case: copy.deepcopy(case.model)),
    "clone": copied(lambda case: Model(v=case.variable.clone())),
    "pickle": copied(lambda case: pickle.loads(pickle.dumps(case.model))),
    "pytree": copied(as_pytree),
    "to_nnx": through_nnx,
    "checkpoint": file_of(sv.save, "saved"),
    "checkpoint, not packed": file_of(functools.partial(sv.save, pack=False), "saved"),
    "Checkpointer": file_of(in_the_background, "run"),
    "safetensors": file_of(sv.save_safetensors, "saved.safetensors"),
    "restore from a dict": assign_from(
        lambda c, m: sv.restore(sv.variables(m).dict_data(), c.model)
    ),
    "model folder": model_file("model"),
    "model in YAML": model_file("model.yaml", combine=True),
    "stats": stats,
    "stats of a file": stats_of_a_file,
    "summary": summary,
    "plot": plot,
    "repr": shown,
}
