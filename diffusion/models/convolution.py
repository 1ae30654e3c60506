"""Convolutions on NHWC images, with exact shortcuts that save time."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.numerics import Array

_WIDE = 128  # channels, from which a CPU does better with matrix products than with XLA's own
_TILE = 4
_POINTS = (0, 1, -1, 2, -0.5)  # and infinity; these keep float32 rounding near 1e-6
_ONE_PIXEL = ((1, 1), (1, 1))


def direct(x: Array, kernel: Array, stride: int = 1, padding: Array = _ONE_PIXEL) -> Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def unfolded(x: Array, kernel: Array, stride: int = 1, padding: Array = _ONE_PIXEL) -> Array:
    """One matrix product over all patches. Its gradients need no transposed copy of the kernel."""
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    height, width = np.subtract(x.shape[1:3], len(kernel) - 1)
    taps = itertools.product(range(len(kernel)), repeat=2)
    shifted = [x[:, i : i + height : stride, j : j + width : stride] for i, j in taps]
    return _pointwise(jnp.concatenate(shifted, axis=-1), kernel.reshape(-1, kernel.shape[-1]))


def _pointwise(x: Array, matrix: Array) -> Array:
    # With the pixels on one axis, the gradient is a quarter quicker.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    y = jnp.matmul(x.reshape(-1, len(matrix)), matrix, preferred_element_type=wide)
    return y.astype(x.dtype).reshape(*x.shape[:-1], -1)


def general(x: Array, kernel: Array, stride: int = 1, padding: Array = _ONE_PIXEL) -> Array:
    on_cpu, elsewhere = (partial(way, stride=stride, padding=padding) for way in (unfolded, direct))
    if min(kernel.shape[2:]) >= _WIDE:
        return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)
    return elsewhere(x, kernel)


def same(x: Array, kernel: Array) -> Array:
    """A 1×1 or 3×3 convolution that keeps the image's size."""
    batch, height, width, _ = x.shape
    if len(kernel) == 1:
        return _pointwise(x, kernel[0, 0])
    # Winograd's transforms pay only where there are many tiles.
    pays = min(kernel.shape[2:]) >= _WIDE and batch * height * width >= 1024
    if pays and x.dtype != jnp.float64 and height % _TILE == width % _TILE == 0:
        return jax.lax.platform_dependent(x, kernel, cpu=winograd, default=direct)
    return general(x, kernel)


def winograd(x: Array, kernel: Array) -> Array:
    """A 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, arXiv 1509.09308).

    Each 4×4 tile of output takes 36 multiplications per pair of channels instead of 144. The
    transforms would amplify bfloat16's rounding, so they are always in float32.
    """

    def evaluation(terms: int) -> np.ndarray:
        along_one_axis = np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
        return np.kron(along_one_axis, along_one_axis)

    def transform(matrix: np.ndarray, array: Array) -> Array:
        return matrix.astype(np.float32) @ array.reshape(matrix.shape[1], -1).astype(np.float32)

    batch, height, width, inputs = x.shape
    rows, columns = height // _TILE, width // _TILE
    padded = jnp.pad(x, ((0, 0), (1, _TILE - 1), (1, _TILE - 1), (0, 0)))
    # The barrier stops XLA from computing the input again for each overlapping patch.
    tiles = jax.lax.optimization_barrier(padded.reshape(batch, rows + 1, _TILE, -1, _TILE, inputs))
    tiles = tiles.transpose(2, 4, 0, 1, 3, 5)
    strips = jnp.concatenate([tiles[:, :, :, :-1], tiles[:2, :, :, 1:]], axis=0)
    patches = jnp.concatenate([strips[:, :, :, :, :-1], strips[:, :2, :, :, 1:]], axis=1)

    data = transform(np.linalg.inv(evaluation(_TILE + 2)).T, patches).reshape(36, -1, inputs)
    filters = transform(evaluation(3), kernel).reshape(36, inputs, -1)
    y = transform(evaluation(_TILE).T, data @ filters)
    y = y.reshape(_TILE, _TILE, batch, rows, columns, -1)
    return y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, height, width, -1).astype(x.dtype)


def upsampled(x: Array, kernel: Array) -> Array:
    """Nearest-neighbour doubling and then a 3×3 convolution, in 4/9 of the multiplications.

    Each of the four output phases sees only 2×2 distinct input pixels, so their taps are summed.
    """
    taps = (([0], [1, 2]), ([0, 1], [2]))  # by phase, the taps that land on each of two pixels

    def output_phase(row: int, column: int) -> Array:
        folded = jnp.array(
            [
                [sum(kernel[i, j] for i in down for j in across) for across in taps[column]]
                for down in taps[row]
            ]
        )
        return general(x, folded, padding=[(1 - row, row), (1 - column, column)])

    rows = [jnp.stack([output_phase(row, 0), output_phase(row, 1)], axis=3) for row in (0, 1)]
    batch, height, width, _ = x.shape
    return jnp.stack(rows, axis=2).reshape(batch, 2 * height, 2 * width, -1)
