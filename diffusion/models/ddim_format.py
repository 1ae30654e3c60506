"""Reads checkpoints in the layout of the DDIM repository, which holds the papers' EMA weights."""

import re
from pathlib import Path

import jax

from diffusion import schedules
from diffusion.denoisers import Denoiser
from diffusion.models import weights
from diffusion.models.network import Network
from diffusion.models.unet import UNetConfig


def load(path: Path, image_size: int | None = None) -> Denoiser:
    """The file holds weights alone. The papers' schedule and ε prediction are assumed.

    So is their image size: a coarsest level of 4×4, or 8×8 in the six-level LSUN networks.
    """
    tensors = weights.read_state_dict(path)
    if "temb.dense.0.weight" not in tensors:
        raise ValueError(
            f"{path} is not in the DDIM repository's layout. For diffusers', pass the folder."
        )

    def matching(pattern: str) -> list[int]:
        return sorted(int(found[1]) for name in tensors if (found := re.fullmatch(pattern, name)))

    levels = matching(r"down\.(\d+)\.block\.0\.conv1\.bias")
    size = image_size or (256 if len(levels) == 6 else 2 ** (len(levels) + 1))
    colours = tensors["conv_in.weight"].shape[1]
    architecture = UNetConfig(
        sample_shape=(size, size, colours),
        channels=tuple(len(tensors[f"down.{level}.block.0.conv1.bias"]) for level in levels),
        blocks=len(matching(r"down\.0\.block\.(\d+)\.conv1\.bias")),
        attention_levels=tuple(matching(r"down\.(\d+)\.attn\.0\.q\.bias")),
    )
    network = Network(architecture)
    params = weights.from_torch(tensors, network.shapes, lambda n: _their_name(n, levels[-1]))
    return network.denoiser(jax.device_put(params), schedules.named("linear"), "eps")


def _their_name(name: str, coarsest: int) -> str:
    renames = {
        r"time_embedding\.linear_(\d)": lambda m: f"temb.dense.{int(m[1]) - 1}",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"down_blocks": "down",
        r"up_blocks\.(\d+)": lambda m: f"up.{coarsest - int(m[1])}",
        r"downsamplers\.(\d+)": r"down.\1.downsample.conv",
        r"upsamplers\.(\d+)": lambda m: f"up.{coarsest - int(m[1])}.upsample.conv",
        r"resnets": "block",
        r"attentions": "attn",
        r"time_emb_proj": "temb_proj",
        r"conv_shortcut": "nin_shortcut",
        r"group_norm": "norm",
        r"to_out": "proj_out",
        r"to_([qkv])": r"\1",
        r"conv_norm_out": "norm_out",
    }
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name
