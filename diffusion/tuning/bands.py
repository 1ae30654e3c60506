"""Which coefficients of a sample share their weights."""

from typing import NamedTuple

import numpy as np

from diffusion.basis import Basis

RINGS = 24  # of spatial frequency, evenly spaced in its logarithm
KNOTS = 5  # of the curves over the rings by which refinement moves the leans
MAX_CHANNELS = 16


class Bands(NamedTuple):
    basis: Basis
    frequency: np.ndarray  # of each band, from 0 to 1
    curves: np.ndarray  # (bands, curves): smooth ways in which a lean may change


def bands_for(shape: tuple[int, ...]) -> Bands:
    """For images, rings of a DCT over height, width and colour. For anything else, one band."""
    if len(shape) != 3 or min(shape[:2]) < 4 or shape[2] > MAX_CHANNELS:
        return Bands(Basis((), np.zeros(shape, np.int32)), np.ones(1), np.ones((1, 1)))
    down, across, colour = np.indices(shape)
    radius = np.log1p(np.hypot(down / shape[0], across / shape[1]) * max(shape[:2]))
    ring = np.round(radius / radius.max() * (RINGS - 1)).astype(int)
    used, bands = np.unique(colour * RINGS + ring, return_inverse=True)

    frequency = used % RINGS / (RINGS - 1)
    hats = np.maximum(1 - np.abs(frequency[:, None] * (KNOTS - 1) - np.arange(KNOTS)), 0)
    is_luma = used[:, None] < RINGS
    curves = np.hstack([hats * is_luma, hats * ~is_luma])
    basis = Basis(tuple(map(_dct, shape)), bands.reshape(shape).astype(np.int32))
    return Bands(basis, frequency, curves[:, curves.any(0)])


def _dct(size: int) -> np.ndarray:
    waves = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    return (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)
