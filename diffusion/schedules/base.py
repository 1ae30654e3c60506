"""What every schedule offers, derived from its α, σ and their rates."""

import abc
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from diffusion.numerics import Array, is_traced, xp

# Below this λ a network's error is amplified enough to destabilise high-order solvers.
LOWEST_STABLE_LOG_SNR = -5.1


class Point(NamedTuple):
    """A schedule evaluated at some times."""

    time: Array
    alpha: Array
    sigma: Array
    network_time: Array

    @property
    def log_snr(self) -> Array:
        return xp.log(self.alpha) - xp.log(self.sigma)

    def take(self, index: Any) -> Point:
        return Point(*(field[index] for field in self))


class Schedule(abc.ABC):
    """The forward process x_t = α_t x0 + σ_t ε. Methods are elementwise and pure.

    A schedule is hashable and has no leaves, so it can be passed through `jit`.
    """

    t_min: float  # where sampling stops by default
    t_max: float  # the noisiest time
    grid = "karras"  # for solvers that have no preference of their own

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @abc.abstractmethod
    def alpha(self, t: Array) -> Array: ...

    @abc.abstractmethod
    def sigma(self, t: Array) -> Array: ...

    @abc.abstractmethod
    def rates(self, t: Array) -> tuple[Array, Array]:
        """dα/dt and dσ/dt."""

    @abc.abstractmethod
    def inverse_log_snr(self, log_snr: Array) -> Array:
        """The time t(λ)."""

    def log_snr(self, t: Array) -> Array:
        """λ = log(α/σ), as in DPM-Solver: half the logarithm of the power ratio."""
        return self.at(t).log_snr

    def f(self, t: Array) -> Array:
        """The drift of dx = f x dt + g dw."""
        return xp.divide(self.rates(t)[0], self.alpha(t))

    def g(self, t: Array) -> Array:
        """The diffusion of dx = f x dt + g dw."""
        sigma = self.sigma(t)
        return xp.sqrt(2 * sigma * (self.rates(t)[1] - self.f(t) * sigma))

    def network_time(self, t: Array) -> Array:
        """The time in the units that the network was trained on."""
        return t

    def prior_scale(self, t: Array) -> Array:
        """The standard deviation of the noise that sampling starts from at time t."""
        return self.sigma(t)

    def at(self, t: Array) -> Point:
        return Point(t, self.alpha(t), self.sigma(t), self.network_time(t))

    @property
    def t_start(self) -> float:
        """Where sampling starts by default."""
        return self.t_max

    @property
    def t_floor(self) -> float:
        """The lowest time at which the network is defined."""
        return 0.0

    def checked(self) -> Self:
        """Return the schedule if its signal-to-noise ratio strictly falls."""
        if is_traced((self.t_min, self.t_max)):
            return self
        if not 0 <= self.t_min < self.t_max < np.inf:
            raise ValueError(
                f"A schedule needs 0 ≤ t_min < t_max, not {self.t_min} and {self.t_max}."
            )
        times = np.linspace(self.t_min, self.t_max, 1000)
        with np.errstate(invalid="ignore"):
            log_snr = self.log_snr(times)
            if is_traced(log_snr):
                return self
            falls = (np.diff(log_snr) < 0) & np.isfinite(log_snr[:-1])
        if not falls.all():
            raise ValueError(
                "A schedule's signal-to-noise ratio α/σ must be finite and fall strictly with t, "
                f"but it does not at t = {times[np.argmin(falls)]:.4g}. Check its parameters."
            )
        return self


class VariancePreserving(Schedule):
    """α² + σ² = 1."""

    grid = "quadratic"

    def prior_scale(self, t: Array) -> Array:
        return xp.ones_like(t)

    @abc.abstractmethod
    def alpha_rate(self, t: Array) -> Array: ...

    def rates(self, t: Array) -> tuple[Array, Array]:
        rate = self.alpha_rate(t)
        return rate, -rate * self.alpha(t) / self.sigma(t)

    @staticmethod
    def log_alpha_at(log_snr: Array) -> Array:
        return -0.5 * xp.logaddexp(0.0, -2 * log_snr)
