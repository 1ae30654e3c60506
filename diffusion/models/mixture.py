"""A Gaussian mixture, whose score and density are exact at every noise level."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.denoisers import Denoiser, Prediction, coefficients
from diffusion.numerics import Array
from diffusion.schedules import Discrete, Point, Schedule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GaussianMixture:
    """Components N(means[k], stds[k]² I) with probabilities `weights`. Component k is class k."""

    means: Array  # (components, *sample_shape)
    stds: Array  # (components,)
    weights: Array  # (components,)

    @classmethod
    def ring(cls, components: int = 8, radius: float = 0.7, std: float = 0.07) -> GaussianMixture:
        """Equal components on a circle in the plane."""
        angles = 2 * np.pi * np.arange(components) / components
        means = radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return cls(means, np.full(components, std), np.full(components, 1 / components))

    def draw(self, key: Array, count: int) -> tuple[Array, Array]:
        """Samples, and the component of each."""
        which, noise = jax.random.split(key)
        k = jax.random.categorical(which, jnp.log(self.weights), shape=(count,))
        means, stds = jnp.asarray(self.means)[k], jnp.asarray(self.stds)[k]
        return means + (stds * jax.random.normal(noise, means.shape).T).T, k

    def _components(self, x: Array, alpha: Array, sigma: Array) -> tuple[Array, Array, Array]:
        """For each sample and component: log p(x, k), x − α μ_k, and its variance."""
        alpha, sigma = jnp.reshape(alpha, (-1, 1, 1)), jnp.reshape(sigma, (-1, 1, 1))
        offset = x.reshape(len(x), 1, -1) - alpha * self.means.reshape(len(self.means), -1)
        variance = (alpha * self.stds[:, None]) ** 2 + sigma**2
        log_density = -0.5 * (offset**2 / variance + jnp.log(2 * math.pi * variance)).sum(-1)
        return jnp.log(self.weights) + log_density, offset, variance

    def log_joint(self, x: Array, alpha: Array = 1.0, sigma: Array = 0.0) -> Array:
        """log p(x, k) for x = α x0 + σ ε: the logits of the exact classifier."""
        return self._components(x, alpha, sigma)[0]

    def log_density(self, x: Array, alpha: Array = 1.0, sigma: Array = 0.0) -> Array:
        return jax.nn.logsumexp(self.log_joint(x, alpha, sigma), axis=1)

    def posterior(self, x: Array, at: Point, labels: Array | None = None) -> Prediction:
        """E[x0 | x] and E[ε | x]."""
        log_joint, offset, variance = self._components(x, at.alpha, at.sigma)
        count = len(self.means)
        if labels is not None:
            allowed = (labels[:, None] == jnp.arange(count)) | (labels[:, None] == count)
            log_joint = jnp.where(allowed, log_joint, -jnp.inf)
        share = jax.nn.softmax(log_joint)[..., None]

        def mean(values: Array) -> Array:
            return (share * values).sum(1).reshape(x.shape)

        alpha, sigma = coefficients(at, x)
        pull = offset / variance
        x0 = mean(self.means.reshape(count, -1)) + alpha * mean(self.stds[:, None] ** 2 * pull)
        return Prediction(x0, sigma * mean(pull))

    def denoiser(self, schedule: Schedule, predicts: str = "x0") -> Denoiser:
        """The perfectly trained, class-conditional model of this mixture."""
        apply_fn = _ExactNetwork(schedule, predicts)
        return Denoiser(apply_fn, self, schedule, predicts, self.means.shape[1:], len(self.means))


@dataclasses.dataclass(frozen=True)
class _ExactNetwork:
    schedule: Schedule
    predicts: str

    def __call__(
        self, mixture: GaussianMixture, x: Array, t: Array, labels: Array | None = None
    ) -> Array:
        if isinstance(self.schedule, Discrete):
            t = self.schedule.time_of_label(t)
        at = self.schedule.at(t)
        return mixture.posterior(x, at, labels).as_output(self.predicts, at)
