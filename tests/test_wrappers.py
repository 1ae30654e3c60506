"""Guidance, constraints, and sampling that starts from images."""

import jax
import numpy as np
import pytest

import diffusion
from diffusion import Denoiser, make_plan, sample
from diffusion.solvers import SOLVERS
from tests.support import GAUSSIAN, KEY, MIXTURE, SCHEDULES, VP, compilations, normal, rmse

MODEL, Z, PLAN = MIXTURE.denoiser(VP), normal(256, 2), make_plan("unipc_2", VP, 30)
IDENTITY = Denoiser(lambda _, x, t: x, None, VP, "x0")


def exact_logits(mixture, x, t):
    return mixture.log_joint(x, VP.alpha(t), VP.sigma(t))


def test_guidance_extrapolates_from_the_unconditional_prediction():
    free, given = MODEL(Z, 0.3).eps, diffusion.condition(MODEL, 1)(Z, 0.3).eps
    for scale in (0.0, 1.0, 3.0):
        guided = diffusion.guide(MODEL, 1, scale)(Z, 0.3)
        np.testing.assert_allclose(guided.eps, free + scale * (given - free), atol=1e-5)
    outside = diffusion.guide(MODEL, 1, 3.0, interval=(0.4, 0.8))(Z, 0.3)
    np.testing.assert_allclose(outside.eps, given, atol=1e-5)


def test_guidance_is_one_batched_call_with_a_traced_scale():
    traces = []

    def apply_fn(params, x, t, labels):
        traces.append(x.shape)
        return MODEL.apply_fn(params, x, t, labels)

    model = Denoiser(apply_fn, MIXTURE, VP, "x0", num_classes=2)
    with compilations("_run") as seen:
        for scale in (0.5, 2.0, 7.0):
            sample(diffusion.guide(model, 0, scale), PLAN, Z)
    assert len(traces) == len(seen) == 1


def test_guidance_by_the_exact_classifier_is_conditioning():
    labels = np.arange(256) % 2
    guided = sample(diffusion.classifier_guide(MODEL, exact_logits, MIXTURE, labels), PLAN, Z)
    np.testing.assert_allclose(
        guided, sample(diffusion.condition(MODEL, labels), PLAN, Z), atol=2e-3
    )
    assert np.mean(MIXTURE.log_joint(guided).argmax(1) == labels) > 0.95


@pytest.mark.parametrize("solver", SOLVERS)
def test_wrappers_compose_under_every_solver(solver):
    guided = diffusion.threshold(diffusion.guide(MODEL, 0, 2.0))
    wrapped = diffusion.clip(diffusion.inpaint(guided, np.array([0, 0.25]), np.array([1, 0])))
    x = sample(wrapped, make_plan(solver, VP, 100), Z, key=KEY)
    np.testing.assert_allclose(x[:, 1], 0.25, atol=0.06)
    assert -0.8 < x[:, 0].mean() < -0.55


def test_clipping_derives_eps_again():
    x0, eps = diffusion.clip(IDENTITY)(3 * Z, 0.5)
    np.testing.assert_allclose(x0, np.clip(3 * Z, -1, 1), rtol=1e-6)
    np.testing.assert_allclose(VP.alpha(0.5) * x0 + VP.sigma(0.5) * eps, 3 * Z, atol=1e-5)


def test_thresholding_uses_each_samples_own_quantile():
    x = np.float32([0.5, 4])[:, None] * np.linspace(0, 1, 1001, dtype=np.float32)
    x0 = diffusion.threshold(IDENTITY)(x, 0.5).x0
    np.testing.assert_allclose(x0, [x[0], np.minimum(x[1] / 3.98, 1)], atol=1e-5)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda: diffusion.threshold(MODEL, 99.5), "fraction"),
        (lambda: diffusion.guide(MODEL, 7, 2.0), "no 7"),
        (lambda: diffusion.guide(IDENTITY, 0, 2.0), "no classes"),
        (lambda: diffusion.inpaint(MODEL, Z, 255 * np.ones(2)), "mask"),
        (lambda: diffusion.condition(MODEL, np.zeros(3, int))(Z, 0.5), "3 conditions"),
        (lambda: diffusion.invert(MODEL, make_plan("dpmpp_2m_sde", VP, 5), Z), "stochastic"),
    ],
)
def test_bad_arguments_are_refused(wrap, message):
    with pytest.raises(ValueError, match=message):
        wrap()


@pytest.mark.parametrize(
    "solver", [name for name in SOLVERS if not make_plan(name, VP, 9).stochastic]
)
@pytest.mark.parametrize("name", ["linear", "edm", "flow"])
def test_inversion_undoes_sampling(solver, name):
    model = GAUSSIAN.denoiser(SCHEDULES[name])
    plan = make_plan(solver, model.schedule, 600)
    assert rmse(diffusion.invert(model, plan, sample(model, plan, Z)), Z) < 0.02


def test_inversion_is_unclipped():
    x = 1.5 + 0.1 * Z
    clipped = diffusion.invert(diffusion.condition(diffusion.clip(MODEL), 1), PLAN, x)
    np.testing.assert_array_equal(clipped, diffusion.invert(diffusion.condition(MODEL, 1), PLAN, x))


def test_slerp_turns_at_a_constant_rate():
    a, b, fractions = np.float32([[2, 0]] * 4), np.float32([[0, 2]] * 4), np.linspace(0, 1, 4)
    angles = np.pi / 2 * fractions
    circle = 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    np.testing.assert_allclose(diffusion.slerp(a, b, fractions), circle, atol=1e-6)
    np.testing.assert_allclose(diffusion.slerp(a, a, 0.3), a, atol=1e-6)


@pytest.mark.parametrize("name", ["vp_linear", "ve"])
def test_image_to_image_strays_further_from_a_higher_level(name):
    model, x = MIXTURE.denoiser(SCHEDULES[name]), MIXTURE.draw(jax.random.key(3), 256)[0]
    moves = [
        rmse(
            diffusion.image_to_image(
                model, make_plan("unipc_2", model.schedule, 20, t_max=t), x, Z
            ),
            x,
        )
        for t in (0.01, 0.3, 0.9)
    ]
    assert moves[0] < 0.05 and moves == sorted(moves) and moves[2] > 0.4
