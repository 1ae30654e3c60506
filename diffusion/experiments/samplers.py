"""Everything that a sweep can name as a solver, behind one way of calling it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import diffusion
from diffusion import parallel
from diffusion.checks import look_up
from diffusion.denoisers import Predictor
from diffusion.grids import LABEL_GRIDS, make_grid
from diffusion.numerics import Array
from diffusion.pictures import to_pixels
from diffusion.plan import Plan
from diffusion.sampling import check_plan
from diffusion.solvers import SOLVERS

if TYPE_CHECKING:
    from diffusion.experiments.cells import Cell

Outputs = dict[str, Array]  # one row per sample: "samples", and any measurements

CLIPS: dict[str, Callable[[Predictor], Predictor]] = {
    "none": lambda denoiser: denoiser,
    "static": diffusion.clip,
    "dynamic": diffusion.threshold,
}


@dataclasses.dataclass(frozen=True)
class Method:
    """A sampler with a loop of its own has `run`. One without it runs a Plan."""

    options: Sequence[str] = ()
    grid: str | None = None  # the default; None leaves the choice to the schedule
    budgeted: bool = True  # whether it takes a grid and a number of calls
    run: Callable[[Cell, Predictor, Array, Array], Outputs] | None = None
    stochastic: bool = False


TUNED = "tuned"  # a Plan that is fitted to the model, on a grid of its own


def _on_grid(cell: Cell) -> dict[str, Any]:
    return {"grid": cell.grid, **cell.extent, **cell.options}


def _adaptive(order: int, cell: Cell, denoiser: Predictor, z: Array, keys: Array) -> Outputs:
    if cell.denoise_final:
        raise ValueError("The adaptive solvers have no final denoising step.")
    x, nfe = diffusion.sample_adaptive(denoiser, z, order=order, **cell.ends, **cell.options)
    return {"samples": x, "nfe": nfe}


def _predictor_corrector(cell: Cell, denoiser: Predictor, z: Array, keys: Array) -> Outputs:
    x = diffusion.sample_predictor_corrector(denoiser, z, cell.nfe, key=keys, **_on_grid(cell))
    return {"samples": x}


def _forward(cell: Cell, denoiser: Predictor, x: Array, keys: Array) -> Outputs:
    times = make_grid(cell.grid, denoiser.schedule, cell.nfe, **cell.ends)[::-1]
    return {
        "samples": diffusion.forward_sde(denoiser.schedule, x, times, key=keys, trajectory=False)
    }


def _likelihood(cell: Cell, denoiser: Predictor, x: Array, keys: Array) -> Outputs:
    settings = {"key": keys, **cell.ends, **cell.options}
    if x.ndim == 4:
        pixels = parallel.shard(to_pixels(parallel.gather(x)))
        bits, nfe = diffusion.bits_per_dim(denoiser, pixels, **settings)
    else:
        nats, nfe = diffusion.log_likelihood(denoiser, x, **settings)
        bits = -nats / (np.prod(x.shape[1:]) * np.log(2))
    return {"bits_per_dim": bits, "nfe": nfe}


_TOLERANCES = ("rtol", "atol")
LOOPS = {
    "dpm_solver_12": Method(_TOLERANCES, budgeted=False, run=partial(_adaptive, 2)),
    "dpm_solver_23": Method(_TOLERANCES, budgeted=False, run=partial(_adaptive, 3)),
    "predictor_corrector": Method(
        ("predictor", "corrector_steps", "snr"), run=_predictor_corrector, stochastic=True
    ),
}
# These two serve the likelihood and forward tasks, and take images where the others take noise.
TASK_LOOPS = {
    "dopri5": Method(("tolerance",), budgeted=False, run=_likelihood),
    "forward_sde": Method(grid="uniform", run=_forward, stochastic=True),
}


def solver_names() -> list[str]:
    return [*SOLVERS, TUNED, *LOOPS]


def method_of(solver: Any) -> Method:
    planned = {name: Method(list(known.options), known.grid) for name, known in SOLVERS.items()}
    return TASK_LOOPS.get(solver) or look_up("solver", solver, planned | {TUNED: Method()} | LOOPS)


@dataclasses.dataclass(frozen=True)
class Sampler:
    cell: Cell
    plan: Plan | None

    @classmethod
    def of(cls, cell: Cell, denoiser: Predictor) -> Sampler:
        if method_of(cell.solver).run:
            return cls(cell, None)
        plan = diffusion.make_plan(cell.solver, denoiser.schedule, cell.nfe, **_on_grid(cell))
        check_plan(denoiser, plan)
        return cls(cell, plan)

    @property
    def stochastic(self) -> bool:
        return self.plan.stochastic if self.plan else method_of(self.cell.solver).stochastic

    def span(self, denoiser: Predictor) -> tuple[float, float]:
        """The times at which it starts and ends."""
        cell, schedule = self.cell, denoiser.schedule
        start = self.plan.times[0] if self.plan and cell.grid else cell.t_max or schedule.t_start
        to_zero = cell.denoise_final or cell.grid in LABEL_GRIDS
        return float(start), 0.0 if to_zero else cell.t_min or schedule.t_min

    def __call__(self, denoiser: Predictor, z: Array, keys: Array) -> Outputs:
        run = method_of(self.cell.solver).run
        if run:
            return run(self.cell, denoiser, z, keys)
        assert self.plan
        return {"samples": diffusion.sample(denoiser, self.plan, z, key=keys)}
