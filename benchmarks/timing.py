"""Clocks that treat both sides of a comparison alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

CIFAR = "google/ddpm-cifar10-32"
ROOT = Path(__file__).parents[1]


def race(*runners: Callable[[], Any], rounds: int = 3, warm: bool = True) -> list[float]:
    """Each runner's median seconds. They take turns, after an untimed round if `warm`."""
    seconds: list[list[float]] = [[] for _ in runners]
    for _ in range(rounds + warm):
        for runner, own in zip(runners, seconds, strict=True):
            started = time.perf_counter()
            jax.block_until_ready(runner())
            own.append(time.perf_counter() - started)
    return [statistics.median(own[warm:]) for own in seconds]


# A child's peak memory starts at its parent's, so a small process stands in between.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=sys.stderr, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*words: Any, **environment: str) -> tuple[float, float]:
    """The seconds and peak memory, in GB, of a fresh Python process in the checkout."""
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, words)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    seconds, peak = map(float, process.stdout.split())
    return seconds, peak * (1e-9 if sys.platform == "darwin" else 1.024e-6)


def ratio(peer: float, ours: float) -> str:
    return f"{peer / ours:.2f}×"
