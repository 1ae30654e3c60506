"""A class-conditional U-Net on Fashion-MNIST, sized for a CPU."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.data.source = "fashion_mnist"
    config.model.conditional = True
    config.model.predicts = "v"
    config.model.channels = (16, 32, 64)
    config.model.blocks = 1
    config.model.attention_levels = ()
    config.model.groups = 8

    config.train.steps = 3000
    config.train.batch_size = 32
    config.train.learning_rate = 2e-3
    config.train.decay_steps = 3000
    config.train.checkpoint_every = 500

    config.sample.num_samples = 100
    config.sample.batch_size = 50
    config.sample.reference_nfe = 80
    config.metrics.features = ("classifier",)
    return config
