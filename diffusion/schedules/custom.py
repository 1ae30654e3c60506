"""Schedules that users define, from marginals or from an SDE."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from diffusion.numerics import Array, gauss_legendre, is_traced
from diffusion.schedules.base import Schedule

TimeFunction = Callable[[Array], Array]
_QUADRATURE_NODES = 96


def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a method, and run it in float64 on plain numbers as the built-in schedules do."""
    compiled = jax.jit(method)

    def call(self: Schedule, t: Array) -> Any:
        if not isinstance(t, jax.Array):
            host = jax.local_devices(backend="cpu")[0]
            with jax.enable_x64(True), jax.default_device(host), jax.core.eval_context():
                result = compiled(self, np.asarray(t, np.float64))
                if not is_traced(result):
                    return jax.tree.map(np.asarray, result)
        return method(self, jnp.asarray(t))

    return call


@dataclass(frozen=True)
class Custom(Schedule):
    alpha_fn: TimeFunction
    sigma_fn: TimeFunction
    t_min: float
    t_max: float

    @_compiled
    def alpha(self, t: Array) -> Array:
        return self.alpha_fn(t) + jnp.zeros_like(t)

    @_compiled
    def sigma(self, t: Array) -> Array:
        return self.sigma_fn(t) + jnp.zeros_like(t)

    @_compiled
    def rates(self, t: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda t: (self.alpha(t), self.sigma(t)), (t,), (jnp.ones_like(t),))[1]

    @_compiled
    def inverse_log_snr(self, log_snr: Array) -> Array:
        def bisect(excess: TimeFunction, zeros: Array) -> Array:
            def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                low, high = bounds
                middle = (low + high) / 2
                early = excess(middle) > 0
                return jnp.where(early, middle, low), jnp.where(early, high, middle)

            return jax.lax.fori_loop(0, 64, halve, (zeros, zeros + self.t_max))[1]

        return jax.lax.custom_root(
            lambda t: self.log_snr(t) - log_snr,
            jnp.zeros(log_snr.shape, log_snr.dtype),
            bisect,
            tangent_solve=lambda slope, y: y / slope(jnp.ones_like(y)),
        )


def from_marginals(
    alpha: TimeFunction, sigma: TimeFunction, *, t_min: float = 1e-3, t_max: float = 1.0
) -> Schedule:
    """The schedule with these α(t) and σ(t), which are elementwise `jax.numpy` functions."""
    return Custom(alpha, sigma, t_min, t_max).checked()


def from_sde(
    f: TimeFunction, g: TimeFunction, *, t_min: float = 1e-3, t_max: float = 1.0
) -> Schedule:
    """The schedule of dx = f x dt + g dw: α = exp ∫f and σ² = α² ∫g²/α², for smooth f and g."""
    nodes, weights = gauss_legendre(_QUADRATURE_NODES)
    # Row i integrates the polynomial through all nodes from 0 to node i.
    basis = np.linalg.inv(legendre.legvander(2 * nodes - 1, len(nodes) - 1))
    running = legendre.legval(2 * nodes - 1, legendre.legint(basis, lbnd=-1)) / 2

    def integrate(values: Array, rule: np.ndarray) -> Array:
        return jnp.matmul(values, rule.astype(values.dtype), precision="highest")

    def at_nodes(fn: TimeFunction, t: Array) -> Array:
        times = t[..., None] * nodes.astype(t.dtype)
        return fn(times) + jnp.zeros_like(times)

    def alpha(t: Array) -> Array:
        return jnp.exp(t * integrate(at_nodes(f, t), weights))

    def sigma(t: Array) -> Array:
        log_decay = t[..., None] * integrate(at_nodes(f, t), weights[:, None] - running)
        return jnp.sqrt(t * integrate(at_nodes(g, t) ** 2 * jnp.exp(2 * log_decay), weights))

    return from_marginals(alpha, sigma, t_min=t_min, t_max=t_max)
