"""DPM-Solver-12 and -23 (arXiv 2206.00927, appendix C), with a step size for each sample."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from diffusion.checks import check_positive
from diffusion.denoisers import Predictor
from diffusion.grids import make_grid
from diffusion.numerics import Array, is_traced, per_sample, sample_axes
from diffusion.sampling import as_batch
from diffusion.schedules import Point
from diffusion.solvers import dpm_solver
from diffusion.solvers.base import Step, replay

# The lower order of each pair reuses the calls of the higher.
_PAIRS: dict[int, Any] = {
    2: (dpm_solver.first_order, dpm_solver.second_order),
    3: (partial(dpm_solver.second_order, r1=1 / 3), dpm_solver.third_order),
}
_FIRST_STEP, _SAFETY = 0.05, 0.9


class Solution(NamedTuple):
    x: Array
    nfe: Array  # per sample, rejected steps included


class _State(NamedTuple):
    x: Array
    previous: Array  # the last accepted estimate of lower order
    log_snr: Array
    h: Array
    nfe: Array


def sample_adaptive(
    denoiser: Predictor,
    z: Array,
    *,
    order: int = 3,
    rtol: float = 0.05,
    atol: float = 0.0078,
    t_min: float | None = None,
    t_max: float | None = None,
    max_nfe: int = 3000,
) -> Solution:
    """Solve the ODE to a tolerance. A sample that `max_nfe` calls do not finish is NaN."""
    if order not in _PAIRS:
        raise ValueError(f"order must be 2 (DPM-Solver-12) or 3 (DPM-Solver-23), not {order!r}.")
    check_positive(rtol=rtol, atol=atol, max_nfe=max_nfe)
    schedule = denoiser.schedule
    ends = schedule.at(make_grid("uniform", schedule, 1, t_min, t_max))
    if not is_traced(ends) and ends.alpha[0] == 0:
        raise ValueError("Adaptive steps cannot start at zero SNR. Set t_max a little lower.")
    x = as_batch(denoiser, z) * jnp.asarray(schedule.prior_scale(ends.time[0]), jnp.float32)
    return _solve(denoiser, x, ends.log_snr.astype(x.dtype), rtol, atol, max_nfe, order)


@partial(jax.jit, static_argnames="order")
def _solve(
    denoiser: Predictor, x: Array, ends: Array, rtol: Array, atol: Array, max_nfe: Array, order: int
) -> Solution:
    schedule, (lower, higher) = denoiser.schedule, _PAIRS[order]

    def running(state: _State) -> Array:
        return (state.log_snr < ends[1]) & (state.nfe + order <= max_nfe) & (state.h > 0)

    def point(log_snr: Array) -> Point:
        return schedule.at(per_sample(schedule.inverse_log_snr(log_snr).astype(x.dtype), x))

    def attempt(state: _State) -> _State:
        outputs = []

        def network(u: Array, at: Point) -> Array:
            outputs.append(denoiser.predict(u, jax.tree.map(jnp.ravel, at)).eps)
            return outputs[-1]

        target = jnp.minimum(state.log_snr + state.h, ends[1])
        step = Step(schedule, "eps", point(state.log_snr), point(target), state.x, 0.0)
        fine = higher(step, network).astype(x.dtype)
        rough = replay(lower, step, outputs)[0].astype(x.dtype)
        allowed = jnp.maximum(atol, rtol * jnp.maximum(jnp.abs(rough), jnp.abs(state.previous)))
        error = jnp.sqrt(jnp.mean(((fine - rough) / allowed) ** 2, sample_axes(x)))
        accept = running(state) & (error <= 1)
        return _State(
            jnp.where(per_sample(accept, x), fine, state.x),
            jnp.where(per_sample(accept, x), rough, state.previous),
            jnp.where(accept, target, state.log_snr),
            _SAFETY * (target - state.log_snr) * error ** (-1 / order),
            state.nfe + order * running(state),
        )

    zeros = jnp.zeros(len(x), x.dtype)
    first = _State(x, x, zeros + ends[0], zeros + _FIRST_STEP, zeros.astype(int))
    last = jax.lax.while_loop(lambda state: running(state).any(), attempt, first)
    return Solution(jnp.where(per_sample(last.log_snr >= ends[1], x), last.x, jnp.nan), last.nfe)
