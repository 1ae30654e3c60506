"""Time grids: the `steps + 1` falling times that a solver visits."""

from collections.abc import Callable

import numpy as np

from diffusion.checks import check_name
from diffusion.numerics import Array, is_traced, xp
from diffusion.schedules import LOWEST_STABLE_LOG_SNR, Discrete, Schedule

KARRAS_RHO = 7

# Each maps fractions of the way, 0 to 1, to times between `start` and `end`.
Spacing = Callable[[Schedule, Array, Array, Array], Array]


def uniform(schedule: Schedule, start: Array, end: Array, way: Array) -> Array:
    return start + way * (end - start)


def quadratic(schedule: Schedule, start: Array, end: Array, way: Array) -> Array:
    return uniform(schedule, start**0.5, end**0.5, way) ** 2


def log_snr(schedule: Schedule, start: Array, end: Array, way: Array) -> Array:
    return schedule.inverse_log_snr(uniform(schedule, *_log_snr_range(schedule, start, end), way))


def karras(schedule: Schedule, start: Array, end: Array, way: Array) -> Array:
    """Uniform in (σ/α)^(1/7), from EDM (arXiv 2206.00364)."""
    high, low = (xp.exp(-bound / KARRAS_RHO) for bound in _log_snr_range(schedule, start, end))
    return schedule.inverse_log_snr(-KARRAS_RHO * xp.log(uniform(schedule, high, low, way)))


def _log_snr_range(schedule: Schedule, start: Array, end: Array) -> tuple[Array, Array]:
    first = schedule.log_snr(start)
    return xp.where(xp.isneginf(first), LOWEST_STABLE_LOG_SNR, first), schedule.log_snr(end)


def ddim_uniform(num_labels: int, count: int) -> np.ndarray:
    return np.arange(count) * num_labels // count


def ddim_quadratic(num_labels: int, count: int) -> np.ndarray:
    return (np.linspace(0, np.sqrt(0.8 * num_labels), count) ** 2).astype(int)


SPACINGS: dict[str, Spacing] = {
    "uniform": uniform,
    "quadratic": quadratic,
    "log_snr": log_snr,
    "karras": karras,
}
# The DDIM paper's subsequences of labels (arXiv 2010.02502). A last step to σ = 0 follows them.
LABEL_GRIDS = {"ddim_uniform": ddim_uniform, "ddim_quadratic": ddim_quadratic}
GRIDS = (*SPACINGS, *LABEL_GRIDS)


def make_grid(
    name: str,
    schedule: Schedule,
    steps: int,
    t_min: Array | None = None,
    t_max: Array | None = None,
) -> Array:
    """The named grid, from `t_max` down to `t_min`; both default to the schedule's."""
    check_name("grid", name, GRIDS)
    if name in LABEL_GRIDS:
        if t_min is not None or t_max is not None:
            raise ValueError(f"The {name} grid fixes its own range: leave out t_min and t_max.")
        return _label_grid(name, schedule, steps + 1)
    start = xp.asarray(schedule.t_start if t_max is None else t_max, dtype=float)
    end = xp.asarray(schedule.t_min if t_min is None else t_min, dtype=float)
    check_times(schedule, xp.stack([start, end]))
    if not is_traced((start, end)) and not start > end:
        raise ValueError(f"t_min ({end:g}) must be below the starting time ({start:g}).")
    inner = SPACINGS[name](schedule, start, end, np.linspace(0, 1, steps + 1)[1:-1])
    return xp.concatenate([start[None], inner, end[None]])[: steps + 1]


def _label_grid(name: str, schedule: Schedule, count: int) -> Array:
    if not isinstance(schedule, Discrete):
        raise ValueError(f"The {name} grid needs a discrete schedule. Try {name[5:]!r}.")
    if not 2 <= count <= schedule.num_labels:
        raise ValueError(
            f"The {name} grid holds 2 to {schedule.num_labels} labels, and this budget needs "
            f"{count}. Change nfe, or use {name[5:]!r}."
        )
    return schedule.time_of_label(LABEL_GRIDS[name](schedule.num_labels, count)[::-1])


def check_times(schedule: Schedule, times: Array) -> None:
    """Refuse times at which the network cannot be called; JAX would clamp them silently."""
    if is_traced((times, schedule.t_floor, schedule.t_max)):
        return
    times = np.asarray(times)
    slack = 1 + 1e-6  # a bound that went through float32 is still that bound
    inside = (times > 0) & (times * slack >= schedule.t_floor) & (times <= schedule.t_max * slack)
    if not inside.all():
        lowest = f"{schedule.t_floor:g}" if schedule.t_floor else "above 0"
        labels = " schedule.time_of_label turns labels into times."
        raise ValueError(
            f"The time {times[~inside][0]:g} is outside the schedule, which runs from {lowest} to "
            f"{schedule.t_max:g}." + labels * isinstance(schedule, Discrete)
        )
