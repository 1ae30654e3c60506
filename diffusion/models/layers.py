"""The U-Net's building blocks. Attribute names follow diffusers, so checkpoints map one to one."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from diffusion.models import convolution
from diffusion.numerics import Array

# draw(shape, std) gives initial weights. Drawing them with jax.random would compile a program for
# each layer, which takes ten seconds for a small U-Net.
Draw = Callable[[tuple[int, ...], float], Array]


def sinusoids(t: Array, width: int, shift: float = 1.0, cosine_first: bool = False) -> Array:
    """The Transformer's position features of each time."""
    half = width // 2
    angles = t[:, None] * jnp.exp(
        -math.log(10_000) * jnp.arange(half, dtype=t.dtype) / (half - shift)
    )
    waves = [jnp.sin(angles), jnp.cos(angles)]
    return jnp.concatenate(waves[::-1] if cosine_first else waves, axis=-1)


class _Affine(nnx.Module):
    """A kernel with Glorot's variance, or of zeros, and a bias of zeros."""

    def __init__(self, shape: tuple[int, ...], draw: Draw, zero: bool):
        *window, inputs, outputs = shape
        variance = 0 if zero else 2 / (math.prod(window) * (inputs + outputs))
        self.kernel = nnx.Param(draw(shape, math.sqrt(variance)))
        self.bias = nnx.Param(draw((outputs,), 0))


class Linear(_Affine):
    """Computes in the dtype of its input."""

    def __init__(self, inputs: int, outputs: int, *, draw: Draw, zero: bool = False):
        super().__init__((inputs, outputs), draw, zero)

    def __call__(self, x: Array) -> Array:
        return x @ self.kernel[...].astype(x.dtype) + self.bias[...].astype(x.dtype)


class Conv(_Affine):
    """Computes in the dtype of its input."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, *, draw: Draw, zero: bool = False):
        super().__init__((size, size, inputs, outputs), draw, zero)

    def __call__(self, x: Array, convolve: Callable[..., Array] = convolution.same) -> Array:
        return convolve(x, self.kernel[...].astype(x.dtype)) + self.bias[...].astype(x.dtype)


class GroupNorm(nnx.Module):
    """Group normalisation with float32 statistics, applied as one multiply-add per element."""

    def __init__(self, channels: int, groups: int, eps: float):
        self.scale = nnx.Param(np.ones(channels, np.float32))
        self.bias = nnx.Param(np.zeros(channels, np.float32))
        self.groups, self.eps = groups, eps

    def __call__(self, x: Array) -> Array:
        def group_mean(values: Array) -> Array:
            # Reducing over pixels first keeps the channel axis contiguous, which vectorises.
            groups = values.mean((1, 2)).reshape(len(x), 1, 1, self.groups, -1)
            return jnp.repeat(groups.mean(-1), groups.shape[-1], axis=-1)

        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean = group_mean(wide)
        variance = jnp.maximum(group_mean(wide**2) - mean**2, 0)
        gain = self.scale[...] * jax.lax.rsqrt(variance + self.eps)
        return (wide * gain + (self.bias[...] - mean * gain)).astype(x.dtype)


class ResBlock(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, embedding: int, groups: int, eps: float, draw: Draw
    ):
        self.norm1 = GroupNorm(inputs, groups, eps)
        self.conv1 = Conv(inputs, outputs, draw=draw)
        self.time_emb_proj = Linear(embedding, outputs, draw=draw)
        self.norm2 = GroupNorm(outputs, groups, eps)
        self.conv2 = Conv(outputs, outputs, zero=True, draw=draw)
        self.conv_shortcut = Conv(inputs, outputs, 1, draw=draw) if inputs != outputs else None

    def __call__(self, x: Array, embedding: Array, dropout: Dropout) -> Array:
        h = self.conv1(nnx.silu(self.norm1(x)))
        h += self.time_emb_proj(embedding).astype(h.dtype)[:, None, None]
        h = self.conv2(dropout(nnx.silu(self.norm2(h))))
        return h + (self.conv_shortcut(x) if self.conv_shortcut else x)


class Attention(nnx.Module):
    def __init__(self, channels: int, head_width: int | None, groups: int, eps: float, draw: Draw):
        project = partial(Conv, channels, channels, 1, draw=draw)
        self.group_norm = GroupNorm(channels, groups, eps)
        self.to_q, self.to_k, self.to_v = project(), project(), project()
        self.to_out = project(zero=True)
        self.head_width = head_width or channels

    def __call__(self, x: Array) -> Array:
        h = self.group_norm(x)
        heads = (len(x), -1, x.shape[-1] // self.head_width, self.head_width)
        q, k, v = (project(h).reshape(heads) for project in (self.to_q, self.to_k, self.to_v))
        if x.dtype == jnp.float16:  # JAX has no float16 attention on a CPU
            q, k, v = (part.astype(jnp.float32) for part in (q, k, v))
        mixed = jax.nn.dot_product_attention(q, k, v)
        return x + self.to_out(mixed.astype(x.dtype).reshape(x.shape))


class Dropout:
    """Draws a new mask at each use. Without a key it does nothing."""

    def __init__(self, rate: float, key: Array | None):
        self.rate, self.key = rate, key

    def __call__(self, x: Array) -> Array:
        if self.key is None or not self.rate:
            return x
        self.key, key = jax.random.split(self.key)
        # Random words are costly, so each decides two elements.
        words = jax.random.bits(key, (*x.shape[:-1], (x.shape[-1] + 1) // 2), jnp.uint32)
        draws = words.view(jnp.uint16)[..., : x.shape[-1]]
        return jnp.where(draws >= int(self.rate * 2**16), x / (1 - self.rate), 0)
