"""DDIM and DDPM, in ratios of α and σ so that they hold at both ends of the range."""

from diffusion.checks import check_name
from diffusion.numerics import Array, safe_sqrt, xp
from diffusion.solvers.base import Step


def _renewed(step: Step) -> Array:
    """1 − e^(−2h): the share of σ_t² that the posterior draws afresh."""
    return 1 - (step.s.alpha * step.t.sigma / (step.s.sigma * step.t.alpha)) ** 2


def _mean(step: Step, share: Array) -> Array:
    """α_t x̂0 + sqrt(σ_t² − c²) ε, where c² = share · σ_t²."""
    s, t, x0 = step.s, step.t, step.m[0]
    eps = (step.x - s.alpha * x0) / s.sigma
    return t.alpha * x0 + t.sigma * safe_sqrt(1 - share) * eps


def ddim(step: Step, *, eta: Array = 0.0) -> Array:
    """x_t = α_t x̂0 + sqrt(σ_t² − c²) ε + c z, with c = η σ_t sqrt(1 − e^(−2h)), at most σ_t.

    Song et al., arXiv 2010.02502, equations 12 and 16. Order 1, one call per step.
    """
    c = xp.minimum(eta * safe_sqrt(_renewed(step)), 1.0)  # in units of σ_t
    return _mean(step, c**2) + step.t.sigma * c * step.z


def ddpm(step: Step, *, variance: str = "small") -> Array:
    """The mean of DDIM with η = 1, plus noise of the posterior's or the forward step's variance.

    Ho et al., arXiv 2006.11239, algorithm 2. Order 1, one call per step.
    """
    check_name("variance", variance, ("small", "large"))
    sigma = step.t.sigma if variance == "small" else step.s.sigma
    return _mean(step, _renewed(step)) + sigma * safe_sqrt(_renewed(step)) * step.z
