"""DPM-Solver (Lu et al., arXiv 2206.00927) and DPM-Solver++ (arXiv 2211.01095).

One set of formulas serves both: the first reads the network as ε, the second as x0.
"""

from collections.abc import Callable

from diffusion.numerics import Array, phi, safe_sqrt, xp
from diffusion.schedules import Point
from diffusion.solvers.base import Step
from diffusion.solvers.exponential import advance, differences, taylor_weight

Network = Callable[[Array, Point], Array]


def first_order(step: Step, network: Network) -> Array:
    """x_t = decay · x_s + w_0 m_s, which is DDIM with η = 0. One call per step."""
    return advance(step, network(step.x, step.s))


def second_order(step: Step, network: Network, r1: float = 1 / 2) -> Array:
    """x_t = decay · x_s + w_0 (m + D1/2), with D1 from a stage at r1·h. Two calls per step."""
    first = step.part(r1)
    m = network(step.x, step.s)
    d1 = network(advance(first, m), first.t) - m
    return advance(step, m + d1 / (2 * r1))


def third_order(step: Step, network: Network) -> Array:
    """Estimates the first derivative from stages at h/3 and 2h/3. Three calls per step."""
    r1, r2 = 1 / 3, 2 / 3
    first, second = step.part(r1), step.part(r2)
    m = network(step.x, step.s)
    d1 = network(advance(first, m), first.t) - m
    d2 = network(advance(second, m) + taylor_weight(second, 1) * d1 * r2 / r1, second.t) - m
    return advance(step, m) + taylor_weight(step, 1) * d2 / r2


def multistep(step: Step) -> Array:
    """2M: x_t = decay · x_s + w_0 (m + D1/2).  3M: x_t = decay · x_s + w_0 m + w_1 D1 + w_2 D2.

    One call per step. As released, 3M's D2 is half the second derivative, so both have order 2.
    """
    m = step.m[0]
    if len(step.m) == 1:
        return advance(step, m)
    d1, d2 = differences(step)
    if len(step.m) == 2:
        return advance(step, m + d1 / 2)
    return advance(step, m) + taylor_weight(step, 1) * d1 + taylor_weight(step, 2) * d2


def _sde_step(step: Step, eta: Array, derivatives: list[Array]) -> Array:
    """x_t = (σ_t/σ_s) e^(−ηh) x_s + α_t Σ H φ_(n+1)(−H) x̂0⁽ⁿ⁾ + noise, with H = (1 + η) h."""
    s, t, h = step.s, step.t, step.h
    big_h = (1 + eta) * h
    drift = sum(big_h * phi(n + 1, -big_h) * d for n, d in enumerate(derivatives))
    noise = safe_sqrt(-xp.expm1(-2 * eta * h)) * step.z
    return t.sigma / s.sigma * xp.exp(-eta * h) * step.x + t.alpha * drift + t.sigma * noise


def sde_2m(step: Step, *, eta: Array = 1.0) -> Array:
    """SDE-DPM-Solver++(2M), the midpoint form. One call per step; η = 0 is the ODE solver."""
    slope = differences(step)[0] if len(step.m) > 1 else 0.0
    return _sde_step(step, eta, [step.m[0] + slope / 2])


def sde_3m(step: Step, *, eta: Array = 1.0) -> Array:
    """SDE-DPM-Solver++(3M), as k-diffusion defines it. One call per step."""
    return _sde_step(step, eta, [step.m[0], *(differences(step) if len(step.m) > 1 else ())])
