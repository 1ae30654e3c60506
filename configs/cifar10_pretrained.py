"""A sweep of the hub's DDPM CIFAR-10 network, sized for a laptop."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.data.source = "cifar10"
    config.model.checkpoint = "google/ddpm-cifar10-32"

    shipped = {"solver": "tuned", "nfe_range": (3, 10)}
    config.sample.solvers = (shipped, "ddim", "dpmpp_2m", "unipc_2", "ipndm")
    config.sample.nfes = (5, 8, 10, 20)
    config.sample.num_samples = 8
    config.sample.batch_size = 8
    config.sample.reference_nfe = 64
    return config
