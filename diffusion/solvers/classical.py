"""General-purpose integrators, stepping in the schedule's own time t."""

from diffusion.numerics import Array, xp
from diffusion.schedules import Point
from diffusion.solvers.base import Step
from diffusion.solvers.dpm_solver import Network


def _velocity(step: Step, network: Network, x: Array, at: Point) -> Array:
    """The probability-flow ODE, dx/dt = f x + g²/(2σ) ε, which equals α' x̂0 + σ' ε."""
    x0 = network(x, at)
    alpha_rate, sigma_rate = step.schedule.rates(at.time)
    return alpha_rate * x0 + sigma_rate * (x - at.alpha * x0) / at.sigma


def euler(step: Step, network: Network) -> Array:
    """x_t = x_s + (t − s) dx/dt. Order 1, one call per step."""
    return step.x + (step.t.time - step.s.time) * _velocity(step, network, step.x, step.s)


def heun(step: Step, network: Network) -> Array:
    """Euler with the mean of the slopes at both ends (arXiv 2206.00364). Order 2, two calls."""
    dt = step.t.time - step.s.time
    start = _velocity(step, network, step.x, step.s)
    end = _velocity(step, network, step.x + dt * start, step.t)
    return step.x + dt * (start + end) / 2


def euler_maruyama(step: Step) -> Array:
    """The reverse SDE: x_t = x_s + (f x_s + g² ε/σ_s)(t − s) + g sqrt(s − t) z.

    Song et al., arXiv 2011.13456. Weak order 1, one call per step.
    """
    s, dt = step.s, step.t.time - step.s.time
    f, g = step.schedule.f(s.time), step.schedule.g(s.time)
    return step.x + (f * step.x + g**2 / s.sigma * step.m[0]) * dt + g * xp.sqrt(-dt) * step.z
