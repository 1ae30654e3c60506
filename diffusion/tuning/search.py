"""Chooses the noise levels of the calls, and the best solver that needs no fitting."""

import functools
from statistics import NormalDist
from typing import Any

import numpy as np

from diffusion.basis import Basis
from diffusion.plan import Plan
from diffusion.solvers import SOLVERS, make_plan
from diffusion.tuning.regression import Aims, loss, regress
from diffusion.tuning.teacher import Teacher

_GRID_TRIALS = 10
_FINALISTS = 2
_SOLVERS = [  # those of one call per step; singlestep solvers are far behind at small budgets
    name
    for name, solver in SOLVERS.items()
    if name == "ddim" or (solver.order > 1 and solver.calls_per_step == 1 and not solver.noise)
]
_GRIDS = ("karras", "quadratic", "log_snr")


def grid_cost(samples: int) -> int:
    """About how many runs of the sampler on one noise `search_grid` takes."""
    return _GRID_TRIALS * _searched(samples)


def race_cost(teacher: Teacher, samples: int) -> int:
    """The same for `best_untuned`."""
    entrants, heat = len(_SOLVERS) + 3 * (len(_GRIDS) - 1), teacher.batch_size
    return entrants * heat + _FINALISTS * (samples - heat)


def _searched(samples: int) -> int:
    return max(16, samples // 8)


def search_grid(teacher: Teacher, basis: Basis, nfe: int, indices: np.ndarray) -> np.ndarray:
    """The λ of each call: quantiles of a normal distribution, with a bend between the ends.

    Free searches end on such grids, so only the mean, width and bend are searched. The mean starts
    between the noise level that drowns a typical direction of the samples and the one that drowns
    their strongest.
    """
    samples = teacher.final.reshape(len(teacher.final), -1)[:256].astype(float)
    samples -= samples.mean(0)
    strongest = np.linalg.norm(samples, 2) / np.sqrt(len(samples))
    mean = -np.log(strongest * samples.std() + 1e-12) / 2

    def grid(point: tuple[float, ...]) -> np.ndarray:
        normal = NormalDist(mean + 0.3 * point[0], 1.7 * 1.2 ** point[1])
        low, high = (normal.cdf(bound) for bound in teacher.log_snr[[0, -1]])
        shares = low + (high - low) * (np.arange(nfe) + 0.5) / nfe
        levels = [normal.inv_cdf(share) for share in shares.clip(1e-12, 1 - 1e-12)]
        bend = 0.15 * point[2] * (1 - np.linspace(-1, 1, nfe) ** 2)
        return np.clip(levels + bend, *teacher.log_snr[[0, -1]])

    @functools.cache
    def trial(point: tuple[float, ...]) -> float:
        aims = Aims.plain(grid(point), basis)
        subset = indices[: _searched(len(indices))]
        return float(loss(regress(teacher, basis, aims, subset, indices)[1]))

    best = np.zeros(3)
    for axis in np.eye(3):  # walk downhill, and then go to the vertex of a parabola
        for _ in range(4):
            below, here, above = (trial(tuple(best + side * axis)) for side in (-1, 0, 1))
            if here <= min(below, above):
                break
            best += axis if above < below else -axis
        else:
            continue
        best += axis * (below - above) / (2 * (below - 2 * here + above) + 1e-12)
    return grid(tuple(best))


def best_untuned(
    teacher: Teacher, nfe: int, indices: np.ndarray, span: dict[str, Any]
) -> tuple[str, Plan, float]:
    """The name, Plan and mean RMSE of the winner.

    Each solver runs one batch on its default grid, and the best three on the other grids too. The
    finalists then run all the noises.
    """
    schedule = teacher.denoiser.schedule
    heat, rest = np.split(indices, [min(teacher.batch_size, len(indices) - 1)])

    @functools.cache
    def plan(entrant: tuple[str, str]) -> Plan:
        return make_plan(entrant[0], schedule, nfe, grid=entrant[1], **span)

    @functools.cache
    def in_heat(entrant: tuple[str, str]) -> float:
        return teacher.errors(plan(entrant), heat).sum()

    entrants = sorted(
        ((name, SOLVERS[name].grid or schedule.grid) for name in _SOLVERS), key=in_heat
    )
    entrants = sorted(((name, grid) for name, _ in entrants[:3] for grid in _GRIDS), key=in_heat)
    total, winner = min(
        (in_heat(entrant) + teacher.errors(plan(entrant), rest).sum(), entrant)
        for entrant in entrants[:_FINALISTS]
    )
    return " on ".join(winner), plan(winner), float(total / len(indices))
