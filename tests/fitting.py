"""Small image models and quick options for the tests that fit Plans."""

import dataclasses

import jax
import numpy as np

import diffusion
from diffusion import make_plan
from diffusion.numerics import rms
from tests.support import KEY, VP

QUICK = {"key": KEY, "num_samples": 32, "held_out": 16, "refine_steps": 0, "progress": False}
SHAPE = (8, 8, 3)


def error(denoiser, plan, z):
    fine = make_plan("unipc_3", denoiser.schedule, 200)
    return rms(diffusion.sample(denoiser, plan, z) - diffusion.sample(denoiser, fine, z)).mean()


def textured(params, x, t):
    """The exact x0 for Gaussian images whose power falls with frequency."""
    at, axes = jax.tree.map(lambda a: a[:, None, None, None], VP.at(t)), (1, 2)
    gain = at.alpha * params / (at.alpha**2 * params + at.sigma**2)
    spectrum = jax.scipy.fft.dctn(x, axes=axes, norm="ortho")
    return jax.scipy.fft.idctn(gain * spectrum, axes=axes, norm="ortho")


POWER = 4 / (1 + np.square(np.indices(SHAPE, np.float32)[:2]).sum(0))
TEXTURE = diffusion.Denoiser(textured, POWER, VP, "x0", SHAPE)


def sharpened(params, x, t):
    x0 = textured(params, x, t)
    return x0 + VP.sigma(t)[:, None, None, None] ** 2 * jax.numpy.tanh(3 * x0) / 2


SHARPENED = dataclasses.replace(TEXTURE, apply_fn=sharpened)


def two_tone(tone, x, t):
    """The exact x0 for pixels near ±tone, whose ODE is far from linear."""
    at = jax.tree.map(lambda a: a[:, None, None, None], VP.at(t))
    variance = 0.04 * at.alpha**2 + at.sigma**2
    mean = tone * jax.numpy.tanh(at.alpha * tone * x / variance)
    return mean + 0.04 * at.alpha / variance * (x - at.alpha * mean)


TWO_TONE = diffusion.Denoiser(two_tone, 0.8, VP, "x0", (4, 4, 1))
