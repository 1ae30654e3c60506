"""Orthonormal coordinates in which a Plan's weights may vary from band to band."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.denoisers import Prediction, Wrapper
from diffusion.numerics import Array
from diffusion.schedules import Point


class Basis(NamedTuple):
    """One orthonormal matrix per axis of an image, and the band of each coefficient.

    The default is the samples' own coordinates, in a single band.
    """

    matrices: tuple[Array, ...] = ()
    bands: Array | None = None

    @property
    def num_bands(self) -> int:
        return 1 if self.bands is None else int(self.bands.max()) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a sample, or () for the default, which suits any."""
        return tuple(map(len, self.matrices))

    def encode(self, x: Array) -> Array:
        if not self.matrices:
            return x
        down, across, colour = (jnp.asarray(matrix, x.dtype) for matrix in self.matrices)
        # A product over a few colours alone is slow, so they share one with the columns.
        rows = x.reshape(*x.shape[:-2], -1)
        rows = jnp.matmul(rows, jnp.kron(across, colour).T, precision="highest")
        return jnp.einsum("ij,...jk->...ik", down, rows, precision="highest").reshape(x.shape)

    def decode(self, x: Array) -> Array:
        return Basis(tuple(matrix.T for matrix in self.matrices)).encode(x)

    def spread(self, weights: Array) -> Array:
        """From one weight per band, on the last axis, to one per coefficient."""
        return weights if self.bands is None else weights[..., self.bands]

    def identity(self) -> Basis:
        """A Basis of the same shapes that changes nothing."""
        return self._replace(matrices=tuple(np.eye(len(m), dtype=m.dtype) for m in self.matrices))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class InBasis(Wrapper):
    """Takes and gives coefficients."""

    basis: Basis

    def predict(self, x: Array, at: Point, condition: Any = None) -> Prediction:
        prediction = self.inner.predict(self.basis.decode(x), at, condition)
        return Prediction(*map(self.basis.encode, prediction))
