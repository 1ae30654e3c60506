"""Predictor-corrector sampling (Song et al., arXiv 2011.13456, algorithms 4 and 5)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.checks import check_count, check_name, check_positive
from diffusion.denoisers import Predictor
from diffusion.noise import batch_keys, normal_like
from diffusion.numerics import Array
from diffusion.plan import Rows
from diffusion.sampling import apply_row, as_batch, check_plan
from diffusion.solvers.planning import MAX_CALLS, make_plan


def sample_predictor_corrector(
    denoiser: Predictor,
    z: Array,
    nfe: int,
    *,
    key: Array,
    predictor: str = "ddpm",
    corrector_steps: int = 1,
    snr: float = 0.16,
    **grid: Any,
) -> Array:
    """Take Langevin steps before each step of `predictor`, in exactly `nfe` calls in all.

    A Langevin step is x ← x − δ ε/σ + sqrt(2δ) z, with δ = 2 (snr σ)². The paper divides δ by
    the batch's mean of ε², which is near 1 on images. That would make a sample depend on its
    neighbours, and a sample's own mean would bias the chain.

    `grid` holds make_plan's `grid`, `t_min`, `t_max` and `denoise_final`.
    """
    check_name("predictor", predictor, ("ddpm", "ddim", "euler_maruyama"))
    check_count("nfe", nfe, most=MAX_CALLS)
    check_count("corrector_steps", corrector_steps, least=0)
    check_positive(snr=snr)
    z, calls = as_batch(denoiser, z), corrector_steps + 1
    plan = make_plan(predictor, denoiser.schedule, math.ceil(nfe / calls), **grid)
    check_plan(denoiser, plan)
    # A budget that does not divide leaves out the first corrections, where x is still pure noise.
    step, position = np.divmod(np.arange(plan.nfe * calls)[-nfe:], calls)
    rows = jax.tree.map(lambda leaf: leaf[step].astype(z.dtype), plan.rows)
    x = z * jnp.asarray(plan.start, z.dtype)
    return _run(denoiser, rows, position < corrector_steps, x, batch_keys(key, len(z)), snr)


@jax.jit
def _run(
    denoiser: Predictor, rows: Rows, corrects: Array, x: Array, keys: Array, snr: Array
) -> Array:
    def call(x: Array, item: tuple[Array, Array, Rows]) -> tuple[Array, None]:
        i, correcting, row = item
        x0, eps = denoiser.predict(x, row.at)
        z = normal_like(keys, i, x)
        delta = 2 * (snr * row.at.sigma) ** 2
        corrected = x - delta * eps / row.at.sigma + jnp.sqrt(2 * delta) * z
        output = jnp.where(row.reads_x0, x0, eps)
        predicted = apply_row(row.weights[1], [x, x, output, 0, 0, 0, z])
        return jnp.where(correcting, corrected, predicted), None

    return jax.lax.scan(call, x, (jnp.arange(len(corrects)), corrects, rows))[0]
