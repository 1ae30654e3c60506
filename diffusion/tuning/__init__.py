"""Fits a Plan to a network, with the network untouched and no training data."""

from diffusion.tuning.shipped import pretrained_plan
from diffusion.tuning.tuner import Tuner, tune

__all__ = ["Tuner", "pretrained_plan", "tune"]
