"""A residual MLP, for low-dimensional data."""

import math
from dataclasses import dataclass

from flax import nnx

from diffusion.checks import check_count
from diffusion.models.embedding import Embedding
from diffusion.models.layers import Draw, Dropout, Linear, sinusoids
from diffusion.numerics import Array

_TIME_FEATURES = 64


@dataclass(frozen=True)
class MLPConfig:
    sample_shape: tuple[int, ...] = (2,)
    width: int = 128
    blocks: int = 3
    dropout: float = 0.0
    num_classes: int = 0
    dtype: str = "float32"  # of the blocks; weights, time and output stay float32

    def __post_init__(self) -> None:
        check_count("width", self.width)
        check_count("blocks", self.blocks)

    def build(self, draw: Draw) -> MLP:
        return MLP(self, draw)


class MLP(nnx.Module):
    def __init__(self, config: MLPConfig, draw: Draw):
        self.config = config
        size, width = math.prod(config.sample_shape), config.width

        def layers() -> nnx.List[Linear]:
            return nnx.List(Linear(width, width, draw=draw) for _ in range(config.blocks))

        self.embedding = Embedding(_TIME_FEATURES, width, config.num_classes, True, draw)
        self.first = Linear(size, width, draw=draw)
        self.inner, self.shifts, self.outer = layers(), layers(), layers()
        self.last = Linear(width, size, zero=True, draw=draw)

    def __call__(
        self, x: Array, t: Array, labels: Array | None = None, *, dropout_key: Array | None = None
    ) -> Array:
        embedding = self.embedding(sinusoids(t, _TIME_FEATURES), labels).astype(self.config.dtype)
        dropout = Dropout(self.config.dropout, dropout_key)
        h = self.first(x.reshape(len(x), -1)).astype(self.config.dtype)
        for inner, shift, outer in zip(self.inner, self.shifts, self.outer, strict=True):
            h += outer(dropout(nnx.silu(inner(h) + shift(embedding))))
        return self.last(h.astype(x.dtype)).reshape(x.shape)
