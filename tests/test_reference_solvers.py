"""Every solver against the outputs of its authors' program."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffusion
from diffusion import schedules

REFERENCE = json.loads((Path(__file__).parent / "data/solvers.json").read_text())
SHAPE = (2, 2, 2, 1)


def exact_eps(x, a, s):
    v = 0.09 * a**2 + s**2
    return s * (x - 0.6 * a * jnp.tanh(0.6 * a * x / v)) / v


def continuous(params, x, t):
    log_a = (-0.05 * t - 4.975 * t**2)[:, None, None, None]
    return exact_eps(x, jnp.exp(log_a), jnp.sqrt(-jnp.expm1(2 * log_a)))


DENOISERS = {
    "discrete": diffusion.Denoiser(
        lambda params, x, label: continuous(params, x, (label + 1) / 1000),
        None,
        schedules.discrete(schedules.linear_betas()),
    ),
    "continuous": diffusion.Denoiser(continuous, None, schedules.vp_linear()),
    "edm": diffusion.Denoiser(
        lambda params, x, sigma: exact_eps(x, 1, sigma[:, None, None, None]), None, schedules.edm()
    ),
}


def name(case):
    return "-".join(str(case[key]) for key in ("solver", "schedule", "grid", "nfe"))


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-3), (True, 1e-6)])
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=name)
def test_matches_the_authors_program(case, x64, tolerance):
    denoiser = DENOISERS[case["schedule"]]
    plan = diffusion.make_plan(
        case["solver"], denoiser.schedule, case["nfe"], grid=case["grid"], **case["options"]
    )
    noise = np.reshape(REFERENCE["noise"][: case["nfe"]], (-1, *SHAPE)) if plan.stochastic else None
    with jax.enable_x64(x64):
        wrapped = diffusion.clip(denoiser) if case["clip"] else denoiser
        x = diffusion.sample(wrapped, plan, np.reshape(REFERENCE["z"], SHAPE), noise=noise)
    assert x.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(plan.network_times, case["network_times"], rtol=1e-6, atol=1e-4)
    scale = max(1, np.abs(case["output"]).max())
    np.testing.assert_allclose(np.ravel(x), case["output"], rtol=0, atol=tolerance * scale)
