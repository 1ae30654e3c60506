"""What the shipped 5-call Plan adds to the time of an ordinary one."""

from functools import partial

import jax
import numpy as np

import diffusion
from benchmarks.timing import CIFAR, race
from diffusion.experiments.tables import Table

TURNS = 36  # one turn varies by more than the difference


def run() -> Table:
    denoiser = diffusion.load_pretrained(CIFAR)
    batch = 16 if jax.default_backend() == "cpu" else 256
    z = np.random.default_rng(0).standard_normal((batch, 32, 32, 3), np.float32)
    plans = (
        diffusion.pretrained_plan(CIFAR, 5),
        diffusion.make_plan("dpmpp_2m", denoiser.schedule, 5),
    )
    sides = [partial(diffusion.sample, denoiser, plan, z) for plan in plans]
    extra = []
    for turn in range(TURNS):
        order = 1 if turn % 2 else -1
        fitted, ordinary = race(*sides[::order], rounds=1, warm=turn == 0)[::order]
        extra.append(fitted / ordinary - 1)
    mean, error = np.mean(extra), np.std(extra, ddof=1) / np.sqrt(TURNS)
    return [["Batch", "Extra time", "Standard error"], [str(batch), f"{mean:.1%}", f"{error:.1%}"]]
