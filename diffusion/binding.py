"""What a saved or fitted Plan is right for: a schedule and, if fitted, a model and its guidance."""

import dataclasses
from typing import Self

import numpy as np

from diffusion.denoisers import Predictor
from diffusion.schedules import Schedule


def _signature(schedule: Schedule) -> list[float]:
    """Values, not parameters, so that a schedule defined by functions has one too."""
    at = schedule.at(np.linspace(schedule.t_min, schedule.t_start, 7))
    return np.concatenate(at).tolist()


@dataclasses.dataclass(frozen=True)
class Binding:
    schedule: list[float]
    weights: str = ""  # empty for a Plan that suits any model
    predicts: str = ""
    wrappers: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def to_schedule(cls, schedule: Schedule) -> Self:
        return cls(_signature(schedule))

    @classmethod
    def to_model(cls, denoiser: Predictor) -> Self:
        network = denoiser.network
        return cls(
            _signature(denoiser.schedule), network.fingerprint, network.predicts, denoiser.wrappers
        )

    def check(self, denoiser: Predictor) -> None:
        if not np.allclose(self.schedule, _signature(denoiser.schedule), rtol=1e-4, atol=1e-6):
            raise ValueError("The Plan was made for another schedule than this denoiser's.")
        if not self.weights:
            return
        mend = "Fit one for this denoiser with diffusion.tune."
        network = denoiser.network
        if (self.weights, self.predicts) != (network.fingerprint, network.predicts):
            raise ValueError(f"The Plan was fitted to another model. {mend}")
        if self.wrappers != denoiser.wrappers:
            fitted, given = (
                " and ".join(names) or "no guidance or clipping"
                for names in (self.wrappers, denoiser.wrappers)
            )
            raise ValueError(f"The Plan was fitted with {fitted}, but is used with {given}. {mend}")
