"""The one executor: a `lax.scan` that runs any Plan, with one network call per row."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusion.basis import InBasis
from diffusion.checks import check_type
from diffusion.denoisers import NOISE_PREDICTIONS, Predictor, check_denoiser
from diffusion.noise import batch_keys, normal_like
from diffusion.numerics import Array, is_traced
from diffusion.plan import Plan, Rows


def sample(
    denoiser: Predictor,
    plan: Plan,
    z: Array,
    *,
    key: Array | None = None,
    noise: Array | None = None,
    trajectory: bool = False,
) -> Any:
    """Turn the unit Gaussian noise `z`, of shape (batch, ...), into samples.

    A stochastic Plan needs `key` (one, or one per sample) or `noise` of shape (nfe, *z.shape),
    whose row i is used after call i. With `trajectory`, returns the samples and nfe + 1
    states: the input of each call, and then the samples.
    """
    z = as_batch(denoiser, z)
    check_plan(denoiser, plan)
    if plan.basis.bands is not None and plan.basis.bands.shape != z.shape[1:]:
        raise ValueError(f"The Plan was fitted to samples of shape {plan.basis.bands.shape}.")
    if key is not None and noise is not None:
        raise ValueError("Pass either key= or noise=, not both.")
    if plan.stochastic and key is None and noise is None:
        raise ValueError("This Plan is stochastic: pass key=jax.random.key(seed), or noise=.")
    if noise is not None and noise.shape != (len(plan.active), *z.shape):
        raise ValueError(
            f"noise must have shape {(len(plan.active), *z.shape)}, not {noise.shape}."
        )
    # Padding would only cost memory where rows are stored, or where the caller is compiling.
    if not (trajectory or noise is not None or is_traced((denoiser, plan, z, key))):
        plan = plan.padded(capacity_for(len(plan.active)))
    keys = batch_keys(jax.random.key(0) if key is None else key, len(z))
    anonymous = dataclasses.replace(plan, stochastic=False)
    return _run(denoiser, anonymous, z, keys, noise, plan.stochastic, trajectory)


def capacity_for(rows: int) -> int:
    """Plans are padded to 128 rows, or 1,024, or 8,192…, so that many share a compilation."""
    capacity = 128
    while capacity < rows:
        capacity *= 8
    return capacity


def as_batch(denoiser: Predictor, x: Array) -> jax.Array:
    """`x` in float32 or wider, if it has the shape of a batch of the denoiser's samples."""
    check_denoiser(denoiser)
    x = jnp.asarray(x)
    shape = denoiser.network.sample_shape
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"Expected floats, with images scaled to [-1, 1], not {x.dtype}.")
    if not x.ndim or (shape is not None and x.shape[1:] != shape):
        sizes = ", ".join(map(str, shape or ["..."]))
        raise ValueError(f"Expected an array of shape (batch, {sizes}), not {x.shape}.")
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def check_plan(denoiser: Predictor, plan: Plan) -> None:
    """Refuse a Plan that would give wrong or non-finite samples with this denoiser."""
    check_type("plan", plan, Plan, "a Plan, from make_plan or tune")
    if plan.recipe and not is_traced(plan) and plan.recipe.schedule != denoiser.schedule:
        raise ValueError("The Plan was made for another schedule. Make it from denoiser.schedule.")
    if plan.binding and not is_traced(denoiser):
        plan.binding.check(denoiser)
    if plan.class_shifts is not None and denoiser.classes is None:
        raise ValueError("The Plan was fitted class by class, and the denoiser is given no class.")
    check_signal(denoiser, plan.rows.at.alpha)


def check_signal(denoiser: Predictor, alpha: Array) -> None:
    predicts = denoiser.network.predicts
    if predicts in NOISE_PREDICTIONS and not is_traced(alpha) and np.min(alpha) <= 0:
        raise ValueError(
            f"A network that predicts {predicts} says nothing about x0 at zero SNR (α = 0). "
            "Use one that predicts v, x0 or flow, or start lower with t_max."
        )


def apply_row(weights: Array, registers: list[Array]) -> Array:
    # Multiply-adds, not a matrix product, which a TPU would round to bfloat16.
    return sum(weight * register for weight, register in zip(weights, registers, strict=True))


@partial(jax.jit, static_argnames="trajectory")
def _run(
    denoiser: Predictor,
    plan: Plan,
    z: Array,
    keys: Array,
    noise: Array | None,
    stochastic: Array,
    trajectory: bool,
) -> Any:
    rows, start, offsets = jax.tree.map(
        lambda leaf: leaf.astype(z.dtype), (plan.rows, plan.start, plan.offsets)
    )
    basis = plan.basis
    denoiser = InBasis(denoiser, basis)

    def correct(i: Array, memory: Any, feature: Array, u: Array) -> tuple[Any, Array]:
        if plan.correction is None:
            return None, u
        memory, change = plan.correction.step(basis, i, memory, feature)
        return memory, u + change

    @partial(jax.checkpoint, prevent_cse=False)
    def call(state: list[Array], i: Array, row: Rows) -> list[Array]:
        x, u, *past, memory = state
        prediction = denoiser.predict(u, row.at)
        outputs = [jnp.where(row.reads_x0, prediction.x0, prediction.eps), *past]
        if noise is None:
            fresh = jax.lax.cond(stochastic, lambda: normal_like(keys, i, z), lambda: 0 * z)
        else:
            fresh = noise[i].astype(z.dtype)
        x, u = (apply_row(basis.spread(w), [x, u, *outputs, fresh]) for w in row.weights)
        memory, u = correct(i + 1, memory, outputs[0], u + offsets.at[i + 1].get(mode="clip"))
        return [x, u, *outputs[:-1], memory]

    def step(state: list[Array], item: tuple[Array, Array, Rows]) -> tuple[list[Array], Any]:
        active, i, row = item
        state = jax.lax.cond(active, call, lambda state, *_: state, state, i, row)
        return state, state[1] if trajectory else None

    x = basis.spread(start) * basis.encode(z)
    first = x + offsets[0]
    past = [jnp.zeros_like(z)] * (plan.history - 1)
    if plan.class_shifts is not None:
        past[0] += plan.class_shifts.at[denoiser.classes].get(mode="fill", fill_value=0)
        first += past[0]
    memory, first = correct(0, plan.correction and plan.correction.empty_memory(z), first, first)
    items = plan.active, jnp.arange(len(plan.active)), rows
    (_, last, *_), states = jax.lax.scan(step, [x, first, *past, memory], items)
    if trajectory:
        return basis.decode(last), basis.decode(jnp.concatenate([first[None], states]))
    return basis.decode(last)
