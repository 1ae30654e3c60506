"""How a network is told the time and the class."""

import jax.numpy as jnp
from flax import nnx

from diffusion.models.layers import Draw, Linear
from diffusion.numerics import Array


class Embedding(nnx.Module):
    """Maps time features and an optional class label to one vector per sample."""

    def __init__(self, features: int, width: int, classes: int, null_class: bool, draw: Draw):
        self.linear_1 = Linear(features, width, draw=draw)
        self.linear_2 = Linear(width, width, draw=draw)
        self.classes = nnx.Param(draw((classes + null_class, width), 1)) if classes else None
        self.null_label = classes if null_class else None

    def __call__(self, features: Array, labels: Array | None) -> Array:
        embedding = self.linear_2(nnx.silu(self.linear_1(features)))
        if self.classes is None:
            if labels is not None:
                raise ValueError("This model is unconditional: it takes no class label.")
            return nnx.silu(embedding)
        if labels is None:
            if self.null_label is None:
                raise ValueError("This model needs a class: use diffusion.condition(denoiser, y).")
            labels = jnp.full(len(features), self.null_label)
        return nnx.silu(embedding + jnp.take(self.classes[...], labels, axis=0))
