"""Wrappers that constrain the predicted x0. Each derives ε again from the result."""

import abc
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.denoisers import Prediction, Predictor, Wrapper
from diffusion.numerics import Array, is_traced, sample_axes
from diffusion.schedules import Point


class _Constraint(Wrapper):
    @abc.abstractmethod
    def constrain(self, x0: Array) -> Array: ...

    def predict(self, x: Array, at: Point, condition: Any = None) -> Prediction:
        x0 = self.constrain(self.inner.predict(x, at, condition).x0)
        return Prediction.of("x0", x0.astype(x.dtype), x, at)


class _Limit(_Constraint):
    def unclipped(self) -> Predictor:
        return self.inner.unclipped()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Clipped(_Limit):
    low: Array
    high: Array
    settings = ("low", "high")

    def constrain(self, x0: Array) -> Array:
        return jnp.clip(x0, self.low, self.high)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Thresholded(_Limit):
    quantile: Array
    settings = ("quantile",)

    def constrain(self, x0: Array) -> Array:
        bound = jnp.quantile(jnp.abs(x0), self.quantile, axis=sample_axes(x0), keepdims=True)
        return jnp.clip(x0 / jnp.maximum(bound, 1), -1, 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Inpainted(_Constraint):
    image: Array
    mask: Array
    per_sample = ("image", "mask")

    def for_samples(self, indices: Array, ndim: int) -> Predictor:
        image, mask = (jnp.array(a, ndmin=ndim + 1) for a in (self.image, self.mask))
        return Wrapper.for_samples(replace(self, image=image, mask=mask), indices, ndim)

    def constrain(self, x0: Array) -> Array:
        for name, shape in ("image", self.image.shape), ("mask", self.mask.shape):
            sizes = zip(shape[::-1], x0.shape[::-1], strict=False)
            if len(shape) > x0.ndim or any(size not in (1, wanted) for size, wanted in sizes):
                raise ValueError(f"The {name}'s shape {shape} does not broadcast to {x0.shape}.")
        return self.mask * x0 + (1 - self.mask) * self.image


def clip(denoiser: Predictor, low: Array = -1.0, high: Array = 1.0) -> Predictor:
    """Clip the predicted x0 to the range of the data."""
    if not is_traced((low, high)) and not np.all(np.less(low, high)):
        raise ValueError(f"clip needs low < high, not {low} and {high}.")
    return _Clipped(denoiser, low, high)


def threshold(denoiser: Predictor, quantile: Array = 0.995) -> Predictor:
    """Dynamic thresholding (Imagen, arXiv 2205.11487).

    Where the quantile of a sample's |x0| exceeds 1, clip x0 to it and divide by it.
    """
    if not is_traced(quantile) and not 0 < quantile <= 1:
        raise ValueError(f"quantile must be a fraction in (0, 1], such as 0.995, not {quantile}.")
    return _Thresholded(denoiser, quantile)


def inpaint(denoiser: Predictor, image: Array, mask: Array) -> Predictor:
    """Paint where `mask` is 1, and hold the predicted x0 at `image` where it is 0."""
    if not is_traced(mask) and not 0 <= np.min(mask) <= np.max(mask) <= 1:
        raise ValueError("The mask must lie in [0, 1]: 1 where to paint, 0 where to keep.")
    return _Inpainted(denoiser, jnp.asarray(image), jnp.asarray(mask, float))
