"""The shipped Plans beside the best untuned solvers, on noises that they were not fitted on."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar10_pretrained")
    config.sample.solvers = (
        {"solver": "ddim", "nfe": (5, 10)},
        {"solver": "dpmpp_2m", "nfe": (5, 10)},
        {"solver": "dpm_solver_2m", "nfe": (4, 5)},
        {"solver": "unipc_2", "nfe": (5, 10, 16)},
        {"solver": "ipndm", "nfe": (4, 5, 8, 10)},
        {"solver": "tuned", "nfe": (3, 4, 5, 6, 8, 10)},
    )
    config.sample.num_samples = 256
    config.sample.batch_size = 16
    config.sample.reference_nfe = 128
    config.sample.seed = 2027
    return config
