"""`make_plan`: checks the arguments, lays out the grid and treats the two ends of the range."""

import numbers
from typing import Any

import jax
import numpy as np

from diffusion import grids
from diffusion.checks import check_count, check_name, check_type, look_up
from diffusion.numerics import Array, is_traced, xp
from diffusion.plan import Plan, Recipe, Rows
from diffusion.schedules import Schedule
from diffusion.solvers.base import Solver, make_rows, registers
from diffusion.solvers.table import SOLVERS

MAX_CALLS = 100_000


def make_plan(
    solver: str,
    schedule: Schedule,
    nfe: int | None = None,
    *,
    grid: str | Array | None = None,
    t_min: Array | None = None,
    t_max: Array | None = None,
    denoise_final: bool | None = None,
    **options: Any,
) -> Plan:
    """Plan a run of `solver` with exactly `nfe` network calls.

    `grid` is a name, or an array of falling times that makes `nfe` optional. `denoise_final` spends
    the last call on a step to σ = 0, as do the `ddim_*` grids and an array that ends in 0. The
    grid, its ends and numeric options may be traced.
    """
    method = look_up("solver", solver, SOLVERS)
    check_type("schedule", schedule, Schedule, "a schedule, such as denoiser.schedule")
    options = _with_defaults(solver, options)
    grid = (method.grid or schedule.grid) if grid is None else grid
    if denoise_final not in (None, True, False):
        raise ValueError(f"denoise_final must be True or False, not {denoise_final!r}.")
    if nfe is not None or isinstance(grid, str):
        check_count("nfe", nfe, most=MAX_CALLS)
    if isinstance(grid, str):
        assert nfe is not None
        if nfe < method.least_calls:
            raise ValueError(f"{solver} may barely move the noise in so few calls. Use ddim.")
        final = grid in grids.LABEL_GRIDS or (
            method.denoise_final if denoise_final is None else denoise_final
        )
        steps = _steps(method, schedule, nfe - final, t_max, grid)
        times = grids.make_grid(grid, schedule, steps, t_min, t_max)
    else:
        if t_min is not None or t_max is not None:
            raise ValueError("An array grid fixes its own range: leave out t_min and t_max.")
        times, final = _read_grid(schedule, grid)
        final = final or bool(denoise_final)
    _check_falling(solver, times)

    head = len(times) > 1 and _needs_head(method, schedule, times[0])
    steps = len(times) - 1 - head
    least, most = (head + final + steps * calls for calls in (1, method.calls_per_step))
    nfe = most if nfe is None else nfe
    if not max(least, 1) <= nfe <= most:
        span = f"{least}" if least == most else f"{least} to {most}"
        raise ValueError(f"{solver} takes {span} calls on this grid, not nfe={nfe}.")

    stochastic, parts = method.is_stochastic(options), []
    with np.errstate(all="ignore"):
        if head:
            parts.append(SOLVERS["ddim"].rows(schedule, times[:2], 1, eta=float(stochastic)))
        if steps:
            parts.append(method.rows(schedule, times[int(head) :], nfe - head - final, **options))
    if final:
        x0 = registers().m[0]
        parts.append(make_rows(schedule.at(times[-1:, None]), x0, x0, "x0"))
    rows = Rows.join(parts)
    if not is_traced(rows) and not np.isfinite(rows.weights).all():
        raise ValueError(f"{solver} has non-finite coefficients on this grid and schedule.")
    recipe = Recipe(solver, schedule, times, options | {"denoise_final": final})
    return Plan(rows, np.ones(nfe, bool), schedule.prior_scale(times[0]), stochastic, recipe)


def reversed_plan(plan: Plan) -> Plan:
    """The same solver on the reversed grid: it leads from a sample to its unit noise."""
    if plan.stochastic:
        raise ValueError("A stochastic Plan cannot be inverted. Use a deterministic solver.")
    if plan.recipe is None:
        raise ValueError(
            "Only a Plan straight from make_plan can be inverted: not a fitted one, nor one that "
            "was passed into jit. Close over it instead."
        )
    method, schedule, times = SOLVERS[plan.recipe.solver], plan.recipe.schedule, plan.recipe.grid
    options = dict(plan.recipe.options)
    final = options.pop("denoise_final")
    head = len(times) > 1 and _needs_head(method, schedule, times[0])
    parts, body = [], plan.nfe - head - final
    if final:  # the network is not defined at σ = 0, so it is asked at the next level up
        at, r = schedule.at(times[-1:, None]), registers()
        x = at.alpha * r.x + at.sigma * r.m[0]
        parts.append(make_rows(at, x, x, "eps"))
    with np.errstate(all="ignore"):
        if body:
            parts.append(method.rows(schedule, times[int(head) :][::-1], body, **options))
        if head:
            parts.append(SOLVERS["ddim"].rows(schedule, times[1::-1], 1))
    rows = Rows.join(parts)
    unscale = xp.where(np.arange(plan.nfe) == plan.nfe - 1, 1 / plan.start, 1.0)
    rows = rows._replace(weights=rows.weights * unscale[:, None, None])
    return Plan(rows, np.ones(plan.nfe, bool), np.ones(())).padded(len(plan.active))


def _with_defaults(solver: str, options: dict[str, Any]) -> dict[str, Any]:
    defaults = SOLVERS[solver].options
    for name, value in options.items():
        check_name(f"{solver} option", name, [*defaults, "grid", "t_min", "t_max", "denoise_final"])
        if isinstance(defaults[name], bool) and value not in (True, False):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        if isinstance(defaults[name], float) and not is_traced(value):
            number = isinstance(value, numbers.Real | jax.Array | np.ndarray) and not xp.ndim(value)
            if not (number and value >= 0):
                raise ValueError(f"{name} must be a number of at least 0, not {value!r}.")
    return defaults | options


def _needs_head(method: Solver, schedule: Schedule, start: Array) -> bool:
    """λ is infinite at α = 0, so a solver written in λ leaves the first step there to DDIM."""
    alpha = schedule.alpha(start)
    return not method.ratio_form and not is_traced(alpha) and bool(alpha == 0)


def _steps(method: Solver, schedule: Schedule, nfe: int, t_max: Array | None, grid: str) -> int:
    start = schedule.t_start if t_max is None else t_max
    head = nfe > 0 and grid in grids.SPACINGS and _needs_head(method, schedule, start)
    return head + method.steps_for(nfe - head)


def _read_grid(schedule: Schedule, grid: Array) -> tuple[Array, bool]:
    """The times at which the network may be called, and whether a step to σ = 0 follows."""
    times = xp.asarray(grid, dtype=float) if is_traced(grid) else np.asarray(grid, np.float64)
    if times.ndim != 1 or not 2 <= len(times) <= MAX_CALLS + 1:
        raise ValueError(f"A grid is a list of 2 to {MAX_CALLS + 1:,} times, not {times.shape}.")
    final = not is_traced(times) and bool(times[-1] == 0)
    times = times[:-1] if final else times
    grids.check_times(schedule, times)
    return times, final


def _check_falling(solver: str, times: Array) -> None:
    if is_traced(times):
        return
    if (np.diff(times) > 0).any():
        raise ValueError("A grid's times must fall, from the noisiest to the cleanest.")
    if not SOLVERS[solver].ratio_form and (np.diff(times) == 0).any():
        raise ValueError(
            f"This grid repeats a time, which only ddim and ddpm allow. Give {solver} another grid."
        )
