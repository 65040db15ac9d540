"""The models that are stepped, each as a pure function that every library can wrap."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax


@dataclasses.dataclass
class Work:
    """`forward(params, frozen, state, *batch)` gives `(result, new state)`.

    With `params`, the result is a loss, and a step also trains them with Adam.
    """

    forward: Callable
    batch: tuple
    params: list = dataclasses.field(default_factory=list)
    frozen: list = dataclasses.field(default_factory=list)
    state: list = dataclasses.field(default_factory=list)


def _arrays(shapes, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    scaled = [rng.standard_normal(s, np.float32) / np.sqrt(np.prod(s[:-1]) + s[-1]) for s in shapes]
    return [jnp.asarray(array, dtype) for array in scaled]


def _integers(shape, high):
    return jnp.asarray(np.random.default_rng(0).integers(0, high, shape), jnp.int32)


def _in_groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def counters(count):
    def forward(params, frozen, state, x):
        return state[0] * x, [array + x for array in state]

    return Work(forward, (jnp.ones(8),), state=[jnp.full(8, float(i)) for i in range(count)])


def mlp(depth, width, batch):
    def forward(params, frozen, state, x):
        for w, b in _in_groups(params, 2):
            x = jnp.tanh(x @ w + b)
        return (x**2).mean(), state

    return Work(forward, (*_arrays([(batch, width)]),), _arrays([(width, width), (width,)] * depth))


def _norm(x, gain, bias):
    return jax.nn.standardize(x, axis=-1) * (1 + gain) + bias


def _block_shapes(width):
    attention = [(width,), (width,), (width, 3 * width), (3 * width,), (width, width), (width,)]
    return [
        *attention,
        (width,),
        (width,),
        (width, 4 * width),
        (4 * width,),
        (4 * width, width),
        (width,),
    ]


def _block(x, weights, attend):
    gain, bias, qkv, qkv_bias, out, out_bias, gain2, bias2, up, up_bias, down, down_bias = weights
    heads = (_norm(x, gain, bias) @ qkv + qkv_bias).reshape(*x.shape[:2], 3, -1, 32)
    x += attend(*jnp.unstack(heads, axis=2)).reshape(x.shape) @ out + out_bias
    return x + jax.nn.gelu(_norm(x, gain2, bias2) @ up + up_bias) @ down + down_bias


def _causal(query, key, value):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def _next_token_loss(weights, tokens):
    embedding, *blocks = weights
    x = embedding[tokens[:, :-1]]
    for block in _in_groups(blocks, 12):
        x = _block(x, block, _causal)
    logits = (x @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def transformer(depth, width, batch, length, words=256):
    """Weights and arithmetic are in bfloat16."""
    params = _arrays([(words, width), *_block_shapes(width) * depth], jnp.bfloat16)
    tokens = _integers((batch, length + 1), words)
    return Work(lambda params, _, state, x: (_next_token_loss(params, x), state), (tokens,), params)


def lora(depth, width, batch, length, rank=4):
    frozen = _arrays([(256, width), *_block_shapes(width) * depth])

    def forward(params, frozen, state, tokens):
        weights = list(frozen)
        for layer, (a, b) in enumerate(_in_groups(params, 2)):
            weights[1 + 12 * layer + 2] += a @ b  # the projection to queries, keys and values
        return _next_token_loss(weights, tokens), state

    params = _arrays([(width, rank), (rank, 3 * width)] * depth)
    return Work(forward, (_integers((batch, length + 1), 256),), params, frozen)


def decoding(depth, width, context):
    """One token, with a cache of keys and values. 12 layers make 145 weights."""

    def forward(params, frozen, state, token):
        (embedding, *blocks), (position, *caches) = frozen, state
        x, new = embedding[token], []

        def attend(query, key, value):
            for part in (key, value):
                new.append(jax.lax.dynamic_update_slice_in_dim(caches[len(new)], part, position, 1))
            return jax.nn.dot_product_attention(
                query, *new[-2:], mask=jnp.arange(context) <= position
            )

        for block in _in_groups(blocks, 12):
            x = _block(x, block, attend)
        return x @ embedding.T, [(position + 1) % context, *new]

    frozen = _arrays([(256, width), *_block_shapes(width) * depth])
    caches = [jnp.zeros((1, context, width // 32, 32)) for _ in range(2 * depth)]
    return Work(forward, (_integers((1, 1), 256),), frozen=frozen, state=[jnp.int32(0), *caches])


def resnet20(batch):
    """With the running statistics of batch normalisation."""
    widths = [16] * 7 + [32] * 6 + [64] * 6
    shapes = [[(3, 3, a, b), (b,), (b,)] for a, b in zip([3, *widths], widths, strict=False)]

    def forward(params, frozen, state, images, labels):
        *convolutions, head = params
        layers, new = iter(_in_groups(convolutions, 3)), []

        def layer(x):
            kernel, gain, bias = next(layers)
            stride = 2 if kernel.shape[3] == 2 * kernel.shape[2] else 1
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
            for statistic in (mean, variance):
                new.append(0.9 * state[len(new)] + 0.1 * statistic)
            return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * (1 + gain) + bias

        x = jax.nn.relu(layer(images))
        for _ in range(9):
            y = layer(jax.nn.relu(layer(x)))
            x = jax.nn.relu(y + (x if x.shape == y.shape else jnp.tile(x[:, ::2, ::2], 2)))
        logits = x.mean((1, 2)) @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    params = _arrays([*(shape for layer in shapes for shape in layer), (64, 10)])
    state = [jnp.zeros(width) for width in widths for _ in range(2)]
    return Work(
        forward, (*_arrays([(batch, 32, 32, 3)]), _integers(batch, 10)), params, state=state
    )
