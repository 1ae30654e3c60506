"""A small U-Net on scikit-learn's 8×8 digits: about two minutes on a laptop, offline."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.model.predicts = "v"
    config.model.channels = (32, 64)
    config.model.blocks = 1
    config.model.attention_levels = ()
    config.model.groups = 8

    config.train.steps = 2400
    config.train.batch_size = 32
    config.train.learning_rate = 3e-3
    config.train.warmup_steps = 50
    config.train.decay_steps = 2400
    config.train.sample_every = 800
    config.train.checkpoint_every = 800

    config.sample.solvers = ("ddpm", "ddim", "dpmpp_2m", "unipc_2")
    config.sample.num_samples = 128
    config.sample.reference_nfe = 80
    config.sample.metrics = ("rmse", "fd")
    config.metrics.features = ("pixels",)
    return config
