"""A Llama-style decoder, trained with FSDP and tensor parallelism at any size.

    python examples/llama.py --cpu-devices 8 --mesh 2 4 --run runs/small --steps 20
    python examples/llama.py --cpu-devices 8 --mesh 4 2 --run runs/small --steps 40
    python examples/llama.py --cpu-devices 6 --mesh 2 3 --steps 0 \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --export smol.safetensors
    python examples/llama.py --plan

The second command resumes the first on another mesh. The third loads a pretrained model straight
into shards, and writes it out as it came. The last compiles a step of the 70B model for 256
simulated devices, and prints what each would hold. It allocates no weights.
"""

import argparse
import dataclasses
import json
import pathlib

import humanize
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import statevar as sv

#: FSDP splits the width of every weight over "data". Tensor parallelism splits its other axis.
RULES = {"width": "data", "heads": "model", "hidden": "model", "words": "model"}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields have the names that they have in a published model's config.json."""

    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 128
    num_hidden_layers: int = 2
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    compute_dtype: str = "bfloat16"

    @property
    def head_size(self):
        return self.hidden_size // self.num_attention_heads

    @classmethod
    def read(cls, path):
        stored = json.loads(path.read_text(encoding="utf-8"))
        config = cls(
            **{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored}
        )
        supported = {"model_type": "llama", "hidden_act": "silu", "head_dim": config.head_size}
        supported |= {"rope_scaling": None, "rope_parameters": None}
        for name, value in supported.items():
            if stored.get(name, value) != value:
                raise ValueError(
                    f"{path} has {name}={stored[name]!r}; only {value!r} is supported."
                )
        return config


LLAMA_70B = Config(128_256, 8192, 28_672, 80, 64, 8, rope_theta=500_000.0)


def split(x, *spec):
    """Say how an activation lies on the mesh, so that XLA gathers the weights and not this."""
    return jax.lax.with_sharding_constraint(x, P(*spec))


