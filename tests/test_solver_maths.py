"""Every solver in the table, against closed forms."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from diffusion import make_plan, sample
from diffusion.numerics import phi
from diffusion.solvers import SOLVERS, Step, base
from diffusion.solvers.exponential import taylor_weight
from tests.support import GAUSSIAN, KEY, MEAN, MIXTURE, SCHEDULES, STD, VP, gaussian_flow, normal

ON_THE_ODE = [name for name, solver in SOLVERS.items() if solver.noise is not True]


def error_from_exact_starts(name, steps):
    """Runs the rows by hand, and holds the state on the true path until the history is full."""
    solver = SOLVERS[name]
    way = np.linspace(0, 1, steps + 1)
    times = VP.inverse_log_snr(-1.5 + 3 * way + 0.5 * way**2)
    options = {"lower_order_final": False, "eta": 0.0}
    plan = make_plan(
        name, VP, grid=times, **{k: options[k] for k in options if k in solver.options}
    )
    first, x, past = VP.at(times[0]), 1.3, [0.0] * 3
    u = x
    for i, weights in enumerate(plan.rows.weights):
        at = plan.rows.at.take(i)
        warming = i < getattr(solver, "history", 1)
        u = gaussian_flow(1.3, first, at) if warming else u
        eps = at.sigma * (u - at.alpha * MEAN) / ((at.alpha * STD) ** 2 + at.sigma**2)
        outputs = [(u - at.sigma * eps) / at.alpha if plan.rows.reads_x0[i] else eps, *past]
        if warming:  # a corrector reads the state of the step before
            corrects = i and getattr(solver, "correct", None)
            x = gaussian_flow(1.3, first, plan.rows.at.take(i - 1)) if corrects else u
        (x, u), past = weights @ [x, u, *outputs, 0], outputs[:3]
    return abs(u - gaussian_flow(1.3, first, VP.at(times[-1])))


@pytest.mark.parametrize("name", ON_THE_ODE)
def test_converges_at_its_declared_order(name):
    measured = math.log2(error_from_exact_starts(name, 160) / error_from_exact_starts(name, 320))
    assert measured == pytest.approx(SOLVERS[name].order, abs=0.2)


@pytest.mark.parametrize("name", ["ddpm", "euler_maruyama"])
def test_the_variance_of_a_stochastic_solver_converges_at_order_one(name):
    def error(nfe):
        plan = make_plan(name, VP, nfe, grid="uniform", t_min=0.1, t_max=0.6, denoise_final=False)
        variance = (VP.alpha(0.6) * STD) ** 2 + VP.sigma(0.6) ** 2
        for i, (x, u, m, *_, z) in enumerate(plan.rows.weights[:, 1]):
            at = plan.rows.at.take(i)
            gain = at.alpha * STD**2 if plan.rows.reads_x0[i] else at.sigma
            variance *= (x + u + m * gain / ((at.alpha * STD) ** 2 + at.sigma**2)) ** 2
            variance += z**2
        return abs(variance - (VP.alpha(0.1) * STD) ** 2 - VP.sigma(0.1) ** 2)

    assert math.log2(error(200) / error(400)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["linear", "sub_vp", "edm"])
def test_dpm_solver_1_is_ddim(name, x64):
    schedule, z = SCHEDULES[name], normal(8, 2).astype(float)
    first, ddim = (
        sample(MIXTURE.denoiser(schedule), make_plan(solver, schedule, 7), z)
        for solver in ("dpm_solver_1", "ddim")
    )
    np.testing.assert_allclose(first, ddim, atol=1e-10)


@given(
    st.sampled_from(list(SCHEDULES.values())),
    st.floats(0, 3),
    st.lists(st.integers(1, 1000), min_size=2, max_size=8, unique=True),
)
def test_ddim_keeps_the_marginals_for_any_eta(schedule, eta, subsequence):
    times = np.sort(subsequence)[::-1] / 1000 * schedule.t_max
    x, u, x0, *_, z = make_plan("ddim", schedule, grid=times, eta=eta).rows.weights[:, 1].T
    s, t = schedule.at(times[:-1]), schedule.at(times[1:])
    np.testing.assert_allclose((x + u) * s.alpha + x0, t.alpha, atol=1e-12)
    np.testing.assert_allclose(np.hypot((x + u) * s.sigma, z), t.sigma, rtol=1e-9)


@pytest.mark.parametrize("n", range(4))
@pytest.mark.parametrize("h", [1e-3, 0.3, 2.5])
def test_the_coefficients_match_quadrature(n, h):
    s, t = (VP.at(VP.inverse_log_snr(log_snr)) for log_snr in (-1, h - 1))
    for reads, sign, factor in ("eps", -1, -t.alpha), ("x0", 1, t.sigma):
        c_n = quad(lambda r, k=sign: np.exp(k * (r - 1)) * r**n, 0, h)[0] / math.factorial(n)
        ours = taylor_weight(Step(VP, reads, s, t, 0.0, 0.0), n) * h**n
        assert ours == pytest.approx(factor * c_n, rel=1e-8, abs=0)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_phi_is_accurate_in_float32(k):
    h = np.array([-8, -1.01, -0.99, -1e-3, 0, 1e-3, 0.99, 1.01, 5])
    exact = [quad(lambda r, h=x: np.exp(h * (1 - r)) * r ** (k - 1), 0, 1)[0] for x in h]
    np.testing.assert_allclose(phi(k, jnp.float32(h)) * math.factorial(k - 1), exact, rtol=3e-6)


@pytest.mark.parametrize("name", SOLVERS)
def test_the_formula_on_real_arrays_equals_its_row(name, monkeypatch):
    rows = make_plan(name, VP, 11).rows.weights
    registers = np.random.default_rng(0).standard_normal((7, 7))
    monkeypatch.setattr(base, "_REGISTERS", registers @ base._REGISTERS)
    np.testing.assert_allclose(make_plan(name, VP, 11).rows.weights, rows @ registers, atol=1e-9)


@pytest.mark.parametrize("name", SOLVERS)
def test_builders_work_under_jit_vmap_and_grad(name, x64):
    def total(t_min):
        return (make_plan(name, VP, 4, grid="log_snr", t_min=t_min).rows.weights ** 2).sum()

    ends = np.array([0.01, 0.05])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(ends)
    np.testing.assert_allclose(values, [total(t) for t in ends], rtol=1e-9)
    np.testing.assert_allclose(
        slopes, [(total(t + 1e-7) - total(t - 1e-7)) / 2e-7 for t in ends], 1e-4
    )


def test_samples_can_be_mapped_and_differentiated_over_eta():
    def run(eta):
        plan = make_plan("ddim", VP, 6, eta=eta)
        return sample(GAUSSIAN.denoiser(VP), plan, normal(4, 2), key=KEY)

    etas = [0.0, 0.5, 1.0]
    np.testing.assert_allclose(jax.vmap(run)(jnp.array(etas)), list(map(run, etas)), atol=1e-5)
    slope = jax.grad(lambda eta: run(eta).sum())(0.0)
    assert slope == pytest.approx(float((run(1e-3) - run(0.0)).sum()) / 1e-3, rel=0.02)


@pytest.mark.parametrize("name", ["zero_snr", "flow"])
def test_gradients_are_finite_at_both_ends_of_the_range(name):
    schedule = SCHEDULES[name]
    plan = make_plan("ddim", schedule, 5, denoise_final=True)

    def total(weights):
        changed = dataclasses.replace(plan, rows=plan.rows._replace(weights=weights))
        return sample(GAUSSIAN.denoiser(schedule, "v"), changed, normal(4, 2)).sum()

    assert np.isfinite(jax.grad(total)(plan.rows.weights)).all()
