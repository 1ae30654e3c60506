"""Schedules given by a table of betas, as in DDPM."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from diffusion.checks import check_count
from diffusion.numerics import Array, xp
from diffusion.schedules.base import LOWEST_STABLE_LOG_SNR, VariancePreserving


@dataclass(frozen=True)
class Discrete(VariancePreserving):
    """Label k of N sits at t = (k + 1)/N, and log α is linear in between.

    With zero terminal SNR, α itself is linear on the last interval.
    """

    betas: tuple[float, ...] = field(repr=False)
    t_min: float
    t_max: float = 1.0

    @property
    def num_labels(self) -> int:
        return len(self.betas)

    @property
    def zero_terminal_snr(self) -> bool:
        return self.betas[-1] == 1

    @cached_property
    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        """Times and −log α, from t = 0. A terminal β of 1 is left to `_fade`."""
        betas = np.array([0.0, *self.betas])
        times = np.arange(len(betas)) / self.num_labels
        return times, -0.5 * np.cumsum(np.log1p(-np.where(betas == 1, 0, betas)))

    def _fading(self, t: Array) -> Array:
        return self.zero_terminal_snr & (t > self._knots[0][-2])

    def _fade(self, t: Array) -> Array:
        return xp.where(self._fading(t), (1 - t) * self.num_labels, 1.0)

    def alpha(self, t: Array) -> Array:
        return xp.exp(-xp.interp(t, *self._knots)) * self._fade(t)

    def sigma(self, t: Array) -> Array:
        decay = -2 * xp.interp(t, *self._knots)
        return xp.sqrt(-xp.expm1(decay) + xp.exp(decay) * (1 - self._fade(t) ** 2))

    def alpha_rate(self, t: Array) -> Array:
        times, decay = self._knots
        interval = xp.clip(xp.searchsorted(times, t) - 1, 0, self.num_labels - 1)
        rate = xp.take(np.diff(decay), interval) * self.alpha(t)
        return -self.num_labels * xp.where(self._fading(t), np.exp(-decay[-1]), rate)

    def inverse_log_snr(self, log_snr: Array) -> Array:
        times, decay = self._knots
        target = -self.log_alpha_at(log_snr)
        fading = self.zero_terminal_snr & (target >= decay[-1])
        faded = 1 - xp.exp(decay[-1] - target) / self.num_labels
        return xp.where(fading, faded, xp.interp(target, decay, times))

    def network_time(self, t: Array) -> Array:
        return t * self.num_labels - 1

    def time_of_label(self, label: Array) -> Array:
        return (xp.asarray(label) + 1) / self.num_labels

    @property
    def t_start(self) -> float:
        if self.zero_terminal_snr:  # such a network is trained to start from pure noise
            return self.t_max
        return float(self.inverse_log_snr(LOWEST_STABLE_LOG_SNR))

    @property
    def t_floor(self) -> float:
        return self.t_min


def discrete(betas: Array) -> Discrete:
    """The schedule with α_k² = Π_(j≤k) (1 − β_j). The network sees the labels 0..N−1."""
    betas = np.asarray(betas, np.float64)
    if betas.ndim != 1 or len(betas) < 2:
        raise ValueError(f"betas must be a list of two or more numbers, not shape {betas.shape}.")
    valid = (betas > 0) & (betas < 1)
    valid[-1] |= betas[-1] == 1
    if not valid.all():
        k = np.argmin(valid)
        raise ValueError(
            f"The signal-to-noise ratio does not fall at label {k}, where β = {betas[k]:g}. "
            "Each β must lie strictly between 0 and 1; only the last may be 1."
        )
    return Discrete(tuple(betas.tolist()), t_min=1 / len(betas))


def linear_betas(steps: int = 1000, start: float = 1e-4, end: float = 0.02) -> np.ndarray:
    """DDPM's betas (arXiv 2006.11239)."""
    check_count("steps", steps, least=2)
    return np.linspace(start, end, steps)


def scaled_linear_betas(steps: int = 1000, start: float = 85e-5, end: float = 0.012) -> np.ndarray:
    """Latent diffusion's betas, linear in √β."""
    return linear_betas(steps, np.sqrt(start), np.sqrt(end)) ** 2


def cosine_betas(steps: int = 1000, offset: float = 0.008, most: float = 0.999) -> np.ndarray:
    """Improved DDPM's betas (arXiv 2102.09672)."""
    check_count("steps", steps, least=2)
    signal = np.cos(np.pi / 2 * (np.linspace(0, 1, steps + 1) + offset) / (1 + offset)) ** 2
    return np.minimum(1 - signal[1:] / signal[:-1], most)


def zero_terminal_snr(betas: Array) -> np.ndarray:
    """Shift and scale α so that it keeps its first value and ends at 0 (arXiv 2305.08891)."""
    alpha = np.sqrt(np.cumprod(1 - np.asarray(betas, np.float64)))
    signal = ((alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])) ** 2
    return 1 - signal / np.concatenate([[1.0], signal[:-1]])
