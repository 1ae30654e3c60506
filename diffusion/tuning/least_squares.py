"""Least squares with one weight per feature and band, and one offset per coefficient."""

import jax
import jax.numpy as jnp

from diffusion.basis import Basis
from diffusion.numerics import Array, per_sample, rms

_RIDGE = 1e-10  # relative to a feature's power, so that one that repeats others does no harm


def combine(basis: Basis, features: Array, weights: Array, offset: Array) -> Array:
    return (basis.spread(weights)[:, None] * features).sum(0) + offset


@jax.jit
def solve(basis: Basis, features: Array, truth: Array, leans: Array) -> tuple[Array, Array]:
    """The weights (features, bands) and the offset that bring the features nearest to the truth.

    `leans`, shaped like the weights, then moves the fit along what each feature adds to those
    before it. A lean of 1 moves it by the size of its residual in that band.
    """

    def fit(trust: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        (weights, offset), leaning = _weighted(basis, features, truth, trust / trust.sum(), leans)
        errors = jax.lax.stop_gradient(rms(combine(basis, features, weights, offset) - truth))
        return 1 / jnp.maximum(errors, jnp.median(errors) / 2 + 1e-20), leaning

    # Weighting by 1/RMSE makes least squares minimise the mean RMSE.
    weights, offsets = jax.lax.scan(fit, jnp.ones(len(truth), truth.dtype), length=3)[1]
    return weights[-1], offsets[-1]


def _weighted(
    basis: Basis, features: Array, truth: Array, shares: Array, leans: Array
) -> list[tuple[Array, Array]]:
    """The best fit and the leaning one.

    Modified Gram-Schmidt finds them, as the features are too alike for normal equations in float32.
    """
    (count, bands), shares = leans.shape, per_sample(shares, truth)

    def inner(left: Array, right: Array) -> Array:
        assert basis.bands is not None
        products = (shares * left * right).sum(1).reshape(len(left), -1)
        return jax.ops.segment_sum(products.T, basis.bands.ravel(), bands).T

    def project_out(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        rows, mixtures = carry  # what is left of each row, and its weights on the features
        overlaps = inner(rows, rows[j])
        power = overlaps[j] + _RIDGE
        slopes = (jnp.arange(count + 1) > j)[:, None] * overlaps / power
        rows -= basis.spread(slopes)[:, None] * rows[j]
        return (rows, mixtures - slopes[:, None] * mixtures[j]), power

    rows = jnp.concatenate([features, truth[None]])
    means = (shares * rows).sum(1, keepdims=True)
    sizes = jax.lax.stop_gradient(inner(rows, rows))
    scales = jnp.where(sizes > 0, sizes, 1) ** -0.5
    rows = (rows - means) * basis.spread(scales)[:, None]
    mixtures = jnp.eye(count + 1, count, dtype=truth.dtype)[:, :, None] * scales[:, None]
    (rows, mixtures), powers = jax.lax.scan(project_out, (rows, mixtures), jnp.arange(count))

    residual = jax.lax.stop_gradient(jnp.sqrt(inner(rows[-1:], rows[-1])))
    moves = leans.astype(truth.dtype) * residual / jnp.sqrt(powers)
    best = -mixtures[-1] / scales[-1]
    leaning = best + (moves[:, None] * mixtures[:-1]).sum(0) / scales[-1]
    return [(w, (means[-1] - combine(basis, means[:-1], w, 0))[0]) for w in (best, leaning)]
