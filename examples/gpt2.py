"""GPT-2 from pretrained weights: generation with a key-value cache, and LoRA fine-tuning.

    python examples/gpt2.py --prompt "The meaning of life is"
    python examples/gpt2.py --text my_text.txt --run runs/lora --steps 50

`--model` is a name on Hugging Face, or a folder with config.json, model.safetensors and
tokenizer.json. Run the second command again after stopping it, and it resumes.
"""

import argparse
import dataclasses
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import statevar as sv


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float = 1e-5

    @classmethod
    def read(cls, path):
        stored = json.loads(path.read_text(encoding="utf-8"))
        supported = {
            "model_type": "gpt2",
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "tie_word_embeddings": True,
        }
        for name, value in supported.items():
            if stored.get(name, value) != value:
                raise ValueError(
                    f"{path} has {name}={stored[name]!r}; only {value!r} is supported."
                )
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})


# The attributes have the names that the published weights have.


class Embedding(sv.Module):
    def __init__(self, count, width):
        self.weight = sv.TrainVar((count, width))

    def __call__(self, ids):
        return self.weight[ids]


class TiedOutput(sv.Module):
    def __init__(self, embedding):
        self.weight = embedding.weight

    def __call__(self, x):
        return jnp.einsum("...d,vd->...v", x, self.weight)


class LayerNorm(sv.Module):
    def __init__(self, config):
        self.weight = sv.TrainVar(jnp.ones(config.n_embd))
        self.bias = sv.TrainVar(config.n_embd)
        self.epsilon = config.layer_norm_epsilon

    def __call__(self, x):
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(x.var(-1, keepdims=True) + self.epsilon) * self.weight + self.bias


class Linear(sv.Module):
    def __init__(self, n_in, n_out):
        self.weight = sv.TrainVar((n_in, n_out))
        self.bias = sv.TrainVar(n_out)
        self.lora = None

    def __call__(self, x):
        y = x @ self.weight + self.bias
        return y if self.lora is None else y + self.lora(x)


class LoRA(sv.Module):
    """A low-rank correction to a linear layer. It starts at zero."""

    def __init__(self, n_in, n_out, rank, rng):
        self.down = sv.TrainVar(rng.normal((n_in, rank)) / n_in**0.5)
        self.up = sv.TrainVar((rank, n_out))

    def __call__(self, x):
        return x @ self.down @ self.up


class Cache(sv.Module):
    """The keys and values that one layer has computed so far."""

    def __init__(self, config, batch_size, capacity):
        shape = (batch_size, capacity, config.n_head, config.n_embd // config.n_head)
        self.keys = sv.Variable(shape, batch_axis=0)
        self.values = sv.Variable(shape, batch_axis=0)
        self.length = sv.Variable((), dtype=int)

    def extend(self, keys, values, positions):
        self.keys[:, positions] = keys
        self.values[:, positions] = values
        self.length += len(positions)
        return self.keys.value, self.values.value


class Attention(sv.Module):
    def __init__(self, config):
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = Linear(config.n_embd, config.n_embd)
        self.n_head = config.n_head

    def __call__(self, x, positions, cache):
        heads = self.c_attn(x).reshape(*x.shape[:2], 3, self.n_head, -1)
        queries, keys, values = jnp.unstack(heads, axis=2)
        if cache is not None:
            keys, values = cache.extend(keys, values, positions)
        is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=is_past)
        return self.c_proj(mixed.reshape(x.shape))


class MLP(sv.Module):
    def __init__(self, config):
        self.c_fc = Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = Linear(4 * config.n_embd, config.n_embd)

    def __call__(self, x):
        return self.c_proj(jax.nn.gelu(self.c_fc(x)))


