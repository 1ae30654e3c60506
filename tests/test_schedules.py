import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import diffusion
from diffusion import schedules
from tests.support import GAUSSIAN, SCHEDULES, VP, normal

each_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


def inside(schedule):
    """Times that avoid the knots of the discrete schedules."""
    return schedule.t_max * np.array([0.0105, 0.2005, 0.5005, 0.9005])


@given(st.sampled_from(list(SCHEDULES.values())), st.floats(0, 0.9999))
def test_log_snr_has_an_inverse(schedule, way):
    t = schedule.t_min + way * (schedule.t_max - schedule.t_min)
    assert schedule.inverse_log_snr(schedule.log_snr(t)) == pytest.approx(t, rel=1e-7)


@each_schedule
def test_marginals_give_the_sde(schedule):
    t, dt = inside(schedule), 1e-6

    def slope(fn):
        return (fn(t + dt) - fn(t - dt)) / (2 * dt)

    np.testing.assert_allclose(schedule.f(t), slope(lambda t: np.log(schedule.alpha(t))), 1e-6)
    np.testing.assert_allclose(
        schedule.g(t) ** 2, -2 * schedule.sigma(t) ** 2 * slope(schedule.log_snr), 1e-6
    )


@pytest.mark.parametrize("name", ["vp_linear", "vp_cosine", "sub_vp", "edm", "flow"])
def test_the_sde_gives_the_marginals(name):
    schedule = SCHEDULES[name]
    for t in inside(schedule):
        alpha = np.exp(quad(schedule.f, 0, t)[0])
        variance = alpha**2 * quad(lambda r: (schedule.g(r) / schedule.alpha(r)) ** 2, 0, t)[0]
        assert (schedule.alpha(t), schedule.sigma(t) ** 2) == pytest.approx((alpha, variance))


@each_schedule
def test_works_under_jit_vmap_and_grad(schedule, x64):
    def everything(t):
        back = schedule.inverse_log_snr(schedule.log_snr(t))
        return jnp.stack([schedule.alpha(t), schedule.sigma(t), back, schedule.f(t), schedule.g(t)])

    t = inside(schedule)
    slopes = jax.jit(jax.vmap(jax.jacrev(everything)))(t)
    assert np.isfinite(slopes).all()
    np.testing.assert_allclose(slopes.T[:3], [*schedule.rates(t), np.ones(4)], rtol=1e-6)


def test_a_discrete_schedule_holds_the_cumulative_product():
    betas = np.random.default_rng(0).uniform(0.01, 0.2, 50)
    schedule = schedules.discrete(betas)
    at = schedule.at(schedule.time_of_label(np.arange(50)))
    np.testing.assert_allclose(at.alpha**2, np.cumprod(1 - betas))
    np.testing.assert_allclose(at.alpha**2 + at.sigma**2, 1)
    np.testing.assert_allclose(at.network_time, np.arange(50), atol=1e-12)


def test_zero_terminal_snr_keeps_the_first_level_and_ends_in_pure_noise():
    plain, rescaled = SCHEDULES["linear"], SCHEDULES["zero_snr"]
    assert (rescaled.alpha(1.0), rescaled.sigma(1.0)) == (0, 1)
    assert rescaled.alpha(1e-3) == pytest.approx(plain.alpha(1e-3))


def beta(t):
    return 0.1 + 19.9 * t


def vp_alpha(t):
    return jnp.exp(-0.05 * t - 4.975 * t**2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.from_sde(lambda t: -beta(t) / 2, lambda t: jnp.sqrt(beta(t))),
        lambda: schedules.from_marginals(vp_alpha, lambda t: jnp.sqrt(1 - vp_alpha(t) ** 2)),
    ],
    ids=["from_sde", "from_marginals"],
)
def test_a_users_schedule_matches_the_closed_form(make):
    mine, t = make(), inside(VP)
    assert mine.sigma(0.5) ** 2 == pytest.approx(0.921, abs=5e-4)
    for method in ("alpha", "sigma", "f", "g", "log_snr"):
        np.testing.assert_allclose(getattr(mine, method)(t), getattr(VP, method)(t), 1e-6)
    np.testing.assert_allclose(mine.inverse_log_snr(VP.log_snr(t)), t, 1e-6)
    slope = jax.jit(jax.grad(mine.inverse_log_snr))(0.3)
    assert slope == pytest.approx(float(jax.grad(VP.inverse_log_snr)(0.3)), rel=1e-3)
    ours, theirs = (
        diffusion.sample(
            GAUSSIAN.denoiser(s), diffusion.make_plan("unipc_2", s, 8, grid="log_snr"), normal(4, 2)
        )
        for s in (mine, VP)
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.discrete([0.1, 0.0, 0.2]),
        lambda: schedules.discrete([0.1, -0.1]),
        lambda: schedules.discrete([0.1, np.nan]),
        lambda: schedules.ve(sigma_min=5.0, sigma_max=1.0),
        lambda: schedules.vp_linear(beta_min=5.0, beta_max=-20.0),
        lambda: schedules.from_marginals(lambda t: 1.0, lambda t: jnp.sin(3 * t)),
    ],
)
def test_an_snr_that_does_not_fall_is_refused(make):
    with pytest.raises(ValueError, match="signal-to-noise"):
        make()


@each_schedule
def test_survives_being_stored(schedule):
    assert schedules.from_dict(schedules.to_dict(schedule)) == schedule
