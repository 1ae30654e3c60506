"""The DDPM paper's CIFAR-10 recipe (arXiv 2006.11239), with its 35.7M-parameter network."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.data.source = "cifar10"
    config.data.flip = True
    config.model.dropout = 0.1

    config.train.steps = 800_000
    config.train.warmup_steps = 5000
    config.train.sample_every = 10_000
    config.train.checkpoint_every = 10_000

    config.sample.batch_size = 256
    return config
