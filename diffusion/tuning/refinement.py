"""Moves the regression's aims down the gradient of its final error.

The best input of a call is not the true state: one that leans ahead of it tells the later stages
more. The gradient passes through the least squares, so those stages are always fitted to the inputs
that they get. With their weights as free parameters, descent would crawl along a narrow valley.
"""

import jax
import numpy as np
import optax

from diffusion.numerics import Array, xp
from diffusion.tuning.bands import Bands
from diffusion.tuning.regression import Aims, loss, regress
from diffusion.tuning.teacher import PULL_BACK_COST, Teacher

_BATCHES = 4  # per step, as each step's regression needs enough samples of its own
_RATE = 0.12  # at first; it falls linearly to 0
# The changes of λ that cost about as much as a lean of 1: of a whole call, and of its target alone.
_LEVEL_UNIT, _LEAD_UNIT = 0.4, 0.025
_ADAM = optax.chain(
    optax.zero_nans(),
    optax.clip_by_global_norm(1e-3),  # far below a usual norm, so that all steps count alike
    optax.scale_by_adam(b1=0.6, b2=0.95, eps=1e-10),
)
_adam_step = jax.jit(_ADAM.update)


def cost(teacher: Teacher, samples: int, steps: int) -> int:
    """In runs of the sampler on one noise."""
    return (1 + PULL_BACK_COST) * steps * _group_size(teacher, samples)


def _group_size(teacher: Teacher, samples: int) -> int:
    return min(_BATCHES * max(teacher.batch_size, 8), samples)


def refine(
    teacher: Teacher,
    bands: Bands,
    log_snr: np.ndarray,
    indices: np.ndarray,
    steps: int,
    keep_times: bool,
) -> Aims:
    """Aims that start from the usual leans, which cost no call, and descend for `steps`."""
    calls, size = len(log_snr), _group_size(teacher, len(indices))
    lowest, highest = teacher.log_snr[[0, -1]]

    directions = _directions(calls, teacher.classes(indices) is not None)
    first_leans = _first_leans(calls, bands)

    def aims(position: dict[str, Array]) -> Aims:
        told = xp.clip(
            log_snr + (not keep_times) * _LEVEL_UNIT * position["level"], lowest, highest
        )
        target = xp.clip(told - _LEAD_UNIT * position["lead"], lowest, highest)
        # One lean's gradient is mostly noise, so most of its change is shared with others.
        change = (position["all calls"] + position["all bands"] + position["own"]) / 2
        return Aims(told, target, directions @ (first_leans + change @ bands.curves.T))

    def objective(position: dict[str, Array], group: np.ndarray) -> Array:
        return loss(regress(teacher, bands.basis, aims(position), group, indices)[1])

    own = np.zeros((calls, directions.shape[2], bands.curves.shape[1]))
    position: dict[str, Array] = {"own": own, "all calls": own[:1], "all bands": own[..., :1]}
    position |= {"level": np.zeros(calls), "lead": np.zeros(calls)}
    state = _ADAM.init(position)
    generator, groups = np.random.default_rng(0), len(indices) // size
    for step in range(steps):
        if step % groups == 0:
            order = generator.permutation(indices)
        gradient = jax.grad(objective)(position, order[step % groups * size :][:size])
        uphill, state = jax.device_get(_adam_step(gradient, state))
        rate = _RATE * (1 - step / steps)
        position = {name: position[name] - rate * uphill[name] for name in position}
    return aims(position)


def _directions(calls: int, has_shifts: bool) -> np.ndarray:
    """(calls, features, 3): each call's newest feature, the one before it, and the noise."""
    newest = np.arange(calls) + has_shifts
    features = np.stack([newest, newest - 1, np.zeros(calls)], axis=1)
    return 1.0 * (np.arange(calls + 2)[:, None] == features[:, None])


def _first_leans(calls: int, bands: Bands) -> np.ndarray:
    """The pattern that long descents end on: past what the last call added, most at coarse scales.

    It fades in the last two calls, whose overshoot few stages remain to undo.
    """
    call = np.arange(calls)
    strength = (call > 0) * np.minimum(0.35 * (calls - call), 1)
    newest = np.interp(bands.frequency, [0.5, 0.75, 1], [0.95, 0.5, 0.4])
    return strength[:, None, None] * np.stack([newest, -0.3 * newest, 0 * newest])
