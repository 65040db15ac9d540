"""The training step of examples/llama.py in plain JAX, on a dict of weights by path."""

import functools

import jax
import jax.numpy as jnp
import optax

from examples.llama import adamw, cross_entropy, rotated, split


def linear(x, weight):
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


def norm(x, weight, config):
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return (wide * scale * weight).astype(x.dtype)


def block(config, x, w):
    def heads(name):
        projected = linear(normed, w[f"self_attn.{name}_proj.weight"])
        return split(projected.reshape(*x.shape[:2], -1, config.head_size), "data", None, "model")

    normed = norm(x, w["input_layernorm.weight"], config)
    queries, keys, values = map(heads, "qkv")
    queries, keys = rotated(queries, config.rope_theta), rotated(keys, config.rope_theta)
    mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    x = split(x + linear(mixed.reshape(x.shape), w["self_attn.o_proj.weight"]), "data")
    normed = norm(x, w["post_attention_layernorm.weight"], config)
    hidden = jax.nn.silu(linear(normed, w["mlp.gate_proj.weight"]))
    hidden = split(hidden * linear(normed, w["mlp.up_proj.weight"]), "data", None, "model")
    return split(x + linear(hidden, w["mlp.down_proj.weight"]), "data"), None


def logits(config, weights, tokens):
    table = weights["embed_tokens.weight"]
    layers = {path[7:]: w for path, w in weights.items() if path.startswith("layers.")}
    x = split(split(table.astype(config.compute_dtype), "model")[tokens], "data")
    x, _ = jax.lax.scan(
        jax.checkpoint(functools.partial(block, config), prevent_cse=False), x, layers
    )
    x = linear(norm(x, weights["norm.weight"], config), weights.get("lm_head.weight", table))
    return split(x, "data", None, "model").astype(jnp.float32)


def compiled_step(config, weights, state):
    """From `(weights, state, microbatches)` to new ones and the loss. It keeps their shardings."""

    def loss(weights, tokens):
        return cross_entropy(logits(config, weights, tokens[:, :-1]), tokens[:, 1:])

    def step(weights, state, microbatches):
        def accumulate(totals, tokens):
            value, grads = jax.value_and_grad(loss)(weights, tokens)
            return jax.tree.map(jnp.add, totals, grads), value

        totals, losses = jax.lax.scan(
            accumulate, jax.tree.map(jnp.zeros_like, weights), microbatches
        )
        grads = jax.tree.map(lambda total: total / len(microbatches), totals)
        updates, state = adamw().update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, losses.mean()

    shardings = jax.tree.map(lambda x: x.sharding, (weights, state))
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=(*shardings, None))
