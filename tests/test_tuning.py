"""Fitted Plans, and Plans on disk."""

import dataclasses
import json
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.fft

import diffusion
from diffusion import make_plan
from diffusion.numerics import rms
from diffusion.tuning import refinement, regression
from diffusion.tuning.bands import bands_for
from diffusion.tuning.shipped import shipped
from tests.fitting import POWER, QUICK, SHAPE, SHARPENED, TEXTURE, error, textured
from tests.support import (
    GAUSSIAN,
    KEY,
    MIXTURE,
    SCHEDULES,
    VP,
    compilations,
    gaussian_flow,
    normal,
    run_sweep,
    small_unet,
)


@pytest.fixture(scope="module")
def texture_plan():
    return diffusion.tune(TEXTURE, 3, **QUICK | {"refine_steps": 4})


def test_the_basis_is_the_orthonormal_dct():
    basis, x = bands_for((6, 8, 3)).basis, normal(2, 6, 8, 3)
    expected = scipy.fft.dctn(x, axes=(1, 2, 3), norm="ortho")
    np.testing.assert_allclose(basis.encode(x), expected, atol=1e-5)
    np.testing.assert_allclose(basis.decode(expected), x, atol=1e-5)


def test_a_fit_finds_the_closed_form_of_a_gaussian_texture(texture_plan):
    z, (start, end) = normal(16, *SHAPE), map(VP.at, (VP.t_max, VP.t_min))
    stretch = np.sqrt(
        (end.alpha**2 * POWER + end.sigma**2) / (start.alpha**2 * POWER + start.sigma**2)
    )
    exact = scipy.fft.idctn(
        stretch * scipy.fft.dctn(z, axes=(1, 2), norm="ortho"), axes=(1, 2), norm="ortho"
    )
    assert texture_plan.nfe == 3
    assert rms(diffusion.sample(TEXTURE, texture_plan, z) - exact).mean() < 0.005
    assert texture_plan.score.rmse < texture_plan.score.untuned_rmse / 10


def test_one_fitted_call_solves_a_gaussian():
    denoiser, z = GAUSSIAN.denoiser(VP), normal(16, 2)
    x = diffusion.sample(denoiser, diffusion.tune(denoiser, 1, **QUICK), z)
    np.testing.assert_allclose(x, gaussian_flow(z, VP.at(VP.t_max), VP.at(VP.t_min)), atol=2e-3)


@pytest.mark.parametrize("name", ["linear", "zero_snr", "edm", "flow"])
def test_a_fit_beats_the_untuned_solvers_on_fresh_noise_for_any_schedule(name):
    denoiser, z = MIXTURE.denoiser(SCHEDULES[name], "x0"), normal(256, 2)
    plan = diffusion.tune(denoiser, 4, **QUICK | {"num_samples": 256, "batch_size": 64})
    solver, grid = plan.score.untuned.split(" on ")
    untuned = make_plan(solver, denoiser.schedule, 4, grid=grid)
    assert error(denoiser, plan, z) < error(denoiser, untuned, z) / 2


def test_the_plan_runs_the_sampler_that_was_regressed():
    tuner = diffusion.Tuner(small_unet("v", attention_levels=()), **QUICK | {"teacher_nfe": 12})
    teacher, basis = tuner.teacher, tuner.bands.basis
    teacher.solve(KEY, 32)
    aims = regression.Aims.plain(np.array([-2.0, -0.5, 1.0]), basis)
    aims = aims._replace(target=aims.target - 0.05, leans=normal(*aims.leans.shape))
    stages, errors = regression.regress(teacher, basis, aims, np.arange(32))
    plan = stages.plan(teacher.denoiser.schedule, basis)
    np.testing.assert_allclose(teacher.errors(plan, np.arange(32)), errors, rtol=1e-2)


def test_class_shifts_solve_classes_that_differ_in_their_means(tmp_path):
    means = 2 * normal(3, *SHAPE)

    def apply_fn(params, x, t, labels):
        alpha = VP.alpha(t)[:, None, None, None]
        return params[labels] + textured(POWER, x - alpha * params[labels], t)

    model = diffusion.Denoiser(apply_fn, jax.device_put(means), VP, "x0", SHAPE, num_classes=3)
    plan = diffusion.tune(
        diffusion.condition(model, np.arange(3)), 2, **QUICK | {"refine_steps": 2}
    )
    diffusion.save_plan(plan, tmp_path / "plan.npz")
    plan, z = diffusion.load_plan(tmp_path / "plan.npz"), normal(4, *SHAPE)
    for labels in np.array([2, 2, 0, 1]), 1:
        denoiser = diffusion.condition(model, labels)
        states = diffusion.sample(denoiser, plan, z, trajectory=True)[1]
        fine = make_plan("unipc_3", VP, 50, t_min=plan.times[0])
        assert rms(states[0] - diffusion.sample(denoiser, fine, z)).max() < 0.02
        assert rms(plan.class_shifts).min() > 0.2  # which the first state would otherwise be off by
    with pytest.raises(ValueError, match="no class"):
        jax.jit(diffusion.sample)(model, plan, z)


