"""The forward process, dx = f x dt + g dw, and the Wiener process that drives it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.noise import batch_keys, normal_like
from diffusion.numerics import Array, is_traced, xp
from diffusion.schedules import Schedule


def wiener(key: Array, times: Array, shape: tuple[int, ...]) -> Array:
    """w(t) at the rising `times`, with w(0) = 0: an array of shape (len(times), *shape)."""
    times, like = _rising(times, np.inf), jnp.zeros(shape)
    keys = batch_keys(key, shape[0])

    def increment(i: Array, dt: Array) -> Array:
        return jnp.sqrt(dt) * normal_like(keys, i, like)

    return jax.vmap(increment)(jnp.arange(len(times)), xp.diff(times, prepend=0.0)).cumsum(0)


def forward_sde(
    schedule: Schedule, x0: Array, times: Array, *, key: Array, trajectory: bool = True
) -> Array:
    """Simulate the forward SDE by Euler-Maruyama, driven by `wiener(key, times, x0.shape)`.

    Returns the state at each of the rising `times`, or without `trajectory` at the last. The first
    state is drawn from the exact marginal.
    """
    times, x0 = _rising(times, schedule.t_max), jnp.asarray(x0, float)
    dt = xp.diff(times)
    middle = times[:-1] + dt / 2  # f or g may be infinite at the ends of the range
    decay = xp.concatenate([schedule.alpha(times[:1]), 1 + schedule.f(middle) * dt])
    spread = xp.concatenate([schedule.sigma(times[:1]), schedule.g(middle) * xp.sqrt(dt)])
    return _simulate(x0, batch_keys(key, len(x0)), decay, spread, trajectory)


@partial(jax.jit, static_argnames="trajectory")
def _simulate(x0: Array, keys: Array, decay: Array, spread: Array, trajectory: bool) -> Array:
    def step(x: Array, i: Array) -> tuple[Array, Array]:
        x = decay[i] * x + spread[i] * normal_like(keys, i, x)
        return x, x if trajectory else None

    last, states = jax.lax.scan(step, x0, jnp.arange(len(decay)))
    return states if trajectory else last


def _rising(times: Array, highest: float) -> Array:
    if is_traced(times):
        return times
    times = np.asarray(times, np.float64)
    if times.ndim != 1 or not (len(times) and times[0] >= 0 and (np.diff(times) > 0).all()):
        raise ValueError("times must be a list that rises strictly, from 0 or later.")
    if times[-1] > highest:
        raise ValueError(f"The time {times[-1]:g} is past the schedule's end at {highest:g}.")
    return times
