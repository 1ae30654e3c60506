"""Noise schedules: x_t = α_t x0 + σ_t ε, with λ = log(α/σ) falling in t."""

from diffusion.schedules.base import LOWEST_STABLE_LOG_SNR, Point, Schedule
from diffusion.schedules.betas import (
    Discrete,
    cosine_betas,
    discrete,
    linear_betas,
    scaled_linear_betas,
    zero_terminal_snr,
)
from diffusion.schedules.continuous import edm, flow, sub_vp, ve, vp_cosine, vp_linear
from diffusion.schedules.custom import from_marginals, from_sde
from diffusion.schedules.names import from_dict, named, to_dict

__all__ = [
    "LOWEST_STABLE_LOG_SNR",
    "Discrete",
    "Point",
    "Schedule",
    "cosine_betas",
    "discrete",
    "edm",
    "flow",
    "from_dict",
    "from_marginals",
    "from_sde",
    "linear_betas",
    "named",
    "scaled_linear_betas",
    "sub_vp",
    "to_dict",
    "ve",
    "vp_cosine",
    "vp_linear",
    "zero_terminal_snr",
]