def test_a_fit_that_misses_a_class_has_no_class_shifts():
    some = diffusion.condition(MIXTURE.denoiser(VP), np.zeros(1, int))
    assert diffusion.tune(some, 2, **QUICK).class_shifts is None


def fit_at(times, denoiser, refine_steps=0):
    tuner = diffusion.Tuner(denoiser, **QUICK | {"refine_steps": refine_steps})
    return tuner.fit(len(times), times)


def fit_with_leans(lean, times, denoiser):
    def refine(teacher, bands, log_snr, *rest):
        aims = regression.Aims.plain(log_snr, bands.basis)
        return aims._replace(leans=aims.leans + lean)

    with mock.patch.object(refinement, "refine", refine):
        return fit_at(times, denoiser)


def test_refinement_lowers_the_error_and_keeps_the_times_that_it_is_given():
    times, z = [0.6, 0.35, 0.15], normal(256, *SHAPE)
    regressed, refined = fit_at(times, SHARPENED), fit_at(times, SHARPENED, refine_steps=10)
    assert error(SHARPENED, refined, z) < error(SHARPENED, regressed, z)
    np.testing.assert_allclose(refined.times, times)


def test_the_first_leans_lower_the_error_with_no_gradient(monkeypatch):
    monkeypatch.delattr("diffusion.tuning.teacher._pull_back")
    times, z = [0.7, 0.5, 0.35, 0.2, 0.08], normal(256, *SHAPE)
    plain, leaning = fit_with_leans(0, times, SHARPENED), fit_at(times, SHARPENED)
    assert error(SHARPENED, leaning, z) < error(SHARPENED, plain, z)


def test_the_gradient_through_the_regression_matches_finite_differences():
    tuner = diffusion.Tuner(SHARPENED, **QUICK)
    teacher, basis = tuner.teacher, tuner.bands.basis
    teacher.solve(KEY, 32)
    aims = regression.Aims.plain(np.array([-1.8, -0.5, 0.7]), basis)

    def loss(aims):
        return regression.regress(teacher, basis, aims, np.arange(32))[1].mean()

    gradient = jax.grad(loss)(aims)
    for name, slope in gradient._asdict().items():
        step = 0.005 * slope / np.linalg.norm(slope)
        up, down = (loss(aims._replace(**{name: getattr(aims, name) + s})) for s in (step, -step))
        np.testing.assert_allclose(up - down, 2 * np.vdot(slope, step), rtol=0.1, err_msg=name)


def test_a_refinement_that_does_harm_is_dropped():
    plain, kept = (fit_with_leans(lean, [0.5, 0.3, 0.1], MIXTURE.denoiser(VP)) for lean in (0, 20))
    np.testing.assert_array_equal(kept.rows.weights, plain.rows.weights)


def test_a_failed_fit_gives_the_best_untuned_plan(monkeypatch):
    real = regression.Stages.plan

    def broken(stages, *arguments):
        return real(stages._replace(offsets=stages.offsets * np.nan), *arguments)

    monkeypatch.setattr(regression.Stages, "plan", broken)
    plan = diffusion.tune(MIXTURE.denoiser(VP), 4, **QUICK)
    assert plan.score.rmse == plan.score.untuned_rmse and plan.recipe.solver in plan.score.untuned


def test_one_set_of_trajectories_serves_all_budgets(monkeypatch):
    tuner = diffusion.Tuner(MIXTURE.denoiser(VP), **QUICK)
    tuner.fit(2)
    monkeypatch.delattr(type(tuner.teacher), "solve")
    assert tuner.fit(5).nfe == 5


def test_a_fit_keeps_the_times_that_it_is_given():
    tuner = diffusion.Tuner(GAUSSIAN.denoiser(VP), **QUICK)
    np.testing.assert_allclose(tuner.fit(2, [0.6, 0.2]).times, [0.6, 0.2])
    for wrong in [0.2, 0.6], [0.6], [1.5, 0.2], [0.6, 0], [0.6, np.nan]:
        with pytest.raises(ValueError, match="2 falling times"):
            tuner.fit(2, wrong)


def test_a_plan_is_bound_to_its_model_schedule_and_guidance(tmp_path):
    model = MIXTURE.denoiser(VP)
    guided = diffusion.guide(model, np.array([0, 1, 1]), 2.0)
    diffusion.save_plan(diffusion.tune(guided, 3, **QUICK), tmp_path / "plan.npz")
    plan, z = diffusion.load_plan(tmp_path / "plan.npz", guided), normal(4, 2)
    assert np.isfinite(diffusion.sample(diffusion.guide(model, 1, 2), plan, z)).all()
    for other, message in [
        (model, "no guidance"),
        (diffusion.guide(model, 1, 3.0), "scale 2.*scale 3"),
        (diffusion.clip(guided), "Clipped"),
        (diffusion.guide(GAUSSIAN.denoiser(VP), 0, 2.0), "another model"),
        (diffusion.guide(MIXTURE.denoiser(SCHEDULES["edm"]), 0, 2.0), "another schedule"),
    ]:
        with pytest.raises(ValueError, match=message):
            diffusion.sample(other, plan, z)


