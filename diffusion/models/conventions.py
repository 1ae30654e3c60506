"""The papers' ways of running a network trained on discrete labels in continuous time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from diffusion import schedules
from diffusion.checks import check_name
from diffusion.denoisers import Denoiser
from diffusion.numerics import Array

CONVENTIONS = ("type1", "type2")


@dataclasses.dataclass(frozen=True)
class _Relabelled:
    apply_fn: Callable[..., Array]
    num_labels: int
    convention: str

    def __call__(self, params: Any, x: Array, t: Array, *condition: Any) -> Array:
        count = self.num_labels
        label = jnp.maximum(count * t - 1, 0) if self.convention == "type1" else (count - 1) * t
        return self.apply_fn(params, x, label, *condition)


def in_continuous_time(denoiser: Denoiser, convention: str) -> Denoiser:
    """Put a DDPM network with linear betas on the continuous schedule that they approximate.

    DPM-Solver's "type1" shows it the label N t − 1, at least 0, and "type2" the label (N − 1) t.
    The score-SDE code computes likelihoods with type2.
    """
    check_name("label convention", convention, CONVENTIONS)
    trained_on = denoiser.schedule
    if isinstance(trained_on, schedules.Discrete):
        count, first, last = trained_on.num_labels, trained_on.betas[0], trained_on.betas[-1]
        if trained_on == schedules.discrete(schedules.linear_betas(count, first, last)):
            return dataclasses.replace(
                denoiser,
                apply_fn=_Relabelled(denoiser.apply_fn, count, convention),
                schedule=schedules.vp_linear(count * first, count * last),
            )
    raise ValueError(f"labels={convention!r} needs a network trained on linear betas.")
