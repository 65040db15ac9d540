"""One of each kind of object that pickles. The stored pickles name these classes, so add only.

To store a release's pickles, run this from the project's root with that release installed:
`python -c "from tests.storage.pickle_examples import write; write('folder')"`.
"""

import dataclasses
import functools
import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import statevar as sv

X = np.array([[1.0, 2.0], [3.0, 5.0]], np.float32)
KERNEL = np.array([[1.0, -1.0], [0.5, 2.0]], np.float32)


class Voltage(sv.Variable):
    pass


class Window(sv.VariableView):
    pass


class Gains(sv.VarList):
    pass


class Line(sv.Module):
    def __init__(self):
        self.w, self.calls = sv.TrainVar(jnp.array([1.0, 2.0])), sv.Variable(np.int32(0))

    def __call__(self, x):
        self.calls += 1
        return (self.w * x).sum()

    @sv.jit
    def compiled(self, x):
        return self(x)


@dataclasses.dataclass(slots=True, frozen=True, eq=False)
class Slotted(sv.Module):
    scale: sv.TrainVar


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, use_bias=False, name="inner")(x)


@sv.jit
def doubled(x):
    return 2 * x


def cube(x):
    return (x**3).sum()


def variables():
    voltage = Voltage(X, batch_axis=0, axis_names=("cell",), ready_to_trace=False)
    voltage.unit = "mV"
    return {
        "subclass": voltage,
        "trained": sv.TrainVar(jnp.array([1.5, 2.5], jnp.bfloat16)),
        "parameter": sv.Parameter(np.int8(3)),
        "abstract": sv.Variable(jax.ShapeDtypeStruct((2, 3), jnp.float32)),
    }


def streams():
    return [sv.RandomState(7), sv.RandomState(jax.random.key(7, impl="rbg"))]


def views():
    origin, row = sv.Variable(X), sv.Variable(np.int32(1))
    window = Window(origin, (slice(None), np.array([1, 0])))
    window.label = "swapped"
    return origin, row, sv.VariableView(origin, row), window


def containers():
    a, b = sv.Variable(1.0), sv.Variable(2.0)
    gains = Gains([a, b])
    gains.label = "gains"
    by_id = sv.VariableStack()
    by_id.add(b)
    return gains, sv.var_list([b]), sv.var_dict(z=a, a=b), sv.variables({"a": a}), by_id


def module():
    root = sv.Module()
    root.lines = [Line(), Line()]
    root.lines[1].parent, root.tied = root, root.lines[0].w
    root.method, root.wrapped = root.lines[0].compiled, sv.jit(root.lines[1])
    return root.eval()


def optimizer():
    line = Line()
    line.optimizer = sv.Optimizer(line, optax.sgd, learning_rate=sv.Parameter(0.5), momentum=0.5)
    line.optimizer.update({"w": jnp.ones(2)})
    return line


def transforms():
    names = "grad hessian jacfwd jacrev jit make_jaxpr remat value_and_grad vector_grad vmap"
    mesh = jax.sharding.AbstractMesh((1,), ("i",))
    line = Line()
    return {name: getattr(sv, name)(cube) for name in names.split()} | {
        "decorated": doubled,
        "decorator": sv.vmap(in_axes=1),
        "with options": sv.grad(line, wrt=line),
        "pure": sv.pure(line, line),
        "shard_map": sv.shard_map(cube, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()),
    }


def public_names():
    """References to every function and class, as `functools.partial` or a process pool makes."""
    return {name: getattr(sv, name) for name in sv.__all__} | {
        "partial": functools.partial(sv.save)
    }


def from_nnx():
    layer = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.asarray(KERNEL)
    layer.kernel_init = layer.bias_init = None  # closures, in the releases of Flax that keep them
    return sv.from_nnx(layer)


def to_nnx():
    outer = sv.Module()
    outer.line = Line()
    return sv.to_nnx(Line()), sv.to_nnx(outer)


def from_linen():
    return sv.from_linen(Dense(), {"params": {"inner": {"kernel": KERNEL}}})


def reports():
    line = Line()
    summary = sv.summary(line, X[0])
    return summary, summary.table(), sv.stats(line), sv.plot_network(line, X[0])


def storage():
    with tempfile.TemporaryDirectory() as folder:
        sv.save(f"{folder}/line", Line(), metadata={"note": 1})
        report = sv.restore(f"{folder}/line", Line())
    checkpointer = sv.Checkpointer("run", Line(), keep=2, every=5)
    checkpointer.directory = Path("run")  # not a path of the machine that stores this
    return report, checkpointer


def errors():
    def raised(action):
        try:
            action()
        except sv.StateError as error:
            error.args = (type(error).__name__,)  # the message has paths of this machine
            return error

    with tempfile.TemporaryDirectory() as folder:
        sv.save(f"{folder}/line", Line())
        Path(folder, "line", "statevar.json").write_text("{")
        damaged = raised(lambda: sv.restore(f"{folder}/line", Line()))
    out_of_range = raised(lambda: sv.Variable(2).__setitem__(5, 1.0))
    mismatch = raised(lambda: sv.variables(Line()).assign({}))
    public = [sv.TraceError("TraceError"), sv.StaleReadWarning("StaleReadWarning")]
    return [damaged, out_of_range, mismatch, *public]


def own_terms():
    own = sv.constrained(Slotted(sv.TrainVar(0.5, transform=sv.positive())).eval())
    return own, sv.variables(own)


KINDS = [variables, streams, views, containers, module, optimizer, transforms, public_names]
KINDS += [from_nnx, to_nnx, from_linen, reports, storage, errors, own_terms]


def write(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for make in KINDS:
        Path(folder, f"{make.__name__}.pickle").write_bytes(pickle.dumps(make(), protocol=4))
