"""From configs to objects, runs and reports. No other code sees a ConfigDict."""

from diffusion.experiments.config import load_config

__all__ = ["load_config"]
