"""Continuous-time schedules in closed form."""

import math
from dataclasses import dataclass

from diffusion.numerics import Array, xp
from diffusion.schedules.base import Schedule, VariancePreserving


@dataclass(frozen=True)
class _LinearBeta:
    """α = exp(−½ ∫β), with β linear in t."""

    beta_min: float
    beta_max: float
    t_min: float
    t_max: float = 1.0

    def log_alpha(self, t: Array) -> Array:
        return -0.5 * self.beta_min * t - 0.25 * (self.beta_max - self.beta_min) * t**2

    def alpha(self, t: Array) -> Array:
        return xp.exp(self.log_alpha(t))

    def alpha_rate(self, t: Array) -> Array:
        return -0.5 * (self.beta_min + (self.beta_max - self.beta_min) * t) * self.alpha(t)

    def time_of(self, log_alpha: Array) -> Array:
        root = xp.sqrt(self.beta_min**2 - 4 * (self.beta_max - self.beta_min) * log_alpha)
        return -4 * log_alpha / (self.beta_min + root)


@dataclass(frozen=True)
class VPLinear(_LinearBeta, VariancePreserving):
    def sigma(self, t: Array) -> Array:
        return xp.sqrt(-xp.expm1(2 * self.log_alpha(t)))

    def inverse_log_snr(self, log_snr: Array) -> Array:
        return self.time_of(self.log_alpha_at(log_snr))


@dataclass(frozen=True)
class SubVP(_LinearBeta, Schedule):
    def sigma(self, t: Array) -> Array:
        return -xp.expm1(2 * self.log_alpha(t))

    def rates(self, t: Array) -> tuple[Array, Array]:
        rate = self.alpha_rate(t)
        return rate, -2 * self.alpha(t) * rate

    def inverse_log_snr(self, log_snr: Array) -> Array:
        return self.time_of(-xp.arcsinh(xp.exp(-log_snr) / 2))


@dataclass(frozen=True)
class VPCosine(VariancePreserving):
    offset: float
    t_min: float
    t_max: float

    @property
    def _speed(self) -> float:
        return math.pi / 2 / (1 + self.offset)

    def _angle(self, t: Array) -> Array:
        return self._speed * (t + self.offset)

    def alpha(self, t: Array) -> Array:
        return xp.cos(self._angle(t)) / xp.cos(self._angle(0.0))

    def sigma(self, t: Array) -> Array:
        # cos²b − cos²a = sin(a − b) sin(a + b) does not cancel near t = 0.
        start = self._angle(0.0)
        return xp.sqrt(xp.sin(self._speed * t) * xp.sin(self._angle(t) + start)) / xp.cos(start)

    def alpha_rate(self, t: Array) -> Array:
        return -self._speed * xp.sin(self._angle(t)) / xp.cos(self._angle(0.0))

    def inverse_log_snr(self, log_snr: Array) -> Array:
        start = self._angle(0.0)
        tangent = xp.sqrt(xp.sin(start) ** 2 + xp.exp(-2 * log_snr)) / xp.cos(start)
        return xp.arctan(tangent) / self._speed - self.offset


@dataclass(frozen=True)
class VE(Schedule):
    sigma_min: float
    sigma_max: float
    t_min: float
    t_max: float = 1.0

    @property
    def _growth(self) -> Array:
        return xp.log(self.sigma_max) - xp.log(self.sigma_min)

    def alpha(self, t: Array) -> Array:
        return xp.ones_like(t)

    def sigma(self, t: Array) -> Array:
        return self.sigma_min * xp.exp(self._growth * t)

    def rates(self, t: Array) -> tuple[Array, Array]:
        return xp.zeros_like(t), self._growth * self.sigma(t)

    def inverse_log_snr(self, log_snr: Array) -> Array:
        return -(log_snr + xp.log(self.sigma_min)) / self._growth


@dataclass(frozen=True)
class EDM(Schedule):
    t_min: float
    t_max: float

    def alpha(self, t: Array) -> Array:
        return xp.ones_like(t)

    def sigma(self, t: Array) -> Array:
        return t

    def rates(self, t: Array) -> tuple[Array, Array]:
        return xp.zeros_like(t), xp.ones_like(t)

    def inverse_log_snr(self, log_snr: Array) -> Array:
        return xp.exp(-log_snr)


@dataclass(frozen=True)
class Flow(Schedule):
    t_min: float
    t_max: float = 1.0
    grid = "quadratic"

    def alpha(self, t: Array) -> Array:
        return 1 - t

    def sigma(self, t: Array) -> Array:
        return t

    def rates(self, t: Array) -> tuple[Array, Array]:
        return -xp.ones_like(t), xp.ones_like(t)

    def inverse_log_snr(self, log_snr: Array) -> Array:
        return 1 / (1 + xp.exp(log_snr))


def vp_linear(beta_min: float = 0.1, beta_max: float = 20.0, t_min: float = 1e-3) -> Schedule:
    """The variance-preserving SDE of Song et al. (arXiv 2011.13456)."""
    return VPLinear(beta_min, beta_max, t_min).checked()


def vp_cosine(offset: float = 0.008, t_min: float = 1e-3, t_max: float = 0.9946) -> Schedule:
    """The cosine schedule of Nichol and Dhariwal (arXiv 2102.09672), cut short of α = 0."""
    return VPCosine(offset, t_min, t_max).checked()


def sub_vp(beta_min: float = 0.1, beta_max: float = 20.0, t_min: float = 1e-3) -> Schedule:
    """The α of `vp_linear`, with σ = 1 − α²."""
    return SubVP(beta_min, beta_max, t_min).checked()


def ve(sigma_min: float = 0.01, sigma_max: float = 50.0, t_min: float = 1e-5) -> Schedule:
    """The variance-exploding SDE: α = 1, and σ grows geometrically."""
    return VE(sigma_min, sigma_max, t_min).checked()


def edm(sigma_min: float = 0.002, sigma_max: float = 80.0) -> Schedule:
    """α = 1 and σ = t (Karras et al., arXiv 2206.00364)."""
    return EDM(sigma_min, sigma_max).checked()


def flow(t_min: float = 1e-3) -> Schedule:
    """Rectified flow: α = 1 − t and σ = t."""
    return Flow(t_min).checked()
