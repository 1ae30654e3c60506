"""An MLP on eight Gaussians in the plane: seconds on a CPU."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.data.source = "toy2d"
    config.model.name = "mlp"
    config.model.predicts = "v"
    config.model.blocks = 3

    config.train.steps = 4000
    config.train.batch_size = 256
    config.train.learning_rate = 3e-3
    config.train.decay_steps = 4000
    config.train.log_every = 200

    config.sample.num_samples = 2000
    config.sample.batch_size = 2000
    return config