def rotated(x, theta):
    """Rotary position embeddings, for an array of shape (batch, time, heads, size)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, -1).astype(x.dtype)


# The attributes have the names, and the weights the layout, that published models have.


class Linear(sv.Module):
    def __init__(self, rng, n_out, n_in, axis_names):
        self.weight = sv.TrainVar(0.02 * rng.normal((n_out, n_in)), axis_names=axis_names)

    def __call__(self, x):
        return jnp.einsum("...i,oi->...o", x, self.weight.astype(x.dtype))


class RMSNorm(sv.Module):
    def __init__(self, config):
        self.weight, self.epsilon = sv.TrainVar(jnp.ones(config.hidden_size)), config.rms_norm_eps

    def __call__(self, x):
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.epsilon)
        return (wide * scale * self.weight).astype(x.dtype)


class Attention(sv.Module):
    def __init__(self, config, rng):
        width, shared = config.hidden_size, config.num_key_value_heads * config.head_size
        self.q_proj = Linear(rng, width, width, ("heads", "width"))
        self.k_proj = Linear(rng, shared, width, ("heads", "width"))
        self.v_proj = Linear(rng, shared, width, ("heads", "width"))
        self.o_proj = Linear(rng, width, width, ("width", "heads"))
        self.head_size, self.theta = config.head_size, config.rope_theta

    def __call__(self, x):
        queries, keys, values = (
            split(layer(x).reshape(*x.shape[:2], -1, self.head_size), "data", None, "model")
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = rotated(queries, self.theta), rotated(keys, self.theta)
        mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        return self.o_proj(mixed.reshape(x.shape))


class MLP(sv.Module):
    def __init__(self, config, rng):
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate_proj = Linear(rng, hidden, width, ("hidden", "width"))
        self.up_proj = Linear(rng, hidden, width, ("hidden", "width"))
        self.down_proj = Linear(rng, width, hidden, ("width", "hidden"))

    def __call__(self, x):
        hidden = jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(split(hidden, "data", None, "model"))


class Block(sv.Module):
    def __init__(self, config, rng):
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config, rng)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config, rng)

    def __call__(self, x):
        x = split(x + self.self_attn(self.input_layernorm(x)), "data")
        return split(x + self.mlp(self.post_attention_layernorm(x)), "data")


class Llama(sv.Module):
    def __init__(self, config, seed=0):
        rng, self.config = sv.RandomState(seed), config
        table = config.vocab_size, config.hidden_size, ("words", "width")
        self.embed_tokens = Linear(rng, *table)
        # One block, each of whose weights has a first axis for the layers.
        self.layers = sv.vmap(lambda: Block(config, rng), axis_size=config.num_hidden_layers)()
        self.norm = RMSNorm(config)
        self.lm_head = self.embed_tokens if config.tie_word_embeddings else Linear(rng, *table)

    def __call__(self, tokens):
        """The logits for tokens of shape (batch, time). Call it under `jax.set_mesh`."""
        table = split(self.embed_tokens.weight.astype(self.config.compute_dtype), "model")
        x = split(table[tokens], "data")
        x, _ = sv.scan(lambda x, layer: (layer(x), None), x, self.layers, remat=True)
        return split(self.lm_head(self.norm(x)), "data", None, "model").astype(jnp.float32)


def cross_entropy(logits, targets):
    """With a one-hot product, no device needs the logits of all words."""
    chosen = (logits * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def adamw(learning_rate=3e-3):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate, b2=0.95))


class LossScale(sv.Module):
    """Keeps float16 gradients in range: halves at an overflow, and doubles after a calm stretch."""

    def __init__(self, first=2.0**15, stretch=200):
        self.factor, self.stretch = sv.Variable(first), stretch
        self.calm_steps = sv.Variable((), dtype=jnp.int32)

    def adjust(self, is_finite):
        self.calm_steps = jnp.where(is_finite, self.calm_steps + 1, 0)
        self.factor *= jnp.where(is_finite, jnp.where(self.calm_steps == self.stretch, 2, 1), 0.5)
        self.calm_steps %= self.stretch


class Trainer(sv.Module):
    """All that a checkpoint has to hold."""

    def __init__(self, model, mesh, *, scales_loss=False, offloads=False):
        self.model, self.optimizer = model, sv.Optimizer(model, adamw())
        self.scale = sv.shard(LossScale(), mesh) if scales_loss else None
        if offloads:
            sv.shard(self.optimizer, mesh, memory_kind="pinned_host")

    @sv.jit
    def step(self, microbatches):
        """One update on tokens of shape (microbatches, batch, time). It gives the mean loss."""
        factor = self.scale.factor.value if self.scale else 1.0

        def scaled_loss(tokens):
            return factor * cross_entropy(self.model(tokens[:, :-1]), tokens[:, 1:])

        def accumulate(totals, tokens):
            loss, grads = sv.value_and_grad(scaled_loss, wrt=self.model)(tokens)
            return jax.tree.map(jnp.add, totals, grads), loss

        zeros = jax.tree.map(jnp.zeros_like, sv.variables(self.model).dict_data())
        totals, losses = sv.scan(accumulate, zeros, microbatches)
        grads = jax.tree.map(lambda total: total / (factor * len(microbatches)), totals)
        if self.scale:
            is_finite = jnp.array([jnp.isfinite(grad).all() for grad in grads.values()]).all()
            sv.cond(is_finite, self.optimizer.update, lambda _: None, grads)
            self.scale.adjust(is_finite)
        else:
            self.optimizer.update(grads)
        return losses.mean() / factor


def make_mesh(data, model):
    devices = jax.devices()[: data * model]
    if len(devices) < data * model:
        raise ValueError(
            f"The mesh needs {data * model} devices. Simulate them with --cpu-devices."
        )
    automatic = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((data, model), ("data", "model"), automatic, devices=devices)


def sharded_model(config, mesh):
    """Under `sv.jit` each device makes only its part, and under `sv.eval_shape` none."""
    return sv.shard(Llama(config), mesh, RULES)


def find_folder(name):
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    from huggingface_hub import snapshot_download

    files = ["config.json", "*.safetensors", "*.safetensors.index.json"]
    return pathlib.Path(snapshot_download(name, allow_patterns=files))


def load(folder, mesh, compute_dtype="bfloat16"):
    """Each device reads its own part of the weights, and nothing else."""
    config = dataclasses.replace(Config.read(folder / "config.json"), compute_dtype=compute_dtype)
    model = sv.eval_shape(lambda: sharded_model(config, mesh))
    sv.restore(
        folder, model, rename=lambda name: name.removeprefix("model."), cast=True, restack=True
    )
    return model


def export(model, path, dtype=jnp.bfloat16):
    """Write the weights under their published names, with an entry for each layer."""

    def published(path):
        if path.startswith("layers."):
            layers = range(model.config.num_hidden_layers)
            return [f"model.layers.{i}.{path.removeprefix('layers.')}" for i in layers]
        return path if path.startswith("lm_head.") else f"model.{path}"

    sv.save_safetensors(
        path, model, rename=published, convert=lambda _, x: x.astype(dtype), overwrite=True
    )


def batch_at(step, config, shape, mesh):
    """Sequences that count upward in a stride of their own. A resumed run gets the same ones."""
    *batch, length = shape
    start, stride = np.random.default_rng(step).integers(1, 8, (2, *batch, 1), np.int32)
    tokens = (start + stride * np.arange(length + 1, dtype=np.int32)) % config.vocab_size
    return jax.device_put(tokens, jax.NamedSharding(mesh, P(None, "data")))


def train(trainer, mesh, run, steps, shape):
    """Train up to step `steps`, from the last checkpoint in `run`. SIGTERM saves and stops."""
    losses = []
    checkpoints = sv.Checkpointer(run, trainer, keep=2, every=10, preemption=True)
    with jax.set_mesh(mesh), checkpoints:
        for step in range((checkpoints.restore() or 0) + 1, steps + 1):
            losses.append(float(trainer.step(batch_at(step, trainer.model.config, shape, mesh))))
            print(f"step {step}: loss {losses[-1]:.4f}")
            checkpoints.save(step, metrics={"loss": losses[-1]}, force=step == steps)
            if checkpoints.preempted:
                break
    return losses


def abstract_step(config, mesh, shape, **options):
    """A trainer that has no values, and the type of its batches."""
    trainer = sv.eval_shape(lambda: Trainer(sharded_model(config, mesh), mesh, **options))
    *batch, length = shape
    sharding = jax.NamedSharding(mesh, P(None, "data"))
    return trainer, jax.ShapeDtypeStruct((*batch, length + 1), jnp.int32, sharding=sharding)


def plan(config, mesh, shape, **options):
    trainer, tokens = abstract_step(config, mesh, shape, **options)
    with jax.set_mesh(mesh):
        memory = trainer.step.lower(tokens).compile().memory_analysis()
    whole, weights = sv.summary(trainer), sv.summary(trainer.model)
    print(f"{weights.total_params:,} parameters on a mesh of {dict(mesh.shape)}")
    for path, placement in weights.placements.items():
        print(f"  {path}: {placement}")
    sizes = {
        "weights": weights.device_bytes,
        "the optimizer's state": whole.device_bytes - weights.device_bytes,
        "scratch, with gradients and activations": memory.temp_size_in_bytes,
        "in all": whole.device_bytes + memory.temp_size_in_bytes,
        "and in host memory": whole.host_bytes // mesh.size,
    }
    print("For each device:")
    for what, size in sizes.items():
        print(f"  {what}: {humanize.naturalsize(size, binary=True, format='%.2f')}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plan", action="store_true", help="compile the 70B model's step")
    parser.add_argument("--model", help="a name on Hugging Face, or a folder, to start from")
    parser.add_argument("--mesh", type=int, nargs=2, metavar=("DATA", "MODEL"))
    parser.add_argument("--cpu-devices", type=int, help="simulate so many devices")
    parser.add_argument("--batch", type=int, nargs=3, metavar=("MICROBATCHES", "SIZE", "LENGTH"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--run", default="runs/llama", help="the folder for checkpoints")
    parser.add_argument("--loss-scaling", action="store_true", help="and compute in float16")
    parser.add_argument("--offload", action="store_true", help="keep Adam's state on the host")
    parser.add_argument("--export", type=pathlib.Path, help="a .safetensors file to write")
    args = parser.parse_args(argv)

    if args.plan:
        args.mesh, args.batch = args.mesh or (32, 8), args.batch or (4, 32, 4096)
        args.cpu_devices = args.mesh[0] * args.mesh[1]
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    mesh = make_mesh(*args.mesh or (jax.device_count(), 1))
    options = {"scales_loss": args.loss_scaling, "offloads": args.offload}
    dtype = "float16" if args.loss_scaling else "bfloat16"
    if args.plan:
        return plan(
            dataclasses.replace(LLAMA_70B, compute_dtype=dtype), mesh, args.batch, **options
        )

    if args.model:
        model = load(find_folder(args.model), mesh, dtype)
    else:
        model = sv.jit(lambda: sharded_model(Config(compute_dtype=dtype), mesh))()
    if args.steps:
        shape = args.batch or (2, max(8, mesh.shape["data"]), 32)
        train(Trainer(model, mesh, **options), mesh, args.run, args.steps, shape)
    if args.export:
        export(model, args.export)


if __name__ == "__main__":
    main()
