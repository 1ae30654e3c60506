"""The small network that a fitted Plan may carry."""

import dataclasses

import jax
import numpy as np
import pytest

import diffusion
from diffusion import make_plan
from diffusion.numerics import rms
from diffusion.tuning import descent
from diffusion.tuning.untrained import untrained_correction
from tests.fitting import QUICK, TWO_TONE, error
from tests.support import KEY, MIXTURE, VP, compilations, normal, small_unet

OPTIONS = QUICK | {"held_out": 256, "batch_size": 16, "correction_steps": 400}
SHAPE = TWO_TONE.sample_shape


@pytest.fixture(scope="module")
def tuner():
    return diffusion.Tuner(TWO_TONE, **OPTIONS)


@pytest.fixture(scope="module")
def corrected(tuner):
    return tuner.fit(2, [0.5, 0.3])


@pytest.fixture(scope="module")
def linear(corrected):
    return dataclasses.replace(corrected, correction=None)


def test_a_correction_lowers_the_error_on_fresh_noise(corrected, linear):
    before, after = (error(TWO_TONE, plan, normal(256, *SHAPE)) for plan in (linear, corrected))
    assert after < 0.9 * before
    np.testing.assert_allclose(corrected.score.rmse, after, rtol=0.2)


def test_an_untrained_correction_changes_nothing(tuner, linear):
    correction = untrained_correction(tuner.teacher, linear, tuner.fitting)
    plans, z = (linear, dataclasses.replace(linear, correction=correction)), normal(4, *SHAPE)
    np.testing.assert_allclose(*(diffusion.sample(TWO_TONE, p, z) for p in plans), atol=1e-5)


def test_a_sample_does_not_depend_on_its_batch(corrected):
    z = normal(4, *SHAPE)
    together, alone = (diffusion.sample(TWO_TONE, corrected, part) for part in (z, z[:1]))
    np.testing.assert_allclose(together[:1], alone, atol=1e-4)


def test_a_descent_that_does_harm_is_dropped(tuner, linear, monkeypatch):
    monkeypatch.setattr(tuner, "correction_steps", 2)
    monkeypatch.setitem(descent._RATES, "linear", 100.0)
    plan = tuner.correct(linear)
    assert plan.correction is None
    np.testing.assert_array_equal(plan.rows.weights, linear.rows.weights)


def test_a_descent_starts_from_the_correction_of_other_calls(tuner, corrected, monkeypatch):
    monkeypatch.setattr(tuner, "correction_steps", 0)
    three = tuner.fit(3, [0.55, 0.4, 0.3])
    monkeypatch.setattr(tuner, "correction_steps", 60)
    cold, warm = (tuner.correct(three, source).score.rmse for source in (None, corrected))
    assert warm < cold < three.score.rmse


def test_one_exploding_gradient_does_not_drown_the_others():
    gradient = normal(5, 8, 8, 3) * np.array([1, 1, 1, 1e6, np.inf], "f4")[:, None, None, None]
    (tamed,) = jax.vjp(descent._tame, gradient)[1](gradient)
    np.testing.assert_array_equal(tamed[:3], gradient[:3])
    np.testing.assert_allclose(rms(tamed[3:]), [1.5, 0], rtol=0.1)


def test_a_saved_correction_gives_the_same_samples(corrected, tmp_path):
    diffusion.save_plan(corrected, tmp_path / "plan.npz")
    plans, z = (corrected, diffusion.load_plan(tmp_path / "plan.npz")), normal(4, *SHAPE)
    np.testing.assert_array_equal(*(diffusion.sample(TWO_TONE, p, z) for p in plans))


def test_plans_with_and_without_a_correction_share_a_compilation(corrected, linear):
    plans, z = [corrected, linear, make_plan("unipc_3", VP, 9)], normal(3, *SHAPE)
    expected = [diffusion.sample(TWO_TONE, plan, z) for plan in plans]
    with compilations("_run") as seen:
        widened = [diffusion.sample(TWO_TONE, plan.widened(plans), z) for plan in plans]
    assert len(seen) == 1
    np.testing.assert_allclose(widened, expected, atol=1e-4)


def test_a_guided_float16_network_of_odd_proportions_can_be_corrected():
    model = small_unet(
        "v", sample_shape=(6, 10, 1), attention_levels=(1,), num_classes=2, dtype="float16"
    )
    options = QUICK | {"teacher_nfe": 8, "correction_steps": 30, "correction_samples": 512}
    tuner = diffusion.Tuner(diffusion.guide(model, np.arange(2), 1.5), **options)
    plan = tuner.fit(1, [0.4])
    assert plan.correction and plan.class_shifts is not None


def test_what_cannot_be_corrected_is_refused_before_any_work(corrected, linear):
    fresh = diffusion.Tuner(TWO_TONE, **OPTIONS)
    for wrong, message in [
        (lambda: fresh.correct(make_plan("ddim", VP, 2)), "fitted to images"),
        (lambda: fresh.correct(linear, start_from=linear), "a corrected Plan"),
        (lambda: diffusion.Tuner(TWO_TONE, key=KEY).correct(linear), "correction_steps"),
        (lambda: diffusion.Tuner(MIXTURE.denoiser(VP), **OPTIONS), "needs images"),
        (lambda: diffusion.Tuner(TWO_TONE, **OPTIONS | {"correction_samples": 10**9}), "GB"),
        (lambda: diffusion.Tuner(diffusion.clip(TWO_TONE), **OPTIONS).correct(linear), "Clipped"),
    ]:
        with compilations("_run") as seen, pytest.raises(ValueError, match=message):
            wrong()
        assert not seen
