"""Each feature at a usual size and at ten times that, on a small U-Net of 8×8 images."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import diffusion
from benchmarks.timing import command, race
from diffusion.data import load_dataset
from diffusion.experiments.tables import Table
from diffusion.metrics import distances

_MODEL = ("--config=digits", "--config.model.channels=8,16", "--config.train.sample_every=0")
_BATCH = 50


def run() -> Table:
    with tempfile.TemporaryDirectory() as scratch:
        return _measure(Path(scratch))


def _measure(scratch: Path) -> Table:
    def cli(script: str, workdir: Path | None = None, **settings: Any) -> tuple[float, float]:
        flags = [f"--config.{key.replace('_', '.', 1)}={value}" for key, value in settings.items()]
        workdir_flag = f"--workdir={workdir or tempfile.mkdtemp(dir=scratch)}"
        return command(script, *_MODEL, *flags, workdir_flag, DIFFUSION_CACHE=str(scratch))

    def sweep(count: int, **settings: Any) -> tuple[float, float]:
        usual = {"sample_solvers": "ddim", "sample_nfes": 3, "sample_metrics": "()"}
        usual |= {"sample_batch_size": _BATCH, "model_checkpoint": scratch / "model"}
        return cli("sample.py", sample_num_samples=count, **usual | settings)

    def folder(count: int) -> str:
        path = scratch / f"images{count}"
        if not path.exists():
            path.mkdir()
            for index in range(count):
                Image.effect_noise((64, 48), 40).save(path / f"{index}.png")
        return str(path)

    folder(1000), folder(10_000)  # written before any clock starts
    cli("train.py", scratch / "model", train_steps=300)
    denoiser, key = diffusion.load_pretrained(scratch / "model"), jax.random.key(0)
    plan = diffusion.make_plan("ddim", denoiser.schedule, 3)
    z = np.random.default_rng(0).standard_normal((_BATCH, 8, 8, 1), np.float32)
    x = load_dataset("digits").take(np.arange(_BATCH))[0]

    def batched(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[int], Any]:
        return lambda count: [work(denoiser, *args, **kwargs) for _ in range(count // _BATCH)]

    def score(count: int) -> Any:
        generator = np.random.default_rng(0)
        a, b = (distances.summarise(generator.random((count // 500, 500, 64))) for _ in range(2))
        pair = a.features, b.features
        return [
            distances.frechet_distance(a, b),
            distances.kernel_distance(*pair),
            distances.precision_recall(*pair),
        ]

    features: dict[str, tuple[int, Any, Any]] = {
        "Sampling": (5000, batched(diffusion.sample, plan, z), sweep),
        "FD, KID, precision": (
            5000,
            score,
            partial(sweep, sample_nfes=1, sample_metrics="fd,kid,precision_recall"),
        ),
        "Inversion": (
            150,
            batched(diffusion.invert, plan, x),
            partial(sweep, sample_task="reconstruct"),
        ),
        "Likelihood": (
            50,
            batched(diffusion.log_likelihood, x, key=key, tolerance=1e-3),
            partial(sweep, sample_task="likelihood", sample_options={"tolerance": 1e-3}),
        ),
        "Adaptive solving": (
            100,
            batched(diffusion.sample_adaptive, z),
            partial(sweep, sample_solvers="dpm_solver_23"),
        ),
        "Fitting": (
            128,
            lambda count: diffusion.tune(denoiser, 3, key=key, num_samples=count, progress=False),
            lambda count: sweep(50, sample_solvers="tuned", tune_options={"num_samples": count}),
        ),
        "Reading a folder": (
            1000,
            lambda count: load_dataset(folder(count)),
            lambda count: cli("train.py", data_source=folder(count), train_steps=1),
        ),
        "Training steps": (300, None, lambda count: cli("train.py", train_steps=count)),
    }
    table = [["Feature", "Size", "Library, s", "Command, s", "Peak GB"]]
    for name, (size, library, whole) in features.items():
        sizes = size, 10 * size
        if library:
            library(size)  # compiles
        inside = (
            [race(partial(library, n), rounds=1, warm=False)[0] for n in sizes] if library else ()
        )
        whole(size)  # fills the compilation cache
        columns = (inside, *zip(*map(whole, sizes), strict=True))
        texts = (" → ".join(f"{value:.3g}" for value in column) for column in columns)
        table.append([name, f"{size:,} → {10 * size:,}", *texts])
    return table
