"""The InceptionV3 of FID, as a function of weights with torchvision's names and layout.

As in the original TensorFlow graph, average pools leave out padding and Mixed_7c pools by maximum.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from diffusion.numerics import Array


def _pool(x: Array, kind: str, stride: int) -> Array:
    window = (1, 3, 3, 1), (1, stride, stride, 1), "SAME" if stride == 1 else "VALID"
    if kind == "max":
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *window)
    counts = jax.lax.reduce_window(jnp.ones_like(x[:1, ..., :1]), 0.0, jax.lax.add, *window)
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / counts


def features(params: Mapping[str, Array], pixels: Array) -> Array:
    """The 2,048 pooled channels of uint8 RGB images of any size."""

    def conv(x: Array, name: str, stride: int = 1, padding: str = "SAME") -> Array:
        x = jax.lax.conv_general_dilated(
            x,
            params[f"{name}.conv.weight"],
            (stride, stride),
            padding if stride == 1 else "VALID",
            dimension_numbers=("NHWC", "OIHW", "NHWC"),
        )
        gain = params[f"{name}.bn.weight"] * jax.lax.rsqrt(params[f"{name}.bn.running_var"] + 1e-3)
        return jax.nn.relu(
            (x - params[f"{name}.bn.running_mean"]) * gain + params[f"{name}.bn.bias"]
        )

    def chain(x: Array, name: str, length: int, stride: int = 1) -> Array:
        """The layers name_1 … name_length, of which the last has the stride."""
        for index in range(1, length + 1):
            x = conv(x, f"{name}_{index}", stride if index == length else 1)
        return x

    def fork(x: Array, name: str) -> list[Array]:
        return [conv(x, f"{name}a"), conv(x, f"{name}b")]

    def mixed(x: Array, block: str, middle: list[Array], pool: str = "average") -> Array:
        pooled = conv(_pool(x, pool, 1), f"{block}_pool")
        return jnp.concatenate([conv(x, f"{block}1x1"), *middle, pooled], axis=-1)

    def halved(x: Array, *branches: Array) -> Array:
        return jnp.concatenate([*branches, _pool(x, "max", 2)], axis=-1)

    size = (len(pixels), 299, 299, 3)
    x = jax.image.resize(pixels.astype(jnp.float32), size, "bilinear", antialias=False) / 127.5 - 1
    x = conv(conv(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", padding="VALID")
    x = _pool(conv(x, "Conv2d_2b_3x3"), "max", 2)
    x = _pool(conv(conv(x, "Conv2d_3b_1x1"), "Conv2d_4a_3x3", padding="VALID"), "max", 2)
    for b in (f"Mixed_5{letter}.branch" for letter in "bcd"):
        x = mixed(x, b, [chain(x, f"{b}5x5", 2), chain(x, f"{b}3x3dbl", 3)])
    x = halved(x, conv(x, "Mixed_6a.branch3x3", 2), chain(x, "Mixed_6a.branch3x3dbl", 3, 2))
    for b in (f"Mixed_6{letter}.branch" for letter in "bcde"):
        x = mixed(x, b, [chain(x, f"{b}7x7", 3), chain(x, f"{b}7x7dbl", 5)])
    x = halved(x, chain(x, "Mixed_7a.branch3x3", 2, 2), chain(x, "Mixed_7a.branch7x7x3", 4, 2))
    for b, pool in ("Mixed_7b.branch", "average"), ("Mixed_7c.branch", "max"):
        single = fork(chain(x, f"{b}3x3", 1), f"{b}3x3_2")
        x = mixed(x, b, single + fork(chain(x, f"{b}3x3dbl", 2), f"{b}3x3dbl_3"), pool)
    return x.mean(axis=(1, 2))
