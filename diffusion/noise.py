"""Randomness derived per sample, so that sample i never depends on how samples are batched."""

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.checks import check_type
from diffusion.numerics import Array


def check_key(key: Array) -> None:
    check_type("key", key, jax.Array | np.ndarray, "a JAX key, such as jax.random.key(0)")


def sample_keys(key: Array, indices: Array) -> jax.Array:
    """One key for each sample index."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def batch_keys(key: Array, count: int) -> jax.Array:
    """The keys of samples 0..count−1 from one key. A batch of keys passes through."""
    check_key(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (count,)):
        raise ValueError(f"key must be one key or one per sample ({count}), not {key.shape}.")
    return key if key.shape else sample_keys(key, jnp.arange(count))


def normal_like(keys: Array, draw: Array, x: Array) -> jax.Array:
    """Each sample's unit Gaussian noise number `draw`."""

    def one(key: Array) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(key, draw), x.shape[1:], x.dtype)

    return jax.vmap(one)(keys)
