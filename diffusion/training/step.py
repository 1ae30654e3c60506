"""The optimiser, and one training step as a pure function."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diffusion.checks import check_count
from diffusion.models.network import Params
from diffusion.numerics import Array
from diffusion.training.losses import Examples, Objective


class TrainState(NamedTuple):
    step: Array  # with the seed, this fixes the position in the data and all randomness
    params: Params
    ema: Params
    optimizer: Any


@dataclass(frozen=True)
class Trainer:
    objective: Objective
    seed: int = 0
    learning_rate: float = 2e-4
    warmup_steps: int = 0
    decay_steps: int = 0  # the step by which a cosine decay reaches 5% of the rate; 0 is none
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0 is no clipping
    accumulate: int = 1  # the number of parts that each batch is split into
    ema_decay: float = 0.9999

    def __post_init__(self) -> None:
        check_count("train.accumulate", self.accumulate)
        check_count("train.seed", self.seed, least=0, most=2**32 - 1)
        if not self.learning_rate > 0:
            raise ValueError(f"train.learning_rate must be above 0, not {self.learning_rate}.")
        if 0 < self.decay_steps <= self.warmup_steps:
            raise ValueError("train.decay_steps must exceed train.warmup_steps, or be 0 for none.")

    def rate(self, step: Array) -> Array:
        rate = self.learning_rate * jnp.minimum(1, (step + 1) / (self.warmup_steps + 1))
        if not self.decay_steps:
            return rate
        decay = optax.cosine_decay_schedule(1.0, self.decay_steps - self.warmup_steps, alpha=0.05)
        return rate * decay(jnp.maximum(step - self.warmup_steps, 0))

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm or jnp.inf),
            optax.adamw(self.rate, weight_decay=self.weight_decay),
        )

    def init(self) -> TrainState:
        """The first state, on the host."""
        params = self.objective.network.init(self.seed)
        ema = jax.tree.map(np.copy, params)
        optimizer = jax.device_get(jax.jit(self.optimizer.init)(params))
        return TrainState(np.zeros((), np.int32), params, ema, optimizer)

    def update(self, state: TrainState, x0: Array, labels: Array) -> tuple[TrainState, Array]:
        """The next state, and the loss and gradient norm in one array."""
        key = jax.random.fold_in(jax.random.key(self.seed), state.step)
        draws, dropout = jax.random.split(key)
        loss, grads = self._gradient(state.params, self.objective.draw(draws, x0, labels), dropout)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        # The decay ramps up, so that the random initial weights soon leave the average.
        decay = jnp.minimum(self.ema_decay, state.step / (state.step + 10))
        ema = optax.incremental_update(params, state.ema, 1 - decay)
        next_state = TrainState(state.step + 1, params, ema, optimizer)  # type: ignore[arg-type]
        return next_state, jnp.stack([loss, optax.tree.norm(grads)])

    def _gradient(self, params: Params, examples: Examples, key: Array) -> tuple[Array, Params]:
        gradient = jax.value_and_grad(self.objective.loss)
        if self.accumulate == 1:
            return gradient(params, examples, key)

        def add(total: Any, part: tuple[Examples, Array]) -> tuple[Any, None]:
            return optax.tree.add_scale(total, 1 / self.accumulate, gradient(params, *part)), None

        # Every part takes rows from every device, so nothing moves between them.
        parts = jax.tree.map(
            lambda leaf: leaf.reshape(-1, self.accumulate, *leaf.shape[1:]).swapaxes(0, 1), examples
        )
        zeros = jnp.zeros(()), optax.tree.zeros_like(params)
        return jax.lax.scan(add, zeros, (parts, jax.random.split(key, self.accumulate)))[0]
