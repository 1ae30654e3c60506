"""DDIM's Table 2: the error of encoding the CIFAR-10 test set and decoding it again."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config

MSE = {10: 0.014, 20: 0.0065, 50: 0.0023, 100: 0.0009, 200: 0.0004, 500: 0.0001, 1000: 0.0001}


def get_config() -> ConfigDict:
    config = load_config("papers/base")
    config.paper.source = "Song, Meng and Ermon, arXiv 2010.02502, Table 2"
    config.paper.metric = "mse"
    config.paper.protocol |= {
        "data.split": "test",
        "sample.num_samples": 10_000,
        "sample.images": "",
    }
    config.update_from_flattened_dict(config.paper.protocol)
    config.sample.task = "reconstruct"
    config.sample.metrics = ()
    config.sample.nfes = tuple(MSE)
    config.sample.solvers = ({"solver": "ddim", "grid": "ddim_uniform", "published": MSE},)
    return config