class Block(sv.Module):
    def __init__(self, config):
        self.ln_1, self.attn = LayerNorm(config), Attention(config)
        self.ln_2, self.mlp = LayerNorm(config), MLP(config)

    def __call__(self, x, positions, cache):
        x += self.attn(self.ln_1(x), positions, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(sv.Module):
    def __init__(self, config):
        self.config = config
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.h = [Block(config) for _ in range(config.n_layer)]
        self.ln_f = LayerNorm(config)
        self.lm_head = TiedOutput(self.wte)

    def __call__(self, tokens, caches=None):
        """Logits for tokens of shape (batch, time), which follow those in the caches."""
        self.check_length(tokens.shape[1])
        positions = jnp.arange(tokens.shape[1]) + (caches[0].length if caches else 0)
        x = self.wte(tokens) + self.wpe(positions)
        for i, block in enumerate(self.h):
            x = block(x, positions, caches[i] if caches else None)
        return self.lm_head(self.ln_f(x))

    def check_length(self, length):
        if not 0 < length <= self.config.n_positions:
            raise ValueError(
                f"The model takes 1 to {self.config.n_positions} tokens, not {length}."
            )

    @sv.jit(static_argnames=("count", "temperature"))
    def generate(self, prompt, count, temperature=0.0, rng=None):
        """The next `count` tokens: the likeliest ones, or samples from `rng` at a temperature."""
        batch_size, capacity = len(prompt), prompt.shape[1] + count
        self.check_length(capacity)
        caches = [Cache(self.config, batch_size, capacity) for _ in self.h]

        def next_token(tokens):
            logits = self(tokens, caches)[:, -1:]
            return rng.categorical(logits / temperature) if temperature else logits.argmax(-1)

        first = next_token(prompt)
        _, rest = sv.scan(lambda last, _: (next_token(last),) * 2, first, length=count - 1)
        return jnp.hstack([first, rest[..., 0].T])


def find_folder(name):
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return pathlib.Path(snapshot_download(name, allow_patterns=files))


def load(folder):
    def rename(path):
        is_causal_mask = path.endswith((".attn.bias", ".attn.masked_bias"))
        return None if is_causal_mask else path.removeprefix("transformer.")

    config = Config.read(folder / "config.json")
    model = sv.eval_shape(lambda: GPT2(config))  # no memory is spent on initial values
    sv.restore(folder / "model.safetensors", model, rename=rename, cast=True)
    return model


def add_lora(model, rank, rng):
    for block in model.h:
        block.attn.c_attn.lora = LoRA(*block.attn.c_attn.weight.shape, rank, rng)


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def accumulated_gradients(model, wrt, microbatches):
    """The mean loss and gradients, with only one microbatch's activations in memory at a time."""
    totals = sv.var_dict({path: sv.Variable(v.shape) for path, v in wrt.items()})

    def accumulate(tokens):
        loss, grads = sv.value_and_grad(next_token_loss, wrt=wrt)(model, tokens)
        for path, total in totals.items():
            total += grads[path] / len(microbatches)
        return loss

    return sv.for_loop(accumulate, microbatches).mean(), totals


def finetune(model, tokens, run, steps, *, shape=(4, 2, 64), learning_rate=2e-3):
    """Train the LoRA weights up to step `steps`, from the last checkpoint in `run` if there is one.

    `shape` gives the microbatches in a step, the sequences in each, and each sequence's tokens.
    """
    *batch, length = shape
    if len(tokens) < length:
        raise ValueError(f"The text has {len(tokens)} tokens, and needs at least {length}.")
    adapters = sv.variables(model, "*.lora.*")
    optimizer = sv.Optimizer(adapters, optax.adam, learning_rate=learning_rate)
    rng = sv.RandomState(0)

    @sv.jit
    def train_step(tokens):
        starts = rng.randint((*batch, 1), 0, len(tokens) - length + 1)
        loss, grads = accumulated_gradients(model, adapters, tokens[starts + jnp.arange(length)])
        optimizer.update(grads)
        return loss

    # The frozen weights are left out. The stream is in, so a resumed run sees the same batches.
    state = {"adapters": adapters, "optimizer": optimizer, "rng": rng}
    losses = []
    with sv.Checkpointer(run, state, keep=2, every=10) as checkpoints:
        for step in range((checkpoints.restore() or 0) + 1, steps + 1):
            losses.append(float(train_step(tokens)))
            checkpoints.save(step, metrics={"loss": losses[-1]}, force=step == steps)
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--text", type=pathlib.Path, help="a file to fine-tune on first")
    parser.add_argument("--run", default="runs/lora", help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)
    if not args.prompt or args.tokens < 1 or args.temperature < 0:
        parser.error("give a prompt, at least one token, and a temperature of 0 or more")

    from tokenizers import Tokenizer

    folder = find_folder(args.model)
    model, tokenizer = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = sv.RandomState(0)
    if args.text:
        add_lora(model, 8, rng)
        tokens = jnp.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids)
        finetune(model, tokens, args.run, args.steps)
    prompt = np.array([tokenizer.encode(args.prompt).ids])
    generated = model.generate(prompt, args.tokens, args.temperature, rng)
    print(args.prompt + tokenizer.decode(generated[0].tolist()))


if __name__ == "__main__":
    main()
