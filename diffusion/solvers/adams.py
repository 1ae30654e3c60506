"""Adams-Bashforth methods on ε, with one call per step."""

from diffusion.numerics import Array, gauss_legendre, integrate_interpolant, xp
from diffusion.solvers.base import Step
from diffusion.solvers.exponential import advance

_ADAMS_BASHFORTH = ((1,), (3, -1), (23, -16, 5), (55, -59, 37, -9))


def ipndm(step: Step) -> Array:
    """DDIM on a blend of up to four ε with the weights for equal steps.

    Zhang and Chen, arXiv 2204.13902. Order 2 on grids that are not uniform in σ/α.
    """
    weights = _ADAMS_BASHFORTH[len(step.m) - 1]
    return advance(step, sum(w * m for w, m in zip(weights, step.m, strict=True)) / sum(weights))


def deis(step: Step) -> Array:
    """x_t = (α_t/α_s) x_s − α_t ∫ e^(−λ) P(t(λ)) dλ, with P the polynomial in t through three ε.

    tAB-DEIS of Zhang and Chen, arXiv 2204.13902. Order 3.
    """
    s, t = step.s, step.t
    way, weights = gauss_legendre(32)
    log_snr = s.log_snr + way * step.h
    kernel = -t.alpha * xp.exp(-log_snr) * step.h * weights
    elapsed = step.schedule.inverse_log_snr(log_snr) - s.time
    moments = [(kernel * elapsed**n).sum(axis=-1, keepdims=True) for n in range(len(step.m))]
    nodes = [point.time - s.time for point in step.past]
    return advance(step, 0.0) + integrate_interpolant(nodes, step.m, moments)
