"""One network call, in milliseconds per image."""

import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

import diffusion
from benchmarks import peer
from benchmarks.timing import CIFAR, race, ratio
from diffusion.experiments.tables import Table
from diffusion.models.network import Network
from diffusion.models.unet import UNetConfig

BATCHES = (1, 8, 16, 64)
SMALL = Network(UNetConfig(channels=(32, 64, 128), attention_levels=(2,)))


def run() -> Table:
    table = [["Network", "Batch", "Ours", "diffusers", "Ratio"]]
    with tempfile.TemporaryDirectory() as scratch:
        small = SMALL.denoiser(SMALL.init(0), diffusion.schedules.named("linear"), "eps")
        diffusion.export_diffusers(small, Path(scratch, "small"))
        for name, source in ("CIFAR-10", CIFAR), ("Small", Path(scratch, "small/unet")):
            for dtype in "float32", "bfloat16":
                table += _compare(f"{name}, {dtype}", source, dtype)
    return table


def _compare(name: str, source: str | Path, dtype: str) -> Table:
    denoiser, unet = diffusion.load_pretrained(source, dtype=dtype), peer.load(source, dtype)
    apply, times = partial(jax.jit(denoiser.apply_fn), jax.device_put(denoiser.params)), {}
    for batch in BATCHES:
        x = np.random.default_rng(0).standard_normal((batch, 32, 32, 3), np.float32)
        ours = partial(apply, x, np.full(batch, 500, np.float32))
        seconds = race(ours, partial(peer.call, unet, x), rounds=max(1, min(9, 48 // batch)))
        times[str(batch)] = 1000 * np.array(seconds) / batch
    times["best of each"] = np.min(list(times.values()), axis=0)
    return [[name, key, f"{a:.3g}", f"{b:.3g}", ratio(b, a)] for key, (a, b) in times.items()]
