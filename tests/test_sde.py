"""The stochastic side and the samplers with loops of their own, on the exact mixture."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import diffusion
from diffusion import make_plan, sample
from tests.support import (
    GAUSSIAN,
    KEY,
    MIXTURE,
    SCHEDULES,
    VP,
    gaussian_flow,
    moments,
    normal,
    rmse,
)

COUNT = 8000
Z = normal(COUNT, 2)
STOCHASTIC = {
    "ddpm": {},
    "ddim": {"eta": 0.6},
    "euler_maruyama": {},
    "dpmpp_2m_sde": {},
    "dpmpp_3m_sde": {},
    "heun": {"churn": 20.0},
    "euler": {"churn": 20.0},
}


def assert_distributed(x, alpha=1.0, sigma=0.0):
    """Kolmogorov-Smirnov in each coordinate. Chance alone exceeds 0.025 once in 10,000 runs."""
    spread = np.hypot(alpha * MIXTURE.stds, sigma)
    for values, means in zip(np.asarray(x).T, alpha * MIXTURE.means.T, strict=True):
        levels = stats.norm.cdf(values[:, None], means, spread) @ MIXTURE.weights
        assert stats.kstest(levels, "uniform").statistic < 0.025


def assert_has_the_datas_moments(x, tolerance):
    mean, covariance = moments(MIXTURE)
    np.testing.assert_allclose(x.mean(0), mean, atol=tolerance)
    np.testing.assert_allclose(np.cov(x.T), covariance, atol=tolerance)


def test_the_wiener_process_has_independent_gaussian_increments():
    times = np.array([0, 0.1, 0.5, 2.0])
    w = np.asarray(diffusion.wiener(KEY, times, (40_000,)))
    assert not w[0].any()
    np.testing.assert_allclose(np.cov(w), np.minimum.outer(times, times), rtol=0.05, atol=0.005)
    assert stats.kstest((w[3] - w[2]) / np.sqrt(1.5), "norm").pvalue > 1e-3


@pytest.mark.parametrize("name", ["linear", "vp_linear", "sub_vp", "ve", "edm"])
def test_forward_sde_reverse_sde_and_ode_share_their_marginals(name):
    schedule = SCHEDULES[name]
    denoiser = MIXTURE.denoiser(schedule)
    times = make_plan("ddim", schedule, 600).recipe.grid
    x0 = MIXTURE.draw(jax.random.key(1), COUNT)[0]
    forward = diffusion.forward_sde(schedule, x0, times[::-1], key=KEY)[::-1]
    reverse, ode = (
        sample(denoiser, make_plan(solver, schedule, grid=times), Z, key=KEY, trajectory=True)[1]
        for solver in ("euler_maruyama", "euler")
    )
    for i in (100, 300, 450, 600):
        for states in (forward, reverse, ode):
            assert_distributed(states[i], schedule.alpha(times[i]), schedule.sigma(times[i]))


def with_error(denoiser):
    """Adds to ε a rough error of about 2%, which no density's score could have."""

    def apply_fn(params, x, t):
        return denoiser.apply_fn(params, x, t) + 0.03 * jnp.sin(25 * x[:, ::-1] + 40 * t[:, None])

    return dataclasses.replace(denoiser, apply_fn=apply_fn)


EXACT = MIXTURE.denoiser(VP, "eps")
MODELS = pytest.mark.parametrize(
    ("denoiser", "tolerance"), [(EXACT, 0.02), (with_error(EXACT), 0.03)], ids=["exact", "wrong"]
)


@MODELS
@pytest.mark.parametrize("solver", STOCHASTIC)
def test_stochastic_solvers_reach_the_datas_moments(solver, denoiser, tolerance):
    plan = make_plan(solver, VP, 400, **STOCHASTIC[solver])
    assert plan.stochastic
    assert_has_the_datas_moments(sample(denoiser, plan, Z, key=KEY), tolerance)


@MODELS
@pytest.mark.parametrize("predictor", ["ddpm", "ddim", "euler_maruyama"])
def test_predictor_corrector_reaches_the_datas_moments(predictor, denoiser, tolerance):
    x = diffusion.sample_predictor_corrector(denoiser, Z, 601, key=KEY, predictor=predictor)
    assert_has_the_datas_moments(x, tolerance)


def test_langevin_steps_repair_a_wrong_start():
    def miss(corrector_steps):
        x = diffusion.sample_predictor_corrector(
            EXACT, Z + 2, 400, key=KEY, predictor="ddim", corrector_steps=corrector_steps, t_max=0.6
        )
        return rmse(x.mean(0), moments(MIXTURE)[0])

    assert miss(3) < 0.2 * miss(0)


@pytest.mark.parametrize("order", [2, 3])
def test_adaptive_solvers_meet_a_tighter_tolerance_with_more_calls(order):
    z = Z[:16]
    exact = gaussian_flow(z, VP.at(1.0), VP.at(1e-3))
    loose, tight = (
        diffusion.sample_adaptive(GAUSSIAN.denoiser(VP), z, order=order, rtol=tol, atol=tol / 6)
        for tol in (0.05, 0.0005)
    )
    assert rmse(tight.x, exact) < min(0.003, rmse(loose.x, exact) / 5)
    assert (tight.nfe > loose.nfe).all() and not (loose.nfe % order).any()


@pytest.mark.parametrize("order", [2, 3])
def test_adaptive_control_is_per_sample(order):
    together = diffusion.sample_adaptive(EXACT, Z[:16], order=order)
    alone = diffusion.sample_adaptive(EXACT, Z[5:6], order=order)
    assert len(set(together.nfe.tolist())) > 1 and alone.nfe[0] == together.nfe[5]
    np.testing.assert_allclose(alone.x[0], together.x[5], atol=1e-3)


def test_adaptive_solving_survives_a_wrong_score_and_stops_on_nan():
    assert_has_the_datas_moments(diffusion.sample_adaptive(with_error(EXACT), Z, rtol=0.01).x, 0.03)
    broken = diffusion.Denoiser(lambda _, x, t: x * jnp.nan, None, VP)
    x, nfe = diffusion.sample_adaptive(broken, Z[:2])
    assert np.isnan(x).all() and nfe.max() == 3


@pytest.mark.parametrize("name", ["linear", "sub_vp", "edm", "flow"])
def test_the_likelihood_matches_the_closed_form(name):
    schedule, x = SCHEDULES[name], MIXTURE.draw(KEY, 16)[0]
    ours = diffusion.log_likelihood(MIXTURE.denoiser(schedule), x)
    exact = MIXTURE.log_density(x, schedule.alpha(schedule.t_min), schedule.sigma(schedule.t_min))
    np.testing.assert_allclose(ours.value, exact, atol=0.015)  # the prior is only nearly Gaussian
    assert (ours.nfe > 6).all()


def test_bits_per_dim_of_gaussian_pixels_is_their_entropy():
    model = diffusion.GaussianMixture(np.zeros((1, 8, 8, 1)), np.array([0.2]), np.ones(1))
    pixels = np.floor(128 + 128 * 0.2 * normal(64, 8, 8, 1)).astype(np.uint8)
    bits = diffusion.bits_per_dim(model.denoiser(VP), pixels, key=KEY).value
    assert bits.mean() == pytest.approx(stats.norm(0, 128 * 0.2).entropy() / np.log(2), abs=0.04)
    with pytest.raises(ValueError, match="uint8"):
        diffusion.bits_per_dim(model.denoiser(VP), pixels / 255, key=KEY)
