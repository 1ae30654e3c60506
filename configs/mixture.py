"""The exact model of eight Gaussians in the plane. It needs no training."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("toy2d")
    config.model.name = "mixture"
    config.sample.nfes = (5, 10, 20, 40, 80)
    config.sample.reference_nfe = 1000
    return config
