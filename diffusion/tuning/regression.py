"""Fits a sampler call by call, by least squares, from forward passes alone.

Stage r predicts the true state at call r, or at the end, from the noise and from the sampler's own
x0 predictions so far. Its later stages so learn to mend the errors of the earlier ones. The fit is
differentiable in its `Aims`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.basis import Basis
from diffusion.numerics import Array, rms
from diffusion.plan import Plan, Rows
from diffusion.schedules import Schedule
from diffusion.tuning.least_squares import combine, solve
from diffusion.tuning.teacher import Teacher


class Aims(NamedTuple):
    """What the regression takes as given, for each call."""

    log_snr: Array  # the level that the network is told
    target: Array  # the level of the true state that is regressed on
    leans: Array  # (calls, features, bands): how far the input departs from the regression

    @staticmethod
    def plain(log_snr: np.ndarray, basis: Basis) -> Aims:
        calls = len(log_snr)
        return Aims(log_snr, log_snr, np.zeros((calls, calls + 2, basis.num_bands)))


class Stages(NamedTuple):
    """Stage r gives offsets[r] + Σ_k weights[r, k] feature_k, in the basis.

    The features are the noise, the class's shift if there are shifts, and the x0 of each call.
    Stage r reads those from before call r.
    """

    log_snr: Array  # of each call
    weights: Array  # (stages, features, bands)
    offsets: Array  # (stages, *shape)
    class_shifts: Array | None  # (classes, *shape)

    def plan(self, schedule: Schedule, basis: Basis) -> Plan:
        calls, weights = len(self.log_snr), np.asarray(self.weights)
        start = weights[0, 0]
        # The x register holds start · noise throughout, and m0, m1… the features, newest first.
        history = weights.shape[1] - 1
        feature = np.arange(1, history + 1)[-calls:, None, None] - np.arange(history)[:, None]
        past = (feature > 0) * np.take_along_axis(weights[1:], np.maximum(feature, 0), 1)
        noise = weights[1:, :1] / start
        one, zero = np.ones_like(noise), np.zeros_like(noise)
        x = np.concatenate([one, zero, 0 * past, zero], axis=1)
        u = np.concatenate([noise, zero, past, zero], axis=1)
        at = schedule.at(schedule.inverse_log_snr(np.asarray(self.log_snr, float)))
        rows = Rows(at, np.stack([x, u], axis=1), np.ones(calls, bool))
        return Plan(
            rows,
            np.ones(calls, bool),
            start,
            offsets=np.asarray(self.offsets),
            basis=basis,
            class_shifts=self.class_shifts,
        )


def regress(
    teacher: Teacher, basis: Basis, aims: Aims, indices: np.ndarray, among: np.ndarray | None = None
) -> tuple[Stages, Array]:
    """The stages, and each sample's RMSE.

    Class shifts are learnt from the samples `among`, a sorted superset of `indices`.
    """
    calls, among = len(aims.log_snr), indices if among is None else among
    shifts, given = None, [_encode(basis, teacher.z[indices])]
    if (classes := teacher.classes(among)) is not None:
        first = teacher.state(jax.lax.stop_gradient(aims.target)[0], among)
        noise, first = (np.asarray(_encode(basis, x)) for x in (teacher.z[among], first))
        shifts, unseen = _class_shifts(noise, first, classes, basis)
        given.append(unseen[np.searchsorted(among, indices)])

    # Features that are still to come stand as zeros, so that all stages share a compilation.
    zeros = jnp.zeros_like(given[0])
    width, fits = len(given) + calls, []
    known, fixed = given[:1], sum(given[1:], zeros)  # the first state takes its class's shift whole
    for r in range(calls + 1):
        last = r == calls
        truth = teacher.final[indices] if last else teacher.state(aims.target[r], indices)
        leans = np.zeros(aims.leans.shape[1:]) if last else aims.leans[r]
        features = known + [zeros] * (width - len(known))
        fit, state, errors = _stage(basis, features, truth, fixed, leans)
        fits.append(fit)
        if not last:
            given.append(_encode(basis, teacher.x0(aims.log_snr[r], state, indices)))
            known, fixed = given, zeros
    weights, offsets = map(jnp.stack, zip(*fits, strict=True))
    return Stages(aims.log_snr, weights, offsets, shifts), errors


def loss(errors: Array) -> Array:
    """A plain mean would follow the few noises near a fork, and one of logarithms ignore them."""
    return jnp.log(jnp.sqrt(errors + 1e-30).mean())


_encode = jax.jit(Basis.encode)


@jax.jit
def _fit_stage(
    basis: Basis, known: list[Array], truth: Array, fixed: Array, leans: Array
) -> tuple[tuple[Array, Array], Array, Array]:
    """The weights and offset, the states that they give, and the RMSE of those."""
    features = jnp.stack(known)
    fit = solve(basis, features, basis.encode(truth) - fixed, leans[: len(known)])
    state = basis.decode(combine(basis, features, *fit) + fixed)
    return fit, state, rms(state - truth)


@jax.jit
def _pull_back_stage(inputs: tuple[Any, ...], cotangents: Any) -> tuple[Any, ...]:
    return None, *jax.vjp(partial(_fit_stage, inputs[0]), *inputs[1:])[1](cotangents)


# Left to itself, JAX would compile both directions anew for each stage's set of varying features.
_stage = jax.custom_vjp(_fit_stage)
_stage.defvjp(lambda *inputs: (_fit_stage(*inputs), inputs), _pull_back_stage)


def _class_shifts(
    noise: np.ndarray, first: np.ndarray, classes: np.ndarray, basis: Basis
) -> tuple[np.ndarray, np.ndarray]:
    """What each class adds to the first state, which is nearly worth a call at the top.

    Also each sample's shift by the rest of its class, which errs as it would on fresh noise.
    """

    def means(x: np.ndarray) -> np.ndarray:
        return np.stack([x[classes == label].mean(0) for label in np.unique(classes)])

    noise_within, first_within = (x - means(x)[classes] for x in (noise, first))
    weights = solve(basis, noise_within[None], first_within, np.zeros((1, basis.num_bands)))[0]
    own = first - basis.spread(np.asarray(weights[0])) * noise
    own -= own.mean(0)
    shifts, others = means(own), np.bincount(classes)[classes].astype(np.float32) - 1
    return shifts, shifts[classes] + ((shifts[classes] - own).T / others).T
