"""Small layers, and well-known architectures built of them."""

import jax
import jax.numpy as jnp
from jax import lax

import statevar as sv


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def weights(*shape):
    return sv.TrainVar(jnp.full(shape, 0.1))


class Linear(sv.Module):
    def __init__(self, n_in, n_out):
        self.w, self.b = weights(n_in, n_out), weights(n_out)

    def __call__(self, x):
        return x @ self.w + self.b


class Conv(sv.Module):
    def __init__(self, n_in, n_out, size, stride=1):
        self.w, self.stride = weights(size, size, n_in, n_out), stride

    def __call__(self, x):
        axes = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, self.w.value, (self.stride,) * 2, "SAME", None, None, axes
        )


class BatchNorm(sv.Module):
    def __init__(self, n):
        self.scale, self.bias = weights(n), weights(n)
        self.mean, self.var = sv.Variable((n,)), sv.Variable(jnp.ones(n))

    def __call__(self, x):
        axes = tuple(range(x.ndim - 1))
        mean, var = x.mean(axes), x.var(axes)
        self.mean += 0.1 * (mean - self.mean)
        self.var += 0.1 * (var - self.var)
        return (x - mean) * lax.rsqrt(var + 1e-5) * self.scale + self.bias


class LayerNorm(sv.Module):
    def __init__(self, n):
        self.scale, self.bias = weights(n), weights(n)

    def __call__(self, x):
        return jax.nn.standardize(x) * self.scale + self.bias


class Dropout(sv.Module):
    def __init__(self, rng):
        self.rng = rng

    def __call__(self, x):
        return x * self.rng.bernoulli(0.5, x.shape) * 2 if self.training else x


class Embedding(sv.Module):
    def __init__(self, count, width):
        self.table = weights(count, width)

    def __call__(self, ids):
        return self.table[ids]

    def attend(self, x):
        return x @ self.table.T


class Net(sv.Module):
    """A model from its forward function, `forward(self, *inputs)`, and its members."""

    def __init__(self, forward, **members):
        self.forward = forward
        for name, member in members.items():
            setattr(self, name, member)

    def __call__(self, *inputs, **keywords):
        return self.forward(self, *inputs, **keywords)


def max_pool(x, size):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), "SAME")


class BasicBlock(sv.Module):
    def __init__(self, n_in, n_out):
        stride = n_out // n_in
        self.conv1, self.bn1 = Conv(n_in, n_out, 3, stride), BatchNorm(n_out)
        self.conv2, self.bn2 = Conv(n_out, n_out, 3), BatchNorm(n_out)
        self.down = [Conv(n_in, n_out, 1, stride), BatchNorm(n_out)] if stride > 1 else []

    def __call__(self, x):
        y = self.bn2(self.conv2(jax.nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.down:
            x = layer(x)
        return jax.nn.relu(x + y)


class ResNet18(sv.Module):
    def __init__(self):
        widths = [64, 64, 128, 128, 256, 256, 512, 512]
        self.conv, self.bn = Conv(3, 64, 7, 2), BatchNorm(64)
        self.blocks = [BasicBlock(a, b) for a, b in zip([64, *widths], widths, strict=False)]
        self.fc = Linear(512, 1000)

    def __call__(self, x):
        x = max_pool(jax.nn.relu(self.bn(self.conv(x))), 3)
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean((1, 2)))


class DoubleConv(sv.Module):
    def __init__(self, n_in, n_out):
        self.a, self.b = Conv(n_in, n_out, 3), Conv(n_out, n_out, 3)

    def __call__(self, x):
        return jax.nn.relu(self.b(jax.nn.relu(self.a(x))))


class UNet(sv.Module):
    def __init__(self):
        self.down = [DoubleConv(3, 16), DoubleConv(16, 32)]
        self.middle = DoubleConv(32, 64)
        self.up = [DoubleConv(96, 32), DoubleConv(48, 16)]
        self.head = Conv(16, 2, 1)

    def __call__(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = max_pool(skips[-1], 2)
        x = self.middle(x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[3]), "nearest")
            x = block(jnp.concatenate([skip, x], -1))
        return jax.nn.softmax(self.head(x))


class Attention(sv.Module):
    def __init__(self, width):
        self.qkv, self.proj = Linear(width, 3 * width), Linear(width, width)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(x).reshape(*x.shape[:-1], -1, 64), 3, -2)
        return self.proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class TransformerBlock(sv.Module):
    def __init__(self, width):
        self.ln1, self.attn, self.ln2 = LayerNorm(width), Attention(width), LayerNorm(width)
        self.fc, self.out = Linear(width, 4 * width), Linear(4 * width, width)

    def __call__(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.out(jax.nn.gelu(self.fc(self.ln2(x))))


class GPT2(sv.Module):
    def __init__(self, blocks=12, width=768):
        self.wte, self.wpe = Embedding(50257, width), Embedding(1024, width)
        self.h = [TransformerBlock(width) for _ in range(blocks)]
        self.ln = LayerNorm(width)

    def __call__(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[-1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln(x))
