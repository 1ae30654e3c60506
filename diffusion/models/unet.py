"""The DDPM U-Net (Ho et al., arXiv 2006.11239), on NHWC images."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from flax import nnx

from diffusion.checks import check_count, check_name
from diffusion.models import convolution
from diffusion.models.embedding import Embedding
from diffusion.models.layers import (
    Attention,
    Conv,
    Draw,
    Dropout,
    GroupNorm,
    ResBlock,
    sinusoids,
)
from diffusion.numerics import Array


@dataclass(frozen=True)
class UNetConfig:
    """The defaults are the paper's CIFAR-10 network, with 35.7M parameters."""

    sample_shape: tuple[int, ...] = (32, 32, 3)
    channels: tuple[int, ...] = (128, 256, 256, 256)  # per level, from the finest
    blocks: int = 2  # per level on the way down; one more on the way up
    attention_levels: tuple[int, ...] = (1,)
    middle_attention: bool = True
    head_width: int | None = None  # None is a single head
    groups: int = 32
    norm_eps: float = 1e-6
    dropout: float = 0.0
    num_classes: int = 0
    null_class: bool = True  # whether one more label stands for "no class"
    learned_variance: bool = False  # doubles the output channels
    embedding_width: int | None = None  # None is four times the first level
    frequency_shift: float = 1.0
    cosine_first: bool = False
    symmetric_downsampling: bool = False  # pad both sides, not just the bottom and right
    dtype: str = "float32"  # of the activations; weights, time and output stay float32

    def __post_init__(self) -> None:
        levels = len(self.channels)
        check_count("The number of levels in channels", levels)
        check_count("blocks", self.blocks)
        check_count("groups", self.groups)
        check_name("dtype", self.dtype, ("float32", "bfloat16", "float16"))
        if len(self.sample_shape) != 3:
            raise ValueError(f"A U-Net needs images, not samples of shape {self.sample_shape}.")
        if any(size % 2 ** (levels - 1) for size in self.sample_shape[:2]):
            raise ValueError(
                f"A U-Net of {levels} levels needs a height and width divisible by "
                f"{2 ** (levels - 1)}, not {self.sample_shape[:2]}."
            )
        if any(width < 4 or width % 2 or width % self.groups for width in self.channels):
            raise ValueError(
                f"channels {self.channels} must be even, at least 4, and multiples of groups "
                f"({self.groups})."
            )
        for level in self.attention_levels:
            check_count("An attention level", level, least=0, most=levels - 1)
        attended = [*self.attention_levels, *[-1] * self.middle_attention]
        if self.head_width and any(self.channels[level] % self.head_width for level in attended):
            raise ValueError(f"head_width {self.head_width} must divide channels {self.channels}.")

    @property
    def embedding(self) -> int:
        return self.embedding_width or 4 * self.channels[0]

    def build(self, draw: Draw) -> UNet:
        return UNet(self, draw)


class Level(nnx.Module):
    """Residual blocks at one resolution, the first `attended` of them followed by attention."""

    def __init__(
        self, config: UNetConfig, inputs: list[int], width: int, attended: int, draw: Draw
    ):
        norm = config.groups, config.norm_eps
        self.resnets = nnx.List(ResBlock(n, width, config.embedding, *norm, draw) for n in inputs)
        self.attentions = nnx.List(
            Attention(width, config.head_width, *norm, draw) for _ in range(attended)
        )

    def block(self, index: int, x: Array, embedding: Array, dropout: Dropout) -> Array:
        x = self.resnets[index](x, embedding, dropout)
        return self.attentions[index](x) if index < len(self.attentions) else x


class UNet(nnx.Module):
    def __init__(self, config: UNetConfig, draw: Draw):
        self.config = c = config
        width, colours = c.channels[0], c.sample_shape[-1]
        self.time_embedding = Embedding(width, c.embedding, c.num_classes, c.null_class, draw)
        self.conv_in = Conv(colours, width, draw=draw)

        def level(index: int, inputs: list[int]) -> Level:
            attended = len(inputs) * (index in c.attention_levels)
            return Level(c, inputs, c.channels[index], attended, draw)

        skips = [width]
        self.down_blocks, self.downsamplers = nnx.List[Level](), nnx.List[Conv]()
        for index, outputs in enumerate(c.channels):
            self.down_blocks.append(level(index, [width] + [outputs] * (c.blocks - 1)))
            width = outputs
            skips += [width] * c.blocks
            if index < len(c.channels) - 1:
                self.downsamplers.append(Conv(width, width, draw=draw))
                skips.append(width)
        self.mid_block = Level(c, [width, width], width, c.middle_attention, draw)
        self.up_blocks, self.upsamplers = nnx.List[Level](), nnx.List[Conv]()
        for index, outputs in reversed(list(enumerate(c.channels))):
            inputs = [n + skips.pop() for n in [width] + [outputs] * c.blocks]
            self.up_blocks.append(level(index, inputs))
            width = outputs
            if index:
                self.upsamplers.append(Conv(width, width, draw=draw))
        self.conv_norm_out = GroupNorm(width, c.groups, c.norm_eps)
        self.conv_out = Conv(width, colours * (1 + c.learned_variance), zero=True, draw=draw)

    def __call__(
        self, x: Array, t: Array, labels: Array | None = None, *, dropout_key: Array | None = None
    ) -> Array:
        c = self.config
        features = sinusoids(t, c.channels[0], c.frequency_shift, c.cosine_first)
        context = self.time_embedding(features, labels), Dropout(c.dropout, dropout_key)
        padding = (1, 1) if c.symmetric_downsampling else (0, 1)
        halve = partial(convolution.general, stride=2, padding=[padding] * 2)

        h = self.conv_in(x).astype(c.dtype)
        skips = [h]
        for index, level in enumerate(self.down_blocks):
            for block in range(c.blocks):
                h = level.block(block, h, *context)
                skips.append(h)
            if index < len(self.downsamplers):
                h = self.downsamplers[index](h, halve)
                skips.append(h)
        for block in range(2):
            h = self.mid_block.block(block, h, *context)
        for index, level in enumerate(self.up_blocks):
            for block in range(c.blocks + 1):
                h = level.block(block, jnp.concatenate([h, skips.pop()], axis=-1), *context)
            if index < len(self.upsamplers):
                h = self.upsamplers[index](h, convolution.upsampled)
        return self.conv_out(nnx.silu(self.conv_norm_out(h.astype(x.dtype))))
