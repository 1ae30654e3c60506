"""What the published CIFAR-10 figures share: the EMA weights, and FID on 50,000 samples."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.model.checkpoint = config.paper.weights = "ddpm-cifar10-ema"
    config.paper.metric = "fid"
    config.paper.protocol = {
        "data.source": "cifar10",
        "data.split": "train",
        "sample.num_samples": 50_000,
        "sample.precision": "highest",
        "sample.dtype": "",
        "sample.clip": "none",
        "sample.t_max": 0.0,
        "sample.denoise_final": False,
        "metrics.num_real": 0,
        "metrics.statistics": "",
    }
    config.update_from_flattened_dict(config.paper.protocol)
    config.sample.batch_size = 256
    config.sample.metrics = ("fd",)
    return config
