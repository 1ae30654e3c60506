"""Array maths that runs in NumPy on plain numbers and in jax.numpy on JAX arrays.

Schedules and solvers are written once, against `xp`. Given plain numbers they run in float64 and
compile nothing. Given tracers they work under `jit`, `vmap` and `grad`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = Any  # a JAX array, a NumPy array or a Python number


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        def call(*args: Any, **kwargs: Any) -> Array:
            on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args))
            if on_device:  # JAX remembers a constant's dtype by identity, even across enable_x64
                args = tuple(arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args)
            # Infinities are meaningful here: the log-SNR is infinite at both ends of the range.
            with np.errstate(divide="ignore"):
                return getattr(jnp if on_device else np, name)(*args, **kwargs)

        return call


xp = _Namespace()


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def safe_sqrt(x: Array) -> Array:
    """sqrt(max(x, 0)), with a zero gradient instead of NaN where x ≤ 0."""
    return xp.where(x > 0, xp.sqrt(xp.where(x > 0, x, 1.0)), 0.0)


def phi(k: int, h: Array) -> Array:
    """φ_k(h) = Σ_n hⁿ / (n + k)!, so that φ_1(h) = (e^h − 1)/h."""
    # The recurrence φ_(k+1) = (φ_k − 1/k!)/h cancels for small h, where the series is quick.
    small = xp.abs(h) < 1
    near, far = xp.where(small, h, 0.0), xp.where(small, 1.0, h)
    series = 0.0
    for n in reversed(range(18)):
        series = series * near + 1 / math.factorial(n + k)
    recurrence = xp.expm1(far) / far
    for n in range(1, k):
        recurrence = (recurrence - 1 / math.factorial(n)) / far
    return xp.where(small, series, recurrence)


def integrate_interpolant(
    nodes: Sequence[Array], values: Sequence[Array], moments: Sequence[Array]
) -> Array:
    """∫ w(r) P(r) dr for the polynomial P through (nodes, values), from moments ∫ w(r) rⁿ dr."""
    total = 0.0
    for k, node in enumerate(nodes):  # Newton's form: one divided difference per term
        total = total + moments[0] * values[0]
        values = [
            (b - a) / (nodes[j + k + 1] - nodes[j]) for j, (a, b) in enumerate(pairwise(values))
        ]
        moments = [b - node * a for a, b in pairwise(moments)]
    return total


def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Quadrature nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def per_sample(values: Array, x: Array) -> Array:
    """Give a scalar, or one value per sample, the axes to broadcast against the batch `x`."""
    return jnp.reshape(values, jnp.shape(values) + (1,) * (x.ndim - jnp.ndim(values)))


def sample_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def rms(x: Array) -> Array:
    """Each sample's root mean square."""
    return xp.sqrt(xp.mean(x**2, sample_axes(x)))
