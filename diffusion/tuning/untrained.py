"""A Correction that changes nothing yet, scaled to a Plan so that descent is well conditioned."""

import jax
import numpy as np

from diffusion.basis import Basis
from diffusion.correction import LEVELS, WIDTH, Correction, Stage, weight_shapes
from diffusion.plan import Plan
from diffusion.tuning.teacher import Teacher

_FLOOR = 1e-4  # relative to a feature's size; what it adds below that is rounding


def untrained_correction(teacher: Teacher, plan: Plan, indices: np.ndarray) -> Correction:
    basis, levels = plan.basis, plan.rows.at.log_snr
    bands = np.asarray(basis.bands).ravel()
    states = teacher.states_of(plan, indices).swapaxes(0, 1)
    reads = [
        states[0],
        *(teacher.x0(*call, indices) for call in zip(levels, states[:-1], strict=True)),
    ]
    truths = [*(teacher.state(level, indices) for level in levels), teacher.final[indices]]
    features, errors, final = (
        np.asarray(jax.jit(Basis.encode)(basis, np.asarray(x)), float)
        for x in (reads, truths - states, truths[-1])
    )

    def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.bincount(bands, (left * right).mean(0).ravel()) / np.bincount(bands)

    def size(weights: np.ndarray) -> float:
        """The RMS of what these weights, by register and band, make of white registers."""
        return np.sqrt(basis.spread(weights**2).sum(0).mean()) + 1e-20

    def balanced(weights: np.ndarray) -> np.ndarray:
        """Half-way to white, so that the network sees both the coarse and the fine scales."""
        weights = weights / ((weights**2).sum(0) + 1e-20) ** 0.25
        return weights / size(weights)

    registers = np.zeros((len(features) + 1, *final.shape))
    one_hot, stages = np.eye(len(registers))[..., None], []
    for newest, (feature, error) in enumerate(zip(features, errors, strict=True), 1):
        slopes = np.array([inner(register, feature) for register in registers])
        centre = feature.mean(0)
        new = feature - centre - np.einsum("k...,kn...->n...", basis.spread(slopes), registers)
        spread = np.sqrt(inner(new, new)) + _FLOOR * np.sqrt(inner(feature, feature)) + 1e-20
        registers[newest] = new / basis.spread(spread)

        added = one_hot[newest] * spread
        estimate = np.array([inner(register, final) for register in registers])
        to_come = estimate - slopes - added
        views = (
            balanced(added),
            balanced(to_come),
            estimate / size(estimate),
            one_hot[1] + 0 * added,
        )
        unit = np.sqrt(inner(error, error)) + 1e-20
        stages.append(
            Stage(
                whiten=(one_hot[newest] - slopes) / spread,
                centre=-centre / basis.spread(spread),
                views=np.stack(views),
                bypass=0 * slopes,
                gain=np.sqrt(size(unit[None]) / unit).clip(0.1, 2),
                unit=unit,
                modulation=np.zeros((2 * LEVELS + 1, 2, WIDTH)),
            )
        )
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, np.float32), *stages)
    return Correction(stacked, _first_weights(teacher.shape))


def warm_started(untrained: Correction, trained: Correction) -> Correction:
    """With the network of a Correction for other calls, whose stages are matched in order."""
    modulation = trained.stages.modulation
    nearest = np.linspace(0, len(modulation) - 1, len(untrained.stages.unit)).round().astype(int)
    return Correction(untrained.stages._replace(modulation=modulation[nearest]), trained.weights)


def _first_weights(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    scales = {"head": 0, "position": 0, "recall": 0.3, "out": 0.5, "up": 0.3}
    return {
        name: generator.standard_normal(size, np.float32)
        * (scales.get(name.partition("_")[0], 1) / size[0] ** 0.5)
        for name, size in weight_shapes(shape).items()
    }
