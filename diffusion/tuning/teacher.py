"""Finely solved trajectories, and ways to try a Plan on their noises."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from diffusion.denoisers import Predictor
from diffusion.noise import normal_like, sample_keys
from diffusion.numerics import Array, rms
from diffusion.plan import Plan
from diffusion.sampling import sample
from diffusion.solvers import make_plan

LEAST_PER_CLASS = 4
PULL_BACK_COST = 3  # of a gradient through one call, in calls


class Teacher:
    """Samples are addressed by index, and are in their own coordinates."""

    def __init__(
        self, denoiser: Predictor, plan: Plan, shape: tuple[int, ...], batch_size: int
    ) -> None:
        self.denoiser, self.plan, self.shape, self.batch_size = denoiser, plan, shape, batch_size
        self.advance: Callable[[float], Any] = lambda calls: None
        self._states = np.empty(0)
        self._nodes = np.flatnonzero(plan.rows.at.alpha > 0)
        self.log_snr = plan.rows.at.log_snr[self._nodes]

    @property
    def solved(self) -> bool:
        return len(self._states) > 0

    def noise(self, key: Array, indices: np.ndarray) -> np.ndarray:
        keys = sample_keys(key, indices)
        return np.asarray(normal_like(keys, 0, np.empty((1, *self.shape), np.float32)))

    def solve(self, key: Array, count: int) -> None:
        self.z = self.noise(key, np.arange(count))
        trajectories = self.states_of(self.plan, np.arange(count))
        if not np.isfinite(trajectories[:, -1]).all():
            raise FloatingPointError(
                "The model's samples are not finite, so no Plan can be fitted."
            )
        self._states, self.final = trajectories, trajectories[:, -1]

    def state(self, log_snr: Array, indices: np.ndarray) -> Array:
        """The true states at any level, by a cubic spline through those at the teacher's calls."""
        from scipy.interpolate import CubicSpline  # slow to import

        spline = CubicSpline(self.log_snr, np.eye(self.plan.nfe + 1)[self._nodes])

        def read(log_snr: Array, derivative: int = 0) -> np.ndarray:
            weights = spline(float(log_snr), derivative).astype(np.float32)
            return np.stack([np.tensordot(weights, self._states[i], 1) for i in indices])

        state = jax.custom_jvp(lambda log_snr: read(log_snr))
        state.defjvps(lambda change, _, log_snr: change.astype(np.float32) * read(log_snr, 1))
        return state(log_snr)

    def x0(self, log_snr: Array, x: Array, indices: np.ndarray) -> Array:
        """One network call. Like its gradient, it runs batch by batch, outside any `jit`."""
        schedule = self.denoiser.schedule

        def call(log_snr: Array, x: Array) -> np.ndarray:
            plan = make_plan("ddim", schedule, grid=[schedule.inverse_log_snr(float(log_snr)), 0])
            return self.run(dataclasses.replace(plan, start=np.ones(())), indices, np.asarray(x))

        def backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
            arrays = np.full(len(indices), inputs[0]), np.asarray(inputs[1]), np.asarray(cotangent)
            by_level, by_x = self._in_batches(_pull_back, PULL_BACK_COST, indices, *arrays)
            return by_level.sum(), by_x

        x0 = jax.custom_vjp(call)
        x0.defvjp(lambda *inputs: (call(*inputs), inputs), backward)
        return x0(log_snr, x)

    def predictor(self, indices: np.ndarray) -> Predictor:
        return self.denoiser.for_samples(indices, len(self.shape))

    def classes(self, indices: np.ndarray) -> np.ndarray | None:
        """Each sample's class, if these samples show enough of every class to tell them apart."""
        labels, count = self.predictor(indices).classes, self.denoiser.network.num_classes
        if labels is None:
            return None
        labels = np.broadcast_to(labels, len(indices))
        seen = np.bincount(labels, minlength=count)
        return labels if len(seen) == count and seen.min() >= LEAST_PER_CLASS else None

    def run(self, plan: Plan, indices: np.ndarray, z: np.ndarray | None = None) -> np.ndarray:
        z = self.z[indices] if z is None else z
        return self._in_batches(lambda model, z: sample(model, plan, z), plan.nfe, indices, z)

    def states_of(self, plan: Plan, indices: np.ndarray) -> np.ndarray:
        """By sample, the input of each call and then the result."""

        def states(denoiser: Predictor, z: Array) -> Array:
            return np.swapaxes(sample(denoiser, plan, z, trajectory=True)[1], 0, 1)

        return self._in_batches(states, plan.nfe, indices, self.z[indices])

    def errors(self, plan: Plan, indices: np.ndarray) -> np.ndarray:
        """Each sample's RMSE, which is infinite where the Plan diverges."""
        errors = rms(self.run(plan, indices).astype(float) - self.final[indices])
        return np.where(np.isfinite(errors), errors, np.inf)

    def _in_batches(
        self, run: Callable[..., Any], calls: int, indices: np.ndarray, *arrays: np.ndarray
    ) -> Any:
        parts = []
        for start in range(0, len(indices), self.batch_size):
            rows = np.arange(start, start + self.batch_size) % len(indices)  # keeps the shape
            parts.append(run(self.predictor(indices[rows]), *(array[rows] for array in arrays)))
            parts[-2:-1] = jax.device_get(parts[-2:-1])  # a batch behind, so the device never waits
            self.advance(calls * min(self.batch_size, len(indices) - start))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(indices)], *parts)


@jax.jit
def _pull_back(denoiser: Predictor, log_snr: Array, x: Array, cotangent: Array) -> Any:
    def x0(log_snr: Array, x: Array) -> Array:
        return denoiser(x, denoiser.schedule.inverse_log_snr(log_snr)).x0.astype(x.dtype)

    return jax.vjp(x0, log_snr, x)[1](cotangent)
