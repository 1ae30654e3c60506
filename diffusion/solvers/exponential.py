"""The exact solution that DPM-Solver, UniPC, iPNDM and DEIS all approximate.

With τ = (λ − λ_s)/h and the network's output expanded as m(τ) = Σ m⁽ⁿ⁾ τⁿ/n!,

    x_t = decay · x_s + Σ w_n m⁽ⁿ⁾

    reading ε    decay = α_t/α_s    w_n = −σ_t h φ_(n+1)(h)      (arXiv 2206.00927)
    reading x0   decay = σ_t/σ_s    w_n = α_t h φ_(n+1)(−h)      (arXiv 2211.01095)
"""

import math
from collections.abc import Sequence

from diffusion.numerics import Array, integrate_interpolant, phi
from diffusion.solvers.base import Step


def taylor_weight(step: Step, n: int) -> Array:
    """w_n."""
    if step.reads == "eps":
        return -step.t.sigma * step.h * phi(n + 1, step.h)
    return step.t.alpha * step.h * phi(n + 1, -step.h)


def advance(step: Step, m: Array) -> Array:
    """x_t, if the network's output stayed at `m` for the whole step."""
    s, t = step.s, step.t
    decay = t.alpha / s.alpha if step.reads == "eps" else t.sigma / s.sigma
    return decay * step.x + taylor_weight(step, 0) * m


def advance_through(step: Step, nodes: Sequence[Array], outputs: Sequence[Array]) -> Array:
    """x_t, if the network's output were the polynomial in τ through (nodes, outputs)."""
    moments = [math.factorial(n) * taylor_weight(step, n) for n in range(len(nodes))]
    return advance(step, 0.0) + integrate_interpolant(nodes, outputs, moments)


def differences(step: Step) -> tuple[Array, Array]:
    """The first derivative at s and the second divided difference of two or three outputs."""
    m, tau = step.m, step.nodes
    newer = (m[1] - m[0]) / tau[1]
    if len(m) == 2:
        return newer, 0.0
    older = (m[2] - m[1]) / (tau[2] - tau[1])
    second = (older - newer) / tau[2]
    return newer - tau[1] * second, second
