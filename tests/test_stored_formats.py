"""Files that each format version wrote must keep opening. Never write `data/v*` again."""

import shutil

import jax
import numpy as np
import pytest

import diffusion
from diffusion.experiments import runner
from tests.fitting import TWO_TONE
from tests.support import DATA, run_sweep, run_training

V1 = DATA / "v1"
MODEL = {"model_width": 8, "model_blocks": 1, "model_conditional": True, "train_batch_size": 8}
SWEEP = {"sample_num_samples": 4, "sample_nfes": 2, "sample_metrics": ()}


@pytest.mark.parametrize("name", ["fitted", "ordinary"])
def test_a_checkpoint_and_a_plan_give_the_samples_they_gave(name):
    denoiser, expected = diffusion.load_pretrained(V1 / "run"), np.load(V1 / "expected.npz")
    guided = diffusion.clip(diffusion.guide(denoiser, 3, 2.0))
    x = diffusion.sample(guided, diffusion.load_plan(V1 / f"{name}.npz"), expected["z"])
    np.testing.assert_allclose(x, expected[name], atol=1e-4)


def test_a_plan_with_class_shifts_gives_the_samples_it_gave():
    denoiser, expected = diffusion.load_pretrained(V1 / "run"), np.load(DATA / "v2/expected.npz")
    plan = diffusion.load_plan(DATA / "v2/by_class.npz")
    x = diffusion.sample(diffusion.condition(denoiser, 3), plan, expected["z"])
    np.testing.assert_allclose(x, expected["by_class"], atol=1e-4)


def test_a_plan_with_a_correction_gives_the_samples_it_gave():
    plan, expected = (
        diffusion.load_plan(DATA / "v3/corrected.npz"),
        np.load(DATA / "v3/expected.npz"),
    )
    x = diffusion.sample(TWO_TONE, plan, expected["z"])
    np.testing.assert_allclose(x, expected["corrected"], atol=1e-4)


def test_a_checkpoint_resumes(tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    run_training(tmp_path / "run", train_steps=6, **MODEL)
    run_training(tmp_path / "fresh", train_steps=6, **MODEL)
    resumed, fresh = (
        diffusion.load_pretrained(tmp_path / name).params for name in ("run", "fresh")
    )
    for name, value in fresh.items():
        np.testing.assert_allclose(resumed[name], value, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Results are keyed by the device.")
def test_a_sweeps_results_are_reused(tmp_path, monkeypatch):
    shutil.copytree(V1 / "run", tmp_path, dirs_exist_ok=True)
    monkeypatch.delattr(runner, "timed")  # so that nothing can be computed
    (row,) = run_sweep(tmp_path, "toy2d", **SWEEP)
    assert row["num_samples"] == "4" and not row["error"]
