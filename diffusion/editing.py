"""Sampling that starts from images: inversion, interpolation and image-to-image."""

import jax.numpy as jnp

from diffusion.denoisers import Predictor
from diffusion.numerics import Array, per_sample, sample_axes
from diffusion.plan import Plan
from diffusion.sampling import as_batch, check_plan, sample
from diffusion.schedules import Schedule
from diffusion.solvers.planning import reversed_plan


def invert(denoiser: Predictor, plan: Plan, x: Array) -> Array:
    """The noise `z` that `sample(denoiser, plan, z)` turns back into about `x`.

    It takes as many calls as the Plan. Clipping is left out, since it cannot be undone.
    """
    check_plan(denoiser, plan)
    return sample(denoiser.unclipped(), reversed_plan(plan), x)


def slerp(a: Array, b: Array, fraction: Array) -> Array:
    """Spherical interpolation between batches of latents; `fraction` is one or one per sample."""

    def dot(u: Array, v: Array) -> Array:
        return jnp.sum(u * v, sample_axes(u), keepdims=True)

    cosine = dot(a, b) / jnp.sqrt(dot(a, a) * dot(b, b))
    turns, fraction = jnp.arccos(jnp.clip(cosine, -1, 1)) / jnp.pi, per_sample(fraction, a)

    def weight(share: Array) -> Array:  # sin(share·θ)/sin θ, which sinc keeps finite at θ = 0
        return share * jnp.sinc(share * turns) / jnp.sinc(turns)

    return weight(1 - fraction) * a + weight(fraction) * b


def noised(schedule: Schedule, t: Array, x: Array, z: Array) -> Array:
    """What to give a sampler that starts at time t, so that it starts from α x + σ z."""
    return (schedule.alpha(t) * x + schedule.sigma(t) * z) / schedule.prior_scale(t)


def image_to_image(
    denoiser: Predictor, plan: Plan, x: Array, z: Array, *, key: Array | None = None
) -> Array:
    """Noise `x` with `z` up to where the Plan starts (its `t_max`), and denoise it (SDEdit)."""
    start = noised(denoiser.schedule, plan.times[0], as_batch(denoiser, x), z)
    return sample(denoiser, plan, start, key=key)
