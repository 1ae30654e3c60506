"""The denoising loss, for every prediction type, schedule and weighting."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from diffusion.checks import check_name
from diffusion.denoisers import NOISE_PREDICTIONS, PREDICTIONS, Prediction, coefficients
from diffusion.models.network import Network, Params
from diffusion.numerics import Array, per_sample, sample_axes
from diffusion.schedules import Discrete, Point, Schedule

_LOG_SIGMA_MEAN, _LOG_SIGMA_STD = -1.2, 1.2  # EDM's training distribution


class Examples(NamedTuple):
    """A batch with all of its randomness drawn."""

    x0: Array
    labels: Array | None
    eps: Array
    at: Point


@dataclass(frozen=True)
class Objective:
    network: Network
    schedule: Schedule
    predicts: str = "eps"
    weighting: str = "uniform"
    times: str = "uniform"
    min_snr_gamma: float = 5.0
    sigma_data: float = 0.5
    label_dropout: float = 0.1
    flip: bool = False

    def __post_init__(self) -> None:
        check_name("prediction type", self.predicts, PREDICTIONS)
        check_name("weighting", self.weighting, ("uniform", "min_snr", "edm"))
        check_name("distribution of times", self.times, ("uniform", "log_normal"))
        if self.predicts in NOISE_PREDICTIONS and self.schedule.alpha(self.schedule.t_max) == 0:
            raise ValueError(
                f"A network that predicts {self.predicts} learns nothing about x0 at zero SNR, "
                "where this schedule ends. Predict v, x0 or flow."
            )
        if self.network.architecture.dtype == "float16":
            raise ValueError("Training's gradients would underflow in float16. Use bfloat16.")
        if self.flip and len(self.network.architecture.sample_shape) != 3:
            raise ValueError("Only images can be flipped: set data.flip to false.")

    def draw(self, key: Array, x0: Array, labels: Array) -> Examples:
        flips, drops, noise, times = jax.random.split(key, 4)
        count, classes = len(x0), self.network.architecture.num_classes
        if self.flip:
            flipped = per_sample(jax.random.bernoulli(flips, shape=(count,)), x0)
            x0 = jnp.where(flipped, x0[:, :, ::-1], x0)
        labels = jnp.where(
            jax.random.bernoulli(drops, self.label_dropout, (count,)), classes, labels
        )
        eps = jax.random.normal(noise, x0.shape, x0.dtype)
        return Examples(x0, labels if classes else None, eps, self._draw_times(times, count))

    def _draw_times(self, key: Array, count: int) -> Point:
        schedule = self.schedule
        if self.times == "log_normal":
            log_snr = -_LOG_SIGMA_MEAN - _LOG_SIGMA_STD * jax.random.normal(key, (count,))
            ends = schedule.log_snr(schedule.t_max), schedule.log_snr(schedule.t_min)
            return schedule.at(schedule.inverse_log_snr(jnp.clip(log_snr, *ends)))
        if isinstance(schedule, Discrete):
            table = schedule.at(schedule.time_of_label(range(schedule.num_labels)))
            labels = jax.random.randint(key, (count,), 0, schedule.num_labels)
            return jax.tree.map(jnp.asarray, table).take(labels)
        return schedule.at(jax.random.uniform(key, (count,), float, schedule.t_min, schedule.t_max))

    def weight(self, at: Point) -> Array:
        """The factor on the squared error of the network's own output."""
        if self.weighting == "uniform":
            return jnp.ones_like(at.time)
        # Both weightings are defined on x0, whose error is σ/determinant times the output's.
        a, b = PREDICTIONS[self.predicts](at.alpha, at.sigma)
        determinant = at.alpha * b - at.sigma * a
        if self.weighting == "min_snr":  # min(SNR, γ), arXiv 2303.09556
            return jnp.minimum(at.alpha**2, self.min_snr_gamma * at.sigma**2) / determinant**2
        return (at.alpha**2 + (at.sigma / self.sigma_data) ** 2) / determinant**2  # SNR + 1/σ_data²

    def loss(self, params: Params, examples: Examples, dropout_key: Array | None = None) -> Array:
        x0, labels, eps, at = examples
        alpha, sigma = coefficients(at, x0)
        x = alpha * x0 + sigma * eps
        output = self.network(params, x, at.network_time, labels, dropout_key=dropout_key)
        error = output - Prediction(x0, eps).as_output(self.predicts, at)
        return jnp.mean(self.weight(at) * jnp.mean(error**2, sample_axes(x0)))
