"""DINOv2 (arXiv 2304.07193), as a function of weights with transformers' names and layout."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from diffusion.numerics import Array

SIZE = 224
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # type: ignore[arg-type]


def resize(pixels: np.ndarray) -> np.ndarray:
    """Bicubic, with no crop, as FD-DINOv2 defines it (arXiv 2306.04675)."""
    images = (Image.fromarray(x).resize((SIZE, SIZE), Image.Resampling.BICUBIC) for x in pixels)
    return np.stack(list(map(np.asarray, images)))


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """torch's bicubic interpolation, whose kernel (a = −0.75) is not the one that JAX has."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])


def features(config: Mapping[str, Any], params: Mapping[str, Array], pixels: Array) -> Array:
    """The final class token of uint8 RGB images that `resize` has been applied to."""

    def linear(x: Array, name: str) -> Array:
        weight = params[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + params[f"{name}.bias"]

    def norm(x: Array, name: str) -> Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    count, patch, width = len(pixels), config["patch_size"], config["hidden_size"]
    side = SIZE // patch
    patches = ((pixels / 255 - _MEAN) / _STD).reshape(count, side, patch, side, patch, 3)
    patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(count, side**2, -1)
    positions = params["embeddings.position_embeddings"][0]
    trained = math.isqrt(len(positions) - 1)
    matrix = _bicubic_matrix(trained, side).astype(np.float32)
    grid = jnp.einsum("ia,jb,abc->ijc", matrix, matrix, positions[1:].reshape(trained, trained, -1))
    x = linear(patches, "embeddings.patch_embeddings.projection") + grid.reshape(-1, width)
    token = jnp.broadcast_to(params["embeddings.cls_token"] + positions[0], (count, 1, width))
    x = jnp.concatenate([token, x], axis=1)

    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        h, heads = norm(x, f"{layer}.norm1"), (*x.shape[:2], config["num_attention_heads"], -1)
        q, k, v = (
            linear(h, f"{layer}.attention.attention.{name}").reshape(heads)
            for name in ("query", "key", "value")
        )
        h = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        x += params[f"{layer}.layer_scale1.lambda1"] * linear(h, f"{layer}.attention.output.dense")
        h = jax.nn.gelu(linear(norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1"), approximate=False)
        x += params[f"{layer}.layer_scale2.lambda1"] * linear(h, f"{layer}.mlp.fc2")
    return norm(x[:, 0], "layernorm")
