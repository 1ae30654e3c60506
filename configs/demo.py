"""What `make demo` runs: `digits` by class, so that each column of a picture is one digit."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("digits")
    config.model.conditional = True
    config.sample.num_samples = config.sample.batch_size = 100
    config.sample.metrics = ("rmse", "fd", "accuracy")
    return config
