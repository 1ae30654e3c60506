"""Trains a Plan's Correction on the final error, through the executor and the network."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diffusion.correction import Correction
from diffusion.denoisers import Prediction, Predictor, Wrapper
from diffusion.numerics import Array, per_sample, rms
from diffusion.plan import Plan
from diffusion.sampling import sample
from diffusion.schedules import Point
from diffusion.tuning.regression import loss
from diffusion.tuning.teacher import PULL_BACK_COST, Teacher

Params = dict[str, dict[str, Array]]  # by group, and then by name

_RATES = {"kernels": 0.013, "linear": 0.006, "others": 0.018}
_WARM_UP, _DECAY = 20, 0.8  # steps, and the share of all steps over which the rate falls to 0
_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)
_MUON = optax.contrib.scale_by_muon(
    beta=0.9,
    weight_dimension_numbers=lambda kernels: jax.tree.map(
        lambda _: optax.contrib.MuonDimensionNumbers(), kernels
    ),
)
_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1),  # far below a usual norm, so that all steps count alike
    optax.zero_nans(),
    optax.partition(
        {"kernels": _MUON, "linear": _ADAM, "others": _ADAM},
        {group: group for group in _RATES},
    ),
)


class Examples(NamedTuple):
    indices: np.ndarray
    z: np.ndarray
    final: np.ndarray

    @staticmethod
    def solved(teacher: Teacher, key: Array, indices: np.ndarray) -> Examples:
        z = teacher.noise(key, indices)
        return Examples(indices, z, teacher.run(teacher.plan, indices, z))


def cost(teacher: Teacher, steps: int) -> int:
    """In runs of the sampler on one noise."""
    return (1 + PULL_BACK_COST) * steps * teacher.batch_size


def descend(teacher: Teacher, plan: Plan, examples: Examples, steps: int) -> Plan:
    assert plan.correction
    nfe, size, generator = plan.nfe, teacher.batch_size, np.random.default_rng(plan.nfe)
    batches = len(examples.z) // size
    fixed, params = jax.device_put((plan, _params(plan.correction)))
    state = jax.jit(_OPTIMIZER.init)(params)
    for step in range(steps):
        if step % batches == 0:
            order = generator.permutation(len(examples.z))
        indices, z, final = (part[order[step % batches * size :][:size]] for part in examples)
        share = min((step + 1) / _WARM_UP, (1 - step / steps) / _DECAY, 1)
        rates = {group: share * rate for group, rate in _RATES.items()}
        params, state = _step(teacher.predictor(indices), fixed, params, state, rates, z, final)
        teacher.advance(nfe * cost(teacher, 1))
    correction = jax.device_get(_with(params, plan.correction))
    # They are most of a Plan's file, and need no more digits.
    halves = {name: value.astype(np.float16) for name, value in correction.weights.items()}
    return dataclasses.replace(plan, correction=correction._replace(weights=halves))


def _params(correction: Correction) -> Params:
    kernels = {name: np.asarray(value, np.float32) for name, value in correction.weights.items()}
    others = {name: getattr(correction.stages, name) for name in ("views", "gain", "modulation")}
    others["position"] = kernels.pop("position")
    return {"kernels": kernels, "linear": {"bypass": correction.stages.bypass}, "others": others}


def _with(params: Params, correction: Correction) -> Correction:
    learnt = {name: value for group in params.values() for name, value in group.items()}
    weights = {name: learnt.pop(name) for name in correction.weights}
    return Correction(correction.stages._replace(**learnt), weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Tamed(Wrapper):
    """Limits each sample's gradient, which explodes where its noise lies near a fork."""

    def predict(self, x: Array, at: Point, condition: Any = None) -> Prediction:
        return self.inner.predict(_tame(x), at, condition)


def _limited(_: None, gradient: Array) -> tuple[Array]:
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    sizes = rms(gradient) + 1e-30
    return (gradient * per_sample(jnp.minimum(1.5 * jnp.median(sizes) / sizes, 1), gradient),)


_tame = jax.custom_vjp(lambda x: x)
_tame.defvjp(lambda x: (x, None), _limited)


@jax.jit
def _step(
    denoiser: Predictor,
    plan: Plan,
    params: Params,
    state: Any,
    rates: dict[str, float],
    z: Array,
    final: Array,
) -> tuple[Params, Any]:
    def objective(params: Params) -> Array:
        assert plan.correction
        corrected = dataclasses.replace(plan, correction=_with(params, plan.correction))
        # The factor brings each pixel's gradient near 1, where float16 activations can hold it.
        return loss(rms(sample(_Tamed(denoiser), corrected, z) - final)) * 0.3 * z.size

    uphill, state = _OPTIMIZER.update(jax.grad(objective)(params), state)
    moves = {group: optax.tree.scale(-rate, uphill[group]) for group, rate in rates.items()}
    return optax.apply_updates(params, moves), state