def test_weights_may_hold_random_keys_as_a_flax_models_do():
    model = diffusion.Denoiser(lambda params, x, t: params[0] * x, (0.5, KEY), VP, "v")
    assert diffusion.tune(model, 1, shape=(3,), **QUICK).score.rmse < 1e-3


def test_a_saved_plan_gives_the_same_samples(texture_plan, tmp_path):
    z = normal(2, *SHAPE)
    for plan in texture_plan, make_plan("dpmpp_3m_sde", VP, 7).padded(9):
        diffusion.save_plan(plan, tmp_path / "plan")
        loaded = diffusion.load_plan(tmp_path / "plan")
        first, second = (diffusion.sample(TEXTURE, p, z, key=KEY) for p in (plan, loaded))
        np.testing.assert_array_equal(first, second)
        assert (loaded.score, str(loaded)) == (plan.score, str(plan))


def test_a_file_that_is_no_plan_is_refused(texture_plan, tmp_path):
    path = tmp_path / "plan.npz"
    diffusion.save_plan(texture_plan, path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    for change, message in [
        ({"about": json.dumps({"version": 4})}, "format version 4"),
        ({"about": "{}"}, "not a Plan"),
        ({"weights": np.array([print], object)}, "plain arrays"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match=message):
            diffusion.load_plan(path)
    path.write_bytes(whole[:-100])
    with pytest.raises(ValueError, match="not a whole"):
        diffusion.load_plan(path)


def test_a_widened_plan_is_the_same_sampler(texture_plan):
    z = normal(2, *SHAPE)
    for plan in texture_plan, make_plan("unipc_3", VP, 9), make_plan("ddpm", VP, 5):
        first, second = (
            diffusion.sample(TEXTURE, p, z, key=KEY) for p in (plan, plan.widened([texture_plan]))
        )
        np.testing.assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nfe": 0}, "from 1 to 20"),
        ({"nfe": 10, "teacher_nfe": 12}, "teacher_nfe of at least 20"),
        ({"nfe": 5, "num_samples": 10**9}, "GB"),
        ({"nfe": 5, "t_min": 2.0}, "outside the schedule"),
        ({"nfe": 5, "denoiser": dataclasses.replace(TEXTURE, sample_shape=None)}, "shape="),
    ],
)
def test_bad_arguments_are_refused_before_any_work(options, message):
    with compilations("_run") as seen, pytest.raises(ValueError, match=message):
        diffusion.tune(**{"denoiser": TEXTURE, "key": KEY} | options)
    assert not seen


def test_a_sweep_fits_once_and_then_compiles_the_network_once(tmp_path, monkeypatch):
    settings = {"sample_solvers": "tuned,ddim,ddpm", "sample_nfes": (3, 6), "sample_batch_size": 11}
    rows = run_sweep(tmp_path, **settings)
    assert float(rows[1]["rmse"]) < float(rows[3]["rmse"]) / 3
    assert len(list(tmp_path.glob("plans/*.npz"))) == 2
    monkeypatch.delattr(diffusion.Tuner, "fit")
    with compilations("_run") as seen:
        rows = run_sweep(tmp_path, **settings | {"sample_batch_size": 7, "sample_seed": 1})
    assert len(seen) == 1 and not any(row["error"] for row in rows)


def test_the_shipped_plans_are_listed_when_another_is_asked_for():
    assert list(shipped()["google/ddpm-cifar10-32"]) == [3, 4, 5, 6, 8, 10]
    with pytest.raises(ValueError, match="3, 4, 5, 6, 8, 10 calls"):
        diffusion.pretrained_plan("google/ddpm-cifar10-32", nfe=7)
    with pytest.raises(ValueError, match="google/ddpm-cifar10-32"):
        diffusion.pretrained_plan("google/ddpm-cifar10", nfe=5)


def test_a_shipped_plan_beats_an_untuned_solver_with_more_calls(cifar):
    z = normal(2, 32, 32, 3)
    fine = diffusion.sample(cifar, make_plan("unipc_3", cifar.schedule, 30), z)
    plans = (
        diffusion.pretrained_plan("google/ddpm-cifar10-32", 5),
        make_plan("ipndm", cifar.schedule, 8),
    )
    fitted, untuned = (rms(diffusion.sample(cifar, plan, z) - fine).mean() for plan in plans)
    assert fitted < untuned
