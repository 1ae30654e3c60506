"""The banded least squares behind fitted Plans."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion.basis import Basis
from diffusion.numerics import rms
from diffusion.tuning.least_squares import combine, solve

BASIS, UPRIGHT = Basis((), np.repeat([0, 1], 20)), np.zeros((3, 2))


def draws(seed):
    return np.random.default_rng(seed).standard_normal((4, 32, 40), np.float32)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.floats(-3, 0), st.floats(-4, 4))
def test_an_exact_relation_is_found_however_alike_or_large_the_features(seed, apart, size):
    noise, jitter, detail, constant = draws(seed)
    features = np.stack([noise, noise - noise.mean(0) + 10**apart * jitter, 10**size * detail])
    weights = np.array([[2, -1], [0, 0], [0.1 / 10**size, 0.3 / 10**size]])
    truth = combine(BASIS, features, weights, constant[0])
    found, offset = solve(BASIS, features, truth, UPRIGHT)
    np.testing.assert_allclose(found[:2], weights[:2], atol=1e-3)
    np.testing.assert_allclose(combine(BASIS, features, found, offset), truth, atol=1e-4)


def test_features_that_repeat_or_are_zero_change_nothing():
    noise, residual, *_ = draws(0)
    truth = noise + residual / 10
    fits = [
        combine(BASIS, features, *solve(BASIS, features, truth, UPRIGHT))
        for features in (np.stack([noise, scale * noise, 0 * noise]) for scale in (0, 3))
    ]
    np.testing.assert_allclose(*fits, atol=1e-3)
    np.testing.assert_allclose(rms(fits[0] - truth).mean(), 0.1, rtol=0.05)


def test_a_lean_of_one_moves_its_band_by_the_size_of_the_residual():
    features, truth = draws(1)[:3], draws(1).sum(0)
    best, leaning = (
        combine(BASIS, features, *solve(BASIS, features, truth, leans))
        for leans in (UPRIGHT, np.array([[0, 0], [0, 0], [0, 1.0]]))
    )
    # A GPU sums each band in an order that varies from run to run.
    np.testing.assert_allclose(leaning[:, :20], best[:, :20], atol=1e-5)
    moved, residual = ((x - best)[:, 20:].std() for x in (leaning, truth))
    np.testing.assert_allclose(moved, residual, rtol=0.03)
