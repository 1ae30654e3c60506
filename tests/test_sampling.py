"""The executor, `make_plan`, and the inputs on which other samplers fail."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diffusion
from diffusion import Denoiser, make_plan, sample
from diffusion.denoisers import PREDICTIONS
from diffusion.grids import GRIDS, SPACINGS
from diffusion.solvers import SOLVERS, Multistep
from tests.support import (
    GAUSSIAN,
    KEY,
    MIXTURE,
    SCHEDULES,
    VP,
    compilations,
    gaussian_flow,
    normal,
    rmse,
    small_unet,
)

LINEAR, Z = SCHEDULES["linear"], normal(4, 2)
SEEN = []


@dataclasses.dataclass(frozen=True)
class Watched:
    apply_fn: object

    def __call__(self, params, x, t):
        jax.debug.callback(lambda t: SEEN.append(float(t[0])), t)
        return self.apply_fn(params, x, t)


def watched(denoiser, plan):
    """The samples, and the time of each call that the network really got."""
    SEEN.clear()
    spy = dataclasses.replace(denoiser, apply_fn=Watched(denoiser.apply_fn))
    x = np.asarray(sample(spy, plan, Z, key=KEY))
    jax.effects_barrier()
    return x, list(SEEN)


@settings(max_examples=400)
@given(
    st.sampled_from(list(SOLVERS)),
    st.sampled_from(list(SCHEDULES)),
    st.sampled_from(GRIDS),
    st.sampled_from(list(PREDICTIONS)),
    st.integers(1, 12) | st.integers(1, 1000),
)
def test_any_run_is_finite_in_exactly_nfe_calls_or_refused(solver, name, grid, predicts, nfe):
    schedule = SCHEDULES[name]
    try:
        plan = make_plan(solver, schedule, nfe, grid=grid).padded(1024)
        x, calls = watched(MIXTURE.denoiser(schedule, predicts), plan)
    except ValueError as error:
        zero_snr = name in ("zero_snr", "flow") and predicts in ("eps", "score")
        assert zero_snr or grid not in SPACINGS or nfe == 1
        assert re.search("zero SNR|discrete schedule|holds 2 to|repeats a time|so few", str(error))
    else:
        assert np.isfinite(x).all()
        assert len(calls) == plan.nfe == nfe


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("nfe", [1, 2, 61])
def test_any_budget_is_spent_exactly(solver, nfe):
    nfe = max(nfe, SOLVERS[solver].least_calls)
    x, calls = watched(MIXTURE.denoiser(LINEAR, "eps"), make_plan(solver, LINEAR, nfe))
    assert len(calls) == nfe
    assert calls[0] == pytest.approx(999)
    assert np.isfinite(x).all() and rmse(x, Z) > 0.1


@pytest.mark.parametrize("predicts", PREDICTIONS)
def test_every_prediction_type_gives_the_exact_flow(predicts):
    x = sample(GAUSSIAN.denoiser(VP, predicts), make_plan("unipc_3", VP, 80), Z)
    np.testing.assert_allclose(x, gaussian_flow(Z, VP.at(1.0), VP.at(1e-3)), atol=2e-4)


@pytest.mark.parametrize("name", ["zero_snr", "flow"])
@pytest.mark.parametrize("solver", ["ddim", "dpmpp_2m", "unipc_3", "heun"])
def test_zero_terminal_snr(name, solver):
    schedule = SCHEDULES[name]
    plan = make_plan(solver, schedule, 1000)
    exact = gaussian_flow(Z, schedule.at(1.0), schedule.at(1e-3))
    for predicts in ("v", "x0", "flow"):
        assert rmse(sample(GAUSSIAN.denoiser(schedule, predicts), plan, Z), exact) < 3e-3
    with pytest.raises(ValueError, match="zero SNR"):
        sample(GAUSSIAN.denoiser(schedule, "eps"), plan, Z)


@pytest.mark.parametrize("grid", ["uniform", "ddim_uniform"])
def test_error_falls_as_calls_grow(grid):
    def error(nfe):
        plan = make_plan("ddim", LINEAR, nfe, grid=grid)
        end = LINEAR.at(0.0 if grid == "ddim_uniform" else 1e-3)
        exact = gaussian_flow(Z, plan.rows.at.take(0), end)
        return rmse(sample(GAUSSIAN.denoiser(LINEAR), plan, Z), exact)

    assert (np.diff([error(nfe) for nfe in (13, 61, 100, 501, 600, 1000)]) < 0).all()


@pytest.mark.parametrize("grid", SPACINGS)
def test_times_fall_strictly_from_the_noisiest(grid):
    labels = make_plan("unipc_2", LINEAR, 1000, grid=grid).network_times
    assert labels[0] == pytest.approx(999) and (np.diff(labels) < 0).all()


def test_cosine_betas_start_at_a_stable_level_with_the_right_labels():
    cosine = SCHEDULES["cosine"]
    at = make_plan("dpmpp_3m", cosine, 10).rows.at
    assert at.log_snr[0] == pytest.approx(-5.1)
    table = 0.5 * np.cumsum(np.log1p(-np.array(cosine.betas)))
    np.testing.assert_allclose(np.log(at.alpha), np.interp(at.network_time, range(1000), table))


def test_denoise_final_is_a_call_that_removes_the_last_noise():
    point = diffusion.GaussianMixture(np.full((1, 2), 0.3), np.zeros(1), np.ones(1)).denoiser(VP)
    noisy, clean = (
        watched(point, make_plan("dpmpp_2m", VP, 9, t_min=0.05, denoise_final=final))
        for final in (False, True)
    )
    assert len(noisy[1]) == len(clean[1]) == 9
    assert rmse(noisy[0], 0.3) > 0.05 and rmse(clean[0], 0.3) < 1e-6


def test_a_sample_depends_on_the_seed_and_its_index_alone():
    denoiser, plan = MIXTURE.denoiser(VP), make_plan("ddim", VP, 10, eta=1.0)
    together = sample(denoiser, plan, Z, key=KEY)
    np.testing.assert_allclose(sample(denoiser, plan, Z[:1], key=KEY), together[:1], atol=1e-6)
    keys = diffusion.sample_keys(KEY, np.array([2, 3]))
    np.testing.assert_allclose(sample(denoiser, plan, Z[2:], key=keys), together[2:], atol=1e-6)
    assert rmse(sample(denoiser, plan, Z, key=jax.random.key(1)), together) > 0.05


def test_a_trajectory_holds_each_input_and_then_the_samples():
    plan = make_plan("unipc_3", VP, 60)
    x, states = sample(GAUSSIAN.denoiser(VP), plan, Z, trajectory=True)
    exact = [gaussian_flow(Z, VP.at(1.0), VP.at(t)) for t in plan.recipe.grid]
    np.testing.assert_allclose(states, exact, atol=1e-3)
    np.testing.assert_array_equal(states[-1], x)


def test_all_solvers_and_budgets_share_one_compilation():
    denoiser = Denoiser(lambda params, x, t: params * x, 0.5, VP)
    with compilations("_run") as seen:
        for solver in SOLVERS:
            for nfe in (2, 5, 100):
                sample(denoiser, make_plan(solver, VP, nfe), Z, key=KEY)
    assert len(seen) == 1


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_sampler_lowers_for_accelerators(platform):
    def run(denoiser, plan, z, seed):
        return sample(diffusion.clip(denoiser), plan, z, key=jax.random.key(seed))

    arguments = small_unet(channels=(128,), attention_levels=()), make_plan("ddpm", LINEAR, 5)
    exported = jax.export.export(jax.jit(run), platforms=[platform])(
        *arguments, normal(16, 8, 8, 3), 0
    )
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in exported.mlir_module()
    assert not re.search("dot_general.*tensor<36x", exported.mlir_module())  # Winograd is for CPUs


def test_the_update_uses_no_matrix_unit():
    denoiser, plan = Denoiser(lambda _, x, t: jnp.tanh(x), None, VP), make_plan("unipc_3", VP, 8)
    program = str(jax.make_jaxpr(lambda z: sample(denoiser, plan, z))(Z))
    assert "scan" in program and "dot_general" not in program


def test_time_and_state_stay_float32_around_a_bfloat16_network():
    denoiser = Denoiser(lambda _, x, t: x.astype(jnp.bfloat16), None, LINEAR)
    x, calls = watched(denoiser, make_plan("ddim", LINEAR, 1000, grid="ddim_uniform"))
    assert calls == list(range(999, -1, -1)) and x.dtype == np.float32


def test_a_learned_variance_is_ignored():
    plain = Denoiser(lambda _, x, t: jnp.tanh(x), None, VP, "v")
    doubled = Denoiser(lambda _, x, t: jnp.concatenate([jnp.tanh(x), 9 + x], -1), None, VP, "v")
    plan, z = make_plan("ddim", VP, 4), normal(2, 4, 4, 3)
    np.testing.assert_allclose(sample(doubled, plan, z), sample(plain, plan, z), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": "dpmpp2m"}, "Did you mean 'dpmpp_2m'"),
        ({"grid": "logsnr"}, "Did you mean 'log_snr'"),
        ({"etta": 1.0}, "Did you mean 'eta'"),
        ({"solver": "ddpm", "variance": "larg"}, "Did you mean 'large'"),
        ({"solver": "unipc_2", "variant": "bh3"}, "Unknown variant"),
        ({"eta": -1.0}, "at least 0"),
        ({"solver": "euler", "nfe": 1}, "barely move"),
        ({"nfe": 0}, "whole number"),
        ({"nfe": 2.5}, "whole number"),
        ({"nfe": 10**9}, "whole number"),
        ({"t_min": 1e-5}, "outside the schedule"),
        ({"t_max": 999}, "outside the schedule"),
        ({"t_min": 0.6, "t_max": 0.5}, "must be below"),
        ({"grid": [0.1, 0.5, 0.9], "nfe": None}, "must fall"),
        ({"grid": [0.9, 0.5, 0.1]}, "takes 2 calls"),
        ({"solver": "unipc_2", "grid": "ddim_quadratic", "nfe": 100}, "repeats a time"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_plan(**{"solver": "ddim", "schedule": LINEAR, "nfe": 5} | arguments)


@pytest.mark.parametrize(
    ("plan", "z", "message"),
    [
        (make_plan("ddpm", VP, 5), Z, "pass key="),
        (make_plan("ddim", LINEAR, 5), Z, "another schedule"),
        (make_plan("ddim", VP, 5), Z[0], r"shape \(batch, 2\)"),
        (make_plan("ddim", VP, 5), Z.astype(np.uint8), "Expected floats"),
    ],
)
def test_bad_sampling_arguments_are_refused(plan, z, message):
    with pytest.raises(ValueError, match=message):
        sample(GAUSSIAN.denoiser(VP), plan, z)


def test_a_plan_prints_two_lines_per_call():
    lines = str(make_plan("unipc_2", VP, 3).padded(8)).splitlines()
    assert len(lines) == 7 and lines[0].split()[-3:] == ["m2", "m3", "z"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d, plan, z: diffusion.sample(plan, d, z), "denoiser must be"),
        (lambda d, plan, z: diffusion.sample(d, "ddim", z), "plan must be"),
        (lambda d, plan, z: diffusion.sample(d, plan, z, key=0), "key must be"),
        (lambda d, plan, z: diffusion.tune(d.apply_fn, 3, key=KEY), "denoiser must be"),
        (lambda d, plan, z: diffusion.tune(d, 3, key=0), "key must be"),
        (lambda d, plan, z: make_plan("ddim", d, 5), "denoiser.schedule"),
        (lambda d, plan, z: diffusion.Denoiser({}, d.apply_fn, VP), "apply_fn must be"),
        (lambda d, plan, z: diffusion.Denoiser(d.apply_fn, {}, np.ones(9)), "schedule must be"),
        (
            lambda d, plan, z: diffusion.Denoiser(lambda _, x, t: (x, t), {}, VP)(z, 0.5),
            "one array",
        ),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(MIXTURE.denoiser(VP), make_plan("ddpm", VP, 3), normal(2, 2))


@pytest.mark.parametrize(
    ("update", "settings", "message"),
    [
        (lambda step: step.x * step.m[0], {}, "linear"),
        (lambda step: step.x + step.m[0].clip(-1, 1), {}, "linear"),
        (lambda step: step.x + step.h, {}, "linear"),
        (lambda step: step.x, {"reads": "noise"}, "x0, eps"),
        (lambda step: step.x, {"history": 5}, "from 1 to 4"),
    ],
)
def test_a_new_solver_that_a_plan_cannot_hold_is_refused(monkeypatch, update, settings, message):
    with pytest.raises(ValueError, match=message):
        monkeypatch.setitem(SOLVERS, "new", Multistep(update, order=1, **settings))
        make_plan("new", VP, 5)
